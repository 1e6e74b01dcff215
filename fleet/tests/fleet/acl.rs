//! The ACL that the manual recommends, taken from the manual.

use std::{fs, path::Path};

use permit_pool::{Outcome, PerKey, Quota, Report};
use permit_pool_fleet::{Admin, CheckError, Client, Fleet, FleetRateLimiter, LinkState};
use redis::{Value, cluster::ClusterClient};
use test_servers::{Server, cluster};

use crate::support::{TOKENS, join, join_keyed, millis, soon, until};

fn rules() -> Vec<&'static str> {
    let mut manual = include_str!("../../../docs/fleet-operations.md").lines();
    let line = manual.find(|line| line.contains("~permit-pool:*"));
    line.unwrap().split(' ').collect()
}

/// Gives the rules to a user who could do anything before, and returns that user's URL.
fn restricted_url(server: &Server) -> String {
    let user = ["ACL", "SETUSER", "worker"];
    server.run::<()>(&[&user[..], &["on", ">password", "+@all"]].concat());
    server.run::<()>(&[&user[..], &rules()].concat());
    server.url().replace("//", "//worker:password@")
}

async fn make_every_call(client: Client) {
    let quota = Quota::per_second(100).burst(10);
    let builder = Fleet::builder("a", client.clone()).limit(1).rate(quota);
    let builder = builder.meter(TOKENS, quota);
    let ((a, first), (b, second)) = (join(builder.clone()).await, join(builder).await);
    assert!(matches!(
        first.status().link,
        LinkState::Up { notices: true, .. }
    ));

    let slot = soon(a.reserve()).await.unwrap();
    let waiter = tokio::spawn(b.spawn_limited(async {}));
    until("the other member waits", || first.status().wanted > 1).await;
    let report = Report::new(Outcome::Overload).cost(TOKENS, 15);
    slot.finish(report.retry_after(millis(20))).unwrap();
    soon(waiter).await.unwrap().unwrap();

    first.set_limit(2).await.unwrap();
    first.set_rate(quota.burst(5)).await.unwrap();
    first.set_meter(TOKENS, quota.burst(5)).await.unwrap();
    assert_eq!(soon(b.map(0..3, |_| async {})).await, [Ok(()); 3]);
    let admin = Admin::new("a", client.clone()).unwrap();
    admin.set_limit(3).await.unwrap();
    admin.end_delay().await.unwrap();
    assert_eq!(admin.read().await.unwrap().members.len(), 2);
    soon(first.leave()).await;
    soon(second.leave()).await;

    let builder = Fleet::builder("keyed", client.clone()).per_key(PerKey::new(1).rate(quota));
    let (tenants, fleet) = join_keyed(builder).await;
    tenants.pause_key_for("acme", millis(20)).unwrap();
    drop(soon(tenants.job().key("acme").reserve()).await.unwrap());
    soon(fleet.leave()).await;

    let limiter = FleetRateLimiter::new("a", client, Quota::per_hour(1).burst(1)).await;
    let limiter = limiter.unwrap().timeout(millis(5000));
    for key in ["a", "b", "c", "d", "e", "f"] {
        limiter.try_acquire(key, 1).await.unwrap();
        let again = limiter.try_acquire(key, 1).await;
        assert!(matches!(again, Err(CheckError::TooSoon { .. })));
    }
}

fn assert_nothing_was_denied(server: &Server) {
    assert_eq!(server.run::<Vec<Value>>(&["ACL", "LOG"]), []);
}

fn assert_harm_is_refused(url: &str) {
    let mut connection = redis::Client::open(url).unwrap().get_connection().unwrap();
    let allowed = [
        "FLUSHALL",
        "FLUSHDB",
        "KEYS *",
        "CLIENT KILL TYPE pubsub",
        "CLIENT LIST",
        "CLIENT PAUSE 1",
        "SCAN 0",
        "RANDOMKEY",
        "FUNCTION FLUSH",
        "SCRIPT FLUSH",
        "CONFIG GET requirepass",
        "DEL another",
        "EVAL return(redis.call('FLUSHALL')) 0",
    ]
    .into_iter()
    .filter(|command| {
        let words = Vec::from_iter(command.split(' '));
        let reply = redis::cmd(words[0]).arg(&words[1..]).exec(&mut connection);
        !reply.is_err_and(|error| {
            error.code() == Some("NOPERM") || error.to_string().contains("script")
        })
    });
    assert_eq!(Vec::from_iter(allowed), [""; 0]);
}

#[tokio::test]
async fn on_one_server_it_allows_our_calls_and_no_harm() {
    let server = Server::start();
    let url = restricted_url(&server);
    make_every_call(format!("{url}/1").into()).await;
    assert_nothing_was_denied(&server);
    assert_harm_is_refused(&url);
}

#[tokio::test]
async fn on_a_cluster_it_allows_our_calls_and_no_harm() {
    let nodes = cluster();
    let urls = nodes.each_ref().map(restricted_url);
    let client = ClusterClient::new([format!("{}?protocol=3", urls[0])]);
    make_every_call(client.unwrap().into()).await;
    nodes.iter().for_each(assert_nothing_was_denied);
    urls.iter().for_each(|url| assert_harm_is_refused(url));
}

fn scripts_in(path: &Path) -> String {
    match fs::read_dir(path) {
        Ok(files) => files
            .map(|file| scripts_in(&file.unwrap().path()))
            .collect(),
        Err(_) => fs::read_to_string(path).unwrap(),
    }
}

/// Some run only after a crash or a loss of data, which the tests above do not reach.
#[test]
fn it_names_every_command_of_the_scripts() {
    let scripts = scripts_in(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src/lua"));
    let calls = Vec::from_iter(scripts.split("call('").skip(1));
    assert!(!calls.is_empty());
    for call in calls {
        let rule = format!("+{}", call.split('\'').next().unwrap().to_lowercase());
        assert!(
            rules().contains(&&*rule),
            "docs/fleet-operations.md lacks {rule}"
        );
    }
}
