use std::{rc::Rc, time::Duration};

use permit_pool::{KeyedRateLimiter, Quota, RateLimiter, clock::ManualClock};

use crate::support::*;

type Limiter = RateLimiter<ManualClock>;

fn limiter(quota: Quota) -> (ManualClock, Rc<Limiter>) {
    let clock = ManualClock::new();
    (clock.clone(), Rc::new(RateLimiter::new(quota, clock)))
}

#[test]
fn racing_checks_share_out_the_burst() {
    model(3, || {
        let (_, limiter) = limiter(Quota::per_second(1).burst(2));
        let check = |limiter: &Limiter| limiter.try_acquire(1).is_ok();
        let others = [(); 2].map(|()| spawn(&limiter, check));
        let passed = usize::from(check(&limiter));
        assert_eq!(
            passed
                + others
                    .into_iter()
                    .map(|other| usize::from(other.join().unwrap()))
                    .sum::<usize>(),
            2
        );
    });
}

#[test]
fn a_take_against_a_window_that_is_lowered_and_raised() {
    model(3, || {
        let hourly = |limit| Quota::fixed_window(limit, Duration::from_secs(3600));
        let (_, limiter) = limiter(hourly(5));
        limiter.try_acquire(3).unwrap();
        let setter = spawn(&limiter, move |limiter| {
            limiter.set_quota(hourly(1));
            limiter.set_quota(hourly(5));
        });
        let taken = u32::from(limiter.try_acquire(1).is_ok());
        setter.join().unwrap();
        assert_eq!(limiter.available(), 2 - taken);
    });
}

#[test]
fn racing_first_uses_start_an_empty_bucket_once() {
    model(3, || {
        let (clock, limiter) = limiter(Quota::per_second(1).burst(2).starting_empty());
        let other = spawn(&limiter, |limiter| assert!(limiter.try_acquire(1).is_err()));
        assert_eq!(limiter.available(), 0);
        other.join().unwrap();
        clock.advance(Duration::from_secs(1));
        assert_eq!(limiter.available(), 1);
    });
}

/// The second change writes over the page that a stalled check may be reading.
#[test]
fn a_check_against_two_changes_of_quota() {
    model(3, || {
        let (_, limiter) = limiter(Quota::per_second(1).burst(3));
        let setter = spawn(&limiter, |limiter| {
            limiter.set_quota(Quota::per_second(7).burst(4));
            limiter.set_quota(Quota::per_minute(11).burst(5));
        });
        assert_eq!(limiter.try_acquire(2), Ok(()));
        setter.join().unwrap();
        assert_eq!(limiter.available(), 1);
    });
}

/// The page that the check is turned to held a quota with cheaper tokens until just now.
#[test]
fn a_check_against_a_slower_quota() {
    model(4, || {
        let (_, limiter) = limiter(Quota::per_second(1000).burst(3));
        let setter = spawn(&limiter, |limiter| {
            limiter.set_quota(Quota::per_hour(1).burst(3))
        });
        assert_eq!(limiter.try_acquire(2), Ok(()));
        setter.join().unwrap();
        assert_eq!(limiter.available(), 1);
    });
}

#[test]
fn the_sleeping_head_is_cancelled_against_a_newcomer() {
    model(3, || {
        let (clock, limiter) = limiter(Quota::per_second(1).burst(2));
        limiter.try_acquire(1).unwrap();
        let head = Task::waiting(limiter.acquire(2));
        let newcomer = spawn(&limiter, |limiter| block_on(limiter.acquire(1)));
        drop(head);
        assert_eq!(newcomer.join().unwrap(), Ok(()));
        assert_eq!((limiter.available(), clock.next_deadline()), (0, None));
    });
}

#[test]
fn a_refund_against_the_head_going_to_sleep() {
    model(3, || {
        let (_, limiter) = limiter(Quota::per_hour(1));
        limiter.try_acquire(1).unwrap();
        let refunder = spawn(&limiter, |limiter| limiter.refund(1));
        assert_eq!(block_on(limiter.acquire(1)), Ok(()));
        refunder.join().unwrap();
    });
}

#[test]
fn two_refunds_against_the_head_changing_its_waker() {
    model(3, || {
        let (_, limiter) = limiter(Quota::per_hour(1).burst(2));
        limiter.try_acquire(2).unwrap();
        let mut head = Task::waiting(limiter.acquire(2));
        let refunders = [(); 2].map(|()| spawn(&limiter, |limiter| limiter.refund(1)));
        head.change_waker();
        assert_eq!(head.finish(), Ok(()));
        for refunder in refunders {
            refunder.join().unwrap();
        }
    });
}

/// A change of quota that saw the debt and not its record would take it for a stale time.
#[test]
fn a_charge_into_debt_against_a_slower_quota() {
    model(3, || {
        let (_, limiter) = limiter(Quota::per_second(1000));
        let charger = spawn(&limiter, |limiter| limiter.charge(5));
        limiter.set_quota(Quota::per_second(1));
        charger.join().unwrap();
        let wait = limiter.try_acquire(1).unwrap_err().retry_after();
        assert_eq!(wait, Some(Duration::from_secs(5)));
    });
}

#[test]
fn a_kept_head_is_polled_against_the_check_that_passes_it() {
    model(3, || {
        let (clock, limiter) = limiter(Quota::per_second(1));
        limiter.try_acquire(1).unwrap();
        let mut head = Task::waiting(limiter.acquire(1));
        clock.advance(Duration::from_millis(1100));
        assert!(limiter.try_acquire(1).is_err());
        clock.advance(Duration::from_millis(100));
        let checker = spawn(&limiter, |limiter| limiter.try_acquire(1).is_ok());
        let has_passed = head.poll().is_ready();
        assert_ne!(checker.join().unwrap(), has_passed);
        if !has_passed {
            limiter.refund(1);
            assert_eq!(settle(&mut head), Some(Ok(())));
        }
    });
}

/// For a moment the roll call's bookmark may be first in the list, ahead of the true head.
#[test]
fn a_roll_call_against_the_head_leaving() {
    model(2, || {
        let (clock, limiter) = limiter(Quota::new(1, Duration::MAX).starting_empty());
        let [_kept, mut also_kept, mut live, mut last] =
            [(); 4].map(|()| Task::waiting(limiter.acquire(1)));
        limiter.refund(1);
        // The first is noticed and passed, and the second is noticed.
        for step in 0..3 {
            clock.advance(Duration::from_millis(100));
            if step == 0 {
                assert!(also_kept.poll().is_pending());
            }
            assert!(live.poll().is_pending() && last.poll().is_pending());
        }
        clock.advance(Duration::from_millis(100));
        let caller = spawn(&limiter, |limiter| limiter.available());
        drop(live);
        let result = settle(&mut last);
        caller.join().unwrap();
        assert_eq!(result.or_else(|| settle(&mut last)), Some(Ok(())));
    });
}

type Keyed = KeyedRateLimiter<u8, ManualClock>;

#[test]
fn a_key_leaves_against_a_newcomer_finding_it() {
    model(3, || {
        let clock = ManualClock::new();
        let limiter = Rc::new(Keyed::new(Quota::per_second(1), clock.clone()).max_keys(1));
        limiter.try_acquire(&0, 1).unwrap();
        clock.advance(Duration::from_secs(1));
        let old_key = spawn(&limiter, |limiter| limiter.try_acquire(&0, 1).is_ok());
        let new_key = limiter.try_acquire(&1, 1).is_ok();
        assert_ne!(old_key.join().unwrap(), new_key);
        assert_eq!(limiter.stored_keys(), 1);
    });
}

#[test]
fn a_key_loses_its_tokens_against_its_head_joining_the_overall_line() {
    model(3, || {
        let limiter = Keyed::new(Quota::per_hour(1), ManualClock::new());
        let limiter = Rc::new(limiter.overall(Quota::per_hour(1).starting_empty()));
        let setter = spawn(&limiter, |limiter| {
            limiter.set_key_quota(0, Quota::new(1, Duration::MAX).starting_empty());
        });
        let mut head = Task::waiting(limiter.acquire(&0, 1));
        setter.join().unwrap();
        while head.is_woken() {
            assert!(head.poll().is_pending());
        }
        limiter.refund(&1, 1);
        assert_eq!(limiter.try_acquire(&1, 1), Ok(()));
    });
}
