use std::time::Duration;

use crate::gcra::{Gcra, Level};

/// The limit and rate that a member keeps to by itself in an outage.
#[derive(Debug)]
pub(crate) struct Fallback {
    limit: u64,
    rate: Option<Gcra>,
    level: Level,
    at: Duration,
}

impl Fallback {
    pub(crate) fn new(limit: u64, rate: Option<Gcra>) -> Self {
        Self {
            limit,
            rate,
            level: Level::default(),
            at: Duration::ZERO,
        }
    }

    /// Takes a token for a job that would bring the running weight to `slots`. Returns zero if it
    /// did, and otherwise how long to wait.
    pub(super) fn take(&mut self, now: Duration, slots: u64) -> Duration {
        if slots > self.limit {
            return Duration::MAX;
        }
        let Some(rate) = self.rate else {
            return Duration::ZERO;
        };
        let level = rate.refilled(self.level, now.saturating_sub(self.at));
        let wait = rate.wait(level, 1);
        if wait.is_zero() {
            (self.level, self.at) = (rate.charged(level, 1), now);
        }
        wait
    }
}
