//! tonic's server and client, with messages of one byte in place of protobuf.

use std::{convert::Infallible, future::pending, time::Duration};

use bytes::{Buf, BufMut};
use futures_util::stream;
use http::uri::PathAndQuery;
use permit_pool::{
    KeyedRateLimiter, Pool, Quota, Report, SharedPool,
    clock::ManualClock,
    tower::{HttpLayer, RateLayer},
};
use tonic::{
    Code, Status,
    body::Body,
    codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder},
    transport::{Channel, Server, server::TcpIncoming},
};
use tower::service_fn;

use crate::until;

const SECOND: Duration = Duration::from_secs(1);

struct Byte;

impl Codec for Byte {
    type Encode = u8;
    type Decode = u8;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for Byte {
    type Item = u8;
    type Error = Status;

    fn encode(&mut self, byte: u8, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        buffer.put_u8(byte);
        Ok(())
    }
}

impl Decoder for Byte {
    type Item = u8;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<u8>, Status> {
        Ok(Some(buffer.get_u8()))
    }
}

/// Ends with the code that it is sent: `/t/Head` at once, and `/t/Trailers` after one message.
async fn app(request: http::Request<Body>) -> Result<http::Response<Body>, Infallible> {
    let path = request.uri().path().to_owned();
    if path == "/t/Stuck" {
        pending::<()>().await;
    }
    let method = service_fn(|request: tonic::Request<u8>| {
        let code = Code::from(i32::from(request.into_inner()));
        let error = (code != Code::Ok).then(|| Status::new(code, "the app's own"));
        std::future::ready(match error {
            Some(error) if path == "/t/Head" => Err(error),
            _ => Ok(stream::iter([Ok(7)].into_iter().chain(error.map(Err))).into()),
        })
    });
    let mut server = tonic::server::Grpc::new(Byte);
    Ok(server.server_streaming(method, request).await)
}

/// Serves behind both layers, until the test's runtime ends. `/t/Costly` costs more than any quota.
async fn serve(pool: &SharedPool<ManualClock>, quota: Quota) -> Channel {
    type Request = http::Request<Body>;
    let everyone = KeyedRateLimiter::new(quota, ManualClock::new());
    let cost = |it: &Request| {
        if it.uri().path() == "/t/Costly" {
            u32::MAX
        } else {
            1
        }
    };
    let server = Server::builder()
        .layer(RateLayer::new(everyone, |_: &Request| ()).cost(cost))
        .layer(HttpLayer::new(pool.clone()).job(|_: &Request, job| job.timeout(SECOND)));
    let incoming = TcpIncoming::bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let address = incoming.local_addr().unwrap();
    tokio::spawn(server.serve_with_incoming(service_fn(app), incoming.with_nodelay(Some(true))));
    let endpoint = Channel::from_shared(format!("http://{address}")).unwrap();
    endpoint.connect().await.unwrap()
}

/// The status at the end of the call.
async fn call(channel: Channel, path: &'static str, code: Code) -> Status {
    let mut client = tonic::client::Grpc::new(channel);
    client.ready().await.unwrap();
    let (request, path) = (
        tonic::Request::new(code as u8),
        PathAndQuery::from_static(path),
    );
    let read = async {
        let mut messages = client
            .server_streaming(request, path, Byte)
            .await?
            .into_inner();
        while messages.message().await?.is_some() {}
        Ok(())
    };
    read.await.err().unwrap_or(Status::ok(""))
}

fn answer(status: &Status) -> (Code, Option<&str>) {
    let pushback = status.metadata().get("grpc-retry-pushback-ms");
    (status.code(), pushback.map(|it| it.to_str().unwrap()))
}

fn pool(clock: &ManualClock) -> SharedPool<ManualClock> {
    let pool = Pool::builder(1).max_queued(0).clock(clock.clone());
    pool.build().shared()
}

#[tokio::test]
async fn the_outcome_is_the_status_in_the_head_or_the_trailers() {
    for (code, expected) in [
        (Code::Ok, [6, 0, 0]),
        (Code::Internal, [0, 6, 0]),
        (Code::Unavailable, [0, 0, 6]),
        (Code::DeadlineExceeded, [0, 0, 6]),
        (Code::NotFound, [0; 3]),
        (Code::ResourceExhausted, [0; 3]),
    ] {
        let pool = pool(&ManualClock::new());
        let channel = serve(&pool, Quota::per_second(99)).await;
        for path in ["/t/Head", "/t/Trailers"].repeat(3) {
            assert_eq!(call(channel.clone(), path, code).await.code(), code);
        }
        let stats = pool.stats();
        let outcomes = [stats.succeeded, stats.failed, stats.overloaded];
        assert_eq!((stats.completed, outcomes), (6, expected), "{code:?}");
    }
}

#[tokio::test]
async fn a_pools_refusals_and_timeouts_are_grpcs_own() {
    let clock = ManualClock::new();
    let pool = pool(&clock);
    let channel = serve(&pool, Quota::per_second(99)).await;
    let stuck = tokio::spawn(call(channel.clone(), "/t/Stuck", Code::Ok));
    until(async || clock.next_deadline().is_some()).await;

    let full = call(channel.clone(), "/t/Head", Code::Ok).await;
    assert_eq!(answer(&full), (Code::ResourceExhausted, Some("1000")));
    assert_eq!(full.message(), "the server is busy");
    clock.advance(SECOND);
    assert_eq!(
        answer(&stuck.await.unwrap()),
        (Code::DeadlineExceeded, None)
    );
    pool.close();
    let closed = call(channel, "/t/Head", Code::Ok).await;
    assert_eq!(answer(&closed), (Code::Unavailable, Some("1000")));
}

#[tokio::test]
async fn a_rates_refusal_has_the_true_wait_and_we_read_it_back() {
    let channel = serve(&pool(&ManualClock::new()), Quota::per_second(3).burst(1)).await;
    assert_eq!(
        call(channel.clone(), "/t/Head", Code::Ok).await.code(),
        Code::Ok
    );
    let refused = call(channel.clone(), "/t/Head", Code::Ok).await;
    assert_eq!(answer(&refused), (Code::ResourceExhausted, Some("334")));
    let head = refused.into_http::<()>();
    let report = Report::from_http(head.status(), head.headers());
    assert_eq!(report.delay(), Some(Duration::from_millis(334)));

    let costly = call(channel, "/t/Costly", Code::Ok).await;
    assert_eq!(answer(&costly), (Code::ResourceExhausted, Some("-1")));
}
