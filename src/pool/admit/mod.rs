//! The one way into a pool. A job that has not started is queued, whatever it waits for.
//!
//! A job waits holding nothing, and then takes all that it needs or none of it:
//!
//! 1. It waits in the pool's queue, by priority, for a slot.
//! 2. With the slot in hand it takes from the pool's conditions, such as a token from its rate. If one
//!    says "not yet", the slot was only *on offer*: the job gives it back, returns to the front of the
//!    queue, and sets its alarm.
//!
//! A job that finds a free slot and overtakes nobody goes straight to the second step. In a pool with
//! keys, a scheduler takes the place of the queue and its offers. Start reading at [`Admission::poll`].
//!
//! | file | has |
//! |---|---|
//! | `start`, `denial` | taking a slot and the conditions, and why that failed |
//! | `wait`, `ticket` | a job's side of the wait, and what it remembers meanwhile |
//! | `rules`, `mark` | the queue's side: who is next and who is refused, and what a waiter carries for that |
//! | `bound`, `claims`, `offers` | `max_queued`, how a map keeps its turn, and slots on offer |
//! | `conditions` | all the conditions as one, and **how to add another** |
//! | `rate`, `meters`, `delay`, `allowance` | one condition each. The first two keep their buckets in `tokens` |
//! | `watchdog` | getting past a job that is kept and not polled |
//! | `keys` | the calls to the scheduler |

pub(crate) mod allowance;
mod bound;
mod claims;
pub(super) mod conditions;
mod delay;
mod denial;
#[cfg_attr(not(feature = "std"), path = "no_keys.rs")]
pub(crate) mod keys;
mod mark;
pub(super) mod meters;
mod offers;
pub(super) mod rate;
pub(super) mod rules;
mod start;
mod ticket;
pub(super) mod tokens;
mod wait;
#[cfg_attr(not(feature = "std"), path = "no_watchdog.rs")]
mod watchdog;

use core::{
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use pin_project_lite::pin_project;

pub(crate) use claims::Claim;
pub use denial::Denial;
pub(crate) use mark::Role;

use super::{
    JobGuard, PoolError, PoolHandle,
    clocked::{IfTimed, JobAlarm, RulesOf},
    handle::ToQueue,
};
use crate::queue::Waiter;
use ticket::Ticket;

/// Who asks for admission.
#[derive(Clone, Copy)]
pub(crate) struct Applicant {
    pub(crate) role: Role,
    /// The epoch in which a map began. `None`, for a lone job, is the pool's when its wait begins.
    pub(crate) epoch: Option<u32>,
}

impl Applicant {
    pub(crate) const JOB: Self = Self::of(Role::Job, None);

    pub(crate) const fn of(role: Role, epoch: Option<u32>) -> Self {
        Self { role, epoch }
    }
}

/// What an admission's waiter is in the queue for.
#[derive(Clone, Copy, PartialEq)]
enum Stance {
    /// A slot. This is also the stance of an admission with no waiter.
    Applying,
    /// No slot. It is listed only so that steering can refuse it: see `poll_standby`.
    Standby(Role),
    /// It has no waiter. The job waits in the scheduler, under its guard's `place`, or will at its next poll.
    Scheduled,
}

pin_project! {
    /// A wait for a start. It holds nothing, not even a handle, until it has to wait, and it can be used
    /// again: for each attempt of a job, or each job of a map.
    pub(crate) struct Admission<P: PoolHandle> {
        #[pin]
        waiter: Option<Waiter<ToQueue<P>, RulesOf<P::Clock>>>,
        stance: Stance,
        // `Some` from when the applicant first fails to start, until it is admitted or `reset`.
        ticket: IfTimed<P::Clock, Option<Ticket>>,
    }
}

impl<P: PoolHandle> Admission<P> {
    #[inline]
    pub(crate) fn new() -> Self {
        Self {
            waiter: None,
            stance: Stance::Applying,
            ticket: IfTimed::<P::Clock, _>::new(|| None),
        }
    }

    /// Whether it has a place in the pool's queue.
    #[inline]
    pub(crate) fn is_queued(&self) -> bool {
        self.waiter.is_some() && self.stance == Stance::Applying
    }

    #[inline]
    pub(crate) fn is_waiting(&self) -> bool {
        self.is_queued() || self.stance == Stance::Scheduled
    }

    /// Admits the applicant only if that takes no waiting. `is_waiting` must be false.
    #[cfg_attr(not(target_os = "none"), inline)]
    #[cfg_attr(target_os = "none", inline(never))]
    pub(crate) fn try_enter(mut self: Pin<&mut Self>, guard: &mut JobGuard<P>) -> bool {
        let mut ticket = self.as_mut().project().ticket.get_mut();
        let mut lateness = Duration::ZERO;
        if let Some(Some(ticket)) = &mut ticket {
            // A stream leaves the queue to yield an item, and keeps its ticket. Its token may be due by now.
            if ticket.has_due_time() {
                ticket.note_if_due(guard.handle.pool().now());
            }
            lateness = ticket.lateness();
        }
        match (guard.try_start(lateness), ticket) {
            (Ok(()), _) => {
                self.admitted(guard);
                return true;
            }
            (Err(Some(due)), Some(ticket)) => ticket.get_or_insert(Ticket::NEW).wait_until(due),
            (Err(_), _) => {}
        }
        false
    }

    /// On `Ready(Ok)`, `guard` holds all that the job needs to start. On `Ready(Err)` it holds
    /// nothing. If this panics, the caller must `reset` and vacate.
    #[cfg_attr(not(target_os = "none"), inline)]
    pub(crate) fn poll(
        mut self: Pin<&mut Self>,
        guard: &mut JobGuard<P>,
        alarm: Pin<&mut JobAlarm<P>>,
        applicant: Applicant,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), PoolError>> {
        // `poll_scheduler` tries too before it joins, so a try that will probably fail would only lock twice.
        let may_try = !self.is_waiting() && !guard.handle.pool().has_waiters_in_scheduler();
        if may_try && self.as_mut().try_enter(guard) {
            return Poll::Ready(Ok(()));
        }
        self.poll_waiting(guard, alarm, applicant, cx)
    }

    /// Records how long the job waited, and ends its ticket.
    #[cfg_attr(not(target_os = "none"), inline)]
    fn admitted(self: Pin<&mut Self>, guard: &mut JobGuard<P>) {
        let this = self.project();
        let Some(ticket) = this.ticket.get_mut() else {
            return;
        };
        guard.record_wait(|| ticket.as_ref()?.since);
        *ticket = None;
    }

    /// Keeps `time` from counting as part of the wait, if one has begun.
    pub(crate) fn excuse(self: Pin<&mut Self>, time: Duration) {
        if let Some(Some(ticket)) = self.project().ticket.get_mut() {
            ticket.since = ticket.since.map(|since| since.saturating_add(time));
        }
    }

    /// Leaves the pool's queue, and keeps the ticket for when the same applicant asks again.
    #[cfg_attr(not(target_os = "none"), inline)]
    #[cfg_attr(target_os = "none", inline(never))]
    pub(crate) fn leave_queue(self: Pin<&mut Self>) {
        let mut this = self.project();
        *this.stance = Stance::Applying;
        this.waiter.set(None);
    }

    /// `leave_queue` for a poll, which does not wait for the owner of the lists. It asks to be
    /// polled again instead.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub(crate) fn poll_leave_queue(mut self: Pin<&mut Self>, cx: &Context<'_>) -> Poll<()> {
        if let Some(waiter) = self.as_mut().project().waiter.as_pin_mut() {
            if !waiter.try_cancel() {
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
            self.leave_queue();
        }
        Poll::Ready(())
    }

    /// Leaves the queue or the scheduler, and forgets the applicant.
    #[cfg_attr(not(target_os = "none"), inline)]
    #[cfg_attr(target_os = "none", inline(never))]
    pub(crate) fn reset(mut self: Pin<&mut Self>, guard: &mut JobGuard<P>) {
        self.set(Self::new());
        guard.leave_scheduler();
    }
}
