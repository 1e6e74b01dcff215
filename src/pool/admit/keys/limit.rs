//! A pool's slots, conditions and steering, as the scheduler's last limit.

use core::{cell::Cell, time::Duration};

use crate::{
    keyed::{JobRequest, PoolLimit, Reserved, Setback},
    policy::Meter,
    pool::{
        Denial, Pool, PoolClock, PoolError,
        admit::{
            allowance::{Answer, Backlog},
            conditions::Charge,
            mark::Status,
            tokens::{Moment, Tokens},
        },
    },
};

/// What a job has taken besides its slots, for its guard to give back.
#[derive(Clone, Copy, Default)]
pub(crate) struct Started {
    pub(super) at: Duration,
    pub(super) took_tokens: bool,
    pub(super) took_allowance: bool,
}

/// A pool as a [`PoolLimit`]. It lasts for one call of the scheduler, which starts one job at most.
pub(super) struct WholePool<'a, C: PoolClock> {
    pool: &'a Pool<C>,
    started: Cell<Started>,
}

impl<'a, C: PoolClock> WholePool<'a, C> {
    #[inline]
    pub(super) fn of(pool: &'a Pool<C>) -> Self {
        Self {
            pool,
            started: Cell::default(),
        }
    }

    #[inline]
    pub(super) fn started(&self) -> Started {
        self.started.get()
    }
}

impl<C: PoolClock> PoolLimit for WholePool<'_, C> {
    fn judge(&self, request: &JobRequest) -> Result<(), PoolError> {
        let &JobRequest {
            weight,
            ref costs,
            epoch,
            role,
            ..
        } = request;
        let rules = self.pool.rules();
        let verdict = match rules.steering().apply(Status::Waiting { epoch, role }) {
            Status::Waiting { .. } if self.pool.is_shut_down() => Err(Status::Closed),
            Status::Waiting { .. } => rules.check(weight, Some(costs)),
            refusal => Err(refusal),
        };
        verdict.map_err(|status| self.pool.error(status, weight, costs))?;
        self.pool.check_rate_cost(costs)?;
        (self.pool.allowance()).map_or(Ok(()), |fleet| fleet.check(weight, costs))
    }

    fn free_slots(&self) -> usize {
        self.pool.queue.balance().max(0) as usize
    }

    fn check(
        &self,
        request: &JobRequest,
        reserved: &Reserved,
        now: Duration,
    ) -> Result<(), Denial> {
        // A job that is heavier than an adaptive limit needs only all of it.
        let needed = self.pool.limit().min(request.weight as usize);
        if self.pool.queue.balance() < needed as isize || self.pool.is_paused() {
            return Err(Denial::Full);
        }
        let Some(conditions) = self.pool.rules().active_conditions() else {
            return Ok(());
        };
        // A fleet cannot set room aside, so it is asked for one job at a time.
        if conditions.allowance.get().is_some() && reserved.jobs > 0 {
            return Err(Denial::OutOfTokens { retry_after: None });
        }
        conditions.check_beside(&request.costs, reserved, now)
    }

    fn reserve(&self, weight: u32) -> bool {
        self.pool.take_slot(weight)
    }

    fn commit(&self, request: &JobRequest, moment: &Moment, backlog: u32) -> Result<(), Setback> {
        if self.pool.is_paused() {
            return Err(Setback::Changed);
        }
        let mut started = Started {
            at: moment.now,
            ..Started::default()
        };
        if let Some(conditions) = self.pool.rules().active_conditions() {
            conditions
                .take(Charge {
                    costs: &request.costs,
                    moment,
                })
                .map_err(|_| Setback::Changed)?;
            started.took_tokens = true;
            // Last, because the fleet's tokens are the dearest to give back.
            if let Some(fleet) = conditions.allowance.get() {
                let backlog = Backlog {
                    queued: backlog,
                    limit: self.pool.limit(),
                };
                let answer = match fleet.take(request.weight, &request.costs, backlog) {
                    Answer::Now => Ok(()),
                    Answer::Wait(wait) => Err(Setback::Held {
                        until: moment.now.saturating_add(wait),
                    }),
                    Answer::Never(error) => Err(Setback::Refused(error)),
                };
                answer.inspect_err(|_| conditions.give_back(&request.costs, moment.now))?;
                started.took_allowance = true;
            }
        }
        self.started.set(started);
        Ok(())
    }

    fn release(&self, weight: u32) {
        self.pool.rules().vacate(weight);
        self.pool.queue.release(weight as usize);
    }

    fn places(&self) -> u64 {
        self.pool.places()
    }

    fn refill_time(&self, request: &JobRequest) -> Option<Duration> {
        let conditions = self
            .pool
            .conditions()
            .filter(|all| !all.meters.all().is_empty() || all.offers.has_rate_costs())?;
        conditions
            .buckets(&request.costs)
            .map(|(tokens, cost)| tokens.quota().refill_time(cost))
            .max()
    }

    fn has_rate_costs(&self) -> bool {
        (self.pool.conditions()).is_some_and(|all| all.offers.has_rate_costs())
    }

    fn are_meters_full(&self, now: Duration) -> bool {
        let is_full = |tokens: &Tokens| tokens.available(now) == tokens.quota().burst_size();
        self.pool.conditions().is_none_or(|all| {
            let rate = all.rate.get().filter(|_| all.offers.has_rate_costs());
            rate.is_none_or(is_full) && all.meters.all().iter().all(|own| is_full(&own.tokens))
        })
    }

    fn index_of(&self, meter: Meter) -> Option<usize> {
        self.pool.index_of(meter)
    }

    fn is_adaptive(&self) -> bool {
        self.pool.is_adaptive()
    }
}
