//! Latency histograms, and the figures that are read from them.

mod histogram;
mod latency;

pub use histogram::Percentiles;
pub use latency::{Latency, LatencyCheckpoint, LatencyHistograms};
