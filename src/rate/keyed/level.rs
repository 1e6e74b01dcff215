//! What a rate layer needs: bursts, and a check that reads the key's bucket for the headers.

use core::{
    cmp::Reverse,
    hash::{BuildHasher, Hash},
    time::Duration,
};
use std::vec::Vec;

use super::{
    KeyedRateLimiter,
    decide::{lasts, newcomer},
    state::KeyState,
};
use crate::{
    clock::Clock,
    rate::{Gcra, Quota, Refusal, Ticks},
};

/// The buckets of one key. The first is apart, so that a key with one quota allocates nothing.
#[derive(Debug)]
pub(crate) struct Levels {
    pub(crate) first: BucketLevel,
    pub(crate) others: Vec<BucketLevel>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct BucketLevel {
    pub(crate) quota: Quota,
    pub(crate) remaining: u32,
    /// How long until it has one more.
    pub(crate) next_token: Duration,
}

impl Levels {
    #[inline]
    pub(crate) fn of(first: BucketLevel) -> Self {
        let others = Vec::new();
        Self { first, others }
    }
}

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

    /// [`try_acquire`](Self::try_acquire), with the level of each of the key's buckets. After a refusal,
    /// the first is of the one that refuses longest. The outer error is for a key that has no bucket.
    #[inline]
    pub(crate) fn try_acquire_and_read(
        &self,
        key: &K,
        cost: u32,
    ) -> Result<(Result<(), Refusal>, Levels), Refusal> {
        let result = self.watch_then(key, move |state, now| {
            let answer = self.check(state, cost, now);
            Ok((
                answer,
                self.read(state, now, answer.is_err().then_some(cost)),
            ))
        });
        match result {
            Err(_) if cost == 0 => {
                let read = |state: &KeyState, now| self.read(state, now, None);
                Ok((Ok(()), self.buckets.peek(key, self.clock.now(), read)))
            }
            result => result,
        }
    }

    #[inline]
    fn read(&self, state: &KeyState, now: Duration, refused_cost: Option<u32>) -> Levels {
        let reserved = newcomer(state, 0, now).reserved;
        let read = |(gcra, full_at)| level(gcra, full_at, now, reserved);
        if state.others().is_empty() {
            return Levels::of(read((self.buckets.gcra(state), state.full_at)));
        }
        let mut buckets = Vec::from_iter(self.buckets.each(state));
        if let Some(request) = refused_cost.map(|cost| newcomer(state, cost, now)) {
            buckets.sort_by_key(|&(gcra, full_at)| {
                Reverse(gcra.take(full_at, request).err().map(|it| lasts(&it)))
            });
        }
        Levels {
            first: read(buckets.remove(0)),
            others: buckets.into_iter().map(read).collect(),
        }
    }
}

#[inline]
fn level(gcra: Gcra, full_at: Ticks, now: Duration, reserved: u64) -> BucketLevel {
    let remaining = gcra.available(full_at, now, reserved);
    let next = Ticks::from(remaining) + 1 + Ticks::from(reserved.min(u32::MAX.into()));
    let missing = full_at - gcra.ticks(now) - gcra.capacity() + next * Ticks::from(gcra.per_token);
    let next_token = match remaining == gcra.burst {
        true => Duration::ZERO,
        false if gcra.is_fixed_window() => gcra
            .ready_in(full_at, now, 1, reserved + u64::from(remaining))
            .unwrap_or(Duration::MAX),
        false => gcra.duration(missing.max(0)),
    };
    BucketLevel {
        quota: gcra.quota(),
        remaining,
        next_token,
    }
}
