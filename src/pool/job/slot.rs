//! A slot that has been reserved, and running a future in it.

use core::{
    fmt,
    pin::Pin,
    task::{Context, Poll},
};

use futures_core::FusedFuture;
use pin_project_lite::pin_project;

use crate::pool::{
    Limited, NoSignal, PoolHandle, Unwatched, Watch, Watched, counters::EndReason, job::JobOptions,
    run::guard::JobGuard, run::lifecycle::JobFuture,
};

/// An accepted job that has no future yet.
pub(crate) struct Booking<P: PoolHandle, W> {
    pub(crate) guard: JobGuard<P>,
    pub(crate) options: JobOptions<P::Clock>,
    pub(crate) watch: W,
}

/// A share of a pool's limit, from [`Pool::reserve`](crate::Pool::reserve): a `Slot<&Pool>` or a
/// `Slot<SharedPool>`.
///
/// [`run`](Self::run) a future in it, or hold it as a guard. Dropping it gives it back, and counts
/// as a completed job.
#[must_use = "the slot is given back as soon as this is dropped"]
#[clippy::has_significant_drop]
pub struct Slot<P: PoolHandle, W = Unwatched>(Option<Booking<P, W>>);

impl<P: PoolHandle, W> Slot<P, W> {
    #[inline]
    pub(crate) fn new(booking: Booking<P, W>) -> Self {
        Self(Some(booking))
    }

    #[inline]
    fn into_job<F>(mut self, future: F) -> Limited<P, F, NoSignal, W> {
        let booking = self.0.take().expect("a slot has its booking until now");
        let job = JobFuture::entered(
            booking.guard,
            booking.options,
            future,
            NoSignal,
            booking.watch,
        );
        Limited { job }
    }
}

impl<P: PoolHandle> Slot<P> {
    /// Wraps `future`, so that the slot is given back when it finishes, panics or is dropped.
    #[inline]
    pub fn run<F: Future>(self, future: F) -> Run<P, F> {
        let job = self.into_job(future);
        Run { job }
    }
}

impl<P: PoolHandle, J> Slot<P, Watched<J>> {
    /// Wraps `future` under the job's [`timeout`](crate::Job::timeout) and
    /// [`outcome`](crate::Job::outcome), so here the output is a `Result`.
    #[inline]
    pub fn run<F>(self, future: F) -> Limited<P, F, NoSignal, Watched<J>>
    where
        F: Future,
        Watched<J>: Watch<F::Output>,
    {
        self.into_job(future)
    }
}

impl<P: PoolHandle, W> Drop for Slot<P, W> {
    #[inline]
    fn drop(&mut self) {
        if let Some(booking) = &mut self.0 {
            booking.guard.end(EndReason::Completed);
        }
    }
}

impl<P: PoolHandle, W> fmt::Debug for Slot<P, W> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let weight = self.0.as_ref().map_or(0, |booking| booking.options.weight);
        f.debug_struct("Slot").field("weight", &weight).finish()
    }
}

pin_project! {
    /// The future of [`Slot::run`]. Dropping it drops the job and gives the slot back.
    #[must_use = "`run` starts nothing by itself: `.await` this, or pass it to your runtime's `spawn`"]
    pub struct Run<P: PoolHandle, F> {
        #[pin]
        job: Limited<P, F>,
    }
}

impl<P: PoolHandle, F: Future> Future for Run<P, F> {
    type Output = F::Output;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        self.project().job.poll(cx).map(|result| match result {
            Ok(output) => output,
            Err(_) => unreachable!("the job has its slot, and no timeout or signal"),
        })
    }
}

impl<P: PoolHandle, F: Future> FusedFuture for Run<P, F> {
    fn is_terminated(&self) -> bool {
        self.job.is_terminated()
    }
}

impl<P: PoolHandle, F> fmt::Debug for Run<P, F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.job.job.describe("Run", f)
    }
}
