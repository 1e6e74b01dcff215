use std::{fmt::Display, pin::Pin};

use permit_pool::tower::{Checked, RateCheck, RateDecision};

use super::{CheckError, Decision, FleetRateLimiter};

/// The key is stored as it prints, so an `IpAddr` and its text are the same client. A refusal is a
/// 429, and a check that [failed](CheckError::Failed) a 503.
impl<K: Display> RateCheck<K> for FleetRateLimiter {
    type Future = Pin<Box<dyn Future<Output = RateDecision> + Send>>;

    fn check_rate(&self, key: K, cost: u32) -> Checked<Self::Future> {
        let (key, gcra) = (key.to_string().into_bytes(), self.checker.gcra.unpaced());
        if let Some(decision) = self.decide_here(&key, gcra, cost) {
            return Checked::Now(self.for_layer(decision));
        }
        let limiter = self.clone();
        Checked::Later(Box::pin(async move {
            limiter.for_layer(limiter.ask_server(&key, gcra, cost).await)
        }))
    }
}

impl FleetRateLimiter {
    fn for_layer(&self, Decision { result, level }: Decision) -> RateDecision {
        let decision = match result {
            Ok(()) => RateDecision::allowed(),
            Err(CheckError::TooSoon { retry_after }) => {
                RateDecision::refused().retry_after(retry_after)
            }
            Err(CheckError::TooCostly { .. }) => RateDecision::too_costly(),
            Err(CheckError::KeyTooLong { .. }) => RateDecision::refused(),
            Err(CheckError::Failed(error)) => RateDecision::unavailable(error),
        };
        let Some(level) = level else {
            return decision;
        };
        let gcra = self.checker.gcra.unpaced();
        let remaining = gcra.available(level).max(0) as u32;
        let next_token = gcra.wait(level, remaining.saturating_add(1));
        decision.bucket(self.checker.quota.burst(gcra.burst), remaining, next_token)
    }
}
