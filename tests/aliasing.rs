//! Each way in that pins a user's future, stream, signal or sleep, given one that keeps a `&mut` to
//! its own local. A shared reference to whatever holds it would end that borrow, which only Miri can
//! see. Elsewhere these are ordinary tests.
#![cfg(not(loom))]

mod support;

use std::{
    fmt::Debug,
    future::{pending, poll_fn, ready},
    pin::{Pin, pin},
    task::Poll,
    time::Duration,
};

use futures_util::{
    FutureExt, Stream, StreamExt, future::FusedFuture, stream, stream::FusedStream,
};
use http::{Request, Response, StatusCode};
use permit_pool::{
    Backoff, KeyedPool, KeyedRateLimiter, PerKey, Pool, PoolError, Quota, RateLimiter, Retry,
    clock::{Clock, ManualClock, Timer},
    tower::{BackpressureLayer, HttpLayer, PoolLayer, RateLayer},
};
use support::{Sim, Task, assert_idle, ms};
use tower::{Layer, Service, service_fn};

/// `future`, beside a borrow of a local that is written through at each poll, and at the drop.
async fn borrowing<F: Future>(future: F) -> F::Output {
    let mut uses = 0_u32;
    let mut uses = scopeguard::guard(&mut uses, |uses| *uses += 1);
    // Boxed, since Miri overlooks a whole enum if any part of it is in a cell.
    let mut future = Box::pin(future);
    poll_fn(|cx| {
        **uses += 1;
        future.as_mut().poll(cx)
    })
    .await
}

/// Takes `millis`, and returns them.
fn job(sim: &Sim, millis: u64) -> impl Future<Output = u64> + use<> {
    borrowing(plain_job(sim, millis))
}

/// The same with no borrow in what the pool pins, for the tests of something else.
fn plain_job(sim: &Sim, millis: u64) -> impl Future<Output = u64> + Unpin + use<> {
    let sim = sim.clone();
    Box::pin(async move {
        sim.work(millis).await;
        millis
    })
}

/// 1, 2 and 3, each of which takes that many milliseconds to come.
fn inputs(sim: &Sim) -> impl Stream<Item = u64> {
    stream::iter(1..=3).then(|millis| job(sim, millis))
}

#[derive(Clone)]
struct BorrowingTimer<S>(ManualClock, fn(&ManualClock, Duration) -> S);

impl<S> Clock for BorrowingTimer<S> {
    fn now(&self) -> Duration {
        self.0.now()
    }
}

impl<S: Future<Output = ()>> Timer for BorrowingTimer<S> {
    type Sleep = S;

    fn sleep_until(&self, at: Duration) -> S {
        self.1(&self.0, at)
    }
}

fn timer(sim: &Sim) -> impl Timer + use<> {
    BorrowingTimer(sim.clock(), |clock, at| borrowing(clock.sleep_until(at)))
}

fn every_10_ms() -> Quota {
    Quota::new(1, ms(10))
}

fn after_10_ms() -> Retry {
    Retry::new(Backoff::exponential(ms(10)).jitter(false)).attempts(2)
}

/// Runs `future`, and shows it to `look` each time that it is pending.
fn run_and_look<F: Future>(sim: &Sim, future: F, mut look: impl FnMut(&F)) -> F::Output {
    let (mut future, mut looks) = (pin!(future), 0);
    let output = sim.run(poll_fn(|cx| {
        let progress = future.as_mut().poll(cx);
        if progress.is_pending() {
            look(&future);
            looks += 1;
        }
        progress
    }));
    assert_ne!(looks, 0, "it never waited");
    output
}

/// Asks what `select!` and a log would, between polls.
fn run_and_ask<F: FusedFuture + Debug>(sim: &Sim, name: &str, future: F) -> F::Output {
    run_and_look(sim, future, |future| {
        assert!(!future.is_terminated());
        assert!(format!("{future:?}").starts_with(name));
    })
}

/// Collects `results`, and shows them to `look` after each poll but the last.
fn collect_and_look<S: Stream>(sim: &Sim, results: S, look: impl Fn(&S, usize)) -> Vec<S::Item> {
    let (mut results, mut items) = (pin!(results), Vec::new());
    sim.run(poll_fn(|cx| {
        loop {
            let Poll::Ready(item) = results.as_mut().poll_next(cx) else {
                look(&results, items.len());
                return Poll::Pending;
            };
            let Some(item) = item else {
                return Poll::Ready(());
            };
            items.push(item);
            look(&results, items.len());
        }
    }));
    items
}

mod jobs {
    use super::*;

    #[test]
    fn spawn_limited() {
        let sim = Sim::default();
        assert_eq!(sim.run(sim.pool(1).spawn_limited(job(&sim, 5))), Ok(5));
    }

    #[test]
    fn run_in_a_slot() {
        let sim = Sim::default();
        let pool = sim.pool(1);
        assert_eq!(sim.run(pool.try_reserve().unwrap().run(job(&sim, 5))), 5);
    }

    #[test]
    fn retry() {
        let sim = Sim::default();
        let attempt = || borrowing(async { Err::<(), _>(sim.work(5).await) });
        let result = sim.run(sim.pool(1).retry(after_10_ms(), attempt));
        assert_eq!(result, Ok(Err(15)));
    }

    #[test]
    fn retry_mut() {
        let (sim, mut tries) = (Sim::default(), 0);
        let attempt = async || {
            let tries = &mut tries;
            *tries += job(&sim, 5).await;
            Err::<(), _>(*tries)
        };
        let result = sim.run(sim.pool(1).retry_mut(after_10_ms(), attempt));
        assert_eq!(result, Ok(Err(10)));
    }

    #[test]
    fn with_a_key() {
        let sim = Sim::default();
        let pool: KeyedPool<u8, _> = sim.pool(2).keyed(PerKey::new(1));
        let job = |millis| pool.job().key(&0).spawn_limited(job(&sim, millis));
        let results = sim.run(futures_util::future::join(job(5), job(3)));
        assert_eq!((results, sim.millis()), ((Ok(5), Ok(3)), 8));
    }

    #[test]
    fn timed_out() {
        let sim = Sim::default();
        let pool = sim.pool(1);
        let result = sim.run(pool.job().timeout(ms(2)).spawn_limited(job(&sim, 5)));
        assert_eq!((result, sim.millis()), (Err(PoolError::Timeout), 2));
    }
}

mod maps {
    use super::*;

    #[test]
    fn awaited() {
        let sim = Sim::default();
        let results = sim.run(sim.pool(2).map([5, 2, 1], |millis| job(&sim, millis)));
        assert_eq!(results, [Ok(5), Ok(2), Ok(1)]);
    }

    #[test]
    fn ordered() {
        let sim = Sim::default();
        let pool = sim.pool(2);
        let results = pool.map([5, 2, 1], |millis| job(&sim, millis)).ordered();
        assert_eq!(sim.run(results.collect::<Vec<_>>()), [Ok(5), Ok(2), Ok(1)]);
    }

    #[test]
    fn unordered() {
        let sim = Sim::default();
        let pool = sim.pool(2);
        let results = pool.map([5, 2, 1], |millis| job(&sim, millis)).unordered();
        assert_eq!(sim.run(results.collect::<Vec<_>>()), [Ok(2), Ok(1), Ok(5)]);
    }

    #[test]
    fn inline() {
        let sim = Sim::default();
        let pool = sim.pool(2);
        let map = pool.map([5, 2, 1], |millis| job(&sim, millis));
        let results = sim.run(map.inline::<3>().collect::<Vec<_>>());
        assert_eq!(results, [Ok(2), Ok(1), Ok(5)]);
    }

    #[test]
    fn with_a_body() {
        let sim = Sim::default();
        let pool = sim.pool(2);
        let map = pool.map([5, 2, 1], |millis| job(&sim, millis));
        let body = |millis: Result<u64, _>| job(&sim, 10 * millis.unwrap()).map(drop);
        sim.run(map.for_each(body));
        assert_eq!(sim.millis(), 2 + 80);
        let map = pool.map([5, 2, 1], |millis| job(&sim, millis));
        sim.run(map.for_each_inline::<3>(body));
        assert_eq!(sim.millis(), 2 * 82);
    }

    #[test]
    fn with_retries() {
        let sim = Sim::default();
        let pool = sim.pool(2);
        let attempt = |millis| {
            let work = sim.work(millis);
            borrowing(async { Err::<(), _>(work.await) })
        };
        let results = sim.run(pool.map([5, 2], attempt).retry(after_10_ms()));
        assert_eq!(results, [Ok(Err(15)), Ok(Err(12))]);
    }

    #[test]
    fn with_keys() {
        let sim = Sim::default();
        let pool: KeyedPool<u64, _> = sim.pool(2).keyed(PerKey::new(1));
        let map = pool.map([5, 3, 2], |millis| job(&sim, millis));
        let results = map.key_by(|millis| millis % 2).unordered();
        assert_eq!(sim.run(results.collect::<Vec<_>>()), [Ok(2), Ok(5), Ok(3)]);
    }
}

mod streams_of_inputs {
    use super::*;

    #[test]
    fn pending_while_a_job_ends() {
        let sim = Sim::default();
        let pool = sim.pool(2);
        let map = || pool.map_stream(inputs(&sim), |n| plain_job(&sim, n));
        let all = [Ok(1), Ok(2), Ok(3)];
        assert_eq!(sim.run(map()), all);
        assert_eq!(sim.run(map().inline::<2>().collect::<Vec<_>>()), all);
        assert_eq!(sim.run(map().ordered().collect::<Vec<_>>()), all);
        assert_eq!(sim.run(map().unordered().collect::<Vec<_>>()), all);
    }

    #[test]
    fn read_to_their_end_after_a_close() {
        let sim = Sim::default();
        let pool = sim.pool(2);
        let results = sim.run(pool.map_stream(inputs(&sim), |n| {
            pool.close();
            ready(n)
        }));
        let closed = Err(PoolError::Closed);
        assert_eq!(results, [Ok(1), closed, closed]);
    }
}

mod signals {
    use super::*;

    #[test]
    fn of_a_job() {
        let sim = Sim::default();
        let pool = sim.pool(1);
        let job = pool.job().cancel_on(job(&sim, 2));
        let result = run_and_ask(&sim, "Limited", job.spawn_limited(pending::<()>()));
        assert_eq!((result, sim.millis()), (Err(PoolError::Cancelled), 2));
    }

    #[test]
    fn of_a_reservation() {
        let sim = Sim::default();
        let pool = sim.pool(1);
        pool.pause();
        let slot = pool.job().cancel_on(job(&sim, 2)).reserve();
        let error = run_and_ask(&sim, "Reserve", slot).err();
        assert_eq!((error, sim.millis()), (Some(PoolError::Cancelled), 2));
    }

    #[test]
    fn of_a_map() {
        let sim = Sim::default();
        let pool = sim.pool(2);
        let job = pool.job().cancel_on(job(&sim, 3));
        let results = job.map([5, 2], |n| plain_job(&sim, n)).unordered();
        let results = collect_and_look(&sim, results, |it, _| assert!(!it.is_terminated()));
        assert_eq!(results, [Ok(2), Err(PoolError::Cancelled)]);
    }
}

mod sleeps {
    use super::*;

    #[test]
    fn of_a_timeout() {
        let sim = Sim::default();
        let pool = Pool::builder(1).clock(timer(&sim)).build();
        let job = pool.job().timeout(ms(9)).spawn_limited(plain_job(&sim, 5));
        assert_eq!(run_and_ask(&sim, "Limited", job), Ok(5));
    }

    #[test]
    fn of_a_map_under_a_rate() {
        let sim = Sim::default();
        let pool = Pool::builder(2).clock(timer(&sim));
        let pool = pool.rate(every_10_ms()).build();
        let results = sim.run(pool.map(0..3, |_| Box::pin(sim.work(5))));
        assert_eq!(results, [Ok(0), Ok(10), Ok(20)]);
    }

    #[test]
    fn of_a_keyed_map_under_a_rate() {
        let sim = Sim::default();
        let pool = Pool::builder(2).clock(timer(&sim)).build();
        let pool: KeyedPool<u8, _> = pool.keyed(PerKey::new(2).rate(every_10_ms()));
        let map = pool.map([0, 0, 1], |_| Box::pin(sim.work(5)));
        assert_eq!(sim.run(map.key_by(|&key| key)), [Ok(0), Ok(10), Ok(0)]);
    }

    #[test]
    fn of_a_rate_limiter() {
        let sim = Sim::default();
        let limiter = RateLimiter::new(every_10_ms().starting_empty(), timer(&sim));
        let result = run_and_ask(&sim, "AcquireTokens", limiter.acquire(1));
        assert_eq!((result, sim.millis()), (Ok(()), 10));
    }

    #[test]
    fn of_a_paced_stream_and_the_stream_itself() {
        let sim = Sim::default();
        let limiter = RateLimiter::new(every_10_ms(), timer(&sim));
        let paced = limiter.pace(inputs(&sim), |_| 1);
        // The `&` alone is the test: to ask the size would make one to the user's stream.
        assert_eq!(collect_and_look(&sim, paced, |_, _| ()), [1, 2, 3]);
        assert_eq!(sim.millis(), 21);
    }

    #[test]
    fn of_a_keyed_rate_limiter() {
        let sim = Sim::default();
        let limiter = KeyedRateLimiter::<u8, _>::new(every_10_ms(), timer(&sim));
        let limiter = limiter.overall(every_10_ms());
        let times = [0, 0, 1].map(|key| sim.run(limiter.acquire(&key, 1)).map(|()| sim.millis()));
        assert_eq!(times, [Ok(0), Ok(10), Ok(20)]);
    }
}

mod layers {
    use super::*;

    /// The status of a response that takes 5 ms, whose future is printed between polls.
    fn status_behind<S, R: Default, B>(sim: &Sim, name: &str, mut service: S) -> StatusCode
    where
        S: Service<R, Response = Response<B>, Error: Debug, Future: Debug>,
    {
        sim.run(poll_fn(|cx| service.poll_ready(cx))).unwrap();
        let response = run_and_look(sim, service.call(R::default()), |future| {
            assert!(format!("{future:?}").starts_with(name));
        });
        response.unwrap().status()
    }

    fn accepts<R>(
        sim: &Sim,
    ) -> impl Service<R, Response = Response<String>, Error = http::Error> + Clone {
        service_fn(|_| {
            borrowing(async {
                sim.work(5).await;
                Response::builder().status(202).body(String::new())
            })
        })
    }

    #[test]
    fn pool() {
        let sim = Sim::default();
        // Not a `Request`, which has a cell and is kept in one enum with the future.
        let service = PoolLayer::new(sim.pool(1).shared()).layer(accepts::<()>(&sim));
        assert_eq!(status_behind(&sim, "ResponseFuture", service), 202);
    }

    #[test]
    fn backpressure() {
        let sim = Sim::default();
        let service = BackpressureLayer::new(sim.pool(1).shared()).layer(accepts::<()>(&sim));
        assert_eq!(status_behind(&sim, "BackpressureFuture", service), 202);
    }

    #[test]
    fn http() {
        let sim = Sim::default();
        let service = HttpLayer::new(sim.pool(1).shared()).layer(accepts::<Request<()>>(&sim));
        assert_eq!(status_behind(&sim, "HttpFuture", service), 202);
    }

    #[test]
    fn rate() {
        let sim = Sim::default();
        let limiter = KeyedRateLimiter::<u8, _>::new(every_10_ms(), sim.clock());
        let service =
            RateLayer::new(limiter, |_: &Request<()>| 0_u8).layer(accepts::<Request<()>>(&sim));
        assert_eq!(status_behind(&sim, "RateFuture", service), 202);
    }
}

mod between_polls {
    use super::*;

    #[test]
    fn a_job_is_printed_and_asked_whether_it_has_ended() {
        let sim = Sim::default();
        let pool = sim.pool(1);
        let limited = pool.spawn_limited(job(&sim, 5));
        assert_eq!(run_and_ask(&sim, "Limited", limited), Ok(5));
        let run = pool.try_reserve().unwrap().run(job(&sim, 5));
        assert_eq!(run_and_ask(&sim, "Run", run), 5);
        let attempt = || borrowing(async { Ok::<_, ()>(sim.work(5).await) });
        let retrying = pool.retry(after_10_ms(), attempt);
        assert_eq!(run_and_ask(&sim, "Retrying", retrying), Ok(Ok(10)));
    }

    #[test]
    fn a_map_is_asked_for_its_size() {
        let sim = Sim::default();
        let pool = sim.pool(2);
        let map = || {
            let job_with_signal = pool.job().cancel_on(job(&sim, 100));
            job_with_signal.map([1, 2, 3], |millis| job(&sim, millis))
        };
        let forms: [Pin<Box<dyn Stream<Item = _>>>; 3] = [
            Box::pin(map().inline::<2>()),
            Box::pin(map().ordered()),
            Box::pin(map().unordered()),
        ];
        for form in forms {
            let look = |it: &_, done| assert_eq!(Stream::size_hint(it).1, Some(3 - done));
            assert_eq!(collect_and_look(&sim, form, look), [Ok(1), Ok(2), Ok(3)]);
        }
    }

    #[test]
    fn a_map_over_a_stream_is_asked_whether_it_has_ended() {
        let sim = Sim::default();
        let pool = sim.pool(2);
        let results = pool.map_stream(inputs(&sim), ready).unordered();
        let results = collect_and_look(&sim, results, |it, _| assert!(!it.is_terminated()));
        assert_eq!(results, [Ok(1), Ok(2), Ok(3)]);
    }

    #[test]
    fn a_map_is_dropped() {
        let sim = Sim::default();
        let pool = Pool::builder(2).clock(timer(&sim));
        let pool = pool.rate(every_10_ms()).build();
        let map = pool.map([5, 5], |millis| job(&sim, millis));
        drop(Task::waiting(map.inline::<2>().count()));
        assert_idle(&pool);
    }

    #[test]
    fn a_wait_for_tokens_is_dropped() {
        let sim = Sim::default();
        let limiter = RateLimiter::new(every_10_ms().starting_empty(), timer(&sim));
        drop(Task::waiting(limiter.acquire(1)));
        sim.0.advance(ms(10));
        assert_eq!(limiter.try_acquire(1), Ok(()));
    }
}
