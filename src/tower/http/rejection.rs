//! A request that a layer answers itself.

use core::{error::Error, fmt, time::Duration};

use http::{Response, StatusCode, header::RETRY_AFTER, request::Parts};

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
    pub(super) retry_after: Option<Duration>,
    pub(super) cause: Option<BoxError>,
    pub(super) request: Option<Parts>,
}

impl Rejection {
    /// The status that the layer would send.
    pub fn status(&self) -> StatusCode {
        self.status
    }

    /// When to try again. `None` if that is unknown, or would not help.
    pub fn retry_after(&self) -> Option<Duration> {
        self.retry_after
    }

    /// The pool's [`PoolError`](crate::PoolError), or the error of a limiter that
    /// [could not decide](super::RateDecision::unavailable). A client that is over its rate has none.
    pub fn cause(&self) -> Option<&(dyn Error + Send + Sync + 'static)> {
        self.cause.as_deref()
    }

    /// The head of the request, unless the inner service has had it, as after a timeout.
    pub fn request(&self) -> Option<&Parts> {
        self.request.as_ref()
    }

    /// A response with `body`, the [status](Self::status) and any `Retry-After`.
    pub fn response<B>(&self, body: B) -> Response<B> {
        let mut response = Response::new(body);
        *response.status_mut() = self.status;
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
        match self.cause.as_ref().map(|cause| cause.downcast_ref()) {
            Some(Some(error)) => <crate::PoolError as fmt::Display>::fmt(error, f),
            Some(None) => f.write_str("the rate limiter is unavailable"),
            None => f.write_str("over the rate limit"),
        }
    }
}

/// It leaves out the request, whose headers may hold secrets.
impl fmt::Debug for Rejection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rejection")
            .field("status", &self.status)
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
