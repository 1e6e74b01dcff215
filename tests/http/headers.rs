//! Whether a client can obey the rate layer's headers.

use std::time::Duration;

use http::Response;
use permit_pool::{
    KeyedRateLimiter, Meter, Outcome, Quota, Report,
    clock::{Clock, ManualClock},
    tower::RateLayer,
};
use tower::{Layer, ServiceBuilder};

use crate::support::{get, header, hello, path};

const MINUTE: Duration = Duration::from_secs(60);

fn limiter(quota: Quota) -> KeyedRateLimiter<String, ManualClock> {
    KeyedRateLimiter::new(quota, ManualClock::new())
}

fn parameter<B>(response: &Response<B>, name: &str) -> u32 {
    let item = header(response, "ratelimit");
    let value = item.split(';').find_map(|it| it.strip_prefix(name));
    value.unwrap().parse().unwrap()
}

#[test]
fn a_client_that_spreads_what_is_allowed_gets_nine_tenths_and_no_refusal() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut quotas = vec![
        Quota::per_second(1000).burst(1),
        Quota::fixed_window(50, MINUTE),
    ];
    quotas.extend((0..200).map(|_| {
        let period = Duration::from_millis(random.u64(1..100_000));
        Quota::new(random.u32(1..200), period).burst(random.u32(1..4).pow(3))
    }));
    for quota in quotas {
        let clock = ManualClock::new();
        let limiter = KeyedRateLimiter::new(quota, clock.clone());
        let service = RateLayer::new(limiter, path).layer(hello());
        for _ in 0..100 {
            let response = get(&service, "/");
            assert_eq!(response.status(), 200, "{quota:?}");
            let [available, window] =
                ["a=", "w="].map(|name| u64::from(parameter(&response, name)));
            let nanos = (window * 1_000_000_000).div_ceil(available.max(1));
            clock.advance(Duration::from_nanos(nanos));
        }
        let offered = clock.now().div_duration_f64(quota.period()) * f64::from(quota.tokens());
        assert!((99.9..=111.2).contains(&offered), "{offered} of {quota:?}");
    }
}

#[test]
fn stacked_layers_of_one_quota_have_a_name_each() {
    let layer = || RateLayer::new(limiter(Quota::per_second(2)), path);
    let layers = ServiceBuilder::new()
        .layer(layer())
        .layer(layer())
        .layer(layer());
    let response = get(&layers.service(hello()), "/");
    for name in ["ratelimit", "ratelimit-policy"] {
        let list = header(&response, name);
        let names = Vec::from_iter(list.split(", ").map(|it| it.split(';').next().unwrap()));
        assert_eq!(names, [r#""2/1s""#, r#""2/1s-2""#, r#""2/1s-3""#]);
    }
}

#[test]
fn the_x_headers_tell_of_the_quota_with_the_least_left() {
    let layer = |quota| {
        RateLayer::new(limiter(quota), path)
            .headers(false)
            .x_headers(true)
    };
    let (tight, loose) = (Quota::per_minute(2), Quota::per_second(9));
    for [outer, inner] in [[tight, loose], [loose, tight]] {
        let service = layer(outer).layer(layer(inner).layer(hello()));
        let response = get(&service, "/");
        let values = ["limit", "remaining", "reset"]
            .map(|it| header(&response, &format!("x-ratelimit-{it}")));
        assert_eq!(values, ["2", "1", "30"]);
        assert_eq!(response.headers().len(), 3);
    }
}

#[test]
fn our_own_client_reads_either_kind_back() {
    const METER: Meter = Meter::new("meter");
    for is_standard in [true, false] {
        let layer = RateLayer::new(limiter(Quota::fixed_window(2, MINUTE)), path);
        let service = layer
            .headers(is_standard)
            .x_headers(!is_standard)
            .layer(hello());
        let (served, refused) = (
            Report::new(Outcome::Success),
            Report::new(Outcome::Overload),
        );
        for (report, remaining) in [(served, 1), (served, 0), (refused.retry_after(MINUTE), 0)] {
            let (mut head, _) = get(&service, "/").into_parts();
            head.headers.remove("retry-after");
            assert_eq!(
                Report::from_http(head.status, &head.headers).quota_from(
                    METER,
                    "requests",
                    &head.headers
                ),
                report.remaining(METER, remaining).resets_in(METER, MINUTE)
            );
        }
    }
}

#[test]
fn several_quotas_each_have_a_policy_and_a_refusal_tells_of_the_longest_wait() {
    let clock = ManualClock::new();
    let limiter = KeyedRateLimiter::new(Quota::per_second(2), clock.clone());
    let limiter = limiter.and_quota(Quota::fixed_window(4, MINUTE));
    let service = RateLayer::new(limiter, path).x_headers(true).layer(hello());
    for (wait, retry_after, levels, reset) in [
        (
            0,
            "",
            r#""2/1s";r=1;t=1;a=2;w=1, "4/60s";r=3;t=60;a=3;w=60"#,
            "1",
        ),
        (
            0,
            "",
            r#""2/1s";r=0;t=1;a=2;w=1, "4/60s";r=2;t=60;a=2;w=60"#,
            "1",
        ),
        (0, "1", r#""2/1s";r=0;t=1;a=0;w=1"#, "1"),
        (
            1,
            "",
            r#""2/1s";r=1;t=1;a=2;w=1, "4/60s";r=1;t=59;a=1;w=59"#,
            "59",
        ),
        (
            0,
            "",
            r#""2/1s";r=0;t=1;a=2;w=1, "4/60s";r=0;t=59;a=0;w=59"#,
            "59",
        ),
        (0, "59", r#""4/60s";r=0;t=59;a=0;w=59"#, "59"),
    ] {
        clock.advance(Duration::from_secs(wait));
        let response = get(&service, "/");
        let found =
            ["retry-after", "ratelimit", "x-ratelimit-reset"].map(|it| header(&response, it));
        assert_eq!(found, [retry_after, levels, reset]);
        assert_eq!(
            response
                .headers()
                .get_all("ratelimit-policy")
                .iter()
                .count(),
            2
        );
    }
}
