//! Random calls on fixed windows, compared with a counter that steps from reset to reset.

use std::time::Duration;

use permit_pool::{KeyedRateLimiter, Quota, RateLimiter};

use crate::{Dial, support::many};

/// Times are in nanoseconds.
struct Counter {
    limit: u64,
    period: u64,
    now: u64,
    reset_at: Option<u64>,
    spent: u64,
}

impl Counter {
    fn advance(&mut self, by: u64) {
        self.now += by;
        while let Some(at) = self.reset_at.filter(|&at| at <= self.now) {
            self.reset_at = (self.spent > 0).then_some(at + self.period);
            self.spent = self.spent.saturating_sub(self.limit);
        }
    }

    fn charge(&mut self, tokens: u64) {
        self.spent += tokens;
        if tokens > 0 {
            self.reset_at.get_or_insert(self.now + self.period);
        }
    }

    fn ready_in(&self, cost: u64) -> Option<u64> {
        let (mut spent, mut wait) = (self.spent, 0);
        while cost > 0 && spent > 0 && spent + cost > self.limit {
            spent = spent.saturating_sub(self.limit);
            wait = match wait {
                0 => self.reset_at.unwrap() - self.now,
                _ => wait + self.period,
            };
        }
        (cost <= self.limit).then_some(wait)
    }

    fn refund(&mut self, tokens: u64, age: u64) {
        if (self.reset_at).is_some_and(|at| at - self.now + age <= self.period) {
            self.spent = self.spent.saturating_sub(tokens);
        }
    }

    fn move_reset(&mut self, wait: u64, remaining: Option<u64>) {
        let at = self.now + wait.min(self.period);
        let is_next = self.reset_at.is_some_and(|old| at > old + self.period / 2);
        if let Some(remaining) = remaining {
            if is_next {
                self.spent = self.spent.saturating_sub(self.limit);
            }
            self.spent = self.spent.max(self.limit.saturating_sub(remaining));
        }
        self.reset_at = Some(at);
        self.advance(0);
    }
}

#[test]
fn every_answer_is_the_counters() {
    let nanos = Duration::from_nanos;
    for seed in 0..many(1000) as u64 {
        let (mut random, dial) = (fastrand::Rng::with_seed(seed), Dial::default());
        // The larger products are beyond the atomic word.
        let limit = random.choice([1, 2, 7, 5000, 5_000_000, u32::MAX]).unwrap();
        let period = random
            .choice([1, 2, 999, 60_000_000_000, 86_400_000_000_000])
            .unwrap();
        let quota = Quota::fixed_window(limit, nanos(period));
        let mut plain = RateLimiter::new(quota, &dial);
        let mut keyed = KeyedRateLimiter::<u8, _>::new(quota, &dial);
        let mut counter = Counter {
            limit: limit.into(),
            period,
            now: 0,
            reset_at: None,
            spent: 0,
        };
        for _ in 0..if cfg!(miri) { 15 } else { 150 } {
            counter.advance(match random.u8(..12) {
                0 => random.u64(..=3 * period),
                1 => counter.reset_at.map_or(0, |at| at - counter.now),
                2..6 => random.u64(..=period / 3),
                _ => 0,
            });
            dial.0.set(nanos(counter.now));

            let most = random.choice([2, limit / 2, limit.saturating_add(1)]);
            let (tokens, time) = (random.u32(..=most.unwrap()), random.u64(..=period * 5 / 4));
            match random.u8(..12) {
                0 => {
                    plain.charge(tokens);
                    keyed.charge(&0, tokens).unwrap();
                    counter.charge(tokens.into());
                }
                1 => {
                    plain.refund_after(tokens, nanos(time));
                    keyed.refund_after(&0, tokens, nanos(time));
                    counter.refund(tokens.into(), time);
                }
                2 => {
                    let remaining = random.bool().then_some(tokens);
                    plain.move_reset(nanos(time), remaining);
                    keyed.move_reset(&0, nanos(time), remaining).unwrap();
                    counter.move_reset(time, remaining.map(u64::from));
                }
                3 => {
                    plain.set_quota(quota);
                    keyed.set_key_quota(0, quota);
                    keyed.remove_key_quota(&0);
                }
                4 => {
                    let saved = (plain.save(), keyed.save());
                    counter.advance(time);
                    dial.0.set(nanos(counter.now));
                    plain = RateLimiter::new(quota, &dial);
                    keyed = KeyedRateLimiter::new(quota, &dial);
                    plain.restore(saved.0, nanos(time));
                    keyed.restore(saved.1, nanos(time));
                }
                _ => {
                    let wait = counter.ready_in(tokens.into()).map(nanos);
                    let waits = [plain.ready_in(tokens), keyed.ready_in(&0, tokens)];
                    assert_eq!(waits, [wait; 2], "seed {seed}");
                    for answer in [plain.try_acquire(tokens), keyed.try_acquire(&0, tokens)] {
                        let told = answer.map_or_else(|no| no.retry_after(), |()| Some(nanos(0)));
                        assert_eq!(told, wait, "seed {seed}");
                    }
                    if wait == Some(Duration::ZERO) {
                        counter.charge(tokens.into());
                    }
                }
            }
            assert_eq!(
                [plain.available(), keyed.available(&0)].map(u64::from),
                [counter.limit.saturating_sub(counter.spent); 2],
                "seed {seed}"
            );
        }
        assert_eq!([plain.quota(), keyed.quota(&0)], [quota; 2]);
    }
}
