//! A pool is given its first keys while it is in use.
//!
//! Nothing here sets an alarm, so a job that nobody tells the scheduler about waits for ever.

use std::rc::Rc;

use loom::thread;
use permit_pool::{PerKey, Pool, PoolError, SharedPool, clock::ManualClock};

use crate::{
    keys::{Keyed, assert_idle},
    support::*,
};

type Plain = SharedPool<ManualClock>;

fn plain() -> Rc<Plain> {
    Rc::new(Pool::builder(1).clock(ManualClock::new()).build().shared())
}

fn give_keys(pool: &Plain) -> Keyed {
    pool.keyed(PerKey::new(1))
}

/// `make_room` may run without seeing the keys, and the first job that has one must still start.
fn keys_against(pool: &Rc<Plain>, make_room: impl FnOnce(&Plain) + 'static) -> Keyed {
    let other = spawn(pool, make_room);
    let keyed = give_keys(pool);
    assert!(block_on(keyed.job().key(&0).reserve()).is_ok());
    other.join().unwrap();
    keyed
}

#[test]
fn keys_against_a_release() {
    model(3, || {
        let pool = plain();
        let running = pool.try_reserve().unwrap();
        assert_idle(&keys_against(&pool, |_| drop(running)));
    });
}

#[test]
fn keys_against_the_drop_of_a_granted_waiter() {
    model(3, || {
        let pool = plain();
        let running = pool.try_reserve().unwrap();
        let granted = Task::waiting(pool.reserve());
        drop(running);
        assert_idle(&keys_against(&pool, |_| drop(granted)));
    });
}

#[test]
fn keys_against_resume() {
    model(3, || {
        let pool = plain();
        pool.pause();
        assert_idle(&keys_against(&pool, |pool| pool.resume()));
    });
}

#[test]
fn keys_against_a_higher_limit() {
    model(3, || {
        let pool = plain();
        let running = pool.try_reserve().unwrap();
        let keyed = keys_against(&pool, |pool| pool.set_limit(2));
        drop(running);
        assert_idle(&keyed);
    });
}

/// The try holds the slot for an instant, while the scheduler looks for it.
#[test]
fn keys_against_a_try_that_a_pause_turns_away() {
    model(3, || {
        let pool = plain();
        pool.pause();
        let other = spawn(&pool, |pool| drop(pool.try_reserve()));
        let keyed = give_keys(&pool);
        let job = Task::waiting(keyed.job().key(&0).reserve());
        pool.resume();
        assert!(job.wait().is_ok());
        other.join().unwrap();
        assert_idle(&keyed);
    });
}

/// A newcomer that sees the flag must find the scheduler whole.
#[test]
fn keys_against_a_newcomer() {
    model(3, || {
        let pool = plain();
        let giver = spawn(&pool, give_keys);
        assert!(block_on(pool.reserve()).is_ok());
        assert_idle(&giver.join().unwrap());
    });
}

#[test]
fn keys_against_the_release_that_a_waiter_is_queued_for() {
    model(3, || {
        let pool = plain();
        let running = pool.try_reserve().unwrap();
        let queued = Task::waiting(pool.reserve());
        let ender = thread::spawn(|| drop(running));
        let keyed = give_keys(&pool);
        assert!(queued.wait().is_ok());
        ender.join().unwrap();
        assert_idle(&keyed);
    });
}

#[test]
fn keys_against_a_shutdown() {
    model(3, || {
        let pool = plain();
        pool.pause();
        let stopper = spawn(&pool, |pool| pool.shutdown());
        let keyed = give_keys(&pool);
        let refusal = block_on(pool.reserve()).err();
        assert_eq!(refusal, Some(PoolError::Closed));
        stopper.join().unwrap();
        assert_idle(&keyed);
    });
}

/// The queue may refuse the job in the poll in which it joins. It is still waiting, so `clear` ends it.
#[test]
fn keys_against_a_job_that_queues_and_is_then_cleared() {
    model(3, || {
        let pool = plain();
        let running = pool.try_reserve().unwrap();
        let giver = spawn(&pool, give_keys);
        let job = Task::waiting(pool.reserve());
        let keyed = giver.join().unwrap();
        pool.clear();
        drop(running);
        assert_eq!(job.wait().err(), Some(PoolError::Cleared));
        assert_idle(&keyed);
    });
}
