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
    sync::{AtomicU32, Ordering::Relaxed, const_fn},
};

/// A byte for each priority, so that a job which nobody outranks finds that out in one load.
pub(crate) struct Claims(AtomicU32);

const fn one(priority: Priority) -> u32 {
    1 << (8 * priority as u32)
}

const fn count(claims: u32, priority: Priority) -> u8 {
    (claims / one(priority)) as u8
}

impl Claims {
    const_fn! {
        pub(super) const fn new() -> Self {
            Self(AtomicU32::new(0))
        }
    }

    /// It fails if the count is full, and then the other claims serve as well.
    #[must_use]
    pub(crate) fn add(&self, priority: Priority) -> bool {
        let one_more = |claims| (count(claims, priority) < u8::MAX).then(|| claims + one(priority));
        self.0.fetch_update(Relaxed, Relaxed, one_more).is_ok()
    }

    pub(crate) fn remove(&self, priority: Priority) {
        self.0.fetch_sub(one(priority), Relaxed);
    }

    /// Tells which priorities have claims at this moment.
    #[inline]
    pub(super) fn snapshot(&self) -> impl Fn(Priority) -> bool {
        let claims = self.0.load(Relaxed);
        move |priority| count(claims, priority) != 0
    }

    /// Whether there are any claims but those that the caller `holds`.
    #[cfg(feature = "std")]
    pub(super) fn are_held_by_others(&self, holds: impl Fn(Priority) -> bool) -> bool {
        let claims = self.0.load(Relaxed);
        let has_other = |priority| count(claims, priority) > u8::from(holds(priority));
        Priority::URGENT_FIRST.into_iter().any(has_other)
    }

    /// Whether a line of another priority might be served first.
    #[inline]
    pub(super) fn may_outrank(&self, priority: Priority, shares: &Shares) -> bool {
        let others = self.0.load(Relaxed) & !(0xff * one(priority));
        others != 0 && (others > one(priority) || !shares.are_strict())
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
