//! How long jobs waited and ran: where a pool keeps them, and how they are reported.

use core::fmt;

use super::{
    HistogramSnapshot,
    histogram::{BucketCounts, Histogram, Percentiles},
};
use crate::sync::const_fn;

/// How long jobs waited and ran. [`Pool::latency`](crate::Pool::latency) returns it.
///
/// Each attempt of a retry counts by itself, without its backoff. A map queues one input at a time, so
/// `queued` does not show the inputs behind that one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub struct Latency {
    /// From a job's first poll until it could start, with any wait for the pool's rate. A job that
    /// never started is not counted.
    pub queued: Percentiles,
    /// From a job's start until it gave its slot back, for whatever reason.
    pub running: Percentiles,
    /// From a job's first poll until its wait ended in a refusal, such as a queue timeout. Under
    /// overload these are the long waits, and `queued` alone can look healthy.
    pub refused: Percentiles,
}

/// The histograms behind a pool's latency figures: 5,856 bytes.
///
/// Where there is no allocator, lend them to a pool with
/// [`latency_in`](crate::PoolBuilder::latency_in). Pools that are lent the same ones report their
/// jobs together. [`HistogramSnapshot`] shows how to export them.
pub struct LatencyHistograms {
    pub(crate) queued: Histogram,
    pub(crate) running: Histogram,
    pub(crate) refused: Histogram,
}

impl LatencyHistograms {
    const_fn! {
        /// Makes empty histograms.
        pub const fn new() -> Self {
            Self { queued: Histogram::new(), running: Histogram::new(), refused: Histogram::new() }
        }
    }

    /// A copy of the histogram behind [`Latency::queued`].
    pub fn queued(&self) -> HistogramSnapshot {
        self.queued.snapshot()
    }

    /// A copy of the histogram behind [`Latency::running`].
    pub fn running(&self) -> HistogramSnapshot {
        self.running.snapshot()
    }

    /// A copy of the histogram behind [`Latency::refused`].
    pub fn refused(&self) -> HistogramSnapshot {
        self.refused.snapshot()
    }

    pub(crate) fn total(&self) -> Latency {
        Latency {
            queued: self.queued.percentiles(),
            running: self.running.percentiles(),
            refused: self.refused.percentiles(),
        }
    }

    pub(crate) fn since(&self, checkpoint: &mut LatencyCheckpoint) -> Latency {
        Latency {
            queued: self.queued.percentiles_since(&mut checkpoint.queued),
            running: self.running.percentiles_since(&mut checkpoint.running),
            refused: self.refused.percentiles_since(&mut checkpoint.refused),
        }
    }
}

impl Default for LatencyHistograms {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for LatencyHistograms {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("LatencyHistograms")
            .field(&self.total())
            .finish()
    }
}

/// What one reader has seen of one pool's latency figures: 5,760 bytes.
///
/// [`Pool::latency_since`](crate::Pool::latency_since) reports what came after it, and moves it on.
#[derive(Clone)]
pub struct LatencyCheckpoint {
    queued: BucketCounts,
    running: BucketCounts,
    refused: BucketCounts,
}

impl LatencyCheckpoint {
    /// Makes a checkpoint that stands before a pool's first job.
    pub const fn new() -> Self {
        Self {
            queued: BucketCounts::ZERO,
            running: BucketCounts::ZERO,
            refused: BucketCounts::ZERO,
        }
    }
}

impl Default for LatencyCheckpoint {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for LatencyCheckpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LatencyCheckpoint").finish_non_exhaustive()
    }
}
