//! Quotas that hold in every window, and the parts of a quota.

use std::{cell::RefCell, time::Duration};

use permit_pool::{
    KeyedRateLimiter, Quota, RateLimiter,
    clock::{Clock, ManualClock},
};

use crate::{passes, support::*};

const HOUR: Duration = ms(3_600_000);

/// The fewest passes in a whole window, without its ends, and the most in any, with them.
fn extremes(passed_at: &[Duration], window: Duration) -> (usize, usize) {
    let until = |end| passed_at.partition_point(|&at| at <= end);
    let before = |end| passed_at.partition_point(|&at| at < end);
    let starts = passed_at
        .iter()
        .filter(|&&start| start + window <= *passed_at.last().unwrap());
    let counts = starts.map(|&start| {
        (
            until(start + window) - until(start),
            until(start + window) - before(start),
        )
    });
    counts.fold((usize::MAX, 0), |(fewest, most), count| {
        (fewest.min(count.0), most.max(count.1))
    })
}

#[test]
#[cfg_attr(miri, ignore = "too slow")]
fn ten_greedy_hours_have_no_hour_above_the_limit_and_none_below_the_rate() {
    let clock = ManualClock::new();
    let limiter = RateLimiter::new(Quota::in_any_window(36_000, HOUR, 2_800), clock.clone());
    let mut passed_at = Vec::new();
    while clock.now() <= 10 * HOUR {
        match limiter.try_acquire(1) {
            Ok(()) => passed_at.push(clock.now()),
            Err(refusal) => clock.advance(refusal.retry_after().unwrap()),
        }
    }
    assert_eq!(extremes(&passed_at, HOUR), (33_200, 36_000));
}

#[test]
#[cfg_attr(miri, ignore = "too slow")]
fn waiters_that_are_woken_late_do_not_overfill_a_window() {
    let (clock, passed_at) = (ManualClock::new(), RefCell::new(Vec::new()));
    let limiter = RateLimiter::new(Quota::in_any_window(1100, ms(100), 100), clock.clone());
    let mut greedy = Task::waiting(async {
        while limiter.acquire(1).await.is_ok() {
            passed_at.borrow_mut().push(clock.now());
        }
    });
    for tick in 0..1000 {
        clock.advance(ms(if tick % 200 == 0 { 50 } else { 1 }));
        greedy.settle();
    }
    assert_eq!(extremes(&passed_at.borrow(), ms(100)).1, 1100);
}

#[test]
fn a_new_burst_keeps_the_limit_of_the_window() {
    let (clock, quota) = (
        ManualClock::new(),
        Quota::in_any_window(10, HOUR, 1).burst(6),
    );
    let limiter = RateLimiter::new(quota, clock.clone());
    assert_eq!(passes(|| limiter.try_acquire(1)), 6);
    clock.advance(HOUR);
    assert_eq!(passes(|| limiter.try_acquire(1)), 4);
    assert_eq!(
        (quota.tokens(), quota.period(), quota.burst_size()),
        (10, HOUR, 6)
    );
    assert!(quota.is_windowed() && !quota.starts_empty());
}

#[test]
fn a_burst_that_leaves_no_rate_is_refused_by_name() {
    let expected = "a window's burst, to leave a rate, must be from 1 to 59, but is 60";
    assert_eq!(
        panic_message(|| Quota::in_any_window(60, HOUR, 60)),
        expected
    );
    assert_eq!(
        panic_message(|| Quota::in_any_window(60, HOUR, 1).burst(60)),
        expected
    );
    assert!(
        panic_message(|| Quota::in_any_window(1, HOUR, 1)).contains("leave a rate, must be from 2")
    );
}

#[test]
fn each_try_form_returns_what_the_other_panics_with() {
    let clients = || KeyedRateLimiter::<u8, _>::new(Quota::per_hour(1), ManualClock::new());
    for (error, message) in [
        (
            Quota::try_new(0, HOUR).err(),
            panic_message(|| Quota::new(0, HOUR)),
        ),
        (
            Quota::per_hour(1).try_burst(0).err(),
            panic_message(|| Quota::per_hour(1).burst(0)),
        ),
        (
            Quota::try_in_any_window(9, ms(0), 1).err(),
            panic_message(|| Quota::in_any_window(9, ms(0), 1)),
        ),
        (
            clients().try_max_keys(0).err(),
            panic_message(|| clients().max_keys(0)),
        ),
    ] {
        assert_eq!(error.unwrap().to_string(), message);
    }
}

#[test]
fn reading_a_quota_does_not_start_an_empty_bucket() {
    let (clock, quota) = (ManualClock::new(), Quota::per_second(6).starting_empty());
    let limiter = RateLimiter::new(quota, clock.clone());
    assert_eq!(limiter.quota(), quota);
    clock.advance(HOUR);
    assert_eq!(limiter.available(), 0);
}

#[test]
fn a_refund_of_unknown_age_does_not_overfill_a_window() {
    let (clock, quota) = (ManualClock::new(), Quota::in_any_window(200, ms(1000), 100));
    let limiter = RateLimiter::new(quota, clock.clone());
    let keys = KeyedRateLimiter::<u8, _>::new(quota, clock.clone()).overall(quota);
    for _ in 0..10 {
        limiter.try_acquire(100).unwrap();
        keys.try_acquire(&0, 100).unwrap();
        clock.advance(ms(1000));
    }
    clock.advance(ms(5000));
    let mut passed = [0; 3];
    for other in 1..=10 {
        limiter.refund(100);
        keys.refund(&0, 100);
        passed[0] += passes(|| limiter.try_acquire(1));
        passed[1] += passes(|| keys.try_acquire(&0, 1));
        passed[2] += passes(|| keys.try_acquire(&other, 1));
    }
    assert_eq!(passed, [100, 100, 0]);
}

#[test]
fn a_refund_of_known_age_returns_what_has_not_refilled() {
    let window = Quota::in_any_window(200, ms(1000), 100);
    let plain = Quota::per_second(100).burst(100);
    for (quota, age, left) in [
        (window, 0, 70),
        (window, 200, 50),
        (window, 5000, 0),
        (plain, 5000, 70),
    ] {
        let limiter = RateLimiter::new(quota, ManualClock::new());
        let keys = KeyedRateLimiter::<u8, _>::new(quota, ManualClock::new()).overall(quota);
        limiter.try_acquire(100).unwrap();
        keys.try_acquire(&0, 100).unwrap();
        limiter.refund_after(70, ms(age));
        keys.refund_after(&0, 70, ms(age));
        assert_eq!(
            [limiter.available(), keys.available(&0), keys.available(&1)],
            [left; 3]
        );
    }
}
