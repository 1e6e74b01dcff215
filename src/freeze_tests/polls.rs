//! Polls that give up a place in a pool's queue while another thread is frozen.

use core::{
    future::{pending, ready},
    pin::pin,
    task::Poll,
    time::Duration,
};
use std::vec::Vec;

use futures_util::{FutureExt, StreamExt, future::BoxFuture};

use super::{Task, at_every_step, without_waiting};
use crate::{
    Backoff, Pool,
    PoolError::{self, *},
    Retry,
    clock::{ManualClock, Timer},
};

const SECOND: Duration = Duration::from_secs(1);

type Timed = Pool<ManualClock>;

/// `story` has to wait until a second has passed and `steer` has run, and then leaves the queue.
fn leaves_without_waiting(
    expected: Result<(), PoolError>,
    steer: fn(&Timed),
    story: for<'a> fn(&'a Timed, &'a ManualClock) -> BoxFuture<'a, Result<(), PoolError>>,
) {
    let mut has_asked_again = false;
    at_every_step(|step| {
        let clock = &ManualClock::new();
        let pool = &Pool::builder(1).clock(clock.clone()).build();
        let mut task = Task::start(story(pool, clock)).expect("it has to wait");
        clock.advance(SECOND);
        let meanwhile = || {
            steer(pool);
            task.poll()
        };
        let result = match without_waiting(step, || pool.resume(), meanwhile)?.1 {
            Poll::Ready(result) => Some(result),
            Poll::Pending => {
                has_asked_again = true;
                task.settle()
            }
        };
        assert_eq!(result, Some(expected), "step {step}");
        drop(task);
        let stats = pool.stats();
        assert_eq!((stats.in_use, stats.queued), (0, 0), "step {step}");
        Some(())
    });
    assert!(has_asked_again);
}

/// Runs `future` while the pool's one slot is taken.
async fn when_full<T>(pool: &Timed, future: impl IntoFuture<Output = T>) -> T {
    let _running = pool.try_reserve().unwrap();
    future.await
}

/// Unlike a sleep, it panics if it is polled after it has come.
async fn signal(clock: &ManualClock) {
    clock.sleep_until(SECOND).await;
}

#[test]
fn a_queue_timeout_does_not_wait() {
    leaves_without_waiting(
        Err(QueueTimeout),
        |_| {},
        |pool, _| {
            let job = pool.job().queue_timeout(SECOND);
            when_full(pool, job.spawn_limited(pending())).boxed()
        },
    );
}

#[test]
fn a_cancel_signal_does_not_wait() {
    leaves_without_waiting(
        Err(Cancelled),
        |_| {},
        |pool, clock| {
            let job = pool.job().cancel_on(signal(clock));
            when_full(pool, job.spawn_limited(pending())).boxed()
        },
    );
    leaves_without_waiting(
        Err(Cancelled),
        |_| {},
        |pool, clock| {
            let job = pool.job().cancel_on(signal(clock));
            when_full(pool, job.reserve().map(|slot| slot.map(drop))).boxed()
        },
    );
    leaves_without_waiting(
        Err(Cancelled),
        |_| {},
        |pool, clock| {
            let map = pool.job().cancel_on(signal(clock)).map([()], ready);
            when_full(pool, map).map(|results| results[0]).boxed()
        },
    );
}

#[test]
fn a_map_that_is_cleared_does_not_wait() {
    leaves_without_waiting(Err(Cleared), Timed::clear, |pool, _| {
        let map = pool.map([()], ready);
        when_full(pool, map).map(|results| results[0]).boxed()
    });
}

#[test]
fn the_end_of_a_backoff_does_not_wait() {
    leaves_without_waiting(
        Ok(()),
        |_| {},
        |pool, _| {
            let retry = Retry::new(Backoff::exponential(SECOND).jitter(false));
            let mut results = [Err(()), Ok(())].into_iter();
            let job = pool.retry(retry, move || ready(results.next().unwrap()));
            job.map(|result| result.map(Result::unwrap)).boxed()
        },
    );
}

#[test]
fn an_ordered_stream_does_not_wait_to_yield() {
    leaves_without_waiting(
        Ok(()),
        |_| {},
        |pool, clock| {
            async move {
                let mut results = pin!(
                    pool.map([1, 2], |n| signal(clock).map(move |()| n))
                        .ordered()
                );
                assert_eq!(results.next().await, Some(Ok(1)));
                assert_eq!(pool.stats().queued, 0);
                assert_eq!(results.collect::<Vec<_>>().await, [Ok(2)]);
                Ok(())
            }
            .boxed()
        },
    );
}
