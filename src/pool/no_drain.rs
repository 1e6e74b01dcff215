//! Stands in for `drain.rs` where there is no allocator, and so nobody can be waiting.

use super::counters::Counters;

pub(super) struct Drains;

impl Drains {
    pub(super) const fn new() -> Self {
        Self
    }

    #[inline]
    pub(super) fn job_ended(&self, _: &Counters) {}
}
