//! Saving and restoring all the keys.

use core::{
    hash::{BuildHasher, Hash},
    time::Duration,
};
use std::vec::Vec;

use super::{KeyedRateLimiter, state::KeyState, wake_head};
use crate::{
    clock::Clock,
    rate::{SavedKeys, SavedPool},
};

impl<K: Hash + Eq, C: Clock, S: BuildHasher> KeyedRateLimiter<K, C, S> {
    /// What each key and the overall quota have spent. It locks a sixteenth of the keys at a time.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// use permit_pool::{KeyedRateLimiter, Quota, clock::ManualClock};
    ///
    /// let new = || KeyedRateLimiter::<String, _>::new(Quota::per_second(1).burst(10), ManualClock::new());
    /// let (before, after) = (new(), new());
    /// before.try_acquire("a", 10)?;
    /// after.restore(before.save(), Duration::from_secs(3));
    /// assert_eq!((after.available("a"), after.available("b")), (3, 10));
    /// # Ok::<(), permit_pool::Refusal>(())
    /// ```
    pub fn save(&self) -> SavedKeys<K>
    where
        K: Clone,
    {
        let (now, mut keys) = (self.clock.now(), Vec::new());
        let of_rate = |spent| SavedPool::new(spent, Duration::ZERO, []);
        self.buckets.table.for_each(|key, state| {
            let gcra = self.buckets.gcra(state);
            // A key that starts empty has its tokens to remember.
            if gcra.idle_at(state.full_at) > gcra.ticks(now) || gcra.starts_empty {
                keys.push((key.clone(), of_rate(Some(gcra.spent(state.full_at, now)))));
            }
        });
        let overall = self.overall.as_ref();
        let overall = of_rate(overall.map(|overall| overall.throttle.save(now)));
        let spans = Vec::new();
        SavedKeys {
            overall,
            keys,
            spans,
        }
    }

    /// [`RateLimiter::restore`](crate::RateLimiter::restore), for each key and the overall quota.
    ///
    /// Give keys [their own quotas](Self::set_key_quota) first, or they carry over no more than the
    /// common burst. No key is left out at the [cap](Self::max_keys): new ones then wait for room.
    pub fn restore(&self, saved: SavedKeys<K>, elapsed: Duration) {
        let now = self.clock.now();
        if let Some((overall, spent)) = self.overall.as_ref().zip(saved.overall.rate) {
            overall.throttle.restore(spent, elapsed, now);
        }
        for (key, saved) in saved.keys {
            let Some(spent) = saved.rate else { continue };
            let mut guard = self.buckets.table.lock(&key);
            let Some(state) = guard.find(&key) else {
                let gcra = self.buckets.common();
                let full_at = gcra.restore(None, now, spent, elapsed);
                if gcra.idle_at(full_at) > gcra.ticks(now) || gcra.starts_empty {
                    let mut state = KeyState::new(gcra, now);
                    state.spend(gcra, now, full_at);
                    guard.insert_beyond_cap(key, state);
                }
                continue;
            };
            let gcra = self.buckets.gcra(state);
            let full_at = gcra.restore(Some(state.full_at), now, spent, elapsed);
            state.spend(gcra, now, full_at);
            // A head whose key no longer has its tokens must leave the overall line.
            let line = state.line().cloned();
            drop(guard);
            wake_head(line);
        }
    }
}
