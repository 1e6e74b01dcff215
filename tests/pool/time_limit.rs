//! A retry's time limit, whatever holds the next attempt back.

use std::{cell::Cell, future::ready, time::Duration};

use futures_util::{
    StreamExt,
    future::{join, join_all},
};
use permit_pool::{
    Backoff, KeyedPool, Outcome, PerKey, Pool, PoolError::QueueTimeout, Quota, Report, Retry,
    RetryBudget,
};

use crate::support::*;

const HOUR: u64 = 3_600_000;
const TEN_SECONDS: Retry = Retry::new(Backoff::exponential(ms(100)).jitter(false))
    .attempts(2)
    .time_limit(ms(10_000));

/// An error is the delay that the server asks for, in milliseconds.
type Reply = Result<(), u64>;

fn read(reply: &Reply) -> Report {
    match *reply {
        Ok(()) => Report::new(Outcome::Success),
        Err(delay) => Report::new(Outcome::Overload).retry_after(ms(delay)),
    }
}

fn busy(delay: u64) -> std::future::Ready<Reply> {
    ready(Err(delay))
}

#[test]
fn a_reported_delay_past_the_limit_returns_that_error_at_once() {
    for way in ["alone", "map", "stream", "keyed", "keyed map"] {
        let sim = &Sim::default();
        let pool: KeyedPool<u8, _> = sim.pool(2).keyed(PerKey::new(1));
        let job = pool.job().report(read);
        let map = job.clone().map([HOUR], busy).retry(TEN_SECONDS);
        let result = match way {
            "alone" => sim.run(job.retry(TEN_SECONDS, || busy(HOUR))),
            "keyed" => sim.run(job.key(&1).retry(TEN_SECONDS, || busy(HOUR))),
            "map" => sim.run(map)[0],
            "stream" => sim.run(map.unordered().next()).unwrap(),
            _ => sim.run(map.key_by(|_| 1))[0],
        };
        assert_eq!((result, sim.millis()), (Ok(Err(HOUR)), 0), "{way}");
        assert_idle(pool.pool());
    }
}

#[test]
fn a_delay_that_ends_on_the_limit_or_is_capped_to_it_is_waited_out() {
    for (delay, cap, end) in [
        (10_000, HOUR, 10_000),
        (10_001, HOUR, 0),
        (HOUR, 10_000, 10_000),
    ] {
        for is_map in [false, true] {
            let sim = Sim::default();
            let pool = Pool::builder(1).clock(sim.clock());
            let pool = pool.max_retry_after(ms(cap)).build();
            let job = pool.job().report(read);
            let result = match is_map {
                true => sim.run(job.map([delay], busy).retry(TEN_SECONDS))[0],
                false => sim.run(job.retry(TEN_SECONDS, || busy(delay))),
            };
            assert_eq!((result, sim.millis()), (Ok(Err(delay)), end));
        }
    }
}

#[test]
fn another_jobs_delay_counts_if_it_is_the_pools_or_this_keys() {
    for (delayed, end) in [(None, 50), (Some(1), 50), (Some(2), 200)] {
        let sim = &Sim::default();
        let pool: KeyedPool<u8, _> = sim.pool(2).keyed(PerKey::new(2));
        let failing = pool.job().key(&1).retry(TEN_SECONDS, || async {
            sim.work(50).await;
            Err::<(), _>("down")
        });
        let other = match delayed {
            Some(key) => pool.job().key(&key),
            None => pool.job(),
        };
        let other = other.report(read).spawn_limited(busy(HOUR));
        let (result, _) = sim.run(join(failing, other));
        assert_eq!((result, sim.millis()), (Ok(Err("down")), end));
    }
}

#[test]
fn giving_up_for_a_delay_spends_none_of_the_budget() {
    let sim = &Sim::default();
    let pool = Pool::builder(1).clock(sim.clock());
    let pool = pool.retry_budget(RetryBudget::new(1, 1)).build();
    let pool: KeyedPool<u64, _> = pool.keyed(PerKey::new(1));
    for (delay, retries) in [(HOUR, 0), (1, 1)] {
        let job = pool.job().key(&delay).report(read);
        let job = job.retry(TEN_SECONDS, || busy(delay));
        assert_eq!(sim.run(job), Ok(Err(delay)));
        assert_eq!(pool.stats().retries, retries);
    }
}

#[test]
fn a_retry_that_is_held_back_later_stops_waiting_at_the_limit() {
    for obstacle in ["delay", "pause", "rate", "slot"] {
        for is_map in [false, true] {
            let sim = &Sim::default();
            let pool = sim.pool(1);
            let job = async {
                match is_map {
                    true => pool.map([0], busy).retry(TEN_SECONDS).await[0],
                    false => pool.retry(TEN_SECONDS, || busy(0)).await,
                }
            };
            let hold_back = async {
                sim.work(50).await;
                match obstacle {
                    "delay" => pool.pause_for(ms(HOUR)),
                    "pause" => pool.pause(),
                    "rate" => pool.set_rate(Quota::per_hour(1).starting_empty()),
                    _ => return pool.try_reserve().ok(),
                }
                None
            };
            let (result, _) = sim.run(join(job, hold_back));
            assert_eq!((result, sim.millis()), (Err(QueueTimeout), 10_000));
            assert_eq!(pool.stats().refusals.queue_timeout, 1);
            assert_eq!(pool.stats().between_attempts, 0);
            assert_idle(&pool);
        }
    }
}

#[test]
fn a_maps_retries_stop_at_the_limit_behind_an_input_that_waits() {
    for is_keyed in [false, true] {
        let sim = &Sim::default();
        let pool: KeyedPool<u8, _> = sim.pool(1).keyed(PerKey::new(1));
        let call = |delay| ready(if delay == 1 { Ok(()) } else { Err(delay) });
        let map = pool.job().report(read).map([0, 0, 0, HOUR, 1], call);
        let map = map.retry(TEN_SECONDS);
        let stamp = |result| (result, sim.millis());
        let results: Vec<_> = match is_keyed {
            true => sim.run(map.key_by(|_| 1).unordered().map(stamp).collect()),
            false => sim.run(map.unordered().map(stamp).collect()),
        };
        let late = (Err(QueueTimeout), 10_000);
        assert_eq!(
            results,
            [(Ok(Err(HOUR)), 0), late, late, late, (Ok(Ok(())), HOUR)]
        );
        assert_idle(pool.pool());
    }
}

#[test]
fn the_limit_leaves_first_attempts_and_a_shorter_queue_timeout_alone() {
    let (sim, tries) = (&Sim::default(), &Cell::new(0));
    let pool = sim.pool(1);
    pool.pause_for(ms(HOUR));
    let jobs = [Duration::MAX, ms(HOUR)].map(|wait| {
        pool.job().queue_timeout(wait).retry(TEN_SECONDS, || {
            tries.set(tries.get() + 1);
            busy(0)
        })
    });
    assert_eq!(sim.run(join_all(jobs)), [Ok(Err(0)); 2]);
    assert_eq!((tries.get(), sim.millis()), (2, HOUR));

    let job = pool.job().queue_timeout(ms(500)).report(read);
    let result = sim.run(job.retry(TEN_SECONDS, || busy(5_000)));
    assert_eq!((result, sim.millis()), (Err(QueueTimeout), HOUR + 600));
}
