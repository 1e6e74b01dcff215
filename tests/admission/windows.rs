//! A pool's fixed windows, against a server that counts in them.

use std::{cell::Cell, time::Duration};

use futures_util::future::join;
use permit_pool::{
    Meter, Outcome, PerKey, Pool, Quota, Report,
    clock::{Clock, ManualClock, Timer},
};

use crate::support::*;

const REQUESTS: Meter = Meter::new("requests");
const DONE: Report = Report::new(Outcome::Success);
const MINUTE: Duration = Duration::from_secs(60);
const HUNDRED: Quota = Quota::fixed_window(100, MINUTE);

struct Server {
    quota: Quota,
    left: Cell<u32>,
    reset_at: Cell<Duration>,
    refused: Cell<u32>,
}

impl Server {
    fn new(quota: Quota, left: u32, reset_at: Duration) -> Self {
        Self {
            quota,
            left: Cell::new(left),
            reset_at: Cell::new(reset_at),
            refused: Cell::new(0),
        }
    }

    /// It counts a request as it comes, and rounds the reset up to whole seconds.
    async fn call(&self, clock: &ManualClock, latency: Duration) -> Report {
        let now = clock.now();
        while self.reset_at.get() <= now {
            self.reset_at.set(self.reset_at.get() + self.quota.period());
            self.left.set(self.quota.tokens());
        }
        match self.left.get().checked_sub(1) {
            Some(left) => self.left.set(left),
            None => self.refused.set(self.refused.get() + 1),
        }
        let seconds = (self.reset_at.get() - now).as_millis().div_ceil(1000);
        let report = says(self.left.get(), seconds as u64);
        clock.sleep_until(now + latency).await;
        report
    }
}

fn says(remaining: u32, seconds: u64) -> Report {
    DONE.remaining(REQUESTS, remaining)
        .resets_in(REQUESTS, Duration::from_secs(seconds))
}

/// When the last of `requests` has ended, in milliseconds.
fn run(server: &Server, requests: u32, latency: impl Fn(u32) -> Duration) -> u64 {
    let sim = &Sim::default();
    let pool = sim.builder(10).meter(REQUESTS, server.quota).build();
    let next = Cell::new(0);
    let workers = (0..10).map(|_| async {
        while next.get() < requests {
            let latency = latency(next.replace(next.get() + 1));
            let slot = pool.reserve().await.unwrap();
            slot.finish(server.call(&sim.0, latency).await).unwrap();
        }
    });
    sim.run(futures_util::future::join_all(workers));
    sim.millis()
}

#[test]
fn a_window_that_is_nearly_spent_is_waited_out_with_no_refusal() {
    let server = Server::new(Quota::fixed_window(5000, 60 * MINUTE), 10, MINUTE);
    assert_eq!(run(&server, 3000, |_| ms(100)), 90_000);
    assert_eq!(server.refused.get(), 0);
}

#[test]
fn no_phase_or_latency_costs_a_window_or_a_refusal() {
    for seed in 0..many(100) as u64 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (left, reset_at) = (random.u32(10..80), random.u64(1000..60_000));
        let server = Server::new(HUNDRED, left, ms(reset_at));
        // Slow jobs are still running at each reset.
        let slowest = random.choice([100, 3000, 11_000]).unwrap();
        let latencies = Vec::from_iter((0..500).map(|_| ms(random.u64(1..slowest))));
        let took = run(&server, 500, |request| latencies[request as usize]);
        assert!(took < reset_at + 6 * 60_000, "seed {seed}: {took}");
        assert!(server.refused.get() < 5, "seed {seed}");
    }
}

fn metered(sim: &Sim) -> Pool<ManualClock> {
    sim.builder(10).meter(REQUESTS, HUNDRED).build()
}

#[test]
fn a_late_reply_about_the_last_window_changes_nothing() {
    for late in [says(0, 1), DONE.remaining(REQUESTS, 0)] {
        let sim = &Sim::default();
        let pool = metered(sim);
        let slow = pool.job().cost(REQUESTS, 30).try_reserve().unwrap();
        sim.0.advance(MINUTE + ms(10));
        drop(pool.job().cost(REQUESTS, 40).try_reserve().unwrap());
        slow.finish(late.cost(REQUESTS, 1)).unwrap();
        assert_eq!(pool.meter_available(REQUESTS), Ok(60));
        sim.0.advance(MINUTE - ms(11));
        assert_eq!(pool.meter_available(REQUESTS), Ok(60));
    }
}

#[test]
fn a_reply_from_the_servers_next_window_begins_ours() {
    let sim = &Sim::default();
    let pool = metered(sim);
    drop(pool.job().cost(REQUESTS, 95).try_reserve().unwrap());
    sim.0.advance(MINUTE - ms(500));
    let (first, _second) = (pool.try_reserve().unwrap(), pool.try_reserve().unwrap());
    first.finish(says(99, 60)).unwrap();
    assert_eq!(pool.meter_available(REQUESTS), Ok(98));
}

#[test]
fn a_true_cost_is_refunded_in_its_window_and_a_debt_carries_over() {
    let sim = &Sim::default();
    let pool = metered(sim);
    for (cost, left) in [(10, 90), (120, 0)] {
        let slot = pool.job().cost(REQUESTS, 50).try_reserve().unwrap();
        slot.finish(DONE.cost(REQUESTS, cost)).unwrap();
        assert_eq!(pool.meter_available(REQUESTS), Ok(left));
    }
    assert_eq!(pool.ready_in(), Some(MINUTE));
    sim.0.advance(MINUTE);
    assert_eq!(pool.meter_available(REQUESTS), Ok(70));
}

#[test]
fn an_earlier_reset_wakes_the_job_that_waits() {
    let sim = &Sim::default();
    let pool = metered(sim);
    let slot = pool.job().cost(REQUESTS, 100).try_reserve().unwrap();
    let report = sim.call_at(1000, || slot.finish(DONE.resets_in(REQUESTS, ms(500))));
    let (started, _) = sim.run(join(pool.spawn_limited(sim.work(1)), report));
    assert_eq!(started, Ok(1500));
}

#[test]
fn a_rate_and_a_keys_rate_count_in_windows() {
    let two = Quota::fixed_window(2, ms(1000));
    let expected = [0, 0, 1000, 1000, 2000].map(Ok);
    let sim = &Sim::default();
    let pool = sim.builder(10).rate(two).build();
    assert_eq!(sim.run(pool.map(0..5, |_| sim.work(10))), expected);

    let sim = &Sim::default();
    let hosts = sim
        .builder(10)
        .build()
        .keyed::<u8>(PerKey::new(5).rate(two));
    let map = hosts.map(0..5, |_| sim.work(10)).key_by(|_| 0);
    assert_eq!(sim.run(map), expected);
}

#[test]
fn ending_a_delay_starts_the_jobs_that_wait() {
    for delay in [MINUTE, Duration::MAX] {
        let sim = &Sim::default();
        let pool = sim.builder(2).build();
        pool.pause_for(delay);
        assert_eq!(pool.ready_in(), Some(delay).filter(|&it| it == MINUTE));
        let end = sim.call_at(300, || pool.end_delay());
        let (started, ()) = sim.run(join(pool.map(0..3, |_| sim.work(10)).into_future(), end));
        assert_eq!(started, [300, 300, 310].map(Ok));
        assert_eq!((pool.paused_for(), pool.ready_in()), (None, Some(ms(0))));
    }
}
