//! Meters, reports and delays.

use std::{cell::Cell, future::ready, time::Duration};

use futures_util::future::{join, join_all, join3};
use permit_pool::{
    Meter, Outcome, Pool, PoolBuilder,
    PoolError::{self, *},
    Priority, Quota, Report,
    clock::ManualClock,
};

use crate::{AT_ONCE, support::*};

const TOKENS: Meter = Meter::new("tokens");
const BYTES: Meter = Meter::new("bytes");
const THOUSAND: Quota = Quota::per_second(1000).burst(1000);
const DONE: Report = Report::new(Outcome::Success);

fn metered(sim: &Sim) -> PoolBuilder<ManualClock> {
    sim.builder(20).meter(TOKENS, THOUSAND)
}

async fn start_of(sim: &Sim, pool: &Pool<ManualClock>, cost: u32) -> Result<u64, PoolError> {
    pool.job()
        .cost(TOKENS, cost)
        .spawn_limited(sim.work(10))
        .await
}

#[test]
fn a_job_waits_for_the_rate_and_for_each_meter() {
    let expected = [0, 200, 800, 1400, 2000].map(Ok);
    let sim = &Sim::default();
    let pool = metered(sim).rate(Quota::per_second(10)).build();
    assert_eq!(
        sim.run(join_all([600; 5].map(|cost| start_of(sim, &pool, cost)))),
        expected
    );

    let sim = &Sim::default();
    let pool = metered(sim)
        .meter(BYTES, THOUSAND)
        .rate(Quota::per_second(10))
        .build();
    let map = pool.map([(600, 1), (600, 1), (1, 1000), (0, 500), (0, 0)], |_| {
        sim.work(10)
    });
    let map = map
        .cost_by(TOKENS, |costs| costs.0)
        .cost_by(BYTES, |costs| costs.1)
        .weight_by(|_| 2);
    assert_eq!(sim.run(map), [0, 200, 300, 800, 900].map(Ok));
}

#[test]
fn a_job_that_one_meter_turns_away_is_charged_on_none() {
    let sim = &Sim::default();
    let pool = metered(sim)
        .meter(BYTES, THOUSAND.starting_empty())
        .rate(Quota::per_second(1))
        .build();
    let job = || pool.job().cost(TOKENS, 700).cost(BYTES, 300);
    assert_eq!(job().try_admit().unwrap_err().retry_after(), Some(ms(300)));
    assert_eq!(
        sim.run(job().queue_timeout(ms(299)).reserve()).unwrap_err(),
        QueueTimeout
    );
    let left = (
        pool.rate_available(),
        pool.meter_available(TOKENS),
        pool.meter_available(BYTES),
    );
    assert_eq!(left, (Some(1), Ok(1000), Ok(299)));
}

#[test]
fn a_cost_above_the_burst_is_refused_at_once_by_name() {
    let sim = &Sim::default();
    let pool = metered(sim).build();
    assert_eq!(
        now(start_of(sim, &pool, 1001)).unwrap_err().to_string(),
        "the job's cost of 1001 on the meter `tokens` exceeds the most that one job can cost, 1000: give the quota a larger burst"
    );
    drop(pool.job().cost(TOKENS, 700).try_reserve().unwrap());
    let [mut head, mut behind] = [400, 800].map(|cost| Task::waiting(start_of(sim, &pool, cost)));
    pool.set_meter(TOKENS, THOUSAND.burst(500)).unwrap();
    assert!(matches!(
        behind.finish(),
        Err(TooCostly {
            meter,
            cost: 800,
            burst: 500,
            ..
        }) if meter == TOKENS
    ));
    assert_eq!(
        (head.settle(), pool.meter_available(TOKENS)),
        (None, Ok(300))
    );
    assert_eq!(pool.stats().refusals.too_costly, 2);
}

#[test]
fn a_meter_that_the_pool_lacks_is_an_error_wherever_no_reply_would_be_lost() {
    let sim = &Sim::default();
    for pool in [metered(sim).build(), sim.pool(1)] {
        let unknown = pool.meter(BYTES).unwrap_err();
        assert_eq!(
            unknown.to_string(),
            "the pool has no meter `bytes`: give it one with `PoolBuilder::meter`"
        );
        assert_eq!(pool.set_meter(BYTES, THOUSAND), Err(unknown));
        assert_eq!(
            now(pool.job().cost(BYTES, 0).spawn_limited(ready(()))),
            Err(unknown)
        );
        assert_eq!(
            pool.job().cost(BYTES, 1).try_reserve().unwrap_err(),
            unknown
        );
        assert_eq!(
            now(pool.map([1], ready).cost_by(BYTES, |&n| n)),
            [Err(unknown)]
        );
        assert_eq!(
            pool.try_reserve()
                .unwrap()
                .finish(DONE.remaining(BYTES, 1).retry_after(ms(5))),
            Err(unknown)
        );
        assert_eq!(pool.paused_for(), Some(ms(5)));
        assert_eq!(pool.stats().bad_reports, 1);
        assert_idle(&pool);
    }
    let with = |builder: PoolBuilder<_>, name| builder.meter(Meter::new(name), THOUSAND);
    let full = ["a", "b", "c", "d", "a"]
        .into_iter()
        .fold(sim.builder(1), with);
    assert_eq!(
        panic_message(|| with(full, "e")),
        "a pool's number of meters must be from 0 to 4, but is 5"
    );
}

/// When a job that costs `next` starts, if it is queued behind one that makes `report`.
fn start_after(estimate: u32, report: Report, next: u32) -> u64 {
    let sim = &Sim::default();
    let pool = sim.builder(1).meter(TOKENS, THOUSAND).build();
    let slot = pool.job().cost(TOKENS, estimate).try_reserve().unwrap();
    let finish = async { slot.finish(report).unwrap() };
    sim.run(join(start_of(sim, &pool, next), finish)).0.unwrap()
}

#[test]
fn a_report_corrects_the_meter_before_the_slot_passes_on() {
    assert_eq!(start_after(100, DONE.cost(TOKENS, 1600), 400), 1000);
    assert_eq!(start_after(1000, DONE.cost(TOKENS, 200), 800), 0);
    assert_eq!(start_after(1, DONE.remaining(TOKENS, 0), 500), 500);
    assert_eq!(
        start_after(1000, DONE.remaining(TOKENS, 1_000_000), 500),
        500
    );
    assert_eq!(
        start_after(1000, DONE.remaining(TOKENS, 300).cost(TOKENS, 0), 500),
        200
    );
    assert_eq!(start_after(1, DONE.retry_after(ms(70)), 1), 70);
}

#[test]
fn a_refund_wakes_the_head_and_a_debt_outlasts_a_change_of_quota() {
    let sim = &Sim::default();
    let pool = metered(sim).build();
    let first = |estimate, cost, millis| {
        let job = pool
            .job()
            .cost(TOKENS, estimate)
            .report(move |_| DONE.cost(TOKENS, cost));
        job.spawn_limited(sim.work(millis))
    };
    assert_eq!(
        sim.run(join(first(1000, 200, 5), start_of(sim, &pool, 800))),
        (Ok(0), Ok(5))
    );
    assert_eq!(sim.run(sim.at(2000, || first(100, 1600, 0))), Ok(2000));
    pool.set_meter(TOKENS, Quota::per_second(100).burst(400))
        .unwrap();
    assert_eq!(sim.run(start_of(sim, &pool, 400)), Ok(12_000));
}

#[test]
fn no_reported_delay_is_longer_than_the_cap() {
    const HOUR: u64 = 3_600_000;
    assert_eq!(start_after(1, DONE.retry_after(Duration::MAX), 1), HOUR);

    let sim = &Sim::default();
    let pool = sim.builder(1).max_retry_after(ms(500)).build();
    pool.try_reserve()
        .unwrap()
        .finish(DONE.retry_after(ms(501)))
        .unwrap();
    assert_eq!(pool.paused_for(), Some(ms(500)));
    pool.pause_for(Duration::MAX);
    assert_eq!(pool.paused_for(), Some(Duration::MAX));
}

#[test]
fn a_true_cost_is_charged_in_full_however_long_it_takes_to_pay() {
    const DAY: u64 = 86_400_000;
    let (sim, spent) = (&Sim::default(), &Cell::new(0));
    let daily = Quota::new(1000, ms(DAY)).burst(1000);
    let pool = sim.builder(1).meter(TOKENS, daily).build();
    let job = pool.job().report(|()| DONE.cost(TOKENS, 500));
    let spend = |_| async { spent.set(spent.get() + 500) };
    sim.run_until(DAY, job.map(0..100, spend));
    assert_eq!(spent.get(), 2000);

    assert_eq!(
        start_after(1, DONE.cost(TOKENS, u32::MAX), 1),
        u64::from(u32::MAX) - 999
    );
}

#[test]
fn what_remains_leaves_no_debt_and_a_job_waits_for_its_own_cost() {
    let sim = &Sim::default();
    let pool = metered(sim).max_retry_after(ms(100)).build();
    let slot = pool.try_reserve().unwrap();
    slot.finish(DONE.remaining(TOKENS, 0)).unwrap();
    assert_eq!(sim.run(start_of(sim, &pool, 700)), Ok(700));
}

const WINDOW: Quota = Quota::in_any_window(200, ms(1000), 100);

#[test]
fn late_refunds_do_not_overfill_a_window() {
    let sim = &Sim::default();
    let pool = sim.builder(20).meter(TOKENS, WINDOW).build();
    let job = || pool.job().cost(TOKENS, 100);
    let slow = [(); 10].map(|()| sim.run(job().reserve()).unwrap());
    sim.0.advance(ms(5000));
    let started = slow.map(|slot| {
        slot.finish(DONE.cost(TOKENS, 0)).unwrap();
        100 * u32::from(job().try_reserve().is_ok())
    });
    assert_eq!(started.iter().sum::<u32>(), 100);
}

#[test]
fn a_window_gets_back_as_much_of_an_estimate_as_has_not_refilled() {
    for (millis, left) in [(0, 70), (300, 70), (500, 50), (1000, 0)] {
        let sim = &Sim::default();
        let pool = sim.builder(20).meter(TOKENS, WINDOW).build();
        sim.0.advance(ms(60_000));
        let take = |cost| pool.job().cost(TOKENS, cost).try_reserve().unwrap();
        let slot = take(100);
        sim.0.advance(ms(millis));
        drop(take(pool.meter_available(TOKENS).unwrap()));
        slot.finish(DONE.cost(TOKENS, 30)).unwrap();
        assert_eq!(pool.meter_available(TOKENS), Ok(left), "{millis}");
    }
}

#[test]
fn true_costs_stay_within_every_window_while_no_estimate_is_too_low() {
    for seed in 0..many(50) as u64 {
        let (sim, mut random) = (&Sim::default(), fastrand::Rng::with_seed(seed));
        let pool = sim.builder(20).meter(TOKENS, WINDOW).build();
        let jobs = (0..60).map(|_| {
            let estimate = random.u32(1..=100);
            let cost = random.choice([0, estimate / 2, estimate]).unwrap();
            let millis = random.u64(..6000) >> random.u32(..6);
            let job = pool.job().cost(TOKENS, estimate);
            let job = job.report(move |_| DONE.cost(TOKENS, cost));
            async move { (job.spawn_limited(sim.work(millis)).await.unwrap(), cost) }
        });
        let starts = sim.run(join_all(jobs));
        for &(from, _) in &starts {
            let inside = starts
                .iter()
                .filter(|(at, _)| (from..=from + 1000).contains(at));
            let spent: u32 = inside.map(|(_, cost)| cost).sum();
            assert!(spent <= 200, "seed {seed}: {spent} from {from} ms");
        }
    }
}

#[test]
fn with_no_stated_burst_a_dear_job_starts_and_the_next_waits_out_its_cost() {
    let (sim, quota) = (&Sim::default(), Quota::per_minute(90_000));
    let pool = sim.builder(20).meter(TOKENS, quota).build();
    let jobs = join_all([1500, 1500, 90_000, 1].map(|cost| start_of(sim, &pool, cost)));
    assert_eq!(sim.run(jobs), [0, 1000, 2000, 62_000].map(Ok));
    assert!(matches!(
        now(start_of(sim, &pool, 90_001)),
        Err(TooCostly { burst: 90_000, .. })
    ));

    let _running = sim.run(pool.job().cost(TOKENS, 1500).reserve());
    let mut queued = [1, 2].map(|cost| Task::waiting(start_of(sim, &pool, cost)));
    pool.set_meter(TOKENS, quota.burst(1)).unwrap();
    assert!(matches!(
        queued[1].finish(),
        Err(TooCostly { burst: 1, .. })
    ));
}

#[test]
fn an_urgent_job_does_not_wait_behind_a_costly_one() {
    let sim = &Sim::default();
    let pool = sim
        .builder(20)
        .meter(TOKENS, THOUSAND.starting_empty())
        .build();
    let job = |priority, cost| {
        pool.job()
            .priority(priority)
            .cost(TOKENS, cost)
            .spawn_limited(sim.work(10))
    };
    let starts = join3(
        job(Priority::Low, 1000),
        sim.at(50, || job(Priority::High, 100)),
        sim.at(60, || job(Priority::Low, 1)),
    );
    assert_eq!(sim.run(starts), (Ok(1100), Ok(100), Ok(1101)));
}

#[test]
fn a_servers_delay_holds_back_every_job() {
    for attempts in [1, 3] {
        let (sim, refused) = (&Sim::default(), &Cell::new(0));
        let pool = sim.pool(4);
        let request = |_| async {
            let left = 5000u64.saturating_sub(sim.work(10).await);
            refused.set(refused.get() + u32::from(left > 0));
            if left > 0 { Err(ms(left)) } else { Ok(()) }
        };
        let job = pool
            .job()
            .report(|reply: &Result<(), Duration>| match *reply {
                Ok(()) => DONE,
                Err(wait) => Report::new(Outcome::Overload).retry_after(wait),
            });
        let results = sim.run(job.map(0..1000, request).retry(AT_ONCE.attempts(attempts)));
        let failed = results
            .iter()
            .filter(|&&result| result != Ok(Ok(())))
            .count();
        assert_eq!(
            (refused.get(), failed),
            (4, if attempts == 1 { 4 } else { 0 })
        );
    }
}

#[test]
fn the_latest_delay_wins_and_is_apart_from_pause() {
    let sim = &Sim::default();
    let pool = sim.pool(20);
    pool.pause_for(ms(30_000));
    let steer = async {
        sim.call_at(100, || pool.pause_for(ms(1000))).await;
        sim.call_at(2000, || (pool.pause(), pool.resume())).await;
    };
    let jobs = join_all((0..3).map(|_| pool.spawn_limited(sim.work(10))));
    assert_eq!(sim.run(join(jobs, steer)).0, [Ok(30_000); 3]);
    assert_eq!(pool.paused_for(), None);
}

#[test]
fn a_new_rate_holds_for_the_jobs_that_are_queued() {
    let sim = &Sim::default();
    let pool = sim
        .builder(20)
        .rate(Quota::per_second(1).starting_empty())
        .build();
    let jobs = join_all((0..3).map(|_| pool.spawn_limited(sim.work(10))));
    let (starts, ()) = sim.run(join(jobs, async { pool.set_rate(Quota::per_second(10)) }));
    assert_eq!(starts, [100, 200, 300].map(Ok));

    let sim = &Sim::default();
    let pool = sim.pool(1);
    let jobs = join_all((0..4).map(|_| pool.spawn_limited(sim.work(10))));
    let first_rate = sim.call_at(5, || pool.set_rate(Quota::per_second(10).starting_empty()));
    assert_eq!(
        sim.run(join(jobs, first_rate)).0,
        [0, 105, 205, 305].map(Ok)
    );
}

#[test]
fn jobs_keep_their_order_when_a_restore_makes_tokens_scarce() {
    let sim = &Sim::default();
    let new = || sim.builder(2).rate(Quota::per_second(1).burst(100)).build();
    let (before, pool) = (new(), new());
    drop(before.job().rate_cost(98).try_reserve().unwrap());
    let running = pool.job().weight(2).try_reserve().unwrap();
    let [mut first, mut second] = [(); 2].map(|()| Task::waiting(pool.spawn_limited(sim.work(0))));
    pool.restore(before.save(), Duration::ZERO);
    drop(running);
    assert!(second.settle().is_none());
    assert_eq!(first.finish(), Ok(0));
    assert_eq!(sim.run(second.future.as_mut()), Ok(1000));
}

#[test]
fn a_report_that_names_an_unknown_meter_keeps_its_reply_and_the_rest_of_it_counts() {
    let report = DONE.cost(BYTES, 1).cost(TOKENS, 300).retry_after(ms(5));
    let (read, reply) = (|_: &Result<u8, ()>| report, || ready(Ok(7)));
    for way in ["alone", "retry", "slot", "map", "map with retries"] {
        let pool = metered(&Sim::default()).build();
        let job = pool.job().report(read);
        let result = match way {
            "alone" => now(job.spawn_limited(reply())),
            "retry" => now(job.retry(AT_ONCE, reply)),
            "slot" => now(job.try_reserve().unwrap().run(reply())),
            "map" => now(job.map([()], |()| reply()))[0],
            _ => now(job.map([()], |()| reply()).retry(AT_ONCE))[0],
        };
        assert_eq!(result, Ok(Ok(7)), "{way}");
        assert_eq!(pool.meter_available(TOKENS), Ok(700));
        assert_eq!(pool.paused_for(), Some(ms(5)));
        let stats = pool.stats();
        assert_eq!((stats.completed, stats.succeeded, stats.refused), (1, 1, 0));
        assert_eq!(stats.bad_reports, 1);
    }
}

#[test]
fn a_denial_names_the_longest_wait_among_the_rate_and_the_meters() {
    let pool = metered(&Sim::default()).meter(BYTES, THOUSAND);
    let pool = pool.rate(Quota::per_second(10).burst(2)).build();
    let job = |tokens, bytes| pool.job().cost(TOKENS, tokens).cost(BYTES, bytes);
    assert_eq!(pool.rate_available(), Some(2));
    let _running = [0, 1000].map(|cost| job(cost, cost).try_admit().unwrap());
    assert_eq!(pool.rate_available(), Some(0));
    for (tokens, bytes, wait) in [(20, 30, 100), (200, 30, 200), (200, 300, 300)] {
        let denial = job(tokens, bytes).try_admit().unwrap_err();
        assert_eq!(denial.retry_after(), Some(ms(wait)));
    }
}

#[test]
fn a_cap_on_delays_beyond_64_bits_of_nanoseconds_does_not_wrap() {
    let cap = Duration::from_nanos(u64::MAX) + Duration::from_nanos(1);
    let pool = Sim::default().builder(1).max_retry_after(cap).build();
    let slot = pool.try_reserve().unwrap();
    slot.finish(DONE.retry_after(ms(5))).unwrap();
    assert_eq!(pool.paused_for(), Some(ms(5)));
}

#[test]
fn an_error_names_its_own_meter_and_no_other() {
    let Err(UnknownMeter { meter, .. }) = Sim::default().pool(1).meter(BYTES) else {
        panic!("the pool has no meter");
    };
    assert_eq!(meter.meter().name(), "bytes");
    assert_eq!((meter == BYTES, BYTES == meter), (true, true));
    assert_eq!((meter == TOKENS, TOKENS == meter), (false, false));
}
