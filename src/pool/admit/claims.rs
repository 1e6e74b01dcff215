//! How a line of jobs keeps its turn while it has nobody in the queue.
//!
//! A map asks for one slot at a time, and so do the keys. If two slots came free together, the
//! second would go to less urgent work before the line could ask again. A *claim* makes a priority
//! count as waiting meanwhile. It holds nothing against jobs of the same priority.
//!
//! Relaxed: a claim only orders jobs, and whoever drops one then submits.

use crate::{
    policy::Shares,
    pool::PoolHandle,
    queue::Priority,
    sync::{AtomicU8, Ordering::Relaxed, const_fn},
};

pub(crate) struct Claims {
    by_priority: [AtomicU8; 3],
}

impl Claims {
    const_fn! {
        pub(super) const fn new() -> Self {
            Self {
                by_priority: [AtomicU8::new(0), AtomicU8::new(0), AtomicU8::new(0)],
            }
        }
    }

    /// It fails if the count is full, and then the other claims serve as well.
    #[must_use]
    pub(crate) fn add(&self, priority: Priority) -> bool {
        self.by_priority[priority as usize]
            .fetch_update(Relaxed, Relaxed, |claims| claims.checked_add(1))
            .is_ok()
    }

    pub(crate) fn remove(&self, priority: Priority) {
        self.by_priority[priority as usize].fetch_sub(1, Relaxed);
    }

    #[inline]
    pub(super) fn has(&self, priority: Priority) -> bool {
        self.by_priority[priority as usize].load(Relaxed) != 0
    }

    /// Whether a line of another priority might be served first.
    #[inline]
    pub(super) fn may_outrank(&self, priority: Priority, shares: &Shares) -> bool {
        let is_rival = |other| other > priority || other < priority && !shares.are_strict();
        Priority::URGENT_FIRST
            .into_iter()
            .any(|other| self.has(other) && is_rival(other))
    }
}

/// A claim that is given up when it is dropped.
pub(crate) struct Claim<P: PoolHandle> {
    handle: P,
    priority: Priority,
}

impl<P: PoolHandle> Claim<P> {
    pub(crate) fn new(handle: &P, priority: Priority) -> Option<Self> {
        let is_counted = handle.pool().rules().claims.add(priority);
        is_counted.then(|| Self {
            handle: handle.clone(),
            priority,
        })
    }
}

impl<P: PoolHandle> Drop for Claim<P> {
    fn drop(&mut self) {
        let pool = self.handle.pool();
        pool.rules().claims.remove(self.priority);
        pool.queue.submit();
    }
}
