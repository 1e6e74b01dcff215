//! A slot that has been reserved, and running a future in it.

use core::{
    fmt,
    pin::Pin,
    task::{Context, Poll},
};

use futures_core::FusedFuture;
use pin_project_lite::pin_project;

use crate::{
    clock::Timer,
    policy::Report,
    pool::{
        EndReason, JobGuard, Limited, NoSignal, PoolError, PoolHandle, Unwatched, Watch, Watched,
        run::{
            attempt::{Attempt, Stage},
            lifecycle::JobFuture,
        },
    },
};

/// An accepted job that has no future yet.
pub(super) struct Booking<P: PoolHandle, W> {
    pub(super) guard: JobGuard<P>,
    pub(super) watch: W,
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
    pub(super) fn new(mut booking: Booking<P, W>) -> Self {
        booking.guard.begin();
        Self(Some(booking))
    }

    #[cfg(feature = "std")]
    pub(crate) fn options(&self) -> &crate::pool::JobOptions<P> {
        &self
            .0
            .as_ref()
            .expect("a slot has its booking")
            .guard
            .options
    }

    #[inline]
    fn into_booking(mut self) -> Booking<P, W> {
        self.0.take().expect("a slot has its booking until now")
    }

    #[inline]
    fn into_job<F>(self, future: F) -> Limited<P, F, NoSignal, W> {
        let Booking { guard, watch } = self.into_booking();
        let job = JobFuture::new(
            Attempt::new(guard, Some(future), Stage::Entered),
            NoSignal,
            watch,
        );
        Limited { job }
    }

    /// Gives back a slot that was held as a guard, with what its job has learned. The report takes
    /// effect before the slot passes on.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// use permit_pool::{Outcome, Pool, Report, clock::ManualClock};
    ///
    /// let pool = Pool::builder(8).clock(ManualClock::new()).build();
    /// let slot = pool.try_reserve()?;
    /// slot.finish(Report::new(Outcome::Overload).retry_after(Duration::from_secs(30)))?;
    /// assert_eq!((pool.stats().overloaded, pool.paused_for()), (1, Some(Duration::from_secs(30))));
    /// # Ok::<(), permit_pool::PoolError>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`UnknownMeter`](PoolError::UnknownMeter), if the report names a meter that nothing on the
    /// job's way has. The rest of it takes effect, and the slot is given back.
    pub fn finish(self, report: Report) -> Result<(), PoolError>
    where
        P::Clock: Timer,
    {
        let mut guard = self.into_booking().guard;
        let keys_have = |meter| guard.holds_keys() && guard.keys_have(meter);
        let checked = guard.handle.pool().check_report(&report, keys_have);
        guard.finish(Some(report.outcome()), Some(&report), EndReason::Completed);
        checked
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
        let weight = self
            .0
            .as_ref()
            .map_or(0, |booking| booking.guard.options.weight);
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

/// For the tower layers, whose jobs do not begin and end with one future.
#[cfg(feature = "tower")]
mod layers {
    use super::*;
    use crate::pool::{Admission, Job};

    impl<P: PoolHandle, W> Job<P, NoSignal, W> {
        /// Like `try_reserve`, but a job that would have to wait comes back, and is not counted.
        #[inline]
        pub(crate) fn reserve_now(self) -> Result<Result<Slot<P, W>, PoolError>, Self> {
            if self.handle.pool().is_closed() {
                return Err(self);
            }
            let (mut guard, watch) = (JobGuard::new(self.handle, self.options), self.watch);
            if core::pin::pin!(Admission::new()).try_enter(&mut guard) {
                return Ok(guard.accept().map(|()| Slot::new(Booking { guard, watch })));
            }
            Err(Job {
                handle: guard.handle.clone(),
                options: guard.options.clone(),
                signal: NoSignal,
                watch,
            })
        }
    }

    impl<P: PoolHandle, W> Slot<P, W> {
        /// Unlike a slot, a guard that is dropped counts as cancelled.
        #[inline]
        pub(crate) fn into_guard(self) -> (JobGuard<P>, W) {
            let Booking { guard, watch } = self.into_booking();
            (guard, watch)
        }
    }

    impl<P: PoolHandle> JobGuard<P> {
        /// Runs `future` in a slot that may have stood idle, which is no part of the job's latency.
        #[inline]
        pub(crate) fn run<F, W>(mut self, watch: W, future: F) -> Limited<P, F, NoSignal, W> {
            if self.handle.pool().measures_time() {
                self.note_time(self.handle.pool().now());
            }
            Slot(Some(Booking { guard: self, watch })).into_job(future)
        }
    }
}
