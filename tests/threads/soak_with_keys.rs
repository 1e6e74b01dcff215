//! Every condition of admission at once, from many threads, and then a shutdown. `SOAK_OPERATIONS`
//! and `SOAK_SEED` change the run.

use std::{
    sync::atomic::{AtomicU64, Ordering::SeqCst},
    time::{Duration, Instant},
};

use fastrand::Rng;
use futures_util::{FutureExt, StreamExt, future::LocalBoxFuture};
use permit_pool::{
    clock::{Clock, ManualClock},
    *,
};
use smol::future::yield_now;

use crate::{support::*, together};

const MOST: usize = 8;
const KEYS: usize = 4;
const PER_KEY: usize = 2;
const BYTES: Meter = Meter::new("bytes");

const MICRO: Duration = Duration::from_micros(1);
/// In microseconds, between two tokens of the pool's rate.
const INTERVAL: u32 = 10;
const BURST: u32 = 4;

type Tasks<'a> = Vec<Task<LocalBoxFuture<'a, ()>>>;

struct World {
    clock: ManualClock,
    keyed: KeyedPool<usize, ManualClock>,
    inside: Gauge,
    inside_key: [Gauge; KEYS],
    starts: AtomicU64,
    times_out_of_tokens: AtomicU64,
}

fn boxed<'a>(future: impl IntoFuture<IntoFuture: 'a, Output: 'a>) -> LocalBoxFuture<'a, ()> {
    future.into_future().map(drop).boxed_local()
}

impl World {
    fn new() -> Self {
        let clock = ManualClock::new();
        let pool = Pool::builder(MOST)
            .max_queued(60)
            .shares(4, 2, 1)
            .clock(clock.clone())
            .rate(Quota::new(1, MICRO * INTERVAL).burst(BURST))
            .meter(BYTES, Quota::new(1, MICRO * 2).burst(16))
            .build();
        Self {
            clock,
            keyed: pool.keyed(PerKey::new(PER_KEY).rate(Quota::new(1, MICRO * 20).burst(2))),
            inside: Gauge::default(),
            inside_key: Default::default(),
            starts: AtomicU64::new(0),
            times_out_of_tokens: AtomicU64::new(0),
        }
    }

    async fn work(&self, key: Option<usize>, weight: u32) -> Result<(), ()> {
        let starts = self.starts.fetch_add(1, SeqCst) + 1;
        let tokens = self.clock.now().as_micros() as u64 / u64::from(INTERVAL) + u64::from(BURST);
        assert!(starts <= tokens, "{starts} starts for {tokens} tokens");
        let _inside = self.inside.enter(weight as usize);
        let _inside_key = key.map(|key| self.inside_key[key].enter(weight as usize));
        yield_now().await;
        if starts % 3 == 0 { Err(()) } else { Ok(()) }
    }

    fn job(&self, random: &mut Rng) -> LocalBoxFuture<'_, ()> {
        let (weight, key) = (random.u32(1..=2), random.usize(..KEYS));
        let priority = [Priority::Low, Priority::Normal, Priority::High][random.usize(..3)];
        let report = Report::new(Outcome::Success).cost(BYTES, random.u32(..10));
        let report = match random.u8(..16) {
            0 => report.retry_after(MICRO * 30),
            1 => report.remaining(BYTES, random.u32(..8)),
            _ => report,
        };
        let job = self.keyed.job().weight(weight).priority(priority);
        let job = job.cost(BYTES, random.u32(..10));
        let retry = Retry::new(Backoff::exponential(MICRO).seed(1));

        let by_key = |job: Job<_>| {
            let inputs = (0..4).map(move |n| (key + n / 2) % KEYS);
            job.report(move |_: &Result<(), ()>| report)
                .map(inputs, move |key| self.work(Some(key), weight))
                .key_by(|&key| key)
        };
        let key = random.bool().then_some(key);
        let work = move || self.work(key, weight);
        let own = key.iter().fold(job.clone(), Job::key);
        match random.u8(..10) {
            0 | 1 => boxed(own.report(move |_: &_| report).spawn_limited(work())),
            2 => boxed(own.queue_timeout(MICRO * 40).spawn_limited(work())),
            3 => boxed(own.retry(retry, work)),
            4 => boxed(own.map(0..3, move |_| work())),
            5 => boxed(own.map(0..3, move |_| work()).inline::<2>().count()),
            6 => boxed(by_key(job).retry(retry)),
            7 => boxed(by_key(job).unordered().count()),
            8 => boxed(async move {
                let slot = own.reserve().await?;
                let _ = work().await;
                slot.finish(report)
            }),
            _ => boxed(async move {
                match own.try_admit() {
                    Ok(slot) => _ = slot.run(work()).await,
                    Err(Denial::OutOfTokens { .. }) => {
                        self.times_out_of_tokens.fetch_add(1, SeqCst);
                    }
                    Err(_) => {}
                }
            }),
        }
    }

    fn steer(&self, random: &mut Rng) {
        let (pool, key) = (self.keyed.pool(), random.usize(..KEYS));
        match random.u8(..48) {
            0 => pool.set_limit(random.usize(1..=MOST)),
            1 => {
                pool.pause();
                pool.resume();
            }
            2 => pool.clear(),
            3 => pool.pause_for(MICRO * 20),
            4 => self.keyed.pause_key_for(&key, MICRO * 20).unwrap(),
            5 => {
                let quota = Quota::new(1, MICRO * random.u32(1..4)).burst(random.u32(8..20));
                pool.set_meter(BYTES, quota).unwrap();
            }
            6 => pool.set_rate(Quota::new(1, MICRO * INTERVAL).burst(random.u32(1..=BURST))),
            7 => {
                let own = PerKey::new(random.usize(1..=PER_KEY)).share(3);
                self.keyed.set_key(key, own);
            }
            8 => self.keyed.reset_key(&key),
            _ => self.clock.advance(MICRO * 3),
        }
    }

    fn churn(&self, random: &mut Rng, operations: usize) -> Tasks<'_> {
        let mut tasks = Vec::new();
        for _ in 0..operations {
            let index = random.usize(..tasks.len().max(1));
            match random.u8(..32) {
                0..6 => self.steer(random),
                _ if tasks.len() < 4 => {
                    let mut task = Task::new(self.job(random));
                    if task.poll().is_pending() {
                        tasks.push(task);
                    }
                }
                6 => drop(tasks.swap_remove(index)),
                _ if tasks[index].settle().is_some() => drop(tasks.swap_remove(index)),
                _ => {}
            }
        }
        tasks
    }

    /// Nothing is dropped or polled without cause, so a lost wake-up is a hang.
    fn finish(&self, mut tasks: Tasks<'_>, step: Duration) {
        let gives_up = Instant::now() + Duration::from_secs(120);
        while !tasks.is_empty() {
            let (hung, pool) = (tasks.len(), &self.keyed);
            assert!(Instant::now() < gives_up, "{hung} tasks hang: {pool:?}");
            tasks.retain_mut(|task| task.settle().is_none());
            self.clock.advance(step);
            std::thread::yield_now();
        }
    }

    /// With the pool paused and the clock stopped, only the shutdown can end a wait.
    fn shut_down(&self, random: &mut Rng, is_leader: bool) {
        self.keyed.pool().pause();
        let mut tasks = Vec::new();
        for count in 0..8 {
            if is_leader && count == 6 {
                self.keyed.pool().shutdown();
            }
            let mut task = Task::new(self.job(random));
            if task.poll().is_pending() {
                tasks.push(task);
            }
        }
        self.finish(tasks, Duration::ZERO);
    }
}

#[test]
fn no_limit_or_rate_is_passed_nothing_hangs_and_a_shutdown_ends_every_wait() {
    let setting =
        |name, default| std::env::var(name).map_or(default, |text| text.parse().expect(name));
    let operations = setting("SOAK_OPERATIONS", if cfg!(miri) { 90 } else { 450_000 });
    let seed = setting("SOAK_SEED", 1);
    let crowds: &[usize] = if cfg!(miri) { &[3] } else { &[2, 8, 64] };
    for &threads in crowds {
        let world = World::new();
        let random = |thread| Rng::with_seed((seed * 64 + thread) as u64);
        together(threads, |thread| {
            let tasks = world.churn(&mut random(thread), operations.div_ceil(3 * threads));
            world.finish(tasks, MICRO * 3);
        });
        assert_idle(world.keyed.pool());
        together(threads, |thread| {
            world.shut_down(&mut random(thread), thread == 0)
        });

        assert!(world.inside.peak() <= MOST);
        for key in 0..KEYS {
            let stats = world.keyed.key_stats(&key);
            assert_eq!((stats.in_use, stats.queued), (0, 0));
            assert!(world.inside_key[key].peak() <= PER_KEY);
        }
        assert_idle(world.keyed.pool());
        assert_eq!(world.keyed.stats().between_attempts, 0);
        assert!(cfg!(miri) || world.times_out_of_tokens.into_inner() > 0);
    }
}
