//! What a limit has learned from its jobs' outcomes.

use core::time::Duration;
use std::boxed::Box;

use super::{super::PerKey, limit::Limit};
use crate::policy::{Adaptive, Controller, Outcome, Sample};

/// An idle key keeps what it has learned for this long.
const MEMORY: Duration = Duration::from_secs(60);
/// After an overload, a key is *troubled* until it has had this many successes.
const SUCCESSES_TO_RECOVER: u8 = 16;

pub(super) struct Adapted {
    pub(super) limit: usize,
    controller: Controller,
    successes_owed: u8,
    last_heard: Duration,
}

impl Adapted {
    pub(super) fn restart(&mut self, limit: usize) {
        (self.limit, self.controller) = (limit, Controller::new());
    }

    pub(super) fn kept_until(&self, per_key: &PerKey) -> Option<Duration> {
        let has_learned = self.limit != per_key.limit || self.successes_owed > 0;
        has_learned.then(|| self.last_heard.saturating_add(MEMORY))
    }
}

impl Limit {
    fn adapted(&mut self, now: Duration) -> &mut Adapted {
        let limit = self.per_key().limit;
        let adapted = self.adapted.get_or_insert_with(|| {
            Box::new(Adapted {
                limit,
                controller: Controller::new(),
                successes_owed: 0,
                last_heard: now,
            })
        });
        adapted.last_heard = now;
        adapted
    }

    #[inline]
    pub(super) fn is_troubled(&self) -> bool {
        (self.adapted.as_ref()).is_some_and(|adapted| adapted.successes_owed > 0)
    }

    pub(super) fn note_outcome(&mut self, outcome: Outcome, now: Duration) {
        match outcome {
            Outcome::Overload => self.adapted(now).successes_owed = SUCCESSES_TO_RECOVER,
            Outcome::Success if self.is_troubled() => self.adapted(now).successes_owed -= 1,
            _ => {}
        }
    }

    /// Moves the limit by its own rule, or else by AIMD up to what it was given. It fills in `in_use`.
    pub(super) fn adapt(&mut self, job: Sample) {
        let PerKey {
            limit, adaptive, ..
        } = *self.per_key();
        let rule = adaptive.unwrap_or_else(|| Adaptive::aimd(1..=limit));
        let in_use = self.in_use;
        let adapted = self.adapted(job.ended);
        let job = Sample { in_use, ..job };
        adapted.limit = rule.next_limit(&mut adapted.controller, adapted.limit, &job);
    }
}
