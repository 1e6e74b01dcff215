//! What is in the server is stored data. `format-1.json` was written by version 0.1.0, and must stay
//! as it is. Its times are in 2096, so to the scripts the clock has stepped back and none has passed.

use std::time::Instant;

use permit_pool::Quota;
use permit_pool_fleet::{CheckError, Fleet, FleetBuilder, FleetRateLimiter};
use test_servers::Server;

use crate::support::{TOKENS, join, millis, pool, soon};

/// Each entry is a command, in which a word that starts with `0x` is binary.
fn server_with_fixture() -> Server {
    let server = Server::start();
    let commands: Vec<Vec<String>> = serde_json::from_str(include_str!("format-1.json")).unwrap();
    for words in commands {
        let mut command = redis::Cmd::new();
        for word in words {
            command.arg(
                word.strip_prefix("0x")
                    .map_or(word.clone().into(), |bytes| hex::decode(bytes).unwrap()),
            );
        }
        command.exec(&mut server.connection()).unwrap();
    }
    server
}

fn builder(server: &Server) -> FleetBuilder {
    Fleet::builder("stored", server.url())
        .limit(3)
        .meter(TOKENS, Quota::per_minute(1).burst(10))
}

async fn limiter(server: &Server) -> FleetRateLimiter {
    let limiter =
        FleetRateLimiter::new("stored", server.url(), Quota::per_minute(1).burst(5)).await;
    limiter.unwrap().timeout(millis(5000))
}

/// Two members, with leases of 1 s, run three jobs that cost 2 each. One waits for more slots.
#[tokio::test]
async fn a_stored_fleet_is_opened_with_its_members_and_tokens() {
    let server = server_with_fixture();
    let opened = Instant::now();
    let (pool, fleet) = join(builder(&server)).await;
    let status = fleet.status();
    assert_eq!(
        (status.members, status.held, fleet.available(TOKENS)),
        (3, 3, Some(4))
    );
    soon(pool.job().cost(TOKENS, 4).spawn_limited(async {}))
        .await
        .unwrap();
    assert!(opened.elapsed() >= millis(700));
    assert_eq!(
        (fleet.status().members, fleet.available(TOKENS)),
        (1, Some(0))
    );
}

#[tokio::test]
async fn a_stored_bucket_is_opened_with_its_tokens() {
    let server = server_with_fixture();
    let limiter = limiter(&server).await;
    limiter.try_acquire("10.0.0.7", 2).await.unwrap();
    assert!(matches!(
        limiter.try_acquire("10.0.0.7", 1).await,
        Err(CheckError::TooSoon { .. })
    ));
}

#[tokio::test]
async fn a_newer_format_is_refused_by_name_and_left_alone() {
    let server = server_with_fixture();
    let (hash, bucket) = ("permit-pool:{fleet:stored}", "permit-pool:{rate:stored:a}");
    server.run::<()>(&["HSET", hash, "format", "3", "state", "anything"]);
    server.run::<()>(&["SET", bucket, "3 anything"]);
    let message = |key| {
        format!(
            "{key} is stored in format 3, and this version of permit-pool-fleet reads only formats 1 and 2"
        )
    };

    assert_eq!(
        builder(&server)
            .join(&pool())
            .await
            .unwrap_err()
            .to_string(),
        message(hash)
    );
    let limiter = limiter(&server).await.fail_open(true);
    assert_eq!(
        limiter.try_acquire("a", 1).await.unwrap_err().to_string(),
        message(bucket)
    );
    assert_eq!(server.run::<String>(&["HGET", hash, "state"]), "anything");
    assert_eq!(server.run::<String>(&["GET", bucket]), "3 anything");
}
