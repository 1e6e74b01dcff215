//! A request that a layer answers itself.

use core::{error::Error, fmt, time::Duration};

use http::{HeaderValue, Response, StatusCode, header::RETRY_AFTER, request::Parts};

use super::{grpc, reason::Reason};
use crate::tower::BoxError;

/// Why a layer answers a request itself, for the `on_rejection` of an
/// [`HttpLayer`](super::HttpLayer::on_rejection) or a [`RateLayer`](super::RateLayer::on_rejection).
///
/// ```
/// use permit_pool::tower::Rejection;
///
/// fn as_json(rejection: Rejection) -> http::Response<String> {
///     let mut response = rejection.response(serde_json::json!({ "error": rejection.to_string() }).to_string());
///     response.headers_mut().insert("content-type", http::HeaderValue::from_static("application/json"));
///     response
/// }
/// ```
pub struct Rejection {
    pub(super) status: StatusCode,
    pub(super) reason: Reason,
    pub(super) is_grpc: bool,
    pub(super) retry_after: Option<Duration>,
    pub(super) cause: Option<BoxError>,
    pub(super) request: Option<Parts>,
}

impl Rejection {
    /// The status that the layer would send, to a client that does not speak gRPC.
    pub fn status(&self) -> StatusCode {
        self.status
    }

    /// Why, in a word for a log or a label.
    ///
    /// | layer | reasons |
    /// |---|---|
    /// | both | `over_rate`, `too_costly`, `too_many_keys` |
    /// | `RateLayer` | `unavailable`, `no_peer` |
    /// | `HttpLayer` | `key_full`, `pool_full`, `paused`, `closed`, `timeout`, `cancelled`, `unknown_meter` |
    ///
    /// Each reason has its status:
    ///
    /// | `reason` | HTTP | gRPC |
    /// |---|---|---|
    /// | `over_rate`, `key_full` | 429 | `RESOURCE_EXHAUSTED` |
    /// | `too_costly` | 429, with no `Retry-After` | `RESOURCE_EXHAUSTED`, with a pushback of -1: do not retry |
    /// | `pool_full`, `too_many_keys` | 503 | `RESOURCE_EXHAUSTED` |
    /// | `paused`, `closed`; `unavailable`, for a limiter's outage | 503 | `UNAVAILABLE` |
    /// | `timeout` | 504 | `DEADLINE_EXCEEDED` |
    /// | `no_peer`, `unknown_meter`; `cancelled`, for a handler that a fleet ended with its lease | 500 | `INTERNAL` |
    ///
    /// Over gRPC, any wait is sent as `grpc-retry-pushback-ms`.
    pub fn reason(&self) -> &'static str {
        self.reason.label()
    }

    /// Whether the request is a gRPC call, whose [`response`](Self::response) takes an empty body.
    pub fn is_grpc(&self) -> bool {
        self.is_grpc
    }

    /// When to try again. `None` if that is unknown, or would not help.
    pub fn retry_after(&self) -> Option<Duration> {
        self.retry_after
    }

    /// The pool's [`PoolError`](crate::PoolError), or the error of a limiter that
    /// [could not decide](super::RateDecision::unavailable), or `NoPeer`. A client that is over its
    /// rate has none.
    pub fn cause(&self) -> Option<&(dyn Error + Send + Sync + 'static)> {
        self.cause.as_deref()
    }

    /// The head of the request, unless the inner service has had it, as after a timeout.
    pub fn request(&self) -> Option<&Parts> {
        self.request.as_ref()
    }

    /// A response with `body`, the [status](Self::status) and any `Retry-After`. For a gRPC call it
    /// has a `grpc-status` and any `grpc-retry-pushback-ms` in their place.
    pub fn response<B>(&self, body: B) -> Response<B> {
        let mut response = Response::new(body);
        if self.is_grpc {
            grpc::refuse(self.reason, self.retry_after, response.headers_mut());
            return response;
        }
        *response.status_mut() = self.status;
        if self.reason == Reason::NoPeer {
            // The body may be empty, and then this is all that the app's author sees.
            let fix = HeaderValue::from_static(self.reason.message());
            response.headers_mut().insert("x-rate-limit-error", fix);
        }
        if let Some(wait) = self.retry_after {
            let seconds = whole_seconds(wait).into();
            response.headers_mut().insert(RETRY_AFTER, seconds);
        }
        response
    }
}

/// Rounded down, a wait would bring the client back too soon.
#[inline]
pub(super) fn whole_seconds(wait: Duration) -> u64 {
    let has_fraction = wait.subsec_nanos() != 0;
    wait.as_secs().saturating_add(has_fraction.into())
}

/// It is fit for a client to read: a limiter's own error, which may name a server, is left out.
impl fmt::Display for Rejection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.cause.as_ref().and_then(|cause| cause.downcast_ref()) {
            Some(error) => <crate::PoolError as fmt::Display>::fmt(error, f),
            None => f.write_str(self.reason.message()),
        }
    }
}

/// It leaves out the request, whose headers may hold secrets.
impl fmt::Debug for Rejection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rejection")
            .field("status", &self.status)
            .field("reason", &self.reason())
            .field("retry_after", &self.retry_after)
            .field("cause", &self.cause)
            .finish_non_exhaustive()
    }
}

/// Marks a layer without `on_rejection`. Its rejections have the body type's default, which is empty.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct EmptyBody;

/// [`EmptyBody`], or the closure that was passed to `on_rejection`, for a service whose responses
/// have bodies of type `B`. Sealed.
#[diagnostic::on_unimplemented(
    message = "this layer cannot make a response with a body of type `{B}`",
    note = "the body must implement `Default`, or `From` the body that the `on_rejection` closure returns"
)]
pub trait Respond<B>: Sealed<B> + Clone {}

impl<B, R: Sealed<B> + Clone> Respond<B> for R {}

pub trait Sealed<B> {
    #[doc(hidden)]
    fn respond(&self, rejection: Rejection) -> Response<B>;
}

impl<B: Default> Sealed<B> for EmptyBody {
    fn respond(&self, rejection: Rejection) -> Response<B> {
        rejection.response(B::default())
    }
}

impl<B: From<T>, T, R: Fn(Rejection) -> Response<T>> Sealed<B> for R {
    fn respond(&self, rejection: Rejection) -> Response<B> {
        self(rejection).map(B::from)
    }
}
