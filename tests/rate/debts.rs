//! Charges into debt, compared with a bucket that keeps its level as an exact fraction.

use std::time::Duration;

use permit_pool::{
    KeyedRateLimiter, Quota, RateLimiter, Refusal,
    clock::{Clock, ManualClock},
};

use crate::{Dial, support::*};

/// `level / period` tokens are in the bucket, or owed.
#[derive(Clone, Copy)]
struct Exact {
    tokens: i128,
    period: i128,
    burst: i128,
    level: i128,
}

impl Exact {
    fn random(random: &mut fastrand::Rng) -> Self {
        let tokens = random
            .choice([1, 3, 7, 50, 1000, 300_000_000, 4_294_967_291])
            .unwrap();
        let period = random
            .choice([1, 999, 1_000_000_000, 60_000_000_000, 3_600_000_000_007])
            .unwrap();
        let burst = random.i128(1..20);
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

    fn add(&mut self, amount: i128) {
        self.level = (self.level + amount).min(self.burst * self.period);
    }

    /// Keeps the level, rounded down to the finest step in which the new quota's can move.
    fn change_to(&mut self, new: Self) {
        let (mut step, mut rest) = (new.period, new.tokens);
        while rest != 0 {
            (step, rest) = (rest, step % rest);
        }
        let level = (self.level * new.period).div_euclid(self.period * step) * step;
        *self = Self { level: 0, ..new };
        self.add(level);
    }

    /// As for a key: keeps what was spent, down to an empty bucket or the same debt.
    fn carry_to(&mut self, new: Self) {
        let gained = (new.burst - self.burst) * self.period;
        self.level = (self.level + gained).max(self.level.min(0));
        self.change_to(new);
    }

    /// The error is the wait, which is never if it is over 584 years.
    fn take(&mut self, cost: i128) -> Result<(), Option<Duration>> {
        let missing = cost * self.period - self.level;
        if cost > self.burst {
            return Err(None);
        } else if cost != 0 && missing > 0 {
            let nanos = (missing + self.tokens - 1) / self.tokens;
            return Err(u64::try_from(nanos).ok().map(Duration::from_nanos));
        }
        self.add(-cost * self.period);
        Ok(())
    }
}

#[test]
fn every_answer_is_exact_through_debts_refunds_restarts_and_new_quotas() {
    let mut steps_in_debt = 0;
    for seed in 0..many(1000) as u64 {
        let (mut random, dial) = (fastrand::Rng::with_seed(seed), Dial::default());
        let mut exact = Exact::random(&mut random);
        let mut plain = RateLimiter::new(exact.quota(), &dial);
        let keyed = KeyedRateLimiter::<u8, _>::new(exact.quota(), &dial);
        keyed.set_key_quota(0, exact.quota());
        let mut of_key = exact;
        for _ in 0..100 {
            let idle =
                random.i128(0..=5 * exact.period / exact.tokens + 1) * i128::from(random.bool());
            let (saved, elapsed) = (plain.save(), Duration::from_nanos(idle as u64));
            dial.0.set(dial.now() + elapsed);
            if random.u8(..8) == 0 {
                plain = RateLimiter::new(exact.quota(), &dial);
                plain.restore(saved, elapsed);
            }
            exact.add(idle * exact.tokens);
            of_key.add(idle * exact.tokens);
            let tokens = if random.u8(..60) == 0 {
                random.u32(..1 << 30)
            } else {
                random.u32(..12)
            };
            match random.u8(..10) {
                0 | 1 => {
                    plain.charge(tokens);
                    keyed.charge(&0, tokens).unwrap();
                    exact.add(-i128::from(tokens) * exact.period);
                    of_key.add(-i128::from(tokens) * exact.period);
                }
                2 => {
                    plain.refund(tokens);
                    keyed.refund(&0, tokens);
                    exact.add(i128::from(tokens) * exact.period);
                    of_key.add(i128::from(tokens) * exact.period);
                }
                3 => {
                    exact.change_to(Exact::random(&mut random));
                    of_key.carry_to(exact);
                    plain.set_quota(exact.quota());
                    keyed.set_key_quota(0, exact.quota());
                }
                _ => {
                    let answers = [plain.try_acquire(tokens), keyed.try_acquire(&0, tokens)];
                    let answers = answers.map(|answer| answer.map_err(|no| no.retry_after()));
                    let expected = [exact.take(tokens.into()), of_key.take(tokens.into())];
                    assert_eq!(answers, expected, "seed {seed}");
                }
            }
            let whole = [exact, of_key].map(|it| (it.level.max(0) / it.period) as u32);
            assert_eq!(
                [plain.available(), keyed.available(&0)],
                whole,
                "seed {seed}"
            );
            steps_in_debt += usize::from(exact.level < 0);
        }
    }
    assert!(steps_in_debt >= 10 * (many(1000) - 1), "{steps_in_debt}");
}

#[test]
fn a_debt_outlasts_a_change_of_quota_and_a_stale_time_adds_nothing_to_it() {
    for stale_by in [0, 50] {
        let (dial, quota) = (Dial(ms(50).into()), Quota::per_second(1000).burst(1000));
        let plain = RateLimiter::new(quota, &dial);
        let keyed = KeyedRateLimiter::<u8, _>::new(quota, &dial);
        plain.charge(1600);
        keyed.charge(&0, 1600).unwrap();
        dial.0.set(ms(50 - stale_by));
        plain.set_quota(Quota::per_second(100).burst(400));
        keyed.set_key_quota(0, Quota::per_second(100).burst(400));
        dial.0.set(ms(50));
        let answers = [plain.try_acquire(400), keyed.try_acquire(&0, 400)];
        assert_eq!(
            answers.map(|answer| answer.unwrap_err().retry_after()),
            [Some(ms(10_000)); 2]
        );
    }
}

#[test]
fn a_waiter_waits_for_a_debt_that_is_run_up_meanwhile() {
    let sim = Sim::default();
    let limiter = RateLimiter::new(Quota::per_second(10).starting_empty(), sim.clock());
    let waiter = Task::waiting(limiter.acquire(1));
    limiter.charge(5);
    sim.run(waiter.future).unwrap();
    assert_eq!(sim.millis(), 600);
}

#[test]
fn a_key_stays_until_its_debt_is_paid_and_a_new_one_at_the_cap_is_charged_nothing() {
    let clock = ManualClock::new();
    let clients = KeyedRateLimiter::<u8, _>::new(Quota::per_second(1), clock.clone())
        .overall(Quota::new(1, Duration::MAX).burst(100))
        .max_keys(1);
    clients.charge(&1, 60).unwrap();
    clock.advance(ms(59_999));
    assert!(matches!(
        clients.charge(&2, 5),
        Err(Refusal::TooManyKeys { .. })
    ));
    assert_eq!(clients.available_overall(), Some(40));
    clock.advance(ms(1));
    assert_eq!((clients.charge(&2, 5), clients.stored_keys()), (Ok(()), 1));
}
