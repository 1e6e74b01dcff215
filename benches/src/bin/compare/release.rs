//! The workloads of pools and maps, compiled against the last release.

use released as subject;
pub use workloads::*;

#[allow(
    clippy::duplicate_mod,
    reason = "one text, compiled against each version"
)]
#[path = "workloads.rs"]
mod workloads;
