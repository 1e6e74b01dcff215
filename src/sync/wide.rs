//! A 64-bit word for a chip that has no such atomics: a plain cell, touched only in a critical section.
//!
//! The section orders each access after the last, on every core, so the orderings are not needed.

use core::{cell::Cell, panic::RefUnwindSafe};

use super::Ordering;

#[derive(Debug)]
pub(crate) struct AtomicU64(critical_section::Mutex<Cell<u64>>);

// Only the arithmetic below runs in the section.
impl RefUnwindSafe for AtomicU64 {}

impl AtomicU64 {
    pub(crate) const fn new(value: u64) -> Self {
        Self(critical_section::Mutex::new(Cell::new(value)))
    }

    /// Returns the value from before.
    fn update(&self, change: impl FnOnce(u64) -> u64) -> u64 {
        critical_section::with(|section| {
            let cell = self.0.borrow(section);
            cell.replace(change(cell.get()))
        })
    }

    pub(crate) fn load(&self, _: Ordering) -> u64 {
        critical_section::with(|section| self.0.borrow(section).get())
    }

    pub(crate) fn store(&self, value: u64, _: Ordering) {
        self.update(|_| value);
    }

    pub(crate) fn fetch_add(&self, value: u64, _: Ordering) -> u64 {
        self.update(|old| old.wrapping_add(value))
    }

    pub(crate) fn fetch_sub(&self, value: u64, order: Ordering) -> u64 {
        self.fetch_add(value.wrapping_neg(), order)
    }

    pub(crate) fn fetch_max(&self, value: u64, _: Ordering) -> u64 {
        self.update(|old| old.max(value))
    }

    pub(crate) fn compare_exchange(
        &self,
        current: u64,
        new: u64,
        _: Ordering,
        _: Ordering,
    ) -> Result<u64, u64> {
        let old = self.update(|old| if old == current { new } else { old });
        if old == current { Ok(old) } else { Err(old) }
    }
}
