//! What the rate layer asks of a limiter, whether that is in this process or across a network.

use alloc::{boxed::Box, sync::Arc};
use core::{
    future::Pending,
    hash::{BuildHasher, Hash},
    time::Duration,
};

use crate::{
    clock::Clock,
    rate::{BucketLevel, KeyedRateLimiter, Levels, Quota, Refusal},
    tower::{BoxError, http::reason::Reason},
};

/// A limiter with keys of type `K`, for a [`RateLayer`](super::RateLayer). [`KeyedRateLimiter`] is
/// one, and so is an `Arc` of any.
///
/// ```
/// use std::{io, pin::Pin, time::Duration};
///
/// use permit_pool::tower::{Checked, RateCheck, RateDecision};
///
/// /// How long `key` must wait. Your round trip goes here.
/// async fn ask_server(key: String, cost: u32) -> io::Result<Option<Duration>> {
///     Ok(None)
/// }
///
/// struct Remote;
///
/// impl RateCheck<String> for Remote {
///     type Future = Pin<Box<dyn Future<Output = RateDecision> + Send>>;
///
///     fn check_rate(&self, key: String, cost: u32) -> Checked<Self::Future> {
///         Checked::Later(Box::pin(async move {
///             match ask_server(key, cost).await {
///                 Ok(None) => RateDecision::allowed(),
///                 Ok(Some(wait)) => RateDecision::refused().retry_after(wait),
///                 Err(error) => RateDecision::unavailable(error),
///             }
///         }))
///     }
/// }
/// # let Checked::Later(decision) = Remote.check_rate("a".into(), 1) else { panic!() };
/// # assert!(smol::block_on(decision).is_allowed());
/// ```
pub trait RateCheck<K> {
    /// A decision that takes time. The layer sets no timeout on it, and drops it if the client leaves.
    type Future: Future<Output = RateDecision>;

    /// Takes `cost` of the key's tokens if it has them, and else none. It does not wait for tokens.
    fn check_rate(&self, key: K, cost: u32) -> Checked<Self::Future>;

    /// The same, for a layer that sends no headers, so the decision need not describe the bucket.
    /// `None` is short for a request that is allowed at once.
    #[doc(hidden)]
    #[inline]
    fn check_rate_without_bucket(&self, key: K, cost: u32) -> Option<Checked<Self::Future>> {
        Some(self.check_rate(key, cost))
    }
}

/// What [`RateCheck::check_rate`] returns. See that trait for an example.
#[derive(Debug)]
#[must_use = "the request may have been refused"]
pub enum Checked<F> {
    /// The limiter knew at once. The layer then clones and boxes nothing.
    Now(RateDecision),
    /// It has to ask.
    Later(F),
}

/// A limiter's answer about one request.
///
/// ```
/// use std::time::Duration;
///
/// use permit_pool::{Quota, tower::RateDecision};
///
/// let (quota, wait) = (Quota::per_minute(60).burst(20), Duration::from_millis(400));
/// assert!(RateDecision::allowed().bucket(quota, 19, wait).is_allowed());
/// assert!(!RateDecision::refused().retry_after(wait).bucket(quota, 0, wait).is_allowed());
/// assert!(!RateDecision::too_costly().is_allowed());
/// assert!(!RateDecision::unavailable("the server is down").is_allowed());
/// ```
#[derive(Debug)]
#[must_use = "the request may have been refused"]
pub struct RateDecision {
    pub(super) refusal: Option<Reason>,
    pub(super) cause: Option<BoxError>,
    pub(super) retry_after: Option<Duration>,
    pub(super) levels: Option<Levels>,
}

impl RateDecision {
    /// The request goes on to the service.
    #[inline]
    pub fn allowed() -> Self {
        Self::new(None)
    }

    /// The client is over its rate, and gets 429.
    #[inline]
    pub fn refused() -> Self {
        Self::new(Some(Reason::OverRate))
    }

    /// The request costs more than its key can ever hold, and gets 429.
    pub fn too_costly() -> Self {
        Self::new(Some(Reason::TooCostly))
    }

    /// The limiter could not decide, which says nothing about the client. It gets 503, and `error`
    /// is the rejection's [`cause`](crate::tower::Rejection::cause). To fail open, answer
    /// [`allowed`](Self::allowed) instead.
    pub fn unavailable(error: impl Into<BoxError>) -> Self {
        Self::failed(Reason::Unavailable, error.into())
    }

    pub(super) fn failed(reason: Reason, cause: BoxError) -> Self {
        Self {
            cause: Some(cause),
            ..Self::new(Some(reason))
        }
    }

    #[inline]
    fn new(refusal: Option<Reason>) -> Self {
        Self {
            refusal,
            cause: None,
            retry_after: None,
            levels: None,
        }
    }

    /// When a request that was not allowed can pass, for `Retry-After`.
    #[inline]
    pub fn retry_after(mut self, wait: Duration) -> Self {
        self.retry_after = Some(wait);
        self
    }

    /// The key's bucket after this request, for the `RateLimit` headers: its quota, the whole tokens
    /// in it, and the time until it has one more. That is zero if it is full, and `Duration::MAX` is never.
    ///
    /// For a key with several quotas, call it for each, and first for the one that `Retry-After` is about.
    #[inline]
    pub fn bucket(mut self, quota: Quota, remaining: u32, next_token: Duration) -> Self {
        let level = BucketLevel {
            quota,
            remaining,
            next_token,
        };
        match &mut self.levels {
            Some(levels) => levels.others.push(level),
            None => self.levels = Some(Levels::of(level)),
        }
        self
    }

    /// Whether the request goes on to the service.
    #[inline]
    pub fn is_allowed(&self) -> bool {
        self.refusal.is_none()
    }

    #[cold]
    fn of_refusal(refusal: Refusal) -> Self {
        let mut decision = match refusal {
            Refusal::TooManyKeys { .. } => Self::failed(Reason::TooManyKeys, Box::new(refusal)),
            Refusal::TooCostly { .. } => Self::too_costly(),
            _ => Self::refused(),
        };
        decision.retry_after = refusal.retry_after();
        decision
    }
}

/// It always knows at once. A new key at the [cap](KeyedRateLimiter::max_keys) has done nothing
/// wrong, so for it the limiter is unavailable.
///
/// A check gives a burst to quotas that state none, as [`RateLayer`](super::RateLayer) says.
impl<K: Hash + Eq + Clone, C: Clock, S: BuildHasher> RateCheck<K> for KeyedRateLimiter<K, C, S> {
    type Future = Pending<RateDecision>;

    #[inline]
    fn check_rate(&self, key: K, cost: u32) -> Checked<Self::Future> {
        self.stop_pacing();
        let (answer, mut levels) = match self.try_acquire_and_read(&key, cost) {
            Ok(read) => read,
            Err(refusal) => return Checked::Now(RateDecision::of_refusal(refusal)),
        };
        if answer.is_err() {
            // If the overall quota refused, the key's own tokens cannot be had either.
            levels.first.remaining = levels.first.remaining.min(cost.saturating_sub(1));
        }
        let mut decision =
            answer.map_or_else(RateDecision::of_refusal, |()| RateDecision::allowed());
        decision.levels = Some(levels);
        Checked::Now(decision)
    }

    #[inline]
    fn check_rate_without_bucket(&self, key: K, cost: u32) -> Option<Checked<Self::Future>> {
        self.stop_pacing();
        let refusal = self.try_acquire(&key, cost).err()?;
        Some(Checked::Now(RateDecision::of_refusal(refusal)))
    }
}

impl<K, L: RateCheck<K> + ?Sized> RateCheck<K> for Arc<L> {
    type Future = L::Future;

    #[inline]
    fn check_rate(&self, key: K, cost: u32) -> Checked<L::Future> {
        L::check_rate(self, key, cost)
    }

    #[inline]
    fn check_rate_without_bucket(&self, key: K, cost: u32) -> Option<Checked<L::Future>> {
        L::check_rate_without_bucket(self, key, cost)
    }
}
