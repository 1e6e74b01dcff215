//! A handle's set of keys in its pool's scheduler.

use super::{Scheduler, SetId, SetRef};
use crate::{
    clock::Timer,
    pool::{Pool, SharedPool},
};

/// It is apart from the table so that its `Drop` does not involve the keys' type, which may then borrow
/// from what is dropped first.
pub(super) struct OpenSet<C: Timer> {
    pub(super) pool: SharedPool<C>,
    /// `None` only in `drop`.
    set: Option<SetRef>,
}

impl<C: Timer> OpenSet<C> {
    pub(super) fn new(pool: SharedPool<C>, open: impl FnOnce(&mut Scheduler) -> SetRef) -> Self {
        pool.start_scheduler();
        let set = Some(pool.schedule(true, |scheduler, _| open(scheduler)));
        Self { pool, set }
    }

    #[inline]
    pub(super) fn id(&self) -> SetId {
        self.set.as_ref().expect("it is open").id()
    }

    /// Keeps the set open for a job of `pool`. Another pool's scheduler would take its ids for others.
    #[track_caller]
    pub(super) fn lend_to(&self, pool: &Pool<C>) -> SetRef {
        assert!(
            core::ptr::eq(pool, &*self.pool),
            "second keys and upstreams serve only the pool that made them"
        );
        self.set.clone().expect("it is open")
    }
}

impl<C: Timer> Drop for OpenSet<C> {
    fn drop(&mut self) {
        if let Some(set) = self.set.take() {
            (self.pool.scheduler()).with(None, |scheduler| scheduler.close_set(set));
        }
    }
}
