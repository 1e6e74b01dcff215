use core::{
    fmt,
    pin::Pin,
    task::{Context, Poll},
};

use futures_core::FusedFuture;
use pin_project_lite::pin_project;

use crate::{
    clock::Timer,
    policy::{AnyError, Retry, RetryWhen},
    pool::{
        Job, NoSignal, PoolError, PoolHandle, Unwatched, Watch,
        run::{lifecycle::JobFuture, retries::Retried},
    },
};

impl<P: PoolHandle, X: Future, W> Job<P, X, W> {
    /// [`Pool::retry`](crate::Pool::retry), with these options for each attempt.
    pub fn retry<V, M, F, T, E>(self, retry: Retry<V>, make: M) -> Retrying<P, M, F, V, X, W>
    where
        P::Clock: Timer,
        M: FnMut() -> F,
        F: Future<Output = Result<T, E>>,
        V: RetryWhen<E>,
        W: Watch<F::Output>,
    {
        Retrying {
            plan: Retried::new(retry, self.handle.pool()),
            job: JobFuture::accept(self, None),
            make,
        }
    }
}

pin_project! {
    /// The future of [`Pool::retry`](crate::Pool::retry). Dropping it cancels the job, in or between attempts.
    #[must_use = "`retry` starts nothing by itself: `.await` this, or pass it to your runtime's `spawn`"]
    pub struct Retrying<P: PoolHandle, M, F, V = AnyError, X = NoSignal, W = Unwatched> {
        #[pin]
        job: JobFuture<P, F, X, W>,
        plan: Retried<V>,
        make: M,
    }
}

impl<P, M, F, V, X, W, T, E> Future for Retrying<P, M, F, V, X, W>
where
    P: PoolHandle,
    M: FnMut() -> F,
    F: Future<Output = Result<T, E>>,
    V: RetryWhen<E>,
    X: Future,
    W: Watch<F::Output>,
{
    type Output = Result<Result<T, E>, PoolError>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        this.job.poll(this.plan, |_| Some((this.make)()), cx)
    }
}

impl<P: PoolHandle, M, F, V, X, W> FusedFuture for Retrying<P, M, F, V, X, W>
where
    Self: Future,
{
    fn is_terminated(&self) -> bool {
        self.job.has_ended()
    }
}

impl<P: PoolHandle, M, F, V, X, W> fmt::Debug for Retrying<P, M, F, V, X, W> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.job.describe("Retrying", f)
    }
}
