//! A bucket for each key.

mod state;
mod table;

use core::{
    borrow::Borrow,
    fmt,
    future::poll_fn,
    hash::{BuildHasher, Hash},
    mem,
    pin::pin,
    time::Duration,
};
use std::{borrow::ToOwned, hash::RandomState};

use super::{
    Place, Quota, Refusal, Throttle,
    gcra::{Gcra, TokenRequest},
};
use crate::{
    bounds,
    clock::{Clock, Timer},
};
use state::KeyState;
use table::Table;

const DEFAULT_MAX_KEYS: usize = 1_000_000;

/// A [`RateLimiter`](super::RateLimiter) for each client, host or region.
///
/// Keys whose buckets have filled up again leave by themselves, at an amortised constant cost for
/// each call. At most [a million](Self::max_keys) others are kept. Each call holds one of sixteen
/// locks, for a moment unless it is the call that sweeps out idle keys.
///
/// ```
/// use permit_pool::{KeyedRateLimiter, Quota, clock::StdClock};
///
/// let clients = KeyedRateLimiter::<String, _>::new(Quota::per_hour(60).burst(2), StdClock::new())
///     .overall(Quota::per_second(1000).burst(100));
/// clients.set_key_quota("gold".to_owned(), Quota::per_hour(600).burst(10));
///
/// assert!(clients.try_acquire("10.0.0.7", 2).is_ok());
/// assert!(clients.try_acquire("10.0.0.7", 1).is_err());
/// assert!(clients.try_acquire("gold", 10).is_ok());
/// ```
pub struct KeyedRateLimiter<K, C, S = RandomState> {
    table: Table<K, S>,
    overall: Option<Throttle>,
    clock: C,
}

impl<K: Hash + Eq, C: Clock> KeyedRateLimiter<K, C> {
    /// Gives each key `quota`. The hasher is std's, which resists keys that are chosen to collide.
    pub fn new(quota: Quota, clock: C) -> Self {
        Self::with_hasher(quota, clock, RandomState::new())
    }
}

impl<K: Hash + Eq, C: Clock, S: BuildHasher> KeyedRateLimiter<K, C, S> {
    /// Like [`new`](KeyedRateLimiter::new), with another hasher.
    pub fn with_hasher(quota: Quota, clock: C, hasher: S) -> Self {
        Self {
            table: Table::new(quota, DEFAULT_MAX_KEYS, hasher),
            overall: None,
            clock,
        }
    }

    /// Adds a quota for all keys together. A call is charged to it and to its key, or to neither.
    #[must_use = "this returns the limiter"]
    pub fn overall(mut self, quota: Quota) -> Self {
        self.overall = Some(Throttle::new(quota));
        self
    }

    /// Caps the keys that are kept, apart from those with [their own quota](Self::set_key_quota).
    /// At the cap a new key gets [`Refusal::TooManyKeys`]: no bucket that is in use is ever reset.
    ///
    /// # Panics
    ///
    /// If `max` is 0.
    #[must_use = "this returns the limiter"]
    #[track_caller]
    pub fn max_keys(mut self, max: usize) -> Self {
        bounds::check("a cap on keys", max, 1, usize::MAX);
        self.table.max_keys = max;
        self
    }

    /// Takes `cost` of the key's tokens if they are there and no waiter needs them, and else none.
    #[inline]
    pub fn try_acquire<Q>(&self, key: &Q, cost: u32) -> Result<(), Refusal>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned: Into<K>> + ?Sized,
    {
        self.table.with(key, self.clock.now(), |state, now| {
            self.check(state, cost, now)
        })
    }

    #[inline]
    fn check(&self, state: &mut KeyState, cost: u32, now: Duration) -> Result<(), Refusal> {
        let request = TokenRequest::new(cost, now);
        // A branch of its own lets an ordinary key's arithmetic start before its entry is loaded.
        let own = if state.is_plain() {
            self.table.gcra.take(state.full_at, request)
        } else {
            let request = state
                .line()
                .map_or(request, |line| line.newcomer(cost, now));
            self.gcra(state).take(state.full_at, request)
        };
        match (own, &self.overall) {
            (own, None) => state.full_at = own?,
            (Ok(full_at), Some(overall)) => {
                overall.check(cost, now)?;
                state.full_at = full_at;
            }
            (Err(own), Some(overall)) => {
                let overall = overall.peek(cost, now).err();
                return Err(overall
                    .filter(|&other| lasts(other) > lasts(own))
                    .unwrap_or(own));
            }
        }
        Ok(())
    }

    /// Waits for `cost` of the key's tokens, first in, first out within the key, and then in line
    /// with other keys for the overall quota. It fails if `cost` is above a burst, or at the cap.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future loses its place, and uses up no tokens.
    pub async fn acquire<Q>(&self, key: &Q, cost: u32) -> Result<(), Refusal>
    where
        C: Timer,
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned: Into<K>> + ?Sized,
    {
        let (clock, since) = (&self.clock, self.clock.now());
        let line = self.table.with(key, since, |state, now| {
            match self.check(state, cost, now) {
                Ok(()) => Ok(None),
                Err(refusal) => {
                    refusal.into_wait()?;
                    Ok(Some(state.open_line()))
                }
            }
        })?;
        let Some(line) = line else { return Ok(()) };

        // The key stays in the table while its line is held, so `with` finds it.
        let take = |request: TokenRequest, also: &dyn Fn() -> Result<bool, Refusal>| {
            self.table.with(key, request.now, |state, _| {
                let full_at = self.gcra(state).take(state.full_at, request)?;
                if also()? {
                    state.full_at = full_at;
                }
                Ok(())
            })
        };
        let mut own_place = pin!(Place::new(line, cost, since));
        let is_last_stage = || Ok(self.overall.is_none());
        poll_fn(|cx| {
            own_place
                .as_mut()
                .poll(clock, cx, |request| take(request, &is_last_stage))
        })
        .await?;

        // The key's tokens are there, and stay reserved for as long as `own_place` is held.
        let Some(overall) = &self.overall else {
            return Ok(());
        };
        let mut place = pin!(Place::new(overall, cost, clock.now()));
        // To be held up here is not to be woken late, so it earns the key no catching up.
        let mut waiting_since = since;
        poll_fn(|cx| {
            let since = mem::replace(&mut waiting_since, Duration::MAX);
            let take_both = |request: TokenRequest| {
                take(request.since(since, super::catch_up(clock.tick())), &|| {
                    overall.take(request).map(|()| true)
                })
            };
            place.as_mut().poll(clock, cx, take_both)
        })
        .await
    }

    /// The whole tokens that [`try_acquire`](Self::try_acquire) could take for `key` now.
    pub fn available<Q>(&self, key: &Q) -> u32
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        let now = self.clock.now();
        let available = |state: &mut KeyState| {
            let reserved = state.line().map_or(0, |line| line.demand());
            self.gcra(state).available(state.full_at, now, reserved)
        };
        let own = self.table.with_existing(key, available);
        let own = own.unwrap_or_else(|| available(&mut self.table.fresh_default(now)));
        own.min(self.available_overall().unwrap_or(own))
    }

    /// The whole tokens that are left in the [overall](Self::overall) quota, if there is one.
    pub fn available_overall(&self) -> Option<u32> {
        Some(self.overall.as_ref()?.available(self.clock.now()))
    }

    /// Gives tokens back to the key and to the overall quota. Neither fills above its burst.
    pub fn refund<Q>(&self, key: &Q, tokens: u32)
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        let now = self.clock.now();
        self.change(key, |state| {
            state.full_at = self.gcra(state).refund(state.full_at, now, tokens)
        });
        if let Some(overall) = &self.overall {
            overall.refund(tokens, now);
        }
    }

    /// Gives `key` a quota of its own, such as a paid tier's, until it is
    /// [removed](Self::remove_key_quota). A key that is in use keeps its tokens, up to the new burst.
    pub fn set_key_quota(&self, key: K, quota: Quota) {
        if let Some(line) = self.table.set_own(key, quota, self.clock.now()) {
            line.wake_head();
        }
    }

    /// Puts `key` back on the quota that every key has.
    pub fn remove_key_quota<Q>(&self, key: &Q)
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        let now = self.clock.now();
        self.change(key, |state| self.table.unset_own(state, now));
    }

    /// How many keys are stored, with the idle ones that have yet to leave.
    pub fn stored_keys(&self) -> usize {
        self.table.len()
    }

    /// Wakes the key's first waiter afterwards, outside the lock.
    fn change<Q>(&self, key: &Q, change: impl FnOnce(&mut KeyState))
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        let changed = self.table.with_existing(key, |state| {
            change(state);
            state.line().cloned()
        });
        if let Some(line) = changed.flatten() {
            line.wake_head();
        }
    }

    #[inline]
    fn gcra(&self, state: &KeyState) -> Gcra {
        state.own_gcra().unwrap_or(self.table.gcra)
    }
}

/// Orders refusals by how long they hold.
fn lasts(refusal: Refusal) -> (bool, Option<Duration>) {
    let wait = refusal.into_wait();
    (wait.is_err(), wait.ok())
}

impl<K, C, S> fmt::Debug for KeyedRateLimiter<K, C, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KeyedRateLimiter")
            .field("max_keys", &self.table.max_keys)
            .finish_non_exhaustive()
    }
}
