//! Stands in for `cell.rs` without `std`, where no pool has an allowance.

use super::Allowance;

/// There is none, so a job keeps no room for one.
pub type WatchId = core::convert::Infallible;

pub(crate) struct AllowanceCell;

impl AllowanceCell {
    pub(crate) const fn new() -> Self {
        Self
    }

    #[inline]
    pub(crate) fn get(&self) -> Option<&dyn Allowance> {
        None
    }
}
