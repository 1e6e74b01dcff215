use super::{Pool, PoolClock, counters::TimedCounters};
use crate::{
    policy::Outcome,
    sync::{Ordering::Relaxed, Total},
};

/// A snapshot of a pool, from [`Pool::stats`].
///
/// It is exact when no other thread is inside a call on the pool. Otherwise its fields are read at
/// slightly different moments: a job that is changing state can show in two of them or in none,
/// and `running` and `in_use` can be off by the weight that is being queued, handed over or
/// resized. The totals only ever grow, and are 64 bits wide on every target.
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub struct Stats {
    /// The most weight that may run at once.
    pub limit: usize,
    /// Jobs that hold a slot, even if they have yet to notice.
    pub running: usize,
    /// The weight of the running jobs.
    pub in_use: usize,
    /// Jobs waiting to start, whether for a slot, a token, their key or the end of a pause. A map
    /// that is waiting counts as one.
    pub queued: usize,
    /// `in_use / limit`. It is above 1 while jobs that outlived a smaller limit are running.
    pub saturation: f64,
    /// Jobs that ran to their end, whatever their output, and reserved slots that were dropped.
    pub completed: u64,
    /// Jobs that the pool turned away: the sum of [`refusals`](Self::refusals).
    pub refused: u64,
    /// Jobs that were dropped, panicked, or ended in `Cancelled` or `Timeout`.
    pub cancelled: u64,
    /// Attempts that were an [`Outcome::Success`]. Retries and requests through a tower layer have
    /// outcomes, and so has any job with an [`outcome`](super::Job::outcome), a
    /// [`report`](super::Job::report) or a [`timeout`](super::Job::timeout).
    pub succeeded: u64,
    /// Attempts that were an [`Outcome::Failure`].
    pub failed: u64,
    /// Attempts that were an [`Outcome::Overload`] or timed out.
    pub overloaded: u64,
    /// The part of all outcomes so far that were not successes, or 0 if there are none.
    pub error_rate: f64,
    /// Jobs whose last attempt failed and whose next is yet to queue, or in a map to start.
    pub between_attempts: usize,
    /// Attempts that have started, other than each job's first.
    pub retries: u64,
    /// Reports that named a meter which the pool does not have. The rest of each took effect.
    pub bad_reports: u64,
    /// The jobs that were turned away, by cause.
    pub refusals: Refusals,
}

/// How many jobs a pool has turned away for each cause, in [`Stats`].
///
/// ```
/// let pool = permit_pool::Pool::new(1);
/// let _running = pool.try_reserve();
/// assert!(pool.try_reserve().is_err());
/// assert_eq!(pool.stats().refusals.queue_full, 1);
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub struct Refusals {
    /// `Closed`.
    pub closed: u64,
    /// `QueueFull`, and each `try_reserve` or `try_admit` that would have had to wait.
    pub queue_full: u64,
    /// `TooHeavy` and `TooHeavyForKey`.
    pub too_heavy: u64,
    /// `Cleared`.
    pub cleared: u64,
    /// `QueueTimeout`.
    pub queue_timeout: u64,
    /// `TooCostly`, `TooCostlyForRate` and `UnknownMeter`.
    pub too_costly: u64,
    /// `TooManyKeys`.
    pub too_many_keys: u64,
}

impl Refusals {
    fn total(&self) -> u64 {
        self.closed
            + self.queue_full
            + self.too_heavy
            + self.cleared
            + self.queue_timeout
            + self.too_costly
            + self.too_many_keys
    }
}

impl<C: PoolClock> Pool<C> {
    /// The weight in use and the number of jobs that use it. Slots on offer are not in use.
    pub(super) fn load(&self, limit: usize) -> (usize, usize) {
        let weight = limit.saturating_add_signed(self.queue.credit().saturating_neg());
        let jobs = weight.saturating_sub(self.rules().extra_weight());
        let on_offer = self.conditions().map_or((0, 0), |all| all.offers.load());
        (
            weight.saturating_sub(on_offer.0),
            jobs.saturating_sub(on_offer.1),
        )
    }

    /// Takes a snapshot. It only reads, and slows no job down.
    ///
    /// ```
    /// let pool = permit_pool::Pool::new(4);
    /// let _slot = pool.try_reserve()?;
    /// let stats = pool.stats();
    /// assert_eq!((stats.running, stats.queued, stats.saturation), (1, 0, 0.25));
    /// # Ok::<(), permit_pool::PoolError>(())
    /// ```
    #[inline]
    pub fn stats(&self) -> Stats {
        let limit = self.limit();
        let (in_use, running) = self.load(limit);
        let succeeded = self.counters.recorded(Outcome::Success);
        let failed = self.counters.recorded(Outcome::Failure);
        let overloaded = self.counters.recorded(Outcome::Overload);
        let (all, timed) = (
            &self.counters,
            self.clocked.get().map(|clocked| &clocked.counters),
        );
        let of_timed = |total: fn(&TimedCounters) -> &Total| {
            timed.map_or(0, |timed| total(timed).get(Relaxed))
        };
        let refusals = Refusals {
            closed: all.closed.get(Relaxed),
            queue_full: all.queue_full.get(Relaxed),
            too_heavy: all.too_heavy.get(Relaxed),
            cleared: all.cleared.get(Relaxed),
            queue_timeout: of_timed(|timed| &timed.queue_timeout),
            too_costly: of_timed(|timed| &timed.too_costly),
            too_many_keys: of_timed(|timed| &timed.too_many_keys),
        };
        let errors = failed + overloaded;
        Stats {
            limit,
            running,
            in_use,
            queued: self.rules().queued() + self.queued_in_scheduler(),
            saturation: in_use as f64 / limit as f64,
            completed: all.completed.get(Relaxed),
            refused: refusals.total(),
            cancelled: all.cancelled.get(Relaxed),
            succeeded,
            failed,
            overloaded,
            error_rate: errors as f64 / (errors + succeeded).max(1) as f64,
            between_attempts: self.clocked.get().map_or(0, |clocked| {
                clocked.retries.between_attempts.load(Relaxed) as usize
            }),
            retries: of_timed(|timed| &timed.retries),
            bad_reports: self
                .clocked
                .get()
                .map_or(0, |clocked| clocked.health.bad_reports.get(Relaxed)),
            refusals,
        }
    }
}
