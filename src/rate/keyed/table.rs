//! The keys' buckets, and how idle ones leave.
//!
//! A full bucket is the same as none, so removing it changes no decision. Each use of a shard pays
//! a little towards its next sweep, and so does each refusal at the cap towards a sweep of them all.

use core::{
    borrow::Borrow,
    hash::{BuildHasher, Hash},
    time::Duration,
};
use std::{borrow::ToOwned, boxed::Box, sync::Mutex};

use hashbrown::HashTable;

use super::state::KeyState;
use crate::{
    rate::{Line, Quota, Refusal, gcra::Gcra},
    sync::{Arc, AtomicUsize, Ordering::Relaxed, lock},
};

const SHARDS: usize = 16;

/// A full bucket stays this long, so that a key that is well within its quota is not made anew at
/// each use. At the cap it goes at once.
const LINGER: Duration = Duration::from_secs(1);

/// A sweep is due after this many uses for each key that the last one kept.
const USES_PER_KEY: usize = 32;
/// A new key counts as this many uses, so a shard grows by at most half between sweeps.
const USES_PER_INSERT: usize = 2 * USES_PER_KEY;
/// At the cap, a refusal pays for looking at this many keys.
const KEYS_PER_REFUSAL: usize = 16;

/// Aligned so that two shards' locks never share a cache line.
#[repr(align(128))]
struct Shard<K>(Mutex<Keys<K>>);

struct Keys<K> {
    entries: HashTable<(K, KeyState)>,
    uses_until_sweep: usize,
    /// A caller whose `now` is older must not find a swept key full before it was.
    swept_at: Duration,
}

#[derive(Default)]
struct CapSweeps {
    refusals: usize,
    /// By then, each key that the last sweep kept has been used again or is idle.
    due: Duration,
}

pub(super) struct Table<K, S> {
    shards: Box<[Shard<K>]>,
    hasher: S,
    pub(super) gcra: Gcra,
    starts_empty: bool,
    pub(super) max_keys: usize,
    /// The keys without a quota of their own. Relaxed: it guards no data.
    counted: AtomicUsize,
    cap_sweeps: Mutex<CapSweeps>,
}

impl<K: Hash + Eq, S: BuildHasher> Table<K, S> {
    pub(super) fn new(quota: Quota, max_keys: usize, hasher: S) -> Self {
        let keys = || Keys {
            entries: HashTable::new(),
            uses_until_sweep: 0,
            swept_at: Duration::ZERO,
        };
        Self {
            shards: (0..SHARDS).map(|_| Shard(Mutex::new(keys()))).collect(),
            hasher,
            gcra: Gcra::of(quota),
            starts_empty: quota.starts_empty,
            max_keys,
            counted: AtomicUsize::new(0),
            cap_sweeps: Mutex::default(),
        }
    }

    pub(super) fn len(&self) -> usize {
        self.shards
            .iter()
            .map(|shard| lock(&shard.0).entries.len())
            .sum()
    }

    #[inline]
    fn shard(&self, hash: u64) -> &Mutex<Keys<K>> {
        // The table itself uses the lowest bits and the highest seven, of 32 or of 64.
        &self.shards[(hash >> 21) as usize % SHARDS].0
    }

    pub(super) fn fresh(&self, gcra: Gcra, starts_empty: bool, now: Duration) -> KeyState {
        let debt = if starts_empty { gcra.capacity() } else { 0 };
        KeyState::new(gcra.ticks(now) + debt)
    }

    pub(super) fn fresh_default(&self, now: Duration) -> KeyState {
        self.fresh(self.gcra, self.starts_empty, now)
    }

    /// Runs `visit` on the key's state, if it has any.
    pub(super) fn with_existing<Q, T>(
        &self,
        key: &Q,
        visit: impl FnOnce(&mut KeyState) -> T,
    ) -> Option<T>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        let hash = self.hasher.hash_one(key);
        let mut keys = lock(self.shard(hash));
        let (_, state) = keys
            .entries
            .find_mut(hash, |(own, _)| own.borrow() == key)?;
        Some(visit(state))
    }

    /// Runs `visit` on the key's state and the time. A new key is stored only if that leaves it
    /// with something to remember.
    #[inline]
    pub(super) fn with<Q, T>(
        &self,
        key: &Q,
        now: Duration,
        visit: impl FnOnce(&mut KeyState, Duration) -> Result<T, Refusal>,
    ) -> Result<T, Refusal>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned: Into<K>> + ?Sized,
    {
        let hash = self.hasher.hash_one(key);
        let mut has_made_room = false;
        loop {
            let mut keys = lock(self.shard(hash));
            let now = now.max(keys.swept_at);
            match keys.uses_until_sweep.checked_sub(1) {
                Some(uses) => keys.uses_until_sweep = uses,
                None => self.sweep(&mut keys, now, LINGER),
            }
            if let Some((_, state)) = keys.entries.find_mut(hash, |(own, _)| own.borrow() == key) {
                return visit(state, now);
            }
            if self.count_in() {
                return self.insert(&mut keys, hash, key, now, visit);
            }
            drop(keys);
            let retry_after = self.make_room(now, has_made_room);
            if core::mem::replace(&mut has_made_room, true) {
                return Err(Refusal::TooManyKeys {
                    max_keys: self.max_keys,
                    retry_after,
                });
            }
        }
    }

    fn count_in(&self) -> bool {
        let one_more = |keys| (keys < self.max_keys).then(|| keys + 1);
        self.counted
            .fetch_update(Relaxed, Relaxed, one_more)
            .is_ok()
    }

    #[inline(never)]
    fn insert<Q: ToOwned<Owned: Into<K>> + ?Sized, T>(
        &self,
        keys: &mut Keys<K>,
        hash: u64,
        key: &Q,
        now: Duration,
        visit: impl FnOnce(&mut KeyState, Duration) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        let count_out = scopeguard::guard((), |()| _ = self.counted.fetch_sub(1, Relaxed));
        let mut state = self.fresh_default(now);
        let result = visit(&mut state, now);
        if !state.is_plain() || state.full_at > self.gcra.ticks(now) {
            keys.entries
                .insert_unique(hash, (key.to_owned().into(), state), |(key, _)| {
                    self.hasher.hash_one(key)
                });
            keys.uses_until_sweep = keys.uses_until_sweep.saturating_sub(USES_PER_INSERT);
            scopeguard::ScopeGuard::into_inner(count_out);
        }
        result
    }

    /// Gives the key a quota of its own, and returns its line.
    pub(super) fn set_own(&self, key: K, quota: Quota, now: Duration) -> Option<Arc<Line>> {
        let (hash, gcra) = (self.hasher.hash_one(&key), Gcra::of(quota));
        let mut keys = lock(self.shard(hash));
        let rehash = |(key, _): &(K, _)| self.hasher.hash_one(key);
        let mut fresh = self.fresh(gcra, quota.starts_empty, now);
        let state = match keys.entries.find_mut(hash, |(own, _)| *own == key) {
            Some((_, state)) => state,
            None => {
                fresh.replace_own_gcra(gcra);
                keys.entries.insert_unique(hash, (key, fresh), rehash);
                return None;
            }
        };
        let old = state.replace_own_gcra(gcra);
        if old.is_none() {
            self.counted.fetch_sub(1, Relaxed);
        }
        // A full bucket is the same as none, so the result must not depend on the last sweep.
        let was_idle = old.is_none() && state.full_at <= self.gcra.ticks(now);
        let old = old.unwrap_or(self.gcra);
        state.full_at = if was_idle {
            fresh.full_at
        } else {
            old.convert(state.full_at, now, gcra)
        };
        state.line().cloned()
    }

    /// Puts a key back on the common quota, even at the cap, since its bucket may be live.
    pub(super) fn unset_own(&self, state: &mut KeyState, now: Duration) {
        if let Some(old) = state.take_own_gcra() {
            self.counted.fetch_add(1, Relaxed);
            state.full_at = old.convert(state.full_at, now, self.gcra);
        }
    }

    #[cold]
    fn sweep(&self, keys: &mut Keys<K>, now: Duration, linger: Duration) {
        // A key that starts empty would lose its tokens, so it gets as long again to use them.
        let grace = if self.starts_empty {
            self.gcra.capacity()
        } else {
            0
        };
        let idle_if_full_by = self.gcra.ticks(now) - self.gcra.ticks(linger) - grace;
        keys.swept_at = keys.swept_at.max(now);
        keys.entries.retain(|(_, state)| {
            state.tidy();
            let stays = !state.is_plain() || state.full_at > idle_if_full_by;
            if !stays {
                self.counted.fetch_sub(1, Relaxed);
            }
            stays
        });
        let kept = keys.entries.len().max(8);
        keys.uses_until_sweep = kept.saturating_mul(USES_PER_KEY);
        if keys.entries.capacity() / 4 > kept {
            keys.entries
                .shrink_to(kept * 2, |(key, _)| self.hasher.hash_one(key));
        }
    }

    /// Sweeps every shard if that has been paid for, and says how long it is until it must be.
    #[cold]
    fn make_room(&self, now: Duration, has_tried: bool) -> Duration {
        let mut sweeps = lock(&self.cap_sweeps);
        if !has_tried {
            sweeps.refusals += 1;
            if now >= sweeps.due || sweeps.refusals >= self.max_keys / KEYS_PER_REFUSAL {
                for shard in &self.shards {
                    self.sweep(&mut lock(&shard.0), now, Duration::ZERO);
                }
                let stay = self.gcra.capacity() << u8::from(self.starts_empty);
                *sweeps = CapSweeps {
                    refusals: 0,
                    due: now.saturating_add(self.gcra.duration(stay)),
                };
            }
        }
        match sweeps.due {
            Duration::MAX => Duration::MAX,
            due => due.saturating_sub(now),
        }
    }
}
