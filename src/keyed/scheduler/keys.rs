//! The keys that are stored, and when they leave.
//!
//! The scheduler knows a key by its id. Its name is in the table that made it, and each such table has a
//! *set* here. Second keys and upstreams are keys too, in sets of their own.
//!
//! Idle keys wait in a heap, by the time from which they have nothing to remember. Each new key, and one
//! lookup in 32, removes up to 128. A key lingers for a second, unless 16,384 are stored or the table is
//! at its cap.

use core::{cmp::Reverse, time::Duration};
use std::{
    boxed::Box,
    collections::BinaryHeap,
    sync::{Arc, Weak},
    vec::Vec,
};

use super::{
    super::PerKey,
    Scheduler,
    arena::{Id, IdList},
    limit::Limit,
    nanos::Nanos,
    plans::KeyPlan,
    waiter::JobWaiter,
};
use crate::{
    policy::{Debts, Shares},
    pool::Pool,
};

pub(crate) type KeyId = Id<KeyRecord>;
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

/// Where a key's settings came from.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum PlanSource {
    Default,
    Job,
    /// They are its own, until its expiry.
    Timed,
    /// They are its own. It is outside the cap, and never leaves.
    Pinned,
}

/// Whether a key is in its set's `idle`, and if so under what time.
#[derive(Clone, Copy, PartialEq)]
enum Listing {
    None,
    Past,
    Future,
}

pub(crate) struct KeyRecord {
    pub(super) limit: Limit,
    /// By priority.
    pub(super) lines: [IdList<JobWaiter>; 3],
    /// Which priority gets the key's room, if the pool has shares.
    debts: Option<Box<Debts>>,
    /// How many waiters are in `lines`. None of them weighs more than `heaviest`.
    pub(super) queued: u32,
    pub(super) heaviest: u32,
    /// Its jobs that wait, in any state, or run. The first of a set of upstreams counts them for all.
    pub(super) jobs: u32,
    /// By how much its jobs' true costs have exceeded their turns, in nanoseconds of refill.
    pub(super) overrun: i64,
    idle_since: Nanos,
    /// Where its name is.
    set: Option<SetId>,
    hash: u64,
    pub(super) source: PlanSource,
    listing: Listing,
}

impl KeyRecord {
    fn new(limit: Limit, set: Option<SetId>, hash: u64, source: PlanSource) -> Self {
        Self {
            limit,
            lines: [IdList::EMPTY; 3],
            debts: None,
            queued: 0,
            heaviest: 0,
            jobs: 0,
            overrun: 0,
            idle_since: Nanos::ZERO,
            set,
            hash,
            source,
            listing: Listing::None,
        }
    }

    pub(super) fn unkeyed() -> Self {
        let limit = Limit::new(KeyPlan::of(PerKey::new(Pool::MAX_LIMIT)), Duration::ZERO);
        Self::new(limit, None, 0, PlanSource::Pinned)
    }

    pub(super) fn is_in(&self, set: SetId) -> bool {
        self.set == Some(set)
    }

    #[inline]
    pub(super) fn debts(&self) -> &Debts {
        self.debts.as_deref().unwrap_or(&Debts::NONE)
    }

    /// `None` if priorities are strict, and so run up none.
    #[inline]
    pub(super) fn debts_mut(&mut self, shares: Shares) -> Option<&mut Debts> {
        let none = || Box::new(Debts::NONE);
        (!shares.are_strict()).then(|| &mut **self.debts.get_or_insert_with(none))
    }

    /// The length of a turn for a job whose cost takes `nanos` to regain.
    #[inline]
    pub(super) fn with_overrun(&mut self, nanos: i64) -> u64 {
        let amount = nanos.saturating_add(self.overrun);
        self.overrun = amount.min(0);
        amount.max(0).unsigned_abs()
    }
}

/// Where on a job's way the keys of a set are.
pub(crate) enum SetKind {
    Keys,
    SecondKeys,
    Upstreams {
        members: Vec<KeyId>,
        /// Among equals, the search begins at this index.
        next: usize,
    },
}

/// A set stays open while one of these is held. To drop one takes no lock.
#[derive(Clone)]
pub(crate) struct SetRef(Arc<SetId>);

impl SetRef {
    #[inline]
    pub(crate) fn id(&self) -> SetId {
        *self.0
    }
}

pub(crate) struct KeySet {
    pub(super) default: Arc<KeyPlan>,
    pub(super) kind: SetKind,
    holders: Weak<SetId>,
    max_keys: usize,
    /// The keys that are not pinned.
    counted: usize,
    /// Every key that has no job and is not pinned, under a time before which it cannot leave. An entry
    /// stays until a sweep finds that its key is in use again or gone, which keeps this off a job's path.
    idle: BinaryHeap<Reverse<(Nanos, u32, KeyId)>>,
}

impl KeySet {
    pub(super) fn is_held(&self) -> bool {
        self.holders.strong_count() > 0
    }
}

impl Scheduler {
    pub(crate) fn open_set(&mut self, default: &PerKey, kind: SetKind, max_keys: usize) -> SetRef {
        self.remove_closed_sets();
        let default = self.plan(default);
        let set = SetRef(Arc::new(self.sets.insert(KeySet {
            default,
            kind,
            holders: Weak::new(),
            max_keys,
            counted: 0,
            idle: BinaryHeap::new(),
        })));
        self.sets[set.id()].holders = Arc::downgrade(&set.0);
        set
    }

    /// There is at least one.
    pub(crate) fn open_upstreams(&mut self, upstreams: &[PerKey]) -> SetRef {
        let set = self.open_set(&upstreams[0], SetKind::Keys, 0);
        let members = upstreams.iter().map(|per_key| {
            let limit = Limit::new(self.plan(per_key), self.now);
            self.keys
                .insert(KeyRecord::new(limit, Some(set.id()), 0, PlanSource::Pinned))
        });
        let members = members.collect();
        self.sets[set.id()].kind = SetKind::Upstreams { members, next: 0 };
        set
    }

    pub(crate) fn upstreams_of(&self, set: SetId) -> &[KeyId] {
        match &self.sets[set].kind {
            SetKind::Upstreams { members, .. } => members,
            _ => &[],
        }
    }

    #[inline]
    pub(super) fn set_of(&self, id: KeyId) -> Option<&KeySet> {
        Some(&self.sets[self.keys[id].set?])
    }

    /// Its owner has gone. Jobs may hold it for longer, and then a later sweep removes it.
    pub(crate) fn close_set(&mut self, set: SetRef) {
        self.closed_sets.push(set.id());
        drop(set);
        self.remove_closed_sets();
    }

    fn remove_closed_sets(&mut self) {
        for set in core::mem::take(&mut self.closed_sets) {
            if self.sets[set].is_held() {
                self.closed_sets.push(set);
                continue;
            }
            self.sets.remove(set);
            for id in self.keys.ids_where(|key| key.is_in(set)) {
                self.forget_records_of(id);
                // Only a job that was leaked can still have a key of the set, and that key is leaked too.
                match &mut self.keys[id] {
                    KeyRecord { jobs: 0, .. } => drop(self.keys.remove(id)),
                    key => (key.set, key.source) = (None, PlanSource::Pinned),
                }
            }
        }
    }

    /// Drops all that the scheduler holds about the key outside its `KeyRecord`.
    fn forget_records_of(&mut self, id: KeyId) {
        self.cancel_expiry(id);
        self.overridden.remove(&id);
        self.restored.remove(&id);
        self.remainders.remove(&id);
        self.remove_lease(id);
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
        let firsts = full.filter_map(|set| Some(self.sets[set].idle.peek()?.0.0.get()));
        firsts
            .filter(|&at| self.now < at && at != Duration::MAX)
            .min()
    }

    pub(crate) fn add_key(&mut self, set: SetId, hash: u64) -> KeyId {
        self.sets[set].counted += 1;
        let limit = Limit::new(self.sets[set].default.clone(), self.now);
        let id = self
            .keys
            .insert(KeyRecord::new(limit, Some(set), hash, PlanSource::Default));
        self.note_if_idle(id);
        id
    }

    /// Returns the old one.
    pub(super) fn set_source(&mut self, id: KeyId, source: PlanSource) -> PlanSource {
        let key = &mut self.keys[id];
        let old = core::mem::replace(&mut key.source, source);
        if let Some(set) = key.set {
            let counted = &mut self.sets[set].counted;
            *counted = *counted + usize::from(old == PlanSource::Pinned)
                - usize::from(source == PlanSource::Pinned);
        }
        old
    }

    /// A job of this key starts or begins to wait.
    #[inline(always)]
    pub(super) fn enter_key(&mut self, id: KeyId) {
        let key = &mut self.keys[id];
        self.calm_keys += u32::from(key.jobs == 0 && !key.limit.is_troubled());
        key.jobs += 1;
    }

    /// One of the key's jobs has ended, or has stopped waiting without a start.
    #[inline]
    pub(super) fn leave_key(&mut self, id: KeyId) {
        let key = &mut self.keys[id];
        key.jobs -= 1;
        self.calm_keys -= u32::from(key.jobs == 0 && !key.limit.is_troubled());
        self.note_if_idle(id);
    }

    #[inline]
    pub(super) fn note_if_idle(&mut self, id: KeyId) {
        self.keys[id].idle_since = Nanos::of(self.now);
        self.list_if_idle(id);
    }

    #[inline]
    fn list_if_idle(&mut self, id: KeyId) {
        let key = &self.keys[id];
        if key.jobs == 0 && key.listing == Listing::None && key.source != PlanSource::Pinned {
            self.list_idle(id, key.idle_since.get());
        }
    }

    fn list_idle(&mut self, id: KeyId, at: Duration) {
        // It only breaks ties, so it may go round.
        let serial = self.next_serial() as u32;
        let key = &mut self.keys[id];
        if let Some(set) = key.set {
            key.listing = if at > self.now {
                Listing::Future
            } else {
                Listing::Past
            };
            self.sets[set]
                .idle
                .push(Reverse((Nanos::of(at), serial, id)));
        }
    }

    /// For a key that may now leave before the time under which it is listed.
    pub(super) fn list_sooner(&mut self, id: KeyId) {
        let key = &mut self.keys[id];
        if key.listing == Listing::Future {
            key.listing = Listing::None;
        }
        let set = key.set;
        self.list_if_idle(id);
        // That has left an entry behind, which may never come up.
        let is_cluttered = |set: &KeySet| set.idle.len() > 2 * set.counted + SWEEP;
        if let Some(set) = set.filter(|&set| is_cluttered(&self.sets[set])) {
            self.sets[set].idle.clear();
            for id in self.keys.ids_where(|key| key.is_in(set)) {
                self.keys[id].listing = Listing::None;
                self.list_if_idle(id);
            }
        }
    }

    /// Removes a few keys that have nothing to remember. `forget` is given each one's hash, and says
    /// whether it has left the table: a job that has yet to ask, or is between attempts, may hold it.
    pub(crate) fn sweep(&mut self, set: SetId, mut forget: impl FnMut(u64, KeyId) -> bool) {
        self.remove_closed_sets();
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
            let Some(&Reverse((_, _, id))) = idle.peek().filter(|first| is_over(first.0.0.get()))
            else {
                break;
            };
            idle.pop();
            let Some(key) = self.keys.get_mut(id).filter(|key| key.is_in(set)) else {
                continue;
            };
            key.listing = Listing::None;
            if key.jobs > 0 || key.source == PlanSource::Pinned {
                continue;
            }
            let (hash, idle_since) = (key.hash, key.idle_since.get());
            let at = (key.limit.forgettable_at(self.now).max(idle_since))
                .max(self.expiry_of.get(&id).copied().unwrap_or_default())
                .max(self.restored_until(id))
                .max(self.remainders_until(id));
            if !is_over(at) {
                self.list_idle(id, at);
                continue;
            }
            tries += 1;
            if forget(hash, id) {
                self.forget_records_of(id);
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
}
