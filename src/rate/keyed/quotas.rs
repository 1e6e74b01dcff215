//! Which quotas a key is on, and changing them.

use core::{
    borrow::Borrow,
    hash::{BuildHasher, Hash},
};
use std::vec::Vec;

use super::{KeyedRateLimiter, wake_head};
use crate::{
    bounds::{self, InvalidSetting},
    clock::Clock,
    rate::{Gcra, Quota},
    sync::for_each_despite_panic,
};

/// As many as a saved key has room for.
pub(super) const MAX_QUOTAS: usize = 5;

impl<K: Hash + Eq, C: Clock, S: BuildHasher> KeyedRateLimiter<K, C, S> {
    /// Gives each key one more quota. A call is charged to all of its key's quotas or to none, and a
    /// refusal tells the longest wait.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// use permit_pool::{KeyedRateLimiter, Quota, clock::ManualClock};
    ///
    /// let day = Duration::from_secs(24 * 60 * 60);
    /// let clients = KeyedRateLimiter::<String, _>::new(Quota::per_second(10).burst(10), ManualClock::new())
    ///     .and_quota(Quota::fixed_window(15, day));
    /// clients.try_acquire("a", 10)?;
    /// assert_eq!([5, 6].map(|cost| clients.ready_in("a", cost)), [Some(Duration::from_millis(500)), Some(day)]);
    /// # Ok::<(), permit_pool::Refusal>(())
    /// ```
    ///
    /// # Panics
    ///
    /// If that makes more than five.
    #[must_use = "this returns the limiter"]
    #[track_caller]
    pub fn and_quota(self, quota: Quota) -> Self {
        bounds::owned_or_panic(self.try_and_quota(quota))
    }

    /// Like [`and_quota`](Self::and_quota), with an error in place of the panic.
    ///
    /// ```
    /// use permit_pool::{KeyedRateLimiter, Quota, clock::StdClock};
    ///
    /// let clients = KeyedRateLimiter::<String, _>::new(Quota::per_second(5), StdClock::new());
    /// let error = (1..=5).map(Quota::per_hour).try_fold(clients, KeyedRateLimiter::try_and_quota).unwrap_err();
    /// assert_eq!(error.to_string(), "a key's number of quotas must be from 1 to 5, but is 6");
    /// ```
    pub fn try_and_quota(mut self, quota: Quota) -> Result<Self, InvalidSetting> {
        check_count(self.buckets.count() + 1, MAX_QUOTAS)?;
        self.buckets.add_common(Gcra::of(quota), self.clock.now());
        Ok(self)
    }

    /// The first quota that `key` is on: its own, or the one that every key has.
    ///
    /// ```
    /// use permit_pool::{KeyedRateLimiter, Quota, clock::StdClock};
    ///
    /// let clients = KeyedRateLimiter::<String, _>::new(Quota::per_second(5), StdClock::new());
    /// clients.set_key_quota("gold".to_owned(), Quota::per_second(50));
    /// assert_eq!(["gold", "other"].map(|key| clients.quota(key).tokens()), [50, 5]);
    /// ```
    pub fn quota<Q>(&self, key: &Q) -> Quota
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        let mut guard = self.buckets.table.lock(key);
        let own = guard.find(key).and_then(|state| state.own_gcra());
        self.buckets.in_force(0, own).quota()
    }

    /// Changes the quota that every key has, or the first of several, for waiters too. What each key has
    /// spent carries over, down to an empty bucket, and so does a debt. All other calls wait while it
    /// goes through the stored keys.
    ///
    /// ```
    /// use permit_pool::{KeyedRateLimiter, Quota, clock::ManualClock};
    ///
    /// let clients = KeyedRateLimiter::<String, _>::new(Quota::per_hour(60).burst(60), ManualClock::new());
    /// clients.try_acquire("a", 10)?;
    /// clients.set_quota(Quota::per_hour(25).burst(25));
    /// assert_eq!((clients.available("a"), clients.available("b")), (15, 25));
    /// # Ok::<(), permit_pool::Refusal>(())
    /// ```
    pub fn set_quota(&self, quota: Quota) {
        self.set_common(&[quota]);
    }

    /// Like [`set_quota`](Self::set_quota), for the quotas in the order in which they were
    /// [added](Self::and_quota). Those beyond the list stay. It fails if the list is empty or too long.
    ///
    /// ```
    /// use permit_pool::{KeyedRateLimiter, Quota, clock::ManualClock};
    ///
    /// let (fast, slow) = (Quota::per_second(10).burst(10), Quota::per_hour(60).burst(60));
    /// let clients = KeyedRateLimiter::<String, _>::new(fast, ManualClock::new()).and_quota(slow);
    /// clients.set_quotas(&[fast, slow.burst(3)])?;
    /// assert_eq!(clients.available("a"), 3);
    /// # Ok::<(), permit_pool::InvalidSetting>(())
    /// ```
    pub fn set_quotas(&self, quotas: &[Quota]) -> Result<(), InvalidSetting> {
        check_count(quotas.len(), self.buckets.count())?;
        self.set_common(quotas);
        Ok(())
    }

    fn set_common(&self, quotas: &[Quota]) {
        let gcras = Vec::from_iter(quotas.iter().copied().map(Gcra::of));
        let lines = self.buckets.set_common(&gcras, self.clock.now());
        for_each_despite_panic(lines, |key| key.line.wake_head());
    }

    /// Gives `key` a quota of its own, such as a paid tier's, until it is
    /// [removed](Self::remove_key_quota). What the key has spent carries over, down to an empty
    /// bucket, and so does a debt. So an upgrade takes effect at once. Of several quotas, this stands
    /// for the first, and the others are those that every key has.
    ///
    /// ```
    /// use permit_pool::{KeyedRateLimiter, Quota, clock::ManualClock};
    ///
    /// let clients = KeyedRateLimiter::<String, _>::new(Quota::per_hour(60).burst(60), ManualClock::new());
    /// clients.try_acquire("a", 10)?;
    /// clients.set_key_quota("a".to_owned(), Quota::per_hour(600).burst(600));
    /// assert_eq!(clients.available("a"), 590);
    /// # Ok::<(), permit_pool::Refusal>(())
    /// ```
    pub fn set_key_quota(&self, key: K, quota: Quota) {
        self.set_own(key, &[quota]);
    }

    /// Like [`set_key_quota`](Self::set_key_quota), for the quotas in the order in which they were
    /// [added](Self::and_quota). It fails if the list is empty or too long.
    ///
    /// ```
    /// use permit_pool::{KeyedRateLimiter, Quota, clock::ManualClock};
    ///
    /// let plan = |n| [Quota::per_second(n).burst(n), Quota::per_hour(9 * n).burst(9 * n)];
    /// let clients = KeyedRateLimiter::<String, _>::new(plan(1)[0], ManualClock::new()).and_quota(plan(1)[1]);
    /// clients.set_key_quotas("gold".to_owned(), &plan(50))?;
    /// assert_eq!(clients.available("gold"), 50);
    /// # Ok::<(), permit_pool::InvalidSetting>(())
    /// ```
    pub fn set_key_quotas(&self, key: K, quotas: &[Quota]) -> Result<(), InvalidSetting> {
        check_count(quotas.len(), self.buckets.count())?;
        self.set_own(key, quotas);
        Ok(())
    }

    fn set_own(&self, key: K, quotas: &[Quota]) {
        let now = self.clock.now();
        let mut guard = self.buckets.table.lock(&key);
        let Some(state) = guard.pin(&key) else {
            let mut state = self.buckets.new_state(now);
            self.buckets.set_own(&mut state, quotas, now);
            self.buckets.reset(&mut state, now);
            guard.insert_pinned(key, state);
            return;
        };
        self.buckets.set_own(state, quotas, now);
        let line = state.line().cloned();
        drop(guard);
        wake_head(line);
    }

    /// Puts `key` back on the quotas that every key has. What it has spent carries over.
    pub fn remove_key_quota<Q>(&self, key: &Q)
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        let now = self.clock.now();
        let line = self.buckets.table.lock(key).unpin(key).and_then(|state| {
            self.buckets.set_own(state, &[], now);
            state.line().cloned()
        });
        wake_head(line);
    }

    /// Forgets what `key` has spent and owes, as if it were new. It keeps its own quotas and its
    /// waiters, and the overall quota gets nothing back.
    ///
    /// To count only failed logins, charge each attempt first, so that guesses at once cannot all pass:
    ///
    /// ```
    /// use permit_pool::{KeyedRateLimiter, Quota, clock::ManualClock};
    ///
    /// let failures = KeyedRateLimiter::<String, _>::new(Quota::per_hour(3).burst(3), ManualClock::new());
    /// let log_in = |user: &str, password: &str| {
    ///     let is_in = failures.try_acquire(user, 1).is_ok() && password == "right";
    ///     if is_in {
    ///         failures.reset(user);
    ///     }
    ///     is_in
    /// };
    /// assert!((0..9).all(|_| log_in("ann", "right")));
    /// assert!(!["a", "b", "c", "right"].iter().any(|password| log_in("ann", password)));
    /// ```
    pub fn reset<Q>(&self, key: &Q)
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        let now = self.clock.now();
        let line = self.buckets.table.lock(key).find(key).and_then(|state| {
            self.buckets.reset(state, now);
            state.line().cloned()
        });
        wake_head(line);
    }
}

fn check_count(count: usize, most: usize) -> Result<(), InvalidSetting> {
    bounds::try_check("a key's number of quotas", count, 1, most)
}
