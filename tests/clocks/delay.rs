//! Waiting for tokens on a `DelayNs`.

use std::{
    pin::pin,
    task::{Context, Waker},
    time::Duration,
};

use embedded_hal_async::delay::DelayNs;
use futures_util::future::join_all;
use permit_pool::{
    Quota, RateLimiter, Refusal,
    clock::{Clock, CounterClock, ManualClock, Timer},
};

use crate::{foreign::*, support::*};

/// Notes each delay that is asked of it, and sleeps for what `distort` makes of that.
struct Delay<T = ManualClock> {
    timer: T,
    distort: fn(Duration) -> Duration,
    asked: Vec<Duration>,
}

impl<T: Timer> Delay<T> {
    fn on(timer: T) -> Self {
        Self {
            timer,
            distort: |wait| wait,
            asked: Vec::new(),
        }
    }

    async fn sleep(&mut self, wait: Duration) {
        self.asked.push(wait);
        self.timer
            .sleep_until(self.timer.now() + (self.distort)(wait))
            .await;
    }
}

impl<T: Timer> DelayNs for Delay<T> {
    async fn delay_ns(&mut self, ns: u32) {
        self.sleep(Duration::from_nanos(ns.into())).await;
    }

    async fn delay_ms(&mut self, millis: u32) {
        self.sleep(ms(millis.into())).await;
    }
}

fn empty(sim: &Sim, quota: Quota) -> RateLimiter<ManualClock> {
    RateLimiter::new(quota.starting_empty(), sim.clock())
}

#[test]
fn what_needs_no_wait_does_not_touch_the_delay() {
    let sim = Sim::default();
    let limiter = RateLimiter::new(Quota::per_second(1).burst(3), sim.clock());
    let mut delay = Delay::on(sim.clock());
    assert_eq!(now(limiter.acquire_with_delay(3, &mut delay)), Ok(()));
    let too_costly = now(limiter.acquire_with_delay(4, &mut delay));
    assert!(matches!(
        too_costly,
        Err(Refusal::TooCostly {
            cost: 4,
            burst: 3,
            ..
        })
    ));
    assert_eq!(delay.asked, []);
}

#[test]
fn waiters_of_both_kinds_pass_in_one_line() {
    let sim = Sim::default();
    let limiter = empty(&sim, Quota::per_second(10).burst(5));
    let pass = async |cost| {
        let mut delay = Delay::on(sim.clock());
        match cost {
            2 => limiter.acquire(cost).await.unwrap(),
            _ => limiter.acquire_with_delay(cost, &mut delay).await.unwrap(),
        }
        (sim.millis(), delay.asked)
    };
    let passed = sim.run(join_all([5, 2, 1].map(&pass)));
    // The last sleeps on its backstop until it is first in line, at 700.
    assert_eq!(
        passed,
        [
            (500, vec![ms(500)]),
            (700, vec![]),
            (800, [100, 200, 300, 100, 100].map(ms).to_vec())
        ]
    );
}

#[test]
fn a_long_wait_is_made_of_short_delays() {
    let sim = Sim::default();
    let limiter = empty(&sim, Quota::new(1, Duration::new(125, 2_000_001)));
    let mut delay = Delay::on(sim.clock());
    sim.run(limiter.acquire_with_delay(1, &mut delay)).unwrap();
    assert_eq!(
        delay.asked,
        [ms(60_000), ms(60_000), ms(5_002), Duration::from_micros(1)]
    );
}

#[test]
fn the_rate_holds_whether_delays_end_early_or_late() {
    let early: fn(Duration) -> Duration = |wait| wait.min(Duration::from_micros(250));
    for (distort, ends_at) in [(early, 300), (|wait| wait + ms(2), 300)] {
        let sim = Sim::default();
        let limiter = empty(&sim, Quota::per_second(1000));
        let mut delay = Delay {
            distort,
            ..Delay::on(sim.clock())
        };
        sim.run(async {
            for _ in 0..300 {
                limiter.acquire_with_delay(1, &mut delay).await.unwrap();
            }
        });
        assert_eq!(sim.millis(), ends_at);
    }
}

/// When each of `count` waits ends, in milliseconds of the true time.
fn waits_on_a_counter(bits: u32, hertz: u32, quota: Quota, count: usize) -> Vec<u64> {
    let sim = Sim::default();
    let read = || (sim.0.now().as_nanos() * u128::from(hertz) / 1_000_000_000) as u32;
    let clock = CounterClock::new(read, bits, hertz);
    let limiter = RateLimiter::new(quota.starting_empty(), &clock);
    let mut delay = Delay::on(sim.clock());
    let mut wait = || {
        let mut waiter = Task::waiting(limiter.acquire_with_delay(1, &mut delay));
        let has_passed = (0..100).any(|_| {
            sim.0.advance(sim.0.next_deadline().unwrap() - sim.0.now());
            waiter.settle().is_some()
        });
        assert!(has_passed);
        sim.millis()
    };
    (0..count).map(|_| wait()).collect()
}

#[test]
fn a_wait_of_many_turns_of_a_counter_ends_on_time() {
    let over_one_turn = waits_on_a_counter(16, 1_000_000, Quota::per_second(10), 3);
    assert_eq!(over_one_turn, [100, 200, 300]);
    let over_thirty = waits_on_a_counter(16, 32_768, Quota::per_minute(1), 2);
    assert_eq!(over_thirty, [60_000, 120_000]);
}

#[test]
fn a_coarse_counter_keeps_the_rate() {
    // Each pass is within two ticks of its due time.
    let passes = waits_on_a_counter(32, 64, Quota::per_second(10), 100);
    for (due, passed) in (100..).step_by(100).zip(passes) {
        assert!((due..=due + 31).contains(&passed), "{passed} for {due}");
    }
}

#[test]
fn a_new_quota_replaces_the_delay_that_is_running() {
    let sim = Sim::default();
    let limiter = empty(&sim, Quota::per_minute(1));
    let mut delay = Delay::on(sim.clock());
    let waiter = Task::waiting(limiter.acquire_with_delay(1, &mut delay));
    {
        let mut waiter = waiter;
        limiter.set_quota(Quota::per_second(10));
        assert_eq!(waiter.settle(), None);
        sim.0.advance(ms(100));
        assert_eq!(waiter.finish(), Ok(()));
    }
    assert_eq!(delay.asked, [ms(60_000), ms(100)]);
}

#[test]
fn a_waiter_that_is_dropped_has_used_nothing() {
    let sim = Sim::default();
    let limiter = empty(&sim, Quota::per_second(10).burst(5));
    let (mut own, mut other) = (Delay::on(sim.clock()), Delay::on(sim.clock()));
    let first = Task::waiting(limiter.acquire_with_delay(5, &mut own));
    let mut second = Task::waiting(limiter.acquire_with_delay(1, &mut other));
    sim.0.advance(ms(300));
    drop(first);
    assert_eq!(second.finish(), Ok(()));
    assert_eq!((limiter.available(), sim.0.next_deadline()), (2, None));
}

#[test]
fn a_wait_that_panics_has_taken_nothing() {
    let panicked_in = panic_in_turn(|| {
        let clock = ForeignClock::default();
        let limiter = RateLimiter::new(Quota::per_second(1).burst(9), clock.clone());
        safely(|| limiter.charge(9));
        let passed = attempt(|| {
            let mut delay = Delay::on(clock.clone());
            let mut waiter = pin!(limiter.acquire_with_delay(2, &mut delay));
            let cx = &mut Context::from_waker(Waker::noop());
            assert!(waiter.as_mut().poll(cx).is_pending());
            clock.0.advance(ms(2_000));
            assert!(waiter.poll(cx).is_ready());
        });
        clock.0.advance(ms(3_000) - clock.0.now());
        assert_eq!(
            safely(|| limiter.available()),
            if passed.is_some() { 1 } else { 3 }
        );
    });
    assert_eq!(
        panicked_in,
        [
            "Clock::now",
            "Sleep::drop",
            "Sleep::poll",
            "Timer::sleep_until"
        ]
    );
}
