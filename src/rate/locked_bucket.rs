//! Stands in for `bucket.rs` on a chip that has critical sections and no 64-bit atomics.
//!
//! There a 64-bit compare-and-swap is a critical section already, so one section may as well compare
//! and swap the whole state. That needs no pages. The arithmetic runs outside, with interrupts on.

use core::time::Duration;

use super::{
    Quota,
    convert::Excess,
    gcra::{Gcra, Surplus, Ticks},
};
use crate::sync::{TryLock, WindowsNote};

/// `full_at` of a bucket that starts at its first use, and has had none.
const UNSTARTED: Ticks = Ticks::MIN;

/// Only `set_quota` copies and compares the `Excess`.
pub(crate) struct Bucket(TryLock<(BucketState, Excess)>);

#[derive(Clone, Copy, PartialEq)]
struct BucketState {
    gcra: Gcra,
    full_at: Ticks,
    /// The most tokens that were ever owed. It lets a change of quota tell a debt from a stale time.
    max_debt: u32,
    /// Of the first quota.
    note: WindowsNote,
}

impl Bucket {
    pub(crate) const fn new(quota: Quota) -> Self {
        Self(TryLock::new((
            BucketState {
                gcra: Gcra::of(quota),
                full_at: if quota.starts_at_first_use() {
                    UNSTARTED
                } else {
                    0
                },
                max_debt: 0,
                note: quota.note,
            },
            Excess::NONE,
        )))
    }

    #[inline(never)]
    fn load(&self) -> BucketState {
        self.0.wait_with(|(state, _)| *state)
    }

    #[inline(never)]
    fn compare_and_swap(&self, old: &BucketState, new: &BucketState) -> bool {
        self.0.wait_with(|(state, _)| {
            let is_same = state == old;
            if is_same {
                *state = *new;
            }
            is_same
        })
    }

    #[inline(never)]
    fn started(&self, now: Duration) -> BucketState {
        loop {
            let old = self.load();
            if old.full_at != UNSTARTED {
                return old;
            }
            old.note.note_use();
            let full_at = old.gcra.first_full_at(now);
            self.compare_and_swap(&old, &BucketState { full_at, ..old });
        }
    }

    pub(super) fn is_unstarted(&self) -> bool {
        self.load().full_at == UNSTARTED
    }

    pub(super) fn excess(&self) -> Excess {
        self.0.wait_with(|(_, excess)| *excess)
    }

    pub(super) fn set_excess(&self, new: Excess) {
        self.0.wait_with(|(_, excess)| *excess = new);
    }

    /// Unlike `read`, it does not start a bucket that starts empty.
    pub(crate) fn quota(&self) -> Quota {
        let BucketState { gcra, note, .. } = self.load();
        note.note_use();
        gcra.quota()
    }

    pub(crate) fn read(&self, now: Duration) -> (Gcra, Ticks) {
        let BucketState { gcra, full_at, .. } = self.started(now);
        (gcra, full_at)
    }

    /// Leaves every take to `update`: a second path would cost flash.
    pub(crate) fn take_quickly(&self, _cost: u32, _now: Duration) -> Option<Surplus> {
        None
    }

    /// Replaces the moment at which the bucket is full, and returns the new one. `change` may run
    /// more than once.
    pub(crate) fn update<E>(
        &self,
        now: Duration,
        change: impl Fn(Gcra, Ticks) -> Result<Ticks, E>,
    ) -> Result<(Gcra, Ticks), E> {
        loop {
            let old = self.started(now);
            let full_at = change(old.gcra, old.full_at)?;
            if self.try_move(&old, full_at, now) {
                return Ok((old.gcra, full_at));
            }
        }
    }

    #[inline(never)]
    fn try_move(&self, old: &BucketState, full_at: Ticks, now: Duration) -> bool {
        let mut new = BucketState { full_at, ..*old };
        if full_at > old.full_at {
            new.max_debt = old.max_debt.max(old.gcra.debt(full_at, now));
        }
        self.compare_and_swap(old, &new)
    }

    /// Carries the bucket's tokens, or its debt, over to a new quota.
    pub(crate) fn set_quota(&self, quota: Quota, now: Duration) {
        quota.note.note_use();
        let gcra = Gcra::of(quota);
        loop {
            let old = (self.started(now), self.excess());
            let (state, mut excess) = old;
            let full_at =
                (state.gcra).convert_owing(state.full_at, now, gcra, state.max_debt, &mut excess);
            let new = (
                BucketState {
                    gcra,
                    full_at,
                    ..state
                },
                excess,
            );
            if self
                .0
                .wait_with(|own| (*own == old).then(|| *own = new))
                .is_some()
            {
                return;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{rc::Rc, vec::Vec};

    use super::*;
    use crate::{
        rate::{Refusal, TokenRequest, bucket},
        sync::steps,
    };

    fn random_quota(random: &mut fastrand::Rng) -> Quota {
        let period = Duration::from_millis(random.u64(1..5000));
        let mut quota = Quota::new(random.u32(1..100), period);
        if random.u8(..4) != 0 {
            quota = quota.burst(random.u32(1..20));
        }
        if random.u8(..4) == 0 {
            quota = Quota::fixed_window(random.u32(1..40), period);
        }
        match random.bool() {
            true => quota.starting_empty(),
            false => quota,
        }
    }

    #[test]
    fn it_gives_the_same_answers_as_the_lock_free_bucket() {
        for seed in 0..if cfg!(miri) { 2 } else { 200 } {
            let mut random = fastrand::Rng::with_seed(seed);
            let quota = random_quota(&mut random);
            let (locked, paged) = (Bucket::new(quota), bucket::Bucket::new(quota));
            assert_eq!(locked.is_unstarted(), paged.is_unstarted());
            let mut latest = Duration::from_secs(1);
            for _ in 0..200 {
                latest += Duration::from_millis(random.u64(..200));
                // A caller that was pre-empted brings a stale time.
                let now = latest - Duration::from_millis(random.u64(..300));
                let (tokens, step) = (random.u32(..25), random.u8(..8));
                if step == 0 {
                    let quota = random_quota(&mut random);
                    locked.set_quota(quota, now);
                    paged.set_quota(quota, now);
                }
                let change = |gcra: Gcra, full_at| match step {
                    1 if seed % 2 == 0 => Ok(gcra.charge(full_at, now, tokens)),
                    2 => Ok(gcra.refund(full_at, now, tokens)),
                    _ => gcra.take(full_at, TokenRequest::new(tokens, now)),
                };
                assert_eq!(locked.update(now, change), paged.update(now, change));
                assert_eq!(locked.read(now), paged.read(now), "seed {seed}");
                assert_eq!(locked.quota(), paged.quota());
                if step == 3 {
                    locked.set_excess(Excess::NONE);
                    paged.set_excess(Excess::NONE);
                }
                assert!(locked.excess() == paged.excess(), "seed {seed}");
                assert!(locked.take_quickly(tokens, now).is_none());
            }
        }
    }

    fn take(bucket: &Bucket, cost: u32) -> Result<(), Refusal> {
        let request = TokenRequest::new(cost, Duration::ZERO);
        let take = |gcra: Gcra, full_at| gcra.take(full_at, request);
        bucket.update(Duration::ZERO, take).map(drop)
    }

    /// The tokens that are left of 10, if an interrupt takes 3 between the read and the swap of `call`.
    fn left_after_interrupting(call: impl FnOnce(&Bucket)) -> u32 {
        let bucket = Rc::new(Bucket::new(Quota::per_second(1).burst(10)));
        // Taking the lock and giving it up are a step each.
        let mut takes = Vec::from([None, None, Some(3)]).into_iter();
        let shared = Rc::clone(&bucket);
        let interrupt = move || {
            if let Some(cost) = takes.next().flatten() {
                take(&shared, cost).unwrap();
            }
        };
        steps::before_each(interrupt, || call(&bucket));
        let (gcra, full_at) = bucket.read(Duration::ZERO);
        gcra.available(full_at, Duration::ZERO, 0)
    }

    #[test]
    fn a_take_between_the_read_and_the_swap_is_not_lost() {
        assert_eq!(left_after_interrupting(|own| take(own, 2).unwrap()), 5);
        let faster = Quota::per_second(7).burst(20);
        let set_quota = |own: &Bucket| own.set_quota(faster, Duration::ZERO);
        assert_eq!(left_after_interrupting(set_quota), 7);
    }
}
