//! Maps, beside the last release and beside what people glue together today.

use std::time::Duration;

use futures_buffered::BufferedStreamExt;
use futures_util::{Stream, StreamExt, stream};
use smol::future::{block_on, yield_now};
use tokio::time::{Instant, sleep};

use crate::{
    peers::Tokio,
    race::{RELEASE, Track, time},
    release, tree,
};

pub const JOBS: usize = 200_000;
pub const LIMIT: usize = 256;
pub const SUM: usize = JOBS * (JOBS - 1) / 2;

pub fn run(track: &mut Track) {
    let semaphore = Tokio::new(LIMIT);
    let inputs = || stream::iter(0..JOBS);
    let behind_semaphore = async |n| {
        let _permit = semaphore.acquire().await;
        job(n).await
    };
    track.race(
        "map, unordered",
        2,
        &[
            ("permit-pool", &tree::unordered),
            ("futures-buffered", &|| {
                sum(inputs().map(job).buffered_unordered(LIMIT))
            }),
            ("buffer_unordered", &|| {
                sum(inputs().map(job).buffer_unordered(LIMIT))
            }),
            ("buffer_unordered with tokio's semaphore", &|| {
                sum(inputs().map(&behind_semaphore).buffer_unordered(LIMIT))
            }),
            (RELEASE, &release::unordered),
        ],
    );
    track.race(
        "map, ordered",
        2,
        &[
            ("permit-pool", &tree::ordered),
            ("futures-buffered", &|| {
                sum(inputs().map(job).buffered_ordered(LIMIT))
            }),
            ("buffered", &|| sum(inputs().map(job).buffered(LIMIT))),
            (RELEASE, &release::ordered),
        ],
    );
    track.race(
        "map, awaited",
        2,
        &[
            ("permit-pool", &tree::awaited),
            ("futures-buffered", &|| {
                collect(inputs().map(job).buffered_ordered(LIMIT))
            }),
            ("buffered", &|| collect(inputs().map(job).buffered(LIMIT))),
            (RELEASE, &release::awaited),
        ],
    );
    let mut beside_release = |workload, ours: fn() -> f64, released: fn() -> f64| {
        track.race(workload, 0, &[("permit-pool", &ours), (RELEASE, &released)]);
    };
    beside_release("map, inline", tree::inline, release::inline);
    beside_release("map, fail_fast", tree::fail_fast, release::fail_fast);
    beside_release("map, for_each", tree::for_each, release::for_each);

    let workload = "map, 1% of jobs 100 times slower, in order, on virtual time";
    if track.wants(workload) {
        println!("\n{workload}");
        with_slow_jobs();
    }
}

pub async fn job(n: usize) -> usize {
    yield_now().await;
    n
}

pub fn sum(outputs: impl Stream<Item = usize>) -> f64 {
    time(JOBS, || {
        let sum = block_on(outputs.fold(0, |sum, n| std::future::ready(sum + n)));
        assert_eq!(sum, SUM);
    })
}

fn collect(outputs: impl Stream<Item = usize>) -> f64 {
    time(JOBS, || {
        let outputs: Vec<_> = block_on(outputs.collect());
        assert_eq!(outputs.into_iter().sum::<usize>(), SUM);
    })
}

#[tokio::main(flavor = "current_thread", start_paused = true)]
async fn with_slow_jobs() {
    const SLOTS: usize = 20;
    let mut random = fastrand::Rng::with_seed(1);
    let millis = |_| Duration::from_millis(if random.u8(..100) == 0 { 1000 } else { 10 });
    let durations: Vec<_> = (0..10_000).map(millis).collect();

    let sleeps = || stream::iter(durations.iter().copied()).map(sleep);
    let ours = elapsed(tree::sleep_in_order(&durations, SLOTS)).await;
    let released = elapsed(release::sleep_in_order(&durations, SLOTS)).await;
    let buffered_ordered = elapsed(sleeps().buffered_ordered(SLOTS).count()).await;
    let buffered = elapsed(sleeps().buffered(SLOTS).count()).await;
    let mut free_at = [Duration::ZERO; SLOTS];
    for duration in durations {
        *free_at.iter_mut().min().unwrap() += duration;
    }
    let ideal = free_at.into_iter().max().unwrap();

    for (name, took) in [
        ("permit-pool", ours),
        ("futures-buffered", buffered_ordered),
        ("buffered", buffered),
        (RELEASE, released),
        ("no slot ever idle", ideal),
    ] {
        println!(
            "  {name:<46}{:>9.2} s  {:>7.2}x",
            took.as_secs_f64(),
            took.div_duration_f64(ours)
        );
    }
}

async fn elapsed(work: impl Future) -> Duration {
    let start = Instant::now();
    work.await;
    start.elapsed()
}
