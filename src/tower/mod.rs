//! Layers that put a tower service behind a pool, or behind a rate for each client.
//!
//! | layer | a request | a refusal is |
//! |---|---|---|
//! | `HttpLayer` (feature `http`) | waits in its future, and holds its slot until the response's body ends | a 503 or a 429 |
//! | `RateLayer` (feature `http`) | pays its key's tokens, and never waits for them | a 429 |
//! | [`PoolLayer`] | waits in its future, with options that may depend on it | an error |
//! | [`BackpressureLayer`] | is not taken until `poll_ready` has a slot for it | an error |

mod backpressure;
mod describe;
mod future;
#[cfg(feature = "http")]
mod http;

use core::{
    fmt, mem,
    task::{Context, Poll},
};

use tower_layer::Layer;
use tower_service::Service;

#[cfg(feature = "http")]
pub use self::http::*;
pub use backpressure::{BackpressureFuture, BackpressureLayer, BackpressureService};
pub use describe::{DescribeJob, PlainJob};
pub use future::ResponseFuture;

use crate::pool::{Job, NoClock, PoolClock, SharedPool, Watch};

/// What a [`PoolService`] fails with: the inner service's error, or a [`PoolError`](crate::PoolError).
pub type BoxError = alloc::boxed::Box<dyn core::error::Error + Send + Sync>;

/// Makes each request a job of a pool, which any number of services can share.
///
/// A request waits for its slot in its response future, because its priority and weight are not
/// known in `poll_ready`. So an idle or ready clone holds no slot, and `poll_ready` reports only on
/// the inner service. Bound the waiting with [`max_queued`](crate::PoolBuilder::max_queued).
///
/// The inner service is called once the job has its slot, and keeps it until the response is ready.
/// Unless the job has an `outcome`, a response is a success and an error is a failure. An HTTP
/// response is ready before its body is sent, so use `HttpLayer` for those.
///
/// ```
/// use permit_pool::{Pool, Priority, tower::PoolLayer};
/// use tower::{ServiceBuilder, ServiceExt};
///
/// let pool = Pool::builder(8).max_queued(100).build().shared();
/// let layer = PoolLayer::new(pool).job(|path: &&str, job| match *path {
///     "/checkout" => job.priority(Priority::High),
///     _ => job.weight(2),
/// });
/// let service = ServiceBuilder::new()
///     .layer(layer)
///     .service_fn(|path: &'static str| async move { Ok::<_, std::io::Error>(path.len()) });
/// assert_eq!(smol::block_on(service.oneshot("/checkout")).unwrap(), 9);
/// ```
pub struct PoolLayer<C: PoolClock = NoClock, J = PlainJob> {
    pool: SharedPool<C>,
    describe: J,
}

impl<C: PoolClock> PoolLayer<C> {
    /// Makes a layer whose requests are jobs with no options.
    pub fn new(pool: SharedPool<C>) -> Self {
        Self {
            pool,
            describe: PlainJob,
        }
    }

    /// Sets each job's options from its request: any of those that [`Job`] has, such as a priority,
    /// a weight, timeouts, or an outcome, which is read from the inner service's `Result`.
    pub fn job<Request, J, X, W>(self, describe: J) -> PoolLayer<C, J>
    where
        J: Fn(&Request, Job<SharedPool<C>>) -> Job<SharedPool<C>, X, W>,
    {
        PoolLayer {
            pool: self.pool,
            describe,
        }
    }
}

impl<C: PoolClock, J: Clone> Clone for PoolLayer<C, J> {
    fn clone(&self) -> Self {
        Self {
            pool: self.pool.clone(),
            describe: self.describe.clone(),
        }
    }
}

impl<C: PoolClock, J> fmt::Debug for PoolLayer<C, J> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PoolLayer")
            .field("pool", &self.pool)
            .finish_non_exhaustive()
    }
}

impl<S, C: PoolClock, J: Clone> Layer<S> for PoolLayer<C, J> {
    type Service = PoolService<S, C, J>;

    fn layer(&self, inner: S) -> Self::Service {
        PoolService {
            inner,
            layer: self.clone(),
        }
    }
}

/// A service behind a pool, from [`PoolLayer`].
///
/// The inner service is cloned for each request, which takes the one that was made ready along
/// while it waits. So each call is made on a different clone, and state that the calls share must
/// be behind an `Arc`.
pub struct PoolService<S, C: PoolClock = NoClock, J = PlainJob> {
    inner: S,
    layer: PoolLayer<C, J>,
}

impl<S, C, J, Request> Service<Request> for PoolService<S, C, J>
where
    S: Service<Request, Error: Into<BoxError>> + Clone,
    C: PoolClock,
    J: DescribeJob<Request, SharedPool<C>, Watch: Watch<Result<S::Response, S::Error>>>,
{
    type Response = S::Response;
    type Error = BoxError;
    type Future = ResponseFuture<S, Request, S::Future, C, J::Signal, J::Watch>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.inner.poll_ready(cx).map_err(Into::into)
    }

    fn call(&mut self, request: Request) -> Self::Future {
        // Readiness belongs to the instance that was polled, so that one goes with the request.
        let unready = self.inner.clone();
        let ready = mem::replace(&mut self.inner, unready);
        let job = self
            .layer
            .describe
            .describe(&request, self.layer.pool.job());
        ResponseFuture::new(job, ready, request)
    }
}

impl<S: Clone, C: PoolClock, J: Clone> Clone for PoolService<S, C, J> {
    fn clone(&self) -> Self {
        self.layer.layer(self.inner.clone())
    }
}

impl<S: fmt::Debug, C: PoolClock, J> fmt::Debug for PoolService<S, C, J> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PoolService")
            .field("inner", &self.inner)
            .field("pool", &self.layer.pool)
            .finish_non_exhaustive()
    }
}
