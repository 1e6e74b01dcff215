//! The layers in axum's router, over loopback, with a real client.

use std::{
    convert::Infallible,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use axum::{
    Router,
    body::Body,
    extract::{ConnectInfo, Request},
    routing::get,
};
use futures_util::{StreamExt, stream};
use permit_pool::{
    KeyedPool, KeyedRateLimiter, PerKey, Pool, Quota,
    clock::ManualClock,
    tower::{HttpLayer, RateLayer},
};
use tokio::{net::TcpListener, sync::Semaphore, task::JoinSet};

/// Only a hang takes this long.
const PATIENCE: Duration = Duration::from_secs(30);

/// Serves until the test's runtime ends, and returns a way to begin a request.
async fn serve(app: Router) -> impl Fn(&str) -> reqwest::RequestBuilder {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    let app = app.into_make_service_with_connect_info::<SocketAddr>();
    tokio::spawn(axum::serve(listener, app).into_future());
    let client = reqwest::Client::builder().no_proxy().timeout(PATIENCE);
    let client = client.build().unwrap();
    move |path| client.get(format!("http://{address}{path}"))
}

async fn fetch(request: reqwest::RequestBuilder) -> (u16, String) {
    let response = request.send().await.unwrap();
    (response.status().as_u16(), response.text().await.unwrap())
}

async fn until(holds: impl Fn() -> bool) {
    let since = Instant::now();
    while !holds() {
        assert!(since.elapsed() < PATIENCE, "it never came about");
        tokio::task::yield_now().await;
    }
}

/// Bodies that send `a` at once, and `b` when the test lets one.
struct Downloads {
    may_end: Semaphore,
    open: AtomicUsize,
    most_open: AtomicUsize,
}

impl Downloads {
    fn routes() -> (Arc<Self>, Router) {
        let downloads = Arc::new(Self {
            may_end: Semaphore::new(0),
            open: 0.into(),
            most_open: 0.into(),
        });
        let shared = downloads.clone();
        let download = move || std::future::ready(shared.clone().body());
        (downloads, Router::new().route("/{name}", get(download)))
    }

    fn body(self: Arc<Self>) -> Body {
        self.most_open
            .fetch_max(self.open.fetch_add(1, SeqCst) + 1, SeqCst);
        let this = scopeguard::guard(self, |this| _ = this.open.fetch_sub(1, SeqCst));
        let rest = stream::once(async move {
            this.may_end.acquire().await.unwrap().forget();
            "b"
        });
        Body::from_stream(stream::iter(["a"]).chain(rest).map(Ok::<_, Infallible>))
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn streaming_bodies_never_exceed_the_limit() {
    let (pool, (downloads, routes)) = (Pool::new(4).shared(), Downloads::routes());
    let get = serve(routes.layer(HttpLayer::new(pool.clone()))).await;
    let requests: JoinSet<_> = (0..16).map(|_| fetch(get("/file"))).collect();
    until(|| (downloads.open.load(SeqCst), pool.stats().queued) == (4, 12)).await;

    downloads.may_end.add_permits(16);
    assert_eq!(requests.join_all().await, vec![(200, "ab".to_owned()); 16]);
    assert_eq!(downloads.most_open.load(SeqCst), 4);
    assert_eq!((pool.stats().succeeded, pool.stats().cancelled), (16, 0));
}

#[tokio::test]
async fn clients_that_leave_mid_body_free_their_slots_and_are_no_successes() {
    let (pool, (downloads, routes)) = (Pool::new(4).shared(), Downloads::routes());
    let get = serve(routes.layer(HttpLayer::new(pool.clone()))).await;
    for _ in 0..12 {
        let mut response = get("/file").send().await.unwrap();
        assert_eq!(response.chunk().await.unwrap().unwrap(), "a");
    }
    until(|| pool.stats().cancelled == 12).await;
    let stats = pool.stats();
    assert_eq!((stats.running, stats.completed, stats.succeeded), (0, 0, 0));
    assert_eq!(downloads.open.load(SeqCst), 0);
}

#[tokio::test]
async fn bodies_that_the_server_does_not_poll_to_their_end_are_successes() {
    let stream = || Body::from_stream(stream::iter(["a", "b"]).map(Ok::<_, Infallible>));
    let pool = Pool::new(1).shared();
    let routes = Router::new().route("/text", get("ab")).route(
        "/sized",
        get(move || async move { ([("content-length", "2")], stream()) }),
    );
    let get = serve(routes.layer(HttpLayer::new(pool.clone()))).await;
    for path in ["/text", "/sized"] {
        assert_eq!(fetch(get(path)).await, (200, "ab".to_owned()));
        let (client, head) = get(path).build_split();
        let mut head = head.unwrap();
        *head.method_mut() = http::Method::HEAD;
        assert_eq!(
            client.execute(head).await.unwrap().headers()["content-length"],
            "2"
        );
    }
    until(|| pool.stats().running == 0).await;
    assert_eq!((pool.stats().succeeded, pool.stats().cancelled), (4, 0));
}

#[tokio::test]
async fn beside_a_tenant_that_sends_fifty_times_as_much_a_quiet_one_has_nothing_shed() {
    let pool = Pool::builder(4)
        .max_queued(16)
        .clock(ManualClock::new())
        .build();
    // The loud tenant may take every slot, so only the queue's fairness protects the quiet one.
    let tenants: KeyedPool<String, _> = pool.keyed(PerKey::new(4));
    let by_tenant =
        HttpLayer::new(tenants.clone()).job(|request: &Request, job| job.key(request.uri().path()));
    let (downloads, routes) = Downloads::routes();
    let get = serve(routes.layer(by_tenant)).await;
    let arrived = || {
        let stats = tenants.stats();
        (stats.running + stats.queued) as u64 + stats.completed + stats.refused
    };

    for round in 0..5 {
        let loud: JoinSet<_> = (0..100).map(|_| fetch(get("/loud"))).collect();
        until(|| arrived() == round * 102 + 100).await;
        let quiet: JoinSet<_> = (0..2).map(|_| fetch(get("/quiet"))).collect();
        until(|| arrived() == round * 102 + 102).await;

        downloads.may_end.add_permits(14);
        assert_eq!(quiet.join_all().await, vec![(200, "ab".to_owned()); 2]);
        let loud = loud.join_all().await;
        let count = |status| loud.iter().filter(|answer| answer.0 == status).count();
        assert_eq!([200, 429].map(count), [12, 88]);
    }
}

#[tokio::test]
async fn a_forwarding_header_does_not_change_whose_rate_it_is() {
    let clients = KeyedRateLimiter::new(Quota::per_minute(1).burst(2), ManualClock::new());
    let peer = |request: &Request| {
        request
            .extensions()
            .get::<ConnectInfo<SocketAddr>>()
            .unwrap()
            .ip()
    };
    let routes = Router::new().route("/", get("hello"));
    let get = serve(routes.layer(RateLayer::new(clients, peer))).await;
    let expected = [(200, 1, 1), (200, 0, 1), (429, 0, 0)];
    for (n, (status, remaining, available)) in expected.into_iter().enumerate() {
        let request = get("/").header("x-forwarded-for", format!("192.0.2.{n}"));
        let response = request.send().await.unwrap();
        assert_eq!(response.status(), status);
        assert_eq!(
            response.headers()["ratelimit"],
            format!("\"1/60s\";r={remaining};t=60;a={available};w=60")
        );
        let report = permit_pool::Report::from_http(response.status(), response.headers());
        assert_eq!(
            report.delay(),
            (status == 429).then_some(Duration::from_secs(60))
        );
    }
}
