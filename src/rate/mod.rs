//! Rate limits. `docs/time.md` tells the whole story.
//!
//! `Gcra` is the arithmetic of a token bucket, as pure functions. `Bucket` keeps one bucket in an
//! atomic word, and `Line` is the queue of those who wait for it. A `Throttle` is the two together,
//! behind both [`RateLimiter`] and a pool's rate.

mod bucket;
#[allow(dead_code)]
mod gcra;
#[cfg(feature = "std")]
mod keyed;
mod limiter;
mod line;
mod quota;
mod refusal;
mod throttle;

#[cfg(feature = "std")]
pub use keyed::KeyedRateLimiter;
pub use limiter::{AcquireTokens, RateLimiter};
pub(crate) use line::{Line, Place};
pub use quota::Quota;
pub use refusal::Refusal;
pub(crate) use throttle::Throttle;
#[allow(unused_imports)]
pub(crate) use {
    bucket::Bucket,
    gcra::{Gcra, Ticks, TokenRequest, catch_up},
};
