//! Measures the mean latency at one limit.

use super::Sample;

/// The fewest jobs in a reading, however steady they look.
const MIN_JOBS: u32 = 24;

/// The most rounds that noise can ask for. A low limit would otherwise take very long to move.
const MAX_NOISY_ROUNDS: usize = 8;

/// The most that one window passes on to the next. A sudden change looks like great noise, and must
/// not slow the readings that answer it.
const MAX_USUAL_JOBS: u64 = 400;

/// A reading aims at a standard error of one part in this many.
const PRECISION: u128 = 20;

/// A job that takes over this many times the typical latency is a *straggler*, which would swamp the
/// mean of whichever window it fell in. Ordinary variation, even exponential, stays under it.
const STRAGGLER_TIMES: u64 = 16;

/// A straggler counts as this many typical jobs. When all jobs slow down, that soon moves what is
/// typical, and they count in full again.
const STRAGGLER_COUNTS_AS: u64 = 4;

/// The typical latency is a running average over about this many jobs.
const TYPICAL_JOBS: u64 = 32;

/// What a full window saw.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct LatencyReading {
    /// The mean, in nanoseconds. Never zero.
    pub(super) latency: u64,
    /// How far off the mean may well be, if the window ran out of rounds before it was precise.
    pub(super) doubt: u64,
    /// The most that was in use.
    pub(super) load: usize,
    /// What was in use as a job ended, on average.
    pub(super) mean_load: usize,
}

impl LatencyReading {
    pub(super) fn at_most(&self) -> u64 {
        self.latency.saturating_add(self.doubt)
    }
}

/// Lets one round of jobs go by, then averages at least one more.
///
/// Jobs are taken in the order in which they end. To pick those that *started* under the new limit
/// would favour the quick ones, since the slow ones have yet to report.
#[derive(Debug)]
pub(super) struct LatencyWindow {
    /// Whether the first round is still going by. Until it has, `load` is what was in use when the
    /// limit moved, and `weight` is that of the jobs let by.
    is_settling: bool,
    /// The latency of recent jobs, in nanoseconds. It is 0 until the first reading, since the first
    /// job to end may be far quicker than the rest.
    typical: u64,
    /// The jobs that earlier windows' noise asked for. A short run can miss rare slow jobs.
    usual_jobs: u16,
    jobs: u32,
    weight: usize,
    load: usize,
    total_load: u64,
    total: u64,
    total_of_squares: u128,
}

impl LatencyWindow {
    pub(super) const fn new() -> Self {
        Self {
            is_settling: false,
            typical: 0,
            usual_jobs: 0,
            jobs: 0,
            weight: 0,
            load: 0,
            total_load: 0,
            total: 0,
            total_of_squares: 0,
        }
    }

    /// Adds a job. If that fills the window, returns its reading and starts the next.
    pub(super) fn add(&mut self, job: &Sample) -> Option<LatencyReading> {
        let latency = self.clip(job.nanos());
        self.weight = self.weight.saturating_add(job.weight);
        if self.is_settling {
            // After a rise the round is that of the new load: the server's queue was still
            // filling while the added jobs went in, so their times are too good.
            if self.weight >= self.load.max(job.in_use) {
                (self.is_settling, self.weight, self.load) = (false, 0, 0);
            }
            return None;
        }
        self.total_of_squares = self.total_of_squares.saturating_add(square(latency));
        self.jobs = self.jobs.saturating_add(1);
        self.total = self.total.saturating_add(latency);
        self.load = self.load.max(job.in_use);
        self.total_load = self.total_load.saturating_add(job.in_use as u64);

        if self.weight < self.load || self.jobs < MIN_JOBS {
            return None;
        }
        let jobs = u64::from(self.jobs);
        let latency = (self.total / jobs).max(1);
        let needed = self.jobs_needed(latency);
        let is_precise = jobs >= needed.max(self.usual_jobs.into());
        if !is_precise && self.weight < self.load.saturating_mul(MAX_NOISY_ROUNDS) {
            return None;
        }
        let reading = LatencyReading {
            latency,
            doubt: self.doubt(latency, needed),
            load: self.load,
            mean_load: (self.total_load / jobs) as usize,
        };
        *self = Self {
            is_settling: job.in_use > 0,
            load: job.in_use,
            typical: if self.typical == 0 {
                latency
            } else {
                self.typical
            },
            usual_jobs: self.usual_jobs.midpoint(needed.min(MAX_USUAL_JOBS) as u16),
            ..Self::new()
        };
        Some(reading)
    }

    /// Returns what `latency` counts as, and moves the typical latency towards that.
    fn clip(&mut self, latency: u64) -> u64 {
        // On a coarse clock most jobs may take no time, which must not make stragglers of the rest.
        if latency == 0 || self.typical == 0 {
            return latency;
        }
        let clipped = if latency / STRAGGLER_TIMES > self.typical {
            self.typical * STRAGGLER_COUNTS_AS
        } else {
            latency
        };
        let kept = self.typical - self.typical / TYPICAL_JOBS;
        self.typical = kept.saturating_add(clipped / TYPICAL_JOBS);
        clipped
    }

    /// Twice the standard error that is left over beyond the aim, and at most half of the mean.
    fn doubt(&self, mean: u64, needed_jobs: u64) -> u64 {
        let percent_of_aim = (needed_jobs.saturating_mul(100 * 100) / u64::from(self.jobs)).isqrt();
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
