//! What a keyed map pulls, and what that costs the others.

use std::{
    cell::{Cell, RefCell},
    future::{pending, ready},
};

use futures_util::{StreamExt, future::join_all, stream};
use permit_pool::{Frontier, KeyedPool, PerKey, PoolError, Quota};

use crate::{AT_ONCE, MINUTE_APART, keys::Keyed, support::*};

#[test]
fn an_endless_stream_shares_the_pool_among_its_keys_and_with_another_tenant() {
    let (sim, of_tenant) = (&Sim::default(), &Cell::new(0));
    let pool: Keyed = sim.pool(4).keyed(PerKey::new(4));
    let tenant = join_all((0..2000).map(|_| {
        pool.job().key(&'T').spawn_limited(async {
            sim.work(10).await;
            of_tenant.set(of_tenant.get() + 1);
        })
    }));
    let inputs = "ABC".chars().cycle();
    let results = pool
        .map(inputs, |_| sim.work(10))
        .key_by(|&key| key)
        .label_by(|&key| key);
    let keys = results
        .unordered()
        .take(300)
        .map(|(key, _)| key)
        .collect::<String>();
    let keys = sim.run(smol::future::or(keys, async {
        tenant.await;
        unreachable!("the stream was starved")
    }));
    assert_eq!(
        ['A', 'B', 'C'].map(|key| keys.matches(key).count()),
        [100; 3]
    );
    assert!((290..=330).contains(&of_tenant.get()), "{of_tenant:?}");
}

#[test]
fn a_map_over_more_keys_than_the_cap_fails_no_input() {
    for rate in [None, Some(Quota::per_second(1))] {
        let sim = &Sim::default();
        let per_key = rate.map_or(PerKey::new(1), |rate| PerKey::new(1).rate(rate));
        let pool: KeyedPool<u32, _> = sim.pool(4).keyed(per_key);
        pool.set_max_keys(10_000).unwrap();
        let results = sim.run(pool.map(0..30_000, |_| sim.work(0)).key_by(|&key| key));
        // With a rate, each 10,000 have to wait for the buckets of the last to fill.
        let start = |key: u64| {
            Ok(if rate.is_some() {
                key / 10_000 * 1000
            } else {
                0
            })
        };
        assert!(results.into_iter().eq((0..30_000).map(start)));
    }
}

#[test]
fn a_map_waits_for_its_own_jobs_to_make_room_for_a_key_but_not_past_its_queue_timeout() {
    let sim = &Sim::default();
    let pool: KeyedPool<u32, _> = sim.pool(9).keyed(PerKey::new(1));
    pool.set_max_keys(2).unwrap();
    let map = |timeout| {
        pool.job()
            .queue_timeout(ms(timeout))
            .map(0..3, |_| sim.work(10))
            .key_by(|&key| key)
    };
    assert_eq!(sim.run(map(11)), [0, 0, 10].map(Ok));
    assert!(matches!(
        sim.run(map(9))[..],
        [
            Ok(20),
            Ok(20),
            Err(PoolError::TooManyKeys { max_keys: 2, .. })
        ]
    ));
}

#[test]
fn a_map_holds_few_inputs_while_any_of_them_could_start() {
    let (sim, held, most) = (&Sim::default(), &Cell::new(0), &Cell::new(0));
    let pool: KeyedPool<u32, _> = sim.pool(4).keyed(PerKey::new(2));
    let mut random = fastrand::Rng::with_seed(1);
    let inputs = (0..70_000).map(|_| {
        held.set(held.get() + 1);
        most.set(most.get().max(held.get()));
        (random.u32(..8), random.u64(1..20))
    });
    let job = |(_, millis)| {
        held.set(held.get() - 1);
        sim.work(millis)
    };
    sim.run(
        pool.map(inputs, job)
            .key_by(|input| input.0)
            .for_each(|_| ready(())),
    );
    assert!(most.get() <= 32, "{most:?}");
}

#[test]
fn a_time_limit_runs_from_when_an_input_heads_its_key() {
    let (sim, has_failed) = (&Sim::default(), &RefCell::new([false; 100]));
    let pool: Keyed = sim.pool(4).keyed(PerKey::new(1));
    let job = |n: usize| async move {
        sim.work(1000).await;
        std::mem::replace(&mut has_failed.borrow_mut()[n], true)
            .then_some(())
            .ok_or(())
    };
    let map = pool.map(0..100, job).key_by(|_| 'A');
    assert_eq!(
        sim.run(map.retry(AT_ONCE.time_limit(ms(10_000)))),
        [Ok(Ok(())); 100]
    );
}

#[test]
fn a_frontiers_bound_covers_the_inputs_that_a_keyed_map_has_pulled() {
    let pool: Keyed = Sim::default().pool(4).keyed(PerKey::new(2));
    let mut frontier = Frontier::new([]).max_queued(10);
    let feed = frontier.feed();
    let inputs = (&mut frontier).map(|(page, _): (u32, _)| page);
    let mut map = Task::waiting(pool.map_stream(inputs, |_| pending::<()>()).key_by(|_| 'A'));
    let is_accepted = |&page: &u32| {
        map.settle();
        feed.push(page).is_ok()
    };
    assert_eq!((0..100).take_while(is_accepted).count(), 2 + 10);
    drop(map);
    assert_eq!(
        (0..100).take_while(|&page| feed.push(page).is_ok()).count(),
        10
    );
}

#[test]
fn a_cancelled_crawl_leaves_every_seed_that_did_not_start() {
    let sim = &Sim::default();
    let pool: KeyedPool<u32, _> = sim.pool(4).keyed(PerKey::new(2));
    let (mut frontier, mut left) = (Frontier::new(0..100), Vec::new());
    let crawl = pool
        .job()
        .cancel_on(sim.work(5))
        .map_stream(&mut frontier, |_| sim.work(10));
    let crawl = crawl
        .key_by(|(seed, _)| seed / 10)
        .on_unstarted(|(seed, _)| left.push(seed));
    sim.run(crawl.for_each(|_| ready(())));
    left.extend(frontier.into_inputs());
    assert!(left.into_iter().eq((2..10).chain(12..100)));
}

#[test]
fn a_dead_keys_backoffs_shut_no_other_key_out() {
    let sim = &Sim::default();
    let pool: Keyed = sim.pool(4).keyed(PerKey::new(4));
    let inputs = stream::iter(['D'; 1024]).chain(stream::once(sim.call_at(2000, || 'H')));
    let job = |key| {
        ready(if key == 'H' {
            Ok(sim.millis())
        } else {
            Err(())
        })
    };
    let mut results = pool
        .map_stream(inputs, job)
        .key_by(|&key| key)
        .retry(MINUTE_APART)
        .unordered();
    assert_eq!(sim.run(results.next()), Some(Ok(Ok(2000))));
}
