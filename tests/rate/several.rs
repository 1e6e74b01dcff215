//! Several quotas for each key, quotas that change for all keys, and resets.

use std::time::Duration;

use permit_pool::{
    KeyedRateLimiter, Quota, Refusal,
    clock::{Clock, ManualClock},
};

use crate::{
    passes,
    support::{Sim, Task, ms, now},
};

const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_secs(60);
const DAY: Duration = Duration::from_secs(86_400);

type Limiter = KeyedRateLimiter<u32, ManualClock>;

fn limiter(clock: &ManualClock, quotas: &[Quota]) -> Limiter {
    let first = Limiter::new(quotas[0], clock.clone());
    quotas[1..].iter().copied().fold(first, Limiter::and_quota)
}

fn plan(each_minute: u32, each_day: u32) -> [Quota; 2] {
    [
        Quota::fixed_window(each_minute, MINUTE),
        Quota::fixed_window(each_day, DAY),
    ]
}

#[test]
fn a_refusal_costs_nothing_and_tells_the_longest_wait() {
    let clock = ManualClock::new();
    let (limiter, mut passed) = (limiter(&clock, &plan(3, 30)), 0);
    for _ in 0..3600 {
        match limiter.try_acquire(&0, 1) {
            Ok(()) => passed += 1,
            Err(refusal) if passed == 30 => {
                assert_eq!(refusal.retry_after(), Some(DAY - clock.now()))
            }
            Err(refusal) => assert!(refusal.retry_after() <= Some(MINUTE)),
        }
        clock.advance(SECOND);
    }
    assert_eq!(passed, 30);
}

/// Several quotas are separate limiters that are all asked before any is charged, and a new quota for
/// all keys is the same as one for each.
#[test]
fn it_agrees_with_a_limiter_for_each_quota() {
    for seed in 0..300 {
        let mut random = fastrand::Rng::with_seed(seed);
        let draw = |random: &mut fastrand::Rng| {
            let (tokens, period) = (random.u32(2..20), ms(random.u64(1..5_000)));
            match random.u8(..4) {
                0 => Quota::fixed_window(tokens, period),
                1 => Quota::in_any_window(tokens, period, tokens / 2),
                2 => Quota::new(tokens, period),
                _ => Quota::new(tokens, period).burst(random.u32(1..20)),
            }
        };
        let (clock, count) = (ManualClock::new(), random.usize(1..=5));
        let quotas = Vec::from_iter((0..count).map(|_| draw(&mut random)));
        let subject = limiter(&clock, &quotas);
        let mut parts = Vec::from_iter(quotas.iter().map(|&quota| limiter(&clock, &[quota])));
        for step in 0..200 {
            let (key, cost) = (random.u32(..3), random.u32(..6));
            let waits: Option<Vec<_>> = parts.iter().map(|it| it.ready_in(&key, cost)).collect();
            let wait = waits.and_then(|waits| waits.into_iter().max());
            let available = parts.iter().map(|it| it.available(&key)).min().unwrap();
            let found = (subject.ready_in(&key, cost), subject.available(&key));
            assert_eq!(found, (wait, available), "seed {seed}, step {step}");
            match random.u8(..20) {
                0 => parts
                    .iter()
                    .chain([&subject])
                    .for_each(|it| it.charge(&key, cost).unwrap()),
                1 => parts
                    .iter()
                    .chain([&subject])
                    .for_each(|it| it.refund_after(&key, cost, ms(9))),
                2 => parts.iter().chain([&subject]).for_each(|it| it.reset(&key)),
                3 => {
                    let quotas =
                        Vec::from_iter((0..random.usize(1..=count)).map(|_| draw(&mut random)));
                    subject.set_quotas(&quotas).unwrap();
                    for (part, quota) in parts.iter_mut().zip(quotas) {
                        part.set_quota(quota);
                    }
                }
                4..9 => clock.advance(ms(random.u64(..2_000))),
                _ => match subject.try_acquire(&key, cost) {
                    Ok(()) => parts
                        .iter()
                        .for_each(|it| it.try_acquire(&key, cost).unwrap()),
                    Err(refusal) => assert_eq!(refusal.retry_after(), wait, "seed {seed}"),
                },
            }
        }
    }
}

#[test]
fn waiters_and_the_overall_quota_are_held_to_all_of_them() {
    let sim = Sim::default();
    let limiter = limiter(&sim.0, &plan(2, 3)).overall(Quota::fixed_window(5, 9 * DAY));
    let times = [(); 4].map(|()| sim.run(limiter.acquire(&0, 1)).map(|()| sim.0.now()));
    assert_eq!(times, [Duration::ZERO, Duration::ZERO, MINUTE, DAY].map(Ok));
    assert!(limiter.try_acquire(&1, 2).is_err());
    assert_eq!(
        (limiter.available_overall(), limiter.stored_keys()),
        (Some(1), 1)
    );

    let limiter = self::limiter(&sim.0, &plan(9, 3)).overall(Quota::per_second(1).burst(4));
    assert!(matches!(
        now(limiter.acquire(&0, 4)),
        Err(Refusal::TooCostly { burst: 3, .. })
    ));
    limiter.try_acquire(&0, 3).unwrap();
    let _spent = Task::waiting(limiter.acquire(&0, 2));
    assert_eq!(
        limiter.try_acquire(&1, 1),
        Ok(()),
        "a key that is spent holds up no other"
    );
}

#[test]
fn a_key_stays_until_all_its_buckets_are_idle() {
    let clock = ManualClock::new();
    let limiter = limiter(&clock, &[Quota::per_second(1), Quota::new(1, DAY)]).max_keys(1);
    limiter.try_acquire(&0, 1).unwrap();
    assert_eq!(
        limiter.try_acquire(&1, 1).unwrap_err().retry_after(),
        Some(DAY)
    );
    clock.advance(DAY - SECOND);
    assert!(matches!(
        limiter.try_acquire(&1, 1),
        Err(Refusal::TooManyKeys { .. })
    ));
    clock.advance(SECOND);
    assert_eq!(
        (limiter.try_acquire(&1, 1), limiter.stored_keys()),
        (Ok(()), 1)
    );
}

#[test]
fn a_tier_has_its_own_quotas_through_a_change_of_the_common_ones() {
    let clock = ManualClock::new();
    let limiter = Limiter::new(plan(5, 8)[0], clock.clone());
    limiter.set_key_quota(1, plan(50, 8)[0]);
    let limiter = limiter.and_quota(plan(5, 8)[1]);
    limiter.set_key_quotas(2, &plan(50, 40)).unwrap();
    let available = || [0, 1, 2].map(|key| limiter.available(&key));
    (0..3).for_each(|key| limiter.try_acquire(&key, 2).unwrap());
    assert_eq!(available(), [3, 6, 38]);
    limiter.set_quotas(&plan(10, 20)).unwrap();
    assert_eq!(available(), [8, 18, 38]);
    limiter.reset(&2);
    limiter.remove_key_quota(&1);
    assert_eq!(available(), [8, 8, 40]);

    let error = limiter.set_quotas(&[plan(1, 1)[0]; 3]).unwrap_err();
    assert_eq!(
        error.to_string(),
        "a key's number of quotas must be from 1 to 2, but is 3"
    );
    assert!(limiter.set_key_quotas(0, &[]).is_err());
    assert_eq!(available(), [8, 8, 40]);
}

#[test]
fn a_new_quota_or_a_reset_wakes_waiters_and_the_kind_of_quota_can_change() {
    let clock = ManualClock::new();
    let limiter = limiter(&clock, &[Quota::per_hour(1).burst(1)]);
    let mut waiters = [&0, &1].map(|key| {
        limiter.try_acquire(key, 1).unwrap();
        Task::waiting(limiter.acquire(key, 1))
    });
    limiter.reset(&0);
    assert_eq!(waiters[0].finish(), Ok(()));
    limiter.set_quota(Quota::fixed_window(5, MINUTE));
    assert_eq!(waiters[1].finish(), Ok(()));
    let pass = || [0, 1, 2].map(|key| passes(|| limiter.try_acquire(&key, 1)));
    assert_eq!(pass(), [4, 3, 5]);
    clock.advance(MINUTE - SECOND);
    assert_eq!(pass(), [0; 3]);
    clock.advance(SECOND);
    assert_eq!(pass(), [5; 3]);
}

#[test]
fn a_change_that_races_with_checks_gives_no_token_and_loses_none() {
    let quotas = [
        Quota::per_hour(7).burst(2_000),
        Quota::fixed_window(2_000, DAY),
    ];
    let limiter = limiter(&ManualClock::new(), &quotas[..1]);
    std::thread::scope(|scope| {
        let checks = scope.spawn(|| [0, 1, 2].map(|key| passes(|| limiter.try_acquire(&key, 1))));
        for quota in quotas
            .into_iter()
            .cycle()
            .take_while(|_| !checks.is_finished())
            .take(5_000)
        {
            limiter.set_quota(quota);
        }
        assert_eq!(checks.join().unwrap(), [2_000; 3]);
    });
}

#[test]
fn every_quota_is_saved_and_restored() {
    let quotas = [1, 2, 3, 4, 5].map(|n| Quota::fixed_window(100 - 10 * n, n * MINUTE));
    let (clock, later) = (ManualClock::new(), ManualClock::new());
    let (before, after) = (limiter(&clock, &quotas), limiter(&later, &quotas));
    before.try_acquire(&0, 50).unwrap();
    clock.advance(2 * MINUTE);
    after.restore(before.save(), SECOND);
    assert_eq!(after.ready_in(&0, 1), Some(3 * MINUTE - SECOND));
    after
        .set_quotas(&[&quotas[..4], &[Quota::fixed_window(999, 5 * MINUTE)]].concat())
        .unwrap();
    assert_eq!(after.available(&0), 10);
}

#[test]
fn a_call_that_costs_nothing_passes_at_the_cap_and_stores_no_key() {
    let limiter = limiter(&ManualClock::new(), &plan(3, 30)).max_keys(1);
    assert_eq!(
        (limiter.try_acquire(&0, 0), limiter.stored_keys()),
        (Ok(()), 0)
    );
    limiter.try_acquire(&0, 1).unwrap();
    assert_eq!(
        [limiter.try_acquire(&1, 0), now(limiter.acquire(&1, 0))],
        [Ok(()); 2]
    );
    assert_eq!(limiter.stored_keys(), 1);
}
