//! What a pool adds to the queue: a limit, a bound, `clear` and shares.
//!
//! Everything here is Relaxed. A change that the owner must act on is followed by a submit, which
//! publishes it, and the counts are exact because each change is one read-modify-write.

use crate::pool::PoolError;
use crate::{
    policy::Shares,
    queue::{Priority, Rules},
    sync::{AtomicBool, AtomicU32, AtomicUsize, Ordering::Relaxed, const_fn},
};

pub(crate) struct PoolRules {
    limit: AtomicUsize,
    /// How many times the queue has been cleared. It is only ever compared for equality.
    epoch: AtomicU32,
    closed: AtomicBool,
    max_queued: usize,
    queued: AtomicUsize,
    /// The weight in use beyond one for each job. With it the number of running jobs follows from
    /// the balance, and jobs of weight one need no count of their own.
    extra_weight: AtomicUsize,
}

/// Whether a waiter is still in the running, or why not.
#[derive(Clone, Copy)]
pub(crate) enum WaiterStatus {
    /// An accepted job outlasts `close`. A map that waits to start its next input does not.
    Queued {
        epoch: u32,
        accepted: bool,
    },
    Cleared,
    Closed,
    TooHeavy {
        limit: u32,
    },
}

impl WaiterStatus {
    pub(crate) fn into_error(self, weight: u32) -> PoolError {
        match self {
            Self::Cleared => PoolError::Cleared,
            Self::TooHeavy { limit } => PoolError::TooHeavy {
                weight,
                limit: limit as usize,
            },
            Self::Closed | Self::Queued { .. } => PoolError::Closed,
        }
    }
}

pub(crate) struct RulesState {
    shares: Shares,
    // As read at the start of the round. The limit saturates, since weights are no wider.
    limit: u32,
    epoch: u32,
    closed: bool,
    /// No listed waiter is heavier, so most resizes need not look at any.
    heaviest: u32,
}

impl RulesState {
    pub(crate) const fn new(shares: Shares) -> Self {
        Self {
            shares,
            limit: 0,
            epoch: 0,
            closed: false,
            heaviest: 0,
        }
    }
}

impl PoolRules {
    const_fn! {
        pub(crate) const fn new(limit: usize, max_queued: usize) -> Self {
            Self {
                limit: AtomicUsize::new(limit),
                epoch: AtomicU32::new(0),
                closed: AtomicBool::new(false),
                max_queued,
                queued: AtomicUsize::new(0),
                extra_weight: AtomicUsize::new(0),
            }
        }
    }

    #[inline]
    pub(crate) fn limit(&self) -> usize {
        self.limit.load(Relaxed)
    }

    pub(crate) fn replace_limit(&self, old: usize, new: usize) -> bool {
        self.limit
            .compare_exchange(old, new, Relaxed, Relaxed)
            .is_ok()
    }

    #[inline]
    pub(crate) fn epoch(&self) -> u32 {
        self.epoch.load(Relaxed)
    }

    pub(crate) fn clear(&self) {
        self.epoch.fetch_add(1, Relaxed);
    }

    pub(crate) fn close(&self) {
        self.closed.store(true, Relaxed);
    }

    /// Counts a waiter in, unless the bound applies to it and has been reached.
    pub(crate) fn take_place(&self, bounded: bool) -> bool {
        let has_room = |queued| !bounded || queued < self.max_queued;
        self.queued
            .fetch_update(Relaxed, Relaxed, |queued| {
                has_room(queued).then(|| queued + 1)
            })
            .is_ok()
    }

    pub(crate) fn queued(&self) -> usize {
        self.queued.load(Relaxed)
    }

    #[inline]
    pub(crate) fn occupy(&self, weight: u32) {
        if weight > 1 {
            self.extra_weight.fetch_add(weight as usize - 1, Relaxed);
        }
    }

    #[inline]
    pub(crate) fn vacate(&self, weight: u32) {
        if weight > 1 {
            self.extra_weight.fetch_sub(weight as usize - 1, Relaxed);
        }
    }

    pub(crate) fn extra_weight(&self) -> usize {
        self.extra_weight.load(Relaxed)
    }
}

impl Rules for PoolRules {
    type Mark = WaiterStatus;
    type State = RulesState;

    #[inline]
    fn refresh(&self, state: &mut RulesState) -> bool {
        let before = (state.epoch, state.closed);
        state.limit = u32::try_from(self.limit()).unwrap_or(u32::MAX);
        state.epoch = self.epoch();
        state.closed = self.closed.load(Relaxed);
        let stale = before != (state.epoch, state.closed) || state.heaviest > state.limit;
        if stale {
            state.heaviest = 0;
        }
        stale
    }

    #[inline]
    fn judge(state: &mut RulesState, weight: u32, status: WaiterStatus) -> WaiterStatus {
        let WaiterStatus::Queued { epoch, accepted } = status else {
            return status;
        };
        if epoch != state.epoch {
            WaiterStatus::Cleared
        } else if state.closed && !accepted {
            WaiterStatus::Closed
        } else if weight > state.limit {
            let limit = state.limit;
            WaiterStatus::TooHeavy { limit }
        } else {
            state.heaviest = state.heaviest.max(weight);
            status
        }
    }

    #[inline]
    fn is_refusal(status: WaiterStatus) -> bool {
        !matches!(status, WaiterStatus::Queued { .. })
    }

    #[inline]
    fn choose(state: &RulesState, has_waiter: impl Fn(Priority) -> bool) -> Option<Priority> {
        state.shares.next(has_waiter)
    }

    #[inline]
    fn granting(&self, state: &mut RulesState, priority: Priority, weight: u32) {
        state.shares.charge(priority, weight);
        self.occupy(weight);
    }

    fn forgoing(&self, weight: u32) {
        self.vacate(weight);
    }

    #[inline]
    fn leaving(&self) {
        self.queued.fetch_sub(1, Relaxed);
    }
}
