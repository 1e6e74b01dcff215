//! What a job owes its pool. Dropping a `JobGuard` pays it, so no path out of a job can leak.

use core::{mem, task::Context, time::Duration};

use scopeguard::defer;

use crate::{
    policy::{Outcome, Report},
    pool::{
        EndReason, JobOptions, PoolError, PoolHandle,
        admit::{allowance::WatchId, conditions::Held, keys::Place, meters::Costs},
        clocked::IfTimed,
    },
    sync::{AtomicU32, Capability, Ordering::Relaxed},
};

pub(crate) struct JobGuard<P: PoolHandle> {
    pub(crate) handle: P,
    /// They do not change while a slot is held.
    pub(crate) options: JobOptions<P>,
    has_slot: bool,
    /// Whether the job has been counted in and not yet out.
    is_accepted: bool,
    taken: IfTimed<P::Clock, Taken>,
    counts: IfTimed<P::Clock, Counts>,
    /// While a lone job waits in the scheduler of a pool with keys.
    pub(in crate::pool) place: IfTimed<P::Clock, Option<Place>>,
}

/// What has been taken along with the slot. Packed, like `Timeouts`, to spare a small chip its padding.
#[derive(Default)]
#[repr(Rust, packed(4))]
struct Taken {
    /// When the job was admitted. It is zero if nothing in the pool needs the time.
    at: Duration,
    /// The bits below. They share one byte, because a load that spans several recent stores stalls the processor.
    parts: u8,
    /// What a fleet wakes the job by, to cancel it. It means nothing unless `parts` has `Held::ALLOWANCE`.
    watch: Option<WatchId>,
}

// The bits of `Taken::parts`.

/// The slot is only on offer: see `admit/offers`.
const OFFER: u8 = 1;
/// It started through the scheduler, and has slots of its key, or of the jobs without one.
const KEY: u8 = 2;
/// Its costs have been taken from the pool's rate and meters.
const TOKENS: u8 = 4;
/// The attempt has begun to run. Without this, its end refunds the tokens and teaches nothing.
const BEGUN: u8 = 8;
/// With `OFFER`: the job turned the offer down and is back in the queue, so it stays in the count of queued jobs.
const REQUEUED: u8 = 16;
/// The bits from here up are a [`Held`].
const HELD_SHIFT: u32 = 5;

/// Where the job shows in the pool's figures.
#[derive(Default)]
struct Counts {
    is_between_attempts: bool,
    has_failed: bool,
}

/// What an attempt's end has to say. It fits in two registers, so a linker can see that a program
/// makes no reports, and leave their code out.
#[derive(Clone, Copy)]
pub(crate) struct Ending<'a> {
    /// For the error rate.
    pub(crate) outcome: Option<Outcome>,
    pub(crate) report: Option<&'a Report>,
}

impl Ending<'_> {
    /// To an adaptive limit, an attempt with nothing to say is a success. One that has a report and
    /// no outcome was cut short.
    fn outcome_for_limit(self) -> Option<Outcome> {
        self.outcome
            .or(self.report.is_none().then_some(Outcome::Success))
    }
}

impl<P: PoolHandle> JobGuard<P> {
    #[inline]
    pub(crate) fn new(handle: P, options: JobOptions<P>) -> Self {
        Self::with_acceptance(handle, options, false)
    }

    /// For a job that the caller has just tried to count in. That spares a copy through memory.
    #[inline(always)]
    pub(crate) fn with_acceptance(handle: P, options: JobOptions<P>, is_accepted: bool) -> Self {
        Self {
            handle,
            options: options.by_fields(),
            has_slot: false,
            is_accepted,
            taken: IfTimed::<P::Clock, _>::new(Taken::default),
            counts: IfTimed::<P::Clock, _>::new(Counts::default),
            place: IfTimed::<P::Clock, _>::new(|| None),
        }
    }

    /// Counts a new job in, or as refused if the pool is closed.
    #[inline]
    pub(crate) fn accept(&mut self) -> Result<(), PoolError> {
        self.is_accepted = self.handle.pool().count_in();
        self.is_accepted.then_some(()).ok_or(PoolError::Closed)
    }

    /// Takes charge of a slot that the queue has handed out.
    #[inline]
    pub(crate) fn occupy(&mut self) {
        self.has_slot = true;
    }

    #[inline]
    fn note(&mut self, change: impl FnOnce(&mut Taken)) {
        self.taken.get_mut().map(change);
    }

    /// The slot is only on offer. `accept_offer` or `vacate` ends the offer.
    pub(crate) fn receive_offer(&mut self) {
        self.note(|taken| taken.parts |= OFFER);
    }

    /// The slot is the job's own from here on, and the queue may offer the next.
    pub(crate) fn accept_offer(&mut self) {
        self.note(|taken| taken.parts &= !OFFER);
        let pool = self.handle.pool();
        pool.rules().give_up_place(self.options.weight);
        if pool.rules().end_offer(self.options.weight) {
            pool.queue.submit();
        }
    }

    /// The job has turned its offer down, and is about to queue again without being counted anew.
    pub(crate) fn keep_place(&mut self) {
        self.note(|taken| taken.parts |= REQUEUED);
    }

    #[inline]
    pub(crate) fn note_time(&mut self, now: Duration) {
        self.note(|taken| taken.at = now);
    }

    #[cfg(feature = "std")]
    #[inline]
    pub(crate) fn note_key(&mut self) {
        self.note(|taken| taken.parts |= KEY);
    }

    /// Whether the attempt that is running started through the scheduler.
    #[inline(always)]
    pub(in crate::pool) fn holds_keys(&self) -> bool {
        cfg!(feature = "std") && self.taken.get().is_some_and(|taken| taken.parts & KEY != 0)
    }

    #[inline]
    pub(crate) fn note_held(&mut self, held: Held) {
        debug_assert!(held.0.leading_zeros() >= HELD_SHIFT);
        self.note(|taken| {
            taken.parts |= held.0 << HELD_SHIFT;
            taken.watch = None;
        });
    }

    /// Whether the job's fleet has taken its slot back. If not, it wakes the task when it does.
    #[inline]
    pub(crate) fn is_revoked(&mut self, cx: &mut Context<'_>) -> bool {
        self.taken.get_mut().is_some_and(|taken| {
            Held(taken.parts >> HELD_SHIFT).contains(Held::ALLOWANCE)
                && (self.handle.pool().allowance())
                    .is_some_and(|fleet| fleet.poll_revoked(&mut taken.watch, cx).is_ready())
        })
    }

    #[inline]
    pub(crate) fn note_tokens(&mut self) {
        self.note(|taken| taken.parts |= TOKENS);
    }

    /// The job has been admitted, after a wait that began at `since`.
    #[inline]
    pub(crate) fn record_wait(&self, since: impl FnOnce() -> Option<Duration>) {
        if let Some((clocked, taken)) = self.handle.pool().clocked.get().zip(self.taken.get()) {
            clocked
                .health
                .started(|| taken.at.saturating_sub(since().unwrap_or(taken.at)));
        }
    }

    /// From here on the attempt has used what it took.
    #[inline]
    pub(crate) fn begin(&mut self) {
        self.note(|taken| taken.parts |= BEGUN);
        let has_failed = self.counts.get().is_some_and(|counts| counts.has_failed);
        if let Some(clocked) = self.handle.pool().clocked.get().filter(|_| has_failed) {
            clocked.counters.retries.increment(Relaxed);
        }
    }

    #[inline]
    pub(crate) fn set_between_attempts(&mut self, is_between: bool) {
        if let Some((clocked, counts)) = self.handle.pool().clocked.get().zip(self.counts.get_mut())
        {
            counts.has_failed |= is_between;
            if let Some(keys) = self.options.keys.get_mut().filter(|_| is_between) {
                keys.note_failure();
            }
            set_counted(
                &mut counts.is_between_attempts,
                is_between,
                &clocked.retries.between_attempts,
            );
        }
    }

    /// Takes over the slot of `other`, a guard of the same pool, with the options that it is for.
    #[inline]
    pub(crate) fn take_slot_from(&mut self, other: &mut Self) {
        self.options = other.options.clone();
        self.has_slot = mem::take(&mut other.has_slot);
        mem::swap(&mut self.taken, &mut other.taken);
    }

    /// Gives back the slot, if one is held, for an attempt that did not finish or never began.
    #[inline]
    pub(crate) fn vacate(&mut self) {
        if self.has_slot {
            self.end_attempt(None);
        }
    }

    /// **The one ending.** It feeds back what the attempt taught and only then frees the slot, so
    /// that the lesson holds for the next job. The job stays accepted.
    #[inline(always)]
    pub(crate) fn end_attempt(&mut self, ending: Option<Ending<'_>>) {
        self.has_slot = false;
        if let Some(outcome) = ending.and_then(|ending| ending.outcome) {
            self.handle.pool().counters.record(outcome);
        }
        let parts = self
            .taken
            .get_mut()
            .map(|taken| mem::take(&mut taken.parts));
        match parts {
            Some(parts) if self.has_feedback(parts, ending) => self.settle(parts, ending),
            _ => self.give_back_slot(parts.unwrap_or(0)),
        }
    }

    /// Whether there is more to do than to free the slot.
    #[inline(always)]
    fn has_feedback(&self, parts: u8, ending: Option<Ending<'_>>) -> bool {
        // Firmware would rather have the flash than the shortcut.
        cfg!(target_os = "none")
            || parts & !(KEY | TOKENS) != BEGUN
            || ending.is_some_and(|ending| ending.report.is_some())
            || self.handle.pool().measures_time()
            || self.teaches_keys()
    }

    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn give_back_slot(&self, parts: u8) {
        let (pool, weight) = (self.handle.pool(), self.options.weight);
        pool.rules().vacate(weight);
        pool.queue.release(weight as usize);
        match self.taken.get().filter(|_| parts & KEY != 0) {
            Some(taken) => self.release_keys((parts & BEGUN == 0).then_some(taken.at)),
            None => pool.slots_came_back(),
        }
    }

    /// `end_attempt` where there is more to do. It refunds a job that never began, or feeds back one that
    /// did. Then, even if the clock or a waker panics, it gives back the fleet's slot and the pool's.
    #[inline(never)]
    fn settle(&self, parts: u8, ending: Option<Ending<'_>>) {
        let (pool, weight) = (self.handle.pool(), self.options.weight);
        let (Some(taken), Some(costs)) = (self.taken.get(), self.options.costs.get()) else {
            return self.give_back_slot(parts);
        };
        let has = |part: u8| parts & part != 0;
        let held = Held(parts >> HELD_SHIFT);

        // These two run last to first.
        defer!(match Capability::Conditions.is_used() && has(OFFER) {
            true => self.decline_offer(parts),
            false => self.give_back_slot(parts),
        });
        defer!(pool.release_held(held, weight, taken.watch));

        if has(BEGUN) {
            return self.feed_back(ending, has(KEY), taken.at, costs);
        }
        pool.refund_held(held, costs);
        if Capability::Conditions.is_used() && has(TOKENS) {
            pool.refund_start(costs, taken.at);
        }
    }

    /// `give_back_slot`, for a slot that was only on offer.
    fn decline_offer(&self, parts: u8) {
        let (pool, weight) = (self.handle.pool(), self.options.weight);
        // The release submits only if it finds waiters owed a slot. These were held back beside free ones.
        defer!(pool.queue.submit());
        if parts & REQUEUED == 0 {
            pool.rules().give_up_place(weight);
        }
        pool.rules().decline_offer(weight, self.options.priority);
        self.give_back_slot(parts);
    }

    /// Teaches the job's keys, the pool's conditions and its health what an attempt has learned.
    #[inline]
    fn feed_back(
        &self,
        ending: Option<Ending<'_>>,
        has_keys: bool,
        started_at: Duration,
        costs: &Costs,
    ) {
        let pool = self.handle.pool();
        // A report that eases a condition calls for a `recheck`. With keys there is none, because
        // `give_back_slot` calls the scheduler, which then sees the tokens and the key's slots together.
        let mut has_eased = scopeguard::guard(false, |has_eased| {
            if has_eased && !has_keys {
                pool.recheck();
            }
        });
        let mut report = ending.and_then(|ending| pool.figures_of(ending.report?));
        let mut outcome = ending.and_then(Ending::outcome_for_limit);
        if cfg!(feature = "std") && has_keys {
            (report, outcome) = self.teach_keys(report, outcome, started_at);
        }
        if let Some(report) = &report {
            *has_eased = pool.apply_report(costs, report, started_at);
        }
        if let Some(clocked) = pool.clocked.get().filter(|it| it.health.measures_time()) {
            (clocked.health).ended(pool, started_at, self.options.weight, outcome);
        }
        if let Some(report) = &report {
            pool.count_if_bad(report);
        }
    }

    /// Feeds back all of a report but its outcome, for an attempt that goes on holding its slot.
    pub(crate) fn apply_figures(&self, report: Option<&Report>) {
        let pool = self.handle.pool();
        let mut report = report.and_then(|report| pool.figures_of(report));
        let (Some(_), Some(taken), Some(costs)) =
            (report, self.taken.get(), self.options.costs.get())
        else {
            return;
        };
        // No slot comes back that would have waiters look at a refund, or at a reset that has moved.
        defer!(pool.recheck());
        if self.holds_keys() {
            (report, _) = self.teach_keys(report, None, taken.at);
        }
        if let Some(report) = &report {
            pool.apply_report(costs, report, taken.at);
            pool.count_if_bad(report);
        }
    }

    /// Gives the slot back and then counts the job out, so that `drain` finds the pool empty.
    #[cfg_attr(not(target_os = "none"), inline)]
    #[cfg_attr(target_os = "none", inline(never))]
    pub(crate) fn end(&mut self, reason: EndReason) {
        let mut this = scopeguard::guard(self, |this| this.end_vacated(reason));
        this.leave_scheduler();
        this.vacate();
    }

    /// Ends a job whose slot was held as a guard, with what it has learned. With no `outcome`, it
    /// teaches an adaptive limit nothing.
    #[inline]
    pub(crate) fn finish(
        &mut self,
        outcome: Option<Outcome>,
        report: Option<&Report>,
        reason: EndReason,
    ) {
        let ending = (outcome.is_some() || report.is_some()).then_some(Ending { outcome, report });
        scopeguard::guard(self, |this| this.end_vacated(reason)).end_attempt(ending);
    }

    /// All that is left of `end` when the slot has been given back.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    #[cfg_attr(target_os = "none", inline(never))]
    pub(crate) fn end_vacated(&mut self, reason: EndReason) {
        if self.has_failed() {
            self.leave_counts();
        }
        self.options.clear_keys();
        if mem::take(&mut self.is_accepted) {
            self.handle.pool().count_out(reason);
        }
    }

    #[inline]
    fn has_failed(&self) -> bool {
        self.counts.get().is_some_and(|counts| counts.has_failed)
    }

    #[cold]
    fn leave_counts(&mut self) {
        self.set_between_attempts(false);
        self.counts = IfTimed::<P::Clock, _>::new(Counts::default);
    }

    #[cold]
    fn abandon(&mut self) {
        self.end(EndReason::Cancelled);
    }
}

/// Keeps `count` equal to the number of flags that are set. Relaxed: it guards no data.
#[inline]
fn set_counted(flag: &mut bool, value: bool, count: &AtomicU32) {
    match (mem::replace(flag, value), value) {
        (false, true) => _ = count.fetch_add(1, Relaxed),
        (true, false) => _ = count.fetch_sub(1, Relaxed),
        _ => {}
    }
}

impl<P: PoolHandle> Drop for JobGuard<P> {
    #[inline]
    fn drop(&mut self) {
        if self.is_accepted || self.has_slot || self.is_in_scheduler() || self.has_failed() {
            self.abandon();
        }
    }
}
