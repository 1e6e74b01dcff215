//! The keys' buckets, and when idle ones leave.
//!
//! A full bucket with no open window is the same as none, so removing it changes no decision.

use core::{
    borrow::Borrow,
    hash::{BuildHasher, Hash},
    time::Duration,
};
use std::{borrow::ToOwned, sync::Once};

use super::state::KeyState;
use crate::{
    bounds::DEFAULT_MAX_KEYS,
    rate::{Gcra, Quota, Refusal, Ticks},
    sync::{AtomicU64, Mutex, Ordering::Relaxed},
    table::{AtCap, KeyGuard, KeyTable},
};

/// A full bucket stays this long, so that a key that is well within its quota is not made anew at
/// each use. At the cap it goes at once.
const LINGER: Duration = Duration::from_secs(1);

/// At the cap, a refusal pays for looking at this many keys.
const LOOKS_PER_REFUSAL: usize = 16;
/// They are looked at this many at a time, or all at once if there are fewer.
const LOOKS_PER_SWEEP: usize = 256;

#[derive(Default)]
struct CapSweeps {
    /// What refusals have paid for since the last sweep.
    looks: usize,
    /// By then, each key that the last sweep kept has been used again or is idle.
    due: Duration,
}

pub(super) struct Buckets<K, S> {
    pub(super) table: KeyTable<K, KeyState, S>,
    /// The quota of keys that have none of their own.
    common: Gcra,
    /// Complete once a rate layer has used the limiter. Every quota is then [`Gcra::unpaced`].
    pub(super) unpaced: Once,
    /// When a key last left, in nanoseconds. A caller that read the clock before then, and makes that key
    /// anew, would date a full bucket too early, so it uses this time instead.
    /// Relaxed: it is written and read under the lock of the key's shard.
    swept_at: AtomicU64,
    cap_sweeps: Mutex<CapSweeps>,
}

impl<K: Hash + Eq, S: BuildHasher> Buckets<K, S> {
    pub(super) fn new(quota: Quota, hasher: S) -> Self {
        Self {
            table: KeyTable::new(DEFAULT_MAX_KEYS, hasher),
            common: Gcra::of(quota),
            unpaced: Once::new(),
            swept_at: AtomicU64::new(0),
            cap_sweeps: Mutex::new(CapSweeps::default()),
        }
    }

    #[inline]
    pub(super) fn gcra(&self, state: &KeyState) -> Gcra {
        self.in_force(state.own_gcra())
    }

    #[inline]
    pub(super) fn common(&self) -> Gcra {
        self.in_force(None)
    }

    /// The quota of a key that has `own`.
    #[inline]
    pub(super) fn in_force(&self, own: Option<Gcra>) -> Gcra {
        let gcra = own.unwrap_or(self.common);
        match self.unpaced.is_completed() {
            true => gcra.unpaced(),
            false => gcra,
        }
    }

    /// Runs `visit` on the key's state and the time. A new key is stored only if that leaves it
    /// with something to remember. Once `visit` has taken tokens, nothing can panic.
    #[inline(always)]
    pub(super) fn with<Q, T>(
        &self,
        key: &Q,
        now: Duration,
        mut visit: impl FnMut(&mut KeyState, Duration) -> Result<T, Refusal>,
    ) -> Result<T, Refusal>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned: Into<K>> + ?Sized,
    {
        let mut guard = self.lock_for_use(key, now);
        match guard.find(key) {
            Some(state) => visit(state, now),
            None => self.with_new(guard, key, now, visit),
        }
    }

    /// Like `with`, but it changes and stores nothing.
    pub(super) fn peek<Q, T>(
        &self,
        key: &Q,
        now: Duration,
        look: impl FnOnce(&KeyState, Duration) -> T,
    ) -> T
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        match self.table.lock(key).find(key) {
            Some(state) => look(state, now),
            None => {
                let now = self.time_for_new_key(now);
                look(&KeyState::new(self.common(), now), now)
            }
        }
    }

    /// Locks the key's shard, and sweeps a little of it if that is due.
    #[inline(always)]
    pub(super) fn lock_for_use<Q>(&self, key: &Q, now: Duration) -> KeyGuard<'_, K, KeyState, S>
    where
        K: Borrow<Q>,
        Q: Hash + ?Sized,
    {
        let mut guard = self.table.lock(key);
        guard.count_use(move |state| self.may_leave(state, now, LINGER));
        guard
    }

    /// `with`, for a key that `guard` did not find.
    #[inline(never)]
    pub(super) fn with_new<'a, Q, T>(
        &'a self,
        mut guard: KeyGuard<'a, K, KeyState, S>,
        key: &Q,
        now: Duration,
        mut visit: impl FnMut(&mut KeyState, Duration) -> Result<T, Refusal>,
    ) -> Result<T, Refusal>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned: Into<K>> + ?Sized,
    {
        let mut retry_after = None;
        loop {
            let now = self.time_for_new_key(now);
            let mut result = None;
            let first_use = || {
                let mut state = KeyState::new(self.common(), now);
                result = Some(visit(&mut state, now));
                let is_idle = self.common.idle_at(state.full_at) <= self.common.ticks(now);
                (!state.is_plain() || !is_idle).then_some(state)
            };
            let Err(AtCap { max_keys }) = guard.insert(|| key.to_owned().into(), first_use) else {
                return result.expect("there was room, so it was visited");
            };
            drop(guard);
            if let Some(retry_after) = retry_after {
                return Err(Refusal::TooManyKeys {
                    max_keys,
                    retry_after,
                });
            }
            retry_after = Some(self.make_room(now));
            guard = self.table.lock(key);
            if let Some(state) = guard.find(key) {
                return visit(state, now);
            }
        }
    }

    /// Call it under the key's lock.
    pub(super) fn time_for_new_key(&self, now: Duration) -> Duration {
        now.max(Duration::from_nanos(self.swept_at.load(Relaxed)))
    }

    /// How long a key stays once it is full. One that starts empty would lose its
    /// tokens by leaving, so it gets as long again to use them. A fixed window would lose its reset.
    fn time_to_spend(&self) -> Ticks {
        if self.common.starts_empty || self.common.is_fixed_window() {
            self.common().capacity()
        } else {
            0
        }
    }

    fn may_leave(&self, state: &mut KeyState, now: Duration, linger: Duration) -> bool {
        let is_idle =
            state.tidy(self.common.ticks(now) - self.common.ticks(linger) - self.time_to_spend());
        if is_idle {
            let nanos = u64::try_from(now.as_nanos()).unwrap_or(u64::MAX);
            if self.swept_at.load(Relaxed) < nanos {
                self.swept_at.fetch_max(nanos, Relaxed);
            }
        }
        is_idle
    }

    /// Sweeps a little if that is due or paid for, and says how long it is until it is due again.
    #[cold]
    fn make_room(&self, now: Duration) -> Duration {
        let mut sweeps = self.cap_sweeps.lock();
        sweeps.looks += LOOKS_PER_REFUSAL;
        if now >= sweeps.due || sweeps.looks >= LOOKS_PER_SWEEP.min(self.table.max_keys()) {
            sweeps.looks = 0;
            let swept = self.table.make_room(LOOKS_PER_SWEEP, |state| {
                self.may_leave(state, now, Duration::ZERO)
            });
            // While sweeps find idle keys and leave others unseen, the next one stays due.
            if swept.is_complete || swept.removed == 0 {
                let refill = self.common().capacity() + self.time_to_spend();
                sweeps.due = now.saturating_add(self.common.duration(refill));
            }
        }
        match sweeps.due {
            Duration::MAX => Duration::MAX,
            due => due.saturating_sub(now),
        }
    }
}
