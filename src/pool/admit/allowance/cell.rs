//! Where a pool keeps its allowance, and what the companion crate needs to put one there.

use std::{boxed::Box, sync::OnceLock};

use super::Allowance;
use crate::{
    clock::Timer,
    policy::{Meter, MeterName},
    pool::{Pool, PoolError},
    sync::const_fn,
};

/// Names what an allowance keeps in order to wake one running job.
pub type WatchId = core::num::NonZeroU32;

/// `PoolError::TooHeavy`, which another crate cannot build.
pub fn too_heavy(weight: u32, limit: usize) -> PoolError {
    PoolError::TooHeavy { weight, limit }
}

/// `PoolError::TooCostly`, likewise, or without a meter `TooCostlyForRate`.
pub fn too_costly(meter: Option<Meter>, cost: u32, burst: u32) -> PoolError {
    match meter.map(MeterName::of) {
        Some(meter) => PoolError::TooCostly { meter, cost, burst },
        None => PoolError::TooCostlyForRate { cost, burst },
    }
}

/// The pool's own meters, in the order of a job's costs.
pub fn meters_of<C: Timer>(pool: &Pool<C>) -> impl Iterator<Item = Meter> {
    pool.timed_conditions()
        .meters
        .all()
        .iter()
        .map(|own| own.name.meter())
}

/// Whether the pool has an allowance.
pub fn is_set<C: Timer>(pool: &Pool<C>) -> bool {
    pool.timed_conditions().allowance.get().is_some()
}

/// Puts all later starts under `allowance`, unless the pool has one. Says whether it did.
pub fn set<C: Timer>(pool: &Pool<C>, allowance: impl Allowance + 'static) -> bool {
    let cell = &pool.timed_conditions().allowance;
    let is_new = cell.0.set(Box::new(allowance)).is_ok();
    if is_new {
        // So that jobs which are waiting already listen to the fleet too.
        pool.have_scheduler_hear_of_leave();
        pool.recheck();
    }
    is_new
}

pub(crate) struct AllowanceCell(OnceLock<Box<dyn Allowance>>);

// So that a pool stays `UnwindSafe`, which a box of a trait object is not by itself.
impl core::panic::UnwindSafe for AllowanceCell {}

impl AllowanceCell {
    const_fn! {
        pub(crate) const fn new() -> Self {
            Self(OnceLock::new())
        }
    }

    #[inline]
    pub(crate) fn get(&self) -> Option<&dyn Allowance> {
        self.0.get().map(Box::as_ref)
    }
}
