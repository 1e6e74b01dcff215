//! How many jobs came and how each ended. The pool is idle when the two sides agree.
//!
//! Both sides only count up, so a job costs two atomic additions and yet a hand-over between
//! jobs can never look like idleness.

use super::PoolError;
use crate::{
    policy::Outcome,
    sync::{AtomicUsize, Ordering, Total, const_fn},
};

const CLOSED: usize = 1;
const ONE_JOB: usize = 2;

pub(super) struct Counters {
    /// Counts modulo the word, which is enough to compare. It holds `CLOSED` too, so a job is
    /// either refused by `close` or seen by the `drain` that follows it.
    arrived: AtomicUsize,
    ended: [Total; 3],
    outcomes: [Total; 3],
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
    pub(crate) fn of<T>(result: &Result<T, PoolError>) -> Self {
        result
            .as_ref()
            .map_or_else(|&error| Self::of_error(error), |_| Self::Completed)
    }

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
                ended: [Total::new(), Total::new(), Total::new()],
                outcomes: [Total::new(), Total::new(), Total::new()],
            }
        }
    }

    /// Counts a job in, and says whether it came before `close`. Either way it must be ended.
    #[inline]
    pub(super) fn arrive(&self) -> bool {
        // Relaxed: `end` publishes it, and `close` is ordered with it by being the same word.
        self.arrived.fetch_add(ONE_JOB, Ordering::Relaxed) & CLOSED == 0
    }

    pub(super) fn close(&self) {
        self.arrived.fetch_or(CLOSED, Ordering::Relaxed);
    }

    #[inline]
    pub(super) fn is_closed(&self) -> bool {
        self.arrived.load(Ordering::Relaxed) & CLOSED != 0
    }

    #[inline]
    pub(super) fn end(&self, reason: EndReason) {
        let [completed, refused, cancelled] = &self.ended;
        let total = match reason {
            EndReason::Completed => completed,
            EndReason::Refused(_) => refused,
            EndReason::Cancelled => cancelled,
        };
        // SeqCst: one side of the handshake in `drain`. It also publishes the job's work.
        total.increment(Ordering::SeqCst);
    }

    /// Completed, refused and cancelled.
    pub(super) fn ended(&self) -> [u64; 3] {
        self.ended
            .each_ref()
            .map(|total| total.get(Ordering::Relaxed))
    }

    /// Whether, at some moment in this call, every job that had come had ended.
    #[cfg(feature = "alloc")]
    pub(super) fn is_idle(&self) -> bool {
        // SeqCst: pairs with `end`. Ends are read first, so each one's arrival is seen below.
        let ends = self.ended.iter().map(|total| total.get(Ordering::SeqCst));
        let ended = (ends.sum::<u64>() as usize).wrapping_mul(ONE_JOB);
        ended == self.arrived.load(Ordering::Relaxed) & !CLOSED
    }

    #[inline]
    pub(super) fn record(&self, outcome: Outcome) {
        self.outcomes[outcome as usize].increment(Ordering::Relaxed);
    }

    pub(super) fn recorded(&self, outcome: Outcome) -> u64 {
        self.outcomes[outcome as usize].get(Ordering::Relaxed)
    }
}
