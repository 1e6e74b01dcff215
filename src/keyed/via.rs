//! The ways into a pool for a job with upstreams. Each hands over the index of the one that was chosen.

use core::{
    fmt,
    pin::Pin,
    task::{Context, Poll},
};

use pin_project_lite::pin_project;

use super::{KeyedHandle, Upstreams};
use crate::{
    policy::{AnyError, Retry, RetryWhen},
    pool::{
        Denial, Job, JobFuture, NoSignal, Once, PoolError, PoolHandle, Reserve, Retried, Slot,
        Unwatched, Watch,
    },
};

/// A job that needs one of some [`Upstreams`], from [`Job::via`].
#[derive(Clone, Debug)]
#[must_use = "these are only options; follow them with `run`, `retry` or `reserve`"]
pub struct Via<P: PoolHandle, X = NoSignal, W = Unwatched>(Job<P, X, W>);

impl<P: KeyedHandle, X, W> Job<P, X, W> {
    /// Has the job take any one of the [`Upstreams`] too, along with all the rest. It comes after the
    /// other options.
    ///
    /// # Panics
    ///
    /// If `upstreams` were made by another pool.
    #[track_caller]
    pub fn via(mut self, upstreams: &Upstreams<P::Clock>) -> Via<P, X, W> {
        let set = upstreams.open_set().lend_to(self.handle.pool());
        self.options.change_way(|way| way.upstreams = Some(set));
        Via(self)
    }
}

impl<P: KeyedHandle, X: Future, W> Via<P, X, W> {
    /// [`Job::spawn_limited`], for the future that `make` returns once the job has its upstream.
    pub fn run<M, F>(self, make: M) -> RunVia<P, M, F, X, W>
    where
        M: FnOnce(usize) -> F,
        F: Future,
        W: Watch<F::Output>,
    {
        let (job, make) = (JobFuture::accept(self.0, None), Some(make));
        RunVia { job, make }
    }

    /// [`Job::retry`]. Each attempt prefers an upstream that the job has not tried.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// use permit_pool::{Backoff, KeyedPool, PerKey, Pool, Retry, clock::AsyncIoClock};
    ///
    /// let tenants: KeyedPool<String, _> = Pool::builder(50).clock(AsyncIoClock::new()).build().keyed(PerKey::new(4));
    /// let upstreams = tenants.upstreams([PerKey::new(8), PerKey::new(2)]);
    /// let retry = Retry::new(Backoff::exponential(Duration::from_millis(1))).attempts(2);
    /// let replies = [Err("down"), Ok("answer")];
    /// let call = tenants.job().key("acme").via(&upstreams).retry(retry, |index| async move { replies[index] });
    /// assert_eq!(smol::block_on(call), Ok(Ok("answer")));
    /// ```
    pub fn retry<V, M, F, T, E>(self, retry: Retry<V>, make: M) -> RetryVia<P, M, F, V, X, W>
    where
        M: FnMut(usize) -> F,
        F: Future<Output = Result<T, E>>,
        V: RetryWhen<E>,
        W: Watch<F::Output>,
    {
        RetryVia {
            plan: Retried::new(retry, self.0.handle.pool()),
            job: JobFuture::accept(self.0, None),
            make,
        }
    }

    /// [`Job::reserve`]. The slot holds the upstream too.
    pub fn reserve(self) -> ReserveVia<P, X, W> {
        let reserve = self.0.reserve();
        ReserveVia { reserve }
    }
}

impl<P: KeyedHandle, W> Via<P, NoSignal, W> {
    /// [`Job::try_reserve`].
    pub fn try_reserve(self) -> Result<(usize, Slot<P, W>), PoolError> {
        self.0.try_reserve().map(with_index)
    }

    /// [`Job::try_admit`].
    pub fn try_admit(self) -> Result<(usize, Slot<P, W>), Denial> {
        self.0.try_admit().map(with_index)
    }
}

fn with_index<P: PoolHandle, W>(slot: Slot<P, W>) -> (usize, Slot<P, W>) {
    (slot.options().upstream(), slot)
}

pin_project! {
    /// The future of [`Via::run`]. Dropping it cancels the job.
    #[must_use = "`run` starts nothing by itself: `.await` this, or pass it to your runtime's `spawn`"]
    pub struct RunVia<P: PoolHandle, M, F, X = NoSignal, W = Unwatched> {
        #[pin]
        job: JobFuture<P, F, X, W>,
        make: Option<M>,
    }
}

impl<P, M, F, X, W> Future for RunVia<P, M, F, X, W>
where
    P: PoolHandle,
    M: FnOnce(usize) -> F,
    F: Future,
    X: Future,
    W: Watch<F::Output>,
{
    type Output = Result<F::Output, PoolError>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        (this.job).poll(
            &mut Once,
            |options| Some(this.make.take()?(options.upstream())),
            cx,
        )
    }
}

pin_project! {
    /// The future of [`Via::retry`]. Dropping it cancels the job, in or between attempts.
    #[must_use = "`retry` starts nothing by itself: `.await` this, or pass it to your runtime's `spawn`"]
    pub struct RetryVia<P: PoolHandle, M, F, V = AnyError, X = NoSignal, W = Unwatched> {
        #[pin]
        job: JobFuture<P, F, X, W>,
        plan: Retried<V>,
        make: M,
    }
}

impl<P, M, F, V, X, W, T, E> Future for RetryVia<P, M, F, V, X, W>
where
    P: PoolHandle,
    M: FnMut(usize) -> F,
    F: Future<Output = Result<T, E>>,
    V: RetryWhen<E>,
    X: Future,
    W: Watch<F::Output>,
{
    type Output = Result<Result<T, E>, PoolError>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        (this.job).poll(
            this.plan,
            |options| Some((this.make)(options.upstream())),
            cx,
        )
    }
}

pin_project! {
    /// The future of [`Via::reserve`]. Dropping it leaves the queue.
    #[must_use = "no slot is reserved until this is awaited"]
    pub struct ReserveVia<P: PoolHandle, X = NoSignal, W = Unwatched> {
        #[pin]
        reserve: Reserve<P, X, W>,
    }
}

impl<P: PoolHandle, X: Future, W> Future for ReserveVia<P, X, W> {
    type Output = Result<(usize, Slot<P, W>), PoolError>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.project().reserve.poll(cx).map_ok(with_index)
    }
}

impl<P: PoolHandle, M, F, X, W> fmt::Debug for RunVia<P, M, F, X, W> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.job.describe("RunVia", f)
    }
}

impl<P: PoolHandle, M, F, V, X, W> fmt::Debug for RetryVia<P, M, F, V, X, W> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.job.describe("RetryVia", f)
    }
}

impl<P: PoolHandle, X, W> fmt::Debug for ReserveVia<P, X, W> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ReserveVia").field(&self.reserve).finish()
    }
}
