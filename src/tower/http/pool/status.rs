//! What a reply's status tells the pool, and how a pool's refusal is put to a client.

use alloc::boxed::Box;
use core::time::Duration;

use http::{StatusCode, request::Parts};

use crate::{
    policy::Outcome,
    pool::{Denial, PoolError},
    tower::{Rejection, http::reason::Reason},
};

/// When no clock can tell how long a refusal holds. It is the least that the header can say.
const SOON: Duration = Duration::from_secs(1);

/// A 4xx is about the client, so it has no outcome. As a success, a quick refusal would raise an
/// adaptive limit, and pass for the latency of an idle server.
#[inline]
pub(super) fn outcome_of(status: StatusCode) -> Option<Outcome> {
    (!status.is_client_error()).then(|| Outcome::from_http(status))
}

impl Rejection {
    /// `explain` says what keeps a job like this one from starting now.
    #[cold]
    pub(super) fn of_pool(
        error: PoolError,
        explain: impl FnOnce() -> Denial,
        request: Option<Parts>,
        is_grpc: bool,
    ) -> Self {
        const BUSY: StatusCode = StatusCode::SERVICE_UNAVAILABLE;
        const TOO_MANY: StatusCode = StatusCode::TOO_MANY_REQUESTS;
        let (reason, status, retry_after) = match error {
            PoolError::QueueFull | PoolError::QueueTimeout => match explain() {
                Denial::KeyFull => (Reason::KeyFull, TOO_MANY, Some(SOON)),
                Denial::OutOfTokens { retry_after } => (Reason::OverRate, TOO_MANY, retry_after),
                Denial::Paused { retry_after } => {
                    (Reason::Paused, BUSY, retry_after.or(Some(SOON)))
                }
                _ => (Reason::PoolFull, BUSY, Some(SOON)),
            },
            PoolError::TooCostly { .. }
            | PoolError::TooCostlyForRate { .. }
            | PoolError::TooHeavyForKey { .. } => (Reason::TooCostly, TOO_MANY, None),
            // Not 503, which clients take to mean that nothing was done.
            PoolError::Timeout => (Reason::Timeout, StatusCode::GATEWAY_TIMEOUT, None),
            PoolError::Cancelled => (Reason::Cancelled, StatusCode::INTERNAL_SERVER_ERROR, None),
            PoolError::UnknownMeter { .. } => (
                Reason::UnknownMeter,
                StatusCode::INTERNAL_SERVER_ERROR,
                None,
            ),
            PoolError::TooManyKeys { .. } => (Reason::TooManyKeys, BUSY, Some(SOON)),
            PoolError::Closed | PoolError::Cleared => (Reason::Closed, BUSY, Some(SOON)),
            _ => (Reason::PoolFull, BUSY, Some(SOON)),
        };
        Self {
            status,
            reason,
            is_grpc,
            retry_after,
            cause: Some(Box::new(error)),
            request,
        }
    }
}
