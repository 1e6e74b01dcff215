//! `spawn_limited` and its future: a public face on `JobFuture`, with one attempt.

use core::{
    fmt,
    pin::Pin,
    task::{Context, Poll},
};

use futures_core::FusedFuture;
use pin_project_lite::pin_project;

use crate::pool::{
    Job, NoSignal, PoolError, PoolHandle, Unwatched, Watch,
    run::{
        attempt::{Once, Plan},
        lifecycle::JobFuture,
    },
};

impl<P: PoolHandle, X: Future, W> Job<P, X, W> {
    /// [`Pool::spawn_limited`](crate::Pool::spawn_limited), with these options.
    #[inline]
    pub fn spawn_limited<F>(self, future: F) -> Limited<P, F, X, W>
    where
        F: Future,
        W: Watch<F::Output>,
    {
        let job = JobFuture::accept(self, Some(future));
        Limited { job }
    }
}

pin_project! {
    /// The future of [`Pool::spawn_limited`](crate::Pool::spawn_limited). It holds the job's
    /// future once, unboxed.
    ///
    /// Dropping it cancels the job: it leaves the queue, or its future is dropped and its slot is
    /// given back.
    ///
    /// A job that is kept and not polled is still given its slot in its turn, and keeps it. Its turn at
    /// a rate or among keys passes to the next in line after about 200 ms, and it is first again when it
    /// is polled. On bare metal, though, it holds up those behind it.
    #[must_use = "`spawn_limited` starts nothing by itself: `.await` this, or pass it to your runtime's `spawn`"]
    pub struct Limited<P: PoolHandle, F, X = NoSignal, W = Unwatched> {
        #[pin]
        pub(crate) job: JobFuture<P, F, X, W>,
    }
}

impl<P: PoolHandle, F: Future, X: Future, W: Watch<F::Output>> Limited<P, F, X, W> {
    /// `plan` must not retry, since there is only the one future.
    #[inline]
    pub(crate) fn poll_with(
        self: Pin<&mut Self>,
        plan: &mut impl Plan<F::Output>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<F::Output, PoolError>> {
        self.project().job.poll(plan, |_| None, cx)
    }
}

impl<P: PoolHandle, F: Future, X: Future, W: Watch<F::Output>> Future for Limited<P, F, X, W> {
    type Output = Result<F::Output, PoolError>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.poll_with(&mut Once, cx)
    }
}

impl<P: PoolHandle, F: Future, X: Future, W: Watch<F::Output>> FusedFuture for Limited<P, F, X, W> {
    fn is_terminated(&self) -> bool {
        self.job.has_ended()
    }
}

impl<P: PoolHandle, F, X, W> fmt::Debug for Limited<P, F, X, W> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.job.describe("Limited", f)
    }
}
