//! A body that the server has stopped asking for.

use std::{
    convert::Infallible,
    pin::Pin,
    task::{Context, Poll, Waker},
    time::Duration,
};

use futures_util::FutureExt;
use http::{Request, Response, Version};
use http_body::{Body, Frame, SizeHint};
use permit_pool::{KeyedPool, PerKey, Pool, SharedPool, clock::ManualClock, tower::HttpLayer};
use tower::{Layer, Service, ServiceExt, service_fn};

use crate::{
    support::{get, path, request},
    tasks::Task,
};

const MINUTE: Duration = Duration::from_secs(60);
const INSTANT: Duration = Duration::from_nanos(1);

/// Its path says what it is: `/waiting` is never ready, and `/sized` states its length.
#[derive(Default)]
struct Endless(String);

impl Body for Endless {
    type Data = &'static [u8];
    type Error = Infallible;

    fn poll_frame(
        self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Self::Data>, Infallible>>> {
        match &*self.0 {
            "/waiting" => Poll::Pending,
            _ => Poll::Ready(Some(Ok(Frame::data(b"ab")))),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &*self.0 {
            "/sized" => SizeHint::with_exact(1 << 40),
            _ => SizeHint::new(),
        }
    }
}

fn streams() -> impl Service<Request<()>, Response = Response<Endless>, Error = Infallible> + Clone
{
    service_fn(async |request| Ok(Response::new(Endless(path(&request)))))
}

/// Asks for more, and says whether there was.
fn ask(response: &mut Response<impl Body + Unpin>) -> bool {
    let frame = Pin::new(response).poll_frame(&mut Context::from_waker(Waker::noop()));
    matches!(frame, Poll::Ready(Some(Ok(_))))
}

fn pool(max_queued: usize) -> (ManualClock, SharedPool<ManualClock>) {
    let clock = ManualClock::new();
    let pool = Pool::builder(1).max_queued(max_queued).clock(clock.clone());
    (clock, pool.build().shared())
}

#[test]
fn a_newcomer_gets_the_slot_a_minute_after_the_body_was_last_asked() {
    for (path, version, asks) in [
        ("/", Version::HTTP_11, 0),
        ("/", Version::HTTP_11, 3),
        ("/sized", Version::HTTP_11, 1),
        ("/sized", Version::HTTP_2, 0),
    ] {
        let (clock, pool) = pool(0);
        let service = HttpLayer::new(pool.clone()).layer(streams());
        let request = Request::get(path).version(version).body(()).unwrap();
        let stalled = service.clone().oneshot(request).now_or_never();
        let mut stalled = stalled.unwrap().unwrap();
        for _ in 0..asks {
            clock.advance(MINUTE / 2);
            assert!(ask(&mut stalled));
        }
        clock.advance(MINUTE - INSTANT);
        assert_eq!(get(&service, "/").status(), 503);
        clock.advance(INSTANT);
        let next = get(&service, "/");
        assert_eq!(next.status(), 200);

        assert!(ask(&mut stalled), "the body goes on");
        drop(stalled);
        let stats = pool.stats();
        assert_eq!((stats.running, stats.cancelled, stats.succeeded), (1, 1, 0));
        drop(next);
        assert_eq!(pool.stats().running, 0);
    }
}

#[test]
fn those_who_wait_are_woken_in_turn_though_they_came_before_the_stall() {
    let (clock, pool) = pool(9);
    let service = HttpLayer::new(pool).layer(streams());
    let mut stalled = get(&service, "/sized");
    let [mut first, mut second] =
        [(); 2].map(|()| Task::waiting(service.clone().oneshot(request("/"))));
    assert_eq!(clock.next_deadline(), None);
    clock.advance(MINUTE);
    assert!(ask(&mut stalled));
    assert!(first.settle().is_none() && second.settle().is_none());

    clock.advance(MINUTE - INSTANT);
    assert!(first.settle().is_none());
    clock.advance(INSTANT);
    let _also_stalled = first.finish();
    assert!(second.settle().is_none());
    clock.advance(MINUTE);
    assert_eq!(second.finish().unwrap().status(), 200);
}

#[test]
fn a_body_that_waits_for_its_handler_keeps_its_slot_as_does_any_with_no_timeout() {
    for (path, timeout) in [("/waiting", MINUTE), ("/", Duration::MAX)] {
        let (clock, pool) = pool(0);
        let service = HttpLayer::new(pool).stall_timeout(timeout).layer(streams());
        let mut response = get(&service, path);
        ask(&mut response);
        clock.advance(1_000 * MINUTE);
        assert_eq!(get(&service, "/").status(), 503);
    }
}

#[test]
fn a_keys_slot_passes_on_too_and_to_a_clone_of_the_layer() {
    let clock = ManualClock::new();
    let pool = Pool::builder(9).clock(clock.clone()).build();
    let keyed: KeyedPool<u8, _> = pool.keyed(PerKey::new(1).max_queued(0));
    let layer = HttpLayer::new(keyed).stall_timeout(MINUTE / 6);
    let [one, other] = [layer.clone(), layer.skip(|_| false)].map(|layer| {
        layer
            .job(|_: &Request<()>, job| job.key(&0))
            .layer(streams())
    });
    let _stalled = get(&one, "/");
    assert_eq!(get(&other, "/").status(), 429);
    clock.advance(MINUTE / 6);
    assert_eq!(get(&other, "/").status(), 200);
}

#[test]
fn a_pool_without_a_clock_wakes_its_waiters_too() {
    let pool = Pool::new(1).shared();
    let layer = HttpLayer::new(pool.clone()).stall_timeout(Duration::from_millis(20));
    let service = layer.layer(streams());
    let next = || smol::block_on(service.clone().oneshot(request("/")));
    let _stalled = [(); 3].map(|()| next());
    smol::block_on(pool.drain());
    assert_eq!((pool.stats().completed, pool.stats().cancelled), (0, 3));
}

#[test]
fn a_stalled_job_ends_with_no_further_request_so_that_a_pool_can_drain() {
    let pool = Pool::new(2).shared();
    // Each connection has a layer of its own.
    let [patient, _stalled] =
        [Duration::from_secs(3600), Duration::from_millis(20)].map(|timeout| {
            let layer = HttpLayer::new(pool.clone()).stall_timeout(timeout);
            let response = layer.layer(streams()).oneshot(request("/"));
            response.now_or_never().unwrap().unwrap()
        });
    let freed = smol::future::or(async { pool.reserve().await.is_ok() }, async {
        smol::Timer::after(MINUTE).await;
        false
    });
    assert!(smol::block_on(freed));
    let slots = [(); 2].map(|()| pool.try_reserve());
    assert_eq!(slots.each_ref().map(Result::is_ok), [true, false]);
    drop((slots, patient));
    smol::block_on(pool.drain());
    assert_eq!(pool.stats().cancelled, 2);
}
