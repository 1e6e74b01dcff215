//! Retries whose last attempt keeps its slot.

use core::{
    fmt,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use pin_project_lite::pin_project;

use crate::{
    policy::{AnyError, Outcome, RetryWhen},
    pool::{
        EndReason, JobGuard, NoSignal, Pool, PoolClock, PoolError, PoolHandle, Retrying, Unwatched,
        Watch,
        run::{attempt::Plan, lifecycle::JobFuture, retries::Retried},
    },
};

impl<P: PoolHandle, M, F, V, X, W> Retrying<P, M, F, V, X, W> {
    /// Hands over the last attempt's slot with its output, for work that goes on afterwards, such as
    /// reading the body of a response. That attempt's [report](crate::Job::report) takes effect at
    /// once, except that its outcome counts when the slot is dropped.
    ///
    /// ```
    /// use std::{future::ready, time::Duration};
    ///
    /// use permit_pool::{Backoff, Pool, Retry, clock::ManualClock};
    ///
    /// let pool = Pool::builder(4).clock(ManualClock::new()).build();
    /// let mut heads = [Err(503), Ok(200)].into_iter();
    /// let retry = Retry::new(Backoff::exponential(Duration::ZERO));
    /// let (head, slot) = smol::block_on(pool.retry(retry, || ready(heads.next().unwrap())).keep_slot())?;
    /// assert_eq!((head, pool.stats().running), (Ok(200), 1));
    /// drop(slot);
    /// assert_eq!((pool.stats().running, pool.stats().succeeded), (0, 1));
    /// # Ok::<(), permit_pool::PoolError>(())
    /// ```
    pub fn keep_slot(self) -> KeepSlot<P, M, F, V, X, W> {
        KeepSlot {
            job: self.job,
            plan: Keeping {
                retried: self.plan,
                outcome: None,
            },
            make: self.make,
        }
    }
}

struct Keeping<V> {
    retried: Retried<V>,
    /// Of the last attempt.
    outcome: Option<Outcome>,
}

impl<T, E, V: RetryWhen<E>> Plan<Result<T, E>> for Keeping<V> {
    const RETRIES: bool = true;
    const KEEPS_SLOT: bool = true;

    fn outcome(output: &Result<T, E>) -> Option<Outcome> {
        Retried::<V>::outcome(output)
    }

    fn asking<P: PoolHandle>(&mut self, guard: &mut JobGuard<P>) {
        Plan::<Result<T, E>>::asking(&mut self.retried, guard);
    }

    fn next_attempt<C: PoolClock>(
        &mut self,
        pool: &Pool<C>,
        result: &Result<Result<T, E>, PoolError>,
        delay_left: impl FnOnce(Duration) -> Duration,
    ) -> Option<Duration> {
        self.retried.next_attempt(pool, result, delay_left)
    }

    fn keep_outcome(&mut self, outcome: Option<Outcome>) {
        self.outcome = outcome;
    }
}

pin_project! {
    /// The future of [`Retrying::keep_slot`]. Dropping it cancels the job, in or between attempts.
    #[must_use = "`retry` starts nothing by itself: `.await` this, or pass it to your runtime's `spawn`"]
    pub struct KeepSlot<P: PoolHandle, M, F, V = AnyError, X = NoSignal, W = Unwatched> {
        #[pin]
        job: JobFuture<P, F, X, W>,
        plan: Keeping<V>,
        make: M,
    }
}

impl<P, M, F, V, X, W, T, E> Future for KeepSlot<P, M, F, V, X, W>
where
    P: PoolHandle,
    M: FnMut() -> F,
    F: Future<Output = Result<T, E>>,
    V: RetryWhen<E>,
    X: Future,
    W: Watch<F::Output>,
{
    type Output = Result<(Result<T, E>, KeptSlot<P>), PoolError>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        let make = |_: &_| Some((this.make)());
        let output = ready!(this.job.as_mut().poll(this.plan, make, cx))?;
        let slot = KeptSlot {
            guard: this.job.take_guard(),
            outcome: this.plan.outcome,
        };
        Poll::Ready(Ok((output, slot)))
    }
}

impl<P: PoolHandle, M, F, V, X, W> fmt::Debug for KeepSlot<P, M, F, V, X, W> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.job.describe("KeepSlot", f)
    }
}

/// The slot of a job's last attempt, from [`Retrying::keep_slot`]. Dropping it gives it back, and
/// completes the job.
#[must_use = "the slot is given back as soon as this is dropped"]
#[clippy::has_significant_drop]
pub struct KeptSlot<P: PoolHandle> {
    guard: JobGuard<P>,
    outcome: Option<Outcome>,
}

impl<P: PoolHandle> KeptSlot<P> {
    /// Gives the slot back with another outcome than its attempt's, as when the rest of the work failed.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// use permit_pool::{Backoff, Outcome, Pool, Retry, clock::ManualClock};
    ///
    /// let pool = Pool::builder(4).clock(ManualClock::new()).build();
    /// let job = pool.retry(Retry::new(Backoff::exponential(Duration::ZERO)), async || Ok::<_, ()>(200));
    /// let (_, slot) = smol::block_on(job.keep_slot())?;
    /// slot.finish(Outcome::Failure);
    /// assert_eq!((pool.stats().succeeded, pool.stats().failed), (0, 1));
    /// # Ok::<(), permit_pool::PoolError>(())
    /// ```
    pub fn finish(mut self, outcome: Outcome) {
        self.outcome = Some(outcome);
    }
}

impl<P: PoolHandle> Drop for KeptSlot<P> {
    fn drop(&mut self) {
        self.guard.finish(self.outcome, None, EndReason::Completed);
    }
}

impl<P: PoolHandle> fmt::Debug for KeptSlot<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KeptSlot")
            .field("weight", &self.guard.options.weight)
            .finish_non_exhaustive()
    }
}
