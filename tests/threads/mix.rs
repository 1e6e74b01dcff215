//! A little of everything on three threads, in a run that is short enough for Miri.

use std::{
    future::pending,
    thread,
    time::{Duration, Instant},
};

use futures_util::{FutureExt, StreamExt, future::LocalBoxFuture};
use permit_pool::{clock::ManualClock, *};
use smol::future::yield_now;

use crate::{support::*, together};

const THREADS: usize = 3;
const LIMIT: usize = 2;
const STEP: Duration = ms(1);
const RUNS: usize = if cfg!(miri) { 1 } else { 200 };

struct World {
    clock: ManualClock,
    semaphore: Semaphore,
    /// Boxed, since Miri objects to a box that has been copied.
    counters: ResourcePool<Box<usize>, LIMIT>,
    plain: Pool<ManualClock>,
    keyed: KeyedPool<usize, ManualClock>,
    in_semaphore: Gauge,
    in_plain: Gauge,
    in_keyed: Gauge,
    in_key: [Gauge; 2],
}

fn boxed<'a>(future: impl IntoFuture<IntoFuture: 'a, Output: 'a>) -> LocalBoxFuture<'a, ()> {
    future.into_future().map(drop).boxed_local()
}

async fn work(gauge: &Gauge) {
    let _inside = gauge.enter(1);
    yield_now().await;
}

#[track_caller]
fn repeat_until(mut is_done: impl FnMut() -> bool) {
    let gives_up = Instant::now() + Duration::from_secs(if cfg!(miri) { 3600 } else { 60 });
    while !is_done() {
        assert!(Instant::now() < gives_up, "a task hangs");
        thread::yield_now();
    }
}

impl World {
    fn new() -> Self {
        let (clock, quota) = (ManualClock::new(), Quota::new(1, STEP).burst(2));
        let pool = || Pool::builder(LIMIT).clock(clock.clone());
        Self {
            semaphore: Semaphore::new(LIMIT),
            counters: ResourcePool::new(Default::default()),
            plain: pool().rate(quota).build(),
            keyed: pool().build().keyed(PerKey::new(1).rate(quota)),
            clock,
            in_semaphore: Gauge::default(),
            in_plain: Gauge::default(),
            in_keyed: Gauge::default(),
            in_key: Default::default(),
        }
    }

    async fn work_of_key(&self, key: usize) {
        let _inside = self.in_key[key].enter(1);
        work(&self.in_keyed).await;
    }

    fn errands(&self, key: usize) -> [LocalBoxFuture<'_, ()>; 8] {
        let (plain, keyed) = (|| self.plain.job(), || self.keyed.job());
        let by_key = keyed().map([key, 1 - key], |key| self.work_of_key(key));
        let inline = plain().map(0..2, |_| work(&self.in_plain)).inline::<2>();
        [
            boxed(async {
                let _permit = self.semaphore.acquire().await.unwrap();
                work(&self.in_semaphore).await;
            }),
            boxed(async {
                let counter = &mut **self.counters.acquire().await;
                yield_now().await;
                *counter += 1;
            }),
            boxed(plain().spawn_limited(work(&self.in_plain))),
            boxed(
                plain()
                    .cancel_on(yield_now())
                    .spawn_limited(pending::<()>()),
            ),
            boxed(inline.count()),
            boxed(keyed().key(&key).spawn_limited(self.work_of_key(key))),
            boxed(
                keyed()
                    .cancel_on(yield_now())
                    .spawn_limited(pending::<()>()),
            ),
            boxed(by_key.key_by(|&key| key).unordered().count()),
        ]
    }

    fn steer(&self, thread: usize) {
        for pool in [&self.plain, self.keyed.pool()] {
            match thread {
                0 => [1, LIMIT]
                    .into_iter()
                    .for_each(|limit| pool.set_limit(limit)),
                1 => {
                    pool.pause();
                    pool.resume();
                }
                _ => pool.clear(),
            }
        }
        self.keyed.pause_key_for(&(thread % 2), STEP).unwrap();
    }

    fn start(&self, key: usize) -> Vec<Task<LocalBoxFuture<'_, ()>>> {
        let mut tasks = Vec::from(self.errands(key).map(Task::new));
        tasks.retain_mut(|task| task.poll().is_pending());
        tasks
    }

    /// Each errand is begun twice, and dropped once. The rest are polled only when woken, so a lost
    /// wake-up is a hang.
    fn play(&self, thread: usize) {
        let dropped = self.start(thread % 2);
        self.steer(thread);
        let mut tasks = self.start(thread % 2);
        drop(dropped);
        repeat_until(|| {
            tasks.retain_mut(|task| task.settle().is_none());
            self.clock.advance(STEP);
            tasks.is_empty()
        });
    }
}

#[test]
fn no_limit_is_passed_nothing_hangs_and_everything_comes_back() {
    for _ in 0..RUNS {
        let world = World::new();
        together(THREADS, |thread| world.play(thread));

        for gauge in [&world.in_semaphore, &world.in_plain, &world.in_keyed] {
            assert!(gauge.peak() <= LIMIT);
        }
        assert!(world.in_key.iter().all(|gauge| gauge.peak() <= 1));
        assert_eq!(world.semaphore.available_permits(), LIMIT);
        let counters = [(); LIMIT].map(|()| world.counters.try_acquire().unwrap());
        assert_eq!(counters.iter().map(|n| ***n).sum::<usize>(), THREADS);
        world.clock.advance(2 * STEP);
        for pool in [&world.plain, world.keyed.pool()] {
            assert_idle(pool);
            assert!(pool.job().weight(LIMIT as u32).try_reserve().is_ok());
        }
        for key in [0, 1].map(|key| world.keyed.key_stats(&key)) {
            assert_eq!((key.in_use, key.queued, key.tokens), (0, 0, Some(2)));
        }
    }
}

/// The pool's first delay has it remind its waiters, one batch of wakers at a time. Between batches it
/// keeps a pointer to the next waiter, which after the first batch is one of `dropped`.
#[test]
fn every_job_is_reminded_while_others_are_polled_and_dropped() {
    const WAKE_BATCH: usize = 16;
    for _ in 0..RUNS {
        let sim = Sim::default();
        let pool = sim.pool(1);
        let running = pool.try_reserve().unwrap();
        let queue = |jobs| Vec::from_iter((0..jobs).map(|_| Task::waiting(pool.reserve())));
        let [offered, mut early, dropped, mut late] = [1, WAKE_BATCH - 1, 2, WAKE_BATCH].map(queue);
        let mut last = Task::waiting(pool.reserve());
        thread::scope(|scope| {
            scope.spawn(|| {
                repeat_until(|| offered[0].is_woken());
                drop((dropped, offered));
            });
            scope.spawn(|| {
                for job in early.iter_mut().chain(&mut late) {
                    repeat_until(|| {
                        last.assert_waiting();
                        job.is_woken()
                    });
                    assert!(job.settle().is_none());
                }
            });
            pool.pause_for(STEP);
            drop(running);
        });

        sim.0.advance(STEP);
        for mut job in early.into_iter().chain(late).chain([last]) {
            assert!(job.finish().is_ok());
            assert_eq!(job.wakes.clones(), 0);
        }
        assert_idle(&pool);
    }
}
