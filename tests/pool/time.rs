use std::{
    cell::Cell,
    future::{Ready, pending, ready},
    time::Duration,
};

use futures_util::future::join_all;
use permit_pool::{
    Pool,
    PoolError::*,
    Quota,
    clock::{Clock, StdClock, Timer, TokioClock},
};

use crate::support::*;

#[test]
fn a_run_timeout_does_not_count_the_queue_and_a_queue_timeout_does() {
    let sim = Sim::default();
    let pool = sim.pool(1);
    let jobs = [(); 3].map(|()| pool.job().timeout(ms(100)).spawn_limited(sim.work(80)));
    assert_eq!(sim.run(join_all(jobs)), [Ok(0), Ok(80), Ok(160)]);

    let sim = Sim::default();
    let pool = sim.pool(1);
    let job = |()| async {
        (
            pool.job()
                .queue_timeout(ms(100))
                .spawn_limited(sim.work(80))
                .await,
            sim.millis(),
        )
    };
    assert_eq!(
        sim.run(join_all([(); 3].map(job))),
        [(Ok(0), 80), (Ok(80), 160), (Err(QueueTimeout), 100)]
    );
    assert_idle(&pool);
}

#[test]
fn a_timeout_drops_the_job_unless_it_ends_on_the_deadline() {
    let sim = Sim::default();
    let pool = sim.pool(1);
    assert_eq!(
        sim.run(pool.job().timeout(ms(50)).spawn_limited(sim.work(50))),
        Ok(0)
    );
    let slot = now(pool.job().timeout(ms(50)).reserve()).unwrap();
    assert_eq!(sim.run(slot.run(sim.work(51))), Err(Timeout));
    assert_eq!(
        (sim.millis(), sim.0.next_deadline(), pool.stats().cancelled),
        (100, None, 1)
    );
}

#[test]
fn nested_jobs_with_a_queue_timeout_fail_and_do_not_hang() {
    let sim = Sim::default();
    let pool = sim.pool(2);
    let inner = || pool.job().queue_timeout(ms(30)).spawn_limited(ready(()));
    let outer = |()| {
        pool.spawn_limited(async {
            sim.work(1).await;
            inner().await
        })
    };
    let results = sim.run(join_all([(); 2].map(outer)));
    assert_eq!((results[0], sim.millis()), (Ok(Err(QueueTimeout)), 31));
    assert_idle(&pool);
}

#[tokio::test(start_paused = true)]
async fn a_timeout_fires_on_a_job_that_spends_its_whole_budget() {
    let pool = Pool::builder(1).clock(TokioClock::new()).build();
    let greedy = async {
        loop {
            tokio::task::coop::consume_budget().await;
        }
    };
    // Paused time stands still while a task is runnable.
    let job = tokio::spawn(pool.shared().job().timeout(ms(100)).spawn_limited(greedy));
    tokio::task::yield_now().await;
    tokio::time::advance(ms(100)).await;
    for _ in 0..10 {
        tokio::task::yield_now().await;
    }
    assert!(job.is_finished());
    assert_eq!(job.await.unwrap(), Err::<(), _>(Timeout));
}

#[tokio::test(start_paused = true)]
async fn the_tokio_clock_follows_paused_time_and_takes_any_deadline() {
    let (clock, start) = (TokioClock::new(), TokioClock::new().now());
    let pool = Pool::builder(1).clock(clock).build();
    assert_eq!(
        pool.job()
            .timeout(ms(70))
            .spawn_limited(pending::<()>())
            .await,
        Err(Timeout)
    );
    assert_eq!(clock.now() - start, ms(70));
    for far in [
        Duration::MAX,
        Duration::MAX - ms(1),
        Duration::from_secs(1 << 62),
    ] {
        let job = || {
            pool.job()
                .timeout(far)
                .queue_timeout(far)
                .spawn_limited(tokio::time::sleep(ms(1)))
        };
        assert_eq!(tokio::join!(job(), job()), (Ok(()), Ok(())));
    }
}

#[test]
fn the_rate_holds_for_the_moments_at_which_jobs_start() {
    let sim = Sim::default();
    let pool = Pool::builder(2)
        .clock(sim.clock())
        .rate(Quota::per_second(10))
        .build();
    // Both slots come free at 1,000 ms. Tokens taken while queued would start two jobs together.
    let jobs = [1000, 900, 0, 0, 0].map(|millis| pool.spawn_limited(sim.work(millis)));
    assert_eq!(sim.run(join_all(jobs)), [0, 100, 1000, 1100, 1200].map(Ok));
    assert_eq!(pool.try_reserve().unwrap_err(), QueueFull);
    assert_idle(&pool);
}

#[test]
fn a_queue_timeout_covers_the_wait_for_a_token_and_uses_none() {
    let sim = Sim::default();
    let pool = Pool::builder(5)
        .clock(sim.clock())
        .rate(Quota::per_second(1))
        .build();
    let jobs = [10, 300, 5000].map(|patience| {
        pool.job()
            .queue_timeout(ms(patience))
            .spawn_limited(sim.work(0))
    });
    assert_eq!(
        sim.run(join_all(jobs)),
        [Ok(0), Err(QueueTimeout), Ok(1000)]
    );
    assert_idle(&pool);
}

/// A clock that stands still and counts its readings. Its sleeps end at once, and so too early.
#[derive(Default)]
struct Stuck(Cell<u32>);

impl Clock for Stuck {
    fn now(&self) -> Duration {
        self.0.set(self.0.get() + 1);
        assert!(self.0.get() < 100, "the clock is read in a loop");
        Duration::ZERO
    }
}

impl Timer for Stuck {
    type Sleep = Ready<()>;

    fn sleep_until(&self, _: Duration) -> Ready<()> {
        ready(())
    }
}

#[test]
fn a_sleep_that_ends_early_neither_times_a_job_out_nor_holds_the_thread() {
    let pool = Pool::builder(1).clock(Stuck::default()).build();
    let job = Task::waiting(pool.job().timeout(ms(1)).spawn_limited(pending::<()>()));
    assert!(job.is_woken());
}

#[test]
fn a_job_that_needs_no_time_never_reads_the_clock() {
    let clock = Stuck::default();
    let pool = Pool::builder(1).clock(&clock).build();
    let slot = pool.try_reserve().unwrap();
    let mut queued = Task::waiting(pool.spawn_limited(ready(())));
    drop(slot);
    assert_eq!((queued.finish(), clock.0.get()), (Ok(()), 0));
}

#[tokio::test(start_paused = true)]
async fn the_tokio_clock_sleeps_for_thirty_years_at_most() {
    let sleep = TokioClock::new().sleep_until(Duration::MAX);
    let length = sleep.deadline() - tokio::time::Instant::now();
    assert_eq!(length.as_secs(), 30 * 365 * 24 * 60 * 60);
}

#[test]
fn the_std_clock_keeps_up_with_real_time() {
    let start = StdClock::new().now();
    std::thread::sleep(ms(2));
    assert!(StdClock::new().now() - start >= ms(2));
}
