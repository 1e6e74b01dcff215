//! The keys that are stored, their settings, and when they leave.
//!
//! The scheduler knows a key by its id. Its name is in the table of the `KeyedPool` that made it, and
//! each such table has a *set* here.

use core::{cmp::Reverse, time::Duration};
use std::collections::BinaryHeap;

use super::{
    super::{KeyStats, PerKey},
    PoolLimit, Scheduler,
    arena::{Id, List},
    limit::{Ahead, Limit, Settings},
    waiter::Waiter,
};
use crate::{
    policy::Debts,
    pool::{Denial, Pool},
    sync::Arc,
};

pub(crate) type KeyId = Id<Key>;
pub(crate) type SetId = Id<KeySet>;

/// An idle key stays for this long, so that one in steady use is not made anew for each job.
const LINGER: Duration = Duration::from_secs(1);
/// With this many keys stored, none lingers.
const MAX_LINGERING: usize = 16_384;
/// The most keys that one call tries to remove.
const SWEEP: usize = 128;
/// Below the cap, a call stops once it has met this many keys that a job still holds.
const MOST_HELD: usize = 2;

impl KeyId {
    /// Stands for every job without a key. It has no bound, and a share of 1.
    pub(crate) const UNKEYED: Self = Self::FIRST;
}

pub(crate) struct Key {
    pub(super) limit: Limit,
    /// By priority.
    pub(super) lines: [List<Waiter>; 3],
    /// Which priority gets the key's room, by the pool's shares.
    pub(super) debts: Debts,
    /// How many waiters are in `lines`. None of them weighs more than `heaviest`.
    pub(super) queued: u32,
    pub(super) heaviest: u32,
    /// Its jobs that wait, in any state, or run.
    pub(super) jobs: u32,
    /// By how much its jobs' true costs have exceeded their turns, in nanoseconds of refill.
    pub(super) overrun: i64,
    idle_since: Duration,
    /// Where its name is.
    set: Option<SetId>,
    hash: u64,
    /// Whether it has settings of its own, and so never leaves.
    is_pinned: bool,
    /// Whether it is in its set's `idle`.
    is_listed: bool,
}

impl Key {
    fn new(limit: Limit, set: Option<SetId>, hash: u64) -> Self {
        Self {
            limit,
            lines: [List::EMPTY; 3],
            debts: Debts::NONE,
            queued: 0,
            heaviest: 0,
            jobs: 0,
            overrun: 0,
            idle_since: Duration::ZERO,
            set,
            hash,
            is_pinned: set.is_none(),
            is_listed: false,
        }
    }

    pub(super) fn unkeyed() -> Self {
        let settings = Settings::of(PerKey::new(Pool::MAX_LIMIT));
        Self::new(Limit::new(settings, Duration::ZERO), None, 0)
    }
}

pub(crate) struct KeySet {
    default: Arc<Settings>,
    max_keys: usize,
    /// The keys that are not pinned.
    counted: usize,
    /// Every key that has no job and is not pinned, under a time before which it cannot leave. A key
    /// that is used again stays here until a sweep finds that out, which keeps this off a job's path.
    idle: BinaryHeap<Reverse<(Duration, u64, KeyId)>>,
}

impl Scheduler {
    pub(crate) fn open_set(&mut self, default: PerKey, max_keys: usize) -> SetId {
        self.has_key_timers |= default.rate.is_some();
        let default = Settings::of(default);
        self.sets.insert(KeySet {
            default,
            max_keys,
            counted: 0,
            idle: BinaryHeap::new(),
        })
    }

    /// Only a job that was leaked can still have a key of the set, and that key is leaked too.
    pub(crate) fn close_set(&mut self, set: SetId) {
        self.sets.remove(set);
        for id in self.keys.ids_where(|key| key.set == Some(set)) {
            match &mut self.keys[id] {
                Key { jobs: 0, .. } => drop(self.keys.remove(id)),
                key => (key.set, key.is_pinned) = (None, true),
            }
        }
    }

    pub(crate) fn default_of(&self, set: SetId) -> PerKey {
        self.sets[set].default.per_key
    }

    pub(crate) fn set_max_keys(&mut self, set: SetId, max_keys: usize) {
        self.sets[set].max_keys = max_keys;
    }

    /// The error is the cap, if the set is at it.
    pub(crate) fn check_cap(&self, set: SetId) -> Result<(), usize> {
        let KeySet {
            counted, max_keys, ..
        } = self.sets[set];
        if counted < max_keys {
            Ok(())
        } else {
            Err(max_keys)
        }
    }

    /// When a set that is at its cap has room again, if that takes nothing but time.
    pub(crate) fn next_vacancy(&self) -> Option<Duration> {
        let full = self
            .sets
            .ids_where(|set| set.counted >= set.max_keys)
            .into_iter();
        let firsts = full.filter_map(|set| Some(self.sets[set].idle.peek()?.0.0));
        firsts
            .filter(|&at| self.now < at && at != Duration::MAX)
            .min()
    }

    pub(crate) fn add_key(&mut self, set: SetId, hash: u64) -> KeyId {
        self.sets[set].counted += 1;
        let limit = Limit::new(self.sets[set].default.clone(), self.now);
        let id = self.keys.insert(Key::new(limit, Some(set), hash));
        self.note_if_idle(id);
        id
    }

    /// One of the key's jobs has ended, or has stopped waiting without a start.
    #[inline]
    pub(super) fn leave_key(&mut self, id: KeyId) {
        self.keys[id].jobs -= 1;
        self.note_if_idle(id);
    }

    #[inline]
    fn note_if_idle(&mut self, id: KeyId) {
        let key = &mut self.keys[id];
        key.idle_since = self.now;
        if key.jobs == 0 && !key.is_listed && !key.is_pinned {
            self.list_idle(id, self.now);
        }
    }

    fn list_idle(&mut self, id: KeyId, at: Duration) {
        let serial = self.next_serial();
        let key = &mut self.keys[id];
        if let Some(set) = key.set {
            key.is_listed = true;
            self.sets[set].idle.push(Reverse((at, serial, id)));
        }
    }

    /// Removes a few keys that have nothing to remember. `forget` is given each one's hash, and says
    /// whether it has left the table: a job that has yet to ask, or is between attempts, may hold it.
    pub(crate) fn sweep(&mut self, set: SetId, mut forget: impl FnMut(u64, KeyId) -> bool) {
        // A key that cannot leave yet is not counted: the job that changed that has paid for the look.
        let (mut tries, mut held) = (0, 0);
        while tries < SWEEP {
            let KeySet {
                counted,
                max_keys,
                ref mut idle,
                ..
            } = self.sets[set];
            let is_crowded = counted >= max_keys.min(MAX_LINGERING);
            let linger = if is_crowded { Duration::ZERO } else { LINGER };
            let is_over = |at: Duration| at.saturating_add(linger) <= self.now;
            let Some(&Reverse((_, _, id))) = idle.peek().filter(|first| is_over(first.0.0)) else {
                break;
            };
            idle.pop();
            let key = &mut self.keys[id];
            key.is_listed = false;
            if key.jobs > 0 || key.is_pinned {
                continue;
            }
            let at = key.limit.forgettable_at(self.now).max(key.idle_since);
            if !is_over(at) {
                self.list_idle(id, at);
                continue;
            }
            tries += 1;
            if forget(key.hash, id) {
                self.keys.remove(id);
                self.sets[set].counted -= 1;
            } else {
                self.list_idle(id, self.now);
                // Or every sweep would go through all the keys that are held, and free none.
                held += 1;
                if held >= MOST_HELD && counted < max_keys {
                    break;
                }
            }
        }
        let idle = &mut self.sets[set].idle;
        if idle.capacity() > 4 * idle.len().max(SWEEP) {
            idle.shrink_to_fit();
        }
    }

    /// Gives the key settings of its own, or with `None` its set's.
    pub(crate) fn set_key(&mut self, id: KeyId, own: Option<PerKey>, pool: &dyn PoolLimit) {
        let key = &mut self.keys[id];
        let Some(set) = key.set.filter(|_| key.is_pinned || own.is_some()) else {
            return;
        };
        let set = &mut self.sets[set];
        // A key that might have left by now must behave as if it had.
        let is_new = !key.is_pinned && key.limit.refilled_at(self.now).is_none();
        let old_share = key.limit.per_key().share;
        key.limit.set(
            own.map_or_else(|| set.default.clone(), Settings::of),
            is_new,
            self.now,
        );
        set.counted = set.counted + usize::from(key.is_pinned) - usize::from(own.is_some());
        key.is_pinned = own.is_some();
        self.has_key_timers |= key.limit.per_key().rate.is_some();
        if key.limit.per_key().share != old_share {
            self.apply_share(id, pool);
        }
        self.refuse_too_heavy(id, pool);
        self.note_if_idle(id);
        self.refresh(id, pool);
    }

    pub(crate) fn pause_key_for(&mut self, id: KeyId, delay: Duration, pool: &dyn PoolLimit) {
        self.has_key_timers = true;
        self.keys[id]
            .limit
            .pause_until(self.now.saturating_add(delay));
        self.refresh(id, pool);
    }

    pub(crate) fn delay_left(&self, id: KeyId) -> Option<Duration> {
        self.keys[id].limit.stats(0, self.now).paused_for
    }

    /// `None` stands for a key of the set that is not stored.
    pub(crate) fn key_stats(&self, set: SetId, id: Option<KeyId>) -> KeyStats {
        match id.map(|id| &self.keys[id]) {
            Some(key) => key.limit.stats(key.queued, self.now),
            None => Limit::new(self.sets[set].default.clone(), self.now).stats(0, self.now),
        }
    }

    /// Why the key would not start a newcomer. If it would, how many jobs the pool would serve first.
    pub(crate) fn check_newcomer(&self, id: KeyId, weight: u32) -> Result<u32, Denial> {
        let key = &self.keys[id];
        let ahead = Ahead {
            jobs: key.queued,
            weight: key.queued.into(),
        };
        key.limit.check(weight, ahead, self.now)?;
        Ok(self.backlog(id).saturating_add(self.reserved.jobs as u32))
    }
}
