//! Every feature at once, from many threads. `SOAK_OPERATIONS` and `SOAK_SEED` change the run.

use std::{future::pending, time::Duration};

use futures_util::{FutureExt, StreamExt, future::LocalBoxFuture};
use permit_pool::{
    clock::{Clock, ManualClock},
    *,
};
use smol::future::yield_now;

use crate::{support::*, together};

const MOST: usize = 12;
const MICRO: Duration = Duration::from_micros(1);

struct World {
    clock: ManualClock,
    pool: Pool<ManualClock>,
    /// It is never resized or paused, so its limit can be checked exactly.
    fixed: Pool,
    semaphore: Semaphore,
    limiter: RateLimiter<ManualClock>,
    inside: [Gauge; 3],
}

impl World {
    async fn work(&self, gauge: usize, weight: u32) -> Result<(), ()> {
        let _inside = self.inside[gauge].enter(weight as usize);
        yield_now().await;
        if weight == 2 { Err(()) } else { Ok(()) }
    }

    fn errand(&self, random: &mut fastrand::Rng) -> LocalBoxFuture<'_, ()> {
        let weight = random.u32(1..5);
        let priority = random
            .choice([Priority::Low, Priority::Normal, Priority::High])
            .unwrap();
        let job = self.pool.job().weight(weight).priority(priority);
        let fixed = self.fixed.job().weight(weight).priority(priority);
        let work = move || self.work(0, weight);
        let retry = Retry::new(Backoff::exponential(MICRO).seed(1));
        fn boxed<'a>(
            future: impl IntoFuture<IntoFuture: 'a, Output: 'a>,
        ) -> LocalBoxFuture<'a, ()> {
            future.into_future().map(drop).boxed_local()
        }
        match random.u8(..13) {
            0 => boxed(job.spawn_limited(work())),
            1 => boxed(
                job.queue_timeout(MICRO * 20)
                    .timeout(MICRO * 50)
                    .spawn_limited(work()),
            ),
            2 => boxed(job.cancel_on(yield_now()).spawn_limited(pending::<()>())),
            3 => boxed(job.retry(retry, work)),
            4 => boxed(job.map(0..3, move |_| work()).retry(retry)),
            5 => boxed(job.map(0..3, move |_| work()).inline::<2>().count()),
            6 => boxed(async move { Some(job.try_reserve().ok()?.run(work()).await) }),
            7 => boxed(fixed.spawn_limited(self.work(1, weight))),
            8 => boxed(fixed.map(0..4, move |_| self.work(1, weight)).fail_fast()),
            9 => boxed(
                async move { Some(fixed.reserve().await.ok()?.run(self.work(1, weight)).await) },
            ),
            10 => boxed(self.limiter.acquire(weight)),
            _ => boxed(async move {
                let _permit = self.semaphore.acquire_many(weight).priority(priority).await;
                self.work(2, weight).await
            }),
        }
    }

    fn steer(&self, random: &mut fastrand::Rng) {
        match random.u8(..16) {
            0..3 => self.pool.set_limit(random.usize(1..=MOST)),
            3 => {
                self.pool.pause();
                self.pool.resume();
            }
            4 => self.pool.clear(),
            5 => {
                self.semaphore.reduce_permits(2);
                self.semaphore.add_permits(2);
            }
            6 => self
                .limiter
                .set_quota(Quota::per_second(random.u32(900_000..2_000_000)).burst(8)),
            7 => drop(Task::new(self.pool.drain()).poll()),
            _ => self.clock.advance(MICRO * 10),
        }
    }

    fn soak(&self, mut random: fastrand::Rng, operations: usize) {
        let mut tasks = Vec::new();
        let mut done = 0;
        while done < operations {
            let index = random.usize(..tasks.len().max(1));
            match random.u8(..16) {
                0 | 1 => self.steer(&mut random),
                _ if tasks.len() < 4 => {
                    let mut task = Task::new(self.errand(&mut random));
                    if task.poll().is_pending() {
                        tasks.push(task);
                    }
                }
                2 => drop(tasks.swap_remove(index)),
                _ if !tasks[index].is_woken() => continue,
                _ if tasks[index].poll().is_ready() => drop(tasks.swap_remove(index)),
                _ => {}
            }
            done += 1;
        }
        // From here on nothing is dropped or polled without cause, so a lost wake-up is a hang.
        let gives_up = std::time::Instant::now() + Duration::from_secs(120);
        while !tasks.is_empty() {
            assert!(
                std::time::Instant::now() < gives_up,
                "{} tasks hang: {:?}",
                tasks.len(),
                self.pool
            );
            tasks.retain_mut(|task| task.settle().is_none());
            self.clock.advance(MICRO * 10);
            std::thread::yield_now();
        }
    }
}

#[test]
fn no_limit_is_passed_nothing_hangs_and_every_permit_comes_back() {
    let setting =
        |name, default| std::env::var(name).map_or(default, |text| text.parse().expect(name));
    let (operations, seed) = (
        setting("SOAK_OPERATIONS", if cfg!(miri) { 90 } else { 450_000 }),
        setting("SOAK_SEED", 1),
    );
    let crowds: &[usize] = if cfg!(miri) { &[3] } else { &[2, 8, 64] };
    for &threads in crowds {
        let (clock, quota) = (ManualClock::new(), Quota::per_second(1_000_000).burst(8));
        let pool = Pool::builder(MOST)
            .max_queued(40)
            .shares(4, 2, 1)
            .clock(clock.clone());
        let world = World {
            pool: pool
                .rate(quota)
                .latency()
                .adaptive(Adaptive::aimd(1..=MOST))
                .build(),
            fixed: Pool::new(5),
            semaphore: Semaphore::new(5),
            limiter: RateLimiter::new(quota, clock.clone()),
            inside: Default::default(),
            clock,
        };
        let random = |thread| fastrand::Rng::with_seed((seed * 64 + thread) as u64);
        together(threads, |thread| {
            world.soak(random(thread), operations.div_ceil(3 * threads))
        });

        let peaks = world.inside.each_ref().map(Gauge::peak);
        assert!(
            peaks[0] <= MOST && peaks[1] <= 5 && peaks[2] <= 5,
            "{peaks:?}"
        );
        assert!(
            cfg!(miri) || world.pool.stats().completed > 0 && world.clock.now() > Duration::ZERO
        );
        assert_idle(&world.pool);
        assert_idle(&world.fixed);
        world.clock.advance(ms(1));
        assert_eq!(
            (
                world.semaphore.available_permits(),
                world.limiter.available()
            ),
            (5, 8)
        );
        assert!(
            world
                .pool
                .job()
                .weight(world.pool.limit() as u32)
                .try_reserve()
                .is_ok()
        );
    }
}
