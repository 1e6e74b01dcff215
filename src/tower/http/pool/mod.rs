//! An HTTP service behind a pool.

mod bell;
mod body;
mod future;
mod length;
mod stalls;
mod status;
mod sweeper;

use alloc::sync::Arc;
use core::{fmt, time::Duration};

use http::{Request, Response};
use tower_layer::Layer;

pub use body::SlotBody;
pub use future::HttpFuture;

use super::{EmptyBody, Rejection, options::Options};
use crate::{
    pool::{Job, NoSignal, PoolHandle},
    tower::PlainJob,
};
use stalls::Stalls;

/// Makes each HTTP request a job of a pool, which keeps its slot **until the response's body ends**
/// or the client leaves or [stops reading](Self::stall_timeout). It adds no error, so it goes straight
/// into axum's `Router::layer` or tonic's `Server::layer`.
///
/// A request that finds no slot waits in its response future: bound that with
/// [`max_queued`](crate::PoolBuilder::max_queued) or a [`queue_timeout`](Job::queue_timeout).
///
/// | the layer answers | when | `Retry-After` |
/// |---|---|---|
/// | 503 | the pool is full, paused or closed | what is left of a pause, or else 1 |
/// | 429 | the request's key is full, or a rate or a meter is out of tokens | when there will be tokens, or else 1 |
/// | 429 | the request is too heavy for its key, or too costly for a meter | none |
/// | 504 | the response did not begin within the job's [`timeout`](Job::timeout) | none |
/// | 500 | the job's cost names a meter that the pool lacks, or a fleet has cancelled the handler | none |
///
/// The outcome is [read from the status](crate::Outcome::from_http), unless the job has an `outcome` or
/// a `report`. But a 4xx, even a 429, is about the client: it has no outcome, and moves neither the
/// error rate nor an adaptive limit. An error, of the service or of the body, is a failure. A request
/// whose client leaves counts as cancelled, and never as a success. If the head had come, its report's
/// costs still count.
///
/// Latency, and so an adaptive limit, includes the time until the server has taken the body's last
/// frame.
///
/// A gRPC call is known by its `content-type`, and the layer's own answers to it [are
/// gRPC's](super::Rejection::reason). Its outcome is its `grpc-status`, in the head or the trailers:
///
/// | status | outcome |
/// |---|---|
/// | `OK` | a success |
/// | `UNAVAILABLE`, `DEADLINE_EXCEEDED` | an overload |
/// | `UNKNOWN`, `INTERNAL`, `DATA_LOSS`, or trailers without one | a failure |
/// | any other, even `RESOURCE_EXHAUSTED` | none, as for a 4xx: a client can bring these about |
///
/// ```
/// use axum::{Router, body::Body, extract::Request, routing::get};
/// use permit_pool::{Pool, tower::HttpLayer};
/// use tower::ServiceExt;
///
/// let pool = Pool::builder(1).max_queued(0).build().shared();
/// let app = Router::new().route("/", get("hello")).layer(HttpLayer::new(pool));
///
/// let get = || smol::block_on(app.clone().oneshot(Request::new(Body::empty()))).unwrap();
/// let unread = get();
/// assert_eq!(get().status(), 503);
/// drop(unread);
/// assert_eq!(get().status(), 200);
/// ```
#[derive(Clone)]
pub struct HttpLayer<P: PoolHandle, J = PlainJob, R = EmptyBody> {
    shared: Arc<LayerState<P>>,
    describe: J,
    respond: R,
}

/// In one `Arc`, since a server clones the service for each request.
#[derive(Clone)]
struct LayerState<P: PoolHandle> {
    pool: P,
    options: Options,
    /// Clones of a layer go on sharing these when they are given other options.
    stalls: Arc<Stalls<P>>,
}

impl<P: PoolHandle + Send + Sync + 'static> HttpLayer<P> {
    /// Makes a layer over a `SharedPool`, a `KeyedPool` or a `&'static Pool`, whose requests are
    /// jobs with no options.
    pub fn new(pool: P) -> Self {
        let shared = LayerState {
            stalls: Stalls::new(pool.clone(), stalls::DEFAULT_TIMEOUT),
            options: Options::default(),
            pool,
        };
        Self {
            shared: Arc::new(shared),
            describe: PlainJob,
            respond: EmptyBody,
        }
    }
}

impl<P: PoolHandle, R> HttpLayer<P, PlainJob, R> {
    /// Sets each job's options from its request: a [key](Job::key), a priority, a weight, costs,
    /// timeouts, or an `outcome` or `report`, which reads the inner service's `Result`.
    ///
    /// A `timeout` ends with the head of the response, so it does not cut a long download short.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// use axum::extract::Request;
    /// use permit_pool::{KeyedPool, PerKey, Pool, clock::TokioClock, tower::HttpLayer};
    ///
    /// let pool = Pool::builder(64).clock(TokioClock::new()).build();
    /// let paths: KeyedPool<String, _> = pool.keyed(PerKey::new(8).max_queued(32));
    /// let layer = HttpLayer::new(paths)
    ///     .job(|request: &Request, job| job.key(request.uri().path()).queue_timeout(Duration::from_secs(2)));
    /// ```
    pub fn job<B, J, W>(self, describe: J) -> HttpLayer<P, J, R>
    where
        J: Fn(&Request<B>, Job<P>) -> Job<P, NoSignal, W>,
    {
        HttpLayer {
            shared: self.shared,
            describe,
            respond: self.respond,
        }
    }
}

impl<P: PoolHandle, J, R> HttpLayer<P, J, R> {
    /// Lets the requests for which `skip` is true through untouched, even when the pool is full or
    /// closed. They are no jobs, and take no slot.
    ///
    /// ```
    /// use permit_pool::{Pool, tower::HttpLayer};
    ///
    /// let layer = HttpLayer::new(Pool::new(8).shared()).skip(|request| request.uri().path() == "/health");
    /// ```
    #[must_use = "this returns the layer"]
    pub fn skip(mut self, skip: impl Fn(&Request<()>) -> bool + Send + Sync + 'static) -> Self {
        Arc::make_mut(&mut self.shared).options.set_skip(skip);
        self
    }

    /// How long a body keeps its slot while the server does not ask it for more, as when the client
    /// has stopped reading. The default is 60 s, the least is 1 ms, and `Duration::MAX` is for ever. The time that a body
    /// waits for its handler does not count.
    ///
    /// After that the job ends, as cancelled. The body is not cut short: if the client reads again, it
    /// goes on without a slot.
    ///
    /// The time is the pool's, or without a clock the system's. While bodies are being streamed, one thread
    /// of the process sleeps until the next is due.
    ///
    /// A server asks for more only when the socket has room. On Linux's loopback, by default, a client
    /// that read 32 KB/s kept its slot, and one that read 16 KB/s did not.
    ///
    /// Two kinds of response free their slots without waiting for the client. A body of one frame, such
    /// as a `String` or `Bytes`, does so however large it is, since hyper takes it whole and holds it
    /// until the client has read it. A 101, as for a WebSocket, or a tunnel does so at the head.
    ///
    /// ```
    /// use permit_pool::{Pool, tower::HttpLayer};
    ///
    /// let layer = HttpLayer::new(Pool::new(8).shared()).stall_timeout(std::time::Duration::from_secs(10));
    /// ```
    #[must_use = "this returns the layer"]
    pub fn stall_timeout(mut self, timeout: Duration) -> Self
    where
        P: Send + Sync + 'static,
    {
        let shared = Arc::make_mut(&mut self.shared);
        shared.stalls = Stalls::new(shared.pool.clone(), timeout);
        self
    }

    /// Counts requests in `collector`, under the label `layer="name"`. See
    /// [`LayerCollector`](super::LayerCollector) for an example.
    #[cfg(feature = "prometheus")]
    #[must_use = "this returns the layer"]
    pub fn metrics(mut self, collector: &super::LayerCollector, name: &str) -> Self {
        Arc::make_mut(&mut self.shared).options.counts = Some(collector.counts(name.into()));
        self
    }

    /// Makes the layer's own responses, in place of ones with an empty body.
    ///
    /// ```
    /// use permit_pool::{Pool, tower::HttpLayer};
    ///
    /// let layer = HttpLayer::new(Pool::new(8).shared())
    ///     .on_rejection(|rejection| rejection.response(format!("{rejection}\n")));
    /// ```
    pub fn on_rejection<T, F>(self, respond: F) -> HttpLayer<P, J, F>
    where
        F: Fn(Rejection) -> Response<T>,
    {
        HttpLayer {
            shared: self.shared,
            describe: self.describe,
            respond,
        }
    }
}

impl<P: PoolHandle, J, R> fmt::Debug for HttpLayer<P, J, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HttpLayer")
            .field("pool", self.shared.pool.pool())
            .finish_non_exhaustive()
    }
}

impl<S, P: PoolHandle, J: Clone, R: Clone> Layer<S> for HttpLayer<P, J, R> {
    type Service = HttpService<S, P, J, R>;

    fn layer(&self, inner: S) -> Self::Service {
        HttpService {
            inner,
            layer: self.clone(),
        }
    }
}

/// An HTTP service behind a pool, from [`HttpLayer`].
///
/// A request that finds a slot free takes it in `call`. One that has to wait takes the inner service
/// that was made ready along, and leaves a clone.
#[derive(Clone)]
pub struct HttpService<S, P: PoolHandle, J = PlainJob, R = EmptyBody> {
    inner: S,
    layer: HttpLayer<P, J, R>,
}

impl<S: fmt::Debug, P: PoolHandle, J, R> fmt::Debug for HttpService<S, P, J, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HttpService")
            .field("inner", &self.inner)
            .field("pool", self.layer.shared.pool.pool())
            .finish_non_exhaustive()
    }
}
