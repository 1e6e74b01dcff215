//! Quotas that state no burst.

use std::time::Duration;

use permit_pool::{KeyedRateLimiter, Quota, RateLimiter, Refusal, clock::ManualClock};

use crate::{passes, support::*};

const QUOTA: Quota = Quota::per_minute(90_000);

fn wait(result: Result<(), Refusal>) -> Option<Duration> {
    result.unwrap_err().retry_after()
}

#[test]
fn a_dear_call_passes_a_full_bucket_and_leaves_a_debt() {
    let clock = ManualClock::new();
    let limiter = RateLimiter::new(QUOTA, clock.clone());
    let by_key = KeyedRateLimiter::<u8, _>::new(QUOTA, clock.clone());
    let overall = KeyedRateLimiter::<u32, _>::new(QUOTA.burst(u32::MAX), clock.clone());
    let overall = overall.overall(QUOTA);
    let calls: [&dyn Fn(u32) -> Result<(), Refusal>; 3] = [
        &|cost| limiter.try_acquire(cost),
        &|cost| by_key.try_acquire(&0, cost),
        &|cost| overall.try_acquire(&cost, cost),
    ];
    for call in calls {
        assert_eq!(call(1500), Ok(()));
        assert_eq!([1, 1500].map(call).map(wait), [Some(ms(1000)); 2]);
        clock.advance(ms(1000));
        assert_eq!(
            call(90_001).unwrap_err().to_string(),
            "a cost of 90001 exceeds the quota's burst of 90000"
        );
        assert_eq!(call(90_000), Ok(()));
        assert_eq!(wait(call(1)), Some(ms(60_000)));
    }
}

#[test]
fn a_stated_burst_of_one_refuses_a_dearer_call() {
    let limiter = RateLimiter::new(QUOTA, ManualClock::new());
    assert_eq!(limiter.quota(), QUOTA);
    limiter.set_quota(QUOTA.burst(1));
    assert_ne!(limiter.quota(), QUOTA);
    assert_eq!(wait(limiter.try_acquire(2)), None);
}

#[test]
fn a_dear_newcomer_does_not_pass_a_waiter_that_is_late() {
    let clock = ManualClock::new();
    let limiter = RateLimiter::new(QUOTA, clock.clone());
    limiter.try_acquire(1500).unwrap();
    let mut first = Task::waiting(limiter.acquire(1));
    clock.advance(ms(1003));
    let mut second = Task::waiting(limiter.acquire(1500));
    assert_eq!((first.finish(), second.finish()), (Ok(()), Ok(())));
}

#[test]
fn a_dear_calls_debt_is_carried_to_a_new_quota_as_tokens() {
    let (slow, fast) = (Quota::per_second(10), Quota::per_second(100));
    let limiter = RateLimiter::new(slow, ManualClock::new());
    limiter.try_acquire(10).unwrap();
    limiter.set_quota(fast);
    assert_eq!(wait(limiter.try_acquire(1)), Some(ms(100)));

    let keys = KeyedRateLimiter::<u8, _>::new(slow, ManualClock::new());
    keys.try_acquire(&0, 10).unwrap();
    now(keys.acquire(&1, 10)).unwrap();
    for key in [0, 1] {
        keys.set_key_quota(key, fast);
        assert_eq!(wait(keys.try_acquire(&key, 1)), Some(ms(100)));
    }
}

#[test]
fn a_quota_that_never_refills_gives_all_its_tokens() {
    let limiter = RateLimiter::new(Quota::new(100, Duration::MAX), ManualClock::new());
    assert_eq!(passes(|| limiter.try_acquire(1)), 100);
}
