//! Single jobs in a pool, beside the last release and beside tokio's semaphore with governor.

use std::{hint::black_box, num::NonZeroU32, pin::pin};

use governor::{
    clock::MonotonicClock,
    middleware::NoOpMiddleware,
    state::{InMemoryState, NotKeyed},
};
use permit_pool::{
    Quota, RateLimiter, Semaphore,
    clock::{Clock, TokioClock},
};
use smol::future::yield_now;

use crate::{
    peers::{Tokio, ready},
    race::{RELEASE, Track, repeat, time},
    release,
    semaphore::permits_free,
    tree,
};

pub const SLOTS: usize = 32;
/// Far more than `SLOTS`.
pub const TASKS: usize = 512;
pub const CALLS: usize = 2_000_000;
/// With this burst the rate never binds, so what is timed is the cost of checking it.
pub const BURST: u32 = 1_000_000_000;
pub const RATE: u32 = 1_000_000;

const GLUED: &str = "tokio's semaphore with governor";

pub fn run(track: &mut Track) {
    track.race(
        "pool: spawn_limited of a ready future",
        1,
        &[
            ("permit-pool", &|| tree::uncontended(tree::plain())),
            ("tokio's acquire and release", &|| permits_free::<Tokio>(1)),
            (RELEASE, &|| release::uncontended(release::plain())),
        ],
    );
    track.race(
        "pool: reserve",
        0,
        &[
            ("permit-pool", &tree::reserve),
            (RELEASE, &release::reserve),
        ],
    );
    track.race(
        "pool with a rate: a ready future",
        1,
        &[
            ("permit-pool", &|| tree::uncontended(tree::with_rate())),
            (GLUED, &glued_uncontended),
            (RELEASE, &|| release::uncontended(release::with_rate())),
        ],
    );
    for (workers, suffix) in [(1, ""), (2, ", two threads")] {
        track.race(
            &format!("pool: saturated{suffix}"),
            0,
            &[
                ("permit-pool", &|| tree::saturated(tree::plain(), workers)),
                (RELEASE, &|| release::saturated(release::plain(), workers)),
            ],
        );
        track.race(
            &format!("pool with a rate: saturated{suffix}"),
            1,
            &[
                ("permit-pool", &|| {
                    tree::saturated(tree::with_rate(), workers)
                }),
                (GLUED, &|| glued_saturated(workers)),
                (RELEASE, &|| {
                    release::saturated(release::with_rate(), workers)
                }),
                ("our semaphore with our rate limiter", &|| {
                    own_parts_saturated(workers)
                }),
                ("no rate, but each job reads the clock", &|| {
                    clock_alone_saturated(workers)
                }),
            ],
        );
    }
    track.race(
        "pool with a rate: saturated, after a delay",
        1,
        &[
            ("permit-pool", &|| tree::saturated(tree::delayed(), 1)),
            (GLUED, &|| glued_saturated(1)),
            (RELEASE, &|| release::saturated(release::delayed(), 1)),
        ],
    );
}

/// Nanoseconds for each job, when `TASKS` tokio tasks each run one after another.
pub fn saturate<F>(workers: usize, job: impl Fn() -> F + Copy + Send + 'static) -> f64
where
    F: Future<Output = ()> + Send,
{
    const TURNS: usize = 400;
    run_tasks(workers, TASKS * TURNS, move || async move {
        for _ in 0..TURNS {
            job().await;
        }
    })
}

/// Nanoseconds for each of the `jobs` that `TASKS` tokio tasks run between them.
pub fn run_tasks<F>(workers: usize, jobs: usize, task: impl Fn() -> F) -> f64
where
    F: Future<Output = ()> + Send + 'static,
{
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(workers)
        .enable_time()
        .build()
        .unwrap();
    time(jobs, || {
        let tasks = (0..TASKS).map(|_| runtime.spawn(task()));
        runtime
            .block_on(futures_util::future::try_join_all(tasks))
            .unwrap();
    })
}

/// A limit and a rate from two crates. governor reads the same clock as we do.
struct Glued {
    slots: Tokio,
    rate: governor::RateLimiter<
        NotKeyed,
        InMemoryState,
        MonotonicClock,
        NoOpMiddleware<std::time::Instant>,
    >,
}

impl Glued {
    fn new() -> Self {
        let [rate, burst] = [RATE, BURST].map(|count| NonZeroU32::new(count).unwrap());
        let quota = governor::Quota::per_second(rate).allow_burst(burst);
        Self {
            slots: Tokio::new(SLOTS),
            rate: governor::RateLimiter::direct_with_clock(quota, MonotonicClock),
        }
    }

    async fn run<F: Future>(&self, job: F) -> F::Output {
        let _permit = self.slots.acquire().await.unwrap();
        self.rate.until_ready().await;
        job.await
    }
}

fn glued_uncontended() -> f64 {
    let glued = Glued::new();
    repeat(1, CALLS, |n| {
        let job = black_box(&glued).run(std::future::ready(n));
        assert_eq!(ready(pin!(job)), n);
    })
}

fn glued_saturated(workers: usize) -> f64 {
    let glued: &_ = Box::leak(Box::new(Glued::new()));
    saturate(workers, move || glued.run(yield_now()))
}

/// The peer's recipe with our parts. It leaves out all that a pool adds, and so shows what that costs.
fn own_parts_saturated(workers: usize) -> f64 {
    let rate = RateLimiter::new(Quota::per_second(RATE).burst(BURST), TokioClock::new());
    let (slots, rate) = &*Box::leak(Box::new((Semaphore::new(SLOTS), rate)));
    saturate(workers, move || async move {
        let _permit = slots.acquire().await.unwrap();
        rate.acquire(1).await.unwrap();
        yield_now().await;
    })
}

/// What a pool with a rate would take if offers and the bucket cost nothing.
fn clock_alone_saturated(workers: usize) -> f64 {
    let (pool, clock) = &*Box::leak(Box::new((tree::plain(), TokioClock::new())));
    saturate(workers, move || async move {
        let job = async {
            black_box(clock.now());
            yield_now().await;
        };
        pool.spawn_limited(job).await.unwrap();
    })
}
