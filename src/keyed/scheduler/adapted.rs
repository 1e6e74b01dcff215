//! What a limit has learned from its jobs' outcomes.

use core::time::Duration;
use std::boxed::Box;

use super::{super::PerKey, limit::Limit};
use crate::policy::{Adaptive, Controller, Outcome, Sample};

/// An idle key keeps what it has learned for this long.
const MEMORY: Duration = Duration::from_secs(60);
/// After an overload, a key is *troubled* until it has had this many successes.
const SUCCESSES_TO_RECOVER: u8 = 16;

/// An upstream is *failing* from this many failures in a row.
const FAILURES_IN_A_ROW: u8 = 3;
/// It then rests for this long, and after each further one for twice as long, up to the most.
const FIRST_REST: Duration = Duration::from_millis(100);
const LONGEST_REST: Duration = Duration::from_secs(30);

pub(super) struct Adapted {
    pub(super) limit: usize,
    controller: Controller,
    successes_owed: u8,
    failures: u8,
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
                failures: 0,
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

    pub(super) fn is_failing(&self) -> bool {
        (self.adapted.as_ref()).is_some_and(|adapted| adapted.failures >= FAILURES_IN_A_ROW)
    }

    /// Returns how long an upstream should now rest, if at all. Attempts that fail during a delay had
    /// started before it, and are no news.
    pub(super) fn count_failures(&mut self, outcome: Outcome, now: Duration) -> Option<Duration> {
        if outcome == Outcome::Success {
            self.adapted.as_mut()?.failures = 0;
            return None;
        }
        let is_news = self.delay_left(now).is_none();
        let failures = &mut is_news.then(|| self.adapted(now))?.failures;
        *failures = failures.saturating_add(1);
        let doublings = failures.checked_sub(FAILURES_IN_A_ROW)?.min(16);
        Some((FIRST_REST * (1 << doublings)).min(LONGEST_REST))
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
