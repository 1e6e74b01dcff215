//! Stands in for `cell.rs` without `std`, where no pool has an allowance.

use super::Allowance;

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
