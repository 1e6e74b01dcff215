//! Pools and maps at work. `subject` is this tree or the last release, so both run the same text.
//! Each function returns nanoseconds for one job, unless it says otherwise.

use std::{future, hint::black_box, pin::pin, time::Duration};

use futures_util::StreamExt;
use smol::future::{block_on, yield_now};

use super::subject::{Pool, PoolClock, Quota, clock::TokioClock};
use crate::{
    map::{JOBS, LIMIT, SUM, job, sum},
    peers::ready,
    pool::{BURST, CALLS, RATE, SLOTS, saturate},
    race::{repeat, time},
};

pub fn plain() -> Pool {
    Pool::new(SLOTS)
}

pub fn with_rate() -> Pool<TokioClock> {
    let quota = Quota::per_second(RATE).burst(BURST);
    Pool::builder(SLOTS)
        .clock(TokioClock::new())
        .rate(quota)
        .build()
}

/// Once a job has had to wait beside a free slot, every waiter sets a timer.
pub fn delayed() -> Pool<TokioClock> {
    let pool = with_rate();
    pool.pause_for(Duration::from_millis(1));
    pool
}

pub fn uncontended(pool: Pool<impl PoolClock + Sync>) -> f64 {
    repeat(1, CALLS, |n| {
        let job = black_box(&pool).spawn_limited(future::ready(n));
        assert_eq!(ready(pin!(job)), Ok(n));
    })
}

pub fn reserve() -> f64 {
    let pool = plain();
    repeat(1, CALLS, |_| {
        assert!(ready(pin!(black_box(&pool).reserve())).is_ok())
    })
}

pub fn saturated<C>(pool: Pool<C>, workers: usize) -> f64
where
    C: PoolClock<Sleep: Send> + Send + Sync + 'static,
{
    let pool: &_ = Box::leak(Box::new(pool));
    saturate(workers, move || async move {
        pool.spawn_limited(yield_now()).await.unwrap()
    })
}

pub fn unordered() -> f64 {
    sum(Pool::new(LIMIT)
        .map(0..JOBS, job)
        .unordered()
        .map(Result::unwrap))
}

pub fn ordered() -> f64 {
    sum(Pool::new(LIMIT)
        .map(0..JOBS, job)
        .ordered()
        .map(Result::unwrap))
}

pub fn inline() -> f64 {
    sum(Pool::new(LIMIT)
        .map(0..JOBS, job)
        .inline::<8>()
        .map(Result::unwrap))
}

pub fn awaited() -> f64 {
    let pool = Pool::new(LIMIT);
    time(JOBS, || {
        let results = block_on(pool.map(0..JOBS, job).into_future());
        assert_eq!(results.into_iter().flatten().sum::<usize>(), SUM);
    })
}

pub fn fail_fast() -> f64 {
    let pool = Pool::new(LIMIT);
    time(JOBS, || {
        let map = pool.map(0..JOBS, async |n| Ok::<_, ()>(job(n).await));
        let outputs = block_on(map.fail_fast()).unwrap().unwrap();
        assert_eq!(outputs.into_iter().sum::<usize>(), SUM);
    })
}

pub fn for_each() -> f64 {
    let (pool, mut sum) = (Pool::new(LIMIT), 0);
    time(JOBS, || {
        block_on(pool.map(0..JOBS, job).for_each(|n| {
            sum += n.unwrap();
            future::ready(())
        }));
        assert_eq!(sum, SUM);
    })
}

/// Sleeps for each of the durations, `slots` at a time, and takes the results in order.
pub async fn sleep_in_order(durations: &[Duration], slots: usize) {
    let pool = Pool::new(slots);
    let map = pool.map(durations.iter().copied(), tokio::time::sleep);
    map.ordered().count().await;
}
