//! Measures the mean latency at one limit.

use super::Sample;

/// The fewest jobs in a reading, however steady they look.
const MIN_JOBS: u64 = 24;

/// The most rounds that noise can ask for. A low limit would otherwise take very long to move.
const MAX_NOISY_ROUNDS: usize = 8;

/// The most that one window passes on to the next. A sudden change looks like great noise, and must
/// not slow the readings that answer it.
const MAX_USUAL_JOBS: u64 = 400;

/// A reading aims at a standard error of one part in this many.
const PRECISION: u128 = 20;

/// What a full window saw.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Reading {
    /// The mean, in nanoseconds. Never zero.
    pub(super) latency: u64,
    /// How far off the mean may well be, if the window ran out of rounds before it was precise.
    pub(super) doubt: u64,
    /// The most that was in use.
    pub(super) load: usize,
    /// What was in use as a job ended, on average.
    pub(super) mean_load: usize,
}

impl Reading {
    pub(super) fn at_most(&self) -> u64 {
        self.latency.saturating_add(self.doubt)
    }
}

/// Lets one round of jobs go by, then averages at least one more.
///
/// Jobs are taken in the order in which they end. To pick those that *started* under the new limit
/// would favour the quick ones, since the slow ones have yet to report.
#[derive(Debug)]
pub(super) struct Window {
    /// The weight that was running when the limit moved, or 0 once a round has gone by.
    unsettled: usize,
    let_by: usize,
    /// The jobs that earlier windows' noise asked for. A short run can miss rare slow jobs.
    usual_jobs: u64,
    jobs: u64,
    weight: usize,
    load: usize,
    total_load: u64,
    total: u64,
    total_of_squares: u128,
}

impl Window {
    pub(super) const fn new() -> Self {
        Self::after(0, 0)
    }

    const fn after(unsettled: usize, usual_jobs: u64) -> Self {
        Self {
            unsettled,
            let_by: 0,
            usual_jobs,
            jobs: 0,
            weight: 0,
            load: 0,
            total_load: 0,
            total: 0,
            total_of_squares: 0,
        }
    }

    /// Adds a job. If that fills the window, returns its reading and starts the next.
    pub(super) fn add(&mut self, job: &Sample) -> Option<Reading> {
        if self.unsettled > 0 {
            // After a rise the round is that of the new load: the server's queue was still
            // filling while the added jobs went in, so their times are too good.
            self.let_by = self.let_by.saturating_add(job.weight);
            if self.let_by >= self.unsettled.max(job.in_use) {
                self.unsettled = 0;
            }
            return None;
        }
        let latency = job.nanos();
        self.total_of_squares = self.total_of_squares.saturating_add(square(latency));
        self.jobs = self.jobs.saturating_add(1);
        self.total = self.total.saturating_add(latency);
        self.weight = self.weight.saturating_add(job.weight);
        self.load = self.load.max(job.in_use);
        self.total_load = self.total_load.saturating_add(job.in_use as u64);

        if self.weight < self.load || self.jobs < MIN_JOBS {
            return None;
        }
        let latency = (self.total / self.jobs).max(1);
        let needed = self.jobs_needed(latency);
        let is_precise = self.jobs >= needed.max(self.usual_jobs);
        if !is_precise && self.weight < self.load.saturating_mul(MAX_NOISY_ROUNDS) {
            return None;
        }
        let reading = Reading {
            latency,
            doubt: self.doubt(latency, needed),
            load: self.load,
            mean_load: (self.total_load / self.jobs) as usize,
        };
        *self = Self::after(
            job.in_use,
            self.usual_jobs.midpoint(needed.min(MAX_USUAL_JOBS)),
        );
        Some(reading)
    }

    /// Twice the standard error that is left over beyond the aim, and at most half of the mean.
    fn doubt(&self, mean: u64, needed_jobs: u64) -> u64 {
        let percent_of_aim = (needed_jobs.saturating_mul(100 * 100) / self.jobs).isqrt();
        let excess_percent = 2 * percent_of_aim.saturating_sub(100) / PRECISION as u64;
        mean / 100 * excess_percent.min(50)
    }

    /// The variance of a mean is that of one job, divided by the count.
    fn jobs_needed(&self, mean: u64) -> u64 {
        let variance = (self.total_of_squares / u128::from(self.jobs)).saturating_sub(square(mean));
        let needed = variance.saturating_mul(PRECISION * PRECISION) / square(mean);
        u64::try_from(needed).unwrap_or(u64::MAX)
    }
}

fn square(nanos: u64) -> u128 {
    u128::from(nanos) * u128::from(nanos)
}
