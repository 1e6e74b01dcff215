//! Whether the gradient has a reason to lower the limit, be it only for a probe.
//!
//! A limit that goes under the load makes jobs queue, and a bounded queue sheds them. That costs
//! little where jobs already fill the limit, and is worth it where the server has a queue. A high mean
//! latency does not show a queue, since a few slow jobs give one too: a queue slows most jobs.

use super::Sample;

/// After a calm reading, so many under pressure are let pass. A server that stalls for a moment
/// spoils the reading that it falls in, and may spoil the next.
const GRACE_READINGS: u8 = 2;

/// A job of usual speed outvotes this many slow ones.
const SLOW_JOBS_PER_USUAL: i16 = 2;

#[derive(Debug)]
pub(super) struct Pressure {
    /// Whether a job of this reading ended with no room for another like it.
    was_full: bool,
    /// Above zero if most jobs of this reading were slow.
    slow_votes: i16,
    grace_left: u8,
}

impl Pressure {
    pub(super) const fn new() -> Self {
        Self {
            was_full: false,
            slow_votes: 0,
            grace_left: 0,
        }
    }

    /// Notes a job that succeeded.
    pub(super) fn add(&mut self, limit: usize, job: &Sample, is_slow: bool) {
        self.was_full |= job.in_use.saturating_add(job.weight) > limit;
        let vote = if is_slow { 1 } else { -SLOW_JOBS_PER_USUAL };
        self.slow_votes = self.slow_votes.saturating_add(vote);
    }

    /// Ends a reading, and says whether there has been pressure for long enough to act on it.
    pub(super) fn has_lasted(&mut self, is_well_used: bool, is_over_target: bool) -> bool {
        let is_pressed = (self.was_full && is_well_used) || (self.slow_votes > 0 && is_over_target);
        let has_lasted = is_pressed && self.grace_left == 0;
        *self = Self {
            grace_left: if is_pressed {
                self.grace_left.saturating_sub(1)
            } else {
                GRACE_READINGS
            },
            ..Self::new()
        };
        has_lasted
    }
}
