//! The condition of a job's key: a limit, a rate and a delay of its own, and a fair turn.
//!
//! A job whose key has room, and no line, takes at most that key's `lock`. Any other joins the key's
//! `line`, and the `scheduler` tells the heads of the lines when to ask the pool. A job takes from
//! its key only as it starts, so one that waits holds nothing of the key's or of the pool's.
//!
//! The commonest waiter has its key to itself, and lacks only a slot. While the scheduler has no
//! order to keep, such a *sole waiter* goes straight to the pool's queue, and is woken once.

mod key;
mod line;
mod lock;
mod member;
mod per_key;
mod scheduler;

use core::time::Duration;

pub use key::KeyStats;
pub(crate) use lock::Key;
pub(crate) use member::Member;
pub use per_key::PerKey;

use super::{Denial, tokens::Moment};
use crate::{
    keys::{AtCap, HandleTable},
    pool::{Pool, PoolClock, PoolError, PoolHandle},
    sync::{AtomicBool, AtomicU32, AtomicUsize, Mutex, Ordering::Relaxed},
};
use key::{KeyState, Reserved, Settings};
use scheduler::{Scheduler, Session};

/// While there are no more keys than this, an idle one stays for a second or two, so that a key in
/// steady use is not made anew for each job.
const MAX_LINGERING: usize = 32_768;

/// What a job in a key's line is to do.
pub(crate) enum KeyTurn {
    /// Ask again at `due`, or when woken.
    Wait { due: Duration },
    /// Start, if the pool needs no waiting.
    Try,
    /// Stand in the pool's queue.
    Queue,
}

/// A job's key, or why the table had no room for it.
#[derive(Clone)]
pub(crate) struct KeyRef(pub(crate) Result<Key, AtCap>);

impl KeyRef {
    /// See `JobOptions::by_fields`.
    #[inline(always)]
    #[expect(clippy::map_identity, reason = "it moves one word at a time")]
    pub(crate) fn by_fields(self) -> Self {
        Self(self.0.map_err(|AtCap { max_keys }| AtCap { max_keys }))
    }

    /// `Keys::release`, if that needs no lock.
    #[inline]
    pub(crate) fn try_release(&self, weight: u32) -> bool {
        weight == 1 && self.0.as_ref().is_ok_and(|key| key.try_release())
    }

    /// `try_release`, which also lets go of the key if it succeeds.
    #[inline]
    pub(crate) fn try_release_and_drop(self, weight: u32) -> Result<(), Self> {
        match self.0 {
            Ok(key) if weight == 1 => key.try_release_and_drop().map_err(|key| Self(Ok(key))),
            other => Err(Self(other)),
        }
    }

    #[inline]
    pub(crate) fn get(&self) -> Result<&Key, PoolError> {
        let refusal = |&AtCap { max_keys }: &AtCap| PoolError::TooManyKeys { max_keys };
        self.0.as_ref().map_err(refusal)
    }
}

/// What all the keys of a pool share, whatever their type.
///
/// The atomics are Relaxed. The first two only decide whether a job goes the slower way, and a job
/// that misses the third asks at time zero, is told to wait, and finds that time past.
pub struct Keys {
    default: Settings,
    scheduler: Mutex<Scheduler>,
    /// Whether any key's head is in the scheduler's order.
    has_queue: AtomicBool,
    /// How many keys have a share other than the default.
    other_shares: AtomicUsize,
    /// Whether any key has ever had a rate or a delay.
    use_time: AtomicBool,
    /// In seconds, modulo the word. It dates a key's use without a reading of the clock.
    swept_at: AtomicU32,
}

impl core::fmt::Debug for Keys {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        self.default.per_key.fmt(f)
    }
}

impl Keys {
    pub(crate) fn new(per_key: PerKey) -> Self {
        Self {
            default: Settings::of(per_key),
            scheduler: Mutex::new(Scheduler::default()),
            has_queue: AtomicBool::new(false),
            other_shares: AtomicUsize::new(0),
            swept_at: AtomicU32::new(0),
            use_time: AtomicBool::new(per_key.rate.is_some()),
        }
    }

    #[inline]
    pub(crate) fn have_a_queue(&self) -> bool {
        self.has_queue.load(Relaxed)
    }

    #[inline]
    fn have_equal_shares(&self) -> bool {
        self.other_shares.load(Relaxed) == 0
    }

    #[inline]
    pub(crate) fn use_time(&self) -> bool {
        self.use_time.load(Relaxed)
    }

    #[inline]
    fn now<C: PoolClock>(&self, pool: &Pool<C>) -> Option<Duration> {
        self.use_time().then(|| pool.now())
    }

    pub(crate) fn new_key<C: PoolClock>(&self, pool: &Pool<C>) -> Key {
        let state = KeyState::new(&self.default, self.now(pool).unwrap_or_default());
        Key::new(state)
    }

    /// The test of whether a key may leave the table, which reads the clock at most once. The table
    /// clones no key meanwhile, so a count of one cannot rise.
    #[inline]
    pub(crate) fn may_leave<C: PoolClock, K, S>(
        &self,
        pool: &Pool<C>,
        table: &HandleTable<K, Key, S>,
    ) -> impl FnMut(&mut Key) -> bool {
        let mut now = None;
        move |key| {
            let now = *now.get_or_insert_with(|| {
                let now = pool.now();
                self.swept_at.store(now.as_secs() as u32, Relaxed);
                now
            });
            key.is_unique() && {
                let is_recent = (now.as_secs() as u32).wrapping_sub(key.used_at.load(Relaxed)) < 2;
                let lingers = is_recent && table.counted() < table.max_keys().min(MAX_LINGERING);
                !lingers && (!key.has_state() || key.lock().is_idle(&self.default, now))
            }
        }
    }

    /// Refuses a job that its key could never start.
    #[inline]
    pub(crate) fn check_weight(&self, key: &KeyRef, weight: u32) -> Result<(), PoolError> {
        let key = key.get()?;
        match weight {
            1 => Ok(()),
            _ => self.check_weight_in(&key.lock(), weight),
        }
    }

    fn check_weight_in(&self, state: &KeyState, weight: u32) -> Result<(), PoolError> {
        match state.settings(&self.default).per_key.limit {
            limit if weight as usize > limit => Err(PoolError::TooHeavyForKey { weight, limit }),
            _ => Ok(()),
        }
    }

    /// Why the key would not start a job that is not in its line, if it would not.
    pub(crate) fn check_newcomer(
        &self,
        key: &KeyRef,
        weight: u32,
        now: Duration,
    ) -> Result<(), Denial> {
        let state = key.get().map_err(Denial::Refused)?.lock();
        let tokens = state.queued() as u64;
        state.check(
            &self.default,
            weight,
            Reserved {
                weight: tokens,
                tokens,
            },
            now,
        )
    }

    /// Takes room and a token, or neither. Only the head of a line may pass that line.
    #[inline]
    pub(crate) fn take<P: PoolHandle>(
        &self,
        handle: &P,
        key: &KeyRef,
        weight: u32,
        moment: &Moment,
        is_head: bool,
    ) -> bool {
        let Ok(key) = &key.0 else { return false };
        key.used_at.store(self.swept_at.load(Relaxed), Relaxed);
        weight == 1 && key.try_take(self.default.per_key.limit)
            || self.take_locked(handle.pool(), key, weight, moment, is_head)
    }

    #[inline(never)]
    fn take_locked<C: PoolClock>(
        &self,
        pool: &Pool<C>,
        key: &Key,
        weight: u32,
        moment: &Moment,
        is_head: bool,
    ) -> bool {
        self.lock_in_turn(pool, key, is_head)
            .is_some_and(|mut state| state.take(&self.default, weight, moment).is_ok())
    }

    /// Whether `take` would succeed.
    pub(crate) fn has_room<C: PoolClock>(
        &self,
        pool: &Pool<C>,
        key: &KeyRef,
        weight: u32,
        now: Duration,
        is_head: bool,
    ) -> bool {
        let Ok(key) = &key.0 else { return false };
        self.lock_in_turn(pool, key, is_head).is_some_and(|state| {
            let room = state.check(&self.default, weight, Reserved::default(), now);
            room.is_ok()
        })
    }

    /// The key's state, unless others in its line come first.
    fn lock_in_turn<'k, C: PoolClock>(
        &self,
        pool: &Pool<C>,
        key: &'k Key,
        is_head: bool,
    ) -> Option<lock::StateGuard<'k>> {
        let mut state = key.lock();
        if state.line.is_some() && !is_head {
            drop(state);
            self.void_suspended_line(pool, key);
            state = key.lock();
        }
        (is_head || !state.has_waiters()).then_some(state)
    }

    /// The consumer of a suspended stream may want the very key that the stream waits for.
    #[cold]
    fn void_suspended_line<C: PoolClock>(&self, pool: &Pool<C>, key: &Key) {
        let mut session = Session::open(self, pool, None);
        session.evict_suspended();
        drop(session.lock(key));
    }

    /// `unused_since` is when the job took its token, if it never began.
    pub(crate) fn release<C: PoolClock>(
        &self,
        pool: &Pool<C>,
        key: &KeyRef,
        weight: u32,
        unused_since: Option<Duration>,
    ) {
        let Ok(key) = &key.0 else { return };
        let mut state = key.lock();
        state.release(&self.default, weight, unused_since);
        if state.line.is_some() {
            drop(state);
            // The line must hear of the room even if the clock panics.
            let mut now = scopeguard::guard(None, |now| self.change(pool, key, now, |_, _| {}));
            *now = self.now(pool);
        }
    }

    pub(crate) fn pause_for<C: PoolClock>(&self, pool: &Pool<C>, key: &KeyRef, delay: Duration) {
        let Ok(key) = &key.0 else { return };
        self.use_time.store(true, Relaxed);
        let now = pool.now();
        self.change(pool, key, Some(now), |state, _| {
            state.pause_until(now.saturating_add(delay))
        });
    }

    pub(crate) fn delay_left(&self, key: &KeyRef, now: Duration) -> Option<Duration> {
        self.stats(Some(key.0.as_ref().ok()?), now).paused_for
    }

    /// Gives the key settings of its own, or with `None` the default ones. It wakes nobody, so it may
    /// run under the table's lock. The caller passes the result on to `announce`.
    pub(crate) fn set_own(&self, key: Key, per_key: Option<PerKey>, now: Duration) -> NewSettings {
        if per_key.is_some_and(|per_key| per_key.rate.is_some()) {
            self.use_time.store(true, Relaxed);
        }
        let mut state = key.lock();
        let old = state.settings(&self.default).per_key;
        state.set_own(&self.default, per_key.map(Settings::of), now);
        let new = state.settings(&self.default).per_key;
        match [old, new].map(|own| own.share == self.default.per_key.share) {
            [true, false] => _ = self.other_shares.fetch_add(1, Relaxed),
            [false, true] => _ = self.other_shares.fetch_sub(1, Relaxed),
            _ => {}
        }
        drop(state);
        let has_shrunk = new.limit < old.limit;
        NewSettings {
            key,
            now,
            has_shrunk,
        }
    }

    pub(crate) fn announce<C: PoolClock>(&self, pool: &Pool<C>, new: NewSettings) {
        self.change(pool, &new.key, Some(new.now), |state, to_wake| {
            // Any of them may be too heavy now.
            if new.has_shrunk {
                to_wake.extend(state.line.iter_mut().flat_map(|line| line.take_wakers()));
            }
        });
    }

    fn change<C: PoolClock>(
        &self,
        pool: &Pool<C>,
        key: &Key,
        now: Option<Duration>,
        change: impl FnOnce(&mut KeyState, &mut std::vec::Vec<core::task::Waker>),
    ) {
        let mut session = Session::open(self, pool, now);
        let mut state = session.lock(key);
        change(&mut state, &mut session.after.to_wake);
        session.refresh(key, &mut state, false);
    }

    /// `None` stands for a key that is not in the table.
    pub(crate) fn stats(&self, key: Option<&Key>, now: Duration) -> KeyStats {
        match key {
            Some(key) => key.lock().stats(&self.default, now),
            None => KeyState::new(&self.default, now).stats(&self.default, now),
        }
    }

    /// Lets a stream that is about to yield keep its `members` in their lines, if they are the only
    /// ones. They then claim nothing, and the first other job to want a place voids them all.
    pub(crate) fn suspend<C: PoolClock>(
        &self,
        pool: &Pool<C>,
        members: usize,
    ) -> Option<Suspension> {
        let mut session = Session::open(self, pool, None);
        let scheduler = &session.scheduler;
        if scheduler.is_suspended || scheduler.members != members {
            return None;
        }
        session.suspend();
        Some(Suspension(session.scheduler.generation))
    }

    /// Says whether the stream's members are still in their lines.
    pub(crate) fn resume<C: PoolClock>(&self, pool: &Pool<C>, suspension: Suspension) -> bool {
        let mut session = Session::open(self, pool, None);
        let is_intact = session.scheduler.generation == suspension.0;
        session.scheduler.is_suspended &= !is_intact;
        is_intact
    }
}

/// A change that the key's line has yet to hear of.
#[must_use = "the key's waiting jobs are not woken until this is announced"]
pub(crate) struct NewSettings {
    key: Key,
    now: Duration,
    has_shrunk: bool,
}

/// The generation of the lines that a stream has left standing.
#[must_use = "no key's job starts until the stream is resumed or evicted"]
pub(crate) struct Suspension(u64);
