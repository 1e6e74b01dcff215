//! Latency histograms, and the figures that are read from them.

mod histogram;
mod latency;
mod snapshot;
mod sum;

pub(crate) use histogram::Histogram;
pub use histogram::Percentiles;
pub use latency::{Latency, LatencyCheckpoint, LatencyHistograms};
pub use snapshot::HistogramSnapshot;
