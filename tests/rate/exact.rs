//! Random calls, compared with a bucket that keeps its level as an exact fraction.

use std::time::Duration;

use permit_pool::{KeyedRateLimiter, Quota, RateLimiter};

use crate::{Dial, support::many};

/// `level / period` tokens are in the bucket.
struct Exact {
    tokens: u128,
    period: u128,
    burst: u128,
    level: u128,
}

impl Exact {
    fn random(random: &mut fastrand::Rng) -> Self {
        // The last rate outgrows the atomic word within seconds.
        let tokens = random
            .choice([1, 3, 7, 50, 1000, 300_000_000, 4_294_967_291])
            .unwrap();
        let period = random
            .choice([1, 999, 1_000_000_000, 60_000_000_000, 3_600_000_000_007])
            .unwrap();
        let burst = random.u128(1..20);
        Self {
            tokens,
            period,
            burst,
            level: burst * period,
        }
    }

    fn quota(&self) -> Quota {
        Quota::new(self.tokens as u32, Duration::from_nanos(self.period as u64))
            .burst(self.burst as u32)
    }

    fn add(&mut self, amount: u128) {
        self.level = (self.level + amount).min(self.burst * self.period);
    }

    /// The error is the wait in nanoseconds.
    fn take(&mut self, cost: u128) -> Result<(), Option<u128>> {
        let need = cost * self.period;
        let wait =
            (cost <= self.burst).then(|| need.saturating_sub(self.level).div_ceil(self.tokens));
        self.level = self.level.checked_sub(need).ok_or(wait)?;
        Ok(())
    }
}

#[test]
fn every_answer_is_exact_and_every_span_keeps_the_bound() {
    for seed in 0..many(1000) as u64 {
        let (mut random, dial) = (fastrand::Rng::with_seed(seed), Dial::default());
        let mut exact = Exact::random(&mut random);
        let plain = RateLimiter::new(exact.quota(), &dial);
        let keyed = KeyedRateLimiter::<u8, _>::new(exact.quota(), &dial);
        let (has_refunds, mut passed) = (seed % 2 == 0, Vec::new());
        for _ in 0..if cfg!(miri) { 15 } else { 150 } {
            let one_token = exact.period.div_ceil(exact.tokens);
            let longest = if random.u8(..20) == 0 {
                1 << 50
            } else {
                3 * one_token
            };
            let idle = random.u128(..=longest) * u128::from(random.bool());
            dial.0.set(dial.0.get() + Duration::from_nanos(idle as u64));
            exact.add(idle * exact.tokens);

            let cost = random.u32(0..6);
            if has_refunds && random.u8(..8) == 0 {
                plain.refund(cost);
                keyed.refund(&0, cost);
                exact.add(u128::from(cost) * exact.period);
            } else {
                let expected = exact.take(cost.into());
                for answer in [plain.try_acquire(cost), keyed.try_acquire(&0, cost)] {
                    assert_eq!(
                        answer.map_err(|no| no.retry_after().map(|wait| wait.as_nanos())),
                        expected,
                        "seed {seed}"
                    );
                }
                passed.extend(expected.map(|()| (dial.0.get().as_nanos(), u128::from(cost))));
            }
            assert_eq!(
                [plain.available(), keyed.available(&0)],
                [(exact.level / exact.period) as u32; 2],
                "seed {seed}"
            );
        }
        for first in (0..passed.len()).filter(|_| !has_refunds) {
            let mut total = 0;
            for &(at, cost) in &passed[first..] {
                total += cost;
                assert!(
                    total * exact.period
                        <= exact.burst * exact.period + (at - passed[first].0) * exact.tokens
                );
            }
        }
    }
}

#[test]
fn a_new_quota_keeps_the_tokens_and_never_rounds_up() {
    for seed in 0..many(2000) as u64 {
        let (mut random, dial) = (fastrand::Rng::with_seed(seed), Dial::default());
        let (mut old, mut new) = (Exact::random(&mut random), Exact::random(&mut random));
        let limiter = RateLimiter::new(old.quota(), &dial);
        limiter.try_acquire(old.burst as u32).unwrap();
        let idle = random.u128(..=old.burst * old.period / old.tokens);
        dial.0.set(Duration::from_nanos(idle as u64));
        (old.level, new.level) = (idle * old.tokens, 0);
        new.add(old.level * new.period / old.period);

        limiter.set_quota(new.quota());
        assert_eq!(
            u128::from(limiter.available()),
            new.level / new.period,
            "seed {seed}"
        );
        let wait = limiter
            .try_acquire(new.burst as u32)
            .map_err(|no| no.retry_after().map(|wait| wait.as_nanos()));
        assert_eq!(wait, new.take(new.burst), "seed {seed}");
    }
}
