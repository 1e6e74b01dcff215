//! Which host a request and a reply count for.

use permit_pool::{Meter, PerKey, PoolError, Quota};
use permit_pool_reqwest::{Host, Refused};

use crate::{server::*, *};

const REQUESTS: Meter = Meter::new("requests");

#[test]
fn every_spelling_of_a_host_is_the_same_host() {
    for (expected, spellings) in [
        (
            "a.example",
            &[
                "A.Example",
                " a.example. ",
                "a.example:443",
                "HTTPS://me:pw@a.example:80/x",
                "a.example/?to=http://b.example",
            ][..],
        ),
        ("a.example:8080", &["https://A.example.:8080"]),
        ("xn--bcher-kva.example", &["Bücher.example"]),
        ("192.0.2.1", &["0xc0.0.2.1", "192.0.2.1."]),
        ("[2001:db8::1]:81", &["[2001:DB8:0::0001]:81"]),
    ] {
        for text in spellings {
            assert_eq!(
                text.parse::<Host>().unwrap().to_string(),
                expected,
                "{text}"
            );
        }
    }
    let errors = ["", "a.example:99999"].map(|text| text.parse::<Host>().unwrap_err().to_string());
    assert_eq!(errors, ["empty host", "invalid port number"]);
}

#[tokio::test]
async fn a_delay_holds_back_its_host_alone_from_when_the_head_arrives() {
    let busy = Server::start(|_| reply(429, &[("retry-after", "600")], endless())).await;
    let other = Server::start(|_| reply(200, &[], ())).await;
    let limits = limits(PerKey::new(4));
    let _unread = soon(get(&limits, &busy).send()).await.unwrap();
    let stats = limits.hosts().key_stats(&busy.host());
    assert_eq!(
        (busy.requests(), stats.running, stats.paused_for.is_some()),
        (1, 1, true)
    );
    assert_eq!(
        soon(get(&limits, &other).send()).await.unwrap().status(),
        200
    );

    let impatient = limits.job(|job, _| job.queue_timeout(Duration::ZERO));
    let error = get(&impatient, &busy).send().await.unwrap_err();
    let refused = Refused::of(&error).unwrap();
    assert_eq!(
        (&refused.host, refused.cause),
        (&busy.host(), PoolError::QueueTimeout)
    );
}

#[tokio::test]
async fn what_remains_of_a_quota_counts_when_the_head_arrives() {
    let server = Server::start(|_| reply(200, &[("x-ratelimit-remaining", "7")], endless())).await;
    let hourly = Quota::fixed_window(100, Duration::from_secs(3600));
    let limits = limits(PerKey::new(4).meter(REQUESTS, hourly)).quota_from(REQUESTS, "requests");
    let _unread = get(&limits, &server).send().await.unwrap();
    assert_eq!(
        limits.hosts().key_stats(&server.host()).meter(REQUESTS),
        Some(7)
    );
}

#[tokio::test]
async fn a_delay_after_a_redirect_goes_to_the_host_that_asked_for_it() {
    let target = Server::start(|_| reply(429, &[("retry-after", "999999")], "busy")).await;
    let location = target.url.to_string();
    let first = Server::start(move |_| reply(302, &[("location", &location)], ())).await;
    let limits = limits(PerKey::new(1));
    assert_eq!(
        get(&limits, &first).send().await.unwrap().url(),
        &target.url
    );
    let paused_for = |server: &Server| limits.hosts().key_stats(&server.host()).paused_for;
    assert_eq!(paused_for(&first), None);
    assert!(paused_for(&target).unwrap() <= Duration::from_secs(3600));
}
