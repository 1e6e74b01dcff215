//! The end of an attempt that started through the scheduler.

use core::time::Duration;

use crate::{
    keyed::Lesson,
    policy::{Meter, Outcome, Report},
    pool::{JobGuard, PoolHandle},
};

impl<P: PoolHandle> JobGuard<P> {
    /// Whether the job has an upstream, or any key has an adaptive limit. Then even an attempt with no
    /// report goes to `teach_keys`.
    #[inline(always)]
    pub(in crate::pool) fn teaches_keys(&self) -> bool {
        self.options.route().teaches
    }

    /// Hands a report and an outcome to the job's keys and upstream. Returns what is left for the pool.
    ///
    /// It grants nothing: a refund may be for a more urgent job that waits for this one's key.
    pub(in crate::pool) fn teach_keys(
        &self,
        report: Option<Report>,
        outcome: Option<Outcome>,
        started_at: Duration,
    ) -> (Option<Report>, Option<Outcome>) {
        let pool = self.handle.pool();
        if report.is_none() && !self.teaches_keys() && !pool.is_adaptive() {
            return (report, outcome);
        }
        let (request, lesson) = (self.options.started_request(), Lesson { report, outcome });
        let rest = pool
            .read_scheduler(|scheduler, pool| scheduler.learn(&request, lesson, started_at, pool));
        (rest.report, rest.outcome)
    }

    /// `unused_since` is when the job started, if it never began.
    #[inline(never)]
    pub(in crate::pool) fn release_keys(&self, unused_since: Option<Duration>) {
        let (pool, request) = (self.handle.pool(), self.options.started_request());
        pool.give_back_to_scheduler(|scheduler, pool| {
            scheduler.release(&request, unused_since, pool)
        });
    }

    /// See `Scheduler::delay_left`.
    pub(in crate::pool) fn keys_delay_left(
        &self,
        reported: &mut Option<Duration>,
    ) -> Option<Duration> {
        let (pool, request) = (self.handle.pool(), self.options.started_request());
        pool.read_scheduler(|scheduler, _| scheduler.delay_left(&request, reported))
    }

    pub(in crate::pool) fn keys_have(&self, meter: Meter) -> bool {
        let (pool, request) = (self.handle.pool(), self.options.started_request());
        (pool.scheduler()).with(None, |scheduler| scheduler.has_meter(&request, meter))
    }
}
