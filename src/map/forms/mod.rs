//! The ways to take a map's results. Each is a thin consumer of the runner.

pub(super) mod for_each;
#[cfg_attr(
    not(all(feature = "alloc", target_has_atomic = "ptr")),
    path = "no_heap.rs"
)]
mod heap;
pub(super) mod unordered;
