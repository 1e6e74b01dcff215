//! The HTTP layers, from `call` to the end of the body.

use std::{
    cell::Cell,
    future::{Ready, poll_fn, ready},
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use futures_util::{FutureExt, TryFutureExt};
use http::{Request, Response};
use http_body::{Body, Frame};
use permit_pool::{
    Job, KeyedRateLimiter, Pool, Quota,
    job::PoolHandle,
    tower::{HttpLayer, RateLayer, Rejection},
};
use tower::{Layer, Service, service_fn};

use crate::{
    executor::{Boxed, boxed},
    foreign::*,
    story::{Pools, Way},
    support::*,
    world::*,
};

/// So many chunks.
#[derive(Default)]
struct ForeignBody(u8);

impl Body for ForeignBody {
    type Data = Bytes;
    type Error = ();

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, ()>>> {
        call("Body::poll_frame");
        let Some(left) = self.0.checked_sub(1) else {
            return Poll::Ready(None);
        };
        self.0 = left;
        Poll::Ready(Some(Ok(Frame::data(Bytes::from_static(b"chunk")))))
    }

    fn is_end_stream(&self) -> bool {
        call("Body::is_end_stream");
        self.0 == 0
    }
}

impl Drop for ForeignBody {
    fn drop(&mut self) {
        call("Body::drop");
    }
}

fn reject(rejection: Rejection) -> Response<ForeignBody> {
    call("on_rejection");
    rejection.response(ForeignBody(0))
}

/// Not an `async` block, which would drop the body as a panic passed through it.
fn read<B: Body + Unpin>(response: Response<B>) -> impl Future<Output = Result<(), ()>> {
    let mut body = response.into_body();
    poll_fn(move |cx| {
        while ready!(Pin::new(&mut body).poll_frame(cx)).is_some() {}
        Poll::Ready(Ok(()))
    })
}

fn request<P>(
    world: &World,
    pool: P,
    with_key: fn(Job<P>) -> Job<P>,
    key: Option<usize>,
) -> Boxed<'_>
where
    P: PoolHandle<Clock = ForeignClock> + Send + Sync + 'static,
{
    let layer = HttpLayer::new(pool)
        .job(move |_: &Request<()>, job| {
            call("describe");
            let job = with_key(job)
                .cost(BYTES, ESTIMATE)
                .queue_timeout(world.queue_timeout);
            job.timeout(HOUR).report(world.reporter())
        })
        .on_rejection(reject);
    let inner = service_fn(move |_| {
        let work = world.start_work(key, Ok(()));
        work.map_ok(|()| Response::new(ForeignBody(2)))
    });
    boxed(layer.layer(inner).call(Request::new(())).and_then(read))
}

const CALLS: &[&str] = &[
    "Body::drop",
    "Body::is_end_stream",
    "Body::poll_frame",
    "Job::drop",
    "Job::poll",
    "describe",
    "make",
    "on_rejection",
    "report",
];

fn survives(pools: Pools, enter: fn(&World) -> Boxed<'_>) {
    Way {
        enter,
        starts: 1,
        calls: CALLS,
    }
    .survives(pools);
}

#[test]
fn without_a_key() {
    survives(Pools::Both, |world| {
        request(world, world.pool().clone(), |job| job, None)
    });
}

#[test]
fn of_a_busy_key() {
    survives(Pools::Keyed, |world| {
        request(
            world,
            world.keyed().clone(),
            |job| job.key(&KEYS[0]),
            Some(0),
        )
    });
}

#[test]
fn of_a_new_key() {
    survives(Pools::Keyed, |world| {
        request(
            world,
            world.keyed().clone(),
            |job| job.key(&KEYS[1]),
            Some(1),
        )
    });
}

fn two_chunks(_: Request<()>) -> Ready<Result<Response<ForeignBody>, ()>> {
    call("make");
    ready(Ok(Response::new(ForeignBody(2))))
}

#[test]
fn a_body_that_panics_gives_its_slot_back_at_once_and_is_no_success() {
    let panicked_in = panic_in_turn(|| {
        let pool = Pool::new(1).shared();
        let mut service = HttpLayer::new(pool.clone()).layer(service_fn(two_chunks));
        let response = safely(|| service.call(Request::new(())).now_or_never());
        let mut reading = Task::new(read(response.unwrap().unwrap()));
        let was_read = attempt(|| assert!(reading.poll().is_ready())).is_some();
        safely(|| {
            assert_idle(&pool);
            let stats = pool.stats();
            assert_eq!(stats.completed + stats.cancelled, 1);
            assert!(was_read <= (stats.completed == 1));
            drop(reading);
        });
    });
    assert_eq!(
        panicked_in,
        ["Body::drop", "Body::is_end_stream", "Body::poll_frame"]
    );
}

#[test]
fn the_rate_layer_charges_just_the_requests_that_reach_the_service() {
    for has_headers in [true, false] {
        let panicked_in = panic_in_turn(|| {
            let quota = Quota::per_hour(1).burst(2);
            let limiter = KeyedRateLimiter::<&ForeignKey, _, _>::with_hasher(
                quota,
                ForeignClock::default(),
                ForeignHasher,
            );
            let key = |_: &Request<()>| {
                call("key");
                &KEYS[0]
            };
            let layer = RateLayer::new(limiter, key).headers(has_headers);
            let layer = layer.on_rejection(reject).cost(|_: &Request<()>| {
                call("cost");
                1
            });
            let served = Cell::new(0);
            let mut service = layer.layer(service_fn(|request| {
                served.set(served.get() + 1);
                two_chunks(request)
            }));
            let mut ask = || {
                service
                    .call(Request::new(()))
                    .now_or_never()
                    .unwrap()
                    .unwrap()
                    .status()
            };
            for _ in 0..3 {
                attempt(&mut ask);
            }
            assert_eq!((safely(ask).as_u16(), served.get()), (429, 2));
        });
        for name in [
            "Clock::now",
            "Key::eq",
            "Key::hash",
            "cost",
            "key",
            "make",
            "on_rejection",
        ] {
            assert!(panicked_in.contains(&name), "no panic in {name}");
        }
    }
}
