//! A bucket for each key.

mod buckets;
mod common;
mod decide;
#[cfg(feature = "http")]
mod level;
mod quotas;
mod saving;
mod state;
mod waiting;
mod watch;

use core::{
    borrow::Borrow,
    fmt,
    future::poll_fn,
    hash::{BuildHasher, Hash},
    pin::pin,
    time::Duration,
};
use std::{borrow::ToOwned, hash::RandomState};

use super::{Correction, Line, Quota, Refusal, Throttle, TrueCost, line::leave_or_refund};
use crate::{
    bounds::{self, InvalidSetting},
    clock::{Clock, Timer},
    sync::{Arc, for_each_despite_panic},
};
use buckets::Buckets;
use decide::{newcomer, unasked};
#[cfg(feature = "http")]
pub(crate) use level::{BucketLevel, Levels};
use state::KeyState;
use waiting::{CostSum, KeyLine, KeyWaiter, Overall};

/// A [`RateLimiter`](super::RateLimiter) for each client, host or region.
///
/// Keys whose buckets have filled up again leave by themselves, at an amortised constant cost for
/// each call. At most [a million](Self::max_keys) others are kept. They are in sixteen hash tables,
/// each with its own lock.
///
/// - Under a fixed window, a key leaves once its bucket has been full for a period. Under
///   `starting_empty`, a key that has left comes back empty.
/// - A key's first waiter queues for the overall quota only while the key's own tokens are there.
/// - A refusal's `retry_after` allows for all the key's waiters, and for other keys' waiters that lack
///   only overall tokens. While the overall quota has a line, that includes those that are not polled.
/// - A panic in a clock, a timer, a waker, a hasher or a key loses no token, key or wake-up.
///
/// A call holds one table's lock. At the cap it also holds one for sweeping, and may take all sixteen
/// in turn. There a sweep looks at 256 keys, and more while they prove idle, so if few are, a new key
/// may need several tries. A sweep stops at 1,024 keys, or 16,384 at the cap. A table that grows or
/// shrinks moves all its keys under its lock: 57,344 at the last growth below the default cap. A call
/// that passes waiters which are not polled walks them, and may wake the rest of their line.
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
    buckets: Buckets<K, S>,
    overall: Option<Overall>,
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
            buckets: Buckets::new(quota, hasher),
            overall: None,
            clock,
        }
    }

    /// Adds a quota for all keys together. A call is charged to it and to its key, or to neither.
    #[must_use = "this returns the limiter"]
    pub fn overall(mut self, quota: Quota) -> Self {
        self.overall = Some(Overall {
            throttle: Throttle::new(quota),
            backlog: CostSum::new(),
        });
        self
    }

    /// Caps the keys that are kept, apart from those with [their own quota](Self::set_key_quota).
    /// At the cap a new key gets [`Refusal::TooManyKeys`]: no bucket that is in use is ever reset.
    /// A cost of 0 passes, and stores nothing.
    ///
    /// # Panics
    ///
    /// If `max` is 0.
    #[must_use = "this returns the limiter"]
    #[track_caller]
    pub fn max_keys(self, max: usize) -> Self {
        bounds::owned_or_panic(self.try_max_keys(max))
    }

    /// Like [`max_keys`](Self::max_keys), with an error in place of the panic.
    ///
    /// ```
    /// use permit_pool::{KeyedRateLimiter, Quota, clock::StdClock};
    ///
    /// let clients = KeyedRateLimiter::<String, _>::new(Quota::per_second(5), StdClock::new());
    /// assert!(clients.try_max_keys(0).is_err());
    /// ```
    pub fn try_max_keys(mut self, max: usize) -> Result<Self, InvalidSetting> {
        self.buckets.table.set_max_keys(max)?;
        Ok(self)
    }

    /// Takes `cost` of the key's tokens if they are there and no waiter needs them, and else none.
    #[inline]
    pub fn try_acquire<Q>(&self, key: &Q, cost: u32) -> Result<(), Refusal>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned: Into<K>> + ?Sized,
    {
        let answer = self.watch_then(key, move |state, now| self.check(state, cost, now));
        // Only the cap refuses a cost of 0, which needs no key.
        answer.or_else(|refusal| if cost == 0 { Ok(()) } else { Err(refusal) })
    }

    /// Waits for `cost` of the key's tokens, first in, first out within the key, and then in line
    /// with other keys for the overall quota. It fails at the cap, or if `cost` is above either's
    /// [`max_cost`](Quota::max_cost).
    ///
    /// # Cancel safety
    ///
    /// Dropping the future loses its place, and uses up no tokens. One that is kept and not polled is
    /// passed a few tenths of a second after it was due, and is first again when it is polled.
    pub async fn acquire<Q>(&self, key: &Q, cost: u32) -> Result<(), Refusal>
    where
        C: Timer,
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned: Into<K>> + ?Sized,
    {
        let since = self.clock.now();
        let refused = self.buckets.with(key, since, |state, now| {
            let Err(refusal) = self.arrive(state, cost, now) else {
                return Ok(None);
            };
            refusal.into_wait()?;
            let own = self.ask_key(state, newcomer(state, cost, now));
            Ok(Some((state.open_line(), own.is_ok())))
        });
        let (line, has_own_tokens) = match refused {
            Ok(Some(refused)) => refused,
            Err(refusal) if cost != 0 => return Err(refusal),
            _ => return Ok(()),
        };
        let backlog = self.overall.as_ref().filter(|_| has_own_tokens);
        let mut waiter = pin!(Some(KeyWaiter::new(&line, backlog, cost, since)));
        let result = poll_fn(|cx| {
            let waiter = waiter
                .as_mut()
                .as_pin_mut()
                .expect("it is cleared only below");
            waiter.poll(self, key, cx)
        })
        .await;
        let taken = result.map_or(0, |()| cost);
        leave_or_refund(
            || waiter.set(None),
            || self.refund_after(key, taken, Duration::ZERO),
        );
        result
    }

    /// The whole tokens that both the key and the overall quota hold, and no waiter needs.
    pub fn available<Q>(&self, key: &Q) -> u32
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        let now = self.clock.now();
        self.watch(key, now);
        let available = |state: &KeyState, now| {
            let reserved = newcomer(state, 0, now).reserved;
            let each = self.buckets.each(state);
            let own = each.fold(u32::MAX, |least, (gcra, full_at)| {
                least.min(gcra.available(full_at, now, reserved))
            });
            match &self.overall {
                Some(overall) => own.min(overall.throttle.available(now, unasked(state))),
                None => own,
            }
        };
        self.buckets.peek(key, now, available)
    }

    /// How long until both the key and the overall quota have `cost` tokens, if nobody else takes any.
    /// It takes none, stores no key, and so does not look at the cap. `None` is never.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// use permit_pool::{KeyedRateLimiter, Quota, clock::ManualClock};
    ///
    /// let hosts = KeyedRateLimiter::<String, _>::new(Quota::per_minute(6), ManualClock::new());
    /// hosts.try_acquire("a", 1)?;
    /// assert_eq!(["a", "b"].map(|host| hosts.ready_in(host, 1)), [10, 0].map(|s| Some(Duration::from_secs(s))));
    /// # Ok::<(), permit_pool::Refusal>(())
    /// ```
    pub fn ready_in<Q>(&self, key: &Q, cost: u32) -> Option<Duration>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        let now = self.clock.now();
        self.watch(key, now);
        let refusal = |state: &KeyState, now| self.refusal(state, cost, now);
        let refusal = self.buckets.peek(key, now, refusal);
        refusal.map_or(Some(Duration::ZERO), |refusal| refusal.retry_after())
    }

    /// [`RateLimiter::move_reset`](super::RateLimiter::move_reset), for one key's first quota. It fails
    /// only for a new key at the [cap](Self::max_keys).
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// use permit_pool::{KeyedRateLimiter, Quota, clock::ManualClock};
    ///
    /// let minute = Duration::from_secs(60);
    /// let accounts = KeyedRateLimiter::<String, _>::new(Quota::fixed_window(5_000, 60 * minute), ManualClock::new());
    /// accounts.move_reset("a", minute, Some(0))?;
    /// assert_eq!(accounts.ready_in("a", 1), Some(minute));
    /// # Ok::<(), permit_pool::Refusal>(())
    /// ```
    pub fn move_reset<Q>(
        &self,
        key: &Q,
        wait: Duration,
        remaining: Option<u32>,
    ) -> Result<(), Refusal>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned: Into<K>> + ?Sized,
    {
        let correction = Correction::of_reset(wait, remaining);
        let line = self.buckets.with(key, self.clock.now(), |state, now| {
            let gcra = self.buckets.gcra(state);
            state.full_at = gcra.correct(state.full_at, now, correction);
            Ok(state.line().cloned())
        })?;
        wake_head(line);
        Ok(())
    }

    /// The whole tokens that are left in the [overall](Self::overall) quota, if there is one.
    pub fn available_overall(&self) -> Option<u32> {
        let (throttle, now) = (&self.overall.as_ref()?.throttle, self.clock.now());
        throttle.line().watch(now);
        Some(throttle.available(now, 0))
    }

    /// The [overall](Self::overall) quota, if there is one.
    ///
    /// ```
    /// use permit_pool::{KeyedRateLimiter, Quota, clock::StdClock};
    ///
    /// let clients = KeyedRateLimiter::<String, _>::new(Quota::per_second(5), StdClock::new());
    /// assert_eq!(clients.overall_quota(), None);
    /// ```
    pub fn overall_quota(&self) -> Option<Quota> {
        Some(self.overall.as_ref()?.throttle.quota())
    }

    /// Takes `tokens` from the key and from the overall quota now, whether or not they are there.
    /// What is missing becomes a debt, and a key stays until its debt is paid. It fails only for a
    /// new key at the [cap](Self::max_keys), and then charges nothing.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// use permit_pool::{KeyedRateLimiter, Quota, clock::ManualClock};
    ///
    /// let clients = KeyedRateLimiter::<String, _>::new(Quota::per_second(1).burst(10), ManualClock::new());
    /// clients.charge("a", 14)?;
    /// assert_eq!(clients.try_acquire("a", 1).unwrap_err().retry_after(), Some(Duration::from_secs(5)));
    /// # Ok::<(), permit_pool::Refusal>(())
    /// ```
    pub fn charge<Q>(&self, key: &Q, tokens: u32) -> Result<(), Refusal>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned: Into<K>> + ?Sized,
    {
        let line = self.buckets.with(key, self.clock.now(), |state, now| {
            self.buckets.change(state, |gcra, bucket| {
                bucket.spend(gcra, now, gcra.charge(bucket.full_at, now, tokens));
            });
            if let Some(overall) = &self.overall {
                overall.throttle.charge(tokens, now);
            }
            Ok(state.line().cloned())
        })?;
        // A head whose key no longer has its tokens must leave the overall line.
        wake_head(line);
        Ok(())
    }

    /// Gives tokens back to the key and to the overall quota. Neither fills above its burst.
    ///
    /// A [sliding](Quota::in_any_window) or [fixed](Quota::fixed_window) window gets nothing back, since
    /// tokens of unknown age could overfill it. Use [`refund_after`](Self::refund_after) for that.
    pub fn refund<Q>(&self, key: &Q, tokens: u32)
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        self.refund_after(key, tokens, Duration::MAX);
    }

    /// Like [`refund`](Self::refund), for tokens that were taken `elapsed` ago. A
    /// [sliding window](Quota::in_any_window) gets them back, less what has flowed in since, and a
    /// [fixed one](Quota::fixed_window) if it has not reset since.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// use permit_pool::{KeyedRateLimiter, Quota, clock::ManualClock};
    ///
    /// let quota = Quota::in_any_window(200, Duration::from_secs(1), 100);
    /// let clients = KeyedRateLimiter::<String, _>::new(quota, ManualClock::new());
    /// clients.try_acquire("a", 100)?;
    /// clients.refund_after("a", 70, Duration::from_millis(200));
    /// assert_eq!(clients.available("a"), 50);
    /// # Ok::<(), permit_pool::Refusal>(())
    /// ```
    pub fn refund_after<Q>(&self, key: &Q, tokens: u32, elapsed: Duration)
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        let (now, unused) = (self.clock.now(), TrueCost::unused(tokens, elapsed));
        let line = self.buckets.table.lock(key).find(key).and_then(|state| {
            self.buckets.change(state, |gcra, bucket| {
                bucket.full_at = gcra.settle(bucket.full_at, now, unused);
            });
            state.line().cloned()
        });
        let overall = self.overall.as_ref().map(|Overall { throttle, .. }| {
            throttle.refund(unused, now);
            throttle.line()
        });
        let lines = line.iter().map(|key| &key.line).chain(overall);
        for_each_despite_panic(lines, Line::wake_head);
    }

    /// How many keys are stored, with the idle ones that have yet to leave.
    pub fn stored_keys(&self) -> usize {
        self.buckets.table.len()
    }
}

/// Call it with no lock held, since a waker may call back in.
fn wake_head(key: Option<Arc<KeyLine>>) {
    if let Some(key) = key {
        key.line.wake_head();
    }
}

impl<K, C, S> fmt::Debug for KeyedRateLimiter<K, C, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KeyedRateLimiter")
            .field("max_keys", &self.buckets.table.max_keys())
            .finish_non_exhaustive()
    }
}
