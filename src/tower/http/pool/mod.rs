//! An HTTP service behind a pool.

mod body;
mod future;
mod length;
mod status;

use core::fmt;

use http::{Request, Response};
use tower_layer::Layer;

pub use body::SlotBody;
pub use future::HttpFuture;

use super::{EmptyBody, Rejection};
use crate::{
    pool::{Job, NoSignal, PoolHandle},
    tower::PlainJob,
};

/// Makes each HTTP request a job of a pool, which keeps its slot **until the response's body ends**
/// or the client leaves. It adds no error, so it goes straight into axum's `Router::layer`.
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
/// | 500 | the job's cost names a meter that the pool lacks | none |
///
/// The outcome is [read from the status](crate::Outcome::from_http), unless the job has an `outcome`
/// or a `report`. But a 4xx, even a 429, is about the client: it has no outcome, and moves neither
/// the error rate nor an adaptive limit. An error, of the service or of the body, is a failure. A
/// request whose client leaves counts as cancelled, and never as a success.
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
pub struct HttpLayer<P, J = PlainJob, R = EmptyBody> {
    pool: P,
    describe: J,
    respond: R,
}

impl<P: PoolHandle> HttpLayer<P> {
    /// Makes a layer over a `SharedPool`, a `KeyedPool` or a `&'static Pool`, whose requests are
    /// jobs with no options.
    pub fn new(pool: P) -> Self {
        Self {
            pool,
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
            pool: self.pool,
            describe,
            respond: self.respond,
        }
    }
}

impl<P, J, R> HttpLayer<P, J, R> {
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
            pool: self.pool,
            describe: self.describe,
            respond,
        }
    }
}

impl<P: PoolHandle, J, R> fmt::Debug for HttpLayer<P, J, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HttpLayer")
            .field("pool", self.pool.pool())
            .finish_non_exhaustive()
    }
}

impl<S, P: Clone, J: Clone, R: Clone> Layer<S> for HttpLayer<P, J, R> {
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
pub struct HttpService<S, P, J = PlainJob, R = EmptyBody> {
    inner: S,
    layer: HttpLayer<P, J, R>,
}

impl<S: fmt::Debug, P: PoolHandle, J, R> fmt::Debug for HttpService<S, P, J, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HttpService")
            .field("inner", &self.inner)
            .field("pool", self.layer.pool.pool())
            .finish_non_exhaustive()
    }
}
