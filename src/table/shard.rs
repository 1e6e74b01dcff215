//! What is under one of a table's locks, and what the holder of that lock can do.

use core::{
    borrow::Borrow,
    hash::{BuildHasher, Hash},
};

use scopeguard::ScopeGuard;

use super::{
    AtCap, KeyTable,
    map::{KeyMap, SweepBudget},
};
use crate::sync::{MutexGuard, Ordering::Relaxed};

/// This many uses pay for looking at one key.
const USES_PER_LOOK: usize = 32;
/// A new key pays for looking at two, so a shard grows by at most half in one round of sweeps.
const USES_PER_INSERT: usize = 2 * USES_PER_LOOK;
/// A routine sweep looks at this many keys, and goes on while it finds idle ones, up to the limit.
const ROUTINE_LOOKS: usize = 64;
const ROUTINE_LIMIT: usize = 1024;
/// A shard with few keys is swept no more often than one with this many.
const FEWEST_LOOKS: usize = 8;

#[repr(C)]
pub(crate) struct Shard<K, V> {
    /// First, to share a cache line with the mutex's word: every use writes both.
    uses_until_sweep: usize,
    /// The keys that count towards the cap, and may leave.
    counted: KeyMap<K, V>,
    /// The keys that never leave. They are apart, so that no sweep spends its budget on them.
    pinned: KeyMap<K, V>,
}

impl<K, V> Shard<K, V> {
    pub(super) fn new() -> Self {
        Self {
            uses_until_sweep: 0,
            counted: KeyMap::new(),
            pinned: KeyMap::new(),
        }
    }

    pub(super) fn len(&self) -> usize {
        self.counted.len() + self.pinned.len()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &(K, V)> {
        self.counted.iter().chain(self.pinned.iter())
    }

    pub(super) fn values_mut(&mut self) -> impl Iterator<Item = &mut V> {
        self.counted.values_mut().chain(self.pinned.values_mut())
    }

    #[cold]
    fn sweep_routinely<S: BuildHasher>(
        &mut self,
        table: &KeyTable<K, V, S>,
        mut may_leave: impl FnMut(&mut V) -> bool,
    ) where
        K: Hash,
    {
        let budget = &mut SweepBudget::new(ROUTINE_LOOKS, ROUTINE_LIMIT);
        let (looked, _) = self.sweep(table, budget, &mut may_leave);
        self.uses_until_sweep = looked.clamp(FEWEST_LOOKS, ROUTINE_LOOKS) * USES_PER_LOOK;
    }

    /// Returns how many keys it looked at, and how many of them left.
    pub(super) fn sweep<S: BuildHasher>(
        &mut self,
        table: &KeyTable<K, V, S>,
        budget: &mut SweepBudget,
        may_leave: &mut impl FnMut(&mut V) -> bool,
    ) -> (usize, usize)
    where
        K: Hash,
    {
        let before = self.counted.len();
        let looked = self
            .counted
            .sweep(budget, &table.rehash(), may_leave, || table.count_out());
        (looked, before - self.counted.len())
    }
}

/// The lock on the shard of one key. Every method must be given that same key.
pub(crate) struct KeyGuard<'a, K, V, S> {
    pub(super) table: &'a KeyTable<K, V, S>,
    pub(super) shard: MutexGuard<'a, Shard<K, V>>,
    pub(super) hash: u64,
}

impl<K: Hash + Eq, V, S: BuildHasher> KeyGuard<'_, K, V, S> {
    #[inline(always)]
    pub(crate) fn find<Q: Eq + ?Sized>(&mut self, key: &Q) -> Option<&mut V>
    where
        K: Borrow<Q>,
    {
        let Shard {
            counted, pinned, ..
        } = &mut *self.shard;
        counted
            .find(self.hash, key)
            .or_else(|| find_pinned(pinned, self.hash, key))
    }

    /// Counts one use of the shard, and sweeps a little of it once that is paid for. The key itself
    /// may leave, so this comes before `find`.
    #[inline]
    pub(crate) fn count_use(&mut self, may_leave: impl FnMut(&mut V) -> bool) {
        match self.shard.uses_until_sweep.checked_sub(1) {
            Some(uses) => self.shard.uses_until_sweep = uses,
            None => self.shard.sweep_routinely(self.table, may_leave),
        }
    }

    /// Stores a key that `find` did not, unless the table is at its cap or `value` gives none.
    /// Once `value` has given one, nothing can panic.
    pub(crate) fn insert(
        &mut self,
        key: impl FnOnce() -> K,
        value: impl FnOnce() -> Option<V>,
    ) -> Result<Option<&mut V>, AtCap> {
        let Self { table, shard, hash } = self;
        table.count_in()?;
        let count_out = scopeguard::guard((), |()| table.count_out());
        let key = key();
        shard.counted.reserve(&table.rehash());
        let Some(value) = value() else {
            return Ok(None);
        };
        ScopeGuard::into_inner(count_out);
        shard.uses_until_sweep = shard.uses_until_sweep.saturating_sub(USES_PER_INSERT);
        Ok(Some(shard.counted.insert(*hash, key, value)))
    }

    /// Stores a key that `find` did not, even at the cap.
    pub(crate) fn insert_beyond_cap(&mut self, key: K, value: V) {
        self.shard.counted.reserve(&self.table.rehash());
        self.shard.counted.insert(self.hash, key, value);
        self.table.counted.fetch_add(1, Relaxed);
    }

    /// Stores a key that `find` did not, as pinned.
    pub(crate) fn insert_pinned(&mut self, key: K, value: V) {
        self.shard.pinned.reserve(&self.table.rehash());
        self.shard.pinned.insert(self.hash, key, value);
    }

    /// From now on the key never leaves, and is outside the cap. `None` if it is not stored.
    pub(crate) fn pin<Q: Eq + ?Sized>(&mut self, key: &Q) -> Option<&mut V>
    where
        K: Borrow<Q>,
    {
        let Shard {
            counted, pinned, ..
        } = &mut *self.shard;
        if counted.find(self.hash, key).is_none() {
            return pinned.find(self.hash, key);
        }
        let value = transfer(counted, pinned, self.hash, key, &self.table.rehash())?;
        self.table.count_out();
        Some(value)
    }

    /// Makes a pinned key an ordinary one, even at the cap. `None` if it is not pinned.
    pub(crate) fn unpin<Q: Eq + ?Sized>(&mut self, key: &Q) -> Option<&mut V>
    where
        K: Borrow<Q>,
    {
        let Shard {
            counted, pinned, ..
        } = &mut *self.shard;
        pinned.find(self.hash, key)?;
        let value = transfer(pinned, counted, self.hash, key, &self.table.rehash())?;
        self.table.counted.fetch_add(1, Relaxed);
        Some(value)
    }
}

/// Out of line, so that the search for an ordinary key stays short.
#[inline(never)]
fn find_pinned<'a, K: Borrow<Q>, V, Q: Eq + ?Sized>(
    pinned: &'a mut KeyMap<K, V>,
    hash: u64,
    key: &Q,
) -> Option<&'a mut V> {
    pinned.find(hash, key)
}

/// Moves a key between maps. Hashing and comparing come before its removal, so a panic leaves it in `from`.
fn transfer<'a, K: Borrow<Q>, V, Q: Eq + ?Sized>(
    from: &mut KeyMap<K, V>,
    to: &'a mut KeyMap<K, V>,
    hash: u64,
    key: &Q,
    hasher: &impl Fn(&K) -> u64,
) -> Option<&'a mut V> {
    from.shrink_if_sparse(hasher);
    to.reserve(hasher);
    let (key, value) = from.remove(hash, key)?;
    Some(to.insert(hash, key, value))
}
