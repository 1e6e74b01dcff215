//! What a rate layer needs: bursts, and a check that reads the key's bucket for the headers.

use core::{
    hash::{BuildHasher, Hash},
    time::Duration,
};

use super::{KeyedRateLimiter, decide::newcomer, state::KeyState};
use crate::{
    clock::Clock,
    rate::{Quota, Refusal, Ticks},
};

impl<K: Hash + Eq + Clone, C: Clock, S: BuildHasher> KeyedRateLimiter<K, C, S> {
    /// From the first call on, a burst that was not stated is the period's tokens. That holds for the
    /// whole limiter, so that `available` and a change of quota see the bucket that requests meet.
    #[inline]
    pub(crate) fn stop_pacing(&self) {
        if self.buckets.unpaced.is_completed() {
            return;
        }
        // Read first, since a clock that panicked would poison the `Once`.
        let now = self.clock.now();
        self.buckets.unpaced.call_once(|| {
            if let Some(overall) = &self.overall {
                overall.throttle.stop_pacing(now);
            }
        });
    }

    /// [`try_acquire`](Self::try_acquire), with the key's quota, the tokens that it has left, and the
    /// time until it has one more. The outer error is for a key that has no bucket.
    #[inline]
    pub(crate) fn try_acquire_and_read(
        &self,
        key: &K,
        cost: u32,
    ) -> Result<(Result<(), Refusal>, BucketReading), Refusal> {
        self.watch_then(key, move |state, now| {
            Ok((self.check(state, cost, now), self.level(state, now)))
        })
    }

    #[inline]
    fn level(&self, state: &KeyState, now: Duration) -> BucketReading {
        let (gcra, reserved) = (self.buckets.gcra(state), newcomer(state, 0, now).reserved);
        let remaining = gcra.available(state.full_at, now, reserved);
        let next = Ticks::from(remaining) + 1 + Ticks::from(reserved.min(u32::MAX.into()));
        let missing =
            state.full_at - gcra.ticks(now) - gcra.capacity() + next * Ticks::from(gcra.per_token);
        let next_token = match remaining == gcra.burst {
            true => Duration::ZERO,
            false if gcra.is_fixed_window() => gcra
                .ready_in(state.full_at, now, 1, reserved + u64::from(remaining))
                .unwrap_or(Duration::MAX),
            false => gcra.duration(missing.max(0)),
        };
        (gcra.quota(), remaining, next_token)
    }
}

/// A quota, the tokens that are left, and the time until there is one more.
type BucketReading = (Quota, u32, Duration);
