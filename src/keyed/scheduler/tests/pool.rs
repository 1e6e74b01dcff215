//! A pool with slots, a rate, one meter and a delay. The scheduler has one, and the model another.

use core::{cell::Cell, time::Duration};

use super::super::{JobRequest, PoolLimit, Reserved, Setback};
use crate::{
    policy::Meter,
    pool::{Denial, Moment, PoolError},
    rate::Quota,
};

/// It keeps its level, where the crate keeps the moment at which it is full. Times are in nanoseconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Bucket {
    /// For one token.
    period: i64,
    pub(super) burst: u32,
    /// In time of refilling. A debt is negative.
    level: i64,
}

impl Bucket {
    pub(super) fn full(period: Duration, burst: u32) -> Self {
        let period = period.as_nanos() as i64;
        Self {
            period,
            burst,
            level: period * i64::from(burst),
        }
    }

    pub(super) fn quota(self) -> Quota {
        Quota::new(1, self.time_for(1)).burst(self.burst)
    }

    pub(super) fn tokens(self) -> u32 {
        (self.level.max(0) / self.period) as u32
    }

    fn time_for(self, tokens: u32) -> Duration {
        Duration::from_nanos(self.period as u64 * u64::from(tokens))
    }

    pub(super) fn wait_for(self, tokens: u64) -> Duration {
        Duration::from_nanos((self.period * tokens as i64 - self.level).max(0) as u64)
    }

    pub(super) fn take(&mut self, tokens: u32) {
        self.level -= self.period * i64::from(tokens);
    }

    pub(super) fn refill(&mut self, time: Duration) {
        let capacity = self.period * i64::from(self.burst);
        self.level = capacity.min(self.level + time.as_nanos() as i64);
    }

    /// Lacks as many tokens as `old`, down to none, and at least what a start `since` ago took.
    pub(super) fn for_key(mut self, old: Option<Self>, since: Option<Duration>) -> Self {
        let missing = |old: Self| (old.period * i64::from(old.burst) - old.level) * self.period;
        let carried = old.map_or(0, |old| (missing(old) + old.period - 1) / old.period);
        let counted = since.map_or(0, |since| self.period - since.as_nanos() as i64);
        self.level = (self.level - carried.max(counted)).max(0);
        self
    }

    /// Has as many tokens as `old`, up to its own burst.
    pub(super) fn after(mut self, old: Option<Self>) -> Self {
        if let Some(old) = old {
            self.level = self
                .level
                .min((old.level * self.period).div_euclid(old.period));
        }
        self
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct FakePool {
    pub(super) limit: u32,
    pub(super) in_use: u32,
    pub(super) rate: Option<Bucket>,
    pub(super) meter: Option<Bucket>,
    /// What is left of it.
    pub(super) delay: Duration,
    pub(super) is_paused: bool,
    pub(super) epoch: u32,
}

impl FakePool {
    pub(super) fn pass(&mut self, time: Duration) {
        self.delay = self.delay.saturating_sub(time);
        self.rate
            .iter_mut()
            .chain(&mut self.meter)
            .for_each(|bucket| bucket.refill(time));
    }

    pub(super) fn judge(&self, request: &JobRequest) -> Result<(), PoolError> {
        let (weight, limit) = (request.weight, self.limit as usize);
        if request.epoch != self.epoch {
            Err(PoolError::Cleared)
        } else if weight > self.limit {
            Err(PoolError::TooHeavy { weight, limit })
        } else {
            Ok(())
        }
    }

    fn check_conditions(&self, request: &JobRequest, reserved: &Reserved) -> Result<(), Denial> {
        let cost = u64::from(request.costs[0]);
        let of_rate = self.rate.map(|rate| rate.wait_for(reserved.jobs + 1));
        let meter = self.meter.filter(|_| cost > 0);
        let of_meter = meter.map(|meter| meter.wait_for(reserved.costs[0] + cost));
        let wait = of_rate.max(of_meter).unwrap_or_default();
        match Some(wait.max(self.delay)) {
            Some(Duration::ZERO) => Ok(()),
            retry_after if self.delay > wait => Err(Denial::Paused { retry_after }),
            retry_after => Err(Denial::OutOfTokens { retry_after }),
        }
    }

    pub(super) fn check(&self, request: &JobRequest, reserved: &Reserved) -> Result<(), Denial> {
        match self.is_paused || self.in_use + request.weight > self.limit {
            true => Err(Denial::Full),
            false => self.check_conditions(request, reserved),
        }
    }

    /// Takes all of the job's tokens, or none.
    pub(super) fn take(&mut self, request: &JobRequest) -> bool {
        if self.is_paused
            || self
                .check_conditions(request, &Reserved::default())
                .is_err()
        {
            return false;
        }
        self.rate.iter_mut().for_each(|rate| rate.take(1));
        self.meter
            .iter_mut()
            .for_each(|meter| meter.take(request.costs[0]));
        true
    }

    pub(super) fn refill_time(&self, request: &JobRequest) -> Option<Duration> {
        let of_meter = self.meter?.time_for(request.costs[0]);
        self.rate.map(|rate| rate.time_for(1)).max(Some(of_meter))
    }

    pub(super) fn is_meter_full(&self) -> bool {
        self.meter.is_none_or(|meter| meter.tokens() == meter.burst)
    }
}

pub(super) fn change<T>(cell: &Cell<FakePool>, change: impl FnOnce(&mut FakePool) -> T) -> T {
    let mut pool = cell.get();
    let output = change(&mut pool);
    cell.set(pool);
    output
}

impl PoolLimit for Cell<FakePool> {
    fn judge(&self, request: &JobRequest) -> Result<(), PoolError> {
        self.get().judge(request)
    }

    fn free_slots(&self) -> usize {
        self.get().limit.saturating_sub(self.get().in_use) as usize
    }

    fn check(&self, request: &JobRequest, reserved: &Reserved, _: Duration) -> Result<(), Denial> {
        self.get().check(request, reserved)
    }

    fn reserve(&self, weight: u32) -> bool {
        change(self, |pool| {
            let fits = pool.in_use + weight <= pool.limit;
            pool.in_use += if fits { weight } else { 0 };
            fits
        })
    }

    fn commit(&self, request: &JobRequest, _: &Moment, _: u32) -> Result<(), Setback> {
        change(self, |pool| pool.take(request))
            .then_some(())
            .ok_or(Setback::Changed)
    }

    fn release(&self, weight: u32) {
        change(self, |pool| pool.in_use -= weight);
    }

    fn places(&self) -> u64 {
        u64::MAX
    }

    fn refill_time(&self, request: &JobRequest) -> Option<Duration> {
        self.get().refill_time(request)
    }

    fn has_rate_costs(&self) -> bool {
        false
    }

    fn are_meters_full(&self, _: Duration) -> bool {
        self.get().is_meter_full()
    }

    fn index_of(&self, _: Meter) -> Option<usize> {
        None
    }

    fn is_adaptive(&self) -> bool {
        false
    }
}
