//! Rate limits. [`Quota`] has the rules, and `docs/design.md` the algorithm.
//!
//! `Gcra` is the arithmetic of a token bucket, as pure functions. `Bucket` keeps one bucket in an
//! atomic word, and `Line` holds those who wait for it. A `Throttle` is the two together,
//! behind [`RateLimiter`] and a keyed limiter's overall quota. `Spent` is a bucket apart from its quota
//! and its clock, which is what is saved.

#[cfg_attr(
    all(
        feature = "critical-section",
        target_os = "none",
        not(target_has_atomic = "64")
    ),
    path = "locked_bucket.rs"
)]
mod bucket;
mod convert;
#[cfg(feature = "embedded-hal-async")]
mod delay;
mod divide;
mod gcra;
#[cfg(feature = "std")]
mod keyed;
mod limiter;
mod line;
#[cfg(all(test, not(loom)))]
mod locked_bucket;
mod pace;
mod quota;
mod refusal;
mod saved;
mod spent;
#[cfg(feature = "serde")]
mod text;
mod throttle;
mod true_cost;
mod window;

#[cfg(feature = "std")]
pub use keyed::KeyedRateLimiter;
#[cfg(feature = "http")]
pub(crate) use keyed::{BucketLevel, Levels};
pub use limiter::{AcquireTokens, RateLimiter};
use line::{Line, TokenWaiter};
pub use quota::Quota;
pub use refusal::Refusal;
#[cfg(feature = "std")]
pub use saved::SavedKeys;
#[cfg(feature = "std")]
pub(crate) use saved::Span;
pub use saved::{SavedLimiter, SavedPool, SavedStateError};
#[cfg(feature = "serde")]
pub use text::ParseQuotaError;
#[cfg(feature = "serde")]
pub(crate) use text::sum_of_terms;
use throttle::Throttle;
pub(crate) use {
    bucket::Bucket,
    gcra::{Gcra, Surplus, Ticks, TokenRequest, catch_up},
    spent::Spent,
    true_cost::{Correction, TrueCost},
};
