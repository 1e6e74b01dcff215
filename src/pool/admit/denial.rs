use core::{error::Error, fmt, time::Duration};

use crate::{pool::PoolError, rate::Refusal};

/// Why a job cannot start at once, and when to come back, from
/// [`try_admit`](crate::Pool::try_admit).
///
/// ```
/// use std::time::Duration;
///
/// use permit_pool::{Denial, Pool, Quota, clock::ManualClock};
///
/// let pool = Pool::builder(1).clock(ManualClock::new()).rate(Quota::per_second(4)).build();
/// let slot = pool.try_admit()?;
/// assert_eq!(pool.try_admit().unwrap_err(), Denial::Full);
/// drop(slot);
/// assert_eq!(pool.try_admit().unwrap_err().retry_after(), Some(Duration::from_millis(250)));
/// # Ok::<(), Denial>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum Denial {
    /// The pool has too few free slots, or queued jobs come first.
    Full,
    /// The job's key is at its limit, or has jobs queued.
    KeyFull,
    /// The pool, or the job's key, is paused.
    #[non_exhaustive]
    Paused {
        /// What is left of a `pause_for` or a server's delay. `None` is until `resume`.
        retry_after: Option<Duration>,
    },
    /// A rate or a meter has too few tokens, or queued jobs need them.
    #[non_exhaustive]
    OutOfTokens {
        /// When there will be enough, if each queued job costs what this one does and no other
        /// comes. `None` if the quota never refills.
        retry_after: Option<Duration>,
    },
    /// Waiting would not help: the pool is closed, or the job could never start.
    Refused(PoolError),
}

impl Denial {
    /// How long to wait before trying again. `None` if no clock can tell.
    pub fn retry_after(&self) -> Option<Duration> {
        match *self {
            Self::Paused { retry_after } | Self::OutOfTokens { retry_after } => retry_after,
            Self::Full | Self::KeyFull | Self::Refused(_) => None,
        }
    }

    pub(crate) fn of_tokens(refusal: Refusal) -> Self {
        Self::OutOfTokens {
            retry_after: refusal.retry_after(),
        }
    }

    /// When to ask again. `Duration::MAX` leaves that to whoever eases the condition.
    pub(crate) fn due(self, now: Duration) -> Duration {
        self.retry_after()
            .map_or(Duration::MAX, |wait| now.saturating_add(wait))
    }

    /// The answer that keeps a job waiting for longer, and in a tie the second.
    #[inline]
    pub(crate) fn longer(
        mut first: Result<(), Self>,
        second: Result<(), Self>,
    ) -> Result<(), Self> {
        Self::lengthen(&mut first, second);
        first
    }

    /// The same in place. To assign `longer` to its own argument has firmware link `memmove`.
    #[inline]
    pub(crate) fn lengthen(longest: &mut Result<(), Self>, answer: Result<(), Self>) {
        let wait = |denial: Self| denial.retry_after().unwrap_or(Duration::MAX);
        if answer.is_err_and(|new| !longest.is_err_and(|old| wait(old) > wait(new))) {
            *longest = answer;
        }
    }
}

impl fmt::Display for Denial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Full => "the pool has no free slot",
            Self::KeyFull => "the job's key has no free slot",
            Self::Paused { .. } => "the pool or the job's key is paused",
            Self::OutOfTokens { .. } => "a rate or a meter is out of tokens",
            Self::Refused(error) => return error.fmt(f),
        })?;
        match self.retry_after() {
            Some(wait) => write!(f, "; retry in {wait:?}"),
            None => Ok(()),
        }
    }
}

impl Error for Denial {}

/// What [`try_reserve`](crate::Pool::try_reserve) says: `QueueFull` for all that waiting could cure.
impl From<Denial> for PoolError {
    fn from(denial: Denial) -> Self {
        match denial {
            Denial::Refused(error) => error,
            _ => Self::QueueFull,
        }
    }
}
