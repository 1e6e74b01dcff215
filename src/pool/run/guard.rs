//! What a job owes its pool. Dropping a `JobGuard` pays it, so no path out of a job can leak.

use core::{mem, time::Duration};

use scopeguard::defer;

use crate::policy::Outcome;
use crate::pool::{
    Pool, PoolClock, PoolError, PoolHandle, clocked::IfTimed, counters::EndReason, events,
};

pub(crate) struct JobGuard<P: PoolHandle> {
    pub(crate) handle: P,
    /// The weight of the slot that is held, or 0.
    weight: u32,
    /// Whether the job has been counted in and not yet out.
    accepted: bool,
    /// When the attempt started, if the pool wants to know.
    started: IfTimed<P::Clock, Option<Duration>>,
}

impl<P: PoolHandle> JobGuard<P> {
    #[inline]
    pub(crate) fn new(handle: P) -> Self {
        Self {
            handle,
            weight: 0,
            accepted: false,
            started: IfTimed::<P::Clock, _>::new(|| None),
        }
    }

    /// Counts a new job in, or as refused if the pool is closed.
    #[inline]
    pub(crate) fn accept(&mut self) -> Result<(), PoolError> {
        self.accepted = self.handle.pool().count_in();
        self.accepted.then_some(()).ok_or(PoolError::Closed)
    }

    /// `new` and `accept` in one, which spares the caller a copy through memory.
    #[inline]
    pub(crate) fn apply(handle: P) -> (Self, bool) {
        let accepted = handle.pool().count_in();
        let mut this = Self::new(handle);
        this.accepted = accepted;
        (this, accepted)
    }

    #[inline]
    pub(crate) fn has_slot(&self) -> bool {
        self.weight != 0
    }

    /// Takes charge of a slot that the queue has handed out.
    #[inline]
    pub(crate) fn occupy(&mut self, weight: u32) {
        self.weight = weight;
    }

    #[inline]
    pub(crate) fn set_started(&mut self, now: Duration) {
        if let Some(started) = self.started.get_mut() {
            *started = Some(now);
        }
    }

    /// Takes over the slot of `other`, a guard of the same pool.
    #[inline]
    pub(crate) fn take_slot_from(&mut self, other: &mut Self) {
        mem::swap(&mut self.weight, &mut other.weight);
        mem::swap(&mut self.started, &mut other.started);
    }

    /// Gives the slot back, if one is held. The job stays accepted.
    #[inline]
    pub(crate) fn vacate(&mut self, outcome: Option<Outcome>) {
        let weight = mem::take(&mut self.weight);
        if weight == 0 {
            return;
        }
        let pool = self.handle.pool();
        let give_back = || {
            pool.queue.rules().vacate(weight);
            pool.queue.release(weight as usize);
        };
        let started = self.started.get_mut().and_then(Option::take);
        let (Some(clocked), Some(started)) = (pool.clocked.get(), started) else {
            return give_back();
        };
        // Last, so that a limit that this outcome lowers holds for the next job. Deferred, because
        // the clock and the wakers that a resize wakes are foreign code.
        defer!(give_back());
        clocked.health.ended(pool, started, weight, outcome);
    }

    /// Gives the slot back and then counts the job out, so that `drain` finds the pool empty.
    #[inline]
    pub(crate) fn end(&mut self, reason: EndReason) {
        scopeguard::guard(self, |this| this.end_vacated(reason)).vacate(None);
    }

    /// All that is left of `end` when the slot has been given back.
    #[inline(always)]
    pub(crate) fn end_vacated(&mut self, reason: EndReason) {
        if mem::take(&mut self.accepted) {
            self.handle.pool().count_out(reason);
        }
    }

    #[cold]
    fn abandon(&mut self) {
        self.end(EndReason::Cancelled);
    }
}

impl<C: PoolClock> Pool<C> {
    #[inline]
    fn count_in(&self) -> bool {
        let is_open = self.counters.arrive();
        if !is_open {
            self.count_out(EndReason::Refused(PoolError::Closed));
        }
        is_open
    }

    #[inline(always)]
    fn count_out(&self, reason: EndReason) {
        self.counters.end(reason);
        self.drains.job_ended(&self.counters);
        if let EndReason::Refused(error) = reason {
            events::refused(error);
        }
    }
}

impl<P: PoolHandle> Drop for JobGuard<P> {
    #[inline]
    fn drop(&mut self) {
        if self.accepted || self.has_slot() {
            self.abandon();
        }
    }
}
