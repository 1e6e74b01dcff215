//! What a call costs, counted in the records that it visits. These use real pools.

use core::{
    cell::Cell,
    future,
    pin::pin,
    task::{Context, Poll, Waker},
    time::Duration,
};
use std::{boxed::Box, thread_local, vec::Vec};

use futures_util::{FutureExt, StreamExt};

use crate::{KeyedPool, Meter, PerKey, Pool, Quota, clock::ManualClock};

const HOUR: Duration = Duration::from_secs(3600);
const CROWD: usize = if cfg!(miri) { 200 } else { 10_000 };

thread_local!(static VISITS: Cell<usize> = const { Cell::new(0) });

pub(in super::super) fn count_visits(records: usize) {
    VISITS.set(VISITS.get() + records);
}

fn visits_of(work: impl FnOnce()) -> usize {
    let before = VISITS.get();
    work();
    VISITS.get() - before
}

fn cx() -> Context<'static> {
    Context::from_waker(Waker::noop())
}

/// The mean, for a stream that has a head waiting at each of its keys.
fn visits_per_item(keys: usize, has_bystander: bool) -> usize {
    let clock = ManualClock::new();
    let pool: KeyedPool<usize, _> = Pool::builder(4)
        .clock(clock.clone())
        .build()
        .keyed(PerKey::new(1));
    pool.pause_key_for(&keys, HOUR).unwrap();
    let mut bystander = pin!(pool.job().key(&keys).reserve());
    assert!(!has_bystander || bystander.poll_unpin(&mut cx()).is_pending());

    let second = Duration::from_secs(1);
    (0..keys).for_each(|key| pool.pause_key_for(&key, second).unwrap());
    let map = pool
        .map(0..3 * keys, future::ready)
        .key_by(|input| input % keys);
    let mut stream = pin!(map.unordered());
    while pool.key_stats(&(keys - 1)).queued == 0 {
        assert!(stream.poll_next_unpin(&mut cx()).is_pending());
    }
    clock.advance(second);
    let mut next_item = || {
        let item = (0..10)
            .map(|_| stream.poll_next_unpin(&mut cx()))
            .find(Poll::is_ready);
        assert!(matches!(item, Some(Poll::Ready(Some(Ok(_))))));
    };
    visits_of(|| (0..3 * keys).for_each(|_| next_item())) / (3 * keys)
}

#[test]
fn a_streams_item_costs_the_same_with_any_number_of_keys_and_beside_a_waiting_job() {
    let few = visits_per_item(100, false);
    for (keys, has_bystander) in [
        (100, true),
        (CROWD / 10, false),
        (CROWD, false),
        (CROWD, true),
    ] {
        let visits = visits_per_item(keys, has_bystander);
        assert!(
            visits <= few + few / 10,
            "{visits} visits with {keys} keys, and {few} with few"
        );
    }
}

/// The mean, for a stream whose keys all wait for one second key.
fn visits_behind_a_second_key(keys: usize) -> usize {
    let pool: KeyedPool<usize, _> = Pool::builder(4)
        .clock(ManualClock::new())
        .build()
        .keyed(PerKey::new(1));
    let addresses = pool.second_keys::<u8>(PerKey::new(1));
    let slot = pool.job().also(&addresses, &0).try_reserve().unwrap();
    let map = pool.map(0..keys, future::ready).key_by(|&key| key);
    let mut stream = pin!(map.also_by(&addresses, |_| 0).unordered());
    while addresses.key_stats(&0).queued < keys {
        assert!(stream.poll_next_unpin(&mut cx()).is_pending());
    }
    drop(slot);
    visits_of(|| assert_eq!(smol::block_on(stream.count()), keys)) / keys
}

#[test]
fn a_streams_item_costs_the_same_with_any_number_of_keys_at_a_junction() {
    let (few, many) = (
        visits_behind_a_second_key(100),
        visits_behind_a_second_key(CROWD),
    );
    assert!(
        many <= few + few / 10,
        "{many} visits with many keys, and {few} with few"
    );
}

/// The visits for 20 jobs, each followed by steering that refuses nobody.
fn steered_jobs(waiters: usize) -> usize {
    const COST: Meter = Meter::new("cost");
    let quota = |burst| Quota::per_second(1000).burst(burst);
    let pool = Pool::builder(1)
        .clock(ManualClock::new())
        .meter(COST, quota(1000));
    let pool: KeyedPool<usize, _> = pool.build().keyed(PerKey::new(2));
    let mut slot = Some(pool.job().try_reserve().unwrap());
    let job = |at| Box::pin(pool.job().key(&(at % 2)).cost(COST, 2).reserve());
    let mut jobs = Vec::from_iter((0..waiters).map(job));
    assert!(
        jobs.iter_mut()
            .all(|job| job.poll_unpin(&mut cx()).is_pending())
    );
    visits_of(|| {
        for (at, job) in (0..20).zip(&mut jobs) {
            drop(slot.take());
            pool.set_key(at as usize % 2, PerKey::new(1 + at as usize % 3));
            pool.pool().set_meter(COST, quota(900 - at)).unwrap();
            pool.pool().set_limit(1);
            slot = Some(job.now_or_never().expect("the keys take turns").unwrap());
        }
    })
}

#[test]
fn steering_costs_nothing_for_the_waiters_that_it_leaves_alone() {
    assert_eq!(steered_jobs(CROWD), steered_jobs(100));
}
