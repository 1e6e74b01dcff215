//! Saving and restoring all the keys.

use core::{
    hash::{BuildHasher, Hash},
    time::Duration,
};
use std::vec::Vec;

use super::{KeyedRateLimiter, quotas::MAX_QUOTAS, state::KeyState, wake_head};
use crate::{
    clock::Clock,
    rate::{Gcra, SavedKeys, SavedPool, Spent},
};

/// A key's first bucket is saved as a rate, and the others as meters of these names.
const FURTHER: [&str; MAX_QUOTAS - 1] = ["quota 2", "quota 3", "quota 4", "quota 5"];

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
        self.buckets.table.for_each(|key, state| {
            if self.has_memory(state, now) {
                let buckets = self.buckets.each(state).zip(state.buckets());
                let mut spent = buckets.map(|((gcra, _), bucket)| bucket.save(gcra, now));
                let saved =
                    SavedPool::new(spent.next(), Duration::ZERO, FURTHER.into_iter().zip(spent));
                keys.push((key.clone(), saved));
            }
        });
        let overall = self.overall.as_ref().map(|it| it.throttle.save(now));
        let overall = SavedPool::new(overall, Duration::ZERO, []);
        let spans = Vec::new();
        SavedKeys {
            overall,
            keys,
            spans,
        }
    }

    /// [`RateLimiter::restore`](crate::RateLimiter::restore), for each key and the overall quota.
    /// A key's [several quotas](Self::and_quota) are matched by their order.
    ///
    /// Give keys [their own quotas](Self::set_key_quota) first, or they carry over no more than the
    /// common burst. No key is left out at the [cap](Self::max_keys): new ones then wait for room.
    pub fn restore(&self, saved: SavedKeys<K>, elapsed: Duration) {
        let now = self.clock.now();
        if let Some((overall, spent)) = self.overall.as_ref().zip(saved.overall.rate) {
            let spent = up_to_a_period(overall.throttle.read(now).0, spent);
            overall.throttle.restore(spent, elapsed, now);
        }
        for (key, saved) in saved.keys {
            let restore = |state: &mut KeyState, is_new: bool| {
                let mut each = [saved.rate]
                    .into_iter()
                    .chain(FURTHER.map(|name| saved.meter(name)));
                self.buckets.change(state, |gcra, bucket| {
                    if let Some(spent) = each.next().flatten() {
                        let spent = up_to_a_period(gcra, spent);
                        let own = (!is_new).then_some(bucket.full_at);
                        let own_tokens = own.map_or(0, |_| bucket.save(gcra, now).tokens);
                        let full_at = gcra.restore(own, now, spent, elapsed);
                        bucket.spend(gcra, now, full_at);
                        let excess =
                            gcra.excess_after_restore(full_at, now, own_tokens, spent, elapsed);
                        excess.inspect(|&excess| bucket.set_excess(excess));
                    }
                });
            };
            let mut guard = self.buckets.table.lock(&key);
            let Some(state) = guard.find(&key) else {
                let mut state = self.buckets.new_state(now);
                restore(&mut state, true);
                if self.has_memory(&state, now) {
                    guard.insert_beyond_cap(key, state);
                }
                continue;
            };
            restore(state, false);
            // A head whose key no longer has its tokens must leave the overall line.
            let line = state.line().cloned();
            drop(guard);
            wake_head(line);
        }
    }

    /// A key that starts empty has its tokens to remember.
    fn has_memory(&self, state: &KeyState, now: Duration) -> bool {
        !self.buckets.is_idle(state, now) || self.buckets.each(state).any(|it| it.0.starts_empty)
    }
}

/// A rate layer's first request raises a burst that was not stated to the period's tokens, and that comes
/// after a restore. So what such a bucket had spent is kept as a debt, and not cut to the paced burst.
fn up_to_a_period(gcra: Gcra, spent: Spent) -> Spent {
    if gcra.max_cost() == gcra.burst {
        return spent;
    }
    let debt = spent.tokens.saturating_sub(spent.burst.into());
    let most = debt.saturating_add(gcra.max_cost().into());
    Spent {
        tokens: spent.tokens.min(most),
        burst: spent.burst.min(gcra.burst),
        ..spent
    }
}
