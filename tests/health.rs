//! Latency figures and outcomes, through a pool on a manual clock.
#![cfg(not(loom))]

use std::{
    future::{pending, ready},
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    task::{Context, Poll, Wake, Waker},
    time::Duration,
};

use futures_util::{FutureExt, StreamExt, future::join_all};
use permit_pool::{
    Adaptive, Backoff, LatencyCheckpoint, LatencyHistograms, Outcome, Percentiles, Pool,
    PoolBuilder, PoolError, Quota, Retry,
    clock::{Clock, ManualClock, Timer},
};

type Reply = Result<(), u16>;

const MS: Duration = Duration::from_millis(1);
const THRICE: Retry = Retry::new(Backoff::exponential(MS).jitter(false)).attempts(3);

struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::Relaxed);
    }
}

struct Rig {
    clock: ManualClock,
    pool: Pool<ManualClock>,
}

impl Rig {
    fn new(
        limit: usize,
        options: impl FnOnce(PoolBuilder<ManualClock>) -> PoolBuilder<ManualClock>,
    ) -> Self {
        let clock = ManualClock::new();
        let pool = options(Pool::builder(limit).clock(clock.clone())).build();
        Self { clock, pool }
    }

    fn aimd(limit: usize) -> Self {
        Self::new(limit, |pool| pool.adaptive(Adaptive::aimd(1..=100)))
    }

    /// Runs `future`, and moves time to the next deadline whenever it has nothing else to do.
    fn run<F: IntoFuture>(&self, future: F) -> F::Output {
        let woken = Arc::new(Woken(AtomicBool::new(false)));
        let waker = Waker::from(woken.clone());
        let mut future = pin!(future.into_future());
        loop {
            if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
                return output;
            }
            while !woken.0.swap(false, Ordering::Relaxed) {
                let deadline = self.clock.next_deadline().expect("the future is stuck");
                self.clock.advance(deadline - self.clock.now());
            }
        }
    }

    async fn work(&self, ms: u32) {
        self.clock.sleep_until(self.clock.now() + ms * MS).await;
    }

    async fn call(&self, status: u16) -> Reply {
        self.work(10).await;
        if status == 200 { Ok(()) } else { Err(status) }
    }

    fn run_jobs(&self, times_ms: impl IntoIterator<Item = u32>) {
        let job = |ms| self.pool.spawn_limited(self.work(ms));
        let results = self.run(join_all(times_ms.into_iter().map(job)));
        assert!(results.iter().all(Result::is_ok));
    }

    /// Successes, failures and overloads.
    fn outcomes(&self) -> [u64; 3] {
        let stats = self.pool.stats();
        [stats.succeeded, stats.failed, stats.overloaded]
    }
}

fn by_status(reply: &Reply) -> Outcome {
    match reply {
        Ok(()) => Outcome::Success,
        Err(429 | 503) => Outcome::Overload,
        Err(_) => Outcome::Failure,
    }
}

/// The count is exact, and p50, p95, p99 and the maximum are within 7%.
#[track_caller]
fn assert_figures(figures: Percentiles, count: u64, exact_ms: [u32; 4]) {
    assert_eq!(figures.count, count);
    let reported = [figures.p50, figures.p95, figures.p99, figures.max];
    for (figure, exact) in reported.into_iter().zip(exact_ms.map(|ms| ms * MS)) {
        let is_close = figure.abs_diff(exact) * 100 <= exact * 7;
        assert!(is_close, "{figures:?} is not {exact_ms:?}");
    }
}

#[test]
fn a_pool_that_does_not_ask_has_no_figures() {
    for rig in [Rig::new(1, |pool| pool), Rig::aimd(1)] {
        rig.run_jobs([5]);
        assert_eq!(rig.pool.latency(), None);
        assert_eq!(rig.pool.latency_since(&mut LatencyCheckpoint::new()), None);
    }
}

#[test]
fn each_percentile_is_that_of_the_jobs() {
    let rig = Rig::new(100, PoolBuilder::latency);
    let groups = [(50, 10), (45, 40), (4, 200), (1, 3_000)];
    rig.run_jobs(groups.into_iter().flat_map(|(jobs, ms)| vec![ms; jobs]));
    let latency = rig.pool.latency().unwrap();
    assert_figures(latency.running, 100, [10, 40, 200, 3_000]);
    assert_figures(latency.queued, 100, [0; 4]);
}

#[test]
fn time_queued_is_kept_apart_from_time_running() {
    let rig = Rig::new(1, PoolBuilder::latency);
    rig.run_jobs([10; 20]);
    let latency = rig.pool.latency().unwrap();
    assert_figures(latency.queued, 20, [90, 180, 190, 190]);
    assert_figures(latency.running, 20, [10; 4]);
}

#[test]
fn a_map_measures_each_input_from_when_its_turn_came() {
    let rig = Rig::new(1, PoolBuilder::latency);
    rig.run(rig.pool.map([10; 20], |ms| rig.work(ms)));
    let latency = rig.pool.latency().unwrap();
    assert_figures(latency.running, 20, [10; 4]);
    assert_figures(latency.queued, 20, [10; 4]);
}

#[test]
fn a_wait_for_the_rate_counts_as_queued() {
    let rig = Rig::new(3, |pool| pool.latency().rate(Quota::per_second(10)));
    rig.run_jobs([5; 3]);
    let latency = rig.pool.latency().unwrap();
    assert_figures(latency.queued, 3, [100, 200, 200, 200]);
    assert_figures(latency.running, 3, [5; 4]);
}

#[test]
fn each_attempt_is_measured_and_the_backoff_is_not() {
    let rig = Rig::new(1, PoolBuilder::latency);
    let result = rig.run(rig.pool.retry(THRICE, || rig.call(500)));
    assert_eq!((result, rig.clock.now()), (Ok(Err(500)), 33 * MS));
    let latency = rig.pool.latency().unwrap();
    assert_figures(latency.running, 3, [10; 4]);
    assert_figures(latency.queued, 3, [0; 4]);
}

#[test]
fn a_dropped_job_is_measured_only_if_it_started() {
    let rig = Rig::new(1, PoolBuilder::latency);
    let mut jobs = [(); 2].map(|()| Box::pin(rig.pool.spawn_limited(pending::<()>())));
    assert!(jobs.iter_mut().all(|job| job.now_or_never().is_none()));
    rig.clock.advance(70 * MS);
    drop(jobs);
    let latency = rig.pool.latency().unwrap();
    assert_figures(latency.running, 1, [70; 4]);
    assert_figures(latency.queued, 1, [0; 4]);
}

#[test]
fn each_reader_has_its_own_intervals() {
    let rig = Rig::new(10, PoolBuilder::latency);
    let [mut often, mut seldom] = [(); 2].map(|()| LatencyCheckpoint::new());
    let running = |since: &mut _| rig.pool.latency_since(since).unwrap().running;

    rig.run_jobs([900; 2]);
    assert_figures(running(&mut often), 2, [900; 4]);
    rig.run_jobs([3; 8]);
    assert_figures(running(&mut often), 8, [3; 4]);
    assert_eq!(running(&mut often), Percentiles::default());

    let all = running(&mut seldom);
    assert_figures(all, 10, [3, 900, 900, 900]);
    assert_eq!(rig.pool.latency().unwrap().running, all);
}

#[test]
fn pools_that_are_lent_the_same_room_report_together() {
    static ROOM: LatencyHistograms = LatencyHistograms::new();
    let [quick, slow] = [(); 2].map(|()| Rig::new(3, |pool| pool.latency_in(&ROOM)));
    quick.run_jobs([2; 3]);
    assert_figures(quick.pool.latency().unwrap().running, 3, [2; 4]);
    slow.run_jobs([80]);
    assert_figures(quick.pool.latency().unwrap().running, 4, [2, 80, 80, 80]);
    assert_eq!(slow.pool.latency(), quick.pool.latency());
}

/// Makes one call for each status, all at once, through some way into the pool.
type Way = fn(&Rig, &[u16]);

const WAYS: [(&str, Way); 7] = [
    ("spawn_limited", |rig, statuses| {
        let job = rig.pool.job().outcome(by_status);
        let spawn = |&status| job.clone().spawn_limited(rig.call(status));
        rig.run(join_all(statuses.iter().map(spawn)));
    }),
    ("reserve", |rig, statuses| {
        let job = rig.pool.job().outcome(by_status);
        let spawn = async |&status| job.clone().reserve().await?.run(rig.call(status)).await;
        rig.run(join_all(statuses.iter().map(spawn)));
    }),
    ("retry", |rig, statuses| {
        let job = rig.pool.job().outcome(by_status);
        let once = THRICE.attempts(1);
        let spawn = |&status| job.clone().retry(once, move || rig.call(status));
        rig.run(join_all(statuses.iter().map(spawn)));
    }),
    ("map", |rig, statuses| {
        let job = rig.pool.job().outcome(by_status);
        rig.run(job.map(statuses, |&status| rig.call(status)));
    }),
    ("ordered map", |rig, statuses| {
        let job = rig.pool.job().outcome(by_status);
        let map = job.map(statuses, |&status| rig.call(status));
        rig.run(map.ordered().count());
    }),
    ("unordered map", |rig, statuses| {
        let job = rig.pool.job().outcome(by_status);
        let map = job.map(statuses, |&status| rig.call(status));
        rig.run(map.unordered().count());
    }),
    ("inline map", |rig, statuses| {
        let job = rig.pool.job().outcome(by_status);
        let map = job.map(statuses, |&status| rig.call(status));
        rig.run(map.inline::<20>().count());
    }),
];

#[test]
fn every_way_in_feeds_the_error_rate() {
    for (name, way) in WAYS {
        let rig = Rig::new(3, |pool| pool);
        way(&rig, &[200, 404, 200, 429, 200, 503, 200, 200]);
        assert_eq!(rig.outcomes(), [5, 1, 2], "{name}");
        assert_eq!(rig.pool.stats().error_rate, 0.375, "{name}");
    }
}

#[test]
fn every_way_in_cuts_the_limit_once_for_a_round_of_overloads() {
    for (name, way) in WAYS {
        let rig = Rig::aimd(20);
        let limits = [503, 404, 429].map(|status| {
            way(&rig, &[status; 15]);
            rig.clock.advance(MS);
            rig.pool.limit()
        });
        assert_eq!(limits, [18, 18, 16], "{name}");
    }
}

#[test]
fn every_way_in_raises_the_limit_only_while_half_of_it_is_in_use() {
    for (name, way) in WAYS {
        let rig = Rig::aimd(10);
        (0..20).for_each(|_| way(&rig, &[200; 4]));
        assert_eq!(rig.pool.limit(), 10, "{name}");
        // Six of each ten end with five or more running, and it takes ten to earn a slot.
        (0..2).for_each(|_| way(&rig, &[200; 10]));
        assert_eq!(rig.pool.limit(), 11, "{name}");
    }
}

#[test]
fn each_attempt_of_a_retry_has_an_outcome() {
    type RetryingWay = fn(&Rig, &mut dyn FnMut() -> u16);
    let ways: [RetryingWay; 2] = [
        |rig, status| {
            let job = rig.pool.job().outcome(by_status);
            let result = rig.run(job.retry(THRICE, || rig.call(status())));
            assert_eq!(result, Ok(Ok(())));
        },
        |rig, status| {
            let job = rig.pool.job().outcome(by_status);
            let results = rig.run(job.map([()], |()| rig.call(status())).retry(THRICE));
            assert_eq!(results, [Ok(Ok(()))]);
        },
    ];
    for way in ways {
        let rig = Rig::aimd(20);
        let mut statuses = [503, 429, 200].into_iter();
        way(&rig, &mut || statuses.next().unwrap());
        assert_eq!(rig.outcomes(), [1, 0, 2]);
        assert_eq!((rig.pool.limit(), rig.pool.stats().completed), (16, 1));
    }
}

#[test]
fn a_timeout_is_an_overload() {
    let rig = Rig::aimd(20);
    let job = rig.pool.job().timeout(5 * MS).spawn_limited(rig.call(200));
    assert_eq!(rig.run(job), Err(PoolError::Timeout));
    assert_eq!((rig.outcomes(), rig.pool.limit()), ([0, 0, 1], 18));
}

#[test]
fn a_job_that_is_cancelled_or_never_starts_has_no_outcome() {
    let rig = Rig::aimd(1);
    let job = rig.pool.job().outcome(by_status);
    let cancelled = job.clone().cancel_on(rig.work(5));
    let results = rig.run(futures_util::future::join(
        cancelled.spawn_limited(rig.call(200)),
        job.queue_timeout(MS).spawn_limited(ready(Ok(()))),
    ));
    let errors = (Err(PoolError::Cancelled), Err(PoolError::QueueTimeout));
    assert_eq!(results, errors);
    assert_eq!((rig.outcomes(), rig.pool.limit()), ([0; 3], 1));
}

#[test]
fn a_job_with_no_outcome_raises_the_limit_and_leaves_the_error_rate() {
    let rig = Rig::aimd(1);
    rig.run_jobs([10]);
    assert_eq!((rig.outcomes(), rig.pool.limit()), ([0; 3], 2));
}

#[test]
fn the_rule_carries_on_from_a_limit_that_was_set_by_hand() {
    let rig = Rig::aimd(20);
    rig.pool.set_limit(50);
    let job = rig.pool.job().outcome(by_status);
    assert_eq!(rig.run(job.spawn_limited(rig.call(503))), Ok(Err(503)));
    assert_eq!(rig.pool.limit(), 45);
}

#[test]
#[should_panic(expected = "first limit must be from 1 to 100")]
fn a_first_limit_outside_the_range_is_refused() {
    Rig::aimd(101);
}

#[test]
fn a_job_that_beats_its_timeout_is_a_success() {
    let rig = Rig::aimd(20);
    let job = rig.pool.job().timeout(5 * MS).spawn_limited(ready(()));
    assert_eq!((rig.run(job), rig.outcomes()), (Ok(()), [1, 0, 0]));
}
