use core::{error::Error, fmt};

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
#[non_exhaustive]
pub enum PoolError {
    /// The job came after [`Pool::close`](super::Pool::close).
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
        /// The pool's limit when the job was refused.
        limit: usize,
    },
    /// The job was queued when [`Pool::clear`](super::Pool::clear) was called.
    Cleared,
    /// The job's [`cancel_on`](super::Job::cancel_on) signal came first.
    Cancelled,
    /// The job did not start within its [`queue_timeout`](super::Job::queue_timeout).
    QueueTimeout,
    /// The job started, and did not finish within its [`timeout`](super::Job::timeout).
    Timeout,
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
            Self::Cleared => "the job was cleared from the pool's queue",
            Self::Cancelled => "the job was cancelled",
            Self::QueueTimeout => "the job timed out waiting to start",
            Self::Timeout => "the job timed out while running",
        })
    }
}

impl Error for PoolError {}
