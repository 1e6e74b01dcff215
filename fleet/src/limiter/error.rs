use std::{error::Error, fmt, time::Duration};

use crate::FleetError;

/// Why a [`FleetRateLimiter`](crate::FleetRateLimiter) did not let a request in.
///
/// ```
/// use permit_pool_fleet::CheckError;
///
/// fn status(error: &CheckError) -> u16 {
///     match error {
///         CheckError::Failed(_) => 503,
///         _ => 429,
///     }
/// }
/// # assert_eq!(status(&CheckError::Failed(permit_pool_fleet::FleetError::ServerTooOld)), 503);
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum CheckError {
    /// The key has too few tokens yet.
    #[non_exhaustive]
    TooSoon {
        /// When there will be enough, if nobody else takes any. It is rounded up.
        retry_after: Duration,
    },
    /// The cost is above the quota's [`max_cost`](permit_pool::Quota::max_cost).
    #[non_exhaustive]
    TooCostly {
        /// The tokens that were asked for.
        cost: u32,
        /// The quota's burst, or the period's tokens if it states none.
        burst: u32,
    },
    /// The key is too long to store.
    #[non_exhaustive]
    KeyTooLong {
        /// In bytes.
        length: usize,
        /// The most that a key may have: 1,024.
        max: usize,
    },
    /// No decision was had, as in an outage. This says nothing about the client.
    Failed(FleetError),
}

impl fmt::Display for CheckError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::TooSoon { retry_after } => {
                write!(f, "over the rate limit; retry in {retry_after:?}")
            }
            Self::TooCostly { cost, burst } => {
                write!(f, "a cost of {cost} exceeds the quota's burst of {burst}")
            }
            Self::KeyTooLong { length, max } => {
                write!(f, "a key must be at most {max} bytes, but is {length}")
            }
            Self::Failed(error) => error.fmt(f),
        }
    }
}

impl Error for CheckError {}
