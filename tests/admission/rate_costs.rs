//! A job's own cost on a rate, with keys and without.

use std::future::ready;

use futures_util::future::{join, join_all};
use permit_pool::{KeyedPool, PerKey, PoolError, Priority, Quota, SharedPool, clock::ManualClock};

use crate::{AT_ONCE, support::*};

/// One token in 10 ms.
const RATE: Quota = Quota::per_second(100).burst(50);

/// Runs `test` on a pool with that rate, and on one that also has keys.
fn on_both(test: impl Fn(&Sim, &SharedPool<ManualClock>)) {
    for has_keys in [false, true] {
        println!("has keys: {has_keys}");
        let sim = Sim::default();
        let pool = sim.builder(8).rate(RATE).build().shared();
        let _keys = has_keys.then(|| pool.keyed::<u8>(PerKey::new(8)));
        test(&sim, &pool);
        assert_idle(&pool);
    }
}

#[track_caller]
fn too_costly<T>(result: Result<T, PoolError>) -> (u32, u32) {
    match result {
        Err(PoolError::TooCostlyForRate { cost, burst, .. }) => (cost, burst),
        other => panic!("{:?}", other.map(drop)),
    }
}

#[test]
fn jobs_pay_their_costs_in_order_and_the_urgent_first() {
    on_both(|sim, pool| {
        let job = |cost| pool.job().rate_cost(cost);
        let frames = [50, 30, 1, 0, 20].map(|cost| job(cost).spawn_limited(sim.work(0)));
        let alarm = sim.at(10, || {
            job(5).priority(Priority::High).spawn_limited(sim.work(0))
        });
        let (frames, alarm) = sim.run(join(join_all(frames), alarm));
        assert_eq!(
            (frames, alarm),
            ([0, 350, 360, 360, 560].map(Ok).into(), Ok(50))
        );
    });
}

#[test]
fn a_cheap_job_does_not_pass_a_dear_one_when_tokens_are_left() {
    on_both(|sim, pool| {
        let all = pool
            .job()
            .weight(8)
            .rate_cost(0)
            .spawn_limited(sim.work(10));
        let jobs = [10, 45, 1].map(|cost| pool.job().rate_cost(cost).spawn_limited(sim.work(0)));
        assert_eq!(sim.run(join(all, join_all(jobs))).1, [10, 60, 70].map(Ok));
    });
}

#[test]
fn each_attempt_and_each_input_pays() {
    on_both(|sim, pool| {
        let retry = pool
            .job()
            .rate_cost(7)
            .retry(AT_ONCE.attempts(3), || ready(Err::<(), ()>(())));
        assert_eq!(
            (sim.run(retry), pool.rate_available()),
            (Ok(Err(())), Some(29))
        );
        let starts = sim.run(
            pool.map([30, 51, 2], |_| sim.work(0))
                .rate_cost_by(|&cost| cost),
        );
        assert_eq!(
            (starts[0], too_costly(starts[1]), starts[2]),
            (Ok(10), (51, 50), Ok(30))
        );
        let wait = pool
            .job()
            .rate_cost(9)
            .try_admit()
            .unwrap_err()
            .retry_after();
        assert_eq!(wait, Some(ms(90)));
    });
}

#[test]
fn a_cost_above_the_burst_is_refused_also_once_it_has_queued() {
    on_both(|sim, pool| {
        let job = |cost| pool.job().rate_cost(cost).spawn_limited(sim.work(0));
        assert_eq!(
            now(job(51)).unwrap_err().to_string(),
            "the job's cost of 51 on a rate exceeds the most that one job can cost, 50: give the quota a larger burst"
        );
        assert_eq!(too_costly(pool.job().rate_cost(51).try_reserve()), (51, 50));
        let lower = sim.call_at(10, || pool.set_rate(RATE.burst(20)));
        let (results, ()) = sim.run(join(join_all([50, 40, 5, 30, 5].map(job)), lower));
        assert_eq!(
            [results[1], results[3]].map(too_costly),
            [(40, 20), (30, 20)]
        );
        assert_eq!([results[0], results[2], results[4]], [0, 50, 100].map(Ok));
        assert_eq!(pool.stats().refused, 4);
    });
}

#[test]
fn a_keys_rate_takes_the_cost_too() {
    let sim = Sim::default();
    let per_key = PerKey::new(8).rate(Quota::per_second(10).burst(10));
    let pool: KeyedPool<u8, _> = sim.builder(8).rate(RATE).build().keyed(per_key);
    let job = |(key, cost)| {
        pool.job()
            .key(&key)
            .rate_cost(cost)
            .spawn_limited(sim.work(0))
    };
    let starts = sim.run(join_all([(0, 10), (0, 4), (1, 10), (1, 11)].map(job)));
    assert_eq!(starts[..3], [0, 400, 0].map(Ok));
    assert_eq!(
        (too_costly(starts[3]), pool.pool().rate_available()),
        ((11, 10), Some(46))
    );
}

#[test]
fn keys_share_a_rate_that_binds_by_cost() {
    let sim = Sim::default();
    let pool: KeyedPool<u32, _> = sim.builder(8).rate(RATE).build().keyed(PerKey::new(8));
    let spent = [0, 0].map(std::cell::Cell::new);
    let tenant = |key: u32, cost: u32| {
        let spent = &spent[key as usize];
        let map = pool.job().key(&key).rate_cost(cost);
        map.map(0.., move |_| ready(spent.replace(spent.get() + cost)))
            .for_each(|_| ready(()))
    };
    sim.run_until(20_000, join(tenant(0, 20), tenant(1, 1)));
    let spent = spent.map(|spent| spent.get());
    assert!(
        spent.iter().all(|own| (950..1100).contains(own)),
        "{spent:?}"
    );
}

#[test]
fn keys_share_the_rate_of_a_second_key_or_an_upstream_by_cost() {
    for is_upstream in [false, true] {
        let sim = Sim::default();
        let pool: KeyedPool<u32, _> = sim.pool(8).keyed(PerKey::new(8));
        let shared = PerKey::new(8).rate(RATE);
        let (addresses, upstreams) = (pool.second_keys::<u8>(shared), pool.upstreams([shared]));
        let spent = [0, 0].map(std::cell::Cell::new);
        let worker = async |key: u32, cost: u32| loop {
            let job = pool.job().key(&key).rate_cost(cost);
            let slot = match is_upstream {
                true => job.via(&upstreams).reserve().await.unwrap().1,
                false => job.also(&addresses, &7).reserve().await.unwrap(),
            };
            let spent = &spent[key as usize];
            let spend = async { spent.set(spent.get() + cost) };
            slot.run(spend).await;
        };
        let workers = [(0, 20), (0, 20), (1, 1), (1, 1)].map(|(key, cost)| worker(key, cost));
        sim.run_until(20_000, join_all(workers));
        let spent = spent.map(|spent| spent.get());
        assert!(
            spent.iter().all(|own| (950..1100).contains(own)),
            "{spent:?}"
        );
    }
}
