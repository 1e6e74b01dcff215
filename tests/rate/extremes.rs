//! Extreme quotas, arguments and clocks. Every call must return.

use std::{
    cell::Cell,
    future::{Ready, ready},
    sync::mpsc,
    thread,
    time::Duration,
};

use permit_pool::{
    KeyedRateLimiter, Quota, RateLimiter, Refusal,
    clock::{Clock, Timer},
};

use crate::{Dial, support::*};

/// Fails, where a loop that never ends would hang the test run.
fn must_return(test: fn()) {
    let (running, ended) = mpsc::channel::<()>();
    let thread = thread::spawn(move || {
        let _running = running;
        test();
    });
    let patience = Duration::from_secs(if cfg!(miri) { 3600 } else { 120 });
    assert_eq!(
        ended.recv_timeout(patience),
        Err(mpsc::RecvTimeoutError::Disconnected)
    );
    thread.join().unwrap();
}

fn random_count(random: &mut fastrand::Rng) -> u32 {
    let any = random.u32(..) >> random.u32(..32);
    random
        .choice([1, 2, 1000, 999_999_937, u32::MAX, any, any])
        .unwrap()
}

fn random_duration(random: &mut fastrand::Rng) -> Duration {
    let any = random.u64(..) >> random.u32(..64);
    let nanos = [1, u64::MAX, any].map(Duration::from_nanos);
    let others = [
        ms(5000),
        ms(60_000),
        ms(any),
        Duration::new(any, 7),
        Duration::MAX,
    ];
    random.choice([&nanos[..], &others].concat()).unwrap()
}

pub fn random_quota(random: &mut fastrand::Rng) -> Quota {
    let (tokens, burst) = (random_count(random).max(1), random_count(random).max(1));
    let period = random_duration(random).max(Duration::from_nanos(1));
    let quota = match Quota::try_in_any_window(tokens, period, burst) {
        Ok(window) if random.bool() => window,
        _ if random.u8(..4) == 0 => Quota::new(tokens, period),
        _ => Quota::new(tokens, period).burst(burst),
    };
    if random.u8(..4) == 0 {
        quota.starting_empty()
    } else {
        quota
    }
}

#[test]
fn a_vast_refund_after_the_clock_has_stepped_back_fills_the_bucket() {
    must_return(|| {
        let dial = Dial(ms(10_000).into());
        let limiter = RateLimiter::new(Quota::per_minute(999_999_937).burst(1000), &dial);
        limiter.try_acquire(1).unwrap();
        dial.0.set(ms(5000));
        limiter.refund(u32::MAX);
        assert_eq!(limiter.available(), 1000);
    });
}

#[test]
fn any_calls_at_any_times_return_and_move_the_level_the_right_way() {
    must_return(|| (0..many(1500) as u64).for_each(random_calls));
}

fn random_calls(seed: u64) {
    let (random, dial) = (&mut fastrand::Rng::with_seed(seed), Dial::default());
    let mut quota = random_quota(random);
    let plain = RateLimiter::new(quota, &dial);
    let keyed = KeyedRateLimiter::<u8, _>::new(random_quota(random), &dial)
        .overall(random_quota(random))
        .max_keys(2);
    for _ in 0..100 {
        let step = random_duration(random);
        match random.u8(..8) {
            0 => dial.0.set(dial.now().saturating_add(step)),
            1 => dial.0.set(dial.now().saturating_sub(step)),
            2 => dial.0.set(step),
            _ => {}
        }
        let (tokens, key) = (random_count(random), random.u8(..3));
        let levels = || [plain.available(), keyed.available_overall().unwrap()];
        let before = levels();
        match random.u8(..6) {
            0 => {
                plain.refund(tokens);
                keyed.refund(&key, tokens);
                assert!(
                    levels()[0] >= before[0] && levels()[1] >= before[1],
                    "seed {seed}"
                );
            }
            1 => {
                plain.charge(tokens);
                let charged = keyed.charge(&key, tokens).map_or(0, |()| tokens);
                assert!(
                    levels()[0] <= before[0].saturating_sub(tokens),
                    "seed {seed}"
                );
                assert!(
                    levels()[1] <= before[1].saturating_sub(charged),
                    "seed {seed}"
                );
            }
            2 => {
                quota = random_quota(random);
                plain.set_quota(quota);
                keyed.set_key_quota(key, quota);
                assert!(levels()[0] <= before[0], "seed {seed}");
                assert_eq!(keyed.quota(&key), plain.quota(), "seed {seed}");
            }
            3 => keyed.remove_key_quota(&key),
            _ => {
                let quotas = [Some(keyed.quota(&key)), keyed.overall_quota()];
                let is_enough = |quota: Quota, level| {
                    tokens <= quota.max_cost() && tokens.min(quota.burst_size()) <= level
                };
                // `available` is the lesser level, so it tells nothing of a cost on credit.
                let is_on_credit = quotas
                    .iter()
                    .flatten()
                    .any(|quota| tokens > quota.burst_size() && tokens <= quota.max_cost());
                let is_there = tokens <= keyed.available(&key);
                match keyed.try_acquire(&key, tokens) {
                    Err(Refusal::TooManyKeys { .. }) => {}
                    // Such a key may leave in this very call, and it comes back empty.
                    Err(_) if keyed.quota(&key).starts_empty() => {}
                    Ok(()) if is_on_credit => assert_eq!(keyed.available(&key), 0, "seed {seed}"),
                    answer => assert_eq!(answer.is_ok(), is_there, "seed {seed}"),
                }
                let answer = plain.try_acquire(tokens);
                assert_eq!(answer.is_ok(), is_enough(quota, before[0]), "seed {seed}");
                let wait = answer.err().and_then(|refusal| refusal.retry_after());
                if let Some(then) = wait.and_then(|wait| dial.now().checked_add(wait)) {
                    dial.0.set(then);
                    assert_eq!(plain.try_acquire(tokens), Ok(()), "seed {seed}");
                }
            }
        }
        assert!(plain.available() <= quota.burst_size(), "seed {seed}");
        if quota.period() <= Duration::from_nanos(u64::MAX) {
            assert_eq!(plain.quota(), quota, "seed {seed}");
        }
    }
}

/// It swings between two times. Its sleeps end at once.
#[derive(Default)]
struct Erratic {
    /// Bit `n % 6` says whether reading `n` is the later time.
    pattern: u32,
    readings: Cell<u32>,
}

impl Clock for Erratic {
    fn now(&self) -> Duration {
        let count = self.readings.replace(self.readings.get() + 1);
        assert!(count < 50, "one poll goes on and on");
        ms(5000) * (self.pattern >> (count % 6) & 1)
    }
}

impl Timer for Erratic {
    type Sleep = Ready<()>;

    fn sleep_until(&self, _: Duration) -> Ready<()> {
        ready(())
    }
}

#[test]
fn a_poll_passes_or_yields_however_the_clock_swings() {
    for pattern in 0..1 << 6 {
        let clock = Erratic {
            pattern,
            ..Erratic::default()
        };
        let limiter = RateLimiter::new(Quota::per_second(1).starting_empty(), &clock);
        let mut waiter = Task::new(limiter.acquire(1));
        assert!(
            waiter.poll().is_ready() || waiter.is_woken(),
            "{pattern:06b}"
        );
    }
}
