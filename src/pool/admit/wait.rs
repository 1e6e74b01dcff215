//! An admission that has to wait: for a slot, or for the conditions.
//!
//! `poll_queue` joins the queue and answers its offers. In a pool with a clock, `poll_with_alarm` wraps
//! that in the job's one timer. In a pool with keys, `poll_scheduler` in `keys/job` replaces both.

use core::{
    pin::Pin,
    task::{Context, Poll, Waker, ready},
    time::Duration,
};

use super::{
    Admission, Applicant, Role, Stance,
    mark::{Mark, Position, Status},
    offers::Version,
    start::{Obstacle, SlotOrigin},
    ticket::Ticket,
};
use crate::{
    clock::Alarm,
    pool::{
        JobGuard, PoolError, PoolHandle,
        clocked::{JobAlarm, PresenceOf, RulesOf},
        handle::{SleepOf, ToQueue},
    },
    queue::{Request, Waiter},
};

type WaiterOf<P> = Waiter<ToQueue<P>, RulesOf<<P as PoolHandle>::Clock>>;
type MarkOf<P> = Mark<PresenceOf<<P as PoolHandle>::Clock>>;

/// How often one poll may find its alarm already due, before it yields.
pub(super) const ALARMS_PER_POLL: usize = 2;

impl<P: PoolHandle> Admission<P> {
    #[inline(never)]
    pub(super) fn poll_waiting(
        mut self: Pin<&mut Self>,
        guard: &mut JobGuard<P>,
        mut alarm: Pin<&mut JobAlarm<P>>,
        applicant: Applicant,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), PoolError>> {
        let status = self.as_mut().open_ticket(guard, applicant);
        let result = ready!(match alarm.as_mut().get_pinned() {
            Some(alarm) if guard.handle.pool().rules().has_keys() => {
                if applicant.role != Role::Job {
                    // The keys have come in this instant. A map finds them at its next poll.
                    cx.waker().wake_by_ref();
                    return Poll::Pending;
                }
                self.as_mut().poll_scheduler(guard, alarm, cx)
            }
            Some(alarm) => self.as_mut().poll_with_alarm(guard, alarm, status, cx),
            None => self.as_mut().poll_queue(guard, status, cx),
        });
        if result.is_err() {
            // Whatever refuses a job that is still listed will do so again at the next poll.
            ready!(self.as_mut().poll_leave_queue(cx));
        }
        if let Some(mut alarm) = alarm.get_pinned() {
            alarm.set(Alarm::unset());
        }
        if result.is_ok() {
            if let Some(conditions) = guard.handle.pool().conditions() {
                conditions.watchdog.note_movement();
            }
            self.admitted(guard);
        } else {
            let since = self.ticket.get().and_then(|ticket| ticket.as_ref()?.since);
            self.reset(guard);
            guard.vacate();
            guard.handle.pool().record_refused_wait(since);
        }
        Poll::Ready(result)
    }

    /// Begins the wait, unless it has begun, and returns the status to queue with.
    #[cfg_attr(not(target_os = "none"), inline)]
    fn open_ticket(self: Pin<&mut Self>, guard: &JobGuard<P>, applicant: Applicant) -> Status {
        let pool = guard.handle.pool();
        let mut epoch = applicant
            .epoch
            .unwrap_or_else(|| pool.rules().steering().epoch());
        if let Some(ticket) = self.project().ticket.get_mut() {
            let ticket = ticket.get_or_insert(Ticket::NEW);
            if ticket.epoch.is_none() {
                let timeout = guard.options.queue_timeout();
                if pool.measures_time() || timeout != Duration::MAX {
                    ticket.since = Some(pool.now());
                }
            }
            epoch = *ticket.epoch.get_or_insert(epoch);
        }
        let role = applicant.role;
        Status::Waiting { epoch, role }
    }

    pub(super) fn ticket_mut(self: Pin<&mut Self>) -> &mut Ticket {
        let ticket = self.project().ticket.get_mut();
        ticket
            .and_then(Option::as_mut)
            .expect("a wait with a clock opens a ticket")
    }

    /// `poll_queue`, with the alarm set for the queue timeout or `next_look`, whichever is sooner.
    fn poll_with_alarm(
        mut self: Pin<&mut Self>,
        guard: &mut JobGuard<P>,
        mut alarm: Pin<&mut Alarm<SleepOf<P>>>,
        status: Status,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), PoolError>> {
        let deadline = self
            .as_mut()
            .ticket_mut()
            .deadline(guard.options.queue_timeout());
        for _ in 0..ALARMS_PER_POLL {
            let (pool, ticket) = (guard.handle.pool(), self.as_mut().ticket_mut());
            let mut has_timed_out = false;
            if deadline != Duration::MAX || ticket.has_due_time() {
                let now = pool.now();
                has_timed_out = now >= deadline;
                if ticket.note_if_due(now) {
                    pool.lift_hold(guard.options.priority);
                }
            }
            // Before the timeout, so that a job whose turn comes on the deadline starts.
            let turn = self.as_mut().poll_queue(guard, status, cx);
            if turn.is_ready() {
                return turn;
            }
            if has_timed_out {
                return Poll::Ready(Err(PoolError::QueueTimeout));
            }
            if self.poll_allowance(guard, cx).is_ready() {
                guard.handle.pool().recheck();
                continue;
            }
            let at = deadline.min(self.as_mut().next_look(guard, &alarm));
            if at == Duration::MAX {
                alarm.set(Alarm::unset());
                return Poll::Pending;
            }
            alarm.as_mut().move_to(at);
            ready!(alarm.as_mut().poll(&guard.handle.pool().timer(), cx));
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    /// When the job is to be polled again, if nothing wakes it sooner: when a condition told it to ask, or
    /// else for its next look as a `watchdog`.
    #[inline]
    fn next_look(self: Pin<&mut Self>, guard: &JobGuard<P>, alarm: &Alarm<SleepOf<P>>) -> Duration {
        let (pool, ticket) = (guard.handle.pool(), self.ticket_mut());
        if let Some(due) = ticket.due_time() {
            return due;
        }
        if !pool.needs_backstop(ticket.has_returned) {
            return Duration::MAX;
        }
        let now = pool.now();
        let is_for_look = |&at: &Duration| now < at && ticket.lookout.has_looked();
        (alarm.time().filter(is_for_look)).unwrap_or_else(|| ticket.lookout.look(pool, now))
    }

    /// Ready if the fleet's answer may have changed. Only a job that has turned an offer down listens for
    /// that. When it leaves the queue, the next job is offered a slot, and may listen in its turn.
    #[inline]
    fn poll_allowance(&self, guard: &JobGuard<P>, cx: &Context<'_>) -> Poll<()> {
        let has_returned = self
            .ticket
            .get()
            .and_then(Option::as_ref)
            .is_some_and(|ticket| ticket.has_returned);
        let allowance = guard.handle.pool().allowance();
        match allowance.filter(|_| has_returned && self.is_queued()) {
            Some(allowance) => allowance.poll_change(guard.options.priority, cx.waker()),
            None => Poll::Pending,
        }
    }

    fn lateness(&self) -> Duration {
        let ticket = self.ticket.get().and_then(Option::as_ref);
        ticket.map_or(Duration::ZERO, Ticket::lateness)
    }

    /// Joins the queue or polls it. The queue decides on a refusal, a slot, or a slot on offer.
    #[cfg_attr(not(target_os = "none"), inline)]
    fn poll_queue(
        mut self: Pin<&mut Self>,
        guard: &mut JobGuard<P>,
        status: Status,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), PoolError>> {
        let mut decision = ready!(if self.is_queued() {
            self.as_mut().waiter().poll_decision(cx)
        } else {
            ready!(self.as_mut().poll_join(guard, status, cx))?;
            self.as_mut().waiter().take_decision()
        });
        // It goes round only if the queue offers the slot again at once, because a condition eased.
        loop {
            self.as_mut().project().waiter.set(None);
            if cfg!(feature = "std")
                && decision.is_err_and(|mark| matches!(mark.status, Status::Moved))
            {
                // The pool has been given keys. This stance skips `try_enter`, which ignores the
                // ticket's epoch and so would start a job that has been cleared.
                *self.as_mut().project().stance = Stance::Scheduled;
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
            let mark = decision.map_err(|mark| guard.error(mark.status))?;
            guard.occupy();
            let version = (guard.handle.pool().conditions()).map(|all| all.offers.version());
            let Some(offer) = mark.position.offered().zip(version) else {
                // No condition was active at the grant. One that came since does not hold this job back.
                if guard.handle.pool().measures_time() {
                    guard.note_time(guard.handle.pool().now());
                }
                return Poll::Ready(Ok(()));
            };
            if self.as_mut().answer_offer(guard, status, offer, cx)? {
                return Poll::Ready(Ok(()));
            }
            decision = ready!(self.as_mut().waiter().take_decision());
        }
    }

    /// Joins at the back, unless the job could never start or the queue is full.
    #[inline]
    fn poll_join(
        mut self: Pin<&mut Self>,
        guard: &JobGuard<P>,
        status: Status,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), PoolError>> {
        guard.check()?;
        // These two may panic, so they come before `take_place` counts the job as queued.
        ready!(self.as_mut().poll_leave_queue(cx));
        let waker = cx.waker().clone();
        let is_bounded = matches!(
            status,
            Status::Waiting {
                role: Role::Job,
                ..
            }
        );
        let pool = guard.handle.pool();
        if !pool.take_place(guard.options.weight, is_bounded) {
            return Poll::Ready(Err(PoolError::QueueFull));
        }
        self.join(guard, status, pool.back_of_queue(), waker);
        Poll::Ready(Ok(()))
    }

    /// For a job whose slot is only on offer. Returns whether it may start. If not, it has given the
    /// slot back, and is at the front of the queue with the same `turn`.
    #[inline]
    fn answer_offer(
        mut self: Pin<&mut Self>,
        guard: &mut JobGuard<P>,
        status: Status,
        (turn, checked): (u8, Version),
        cx: &mut Context<'_>,
    ) -> Result<bool, PoolError> {
        guard.receive_offer();
        // Until it takes the offer up the job is queued, so steering still reaches it.
        let pool = guard.handle.pool();
        let status = pool.rules().steering().apply(status);
        if !matches!(status, Status::Waiting { .. }) {
            return Err(guard.error(status));
        }
        let due = match pool.is_paused() {
            true => None,
            false => match guard.take_the_rest(self.lateness(), SlotOrigin::Offered) {
                Ok(()) => {
                    guard.accept_offer();
                    return Ok(true);
                }
                Err(Obstacle::Conditions { due }) => Some(due),
                Err(Obstacle::Refused(error)) => return Err(error),
            },
        };

        // Back in the queue before the offer ends, so that the next one cannot pass it by.
        let (pool, waker) = (guard.handle.pool(), cx.waker().clone());
        if let (Some(due), Some(conditions)) = (due, pool.conditions()) {
            self.as_mut().ticket_mut().wait_until(due);
            conditions.offers.hold(guard.options.priority, checked);
        }
        guard.keep_place();
        self.join(guard, status, Position::Front { turn }, waker);
        guard.vacate();
        Ok(false)
    }

    /// For a job that `take_place` has counted as queued.
    #[cfg_attr(not(target_os = "none"), inline)]
    fn join(
        mut self: Pin<&mut Self>,
        guard: &JobGuard<P>,
        status: Status,
        position: Position,
        waker: Waker,
    ) {
        if let Some(Some(ticket)) = self.as_mut().project().ticket.get_mut() {
            ticket.has_returned = position.returned().is_some();
        }
        let request = request(guard, guard.options.weight, status, position);
        self.new_waiter(guard).join(request, waker);
    }

    #[cfg_attr(not(target_os = "none"), inline)]
    fn new_waiter(mut self: Pin<&mut Self>, guard: &JobGuard<P>) -> Pin<&mut WaiterOf<P>> {
        let waiter = Waiter::new(ToQueue(guard.handle.clone()));
        self.as_mut().project().waiter.set(Some(waiter));
        self.waiter()
    }

    #[inline]
    fn waiter(self: Pin<&mut Self>) -> Pin<&mut WaiterOf<P>> {
        let waiter = self.project().waiter.as_pin_mut();
        waiter.expect("it is queued, or standing by")
    }

    /// For one who waits for something other than admission, such as a backoff or an input: ends
    /// when the pool is steered in a way that ends that `role`.
    pub(crate) fn poll_standby(
        mut self: Pin<&mut Self>,
        guard: &JobGuard<P>,
        role: Role,
        epoch: u32,
        cx: &mut Context<'_>,
    ) -> Poll<PoolError> {
        let decision = ready!(if self.stance == Stance::Standby(role) {
            self.as_mut().waiter().poll_decision(cx)
        } else {
            ready!(self.as_mut().poll_leave_queue(cx));
            let waker = cx.waker().clone();
            *self.as_mut().project().stance = Stance::Standby(role);
            let request = request(guard, 0, Status::Waiting { epoch, role }, Position::Standby);
            self.as_mut().new_waiter(guard).stand_by(request, waker);
            self.as_mut().waiter().take_decision()
        });
        self.leave_queue();
        let (Ok(mark) | Err(mark)) = decision;
        Poll::Ready(guard.error(mark.status))
    }
}

/// A weight of 0 asks for nothing, and so costs nothing.
#[cfg_attr(not(target_os = "none"), inline)]
fn request<P: PoolHandle>(
    guard: &JobGuard<P>,
    weight: u32,
    status: Status,
    position: Position,
) -> Request<MarkOf<P>> {
    let mut mark = guard.options.mark(status, position);
    if weight == 0 {
        mark.clear_costs();
    }
    Request {
        need: weight,
        priority: guard.options.priority,
        mark,
    }
}
