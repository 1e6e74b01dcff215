//! A value for each key, for keys that outsiders choose: shards, a cap, and eviction.
//!
//! The table knows nothing of time. Whoever uses it passes `may_leave`, a test of whether a value is
//! idle. That runs under a shard's lock, and only in a sweep, so it is the place to read a clock.
//!
//! No call does work that grows with the table. Each use of a shard pays a little towards a short
//! sweep of it, which goes on from where the last one stopped. A new key that meets the cap pays for
//! a short sweep of whichever shards are next.
//!
//! Hashing, comparing, cloning and dropping a key are foreign code, and run under the lock. If one
//! panics, no entry is lost and the count stays right.

mod segments;
mod shard;
#[cfg(all(test, not(loom)))]
mod tests;

use core::{
    array,
    borrow::Borrow,
    hash::{BuildHasher, Hash, Hasher},
};
use std::{borrow::ToOwned, boxed::Box};

use crate::sync::{AtomicUsize, KEY_SHARDS, Mutex, Ordering::Relaxed};
use segments::Budget;
pub(crate) use shard::KeyGuard;
use shard::Shard;

pub(crate) const DEFAULT_MAX_KEYS: usize = 1_000_000;

/// How many keys `get_or_insert` looks at before it refuses a new one.
const LOOKS_AT_CAP: usize = 64;

/// The most keys that `make_room` looks at, however many of them leave.
const LIMIT_AT_CAP: usize = 16_384;

#[inline]
#[cfg_attr(loom, expect(clippy::modulo_one, reason = "loom has one shard"))]
fn shard_index(number: usize) -> usize {
    number % KEY_SHARDS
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
    max_keys: AtomicUsize,
    /// The keys that are not pinned. Relaxed, like its neighbours: it guards no data.
    counted: AtomicUsize,
    /// Where `make_room` starts.
    next_shard: AtomicUsize,
}

impl<K, V, S> KeyTable<K, V, S> {
    pub(crate) fn new(max_keys: usize, hasher: S) -> Self {
        Self {
            shards: Box::new(array::from_fn(|_| PaddedShard(Mutex::new(Shard::new())))),
            hasher,
            max_keys: AtomicUsize::new(max_keys),
            counted: AtomicUsize::new(0),
            next_shard: AtomicUsize::new(0),
        }
    }

    /// With the pinned keys, and the idle ones that have yet to leave.
    pub(crate) fn len(&self) -> usize {
        self.shards.iter().map(|shard| shard.0.lock().len()).sum()
    }

    /// The keys that the cap applies to.
    pub(crate) fn counted(&self) -> usize {
        self.counted.load(Relaxed)
    }

    pub(crate) fn max_keys(&self) -> usize {
        self.max_keys.load(Relaxed)
    }

    /// Keys beyond a lower cap stay until they are idle.
    pub(crate) fn set_max_keys(&self, max: usize) -> Result<(), crate::InvalidSetting> {
        crate::bounds::try_check("a cap on keys", max, 1, usize::MAX)?;
        self.max_keys.store(max, Relaxed);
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
    #[inline]
    pub(crate) fn lock<Q: Hash + ?Sized>(&self, key: &Q) -> KeyGuard<'_, K, V, S>
    where
        K: Borrow<Q>,
    {
        let hash = self.hash(key);
        // A segment uses the lowest bits and the highest seven, of 32 or of 64.
        let shard = self.shards[shard_index((hash >> 21) as usize)].0.lock();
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
        let budget = &mut Budget::new(looks, LIMIT_AT_CAP);
        let keys = self.counted.load(Relaxed);
        let (mut looked, mut removed) = (0, 0);
        let first = self.next_shard.load(Relaxed);
        for index in (first..first + KEY_SHARDS).map(shard_index) {
            if budget.is_spent() {
                break;
            }
            self.next_shard.store(shard_index(index + 1), Relaxed);
            let swept = self.shards[index]
                .0
                .lock()
                .sweep(self, budget, &mut may_leave);
            (looked, removed) = (looked + swept.0, removed + swept.1);
        }
        Swept {
            removed,
            is_complete: looked >= keys,
        }
    }
}

/// For values that are handles, such as an `Arc`. The clone is made under the lock, so `may_leave`
/// can tell from a value's count whether anyone holds it.
impl<K: Hash + Eq, V: Clone, S: BuildHasher> KeyTable<K, V, S> {
    pub(crate) fn get<Q: Hash + Eq + ?Sized>(&self, key: &Q) -> Option<V>
    where
        K: Borrow<Q>,
    {
        self.lock(key).find(key).cloned()
    }

    /// `make` runs at most once, under the lock.
    #[inline]
    pub(crate) fn get_or_insert<Q>(
        &self,
        key: &Q,
        make: impl FnMut() -> V,
        may_leave: impl FnMut(&mut V) -> bool,
    ) -> Result<V, AtCap>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned: Into<K>> + ?Sized,
    {
        self.get_or_insert_as(
            key,
            |key| *key,
            |key| key.to_owned().into(),
            make,
            may_leave,
        )
    }

    /// Like `get_or_insert`, for a key that need not be cloned.
    #[inline]
    pub(crate) fn get_or_insert_owned(
        &self,
        key: K,
        make: impl FnMut() -> V,
        may_leave: impl FnMut(&mut V) -> bool,
    ) -> Result<V, AtCap> {
        self.get_or_insert_as::<K, K>(key, |key| key, |key| key, make, may_leave)
    }

    #[inline]
    fn get_or_insert_as<T, Q: Hash + Eq + ?Sized>(
        &self,
        key: T,
        borrow: impl Fn(&T) -> &Q,
        into_owned: impl Fn(T) -> K,
        make: impl FnMut() -> V,
        mut may_leave: impl FnMut(&mut V) -> bool,
    ) -> Result<V, AtCap>
    where
        K: Borrow<Q>,
    {
        let mut guard = self.lock(borrow(&key));
        guard.count_use(&mut may_leave);
        let Some(value) = guard.find(borrow(&key)).cloned() else {
            return self.insert_new(guard, key, borrow, into_owned, make, may_leave);
        };
        // Before the return, whose value would be leaked if the key's drop then panicked.
        drop(guard);
        drop(key);
        Ok(value)
    }

    /// For a key that `guard` did not find.
    #[inline(never)]
    fn insert_new<'a, T, Q: Hash + Eq + ?Sized>(
        &'a self,
        guard: KeyGuard<'a, K, V, S>,
        key: T,
        borrow: impl Fn(&T) -> &Q,
        into_owned: impl Fn(T) -> K,
        mut make: impl FnMut() -> V,
        mut may_leave: impl FnMut(&mut V) -> bool,
    ) -> Result<V, AtCap>
    where
        K: Borrow<Q>,
    {
        const KEPT: &str = "the key is taken only by an insertion, which succeeds";
        let mut key = Some(key);
        let mut insert = |mut guard: KeyGuard<'_, K, V, S>, key: &mut Option<T>| {
            let value = guard.insert(|| into_owned(key.take().expect(KEPT)), || Some(make()))?;
            Ok(value.expect("a value was given").clone())
        };
        if let Ok(value) = insert(guard, &mut key) {
            return Ok(value);
        }
        self.make_room(LOOKS_AT_CAP, &mut may_leave);
        let borrowed = borrow(key.as_ref().expect(KEPT));
        let mut guard = self.lock(borrowed);
        guard.count_use(&mut may_leave);
        let Some(value) = guard.find(borrowed).cloned() else {
            return insert(guard, &mut key);
        };
        // As above.
        drop(guard);
        drop(key);
        Ok(value)
    }
}
