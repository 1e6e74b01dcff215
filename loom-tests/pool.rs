use std::{future::ready, rc::Rc};

use loom::thread;
use permit_pool::{Adaptive, Pool, PoolError, clock::ManualClock};

use crate::support::*;

fn assert_idle(pool: &Pool) {
    let stats = pool.stats();
    assert_eq!((stats.running, stats.in_use, stats.queued), (0, 0, 0));
    let all = pool.job().weight(stats.limit as u32).try_reserve();
    assert!(pool.is_closed() || all.is_ok() && pool.try_reserve().is_err());
}

fn jobs_take_turns(threads: usize) {
    let shared = Rc::new((Pool::new(1), Data::new()));
    let job = |(pool, data): &(Pool, Data)| {
        _ = block_on(pool.spawn_limited(async { data.touch() })).unwrap()
    };
    let others: Vec<_> = (1..threads).map(|_| spawn(&shared, job)).collect();
    job(&shared);
    others.into_iter().for_each(|other| other.join().unwrap());
    assert_eq!(shared.1.touch(), threads);
    assert_idle(&shared.0);
}

#[test]
fn two_jobs_exclude_each_other() {
    model(4, || jobs_take_turns(2));
}

#[test]
fn three_jobs_exclude_each_other() {
    model(3, || jobs_take_turns(3));
}

#[test]
fn set_limit_against_set_limit() {
    model(3, || {
        let pool = Pool::new(2).shared();
        let running = [(); 2].map(|()| pool.try_reserve().unwrap());
        let queued = [(); 2].map(|()| Task::waiting(pool.reserve()));
        let other = pool.clone();
        let setter = thread::spawn(move || other.set_limit(3));
        pool.set_limit(1);
        pool.set_limit(3);
        setter.join().unwrap();
        assert_eq!(queued.each_ref().map(Task::is_woken), [true, false]);
        drop((queued, running));
        assert_idle(&pool);
    });
}

#[test]
fn a_shrink_against_a_heavy_enqueue() {
    model(4, || {
        let pool = Rc::new(Pool::new(2));
        let running = pool.try_reserve().unwrap();
        let setter = spawn(&pool, |pool| pool.set_limit(1));
        let refused = block_on(pool.job().weight(2).reserve());
        assert!(matches!(
            refused,
            Err(PoolError::TooHeavy {
                weight: 2,
                limit: 1,
                ..
            })
        ));
        setter.join().unwrap();
        drop(running);
        assert_idle(&pool);
    });
}

#[test]
fn pause_and_a_later_release_against_enqueue() {
    model(4, || {
        let pool = Pool::new(1).shared();
        let (running, other) = (pool.try_reserve().unwrap(), pool.clone());
        let pauser = thread::spawn(move || {
            other.pause();
            drop(running);
        });
        let job = Task::waiting(pool.reserve());
        pauser.join().unwrap();
        assert!(!job.is_woken());
        pool.resume();
        assert!(job.wait().is_ok());
    });
}

#[test]
fn pause_and_resume_against_release_and_enqueue() {
    model(3, || {
        let pool = Pool::new(1).shared();
        let (running, other) = (pool.try_reserve().unwrap(), pool.clone());
        let threads = [
            thread::spawn(|| drop(running)),
            thread::spawn(move || {
                other.pause();
                other.resume();
            }),
        ];
        assert!(block_on(pool.reserve()).is_ok());
        threads
            .into_iter()
            .for_each(|thread| thread.join().unwrap());
        assert_idle(&pool);
    });
}

#[test]
fn clear_against_enqueue() {
    model(4, || {
        let pool = Rc::new(Pool::new(1));
        let running = pool.try_reserve().unwrap();
        let earlier = Task::waiting(pool.spawn_limited(ready(())));
        let clearer = spawn(&pool, Pool::clear);
        let mut racing = Task::new(pool.spawn_limited(ready(())));
        let early = racing.poll();
        clearer.join().unwrap();
        let later = Task::waiting(pool.spawn_limited(ready(())));
        drop(running);
        assert_eq!(earlier.wait(), Err(PoolError::Cleared));
        assert!(early.is_ready() || matches!(racing.wait(), Ok(()) | Err(PoolError::Cleared)));
        assert_eq!(later.wait(), Ok(()));
        assert_idle(&pool);
    });
}

#[test]
fn shutdown_against_enqueue() {
    model(4, || {
        let pool = Rc::new(Pool::new(1));
        let running = pool.try_reserve().unwrap();
        let stopper = spawn(&pool, |pool| pool.shutdown());
        assert_eq!(block_on(pool.reserve()).err(), Some(PoolError::Closed));
        stopper.join().unwrap();
        drop(running);
        assert_idle(&pool);
    });
}

/// A job that is queued after `clear` has returned must survive a pass that began before it.
#[test]
fn a_job_after_clear_against_an_older_pass() {
    model(4, || {
        let pool = Rc::new(Pool::new(1));
        let running = pool.try_reserve().unwrap();
        let passer = spawn(&pool, Pool::resume);
        pool.clear();
        let later = Task::waiting(pool.spawn_limited(ready(())));
        passer.join().unwrap();
        drop(running);
        assert_eq!(later.wait(), Ok(()));
    });
}

#[test]
fn the_queue_bound_is_exact() {
    model(3, || {
        let pool = Rc::new(Pool::builder(1).max_queued(1).build().shared());
        let arrive = |pool: &permit_pool::SharedPool| {
            let mut job = Task::new(pool.spawn_limited(std::future::pending::<()>()));
            job.poll().is_pending().then_some(job)
        };
        let others = [(); 2].map(|()| spawn(&pool, arrive));
        let jobs = (arrive(&pool), others.map(|other| other.join().unwrap()));
        let stats = pool.stats();
        assert_eq!((stats.running, stats.queued, stats.refused), (1, 1, 1));
        drop(jobs);
        assert_idle(&pool);
    });
}

#[test]
fn close_and_drain_against_spawn_limited() {
    model(4, || {
        let shared = Rc::new((Pool::new(1), Data::new()));
        let spawner = spawn(&shared, |(pool, data)| {
            block_on(pool.spawn_limited(async { data.touch() }))
        });
        shared.0.close();
        block_on(shared.0.drain());
        let jobs_run = shared.1.touch();
        assert_eq!(
            spawner.join().unwrap(),
            if jobs_run == 1 {
                Ok(0)
            } else {
                Err(PoolError::Closed)
            }
        );
    });
}

#[test]
fn drain_against_the_last_two_jobs() {
    model(3, || {
        let pool = Pool::new(2).shared();
        let data = Rc::new([Data::new(), Data::new()]);
        // One completes and one is cancelled, so they end in different totals.
        let (slot, job) = (pool.try_reserve().unwrap(), pool.spawn_limited(ready(())));
        let threads = [
            spawn(&data, |data| {
                data[0].touch();
                drop(slot);
            }),
            spawn(&data, |data| {
                data[1].touch();
                drop(job);
            }),
        ];
        block_on(pool.drain());
        assert_eq!(data.each_ref().map(Data::touch), [1, 1]);
        threads
            .into_iter()
            .for_each(|thread| thread.join().unwrap());
    });
}

#[test]
fn two_jobs_end_at_the_adaptive_controller() {
    model(3, || {
        let pool = Rc::new(
            Pool::builder(2)
                .clock(ManualClock::new())
                .adaptive(Adaptive::aimd(1..=3))
                .build(),
        );
        let job = |pool: &Pool<ManualClock>| block_on(pool.spawn_limited(ready(()))).unwrap();
        let other = spawn(&pool, job);
        job(&pool);
        other.join().unwrap();
        let slots: Vec<_> = std::iter::from_fn(|| pool.try_reserve().ok()).collect();
        assert_eq!(slots.len(), pool.limit());
    });
}
