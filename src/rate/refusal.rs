use core::{error::Error, fmt, time::Duration};

/// Why a rate limiter said no. Nothing was charged.
///
/// ```
/// use std::time::Duration;
///
/// use permit_pool::{Quota, RateLimiter, clock::ManualClock};
///
/// let limiter = RateLimiter::new(Quota::per_second(4).starting_empty(), ManualClock::new());
/// let retry_after = |cost| limiter.try_acquire(cost).unwrap_err().retry_after();
/// assert_eq!(retry_after(1), Some(Duration::from_millis(250)));
/// assert_eq!(retry_after(5), None);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum Refusal {
    /// There are too few tokens yet, or waiters need them.
    #[non_exhaustive]
    TooSoon {
        /// When there will be enough, if nobody else takes any.
        retry_after: Duration,
    },
    /// The cost is above the quota's [`max_cost`](crate::Quota::max_cost).
    #[non_exhaustive]
    TooCostly {
        /// The tokens that were asked for.
        cost: u32,
        /// The quota's burst, or the period's tokens if it states none.
        burst: u32,
    },
    /// There are too few tokens, and the quota never refills.
    Exhausted,
    /// The key is new, and a keyed limiter already holds as many as it may.
    #[non_exhaustive]
    TooManyKeys {
        /// The cap.
        max_keys: usize,
        /// When the keys that are not used again will be idle. `Duration::MAX` is never.
        retry_after: Duration,
    },
}

impl Refusal {
    /// How long to wait before the same call can pass, rounded up. `None` means never.
    pub fn retry_after(&self) -> Option<Duration> {
        match *self {
            Self::TooSoon { retry_after } | Self::TooManyKeys { retry_after, .. } => {
                Some(retry_after).filter(|&wait| wait != Duration::MAX)
            }
            Self::TooCostly { .. } | Self::Exhausted => None,
        }
    }

    /// How long a waiter sleeps, where `Duration::MAX` is until a refund or a new quota. It is an
    /// error if waiting is pointless.
    pub(crate) fn into_wait(self) -> Result<Duration, Self> {
        match self {
            Self::TooSoon { retry_after } => Ok(retry_after),
            Self::Exhausted => Ok(Duration::MAX),
            Self::TooCostly { .. } | Self::TooManyKeys { .. } => Err(self),
        }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::TooSoon { retry_after } => {
                write!(f, "over the rate limit; retry in {retry_after:?}")
            }
            Self::TooCostly { cost, burst } => {
                write!(f, "a cost of {cost} exceeds the quota's burst of {burst}")
            }
            Self::Exhausted => f.write_str("the quota is used up, and never refills"),
            Self::TooManyKeys { max_keys, .. } => {
                write!(f, "the rate limiter is at its cap of {max_keys} keys")
            }
        }
    }
}

impl Error for Refusal {}
