//! Taking all that a start needs, or none of it: a slot, and the pool's conditions.
//!
//! What has been taken is noted in the job's guard at once, so `vacate` undoes any part of it.

use core::time::Duration;

use super::{
    Denial,
    allowance::{Allowance, Answer, Backlog},
    conditions::{Charge, Conditions, Held},
    mark::{Mark, Position, Status},
    offers::MAX_OPEN,
    tokens::Moment,
};
use crate::{
    policy::JobCosts,
    pool::{JobGuard, JobOptions, Pool, PoolClock, PoolError, PoolHandle, clocked::PresenceOf},
    queue::Priority,
    sync::{Capability, Ordering::Relaxed, Presence},
};

/// Why a job that has a slot may not start.
pub(super) enum Obstacle {
    /// The conditions, which are to be asked again at this time.
    Conditions { due: Duration },
    /// The rate or the fleet will never let it.
    Refused(PoolError),
}

impl<P: PoolHandle> JobGuard<P> {
    /// Starts a job that has no place in the queue, if that overtakes nobody. The error has the
    /// time at which the conditions will let it, if they alone are in the way. See [`Moment::lateness`].
    #[cfg_attr(not(target_os = "none"), inline)]
    pub(super) fn try_start(&mut self, lateness: Duration) -> Result<(), Option<Duration>> {
        let (pool, weight) = (self.handle.pool(), self.options.weight);
        let rules = pool.rules();
        if rules.has_keys() {
            return self.try_start_in_scheduler().then_some(()).ok_or(None);
        }
        pool.capabilities.note_use();
        // `take_slot` alone would let this job overtake a map's claim, or waiters that a condition
        // holds back while slots are free. And only the queue charges a start to its priority's share.
        let is_outranked = rules
            .claims
            .may_outrank(self.options.priority, &rules.shares)
            || (rules.active_conditions().is_some() || !rules.shares.are_strict())
                && rules.has_waiters()
            || self.options.costs().is_err();
        if is_outranked {
            return Err(None);
        }
        if !pool.take_slot(weight) {
            // It may have held slots for an instant, in which the pool was given keys.
            pool.slots_came_back();
            return Err(None);
        }
        self.occupy();
        if self.handle.pool().conditions().is_none() {
            return Ok(());
        }
        // The conditions are read after the slot, so that they show what its last job reported.
        self.take_the_rest(lateness, SlotOrigin::Unqueued)
            .map_err(|obstacle| {
                self.vacate();
                match obstacle {
                    Obstacle::Refused(_) => None,
                    Obstacle::Conditions { due } => Some(due),
                }
            })
    }

    /// Takes from the conditions, for a job that holds a slot. On an error the caller vacates.
    #[cfg_attr(not(target_os = "none"), inline)]
    #[cfg_attr(target_os = "none", inline(never))]
    pub(super) fn take_the_rest(
        &mut self,
        lateness: Duration,
        origin: SlotOrigin,
    ) -> Result<(), Obstacle> {
        let pool = self.handle.pool();
        let is_conditional = pool.rules().active_conditions().is_some();
        let needs_time = is_conditional || pool.measures_time();
        let moment = &Moment {
            now: if needs_time {
                pool.now()
            } else {
                Duration::ZERO
            },
            lateness,
            catch_up: pool.catch_up(),
        };
        if !is_conditional {
            self.note_time(moment.now);
            return Ok(());
        }
        let costs = self.options.costs().unwrap_or_default();
        pool.check_rate_cost(&costs).map_err(Obstacle::Refused)?;
        let charge = Charge {
            costs: &costs,
            moment,
        };
        let wait = |conditions: &Conditions| {
            conditions.offers.set_room(0);
            // They may have eased in this instant, and then the job is due at once.
            let due = conditions
                .check(charge, 0)
                .map_or_else(|denial| denial.due(moment.now), |()| moment.now);
            Obstacle::Conditions { due }
        };
        // Check first where a failed take is dear to undo. With meters it may end in `recheck`, which would
        // offer a queued job the slot again at once. With a fleet, a refund is a call to the server.
        let allowance = pool.allowance();
        if let Some(conditions) = pool.conditions().filter(|all| {
            allowance.is_some() || origin == SlotOrigin::Offered && all.takes_in_steps()
        }) {
            if conditions.check(charge, 0).is_err() {
                // Or a job that the fleet refuses would first wait out the pool's own quota.
                let verdict = allowance.map(|fleet| fleet.check(self.options.weight, &costs));
                verdict.transpose().map_err(Obstacle::Refused)?;
                return Err(wait(conditions));
            }
        }
        if let Some(allowance) = allowance {
            self.take_allowance(allowance, charge, origin)?;
            self.note_held(Held::ALLOWANCE);
        }

        self.note_time(moment.now);

        let pool = self.handle.pool();
        let Some(conditions) = pool.conditions() else {
            return Ok(());
        };
        let surplus = conditions.take(charge).map_err(|not_taken| {
            if not_taken.gave_back {
                pool.recheck();
            }
            wait(conditions)
        })?;
        // Unless the take has shown the room, it is worth counting only if others may be queued behind.
        let is_counted = surplus.covers(MAX_OPEN) || origin == SlotOrigin::Offered;
        conditions.offers.set_room(if is_counted {
            conditions.room(surplus, moment.now)
        } else {
            0
        });
        self.note_tokens();
        Ok(())
    }

    #[inline(never)]
    fn take_allowance(
        &self,
        allowance: &dyn Allowance,
        charge: Charge<'_>,
        origin: SlotOrigin,
    ) -> Result<(), Obstacle> {
        let rules = self.handle.pool().rules();
        // A job that holds an offer still counts as queued.
        let itself = u32::from(origin == SlotOrigin::Offered);
        let backlog = Backlog {
            queued: rules.queued.load(Relaxed).saturating_sub(itself),
            limit: rules.limit(),
        };
        match allowance.take(self.options.weight, charge.costs, backlog) {
            Answer::Now => Ok(()),
            Answer::Wait(wait) => Err(Obstacle::Conditions {
                due: charge.moment.now.saturating_add(wait),
            }),
            Answer::Never(error) => Err(Obstacle::Refused(error)),
        }
    }

    /// Why `try_start` has just failed.
    #[cold]
    pub(crate) fn explain(&self) -> Denial {
        self.check_all().err().unwrap_or(Denial::Full)
    }

    fn check_all(&self) -> Result<(), Denial> {
        let (pool, weight) = (self.handle.pool(), self.options.weight);
        self.check().map_err(Denial::Refused)?;
        if pool.is_paused() {
            return Err(Denial::Paused { retry_after: None });
        }
        let Some(conditions) = pool.conditions() else {
            return Ok(());
        };
        let now = pool.now();
        conditions.delay.check(now)?;
        let known = |wait: Duration| Some(wait).filter(|wait| !wait.is_zero());
        if let retry_after @ Some(_) = pool.allowance().and_then(|it| known(it.delay_left())) {
            return Err(Denial::Paused { retry_after });
        }
        let ahead = match pool.rules().has_keys() {
            true => self.check_newcomer_at_keys(),
            false => Ok(pool.rules().waiters()),
        };
        if pool.idle_slots() >= weight.into() {
            let moment = &Moment {
                now,
                lateness: Duration::ZERO,
                catch_up: Duration::ZERO,
            };
            let costs = &self.options.costs().map_err(Denial::Refused)?;
            let shared = match pool.allowance().and_then(|it| known(it.token_wait(costs))) {
                None => Ok(()),
                retry_after => Err(Denial::OutOfTokens { retry_after }),
            };
            let own = conditions.check(Charge { costs, moment }, ahead.unwrap_or(0));
            return Denial::longer(Denial::longer(own, shared), ahead.map(drop));
        }
        ahead.map(drop)
    }

    /// Refuses a job that could never start.
    #[cfg_attr(not(target_os = "none"), inline)]
    pub(crate) fn check(&self) -> Result<(), PoolError> {
        let (pool, options) = (self.handle.pool(), &self.options);
        if pool.is_shut_down() {
            return Err(PoolError::Closed);
        }
        let costs = options.costs()?;
        let verdict = pool.rules().check(options.weight, Some(&costs));
        verdict.map_err(|status| self.error(status))?;
        pool.check_rate_cost(&costs)?;
        if let Some(allowance) = pool.allowance() {
            allowance.check(options.weight, &costs)?;
        }
        self.check_keys()
    }

    /// The error for a waiter that was refused. One that is still `Waiting` met a shutdown.
    #[cold]
    pub(super) fn error(&self, status: Status) -> PoolError {
        let costs = self.options.costs().unwrap_or_default();
        self.handle
            .pool()
            .error(status, self.options.weight, &costs)
    }
}

/// How a job came by its slot.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum SlotOrigin {
    Unqueued,
    Offered,
}

impl<P: PoolHandle> JobOptions<P> {
    #[inline]
    pub(super) fn mark(&self, status: Status, position: Position) -> Mark<PresenceOf<P::Clock>> {
        let costs = PresenceOf::<P::Clock>::store_copy(|| {
            let costs = self.costs().unwrap_or_default();
            core::array::from_fn(|meter| costs[meter])
        });
        Mark {
            status,
            position,
            costs,
        }
    }

    #[inline]
    pub(super) fn costs(&self) -> Result<JobCosts, PoolError> {
        self.costs
            .get()
            .map_or(Ok(JobCosts::default()), |costs| costs.known().copied())
    }
}

impl<C: PoolClock> Pool<C> {
    #[inline(always)]
    pub(super) fn check_rate_cost(&self, costs: &JobCosts) -> Result<(), PoolError> {
        (self.conditions()).map_or(Ok(()), |all| all.rate.check_cost(costs))
    }

    #[inline]
    pub(super) fn error(&self, status: Status, weight: u32, costs: &JobCosts) -> PoolError {
        match (status, self.conditions()) {
            (Status::Cleared, _) => PoolError::Cleared,
            (Status::TooHeavy { limit }, _) => PoolError::TooHeavy {
                weight,
                limit: limit as usize,
            },
            (Status::TooCostly { meter, burst }, Some(conditions)) => PoolError::TooCostly {
                meter: conditions.meter_at(meter.into()),
                cost: costs[usize::from(meter)],
                burst,
            },
            _ => PoolError::Closed,
        }
    }

    /// Takes `weight` slots if they are free. It does not queue.
    #[cfg_attr(not(target_os = "none"), inline)]
    pub(super) fn take_slot(&self, weight: u32) -> bool {
        let is_taken = weight as usize <= Pool::MAX_LIMIT
            && (self.queue.try_take(weight)
                || self.conditions().is_some()
                    && Capability::Adaptive.is_used()
                    && self.take_every_slot(weight));
        if is_taken {
            self.rules().occupy(weight);
        }
        is_taken
    }

    /// Lets a job that is heavier than an adaptive limit run alone.
    #[inline(never)]
    fn take_every_slot(&self, weight: u32) -> bool {
        let total = || crate::queue::Rules::total_below(self.rules(), weight);
        let Some(all) = total().filter(|all| self.queue.try_take(all.permits)) else {
            return false;
        };
        let limit = all.permits;
        // If the limit has grown meanwhile, those were not all the slots.
        let is_alone = total() == Some(all) && self.queue.reduce((weight - limit) as usize).is_ok();
        if !is_alone {
            self.queue.release(limit as usize);
        }
        is_alone
    }

    /// Lets the queue make its next offer to `priority`.
    pub(super) fn lift_hold(&self, priority: Priority) {
        if let Some(conditions) = self.conditions() {
            conditions.offers.lift(priority);
            self.queue.submit();
        }
    }
}
