//! How much of a body will be sent.

use http::{Method, Response, StatusCode, header::CONTENT_LENGTH};
use http_body::Body;

/// What a request's method says about the body of its response.
#[derive(Clone, Copy)]
pub(super) enum Asked {
    Head,
    Connect,
    Other,
}

impl Asked {
    #[inline]
    pub(super) fn by(method: &Method) -> Self {
        match *method {
            Method::HEAD => Self::Head,
            Method::CONNECT => Self::Connect,
            _ => Self::Other,
        }
    }

    /// The bytes of body that will be sent, or `u64::MAX` if that is not known.
    #[inline]
    pub(super) fn length_of(self, response: &Response<impl Body>) -> u64 {
        let status = response.status();
        let is_bodiless = match self {
            Self::Head => true,
            Self::Connect if status.is_success() => true,
            _ => matches!(status, StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED),
        };
        if is_bodiless || status.is_informational() || response.body().is_end_stream() {
            return 0;
        }
        let stated = || {
            response
                .headers()
                .get(CONTENT_LENGTH)?
                .to_str()
                .ok()?
                .parse()
                .ok()
        };
        let length = response.body().size_hint().exact();
        length.or_else(stated).unwrap_or(u64::MAX)
    }
}
