//! The tower layer, polled by hand in front of a service that records what is done to it.
#![cfg(not(loom))]

use std::{
    cell::RefCell,
    io,
    pin::Pin,
    rc::Rc,
    task::{Context, Poll, Waker},
    time::Duration,
};

use futures_util::{FutureExt, future::LocalBoxFuture};
use permit_pool::{
    Outcome, Pool, PoolError, Priority, SharedPool,
    clock::ManualClock,
    tower::{BoxError, PoolLayer},
};
use tokio::sync::oneshot;
use tower::{Layer, Service, ServiceExt};

type Reply = io::Result<u16>;

#[derive(Default)]
struct Record {
    is_busy: bool,
    is_broken: bool,
    calls: Vec<&'static str>,
    unanswered: Vec<(&'static str, oneshot::Sender<Reply>)>,
}

/// Holds callers to tower's contract: each call needs its own `poll_ready`, on the same instance.
#[derive(Default)]
struct Backend {
    record: Rc<RefCell<Record>>,
    is_ready: bool,
}

impl Clone for Backend {
    fn clone(&self) -> Self {
        Self {
            record: self.record.clone(),
            is_ready: false,
        }
    }
}

impl Service<&'static str> for Backend {
    type Response = u16;
    type Error = io::Error;
    type Future = LocalBoxFuture<'static, Reply>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        let record = self.record.borrow();
        if record.is_broken {
            return Poll::Ready(Err(io::ErrorKind::BrokenPipe.into()));
        }
        if record.is_busy {
            return Poll::Pending;
        }
        self.is_ready = true;
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: &'static str) -> Self::Future {
        assert!(std::mem::take(&mut self.is_ready), "called while not ready");
        let (answer, reply) = oneshot::channel();
        let mut record = self.record.borrow_mut();
        record.calls.push(request);
        record.unanswered.push((request, answer));
        reply.map(Result::unwrap).boxed_local()
    }
}

impl Backend {
    fn calls(&self) -> Vec<&'static str> {
        self.record.borrow().calls.clone()
    }

    fn take_call(&self, request: &str) -> oneshot::Sender<Reply> {
        let unanswered = &mut self.record.borrow_mut().unanswered;
        let place = unanswered.iter().position(|call| call.0 == request);
        unanswered.remove(place.expect("the call was made")).1
    }

    fn answer(&self, request: &str, reply: Reply) {
        self.take_call(request).send(reply).unwrap();
    }
}

type Response = Pin<Box<dyn Future<Output = Result<u16, BoxError>>>>;

trait Front: Service<&'static str, Response = u16, Error = BoxError, Future: 'static> {
    fn readiness(&mut self) -> Poll<Result<(), BoxError>> {
        self.poll_ready(&mut Context::from_waker(Waker::noop()))
    }

    /// Makes a request, and does not poll it.
    fn request(&mut self, request: &'static str) -> Response {
        assert!(matches!(self.readiness(), Poll::Ready(Ok(()))));
        Box::pin(self.call(request))
    }

    /// Makes a request that then runs or is queued.
    fn start(&mut self, request: &'static str) -> Response {
        let mut response = self.request(request);
        assert!(poll(&mut response).is_none());
        response
    }
}

impl<S: Service<&'static str, Response = u16, Error = BoxError, Future: 'static>> Front for S {}

fn poll(response: &mut Response) -> Option<Result<u16, BoxError>> {
    response.now_or_never()
}

fn status(mut response: Response) -> u16 {
    poll(&mut response).expect("it has ended").unwrap()
}

fn error<E: std::error::Error + 'static>(mut response: Response) -> E {
    let error = poll(&mut response).expect("it has ended").unwrap_err();
    *error.downcast().expect("the error keeps its type")
}

fn behind(pool: &SharedPool) -> (Backend, impl Front + Clone + use<>) {
    let backend = Backend::default();
    let service = PoolLayer::new(pool.clone()).layer(backend.clone());
    (backend, service)
}

fn running_and_queued(pool: &Pool) -> (usize, usize) {
    (pool.stats().running, pool.stats().queued)
}

#[test]
fn readiness_is_that_of_the_inner_service() {
    let (backend, mut service) = behind(&Pool::new(1).shared());
    backend.record.borrow_mut().is_busy = true;
    assert!(service.readiness().is_pending());
    backend.record.borrow_mut().is_busy = false;
    assert!(matches!(service.readiness(), Poll::Ready(Ok(()))));
    backend.record.borrow_mut().is_broken = true;
    assert!(matches!(service.readiness(), Poll::Ready(Err(error)) if error.is::<io::Error>()));
}

#[test]
fn a_queued_request_goes_to_the_instance_that_was_ready() {
    let (backend, mut service) = behind(&Pool::new(1).shared());
    let (first, mut second) = (service.start("first"), service.start("second"));
    assert_eq!(backend.calls(), ["first"]);

    // No other instance could become ready now.
    backend.record.borrow_mut().is_busy = true;
    backend.answer("first", Ok(200));
    assert_eq!(status(first), 200);
    assert!(poll(&mut second).is_none());
    backend.answer("second", Ok(201));
    assert_eq!(status(second), 201);
}

#[test]
fn idle_and_ready_clones_hold_no_slot() {
    let pool = Pool::builder(1).max_queued(0).build().shared();
    let (backend, mut service) = behind(&pool);
    let mut clones = vec![service.clone(); 10];
    assert!(clones[..5].iter_mut().all(|it| it.readiness().is_ready()));
    let _unpolled = clones[0].request("unpolled");
    assert_eq!(running_and_queued(&pool), (0, 0));

    let _running = service.start("real");
    assert_eq!(backend.calls(), ["real"]);
}

#[test]
fn services_share_the_limit_with_each_other_and_with_plain_jobs() {
    let pool = Pool::new(2).shared();
    let ((_, mut users), (orders_backend, mut orders)) = (behind(&pool), behind(&pool));
    let slot = pool.try_reserve().unwrap();
    let (_user, mut order) = (users.start("user"), orders.start("order"));
    assert_eq!(running_and_queued(&pool), (2, 1));
    assert!(orders_backend.calls().is_empty());

    drop(slot);
    assert!(poll(&mut order).is_none());
    assert_eq!(orders_backend.calls(), ["order"]);
}

#[test]
fn priority_comes_from_the_request() {
    let (pool, backend) = (Pool::new(1).shared(), Backend::default());
    let layer = PoolLayer::new(pool.clone()).job(|request: &&str, job| match *request {
        "checkout" => job.priority(Priority::High),
        "crawl" => job.priority(Priority::Low),
        _ => job,
    });
    let mut service = layer.layer(backend.clone());
    let slot = pool.try_reserve().unwrap();
    let mut waiting = Vec::from(["crawl", "browse", "checkout"].map(|it| service.start(it)));
    drop(slot);

    for next in ["checkout", "browse", "crawl"] {
        assert!(waiting.iter_mut().all(|it| poll(it).is_none()));
        backend.answer(next, Ok(200));
        assert_eq!(status(waiting.pop().unwrap()), 200);
    }
    assert_eq!(backend.calls(), ["checkout", "browse", "crawl"]);
}

#[test]
fn weight_comes_from_the_request() {
    let (pool, backend) = (Pool::new(5).shared(), Backend::default());
    let layer = PoolLayer::new(pool.clone()).job(|text: &&str, job| job.weight(text.len() as u32));
    let mut service = layer.layer(backend.clone());
    let _responses = ["aaa", "b", "cc"].map(|text| service.start(text));
    assert_eq!((pool.stats().in_use, pool.stats().queued), (4, 1));
    assert!(matches!(
        error(service.request("dddddd")),
        PoolError::TooHeavy {
            weight: 6,
            limit: 5,
            ..
        }
    ));
    assert_eq!(backend.calls(), ["aaa", "b"]);
}

#[test]
fn a_refusal_is_the_response_and_never_reaches_the_service() {
    let pool = Pool::builder(1).max_queued(1).build().shared();
    let (backend, mut service) = behind(&pool);
    let (running, queued) = (service.start("running"), service.start("queued"));
    let refusal = error::<PoolError>;
    assert_eq!(refusal(service.request("extra")), PoolError::QueueFull);
    pool.clear();
    assert_eq!(refusal(queued), PoolError::Cleared);
    pool.close();
    assert_eq!(refusal(service.request("late")), PoolError::Closed);

    backend.answer("running", Ok(200));
    assert_eq!(status(running), 200);
    assert_eq!(backend.calls(), ["running"]);
}

#[test]
fn an_inner_error_keeps_its_type_and_frees_the_slot() {
    let pool = Pool::new(1).shared();
    let (backend, mut service) = behind(&pool);
    let response = service.start("doomed");
    backend.answer("doomed", Err(io::ErrorKind::NotFound.into()));
    assert_eq!(error::<io::Error>(response).kind(), io::ErrorKind::NotFound);
    assert_eq!(running_and_queued(&pool), (0, 0));
}

#[test]
fn dropping_a_response_gives_up_its_place_or_its_slot() {
    let pool = Pool::new(1).shared();
    let (backend, mut service) = behind(&pool);
    let [running, queued, mut last] = ["running", "queued", "last"].map(|it| service.start(it));
    // Responses do not need the service that made them.
    drop((service, queued));
    assert_eq!(running_and_queued(&pool), (1, 1));
    drop(running);
    assert!(backend.take_call("running").is_closed());

    assert!(poll(&mut last).is_none());
    assert_eq!(backend.calls(), ["running", "last"]);
    assert_eq!(pool.stats().cancelled, 2);
}

#[test]
fn timeouts_and_outcomes_apply_to_requests() {
    const SECOND: Duration = Duration::from_secs(1);
    let (clock, backend) = (ManualClock::new(), Backend::default());
    let pool = Pool::builder(3).clock(clock.clone()).build().shared();
    let layer = PoolLayer::new(pool.clone()).job(|_: &&str, job| {
        job.timeout(SECOND).outcome(|reply: &Reply| match reply {
            Ok(503) => Outcome::Overload,
            _ => Outcome::Success,
        })
    });
    let mut service = layer.layer(backend.clone());
    let [good, busy, slow] = ["good", "busy", "slow"].map(|it| service.start(it));
    backend.answer("good", Ok(200));
    backend.answer("busy", Ok(503));
    assert_eq!([good, busy].map(status), [200, 503]);
    clock.advance(SECOND);
    assert_eq!(error::<PoolError>(slow), PoolError::Timeout);
    assert_eq!((pool.stats().succeeded, pool.stats().overloaded), (1, 2));
}

#[tokio::test(start_paused = true)]
async fn spawned_requests_are_woken_in_turn() {
    let nap = tower::service_fn(async |ms: u64| {
        tokio::time::sleep(Duration::from_millis(ms)).await;
        Ok::<_, io::Error>(ms)
    });
    let service = PoolLayer::new(Pool::new(3).shared()).layer(nap);
    let start = tokio::time::Instant::now();
    let tasks: tokio::task::JoinSet<_> = (0..12).map(|_| service.clone().oneshot(10)).collect();
    assert!(tasks.join_all().await.iter().all(|it| matches!(it, Ok(10))));
    assert_eq!(start.elapsed(), Duration::from_millis(40));
}
