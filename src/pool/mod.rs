//! [`Pool`]: jobs, their options and their counts, directly on the queue.
//!
//! `job/` has the public options and futures. A job gets its slot in `admit/`, and goes through its
//! attempts in `run/`. A map does the same for many jobs, with the same parts.
//!
//! # The way of `pool.spawn_limited(future)`
//!
//! | step | where | what happens |
//! |---|---|---|
//! | accept | `JobFuture::accept`, in `run/lifecycle` | the call itself counts the job in, unless the pool is closed |
//! | try | `JobGuard::try_start`, in `admit/start` | the first poll takes a slot and any tokens, if that overtakes nobody |
//! | or wait | `Admission::poll_waiting`, in `admit/wait` | it waits in the queue, or if the pool has keys in the scheduler |
//! | run | `Attempt::start` and `poll`, in `run/attempt` | `future` is polled, under its timeout |
//! | end | `JobGuard::end_attempt` and `end_vacated`, in `run/guard` | its result is fed back, its slot is freed, and it is counted out |
//!
//! # Words
//!
//! | word | meaning |
//! |---|---|
//! | slot | one of the queue's permits. A job takes as many as its weight, and "its slot" is all of those |
//! | attempt | one run of a future in a slot. A job has several only if it retries |
//! | lone job | a job that is a future of its own, and not one of a map's |
//! | condition | what a start needs besides a slot: a rate, a meter, the end of a delay, or a fleet's allowance |
//! | steering | a change to a pool that is in use, such as `set_limit`, `pause`, `clear` or `close` |
//! | epoch | a number that each `clear` changes. A job that queued in an earlier one is refused |
//! | the owner | the one thread that may touch the queue's lists of waiters just now: see `queue` |
//!
//! In generic code `P` is a job's handle on its pool, `X` its cancel signal, and `W` what reads its
//! output. `IfTimed` holds a value only if the pool has a clock. `Capability::is_used` is always true,
//! except on bare metal.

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
mod quotas;
mod run;
#[cfg(all(feature = "alloc", target_has_atomic = "ptr"))]
mod shared;
mod stats;
mod steering;

use core::{fmt, time::Duration};

pub use admit::Denial;
#[cfg(feature = "std")]
pub(crate) use admit::allowance;
#[cfg(feature = "std")]
pub(crate) use admit::tokens::Moment;
pub(crate) use admit::{Admission, Applicant, Claim, Role};
pub use builder::PoolBuilder;
pub(crate) use clocked::{IfTimed, JobAlarm};
pub use clocked::{NoClock, PoolClock, SendClock};
pub(crate) use counters::EndReason;
#[cfg(feature = "alloc")]
pub use drain::Drain;
pub use error::PoolError;
pub use handle::PoolHandle;
#[cfg(feature = "std")]
pub(crate) use handle::Sealed;
pub(crate) use job::options::JobOptions;
pub use job::{
    Job,
    keep_slot::{KeepSlot, KeptSlot},
    limited::Limited,
    reserve::Reserve,
    retrying::Retrying,
    slot::{Run, Slot},
    watch::{AnyOutput, NoSignal, Reporter, Unwatched, Watch, Watchable, Watched},
};
#[cfg(feature = "http")]
pub(crate) use run::streamed::Streamed;
#[cfg(feature = "std")]
pub(crate) use run::{attempt::Once, lifecycle::JobFuture, retries::Retried};
pub(crate) use run::{
    attempt::{Attempt, Plan, Stage},
    guard::JobGuard,
};
#[cfg(all(feature = "alloc", target_has_atomic = "ptr"))]
pub use shared::SharedPool;
pub use stats::{Refusals, Stats};

use crate::{
    bounds::{self, InvalidSetting, const_try},
    clock::Timer,
    policy::{Retry, RetryWhen},
    queue::{self, Queue},
    rate,
    sync::{Capabilities, const_fn},
};
use clocked::{AsTimer, ClockedState, RulesOf};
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
/// A job that awaits another job of the same pool can deadlock, once every slot is held by one that is
/// doing so. Use two pools. A [`queue_timeout`](Job::queue_timeout) on the inner job only turns the hang
/// into an error.
///
/// ```
/// use permit_pool::{Pool, PoolError, clock::TokioClock};
/// use std::time::Duration;
///
/// #[tokio::main(flavor = "current_thread", start_paused = true)]
/// async fn main() {
///     let pages = Pool::builder(1).clock(TokioClock::new()).build();
///     let inner = pages.job().queue_timeout(Duration::from_secs(60)).spawn_limited(async { 7 });
///     assert_eq!(pages.spawn_limited(inner).await, Ok(Err(PoolError::QueueTimeout)));
///
///     let images = Pool::new(1);
///     assert_eq!(pages.spawn_limited(images.spawn_limited(async { 7 })).await, Ok(Ok(7)));
/// }
/// ```
///
/// # Yielding
///
/// A job that finds a slot free starts at once, and spends none of tokio's cooperative budget. So a loop
/// that awaits nothing else must yield by itself:
///
/// ```
/// #[tokio::main(flavor = "current_thread")]
/// async fn main() {
///     let pool = permit_pool::Pool::new(8);
///     let other = tokio::spawn(async {});
///     for _ in 0..1000 {
///         pool.spawn_limited(async {}).await.unwrap();
///     }
///     assert!(!other.is_finished());
///
///     for _ in 0..1000 {
///         pool.spawn_limited(async {}).await.unwrap();
///         tokio::task::coop::consume_budget().await;
///     }
///     assert!(other.is_finished());
/// }
/// ```
#[cfg_attr(not(target_os = "none"), repr(C))]
pub struct Pool<C: PoolClock = NoClock> {
    // An uncontended job writes only the end of `counters` and the start of `queue`.
    counters: Counters,
    queue: Queue<RulesOf<C>>,
    /// Each job notes their use before it first asks for a slot.
    capabilities: Capabilities,
    drains: Drains,
    clock: C,
    clocked: IfTimed<C, ClockedState<C>>,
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

    const_fn! {
        /// Like [`new`](Self::new), but returns an error where that panics.
        ///
        /// ```
        /// assert!(permit_pool::Pool::try_new(0).is_err());
        /// assert_eq!(permit_pool::Pool::try_new(8)?.limit(), 8);
        /// # Ok::<(), permit_pool::InvalidSetting>(())
        /// ```
        pub const fn try_new(limit: usize) -> Result<Self, InvalidSetting> {
            const_try!(Self::check_limit(limit));
            Ok(Self::new(limit))
        }
    }

    /// Starts on a pool with a queue bound, shares, a clock or a rate.
    ///
    /// # Panics
    ///
    /// As [`new`](Self::new) does.
    #[track_caller]
    pub const fn builder(limit: usize) -> PoolBuilder {
        bounds::or_panic(Self::check_limit(limit));
        PoolBuilder::new(limit)
    }

    /// Like [`builder`](Self::builder), but returns an error where that panics.
    ///
    /// ```
    /// assert!(permit_pool::Pool::try_builder(0).is_err());
    /// assert_eq!(permit_pool::Pool::try_builder(8)?.build().limit(), 8);
    /// # Ok::<(), permit_pool::InvalidSetting>(())
    /// ```
    pub const fn try_builder(limit: usize) -> Result<PoolBuilder, InvalidSetting> {
        const_try!(Self::check_limit(limit));
        Ok(PoolBuilder::new(limit))
    }

    #[inline(always)]
    const fn check_limit(limit: usize) -> Result<(), InvalidSetting> {
        bounds::try_check("a pool's limit", limit, 1, Self::MAX_LIMIT)
    }
}

impl<C: PoolClock> Pool<C> {
    /// Starts on a job with options, such as a weight, a priority or a timeout.
    #[inline]
    pub fn job(&self) -> Job<&Self> {
        Job::new(self)
    }

    /// Wraps `future` so that it runs only while it has a slot. Await the result, or pass it to a
    /// runtime's `spawn`: for that the pool must be a `static` or `shared()`.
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
    /// The slot comes with the job's tokens if the pool has a rate, so use it at once. A loop that
    /// reserves and then spawns gives out slots in its own order, whereas spawned jobs queue in whatever
    /// order the runtime first polls them. With a limit above 1, the runtime still decides which task
    /// runs first.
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
    /// [`try_admit`](Self::try_admit) tells those apart.
    #[inline]
    pub fn try_reserve(&self) -> Result<Slot<&Self>, PoolError> {
        self.job().try_reserve()
    }

    /// Like [`try_reserve`](Self::try_reserve), but a [`Denial`] says why not, and when to come back.
    #[inline]
    pub fn try_admit(&self) -> Result<Slot<&Self>, Denial> {
        self.job().try_admit()
    }

    /// Runs the futures that `make` returns until one succeeds or `retry` gives up, and returns the
    /// last one's output. Use it only for work that is safe to do twice. If an attempt must borrow
    /// mutably, use [`retry_mut`](Self::retry_mut).
    ///
    /// Each attempt goes through the queue and the rate again, and no slot is held in between. An
    /// attempt that [times out](Job::timeout) is retried, and any other [`PoolError`] ends the job.
    /// It is all one job to [`close`](Self::close), `drain` and [`stats`](Self::stats). Without an
    /// [`outcome`](Job::outcome), an `Ok` is a success and an `Err` a failure.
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

    /// Like [`retry`](Self::retry), for an `async` closure, which lends what it captures to each
    /// attempt in turn. So an attempt may call a method that takes `&mut self`.
    ///
    /// The compiler cannot always prove a task `Send` if such a closure borrows. In a spawned task,
    /// `move` what it needs into it.
    ///
    /// With `retry`, such an attempt gives the error "captured variable cannot escape `FnMut` closure
    /// body".
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// use permit_pool::{Backoff, Pool, Retry, clock::AsyncIoClock};
    ///
    /// struct Radio { tries: u32 }
    ///
    /// impl Radio {
    ///     async fn send(&mut self, _frame: &[u8]) -> Result<(), &'static str> {
    ///         self.tries += 1;
    ///         if self.tries < 3 { Err("no answer") } else { Ok(()) }
    ///     }
    /// }
    ///
    /// let pool = Pool::builder(1).clock(AsyncIoClock::new()).build();
    /// let retry = Retry::new(Backoff::exponential(Duration::from_millis(1))).attempts(5);
    /// let mut radio = Radio { tries: 0 };
    /// let sent = smol::block_on(pool.retry_mut(retry, async || radio.send(b"hello").await));
    /// assert_eq!((sent, radio.tries), (Ok(Ok(())), 3));
    /// ```
    #[must_use = "`retry_mut` starts nothing by itself: `.await` this"]
    pub fn retry_mut<V: RetryWhen<E>, T, E>(
        &self,
        retry: Retry<V>,
        attempt: impl AsyncFnMut() -> Result<T, E>,
    ) -> impl Future<Output = Result<Result<T, E>, PoolError>>
    where
        C: Timer,
    {
        self.job().retry_mut(retry, attempt)
    }

    pub(crate) fn now(&self) -> Duration {
        self.clock.time()
    }

    #[inline]
    pub(crate) fn timer(&self) -> AsTimer<'_, C> {
        AsTimer(&self.clock)
    }

    /// How much of a late wake-up a rate makes good.
    #[inline]
    fn catch_up(&self) -> Duration {
        rate::catch_up(self.clock.timer_tick())
    }

    #[inline]
    pub(crate) fn rules(&self) -> &RulesOf<C> {
        self.queue.rules()
    }

    #[inline]
    fn measures_time(&self) -> bool {
        self.clocked
            .get()
            .is_some_and(|clocked| clocked.health.measures_time())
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
