//! The handshake between `drain` and the ends of jobs.

use std::{future::ready, rc::Rc};

use permit_pool::{Pool, PoolError};

use crate::{keys::keyed, support::*};

#[test]
fn a_refused_job_against_drain() {
    model(4, || {
        let pool = Pool::new(1).shared();
        let too_heavy = pool.job().weight(2).spawn_limited(ready(()));
        let data = Rc::new(Data::new());
        let other = spawn(&data, |data| {
            data.touch();
            block_on(too_heavy)
        });
        block_on(pool.drain());
        assert_eq!(data.touch(), 1);
        let refusal = other.join().unwrap();
        assert!(matches!(refusal, Err(PoolError::TooHeavy { .. })));
    });
}

/// The job that wakes the drains also clears the flag that says there are any.
#[test]
fn a_new_drain_against_the_job_that_wakes_an_older_one() {
    model(3, || {
        let pool = Pool::new(2).shared();
        let first = pool.try_reserve().unwrap();
        let older = Task::waiting(pool.drain());
        let ender = loom::thread::spawn(|| drop(first));
        let second = pool.try_reserve().unwrap();
        let mut newer = Task::waiting(pool.drain());
        ender.join().unwrap();
        assert_eq!(settle(&mut newer), None);
        drop(second);
        newer.wait();
        older.wait();
    });
}

#[test]
fn a_job_arrives_in_a_stripe_against_close_and_drain() {
    model(3, || {
        let (pool, data) = (keyed(1), Rc::new(Data::new()));
        let job = spawn(&Rc::new((pool.clone(), data.clone())), |(pool, data)| {
            pool.job().try_reserve().map(|_slot| data.touch())
        });
        pool.pool().close();
        block_on(pool.drain());
        let before = data.touch();
        let expected = [Err(PoolError::Closed), Ok(0)][before];
        assert_eq!(job.join().unwrap(), expected);
    });
}

#[test]
fn a_job_arrives_in_a_stripe_once_its_thread_has_seen_the_pool_closed() {
    model(3, || {
        let pool = keyed(1);
        let closer = spawn(&pool, |pool| pool.pool().close());
        if pool.pool().is_closed() {
            assert_eq!(pool.job().try_reserve().err(), Some(PoolError::Closed));
        }
        closer.join().unwrap();
    });
}

#[test]
fn a_job_ends_in_a_stripe_against_drain() {
    model(4, || {
        let (pool, data) = (keyed(1), Rc::new(Data::new()));
        let slot = pool.job().try_reserve().unwrap();
        let ender = spawn(&data, |data| {
            data.touch();
            drop(slot);
        });
        block_on(pool.drain());
        assert_eq!(data.touch(), 1);
        ender.join().unwrap();
    });
}

/// The counts are read one by one, and a short job's end must not stand in for the long one's.
fn a_short_job_against_a_drain_that_waits_for_a_long_one(weight: u32) {
    let pool = keyed(2);
    let long = pool.job().try_reserve().unwrap();
    let short = spawn(&pool, move |pool| {
        drop(pool.job().weight(weight).try_reserve());
    });
    let mut drain = Task::waiting(pool.drain());
    short.join().unwrap();
    assert_eq!(settle(&mut drain), None);
    drop(long);
    drain.wait();
}

#[test]
fn a_job_passes_through_a_stripe_against_drain() {
    model(3, || {
        a_short_job_against_a_drain_that_waits_for_a_long_one(1)
    });
}

/// It arrives in its stripe, and takes that back in the pool's own count.
#[test]
fn a_job_is_refused_in_a_stripe_against_drain() {
    model(3, || {
        a_short_job_against_a_drain_that_waits_for_a_long_one(3)
    });
}
