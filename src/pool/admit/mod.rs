//! The one way into a pool. A job that has not started is queued, whatever it waits for.
//!
//! A job waits holding nothing, and then takes all that it needs or none of it:
//!
//! 1. If it has a key, it waits in that key's line until the key has room and it is the key's turn
//!    (`at_key`, `keys/`).
//! 2. It waits in the pool's queue, by priority, for a slot (`rules`, `bound`, `claims`).
//! 3. With the slot in hand it takes from its key and from the pool's conditions (`start`). If a
//!    condition says "not yet", the slot was only on offer, and the job goes back to the front of
//!    the queue with its alarm set (`offers`).
//!
//! A job that finds nobody waiting goes straight to the third step. One `ticket` and one alarm last
//! through all three. **A new condition goes into `conditions`**, which says how.

pub(crate) mod allowance;
mod at_key;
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
    handle::{IfKeyed, ToQueue},
};
use crate::queue::Waiter;
use keys::Member;
use start::Applying;
use ticket::Ticket;

/// Who asks for admission.
#[derive(Clone, Copy)]
pub(crate) struct Applicant {
    pub(crate) role: Role,
    /// A map's epoch. A job's is the pool's, when its wait begins.
    pub(crate) epoch: Option<u32>,
    /// Whether a map is counted, and listens for steering, on its behalf while it waits for a key.
    pub(crate) is_represented: bool,
}

impl Applicant {
    pub(crate) const JOB: Self = Self::of(Role::Job, None);

    pub(crate) const fn of(role: Role, epoch: Option<u32>) -> Self {
        Self {
            role,
            epoch,
            is_represented: false,
        }
    }
}

/// What an admission's waiter is in the queue for.
#[derive(Clone, Copy, PartialEq)]
enum Stance {
    /// A slot. This is also the stance of an admission with no waiter.
    Applying,
    /// Only to hear of steering that ends this role.
    Standby(Role),
}

pin_project! {
    /// Holds nothing, not even a handle, until it has to wait. It can be used again and again.
    pub(crate) struct Admission<P: PoolHandle> {
        #[pin]
        waiter: Option<Waiter<ToQueue<P>, RulesOf<P::Clock>>>,
        stance: Stance,
        member: IfKeyed<P, Option<Member<P>>>,
        // From the first time that it is turned down.
        ticket: IfTimed<P::Clock, Option<Ticket>>,
    }
}

impl<P: PoolHandle> Admission<P> {
    #[inline]
    pub(crate) fn new() -> Self {
        Self {
            waiter: None,
            stance: Stance::Applying,
            member: IfKeyed::<P, _>::new(|| None),
            ticket: IfTimed::<P::Clock, _>::new(|| None),
        }
    }

    /// Whether it has a place in the pool's queue.
    #[inline]
    pub(crate) fn is_queued(&self) -> bool {
        self.waiter.is_some() && self.stance == Stance::Applying
    }

    /// Whether it has a place in a key's line.
    #[inline]
    pub(crate) fn is_at_key(&self) -> bool {
        self.member.get().is_some_and(Option::is_some)
    }

    #[inline]
    pub(crate) fn is_waiting(&self) -> bool {
        self.is_queued() || self.is_at_key()
    }

    /// Admits the applicant only if that takes no waiting. For one who is not `is_waiting`.
    #[cfg_attr(not(target_os = "none"), inline)]
    #[cfg_attr(target_os = "none", inline(never))]
    pub(crate) fn try_enter(mut self: Pin<&mut Self>, guard: &mut JobGuard<P>) -> bool {
        let mut ticket = self.as_mut().project().ticket.get_mut();
        let mut lateness = Duration::ZERO;
        if let Some(Some(ticket)) = &mut ticket {
            // A stream that stepped aside while it waited for a token may be late for it by now.
            if ticket.has_due_time() {
                ticket.note_time(guard.handle.pool().now());
            }
            lateness = ticket.lateness();
        }
        let applying = Applying {
            lateness,
            heads_its_key: false,
        };
        match (guard.try_start(applying), ticket) {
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
        if !self.is_waiting() && self.as_mut().try_enter(guard) {
            return Poll::Ready(Ok(()));
        }
        self.poll_waiting(guard, alarm, applicant, cx)
    }

    #[cfg_attr(not(target_os = "none"), inline)]
    fn admitted(self: Pin<&mut Self>, guard: &mut JobGuard<P>) {
        let this = self.project();
        let Some(ticket) = this.ticket.get_mut() else {
            return;
        };
        guard.record_wait(|| ticket.as_ref()?.since);
        *ticket = None;
        if let Some(member) = this.member.get_mut().and_then(Option::take) {
            guard.set_at_key(false);
            member.start();
        }
    }

    /// Keeps `time` from counting as part of the wait, if one has begun.
    pub(crate) fn excuse(self: Pin<&mut Self>, time: Duration) {
        if let Some(Some(ticket)) = self.project().ticket.get_mut() {
            ticket.since = ticket.since.map(|since| since.saturating_add(time));
        }
    }

    /// Leaves the pool's queue, and keeps any place in a key's line.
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

    /// Leaves every line, but keeps the ticket for when the same applicant asks again.
    #[inline]
    pub(crate) fn step_aside(self: Pin<&mut Self>, guard: &mut JobGuard<P>) {
        guard.set_at_key(false);
        let mut this = self.project();
        let _member = this.member.get_mut().and_then(Option::take);
        *this.stance = Stance::Applying;
        this.waiter.set(None);
    }

    /// Leaves every line, and forgets the applicant.
    #[cfg_attr(not(target_os = "none"), inline)]
    #[cfg_attr(target_os = "none", inline(never))]
    pub(crate) fn reset(mut self: Pin<&mut Self>, guard: &mut JobGuard<P>) {
        guard.set_at_key(false);
        self.set(Self::new());
    }
}
