//! How a caller that will not wait gets past waiters that are kept and not polled.

use core::{
    borrow::Borrow,
    hash::{BuildHasher, Hash},
    time::Duration,
};
use std::borrow::ToOwned;

use super::{KeyedRateLimiter, state::KeyState};
use crate::{clock::Clock, rate::Refusal};

impl<K: Hash + Eq, C: Clock, S: BuildHasher> KeyedRateLimiter<K, C, S> {
    /// Like `Buckets::with`, but it first watches the key's line and the overall one, if they need it.
    #[inline(always)]
    pub(super) fn watch_then<Q, T>(
        &self,
        key: &Q,
        mut visit: impl FnMut(&mut KeyState, Duration) -> Result<T, Refusal>,
    ) -> Result<T, Refusal>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned: Into<K>> + ?Sized,
    {
        let now = self.clock.now();
        if let Some(overall) = &self.overall {
            overall.throttle.line().watch(now);
        }
        let mut guard = self.buckets.lock_for_use(key, now);
        match guard.find(key) {
            Some(state) if state.line().is_some_and(|key| key.line.needs_watch(now)) => {
                drop(guard);
                self.watch(key, now);
                self.visit_again(key, now, visit)
            }
            Some(state) => visit(state, now),
            None => self.buckets.with_new(guard, key, now, visit),
        }
    }

    /// Out of line, so that a check with nobody waiting stays short.
    #[cold]
    #[inline(never)]
    fn visit_again<Q, T>(
        &self,
        key: &Q,
        now: Duration,
        visit: impl FnMut(&mut KeyState, Duration) -> Result<T, Refusal>,
    ) -> Result<T, Refusal>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned: Into<K>> + ?Sized,
    {
        self.buckets.with(key, now, visit)
    }

    /// Watches the key's line and the overall one. Call it with no lock held, since it may run wakers.
    #[cold]
    pub(super) fn watch<Q>(&self, key: &Q, now: Duration)
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        let line = self
            .buckets
            .table
            .lock(key)
            .find(key)
            .and_then(|state| state.line().cloned());
        if let Some(key) = line {
            key.line.watch(now);
        }
        if let Some(overall) = &self.overall {
            overall.throttle.line().watch(now);
        }
    }
}
