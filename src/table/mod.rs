//! The keys of a `KeyedRateLimiter`, which outsiders choose: shards, a cap, and eviction.
//!
//! The table knows nothing of time. Whoever uses it passes `may_leave`, a test of whether a value is
//! idle. That runs under a shard's lock.
//!
//! Each use of a shard pays a little towards a short sweep of it, which goes on from where the last one
//! stopped. A new key that meets the cap pays for a short sweep of whichever shards are next. A shard
//! that grows or shrinks moves all its keys at once.
//!
//! Hashing, comparing, cloning and dropping a key are foreign code, and run under the lock. If one
//! panics, no entry is lost and the count stays right.
//!
//! A shard that is full, or has over eight buckets for each key, is rebuilt. A sweep may look at two more
//! keys for each that it removes, so a crowd leaves quickly, while the work stays amortised constant.

mod map;
mod shard;
#[cfg(all(test, not(loom)))]
mod tests;

use core::{
    array,
    borrow::Borrow,
    hash::{BuildHasher, Hash, Hasher},
};
use std::boxed::Box;

use crate::sync::{AtomicUsize, KEY_SHARDS, Mutex, MutexGuard, Ordering::Relaxed};
use map::SweepBudget;
pub(crate) use shard::KeyGuard;
use shard::Shard;

/// The most keys that `make_room` looks at, however many of them leave.
const LIMIT_AT_CAP: usize = 16_384;

#[inline]
#[cfg_attr(loom, expect(clippy::modulo_one, reason = "loom has one shard"))]
fn shard_index(number: usize) -> usize {
    number % KEY_SHARDS
}

/// hashbrown picks a bucket by the lowest bits and tags it with the highest seven, of 32 or of 64. The
/// keys of a shard must differ in those, so the shard is chosen by bits in between.
#[inline]
fn shard_of(hash: u64) -> usize {
    shard_index((hash >> 21) as usize)
}

/// The key is new, and the table holds as many as it may.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct AtCap {
    pub(crate) max_keys: usize,
}

/// What `make_room` did.
pub(crate) struct Swept {
    pub(crate) removed: usize,
    /// Whether it looked at every key.
    pub(crate) is_complete: bool,
}

/// So that two shards' locks never share a cache line.
#[repr(align(128))]
struct PaddedShard<K, V>(Mutex<Shard<K, V>>);

pub(crate) struct KeyTable<K, V, S> {
    shards: Box<[PaddedShard<K, V>; KEY_SHARDS]>,
    hasher: S,
    /// The cap on keys that are not pinned.
    max_keys: usize,
    /// The keys that are not pinned. Relaxed: it guards no data, and each change is atomic.
    counted: AtomicUsize,
    /// Where `make_room` starts. Relaxed: any shard will do.
    next_shard: AtomicUsize,
}

impl<K, V, S> KeyTable<K, V, S> {
    pub(crate) fn new(max_keys: usize, hasher: S) -> Self {
        Self {
            shards: Box::new(array::from_fn(|_| PaddedShard(Mutex::new(Shard::new())))),
            hasher,
            max_keys,
            counted: AtomicUsize::new(0),
            next_shard: AtomicUsize::new(0),
        }
    }

    /// With the pinned keys, and the idle ones that have yet to leave.
    pub(crate) fn len(&self) -> usize {
        (0..KEY_SHARDS)
            .map(|index| self.lock_shard(index).len())
            .sum()
    }

    /// Visits every key, under the lock of one shard after another.
    pub(crate) fn for_each(&self, mut visit: impl FnMut(&K, &V)) {
        for index in 0..KEY_SHARDS {
            let shard = self.lock_shard(index);
            shard.iter().for_each(|(key, value)| visit(key, value));
        }
    }

    /// Gives `change` every value, under all the locks at once. Nothing else holds two of them.
    pub(crate) fn change_all(&self, change: impl FnOnce(&mut dyn Iterator<Item = &mut V>)) {
        let mut shards: [_; KEY_SHARDS] = array::from_fn(|index| self.lock_shard(index));
        change(&mut shards.iter_mut().flat_map(|shard| shard.values_mut()));
    }

    #[inline]
    fn lock_shard(&self, index: usize) -> MutexGuard<'_, Shard<K, V>> {
        self.shards[index].0.lock()
    }

    pub(crate) fn max_keys(&self) -> usize {
        self.max_keys
    }

    /// Keys beyond a lower cap stay until they are idle.
    pub(crate) fn set_max_keys(&mut self, max: usize) -> Result<(), crate::InvalidSetting> {
        crate::bounds::check_max_keys(max)?;
        self.max_keys = max;
        Ok(())
    }

    fn count_in(&self) -> Result<(), AtCap> {
        let max_keys = self.max_keys();
        let one_more = |keys| (keys < max_keys).then(|| keys + 1);
        match self.counted.fetch_update(Relaxed, Relaxed, one_more) {
            Ok(_) => Ok(()),
            Err(_) => Err(AtCap { max_keys }),
        }
    }

    fn count_out(&self) {
        self.counted.fetch_sub(1, Relaxed);
    }
}

impl<K: Hash, V, S: BuildHasher> KeyTable<K, V, S> {
    fn rehash(&self) -> impl Fn(&K) -> u64 {
        |key| self.hash(key)
    }

    #[inline(always)]
    #[expect(
        clippy::manual_hash_one,
        reason = "written out, SipHash is inlined for the key's length"
    )]
    fn hash<Q: Hash + ?Sized>(&self, key: &Q) -> u64 {
        let mut hasher = self.hasher.build_hasher();
        key.hash(&mut hasher);
        hasher.finish()
    }

    /// Locks the key's shard, to find, insert, pin or unpin it.
    #[inline(always)]
    pub(crate) fn lock<Q: Hash + ?Sized>(&self, key: &Q) -> KeyGuard<'_, K, V, S>
    where
        K: Borrow<Q>,
    {
        let hash = self.hash(key);
        let shard = self.lock_shard(shard_of(hash));
        KeyGuard {
            table: self,
            shard,
            hash,
        }
    }

    /// Looks at the next `looks` keys, and at more while they prove idle. Hold no guard meanwhile.
    #[cold]
    pub(crate) fn make_room(
        &self,
        looks: usize,
        mut may_leave: impl FnMut(&mut V) -> bool,
    ) -> Swept {
        let budget = &mut SweepBudget::new(looks, LIMIT_AT_CAP);
        let keys = self.counted.load(Relaxed);
        let (mut looked, mut removed) = (0, 0);
        let first = self.next_shard.load(Relaxed);
        for index in (first..first + KEY_SHARDS).map(shard_index) {
            if budget.is_spent() {
                break;
            }
            self.next_shard.store(shard_index(index + 1), Relaxed);
            let swept = self.lock_shard(index).sweep(self, budget, &mut may_leave);
            (looked, removed) = (looked + swept.0, removed + swept.1);
            // It had only the looks that were left over. If it were passed, that could happen each round.
            if budget.is_spent() && index != first {
                self.next_shard.store(index, Relaxed);
            }
        }
        Swept {
            removed,
            is_complete: looked >= keys,
        }
    }
}
