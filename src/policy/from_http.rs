//! What an HTTP response says about load.

use core::time::Duration;
use std::time::SystemTime;

use http::{
    HeaderMap, HeaderValue, StatusCode,
    header::{DATE, RETRY_AFTER},
};

use super::{Outcome, Report};

impl Outcome {
    /// Reads a status: 429, 503, 504 and 529 are overloads, any other from 400 up is a failure, and
    /// the rest are successes.
    ///
    /// ```
    /// use http::StatusCode;
    /// use permit_pool::Outcome;
    ///
    /// assert_eq!(Outcome::from_http(StatusCode::NOT_MODIFIED), Outcome::Success);
    /// assert_eq!(Outcome::from_http(StatusCode::NOT_FOUND), Outcome::Failure);
    /// assert_eq!(Outcome::from_http(StatusCode::GATEWAY_TIMEOUT), Outcome::Overload);
    /// ```
    #[inline]
    pub const fn from_http(status: StatusCode) -> Self {
        match status.as_u16() {
            ..400 => Self::Success,
            429 | 503 | 504 | 529 => Self::Overload,
            _ => Self::Failure,
        }
    }
}

impl Report {
    /// Reads a response: the [outcome](Outcome::from_http) from its status, and the
    /// [delay](Self::retry_after) from its `Retry-After`, as a date or in seconds, which may have a
    /// fraction.
    ///
    /// A date counts from the response's own `Date`, so the two clocks need not agree, and without
    /// one from the system's time. A malformed header is ignored, and of several the longest counts.
    /// A success has no delay: there `Retry-After` is about one redirect or poll, and not about load.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// use permit_pool::{Outcome, Report};
    ///
    /// let response = http::Response::builder().status(429).header("retry-after", "30").body(())?;
    /// let report = Report::from_http(response.status(), response.headers());
    /// assert_eq!((report.outcome(), report.delay()), (Outcome::Overload, Some(Duration::from_secs(30))));
    /// # Ok::<(), http::Error>(())
    /// ```
    pub fn from_http(status: StatusCode, headers: &HeaderMap) -> Self {
        let report = Self::new(Outcome::from_http(status));
        if report.outcome() == Outcome::Success {
            return report;
        }
        let values = headers.get_all(RETRY_AFTER).into_iter();
        let delays = values.filter_map(|value| seconds(value).or_else(|| until(value, headers)));
        delays
            .max()
            .map_or(report, |delay| report.retry_after(delay))
    }
}

/// RFC 9110 allows only whole seconds, but servers send fractions too.
fn seconds(value: &HeaderValue) -> Option<Duration> {
    let text = value.to_str().ok()?.trim();
    // `parse` alone would take signs, exponents and "inf".
    let is_decimal = text.chars().all(|c| c.is_ascii_digit() || c == '.');
    let seconds = text.parse().ok().filter(|_| is_decimal)?;
    Some(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
}

fn until(value: &HeaderValue, headers: &HeaderMap) -> Option<Duration> {
    let deadline = date(value)?;
    let sent = headers.get(DATE).and_then(date).or_else(system_time)?;
    Some(deadline.duration_since(sent).unwrap_or_default())
}

fn date(value: &HeaderValue) -> Option<SystemTime> {
    httpdate::parse_http_date(value.to_str().ok()?).ok()
}

/// `SystemTime::now` panics in a browser.
fn system_time() -> Option<SystemTime> {
    (!cfg!(all(target_family = "wasm", target_os = "unknown"))).then(SystemTime::now)
}
