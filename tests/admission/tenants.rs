//! Meters, plans and an adaptive limit for each key.

use std::{cell::Cell, future::ready, time::Duration};

use futures_util::future::join;
use permit_pool::{
    Adaptive, Denial, KeyedPool, Meter, Outcome, PerKey, PoolError, Priority, Quota, Report,
    clock::ManualClock,
};

use crate::support::*;

type Tenants = KeyedPool<u32, ManualClock>;

const TOKENS: Meter = Meter::new("tokens");
const DAILY: Meter = Meter::new("daily");
const MINUTE: Duration = Duration::from_secs(60);
const DAY: Duration = Duration::from_secs(86_400);

fn daily(tokens: u32) -> Quota {
    Quota::new(tokens, DAY).burst(tokens)
}

fn one_in(seconds: u64) -> PerKey {
    PerKey::new(4).rate(Quota::new(1, Duration::from_secs(seconds)))
}

#[test]
fn a_refusal_by_one_quota_costs_nothing_of_another_and_tells_the_longer_wait() {
    let sim = &Sim::default();
    let plan = PerKey::new(2).rate(Quota::fixed_window(3, MINUTE));
    let tenants: Tenants = sim
        .pool(9)
        .keyed(plan.meter(DAILY, Quota::fixed_window(30, DAY)));
    let waits = Vec::from_iter((0..3600).map(|_| {
        let answer = tenants.job().key(&1).try_admit();
        sim.0.advance(ms(1000));
        answer
            .err()
            .map(|denial| denial.retry_after().unwrap().as_secs())
    }));
    assert_eq!(waits.iter().filter(|wait| wait.is_none()).count(), 30);
    assert_eq!(
        [waits[3], waits[542], waits[543]],
        [Some(57), None, Some(86_400 - 543)]
    );
    let stats = tenants.key_stats(&1);
    assert_eq!((stats.tokens, stats.meter(DAILY)), (Some(3), Some(0)));
}

#[test]
fn a_denial_tells_the_pools_wait_if_that_is_longer_than_the_keys() {
    let sim = &Sim::default();
    let tenants: Tenants = sim
        .builder(9)
        .rate(Quota::per_minute(1))
        .build()
        .keyed(one_in(10));
    drop(tenants.job().key(&1).try_admit().unwrap());
    let denial: Denial = tenants.job().key(&1).try_admit().unwrap_err();
    assert_eq!(denial.retry_after(), Some(MINUTE));
}

#[test]
fn a_true_cost_goes_to_every_meter_and_what_remains_to_the_first() {
    let sim = &Sim::default();
    let pool = sim.builder(9).meter(TOKENS, daily(5000)).build();
    let tenants: Tenants = pool.keyed(
        PerKey::new(2)
            .meter(TOKENS, daily(1000))
            .meter(DAILY, daily(50)),
    );
    let left = || {
        (
            tenants.key_stats(&1).meter(TOKENS),
            tenants.pool().meter_available(TOKENS),
        )
    };
    let job = || {
        tenants
            .job()
            .key(&1)
            .cost(TOKENS, 300)
            .cost(DAILY, 7)
            .try_reserve()
            .unwrap()
    };
    let done = Report::new(Outcome::Success);

    assert_eq!(job().finish(done.cost(TOKENS, 100).cost(DAILY, 9)), Ok(()));
    assert_eq!(left(), (Some(900), Ok(4900)));
    assert_eq!(job().finish(done.remaining(TOKENS, 20)), Ok(()));
    assert_eq!(left(), (Some(20), Ok(4600)));
    assert_eq!(
        (
            tenants.key_stats(&1).meter(DAILY),
            tenants.stats().bad_reports
        ),
        (Some(34), 0)
    );
}

#[test]
fn a_meter_is_unknown_only_if_nothing_on_the_way_has_it() {
    let sim = &Sim::default();
    let tenants: Tenants = sim.pool(9).keyed(PerKey::new(2).meter(TOKENS, daily(10)));
    tenants.set_key(2, PerKey::new(2));
    let job = |key, meter, cost| {
        now(tenants
            .job()
            .key(&key)
            .cost(meter, cost)
            .spawn_limited(ready(())))
    };
    assert_eq!(job(2, TOKENS, 11), Ok(()));
    assert!(
        matches!(job(1, TOKENS, 11), Err(PoolError::TooCostly { meter, cost: 11, burst: 10, .. }) if meter == TOKENS)
    );
    let unknown = job(1, DAILY, 1).unwrap_err();
    assert!(matches!(unknown, PoolError::UnknownMeter { meter, .. } if meter == DAILY));
    assert_eq!(
        tenants.job().key(&1).cost(DAILY, 1).try_reserve().err(),
        Some(unknown)
    );
    assert_eq!(
        now(tenants
            .map([1], ready)
            .key_by(|&key| key)
            .cost_by(DAILY, |_| 1)),
        [Err(unknown)]
    );

    let slot = tenants.job().key(&1).try_reserve().unwrap();
    assert_eq!(
        slot.finish(Report::new(Outcome::Success).cost(DAILY, 1).cost(TOKENS, 4)),
        Err(unknown)
    );
    assert_eq!(
        (
            tenants.key_stats(&1).meter(TOKENS),
            tenants.stats().bad_reports
        ),
        (Some(6), 1)
    );
}

#[test]
fn a_report_of_more_meters_than_it_holds_is_an_error() {
    let sim = &Sim::default();
    let meters = ["a", "b", "c", "d", "e", "f"].map(Meter::new);
    let pool = sim
        .builder(9)
        .meter(meters[4], daily(9))
        .meter(meters[5], daily(9))
        .build();
    let tenants: Tenants = pool.keyed(
        meters[..4]
            .iter()
            .fold(PerKey::new(1), |plan, &meter| plan.meter(meter, daily(9))),
    );
    let report = meters
        .into_iter()
        .fold(Report::new(Outcome::Success), |report, meter| {
            report.cost(meter, 2)
        });
    let error = tenants
        .job()
        .key(&1)
        .try_reserve()
        .unwrap()
        .finish(report)
        .unwrap_err();
    assert_eq!(
        (error.to_string().as_str(), tenants.stats().bad_reports),
        ("a report can name at most 5 meters", 1)
    );
}

#[test]
fn wrong_settings_are_errors_that_name_them() {
    let four = ["a", "b", "c", "d", "a"]
        .into_iter()
        .fold(PerKey::new(9), |plan, name| {
            plan.meter(Meter::new(name), daily(1))
        });
    let errors = [
        four.try_meter(TOKENS, daily(1)),
        four.try_adaptive(Adaptive::aimd(1..=8)),
    ];
    assert_eq!(
        errors.map(|error| error.unwrap_err().to_string()),
        [
            "a key's number of meters must be from 0 to 4, but is 5",
            "an adaptive key's first limit must be from 1 to 8, but is 9"
        ]
    );
}

#[test]
fn an_upgrade_takes_effect_at_once_and_a_downgrade_stops_at_an_empty_bucket() {
    let sim = &Sim::default();
    let plan = |tokens| {
        PerKey::new(2)
            .rate(daily(tokens))
            .meter(TOKENS, daily(tokens))
    };
    let tenants: Tenants = sim.pool(9).keyed(plan(50_000));
    let left = || Some(tenants.key_stats(&1)).map(|stats| (stats.tokens, stats.meter(TOKENS)));
    drop(
        tenants
            .job()
            .key(&1)
            .cost(TOKENS, 40)
            .try_reserve()
            .unwrap(),
    );
    tenants.set_key(1, plan(5_000_000));
    assert_eq!(left(), Some((Some(4_999_999), Some(4_999_960))));
    tenants.set_key(1, plan(24));
    sim.0.advance(DAY / 24);
    assert_eq!(left(), Some((Some(24), Some(1))));
}

#[test]
fn a_key_that_gains_a_rate_or_a_slower_one_counts_its_last_start() {
    for default in [PerKey::new(4), PerKey::new(4).rate(Quota::per_second(5))] {
        let sim = &Sim::default();
        let hosts: Tenants = sim.pool(9).keyed(default);
        let job = || hosts.job().key(&1).spawn_limited(sim.work(0));
        assert_eq!(
            [sim.run(job()), sim.run(sim.at(500, job))],
            [Ok(0), Ok(500)]
        );
        sim.0.advance(ms(300));
        hosts.set_key(1, one_in(10));
        assert_eq!(sim.run(job()), Ok(10_500));
    }
}

#[test]
fn a_keys_own_settings_win_over_a_jobs_which_win_over_the_default() {
    let sim = &Sim::default();
    let tenants: Tenants = sim.pool(9).keyed(PerKey::new(1));
    tenants.set_key(1, PerKey::new(5));
    tenants.set_key_for(2, PerKey::new(6), MINUTE).unwrap();
    for key in 1..=3 {
        drop(
            tenants
                .job()
                .key_settings(PerKey::new(3))
                .key(&key)
                .try_reserve(),
        );
    }
    drop(tenants.job().key(&4).try_reserve());
    tenants.set_default(PerKey::new(2));
    let limits = || [1, 2, 3, 4, 5].map(|key| tenants.key_stats(&key).limit);
    assert_eq!(limits(), [5, 6, 3, 2, 2]);

    // A plan keeps no key stored.
    sim.0.advance(2 * MINUTE);
    drop(tenants.job().key(&9).try_reserve());
    assert_eq!((limits(), tenants.stored_keys()), ([5, 2, 2, 2, 2], 2));
}

#[test]
fn a_job_that_waits_under_learned_settings_starts_when_they_end() {
    let sim = &Sim::default();
    let hosts: Tenants = sim.pool(9).keyed(PerKey::new(2));
    hosts.set_key_for(1, PerKey::new(1), MINUTE).unwrap();
    let _running = hosts.job().key(&1).try_reserve().unwrap();
    assert_eq!(
        sim.run(hosts.job().key(&1).spawn_limited(sim.work(0))),
        Ok(60_000)
    );
}

#[test]
fn learned_settings_stay_within_the_cap_and_leave_in_time() {
    let sim = &Sim::default();
    let hosts: Tenants = sim.pool(9).keyed(PerKey::new(2));
    hosts.set_max_keys(1000).unwrap();
    let (count, most) = (many(200_000) as u32, &Cell::new(0));
    let learn = |host| {
        most.set(most.get().max(hosts.stored_keys()));
        ready(hosts.set_key_for(host, one_in(1), MINUTE))
    };
    let results = sim.run(hosts.map(0..count, learn).key_by(|&host| host));
    assert!(results.iter().all(|result| *result == Ok(Ok(()))));
    assert_eq!(
        (most.get(), sim.millis()),
        (
            1000.min(count as usize),
            u64::from((count - 1) / 1000) * 60_000
        )
    );

    sim.0.advance(2 * MINUTE);
    (0..300).for_each(|_| drop(hosts.job().key(&0).try_reserve()));
    assert_eq!(hosts.stored_keys(), 1);
}

#[test]
fn a_key_whose_endless_delay_is_lifted_starts_its_job_and_leaves() {
    let sim = &Sim::default();
    let hosts: Tenants = sim.pool(9).keyed(PerKey::new(2));
    hosts.pause_key_for(&1, Duration::MAX).unwrap();
    sim.0.advance(MINUTE);
    drop(hosts.job().key(&2).try_reserve());
    let mut job = Task::waiting(hosts.job().key(&1).spawn_limited(ready(())));
    hosts.end_key_delay(&1);
    assert_eq!(job.finish(), Ok(()));
    sim.0.advance(MINUTE);
    drop(hosts.job().key(&3).try_reserve());
    assert_eq!(hosts.stored_keys(), 1);
}

/// When the healthy hosts of 20 were done with 10 s of work, and the limits of the pool and of host 0.
fn crawl(per_host: PerKey, overloaded: u32, overload_takes: u64) -> (u64, usize, usize) {
    let (sim, done) = (&Sim::default(), &Cell::new(0));
    let hosts: Tenants = sim
        .builder(50)
        .adaptive(Adaptive::aimd(1..=50))
        .build()
        .keyed(per_host);
    let fetch = |page: u32| async move {
        if page % 20 < overloaded {
            sim.work(overload_takes).await;
            return Outcome::Overload;
        }
        done.set(sim.work(100).await + 100);
        Outcome::Success
    };
    let job = hosts.job().outcome(|outcome: &Outcome| *outcome);
    sim.run(job.map(0..4000, fetch).key_by(|page| page % 20));
    (done.get(), hosts.stats().limit, hosts.key_stats(&0).limit)
}

#[test]
fn one_overloaded_key_slows_itself_and_not_the_pool() {
    let adaptive = PerKey::new(2).adaptive(Adaptive::aimd(1..=2));
    for per_host in [PerKey::new(2), adaptive] {
        for overload_takes in [1, 100] {
            let (done, _, own_limit) = crawl(per_host, 1, overload_takes);
            assert_eq!(
                (done, own_limit),
                (10_000, 1),
                "{per_host:?} {overload_takes}"
            );
        }
        assert_eq!(crawl(per_host, 20, 100).1, 1);
    }
}

#[test]
fn an_adaptive_key_grows_back_and_runs_a_heavy_job_alone() {
    let sim = &Sim::default();
    let hosts: Tenants = sim
        .pool(50)
        .keyed(PerKey::new(2).adaptive(Adaptive::aimd(1..=8)));
    let job = || hosts.job().key(&1);
    let light = job().try_reserve().unwrap();
    let mut heavy = Task::waiting(job().weight(8).reserve());
    drop(light);
    drop(heavy.finish().unwrap());
    assert!(matches!(
        now(job().weight(9).reserve()),
        Err(PoolError::TooHeavyForKey { limit: 8, .. })
    ));
    sim.run(job().map(0..99, |_| sim.work(1)));
    assert_eq!(hosts.key_stats(&1).limit, 8);
}

#[test]
fn inputs_that_wait_for_one_key_start_by_priority() {
    let sim = &Sim::default();
    let hosts: Tenants = sim.pool(9).keyed(PerKey::new(1));
    let priorities = [
        Priority::Low,
        Priority::Low,
        Priority::Normal,
        Priority::High,
    ];
    let map = hosts.map(priorities, |_| sim.work(10)).key_by(|_| 1);
    assert_eq!(
        sim.run(map.priority_by(|&priority| priority)),
        [0, 30, 20, 10].map(Ok)
    );
}

#[test]
fn each_input_of_a_map_without_keys_meets_other_jobs_at_its_own_priority() {
    let sim = &Sim::default();
    let pool = sim.pool(1);
    let priorities = [Priority::Low, Priority::High, Priority::Low, Priority::High];
    let map = pool
        .map(priorities, |_| sim.work(10))
        .priority_by(|&priority| priority);
    let other = sim.at(5, || pool.spawn_limited(sim.work(10)));
    assert_eq!(
        sim.run(join(map.into_future(), other)),
        ([0, 10, 30, 40].map(Ok).to_vec(), Ok(20))
    );
}

#[test]
fn a_downgrade_and_an_upgrade_forgive_nothing() {
    for quota in [daily, |tokens| Quota::fixed_window(tokens, DAY)] {
        let plan = |tokens| PerKey::new(2).meter(TOKENS, quota(tokens));
        for (small, restarts) in [
            (plan(100), false),
            (PerKey::new(2), false),
            (plan(100), true),
        ] {
            let sim = &Sim::default();
            let mut tenants: Tenants = sim.pool(9).keyed(plan(2_000));
            drop(
                tenants
                    .job()
                    .key(&1)
                    .cost(TOKENS, 1_900)
                    .try_reserve()
                    .unwrap(),
            );
            drop(tenants.job().key(&1).key_settings(small));
            sim.0.advance(ms(2_000));
            drop(tenants.job().key(&2));
            if restarts {
                let saved = tenants.save();
                tenants = sim.pool(9).keyed(small);
                tenants.restore(saved, Duration::ZERO);
            }
            tenants.set_key(1, plan(500));
            assert_eq!(tenants.key_stats(&1).meter(TOKENS), Some(0));
            tenants.set_key(1, plan(2_000));
            assert_eq!(
                tenants.key_stats(&1).meter(TOKENS),
                Some(100),
                "{small:?} {restarts}"
            );
            sim.0.advance(DAY - ms(2_000));
            assert_eq!(tenants.key_stats(&1).meter(TOKENS), Some(2_000));
        }
    }
}

#[test]
fn learned_settings_with_no_time_to_live_end_at_once() {
    let sim = Sim::default();
    let hosts: KeyedPool<u8, _> = sim.pool(9).keyed(PerKey::new(1));
    let running = hosts.job().key(&0).try_reserve().unwrap();
    let mut waiting = Task::waiting(hosts.job().key(&0).reserve());
    hosts.set_key_for(0, one_in(60), Duration::ZERO).unwrap();
    drop(running);
    assert!(waiting.finish().is_ok());
}

#[test]
fn a_key_returns_to_its_jobs_settings_with_all_that_it_has_spent() {
    let (sim, plan) = (&Sim::default(), |cap| {
        PerKey::new(1).meter(DAILY, daily(cap))
    });
    let tenants: Tenants = sim.pool(9).keyed(plan(500));
    let job = |cost| {
        let job = tenants.job().key(&0).key_settings(plan(50_000));
        job.cost(DAILY, cost).spawn_limited(sim.work(0))
    };
    assert_eq!(now(job(40_000)), Ok(0));
    let waiting = job(6_000);
    tenants.set_key_for(0, plan(41_000), MINUTE).unwrap();
    assert_eq!(sim.run(waiting), Ok(60_000));
    // That minute has brought 28 tokens.
    assert_eq!(tenants.key_stats(&0).meter(DAILY), Some(4_028));
}
