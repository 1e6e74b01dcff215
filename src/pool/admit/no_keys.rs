//! Stands in for `keys/` without `std`, where no pool has keys or a scheduler.

use core::{
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use super::{Admission, Denial};
use crate::{
    clock::Alarm,
    policy::{Meter, Outcome, Report},
    pool::{JobGuard, Pool, PoolClock, PoolError, PoolHandle, handle::SleepOf},
};

const NO_KEYS: &str = "no pool has keys";

#[derive(Clone, Default)]
pub(crate) struct JobKeys {}

impl JobKeys {
    pub(crate) fn note_failure(&mut self) {}

    #[cfg(feature = "alloc")]
    pub(crate) fn set_cost(&mut self, _: Meter, _: u32) {}
}

pub(crate) enum Place {}

pub(crate) struct SchedulerCell;

impl SchedulerCell {
    pub(super) const fn new() -> Self {
        Self
    }
}

impl<C: PoolClock> Pool<C> {
    #[inline(always)]
    pub(super) fn has_waiters_in_scheduler(&self) -> bool {
        false
    }

    #[inline(always)]
    pub(crate) fn queued_in_scheduler(&self) -> usize {
        0
    }

    #[inline(always)]
    pub(crate) fn reschedule(&self) {}

    #[inline(always)]
    pub(crate) fn slots_came_back(&self) {}
}

impl<P: PoolHandle> JobGuard<P> {
    pub(super) fn try_start_in_scheduler(&mut self) -> bool {
        unreachable!("{NO_KEYS}")
    }

    pub(super) fn check_newcomer_at_keys(&self) -> Result<u32, Denial> {
        unreachable!("{NO_KEYS}")
    }

    #[inline(always)]
    pub(in crate::pool) fn is_in_scheduler(&self) -> bool {
        self.place.get().is_some_and(Option::is_some)
    }

    #[inline(always)]
    pub(in crate::pool) fn leave_scheduler(&mut self) {}

    #[inline(always)]
    pub(in crate::pool) fn teaches_keys(&self) -> bool {
        false
    }

    pub(in crate::pool) fn teach_keys(
        &self,
        _: Option<Report>,
        _: Option<Outcome>,
        _: Duration,
    ) -> (Option<Report>, Option<Outcome>) {
        unreachable!("{NO_KEYS}")
    }

    #[inline(always)]
    pub(in crate::pool) fn release_keys(&self, _: Option<Duration>) {}

    pub(in crate::pool) fn keys_delay_left(&self, _: &mut Option<Duration>) -> Option<Duration> {
        unreachable!("{NO_KEYS}")
    }

    pub(in crate::pool) fn keys_have(&self, _: Meter) -> bool {
        unreachable!("{NO_KEYS}")
    }

    #[inline(always)]
    pub(super) fn check_keys(&self) -> Result<(), PoolError> {
        Ok(())
    }
}

impl<P: PoolHandle> Admission<P> {
    pub(super) fn poll_scheduler(
        self: Pin<&mut Self>,
        _: &mut JobGuard<P>,
        _: Pin<&mut Alarm<SleepOf<P>>>,
        _: &mut Context<'_>,
    ) -> Poll<Result<(), PoolError>> {
        unreachable!("{NO_KEYS}")
    }
}
