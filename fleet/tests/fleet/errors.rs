use std::time::Duration;

use permit_pool::{Meter, Quota};
use permit_pool_fleet::{Fleet, FleetBuilder, FleetError, FleetRateLimiter, LinkState};
use test_servers::{Proxy, Server};

use crate::support::{join, pool, soon, until};

/// The messages of a fleet and of a limiter.
async fn errors(url: &str) -> [String; 2] {
    let fleet = Fleet::builder("a", url)
        .limit(1)
        .join(&pool())
        .await
        .unwrap_err();
    let limiter = FleetRateLimiter::new("a", url, Quota::per_second(1))
        .await
        .unwrap_err();
    [fleet, limiter].map(|error| error.to_string())
}

async fn assert_errors(url: &str, start: &str) {
    for error in errors(url).await {
        assert!(
            error.starts_with(start) && !error.contains("secret"),
            "{error}"
        );
    }
}

#[tokio::test]
async fn a_bad_url_says_so_and_keeps_its_password_to_itself() {
    for url in [
        "",
        "127.0.0.1:1",
        "http://:secret@127.0.0.1",
        "redis://:secret@127.0.0.1:port",
    ] {
        assert_errors(url, "bad server URL").await;
    }
}

#[tokio::test]
async fn a_url_may_have_white_space_round_it_and_a_password() {
    let server = Server::start_with(&["--requirepass", "right"]);
    let with = |password| server.url().replace("//", &format!("//:{password}@"));
    join(Fleet::builder("a", format!(" {}\r\n", with("right")))).await;
    assert_errors(&with("secret"), "the server refused").await;
    assert_errors(&server.url(), "the server refused").await;
}

#[tokio::test]
async fn a_server_that_is_down_is_unavailable() {
    let mut server = Server::start();
    let proxy = Proxy::new(&server);
    server.stop();
    assert_errors(&proxy.url(), "the server is unavailable").await;
}

#[tokio::test]
async fn a_refused_command_says_so() {
    for denied in ["-evalsha", "-eval", "-time", "-@write"] {
        let server = Server::start();
        server.run::<()>(&["ACL", "SETUSER", "default", denied]);
        assert_errors(&server.url(), "the server refused a command").await;
    }
}

#[tokio::test]
async fn a_server_that_cannot_take_writes_is_unavailable() {
    let server = Server::start_with(&["--min-replicas-to-write", "1"]);
    assert_errors(&server.url(), "the server is unavailable").await;
}

#[tokio::test]
async fn a_later_refusal_shows_in_the_status_and_passes() {
    let server = Server::start();
    let (pool, fleet) = join(Fleet::builder("a", server.url()).limit(1)).await;
    server.run::<()>(&["ACL", "SETUSER", "default", "-evalsha"]);
    let job = tokio::spawn(pool.spawn_limited(async {}));
    let is_refused = || {
        matches!(
            fleet.status().link,
            LinkState::Down(FleetError::CommandRefused { .. })
        )
    };
    until("the refusal shows", is_refused).await;
    server.run::<()>(&["ACL", "SETUSER", "default", "+evalsha"]);
    soon(job).await.unwrap().unwrap();
}

#[tokio::test]
#[ignore = "needs Redis 6 in $FLEET_OLD_SERVER, as .ci/fleet provides"]
async fn a_server_that_is_too_old_says_so() {
    let program = std::env::var_os("FLEET_OLD_SERVER").expect("FLEET_OLD_SERVER is not set");
    let server = Server::try_start(program.into(), &[]).unwrap();
    assert_errors(&server.url(), "the server is too old").await;
}

#[tokio::test]
async fn a_setting_out_of_range_is_named_and_leaves_the_pool_free() {
    let (server, pool) = (Server::start(), pool());
    let builder = || Fleet::builder("a", server.url());
    let meter = |builder: FleetBuilder, name| builder.meter(Meter::new(name), Quota::per_second(1));
    let cases = [
        (
            builder().limit(0),
            "a fleet's limit must be from 1 to 4294967295, but is 0",
        ),
        (
            builder().lease(Duration::ZERO),
            "a fleet's lease must be from 100ms to 3600s, but is 0ns",
        ),
        (
            builder().poll(Duration::from_secs(61)),
            "a fleet's poll must be from 10ms to 60s, but is 61s",
        ),
        (
            builder().fallback(0, None),
            "a fallback's limit must be from 1 to 4294967295, but is 0",
        ),
        (
            ["a", "b", "c", "d", "e"].into_iter().fold(builder(), meter),
            "the number of a fleet's meters must be from 0 to 4, but is 5",
        ),
        (
            builder().rate(Quota::per_hour(1).burst(90_000)),
            "a shared quota must refill its burst within 10 years, but 1 in 3600s with a burst of 90000 does not",
        ),
    ];
    for (builder, message) in cases {
        assert_eq!(builder.join(&pool).await.unwrap_err().to_string(), message);
    }
    assert_eq!(soon(pool.spawn_limited(async { 1 })).await, Ok(1));

    let _first = builder().join(&pool).await.unwrap();
    assert!(matches!(
        builder().join(&pool).await,
        Err(FleetError::AlreadyJoined)
    ));
}

#[tokio::test]
async fn a_limiter_refuses_a_cost_above_the_burst_and_a_quota_that_starts_empty() {
    let (server, quota) = (Server::start(), Quota::per_second(1).burst(5));
    let limiter = FleetRateLimiter::new("a", server.url(), quota)
        .await
        .unwrap();
    let error = limiter.try_acquire("a", 6).await.unwrap_err();
    assert_eq!(
        error.to_string(),
        "a cost of 6 exceeds the quota's burst of 5"
    );
    let empty = FleetRateLimiter::new("a", server.url(), quota.starting_empty()).await;
    assert!(matches!(empty, Err(FleetError::InvalidSetting { .. })));
}
