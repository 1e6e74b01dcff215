//! Stands in for `drain.rs` where there is no allocator, and so nobody can be waiting.

use super::{Pool, PoolClock};

pub(super) struct Drains;

impl Drains {
    pub(super) const fn new() -> Self {
        Self
    }
}

impl<C: PoolClock> Pool<C> {
    #[inline]
    pub(super) fn wake_drains(&self) {
        let Drains = self.drains;
    }
}
