use core::{error::Error, fmt};

use crate::policy::MeterName;

/// Why a pool did not run a job to its end. The job's own errors are part of its output.
///
/// ```
/// use permit_pool::{Pool, PoolError};
///
/// let pool = Pool::new(10);
/// let refused = smol::block_on(pool.job().weight(25).spawn_limited(async {}));
/// assert!(matches!(refused, Err(PoolError::TooHeavy { weight: 25, limit: 10, .. })));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum PoolError {
    /// The job came after [`Pool::close`](super::Pool::close), or had not started by
    /// [`Pool::shutdown`](super::Pool::shutdown).
    Closed,
    /// The job could not start at once, and there was no room to wait: either
    /// [`max_queued`](super::PoolBuilder::max_queued) jobs were waiting, or the call was
    /// `try_reserve`, which never waits.
    QueueFull,
    /// The job could never start, because it weighs more than the whole limit.
    #[non_exhaustive]
    TooHeavy {
        /// The job's weight.
        weight: u32,
        /// The pool's limit when the job was refused, or an adaptive limit's ceiling.
        limit: usize,
    },
    /// The job was queued when [`Pool::clear`](super::Pool::clear) was called.
    Cleared,
    /// The job's [`cancel_on`](super::Job::cancel_on) signal came first.
    Cancelled,
    /// The job did not start within its [`queue_timeout`](super::Job::queue_timeout), or its next
    /// attempt within its [`time_limit`](crate::Retry::time_limit).
    QueueTimeout,
    /// The job started, and did not finish within its [`timeout`](super::Job::timeout).
    Timeout,
    /// The job could never start, because it costs more than a meter's
    /// [`max_cost`](crate::Quota::max_cost).
    #[non_exhaustive]
    TooCostly {
        /// The meter.
        meter: MeterName,
        /// The job's cost on it.
        cost: u32,
        /// Its quota's burst when the job was refused, or the period's tokens if it stated none.
        burst: u32,
    },
    /// The job could never start, because its [`rate_cost`](super::Job::rate_cost) is above the
    /// [`max_cost`](crate::Quota::max_cost) of a rate on its way.
    #[non_exhaustive]
    TooCostlyForRate {
        /// The job's cost.
        cost: u32,
        /// As in [`TooCostly`](Self::TooCostly).
        burst: u32,
    },
    /// A cost or a call named a meter that the pool does not have, nor the job's keys or upstreams.
    #[non_exhaustive]
    UnknownMeter {
        /// The meter.
        meter: MeterName,
    },
    /// A report named more meters than it can hold, and the last were left out.
    #[non_exhaustive]
    TooManyMeters {
        /// How many it holds.
        max: usize,
    },
    /// The job could never start, because it weighs more than the limit of its key, of its second key or
    /// of each upstream.
    #[non_exhaustive]
    TooHeavyForKey {
        /// The job's weight.
        weight: u32,
        /// The key's limit when the job was refused.
        limit: usize,
    },
    /// The job's key is new, and the pool already holds as many as it may.
    #[non_exhaustive]
    TooManyKeys {
        /// The cap.
        max_keys: usize,
    },
}

impl fmt::Display for PoolError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Closed => "the pool is closed",
            Self::QueueFull => "the pool has no free slot and no room to wait for one",
            Self::TooHeavy { weight, limit } => {
                return write!(
                    f,
                    "the job's weight of {weight} exceeds the pool's limit of {limit}"
                );
            }
            Self::TooCostly { meter, cost, burst } => {
                return write!(f, "the job's cost of {cost} on the meter `{meter}` exceeds the most that one job can cost, {burst}: give the quota a larger burst");
            }
            Self::TooCostlyForRate { cost, burst } => {
                return write!(f, "the job's cost of {cost} on a rate exceeds the most that one job can cost, {burst}: give the quota a larger burst");
            }
            Self::UnknownMeter { meter } => {
                return write!(f, "the pool has no meter `{meter}`: give it one with `PoolBuilder::meter`");
            }
            Self::TooManyMeters { max } => {
                return write!(f, "a report can name at most {max} meters");
            }
            Self::TooHeavyForKey { weight, limit } => {
                return write!(f, "the job's weight of {weight} exceeds its key's limit of {limit}");
            }
            Self::TooManyKeys { max_keys } => {
                return write!(f, "the pool is at its cap of {max_keys} keys");
            }
            Self::Cleared => "the job was cleared from the pool's queue",
            Self::Cancelled => "the job was cancelled",
            Self::QueueTimeout => "the job timed out waiting to start",
            Self::Timeout => "the job timed out while running",
        })
    }
}

impl Error for PoolError {}
