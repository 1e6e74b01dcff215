//! The [`Rules`] that a pool gives its queue: a limit, `clear`, `close`, shares, claims and offers.
//!
//! Nearly everything here is Relaxed. A change that the owner must act on is followed by a submit,
//! which publishes it, and the counts are exact because each change is one read-modify-write.

use super::{
    claims::Claims,
    conditions::Conditions,
    mark::{Mark, Position, Role, Status},
};
use crate::{
    policy::{Debts, Shares},
    queue::{Capacity, Priority, Request, Rules},
    sync::{
        AtomicU32, AtomicUsize, Capability, Maybe,
        Ordering::{self, Relaxed},
        Presence, Present, const_fn,
    },
};

/// How many times a pool has been cleared, whether it is closed, and whether it has keys.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Steering(u32);

impl Steering {
    const CLOSED: u32 = 1;
    const HAS_KEYS: u32 = 2;
    const ONE_CLEAR: u32 = 4;

    /// Changes each time that the pool is cleared. It is only ever compared for equality.
    #[inline]
    pub(crate) fn epoch(self) -> u32 {
        self.0 & !(Self::CLOSED | Self::HAS_KEYS)
    }

    #[inline]
    pub(crate) fn is_closed(self) -> bool {
        self.0 & Self::CLOSED != 0
    }

    #[inline]
    fn has_keys(self) -> bool {
        cfg!(feature = "std") && self.0 & Self::HAS_KEYS != 0
    }

    /// The status of a waiter, after any `clear` or `close` that came while it waited.
    #[inline]
    pub(super) fn apply(self, status: Status) -> Status {
        match status {
            Status::Waiting { epoch, role } if epoch != self.epoch() && role != Role::Backoff => {
                Status::Cleared
            }
            Status::Waiting {
                role: Role::MapInput,
                ..
            } if self.is_closed() => Status::Closed,
            _ => status,
        }
    }
}

/// `T` says whether the pool has a clock.
pub(crate) struct PoolRules<T: Presence> {
    limit: AtomicUsize,
    /// The weight in use beyond one for each job. With it the number of running jobs follows from
    /// the balance, and jobs of weight one need no count of their own.
    extra_weight: AtomicUsize,
    steering: AtomicU32,
    /// No machine has the memory for 2^32 waiters.
    pub(super) max_queued: u32,
    /// The jobs that are in the queue, or hold an offer.
    pub(super) queued: AtomicU32,
    pub(crate) shares: Shares,
    pub(crate) claims: Claims,
    pub(crate) conditions: Maybe<T, Conditions>,
}

pub(crate) struct RulesState {
    debts: Debts,
    /// As read at the start of the round or shortcut.
    steering: Steering,
    /// No listed waiter is heavier, so most resizes need not look at any.
    heaviest: u32,
}

impl RulesState {
    pub(crate) const fn new() -> Self {
        Self {
            debts: Debts::NONE,
            steering: Steering(0),
            heaviest: 0,
        }
    }
}

impl<T: Presence> PoolRules<T> {
    const_fn! {
        pub(crate) const fn new(
            limit: usize,
            max_queued: usize,
            shares: Shares,
            conditions: Maybe<T, Conditions>,
        ) -> Self {
            Self {
                limit: AtomicUsize::new(limit),
                extra_weight: AtomicUsize::new(0),
                steering: AtomicU32::new(0),
                max_queued: if max_queued < u32::MAX as usize { max_queued as u32 } else { u32::MAX },
                queued: AtomicU32::new(0),
                shares,
                claims: Claims::new(),
                conditions,
            }
        }
    }

    #[inline]
    pub(crate) fn limit(&self) -> usize {
        self.limit.load(Relaxed)
    }

    pub(crate) fn replace_limit(&self, old: usize, new: usize) -> bool {
        // Release: pairs with `total_below`.
        let is_replaced = self
            .limit
            .compare_exchange(old, new, Ordering::Release, Relaxed)
            .is_ok();
        if let Some(all) = self.conditions.get().filter(|_| is_replaced && new > old) {
            // Release: pairs with `total_below`. The caller adds the slots after this.
            all.growths.fetch_add(1, Ordering::Release);
        }
        is_replaced
    }

    /// The heaviest job that may wait. An adaptive limit may yet rise to its ceiling.
    #[inline]
    pub(super) fn max_weight(&self) -> u32 {
        let ceiling = self.conditions.get().map_or(0, |all| all.ceiling);
        u32::try_from(self.limit()).unwrap_or(u32::MAX).max(ceiling)
    }

    #[inline]
    pub(crate) fn steering(&self) -> Steering {
        Steering(self.steering.load(Relaxed))
    }

    pub(crate) fn clear(&self) {
        self.steering.fetch_add(Steering::ONE_CLEAR, Relaxed);
    }

    /// Whether jobs go through the scheduler, and not through the queue. It never changes back.
    #[inline(always)]
    pub(crate) fn has_keys(&self) -> bool {
        // Acquire: pairs with `note_keys`, so that the scheduler is there.
        cfg!(feature = "std")
            && self.conditions.get().is_some()
            && Steering(self.steering.load(Ordering::Acquire)).has_keys()
    }

    #[cfg(feature = "std")]
    pub(super) fn note_keys(&self) {
        // Release: pairs with `has_keys`.
        self.steering
            .fetch_or(Steering::HAS_KEYS, Ordering::Release);
    }

    pub(crate) fn close(&self) {
        self.steering.fetch_or(Steering::CLOSED, Relaxed);
    }

    /// The conditions, if any of them could hold a job back.
    #[inline(always)]
    pub(super) fn active_conditions(&self) -> Option<&Conditions> {
        self.used_conditions().filter(|all| all.are_active())
    }

    /// The conditions, unless none has ever been active, so that there are no offers either.
    #[inline(always)]
    fn used_conditions(&self) -> Option<&Conditions> {
        self.conditions
            .get()
            .filter(|_| Capability::Conditions.is_used())
    }

    /// The jobs that are in the queue or hold an offer, less those that the `watchdog` has passed.
    #[inline]
    pub(super) fn waiters(&self) -> u32 {
        let passed = self.conditions.get().map_or(0, |all| all.watchdog.passed());
        self.queued.load(Relaxed).saturating_sub(passed)
    }

    #[inline]
    pub(crate) fn has_waiters(&self) -> bool {
        self.waiters() != 0
    }

    /// Keeps `extra_weight` up to date, as does `vacate`. Neither touches the balance.
    #[inline]
    pub(super) fn occupy(&self, weight: u32) {
        if weight > 1 {
            self.extra_weight.fetch_add(weight as usize - 1, Relaxed);
        }
    }

    #[inline]
    pub(crate) fn vacate(&self, weight: u32) {
        if weight > 1 {
            self.extra_weight.fetch_sub(weight as usize - 1, Relaxed);
        }
    }

    pub(crate) fn extra_weight(&self) -> usize {
        self.extra_weight.load(Relaxed)
    }

    /// The job has started, or given the slot up. Returns whether the next offer was waiting for that.
    pub(crate) fn end_offer(&self, weight: u32) -> bool {
        self.conditions.get().is_some_and(|all| {
            let is_wanted = all.offers.close(weight);
            all.watchdog.note_answer(&all.offers);
            is_wanted
        })
    }

    /// Like `end_offer`, for a job that did not start.
    pub(crate) fn decline_offer(&self, weight: u32, priority: Priority) {
        self.refund_share(weight, priority);
        self.end_offer(weight);
    }

    /// A job that gives the queue's slot back unused owes its priority's share nothing.
    fn refund_share(&self, weight: u32, priority: Priority) {
        if let Some(conditions) = self.conditions.get().filter(|_| !self.shares.are_strict()) {
            conditions.offers.note_declined(weight, priority);
        }
    }

    /// The owner's half of `refund_share`.
    #[cfg_attr(not(target_os = "none"), inline(never))]
    fn refund_declined(
        &self,
        conditions: &Conditions,
        state: &mut RulesState,
        has_waiter: impl Fn(Priority) -> bool,
    ) {
        let is_claimed = self.claims.snapshot();
        for priority in Priority::URGENT_FIRST {
            let weight = conditions.offers.take_declined(priority);
            let is_waiting = has_waiter(priority) || is_claimed(priority);
            state
                .debts
                .refund(self.shares, priority, weight, is_waiting);
        }
    }

    /// Why a job could never start, if that is so.
    #[inline]
    pub(super) fn check(&self, weight: u32, costs: Option<&[u32]>) -> Result<(), Status> {
        let limit = self.max_weight();
        if weight > limit {
            return Err(Status::TooHeavy { limit });
        }
        match (self.conditions.get(), costs) {
            (Some(all), Some(costs)) if !all.meters.all().is_empty() => all.check_costs(costs),
            _ => Ok(()),
        }
    }
}

impl<T: Presence> Rules for PoolRules<T> {
    type Mark = Mark<T>;
    type State = RulesState;
    type Standby = Present;
    type Reminders = T;

    #[inline]
    fn refuses_all_demand(&self) -> bool {
        self.has_keys()
    }

    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn refresh(&self, state: &mut RulesState, has_waiter: impl Fn(Priority) -> bool) -> bool {
        if let Some(conditions) = self.conditions.get().filter(|_| !self.shares.are_strict()) {
            self.refund_declined(conditions, state, has_waiter);
        }
        let steering = self.steering();
        let stale = (core::mem::replace(&mut state.steering, steering) != steering)
            | (state.heaviest > self.max_weight())
            | self
                .conditions
                .get()
                .is_some_and(Conditions::take_new_bursts);
        if stale {
            state.heaviest = 0;
        }
        stale
    }

    #[inline]
    fn judge(&self, state: &mut RulesState, request: Request<Mark<T>>) -> Mark<T> {
        let Request { need, mut mark, .. } = request;
        mark.status = state.steering.apply(mark.status);
        if let Some(conditions) = self.conditions.get() {
            conditions.watchdog.note_arrival(mark.position);
        }
        if state.steering.has_keys()
            && mark.position != Position::Standby
            && !Self::is_refusal(mark)
        {
            mark.status = Status::Moved;
        }
        if !Self::is_refusal(mark) {
            match self.check(
                need,
                T::get_copy(mark.costs).as_ref().map(|costs| &costs[..]),
            ) {
                Ok(()) => state.heaviest = state.heaviest.max(need),
                Err(refusal) => mark.status = refusal,
            }
        }
        mark
    }

    #[inline]
    fn is_refusal(mark: Mark<T>) -> bool {
        !matches!(mark.status, Status::Waiting { .. })
    }

    #[inline]
    fn is_returning(mark: Mark<T>) -> bool {
        T::get_copy(mark.costs).is_some() && mark.position.returned().is_some()
    }

    fn precedes(listed: Mark<T>, returning: Mark<T>) -> bool {
        let turns = listed
            .position
            .returned()
            .zip(returning.position.returned());
        turns.is_some_and(|(listed, returning)| listed.wrapping_sub(returning) as i8 <= 0)
    }

    #[inline]
    fn choose(
        &self,
        state: &RulesState,
        has_waiter: impl Fn(Priority) -> bool,
    ) -> Option<Priority> {
        let is_claimed = self.claims.snapshot();
        let is_waiting = |priority| has_waiter(priority) || is_claimed(priority);
        let next = state.debts.next(is_waiting)?;
        let may_offer = |all: &Conditions| all.offers.allow(next, all.watchdog.passed());
        let is_served = has_waiter(next) && self.used_conditions().is_none_or(may_offer);
        if let Some(conditions) = self.conditions.get() {
            conditions.watchdog.note_choice(next, is_served, has_waiter);
        }
        is_served.then_some(next)
    }

    #[inline]
    fn total_below(&self, need: u32) -> Option<Capacity> {
        let all = self
            .conditions
            .get()
            .filter(|_| Capability::Adaptive.is_used())?;
        // Acquire: the limit that is read next is no older than the growths that this counts.
        let growths = all.growths.load(Ordering::Acquire);
        // Acquire: a shrink removes its slots first, and the caller's next look must see that.
        let permits = u32::try_from(self.limit.load(Ordering::Acquire)).ok()?;
        (permits < need && need <= self.max_weight()).then_some(Capacity { permits, growths })
    }

    #[inline]
    fn granting(&self, state: &mut RulesState, request: Request<Mark<T>>) -> Mark<T> {
        let Request {
            need,
            priority,
            mut mark,
        } = request;
        state.debts.charge(self.shares, priority, need);
        self.occupy(need);
        if let Some(conditions) = self.active_conditions() {
            conditions.offers.open(need);
            conditions.watchdog.note_movement();
            let turn = mark
                .position
                .returned()
                .unwrap_or_else(|| conditions.offers.next_turn());
            mark.position = Position::Offered { turn };
        }
        mark
    }

    fn forgoing(&self, request: Request<Mark<T>>) {
        self.vacate(request.need);
        self.refund_share(request.need, request.priority);
        if request.mark.position.offered().is_some() {
            self.give_up_place(request.need);
            self.end_offer(request.need);
        }
    }

    #[inline]
    fn owes_reminders(&self) -> bool {
        let conditions = self.conditions.get();
        conditions.is_some_and(|all| all.watchdog.owes_reminders())
    }

    #[cfg(feature = "std")]
    fn reminded(mark: Mark<T>) -> Option<Mark<T>> {
        let position = Position::Back;
        (mark.position == Position::NoBackstop).then_some(Mark { position, ..mark })
    }

    #[cfg(feature = "std")]
    fn reminders_sent(&self) {
        self.conditions
            .get()
            .inspect(|all| all.watchdog.reminders_sent());
    }

    #[inline]
    fn leaving(&self, request: Request<Mark<T>>) {
        if let Position::Offered { .. } | Position::Standby = request.mark.position {
            return;
        }
        self.give_up_place(request.need);
        if let (Some(conditions), Some(_)) =
            (self.conditions.get(), request.mark.position.returned())
        {
            conditions.offers.lift(request.priority);
        }
    }
}
