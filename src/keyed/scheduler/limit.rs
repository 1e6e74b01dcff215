//! The slots, rate, meters and delay of a key, a second key or an upstream.
//!
//! A job passes a limit in four steps: `check` finds room, `reserve` sets the room aside, `commit`
//! dates the tokens as the job starts, and `release` frees the slots as it ends.

use core::time::Duration;
use std::{boxed::Box, vec::Vec};

use super::{
    super::{KeyStats, PerKey},
    adapted::Adapted,
    nanos::Nanos,
    plans::{KeyPlan, PlannedQuota},
    remainders::Spending,
    way::Usage,
};
use crate::{
    policy::{MAX_METERS, Meter},
    pool::{Denial, Moment, PoolError},
    rate::{Correction, SavedPool, Ticks, TokenRequest},
    sync::Arc,
};

#[derive(Clone, Copy)]
#[repr(Rust, packed(8))]
struct KeyBucket {
    full_at: Ticks,
    /// The tokens that stay in it for jobs which have reserved and not started.
    reserved: u64,
}

impl KeyBucket {
    fn at(full_at: Ticks) -> Self {
        let reserved = 0;
        Self { full_at, reserved }
    }
}

pub(super) struct Limit {
    pub(super) plan: Arc<KeyPlan>,
    /// One for each of the plan's quotas.
    buckets: Box<[KeyBucket]>,
    pub(super) adapted: Option<Box<Adapted>>,
    /// The weight of the jobs that have reserved or started, and their number.
    pub(super) in_use: usize,
    pub(super) running: u32,
    /// Those of them that have not started.
    reserved: u32,
    /// A bit for each bucket whose last start left some catching up to do: see `Moment::request`.
    behind: u8,
    paused_until: Nanos,
    /// `NEVER` until there has been one.
    last_start: Nanos,
}

impl Limit {
    pub(super) fn new(plan: Arc<KeyPlan>, now: Duration) -> Self {
        let first = |quota: &PlannedQuota| KeyBucket::at(quota.gcra.first_full_at(now));
        Self {
            buckets: plan.quotas.iter().map(first).collect(),
            adapted: None,
            in_use: 0,
            running: 0,
            reserved: 0,
            behind: 0,
            paused_until: Nanos::ZERO,
            last_start: Nanos::NEVER,
            plan,
        }
    }

    #[inline]
    pub(super) fn per_key(&self) -> &PerKey {
        &self.plan.per_key
    }

    #[inline]
    fn quotas(&self) -> impl Iterator<Item = (&PlannedQuota, KeyBucket)> {
        self.plan.quotas.iter().zip(self.buckets.iter().copied())
    }

    #[inline]
    fn quotas_mut(&mut self) -> impl Iterator<Item = (&PlannedQuota, &mut KeyBucket)> {
        self.plan.quotas.iter().zip(&mut self.buckets)
    }

    #[inline]
    pub(super) fn slots(&self) -> usize {
        let adapted = self.adapted.as_ref().map(|adapted| adapted.limit);
        adapted.unwrap_or(self.per_key().limit)
    }

    #[inline]
    pub(super) fn free_slots(&self) -> usize {
        self.slots().saturating_sub(self.in_use)
    }

    #[inline]
    pub(super) fn has_reservations(&self) -> bool {
        self.reserved > 0
    }

    /// Why the job could never pass, if that is so.
    #[inline]
    pub(super) fn judge(&self, job: &Usage<'_>) -> Result<(), PoolError> {
        let (weight, limit) = (job.weight(), self.per_key().max_weight());
        if weight as usize > limit {
            return Err(PoolError::TooHeavyForKey { weight, limit });
        }
        for quota in &self.plan.quotas {
            let (cost, burst) = (job.cost(quota.meter()), quota.gcra.max_cost());
            if cost > burst {
                return Err(match quota.meter {
                    Some((_, meter)) => PoolError::TooCostly { meter, cost, burst },
                    None => PoolError::TooCostlyForRate { cost, burst },
                });
            }
        }
        Ok(())
    }

    #[inline]
    pub(super) fn delay_left(&self, now: Duration) -> Option<Duration> {
        match self.paused_until {
            Nanos::ZERO => None,
            Nanos::NEVER => Some(Duration::MAX),
            until => until.get().checked_sub(now).filter(|left| !left.is_zero()),
        }
    }

    /// The longest wait, for a job that has `ahead` others like it to let by first.
    #[inline(always)]
    pub(super) fn check(&self, job: &Usage<'_>, ahead: u32, now: Duration) -> Result<(), Denial> {
        let (weight, ahead) = (job.weight(), u64::from(ahead));
        // A job that is heavier than an adaptive limit needs only all of it.
        let may_run_alone =
            || self.in_use == 0 && ahead == 0 && weight as usize <= self.per_key().max_weight();
        let mut longest = match self.delay_left(now) {
            Some(left) => Err(Denial::Paused {
                retry_after: (left != Duration::MAX).then_some(left),
            }),
            None if ahead + u64::from(weight) <= self.free_slots() as u64 || may_run_alone() => {
                Ok(())
            }
            None => return Err(Denial::KeyFull),
        };
        for (quota, bucket) in self.quotas() {
            let cost = job.cost(quota.meter());
            let request = TokenRequest {
                reserved: bucket.reserved.saturating_add(ahead * u64::from(cost)),
                ..TokenRequest::new(cost, now)
            };
            let answer = quota.gcra.take(bucket.full_at, request);
            longest = Denial::longer(longest, answer.map(drop).map_err(Denial::of_tokens));
        }
        longest
    }

    /// How many such jobs could start at once.
    pub(super) fn room(&self, job: &Usage<'_>, now: Duration) -> u64 {
        let by_tokens = self.quotas().filter_map(|(quota, bucket)| {
            let tokens = quota.gcra.available(bucket.full_at, now, bucket.reserved);
            tokens.checked_div(job.cost(quota.meter())).map(u64::from)
        });
        by_tokens.fold(self.free_slots() as u64 / u64::from(job.weight()), u64::min)
    }

    #[inline]
    pub(super) fn reserve(&mut self, job: &Usage<'_>) {
        self.in_use += job.weight() as usize;
        self.running += 1;
        self.reserved += 1;
        self.reserve_tokens(job);
    }

    /// The part of `reserve` that must be done again after `set`, which makes the buckets anew.
    #[inline]
    pub(super) fn reserve_tokens(&mut self, job: &Usage<'_>) {
        for (quota, bucket) in self.quotas_mut() {
            bucket.reserved += u64::from(job.cost(quota.meter()));
        }
    }

    /// Undoes `reserve`.
    pub(super) fn cancel(&mut self, job: &Usage<'_>) {
        for (quota, bucket) in self.quotas_mut() {
            bucket.reserved -= u64::from(job.cost(quota.meter()));
        }
        self.reserved -= 1;
        self.release(job.weight());
    }

    /// It fails if a delay, a new quota or a true cost has come since `check`.
    #[inline]
    pub(super) fn can_commit(&self, job: &Usage<'_>, now: Duration) -> bool {
        self.delay_left(now).is_none()
            && self.quotas().all(|(quota, bucket)| {
                let request = TokenRequest::new(job.cost(quota.meter()), now);
                quota.gcra.take(bucket.full_at, request).is_ok()
            })
    }

    /// For a job that `can_commit`.
    #[inline]
    pub(super) fn commit(&mut self, job: &Usage<'_>, moment: &Moment) {
        let (was_behind, mut behind) = (self.behind, 0);
        for (at, (quota, bucket)) in self.quotas_mut().enumerate() {
            let (cost, gcra) = (job.cost(quota.meter()), quota.gcra);
            let request = moment.request(cost, gcra, bucket.full_at, was_behind >> at & 1 != 0);
            let full_at = gcra.take(bucket.full_at, request);
            let full_at = full_at.unwrap_or_else(|_| gcra.charge(bucket.full_at, moment.now, cost));
            behind |= u8::from(cost > 0 && full_at < gcra.ticks(moment.now)) << at;
            bucket.full_at = full_at;
            bucket.reserved -= u64::from(cost);
        }
        self.reserved -= 1;
        (self.behind, self.last_start) = (behind, Nanos::of(moment.now));
    }

    #[inline]
    pub(super) fn release(&mut self, weight: u32) {
        self.in_use -= weight as usize;
        self.running -= 1;
    }

    /// Returns the tokens of a job that committed at `taken_at` and never began.
    pub(super) fn refund(&mut self, job: &Usage<'_>, taken_at: Duration) {
        for (quota, bucket) in self.quotas_mut() {
            let cost = job.cost(quota.meter());
            bucket.full_at = quota.gcra.refund(bucket.full_at, taken_at, cost);
        }
    }

    /// Says whether this limit has the meter. It fills in `in_flight`.
    pub(super) fn correct(&mut self, meter: Meter, correction: Correction, now: Duration) -> bool {
        let Some(at) = self.plan.position(Some(meter)) else {
            return false;
        };
        let others = u64::from(self.running - self.reserved).saturating_sub(1);
        let correction = Correction {
            in_flight: others * u64::from(correction.spent.estimate),
            ..correction
        };
        let (gcra, bucket) = (self.plan.quotas[at].gcra, &mut self.buckets[at]);
        bucket.full_at = gcra.correct(bucket.full_at, now, correction);
        true
    }

    /// How long the slowest bucket takes to regain what the job costs. `None` if there is no meter,
    /// nor a rate on which jobs have costs of their own.
    pub(super) fn refill_time(&self, job: &Usage<'_>) -> Option<Duration> {
        if self.plan.quotas.last()?.meter.is_none() && !job.pool.has_rate_costs() {
            return None;
        }
        let times = self.per_key().quotas();
        times
            .map(|(meter, quota)| quota.refill_time(job.cost(meter)))
            .max()
    }

    pub(super) fn pause_until(&mut self, deadline: Duration) {
        self.paused_until = self.paused_until.max(Nanos::of(deadline));
    }

    pub(super) fn end_delay(&mut self) {
        self.paused_until = Nanos::ZERO;
    }

    /// What each meter has spent carries over, and the rate counts at least the last start. The caller
    /// then has each grant `reserve_tokens` again.
    ///
    /// `may_have_left` is true of a key that is not pinned. A sweep could have removed it, so a bucket with nothing
    /// to remember begins as a new key's would.
    pub(super) fn set(&mut self, plan: Arc<KeyPlan>, may_have_left: bool, now: Duration) {
        let last_start = self.has_started().then(|| self.last_start.get());
        let carry = |new: &PlannedQuota| {
            let old = self.quotas().find(|(old, _)| old.meter() == new.meter());
            let carried = old
                .map(|(old, bucket)| (old.gcra, bucket.full_at))
                .filter(|&(old, full_at)| {
                    !may_have_left || last_start.is_some() && old.until_idle(full_at, now).is_some()
                })
                .map(|(old, full_at)| old.carry_spent(full_at, now, new.gcra, u32::MAX));
            let counted = last_start
                .filter(|_| new.meter.is_none() && !new.gcra.quota().starts_empty())
                .map(|at| new.gcra.after_start(at, now));
            KeyBucket::at(match (carried, counted) {
                (Some(carried), Some(counted)) if !new.gcra.is_fixed_window() => {
                    carried.max(counted)
                }
                _ => carried.or(counted).unwrap_or(new.gcra.first_full_at(now)),
            })
        };
        (self.buckets, self.behind) = (plan.quotas.iter().map(carry).collect(), 0);
        let slots = |per_key: &PerKey| (per_key.limit, per_key.adaptive);
        if slots(&plan.per_key) != slots(self.per_key()) {
            let restart = |adapted: &mut Box<Adapted>| adapted.restart(plan.per_key.limit);
            self.adapted.iter_mut().for_each(restart);
        }
        self.plan = plan;
    }

    pub(super) fn has_started(&self) -> bool {
        self.last_start != Nanos::NEVER
    }

    pub(super) fn spending(&self) -> Vec<Spending> {
        let spending = |(quota, bucket): (&PlannedQuota, KeyBucket)| Spending {
            meter: quota.meter(),
            gcra: quota.gcra,
            full_at: bucket.full_at,
        };
        self.quotas().map(spending).collect()
    }

    /// For what `spending` returned.
    pub(super) fn set_spending(&mut self, spending: &[Spending]) {
        for (bucket, own) in self.buckets.iter_mut().zip(spending) {
            bucket.full_at = own.full_at;
        }
    }

    /// Adds to what each bucket has spent. One that started empty did so for want of a history, which
    /// the `first` restoring brings.
    pub(super) fn restore(
        &mut self,
        saved: &SavedPool,
        elapsed: Duration,
        is_first: bool,
        now: Duration,
    ) {
        let is_fresh = is_first && !self.has_started();
        for (quota, bucket) in self.quotas_mut() {
            if let Some(spent) = quota
                .meter()
                .map_or(saved.rate, |meter| saved.meter(meter.name()))
            {
                let own = (!is_fresh).then_some(bucket.full_at);
                bucket.full_at = quota.gcra.restore(own, now, spent, elapsed);
            }
        }
    }

    /// From when on a limit with no job has nothing to remember.
    pub(super) fn forgettable_at(&self, now: Duration) -> Duration {
        let refills = self.quotas().filter_map(|(quota, bucket)| {
            let ticks = quota.gcra.until_idle(bucket.full_at, now)?;
            Some(now.saturating_add(quota.gcra.duration(ticks)))
        });
        let learned = self.adapted.as_ref();
        refills
            .chain(learned.and_then(|adapted| adapted.kept_until(self.per_key())))
            .fold(self.paused_until.get(), Duration::max)
    }

    pub(super) fn stats(&self, queued: u32, now: Duration) -> KeyStats {
        let mut stats = KeyStats {
            limit: self.slots(),
            running: self.running as usize,
            in_use: self.in_use,
            queued: queued as usize,
            tokens: None,
            paused_for: self.delay_left(now),
            meters: [None; MAX_METERS],
        };
        let mut meters = stats.meters.iter_mut();
        for (quota, bucket) in self.quotas() {
            let tokens = quota.gcra.available(bucket.full_at, now, bucket.reserved);
            match quota
                .meter()
                .and_then(|meter| Some((meter, meters.next()?)))
            {
                Some((meter, own)) => *own = Some((meter, tokens)),
                None => stats.tokens = Some(tokens),
            }
        }
        stats
    }
}
