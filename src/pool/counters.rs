//! How many jobs came and how each ended. The pool is idle when the two sides agree.
//!
//! The ends only count up, so a job costs two atomic additions and yet a hand-over between jobs can
//! never look like idleness. A job that is refused takes its arrival back instead, which keeps the
//! counts of refusals out of that comparison.

use super::{Pool, PoolClock, PoolError, events};
use crate::{
    policy::{Outcome, Report},
    sync::{AtomicUsize, Ordering, Total, const_fn},
};

const CLOSED: usize = 1;
/// A drain may be waiting.
#[cfg(feature = "alloc")]
const DRAINING: usize = 2;
const ONE_JOB: usize = 4;

/// The two that every job writes come last, so that in a pool they are next to the balance.
#[cfg_attr(not(target_os = "none"), repr(C))]
pub(super) struct Counters {
    pub(super) closed: Total,
    pub(super) queue_full: Total,
    pub(super) too_heavy: Total,
    pub(super) cleared: Total,
    pub(super) cancelled: Total,
    outcomes: [Total; 3],
    pub(super) completed: Total,
    /// Counts modulo the word, which is enough to compare. It holds `CLOSED` too, so a job is
    /// either refused by `close` or seen by the `drain` that follows it.
    arrived: AtomicUsize,
}

/// What only a pool with a clock can have to count.
pub(super) struct TimedCounters {
    pub(super) queue_timeout: Total,
    pub(super) too_costly: Total,
    pub(super) too_many_keys: Total,
    pub(super) retries: Total,
}

impl TimedCounters {
    const_fn! {
        pub(super) const fn new() -> Self {
            Self {
                queue_timeout: Total::new(),
                too_costly: Total::new(),
                too_many_keys: Total::new(),
                retries: Total::new(),
            }
        }
    }
}

/// How a job ended.
#[derive(Clone, Copy)]
pub(crate) enum EndReason {
    Completed,
    Refused(PoolError),
    Cancelled,
}

impl EndReason {
    #[inline]
    pub(crate) fn of_error(error: PoolError) -> Self {
        match error {
            PoolError::Cancelled | PoolError::Timeout => Self::Cancelled,
            _ => Self::Refused(error),
        }
    }
}

impl Counters {
    const_fn! {
        pub(super) const fn new() -> Self {
            Self {
                arrived: AtomicUsize::new(0),
                completed: Total::new(),
                cancelled: Total::new(),
                outcomes: [Total::new(), Total::new(), Total::new()],
                closed: Total::new(),
                queue_full: Total::new(),
                too_heavy: Total::new(),
                cleared: Total::new(),
            }
        }
    }

    pub(super) fn close(&self) {
        // Release: whoever finds `is_closed` sees what led up to it.
        self.arrived.fetch_or(CLOSED, Ordering::Release);
    }

    #[inline]
    pub(super) fn is_closed(&self) -> bool {
        // Acquire: pairs with `close`.
        self.arrived.load(Ordering::Acquire) & CLOSED != 0
    }

    #[inline]
    pub(super) fn record(&self, outcome: Outcome) {
        self.outcomes[outcome as usize].increment(Ordering::Relaxed);
    }

    pub(super) fn recorded(&self, outcome: Outcome) -> u64 {
        self.outcomes[outcome as usize].get(Ordering::Relaxed)
    }
}

/// One side of the handshake in `drain` is here, and the other is the end of each job.
#[cfg(feature = "alloc")]
impl Counters {
    /// Whether, at some moment in this call, every job that had come had ended.
    ///
    /// That moment is the load of `arrived`, the one count that can fall. Ends are read before it, so
    /// an error in them can only make the pool look busy.
    pub(super) fn is_idle(&self) -> bool {
        // SeqCst: these pair with `count_out`, which also publishes each job's arrival.
        let completed = self.completed.get(Ordering::SeqCst);
        let ended = completed.wrapping_add(self.cancelled.get(Ordering::SeqCst)) as usize;
        ended.wrapping_mul(ONE_JOB) == self.arrived.load(Ordering::SeqCst) & !(CLOSED | DRAINING)
    }

    pub(super) fn announce_drain(&self) {
        self.arrived.fetch_or(DRAINING, Ordering::SeqCst);
    }

    #[inline]
    pub(super) fn may_have_drains(&self) -> bool {
        self.arrived.load(Ordering::SeqCst) & DRAINING != 0
    }

    /// For a caller that then wakes them all.
    pub(super) fn forget_drains(&self) {
        // Relaxed: event-listener has a fence after `listen`, and another before `notify`.
        self.arrived.fetch_and(!DRAINING, Ordering::Relaxed);
    }
}

impl<C: PoolClock> Pool<C> {
    /// Counts a job in, or as refused if the pool is closed.
    #[cfg_attr(not(target_os = "none"), inline)]
    pub(super) fn count_in(&self) -> bool {
        // Late jobs leave the count alone, or a steady stream of them would keep `drain` waiting.
        if self.rules().steering().is_closed() {
            self.count_refusal(PoolError::Closed);
            return false;
        }
        // Relaxed: the job's end publishes it, and `close` is ordered with it by being the same word.
        let flags = self.counters.arrived.fetch_add(ONE_JOB, Ordering::Relaxed);
        let is_open = flags & CLOSED == 0;
        if !is_open {
            self.count_out_refused(PoolError::Closed);
        }
        is_open
    }

    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub(super) fn count_out(&self, reason: EndReason) {
        let total = match reason {
            EndReason::Completed => &self.counters.completed,
            EndReason::Cancelled => &self.counters.cancelled,
            EndReason::Refused(error) => return self.count_out_refused(error),
        };
        // SeqCst: one side of the handshake in `drain`. It also publishes the job's work.
        total.increment(Ordering::SeqCst);
        self.wake_drains();
    }

    #[cold]
    fn count_out_refused(&self, error: PoolError) {
        // In a `defer!`, because `count_refusal` calls a tracing subscriber, which may panic.
        scopeguard::defer! {
            // SeqCst: as in `count_out`.
            self.counters.arrived.fetch_sub(ONE_JOB, Ordering::SeqCst);
            self.wake_drains();
        }
        self.count_refusal(error);
    }

    /// A report that names an unknown meter does not fail its job, whose reply has been paid for.
    pub(super) fn count_if_bad(&self, report: &Report) {
        if let (Some(clocked), Err(error)) =
            (self.clocked.get(), self.check_report(report, |_| false))
        {
            clocked.health.bad_reports.increment(Ordering::Relaxed);
            events::bad_report(error);
        }
    }

    /// Counts a job that was never counted in, or is about to be counted out.
    #[cold]
    pub(crate) fn count_refusal(&self, error: PoolError) {
        let (all, timed) = (
            &self.counters,
            self.clocked.get().map(|clocked| &clocked.counters),
        );
        let total = match (error, timed) {
            (PoolError::QueueFull, _) => &all.queue_full,
            (PoolError::TooHeavy { .. } | PoolError::TooHeavyForKey { .. }, _) => &all.too_heavy,
            (PoolError::Cleared, _) => &all.cleared,
            (PoolError::QueueTimeout, Some(timed)) => &timed.queue_timeout,
            (
                PoolError::TooCostly { .. }
                | PoolError::TooCostlyForRate { .. }
                | PoolError::UnknownMeter { .. },
                Some(timed),
            ) => &timed.too_costly,
            (PoolError::TooManyKeys { .. }, Some(timed)) => &timed.too_many_keys,
            _ => &all.closed,
        };
        total.increment(Ordering::Relaxed);
        events::refused(error);
    }
}
