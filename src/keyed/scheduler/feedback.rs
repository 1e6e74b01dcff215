//! Where the end of an attempt goes: to its upstream, else its key, else its second key, else the pool.
//! What one of them lacks goes on to the next. A true cost goes to all that have its meter.

use core::time::Duration;

use super::{JobRequest, KeyId, PoolLimit, Scheduler, lines::nanos, order::Scarce, way::Usage};
use crate::{
    policy::{Outcome, Report, Sample},
    pool::allowance::Reading,
    rate::{Correction, TrueCost},
};

/// How an attempt ended.
#[derive(Clone, Copy)]
pub(crate) struct Lesson {
    /// Its delay has been capped.
    pub(crate) report: Option<Report>,
    /// For an adaptive limit.
    pub(crate) outcome: Option<Outcome>,
}

impl Scheduler {
    /// For a job that still holds its slots. Returns what is left for the pool.
    pub(crate) fn learn(
        &mut self,
        request: &JobRequest,
        lesson: Lesson,
        started_at: Duration,
        pool: &dyn PoolLimit,
    ) -> Lesson {
        let rest = Lesson {
            report: (lesson.report)
                .map(|report| self.apply_report(request, report, started_at, pool)),
            outcome: (lesson.outcome)
                .filter(|&outcome| self.adapt(request, outcome, started_at, pool)),
        };
        let upstream = request.way.and_then(|way| self.ways[way].upstream);
        if let Some(((id, _), outcome)) = upstream.zip(lesson.outcome) {
            self.rest_if_failing(id, outcome);
        }
        self.touch_junctions(request);
        self.refresh(request.key, pool);
        rest
    }

    /// An upstream that fails at once always has room, so it would draw the jobs and use up their attempts.
    /// It rests only while another is not failing, so that failures which are the jobs' own stop nothing.
    fn rest_if_failing(&mut self, id: KeyId, outcome: Outcome) {
        let rest = self.keys[id].limit.count_failures(outcome, self.now);
        let is_sound = |&peer: &KeyId| !self.keys[peer].limit.is_failing();
        if let Some(rest) = rest.filter(|_| self.members(&id).iter().any(is_sound)) {
            self.has_key_timers = true;
            self.keys[id]
                .limit
                .pause_until(self.now.saturating_add(rest));
        }
    }

    /// The limit that a report's delay is for.
    fn subject_of(&self, request: &JobRequest) -> Option<KeyId> {
        self.limits_of(request).find(|&id| id != KeyId::UNKEYED)
    }

    fn apply_report(
        &mut self,
        request: &JobRequest,
        mut report: Report,
        started_at: Duration,
        pool: &dyn PoolLimit,
    ) -> Report {
        let (now, age) = (self.now, self.now.saturating_sub(started_at));
        self.note_true_cost(request, &report, pool);
        if let Some(subject) = self.subject_of(request) {
            if let Some(delay) = report.take_delay() {
                self.delay_key(subject, delay);
            }
        }
        report.filter_readings(|mut reading| {
            let estimate = Usage::of(request, &self.ways, pool).cost(Some(reading.meter));
            let cost = reading.cost.unwrap_or(estimate);
            for id in self.limits_of(request) {
                if let Some((fleet, key)) = self.fleet_of(id) {
                    let shared = Reading {
                        age,
                        estimate,
                        cost,
                        remaining: reading.remaining,
                        resets_in: reading.resets_in,
                    };
                    fleet.report(key.name, reading.meter, shared);
                }
                let correction = Correction {
                    spent: TrueCost {
                        estimate,
                        cost,
                        age,
                    },
                    remaining: reading.remaining,
                    resets_in: reading.resets_in,
                    in_flight: 0,
                };
                if self.keys[id].limit.correct(reading.meter, correction, now) {
                    (reading.remaining, reading.resets_in) = (None, None);
                }
            }
            // The pool counts a meter that nobody has.
            let is_for_pool =
                pool.index_of(reading.meter).is_some() || !self.has_meter(request, reading.meter);
            is_for_pool.then_some(reading)
        })
    }

    /// A job had its turn for its estimate. Its key's next turn makes up the difference, or a low
    /// estimate would win the quota.
    fn note_true_cost(&mut self, request: &JobRequest, report: &Report, pool: &dyn PoolLimit) {
        let refill_nanos = |report| {
            let mut job = Usage::of(request, &self.ways, pool);
            job.report = report;
            let mut spent = *request;
            for reading in report.into_iter().flat_map(Report::readings) {
                if let Some((index, cost)) = pool.index_of(reading.meter).zip(reading.cost) {
                    spent.costs[index] = cost;
                }
            }
            let of_pool = pool
                .refill_time(&spent)
                .filter(|_| self.order.scarce() == Scarce::Tokens);
            let of_junctions = self
                .junctions_of(request)
                .find_map(|id| self.refill_time_at(id, &job));
            of_pool.max(of_junctions).map_or(0, nanos)
        };
        let excess = refill_nanos(Some(report)) - refill_nanos(None);
        let overrun = &mut self.keys[request.key].overrun;
        *overrun = overrun.saturating_add(excess);
    }

    /// Returns whether the pool's adaptive limit is to hear of the outcome too.
    ///
    /// It hears of all but an overload that is a key's or an upstream's *own*: one that was troubled
    /// already, beside another that is not. That one is then slowed instead, rule or no rule.
    fn adapt(
        &mut self,
        request: &JobRequest,
        outcome: Outcome,
        started: Duration,
        pool: &dyn PoolLimit,
    ) -> bool {
        let has_rule = |&id: &KeyId| self.keys[id].limit.per_key().adaptive.is_some();
        let (mut learner, mut is_own) = (self.limits_of(request).find(has_rule), false);
        if let Some(id) = self.subject_of(request).filter(|_| pool.is_adaptive()) {
            let was_troubled = self.keys[id].limit.is_troubled();
            is_own =
                outcome == Outcome::Overload && was_troubled && self.has_calm_peer(request, id);
            let limit = &mut self.keys[id].limit;
            limit.note_outcome(outcome, self.now);
            if id == request.key {
                self.calm_keys =
                    self.calm_keys + u32::from(was_troubled) - u32::from(limit.is_troubled());
            }
            let recovers = outcome == Outcome::Success && limit.adapted.is_some();
            learner = learner.or((is_own || recovers).then_some(id));
        }
        if let Some(id) = learner {
            self.keys[id].limit.adapt(Sample {
                outcome,
                started,
                ended: self.now,
                weight: request.weight as usize,
                in_use: 0,
            });
        }
        !is_own
    }

    fn has_calm_peer(&self, request: &JobRequest, id: KeyId) -> bool {
        match id == request.key {
            true => self.calm_keys > 0,
            false => (self.members(&id).iter()).any(|&peer| !self.keys[peer].limit.is_troubled()),
        }
    }

    /// How long delays keep back another attempt of a job that still holds its slots, once its
    /// `reported` delay has taken effect. That is left in place if it is for the pool.
    pub(crate) fn delay_left(
        &self,
        request: &JobRequest,
        reported: &mut Option<Duration>,
    ) -> Option<Duration> {
        let subject = self.subject_of(request);
        let reported = reported.take_if(|_| subject.is_some());
        let left = |&id: &KeyId| {
            let own = (self.keys[id].limit.delay_left(self.now)).max(self.fleet_delay(id));
            own.max(reported.filter(|_| Some(id) == subject))
        };
        let stops = self.junctions_of(request).chain([request.key]);
        stops
            .filter_map(|stop| self.members(&stop).iter().map(left).min()?)
            .max()
    }
}
