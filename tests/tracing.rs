//! What a pool tells `tracing`, as a real subscriber prints it.
#![cfg(not(any(loom, lean)))]

use std::{
    future::{pending, ready},
    io,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::FutureExt;
use permit_pool::{Adaptive, Backoff, Meter, Outcome, Pool, Report, Retry, clock::ManualClock};

const MS: Duration = Duration::from_millis(1);

#[derive(Default)]
struct Log(Mutex<Vec<u8>>);

impl io::Write for &Log {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn events_of(action: impl FnOnce()) -> Vec<String> {
    events_at("DEBUG", action)
}

/// The events of `action`, each of which must be at `level` and have the crate as its target.
fn events_at(level: &str, action: impl FnOnce()) -> Vec<String> {
    // tracing caches, for all threads, whether anyone listens at a call site.
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _turn = ONE_AT_A_TIME.lock();

    let log = Arc::new(Log::default());
    let subscriber = tracing_subscriber::fmt()
        .with_max_level(tracing::Level::TRACE)
        .without_time()
        .with_writer(log.clone())
        .finish();
    tracing::subscriber::with_default(subscriber, action);
    let text = String::from_utf8(log.0.lock().unwrap().clone()).unwrap();
    let prefix = format!("{level:>5} permit_pool: ");
    text.lines()
        .map(|line| line.strip_prefix(&prefix).expect(line).into())
        .collect()
}

/// Polls `future` each millisecond until it ends.
fn finish(clock: &ManualClock, future: impl IntoFuture) {
    let mut future = Box::pin(future.into_future());
    for _ in 0..100 {
        if future.as_mut().now_or_never().is_some() {
            return;
        }
        clock.advance(MS);
    }
    panic!("the future is stuck");
}

#[test]
fn jobs_that_end_or_are_cancelled_say_nothing() {
    let events = events_of(|| {
        let clock = ManualClock::new();
        let pool = Pool::builder(2).clock(clock.clone()).build();
        finish(&clock, pool.map(0..5, ready));
        finish(
            &clock,
            pool.job().timeout(MS).spawn_limited(pending::<()>()),
        );
        drop(pool.spawn_limited(ready(())));
        assert_eq!((pool.stats().completed, pool.stats().cancelled), (5, 2));
    });
    assert_eq!(events, [""; 0]);
}

#[test]
fn each_refusal_is_one_event_with_its_reason() {
    let events = events_of(|| {
        let clock = ManualClock::new();
        let pool = Pool::builder(1).max_queued(1).clock(clock.clone()).build();
        let _slot = pool.try_reserve().unwrap();
        finish(&clock, pool.job().weight(2).reserve());
        finish(&clock, pool.job().queue_timeout(MS).reserve());

        let mut queued = Box::pin(pool.spawn_limited(ready(())));
        assert_eq!(queued.as_mut().now_or_never(), None);
        finish(&clock, pool.spawn_limited(ready(())));
        pool.clear();
        finish(&clock, queued);
        pool.close();
        finish(&clock, pool.spawn_limited(ready(())));
        assert_eq!(pool.stats().refused, 5);
    });
    let reasons = [
        "the job's weight of 2 exceeds the pool's limit of 1",
        "the job timed out waiting to start",
        "the pool has no free slot and no room to wait for one",
        "the job was cleared from the pool's queue",
        "the pool is closed",
    ];
    assert_eq!(events, reasons.map(|it| format!("job refused reason={it}")));
}

#[test]
fn a_report_that_names_an_unknown_meter_is_a_warning() {
    let events = events_at("WARN", || {
        let clock = ManualClock::new();
        let pool = Pool::builder(1).clock(clock.clone()).build();
        let report = |(): &()| Report::new(Outcome::Success).cost(Meter::new("tokns"), 1);
        finish(&clock, pool.job().report(report).spawn_limited(ready(())));
    });
    let reason = "the pool has no meter `tokns`: give it one with `PoolBuilder::meter`";
    assert_eq!(
        events,
        [format!("part of a report was ignored reason={reason}")]
    );
}

#[test]
fn each_retry_is_an_event_and_giving_up_is_not() {
    let clock = ManualClock::new();
    let pool = Pool::builder(1).clock(clock.clone()).build();
    let retry = Retry::new(Backoff::exponential(10 * MS).jitter(false)).attempts(3);
    let fail = || ready(Err::<(), _>("busy"));
    let expected = [
        "job will be retried failures=1 delay=10ms",
        "job will be retried failures=2 delay=20ms",
    ];
    let alone = events_of(|| finish(&clock, pool.retry(retry, fail)));
    assert_eq!(alone, expected);
    let in_a_map = events_of(|| finish(&clock, pool.map([()], |()| fail()).retry(retry)));
    assert_eq!(in_a_map, expected);
}

#[test]
fn a_change_of_limit_says_who_made_it() {
    let events = events_of(|| {
        let clock = ManualClock::new();
        let pool = Pool::builder(20)
            .clock(clock.clone())
            .adaptive(Adaptive::aimd(1..=100))
            .build();
        pool.set_limit(50);
        pool.set_limit(50);
        for outcome in [Outcome::Failure, Outcome::Overload] {
            let job = pool.job().outcome(move |_: &()| outcome);
            finish(&clock, job.spawn_limited(ready(())));
        }
    });
    let expected = [
        r#"limit changed old=20 new=50 by="set_limit""#,
        r#"limit changed old=50 new=45 by="adaptive""#,
    ];
    assert_eq!(events, expected);
}
