use std::time::Duration;

/// The most slots that were needed in this interval and the one before.
#[derive(Debug, Default)]
pub(super) struct Peak {
    started: Duration,
    current: u64,
    previous: u64,
}

impl Peak {
    pub(super) fn note(&mut self, slots: u64) {
        self.current = self.current.max(slots);
    }

    pub(super) fn get(&self) -> u64 {
        self.current.max(self.previous)
    }

    pub(super) fn ends(&self, interval: Duration) -> Duration {
        self.started + interval
    }

    /// One step however late it is: a process that was held up has not been idle.
    pub(super) fn advance(&mut self, now: Duration, interval: Duration, running: u64) {
        if self.ends(interval) <= now {
            *self = Self {
                started: now,
                current: running,
                previous: self.current,
            };
        }
    }
}
