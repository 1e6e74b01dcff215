//! Skipping, dry runs, and what the layers count.

use std::{sync::Arc, time::Duration};

use http::Request;
use permit_pool::{
    KeyedPool, KeyedRateLimiter, PerKey, Pool, Quota,
    clock::ManualClock,
    tower::{HttpLayer, LayerCollector, RateLayer},
};
use prometheus_client::{encoding::prometheus_text, registry::Registry};
use tower::Layer;

use crate::support::{Strict, get, hello, path};

/// The series that are not 0.
fn counts(layers: &LayerCollector) -> Vec<String> {
    let (mut registry, mut page) = (Registry::default(), String::new());
    registry.register_collector(Box::new(layers.clone()));
    prometheus_text::encode(&mut page, &registry).unwrap();
    let series = page
        .lines()
        .filter_map(|it| it.strip_prefix("permit_pool_requests_"));
    series
        .filter(|it| !it.ends_with(" 0"))
        .map(String::from)
        .collect()
}

#[test]
fn a_dry_run_counts_what_the_rate_would_refuse_and_a_skipped_request_is_untouched() {
    for (is_dry_run, has_headers) in [(false, true), (false, false), (true, true)] {
        let layers = LayerCollector::new();
        let limiter = KeyedRateLimiter::new(Quota::per_hour(1), ManualClock::new()).max_keys(1);
        let service = RateLayer::new(limiter, path)
            .skip(|request| request.uri() == "/health")
            .cost(|request: &Request<()>| {
                if request.uri().query().is_some() {
                    2
                } else {
                    1
                }
            })
            .headers(has_headers)
            .dry_run(is_dry_run)
            .metrics(&layers, "r")
            .layer(Strict::default());
        let paths = ["/health", "/health", "/a", "/a", "/a", "/a?dear", "/b"];
        let responses = paths.map(|path| get(&service, path));
        let (family, statuses, untouched) = match is_dry_run {
            true => ("would_refuse", [200; 7], 7),
            false => ("refused", [200, 200, 200, 429, 429, 429, 503], 2),
        };
        assert_eq!(
            responses.each_ref().map(|it| it.status().as_u16()),
            statuses
        );
        assert!(
            responses[..untouched]
                .iter()
                .all(|it| it.headers().is_empty())
        );
        assert_eq!(
            counts(&layers),
            [
                r#"allowed_total{layer="r"} 1"#,
                r#"skipped_total{layer="r"} 2"#,
                &format!(r#"{family}_total{{layer="r",reason="over_rate"}} 2"#),
                &format!(r#"{family}_total{{layer="r",reason="too_costly"}} 1"#),
                &format!(r#"{family}_total{{layer="r",reason="too_many_keys"}} 1"#),
            ]
        );
    }
}

#[test]
fn a_full_key_differs_from_a_full_pool_and_a_skipped_request_is_no_job() {
    let pool = Pool::builder(2).max_queued(0).clock(ManualClock::new());
    let paths: KeyedPool<String, _> = pool.build().keyed(PerKey::new(1).max_queued(0));
    let layers = LayerCollector::new();
    let service = HttpLayer::new(paths.clone())
        .skip(|request| request.uri() == "/health")
        .metrics(&layers, "p")
        .job(|request: &Request<()>, job| job.key(request.uri().path()))
        .on_rejection(|it| it.response(it.reason()))
        .layer(Strict::default());
    let responses = ["/a", "/a", "/a", "/b", "/c", "/health"].map(|path| get(&service, path));
    let statuses = responses.each_ref().map(|it| it.status().as_u16());
    assert_eq!(statuses, [200, 429, 429, 200, 503, 200]);
    assert_eq!(paths.stats().running, 2);
    paths.pool().pause_for(Duration::from_secs(1));
    get(&service, "/c");
    paths.pool().close();
    assert_eq!(
        ["/c", "/health"].map(|path| get(&service, path).status()),
        [503, 200]
    );
    assert_eq!(
        counts(&layers),
        [
            r#"allowed_total{layer="p"} 2"#,
            r#"skipped_total{layer="p"} 2"#,
            r#"refused_total{layer="p",reason="key_full"} 2"#,
            r#"refused_total{layer="p",reason="pool_full"} 1"#,
            r#"refused_total{layer="p",reason="paused"} 1"#,
            r#"refused_total{layer="p",reason="closed"} 1"#,
        ]
    );
}

#[test]
fn what_clients_spent_through_a_layer_outlasts_a_restart_though_no_burst_is_stated() {
    // The tightest is the first quota, the second, or the overall one.
    for [first, second, overall] in [[60, 99, 99], [99, 60, 99], [99, 99, 60]] {
        let [before, after] = [(); 2].map(|()| {
            let limiter = KeyedRateLimiter::new(Quota::per_hour(first), ManualClock::new());
            let limiter = limiter.and_quota(Quota::per_hour(second));
            Arc::new(limiter.overall(Quota::per_hour(overall)))
        });
        let served = |limiter: &Arc<KeyedRateLimiter<String, _>>, requests| {
            let service = RateLayer::new(limiter.clone(), path).layer(hello());
            let statuses = (0..requests).map(|_| get(&service, "/").status());
            statuses.filter(|&status| status == 200).count()
        };
        assert_eq!(served(&before, 50), 50);
        after.restore(before.save(), Duration::ZERO);
        assert_eq!(served(&after, 50), 10);
    }
}
