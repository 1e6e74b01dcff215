//! Priorities among a limiter's waiters.

use std::time::Duration;

use futures_util::future::{join, join_all};
use permit_pool::{
    Priority::{High, Low, Normal},
    Quota, RateLimiter,
    clock::ManualClock,
};

use crate::support::*;

fn ten_a_second(sim: &Sim) -> RateLimiter<ManualClock> {
    RateLimiter::new(
        Quota::per_second(10).burst(10).starting_empty(),
        sim.clock(),
    )
}

#[test]
fn an_alarm_goes_before_five_frames_that_wait() {
    // One hundredth of the time, in milliseconds on the air.
    let quota = Quota::new(36_000, Duration::from_secs(3600)).burst(1_500);
    let sim = Sim::default();
    let airtime = RateLimiter::new(quota.starting_empty(), sim.clock());
    let send = async |millis, priority| {
        airtime.acquire(millis).priority(priority).await.unwrap();
        sim.millis() / 1000
    };
    let frames = join_all((0..5).map(|_| send(1_500, Normal)));
    let alarm = async {
        sim.work(1000).await;
        send(50, High).await
    };
    assert_eq!(
        sim.run(join(frames, alarm)),
        (vec![155, 305, 455, 605, 755], 5)
    );
}

#[test]
fn each_priority_is_first_in_first_out() {
    let sim = Sim::default();
    let limiter = ten_a_second(&sim);
    let passes = [Low, Normal, High, Low, High, Normal].map(async |priority| {
        limiter.acquire(1).priority(priority).await.unwrap();
        sim.millis()
    });
    assert_eq!(sim.run(join_all(passes)), [500, 300, 100, 600, 200, 400]);
}

#[test]
fn the_old_head_is_woken_when_an_urgent_one_gives_up() {
    let sim = Sim::default();
    let limiter = ten_a_second(&sim);
    let mut low = Task::waiting(limiter.acquire(1).priority(Low));
    let high = Task::waiting(limiter.acquire(5).priority(High));
    sim.0.advance(ms(100));
    low.assert_waiting();
    drop(high);
    assert_eq!(low.finish(), Ok(()));
}

#[test]
fn urgent_waiters_that_are_not_polled_are_passed_and_then_first_again() {
    for kept in [1, 3] {
        let sim = Sim::default();
        let limiter = ten_a_second(&sim);
        let urgent = || Task::waiting(limiter.acquire(1).priority(High));
        let mut low = Task::waiting(limiter.acquire(10).priority(Low));
        let mut kept = Vec::from_iter((0..kept).map(|_| urgent()));
        while low.settle().is_none() {
            assert!(sim.millis() < 1000, "it is held up");
            sim.0.advance(ms(10));
        }
        assert_eq!(sim.millis(), 1000);

        let mut normal = Task::waiting(limiter.acquire(1));
        kept[0].assert_waiting();
        while kept[0].settle().is_none() {
            assert_eq!(normal.settle(), None);
            sim.0.advance(ms(10));
        }
    }
}

#[test]
fn waiters_that_are_not_polled_are_passed_while_urgent_ones_come_and_go() {
    let sim = Sim::default();
    let quota = Quota::per_second(1000).burst(10).starting_empty();
    let limiter = RateLimiter::new(quota, sim.clock());
    let _kept = [10; 3].map(|cost| Task::waiting(limiter.acquire(cost)));
    let mut live = Task::waiting(limiter.acquire(1));
    while live.settle().is_none() {
        assert!(sim.millis() < 1000, "it is held up");
        sim.0.advance(ms(50));
        assert_eq!(now(limiter.acquire(1).priority(High)), Ok(()));
    }
    assert_eq!(sim.millis(), 500);
}
