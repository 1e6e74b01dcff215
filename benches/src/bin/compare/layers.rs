//! One request through a layer, to a service that answers at once, until its body has been read.

use std::{
    convert::Infallible,
    future::{poll_fn, ready as done},
    hint::black_box,
    pin::{Pin, pin},
    time::Duration,
};

use bytes::Bytes;
use http::{Request, Response};
use http_body::Body;
use http_body_util::Full;
use permit_pool::{
    KeyedRateLimiter, Pool, Quota,
    clock::{Clock, QuantaClock, StdClock, TokioClock},
    tower::{HttpLayer, RateLayer},
};
use tower::{Layer, Service, limit::ConcurrencyLimitLayer, service_fn};
use tower_governor::{
    GovernorError, GovernorLayer, governor::GovernorConfigBuilder, key_extractor::KeyExtractor,
};

use crate::{
    held::HeldLimit,
    peers::ready,
    race::{Track, time},
};

const REQUESTS: usize = 100_000;
const KEYS: usize = 1_000;
const LIMIT: usize = 64;
/// No key runs out in a race.
const BURST: u32 = 1_000_000_000;
const ON_STD: &str = "permit-pool, on the std clock";

type Ask = Request<()>;

/// tower-governor converts its errors only to axum's and tonic's responses.
type Reply = Response<axum::body::Body>;

#[derive(Clone)]
struct Client;

impl KeyExtractor for Client {
    type Key = usize;

    fn extract<T>(&self, request: &Request<T>) -> Result<usize, GovernorError> {
        client(request).ok_or(GovernorError::UnableToExtractKey)
    }
}

fn client<T>(request: &Request<T>) -> Option<usize> {
    request.extensions().get().copied()
}

pub fn run(track: &mut Track) {
    let hello =
        service_fn(|_: Ask| done(Ok(Response::new(Full::new(Bytes::from_static(b"hello"))))));
    let plain = || HttpLayer::new(Pool::new(LIMIT).shared());
    let timed = || {
        HttpLayer::new(
            Pool::builder(LIMIT)
                .clock(TokioClock::new())
                .build()
                .shared(),
        )
    };
    let ask = |_| Request::new(());
    track.race(
        "layer: a concurrency limit",
        1,
        &[
            ("permit-pool", &|| requests(plain().layer(hello), ask)),
            ("tower's ConcurrencyLimit", &|| {
                requests(ConcurrencyLimitLayer::new(LIMIT).layer(hello), ask)
            }),
            ("the same, holding until the body ends", &|| {
                requests(HeldLimit::new(hello, LIMIT), ask)
            }),
            ("permit-pool, on a pool with a clock", &|| {
                requests(timed().layer(hello), ask)
            }),
            ("no layer", &|| requests(hello, ask)),
        ],
    );

    let empty = service_fn(|_: Ask| done(Ok(Reply::default())));
    let key = |request: &Ask| client(request).unwrap();
    // tower-governor reads quanta.
    let ours = |has_headers| RateLayer::new(limiter(QuantaClock::new()), key).headers(has_headers);
    let on_std = |has_headers| RateLayer::new(limiter(StdClock::new()), key).headers(has_headers);
    let theirs = || {
        let mut config = GovernorConfigBuilder::default().key_extractor(Client);
        config.period(Duration::from_millis(1)).burst_size(BURST);
        config
    };
    // As a server gives a request its peer's address.
    let ask = |n| Request::builder().extension(n % KEYS).body(()).unwrap();
    track.race(
        "layer: a rate, with headers",
        1,
        &[
            ("permit-pool", &|| requests(ours(true).layer(empty), ask)),
            ("tower-governor", &|| {
                requests(
                    GovernorLayer::new(theirs().use_headers().finish().unwrap()).layer(empty),
                    ask,
                )
            }),
            (ON_STD, &|| requests(on_std(true).layer(empty), ask)),
        ],
    );
    track.race(
        "layer: a rate, without headers",
        1,
        &[
            ("permit-pool", &|| requests(ours(false).layer(empty), ask)),
            ("tower-governor", &|| {
                requests(
                    GovernorLayer::new(theirs().finish().unwrap()).layer(empty),
                    ask,
                )
            }),
            (ON_STD, &|| requests(on_std(false).layer(empty), ask)),
            ("no layer", &|| requests(empty, ask)),
        ],
    );
}

fn limiter<C: Clock>(clock: C) -> KeyedRateLimiter<usize, C> {
    KeyedRateLimiter::new(Quota::per_second(1000).burst(BURST), clock)
}

/// Each request goes to a clone of the service, as it does under hyper.
fn requests<S, B>(service: S, ask: impl Fn(usize) -> Ask) -> f64
where
    S: Service<Ask, Response = Response<B>, Error = Infallible> + Clone,
    B: Body + Unpin,
{
    time(REQUESTS, || {
        for n in 0..REQUESTS {
            let mut service = black_box(&service).clone();
            ready(pin!(poll_fn(|cx| service.poll_ready(cx)))).unwrap();
            let mut response = ready(pin!(service.call(black_box(ask(n))))).unwrap();
            assert_eq!(black_box(&mut response).status(), 200);
            let mut body = Pin::new(response.body_mut());
            while !body.is_end_stream() {
                black_box(ready(pin!(poll_fn(|cx| body.as_mut().poll_frame(cx)))));
            }
        }
    })
}
