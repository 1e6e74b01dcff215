//! A check that also reads the key's bucket, under the same lock, for the `RateLimit` headers.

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
    /// [`try_acquire`](Self::try_acquire), with the key's quota, the tokens that it has left, and the
    /// time until it has one more. The outer error is for a key that has no bucket.
    #[inline]
    pub(crate) fn try_acquire_and_read(
        &self,
        key: &K,
        cost: u32,
    ) -> Result<(Result<(), Refusal>, Level), Refusal> {
        self.buckets.with(key, self.clock.now(), move |state, now| {
            Ok((self.check(state, cost, now), self.level(state, now)))
        })
    }

    #[inline]
    fn level(&self, state: &KeyState, now: Duration) -> Level {
        let (gcra, reserved) = (self.buckets.gcra(state), newcomer(state, 0, now).reserved);
        let remaining = gcra.available(state.full_at, now, reserved);
        let next = Ticks::from(remaining) + 1 + Ticks::from(reserved.min(u32::MAX.into()));
        let missing =
            state.full_at - gcra.ticks(now) - gcra.capacity() + next * Ticks::from(gcra.per_token);
        let next_token = match remaining == gcra.burst {
            true => Duration::ZERO,
            false => gcra.duration(missing.max(0)),
        };
        (gcra.quota(), remaining, next_token)
    }
}

type Level = (Quota, u32, Duration);
