//! No error holds a password, whatever the server replies.

use std::{
    io::{self, Read, Write},
    net::TcpListener,
    thread,
};

use permit_pool::Quota;
use permit_pool_fleet::{Client, Fleet, FleetError, FleetRateLimiter, LinkState};
use redis::cluster::ClusterClient;
use test_servers::{Proxy, Server};

use crate::support::{join, pool, until};

const NO_HELLO: [&str; 3] = ["--rename-command", "HELLO", ""];

fn with_password(url: &str, password: &str) -> String {
    url.replace("//", &format!("//:{password}@"))
}

fn of_cluster(url: &str, protocol: u8) -> Client {
    let client = ClusterClient::new([format!("{url}?protocol={protocol}")]);
    client.unwrap().into()
}

/// A fleet and a limiter both fail with `cause`, and show no part of a password.
async fn assert_hidden(client: impl Into<Client>, cause: &str) {
    let client = client.into();
    let builder = Fleet::builder("a", client.clone()).limit(1);
    assert!(!format!("{builder:?}").contains("secret"));
    let fleet = builder.join(&pool()).await.unwrap_err();
    let limiter = FleetRateLimiter::new("a", client, Quota::per_second(1)).await;
    for error in [fleet, limiter.unwrap_err()] {
        let shown = format!("{error} {error:?}");
        assert!(
            !shown.contains("secret") && shown.contains(cause),
            "{shown}"
        );
    }
}

#[tokio::test]
async fn a_server_with_no_hello_or_auth_repeats_their_arguments() {
    let no_auth = ["--rename-command", "AUTH", ""];
    let server = Server::start_with(&[NO_HELLO, no_auth].concat());
    // The server cuts a long one short, so a search for the whole of it would find nothing.
    for password in ["secret", &"secret".repeat(50), "a%27%0D%0Asecret"] {
        let url = with_password(&server.url(), password);
        for client in [Client::from(&url), of_cluster(&url, 3), of_cluster(&url, 2)] {
            assert_hidden(client, "does not know HELLO or AUTH").await;
        }
    }
}

/// The URL of a server that greets each of two connections with `reply`.
fn mock(reply: &'static str) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("redis://:secret@{}", listener.local_addr().unwrap());
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten().take(2) {
            let _ = stream.read(&mut [0; 1024]);
            let _ = stream.write_all(reply.repeat(3).as_bytes());
            let _ = io::copy(&mut stream, &mut io::sink());
        }
    });
    url
}

#[tokio::test]
async fn a_proxy_may_repeat_it_in_any_words() {
    for reply in ["-ERR secret is wrong\r\n", "-secret\r\n"] {
        assert_hidden(mock(reply), "could repeat the password").await;
        assert_hidden(of_cluster(&mock(reply), 3), "could repeat the password").await;
    }
}

#[tokio::test]
async fn the_usual_causes_are_still_named() {
    let locked = Server::start_with(&["--requirepass", "secret"]);
    let url = |password| with_password(&locked.url(), password);
    assert_hidden(url("secret2"), "the password is wrong").await;
    assert_hidden(of_cluster(&url("secret2"), 2), "the password is wrong").await;
    assert_hidden(locked.url(), "needs a password").await;
    assert_hidden(url("secret") + "/99", "no database").await;
    assert_hidden(of_cluster(&url("secret"), 3), "not a cluster").await;
}

#[tokio::test]
async fn a_mistyped_url_is_not_quoted() {
    let url = format!("{}?protocol=3?pass=secret", Server::start().url());
    assert_hidden(url, "Invalid protocol version").await;
}

#[tokio::test]
async fn a_status_does_not_show_it_after_a_failover() {
    let mut first = Server::start_with(&["--requirepass", "secret"]);
    let (second, proxy) = (Server::start_with(&NO_HELLO), Proxy::new(&first));
    let url = with_password(&proxy.url(), "secret");
    let (pool, fleet) = join(Fleet::builder("a", url).limit(1)).await;
    proxy.redirect(&second);
    first.stop();
    tokio::spawn(pool.spawn_limited(async {}));
    until("the refusal shows", || {
        let status = fleet.status();
        assert!(!format!("{fleet:?} {status:?}").contains("secret"));
        matches!(
            status.link,
            LinkState::Down(FleetError::CommandRefused { .. })
        )
    })
    .await;
}
