//! gRPC, whose result is a `grpc-status` under HTTP's 200.

use core::time::Duration;

use http::{HeaderMap, HeaderValue, Method, Request, header::CONTENT_TYPE};

use super::reason::Reason;
use crate::policy::Outcome;

const MEDIA_TYPE: &str = "application/grpc";

/// gRPC-Web is not, as its trailers are in the body.
#[inline]
pub(super) fn is_call<B>(request: &Request<B>) -> bool {
    request.method() == Method::POST && has_media_type(request.headers())
}

fn has_media_type(headers: &HeaderMap) -> bool {
    let value = headers.get(CONTENT_TYPE).map(HeaderValue::as_bytes);
    let rest = value.and_then(|value| value.strip_prefix(MEDIA_TYPE.as_bytes()));
    matches!(rest, Some([] | [b'+' | b';', ..]))
}

/// What the `grpc-status` of a head or of trailers, if they have one, tells a server's pool.
///
/// As with a 4xx, a code that a client can bring about has no outcome. `RESOURCE_EXHAUSTED` is
/// one: it is the app's own 429, or a message that is too large.
pub(super) fn outcome_in(fields: &HeaderMap) -> Option<Option<Outcome>> {
    let code = fields.get("grpc-status")?.to_str().ok();
    Some(match code.and_then(|code| code.parse::<u8>().ok()) {
        Some(0) => Some(Outcome::Success),
        // DEADLINE_EXCEEDED and UNAVAILABLE.
        Some(4 | 14) => Some(Outcome::Overload),
        Some(1 | 3 | 5..=12 | 16) => None,
        // UNKNOWN, INTERNAL, DATA_LOSS, and what is no code.
        _ => Some(Outcome::Failure),
    })
}

/// Makes `headers` those of a call that fails before any message.
pub(super) fn refuse(reason: Reason, retry_after: Option<Duration>, headers: &mut HeaderMap) {
    const DEADLINE_EXCEEDED: u16 = 4;
    const RESOURCE_EXHAUSTED: u16 = 8;
    const INTERNAL: u16 = 13;
    const UNAVAILABLE: u16 = 14;
    let code = match reason {
        Reason::Timeout => DEADLINE_EXCEEDED,
        Reason::NoPeer | Reason::Cancelled | Reason::UnknownMeter => INTERNAL,
        Reason::Unavailable | Reason::Paused | Reason::Closed => UNAVAILABLE,
        _ => RESOURCE_EXHAUSTED,
    };
    headers.insert(CONTENT_TYPE, HeaderValue::from_static(MEDIA_TYPE));
    headers.insert("grpc-status", code.into());
    headers.insert("grpc-message", HeaderValue::from_static(reason.message()));
    let millis = |wait: Duration| i32::try_from(wait.as_nanos().div_ceil(1_000_000));
    let pushback = match retry_after {
        Some(wait) => millis(wait).unwrap_or(i32::MAX),
        // A negative one means not to retry.
        None if reason == Reason::TooCostly => -1,
        None => return,
    };
    headers.insert("grpc-retry-pushback-ms", pushback.into());
}
