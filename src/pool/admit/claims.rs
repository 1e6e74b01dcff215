//! How a map keeps its turn while it has nobody in the queue.
//!
//! A map asks for one slot at a time. If two slots came free together, the
//! second would go to less urgent work before the map could ask again. A *claim* makes a priority
//! count as waiting meanwhile. It holds nothing against jobs of the same priority.
//!
//! Relaxed: a claim only orders jobs, and whoever drops one then submits.

use crate::{
    policy::Shares,
    pool::PoolHandle,
    queue::Priority,
    sync::{AtomicU32, Ordering::Relaxed, const_fn},
};

/// A byte for each priority, so that a job which nobody outranks finds that out in one load. The
/// fourth is the `Generation`.
pub(crate) struct Claims(AtomicU32);

/// How often all claims have been ended. It wraps, at worst to end a claim early.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Generation(u8);

const COUNTS: u32 = 0x00ff_ffff;

const fn generation(claims: u32) -> Generation {
    Generation((claims >> COUNTS.count_ones()) as u8)
}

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
    fn add(&self, priority: Priority) -> Option<Generation> {
        let one_more = |claims| (count(claims, priority) < u8::MAX).then(|| claims + one(priority));
        let before = self.0.fetch_update(Relaxed, Relaxed, one_more);
        before.ok().map(generation)
    }

    fn remove(&self, priority: Priority, added_in: Generation) {
        if !cfg!(feature = "std") {
            self.0.fetch_sub(one(priority), Relaxed);
            return;
        }
        let is_counted = |claims| generation(claims) == added_in && count(claims, priority) > 0;
        let one_fewer = |claims| is_counted(claims).then(|| claims - one(priority));
        let _ = self.0.fetch_update(Relaxed, Relaxed, one_fewer);
    }

    #[cfg(feature = "std")]
    pub(super) fn any(&self) -> bool {
        self.0.load(Relaxed) & COUNTS != 0
    }

    /// The maps that are still polled claim again.
    #[cfg(feature = "std")]
    pub(super) fn end_all(&self) {
        let next_generation = |claims: u32| Some((claims | COUNTS).wrapping_add(1));
        let _ = self.0.fetch_update(Relaxed, Relaxed, next_generation);
    }

    /// Tells which priorities have claims at this moment.
    #[inline]
    pub(super) fn snapshot(&self) -> impl Fn(Priority) -> bool {
        let claims = self.0.load(Relaxed);
        move |priority| count(claims, priority) != 0
    }

    /// Whether a map of another priority might be served first.
    #[inline]
    pub(super) fn may_outrank(&self, priority: Priority, shares: &Shares) -> bool {
        let others = self.0.load(Relaxed) & (COUNTS & !(0xff * one(priority)));
        others != 0 && (others > one(priority) || !shares.are_strict())
    }
}

/// A claim that is given up when it is dropped.
pub(crate) struct Claim<P: PoolHandle> {
    handle: P,
    priority: Priority,
    generation: Generation,
}

impl<P: PoolHandle> Claim<P> {
    pub(crate) fn new(handle: &P, priority: Priority) -> Option<Self> {
        let generation = handle.pool().rules().claims.add(priority)?;
        Some(Self {
            handle: handle.clone(),
            priority,
            generation,
        })
    }

    #[inline]
    pub(crate) fn stands_for(&self, priority: Priority) -> bool {
        let claims = &self.handle.pool().rules().claims;
        let has_ended =
            cfg!(feature = "std") && generation(claims.0.load(Relaxed)) != self.generation;
        self.priority == priority && !has_ended
    }
}

impl<P: PoolHandle> Drop for Claim<P> {
    fn drop(&mut self) {
        let pool = self.handle.pool();
        pool.rules().claims.remove(self.priority, self.generation);
        pool.queue.submit();
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    const ALL: [Priority; 3] = Priority::URGENT_FIRST;

    /// Every mix of none, one, two and the most claims, with the counts by priority.
    fn every_mix() -> impl Iterator<Item = (Claims, [u8; 3])> {
        (0..64).map(|mix| {
            let counts = [0, 2, 4].map(|shift| [0, 1, 2, u8::MAX][mix >> shift & 3]);
            let claims = Claims::new();
            for priority in ALL {
                assert!((0..counts[priority as usize]).all(|_| claims.add(priority).is_some()));
            }
            (claims, counts)
        })
    }

    #[test]
    fn a_more_urgent_claim_outranks_and_with_shares_so_does_any_other() {
        let shares = Shares::new(1, 1, 1).unwrap();
        for (claims, counts) in every_mix() {
            for own in ALL {
                let claimed = || ALL.into_iter().filter(|&other| counts[other as usize] > 0);
                assert_eq!(
                    [Shares::STRICT, shares].map(|shares| claims.may_outrank(own, &shares)),
                    [
                        claimed().any(|other| other > own),
                        claimed().any(|other| other != own)
                    ],
                    "{own:?} against {counts:?}"
                );
            }
        }
    }

    #[test]
    fn a_full_count_refuses_a_claim_and_leaves_its_neighbours_alone() {
        for (claims, counts) in every_mix() {
            for own in ALL {
                let added_in = claims.add(own);
                assert_eq!(added_in.is_some(), counts[own as usize] < u8::MAX);
                let is_claimed = |other| other == own || counts[other as usize] > 0;
                assert_eq!(ALL.map(claims.snapshot()), ALL.map(is_claimed));
                if let Some(generation) = added_in {
                    claims.remove(own, generation);
                }
            }
        }
    }
}
