//! What an HTTP response says about load.

mod quotas;
mod values;

use core::time::Duration;

use http::{HeaderMap, StatusCode};

use super::{Meter, Outcome, Report};
use values::{lines, milliseconds, seconds_or_date};

type ReadDelay = fn(&str, &HeaderMap) -> Option<Duration>;

/// The headers that state a delay. The first that can be read counts, so the finer ones come first.
const DELAYS: [(&str, ReadDelay); 5] = [
    ("retry-after-ms", milliseconds),
    ("x-ms-retry-after-ms", milliseconds),
    ("x-amz-retry-after", milliseconds),
    ("grpc-retry-pushback-ms", milliseconds),
    ("retry-after", seconds_or_date),
];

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

    /// Reads a `grpc-status`. The overloads are `DEADLINE_EXCEEDED`, `RESOURCE_EXHAUSTED` and
    /// `UNAVAILABLE`.
    fn from_grpc(code: &[u8]) -> Self {
        match code {
            b"0" => Self::Success,
            b"4" | b"8" | b"14" => Self::Overload,
            _ => Self::Failure,
        }
    }
}

impl Report {
    /// Reads a response: the [outcome](Outcome::from_http) from its status, or from its
    /// `grpc-status`, and the [delay](Self::retry_after) from the first of these that it has:
    ///
    /// 1. `retry-after-ms`, `x-ms-retry-after-ms`, `x-amz-retry-after` or `grpc-retry-pushback-ms`;
    /// 2. `Retry-After`, as a date or in seconds, which may have a fraction;
    /// 3. for an overload, the last reset of [the quotas](Self::quota_from) that have nothing left.
    ///
    /// A 403 with a delay or a spent quota is an overload, as GitHub means it. So are the gRPC statuses
    /// 4, 8 and 14. A success has no delay: there `Retry-After` is about one redirect or poll, and not
    /// about load.
    ///
    /// A date counts from the response's own `Date`, so the two clocks need not agree, and without
    /// one from the system's time. A malformed header is ignored, and of several lines the longest counts.
    ///
    /// A job's `report` closure sees only its output. So call this in the job, before the body consumes
    /// the response, and keep the `Report` in your output or your error. A proxy whose limit should
    /// follow its upstream's 429 can give it to the jobs of an `HttpLayer` too.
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
        let mut outcome = match headers.get("grpc-status") {
            Some(code) if status == StatusCode::OK => Outcome::from_grpc(code.as_bytes()),
            _ => Outcome::from_http(status),
        };
        if outcome == Outcome::Success {
            return Self::new(outcome);
        }
        let mut delay = DELAYS.iter().find_map(|(name, read)| {
            let delays = lines(headers, name).filter_map(|text| read(text, headers));
            delays.max()
        });
        let mut spent = quotas::all(headers);
        spent.retain(|quota| quota.remaining == 0);
        if status == StatusCode::FORBIDDEN && (delay.is_some() || !spent.is_empty()) {
            outcome = Outcome::Overload;
        }
        if outcome == Outcome::Overload {
            delay = delay.or(spent.iter().filter_map(|quota| quota.resets_in).max());
        }
        let report = Self::new(outcome);
        delay.map_or(report, |delay| report.retry_after(delay))
    }

    /// Reads what [remains](Self::remaining) of the server's quota `name`, and when it
    /// [resets](Self::resets_in), into `meter`. The name's case does not matter.
    ///
    /// | `name` | reads |
    /// |---|---|
    /// | `requests` | `RateLimit` in every draft; `RateLimit-`, `X-RateLimit-` and `X-Rate-Limit-Remaining`; `x-ms-user-quota-remaining`; `X-Shopify-Shop-Api-Call-Limit` |
    /// | the `*`, such as `requests` or `tokens` | `x-ratelimit-remaining-*`, `anthropic-ratelimit-*-remaining`, `x-ms-ratelimit-remaining-*` |
    /// | `priority-*`; `*-24hour` | `anthropic-priority-*-remaining`; `x-*-limit-24hour-remaining` |
    /// | a policy's name or unit | that item of `RateLimit` |
    /// | a bucket's name, such as `search` | the headers beside an `X-RateLimit-Resource`, `X-RateLimit-Bucket` or `RateLimit-Name` that names it |
    ///
    /// `requests` reads whichever bucket the response is about, so name yours if there are several. On
    /// GitHub that is `core`, or a search's small quota is read into the same meter.
    ///
    /// A success has no delay, so this is the way to stop before the first refusal. Make the meter a
    /// [fixed window](crate::Quota::fixed_window) of the server's largest quota, even if the server
    /// refills steadily: no other kind waits for the reset that a response names.
    ///
    /// These are the headers of GitHub, GitLab, OpenAI, Anthropic, Discord, Reddit, X, Shopify and
    /// Azure. They are tested against the vendors' published formats, and not against their live
    /// servers.
    ///
    /// A reset may be seconds from now or from 1970, `6m0s`, `00:06:00`, an HTTP date, or RFC 3339 in
    /// UTC. Of several quotas, the one with the least left counts. The report stays as it is if the
    /// count is missing, malformed or negative, or if the response has an `Age` in a cache.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// use permit_pool::{Meter, Outcome, Report};
    ///
    /// const REQUESTS: Meter = Meter::new("requests");
    /// let response = http::Response::builder().header("ratelimit", "hourly;a=12;w=60").body(())?;
    /// let (status, headers) = (response.status(), response.headers());
    /// assert_eq!(
    ///     Report::from_http(status, headers).quota_from(REQUESTS, "requests", headers),
    ///     Report::new(Outcome::Success).remaining(REQUESTS, 12).resets_in(REQUESTS, Duration::from_secs(60)),
    /// );
    /// # Ok::<(), http::Error>(())
    /// ```
    pub fn quota_from(self, meter: Meter, name: &str, headers: &HeaderMap) -> Self {
        let Some(quota) = quotas::find(headers, name) else {
            return self;
        };
        let report = self.remaining(meter, quota.remaining);
        let resets_in = |wait| report.resets_in(meter, wait);
        quota.resets_in.map_or(report, resets_in)
    }
}
