//! How long a response holds its slot, and what it keeps.

use std::{cell::Cell, time::Duration};

use futures_util::{FutureExt, future::join_all};
use permit_pool::PerKey;
use tokio::time::sleep;

use crate::{server::*, *};

#[tokio::test]
async fn a_client_that_retries_and_reads_slowly_has_only_its_limit_of_responses_open() {
    let server = &Server::start(|number| match number {
        ..8 => reply(503, &[], "busy"),
        _ => reply(200, &[], large()),
    })
    .await;
    let retry = Retry::new(Backoff::exponential(Duration::ZERO)).attempts(9);
    let limits = &limits(PerKey::new(4)).retry(retry);
    let (open, peak) = (&Cell::new(0), &Cell::new(0));
    let read = async || {
        let mut response = get(limits, server).send().await.unwrap();
        open.set(open.get() + 1);
        peak.set(peak.get().max(open.get()));
        while peak.get() < 4 {
            sleep(Duration::from_millis(1)).await;
        }
        let mut length = 0;
        while length < LARGE {
            sleep(Duration::from_millis(1)).await;
            length += response.chunk().await.unwrap().unwrap().len();
        }
        open.set(open.get() - 1);
    };
    soon(join_all((0..20).map(|_| read()))).await;
    assert_eq!((peak.get(), server.requests()), (4, 28));
    let stats = limits.hosts().stats();
    assert_eq!(
        (stats.succeeded, stats.overloaded, stats.retries),
        (20, 8, 8)
    );
    assert_eq!((stats.completed, stats.running), (20, 0));
}

#[tokio::test]
async fn a_response_is_as_it_would_be_without_the_middleware() {
    let server = Server::start(|_| reply(201, &[("x-name", "value")], "a body")).await;
    let response = get(&limits(PerKey::new(1)), &server).send().await.unwrap();
    assert_eq!(
        (response.url(), response.status().as_u16()),
        (&server.url, 201)
    );
    assert_eq!(response.headers()["x-name"], "value");
    assert_eq!(response.content_length(), Some(6));
    assert_eq!(
        response.remote_addr().map(|peer| peer.port()),
        server.url.port()
    );
    assert_eq!(response.text().await.unwrap(), "a body");
}

#[tokio::test]
async fn the_slot_is_free_as_soon_as_the_body_is_dropped_or_if_it_is_empty() {
    let server = Server::start(|number| match number {
        0 => reply(200, &[], endless()),
        _ => reply(204, &[], ()),
    })
    .await;
    let limits = limits(PerKey::new(1));
    let response = get(&limits, &server).send().await.unwrap();
    assert_eq!(limits.hosts().key_stats(&server.host()).running, 1);
    drop(response);
    assert_eq!(limits.hosts().stats().running, 0);
    let _empty = get(&limits, &server).send().await.unwrap();
    let stats = limits.hosts().stats();
    assert_eq!((stats.running, stats.succeeded), (0, 2));
}

#[tokio::test]
async fn a_body_that_fails_frees_its_slot_and_keeps_its_error() {
    let server = Server::start(|_| reply(200, &[], endless())).await;
    let limits = limits(PerKey::new(1));
    let hour = Duration::from_secs(3600);
    let mut response = get(&limits, &server).timeout(hour).send().await.unwrap();
    response.chunk().await.unwrap();
    tokio::time::pause();
    tokio::time::advance(hour).await;
    assert!(response.chunk().await.unwrap_err().is_timeout());
    let stats = limits.hosts().stats();
    assert_eq!(
        (stats.running, stats.succeeded, stats.overloaded),
        (0, 0, 1)
    );
}

#[tokio::test]
async fn small_responses_can_all_be_awaited_before_any_is_read() {
    let server = Server::start(|_| reply(200, &[], "x".repeat(100_000))).await;
    let limits = limits(PerKey::new(2));
    for response in soon(join_all((0..5).map(|_| get(&limits, &server).send()))).await {
        let response = response.unwrap();
        assert_eq!(response.content_length(), Some(100_000));
        assert_eq!(response.text().await.unwrap(), "x".repeat(100_000));
    }
}

#[tokio::test]
async fn a_large_response_that_is_left_unread_loses_its_slot_and_none_of_its_body() {
    let server = Server::start(|_| reply(200, &[], large())).await;
    let limits = limits(PerKey::new(1)).stall_timeout(Duration::from_millis(600));
    let first = get(&limits, &server).send().await.unwrap();
    let _second = soon(get(&limits, &server).send()).await.unwrap();
    assert_eq!(first.content_length(), Some(LARGE as u64));
    assert_eq!(first.bytes().await.unwrap().len(), LARGE);
}

#[tokio::test]
async fn a_reader_that_waits_for_the_server_is_not_stalled_until_it_gives_up() {
    let server = Server::start(|_| reply(200, &[], endless())).await;
    let limits = limits(PerKey::new(1));
    let mut response = get(&limits, &server).send().await.unwrap();
    response.chunk().await.unwrap();
    tokio::time::pause();
    let waited = tokio::time::timeout(Duration::from_secs(300), response.chunk()).await;
    assert!(waited.is_err() && response.chunk().now_or_never().is_none());
    sleep(Duration::from_secs(59)).await;
    assert_eq!(limits.hosts().stats().running, 1);
    sleep(Duration::from_secs(2)).await;
    assert_eq!(limits.hosts().stats().running, 0);
}
