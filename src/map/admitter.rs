//! A map's one way into its pool. Its inputs and retries go through it one at a time, so a map takes
//! one place in the queue however many inputs it has.

use core::{
    pin::Pin,
    task::{Context, Poll},
};

use pin_project_lite::pin_project;

use crate::pool::{
    Admission, Applicant, EndReason, JobGuard, JobOptions, Pool, PoolError, PoolHandle,
};

pin_project! {
    pub(super) struct Admitter<P: PoolHandle> {
        #[pin]
        admission: Admission<P>,
        // Holds a slot from when it is granted until its job starts.
        guard: JobGuard<P>,
        options: JobOptions<P::Clock>,
    }
}

impl<P: PoolHandle> Admitter<P> {
    pub(super) fn new(handle: P, options: JobOptions<P::Clock>) -> Self {
        Self {
            admission: Admission::new(),
            guard: JobGuard::new(handle),
            options,
        }
    }

    #[inline]
    pub(super) fn handle(&self) -> &P {
        &self.guard.handle
    }

    #[inline]
    pub(super) fn pool(&self) -> &Pool<P::Clock> {
        self.handle().pool()
    }

    #[inline]
    pub(super) fn options(&self) -> &JobOptions<P::Clock> {
        &self.options
    }

    #[inline]
    pub(super) fn set_weight(self: Pin<&mut Self>, weight: u32) {
        self.project().options.set_weight(weight);
    }

    /// Joins the queue only if `may_queue`. A place costs far more than a try, and a map that has
    /// other work to do is about to free a slot of its own.
    #[inline]
    pub(super) fn poll(
        self: Pin<&mut Self>,
        applicant: Applicant,
        may_queue: bool,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), PoolError>> {
        let this = self.project();
        if may_queue || this.admission.is_waiting() {
            this.admission.poll(this.guard, this.options, applicant, cx)
        } else if this.admission.try_enter(this.guard, this.options.weight) {
            Poll::Ready(Ok(()))
        } else {
            Poll::Pending
        }
    }

    #[inline]
    pub(super) fn hand_slot_to(self: Pin<&mut Self>, job: &mut JobGuard<P>) {
        job.take_slot_from(self.project().guard);
    }

    /// Counts an input that never started.
    #[cold]
    pub(super) fn count_refusal(self: Pin<&mut Self>, error: PoolError) {
        let guard = self.project().guard;
        if guard.accept().is_ok() {
            guard.end(EndReason::of_error(error));
        }
    }

    /// Gives up the place or the slot, but not the applicant's deadline.
    #[inline]
    pub(super) fn step_aside(self: Pin<&mut Self>) {
        if self.admission.is_waiting() {
            let this = self.project();
            this.admission.step_aside();
            this.guard.vacate(None);
        }
    }

    pub(super) fn reset(self: Pin<&mut Self>) {
        let this = self.project();
        this.admission.reset();
        this.guard.vacate(None);
    }
}
