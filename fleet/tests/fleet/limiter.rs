use std::time::{Duration, Instant};

use axum::{Router, body::Body, extract::Request};
use futures_util::future::join_all;
use permit_pool::{Quota, tower::RateLayer};
use permit_pool_fleet::{CheckError, FleetError, FleetRateLimiter};
use test_servers::{Proxy, Server};
use tower::ServiceExt;

use crate::support::{LEEWAY, millis};

async fn limiter(url: String, burst: u32) -> FleetRateLimiter {
    let quota = Quota::per_minute(1).burst(burst);
    FleetRateLimiter::new("clients", url, quota)
        .await
        .unwrap()
        .timeout(millis(5000))
}

fn is_too_soon(result: Result<(), CheckError>) -> bool {
    matches!(result, Err(CheckError::TooSoon { .. }))
}

#[tokio::test]
async fn exactly_the_burst_passes_across_servers() {
    let server = Server::start();
    let limiters = join_all([(); 3].map(|()| limiter(server.url(), 6))).await;
    let results = join_all((0..30).map(|index| limiters[index % 3].try_acquire("a", 1))).await;
    let (passed, refused): (Vec<_>, Vec<_>) = results.into_iter().partition(Result::is_ok);
    assert_eq!(passed.len(), 6);
    assert!(refused.into_iter().all(is_too_soon));
    limiters[0].try_acquire("b", 6).await.unwrap();
}

#[tokio::test]
async fn a_check_is_one_round_trip_and_none_while_the_client_must_wait() {
    let server = Server::start();
    let limiter = limiter(server.url(), 3).await;
    let before = server.script_calls();
    limiter.try_acquire("a", 2).await.unwrap();
    for cost in [2, 2, 3, 2] {
        assert!(is_too_soon(limiter.clone().try_acquire("a", cost).await));
    }
    assert_eq!(server.script_calls() - before, 2);
    limiter.try_acquire("a", 1).await.unwrap();
    assert_eq!(server.script_calls() - before, 3);

    let forgetful = limiter.max_remembered(0);
    for _ in 0..2 {
        assert!(is_too_soon(forgetful.try_acquire("a", 1).await));
    }
    assert_eq!(server.script_calls() - before, 5);
}

#[test]
fn a_client_that_waits_as_told_passes_on_smol() {
    let server = Server::start();
    smol::block_on(async {
        let limiter = FleetRateLimiter::new("clients", server.url(), Quota::per_second(1)).await;
        let limiter = limiter.unwrap().timeout(millis(5000));
        limiter.try_acquire("a", 1).await.unwrap();
        limiter.try_acquire("a", 1).await.unwrap_err();
        let Err(CheckError::TooSoon { retry_after, .. }) = limiter.try_acquire("a", 1).await else {
            panic!("it was not refused");
        };
        smol::Timer::after(retry_after).await;
        limiter.try_acquire("a", 1).await.unwrap();
    });
}

#[tokio::test]
async fn while_everything_is_dropped_each_check_is_an_outage_within_its_timeout() {
    let server = Server::start();
    let proxy = Proxy::new(&server);
    let closed = limiter(proxy.url(), 2).await.timeout(millis(100));
    let open = closed.clone().fail_open(true);
    proxy.drop_everything(true);
    let cut = Instant::now();
    while cut.elapsed() < millis(3000) {
        let sent = Instant::now();
        let result = closed.try_acquire("a", 1).await;
        assert!(
            matches!(
                result,
                Err(CheckError::Failed(FleetError::Unavailable { .. }))
            ),
            "{result:?}"
        );
        assert!(sent.elapsed() <= millis(100) + LEEWAY);
        open.try_acquire("a", 1).await.unwrap();
        tokio::time::sleep(millis(10)).await;
    }

    proxy.drop_everything(false);
    while closed.try_acquire("b", 0).await.is_err() {
        assert!(
            cut.elapsed() < Duration::from_secs(10),
            "it did not reconnect"
        );
        tokio::time::sleep(millis(10)).await;
    }
    closed
        .timeout(millis(5000))
        .try_acquire("a", 2)
        .await
        .unwrap();
}

#[tokio::test]
async fn a_check_whose_reply_is_lost_is_sent_again_and_counted_once() {
    let server = Server::start();
    let proxy = Proxy::new(&server);
    let limiter = limiter(proxy.url(), 2).await;
    let before = server.script_calls();
    for _ in 0..2 {
        proxy.drop_next_reply();
        limiter.try_acquire("a", 1).await.unwrap();
    }
    assert_eq!(server.script_calls() - before, 4);
    assert!(is_too_soon(limiter.try_acquire("a", 1).await));
}

#[tokio::test]
async fn a_restart_between_checks_is_no_outage() {
    let mut server = Server::start();
    let limiter = limiter(server.url(), 1).await;
    server.restart();
    limiter.try_acquire("a", 1).await.unwrap();
}

#[tokio::test]
async fn attempts_to_reconnect_back_off() {
    let server = Server::start_with(&["--maxclients", "10"]);
    let proxy = Proxy::new(&server);
    let limiter = limiter(proxy.url(), 1).await;
    let mut admin = server.connection();
    redis::cmd("CONFIG")
        .arg(&["SET", "maxclients", "1"])
        .exec(&mut admin)
        .unwrap();
    proxy.cut();
    let (cut, mut checks) = (Instant::now(), 0);
    while cut.elapsed() < millis(1000) || checks < 100 {
        let result = limiter.try_acquire("a", 1).await;
        assert!(
            matches!(
                result,
                Err(CheckError::Failed(FleetError::Unavailable { .. }))
            ),
            "{result:?}"
        );
        checks += 1;
        tokio::task::yield_now().await;
    }
    let info: redis::InfoDict = redis::cmd("INFO").query(&mut admin).unwrap();
    let attempts: u32 = info.get("rejected_connections").unwrap();
    assert!((2..40).contains(&attempts), "{attempts}");
}

#[tokio::test]
async fn the_rate_layer_tells_a_refusal_from_an_outage() {
    let mut server = Server::start();
    let proxy = Proxy::new(&server);
    let client = |request: &Request| request.uri().path().to_owned();
    let layer = RateLayer::new(limiter(proxy.url(), 2).await, client);
    let app = Router::new().fallback("hello").layer(layer);
    let get = async |path| {
        let request = Request::get(path).body(Body::empty()).unwrap();
        app.clone().oneshot(request).await.unwrap()
    };

    assert_eq!(
        get("/a").await.headers()["ratelimit"],
        r#""1/60s";r=1;t=60;a=1;w=60"#
    );
    assert_eq!(get("/a").await.status(), 200);
    let refused = get("/a").await;
    assert_eq!(refused.status(), 429);
    let wait: u32 = refused.headers()["retry-after"]
        .to_str()
        .unwrap()
        .parse()
        .unwrap();
    assert!((50..=60).contains(&wait));

    server.stop();
    assert_eq!(get("/a").await.status(), 429);
    assert_eq!(get("/b").await.status(), 503);
}

#[tokio::test]
async fn with_no_stated_burst_a_dear_check_passes_and_leaves_a_debt() {
    let server = Server::start();
    let limiter = FleetRateLimiter::new("clients", server.url(), Quota::per_hour(90_000));
    let limiter = limiter.await.unwrap().timeout(millis(5000));
    limiter.try_acquire("a", 1500).await.unwrap();
    for cost in [1500, 1] {
        let refusal = limiter.try_acquire("a", cost).await;
        let Err(CheckError::TooSoon { retry_after, .. }) = refusal else {
            panic!("{refusal:?}");
        };
        assert!((50..=60).contains(&retry_after.as_secs()));
    }
    assert!(matches!(
        limiter.try_acquire("b", 90_001).await,
        Err(CheckError::TooCostly { burst: 90_000, .. })
    ));
}

#[tokio::test]
async fn with_no_stated_burst_the_rate_layer_serves_requests_that_come_together() {
    let (server, hourly) = (Server::start(), Quota::per_hour(300));
    for (name, quota, served, left) in [("a", hourly, 6, 293), ("b", hourly.burst(1), 1, 0)] {
        let limiter = FleetRateLimiter::new(name, server.url(), quota);
        let limiter = limiter.await.unwrap().timeout(millis(5000));
        let layer = RateLayer::new(limiter, |_: &Request| "client");
        let app = Router::new().fallback("hello").layer(layer);
        let get = async || {
            app.clone()
                .oneshot(Request::new(Body::empty()))
                .await
                .unwrap()
        };
        let replies = join_all((0..6).map(|_| get())).await;
        assert_eq!(
            replies.iter().filter(|it| it.status() == 200).count(),
            served
        );
        let level = get().await.headers()["ratelimit"].clone();
        assert!(
            level.to_str().unwrap().contains(&format!(";r={left};")),
            "{level:?}"
        );
    }
}

#[tokio::test]
async fn on_a_full_server_stored_keys_are_still_counted_on_the_same_connection() {
    let server = Server::start();
    let limiter = limiter(server.url(), 2)
        .await
        .max_remembered(0)
        .fail_open(true);
    limiter.try_acquire("spent", 2).await.unwrap();
    limiter.try_acquire("half", 1).await.unwrap();
    server.run::<()>(&["CONFIG", "SET", "maxmemory", "1"]);
    let connections = || server.info::<u32>("total_connections_received").unwrap();
    let before = connections();
    for key in 0..20 {
        limiter.try_acquire(key.to_string(), 1).await.unwrap();
        assert!(is_too_soon(limiter.try_acquire("spent", 1).await));
    }
    limiter.try_acquire("half", 1).await.unwrap();
    assert!(is_too_soon(limiter.try_acquire("half", 1).await));
    // The one more is that of `info`.
    assert_eq!(connections(), before + 1);
}

#[tokio::test]
async fn the_rate_layer_tells_when_a_fixed_window_resets() {
    let (server, quota) = (Server::start(), Quota::fixed_window(2, millis(3_600_000)));
    let limiter = FleetRateLimiter::new("a", server.url(), quota)
        .await
        .unwrap();
    let layer = RateLayer::new(limiter.timeout(millis(5000)), |_: &Request| "client");
    let app = Router::new().fallback("hello").layer(layer);
    let get = async || {
        app.clone()
            .oneshot(Request::new(Body::empty()))
            .await
            .unwrap()
    };
    let level = get().await.headers()["ratelimit"].clone();
    assert!(
        level.to_str().unwrap().contains(";r=1;t=3600;"),
        "{level:?}"
    );
    assert_eq!(get().await.status(), 200);
    for refused in [get().await, get().await] {
        let wait = refused.headers()["retry-after"].to_str().unwrap();
        assert!((3570..=3600).contains(&wait.parse().unwrap()), "{wait}");
    }
}
