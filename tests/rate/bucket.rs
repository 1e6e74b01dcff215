use std::{error::Error, time::Duration};

use permit_pool::{Quota, RateLimiter, Refusal, clock::TokioClock};

use crate::{Dial, passes, support::*};

static_assertions::assert_impl_all!(RateLimiter<TokioClock>: Send, Sync, std::fmt::Debug);
static_assertions::assert_impl_all!(permit_pool::AcquireTokens<'static, TokioClock>: Send, Sync);
static_assertions::assert_impl_all!(Refusal: Error, Send, Sync, Copy);

const DAY: Duration = Duration::from_secs(24 * 60 * 60);

#[test]
fn idling_earns_the_burst_and_no_more() {
    for idle in [1000, 1250, 3_600_000] {
        let dial = Dial::default();
        let limiter = RateLimiter::new(Quota::per_second(4).burst(4), &dial);
        limiter.try_acquire(4).unwrap();
        dial.0.set(ms(idle));
        assert_eq!(
            (limiter.available(), passes(|| limiter.try_acquire(1))),
            (4, 4)
        );
        let refusal = limiter.try_acquire(1).unwrap_err();
        assert_eq!(refusal.retry_after(), Some(ms(250)));
        assert_eq!(refusal.to_string(), "over the rate limit; retry in 250ms");
        assert_eq!(limiter.try_acquire(0), Ok(()));
    }
}

#[test]
fn a_greedy_caller_gets_the_burst_and_the_rate() {
    let quota = Quota::per_minute(30);
    for (quota, expected) in [
        (quota.burst(30), 59),
        (quota, 30),
        (quota.burst(30).starting_empty(), 29),
    ] {
        let dial = Dial::default();
        let limiter = RateLimiter::new(quota, &dial);
        let at = |tick: u64| {
            dial.0.set(DAY + ms(100 * tick));
            passes(|| limiter.try_acquire(1))
        };
        assert_eq!((0..600).map(at).sum::<usize>(), expected);
    }
}

#[test]
fn a_clock_that_steps_back_earns_nothing() {
    let dial = Dial(ms(20_000).into());
    let limiter = RateLimiter::new(Quota::per_second(10).burst(50), &dial);
    limiter.try_acquire(50).unwrap();
    dial.0.set(ms(17_000));
    assert_eq!(
        (limiter.available(), passes(|| limiter.try_acquire(1))),
        (0, 0)
    );
    dial.0.set(ms(21_000));
    assert_eq!(passes(|| limiter.try_acquire(1)), 10);
}

#[test]
fn a_new_quota_set_with_a_stale_time_runs_up_no_debt() {
    let dial = Dial(ms(50).into());
    let limiter = RateLimiter::new(Quota::per_second(1000), &dial);
    limiter.try_acquire(1).unwrap();
    dial.0.set(ms(0));
    limiter.set_quota(Quota::per_minute(1));
    dial.0.set(ms(50));
    assert_eq!(
        limiter.try_acquire(1).unwrap_err().retry_after(),
        Some(ms(60_000))
    );
}

#[test]
fn extreme_rates_are_exact() {
    let dial = Dial::default();
    let fast = RateLimiter::new(
        Quota::per_second(300_000_000)
            .burst(u32::MAX)
            .starting_empty(),
        &dial,
    );
    let slow = RateLimiter::new(Quota::new(1, DAY), &dial);
    assert_eq!((fast.available(), slow.try_acquire(1)), (0, Ok(())));
    dial.0.set(ms(1000));
    assert_eq!(fast.available(), 300_000_000);
    assert_eq!(
        slow.try_acquire(1).unwrap_err().retry_after(),
        Some(DAY - ms(1000))
    );
}

#[test]
fn a_bucket_too_large_to_be_exact_errs_against_the_caller() {
    let dial = Dial(Duration::from_nanos(1).into());
    let limiter = RateLimiter::new(Quota::new(1, DAY).burst(u32::MAX), &dial);
    limiter.try_acquire(u32::MAX).unwrap();
    let wait = limiter.try_acquire(1).unwrap_err().retry_after().unwrap();
    assert!((DAY..DAY + DAY / (1 << 28)).contains(&wait), "{wait:?}");
    dial.0.set(wait + Duration::from_nanos(1));
    assert_eq!(passes(|| limiter.try_acquire(1)), 1);
}

#[test]
fn never_is_told_apart_from_not_yet() {
    let dial = Dial::default();
    let limiter = RateLimiter::new(Quota::new(5, Duration::MAX).burst(2), &dial);
    let refusal = limiter.try_acquire(3).unwrap_err();
    assert_eq!(
        (refusal.retry_after(), refusal.to_string().as_str()),
        (None, "a cost of 3 exceeds the quota's burst of 2")
    );
    assert_eq!(passes(|| limiter.try_acquire(1)), 2);
    dial.0.set(Duration::MAX);
    assert_eq!(limiter.try_acquire(1), Err(Refusal::Exhausted));
    limiter.set_quota(Quota::per_second(u32::MAX).burst(u32::MAX));
    limiter.refund(u32::MAX);
    assert_eq!(limiter.try_acquire(u32::MAX), Ok(()));
    dial.0.set(Duration::ZERO);
    limiter.set_quota(Quota::per_second(7));
    assert_eq!(limiter.available(), 0);
}

#[test]
fn bad_quotas_are_refused_by_name() {
    assert_eq!(
        panic_message(|| Quota::per_hour(0)),
        "a quota's rate must be from 1 to 4294967295, but is 0"
    );
    assert!(
        panic_message(|| Quota::per_hour(1).burst(0)).starts_with("a quota's burst must be from 1")
    );
    assert!(
        panic_message(|| Quota::new(1, Duration::ZERO)).starts_with("a quota's period must be")
    );
}

#[test]
fn an_hour_is_3600_seconds_and_584_years_still_refill() {
    let wait = |quota: Quota| {
        let limiter = RateLimiter::new(quota.starting_empty(), Dial::default());
        limiter.try_acquire(1).unwrap_err().retry_after()
    };
    assert_eq!(wait(Quota::per_hour(1)), Some(ms(3_600_000)));
    assert_eq!(
        wait(Quota::new(2, Duration::from_nanos(u64::MAX))),
        Some(Duration::from_nanos(1 << 63))
    );
}

#[test]
fn nothing_is_gained_or_lost_where_time_outgrows_the_word() {
    const NANO: Duration = Duration::from_nanos(1);
    for nanos in (1 << 63) - 4..(1 << 63) + 4 {
        let dial = Dial(Duration::from_nanos(nanos).into());
        let limiter = RateLimiter::new(Quota::new(1, NANO).burst(2), &dial);
        limiter.try_acquire(1).unwrap();
        assert_eq!(limiter.available(), 1, "at {nanos} ns");
    }
}
