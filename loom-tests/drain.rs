//! The handshake between `drain` and the ends of jobs.

use std::{future::ready, rc::Rc};

use permit_pool::{Pool, PoolError};

use crate::support::*;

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
fn close_against_a_thread_that_sees_it() {
    model(3, || {
        let shared = Rc::new((Pool::new(1), Data::new()));
        let closer = spawn(&shared, |(pool, data)| {
            data.touch();
            pool.close();
        });
        let (pool, data) = &*shared;
        if pool.is_closed() {
            assert_eq!(data.touch(), 1);
            assert_eq!(pool.try_reserve().err(), Some(PoolError::Closed));
        }
        closer.join().unwrap();
    });
}

/// The counts are read one by one, and a short job's end must not stand in for the long one's.
fn a_short_job_against_a_drain_that_waits_for_a_long_one(weight: u32) {
    let pool = Rc::new(Pool::new(2));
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
fn a_short_job_against_drain() {
    model(3, || {
        a_short_job_against_a_drain_that_waits_for_a_long_one(1)
    });
}

/// It takes its arrival back.
#[test]
fn a_short_job_that_is_refused_against_drain() {
    model(3, || {
        a_short_job_against_a_drain_that_waits_for_a_long_one(3)
    });
}
