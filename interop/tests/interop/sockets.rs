//! axum and hyper's client, each case over HTTP/1 and HTTP/2.

use std::{convert::Infallible, net::SocketAddr, time::Duration};

use axum::{Router, body::Body, routing::get};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{Request, Response, Version};
use http_body_util::BodyExt;
use hyper::{
    body::Incoming,
    client::conn::{http1, http2},
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use permit_pool::{
    KeyedRateLimiter, Pool, Quota,
    clock::ManualClock,
    tower::{ClientAddress, HttpLayer, RateLayer},
};
use tokio::net::{TcpListener, TcpStream};

use crate::until;

const VERSIONS: [Version; 2] = [Version::HTTP_11, Version::HTTP_2];
const MINUTE: Duration = Duration::from_secs(60);
static CHUNK: [u8; 1 << 16] = [0; 1 << 16];

struct Server(SocketAddr, Version);

impl Server {
    /// Serves until the test's runtime ends.
    async fn start(app: Router, version: Version, has_peer: bool) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        if has_peer {
            let app = app.into_make_service_with_connect_info::<SocketAddr>();
            tokio::spawn(axum::serve(listener, app).into_future());
        } else {
            tokio::spawn(axum::serve(listener, app).into_future());
        }
        Self(address, version)
    }

    /// On a connection of its own, which stays open while the response is kept.
    async fn get(&self, path: &str, forwarded_for: &str) -> Response<Incoming> {
        let socket = TokioIo::new(TcpStream::connect(self.0).await.unwrap());
        let request = Request::get(format!("http://{}{path}", self.0));
        let request = request.header("x-forwarded-for", forwarded_for);
        let request = request.body(String::new()).unwrap();
        let response = if self.1 == Version::HTTP_2 {
            let (mut sender, connection) = http2::handshake(TokioExecutor::new(), socket)
                .await
                .unwrap();
            tokio::spawn(connection);
            sender.send_request(request).await.unwrap()
        } else {
            let (mut sender, connection) = http1::handshake(socket).await.unwrap();
            tokio::spawn(connection);
            sender.send_request(request).await.unwrap()
        };
        assert_eq!(response.version(), self.1);
        response
    }

    async fn status(&self, path: &str, forwarded_for: &str) -> u16 {
        self.get(path, forwarded_for).await.status().as_u16()
    }
}

fn downloads() -> Router {
    let chunks = |count| stream::repeat(Ok::<_, Infallible>(&CHUNK[..])).take(count);
    let waiting = move || chunks(1).chain(stream::pending());
    Router::new()
        .route("/", get("hello"))
        .route(
            "/stream",
            get(move || async move { Body::from_stream(chunks(1024)) }),
        )
        .route(
            "/waiting",
            get(move || async move { Body::from_stream(waiting()) }),
        )
        .route("/frame", get(Bytes::from(vec![0; 32 << 20])))
}

#[tokio::test]
async fn a_client_that_stops_reading_loses_its_slot_and_none_of_its_body() {
    for version in VERSIONS {
        let clock = ManualClock::new();
        let pool = Pool::builder(1).max_queued(0).clock(clock.clone());
        let pool = pool.build().shared();
        let app = downloads().layer(HttpLayer::new(pool.clone()));
        let server = Server::start(app, version, false).await;

        let stalled = server.get("/stream", "").await;
        clock.advance(MINUTE - Duration::from_millis(1));
        assert_eq!(server.status("/", "").await, 503);
        // The server goes on asking until the buffers are full.
        until(async || {
            clock.advance(MINUTE);
            server.status("/", "").await == 200
        })
        .await;
        assert_eq!(pool.stats().cancelled, 1);
        let body = stalled.collect().await.unwrap().to_bytes();
        assert_eq!(body.len(), 1024 * CHUNK.len());
    }
}

#[tokio::test]
async fn a_body_that_waits_for_its_handler_keeps_its_slot() {
    for version in VERSIONS {
        let clock = ManualClock::new();
        let pool = Pool::builder(1).max_queued(0).clock(clock.clone());
        let app = downloads().layer(HttpLayer::new(pool.build().shared()));
        let server = Server::start(app, version, false).await;

        let (mut waiting, mut read) = (server.get("/waiting", "").await, 0);
        while read < CHUNK.len() {
            let frame = waiting.frame().await.unwrap().unwrap();
            read += frame.data_ref().unwrap().len();
        }
        clock.advance(60 * MINUTE);
        assert_eq!(server.status("/", "").await, 503);
    }
}

#[tokio::test]
async fn a_body_of_one_frame_frees_its_slot_though_nobody_reads_it() {
    for version in VERSIONS {
        let pool = Pool::new(1).shared();
        let app = downloads().layer(HttpLayer::new(pool.clone()));
        let (server, mut unread) = (Server::start(app, version, false).await, Vec::new());
        for _ in 0..10 {
            unread.push(server.get("/frame", "").await);
        }
        until(async || pool.stats().succeeded == 10).await;
    }
}

fn by_client(address: ClientAddress) -> Router {
    let clients = KeyedRateLimiter::new(Quota::per_hour(1), ManualClock::new());
    let routes = Router::new().route("/", get("hello"));
    routes.layer(RateLayer::by_client(clients, address))
}

#[tokio::test]
async fn an_app_that_is_served_without_its_peers_is_told_the_fix() {
    for version in VERSIONS {
        let server = Server::start(by_client(ClientAddress::new()), version, false).await;
        let response = server.get("/", "").await;
        assert_eq!(response.status(), 500);
        let fix = response.headers()["x-rate-limit-error"].to_str().unwrap();
        assert!(fix.contains("into_make_service_with_connect_info"));
    }
}

#[tokio::test]
async fn behind_trusted_proxies_each_client_has_one_bucket() {
    let proxies = ["127.0.0.0/8", "10.0.0.0/8"].map(|net| net.parse().unwrap());
    for version in VERSIONS {
        let app = by_client(ClientAddress::new().trust(proxies));
        let server = Server::start(app, version, true).await;
        for (forwarded_for, status) in [
            ("198.51.100.7:52241", 200),
            ("198.51.100.7:52242", 429),
            ("192.0.2.66, 198.51.100.7, 10.0.0.2", 429),
            ("198.51.100.8, 10.0.0.2", 200),
            ("[2001:db8::1]:443", 200),
            ("2001:db8::2", 429),
            ("2001:db8:0:1::1", 200),
        ] {
            assert_eq!(
                server.status("/", forwarded_for).await,
                status,
                "{forwarded_for}"
            );
        }

        let server = Server::start(by_client(ClientAddress::new()), version, true).await;
        assert_eq!(server.status("/", "198.51.100.7").await, 200);
        assert_eq!(server.status("/", "198.51.100.8").await, 429);
    }
}
