//! The keys' buckets, and when idle ones leave.
//!
//! A full bucket with no open window is the same as none, so removing it changes no decision.

use core::{
    borrow::Borrow,
    hash::{BuildHasher, Hash},
    time::Duration,
};
use std::{borrow::ToOwned, sync::Once, vec::Vec};

use super::{common::CommonGcra, state::KeyState, waiting::KeyLine};
use crate::{
    bounds::DEFAULT_MAX_KEYS,
    clock::saturating_nanos,
    rate::{Gcra, Quota, Refusal, Ticks},
    sync::{Arc, AtomicU64, Mutex, Ordering::Relaxed},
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
    /// The first quota of keys that have none of their own, and their further ones.
    common: CommonGcra,
    further: Vec<CommonGcra>,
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
            common: CommonGcra::new(Gcra::of(quota)),
            further: Vec::new(),
            unpaced: Once::new(),
            swept_at: AtomicU64::new(0),
            cap_sweeps: Mutex::new(CapSweeps::default()),
        }
    }

    /// How many quotas each key has.
    pub(super) fn count(&self) -> usize {
        1 + self.further.len()
    }

    /// The key's first quota. Like all that reads a quota, call it under the key's lock.
    #[inline]
    pub(super) fn gcra(&self, state: &KeyState) -> Gcra {
        self.in_force(0, state.own_gcra())
    }

    #[inline]
    fn stated(&self, index: usize) -> &CommonGcra {
        index
            .checked_sub(1)
            .map_or(&self.common, |index| &self.further[index])
    }

    /// The quota at `index`, of a key that has `own` there.
    #[inline]
    pub(super) fn in_force(&self, index: usize, own: Option<Gcra>) -> Gcra {
        let gcra = own.unwrap_or_else(|| self.stated(index).get());
        match self.unpaced.is_completed() {
            true => gcra.unpaced(),
            false => gcra,
        }
    }

    /// Each of the key's quotas, with when its bucket is full.
    #[inline]
    pub(super) fn each(&self, state: &KeyState) -> impl Iterator<Item = (Gcra, Ticks)> {
        let buckets = state.buckets().enumerate();
        buckets.map(|(index, it)| (self.in_force(index, it.own_gcra()), it.full_at))
    }

    /// Gives `change` each of the key's buckets, with its quota.
    #[inline]
    pub(super) fn change(&self, state: &mut KeyState, mut change: impl FnMut(Gcra, &mut KeyState)) {
        state.change_buckets(|index, it| change(self.in_force(index, it.own_gcra()), it));
    }

    /// A key at its first use.
    pub(super) fn new_state(&self, now: Duration) -> KeyState {
        let mut state = KeyState::new(self.in_force(0, None), now);
        (1..self.count()).for_each(|index| state.add_bucket(self.in_force(index, None), now));
        state
    }

    pub(super) fn reset(&self, state: &mut KeyState, now: Duration) {
        self.change(state, |gcra, bucket| bucket.reset(gcra, now));
    }

    pub(super) fn is_idle(&self, state: &KeyState, now: Duration) -> bool {
        self.each(state)
            .all(|(gcra, full_at)| gcra.until_idle(full_at, now).is_none())
    }

    /// Gives the key these quotas of its own, and the common ones beyond them.
    pub(super) fn set_own(&self, state: &mut KeyState, quotas: &[Quota], now: Duration) {
        state.change_buckets(|index, bucket| {
            let own = quotas.get(index).copied().map(Gcra::of);
            let [old, new] = [bucket.own_gcra(), own].map(|own| self.in_force(index, own));
            bucket.carry(old, new, now);
            bucket.set_own_gcra(own);
        });
    }

    pub(super) fn add_common(&mut self, gcra: Gcra, now: Duration) {
        self.further.push(CommonGcra::new(gcra));
        let gcra = self.in_force(self.further.len(), None);
        self.table
            .change_all(|states| states.for_each(|state| state.add_bucket(gcra, now)));
    }

    /// Replaces the first common quotas, and returns the lines whose heads must be woken. A key's state
    /// means nothing without its quota, so all keys change in one step.
    pub(super) fn set_common(&self, gcras: &[Gcra], now: Duration) -> Vec<Arc<KeyLine>> {
        let (mut sweeps, mut lines) = (self.cap_sweeps.lock(), Vec::new());
        sweeps.due = Duration::ZERO;
        self.table.change_all(|states| {
            // Read once, since a rate layer's first request changes what is in force.
            let is_unpaced = self.unpaced.is_completed();
            let in_force = |gcra: Gcra| if is_unpaced { gcra.unpaced() } else { gcra };
            for state in states {
                state.change_buckets(|index, bucket| {
                    if let (Some(&new), None) = (gcras.get(index), bucket.own_gcra()) {
                        bucket.carry(in_force(self.stated(index).get()), in_force(new), now);
                    }
                });
                lines.extend(state.line().cloned());
            }
            (0..)
                .zip(gcras)
                .for_each(|(index, &gcra)| self.stated(index).set(gcra));
        });
        lines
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
                look(&self.new_state(now), now)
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
                let mut state = self.new_state(now);
                result = Some(visit(&mut state, now));
                (state.line().is_some() || !self.is_idle(&state, now)).then_some(state)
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

    fn may_leave(&self, state: &mut KeyState, now: Duration, linger: Duration) -> bool {
        let is_full = self.each(state).all(|(gcra, full_at)| {
            full_at <= gcra.ticks(now) - gcra.ticks(linger) - time_to_spend(gcra)
        });
        let is_idle = state.tidy(is_full);
        if is_idle {
            let nanos = saturating_nanos(now);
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
                let common = (0..self.count()).map(|index| self.in_force(index, None));
                let refills = common.map(|it| it.duration(it.capacity() + time_to_spend(it)));
                sweeps.due = now.saturating_add(refills.max().unwrap_or_default());
            }
        }
        match sweeps.due {
            Duration::MAX => Duration::MAX,
            due => due.saturating_sub(now),
        }
    }
}

/// How long a key stays once it is full. One that starts empty would lose its tokens by leaving, so it
/// gets as long again to use them. A fixed window would lose its reset.
fn time_to_spend(gcra: Gcra) -> Ticks {
    match gcra.starts_empty || gcra.is_fixed_window() {
        true => gcra.capacity(),
        false => 0,
    }
}
