//! What the rate layer does about a decision.

use alloc::sync::Arc;

use http::{Request, Response, StatusCode};

use super::{RateDecision, headers::Fields};
use crate::tower::{
    Rejection, Respond,
    http::{grpc, options::Options, reason::Reason},
};

#[derive(Clone)]
pub(super) struct Replies<R> {
    pub(super) respond: R,
    pub(super) rules: ReplyRules,
}

#[derive(Clone)]
pub(super) struct ReplyRules {
    pub(super) fields: Fields,
    pub(super) is_dry_run: bool,
    /// `None` until one is set, since a server clones the service for each request.
    pub(super) options: Option<Arc<Options>>,
}

impl ReplyRules {
    pub(super) fn new() -> Self {
        Self {
            fields: Fields {
                standard: true,
                legacy: false,
            },
            is_dry_run: false,
            options: None,
        }
    }

    pub(super) fn options_mut(&mut self) -> &mut Options {
        Arc::make_mut(self.options.get_or_insert_default())
    }

    #[inline]
    pub(super) fn has_headers(&self) -> bool {
        (self.fields.standard || self.fields.legacy) && !self.is_dry_run
    }

    /// Counts a request, and gives the reason to turn it away, if it must be.
    #[inline]
    pub(super) fn enforce(&self, refusal: Option<Reason>) -> Option<Reason> {
        if let Some(options) = &self.options {
            match refusal {
                None => options.count_allowed(),
                Some(reason) if self.is_dry_run => options.count_would_refuse(reason),
                Some(reason) => options.count_refused(reason),
            }
        }
        refusal.filter(|_| !self.is_dry_run)
    }
}

impl<R> Replies<R> {
    #[inline(never)]
    pub(super) fn reject<B, T>(
        &self,
        reason: Reason,
        decision: RateDecision,
        request: Request<B>,
    ) -> Response<T>
    where
        R: Respond<T>,
    {
        let mut response = self.respond.respond(Rejection {
            status: match reason {
                Reason::NoPeer => StatusCode::INTERNAL_SERVER_ERROR,
                Reason::TooManyKeys | Reason::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
                _ => StatusCode::TOO_MANY_REQUESTS,
            },
            reason,
            is_grpc: grpc::is_call(&request),
            retry_after: decision.retry_after,
            cause: decision.cause,
            request: Some(request.into_parts().0),
        });
        if let Some(levels) = decision.levels {
            levels.write(
                self.rules.fields,
                decision.retry_after,
                response.headers_mut(),
            );
        }
        response
    }
}
