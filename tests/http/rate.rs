//! The rate layer, over a local limiter and over one that answers later.

use std::{
    io,
    pin::{Pin, pin},
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::FutureExt;
use http::Request;
use permit_pool::{
    KeyedRateLimiter, Quota,
    clock::ManualClock,
    tower::{Checked, RateCheck, RateDecision, RateLayer},
};
use tokio::sync::oneshot;
use tower::{Layer, Service, ServiceBuilder, ServiceExt};

use crate::support::{Strict, answer, get, header, hello, path, request};

fn limiter(quota: Quota) -> KeyedRateLimiter<String, ManualClock> {
    KeyedRateLimiter::new(quota, ManualClock::new())
}

#[test]
fn headers_count_down_and_retry_after_is_rounded_up_and_enough() {
    let clock = ManualClock::new();
    // A token each 2.4 seconds.
    let limiter = KeyedRateLimiter::new(Quota::per_minute(25).burst(2), clock.clone());
    let service = RateLayer::new(limiter, path).layer(hello());
    for (wait_ms, expected, level) in [
        (0, (200, None), "r=1;t=3;a=2;w=5"),
        (0, (200, None), "r=0;t=3;a=2;w=5"),
        (400, (429, Some(2)), "r=0;t=2;a=0;w=2"),
        (1999, (429, Some(1)), "r=0;t=1;a=0;w=1"),
        (1, (200, None), "r=0;t=3;a=2;w=5"),
        (4000, (200, None), "r=0;t=1;a=2;w=5"),
    ] {
        clock.advance(Duration::from_millis(wait_ms));
        let response = get(&service, "/a");
        assert_eq!(answer(&response), expected);
        assert_eq!(response.body().is_empty(), expected.0 == 429);
        assert_eq!(
            header(&response, "ratelimit"),
            format!("\"25/60s\";{level}")
        );
        assert_eq!(
            header(&response, "ratelimit-policy"),
            "\"25/60s\";q=25;w=60"
        );
    }
    assert_eq!(get(&service, "/b").status(), 200);
}

#[test]
fn with_no_stated_burst_a_client_may_spend_the_periods_tokens_at_once() {
    let (hourly, ample) = (Quota::per_hour(300), Quota::per_hour(1).burst(1000));
    for (quota, served) in [(hourly, [6, 294]), (hourly.burst(1), [1, 0])] {
        for has_headers in [true, false] {
            let own = limiter(ample);
            own.set_key_quota("/a".to_owned(), quota);
            for limiter in [limiter(quota), own, limiter(ample).overall(quota)] {
                let layer = RateLayer::new(limiter, path).headers(has_headers);
                let service = layer.layer(hello());
                let send = |count| (0..count).filter(|_| get(&service, "/a").status() == 200);
                assert_eq!([6, 400].map(|count| send(count).count()), served);
            }
        }
    }
}

#[test]
fn a_limiter_behind_a_layer_reads_and_changes_the_bucket_that_requests_meet() {
    let limiter = Arc::new(limiter(Quota::per_hour(300)));
    let service = RateLayer::new(limiter.clone(), path).layer(hello());
    let level = || header(&get(&service, "/a"), "ratelimit");
    assert_eq!(level(), "\"300/3600s\";r=299;t=12;a=299;w=3588");
    assert_eq!(limiter.available("/a"), 299);
    limiter.set_key_quota("/a".to_owned(), Quota::per_hour(3600));
    assert_eq!(level(), "\"3600/3600s\";r=3598;t=1;a=3598;w=3598");
    limiter.remove_key_quota("/a");
    assert_eq!(level(), "\"300/3600s\";r=297;t=12;a=297;w=3564");
    limiter.set_key_quota("/a".to_owned(), Quota::per_hour(300).burst(5));
    assert_eq!(level(), "\"300/3600s\";r=1;t=12;a=1;w=12");
}

#[test]
fn a_request_pays_its_cost_and_one_above_the_burst_is_not_asked_back() {
    let service = RateLayer::new(limiter(Quota::per_second(1).burst(5)), |_: &_| {
        String::new()
    })
    .cost(|request: &Request<()>| path(request)[1..].parse().unwrap())
    .layer(hello());
    for (cost, expected, level) in [
        ("/0", (200, None), "r=5;t=0;a=5;w=5"),
        ("/6", (429, None), "r=5;t=0;a=5;w=5"),
        ("/3", (200, None), "r=2;t=1;a=2;w=2"),
        ("/5", (429, Some(3)), "r=2;t=3;a=2;w=3"),
        ("/2", (200, None), "r=0;t=1;a=1;w=1"),
    ] {
        let response = get(&service, cost);
        assert_eq!(answer(&response), expected, "{cost}");
        assert_eq!(header(&response, "ratelimit"), format!("\"1/1s\";{level}"));
    }
}

#[test]
fn a_policy_is_in_whole_seconds_whatever_the_quota() {
    let most = "999999999999999";
    let fastest = format!("\"{most}/1s\";q={most};w=1");
    for (tokens, period, policy) in [
        (5, Duration::from_millis(100), "\"50/1s\";q=50;w=1"),
        (4, Duration::from_millis(1500), "\"5/2s\";q=5;w=2"),
        (9, Duration::MAX, "\"9\";q=9"),
        (u32::MAX, Duration::from_nanos(1), &fastest),
    ] {
        let service = RateLayer::new(limiter(Quota::new(tokens, period)), path).layer(hello());
        assert_eq!(header(&get(&service, "/"), "ratelimit-policy"), policy);
    }
}

#[test]
fn a_quota_that_never_refills_names_no_time() {
    let service = RateLayer::new(limiter(Quota::new(1, Duration::MAX)), path).layer(hello());
    for status in [200, 429] {
        let response = get(&service, "/");
        assert_eq!(answer(&response), (status, None));
        assert_eq!(header(&response, "ratelimit"), "\"1\";r=0;a=0");
    }
}

#[test]
fn own_quotas_debts_and_the_overall_quota_show() {
    let limiter = Arc::new(limiter(Quota::per_second(1)).overall(Quota::per_minute(1).burst(5)));
    let service = RateLayer::new(limiter.clone(), path).layer(hello());
    let level = |path| header(&get(&service, path), "ratelimit");
    limiter.set_key_quota("/gold".to_owned(), Quota::per_second(10).burst(10));
    limiter.charge("/debtor", 4).unwrap();
    assert_eq!(level("/debtor"), "\"1/1s\";r=0;t=4;a=0;w=4");
    assert_eq!(level("/gold"), "\"10/1s\";r=9;t=1;a=10;w=1");
    assert_eq!(level("/gold"), "\"10/1s\";r=0;t=60;a=0;w=60");
}

#[test]
fn a_new_key_at_the_cap_gets_503() {
    let service = RateLayer::new(limiter(Quota::per_minute(1)).max_keys(1), path).layer(hello());
    let answers = ["/a", "/b", "/a"].map(|path| answer(&get(&service, path)));
    assert_eq!(answers, [(200, None), (503, Some(60)), (429, Some(60))]);
}

#[test]
fn a_probe_that_costs_nothing_is_served_at_the_cap_and_stores_no_key() {
    for has_headers in [true, false] {
        let limiter = Arc::new(limiter(Quota::per_minute(1)).max_keys(1));
        let layer = RateLayer::new(limiter.clone(), path).headers(has_headers);
        let layer = layer.cost(|it: &Request<()>| (it.uri() != "/probe").into());
        let service = layer.layer(hello());
        let statuses = ["/a", "/b", "/probe"].map(|path| get(&service, path).status().as_u16());
        assert_eq!((statuses, limiter.stored_keys()), ([200, 503, 200], 1));
    }
}

#[test]
fn stacked_layers_each_add_their_policy() {
    let service = ServiceBuilder::new()
        .layer(RateLayer::new(limiter(Quota::per_hour(9).burst(9)), path))
        .layer(RateLayer::new(limiter(Quota::per_second(2)), path))
        .service(hello());
    let levels = header(&get(&service, "/"), "ratelimit");
    assert_eq!(
        levels,
        "\"2/1s\";r=1;t=1;a=2;w=1, \"9/3600s\";r=8;t=400;a=8;w=3200"
    );
}

#[test]
fn the_user_words_a_rejection_and_may_hide_the_headers() {
    for (has_headers, count) in [(true, 2), (false, 0)] {
        let service = RateLayer::new(limiter(Quota::per_second(1)), path)
            .headers(has_headers)
            .on_rejection(|it| it.response(format!("{}: {it}", it.request().unwrap().uri)))
            .layer(hello());
        assert_eq!(get(&service, "/a").headers().len(), count);
        let refused = get(&service, "/a");
        assert_eq!(answer(&refused), (429, Some(1)));
        assert_eq!(refused.headers().len(), count + 1);
        assert_eq!(refused.body(), "/a: over the rate limit");
    }
}

#[test]
fn a_local_check_allocates_nothing() {
    let limiter = KeyedRateLimiter::new(Quota::per_second(1).burst(9), ManualClock::new());
    let inner = tower::service_fn(async |_| Ok(http::Response::new(())));
    let service = RateLayer::new(limiter, |_: &_| 7)
        .headers(false)
        .layer(inner);
    get(&service, "/");
    let call = || service.clone().call(Request::new(())).now_or_never();
    let measured =
        allocation_counter::measure(|| assert_eq!(call().unwrap().unwrap().status(), 200));
    assert_eq!(measured.count_total, 0);
}

/// Answers each check when the test does.
#[derive(Default)]
struct Remote(Mutex<Vec<oneshot::Sender<RateDecision>>>);

impl RateCheck<String> for Remote {
    type Future = Pin<Box<dyn Future<Output = RateDecision> + Send>>;

    fn check_rate(&self, _: String, _: u32) -> Checked<Self::Future> {
        let (sender, receiver) = oneshot::channel();
        self.0.lock().unwrap().push(sender);
        Checked::Later(Box::pin(receiver.map(Result::unwrap)))
    }
}

#[test]
fn a_remote_limiters_outage_differs_from_its_refusal() {
    let remote = Arc::new(Remote::default());
    let service = RateLayer::new(remote.clone(), path)
        .on_rejection(|it| {
            it.response(format!(
                "{it} {:?}",
                it.cause().map(|cause| cause.to_string())
            ))
        })
        .layer(Strict::default());
    let (quota, wait) = (Quota::per_second(3), Duration::from_secs(7));
    let allowed = RateDecision::allowed().bucket(quota, 2, wait);
    let refused = RateDecision::refused().retry_after(wait);
    let down = RateDecision::unavailable(io::Error::other("down"));
    for (decision, expected, level, body) in [
        (allowed, (200, None), "\"3/1s\";r=2;t=7;a=2;w=7", "hello"),
        (refused, (429, Some(7)), "", "over the rate limit None"),
        (
            down,
            (503, None),
            "",
            "the rate limiter is unavailable Some(\"down\")",
        ),
    ] {
        let mut response = pin!(service.clone().oneshot(request("/")));
        assert!(response.as_mut().now_or_never().is_none());
        remote
            .0
            .lock()
            .unwrap()
            .pop()
            .unwrap()
            .send(decision)
            .unwrap();
        let response = response.now_or_never().unwrap().unwrap();
        assert_eq!((answer(&response), &**response.body()), (expected, body));
        assert_eq!(header(&response, "ratelimit"), level);
    }
}
