//! All that a pool asks of a job besides a slot, in a fixed order.
//!
//! A condition is a plain struct in a file of its own. To add one, give it a field here and a line
//! in each of these that applies:
//!
//! | method | the condition |
//! |---|---|
//! | `are_active` | says whether it could hold anything back. If none could, jobs skip the rest |
//! | `check_costs` | refuses for good a job that could never pass. The owner of the lists calls it |
//! | `check` | answers "now" or "not before", and changes nothing |
//! | `check_beside` | the same for a scheduler, which has set tokens aside for jobs that it has granted |
//! | `take`, `give_back` | charges a job as it starts, and undoes that |
//! | `room` | says how many more jobs would surely pass |
//! | `attempt_ended` | hears of each attempt's end, before its slot passes on |
//! | `release_held` | gets back what a job held while it ran. `start.rs` takes it, or with keys `keys/limit.rs`, and notes a [`Held`] |
//!
//! Whatever turns a condition on notes the use of `Capability::Conditions`, or firmware will skip it.
//! Whatever eases a condition, other than the passing of time, then calls [`Pool::recheck`].

use core::time::Duration;

use super::{
    Denial,
    allowance::{Allowance, Reading, WatchId, cell::AllowanceCell},
    bound::QueueCounts,
    delay::Delay,
    keys::SchedulerCell,
    mark::Status,
    meters::{Costs, Meters, Unknown},
    offers::{MAX_OPEN, Offers},
    rate::Rate,
    tokens::{Moment, Tokens},
    watchdog::Watchdog,
};
use crate::{
    policy::{JobCosts, MAX_METERS, Meter, MeterName, Report},
    pool::{Pool, PoolClock, PoolError},
    rate::{Correction, Surplus, TrueCost},
    sync::{AtomicU32, const_fn},
};

/// The four conditions, and then the rest of admission that only a pool with a clock has.
pub(crate) struct Conditions {
    pub(crate) delay: Delay,
    pub(crate) rate: Rate,
    pub(crate) meters: Meters,
    pub(crate) allowance: AllowanceCell,

    #[cfg_attr(not(feature = "std"), expect(dead_code, reason = "keys need `std`"))]
    pub(crate) scheduler: SchedulerCell,
    pub(crate) offers: Offers,
    pub(super) watchdog: Watchdog,
    pub(crate) counts: QueueCounts,
    /// An adaptive limit's ceiling, as far as a weight can reach, or 0.
    pub(crate) ceiling: u32,
    /// How often the limit has been raised. It is only ever compared for equality.
    pub(super) growths: AtomicU32,
}

/// What a job asks of the conditions.
#[derive(Clone, Copy)]
pub(super) struct Charge<'a> {
    pub(super) costs: &'a JobCosts,
    pub(super) moment: &'a Moment,
}

/// What a running job holds of the conditions, a bit for each. Its guard has room for three.
#[derive(Clone, Copy)]
pub(crate) struct Held(pub(crate) u8);

impl Held {
    pub(crate) const ALLOWANCE: Self = Self(1);

    #[inline]
    pub(crate) fn contains(self, part: Self) -> bool {
        self.0 & part.0 != 0
    }
}

/// `take` failed. If it had to give anything back, others may have been turned away meanwhile.
pub(super) struct NotTaken {
    pub(super) gave_back: bool,
}

impl Conditions {
    const_fn! {
        pub(crate) const fn new() -> Self {
            Self {
                delay: Delay::new(),
                rate: Rate::unset(),
                meters: Meters::new(),
                allowance: AllowanceCell::new(),
                scheduler: SchedulerCell::new(),
                offers: Offers::new(),
                watchdog: Watchdog::new(),
                counts: QueueCounts::new(),
                ceiling: 0,
                growths: AtomicU32::new(0),
            }
        }
    }

    #[cfg_attr(not(target_os = "none"), inline)]
    #[cfg_attr(target_os = "none", inline(never))]
    pub(super) fn are_active(&self) -> bool {
        self.rate.get().is_some()
            || !self.meters.all().is_empty()
            || self.delay.is_set()
            || self.allowance.get().is_some()
    }

    #[inline]
    pub(super) fn check_costs(&self, costs: &[u32]) -> Result<(), Status> {
        self.meters.check_costs(costs)
    }

    /// Whether queued jobs must go through `check_costs` again.
    #[inline]
    pub(super) fn take_new_bursts(&self) -> bool {
        self.meters.take_new_bursts()
    }

    /// The meter whose cost has this index.
    pub(super) fn meter_at(&self, index: usize) -> MeterName {
        self.meters.all()[index].name
    }

    /// The index of the meter's cost.
    #[inline]
    pub(crate) fn index_of(&self, meter: Meter) -> Result<usize, Unknown> {
        let own = self.meters.find(meter).map(|(index, _)| index);
        own.or_else(|error| {
            let shared = self.allowance.get().and_then(|fleet| fleet.index_of(meter));
            shared.ok_or(error)
        })
    }

    pub(crate) fn pause_for(&self, delay: Duration, now: Duration) {
        // A fleet's delay is kept there alone, so that whoever lifts it lifts it here too.
        if !(self.allowance.get()).is_some_and(|fleet| fleet.pause_for(delay)) {
            self.delay.extend_to(now.saturating_add(delay));
        }
        // Offers that are turned down together cannot be refunded to the shares exactly.
        self.offers.set_room(0);
    }

    /// The longest of the pool's delay and its fleet's.
    pub(crate) fn delay_left(&self, now: Duration) -> Duration {
        let own = self
            .delay
            .check(now)
            .err()
            .map(|denial| denial.retry_after().unwrap_or(Duration::MAX));
        let shared = self.allowance.get().map(Allowance::delay_left);
        own.max(shared).unwrap_or_default()
    }

    /// The longest wait, for a job that costs 1 on each meter. `None` is never.
    pub(crate) fn ready_in(&self, now: Duration) -> Option<Duration> {
        let costs = &[1; MAX_METERS + 1];
        let of_fleet = self.allowance.get().map_or(Duration::ZERO, |fleet| {
            fleet.delay_left().max(fleet.token_wait(costs))
        });
        let answers = self.buckets(costs);
        let answers = answers.map(|(tokens, cost)| tokens.check(cost, 0, now));
        let longest = answers.fold(self.delay.check(now), Denial::longer);
        let own = longest.map_or_else(|denial| denial.retry_after(), |()| Some(Duration::ZERO));
        Some(own?.max(of_fleet))
    }

    /// The longest wait, for a job that has `ahead` others like it to let by first.
    #[cfg_attr(target_os = "none", inline(never))]
    pub(super) fn check(&self, charge: Charge<'_>, ahead: u32) -> Result<(), Denial> {
        let now = charge.moment.now;
        let mut longest = self.delay.check(now);
        for (tokens, cost) in self.buckets(charge.costs) {
            let answer = tokens.check(cost, u64::from(cost) * u64::from(ahead), now);
            Denial::lengthen(&mut longest, answer);
        }
        longest
    }

    /// `check`, for a job that must leave the `reserved` tokens alone.
    #[cfg(feature = "std")]
    #[inline]
    pub(super) fn check_beside(
        &self,
        costs: &JobCosts,
        reserved: &crate::keyed::Reserved,
        now: Duration,
    ) -> Result<(), Denial> {
        let of_rate = self.rate.get().map(|_| reserved.costs[crate::policy::RATE]);
        let buckets = self
            .buckets(costs)
            .zip(of_rate.into_iter().chain(reserved.costs));
        buckets.fold(
            self.delay.check(now),
            |longest, ((tokens, cost), reserved)| {
                Denial::longer(longest, tokens.check(cost, reserved, now))
            },
        )
    }

    /// Takes from the rate and every meter, or from none. Returns a lower bound on what the rate has left.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub(super) fn take(&self, charge: Charge<'_>) -> Result<Surplus, NotTaken> {
        const NOTHING: NotTaken = NotTaken { gave_back: false };
        let Charge { costs, moment } = charge;
        self.delay.check(moment.now).map_err(|_| NOTHING)?;
        let rate = self.rate.get();
        let surplus = match rate {
            Some(rate) => rate.take(Rate::cost(costs), moment).ok_or(NOTHING)?,
            None => Surplus::UNKNOWN,
        };
        if !self.meters.all().is_empty() {
            self.take_meters(costs, moment, rate.is_some())?;
        }
        Ok(surplus)
    }

    fn take_meters(
        &self,
        costs: &JobCosts,
        moment: &Moment,
        took_rate: bool,
    ) -> Result<(), NotTaken> {
        for (index, (own, &cost)) in self.meters.all().iter().zip(costs).enumerate() {
            if own.tokens.take(cost, moment).is_none() {
                let taken = usize::from(took_rate) + index;
                self.refund_first(taken, costs, moment.now);
                return Err(NotTaken {
                    gave_back: taken > 0,
                });
            }
        }
        Ok(())
    }

    /// Whether a `take` that fails may have something to give back.
    #[inline]
    pub(super) fn takes_in_steps(&self) -> bool {
        !self.meters.all().is_empty()
    }

    /// Undoes a `take`, for a job that did not start after all.
    pub(super) fn give_back(&self, costs: &JobCosts, now: Duration) {
        self.refund_first(usize::MAX, costs, now);
    }

    /// How many more jobs would surely pass, up to `MAX_OPEN`. With meters, a fleet or costs on the rate
    /// that is none, since the next jobs' costs and weights are not known.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub(super) fn room(&self, surplus: Surplus, now: Duration) -> u32 {
        match self.meters.all() {
            [] if self.allowance.get().is_none() => match self.rate.get() {
                Some(_) if self.offers.has_rate_costs() => 0,
                Some(rate) if !surplus.covers(MAX_OPEN) => rate.available_up_to(MAX_OPEN, now),
                _ => MAX_OPEN,
            },
            _ => 0,
        }
    }

    /// Applies a report's figures, and says whether that eased any condition.
    /// `others` is how many more jobs are running.
    fn attempt_ended(
        &self,
        costs: &JobCosts,
        report: &Report,
        others: impl Fn() -> usize,
        started_at: Duration,
        now: Duration,
    ) -> bool {
        if let Some(delay) = report.delay() {
            self.pause_for(delay, now);
        }
        let (mut has_eased, age) = (false, now.saturating_sub(started_at));
        for reading in report.readings() {
            let Ok(index) = self.index_of(reading.meter) else {
                continue;
            };
            let (estimate, cost) = (costs[index], reading.cost.unwrap_or(costs[index]));
            if let Some(allowance) = self.allowance.get() {
                let shared = Reading {
                    age,
                    estimate,
                    cost,
                    remaining: reading.remaining,
                    resets_in: reading.resets_in,
                };
                allowance.report(reading.meter, shared);
            }
            let Some(own) = self.meters.all().get(index) else {
                continue;
            };
            let spent = TrueCost {
                estimate,
                cost,
                age,
            };
            let others = reading.remaining.map_or(0, |_| others() as u64);
            let correction = Correction {
                spent,
                remaining: reading.remaining,
                resets_in: reading.resets_in,
                in_flight: others.saturating_mul(estimate.into()),
            };
            own.tokens.correct(correction, now);
            has_eased |= cost < estimate || reading.resets_in.is_some();
        }
        has_eased
    }

    #[inline]
    pub(super) fn buckets<'a>(
        &'a self,
        costs: &'a JobCosts,
    ) -> impl Iterator<Item = (&'a Tokens, u32)> {
        let meters = self.meters.all().iter().zip(costs);
        let rate = self.rate.get().map(|rate| (rate, Rate::cost(costs)));
        rate.into_iter()
            .chain(meters.map(|(own, &cost)| (&own.tokens, cost)))
    }

    #[cold]
    fn refund_first(&self, buckets: usize, costs: &JobCosts, now: Duration) {
        for (tokens, cost) in self.buckets(costs).take(buckets) {
            tokens.refund(cost, now);
        }
    }
}

impl<C: PoolClock> Pool<C> {
    #[inline]
    pub(crate) fn conditions(&self) -> Option<&Conditions> {
        self.rules().conditions.get()
    }

    #[inline]
    pub(crate) fn allowance(&self) -> Option<&dyn Allowance> {
        self.conditions()?.allowance.get()
    }

    #[inline]
    pub(crate) fn release_held(&self, held: Held, weight: u32, watch: Option<WatchId>) {
        if held.contains(Held::ALLOWANCE) {
            self.allowance()
                .inspect(|fleet| fleet.release(weight, watch));
        }
    }

    /// Gives back what was paid along with `held`, for a job that never began.
    #[inline]
    pub(crate) fn refund_held(&self, held: Held, costs: &Costs) {
        if let Some(fleet) = self.allowance().filter(|_| held.contains(Held::ALLOWANCE)) {
            let _ = costs.known().inspect(|costs| fleet.refund(costs));
        }
    }

    /// Has the jobs that were told to wait ask the conditions again.
    pub(crate) fn recheck(&self) {
        if let Some(conditions) = self.conditions() {
            scopeguard::defer!(self.reschedule());
            conditions.offers.lift_all();
            self.queue.submit();
        }
    }

    /// The place of a job's cost on the meter, if the pool or its fleet has it.
    #[cfg(feature = "alloc")]
    #[inline]
    pub(crate) fn index_of(&self, meter: Meter) -> Option<usize> {
        self.conditions()?.index_of(meter).ok()
    }

    /// Fails if the report names a meter that the pool lacks, unless the job's `keys_have` it.
    pub(crate) fn check_report(
        &self,
        report: &Report,
        keys_have: impl Fn(Meter) -> bool,
    ) -> Result<(), PoolError> {
        let Some(conditions) = self.conditions() else {
            return Ok(());
        };
        for meter in report.readings().map(|reading| reading.meter) {
            let index = conditions.index_of(meter).map(drop);
            index.or_else(|unknown| keys_have(meter).then_some(()).ok_or(unknown))?;
        }
        (report.overflow()).map_or(Ok(()), |max| Err(PoolError::TooManyMeters { max }))
    }

    /// The report with its delay capped, unless it has only an outcome.
    #[inline]
    pub(crate) fn figures_of(&self, report: &Report) -> Option<Report> {
        let clocked = self.clocked.get().filter(|_| report.has_figures())?;
        let mut report = *report;
        let delay = report
            .take_delay()
            .map(|delay| delay.min(clocked.max_retry_after()));
        Some(
            (delay.filter(|delay| !delay.is_zero()))
                .map_or(report, |delay| report.retry_after(delay)),
        )
    }

    /// For a report from `figures_of`. Returns whether the caller must `recheck`.
    pub(crate) fn apply_report(
        &self,
        costs: &Costs,
        report: &Report,
        started_at: Duration,
    ) -> bool {
        let conditions = self.conditions().filter(|_| report.has_figures());
        let (Some(conditions), Ok(costs)) = (conditions, costs.known()) else {
            return false;
        };
        let others = || self.load(self.limit()).1.saturating_sub(1);
        conditions.attempt_ended(costs, report, others, started_at, self.now())
    }

    /// Undoes the charge for a job that was admitted at `now` and never began.
    #[cold]
    pub(crate) fn refund_start(&self, costs: &Costs, now: Duration) {
        if let (Some(conditions), Ok(costs)) = (self.conditions(), costs.known()) {
            conditions.give_back(costs, now);
            self.recheck();
        }
    }
}
