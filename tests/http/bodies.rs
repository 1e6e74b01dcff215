//! When the HTTP layer gives a slot back, and what the pool then counts.

use std::{
    collections::VecDeque,
    convert::Infallible,
    future::pending,
    panic::{AssertUnwindSafe, catch_unwind},
    pin::{Pin, pin},
    task::{Context, Poll, Waker},
    time::Duration,
};

use futures_util::FutureExt;
use http::{HeaderMap, Method, Request, Response};
use http_body::{Body, Frame};
use permit_pool::{
    Adaptive, Meter, Outcome, Pool, Quota, Report, SharedPool, clock::ManualClock, tower::HttpLayer,
};
use tower::{Layer, Service, ServiceExt, service_fn};

use crate::support::{Strict, answer, get, hello, request};

/// A stream that does not know its own length. `d` is two bytes, `t` trailers and `e` an error.
#[derive(Default)]
struct Frames(VecDeque<char>);

impl Body for Frames {
    type Data = &'static [u8];
    type Error = ();

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Self::Data>, ()>>> {
        Poll::Ready(self.0.pop_front().map(|frame| match frame {
            'd' => Ok(Frame::data(&b"ab"[..])),
            't' => Ok(Frame::trailers(HeaderMap::new())),
            _ => Err(()),
        }))
    }
}

fn poll_frame(body: &mut (impl Body + Unpin)) {
    let frame = Pin::new(body).poll_frame(&mut Context::from_waker(Waker::noop()));
    assert!(frame.is_ready());
}

/// Completed and cancelled jobs, and then successes, failures and overloads.
fn counts(pool: &SharedPool<impl permit_pool::PoolClock>) -> [u64; 5] {
    let stats = pool.stats();
    assert_eq!((stats.running, stats.queued), (0, 0));
    [
        stats.completed,
        stats.cancelled,
        stats.succeeded,
        stats.failed,
        stats.overloaded,
    ]
}

const SUCCEEDED: [u64; 5] = [1, 0, 1, 0, 0];
const FAILED: [u64; 5] = [1, 0, 0, 1, 0];
const CLIENTS_FAULT: [u64; 5] = [1, 0, 0, 0, 0];
const LEFT: [u64; 5] = [0, 1, 0, 0, 0];

#[test]
fn a_body_holds_the_slot_until_it_ends_and_only_a_whole_one_succeeds() {
    for (method, status, length, frames, polls, is_held, expected) in [
        (Method::GET, 200, None, "dd", 0, true, LEFT),
        (Method::GET, 200, None, "dd", 2, true, LEFT),
        (Method::GET, 200, None, "dd", 3, false, SUCCEEDED),
        (Method::GET, 200, None, "dt", 2, false, SUCCEEDED),
        (Method::GET, 200, None, "ded", 2, false, FAILED),
        (Method::GET, 200, Some("4"), "dd", 1, true, LEFT),
        (Method::GET, 200, Some("4"), "dd", 2, true, SUCCEEDED),
        (Method::GET, 200, Some("four"), "dd", 2, true, LEFT),
        (Method::GET, 404, None, "", 1, false, CLIENTS_FAULT),
        (Method::GET, 429, None, "", 1, false, CLIENTS_FAULT),
        (Method::GET, 499, Some("0"), "", 0, false, CLIENTS_FAULT),
        (Method::GET, 404, None, "e", 1, false, FAILED),
        (Method::GET, 500, None, "", 1, false, FAILED),
        (Method::GET, 529, None, "", 1, false, [1, 0, 0, 0, 1]),
        (Method::GET, 503, None, "e", 1, false, [1, 0, 0, 0, 1]),
        (Method::GET, 503, None, "d", 0, true, [0, 1, 0, 0, 1]),
        (Method::GET, 101, None, "d", 0, false, SUCCEEDED),
        (Method::GET, 204, None, "d", 0, false, SUCCEEDED),
        (Method::GET, 304, Some("4"), "d", 0, false, SUCCEEDED),
        (Method::HEAD, 200, Some("4"), "dd", 0, false, SUCCEEDED),
        (Method::CONNECT, 200, None, "d", 0, false, SUCCEEDED),
        (Method::CONNECT, 403, None, "d", 0, true, LEFT),
        (Method::CONNECT, 502, None, "d", 0, true, [0, 1, 0, 1, 0]),
    ] {
        let case = format!("{method} {status} {length:?} {frames} {polls}");
        let pool = Pool::new(1).shared();
        let inner = service_fn(async |_| {
            let head = Response::builder().status(status);
            let head = length
                .into_iter()
                .fold(head, |head, n| head.header("content-length", n));
            head.body(Frames(frames.chars().collect()))
        });
        let request = Request::builder().method(method).body(()).unwrap();
        let response = HttpLayer::new(pool.clone()).layer(inner).oneshot(request);
        let mut body = response.now_or_never().unwrap().unwrap().into_body();
        (0..polls).for_each(|_| poll_frame(&mut body));
        assert_eq!(pool.stats().running, usize::from(is_held), "{case}");
        drop(body);
        assert_eq!(counts(&pool), expected, "{case}");
    }
}

#[test]
fn a_body_that_knows_its_end_frees_the_slot_with_its_last_frame() {
    let pool = Pool::new(1).shared();
    let service = HttpLayer::new(pool.clone()).layer(Strict::default());
    let mut body = get(&service, "/").into_body();
    assert_eq!(
        (body.size_hint().exact(), body.is_end_stream()),
        (Some(5), false)
    );
    let mut next = pin!(service.clone().oneshot(request("/")));
    assert!(next.as_mut().now_or_never().is_none());

    poll_frame(&mut body);
    assert_eq!(
        (body.size_hint().exact(), body.is_end_stream()),
        (Some(0), true)
    );
    poll_frame(next.now_or_never().unwrap().unwrap().body_mut());
    assert_eq!(counts(&pool), [2, 0, 2, 0, 0]);
}

#[test]
fn the_services_own_error_passes_through_as_a_failure() {
    let pool = Pool::new(1).shared();
    let inner = service_fn(async |_| Err::<Response<String>, _>(7));
    let response = HttpLayer::new(pool.clone())
        .layer(inner)
        .oneshot(request("/"));
    assert_eq!(response.now_or_never().unwrap().unwrap_err(), 7);
    assert_eq!(counts(&pool), FAILED);
}

#[test]
fn a_panic_frees_the_slot_though_the_future_is_kept() {
    async fn broken(_: Request<()>) -> Result<Response<String>, Infallible> {
        panic!("on purpose")
    }
    let pool = Pool::new(1).shared();
    let mut response = pin!(
        HttpLayer::new(pool.clone())
            .layer(service_fn(broken))
            .call(request("/"))
    );
    assert!(catch_unwind(AssertUnwindSafe(|| response.as_mut().now_or_never())).is_err());
    assert_eq!(counts(&pool), LEFT);
}

#[test]
fn the_jobs_own_outcome_or_report_replaces_the_status() {
    let pool = Pool::builder(1).clock(ManualClock::new()).build().shared();
    let layer = HttpLayer::new(pool.clone());
    let failing = layer
        .clone()
        .job(|_: &Request<()>, job| job.outcome(|_| Outcome::Failure));
    poll_frame(get(&failing.layer(Strict::default()), "/").body_mut());
    assert_eq!(counts(&pool), FAILED);

    let delay = Duration::from_secs(9);
    let report = Report::new(Outcome::Overload).retry_after(delay);
    let reporting = layer.job(move |_: &Request<()>, job| job.report(move |_| report));
    poll_frame(get(&reporting.layer(Strict::default()), "/").body_mut());
    assert_eq!(
        (counts(&pool), pool.paused_for()),
        ([2, 0, 0, 1, 1], Some(delay))
    );
}

#[test]
fn a_client_that_leaves_during_the_body_still_pays_the_reported_cost() {
    const TOKENS: Meter = Meter::new("tokens");
    let pool = Pool::builder(2).clock(ManualClock::new());
    let pool = pool.meter(TOKENS, Quota::per_hour(1).burst(1000));
    let pool = pool.adaptive(Adaptive::aimd(2..=9)).build().shared();
    let report = Report::new(Outcome::Success).cost(TOKENS, 50);
    let layer = HttpLayer::new(pool.clone());
    let layer = layer.job(move |_: &Request<()>, job| job.report(move |_| report));
    let service = layer.layer(Strict::default());
    for _ in 0..9 {
        drop([get(&service, "/"), get(&service, "/")]);
    }
    assert_eq!(pool.meter_available(TOKENS), Ok(100));
    assert_eq!((counts(&pool), pool.limit()), ([0, 18, 0, 0, 0], 2));
}

#[test]
fn a_timeout_covers_the_head_and_not_the_body() {
    const SECOND: Duration = Duration::from_secs(1);
    let clock = ManualClock::new();
    let pool = Pool::builder(1)
        .clock(clock.clone())
        .latency()
        .build()
        .shared();
    let inner = service_fn(async |request: Request<()>| {
        if request.uri() == "/stuck" {
            pending::<()>().await;
        }
        Ok::<_, Infallible>(Response::new("hello".to_owned()))
    });
    let layer = HttpLayer::new(pool.clone()).job(|_: &Request<()>, job| job.timeout(SECOND));
    let service = layer.layer(inner);

    let mut slow = get(&service, "/");
    let mut stuck = pin!(service.oneshot(request("/stuck")));
    assert!(stuck.as_mut().now_or_never().is_none());
    clock.advance(5 * SECOND);
    poll_frame(slow.body_mut());
    assert_eq!(
        pool.latency_histograms().unwrap().running().sum(),
        5 * SECOND
    );

    // Its time in the queue does not count.
    assert!(stuck.as_mut().now_or_never().is_none());
    clock.advance(SECOND);
    assert_eq!(answer(&stuck.now_or_never().unwrap().unwrap()), (504, None));
    assert_eq!(counts(&pool), [1, 1, 1, 0, 1]);
}

#[test]
fn a_free_slot_is_taken_in_call_and_the_future_needs_no_pinning() {
    let pool = Pool::new(1).shared();
    let mut response = HttpLayer::new(pool.clone())
        .layer(hello())
        .call(request("/"));
    assert_eq!(pool.stats().running, 1);
    let whole = Pin::new(&mut response).now_or_never().unwrap().unwrap();
    drop(response);
    assert_eq!(pool.stats().running, 1);
    poll_frame(&mut whole.into_body());
    assert_eq!(counts(&pool), SUCCEEDED);
}

#[test]
fn a_request_that_finds_a_slot_allocates_nothing() {
    static POOL: Pool = Pool::new(1);
    let inner = service_fn(async |_| Ok::<_, Infallible>(Response::new(Frames::default())));
    let (mut service, request) = (HttpLayer::new(&POOL).layer(inner), Request::new(()));
    let measured = allocation_counter::measure(|| {
        poll_frame(
            service
                .call(request)
                .now_or_never()
                .unwrap()
                .unwrap()
                .body_mut(),
        );
    });
    assert_eq!((measured.count_total, POOL.stats().succeeded), (0, 1));
}
