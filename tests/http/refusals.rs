//! What the HTTP layer answers when the pool says no.

use std::{pin::pin, time::Duration};

use futures_util::FutureExt;
use http::{Request, Response};
use permit_pool::{
    KeyedPool, KeyedRateLimiter, Meter, Outcome, PerKey, Pool, PoolError, Quota, Report,
    clock::ManualClock,
    tower::{HttpLayer, RateLayer},
};
use tower::{Layer, ServiceBuilder, ServiceExt};

use crate::support::{answer, get, hello, path, request};

const SECOND: Duration = Duration::from_secs(1);

#[test]
fn a_full_paused_or_closed_pool_is_503_and_each_refusal_counts_once() {
    let pool = Pool::builder(1)
        .max_queued(0)
        .clock(ManualClock::new())
        .build()
        .shared();
    let service = HttpLayer::new(pool.clone()).layer(hello());
    let unread = get(&service, "/");
    pool.pause_for(SECOND * 59 / 2);
    assert_eq!(answer(&get(&service, "/")), (503, Some(30)));
    pool.close();
    assert_eq!(answer(&get(&service, "/")), (503, Some(1)));
    drop(unread);
    assert_eq!(answer(&get(&service, "/")), (503, Some(1)));
    assert_eq!((pool.stats().refused, pool.stats().cancelled), (3, 1));
    assert!(pool.drain().now_or_never().is_some());
}

#[test]
fn a_key_over_its_own_limit_is_429_and_a_full_pool_is_503() {
    let pool = Pool::builder(2)
        .max_queued(0)
        .clock(ManualClock::new())
        .build();
    let per_key = PerKey::new(1).max_queued(0).rate(Quota::per_minute(6));
    let paths: KeyedPool<String, _> = pool.keyed(per_key);
    let layer =
        HttpLayer::new(paths).job(|request: &Request<()>, job| job.key(request.uri().path()));
    let service = layer.layer(hello());

    let responses = ["/a", "/a", "/b", "/c"].map(|path| get(&service, path));
    let answers = responses.each_ref().map(answer);
    assert_eq!(
        answers,
        [(200, None), (429, Some(1)), (200, None), (503, Some(1))]
    );
    drop(responses);
    assert_eq!(answer(&get(&service, "/a")), (429, Some(10)));
    assert_eq!(answer(&get(&service, "/c")), (200, None));
}

#[test]
fn a_wait_that_times_out_says_when_the_tokens_will_be_there() {
    let clock = ManualClock::new();
    let pool = Pool::builder(2)
        .clock(clock.clone())
        .rate(Quota::per_minute(1))
        .build();
    let layer = HttpLayer::new(pool.shared()).job(|_: &Request<()>, job| job.queue_timeout(SECOND));
    let service = layer.layer(hello());
    assert_eq!(get(&service, "/").status(), 200);
    let mut waiting = pin!(service.oneshot(request("/")));
    assert!(waiting.as_mut().now_or_never().is_none());
    clock.advance(SECOND);
    assert_eq!(
        answer(&waiting.now_or_never().unwrap().unwrap()),
        (429, Some(59))
    );
}

#[test]
fn a_request_that_can_never_pass_is_not_asked_back() {
    const BYTES: Meter = Meter::new("bytes");
    const UNKNOWN: Meter = Meter::new("unknown");
    let pool = Pool::builder(9).clock(ManualClock::new());
    let pool = pool
        .meter(BYTES, Quota::per_second(9).burst(9))
        .build()
        .keyed::<u8>(PerKey::new(1));
    let layer = HttpLayer::new(pool.clone()).job(|request: &Request<()>, job| {
        let job = job.report(|_| Report::new(Outcome::Success).cost(UNKNOWN, 1));
        match request.uri().path() {
            "/costly" => job.cost(BYTES, 10),
            "/heavy" => job.key(&0).weight(2),
            "/cost" => job.cost(UNKNOWN, 1),
            _ => job,
        }
    });
    let service = layer.layer(hello());
    let answers =
        ["/costly", "/heavy", "/cost", "/report"].map(|path| answer(&get(&service, path)));
    assert_eq!(
        answers,
        [(429, None), (429, None), (500, None), (200, None)]
    );
    assert_eq!(pool.stats().running, 0);
}

#[test]
fn the_user_sees_the_cause_and_the_request() {
    let layer =
        HttpLayer::new(Pool::builder(1).max_queued(0).build().shared()).on_rejection(|it| {
            assert_eq!(
                it.cause().unwrap().downcast_ref(),
                Some(&PoolError::QueueFull)
            );
            assert_eq!(it.to_string(), PoolError::QueueFull.to_string());
            assert_eq!(
                (it.status().as_u16(), it.retry_after()),
                (503, Some(SECOND))
            );
            let path = it.request().unwrap().uri.path();
            Response::builder().status(&path[1..]).body("").unwrap()
        });
    let service = layer.layer(hello());
    let _unread = get(&service, "/");
    assert_eq!(answer(&get(&service, "/529")), (529, None));
}

#[test]
fn a_rate_layer_can_answer_in_front_of_it() {
    let pool = Pool::new(1).shared();
    let limiter = KeyedRateLimiter::new(Quota::per_second(1), ManualClock::new());
    let service = ServiceBuilder::new()
        .layer(RateLayer::new(limiter, path).on_rejection(|it| it.response(it.to_string())))
        .layer(HttpLayer::new(pool.clone()))
        .service(hello());
    let responses = ["/", "/"].map(|path| get(&service, path));
    assert_eq!(
        responses.each_ref().map(answer),
        [(200, None), (429, Some(1))]
    );
    assert_eq!((pool.stats().running, pool.stats().refused), (1, 0));
}
