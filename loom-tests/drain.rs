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
