//! Keyed pools, with one job at a time for each key.

use std::{future::ready, rc::Rc, time::Duration};

use futures_util::StreamExt;
use loom::thread;
use permit_pool::{KeyedPool, Outcome, PerKey, Pool, PoolError, Quota, Report, clock::ManualClock};

use crate::support::*;

pub type Keyed = KeyedPool<u8, ManualClock>;

const SECOND: Duration = Duration::from_secs(1);

fn keyed(limit: usize) -> Rc<Keyed> {
    keyed_on(&ManualClock::new(), limit)
}

fn keyed_on(clock: &ManualClock, limit: usize) -> Rc<Keyed> {
    let pool = Pool::builder(limit).clock(clock.clone()).build();
    Rc::new(pool.keyed(PerKey::new(1)))
}

#[track_caller]
pub fn assert_idle(pool: &Keyed) {
    let (all, key) = (pool.stats(), pool.key_stats(&0));
    assert_eq!((all.in_use, all.queued), (0, 0));
    assert_eq!((key.in_use, key.queued), (0, 0));
}

#[test]
fn a_sweep_against_a_lookup() {
    model(4, || {
        let pool = keyed(3);
        pool.set_max_keys(1).unwrap();
        drop(pool.job().key(&0).try_reserve().unwrap());
        let new_key = spawn(&pool, |pool| pool.job().key(&1).try_reserve());
        let old_key = pool.job().key(&0).try_reserve();
        let slots = [old_key, new_key.join().unwrap()];
        let is_at_cap = |slot: &_| matches!(slot, Err(PoolError::TooManyKeys { .. }));
        assert_eq!(slots.iter().flatten().count(), 1);
        assert!(slots.iter().any(is_at_cap));
        let in_use = [0, 1].map(|key| pool.key_stats(&key).in_use == 1);
        assert_eq!(in_use, slots.each_ref().map(Result::is_ok));
    });
}

#[test]
fn two_jobs_add_one_key() {
    model(3, || {
        let pool = keyed(2);
        let start = |pool: &Keyed| pool.job().key(&0).try_reserve();
        let other = spawn(&pool, start);
        let slots = [start(&pool), other.join().unwrap()];
        assert_eq!((slots.iter().flatten().count(), pool.stored_keys()), (1, 1));
    });
}

fn release_against_a_newcomer(limit: usize, key: u8) {
    let (pool, data) = (keyed(limit), Rc::new(Data::new()));
    let running = pool.job().key(&0).try_reserve().unwrap();
    let ender = spawn(&data, |data| {
        data.touch();
        drop(running);
    });
    let newcomer = pool.job().key(&key).spawn_limited(async { data.touch() });
    assert_eq!(block_on(newcomer), Ok(1));
    ender.join().unwrap();
    assert_idle(&pool);
}

#[test]
fn a_release_against_a_newcomer_of_its_key() {
    model(3, || release_against_a_newcomer(2, 0));
}

#[test]
fn a_release_against_a_newcomer_of_its_key_in_a_full_pool() {
    model(3, || release_against_a_newcomer(1, 0));
}

#[test]
fn a_release_against_a_newcomer_of_another_key() {
    model(3, || release_against_a_newcomer(1, 1));
}

/// The slot is back in the balance before the scheduler hears of it, and is still the waiter's.
#[test]
fn a_release_against_a_try_that_would_overtake() {
    model(3, || {
        let pool = keyed(1);
        let running = pool.job().key(&0).try_reserve().unwrap();
        let waiter = Task::waiting(pool.job().key(&1).reserve());
        let ender = thread::spawn(|| drop(running));
        assert!(pool.job().key(&2).try_reserve().is_err());
        assert!(waiter.wait().is_ok());
        ender.join().unwrap();
        assert_idle(&pool);
    });
}

#[test]
fn a_release_against_the_head_of_its_key_leaving() {
    model(3, || {
        let pool = keyed(2);
        let running = pool.job().key(&0).try_reserve().unwrap();
        let [head, next] = [(); 2].map(|()| Task::waiting(pool.job().key(&0).reserve()));
        let ender = thread::spawn(|| drop(running));
        drop(head);
        assert!(next.wait().is_ok());
        ender.join().unwrap();
        assert_idle(&pool);
    });
}

/// The newcomer may have asked for no time, since the pool had no use for it until the report.
fn reported_delay_against_the_next_job(limit: usize, key: Option<u8>) {
    let clock = ManualClock::new();
    let pool = keyed_on(&clock, limit);
    let job = || key.iter().fold(pool.job(), |job, key| job.key(key));
    let slot = job().try_reserve().unwrap();
    clock.advance(60 * SECOND);
    let delay = Report::new(Outcome::Overload).retry_after(SECOND);
    let reporter = thread::spawn(move || slot.finish(delay));
    let mut next = Task::waiting(job().spawn_limited(ready(())));
    reporter.join().unwrap().unwrap();
    assert_eq!(settle(&mut next), None);
    assert_eq!(clock.next_deadline(), Some(61 * SECOND));
    clock.advance(SECOND);
    assert_eq!(settle(&mut next), Some(Ok(())));
    assert_idle(&pool);
}

#[test]
fn a_keys_reported_delay_against_its_next_job() {
    model(3, || reported_delay_against_the_next_job(2, Some(0)));
}

#[test]
fn the_pools_reported_delay_against_its_next_job() {
    model(3, || reported_delay_against_the_next_job(1, None));
}

/// The job would start with the rate and without it, so it must not be judged at an old time.
fn first_rate_against_a_try(set_rate: fn(&Keyed)) {
    let clock = ManualClock::new();
    let pool = keyed_on(&clock, 1);
    let job = pool.job().key(&0);
    clock.advance(60 * SECOND);
    let setter = spawn(&pool, set_rate);
    assert!(job.try_reserve().is_ok());
    setter.join().unwrap();
}

#[test]
fn the_pools_first_rate_against_a_try() {
    model(3, || {
        first_rate_against_a_try(|pool| pool.pool().set_rate(Quota::per_second(1)))
    });
}

#[test]
fn a_keys_first_rate_against_a_try() {
    model(3, || {
        first_rate_against_a_try(|pool| pool.set_key(0, PerKey::new(1).rate(Quota::per_second(1))))
    });
}

#[test]
fn pause_and_resume_against_a_commit() {
    model(3, || {
        let pool = keyed(1);
        let running = pool.job().try_reserve().unwrap();
        let granted = Task::waiting(pool.job().key(&0).reserve());
        drop(running);
        let steerer = spawn(&pool, |pool| {
            pool.pool().pause();
            pool.pool().resume();
        });
        assert!(granted.wait().is_ok());
        steerer.join().unwrap();
        assert_idle(&pool);
    });
}

#[test]
fn clear_against_a_join() {
    model(3, || {
        let pool = keyed(1);
        let job = |key| pool.job().key(&key).spawn_limited(ready(()));
        let running = pool.job().try_reserve().unwrap();
        let earlier = Task::waiting(job(0));
        let clearer = spawn(&pool, |pool| pool.pool().clear());
        let mut racing = Task::new(job(1));
        let early = racing.poll();
        clearer.join().unwrap();
        let later = Task::waiting(job(2));
        assert_eq!(earlier.wait(), Err(PoolError::Cleared));
        drop(running);
        assert!(early.is_ready() || matches!(racing.wait(), Ok(()) | Err(PoolError::Cleared)));
        assert_eq!(later.wait(), Ok(()));
        assert_idle(&pool);
    });
}

#[test]
fn shutdown_against_a_join() {
    model(4, || {
        let pool = keyed(1);
        let running = pool.job().try_reserve().unwrap();
        let stopper = spawn(&pool, |pool| pool.pool().shutdown());
        let refusal = block_on(pool.job().key(&0).reserve()).err();
        assert_eq!(refusal, Some(PoolError::Closed));
        stopper.join().unwrap();
        drop(running);
        assert_idle(&pool);
    });
}

/// A map asks for a decision and parks in two calls, and a grant between them wakes nobody.
#[test]
fn a_maps_park_against_a_grant() {
    model(3, || {
        let pool = keyed(2);
        let running = pool.job().key(&0).try_reserve().unwrap();
        let ender = thread::spawn(|| drop(running));
        let map = pool.job().map([0], ready).key_by(|&key| key);
        assert_eq!(block_on(map), [Ok(0)]);
        ender.join().unwrap();
        assert_idle(&pool);
    });
}

/// Its one head stops being ready, so the map must look further, though it has been granted nothing.
#[test]
fn a_maps_park_against_a_delay_of_its_key() {
    model(3, || {
        let pool = keyed(1);
        let running = pool.job().try_reserve().unwrap();
        let other = spawn(&pool, |pool| {
            pool.pause_key_for(&0, Duration::MAX).unwrap();
            drop(running);
        });
        let map = pool.job().map([0, 1], ready).key_by(|&key| key);
        let mut results = Box::pin(map.unordered());
        assert_eq!(block_on(results.next()), Some(Ok(1)));
        other.join().unwrap();
        drop(results);
        assert_idle(&pool);
    });
}

#[test]
fn a_sweep_against_a_keys_last_job_finishing() {
    model(3, || {
        let pool = keyed(2);
        pool.set_max_keys(1).unwrap();
        let running = pool.job().key(&0).try_reserve().unwrap();
        let ender = thread::spawn(|| block_on(running.run(async {})));
        let newcomer = pool.job().key(&1).try_reserve();
        ender.join().unwrap();
        let in_use = [0, 1].map(|key| pool.key_stats(&key).in_use);
        assert_eq!(in_use, [0, usize::from(newcomer.is_ok())]);
        assert_eq!(pool.stored_keys(), 1);
    });
}

#[test]
fn a_sweep_against_a_delay_of_the_key() {
    model(3, || {
        let pool = keyed(2);
        pool.set_max_keys(1).unwrap();
        let pauser = spawn(&pool, |pool| pool.pause_key_for(&0, Duration::MAX));
        let newcomer = pool.job().key(&1).try_reserve();
        assert_ne!(newcomer.is_ok(), pauser.join().unwrap().is_ok());
    });
}

#[test]
fn a_key_has_its_own_settings_just_when_it_is_outside_the_cap() {
    model(3, || {
        let pool = keyed(2);
        pool.set_max_keys(1).unwrap();
        let _held = pool.job().key(&0);
        let setter = spawn(&pool, |pool| pool.set_key(0, PerKey::new(2)));
        pool.reset_key(&0);
        setter.join().unwrap();
        let has_room = pool.job().key(&1).try_reserve().is_ok();
        assert_eq!(has_room, pool.key_stats(&0).limit == 2);
    });
}
