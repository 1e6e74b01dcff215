//! Races for admission: late jobs, tokens and keys.

use std::{
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    thread,
    time::{Duration, Instant},
};

use permit_pool::{KeyedPool, Meter, PerKey, Pool, PoolError, Quota, clock::ManualClock};

use crate::{support::*, together};

#[test]
fn late_jobs_cannot_keep_a_drain_waiting() {
    const LATE: usize = if cfg!(miri) { 2 } else { 32 };
    let pool = Pool::new(1);
    pool.close();
    let (looping, is_over) = (AtomicUsize::new(0), AtomicBool::new(false));
    let late_job = || assert_eq!(pool.try_reserve().err(), Some(PoolError::Closed));
    let waits = together(LATE + 1, |thread| {
        if thread > 0 {
            late_job();
            looping.fetch_add(1, SeqCst);
            while !is_over.load(SeqCst) {
                late_job();
            }
            return 0;
        }
        let gives_up = Instant::now() + Duration::from_secs(60);
        while looping.load(SeqCst) < LATE && Instant::now() < gives_up {
            thread::yield_now();
        }
        let waits = (0..many(1000)).filter(|_| Task::new(pool.drain()).poll().is_pending());
        let waits = waits.count();
        is_over.store(true, SeqCst);
        waits
    });
    assert_eq!((looping.into_inner(), waits[0]), (LATE, 0));
}

/// Idle keys are swept out meanwhile. One that had two states would show a peak of two.
#[test]
fn a_key_runs_one_job_at_a_time_while_it_comes_and_goes() {
    let pool = Pool::builder(4).clock(ManualClock::new()).build();
    let pool: KeyedPool<usize, _> = pool.keyed(PerKey::new(1));
    let inside: [Gauge; 2] = Default::default();
    together(4, |thread| {
        let mut random = fastrand::Rng::with_seed(thread as u64);
        for _ in 0..many(100_000) {
            let key = random.usize(..2);
            let job = async {
                let _inside = inside[key].enter(1);
                pool.key_stats(&key).in_use
            };
            let in_use = smol::future::block_on(pool.job().key(&key).spawn_limited(job));
            assert_eq!(in_use, Ok(1));
        }
    });
    assert_eq!(inside.each_ref().map(Gauge::peak), [1, 1]);
    assert_eq!(pool.stats().completed, 4 * many(100_000) as u64);
    assert_idle(pool.pool());
}

#[test]
fn racing_jobs_are_charged_on_every_meter_or_on_none() {
    const BYTES: Meter = Meter::new("bytes");
    let jobs = many(10_000) as u32;
    let quota = |burst| Quota::per_second(1).burst(burst);
    let pool = Pool::builder(4)
        .clock(ManualClock::new())
        .rate(quota(2 * jobs + 4))
        .meter(BYTES, quota(3 * jobs))
        .build();
    let started = together(4, |_| {
        let tries = (0..jobs).map(|_| pool.job().cost(BYTES, 3).try_reserve());
        tries.flatten().count() as u32
    });
    assert_eq!(started.iter().sum::<u32>(), jobs);
    assert_eq!(
        (pool.rate_available(), pool.meter_available(BYTES)),
        (Some(jobs + 4), Ok(0))
    );
}
