//! [`Pool`]: jobs, their options and their counts, directly on the queue.
//!
//! A job is accepted into a `JobGuard`, gets its slot from an `Admission`, and runs as an `Attempt`.
//! A `JobFuture` strings those together for one job, and a map does so for many.

mod admit;
mod builder;
mod clocked;
mod counters;
#[cfg_attr(not(feature = "alloc"), path = "no_drain.rs")]
mod drain;
mod error;
#[cfg_attr(not(feature = "tracing"), path = "no_events.rs")]
mod events;
mod handle;
mod health;
mod job;
mod run;
#[cfg(all(feature = "alloc", target_has_atomic = "ptr"))]
mod shared;
mod stats;
mod steering;

use core::{fmt, time::Duration};

pub(crate) use admit::{Admission, Applicant};
pub use builder::PoolBuilder;
pub use clocked::{NoClock, PoolClock};
pub(crate) use counters::EndReason;
#[cfg(feature = "alloc")]
pub use drain::Drain;
pub use error::PoolError;
pub use handle::PoolHandle;
pub use job::Job;
pub(crate) use job::JobOptions;
pub use job::limited::Limited;
pub use job::reserve::Reserve;
pub use job::retrying::Retrying;
pub use job::slot::{Run, Slot};
pub use job::watch::{AnyOutput, NoSignal, Unwatched, Watch, Watchable, Watched};
pub(crate) use run::attempt::Attempt;
pub(crate) use run::guard::JobGuard;
#[cfg(all(feature = "alloc", target_has_atomic = "ptr"))]
pub use shared::SharedPool;
pub use stats::Stats;

use crate::{
    bounds,
    clock::Timer,
    policy::{Retry, RetryWhen},
    queue::{self, Queue},
    rate::Throttle,
    sync::const_fn,
};
use admit::rules::PoolRules;
use clocked::{AsTimer, ClockedState, IfTimed};
use counters::Counters;
use drain::Drains;

/// Limits how many jobs run at once, and with a clock, how often they start.
///
/// A pool has no threads or tasks. It wraps futures, and whoever awaits them runs them, under any
/// executor. Jobs start first in, first out within a [priority](Job::priority).
///
/// ```
/// use permit_pool::Pool;
///
/// static POOL: Pool = Pool::new(8);
///
/// # smol::block_on(async {
/// let answer = POOL.spawn_limited(async { 6 * 7 }).await?;
/// assert_eq!(answer, 42);
/// # Ok::<(), permit_pool::PoolError>(()) }).unwrap();
/// ```
///
/// A job that awaits another job of the same pool can deadlock, once every slot is held by one
/// that is doing so. Use two pools, or give the inner job a [`queue_timeout`](Job::queue_timeout).
pub struct Pool<C: PoolClock = NoClock> {
    queue: Queue<PoolRules>,
    counters: Counters,
    drains: Drains,
    clock: C,
    clocked: IfTimed<C, ClockedState>,
}

impl Pool {
    /// The largest limit: `usize::MAX >> 3`. A large limit costs no memory.
    pub const MAX_LIMIT: usize = queue::MAX_PERMITS;

    const_fn! {
        /// Makes a pool that runs up to `limit` jobs at once. It does not allocate.
        ///
        /// # Panics
        ///
        /// If `limit` is 0 or above [`MAX_LIMIT`](Self::MAX_LIMIT).
        #[track_caller]
        pub const fn new(limit: usize) -> Self {
            Self::builder(limit).build()
        }
    }

    /// Starts on a pool with a queue bound, shares, a clock or a rate.
    ///
    /// # Panics
    ///
    /// As [`new`](Self::new) does.
    #[track_caller]
    pub const fn builder(limit: usize) -> PoolBuilder {
        PoolBuilder::new(limit)
    }

    #[track_caller]
    const fn check_limit(limit: usize) {
        bounds::check("a pool's limit", limit, 1, Self::MAX_LIMIT);
    }
}

impl<C: PoolClock> Pool<C> {
    /// Starts on a job with options, such as a weight, a priority or a timeout.
    #[inline]
    pub fn job(&self) -> Job<&Self> {
        Job::new(self)
    }

    /// Wraps `future` so that it runs only while it has a slot. Await the result, or pass it to a
    /// runtime's `spawn`: for that the pool must be a `static` or [`shared`](Self::shared).
    ///
    /// The job is accepted by this call, and takes its place in the queue when first polled. It
    /// gives its slot back the moment it finishes, panics or is dropped.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() {
    /// static POOL: permit_pool::Pool = permit_pool::Pool::new(8);
    ///
    /// assert_eq!(POOL.spawn_limited(async { "here" }).await, Ok("here"));
    /// let task = tokio::spawn(POOL.spawn_limited(async { "in a task" }));
    /// assert_eq!(task.await.unwrap(), Ok("in a task"));
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// [`Closed`](PoolError::Closed), [`QueueFull`](PoolError::QueueFull) or
    /// [`Cleared`](PoolError::Cleared), and then `future` was never polled.
    #[inline]
    pub fn spawn_limited<F: Future>(&self, future: F) -> Limited<&Self, F> {
        self.job().spawn_limited(future)
    }

    /// Waits for a slot first, so that a producer is held back before it spawns anything.
    ///
    /// ```
    /// # smol::block_on(async {
    /// let pool = permit_pool::Pool::new(8).shared();
    /// for n in 0..100 {
    ///     let slot = pool.reserve().await?;
    ///     smol::spawn(slot.run(async move { n * n })).detach();
    /// }
    /// pool.drain().await;
    /// # Ok::<(), permit_pool::PoolError>(()) }).unwrap();
    /// ```
    #[inline]
    pub fn reserve(&self) -> Reserve<&Self> {
        self.job().reserve()
    }

    /// Takes a slot, and a token if the pool has a rate, if a job could start at once.
    ///
    /// # Errors
    ///
    /// [`Closed`](PoolError::Closed) after [`close`](Self::close). Otherwise
    /// [`QueueFull`](PoolError::QueueFull), whether the pool is full, paused or out of tokens.
    #[inline]
    pub fn try_reserve(&self) -> Result<Slot<&Self>, PoolError> {
        self.job().try_reserve()
    }

    /// Runs the futures that `make` returns until one succeeds or `retry` gives up, and returns the
    /// last one's output. Use it only for work that is safe to do twice.
    ///
    /// Each attempt goes through the queue and the rate again, and no slot is held in between. An
    /// attempt that [times out](Job::timeout) is retried, and any other [`PoolError`] ends the job.
    /// It is all one job to [`close`](Self::close), `drain` and [`stats`](Self::stats).
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// use permit_pool::{Backoff, Pool, Retry, clock::AsyncIoClock};
    ///
    /// let pool = Pool::builder(8).clock(AsyncIoClock::new()).build();
    /// let retry = Retry::new(Backoff::exponential(Duration::from_millis(1))).attempts(5);
    /// let mut replies = [Err("busy"), Err("busy"), Ok("page")].into_iter();
    /// let job = pool.retry(retry, || std::future::ready(replies.next().unwrap()));
    /// assert_eq!(smol::block_on(job), Ok(Ok("page")));
    /// ```
    pub fn retry<V, M, F, T, E>(&self, retry: Retry<V>, make: M) -> Retrying<&Self, M, F, V>
    where
        C: Timer,
        M: FnMut() -> F,
        F: Future<Output = Result<T, E>>,
        V: RetryWhen<E>,
    {
        self.job().retry(retry, make)
    }

    pub(crate) fn now(&self) -> Duration {
        self.clock.time()
    }

    #[inline]
    fn timer(&self) -> AsTimer<'_, C> {
        AsTimer(&self.clock)
    }

    /// Changes each time that the pool is cleared.
    #[inline]
    pub(crate) fn epoch(&self) -> u32 {
        self.queue.rules().epoch()
    }

    #[inline]
    fn rate(&self) -> Option<&Throttle> {
        self.clocked.get()?.rate.as_ref()
    }

    #[inline]
    fn measures_time(&self) -> bool {
        self.clocked
            .get()
            .is_some_and(|clocked| clocked.health.measures_time())
    }

    fn check_weight(&self, weight: u32) -> Result<(), PoolError> {
        match self.limit() {
            limit if weight as usize > limit => Err(PoolError::TooHeavy { weight, limit }),
            _ => Ok(()),
        }
    }
}

impl<C: PoolClock> fmt::Debug for Pool<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let stats = self.stats();
        f.debug_struct("Pool")
            .field("limit", &stats.limit)
            .field("running", &stats.running)
            .field("queued", &stats.queued)
            .field("paused", &self.is_paused())
            .field("closed", &self.is_closed())
            .finish_non_exhaustive()
    }
}
