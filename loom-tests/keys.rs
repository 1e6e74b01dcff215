//! Keyed pools, with one job at a time for each key.

use std::{rc::Rc, time::Duration};

use loom::thread;
use permit_pool::{KeyedPool, PerKey, Pool, PoolError, clock::ManualClock};

use crate::support::*;

pub type Keyed = KeyedPool<u8, ManualClock>;

pub fn keyed(limit: usize) -> Rc<Keyed> {
    let pool = Pool::builder(limit).clock(ManualClock::new()).build();
    Rc::new(pool.keyed(PerKey::new(1)))
}

#[track_caller]
fn assert_idle(pool: &Keyed) {
    let (all, key) = (pool.stats(), pool.key_stats(&0));
    assert_eq!((all.in_use, all.queued), (0, 0));
    assert_eq!((key.in_use, key.queued), (0, 0));
}

/// After this many lookups of one key, its shard has lent its entries.
const LOOKUPS_TO_LEND: usize = 6;

fn key_leaves_against_a_newcomer(lookups: usize) {
    let pool = keyed(3);
    pool.set_max_keys(1).unwrap();
    drop(pool.job().key(&0).try_reserve().unwrap());
    (0..lookups).for_each(|_| drop(pool.job().key(&0)));
    let new_key = spawn(&pool, |pool| pool.job().key(&1).try_reserve());
    let old_key = pool.job().key(&0).try_reserve();
    let slots = [old_key, new_key.join().unwrap()];
    let is_at_cap = |slot: &_| matches!(slot, Err(PoolError::TooManyKeys { .. }));
    assert_eq!(slots.iter().flatten().count(), 1);
    assert!(slots.iter().any(is_at_cap));
    let in_use = [0, 1].map(|key| pool.key_stats(&key).in_use == 1);
    assert_eq!(in_use, slots.each_ref().map(Result::is_ok));
}

#[test]
fn a_key_leaves_against_a_newcomer_finding_it() {
    model(4, || key_leaves_against_a_newcomer(0));
}

#[test]
fn a_key_leaves_against_a_newcomer_finding_it_under_a_lease() {
    model(4, || key_leaves_against_a_newcomer(LOOKUPS_TO_LEND));
}

/// One stripe has a lease as the other takes one, and each then adds the same key.
#[test]
fn two_stripes_with_leases_add_one_key() {
    model(3, || {
        let pool = keyed(3);
        (0..LOOKUPS_TO_LEND).for_each(|_| drop(pool.job().key(&0)));
        let start_both = |pool: &Keyed| [0, 1].map(|key| pool.job().key(&key).try_reserve());
        let other = spawn(&pool, start_both);
        let (own, other) = (start_both(&pool), other.join().unwrap());
        assert_eq!(
            [0, 1].map(|key| own[key].is_ok() != other[key].is_ok()),
            [true; 2]
        );
        assert_eq!(pool.stored_keys(), 2);
    });
}

/// Jobs that weigh more than one are counted in the state, which neither finds made.
#[test]
fn two_jobs_make_the_state_of_one_key() {
    model(3, || {
        let pool = Pool::builder(8).clock(ManualClock::new()).build();
        let pool = Rc::new(pool.keyed(PerKey::new(4)));
        let _light = pool.job().key(&0).try_reserve().unwrap();
        let start = |pool: &Keyed| pool.job().key(&0).weight(2).try_reserve();
        let other = spawn(&pool, start);
        let slots = [start(&pool), other.join().unwrap()];
        assert_eq!(slots.iter().flatten().count(), 1);
        assert_eq!(pool.key_stats(&0).in_use, 3);
    });
}

fn release_against_a_head(limit: usize) {
    let (pool, data) = (keyed(limit), Rc::new(Data::new()));
    let running = pool.job().key(&0).try_reserve().unwrap();
    let ender = spawn(&data, |data| {
        data.touch();
        drop(running);
    });
    let head = pool.job().key(&0).spawn_limited(async { data.touch() });
    assert_eq!(block_on(head), Ok(1));
    ender.join().unwrap();
    assert_idle(&pool);
}

#[test]
fn a_release_against_the_head_of_its_key() {
    model(3, || release_against_a_head(2));
}

/// The key has room before the pool has, so the head may go on to the pool's queue.
#[test]
fn a_release_against_the_head_of_its_key_in_a_full_pool() {
    model(3, || release_against_a_head(1));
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

/// Only one key's head stands in the pool's queue, and it must call the next as it goes.
#[test]
fn a_head_leaves_the_pools_queue_against_another_key_arriving() {
    model(3, || {
        let pool = keyed(1);
        let running = pool.job().try_reserve().unwrap();
        let head = Task::waiting(pool.job().key(&0).reserve());
        let leaver = thread::spawn(|| drop((head, running)));
        assert!(block_on(pool.job().key(&1).reserve()).is_ok());
        leaver.join().unwrap();
        assert_idle(&pool);
    });
}

/// The pool has a slot to spare, so only the key can order one job after the other.
fn one_job_after_another(first_weight: u32, second_weight: u32) {
    let pool = Pool::builder(4).clock(ManualClock::new()).build();
    let limit = first_weight.max(second_weight) as usize;
    let (pool, data) = (
        Rc::new(pool.keyed(PerKey::new(limit))),
        Rc::new(Data::new()),
    );
    let reserve = |pool: &Keyed, weight| pool.job().key(&0).weight(weight).try_reserve();
    let running = reserve(&pool, first_weight).unwrap();
    let ender = spawn(&data, |data| {
        data.touch();
        drop(running);
    });
    if let Ok(_slot) = reserve(&pool, second_weight) {
        assert_eq!(data.touch(), 1);
    }
    ender.join().unwrap();
    assert_idle(&pool);
}

#[test]
fn a_key_passes_from_job_to_job_in_its_word() {
    model(3, || one_job_after_another(1, 1));
}

#[test]
fn a_key_passes_from_its_word_to_its_mutex() {
    model(3, || one_job_after_another(1, 2));
}

#[test]
fn a_key_passes_from_its_mutex_to_its_word() {
    model(3, || one_job_after_another(2, 1));
}

/// A job that finishes gives its key's room back and lets go of the key in one write.
#[test]
fn a_key_passes_on_from_a_job_that_finishes() {
    model(3, || {
        let (pool, data) = (keyed(2), Rc::new(Data::new()));
        let running = pool.job().key(&0).try_reserve().unwrap();
        let ender = spawn(&data, |data| block_on(running.run(async { data.touch() })));
        if let Ok(_slot) = pool.job().key(&0).try_reserve() {
            assert_eq!(data.touch(), 1);
        }
        ender.join().unwrap();
        assert_idle(&pool);
    });
}

#[test]
fn a_key_leaves_against_its_last_job_finishing() {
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
fn a_key_leaves_against_being_given_a_delay() {
    model(3, || {
        let pool = keyed(2);
        pool.set_max_keys(1).unwrap();
        let pauser = spawn(&pool, |pool| pool.pause_key_for(&0, Duration::MAX));
        let newcomer = pool.job().key(&1).try_reserve();
        assert_ne!(newcomer.is_ok(), pauser.join().unwrap().is_ok());
    });
}

/// A job lets go of its pool before its key, so either the table or the job may free the key.
#[test]
fn a_key_is_freed_by_its_pool_against_a_job() {
    model(3, || {
        let pool = keyed(2);
        // With a delay, the job reads the key's state and writes nothing to its word but the drop.
        pool.pause_key_for(&0, Duration::MAX).unwrap();
        let job = pool.job().key(&0);
        let other = thread::spawn(|| assert!(job.try_reserve().is_err()));
        let own = pool.job().key(&0);
        drop((pool, own));
        other.join().unwrap();
    });
}

/// The newcomer makes a line of the sole waiter while that one starts.
#[test]
fn a_sole_waiter_starts_against_a_second_job_of_its_key() {
    model(2, || {
        let pool = keyed(1);
        let running = pool.job().try_reserve().unwrap();
        let sole = Task::waiting(pool.job().key(&0).reserve());
        drop(running);
        let starter = thread::spawn(|| assert!(sole.wait().is_ok()));
        assert!(block_on(pool.job().key(&0).reserve()).is_ok());
        starter.join().unwrap();
        assert_idle(&pool);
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
