use super::{Pool, PoolClock};
use crate::policy::Outcome;

/// A snapshot of a pool, from [`Pool::stats`].
///
/// It is exact when no other thread is inside a call on the pool. Otherwise its fields are read at
/// slightly different moments: a job that is changing state can show in two of them or in none,
/// and `running` and `in_use` can be off by the weight that is being queued, handed over or
/// resized. The totals only ever grow, and are 64 bits wide on every target.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Stats {
    /// The most weight that may run at once.
    pub limit: usize,
    /// Jobs that hold a slot, even if they have yet to notice or are waiting for a rate's token.
    pub running: usize,
    /// The weight of the running jobs.
    pub in_use: usize,
    /// Jobs waiting for a slot. A map that is waiting counts as one.
    pub queued: usize,
    /// `in_use / limit`. It is above 1 while jobs that outlived a smaller limit are running.
    pub saturation: f64,
    /// Jobs that ran to their end, whatever their output, and reserved slots that were dropped.
    pub completed: u64,
    /// Jobs that the pool turned away: `Closed`, `QueueFull`, `TooHeavy`, `Cleared` and
    /// `QueueTimeout`.
    pub refused: u64,
    /// Jobs that were dropped, panicked, or ended in `Cancelled` or `Timeout`.
    pub cancelled: u64,
    /// Attempts that were an [`Outcome::Success`]. Only jobs with an
    /// [`outcome`](super::Job::outcome) or a [`timeout`](super::Job::timeout) have outcomes.
    pub succeeded: u64,
    /// Attempts that were an [`Outcome::Failure`].
    pub failed: u64,
    /// Attempts that were an [`Outcome::Overload`] or timed out.
    pub overloaded: u64,
    /// The part of all outcomes so far that were not successes, or 0 if there are none.
    pub error_rate: f64,
}

impl<C: PoolClock> Pool<C> {
    /// The weight in use and the number of jobs that use it.
    pub(super) fn load(&self, limit: usize) -> (usize, usize) {
        let weight = limit.saturating_add_signed(self.queue.credit().saturating_neg());
        (
            weight,
            weight.saturating_sub(self.queue.rules().extra_weight()),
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
        let [completed, refused, cancelled] = self.counters.ended();
        let errors = failed + overloaded;
        Stats {
            limit,
            running,
            in_use,
            queued: self.queue.rules().queued(),
            saturation: in_use as f64 / limit as f64,
            completed,
            refused,
            cancelled,
            succeeded,
            failed,
            overloaded,
            error_rate: errors as f64 / (errors + succeeded).max(1) as f64,
        }
    }
}
