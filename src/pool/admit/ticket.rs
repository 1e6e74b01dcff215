//! What a job with a clock remembers from its first wait to its start, whatever it waits for.

use core::time::Duration;

pub(super) struct Ticket {
    /// The pool's, when the wait began. `None` until then.
    pub(super) epoch: Option<u32>,
    /// When the wait began, if the pool measures time.
    pub(super) since: Option<Duration>,
    /// The queue timeout. Here and below, `Duration::MAX` is never.
    pub(super) deadline: Duration,
    /// When a condition has told the job to ask again.
    due: Duration,
    /// How long after that it was polled, in nanoseconds. Time spent waiting for a slot, or for
    /// its turn, is not the timer's fault and is not in this.
    lateness: u32,
    /// Whether it last joined the pool's queue at the front, having turned an offer down.
    pub(super) has_returned: bool,
}

impl Ticket {
    pub(super) const NEW: Self = Self {
        epoch: None,
        since: None,
        deadline: Duration::MAX,
        due: Duration::MAX,
        lateness: 0,
        has_returned: false,
    };

    pub(super) fn wait_until(&mut self, due: Duration) {
        (self.due, self.lateness) = (due, 0);
    }

    #[inline]
    pub(super) fn has_due_time(&self) -> bool {
        self.due != Duration::MAX
    }

    /// Says whether the time to ask again has just come.
    pub(super) fn note_time(&mut self, now: Duration) -> bool {
        let Some(lateness) = now.checked_sub(self.due).filter(|_| self.has_due_time()) else {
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

    /// The time for the job's one alarm.
    pub(super) fn next_alarm(&self) -> Duration {
        self.deadline.min(self.due)
    }
}
