use core::{
    fmt,
    future::poll_fn,
    pin::{Pin, pin},
    task::{Context, Poll},
};

use futures_core::FusedFuture;
use pin_project_lite::pin_project;

use crate::{
    clock::Timer,
    policy::{AnyError, Retry, RetryWhen},
    pool::{
        Job, NoSignal, PoolError, PoolHandle, Unwatched, Watch,
        run::{
            attempt::Attempt,
            lifecycle::{JobFuture, accept},
            retries::Retried,
        },
    },
    sync::LoanCell,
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

    /// [`Pool::retry_mut`](crate::Pool::retry_mut), with these options for each attempt.
    #[must_use = "`retry_mut` starts nothing by itself: `.await` this"]
    pub fn retry_mut<V, T, E>(
        self,
        retry: Retry<V>,
        attempt: impl AsyncFnMut() -> Result<T, E>,
    ) -> impl Future<Output = Result<Result<T, E>, PoolError>>
    where
        P::Clock: Timer,
        V: RetryWhen<E>,
        W: Watch<Result<T, E>>,
    {
        let mut plan = Retried::new(retry, self.handle.pool());
        // Not in the block, so that `close` and `drain` count it from this call, as they do any job.
        let (guard, stage) = accept(self.handle, self.options);
        let (signal, watch, attempt) = (self.signal, self.watch, LoanCell::new(Some(attempt)));
        async move {
            let make = |_: &_| {
                let mut attempt = attempt.lend().expect("the last attempt has been dropped");
                Some(async move { (*attempt)().await })
            };
            let mut job = pin!(JobFuture::new(
                Attempt::new(guard, None, stage),
                signal,
                watch
            ));
            poll_fn(|cx| job.as_mut().poll(&mut plan, make, cx)).await
        }
    }
}

pin_project! {
    /// The future of [`Pool::retry`](crate::Pool::retry). Dropping it cancels the job, in or between attempts.
    #[must_use = "`retry` starts nothing by itself: `.await` this, or pass it to your runtime's `spawn`"]
    pub struct Retrying<P: PoolHandle, M, F, V = AnyError, X = NoSignal, W = Unwatched> {
        #[pin]
        pub(super) job: JobFuture<P, F, X, W>,
        pub(super) plan: Retried<V>,
        pub(super) make: M,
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
