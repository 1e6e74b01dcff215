//! A rate for each client of an HTTP service.

mod check;
mod future;
mod headers;
mod key;
mod replies;

use alloc::sync::Arc;
use core::fmt;

use http::{Request, Response};
use tower_layer::Layer;

pub use check::{Checked, RateCheck, RateDecision};
pub use future::RateFuture;
pub use key::KeyOf;
#[cfg(feature = "axum")]
pub(super) use key::SealedKey;

use super::{EmptyBody, Rejection};
use replies::{Replies, ReplyRules};

/// Charges each request to a key of a [`KeyedRateLimiter`](crate::KeyedRateLimiter), or of any other
/// [`RateCheck`], and answers 429 with `Retry-After` when the key is over its rate. No request waits
/// for tokens. It adds no error, so it goes straight into axum's `Router::layer`.
///
/// If a quota states no burst, a client may spend the period's tokens at once. From the layer's first
/// request on, that holds for the other users of its `KeyedRateLimiter` too.
///
/// To limit by address, use `by_client` (feature `axum`) or [`ClientAddress`](super::ClientAddress),
/// which know what to believe behind a proxy.
///
/// ```
/// use axum::{Router, body::Body, extract::Request, routing::get};
/// use permit_pool::{KeyedRateLimiter, Quota, clock::StdClock, tower::RateLayer};
/// use tower::ServiceExt;
///
/// let paths = KeyedRateLimiter::new(Quota::per_hour(60), StdClock::new());
/// let path = |request: &Request| request.uri().path().to_owned();
/// let app = Router::new().route("/", get("hello")).layer(RateLayer::new(paths, path));
///
/// let get = || smol::block_on(app.clone().oneshot(Request::new(Body::empty()))).unwrap();
/// assert_eq!(get().headers()["ratelimit"], r#""60/3600s";r=59;t=60;a=59;w=3540"#);
/// assert!((0..59).all(|_| get().status() == 200));
/// assert_eq!(get().status(), 429);
/// ```
///
/// With [several quotas](crate::KeyedRateLimiter::and_quota), `Retry-After` is the longest wait. It is
/// always rounded up. A new key at the limiter's cap gets 503, unless its cost is 0.
///
/// ```
/// use permit_pool::{KeyedRateLimiter, Quota, clock::TokioClock, tower::{ClientAddress, RateLayer}};
/// use std::{sync::Arc, time::Duration};
///
/// let daily = Quota::fixed_window(1_000, Duration::from_secs(24 * 60 * 60));
/// let clients = Arc::new(KeyedRateLimiter::new(Quota::per_second(10), TokioClock::new()).and_quota(daily));
/// let app: axum::Router = axum::Router::new().layer(RateLayer::by_client(clients.clone(), ClientAddress::new()));
///
/// clients.set_quota(Quota::per_second(5)); // for every client, from now on
/// clients.reset(&"192.0.2.7".parse().unwrap()); // forgets what it has spent, of both quotas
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
        Self::with_key(limiter, key)
    }

    pub(super) fn with_key(limiter: L, key: K) -> Self {
        Self {
            limiter: Arc::new(limiter),
            key,
            cost: |_| 1,
            replies: Replies {
                respond: EmptyBody,
                rules: ReplyRules::new(),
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
    /// | header | meaning |
    /// |---|---|
    /// | `RateLimit-Policy: "60/60s";q=60;w=60` | the key's quota is `q` tokens in `w` seconds. Each quota has an item, under a name of its own |
    /// | `RateLimit: "60/60s";r=19;t=1;a=19;w=19` | it has `r` tokens now, and more in `t` seconds. Spreading `a` tokens over `w` seconds uses at least 90% of the rate, and is never refused. A fixed window's `a` and `w` are what is left of it |
    ///
    /// They follow the IETF's draft 12, with the `r` and `t` of earlier drafts. On a refusal, `t` and
    /// `w` are the `Retry-After`. No header holds a key.
    ///
    /// ```
    /// # use permit_pool::{KeyedRateLimiter, Quota, clock::StdClock, tower::RateLayer};
    /// # let everyone = KeyedRateLimiter::new(Quota::per_second(10), StdClock::new());
    /// let layer = RateLayer::new(everyone, |_: &axum::extract::Request| ()).headers(false);
    /// ```
    #[must_use = "this returns the layer"]
    pub fn headers(mut self, has_headers: bool) -> Self {
        self.replies.rules.fields.standard = has_headers;
        self
    }

    /// Whether responses have `X-RateLimit-Limit`, `-Remaining` and `-Reset`, which by default they do
    /// not. They tell of the quota with the least left, and are the `q`, `r` and `t` of [the other
    /// headers](Self::headers). So the reset is in seconds from now.
    ///
    /// ```
    /// # use permit_pool::{KeyedRateLimiter, Quota, clock::StdClock, tower::RateLayer};
    /// # let everyone = KeyedRateLimiter::new(Quota::per_second(10), StdClock::new());
    /// let layer = RateLayer::new(everyone, |_: &axum::extract::Request| ()).x_headers(true);
    /// ```
    #[must_use = "this returns the layer"]
    pub fn x_headers(mut self, has_headers: bool) -> Self {
        self.replies.rules.fields.legacy = has_headers;
        self
    }

    /// Lets the requests for which `skip` is true through untouched: they are not charged, and their
    /// responses get no headers.
    ///
    /// ```
    /// # use permit_pool::{KeyedRateLimiter, Quota, clock::StdClock, tower::RateLayer};
    /// # let everyone = KeyedRateLimiter::new(Quota::per_second(10), StdClock::new());
    /// let layer = RateLayer::new(everyone, |_: &axum::extract::Request| ())
    ///     .skip(|request| request.uri().path() == "/health");
    /// ```
    #[must_use = "this returns the layer"]
    pub fn skip(mut self, skip: impl Fn(&Request<()>) -> bool + Send + Sync + 'static) -> Self {
        self.replies.rules.options_mut().set_skip(skip);
        self
    }

    /// In a dry run the layer charges and counts as it otherwise would, but refuses nothing and sends
    /// no headers. So its `metrics` show what a quota would do, before any client can tell.
    ///
    /// ```
    /// # use permit_pool::{KeyedRateLimiter, Quota, clock::StdClock, tower::{LayerCollector, RateLayer}};
    /// # let everyone = KeyedRateLimiter::new(Quota::per_second(10), StdClock::new());
    /// let layers = LayerCollector::new();
    /// let layer = RateLayer::new(everyone, |_: &axum::extract::Request| ()).metrics(&layers, "new").dry_run(true);
    /// ```
    #[must_use = "this returns the layer"]
    pub fn dry_run(mut self, is_dry_run: bool) -> Self {
        self.replies.rules.is_dry_run = is_dry_run;
        self
    }

    /// Counts requests in `collector`, under the label `layer="name"`. See [`dry_run`](Self::dry_run)
    /// for an example.
    #[cfg(feature = "prometheus")]
    #[must_use = "this returns the layer"]
    pub fn metrics(mut self, collector: &super::LayerCollector, name: &str) -> Self {
        self.replies.rules.options_mut().counts = Some(collector.counts(name.into()));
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
                rules: self.replies.rules,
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
