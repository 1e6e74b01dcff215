//! What is in the server is stored data. `format-1.json` was written by version 0.1.0 and `format-2.json`
//! by 0.2.0, and they must stay as they are. Their times are in 2096, so to the scripts the clock has stepped back and none has passed.

use std::time::Instant;

use permit_pool::{PerKey, Quota};
use permit_pool_fleet::{Admin, CheckError, Fleet, FleetBuilder, FleetRateLimiter};
use test_servers::Server;

use crate::support::{HOUR, TOKENS, join, join_keyed, millis, pool, soon};

const FORMAT_1: &str = include_str!("format-1.json");
const FORMAT_2: &str = include_str!("format-2.json");
/// One key of a keyed pool, in format 1, as 0.2.0 wrote it.
const KEY: &str = include_str!("format-key.json");

/// Each entry is a command, in which a word that starts with `0x` is binary.
fn server_with(fixture: &str) -> Server {
    let server = Server::start();
    let commands: Vec<Vec<String>> = serde_json::from_str(fixture).unwrap();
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
    let server = server_with(FORMAT_1);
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
    let server = server_with(FORMAT_1);
    let limiter = limiter(&server).await;
    limiter.try_acquire("10.0.0.7", 2).await.unwrap();
    assert!(matches!(
        limiter.try_acquire("10.0.0.7", 1).await,
        Err(CheckError::TooSoon { .. })
    ));
}

#[tokio::test]
async fn a_newer_format_is_refused_by_name_and_left_alone() {
    let server = server_with(FORMAT_1);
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

#[tokio::test]
async fn the_first_format_can_be_read_and_given_a_fixed_window_with_what_was_spent() {
    let server = server_with(FORMAT_1);
    let admin = Admin::new("stored", server.url()).unwrap();
    let held = admin
        .read()
        .await
        .unwrap()
        .members
        .into_iter()
        .map(|it| it.held);
    assert_eq!(Vec::from_iter(held), [1, 2]);
    admin
        .set_meter(TOKENS, Quota::fixed_window(10, HOUR))
        .await
        .unwrap();
    assert_eq!(admin.read().await.unwrap().buckets[0].available, 4);

    let limiter = FleetRateLimiter::new("stored", server.url(), Quota::fixed_window(5, HOUR));
    let limiter = limiter.await.unwrap().timeout(millis(5000));
    limiter.try_acquire("10.0.0.7", 2).await.unwrap();
    limiter.try_acquire("10.0.0.7", 1).await.unwrap_err();
}

/// A fleet with a limit of 3 and a rate spent one of 5, and had its limit changed to 2. Then a visitor
/// came, who has spent 6 of a window of 10 that resets in half an hour, and has a lease of 1 s.
#[tokio::test]
async fn the_second_format_is_opened_with_its_windows_and_what_it_had_put_aside() {
    let server = server_with(FORMAT_2);
    let admin = Admin::new("stored", server.url()).unwrap();
    let fleet = admin.read().await.unwrap();
    let (bucket, member) = (&fleet.buckets[0], &fleet.members[0]);
    let minutes = bucket.resets_in.unwrap().as_secs().div_ceil(60);
    assert_eq!(
        (bucket.available, minutes, &*member.label),
        (4, 30, "visitor")
    );

    // The first write sets the fleet's time going.
    admin.end_delay().await.unwrap();
    tokio::time::sleep(millis(1100)).await;
    let builder = Fleet::builder("stored", server.url()).limit(3);
    let (_pool, fleet) = join(builder.rate(Quota::per_hour(1).burst(5))).await;
    assert_eq!(
        (fleet.status().limit, fleet.available(None)),
        (Some(2), Some(4))
    );

    let limiter = FleetRateLimiter::new("stored", server.url(), Quota::fixed_window(5, HOUR));
    let limiter = limiter.await.unwrap().timeout(millis(5000));
    limiter.try_acquire("10.0.0.7", 2).await.unwrap();
    let refusal = limiter.try_acquire("10.0.0.7", 1).await;
    assert!(
        matches!(refusal, Err(CheckError::TooSoon { retry_after, .. }) if retry_after > HOUR - millis(60_000))
    );
}

/// A member with a lease of 1 s has given the key a limit of 1, holds that slot, and has spent 6 of 10.
#[tokio::test]
async fn a_stored_key_is_opened_with_its_member_its_settings_and_its_tokens() {
    let server = server_with(KEY);
    let opened = Instant::now();
    let per_key = PerKey::new(5).meter(TOKENS, Quota::per_hour(1).burst(10));
    let (tenants, _) = join_keyed(Fleet::builder("stored", server.url()).per_key(per_key)).await;
    let job = |cost| tenants.job().key("a b").cost(TOKENS, cost);
    drop(soon(job(4).reserve()).await.unwrap());
    assert!(opened.elapsed() >= millis(700));
    job(1)
        .queue_timeout(millis(300))
        .reserve()
        .await
        .unwrap_err();
}
