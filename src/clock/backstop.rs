//! The alarm by which a waiter notices that one ahead of it is kept and not polled.

use core::time::Duration;

/// How long a waiter that is due may go unpolled before it is overdue, and then again before its turn
/// passes to those behind it.
pub(crate) const GRACE: Duration = Duration::from_millis(100);

/// When a waiter next looks. The period starts at `GRACE` and doubles, so that a million stay cheap.
#[derive(Default)]
pub(crate) struct Backstop {
    at: Duration,
    doublings: u8,
    /// Just after a long wait ends, such as a server's delay. Doubling alone could be hours late for it.
    after_wait: Duration,
}

impl Backstop {
    /// The time of the next alarm. `next_due` is when the first of those ahead should be polled.
    pub(crate) fn next(&mut self, now: Duration, next_due: Option<Duration>) -> Duration {
        if self.at <= now {
            let period = GRACE.saturating_mul(1 << self.doublings);
            self.at = now.saturating_add(period);
            self.doublings = (self.doublings + 1).min(31);
        }
        if self.after_wait <= now {
            match next_due.filter(|&due| due > self.at && due != Duration::MAX) {
                Some(due) => self.after_wait = due.saturating_add(GRACE),
                None => return self.at,
            }
        }
        self.at.min(self.after_wait)
    }

    #[cfg(feature = "std")]
    pub(crate) fn has_rung(&self, now: Duration) -> bool {
        self.at <= now
    }

    /// Whether there has been no `restart` since the alarm was set.
    #[cfg(feature = "std")]
    pub(crate) fn is_doubling(&self) -> bool {
        self.doublings > 0
    }

    /// Brings an alarm that is later than `by` forward to then, and starts the doubling again.
    pub(crate) fn restart(&mut self, by: Duration) {
        (self.at, self.doublings) = (self.at.min(by), 0);
    }
}
