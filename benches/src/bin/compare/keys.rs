//! A keyed pool beside the parts that people glue together today, under 16 loads.

use std::{
    hint::black_box,
    num::NonZeroU32,
    sync::Arc,
    time::{Duration, Instant},
};

use dashmap::DashMap;
use governor::{DefaultDirectRateLimiter, DefaultKeyedRateLimiter, RateLimiter};
use itertools::iproduct;
use permit_pool::{KeyedPool, PerKey, Pool, Quota, clock::TokioClock};
use smol::future::{block_on, yield_now};
use tokio::sync::Semaphore;

use crate::{
    pool::{SLOTS, TASKS, run_tasks},
    race::{Track, time},
};

const PER_KEY: usize = 2;
/// A second's tokens, and the burst. It never binds, so what is timed is the cost of checking it.
const RATE: NonZeroU32 = NonZeroU32::new(1_000_000_000).unwrap();
const GLUED: &str = "glued parts";

/// What the jobs of 16 rows do.
#[derive(Clone, Copy)]
struct Jobs {
    name: &'static str,
    work: Duration,
    /// How many make a round, or a thread's part of it if they are ready.
    count: usize,
}

const JOBS: [Jobs; 2] = [
    Jobs {
        name: "empty jobs",
        work: Duration::ZERO,
        count: 200 * TASKS,
    },
    Jobs {
        name: "working jobs",
        work: Duration::from_micros(2),
        count: 100 * TASKS,
    },
];

pub fn run(track: &mut Track) {
    for jobs in JOBS {
        let set = format!("keyed pool, {}", jobs.name);
        let loads = iproduct!([false, true], [false, true], [1, 2], [20, 10_000]);
        let race = |(is_saturated, has_rates, threads, keys)| {
            let load = Load {
                jobs,
                is_saturated,
                has_rates,
                threads,
                keys,
            };
            let ratios = track.compare(
                &format!("{set}: {}", load.name()),
                &[
                    ("permit-pool", &|| load.time::<Keyed>()),
                    (GLUED, &|| load.time::<Glued>()),
                ],
            )?;
            Some(ratios[1])
        };
        let ratios = Vec::from_iter(loads.filter_map(race));
        track.summarise(&set, GLUED, &ratios);
    }
}

#[derive(Clone, Copy)]
struct Load {
    jobs: Jobs,
    /// `TASKS` tasks whose jobs yield once. Otherwise each thread runs jobs that are ready at once.
    is_saturated: bool,
    /// One for each key, and one for all.
    has_rates: bool,
    threads: usize,
    /// Each job draws one at random.
    keys: usize,
}

impl Load {
    fn name(self) -> String {
        let pressure = ["ready", "saturated"][usize::from(self.is_saturated)];
        let rates = ["no rates", "rates"][usize::from(self.has_rates)];
        let threads = ["one thread", "two threads"][self.threads - 1];
        format!("{pressure}, {rates}, {threads}, {} keys", self.keys)
    }

    /// Nanoseconds for each job, on a limiter that starts with no keys.
    fn time<L: Limiter>(self) -> f64 {
        let limiter = Arc::new(L::new(self.has_rates));
        let count = self.jobs.count;
        if self.is_saturated {
            let task = || self.run_jobs(limiter.clone(), count / TASKS);
            return run_tasks(self.threads, count, task);
        }
        time(self.threads * count, || {
            std::thread::scope(|scope| {
                for _ in 0..self.threads {
                    scope.spawn(|| block_on(self.run_jobs(limiter.clone(), count)));
                }
            })
        })
    }

    async fn run_jobs(self, limiter: Arc<impl Limiter>, count: usize) {
        for _ in 0..count {
            let job = async {
                if self.is_saturated {
                    yield_now().await;
                }
                spin_for(self.jobs.work);
            };
            let key = fastrand::usize(..self.keys);
            black_box(&*limiter).run(key, job).await;
        }
    }
}

fn spin_for(work: Duration) {
    if !work.is_zero() {
        let end = Instant::now() + work;
        while Instant::now() < end {}
    }
}

/// `SLOTS` jobs at once, and `PER_KEY` of each key.
trait Limiter: Send + Sync + 'static {
    fn new(has_rates: bool) -> Self;

    fn run(
        &self,
        key: usize,
        job: impl Future<Output = ()> + Send,
    ) -> impl Future<Output = ()> + Send;
}

pub type Keyed = KeyedPool<usize, TokioClock>;

impl Limiter for Keyed {
    fn new(has_rates: bool) -> Self {
        let mut pool = Pool::builder(SLOTS).clock(TokioClock::new());
        let mut per_key = PerKey::new(PER_KEY);
        if has_rates {
            let quota = Quota::per_second(RATE.get()).burst(RATE.get());
            (pool, per_key) = (pool.rate(quota), per_key.rate(quota));
        }
        pool.build().keyed(per_key)
    }

    async fn run(&self, key: usize, job: impl Future<Output = ()> + Send) {
        self.job().key(&key).spawn_limited(job).await.unwrap();
    }
}

/// It never removes a key, does not take turns between them, and holds slots while it waits for
/// tokens. governor reads its default clock, the processor's counter, which is cheaper than ours.
struct Glued {
    keys: DashMap<usize, Arc<Semaphore>>,
    all: Semaphore,
    rates: Option<(DefaultKeyedRateLimiter<usize>, DefaultDirectRateLimiter)>,
}

impl Limiter for Glued {
    fn new(has_rates: bool) -> Self {
        let quota = governor::Quota::per_second(RATE);
        Self {
            keys: DashMap::new(),
            all: Semaphore::new(SLOTS),
            rates: has_rates.then(|| (RateLimiter::keyed(quota), RateLimiter::direct(quota))),
        }
    }

    async fn run(&self, key: usize, job: impl Future<Output = ()> + Send) {
        let new_key = || Arc::new(Semaphore::new(PER_KEY));
        let own = self.keys.entry(key).or_insert_with(new_key).clone();
        let _own = own.acquire().await.unwrap();
        let _all = self.all.acquire().await.unwrap();
        if let Some((per_key, overall)) = &self.rates {
            per_key.until_key_ready(&key).await;
            overall.until_ready().await;
        }
        job.await;
    }
}
