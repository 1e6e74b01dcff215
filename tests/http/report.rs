//! A report from a response's status and headers.

use std::time::{Duration, SystemTime};

use http::{HeaderMap, HeaderValue, StatusCode};
use permit_pool::{Outcome, Pool, Report, clock::ManualClock};

const SENT: &str = "Sun, 06 Nov 1994 08:49:37 GMT";
const LATER: &str = "Sun, 06 Nov 1994 08:51:07 GMT";

fn report(status: u16, headers: &[(&'static str, &[u8])]) -> Report {
    let mut map = HeaderMap::new();
    for &(name, value) in headers {
        map.append(name, HeaderValue::from_bytes(value).unwrap());
    }
    Report::from_http(StatusCode::from_u16(status).unwrap(), &map)
}

fn delay(retry_after: impl AsRef<[u8]>) -> Option<u64> {
    let headers = [
        ("date", SENT.as_bytes()),
        ("retry-after", retry_after.as_ref()),
    ];
    report(429, &headers).delay().map(|delay| delay.as_secs())
}

#[test]
fn the_status_gives_the_outcome() {
    for (outcome, statuses) in [
        (Outcome::Success, &[101, 200, 304, 399][..]),
        (Outcome::Failure, &[400, 404, 500, 502, 999]),
        (Outcome::Overload, &[429, 503, 504, 529]),
    ] {
        for &status in statuses {
            assert_eq!(report(status, &[]), Report::new(outcome), "{status}");
        }
    }
}

#[test]
fn a_delay_is_in_seconds_or_any_of_the_three_forms_of_date() {
    let obsolete = ["Sunday, 06-Nov-94 08:51:07 GMT", "Sun Nov  6 08:51:07 1994"];
    for text in ["90", " 090\t", LATER].into_iter().chain(obsolete) {
        assert_eq!(delay(text), Some(90), "{text}");
    }
    assert_eq!(delay("Sat, 05 Nov 1994 08:49:37 GMT"), Some(0));
}

#[test]
fn seconds_may_have_a_fraction() {
    let cases = [
        ("2.0", 2_000),
        ("0.503", 503),
        ("299.997", 299_997),
        (" .5", 500),
    ];
    for (text, millis) in cases {
        let delay = report(429, &[("retry-after", text.as_bytes())]).delay();
        assert_eq!(delay, Some(Duration::from_millis(millis)), "{text}");
    }
}

#[test]
fn without_a_good_date_header_a_date_counts_from_the_system_time() {
    let deadline = SystemTime::UNIX_EPOCH + Duration::from_secs(253_402_300_799);
    let left = || deadline.duration_since(SystemTime::now()).unwrap();
    let header = ("retry-after", &b"Fri, 31 Dec 9999 23:59:59 GMT"[..]);
    for headers in [&[header][..], &[header, ("date", b"today")]] {
        let (before, delay, after) = (left(), report(503, headers).delay().unwrap(), left());
        assert!((after..=before).contains(&delay));
    }
}

#[test]
fn a_malformed_header_is_ignored() {
    for text in ["", " ", "-1", "+1", "1e3", "5s", "1, 2", "٣", "soon"] {
        assert_eq!(delay(text), None, "{text}");
    }
    for text in [".", "1.2.3", "1,5", "-0.5", "inf", "NaN"] {
        assert_eq!(delay(text), None, "{text}");
    }
    assert_eq!(delay("Thu, 31 Feb 1994 08:49:37 GMT"), None);
}

#[test]
fn the_longest_of_several_counts() {
    let headers = ["5", "soon", "7", "6"].map(|text| ("retry-after", text.as_bytes()));
    assert_eq!(report(403, &headers).delay(), Some(Duration::from_secs(7)));
}

#[test]
fn a_success_holds_nothing_back() {
    for status in [202, 301] {
        assert_eq!(report(status, &[("retry-after", b"5")]).delay(), None);
    }
}

#[test]
fn an_enormous_delay_pauses_a_pool_for_its_maximum() {
    let pool = Pool::builder(1).clock(ManualClock::new()).build();
    let report = report(429, &[("retry-after", &[b'9'; 40])]);
    pool.try_reserve().unwrap().finish(report).unwrap();
    assert_eq!(pool.paused_for(), Some(Duration::from_secs(3600)));
}

#[test]
fn a_damaged_date_is_ignored_or_still_a_date_of_that_day() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..20_000 {
        let mut text = LATER.as_bytes().to_vec();
        // Past the year, so that a date which survives is on the same day.
        let at = random.usize(16..text.len());
        text[at] = random.u8(32..127) | (random.u8(..) & 128);
        assert!(delay(&text).is_none_or(|seconds| seconds < 86_400));
    }
}
