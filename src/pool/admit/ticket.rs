//! What a job with a clock remembers from its first wait to its start, whatever it waits for.

use core::time::Duration;

use super::watchdog::Lookout;
use crate::sync::Capability;

pub(super) struct Ticket {
    /// The pool's epoch when the wait began. `None` until then.
    pub(super) epoch: Option<u32>,
    /// When the wait began, if the pool measures time or the job has a queue timeout.
    pub(super) since: Option<Duration>,
    /// When a condition has told the job to ask again. `Duration::MAX` is never.
    due: Duration,
    /// How long after that it was polled, in nanoseconds. Time spent waiting for a slot, or for
    /// its turn, is not the timer's fault and is not in this.
    lateness: u32,
    /// Whether it last joined the pool's queue at the front, having turned an offer down.
    pub(super) has_returned: bool,
    pub(super) lookout: Lookout,
}

impl Ticket {
    pub(super) const NEW: Self = Self {
        epoch: None,
        since: None,
        due: Duration::MAX,
        lateness: 0,
        has_returned: false,
        lookout: Lookout::NEW,
    };

    pub(super) fn wait_until(&mut self, due: Duration) {
        (self.due, self.lateness) = (due, 0);
    }

    #[inline(always)]
    pub(super) fn has_due_time(&self) -> bool {
        Capability::Conditions.is_used() && self.due != Duration::MAX
    }

    /// If `due` has come, clears it, records the `lateness` and returns true.
    #[inline(always)]
    pub(super) fn note_if_due(&mut self, now: Duration) -> bool {
        self.has_due_time() && self.note_lateness(now)
    }

    fn note_lateness(&mut self, now: Duration) -> bool {
        let Some(lateness) = now.checked_sub(self.due) else {
            return false;
        };
        self.due = Duration::MAX;
        self.lateness = u32::try_from(lateness.as_nanos()).unwrap_or(u32::MAX);
        true
    }

    #[inline]
    pub(super) fn lateness(&self) -> Duration {
        Duration::from_nanos(self.lateness.into())
    }

    /// When a queue `timeout` ends the wait. To store it would make every job larger.
    #[inline]
    pub(super) fn deadline(&self, timeout: Duration) -> Duration {
        match self.since {
            Some(since) if timeout != Duration::MAX => since.saturating_add(timeout),
            _ => Duration::MAX,
        }
    }

    /// When a condition has told the job to ask again, if one has.
    #[inline]
    pub(super) fn due_time(&self) -> Option<Duration> {
        self.has_due_time().then_some(self.due)
    }
}
