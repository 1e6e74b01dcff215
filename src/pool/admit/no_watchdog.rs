//! Stands in for `watchdog` without `std`, where flash counts for more: nobody is ever passed.

use core::time::Duration;

use super::{mark::Position, offers::Offers};
use crate::{
    pool::{Pool, PoolClock},
    queue::Priority,
};

pub(crate) struct Watchdog;

impl Watchdog {
    pub(super) const fn new() -> Self {
        Self
    }

    #[inline(always)]
    pub(super) fn passed(&self) -> u32 {
        0
    }

    #[inline(always)]
    pub(super) fn note_movement(&self) {}

    #[inline(always)]
    pub(super) fn note_choice(&self, _: Priority, _: bool, _: impl Fn(Priority) -> bool) {}

    #[inline(always)]
    pub(super) fn note_arrival(&self, _: Position) {}

    #[inline(always)]
    pub(super) fn owes_reminders(&self) -> bool {
        false
    }

    #[inline(always)]
    pub(super) fn note_answer(&self, _: &Offers) {}
}

impl<C: PoolClock> Pool<C> {
    #[inline(always)]
    pub(super) fn needs_backstop(&self, _: bool) -> bool {
        false
    }

    #[inline(always)]
    pub(super) fn back_of_queue(&self) -> Position {
        Position::Back
    }

    #[inline(always)]
    pub(crate) fn look_in_passing(&self, _: Priority) {}
}

pub(super) struct Lookout;

impl Lookout {
    pub(super) const NEW: Self = Self;

    pub(super) fn has_looked(&self) -> bool {
        false
    }

    pub(super) fn look<C: PoolClock>(&mut self, _: &Pool<C>, _: Duration) -> Duration {
        Duration::MAX
    }
}
