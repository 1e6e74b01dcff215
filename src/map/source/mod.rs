//! The inputs that have been pulled and the retries that are due, and which of them starts next.
//!
//! There is one at a time, so a map takes one place in the pool's queue however many inputs it has. In
//! a pool with keys they wait in `lanes` instead, and a map with `key_by` may hold many.

mod admitter;
#[cfg_attr(not(feature = "std"), path = "no_lanes.rs")]
mod lanes;

use core::{
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use pin_project_lite::pin_project;

use crate::{
    policy::History,
    pool::{Applicant, Claim, IfTimed, JobGuard, JobOptions, Pool, PoolError, PoolHandle, Role},
};
use admitter::Admitter;
use lanes::Lanes;

/// What is to be admitted next.
pub(super) enum Next<T, L> {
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

impl<T, L> Next<T, L> {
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

/// What admission needs to know of the map.
#[derive(Clone, Copy)]
#[cfg_attr(
    not(feature = "std"),
    expect(dead_code, reason = "only lanes need it all")
)]
pub(super) struct Situation {
    /// The pool's epoch at the map's first poll.
    pub(super) epoch: u32,
    /// How long a stream has been with its consumer in all.
    pub(super) absence: Duration,
    /// How many are running or between attempts.
    pub(super) jobs: usize,
    pub(super) has_retries: bool,
}

pub(super) enum SourceProgress {
    /// Nothing can happen until a wake-up.
    None,
    /// Something did, and there may be more.
    #[cfg_attr(
        not(feature = "std"),
        expect(dead_code, reason = "only keys have several heads")
    )]
    Some,
    /// `take_next` has the one who was admitted or refused.
    Decided(Result<(), PoolError>),
}

pin_project! {
    pub(super) struct Source<P: PoolHandle, T, L> {
        #[pin]
        admitter: Admitter<P>,
        // Its options are the admitter's.
        next: Option<Next<T, L>>,
        // From when the map first has to wait in a pool with keys.
        lanes: IfTimed<P::Clock, Option<Lanes<P, T, L>>>,
        // Held from when the map has to queue for as long as it has another input ready.
        claim: Option<Claim<P>>,
        // A stream never claims, since its consumer may need the pool.
        may_claim: bool,
        // Whether it has had to queue since it last yielded to the executor.
        has_queued: bool,
    }
}

impl<P: PoolHandle, T, L> Source<P, T, L> {
    pub(super) fn new(handle: P, options: JobOptions<P>, may_claim: bool) -> Self {
        Self {
            admitter: Admitter::new(handle, options),
            next: None,
            lanes: IfTimed::<P::Clock, _>::new(|| None),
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

    /// It has the options of what is pushed next, and the slot of one that was admitted.
    #[inline]
    pub(super) fn guard(self: Pin<&mut Self>) -> &mut JobGuard<P> {
        self.project().admitter.fields().guard
    }

    #[inline]
    fn lanes(&self) -> Option<&Lanes<P, T, L>> {
        self.lanes.get()?.as_ref()
    }

    /// How many inputs it holds.
    #[inline]
    pub(super) fn inputs(&self) -> usize {
        usize::from(self.next.as_ref().is_some_and(Next::is_input))
            + self.lanes().map_or(0, Lanes::inputs)
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.next.is_none() && self.lanes().is_none_or(Lanes::is_empty)
    }

    /// Only a map that is `by_key` holds more than one input or retry.
    #[inline]
    pub(super) fn can_push(&self, by_key: bool) -> bool {
        self.next.is_none() && (by_key || !self.lanes().is_some_and(Lanes::has_lanes))
    }

    /// Whether none of the inputs that it holds could use a slot.
    #[inline]
    pub(super) fn wants_input(&self) -> bool {
        self.lanes().is_none_or(Lanes::wants_input)
    }

    /// An input for whose key there was no room.
    #[inline]
    pub(super) fn take_keyless(self: Pin<&mut Self>) -> Option<Input<T, L>> {
        self.project().lanes.get_mut()?.as_mut()?.take_keyless()
    }

    #[inline]
    pub(super) fn push(self: Pin<&mut Self>, next: Next<T, L>) {
        *self.project().next = Some(next);
    }

    #[inline]
    pub(super) fn take_next(self: Pin<&mut Self>) -> Next<T, L> {
        self.project().next.take().expect("one was decided")
    }

    /// For a source that is not empty: admits the next, if that takes no waiting.
    #[inline]
    pub(super) fn try_admit(self: Pin<&mut Self>) -> bool {
        !self.may_be_in_line() && self.project().admitter.try_enter()
    }

    /// For when `try_admit` has failed.
    #[inline]
    pub(super) fn poll(
        mut self: Pin<&mut Self>,
        situation: Situation,
        may_queue: bool,
        cx: &mut Context<'_>,
    ) -> SourceProgress {
        if self.pool().rules().has_keys() {
            return self.poll_lanes(situation);
        }
        let mut this = self.as_mut().project();
        let Some(next) = this.next else {
            return SourceProgress::None;
        };
        if !this.admitter.admission.is_waiting() {
            // A place costs far more than a try, and a map that has other work to do is about to
            // free a slot of its own. But slots that its claim keeps from others must not stand idle.
            let has_rivals = || this.admitter.guard.handle.pool().rules().has_waiters();
            if !(may_queue || this.claim.is_some() && has_rivals()) {
                return SourceProgress::None;
            }
        }
        *this.has_queued = true;
        let applicant = Applicant::of(next.role(), Some(situation.epoch));
        if let Poll::Ready(decision) = this
            .admitter
            .as_mut()
            .poll(applicant, situation.absence, cx)
        {
            return SourceProgress::Decided(decision);
        }
        self.set_claim(true);
        SourceProgress::None
    }

    #[inline(never)]
    fn poll_lanes(self: Pin<&mut Self>, situation: Situation) -> SourceProgress {
        let mut this = self.project();
        let Some(lanes) = this.lanes.get_mut() else {
            return SourceProgress::None;
        };
        if lanes.is_none() {
            // It may have been in the pool's queue before the pool was given keys.
            *this.claim = None;
            this.admitter.as_mut().reset();
        }
        let guard = this.admitter.fields().guard;
        let lanes = lanes.get_or_insert_with(|| Lanes::new(guard, situation));
        lanes.poll(this.next, guard, situation)
    }

    #[inline]
    fn set_claim(self: Pin<&mut Self>, claims: bool) {
        let this = self.project();
        *this.has_queued |= claims;
        let guard = &this.admitter.guard;
        let stands = |claim: &Claim<P>| claim.stands_for(guard.options.priority);
        if !claims {
            *this.claim = None;
        } else if *this.may_claim && !this.claim.as_ref().is_some_and(stands) {
            *this.claim = Claim::new(&guard.handle, guard.options.priority);
        }
    }

    /// Takes out an input, or `with_retries` a retry too, that will never start.
    #[cold]
    pub(super) fn evict(mut self: Pin<&mut Self>, with_retries: bool) -> Option<Next<T, L>> {
        self.as_mut().withdraw(with_retries);
        let this = self.project();
        let lanes = this.lanes.get_mut().and_then(Option::as_mut);
        let older = lanes.and_then(|lanes| lanes.pop_withdrawn());
        older.or_else(|| this.next.take_if(|next| with_retries || next.is_input()))
    }

    /// Goes before `remove_retry`, so that it need not wait.
    pub(super) fn poll_release(self: Pin<&mut Self>, entry: usize, cx: &Context<'_>) -> Poll<()> {
        match &self.next {
            Some(next) if next.is_retry_of(entry) => self.poll_leave_queue(cx),
            _ => Poll::Ready(()),
        }
    }

    /// Takes out the retry of the job in `entry`, which has these `options`, if it is waiting here.
    #[cold]
    pub(super) fn remove_retry(
        self: Pin<&mut Self>,
        entry: usize,
        options: &JobOptions<P>,
    ) -> Option<Next<T, L>> {
        let this = self.project();
        let Some(next) = this.next.take_if(|next| next.is_retry_of(entry)) else {
            return this.lanes.get_mut()?.as_mut()?.remove_retry(entry, options);
        };
        this.admitter.reset();
        Some(next)
    }

    /// Has those same ones leave every line, and keeps them for `evict`.
    #[cold]
    pub(super) fn withdraw(self: Pin<&mut Self>, with_retries: bool) {
        let leaves_queue = self.would_withdraw(with_retries);
        let this = self.project();
        if let Some(Some(lanes)) = this.lanes.get_mut() {
            lanes.withdraw(with_retries);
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
        self.admitter.admission.is_waiting() || self.lanes().is_some_and(|lanes| !lanes.is_empty())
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
        with_retries || self.next.as_ref().is_some_and(Next::is_input)
    }

    /// Leaves every line, before the consumer of a stream gets control.
    #[inline]
    pub(super) fn step_aside(self: Pin<&mut Self>) {
        let this = self.project();
        if let Some(Some(lanes)) = this.lanes.get_mut() {
            lanes.step_aside();
        }
        this.admitter.step_aside();
    }

    /// Undoes `step_aside`.
    #[inline]
    pub(super) fn resume(self: Pin<&mut Self>) {
        let this = self.project();
        if let Some(Some(lanes)) = this.lanes.get_mut() {
            lanes.resume();
        }
    }

    /// The map yields to the executor, with more to do and this many `jobs`. Returns whether the next
    /// has still to queue.
    pub(super) fn end_round(self: Pin<&mut Self>, jobs: usize) -> bool {
        let this = self.project();
        if let Some(Some(lanes)) = this.lanes.get_mut() {
            lanes.end_round(jobs);
        }
        let is_waiting = this.admitter.admission.is_waiting();
        // A map that finds slots free needs no claim, which would keep the rest of them idle.
        if !core::mem::take(this.has_queued) && !is_waiting {
            *this.claim = None;
        }
        this.next.is_some() && !is_waiting
    }

    /// The map is about to sleep. If it is in no line, steering that ends `role` must still wake it.
    pub(super) fn park(
        mut self: Pin<&mut Self>,
        role: Option<Role>,
        epoch: u32,
        cx: &mut Context<'_>,
    ) {
        if self.next.is_none() {
            self.as_mut().set_claim(false);
        }
        let this = self.project();
        let admitter = this.admitter.fields();
        if let Some(Some(lanes)) = this.lanes.get_mut() {
            lanes.park(admitter.alarm, cx);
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
