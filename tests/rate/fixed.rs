//! Fixed windows, and what a key keeps when its quota changes.

use std::time::Duration;

use futures_util::{FutureExt, future::join_all};
use permit_pool::{KeyedRateLimiter, Pool, Quota, RateLimiter, clock::ManualClock};

use crate::{Dial, passes, support::*};

const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_secs(60);
const HOUR: Duration = Duration::from_secs(3600);
const DAY: Duration = Duration::from_secs(86_400);
const TEN: Quota = Quota::fixed_window(10, MINUTE);

#[test]
fn a_daily_cap_that_is_used_greedily_passes_the_cap() {
    let clock = ManualClock::new();
    let limiter = RateLimiter::new(Quota::fixed_window(50_000, DAY), clock.clone());
    clock.advance(5 * HOUR);
    let each_minute = (0..24 * 60).map(|_| {
        let passed = passes(|| limiter.try_acquire(1));
        clock.advance(MINUTE);
        passed
    });
    assert_eq!(each_minute.sum::<usize>(), 50_000);
    assert_eq!(limiter.available(), 50_000);
}

#[test]
fn waiters_pass_in_order_at_the_resets_and_newcomers_are_told_of_them() {
    let sim = &Sim::default();
    let limiter = &RateLimiter::new(TEN, sim.clock());
    let keyed = &KeyedRateLimiter::<u8, _>::new(TEN, sim.clock())
        .overall(Quota::fixed_window(12, 100 * SECOND));
    let plain = [6, 5, 5, 10, 1].map(|cost| async move {
        limiter.acquire(cost).await.unwrap();
        sim.millis() / 1000
    });
    assert_eq!(sim.run(join_all(plain)), [0, 60, 60, 120, 180]);

    let by_key = [(0, 10), (0, 4), (1, 2), (2, 9)].map(|(key, cost)| async move {
        keyed.acquire(&key, cost).await.unwrap();
        sim.millis() / 1000 - 180
    });
    assert_eq!(sim.run(join_all(by_key)), [0, 200, 0, 100]);

    let limiter = RateLimiter::new(TEN, sim.clock());
    limiter.try_acquire(10).unwrap();
    let mut waiter = Task::new(Box::pin(limiter.acquire(10)));
    assert!(waiter.poll().is_pending());
    assert_eq!(limiter.ready_in(1), Some(2 * MINUTE));
    limiter.move_reset(Duration::ZERO, None);
    assert!(waiter.is_woken());
    assert_eq!(waiter.settle(), Some(Ok(())));
}

#[test]
fn one_that_starts_empty_waits_a_period_from_its_first_use() {
    let clock = ManualClock::new();
    let limiter = RateLimiter::new(TEN.starting_empty(), clock.clone());
    clock.advance(7 * SECOND);
    assert_eq!(limiter.ready_in(1), Some(MINUTE));
}

#[test]
fn a_stale_time_neither_gains_nor_loses_a_window() {
    let dial = Dial::default();
    let limiter = RateLimiter::new(TEN, &dial);
    limiter.try_acquire(1).unwrap();
    dial.0.set(MINUTE);
    limiter.try_acquire(3).unwrap();
    dial.0.set(MINUTE - ms(1));
    assert_eq!(limiter.ready_in(1), Some(ms(1)));
    limiter.set_quota(Quota::fixed_window(20, MINUTE));
    dial.0.set(MINUTE);
    assert_eq!(
        (limiter.available(), limiter.ready_in(18)),
        (17, Some(MINUTE))
    );
}

#[test]
fn a_new_limit_holds_in_the_window_that_is_open() {
    for (spent, limit, left, wait) in [
        (10, 25, 15, 0),
        (13, 25, 12, 0),
        (4, 6, 2, 0),
        (4, 1, 0, 40),
        (11, 1, 0, 100),
    ] {
        let clock = ManualClock::new();
        let limiter = RateLimiter::new(TEN, clock.clone());
        limiter.charge(spent);
        clock.advance(20 * SECOND);
        limiter.set_quota(Quota::fixed_window(limit, MINUTE));
        assert_eq!(
            (limiter.available(), limiter.ready_in(1)),
            (left, Some(wait * SECOND)),
            "{spent} spent, then {limit}"
        );
    }
}

/// Runs `test` on each holder of a bucket of `TEN`. It is handed the clock, a call that sets the limit,
/// and one that takes up to so many tokens and counts them.
fn on_every_holder(test: impl Fn(&ManualClock, &dyn Fn(u32), &dyn Fn(usize) -> usize)) {
    let run = |clock: &ManualClock, set: &dyn Fn(Quota), take: &dyn Fn() -> bool| {
        let set_limit = |limit| set(Quota::fixed_window(limit, MINUTE));
        test(clock, &set_limit, &|most| {
            (0..most).filter(|_| take()).count()
        });
    };
    let clock = ManualClock::new();
    let plain = RateLimiter::new(TEN, clock.clone());
    run(&clock, &|it| plain.set_quota(it), &|| {
        plain.try_acquire(1).is_ok()
    });

    let keyed = KeyedRateLimiter::<u8, _>::new(TEN, clock.clone());
    let take = |key| keyed.try_acquire(&key, 1).is_ok();
    run(&clock, &|it| keyed.set_key_quota(0, it), &|| take(0));
    // Each use sweeps a little.
    let after_a_sweep = |quota| {
        (0..10_000).for_each(|_| keyed.try_acquire(&1, 0).unwrap());
        keyed.set_quota(quota);
    };
    run(&clock, &after_a_sweep, &|| take(1));

    let pool = Pool::builder(1).clock(clock.clone()).rate(TEN).build();
    run(&clock, &|it| pool.set_rate(it), &|| {
        pool.spawn_limited(async {}).now_or_never().is_some()
    });
}

#[test]
fn a_limit_that_is_lowered_and_raised_forgets_nothing() {
    on_every_holder(|clock, set_limit, take| {
        assert_eq!(take(8), 8);
        for (limit, left) in [(2, 0), (1, 0), (5, 0), (10, 2), (3, 0), (14, 4)] {
            clock.advance(SECOND);
            set_limit(limit);
            assert_eq!(take(99), left, "at {limit}");
        }
    });
}

#[test]
fn what_a_lowered_limit_had_no_room_for_ends_with_its_window() {
    on_every_holder(|clock, set_limit, take| {
        assert_eq!(take(8), 8);
        set_limit(2);
        clock.advance(MINUTE);
        assert_eq!(take(99), 2);
        set_limit(10);
        assert_eq!(take(99), 8);
    });
}

#[test]
fn a_lowered_limit_keeps_a_debt_and_follows_a_moved_reset() {
    let limiter = RateLimiter::new(TEN, ManualClock::new());
    limiter.charge(13);
    limiter.set_quota(Quota::fixed_window(2, MINUTE));
    limiter.move_reset(50 * SECOND, None);
    limiter.set_quota(Quota::fixed_window(6, MINUTE));
    limiter.set_quota(Quota::fixed_window(20, MINUTE));
    assert_eq!(limiter.available(), 7);
}

#[test]
fn a_lowered_limit_forgets_nothing_when_its_reset_comes_much_sooner() {
    let limiter = RateLimiter::new(TEN, ManualClock::new());
    limiter.try_acquire(8).unwrap();
    limiter.set_quota(Quota::fixed_window(2, MINUTE));
    limiter.move_reset(20 * SECOND, None);
    limiter.set_quota(TEN);
    assert_eq!(limiter.available(), 2);
}

#[test]
fn a_restart_under_a_lowered_limit_forgets_nothing() {
    const TWO: Quota = Quota::fixed_window(2, MINUTE);
    for (saved_under, restored_under) in [(TWO, TEN), (TEN, TWO), (TWO, TWO)] {
        for (elapsed, left) in [(SECOND, 2), (MINUTE, 10)] {
            let [old, new] =
                [TEN, restored_under].map(|it| RateLimiter::new(it, ManualClock::new()));
            old.try_acquire(8).unwrap();
            old.set_quota(saved_under);
            new.restore(old.save(), elapsed);
            new.set_quota(TEN);
            assert_eq!(new.available(), left);

            let [old, new] = [TEN, restored_under]
                .map(|it| KeyedRateLimiter::<u8, _>::new(it, ManualClock::new()));
            old.try_acquire(&0, 8).unwrap();
            old.set_quota(saved_under);
            new.restore(old.save(), elapsed);
            new.set_quota(TEN);
            assert_eq!(new.available(&0), left);
        }
    }
}

#[test]
fn a_key_that_is_reset_forgets_what_a_lowered_limit_had_no_room_for() {
    let keyed = KeyedRateLimiter::<u8, _>::new(TEN, ManualClock::new());
    keyed.try_acquire(&0, 8).unwrap();
    keyed.set_quota(Quota::fixed_window(2, MINUTE));
    keyed.reset(&0);
    keyed.try_acquire(&0, 1).unwrap();
    keyed.set_quota(TEN);
    assert_eq!(keyed.available(&0), 9);
}

#[test]
fn tokens_carry_over_between_a_window_and_a_bucket() {
    let clock = ManualClock::new();
    let limiter = RateLimiter::new(Quota::per_second(1).burst(10), clock.clone());
    limiter.try_acquire(7).unwrap();
    clock.advance(ms(1500));
    limiter.set_quota(TEN);
    assert_eq!(
        (limiter.available(), limiter.ready_in(5)),
        (4, Some(MINUTE))
    );
    limiter.charge(6);
    limiter.set_quota(Quota::per_second(1).burst(10));
    assert_eq!(limiter.ready_in(1), Some(3 * SECOND));
}

#[test]
fn the_extremes_do_not_overflow() {
    let (dial, longest) = (Dial::default(), Duration::from_nanos(u64::MAX));
    for (limit, period) in [(1, longest), (u32::MAX, longest), (u32::MAX, ms(1))] {
        dial.0.set(Duration::MAX);
        let limiter = RateLimiter::new(Quota::fixed_window(limit, period), &dial);
        limiter.try_acquire(limit).unwrap();
        assert_eq!(limiter.ready_in(1), Some(period));
        limiter.charge(u32::MAX);
        limiter.move_reset(Duration::MAX, Some(u32::MAX));
        dial.0.set(Duration::ZERO);
        limiter.charge(1);
        limiter.set_quota(Quota::fixed_window(1, longest));
        assert_eq!(limiter.ready_in(1), None);
    }
    let never = Quota::fixed_window(3, Duration::MAX);
    assert_eq!(never, Quota::new(3, Duration::MAX).burst(3));
}

#[test]
fn it_is_read_and_printed_as_text() {
    let hourly = Quota::fixed_window(5000, HOUR);
    for text in [
        "5000/hour, fixed window",
        "5,000 requests per hour (Fixed-Window)",
        "5000/h fixed_window, burst 5000",
    ] {
        assert_eq!(text.parse(), Ok(hourly), "{text}");
    }
    let text = hourly.starting_empty().to_string();
    assert_eq!(text, "5000/h, fixed window, starting empty");
    assert_eq!(text.parse(), Ok(hourly.starting_empty()));
    for (text, cause) in [
        ("5/s, fixed window, burst 2", "which is its limit"),
        ("5/s, fixed window, in any window", "it has both"),
        ("2.5/s, fixed window", "whole number"),
        ("5000000000/s, fixed window", "whole number"),
    ] {
        let error = text.parse::<Quota>().unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn an_upgrade_takes_effect_at_once() {
    let bucket = |tokens| Quota::new(tokens, DAY).burst(tokens);
    for daily in [bucket, |tokens| Quota::fixed_window(tokens, DAY)] {
        let keyed = KeyedRateLimiter::<u8, _>::new(daily(50_000), ManualClock::new());
        keyed.try_acquire(&0, 1).unwrap();
        keyed.set_key_quota(0, daily(5_000_000));
        assert_eq!(keyed.available(&0), 4_999_999);
    }
}

#[test]
fn a_downgrade_stops_at_an_empty_bucket_and_keeps_a_debt_and_a_reset() {
    let clock = ManualClock::new();
    let keyed = KeyedRateLimiter::<u8, _>::new(Quota::fixed_window(100, MINUTE), clock.clone());
    for (key, spent) in [(0, 4), (1, 50), (2, 103)] {
        keyed.charge(&key, spent).unwrap();
    }
    clock.advance(20 * SECOND);
    let keys = [0, 1, 2];
    keys.iter().for_each(|&key| keyed.set_key_quota(key, TEN));
    assert_eq!(keys.map(|key| keyed.available(&key)), [6, 0, 0]);
    clock.advance(40 * SECOND);
    assert_eq!(keys.map(|key| keyed.available(&key)), [10, 10, 7]);
}

#[test]
fn a_key_that_is_slowed_still_owes_the_rest_of_its_last_token() {
    let clock = ManualClock::new();
    let keyed = KeyedRateLimiter::<u8, _>::new(Quota::per_second(1), clock.clone());
    keyed.try_acquire(&0, 1).unwrap();
    clock.advance(ms(300));
    keyed.set_key_quota(0, Quota::new(1, 10 * SECOND));
    assert_eq!(keyed.ready_in(&0, 1), Some(7 * SECOND));
}

#[test]
fn a_key_is_swept_only_once_its_windows_have_closed() {
    let clock = ManualClock::new();
    let keyed = KeyedRateLimiter::<u8, _>::new(TEN, clock.clone()).max_keys(1);
    keyed.try_acquire(&0, 1).unwrap();
    clock.advance(2 * MINUTE - ms(1));
    assert!(keyed.try_acquire(&1, 1).is_err());
    clock.advance(ms(1));
    keyed.try_acquire(&1, 1).unwrap();
}

#[test]
fn ready_in_tells_the_longer_wait_and_takes_nothing() {
    let keyed = KeyedRateLimiter::<u8, _>::new(Quota::per_second(1).burst(8), ManualClock::new())
        .overall(TEN);
    keyed.try_acquire(&0, 8).unwrap();
    let waits = [(0, 2), (0, 3), (1, 2), (1, 9)].map(|(key, cost)| keyed.ready_in(&key, cost));
    assert_eq!(waits, [Some(2 * SECOND), Some(MINUTE), Some(ms(0)), None]);
    assert_eq!((keyed.available(&1), keyed.stored_keys()), (2, 1));
}
