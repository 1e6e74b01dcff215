//! The names of one `KeyedPool`'s keys.
//!
//! They are apart from the scheduler, because a pool has one of those whatever the types of its keys.
//! The table's lock is taken first. Only a key's `Borrow`, `Eq`, `Clone` and `Display` run under it, and never
//! under the scheduler's. Hashing, making and dropping a key run under neither.

use core::{
    borrow::Borrow,
    hash::{BuildHasher, Hash},
    time::Duration,
};
use std::{boxed::Box, string::String, vec::Vec};

use hashbrown::HashTable;

use super::{KeyId, PerKey, Scheduler, SetKind, allowance::KeyAllowance, set::OpenSet};
use crate::{
    bounds::DEFAULT_MAX_KEYS,
    clock::Timer,
    pool::{PoolError, SharedPool},
    sync::{Arc, Mutex},
};

/// Every new key sweeps out idle ones, and so does one in this many lookups.
const LOOKUPS_PER_SWEEP: u32 = 32;

/// A job's key, which cannot leave while this is held. Or else the cap that left no room for it.
#[derive(Clone)]
pub(crate) struct KeyRef(Result<Arc<KeyId>, usize>);

impl KeyRef {
    #[inline]
    pub(crate) fn id(&self) -> Result<KeyId, PoolError> {
        match self.0 {
            Ok(ref id) => Ok(**id),
            Err(max_keys) => Err(PoolError::TooManyKeys { max_keys }),
        }
    }
}

struct NamedKey<K> {
    hash: u64,
    name: K,
    id: Arc<KeyId>,
}

struct Names<K> {
    entries: HashTable<NamedKey<K>>,
    lookups: u32,
    /// From when the keys are under a fleet, which knows each by its text.
    text_of: Option<fn(&K) -> String>,
}

pub(super) struct NameTable<K, C: Timer, S> {
    pub(super) set: OpenSet<C>,
    hasher: S,
    names: Mutex<Names<K>>,
}

impl<K, C: Timer, S> NameTable<K, C, S> {
    pub(super) fn new(pool: SharedPool<C>, kind: SetKind, default: PerKey, hasher: S) -> Self {
        let set = OpenSet::new(pool, |scheduler| {
            scheduler.open_set(&default, kind, DEFAULT_MAX_KEYS)
        });
        let names = Mutex::new(Names {
            entries: HashTable::new(),
            lookups: 0,
            text_of: None,
        });
        Self { set, hasher, names }
    }

    #[inline]
    pub(super) fn pool(&self) -> &SharedPool<C> {
        &self.set.pool
    }

    pub(super) fn len(&self) -> usize {
        self.names.lock().entries.len()
    }

    /// None of them can leave while the result is held.
    pub(super) fn all(&self) -> Vec<(K, Arc<KeyId>)>
    where
        K: Clone,
    {
        let names = self.names.lock();
        (names.entries.iter())
            .map(|entry| (entry.name.clone(), entry.id.clone()))
            .collect()
    }

    pub(super) fn default(&self) -> PerKey {
        self.pool()
            .scheduler()
            .with(None, |scheduler| scheduler.default_of(self.set.id()))
    }

    pub(super) fn set_max_keys(&self, max: usize) {
        self.pool()
            .scheduler()
            .with(None, |scheduler| scheduler.set_max_keys(self.set.id(), max));
    }

    pub(super) fn lease_keys(&self, text_of: fn(&K) -> String, allowance: Box<dyn KeyAllowance>) {
        let mut names = self.names.lock();
        let stored = names.entries.iter();
        let stored = stored.map(|it| (*it.id, text_of(&it.name))).collect();
        (self.pool().scheduler()).with(None, |scheduler| scheduler.start_leases(allowance, stored));
        names.text_of = Some(text_of);
    }

    pub(super) fn has_fleet(&self) -> bool {
        self.names.lock().text_of.is_some()
    }

    /// Removes a few idle keys. Their names go to `gone`, to be dropped after both locks.
    fn sweep(
        &self,
        entries: &mut HashTable<NamedKey<K>>,
        scheduler: &mut Scheduler,
        gone: &mut Vec<K>,
    ) {
        scheduler.sweep(self.set.id(), |hash, id| {
            // Only the table can make another reference from its own, and it is locked.
            let is_unheld =
                |entry: &NamedKey<K>| *entry.id == id && Arc::strong_count(&entry.id) == 1;
            let entry = entries.find_entry(hash, is_unheld);
            entry.map(|entry| gone.push(entry.remove().0.name)).is_ok()
        });
        if entries.capacity() > 8 * entries.len().max(128) {
            entries.shrink_to(2 * entries.len(), |entry| entry.hash);
        }
    }

    /// Runs `call` under the table's lock. It is given the time, and where to put names that are to be dropped.
    fn with_entries<T>(&self, call: impl FnOnce(&mut Names<K>, Duration, &mut Vec<K>) -> T) -> T {
        let (now, mut gone) = (self.pool().now(), Vec::new());
        let mut names = self.names.lock_with_backoff();
        let output = call(&mut names, now, &mut gone);
        // By hand, because a value that is being returned is leaked if a drop panics.
        drop((names, gone));
        output
    }
}

impl<K: Hash + Eq, C: Timer, S: BuildHasher> NameTable<K, C, S> {
    #[inline]
    pub(super) fn hash<Q: Hash + ?Sized>(&self, name: &Q) -> u64 {
        self.hasher.hash_one(name)
    }

    pub(super) fn get<Q: Hash + Eq + ?Sized>(&self, name: &Q) -> Option<Arc<KeyId>>
    where
        K: Borrow<Q>,
    {
        let hash = self.hash(name);
        id_of(&self.names.lock().entries, hash, name)
    }

    /// `get` for a job, which also pays towards a sweep.
    #[inline]
    pub(super) fn find<Q: Eq + ?Sized>(&self, hash: u64, name: &Q) -> Option<KeyRef>
    where
        K: Borrow<Q>,
    {
        let mut names = self.names.lock_with_backoff();
        let id = id_of(&names.entries, hash, name)?;
        names.lookups = (names.lookups + 1) % LOOKUPS_PER_SWEEP;
        let must_sweep = names.lookups == 0;
        drop(names);
        if must_sweep {
            self.with_entries(|Names { entries, .. }, now, gone| {
                let sweep = |scheduler: &mut Scheduler| self.sweep(entries, scheduler, gone);
                self.pool().scheduler().with(Some(now), sweep);
            });
        }
        Some(KeyRef(Ok(id)))
    }

    /// For a name that `find` did not. Another thread may have stored it since.
    #[inline(never)]
    pub(super) fn insert(&self, hash: u64, name: K) -> KeyRef {
        KeyRef(self.insert_if(hash, name, |scheduler| scheduler.check_cap(self.set.id())))
    }

    /// For steering that cannot fail.
    pub(super) fn insert_beyond_cap(&self, name: K) -> Arc<KeyId> {
        let Ok(id) = self.insert_if(self.hash(&name), name, |_| {
            Ok::<_, core::convert::Infallible>(())
        });
        id
    }

    fn insert_if<E>(
        &self,
        hash: u64,
        name: K,
        has_room: impl FnOnce(&Scheduler) -> Result<(), E>,
    ) -> Result<Arc<KeyId>, E> {
        // Out here, so that a name which is not stored is dropped after the locks.
        let mut name = Some(name);
        let id = self.with_entries(|names, now, gone| {
            let entries = &mut names.entries;
            if let Some(id) = name.as_ref().and_then(|name| id_of(entries, hash, name)) {
                return Ok(id);
            }
            let text = names.text_of.and_then(|text_of| name.as_ref().map(text_of));
            let id = self.pool().scheduler().with(Some(now), |scheduler| {
                self.sweep(entries, scheduler, gone);
                has_room(scheduler)?;
                let id = scheduler.add_key(self.set.id(), hash);
                if let Some(text) = &text {
                    scheduler.add_lease(id, text);
                }
                Ok(id)
            });
            let id = Arc::new(id?);
            let name = name.take().expect("this is its only use");
            entries.insert_unique(
                hash,
                NamedKey {
                    hash,
                    name,
                    id: id.clone(),
                },
                |entry| entry.hash,
            );
            Ok(id)
        });
        drop(name);
        id
    }
}

#[inline]
fn id_of<K: Borrow<Q>, Q: Eq + ?Sized>(
    entries: &HashTable<NamedKey<K>>,
    hash: u64,
    name: &Q,
) -> Option<Arc<KeyId>> {
    let entry = entries.find(hash, |entry| {
        entry.hash == hash && entry.name.borrow() == name
    })?;
    Some(entry.id.clone())
}
