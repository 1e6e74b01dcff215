use std::{
    cell::RefCell,
    future::{pending, ready},
    sync::{Arc, Mutex},
    task::{Poll, Wake, Waker},
};

use futures_util::future::join_all;
use permit_pool::{
    Pool,
    PoolError::{self, *},
    Priority::{self, *},
};
use tokio_util::sync::CancellationToken;

use crate::support::*;

fn too_heavy(error: PoolError) -> (u32, usize) {
    let TooHeavy { weight, limit, .. } = error else {
        panic!("{error}")
    };
    assert_eq!(
        error.to_string(),
        format!("the job's weight of {weight} exceeds the pool's limit of {limit}")
    );
    (weight, limit)
}

#[test]
fn only_the_last_limit_counts() {
    let pool = Pool::new(8);
    let _running = [(); 8].map(|()| pool.try_reserve().unwrap());
    let queued = [(); 9].map(|()| Task::waiting(pool.reserve()));
    let started = || queued.iter().filter(|job| job.is_woken()).count();
    pool.set_limit(3);
    assert_eq!((started(), pool.stats().saturation), (0, 8.0 / 3.0));
    (0..10).for_each(|_| pool.set_limit(6));
    pool.set_limit(10);
    assert_eq!(
        (started(), pool.stats().running, pool.stats().queued),
        (2, 10, 7)
    );
}

#[test]
fn a_job_that_is_or_becomes_too_heavy_is_refused_and_blocks_nobody() {
    let pool = Pool::new(10);
    assert_eq!(
        too_heavy(now(pool.job().weight(25).reserve()).unwrap_err()),
        (25, 10)
    );
    assert_eq!(
        too_heavy(now(pool.job().weight(u32::MAX).reserve()).unwrap_err()),
        (u32::MAX, 10)
    );
    let _running = pool.job().weight(3).try_reserve().unwrap();
    let mut heavy = Task::waiting(pool.job().weight(8).reserve());
    let mut behind = Task::waiting(pool.spawn_limited(ready(1)));
    pool.set_limit(5);
    assert_eq!(too_heavy(heavy.finish().unwrap_err()), (8, 5));
    assert_eq!(behind.finish(), Ok(1));
}

#[test]
fn a_full_queue_refuses_at_once() {
    let pool = Pool::builder(2).max_queued(3).build();
    let job = || pool.spawn_limited(pending::<()>());
    let mut accepted: Vec<_> = (0..5).map(|_| Task::waiting(job())).collect();
    (0..4).for_each(|_| assert_eq!(now(job()), Err(QueueFull)));
    let stats = pool.stats();
    assert_eq!((stats.running, stats.queued, stats.refused), (2, 3, 4));
    accepted.pop();
    accepted.push(Task::waiting(job()));
    assert_eq!(now(job()), Err(QueueFull));

    let pool = Pool::builder(2).max_queued(0).build();
    let _running = [(); 2].map(|()| now(pool.reserve()).unwrap());
    assert_eq!(now(pool.reserve()).unwrap_err(), QueueFull);
}

#[test]
fn clear_refuses_the_queued_jobs_alone() {
    let pool = Pool::new(1);
    let running = pool.try_reserve().unwrap();
    let mut queued = [(); 4].map(|()| Task::waiting(pool.spawn_limited(ready(0))));
    pool.clear();
    let mut later = Task::waiting(pool.spawn_limited(ready(2)));
    assert_eq!(queued.each_mut().map(Task::finish), [Err(Cleared); 4]);
    assert_eq!(now(running.run(ready(1))), 1);
    assert_eq!(later.finish(), Ok(2));
}

/// Wakers are woken in batches, so the later jobs are still listed when the slot comes back.
#[test]
fn a_slot_that_a_waker_frees_during_a_clear_goes_to_no_cleared_job() {
    struct Drops<T>(Mutex<Option<T>>);
    impl<T> Wake for Drops<T> {
        fn wake(self: Arc<Self>) {
            // Dropped after the lock, since the drop wakes again.
            let _slot = self.0.lock().unwrap().take();
        }
    }
    static POOL: Pool = Pool::new(1);
    let waker = Waker::from(Arc::new(Drops(Mutex::new(POOL.try_reserve().ok()))));
    let mut queued = [(); 40].map(|()| Box::pin(POOL.reserve()));
    for job in &mut queued {
        assert!(poll_with(job.as_mut(), &waker).is_pending());
    }
    POOL.clear();
    assert_eq!(POOL.stats().running, 0);
    for job in &mut queued {
        let outcome = poll_with(job.as_mut(), &waker).map(Result::err);
        assert_eq!(outcome, Poll::Ready(Some(Cleared)));
    }
    assert_idle(&POOL);
}

#[test]
fn close_and_drain_lose_no_accepted_job() {
    let pool = Pool::new(2);
    now(pool.drain());
    let jobs = [0, 1, 2, 3, 4].map(|n| pool.spawn_limited(ready(n)));
    pool.close();
    let mut drains = [(); 10].map(|()| Task::waiting(pool.drain()));
    drop(Task::waiting(pool.drain()));
    assert_eq!(now(pool.spawn_limited(ready(5))), Err(Closed));
    assert_eq!(now(pool.reserve()).unwrap_err(), Closed);
    for (n, job) in jobs.into_iter().enumerate() {
        assert!(drains.iter().all(|drain| !drain.is_woken()));
        assert_eq!(now(job), Ok(n));
    }
    drains.iter_mut().for_each(Task::finish);
}

#[test]
fn a_paused_pool_starts_nothing() {
    let pool = Pool::new(2);
    let running = pool.try_reserve().unwrap();
    pool.pause();
    let mut queued = Task::waiting(pool.spawn_limited(ready(1)));
    drop(running);
    pool.set_limit(5);
    assert!(pool.is_paused() && !queued.is_woken());
    pool.resume();
    assert_eq!(queued.finish(), Ok(1));
}

#[test]
#[cfg(target_pointer_width = "64")]
fn no_queued_job_is_too_heavy_for_a_limit_wider_than_a_weight() {
    let pool = Pool::new(1 << 32);
    pool.pause();
    let mut queued = Task::waiting(pool.job().weight(u32::MAX).spawn_limited(ready(1)));
    pool.resume();
    assert_eq!(queued.finish(), Ok(1));
}

#[test]
fn a_signal_removes_a_queued_job_and_drops_a_running_one() {
    let (pool, token, gauge) = (Pool::new(1), CancellationToken::new(), Gauge::default());
    let (stop, stopped) = smol::channel::bounded::<()>(1);
    let work = async {
        let _inside = gauge.enter(1);
        pending::<()>().await;
    };
    let mut running = Task::waiting(pool.job().cancel_on(token.cancelled()).spawn_limited(work));
    let mut queued = Task::waiting(pool.job().cancel_on(stopped.recv()).reserve());
    drop(stop);
    assert_eq!(queued.finish().unwrap_err(), Cancelled);
    assert_eq!((pool.stats().queued, gauge.inside()), (0, 1));
    token.cancel();
    assert_eq!(running.finish(), Err(Cancelled));
    assert_eq!((pool.stats().cancelled, gauge.inside()), (2, 0));
    assert_idle(&pool);
}

/// The priorities of the first jobs to start, with every job queued beforehand.
fn served(pool: &Pool, jobs: &[(Priority, u32, usize)], first: usize) -> [usize; 3] {
    let order = &RefCell::new(Vec::new());
    let jobs = jobs
        .iter()
        .flat_map(|&(priority, weight, count)| vec![(priority, weight); count]);
    pool.pause();
    let mut all = Task::waiting(join_all(jobs.map(|(priority, weight)| {
        pool.job()
            .priority(priority)
            .weight(weight)
            .spawn_limited(async move { order.borrow_mut().push(priority) })
    })));
    assert!(all.settle().is_none());
    pool.resume();
    all.finish();
    [High, Normal, Low].map(|priority| {
        order.borrow()[..first]
            .iter()
            .filter(|&&p| p == priority)
            .count()
    })
}

#[test]
fn shares_divide_the_weight_that_starts() {
    let even = [(Low, 1, 200), (Normal, 1, 200), (High, 1, 200)];
    assert_eq!(served(&Pool::new(1), &even, 130), [130, 0, 0]);
    assert_eq!(
        served(&Pool::builder(1).shares(8, 4, 1).build(), &even, 130),
        [80, 40, 10]
    );
    let heavy_high = [(Low, 1, 200), (High, 4, 200)];
    assert_eq!(
        served(&Pool::builder(4).shares(8, 4, 1).build(), &heavy_high, 90),
        [60, 0, 30]
    );
}

#[test]
fn an_idle_priority_saves_nothing_up() {
    let pool = Pool::builder(1).shares(8, 4, 1).build();
    served(&pool, &[(High, 1, 1000)], 0);
    assert_eq!(
        served(&pool, &[(Low, 1, 100), (High, 1, 100)], 18),
        [16, 0, 2]
    );
}
