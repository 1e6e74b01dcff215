use core::{fmt, mem, time::Duration};

use super::{
    Drains, NoClock, Pool, PoolClock,
    admit::{
        conditions::Conditions,
        rate::Rate,
        rules::{PoolRules, RulesState},
    },
    clocked::{ClockedState, IfTimed},
    counters::Counters,
    health::HistogramStorage,
    run::retries::Retries,
};
use crate::{
    bounds::{self, InvalidSetting},
    clock::Timer,
    metrics::LatencyHistograms,
    policy::{Adaptive, RetryBudget, Shares},
    queue::Queue,
    rate::Quota,
    sync::{Capabilities, Capability, Maybe, const_fn},
};

/// Sets up a [`Pool`], from [`Pool::builder`]. It works in a `static`.
///
/// ```
/// use permit_pool::{Pool, Quota, clock::AsyncIoClock};
///
/// let pool = Pool::builder(20)
///     .max_queued(1000)
///     .clock(AsyncIoClock::new())
///     .rate(Quota::per_second(50).burst(10))
///     .build();
/// ```
#[must_use = "there is no pool until `build` is called"]
pub struct PoolBuilder<C: PoolClock = NoClock> {
    limit: usize,
    max_queued: usize,
    shares: Shares,
    capabilities: Capabilities,
    // These three are `Some` until `build` takes them: a `const fn` cannot move a field out of a
    // value that may have a destructor.
    clock: Option<C>,
    // Made by `clock` and not by `build`, which cannot branch on the clock's type in a `const fn`.
    conditions: Option<IfTimed<C, Conditions>>,
    clocked: Option<IfTimed<C, ClockedState<C>>>,
}

/// Changes a part of a builder with a clock.
macro_rules! change {
    ($part:expr, |$value:ident| $change:expr) => {
        if let Some(part) = &mut $part {
            let $value = part.value_mut();
            $change;
        }
    };
}

impl PoolBuilder {
    pub(super) const fn new(limit: usize) -> Self {
        Self {
            limit,
            max_queued: usize::MAX,
            shares: Shares::STRICT,
            capabilities: Capabilities::NONE,
            clock: Some(NoClock),
            conditions: Some(Maybe::absent()),
            clocked: Some(Maybe::absent()),
        }
    }

    const_fn! {
        /// Gives the pool a clock, which rates, timeouts and retries need. See [`clock`](crate::clock).
        /// Call it before the options that need it, such as [`rate`](PoolBuilder::rate).
        pub const fn clock<C: Timer>(self, clock: C) -> PoolBuilder<C> {
            PoolBuilder {
                limit: self.limit,
                max_queued: self.max_queued,
                shares: self.shares,
                capabilities: self.capabilities,
                clock: Some(clock),
                conditions: Some(Maybe::present(Conditions::new())),
                clocked: Some(Maybe::present(ClockedState::new())),
            }
        }
    }
}

// The bound is on each method, because only then does the compiler show `Timer`'s advice.
impl<C: PoolClock> PoolBuilder<C> {
    const_fn! {
        /// Limits how often jobs start. Each job, and each attempt, takes one token as it starts,
        /// whatever its weight, or else its [`rate_cost`](crate::Job::rate_cost). A job that waits for
        /// tokens is queued like any other, and holds no slot.
        ///
        /// It comes after [`clock`](PoolBuilder::clock), and a second call replaces the first.
        /// [`Pool::set_rate`] changes it later.
        pub const fn rate(self, quota: Quota) -> Self
        where
            C: Timer,
        {
            self.with_rate(quota)
        }
    }

    /// Adds a quota that each job draws on by its own [`cost`](super::Job::cost), which is 1 unless
    /// it says. A job is charged on the rate and on every meter as it starts, or on none.
    ///
    /// One job can cost up to the quota's [`max_cost`](Quota::max_cost). A second call for a meter
    /// replaces the first. This allocates, so it does not work in a `static`.
    ///
    /// With no burst, a million a day is paced at 11.6 tokens a second. For a cap that resets each day,
    /// use [`Quota::fixed_window`].
    ///
    /// ```
    /// use permit_pool::{Meter, Pool, Quota, clock::AsyncIoClock};
    ///
    /// const TOKENS: Meter = Meter::new("tokens");
    /// let pool = Pool::builder(20)
    ///     .clock(AsyncIoClock::new())
    ///     .rate(Quota::per_minute(500))
    ///     .meter(TOKENS, Quota::per_minute(90_000).burst(9_000))
    ///     .build();
    /// ```
    ///
    /// # Panics
    ///
    /// If the pool has four other meters.
    #[cfg(feature = "alloc")]
    #[track_caller]
    pub fn meter(self, meter: crate::Meter, quota: Quota) -> Self
    where
        C: Timer,
    {
        bounds::owned_or_panic(self.try_meter(meter, quota))
    }

    /// Like [`meter`](Self::meter), but returns an error where that panics.
    #[cfg(feature = "alloc")]
    pub fn try_meter(self, meter: crate::Meter, quota: Quota) -> Result<Self, InvalidSetting>
    where
        C: Timer,
    {
        self.with_meter(meter, quota)
    }

    /// The longest delay that one [`Report`](crate::Report) can ask for. The default is an hour. A true
    /// cost is always charged in full, and a job still waits for its own cost, which on a slow quota can
    /// take longer than this.
    pub const fn max_retry_after(self, max: Duration) -> Self
    where
        C: Timer,
    {
        self.with_max_retry_after(max)
    }

    const_fn! {
        /// Bounds the retries of all the pool's jobs by their first attempts, so that an outage does
        /// not multiply the load.
        ///
        /// ```
        /// use permit_pool::{Pool, RetryBudget, clock::AsyncIoClock};
        ///
        /// let pool = Pool::builder(20).clock(AsyncIoClock::new()).retry_budget(RetryBudget::new(10, 10));
        /// ```
        pub const fn retry_budget(self, budget: RetryBudget) -> Self
        where
            C: Timer,
        {
            self.with_retry_budget(budget)
        }
    }

    /// Lets the pool move its own limit, starting from the one that it was given. A job without an
    /// [`outcome`](super::Job::outcome) counts as a success unless it times out, or is a retry or a
    /// tower request that returns an `Err`.
    ///
    /// # Panics
    ///
    /// If the pool's limit is outside the rule's range.
    #[track_caller]
    pub const fn adaptive(self, rule: Adaptive) -> Self
    where
        C: Timer,
    {
        bounds::or_panic(rule.check_start(self.limit));
        self.with_adaptive(rule)
    }

    /// Like [`adaptive`](Self::adaptive), but returns an error where that panics.
    pub fn try_adaptive(self, rule: Adaptive) -> Result<Self, InvalidSetting>
    where
        C: Timer,
    {
        rule.check_start(self.limit)?;
        Ok(self.with_adaptive(rule))
    }

    /// Measures how long jobs wait and run, for [`Pool::latency`]. That costs each job two readings
    /// of the clock, and the pool one allocation.
    #[cfg(feature = "std")]
    pub const fn latency(self) -> Self
    where
        C: Timer,
    {
        self.with_histograms(HistogramStorage::Heap)
    }

    /// Measures how long jobs wait and run, for [`Pool::latency`], with no allocator.
    pub const fn latency_in(self, histograms: &'static LatencyHistograms) -> Self
    where
        C: Timer,
    {
        self.with_histograms(HistogramStorage::Caller(histograms))
    }
}

// Only under this bound alone does the compiler see that the parts for a clock are present.
impl<C: Timer> PoolBuilder<C> {
    const_fn! {
        const fn with_rate(mut self, quota: Quota) -> Self {
            self.capabilities.add(Capability::Conditions);
            change!(self.conditions, |all| all.rate = Rate::new(quota));
            self
        }
    }

    #[cfg(feature = "alloc")]
    fn with_meter(mut self, meter: crate::Meter, quota: Quota) -> Result<Self, InvalidSetting> {
        self.capabilities.add(Capability::Conditions);
        change!(self.conditions, |all| all.meters.add(meter, quota)?);
        Ok(self)
    }

    const fn with_max_retry_after(mut self, max: Duration) -> Self {
        change!(self.clocked, |clocked| clocked.set_max_retry_after(max));
        self
    }

    const_fn! {
        const fn with_retry_budget(mut self, budget: RetryBudget) -> Self {
            change!(self.clocked, |clocked| clocked.retries = Retries::new(Some(budget)));
            self
        }
    }

    const fn with_adaptive(mut self, rule: Adaptive) -> Self {
        let ceiling = match rule.ceiling() {
            ceiling if ceiling < u32::MAX as usize => ceiling as u32,
            _ => u32::MAX,
        };
        self.capabilities.add(Capability::Adaptive);
        change!(self.conditions, |all| all.ceiling = ceiling);
        change!(self.clocked, |clocked| clocked.health.set_adaptive(rule));
        self
    }

    const fn with_histograms(mut self, storage: HistogramStorage) -> Self {
        self.capabilities.add(Capability::Latency);
        change!(self.clocked, |clocked| clocked.health.set_latency(storage));
        self
    }
}

impl<C: PoolClock> PoolBuilder<C> {
    /// Sheds load: while `max` jobs are queued, one that cannot start at once gets
    /// [`QueueFull`](super::PoolError::QueueFull), whatever its priority. With 0, nothing waits.
    /// By default there is no bound.
    ///
    /// It bounds the jobs that would find no slot. Those that would, and wait only for a token or
    /// for the end of a delay, are queued besides.
    ///
    /// A waiting map takes one place, and gets it even when the queue is full.
    ///
    /// ```
    /// use permit_pool::{Pool, PoolError};
    ///
    /// let pool = Pool::builder(1).max_queued(0).build();
    /// let _running = pool.try_reserve()?;
    /// assert_eq!(smol::block_on(pool.spawn_limited(async {})), Err(PoolError::QueueFull));
    /// # Ok::<(), PoolError>(())
    /// ```
    pub const fn max_queued(mut self, max: usize) -> Self {
        self.capabilities.add(Capability::QueueBound);
        self.max_queued = max;
        self
    }

    /// Serves the priorities in proportion, not strictly, so that urgent work cannot starve a batch.
    ///
    /// With `shares(8, 4, 1)` and jobs queued at every priority, high ones get 8 parts in 13 of the
    /// weight that starts. A priority with nothing queued leaves its part to the others, and saves
    /// nothing up.
    ///
    /// ```
    /// use futures_util::future::{join, join_all};
    /// use permit_pool::{Pool, Priority::{High, Low}};
    /// use std::cell::RefCell;
    ///
    /// async fn order(pool: Pool) -> String {
    ///     let log = &RefCell::new(String::new());
    ///     pool.pause(); // so that every job queues
    ///     let jobs = "LLHHHHHH".chars().map(|name| {
    ///         let job = pool.job().priority(if name == 'H' { High } else { Low });
    ///         job.spawn_limited(async move { log.borrow_mut().push(name) })
    ///     });
    ///     join(join_all(jobs), async { pool.resume() }).await;
    ///     log.take()
    /// }
    ///
    /// #[tokio::main(flavor = "current_thread")]
    /// async fn main() {
    ///     assert_eq!(order(Pool::new(1)).await, "HHHHHHLL");
    ///     assert_eq!(order(Pool::builder(1).shares(3, 2, 1).build()).await, "HLHHHLHH");
    /// }
    /// ```
    ///
    /// # Panics
    ///
    /// If a share is 0.
    #[track_caller]
    pub const fn shares(mut self, high: u16, normal: u16, low: u16) -> Self {
        self.capabilities.add(Capability::Shares);
        self.shares = bounds::or_panic(Shares::new(high, normal, low));
        self
    }

    /// Like [`shares`](Self::shares), but returns an error where that panics.
    pub fn try_shares(mut self, high: u16, normal: u16, low: u16) -> Result<Self, InvalidSetting> {
        self.capabilities.add(Capability::Shares);
        self.shares = Shares::new(high, normal, low)?;
        Ok(self)
    }

    const_fn! {
        /// Makes the pool.
        pub const fn build(mut self) -> Pool<C> {
            let conditions = self.conditions.take().unwrap();
            let rules = PoolRules::new(self.limit, self.max_queued, self.shares, conditions);
            let pool = Pool {
                queue: Queue::with_rules(self.limit, rules, RulesState::new()),
                counters: Counters::new(),
                capabilities: self.capabilities,
                drains: Drains::new(),
                clock: self.clock.take().unwrap(),
                clocked: self.clocked.take().unwrap(),
            };
            // It owns nothing now, and a `const fn` cannot drop it.
            mem::forget(self);
            pool
        }
    }
}

impl<C: PoolClock> fmt::Debug for PoolBuilder<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PoolBuilder")
            .field("limit", &self.limit)
            .field("max_queued", &self.max_queued)
            .finish_non_exhaustive()
    }
}
