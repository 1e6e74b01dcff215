use std::{future::ready, time::Duration};

use futures_util::future::{FusedFuture, join, join_all};
use permit_pool::{Pool, Quota, RateLimiter, Refusal, clock::ManualClock};

use crate::support::*;

fn empty(quota: Quota) -> (Sim, RateLimiter<ManualClock>) {
    let sim = Sim::default();
    let limiter = RateLimiter::new(quota.starting_empty(), sim.clock());
    (sim, limiter)
}

async fn passed_at(
    sim: &Sim,
    limiter: &RateLimiter<ManualClock>,
    cost: u32,
) -> Result<u64, Refusal> {
    limiter.acquire(cost).await.map(|()| sim.millis())
}

#[test]
fn waiters_pass_in_order() {
    let (sim, limiter) = empty(Quota::per_second(10));
    assert_eq!(
        sim.run(join_all([1; 5].map(|cost| passed_at(&sim, &limiter, cost)))),
        [100, 200, 300, 400, 500].map(Ok)
    );
}

#[test]
#[cfg_attr(miri, ignore = "too slow")]
fn a_waiter_far_from_the_head_is_woken_ever_more_rarely() {
    let (sim, limiter) = empty(Quota::per_second(10));
    let mut waiters = Vec::from_iter((0..1000).map(|_| Task::waiting(limiter.acquire(1))));
    let mut last_woken_at = Vec::new();
    for _ in 0..998 {
        sim.0.advance(ms(100));
        if waiters.last().unwrap().is_woken() {
            last_woken_at.push(sim.millis() / 100);
        }
        waiters.retain_mut(|waiter| waiter.settle().is_none());
    }
    assert_eq!(last_woken_at, [1, 3, 7, 15, 31, 63, 127, 255, 511]);
}

#[test]
fn nobody_takes_what_a_waiter_needs() {
    let (sim, limiter) = empty(Quota::per_second(10).burst(9));
    let mut large = Task::waiting(limiter.acquire(5));
    sim.0.advance(ms(300));
    assert_eq!(
        (
            limiter.available(),
            limiter.try_acquire(1).unwrap_err().retry_after()
        ),
        (0, Some(ms(300)))
    );
    let mut small = Task::waiting(limiter.acquire(1));
    assert_eq!(now(limiter.acquire(0)), Ok(()));
    sim.0.advance(ms(200));
    assert_eq!((large.finish(), small.settle()), (Ok(()), None));
    sim.0.advance(ms(100));
    assert_eq!(small.finish(), Ok(()));
}

#[test]
fn a_cancelled_waiter_uses_up_nothing_and_hands_the_timer_on() {
    let (sim, limiter) = empty(Quota::per_second(10).burst(9));
    let [head, middle, mut last] = [5, 2, 4].map(|cost| Task::waiting(limiter.acquire(cost)));
    sim.0.advance(ms(300));
    drop((middle.future, head.future));
    assert_eq!((head.wakes.clones(), middle.wakes.clones()), (0, 0));
    assert_eq!(
        (last.settle(), sim.0.next_deadline()),
        (None, Some(ms(400)))
    );
    drop(last);
    assert_eq!((limiter.available(), sim.0.next_deadline()), (3, None));
}

#[test]
fn a_new_quota_or_a_refund_reaches_those_who_wait() {
    let (sim, limiter) = empty(Quota::per_second(1).burst(2));
    let waiters = join_all([1, 1, 2, 1].map(|cost| passed_at(&sim, &limiter, cost)));
    let (passed, ()) = sim.run(join(waiters, async {
        limiter.set_quota(Quota::per_second(10).burst(1))
    }));
    assert!(matches!(
        passed[..],
        [
            Ok(100),
            Ok(200),
            Err(Refusal::TooCostly {
                cost: 2,
                burst: 1,
                ..
            }),
            Ok(300)
        ]
    ));

    let (_, never) = empty(Quota::new(1, Duration::MAX));
    let mut waiter = Task::waiting(never.acquire(1));
    never.refund(1);
    assert_eq!(waiter.finish(), Ok(()));
    assert!(matches!(
        now(never.acquire(2)),
        Err(Refusal::TooCostly { .. })
    ));
}

#[test]
#[cfg_attr(miri, ignore = "too slow")]
fn a_coarse_timer_reaches_a_high_rate_and_a_stall_earns_four_milliseconds() {
    for callers in ["many waiters", "one loop", "a map"] {
        let (sim, quota, passed) = (
            Sim::default(),
            Quota::per_second(20_000),
            &std::cell::Cell::new(0),
        );
        let limiter = RateLimiter::new(quota, sim.clock());
        let pool = Pool::builder(8).clock(sim.clock()).rate(quota).build();
        let ask_for_ever = |_| async {
            while limiter.acquire(1).await.is_ok() {
                passed.set(passed.get() + 1);
            }
        };
        let mut task = Task::waiting(async {
            match callers {
                "many waiters" => drop(join_all((0..200).map(ask_for_ever)).await),
                "one loop" => ask_for_ever(0).await,
                _ => {
                    let pass = |_| {
                        passed.set(passed.get() + 1);
                        ready(())
                    };
                    pool.map(0.., pass).for_each(|_| async {}).await
                }
            }
        });
        let mut tick = |length| {
            task.settle();
            sim.0.advance(length);
            task.settle();
        };
        for elapsed in 1..=1000 {
            tick(ms(1));
            assert!(passed.get() <= 1 + 20 * elapsed, "{callers}");
        }
        assert_eq!(passed.take(), 20_001, "{callers}");
        tick(ms(10_000));
        assert_eq!(passed.take(), 81, "{callers}");
    }
}

#[test]
fn one_who_did_not_wait_catches_up_on_nothing() {
    let (sim, limiter) = empty(Quota::per_second(20_000));
    let mut late = Task::waiting(limiter.acquire(1));
    sim.0.advance(ms(1));
    late.finish().unwrap();
    sim.0.advance(ms(10));
    now(limiter.acquire(1)).unwrap();
    Task::waiting(limiter.acquire(1));
}

#[test]
fn a_late_waiter_who_has_caught_up_leaves_nothing_to_the_next() {
    let (sim, limiter) = empty(Quota::per_second(1000));
    let mut late = Task::waiting(limiter.acquire(1));
    sim.0.advance(ms(2));
    late.finish().unwrap();
    sim.0.advance(ms(3));
    now(limiter.acquire(1)).unwrap();
    Task::waiting(limiter.acquire(1));
}

#[test]
fn a_cost_above_the_burst_fails_without_joining_the_line() {
    let (_, limiter) = empty(Quota::per_second(1));
    let _head = Task::waiting(limiter.acquire(1));
    assert_eq!(now(limiter.acquire(2)).unwrap_err().retry_after(), None);
}

#[test]
fn a_waiter_is_terminated_once_it_has_passed() {
    let (sim, limiter) = empty(Quota::per_second(1));
    let mut waiter = Task::waiting(limiter.acquire(1));
    assert!(!waiter.future.is_terminated());
    sim.0.advance(ms(1000));
    waiter.finish().unwrap();
    assert!(waiter.future.is_terminated());
}
