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

    /// How long a job must wait that would bring the running weight to `slots`.
    pub(super) fn wait(&self, now: Duration, slots: u64) -> Duration {
        match self.rate {
            _ if slots > self.limit => Duration::MAX,
            Some(rate) => rate.wait(self.level_at(rate, now), 1),
            None => Duration::ZERO,
        }
    }

    /// For a job that need not wait.
    pub(super) fn take(&mut self, now: Duration) {
        if let Some(rate) = self.rate {
            (self.level, self.at) = (rate.charged(self.level_at(rate, now), 1), now);
        }
    }

    fn level_at(&self, rate: Gcra, now: Duration) -> Level {
        rate.refilled(self.level, now.saturating_sub(self.at))
    }
}
