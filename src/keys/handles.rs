//! A table whose values are handles, such as an `Arc`, that lookups clone.
//!
//! The clone is made under the shard's lock or under a lease, and a sweep excludes both. So
//! `may_leave` can tell from a value's count whether anyone holds it.

use core::{
    borrow::Borrow,
    hash::{BuildHasher, Hash},
    ops::Deref,
};
use std::borrow::ToOwned;

use super::{AtCap, KeyGuard, KeyTable, leases::Leases, shard_of};

/// How many keys `get_or_insert` looks at before it refuses a new one.
pub(super) const LOOKS_AT_CAP: usize = 64;

pub(crate) type HandleTable<K, V, S> = KeyTable<K, V, S, Leases<K, V>>;

impl<K: Hash + Eq, V: Clone + Deref, S: BuildHasher> HandleTable<K, V, S> {
    pub(crate) fn get<Q: Hash + Eq + ?Sized>(&self, key: &Q) -> Option<V>
    where
        K: Borrow<Q>,
    {
        self.lock(key).find(key).cloned()
    }

    /// `stripe` is the calling thread's. `make` runs at most once, under the lock.
    #[inline]
    pub(crate) fn get_or_insert<Q>(
        &self,
        stripe: usize,
        key: &Q,
        make: impl FnMut() -> V,
        may_leave: impl FnMut(&mut V) -> bool,
    ) -> Result<V, AtCap>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned: Into<K>> + ?Sized,
    {
        self.get_or_insert_as(
            stripe,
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
        stripe: usize,
        key: K,
        make: impl FnMut() -> V,
        may_leave: impl FnMut(&mut V) -> bool,
    ) -> Result<V, AtCap> {
        self.get_or_insert_as::<K, K>(stripe, key, |key| key, |key| key, make, may_leave)
    }

    #[inline(always)]
    fn get_or_insert_as<T, Q: Hash + Eq + ?Sized>(
        &self,
        stripe: usize,
        key: T,
        borrow: impl Fn(&T) -> &Q,
        into_owned: impl Fn(T) -> K,
        make: impl FnMut() -> V,
        may_leave: impl FnMut(&mut V) -> bool,
    ) -> Result<V, AtCap>
    where
        K: Borrow<Q>,
    {
        let hash = self.hash(borrow(&key));
        let leased = self.leases.find(stripe, shard_of(hash), hash, borrow(&key));
        let Some(value) = leased else {
            return self.ask_shard(stripe, hash, key, borrow, into_owned, make, may_leave);
        };
        // Before the return, whose value would be leaked if the key's drop then panicked.
        drop(key);
        Ok(value)
    }

    #[inline(never)]
    #[expect(
        clippy::too_many_arguments,
        reason = "they are `get_or_insert_as`'s, and the hash"
    )]
    fn ask_shard<T, Q: Hash + Eq + ?Sized>(
        &self,
        stripe: usize,
        hash: u64,
        key: T,
        borrow: impl Fn(&T) -> &Q,
        into_owned: impl Fn(T) -> K,
        make: impl FnMut() -> V,
        mut may_leave: impl FnMut(&mut V) -> bool,
    ) -> Result<V, AtCap>
    where
        K: Borrow<Q>,
    {
        let index = shard_of(hash);
        let shard = self.shards[index].0.lock();
        let mut guard = KeyGuard {
            table: self,
            shard,
            hash,
        };
        let is_renewed = self.leases.renew(stripe, index, &mut guard.shard);
        let leased = is_renewed.then(|| self.leases.find(stripe, index, hash, borrow(&key)));
        let found = leased.flatten().or_else(|| {
            self.leases.recall_briefly(index, &mut guard.shard);
            guard.count_use(&mut may_leave);
            guard.find(borrow(&key)).cloned()
        });
        let Some(value) = found else {
            guard.shard.hits = 0;
            return self.insert_new(guard, key, borrow, into_owned, make, may_leave);
        };
        guard.shard.hits = guard.shard.hits.saturating_add(1);
        // As above.
        drop(guard);
        drop(key);
        Ok(value)
    }

    /// For a key that `guard` did not find.
    #[inline(never)]
    fn insert_new<'a, T, Q: Hash + Eq + ?Sized>(
        &'a self,
        guard: KeyGuard<'a, K, V, S, Leases<K, V>>,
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
        let mut insert = |mut guard: KeyGuard<'_, K, V, S, _>, key: &mut Option<T>| {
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
