//! Rules that move a pool's limit. They are handed the limit and each job's times, and return the
//! next limit: no clock, no atomics.

mod aimd;
#[cfg(all(test, not(loom)))]
mod edge_tests;
mod gradient;
mod pressure;
#[cfg(all(test, not(loom)))]
mod tests;
mod window;

use core::{fmt, ops::RangeInclusive, time::Duration};

use super::Outcome;
use crate::{
    bounds::{self, InvalidSetting, const_try},
    clock::saturating_nanos,
    queue::MAX_PERMITS,
};
use aimd::Aimd;
use gradient::Gradient;

/// A rule by which a pool finds its own limit, between a floor and a ceiling.
///
/// The rule learns from each job's [`Outcome`]. A success may raise the limit, but never while
/// under half of it is in use. An overload takes a tenth off, once for each round of jobs: those
/// that were already running at the last cut do not cut it again. A failure changes nothing.
///
/// Overloads that are rare (under one job in twenty) and go on at half the limit, or at the floor, are
/// not caused by load. They cut nothing more, for as long as they stay rare.
///
/// To tell such noise from overload, a rule has to try a lower limit, and jobs may queue meanwhile. That
/// happens when rare overloads begin, unless the load is under half of the limit, and under the gradient
/// when all work becomes slower.
///
/// A job whose weight is within the ceiling is never too heavy. While the limit is below its weight,
/// it runs alone.
///
/// ```
/// use permit_pool::{Adaptive, Outcome, Pool, clock::ManualClock};
///
/// # smol::block_on(async {
/// let pool = Pool::builder(20)
///     .clock(ManualClock::new())
///     .adaptive(Adaptive::aimd(2..=200))
///     .build();
///
/// let by_status = |status: &u16| match status {
///     429 | 503 => Outcome::Overload,
///     500.. => Outcome::Failure,
///     _ => Outcome::Success,
/// };
/// pool.job().outcome(by_status).spawn_limited(async { 503 }).await?;
/// assert_eq!(pool.stats().limit, 18);
/// # Ok::<(), permit_pool::PoolError>(()) }).unwrap();
/// ```
#[derive(Clone, Copy)]
#[must_use = "this only describes a rule; pass it to `PoolBuilder::adaptive` or `PerKey::adaptive`"]
pub struct Adaptive {
    /// One word, to keep a pool small.
    name: &'static &'static str,
    floor: usize,
    ceiling: usize,
    /// A pointer and not an enum, so that firmware links only the rule that it names.
    succeeded: fn(&mut Controller, usize, &Sample) -> usize,
}

impl Adaptive {
    /// Additive increase and multiplicative decrease, for a server that refuses what it cannot take.
    ///
    /// The limit rises by one for each round of successes. It waits for 150 successes before it
    /// returns to the value that was last refused, so that refusals stay rare at small limits too.
    ///
    /// It settles just under the point of refusal, with the server's queue full, and is refused now and
    /// then as it looks for more room.
    ///
    /// # Panics
    ///
    /// If `limits` is empty, starts at 0, or ends above the largest limit that a pool can have.
    #[track_caller]
    pub const fn aimd(limits: RangeInclusive<usize>) -> Self {
        bounds::or_panic(Self::try_aimd(limits))
    }

    /// Like [`aimd`](Self::aimd), but returns an error where that panics.
    ///
    /// ```
    /// use permit_pool::Adaptive;
    ///
    /// assert!(Adaptive::try_aimd(2..=200).is_ok());
    /// let error = Adaptive::try_aimd(0..=200).unwrap_err();
    /// assert!(error.to_string().starts_with("an adaptive limit's floor must be from 1"));
    /// ```
    pub const fn try_aimd(limits: RangeInclusive<usize>) -> Result<Self, InvalidSetting> {
        Self::new(&"aimd", limits, Controller::add_one_a_round)
    }

    /// Follows latency, for a server that slows down without refusing.
    ///
    /// The limit settles where successful jobs take 1.3 times as long as on the unloaded server, on
    /// average. To learn that unloaded latency, the rule halves the load for a few rounds now and then,
    /// and whenever latency shifts. It does so only while jobs fill the limit, or once two thirds of
    /// them have been slow for three measurements in a row. Overloads cut the limit as they do for
    /// [`aimd`](Self::aimd), and from then on it climbs no faster than that does. Without them it
    /// settles a little above the server's capacity.
    ///
    /// It suits jobs of one kind. The more their times vary, the longer it measures before each step, so
    /// start it near your best guess. A rare job that takes over 16 times as long as is typical counts
    /// as only four times as long.
    ///
    /// # Panics
    ///
    /// As for [`aimd`](Self::aimd).
    #[track_caller]
    pub const fn gradient(limits: RangeInclusive<usize>) -> Self {
        bounds::or_panic(Self::try_gradient(limits))
    }

    /// Like [`gradient`](Self::gradient), but returns an error where that panics.
    ///
    /// ```
    /// use permit_pool::Adaptive;
    ///
    /// let (floor, ceiling) = (50, 20);
    /// let error = Adaptive::try_gradient(floor..=ceiling).unwrap_err();
    /// assert!(error.to_string().starts_with("an adaptive limit's ceiling must be from 50"));
    /// ```
    pub const fn try_gradient(limits: RangeInclusive<usize>) -> Result<Self, InvalidSetting> {
        Self::new(&"gradient", limits, Controller::follow_latency)
    }

    const fn new(
        name: &'static &'static str,
        limits: RangeInclusive<usize>,
        succeeded: fn(&mut Controller, usize, &Sample) -> usize,
    ) -> Result<Self, InvalidSetting> {
        let (floor, ceiling) = (*limits.start(), *limits.end());
        const_try!(bounds::try_check(
            "an adaptive limit's floor",
            floor,
            1,
            MAX_PERMITS
        ));
        const_try!(bounds::try_check(
            "an adaptive limit's ceiling",
            ceiling,
            floor,
            MAX_PERMITS
        ));
        Ok(Self {
            name,
            floor,
            ceiling,
            succeeded,
        })
    }

    /// The lowest limit that the rule sets.
    pub(crate) const fn floor(&self) -> usize {
        self.floor
    }

    /// The highest limit that the rule sets.
    pub(crate) const fn ceiling(&self) -> usize {
        self.ceiling
    }

    /// Fails unless a pool may start from `limit`.
    pub(crate) const fn check_start(&self, limit: usize) -> Result<(), InvalidSetting> {
        bounds::try_check(
            "an adaptive pool's first limit",
            limit,
            self.floor(),
            self.ceiling(),
        )
    }

    /// Returns the limit that should follow `limit`, now that `job` has ended.
    pub(crate) fn next_limit(&self, state: &mut Controller, limit: usize, job: &Sample) -> usize {
        match job.outcome {
            Outcome::Success => (self.succeeded)(state, limit, job),
            Outcome::Overload => state.cut(limit, job),
            Outcome::Failure => limit,
        }
        .clamp(self.floor, self.ceiling)
    }
}

impl PartialEq for Adaptive {
    fn eq(&self, other: &Self) -> bool {
        (self.name, self.floor, self.ceiling) == (other.name, other.floor, other.ceiling)
    }
}

impl Eq for Adaptive {}

impl fmt::Debug for Adaptive {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Adaptive::{}({}..={})",
            self.name, self.floor, self.ceiling
        )
    }
}

#[cfg(feature = "defmt")]
impl defmt::Format for Adaptive {
    fn format(&self, f: defmt::Formatter<'_>) {
        let (name, floor, ceiling) = (*self.name, self.floor, self.ceiling);
        defmt::write!(f, "Adaptive::{=str}({}..={})", name, floor, ceiling);
    }
}

/// A job that has ended.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sample {
    pub(crate) outcome: Outcome,
    pub(crate) started: Duration,
    pub(crate) ended: Duration,
    pub(crate) weight: usize,
    /// The weight of the jobs that were running as it ended, its own included. It is above the
    /// limit after a cut, and for a heavy job that runs alone.
    pub(crate) in_use: usize,
}

impl Sample {
    fn nanos(&self) -> u64 {
        saturating_nanos(self.ended.saturating_sub(self.started))
    }
}

/// What a rule remembers.
pub(crate) struct Controller {
    aimd: Aimd,
    gradient: Gradient,
    /// The limit that AIMD alone would set, once there has been an overload. The gradient stays
    /// under it, or its large steps would keep running into a server that refuses before it slows.
    safe_limit: Option<usize>,
}

impl Controller {
    pub(crate) const fn new() -> Self {
        Self {
            aimd: Aimd::new(),
            gradient: Gradient::new(),
            safe_limit: None,
        }
    }

    fn cut(&mut self, limit: usize, job: &Sample) -> usize {
        let next = self.aimd.overloaded(limit, job);
        if next < limit {
            self.safe_limit = Some(next);
        }
        next
    }

    fn add_one_a_round(&mut self, limit: usize, job: &Sample) -> usize {
        self.aimd.succeeded(limit, job)
    }

    fn follow_latency(&mut self, limit: usize, job: &Sample) -> usize {
        let wanted = self.gradient.succeeded(limit, job);
        // The floor, or a call of `set_limit`, may have put the limit above the safe one.
        let Some(was_safe) = self.safe_limit.map(|safe| safe.max(limit)) else {
            return wanted;
        };
        let safe = self.aimd.succeeded(was_safe, job);
        self.safe_limit = Some(safe);
        let only_overloads_hold_it =
            limit == was_safe && wanted == limit && !self.gradient.is_probing();
        if only_overloads_hold_it {
            safe
        } else {
            wanted.min(safe)
        }
    }
}

/// Whether `in_use` is enough to show that `limit` is safe, and that more might be wanted.
fn is_well_used(in_use: usize, limit: usize) -> bool {
    in_use >= limit.div_ceil(2)
}
