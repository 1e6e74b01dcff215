//! How much of a body will be sent, and how.

use http::{Method, Request, Response, StatusCode, Version, header::CONTENT_LENGTH};
use http_body::Body;

use crate::tower::http::grpc;

/// What a request says about the body of its response.
#[derive(Clone, Copy)]
pub(super) struct Asked {
    kind: Kind,
    is_http1: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Head,
    Connect,
    Grpc,
    Other,
}

impl Asked {
    #[inline]
    pub(super) fn by<B>(request: &Request<B>) -> Self {
        Self {
            kind: match *request.method() {
                Method::HEAD => Kind::Head,
                Method::CONNECT => Kind::Connect,
                Method::POST if grpc::is_call(request) => Kind::Grpc,
                _ => Kind::Other,
            },
            is_http1: request.version() <= Version::HTTP_11,
        }
    }

    #[inline]
    pub(super) fn is_grpc(self) -> bool {
        self.kind == Kind::Grpc
    }

    /// Whether a client can keep the server from asking for the body at all. An HTTP/1 server asks
    /// as it writes the head, and a body of known size mostly ends there.
    #[inline]
    pub(super) fn may_stall_at_head(self, body: &impl Body) -> bool {
        !self.is_http1 || body.size_hint().exact().is_none()
    }

    /// The bytes of body that will be sent, or `u64::MAX` if that is not known.
    #[inline]
    pub(super) fn length_of(self, response: &Response<impl Body>) -> u64 {
        let status = response.status();
        let is_bodiless = match self.kind {
            Kind::Head => true,
            Kind::Connect if status.is_success() => true,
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
