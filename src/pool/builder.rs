use core::{fmt, mem::ManuallyDrop};

use super::{
    Drains, NoClock, Pool, PoolClock,
    admit::rules::{PoolRules, RulesState},
    clocked::{ClockedOptions, ClockedState, IfTimed},
    counters::Counters,
    health::HistogramStorage,
};
use crate::{
    LatencyHistograms, bounds,
    clock::Timer,
    policy::{Adaptive, Shares},
    queue::Queue,
    rate::Quota,
    sync::{Maybe, const_fn},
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
///
/// A builder that is dropped unbuilt leaks its clock, because a `const fn` cannot take apart a
/// value that has a destructor.
#[must_use = "there is no pool until `build` is called"]
pub struct PoolBuilder<C: PoolClock = NoClock> {
    pub(super) limit: usize,
    max_queued: usize,
    shares: Shares,
    pub(super) timed: ClockedOptions,
    clock: ManuallyDrop<C>,
    clocked: ManuallyDrop<IfTimed<C, ClockedState>>,
}

impl PoolBuilder {
    #[track_caller]
    pub(super) const fn new(limit: usize) -> Self {
        Pool::check_limit(limit);
        Self {
            limit,
            max_queued: usize::MAX,
            shares: Shares::STRICT,
            timed: ClockedOptions::NONE,
            clock: ManuallyDrop::new(NoClock),
            clocked: ManuallyDrop::new(Maybe::absent()),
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
                timed: self.timed,
                clock: ManuallyDrop::new(clock),
                clocked: ManuallyDrop::new(Maybe::present(ClockedState::new(self.timed))),
            }
        }
    }
}

// The bound is on each method, because only then does the compiler show `Timer`'s advice.
impl<C: PoolClock> PoolBuilder<C> {
    const_fn! {
        /// Limits how often jobs start. Each job, and each attempt, takes its slot and then one
        /// token, whatever its weight. Tokens go first in, first out.
        ///
        /// It comes after [`clock`](PoolBuilder::clock), and cannot be changed once the pool is built.
        pub const fn rate(mut self, quota: Quota) -> Self
        where
            C: Timer,
        {
            self.timed.rate = Some(quota);
            self.retimed()
        }
    }
}

impl<C: PoolClock> PoolBuilder<C> {
    const_fn! {
        /// Lets the pool move its own limit, starting from the one that it was given. A job
        /// without an [`outcome`](super::Job::outcome) counts as a success unless it times out.
        ///
        /// # Panics
        ///
        /// If the pool's limit is outside the rule's range.
        #[track_caller]
        pub const fn adaptive(mut self, rule: Adaptive) -> Self
        where
            C: Timer,
        {
            rule.check_start(self.limit);
            self.timed.adaptive = Some(rule);
            self.retimed()
        }
    }

    const_fn! {
        /// Measures how long jobs wait and run, for [`Pool::latency`]. That costs each job two
        /// readings of the clock, and the pool one allocation.
        #[cfg(feature = "std")]
        pub const fn latency(mut self) -> Self
        where
            C: Timer,
        {
            self.timed.latency = Some(HistogramStorage::Heap);
            self.retimed()
        }
    }

    const_fn! {
        /// Measures how long jobs wait and run, for [`Pool::latency`], with no allocator.
        pub const fn latency_in(mut self, histograms: &'static LatencyHistograms) -> Self
        where
            C: Timer,
        {
            self.timed.latency = Some(HistogramStorage::Caller(histograms));
            self.retimed()
        }
    }
}

impl<C: Timer> PoolBuilder<C> {
    const_fn! {
        /// Made here and not in `build`, which cannot branch on the clock's type in a `const fn`.
        /// The old value has allocated nothing, so to forget it leaks nothing.
        pub(super) const fn retimed(mut self) -> Self {
            self.clocked = ManuallyDrop::new(Maybe::present(ClockedState::new(self.timed)));
            self
        }
    }
}

impl<C: PoolClock> PoolBuilder<C> {
    /// Sheds load: while `max` jobs are queued, one that cannot start at once gets
    /// [`QueueFull`](super::PoolError::QueueFull), whatever its priority. With 0, nothing waits.
    /// By default there is no bound.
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
        self.max_queued = max;
        self
    }

    /// Serves the priorities in proportion, not strictly, so that urgent work cannot starve a batch.
    ///
    /// With `shares(8, 4, 1)` and jobs queued at every priority, high ones get 8 parts in 13 of the
    /// weight that starts. A priority with nothing queued leaves its part to the others, and saves
    /// nothing up.
    ///
    /// # Panics
    ///
    /// If a share is 0.
    #[track_caller]
    pub const fn shares(mut self, high: u16, normal: u16, low: u16) -> Self {
        const MAX: usize = u16::MAX as usize;
        bounds::check("the high priority's share", high as usize, 1, MAX);
        bounds::check("the normal priority's share", normal as usize, 1, MAX);
        bounds::check("the low priority's share", low as usize, 1, MAX);
        self.shares = Shares::new(high, normal, low);
        self
    }

    const_fn! {
        /// Makes the pool.
        pub const fn build(self) -> Pool<C> {
            let rules = PoolRules::new(self.limit, self.max_queued);
            Pool {
                queue: Queue::with_rules(self.limit, rules, RulesState::new(self.shares)),
                counters: Counters::new(),
                drains: Drains::new(),
                clock: ManuallyDrop::into_inner(self.clock),
                clocked: ManuallyDrop::into_inner(self.clocked),
            }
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
