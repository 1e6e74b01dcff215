//! `spawn_limited` and maps, beside what people glue together today.

use std::{hint::black_box, pin::pin, time::Duration};

use futures_buffered::BufferedStreamExt;
use futures_util::{Stream, StreamExt, stream};
use permit_pool::Pool;
use smol::future::{block_on, yield_now};
use tokio::time::{Instant, sleep};

use crate::{
    peers::{Tokio, ready},
    race::{Track, repeat, time},
    semaphore::permits_free,
};

const JOBS: usize = 200_000;
const LIMIT: usize = 256;

pub fn run(track: &mut Track) {
    let (pool, semaphore) = (Pool::new(LIMIT), Tokio::new(LIMIT));
    let spawn_limited = |n| {
        let job = black_box(&pool).spawn_limited(std::future::ready(n));
        assert_eq!(ready(pin!(job)), Ok(n));
    };
    track.race(
        "spawn_limited of a ready future",
        1,
        &[
            ("permit-pool", &|| repeat(1, 2_000_000, spawn_limited)),
            ("tokio's acquire and release", &|| permits_free::<Tokio>(1)),
        ],
    );

    let inputs = || stream::iter(0..JOBS);
    let behind_semaphore = async |n| {
        let _permit = semaphore.acquire().await;
        job(n).await
    };
    track.race(
        "map, unordered",
        2,
        &[
            ("permit-pool", &|| {
                sum(pool.map(0..JOBS, job).unordered().map(Result::unwrap))
            }),
            ("futures-buffered", &|| {
                sum(inputs().map(job).buffered_unordered(LIMIT))
            }),
            ("buffer_unordered", &|| {
                sum(inputs().map(job).buffer_unordered(LIMIT))
            }),
            ("buffer_unordered with tokio's semaphore", &|| {
                sum(inputs().map(&behind_semaphore).buffer_unordered(LIMIT))
            }),
        ],
    );
    track.race(
        "map, ordered",
        2,
        &[
            ("permit-pool", &|| {
                sum(pool.map(0..JOBS, job).ordered().map(Result::unwrap))
            }),
            ("futures-buffered", &|| {
                sum(inputs().map(job).buffered_ordered(LIMIT))
            }),
            ("buffered", &|| sum(inputs().map(job).buffered(LIMIT))),
        ],
    );

    let workload = "1% of jobs 100 times slower, in order, on virtual time";
    if track.wants(workload) {
        println!("\n{workload}");
        with_slow_jobs();
    }
}

async fn job(n: usize) -> usize {
    yield_now().await;
    n
}

fn sum(outputs: impl Stream<Item = usize>) -> f64 {
    time(JOBS, || {
        let sum = block_on(outputs.fold(0, |sum, n| std::future::ready(sum + n)));
        assert_eq!(sum, JOBS * (JOBS - 1) / 2);
    })
}

#[tokio::main(flavor = "current_thread", start_paused = true)]
async fn with_slow_jobs() {
    const SLOTS: usize = 20;
    let mut random = fastrand::Rng::with_seed(1);
    let millis = |_| Duration::from_millis(if random.u8(..100) == 0 { 1000 } else { 10 });
    let durations: Vec<_> = (0..10_000).map(millis).collect();

    let start = Instant::now();
    Pool::new(SLOTS)
        .map(durations.clone(), sleep)
        .ordered()
        .count()
        .await;
    let ours = start.elapsed();
    stream::iter(durations.clone())
        .map(sleep)
        .buffered(SLOTS)
        .count()
        .await;
    let buffered = start.elapsed() - ours;
    let mut free_at = [Duration::ZERO; SLOTS];
    for duration in durations {
        *free_at.iter_mut().min().unwrap() += duration;
    }
    let ideal = free_at.into_iter().max().unwrap();

    for (name, took) in [
        ("permit-pool", ours),
        ("buffered", buffered),
        ("no slot ever idle", ideal),
    ] {
        println!(
            "  {name:<46}{:>9.2} s  {:>7.2}x",
            took.as_secs_f64(),
            took.div_duration_f64(ours)
        );
    }
}
