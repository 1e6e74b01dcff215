//! The ways to take a map's results. Each is a thin consumer of the runner.

#[cfg(all(feature = "alloc", target_has_atomic = "ptr"))]
mod heap;
pub(super) mod unordered;
