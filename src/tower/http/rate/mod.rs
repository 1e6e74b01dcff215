//! A rate for each client of an HTTP service.

mod check;
mod future;
mod headers;

use alloc::sync::Arc;
use core::fmt;

use http::{Request, Response};
use tower_layer::Layer;

pub use check::{Checked, RateCheck, RateDecision};
pub use future::RateFuture;

use super::{EmptyBody, Rejection};
use future::Replies;

/// Charges each request to a key of a [`KeyedRateLimiter`](crate::KeyedRateLimiter), or of any other
/// [`RateCheck`], and answers 429 with `Retry-After` when the key is over its rate. No request waits
/// for tokens. It adds no error, so it goes straight into axum's `Router::layer`.
///
/// If a quota states no burst, a client may spend the period's tokens at once.
///
/// The key is what your closure returns: the layer itself reads no header. **Behind a proxy** the
/// peer is the proxy, and a forwarding header is whatever the client sent, apart from the entries
/// that your own proxies appended. `docs/service.md` shows how to read those.
///
/// ```
/// use std::net::SocketAddr;
///
/// use axum::{Router, body::Body, extract::{ConnectInfo, Request}, routing::get};
/// use permit_pool::{KeyedRateLimiter, Quota, clock::StdClock, tower::RateLayer};
/// use tower::ServiceExt;
///
/// let clients = KeyedRateLimiter::new(Quota::per_hour(60), StdClock::new());
/// let peer = |request: &Request| request.extensions().get().map(|peer: &ConnectInfo<SocketAddr>| peer.ip());
/// let app = Router::new().route("/", get("hello")).layer(RateLayer::new(clients, peer));
///
/// let get = || smol::block_on(app.clone().oneshot(Request::new(Body::empty()))).unwrap();
/// assert_eq!(get().headers()["ratelimit"], r#""60/3600s";r=59;t=60"#);
/// assert!((0..59).all(|_| get().status() == 200));
/// assert_eq!(get().status(), 429);
/// ```
pub struct RateLayer<L, K, N, R = EmptyBody> {
    limiter: Arc<L>,
    key: K,
    cost: N,
    replies: Replies<R>,
}

impl<L, K, B> RateLayer<L, K, fn(&Request<B>) -> u32> {
    /// Charges one token a request to the key that `key` returns. To go on using the limiter, pass
    /// an `Arc` of it.
    pub fn new<Key>(limiter: L, key: K) -> Self
    where
        K: Fn(&Request<B>) -> Key,
        L: RateCheck<Key>,
    {
        Self {
            limiter: Arc::new(limiter),
            key,
            cost: |_| 1,
            replies: Replies {
                respond: EmptyBody,
                has_headers: true,
            },
        }
    }
}

impl<L, K, N, R> RateLayer<L, K, N, R> {
    /// Sets each request's cost. One that is above the key's burst gets 429 with no `Retry-After`.
    ///
    /// ```
    /// # use permit_pool::{KeyedRateLimiter, Quota, clock::StdClock, tower::RateLayer};
    /// # use axum::extract::Request;
    /// let paths = KeyedRateLimiter::new(Quota::per_second(10).burst(50), StdClock::new());
    /// let layer = RateLayer::new(paths, |request: &Request| request.uri().path().to_owned())
    ///     .cost(|request: &Request| if request.method().is_safe() { 1 } else { 5 });
    /// ```
    pub fn cost<B, M: Fn(&Request<B>) -> u32>(self, cost: M) -> RateLayer<L, K, M, R> {
        RateLayer {
            limiter: self.limiter,
            key: self.key,
            cost,
            replies: self.replies,
        }
    }

    /// Whether responses have `RateLimit` and `RateLimit-Policy`, as they do by default.
    /// `Retry-After` is sent either way.
    ///
    /// ```
    /// # use permit_pool::{KeyedRateLimiter, Quota, clock::StdClock, tower::RateLayer};
    /// # let everyone = KeyedRateLimiter::new(Quota::per_second(10), StdClock::new());
    /// let layer = RateLayer::new(everyone, |_: &axum::extract::Request| ()).headers(false);
    /// ```
    #[must_use = "this returns the layer"]
    pub fn headers(mut self, has_headers: bool) -> Self {
        self.replies.has_headers = has_headers;
        self
    }

    /// Makes the response to a request that is not allowed, in place of one with an empty body. The
    /// `RateLimit` headers are added to it.
    ///
    /// ```
    /// # use permit_pool::{KeyedRateLimiter, Quota, clock::StdClock, tower::RateLayer};
    /// # let everyone = KeyedRateLimiter::new(Quota::per_second(10), StdClock::new());
    /// let layer = RateLayer::new(everyone, |_: &axum::extract::Request| ())
    ///     .on_rejection(|rejection| rejection.response(format!("{rejection}\n")));
    /// ```
    pub fn on_rejection<T, F>(self, respond: F) -> RateLayer<L, K, N, F>
    where
        F: Fn(Rejection) -> Response<T>,
    {
        RateLayer {
            limiter: self.limiter,
            key: self.key,
            cost: self.cost,
            replies: Replies {
                respond,
                has_headers: self.replies.has_headers,
            },
        }
    }
}

impl<L, K: Clone, N: Clone, R: Clone> Clone for RateLayer<L, K, N, R> {
    fn clone(&self) -> Self {
        Self {
            limiter: self.limiter.clone(),
            key: self.key.clone(),
            cost: self.cost.clone(),
            replies: self.replies.clone(),
        }
    }
}

impl<L: fmt::Debug, K, N, R> fmt::Debug for RateLayer<L, K, N, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RateLayer")
            .field("limiter", &self.limiter)
            .finish_non_exhaustive()
    }
}

impl<S, L, K: Clone, N: Clone, R: Clone> Layer<S> for RateLayer<L, K, N, R> {
    type Service = RateService<S, L, K, N, R>;

    fn layer(&self, inner: S) -> Self::Service {
        RateService {
            inner,
            layer: self.clone(),
        }
    }
}

/// A service behind a rate for each client, from [`RateLayer`].
///
/// The limiter is asked in `call`. The inner service is cloned only for a request whose decision
/// comes [later](Checked::Later).
pub struct RateService<S, L, K, N, R = EmptyBody> {
    inner: S,
    layer: RateLayer<L, K, N, R>,
}

impl<S: Clone, L, K: Clone, N: Clone, R: Clone> Clone for RateService<S, L, K, N, R> {
    fn clone(&self) -> Self {
        self.layer.layer(self.inner.clone())
    }
}

impl<S: fmt::Debug, L: fmt::Debug, K, N, R> fmt::Debug for RateService<S, L, K, N, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RateService")
            .field("inner", &self.inner)
            .field("limiter", &self.layer.limiter)
            .finish_non_exhaustive()
    }
}
