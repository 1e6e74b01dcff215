use core::{
    fmt,
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use futures_core::FusedFuture;
use pin_project_lite::pin_project;

use crate::pool::{
    Job, NoSignal, Pool, PoolClock, PoolError, PoolHandle, Unwatched, Watch, events,
    run::lifecycle::{JobFuture, Next, Plan},
};
use crate::{
    clock::Timer,
    policy::{AnyError, History, Retry, RetryWhen},
};

impl<P: PoolHandle, X: Future, W> Job<P, X, W> {
    /// [`Pool::retry`], with these options for each attempt.
    pub fn retry<V, M, F, T, E>(self, retry: Retry<V>, make: M) -> Retrying<P, M, F, V, X, W>
    where
        P::Clock: Timer,
        M: FnMut() -> F,
        F: Future<Output = Result<T, E>>,
        V: RetryWhen<E>,
        W: Watch<F::Output>,
    {
        let handle = self.handle.clone();
        let salt = handle.pool().retry_salt();
        Retrying {
            job: JobFuture::accept(self, None),
            plan: Attempts {
                handle,
                make,
                retry,
                salt,
                history: None,
            },
        }
    }
}

impl<C: PoolClock> Pool<C> {
    /// Differs between the jobs of a pool, and repeats from run to run.
    pub(crate) fn retry_salt(&self) -> u64 {
        self.clocked.get().map_or(0, |clocked| clocked.next_salt())
    }

    /// When to try again after an attempt that ended in `result`, if at all.
    pub(crate) fn next_attempt<T, E>(
        &self,
        retry: &Retry<impl RetryWhen<E>>,
        history: &mut History,
        result: &Result<Result<T, E>, PoolError>,
    ) -> Option<Duration> {
        let error = match result {
            Ok(Err(error)) => Some(error),
            Err(PoolError::Timeout) => None,
            Ok(Ok(_)) | Err(_) => return None,
        };
        let now = self.now();
        let due = retry.next_attempt(history, error, now)?;
        events::retrying(history.failures, due - now);
        Some(due)
    }
}

struct Attempts<P, M, V> {
    handle: P,
    make: M,
    retry: Retry<V>,
    salt: u64,
    /// From the first poll on.
    history: Option<History>,
}

impl<P, M, F, V, T, E> Plan<F> for Attempts<P, M, V>
where
    P: PoolHandle,
    M: FnMut() -> F,
    F: Future<Output = Result<T, E>>,
    V: RetryWhen<E>,
{
    fn make(&mut self) -> Option<F> {
        Some((self.make)())
    }

    fn after(&mut self, result: &Result<F::Output, PoolError>) -> Next {
        let pool = self.handle.pool();
        self.history
            .as_mut()
            .and_then(|history| pool.next_attempt(&self.retry, history, result))
            .map_or(Next::End, Next::RetryAt)
    }
}

pin_project! {
    /// The future of [`Pool::retry`]. Dropping it cancels the job, in or between attempts.
    #[must_use = "`retry` starts nothing by itself: `.await` this, or pass it to your runtime's `spawn`"]
    pub struct Retrying<P: PoolHandle, M, F, V = AnyError, X = NoSignal, W = Unwatched> {
        #[pin]
        job: JobFuture<P, F, X, W>,
        plan: Attempts<P, M, V>,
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
        let Attempts {
            handle,
            salt,
            history,
            ..
        } = &mut *this.plan;
        history.get_or_insert_with(|| History::new(handle.pool().now(), *salt));
        this.job.poll(this.plan, cx)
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
