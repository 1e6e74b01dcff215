//! A service that is not ready until it has a slot.

use alloc::boxed::Box;
use core::{
    fmt, mem,
    pin::Pin,
    task::{Context, Poll, ready},
};

use pin_project_lite::pin_project;
use tower_layer::Layer;
use tower_service::Service;

use super::{BoxError, future::OneRequest};
use crate::pool::{
    Job, JobGuard, Limited, NoSignal, PoolError, PoolHandle, Reserve, Slot, Unwatched, Watch,
};

/// Makes each request a job of a pool, and waits for its slot in `poll_ready`. So `call_all`,
/// `load_shed`, `Buffer` and balancers see that the pool is full.
///
/// The price is that options cannot depend on the request, and that **a service which has been asked
/// whether it is ready keeps its place, and then its slot, until it is called or dropped**. Meanwhile
/// `drain` waits for it, and in a pool with quotas it delays the jobs behind it by about 200 ms.
/// So give each service that may stand idle, as in a balancer, a pool of its own. A clone holds nothing.
///
/// To tower, an error from `poll_ready` is the end of a service, so only a closed pool gives one. After
/// any other refusal, such as a full queue, the service is ready and that one request fails.
///
/// ```
/// use permit_pool::{Pool, tower::BackpressureLayer};
/// use tower::{Service, ServiceBuilder, ServiceExt};
///
/// # smol::block_on(async {
/// let pool = Pool::new(4).shared();
/// let mut service = ServiceBuilder::new()
///     .layer(BackpressureLayer::new(pool.clone()))
///     .service_fn(async |n: u32| Ok::<_, std::io::Error>(n + 1));
/// service.ready().await?;
/// assert_eq!(pool.stats().running, 1);
/// assert_eq!(service.call(1).await?, 2);
/// # Ok::<(), tower::BoxError>(()) }).unwrap();
/// ```
#[derive(Clone)]
pub struct BackpressureLayer<P: PoolHandle, W = Unwatched> {
    job: Job<P, NoSignal, W>,
}

impl<P: PoolHandle> BackpressureLayer<P> {
    /// Makes a layer over a `SharedPool`, a `KeyedPool` or a `&Pool`, whose requests are jobs with
    /// no options.
    pub fn new(pool: P) -> Self {
        let job = Job::new(pool);
        Self { job }
    }

    /// Sets the options that every request has. Unless they include an `outcome`, a response is a
    /// success and an error is a failure.
    ///
    /// ```
    /// use permit_pool::{Pool, Priority, tower::BackpressureLayer};
    ///
    /// let background = BackpressureLayer::new(Pool::new(4).shared()).job(|job| job.priority(Priority::Low));
    /// ```
    pub fn job<W>(
        self,
        describe: impl FnOnce(Job<P>) -> Job<P, NoSignal, W>,
    ) -> BackpressureLayer<P, W> {
        let job = describe(self.job);
        BackpressureLayer { job }
    }
}

impl<P: PoolHandle, W> fmt::Debug for BackpressureLayer<P, W> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("BackpressureLayer").field(&self.job).finish()
    }
}

impl<S, P: PoolHandle, W: Clone> Layer<S> for BackpressureLayer<P, W> {
    type Service = BackpressureService<S, P, W>;

    fn layer(&self, inner: S) -> Self::Service {
        BackpressureService {
            inner,
            layer: self.clone(),
            readiness: Readiness::Unasked,
        }
    }
}

/// A service behind a pool, from [`BackpressureLayer`]. The inner service is never cloned for a request.
///
/// Dropped with a slot that it has not used, it counts as a cancelled job. `call` panics unless
/// `poll_ready` has said that it is ready.
pub struct BackpressureService<S, P: PoolHandle, W = Unwatched> {
    inner: S,
    layer: BackpressureLayer<P, W>,
    readiness: Readiness<P, W>,
}

enum Readiness<P: PoolHandle, W> {
    Unasked,
    Waiting(Pin<Box<Reserve<P, NoSignal, W>>>),
    Decided(Result<(JobGuard<P>, W), PoolError>),
}

impl<P: PoolHandle, W> Readiness<P, W> {
    #[inline]
    fn of(slot: Result<Slot<P, W>, PoolError>) -> Self {
        Self::Decided(slot.map(Slot::into_guard))
    }
}

impl<S, P, W, Request> Service<Request> for BackpressureService<S, P, W>
where
    S: Service<Request, Error: Into<BoxError>>,
    P: PoolHandle,
    W: Watch<Result<S::Response, S::Error>> + Clone,
{
    type Response = S::Response;
    type Error = BoxError;
    type Future = BackpressureFuture<S::Future, P, W>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        loop {
            self.readiness = match &mut self.readiness {
                Readiness::Unasked => match self.layer.job.clone().reserve_now() {
                    Ok(slot) => Readiness::of(slot),
                    Err(job) => Readiness::Waiting(Box::pin(job.reserve())),
                },
                Readiness::Waiting(reserve) => Readiness::of(ready!(reserve.as_mut().poll(cx))),
                Readiness::Decided(Err(PoolError::Closed)) => {
                    return Poll::Ready(Err(PoolError::Closed.into()));
                }
                Readiness::Decided(Err(_)) => return Poll::Ready(Ok(())),
                Readiness::Decided(Ok(_)) => break,
            };
        }
        self.inner.poll_ready(cx).map_err(|error| {
            // It will not be called, and its owner may be in no hurry to drop it.
            self.readiness = Readiness::Unasked;
            error.into()
        })
    }

    fn call(&mut self, request: Request) -> Self::Future {
        let Readiness::Decided(slot) = mem::replace(&mut self.readiness, Readiness::Unasked) else {
            panic!("`call` came before `poll_ready` had said that the service was ready");
        };
        let state = match slot {
            Ok((guard, watch)) => BackpressureState::Running {
                job: guard.run(watch, self.inner.call(request)),
            },
            Err(error) => BackpressureState::Refused { error },
        };
        BackpressureFuture { state }
    }
}

impl<S: Clone, P: PoolHandle, W: Clone> Clone for BackpressureService<S, P, W> {
    fn clone(&self) -> Self {
        self.layer.layer(self.inner.clone())
    }
}

impl<S: fmt::Debug, P: PoolHandle, W> fmt::Debug for BackpressureService<S, P, W> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BackpressureService")
            .field("inner", &self.inner)
            .field(
                "has_slot",
                &matches!(self.readiness, Readiness::Decided(Ok(_))),
            )
            .finish_non_exhaustive()
    }
}

pin_project! {
    /// The future of a [`BackpressureService`]. Dropping it cancels the job.
    #[must_use = "there is no response until this is awaited, and it holds a slot meanwhile"]
    pub struct BackpressureFuture<F, P: PoolHandle, W = Unwatched> {
        #[pin]
        state: BackpressureState<F, P, W>,
    }
}

pin_project! {
    #[project = StateFields]
    enum BackpressureState<F, P: PoolHandle, W> {
        Running { #[pin] job: Limited<P, F, NoSignal, W> },
        Refused { error: PoolError },
    }
}

impl<F, P, W, T, E> Future for BackpressureFuture<F, P, W>
where
    F: Future<Output = Result<T, E>>,
    E: Into<BoxError>,
    P: PoolHandle,
    W: Watch<F::Output>,
{
    type Output = Result<T, BoxError>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let result = match self.project().state.project() {
            StateFields::Running { job } => ready!(job.poll_with(&mut OneRequest, cx)),
            StateFields::Refused { error } => Err(*error),
        };
        Poll::Ready(result?.map_err(Into::into))
    }
}

impl<F, P: PoolHandle, W> fmt::Debug for BackpressureFuture<F, P, W> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BackpressureFuture").finish_non_exhaustive()
    }
}
