//! What the keys of one pool share: whatever is scarce, the table, and the pool itself.

use std::{
    cell::Cell,
    future::{pending, ready},
};

use futures_util::StreamExt;
use futures_util::future::{join, join_all};
use permit_pool::{KeyedPool, Meter, PerKey, Quota};

use crate::{keys::Keyed, support::*};

const TOKENS: Meter = Meter::new("tokens");

fn two_tenants_on_a_meter(sim: &Sim) -> KeyedPool<usize, permit_pool::clock::ManualClock> {
    let quota = Quota::per_second(1000).burst(100).starting_empty();
    let pool = sim.builder(20).meter(TOKENS, quota).build();
    pool.keyed(PerKey::new(4))
}

#[test]
fn one_map_shares_a_meter_between_keys_whose_inputs_come_one_key_after_another() {
    for as_stream in [false, true] {
        let (sim, used) = (&Sim::default(), &[Cell::new(0), Cell::new(0)]);
        let pool = two_tenants_on_a_meter(sim);
        let work = |input: usize| ready(used[input / 1000].replace(used[input / 1000].get() + 100));
        let map = pool.job().cost(TOKENS, 100).map(0..2000, work);
        let map = map.key_by(|input| input / 1000);
        match as_stream {
            true => sim.run_until(10_050, map.unordered().count()),
            false => sim.run_until(10_050, map.for_each(|_| ready(()))),
        }
        assert_eq!(used.each_ref().map(Cell::get), [5000, 5000], "{as_stream}");
    }
}

#[test]
fn keys_share_a_meter_by_their_true_costs_whatever_they_estimate() {
    let (sim, used) = (&Sim::default(), &[Cell::new(0), Cell::new(0)]);
    let pool = two_tenants_on_a_meter(sim);
    let tenant = |key: usize, estimate: u32| {
        let report =
            |_: &u32| permit_pool::Report::new(permit_pool::Outcome::Success).cost(TOKENS, 50);
        let job = pool.job().key(&key).cost(TOKENS, estimate).report(report);
        let work = move |_| ready(used[key].replace(used[key].get() + 50));
        job.map(0u32.., work).for_each(|_| ready(()))
    };
    sim.run_until(20_000, join(tenant(0, 100), tenant(1, 10)));
    assert_eq!(used.each_ref().map(Cell::get), [9950, 9950]);
}

#[test]
fn keys_share_a_meter_that_binds_by_cost_and_slots_by_weight() {
    // Each tenant's tokens after 20 s. With one slot and jobs of 200 ms, the meter overflows.
    for (limit, millis, expected) in [
        (100, 0, [10_000, 10_000]),
        (1, 0, [10_000, 10_000]),
        (1, 200, [5000, 50]),
    ] {
        for as_maps in [false, true] {
            let (sim, used) = (&Sim::default(), &[Cell::new(0), Cell::new(0)]);
            let quota = Quota::per_second(1000).burst(100).starting_empty();
            let pool: KeyedPool<usize, _> = sim
                .builder(limit)
                .meter(TOKENS, quota)
                .build()
                .keyed(PerKey::new(100));
            let tenant = |key: usize, cost: u32| {
                let job = pool.job().key(&key).cost(TOKENS, cost);
                let work = move |_| async move {
                    used[key].set(used[key].get() + cost);
                    sim.work(millis).await
                };
                let caller = move |job: permit_pool::Job<_>| async move {
                    loop {
                        job.clone().spawn_limited(work(0)).await.unwrap();
                    }
                };
                async move {
                    match as_maps {
                        true => job.map(0u32.., work).for_each(|_| ready(())).await,
                        false => drop(join_all([job.clone(), job].map(caller)).await),
                    }
                }
            };
            sim.run_until(20_000, join(tenant(0, 100), tenant(1, 1)));
            let used = used.each_ref().map(Cell::get);
            let is_close = |at: usize| used[at].abs_diff(expected[at]) <= expected[at] / 25;
            assert!(
                is_close(0) && is_close(1),
                "{used:?} at {limit}, {millis}, {as_maps}"
            );
        }
    }
}

#[test]
fn two_tenants_maps_divide_the_slots_by_their_shares() {
    let (sim, starts) = (&Sim::default(), &[Cell::new(0), Cell::new(0)]);
    let pool: KeyedPool<usize, _> = sim.pool(8).keyed(PerKey::new(8));
    pool.set_key(1, PerKey::new(8).share(3));
    let tenant = |key: usize| {
        let work = move |_| {
            starts[key].set(starts[key].get() + u32::from(sim.millis() > 0));
            sim.work(10)
        };
        pool.job()
            .key(&key)
            .map(0u32.., work)
            .for_each(|_| ready(()))
    };
    sim.run_until(1005, join(tenant(0), tenant(1)));
    assert_eq!(starts.each_ref().map(Cell::get), [200, 600]);
}

#[test]
fn idle_keys_leave_while_one_key_stays_busy() {
    let sim = &Sim::default();
    let pool: KeyedPool<u32, _> = sim.pool(4).keyed(PerKey::new(1));
    let run = |key| {
        sim.run(pool.job().key(&key).spawn_limited(sim.work(0)))
            .unwrap()
    };
    (1..=2000).for_each(|key| _ = run(key));
    assert_eq!(pool.stored_keys(), 2000);
    sim.0.advance(ms(1000));
    (0..500).for_each(|_| _ = run(0));
    assert_eq!(pool.stored_keys(), 1);
}

#[test]
fn steering_wakes_only_those_whom_it_starts_or_refuses() {
    let sim = &Sim::default();
    let quota = |burst| Quota::per_second(1_000_000).burst(burst);
    let pool: Keyed = sim
        .builder(9)
        .meter(TOKENS, quota(1000))
        .build()
        .keyed(PerKey::new(3));
    let job = |weight, cost| pool.job().key(&'A').weight(weight).cost(TOKENS, cost);
    let _running = job(3, 1).try_reserve().unwrap();
    let asked = |n: usize| [(3, 1), (1, 600)].get(n % 5000).copied().unwrap_or((1, 1));
    let waiting = Vec::from_iter(
        (0..10_000)
            .map(asked)
            .map(|(weight, cost)| Task::waiting(job(weight, cost).reserve())),
    );
    let woken = || Vec::from_iter((0..10_000).filter(|&n| waiting[n].is_woken()));

    pool.set_key('A', PerKey::new(3).share(2));
    pool.pool().set_meter(TOKENS, quota(600)).unwrap();
    assert_eq!(woken(), [0; 0]);
    pool.set_key('A', PerKey::new(2));
    assert_eq!(woken(), [0, 5000]);
    pool.pool().set_meter(TOKENS, quota(599)).unwrap();
    assert_eq!(woken(), [0, 1, 5000, 5001]);
    pool.set_key('A', PerKey::new(5));
    assert_eq!(woken(), [0, 1, 2, 3, 5000, 5001]);
}

#[test]
fn a_pool_that_is_in_use_can_be_given_keys() {
    for rate in [None, Some(Quota::per_second(1000).burst(9))] {
        let sim = &Sim::default();
        let pool = sim.pool(1).shared();
        rate.into_iter().for_each(|quota| pool.set_rate(quota));
        let running = pool.try_reserve().unwrap();
        let mut lone = Task::waiting(pool.reserve());
        let mut map = Task::waiting(pool.map([()], |()| ready(())));

        let keyed: Keyed = pool.keyed(PerKey::new(1));
        assert!(lone.settle().is_none() && map.settle().is_none());
        let mut with_key = Task::waiting(keyed.job().key(&'A').reserve());
        assert_eq!((pool.stats().running, pool.stats().queued), (1, 3));
        drop(running);
        drop(lone.finish().unwrap());
        drop(with_key.finish().unwrap());
        assert_eq!(map.finish(), [Ok(())]);
        assert_idle(&pool);
    }
}

#[test]
fn a_slot_that_was_granted_before_the_keys_came_reaches_them_when_it_is_dropped() {
    let pool = Sim::default().pool(1).shared();
    let running = pool.try_reserve().unwrap();
    let granted = Task::waiting(pool.reserve());
    drop(running);
    let keyed: Keyed = pool.keyed(PerKey::new(1));
    let mut with_key = Task::waiting(keyed.job().key(&'A').reserve());
    drop(granted);
    assert!(with_key.finish().is_ok());
}

#[test]
fn two_sets_of_keys_share_one_pool_and_each_leaves_with_its_last_handle() {
    let sim = &Sim::default();
    let pool = sim.pool(2).shared();
    let (letters, numbers): (Keyed, KeyedPool<u8, _>) =
        (pool.keyed(PerKey::new(1)), pool.keyed(PerKey::new(2)));
    let letter = Task::waiting(letters.job().key(&'A').spawn_limited(pending::<()>()));
    let _number = numbers.job().key(&0).try_reserve().unwrap();
    let mut waiting = Task::waiting(numbers.job().key(&0).reserve());
    assert_eq!((letters.stored_keys(), numbers.stored_keys()), (1, 1));
    drop((letters, letter));
    assert!(waiting.finish().is_ok());
}

#[test]
fn a_stream_gets_its_share_of_slots_against_a_busy_rival() {
    for (limit, share, expected) in [
        (1, 9, [900, 100]),
        (4, 3, [3000, 1000]),
        (4, 1, [2000, 2000]),
    ] {
        let (sim, started) = (&Sim::default(), &[Cell::new(0), Cell::new(0)]);
        let pool: KeyedPool<usize, _> = sim.pool(limit).keyed(PerKey::new(4));
        pool.set_key(0, PerKey::new(4).share(share));
        let tenant = |key: usize| {
            pool.job().key(&key).map(0u32.., move |_| {
                started[key].set(started[key].get() + u32::from(sim.millis() >= 100));
                sim.work(10)
            })
        };
        let stream = tenant(0).unordered().count();
        sim.run_until(10_095, join(stream, tenant(1).for_each(|_| ready(()))));
        assert_eq!(started.each_ref().map(Cell::get), expected, "{limit} slots");
    }
}
