//! Second keys and upstreams.

use std::{
    cell::{Cell, RefCell},
    future::ready,
    time::Duration,
};

use futures_util::{
    StreamExt,
    future::{join, join_all},
};
use permit_pool::{
    Adaptive, KeyedPool, Meter, Outcome, PerKey, PoolError, Quota, Report, clock::ManualClock,
};

use crate::{AT_ONCE, support::*};

type Tenants = KeyedPool<usize, ManualClock>;

const TOKENS: Meter = Meter::new("tokens");

#[test]
fn a_job_takes_both_keys_when_it_starts_and_holds_nothing_before() {
    let sim = &Sim::default();
    let hosts: Tenants = sim.pool(9).keyed(PerKey::new(2).rate(Quota::per_minute(6)));
    let addresses = hosts.second_keys::<u8>(PerKey::new(1));
    let job = |host: usize, millis| {
        hosts
            .job()
            .key(&host)
            .also(&addresses, &7)
            .spawn_limited(sim.work(millis))
    };
    let idle = sim.call_at(5_000, || {
        (
            hosts.stats().in_use,
            hosts.key_stats(&1),
            addresses.key_stats(&7),
        )
    });
    let (starts, (in_use, host, address)) =
        sim.run(join(join_all([job(0, 9_900), job(1, 0), job(1, 0)]), idle));
    assert_eq!(starts, [0, 9_900, 19_900].map(Ok));
    assert_eq!(
        (in_use, host.in_use, host.tokens, address.queued),
        (1, 0, Some(1), 2)
    );
}

#[test]
fn a_map_looks_past_a_busy_second_key() {
    let sim = &Sim::default();
    let hosts: Tenants = sim.pool(9).keyed(PerKey::new(2));
    let addresses = hosts.second_keys(PerKey::new(1));
    let map = hosts.map(0..5, |_| sim.work(10)).key_by(|&host| host);
    assert_eq!(
        sim.run(map.also_by(&addresses, |&host| host / 3)),
        [0, 10, 20, 0, 10].map(Ok)
    );
}

#[test]
fn second_keys_have_a_cap_and_a_bound_and_leave() {
    let sim = &Sim::default();
    let hosts: Tenants = sim.pool(9).keyed(PerKey::new(2));
    let addresses = hosts.second_keys::<usize>(PerKey::new(1).max_queued(1));
    addresses.set_max_keys(1).unwrap();
    let job = |host, address| hosts.job().key(&host).also(&addresses, &address).reserve();
    let held = (now(job(0, 0)).unwrap(), Task::waiting(job(1, 0)));
    assert_eq!(now(job(2, 0)).err(), Some(PoolError::QueueFull));
    assert!(matches!(
        now(job(2, 1)),
        Err(PoolError::TooManyKeys { max_keys: 1, .. })
    ));
    drop(held);
    let map = hosts.map(0..3, |_| sim.work(10)).key_by(|&host| host);
    assert_eq!(
        sim.run(map.also_by(&addresses, |&host| host)),
        [0, 10, 20].map(Ok)
    );
}

#[test]
fn a_job_keeps_its_second_key_and_its_upstreams_when_their_handles_go() {
    let sim = &Sim::default();
    let hosts: Tenants = sim.pool(9).keyed(PerKey::new(2));
    let (addresses, upstreams) = (
        hosts.second_keys::<u8>(PerKey::new(1)),
        hosts.upstreams([PerKey::new(5)]),
    );
    let job = hosts.job().also(&addresses, &7).via(&upstreams);
    drop((addresses, upstreams));
    let _others = hosts.upstreams([PerKey::new(5); 4]);
    assert_eq!(
        sim.run(join_all(
            [job.clone(), job].map(|job| job.run(|_| sim.work(10)))
        )),
        [0, 10].map(Ok)
    );
}

#[test]
fn wrong_upstreams_are_errors_that_name_the_cause() {
    let sim = &Sim::default();
    let [tenants, other]: [Tenants; 2] = [(); 2].map(|()| sim.pool(9).keyed(PerKey::new(2)));
    let one = PerKey::new(1);
    let errors = [&[][..], &[one.share(2)], &[one, one.max_queued(3)]];
    assert_eq!(
        errors.map(|each| tenants
            .try_upstreams(each.iter().copied())
            .unwrap_err()
            .to_string()),
        [
            "the number of upstreams must be from 1 to 65535, but is 0",
            "an upstream's share must be from 1 to 1, but is 2",
            "an upstream's number of `max_queued` bounds must be from 0 to 0, but is 1",
        ]
    );
    let upstreams = tenants.upstreams([one, PerKey::new(2)]);
    assert_eq!(
        panic_message(|| upstreams.stats(2)),
        "an upstream's index must be from 0 to 1, but is 2"
    );
    assert_eq!(
        panic_message(|| other.job().via(&upstreams)),
        "second keys and upstreams serve only the pool that made them"
    );
    let heavy = |weight| {
        tenants
            .job()
            .weight(weight)
            .via(&upstreams)
            .try_reserve()
            .map(|(index, _)| index)
    };
    assert_eq!(heavy(2), Ok(1));
    assert!(matches!(
        heavy(3),
        Err(PoolError::TooHeavyForKey { weight: 3, .. })
    ));
}

#[test]
fn upstreams_add_up_and_take_jobs_in_turn() {
    let sim = &Sim::default();
    let tenants: Tenants = sim.pool(50).keyed(PerKey::new(50));
    let upstreams = tenants.upstreams([PerKey::new(50).rate(Quota::per_minute(6).burst(6)); 4]);
    let job = |_| {
        tenants
            .job()
            .key(&0)
            .via(&upstreams)
            .run(|index| ready(Ok::<_, ()>((sim.millis(), index))))
    };
    let starts = sim.run(join_all((0..30).map(job)));
    let expected =
        (0..30usize).map(|at| Ok(Ok((10_000 * (at as u64 / 4).saturating_sub(5), at % 4))));
    assert_eq!(starts, Vec::from_iter(expected));
}

#[test]
fn the_upstream_with_the_most_room_is_chosen() {
    let sim = &Sim::default();
    let tenants: Tenants = sim.pool(50).keyed(PerKey::new(50));
    let metered = PerKey::new(9).meter(TOKENS, Quota::per_hour(40).burst(40));
    let upstreams = tenants.upstreams([PerKey::new(2), metered]);
    let slots =
        [(); 6].map(|()| now(tenants.job().cost(TOKENS, 10).via(&upstreams).reserve()).unwrap());
    assert_eq!(slots.each_ref().map(|slot| slot.0), [1, 1, 0, 1, 0, 1]);
    let denial = tenants
        .job()
        .cost(TOKENS, 10)
        .via(&upstreams)
        .try_admit()
        .unwrap_err();
    assert_eq!(denial.retry_after(), Some(Duration::from_secs(900)));
}

#[test]
fn after_a_429_the_job_goes_to_another_upstream_and_the_tenant_goes_on() {
    let (sim, calls) = (&Sim::default(), &RefCell::new(Vec::new()));
    let tenants: Tenants = sim.pool(50).keyed(PerKey::new(1));
    let upstreams = tenants.upstreams([PerKey::new(9), PerKey::new(1)]);
    let report = |reply: &Result<(), ()>| match reply {
        Ok(()) => Report::new(Outcome::Success),
        Err(()) => Report::new(Outcome::Overload).retry_after(ms(30_000)),
    };
    let call = |index| {
        calls.borrow_mut().push((sim.millis(), index));
        ready(if index == 0 { Err(()) } else { Ok(()) })
    };
    // The delay is longer than the time limit, but is not this job's.
    let retry = AT_ONCE.attempts(2).time_limit(ms(1000));
    let job = || {
        tenants
            .job()
            .key(&0)
            .report(report)
            .via(&upstreams)
            .retry(retry, call)
    };
    assert_eq!([sim.run(job()), sim.run(job())], [Ok(Ok(())); 2]);
    assert_eq!(*calls.borrow(), [(0, 0), (0, 1), (0, 1)]);
    assert_eq!(
        (
            upstreams.stats(0).paused_for,
            tenants.key_stats(&0).paused_for
        ),
        (Some(ms(30_000)), None)
    );

    upstreams.end_delay(0);
    upstreams.pause_for(1, ms(5_000));
    assert_eq!((sim.run(job()), sim.millis()), (Ok(Err(())), 0));
}

#[test]
fn retries_go_round_the_upstreams_though_the_first_has_most_room() {
    let (sim, calls) = (&Sim::default(), &RefCell::new(Vec::new()));
    let tenants: Tenants = sim.pool(50).keyed(PerKey::new(1));
    let upstreams = tenants.upstreams([9, 5, 1].map(PerKey::new));
    let call = |index| {
        calls.borrow_mut().push(index);
        ready(Err::<(), _>(()))
    };
    assert_eq!(
        sim.run(
            tenants
                .job()
                .via(&upstreams)
                .retry(AT_ONCE.attempts(6), call)
        ),
        Ok(Err(()))
    );
    assert_eq!(*calls.borrow(), [0, 1, 2, 0, 1, 2]);
}

#[test]
fn an_outcome_goes_to_the_first_limit_that_adapts() {
    let sim = &Sim::default();
    let adaptive = PerKey::new(8).adaptive(Adaptive::aimd(1..=8));
    let tenants: Tenants = sim.pool(50).keyed(adaptive);
    let upstreams = tenants.upstreams([adaptive, PerKey::new(8)]);
    let overload = |key| {
        let (index, slot) = tenants
            .job()
            .key(&key)
            .via(&upstreams)
            .try_reserve()
            .unwrap();
        slot.finish(Outcome::Overload.into()).unwrap();
        (upstreams.stats(index).limit, tenants.key_stats(&key).limit)
    };
    assert_eq!([overload(0), overload(1)], [(7, 8), (8, 7)]);
}

#[test]
fn tenants_share_the_upstreams_tokens_by_share_and_true_cost() {
    let (sim, used) = (&Sim::default(), &[(); 3].map(|()| Cell::new(0)));
    let tenants: Tenants = sim.pool(500).keyed(PerKey::new(4));
    tenants.set_key(2, PerKey::new(99).share(2));
    let quota = Quota::per_second(500).burst(100).starting_empty();
    let upstreams = &tenants.upstreams([PerKey::new(99).meter(TOKENS, quota); 2]);
    // Traffic that passes the upstreams by must not upset their order.
    let bystander = tenants
        .job()
        .key(&3)
        .map(0.., |_| sim.work(1))
        .for_each(|_| ready(()));
    let report = |cost: &u32| Report::new(Outcome::Success).cost(TOKENS, *cost);
    let worker = |(key, estimate, cost): (usize, u32, u32)| {
        let job = tenants
            .job()
            .key(&key)
            .cost(TOKENS, estimate)
            .report(report)
            .via(upstreams);
        async move {
            while job.clone().run(|_| ready(cost)).await.is_ok() {
                used[key].set(used[key].get() + cost);
            }
        }
    };
    let workers = [(0, 100, 100), (1, 10, 50), (2, 5, 5)]
        .repeat(50)
        .into_iter()
        .map(worker);
    sim.run_until(20_000, join(join_all(workers), bystander));
    assert_eq!(
        used.each_ref().map(|used| (used.get() + 250) / 500),
        [10, 10, 20]
    );
}

#[test]
fn the_consumer_of_a_stream_may_use_the_same_second_key() {
    let sim = &Sim::default();
    let hosts: Tenants = sim.pool(9).keyed(PerKey::new(2));
    let addresses = hosts.second_keys(PerKey::new(1));
    let map = hosts
        .map(0..3, |_| sim.work(10))
        .key_by(|&host| host)
        .also_by(&addresses, |_| 7);
    let own = |_| {
        hosts
            .job()
            .key(&2)
            .also(&addresses, &7)
            .spawn_limited(sim.work(1))
    };
    assert_eq!(
        sim.run(map.unordered().then(own).collect::<Vec<_>>()),
        [10, 21, 32].map(Ok)
    );
}

#[test]
fn a_kept_stream_holds_up_no_map_that_waits_behind_it_for_a_key() {
    let sim = &Sim::default();
    let hosts: Tenants = sim.pool(9).keyed(PerKey::new(2));
    let addresses = hosts.second_keys(PerKey::new(1));
    let map = |all: Vec<usize>, address| {
        let map = hosts.map(all, |_| sim.work(10)).key_by(|&host| host);
        map.also_by(&addresses, move |_| address)
    };
    let mut kept = map(vec![0, 1, 2, 3], 7).unordered();
    let (first, rival) = sim.run(join(kept.next(), sim.at(5, || map(vec![3], 8))));
    assert_eq!((first, rival), (Some(Ok(0)), vec![Ok(10)]));
}

#[test]
fn a_kept_job_far_back_at_its_second_key_holds_up_none_of_its_first() {
    let sim = &Sim::default();
    let hosts: Tenants = sim.pool(9).keyed(PerKey::new(2));
    let addresses = hosts.second_keys::<u8>(PerKey::new(1));
    let job = |host: usize, address: u8, millis| {
        let job = hosts.job().key(&host).also(&addresses, &address);
        job.spawn_limited(sim.work(millis))
    };
    // A map, so that waiters set backstops.
    let ahead = hosts.map([0, 1], |_| sim.work(60_000)).key_by(|&host| host);
    let mut ahead = Task::waiting(ahead.also_by(&addresses, |_| 7));
    let _kept = Task::waiting(job(2, 7, 0));
    let (_, start) = sim.run(join(ahead.future.as_mut(), job(2, 8, 0)));
    assert_eq!(start, Ok(400));
}

#[test]
fn an_upstream_that_keeps_failing_rests_and_comes_back() {
    let (sim, calls) = (&Sim::default(), &RefCell::new(Vec::new()));
    let tenants: Tenants = sim.pool(50).keyed(PerKey::new(50));
    let upstreams = tenants.upstreams([PerKey::new(1); 2]);
    let call = |index| async move {
        if index == 0 && sim.millis() < 1_000 {
            calls.borrow_mut().push(sim.millis());
            return Err(());
        }
        sim.work(100).await;
        Ok(index)
    };
    let job = |_| {
        tenants
            .job()
            .via(&upstreams)
            .retry(AT_ONCE.attempts(9), call)
    };
    let results = sim.run(join_all((0..25).map(job)));
    assert_eq!(*calls.borrow(), [0, 0, 0, 100, 300, 700]);
    let served = [0, 1].map(|index| results.iter().filter(|&&own| own == Ok(Ok(index))).count());
    assert_eq!((served, sim.millis()), ([5, 20], 2_000));
}

#[test]
fn jobs_that_fail_everywhere_leave_one_upstream_open() {
    let sim = &Sim::default();
    let tenants: Tenants = sim.pool(50).keyed(PerKey::new(50));
    let upstreams = tenants.upstreams([PerKey::new(1); 2]);
    let job = tenants
        .job()
        .via(&upstreams)
        .retry(AT_ONCE.attempts(50), |_| ready(Err::<(), _>(())));
    assert_eq!((sim.run(job), sim.millis()), (Ok(Err(())), 0));
}

#[test]
fn a_map_passes_a_kept_streams_heavy_head_at_a_key_and_at_a_second_key() {
    for (per_host, per_address, rivals_host) in [(3, 9, 0), (9, 3, 1)] {
        let sim = &Sim::default();
        let hosts: Tenants = sim.pool(9).keyed(PerKey::new(per_host));
        // So that the heavy head's turn comes first at the second key.
        hosts.set_key(0, PerKey::new(per_host).share(9));
        let addresses = hosts.second_keys(PerKey::new(per_address));
        let map = |all: Vec<(usize, u32, u64)>| {
            let map = hosts.map(all, |(.., millis)| sim.work(millis));
            let map = map.key_by(|input| input.0).weight_by(|input| input.1);
            map.also_by(&addresses, |input| input.0 / 10)
        };
        let mut kept = map(vec![(0, 1, 1_000), (0, 3, 1), (10, 1, 10)]).unordered();
        let rival = sim.at(5, || map(vec![(rivals_host, 1, 1)]));
        let starts = sim.run(join(kept.next(), rival));
        assert_eq!(starts, (Some(Ok(0)), vec![Ok(105)]));
    }
}

#[test]
fn wrong_estimates_while_nobody_waits_neither_win_nor_lose_later_turns() {
    for estimate in [1, 100] {
        let (sim, starts) = (&Sim::default(), &[0, 0].map(Cell::new));
        let tenants: Tenants = sim.pool(9).keyed(PerKey::new(1));
        let quota = Quota::per_second(1_000).burst(100);
        let upstreams = &tenants.upstreams([PerKey::new(9).meter(TOKENS, quota)]);
        let run = |key: usize| {
            let job = tenants.job().key(&key).cost(TOKENS, [estimate, 10][key]);
            let job = job.report(|(): &()| Report::new(Outcome::Success).cost(TOKENS, 10));
            job.via(upstreams).run(|_| ready(()))
        };
        for _ in 0..500 {
            now(run(0)).unwrap();
            sim.0.advance(ms(100));
        }
        let worker = |key: usize| async move {
            while run(key).await.is_ok() {
                starts[key].set(starts[key].get() + 1);
            }
        };
        let workers = join_all([1, 0].repeat(4).into_iter().map(worker));
        sim.run_until(sim.millis() + 3_000, workers);
        let hundreds = starts.each_ref().map(|starts| starts.get() / 100);
        assert_eq!(hundreds, [1, 1], "{starts:?}");
    }
}
