//! Delays and quotas in the forms that servers send.

use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use permit_pool::{Meter, Outcome, Pool, Quota, Report, clock::ManualClock};

const METER: Meter = Meter::new("meter");
const BLANK: Report = Report::new(Outcome::Success);

/// The headers on these lines, of a response sent 1,700,000,000 s after 1970.
fn headers(lines: &str) -> HeaderMap {
    let lines = lines.lines().chain(["date: Tue, 14 Nov 2023 22:13:20 GMT"]);
    let header = |line: &str| {
        let (name, value) = line.split_once(':').unwrap();
        let value = HeaderValue::from_bytes(value.trim().as_bytes()).unwrap();
        (name.trim().parse::<HeaderName>().unwrap(), value)
    };
    lines.map(header).collect()
}

fn report(status: u16, lines: &str) -> (Outcome, Option<u128>) {
    let report = Report::from_http(StatusCode::from_u16(status).unwrap(), &headers(lines));
    (report.outcome(), report.delay().map(|it| it.as_millis()))
}

fn quota(name: &str, lines: &str) -> Report {
    BLANK.quota_from(METER, name, &headers(lines))
}

fn level(remaining: u32, millis: Option<u64>) -> Report {
    let report = BLANK.remaining(METER, remaining);
    millis.map_or(report, |it| {
        report.resets_in(METER, Duration::from_millis(it))
    })
}

/// A quota's name, its headers with `#` for what remains, and the milliseconds to its reset.
#[rustfmt::skip]
const FORMS: &[(&str, &str, Option<u64>)] = &[
    ("requests", "RateLimit-Remaining: #\n RateLimit-Reset: 30", Some(30_000)),
    ("requests", "RateLimit: limit=100, remaining=#, reset=5", Some(5_000)),
    ("requests", "RateLimit: \"default\";r=#;t=30", Some(30_000)),
    ("Daily", "RateLimit: daily;a=#;w=40;c=1;pk=:YQ==:", Some(40_000)),
    ("a, b;r=1", "RateLimit: \"a, b;r=1\";r=#", None),
    ("content-bytes", "RateLimit: up;a=#;w=9\n RateLimit-Policy: \"UP\";q=99;qu=\"content-bytes\"", Some(9_000)),
    ("tokens", "x-ratelimit-remaining-tokens: #\n x-ratelimit-reset-tokens: 6m0s", Some(360_000)),
    ("tokens", "x-ratelimit-remaining-tokens: #\n x-ratelimit-reset-tokens: 1h2m3.5s", Some(3_723_500)),
    ("requests", "x-ratelimit-remaining-requests: #\n x-ratelimit-reset-requests: 12ms", Some(12)),
    ("requests", "x-ratelimit-remaining-requests: #\n x-ratelimit-reset-requests: 7", Some(7_000)),
    ("input-tokens", "anthropic-ratelimit-input-tokens-remaining: #\n anthropic-ratelimit-input-tokens-reset: 2023-11-14T22:14:00Z", Some(40_000)),
    ("priority-input-tokens", "anthropic-priority-input-tokens-remaining: #\n anthropic-priority-input-tokens-reset: 2023-11-14T22:13:21.5Z", Some(1_500)),
    ("requests", "x-ratelimit-remaining: #\n x-ratelimit-reset: 1700000090", Some(90_000)),
    ("search", "x-ratelimit-remaining: #\n x-ratelimit-reset: 1699999999\n x-ratelimit-resource: search", Some(0)),
    ("requests", "RateLimit-Remaining: #\n RateLimit-Reset: 1700000060\n RateLimit-Name: throttle", Some(60_000)),
    ("requests", "RateLimit-Remaining: #\n RateLimit-ResetTime: Tue, 14 Nov 2023 22:14:20 GMT", Some(60_000)),
    ("requests", "X-RateLimit-Remaining: #\n X-RateLimit-Reset: 1700000023.123", Some(23_123)),
    ("requests", "X-RateLimit-Remaining: #\n X-RateLimit-Reset: 1700000065\n X-RateLimit-Reset-After: 64.57", Some(64_570)),
    ("requests", "x-ratelimit-remaining: #.0\n x-ratelimit-reset: 30", Some(30_000)),
    ("requests", "x-rate-limit-remaining: #\n x-rate-limit-reset: 1700000900", Some(900_000)),
    ("app-24hour", "x-app-limit-24hour-remaining: #\n x-app-limit-24hour-reset: 1700086400", Some(86_400_000)),
    ("tenant-reads", "x-ms-ratelimit-remaining-tenant-reads: #", None),
    ("requests", "x-ms-user-quota-remaining: #\n x-ms-user-quota-resets-after: 01:02:03", Some(3_723_000)),
    ("requests", "X-Shopify-Shop-Api-Call-Limit: 0/#", None),
];

#[test]
fn every_form_is_read_into_a_meter() {
    for &(name, lines, reset) in FORMS {
        let with = |remaining| lines.replace('#', remaining);
        assert_eq!(quota(name, &with("12")), level(12, reset), "{lines}");
        let huge = quota(name, &with("99999999999"));
        assert_eq!(huge, level(u32::MAX, reset), "{lines}");
        assert_eq!(quota(name, &with("-1")), BLANK, "{lines}");
        assert_eq!(quota("other", &with("12")), BLANK, "{lines}");
    }
    for (used, left) in [("32/40", 8), ("41/40", 0)] {
        let lines = format!("x-shopify-shop-api-call-limit: {used}");
        assert_eq!(quota("requests", &lines), level(left, None));
    }
}

#[test]
fn a_reset_is_a_delay_only_for_a_refusal_with_nothing_left() {
    for &(_, lines, reset) in FORMS {
        let delay = |status, remaining| report(status, &lines.replace('#', remaining)).1;
        assert_eq!(delay(429, "0"), reset.map(u128::from), "{lines}");
        let others = [(429, "1"), (429, "-1"), (200, "0"), (404, "0")];
        assert_eq!(others.map(|(status, left)| delay(status, left)), [None; 4]);
    }
    let three = "ratelimit: a;r=0;t=5, b;r=1;t=99\n ratelimit: c;r=0;t=7";
    assert_eq!(report(503, three).1, Some(7_000));
}

#[test]
fn a_403_is_an_overload_if_it_is_about_a_quota() {
    let with = |left| format!("x-ratelimit-remaining: {left}\n x-ratelimit-reset: 1700000090");
    assert_eq!(report(403, &with(0)), (Outcome::Overload, Some(90_000)));
    assert_eq!(report(403, &with(4_000)), (Outcome::Failure, None));
    let secondary = with(4_000) + "\n retry-after: 60";
    assert_eq!(report(403, &secondary), (Outcome::Overload, Some(60_000)));
}

#[test]
fn a_stated_delay_wins_over_a_reset_and_milliseconds_over_seconds() {
    let spent = "ratelimit: a;r=0;t=30\n retry-after: 2";
    assert_eq!(report(429, spent).1, Some(2_000));
    for name in ["retry-after-ms", "x-ms-retry-after-ms", "x-amz-retry-after"] {
        let delay = |text| report(429, &format!("{spent}\n {name}: {text}")).1;
        assert_eq!(
            ["1500", "1500.5", "-1"].map(delay),
            [1_500, 1_500, 2_000].map(Some)
        );
    }
}

#[test]
fn a_grpc_status_stands_for_the_http_one() {
    let outcomes = [0, 4, 5, 8, 13, 14].map(|code| report(200, &format!("grpc-status: {code}")).0);
    use Outcome::{Failure, Overload, Success};
    assert_eq!(
        outcomes,
        [Success, Overload, Failure, Overload, Failure, Overload]
    );
    let delay = |text| {
        report(
            200,
            &format!("grpc-status: 8\n grpc-retry-pushback-ms: {text}"),
        )
        .1
    };
    assert_eq!(["250", "-1"].map(delay), [Some(250), None]);
}

#[test]
fn the_tightest_quota_of_a_name_counts() {
    let lines = "ratelimit: second;r=9;t=1, day;r=3;t=500, hour;r=3;t=60, up;r=0\n\
                 ratelimit-policy: up;q=5;qu=\"content-bytes\"";
    assert_eq!(quota("requests", lines), level(3, Some(500_000)));
    assert_eq!(quota("second", lines), level(9, Some(1_000)));
    let named = "ratelimit: requests;r=9, tokens;r=2";
    assert_eq!(quota("requests", named), level(9, None));
    let both = "ratelimit: x;r=0;t=1;a=900;w=2";
    assert_eq!(quota("requests", both), level(900, Some(2_000)));
}

#[test]
fn a_cached_response_tells_of_no_quota() {
    let aged = |age| quota("requests", &format!("ratelimit: x;r=4\n age: {age}"));
    assert_eq!([0, 1].map(aged), [level(4, None), BLANK]);
}

#[test]
fn a_malformed_reset_is_ignored_and_the_count_is_kept() {
    let texts = [
        "",
        "-5",
        "-5s",
        "1e3",
        "soon",
        "1:2",
        "1:2:-3",
        "5s 5",
        "2023-02-30T00:00:00Z",
    ];
    for text in texts {
        let lines = format!("x-ratelimit-remaining: 3\n x-ratelimit-reset: {text}");
        assert_eq!(quota("requests", &lines), level(3, None), "{text}");
    }
}

#[test]
fn no_value_panics_or_holds_a_pool_beyond_its_maximum() {
    const HOUR: Duration = Duration::from_secs(3600);
    let huge = "9".repeat(400);
    let pieces: Vec<_> = "0 1 -1 . - / : ; , = \" s ms h e9 NaN é \t 4294967296 999999999999999 \
                          18446744073709551615 18446744073709551615s1000ms 9999-12-31T23:59:60Z"
        .split(' ')
        .chain([" ", &huge])
        .collect();
    let delays = [
        ("", "retry-after: 1", None),
        ("", "retry-after-ms: 1", None),
    ];
    let forms = [FORMS, &delays].concat();
    let (mut random, mut paused) = (fastrand::Rng::with_seed(1), 0);
    for _ in 0..10_000 {
        let (name, lines, _) = forms[random.usize(..forms.len())];
        let mut lines = lines.replace('#', "0");
        // From somewhere in the last value, to anywhere after that.
        let start = random.usize(lines.rfind(": ").unwrap() + 2..=lines.len());
        let end = random.usize(start..=lines.len());
        let junk =
            String::from_iter((0..random.u8(..4)).map(|_| pieces[random.usize(..pieces.len())]));
        lines.replace_range(start..end, &junk);

        let headers = headers(&lines);
        let report = Report::from_http(StatusCode::TOO_MANY_REQUESTS, &headers);
        let clock = ManualClock::new();
        let pool = Pool::builder(1).clock(clock.clone());
        let pool = pool.meter(METER, Quota::fixed_window(100, HOUR)).build();
        let slot = pool.try_reserve().unwrap();
        slot.finish(report.quota_from(METER, name, &headers))
            .unwrap();
        paused += usize::from(pool.paused_for() == Some(HOUR));
        clock.advance(HOUR);
        assert_eq!(pool.paused_for(), None, "{lines}");
        assert!(pool.try_reserve().is_ok(), "{lines}");
    }
    assert!(paused > 500, "only {paused} delays were huge");
}
