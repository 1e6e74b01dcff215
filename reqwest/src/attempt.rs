//! What a reply means for its host, and whether the request is sent again.

use std::time::Duration;

use http::Extensions;
use permit_pool::{Outcome, Report, Verdict};
use reqwest::{Request, Response};
use reqwest_middleware::{Error, Result};

/// No request is retried after a longer delay. Its caller is better served by the refusal.
const MAX_RETRY_DELAY: Duration = Duration::from_secs(60);

/// One sending of a request, as far as the head of its response.
pub(crate) struct Attempt {
    pub(crate) result: Result<Response>,
    /// As later middleware left them.
    pub(crate) extensions: Extensions,
    /// For the host that was asked.
    pub(crate) report: Report,
    pub(crate) verdict: Verdict,
}

pub(crate) fn is_safe_to_repeat(request: &Request) -> bool {
    let key = request.headers().get("idempotency-key");
    let has_stream = request.body().is_some_and(|body| body.as_bytes().is_none());
    (request.method().is_idempotent() || key.is_some_and(|key| !key.is_empty())) && !has_stream
}

/// `report` is what was read from `response`.
pub(crate) fn verdict_on(response: &Response, report: &Report) -> Verdict {
    let may_pass = report.outcome() == Outcome::Overload
        || matches!(response.status().as_u16(), 408 | 500 | 502);
    match report.delay() {
        _ if !may_pass => Verdict::Stop,
        Some(delay) if delay > MAX_RETRY_DELAY => Verdict::Stop,
        // The delay holds back the host that answered. After a redirect, the retry asks another.
        Some(delay) if !delay.is_zero() => Verdict::After(delay),
        _ => Verdict::Backoff,
    }
}

pub(crate) fn read_error(error: &Error) -> (Outcome, Verdict) {
    if error.is_timeout() {
        (Outcome::Overload, Verdict::Backoff)
    } else if error.is_request() {
        (Outcome::Failure, Verdict::Backoff)
    } else {
        (Outcome::Failure, Verdict::Stop)
    }
}
