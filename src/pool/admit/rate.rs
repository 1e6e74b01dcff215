//! The condition of a pool's rate: one token for each start, unless the job has a cost of its own.

use core::time::Duration;

use super::tokens::Tokens;
use crate::{
    policy::{JobCosts, RATE},
    pool::PoolError,
    rate::Quota,
    sync::{Capability, const_fn},
};

pub(crate) struct Rate(Tokens);

impl Rate {
    const_fn! {
        pub(crate) const fn new(quota: Quota) -> Self {
            Self(Tokens::new(quota))
        }
    }

    const_fn! {
        pub(super) const fn unset() -> Self {
            Self(Tokens::unset())
        }
    }

    #[inline]
    pub(crate) fn get(&self) -> Option<&Tokens> {
        self.0.is_set().then_some(&self.0)
    }

    #[inline(always)]
    pub(super) fn cost(costs: &JobCosts) -> u32 {
        if Capability::RateCosts.is_used() {
            costs[RATE]
        } else {
            1
        }
    }

    /// Refuses a cost that is above the rate's `max_cost`.
    #[inline(always)]
    pub(super) fn check_cost(&self, costs: &JobCosts) -> Result<(), PoolError> {
        match Self::cost(costs) {
            0 | 1 => Ok(()),
            cost => match self.get().map(|tokens| tokens.quota().max_cost()) {
                Some(burst) if cost > burst => Err(PoolError::TooCostlyForRate { cost, burst }),
                _ => Ok(()),
            },
        }
    }

    pub(crate) fn set(&self, quota: Quota, now: Duration) {
        Capability::Conditions.note_use();
        self.0.set_quota(quota, now);
    }
}
