//! The inputs that have been pulled and the retries that are due, and which of them starts next.
//!
//! In order, there is one at a time, so a map takes one place in the pool's queue however many
//! inputs it has. `by_key` holds many, and asks for the first of each key.

mod admitter;
#[cfg_attr(not(feature = "std"), path = "no_keys.rs")]
mod by_key;

use core::{
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use pin_project_lite::pin_project;

use crate::{
    policy::History,
    pool::{Applicant, Claim, IfKeyed, JobGuard, JobOptions, Pool, PoolError, PoolHandle, Role},
};
use admitter::Admitter;
use by_key::ByKey;

/// Whose turn it is to be admitted.
pub(super) enum Turn<T, L> {
    Input(Input<T, L>),
    /// The job in this entry.
    Retry(usize),
}

pub(super) struct Input<T, L> {
    pub(super) value: T,
    pub(super) label: L,
    /// Its place among the inputs.
    pub(super) position: u64,
    pub(super) history: Option<History>,
}

impl<T, L> Turn<T, L> {
    #[inline]
    fn is_input(&self) -> bool {
        matches!(self, Self::Input(_))
    }

    fn is_retry_of(&self, entry: usize) -> bool {
        matches!(*self, Self::Retry(own) if own == entry)
    }

    #[inline]
    fn role(&self) -> Role {
        if self.is_input() {
            Role::MapInput
        } else {
            Role::MapRetry
        }
    }
}

pub(super) enum Next {
    /// Nothing can happen until a wake-up.
    Idle,
    /// Something did, and there may be more.
    #[cfg_attr(
        not(feature = "std"),
        expect(dead_code, reason = "only keys have several heads")
    )]
    Progress,
    /// `take_turn` has the one who was admitted or refused.
    Decided(Result<(), PoolError>),
}

pin_project! {
    pub(super) struct Source<P: PoolHandle, T, L> {
        #[pin]
        admitter: Admitter<P>,
        // Its options are the admitter's.
        turn: Option<Turn<T, L>>,
        by_key: IfKeyed<P, Option<ByKey<P, T, L>>>,
        // Held from when the map has to queue for as long as it has another input ready.
        claim: Option<Claim<P>>,
        // A stream never claims, since its consumer may need the pool.
        may_claim: bool,
        // Whether it has had to queue since it last yielded to the executor.
        has_queued: bool,
    }
}

impl<P: PoolHandle, T, L> Source<P, T, L> {
    pub(super) fn new(handle: P, options: JobOptions<P>, has_keys: bool, may_claim: bool) -> Self {
        Self {
            admitter: Admitter::new(handle, options),
            turn: None,
            by_key: IfKeyed::<P, _>::new(|| has_keys.then(ByKey::new)),
            claim: None,
            may_claim,
            has_queued: false,
        }
    }

    #[inline]
    pub(super) fn handle(&self) -> &P {
        &self.admitter.guard.handle
    }

    #[inline]
    pub(super) fn pool(&self) -> &Pool<P::Clock> {
        self.handle().pool()
    }

    /// It has the options of the next turn to be pushed, and the slot of one that was admitted.
    #[inline]
    pub(super) fn guard(self: Pin<&mut Self>) -> &mut JobGuard<P> {
        self.project().admitter.fields().guard
    }

    #[inline]
    fn by_key(&self) -> Option<&ByKey<P, T, L>> {
        self.by_key.get()?.as_ref()
    }

    #[inline]
    pub(super) fn has_keys(&self) -> bool {
        self.by_key().is_some()
    }

    /// How many inputs it holds.
    #[inline]
    pub(super) fn inputs(&self) -> usize {
        usize::from(self.turn.as_ref().is_some_and(Turn::is_input))
            + self.by_key().map_or(0, ByKey::inputs)
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.turn.is_none() && self.by_key().is_none_or(ByKey::is_empty)
    }

    #[inline]
    pub(super) fn can_push(&self) -> bool {
        self.turn.is_none()
    }

    #[inline]
    pub(super) fn push(self: Pin<&mut Self>, turn: Turn<T, L>) {
        *self.project().turn = Some(turn);
    }

    #[inline]
    pub(super) fn take_turn(self: Pin<&mut Self>) -> Turn<T, L> {
        self.project().turn.take().expect("a turn was decided")
    }

    /// For a source that is not empty: admits the turn, if that takes no waiting.
    #[inline]
    pub(super) fn try_admit(self: Pin<&mut Self>) -> bool {
        !self.may_be_in_line() && self.project().admitter.try_enter()
    }

    /// For when `try_admit` has failed. `epoch` and `absence` are the map's.
    #[inline]
    pub(super) fn poll(
        mut self: Pin<&mut Self>,
        epoch: u32,
        may_queue: bool,
        absence: Duration,
        cx: &mut Context<'_>,
    ) -> Next {
        if self.has_keys() {
            return self.poll_by_key(epoch, absence);
        }
        let mut this = self.as_mut().project();
        let Some(turn) = this.turn else {
            return Next::Idle;
        };
        if !this.admitter.admission.is_waiting() {
            // A place costs far more than a try, and a map that has other work to do is about to
            // free a slot of its own. But slots that its claim keeps from others must not stand idle.
            let has_rivals = || this.admitter.guard.handle.pool().rules().has_waiters();
            if !(may_queue || this.claim.is_some() && has_rivals()) {
                return Next::Idle;
            }
        }
        *this.has_queued = true;
        let applicant = Applicant::of(turn.role(), Some(epoch));
        // The keys' claim ends as this job starts, which is before the next one has asked.
        let has_rivals = || this.admitter.guard.handle.pool().rules().has_waiters();
        if this.admitter.admission.is_at_key() && has_rivals() {
            self.as_mut().set_claim(true);
            this = self.as_mut().project();
        }
        if let Poll::Ready(decision) = this.admitter.as_mut().poll(applicant, absence, cx) {
            return Next::Decided(decision);
        }
        // While it waits for a key, it is the keys that claim.
        let is_queued = !this.admitter.admission.is_at_key();
        self.set_claim(is_queued);
        Next::Idle
    }

    #[inline(never)]
    fn poll_by_key(mut self: Pin<&mut Self>, epoch: u32, absence: Duration) -> Next {
        // From one head's start until the next of its key has asked, the keys claim nothing.
        if self.pool().rules().has_waiters() {
            self.as_mut().set_claim(true);
        }
        let this = self.as_mut().project();
        let Some(Some(by_key)) = this.by_key.get_mut() else {
            return Next::Idle;
        };
        let next = by_key.poll(this.turn, this.admitter.fields().guard, epoch, absence);
        if let Next::Idle = next {
            self.set_claim(false);
        }
        next
    }

    #[inline]
    fn set_claim(self: Pin<&mut Self>, claims: bool) {
        let this = self.project();
        *this.has_queued |= claims;
        if !claims {
            *this.claim = None;
        } else if this.claim.is_none() && *this.may_claim {
            let guard = &this.admitter.guard;
            *this.claim = Claim::new(&guard.handle, guard.options.priority);
        }
    }

    /// Takes out an input, or `with_retries` any turn, that will never start.
    #[cold]
    pub(super) fn evict(mut self: Pin<&mut Self>, with_retries: bool) -> Option<Turn<T, L>> {
        self.as_mut().withdraw(with_retries);
        let this = self.project();
        let turn = this.turn.take_if(|turn| with_retries || turn.is_input());
        turn.or_else(|| this.by_key.get_mut()?.as_mut()?.pop_withdrawn())
    }

    /// Goes before `remove_retry`, so that it need not wait.
    pub(super) fn poll_release(self: Pin<&mut Self>, entry: usize, cx: &Context<'_>) -> Poll<()> {
        match &self.turn {
            Some(turn) if turn.is_retry_of(entry) => self.poll_leave_queue(cx),
            _ => Poll::Ready(()),
        }
    }

    /// Takes out the retry of the job in `entry`, which has these `options`, if it is waiting here.
    #[cold]
    pub(super) fn remove_retry(
        self: Pin<&mut Self>,
        entry: usize,
        options: &JobOptions<P>,
    ) -> Option<Turn<T, L>> {
        let this = self.project();
        let Some(turn) = this.turn.take_if(|turn| turn.is_retry_of(entry)) else {
            return this
                .by_key
                .get_mut()?
                .as_mut()?
                .remove_retry(entry, options);
        };
        this.admitter.reset();
        Some(turn)
    }

    /// Has those same turns leave every line, and keeps them for `evict`.
    #[cold]
    pub(super) fn withdraw(mut self: Pin<&mut Self>, with_retries: bool) {
        let leaves_queue = self.would_withdraw(with_retries);
        // A retry may be behind an input of its key, whose claim ends before the retry has asked.
        if !with_retries && self.by_key().is_some_and(ByKey::has_lanes) {
            self.as_mut().set_claim(true);
        }
        let this = self.project();
        if let Some(Some(by_key)) = this.by_key.get_mut() {
            by_key.withdraw(with_retries);
        }
        if leaves_queue {
            // A retry may be next, and the map is to keep its rank until that has asked.
            let _claim = this.claim.take_if(|_| with_retries);
            this.admitter.reset();
        }
    }

    #[cfg(all(feature = "alloc", target_has_atomic = "ptr"))]
    #[inline]
    pub(super) fn is_queued(&self) -> bool {
        self.admitter.admission.is_queued()
    }

    #[inline]
    pub(super) fn may_be_in_line(&self) -> bool {
        self.admitter.admission.is_waiting() || self.has_keys()
    }

    /// Goes before `withdraw` or `step_aside`, so that they need not wait for another thread.
    #[inline]
    pub(super) fn poll_leave_queue(self: Pin<&mut Self>, cx: &Context<'_>) -> Poll<()> {
        self.project()
            .admitter
            .fields()
            .admission
            .poll_leave_queue(cx)
    }

    /// Whether `withdraw` would take the map out of the pool's queue.
    #[inline]
    pub(super) fn would_withdraw(&self, with_retries: bool) -> bool {
        with_retries || self.turn.as_ref().is_some_and(Turn::is_input)
    }

    /// Leaves every line, before the consumer of a stream gets control.
    #[inline]
    pub(super) fn step_aside(self: Pin<&mut Self>) {
        let mut this = self.project();
        if let Some(Some(by_key)) = this.by_key.get_mut() {
            let guard = this.admitter.as_mut().fields().guard;
            guard.set_at_key(false);
            by_key.step_aside(&guard.handle);
        }
        this.admitter.step_aside();
    }

    /// Undoes `step_aside`.
    #[inline]
    pub(super) fn resume(self: Pin<&mut Self>) {
        let this = self.project();
        if let Some(Some(by_key)) = this.by_key.get_mut() {
            by_key.resume(&this.admitter.guard.handle);
        }
    }

    /// The map yields to the executor, with more to do. Returns whether a turn has still to queue.
    pub(super) fn end_round(self: Pin<&mut Self>) -> bool {
        let this = self.project();
        let is_waiting = this.admitter.admission.is_waiting();
        // A map that finds slots free needs no claim, which would keep the rest of them idle.
        if !core::mem::take(this.has_queued) && !is_waiting {
            *this.claim = None;
        }
        this.turn.is_some() && !is_waiting
    }

    /// The map is about to sleep. If it is in no line, steering that ends `role` must still wake it.
    pub(super) fn park(
        mut self: Pin<&mut Self>,
        role: Option<Role>,
        epoch: u32,
        cx: &mut Context<'_>,
    ) {
        if self.turn.is_none() {
            self.as_mut().set_claim(false);
        }
        let this = self.project();
        let admitter = this.admitter.fields();
        if let Some(Some(by_key)) = this.by_key.get_mut() {
            admitter.guard.set_at_key(by_key.waits_only_for_keys());
            by_key.park(cx.waker());
        }
        if let Some(role) = role.filter(|_| !admitter.admission.is_waiting()) {
            if admitter
                .admission
                .poll_standby(admitter.guard, role, epoch, cx)
                .is_ready()
            {
                cx.waker().wake_by_ref();
            }
        }
    }
}
