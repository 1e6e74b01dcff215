//! [`Job`], the builder of a job's options. The modules below have the futures that it makes.

pub(super) mod keep_slot;
pub(super) mod limited;
pub(super) mod options;
pub(super) mod reserve;
pub(super) mod retrying;
pub(super) mod slot;
pub(super) mod watch;

use core::{fmt, time::Duration};

use super::{JobOptions, NoSignal, PoolHandle, Reporter, Unwatched, Watchable, Watched};
use crate::{
    clock::Timer,
    policy::{Outcome, Report},
    queue::Priority,
};
use options::Timeout;

/// Options for a job, from [`Pool::job`](super::Pool::job), followed by a way into the pool.
///
/// With [`map`](Self::map) and [`retry`](Self::retry) the options apply to each job and each
/// attempt. Nothing is accepted, and dropping it does nothing, until one of those ways is taken.
///
/// ```
/// use permit_pool::{Pool, Priority};
///
/// # smol::block_on(async {
/// let pool = Pool::new(8);
/// let urgent = pool.job().weight(3).priority(Priority::High);
/// assert_eq!(urgent.spawn_limited(async { "sent" }).await, Ok("sent"));
/// # });
/// ```
#[derive(Clone)]
#[must_use = "these are only options; follow them with `spawn_limited`, `reserve`, `map` or `retry`"]
pub struct Job<P: PoolHandle, X = NoSignal, W = Unwatched> {
    pub(crate) handle: P,
    pub(crate) options: JobOptions<P>,
    pub(crate) signal: X,
    pub(crate) watch: W,
}

impl<P: PoolHandle> Job<P> {
    #[inline]
    pub(crate) fn new(handle: P) -> Self {
        Self {
            handle,
            options: JobOptions::new(),
            signal: NoSignal,
            watch: Unwatched,
        }
    }
}

impl<P: PoolHandle, W> Job<P, NoSignal, W> {
    /// Ends the job with [`Cancelled`](super::PoolError::Cancelled) when `signal` finishes: a queued
    /// job leaves the queue, and a running one is dropped. A signal that is ready at once wins, and
    /// the job never starts.
    ///
    /// One signal covers all of a map, or of a job's retries. With `reserve` it covers the wait
    /// alone, since the slot is then the caller's.
    ///
    /// ```
    /// use permit_pool::{Pool, PoolError};
    /// use tokio_util::sync::CancellationToken;
    ///
    /// # smol::block_on(async {
    /// let pool = Pool::new(1);
    /// let token = CancellationToken::new();
    /// let job = pool.job().cancel_on(token.cancelled()).spawn_limited(async { 1 });
    /// token.cancel();
    /// assert_eq!(job.await, Err(PoolError::Cancelled));
    ///
    /// // Any future will do: here, a channel that closes.
    /// let (stop, stopped) = smol::channel::bounded::<()>(1);
    /// let job = pool.job().cancel_on(stopped.recv()).spawn_limited(async { 2 });
    /// drop(stop);
    /// assert_eq!(job.await, Err(PoolError::Cancelled));
    /// # });
    /// ```
    #[inline]
    pub fn cancel_on<X: IntoFuture>(self, signal: X) -> Job<P, X::IntoFuture, W> {
        Job {
            handle: self.handle,
            options: self.options,
            signal: signal.into_future(),
            watch: self.watch,
        }
    }
}

impl<P: PoolHandle, X, W> Job<P, X, W> {
    /// How much of the limit the job takes. The default is 1, and 0 counts as 1, so that a limit
    /// always bounds the number of jobs.
    ///
    /// A job that is heavier than the limit, now or while it is queued, gets
    /// [`TooHeavy`](super::PoolError::TooHeavy).
    #[inline]
    pub fn weight(mut self, weight: u32) -> Self {
        self.options.set_weight(weight);
        self
    }

    /// How urgent the job is. It decides the order of slots and of tokens alike.
    #[inline]
    pub fn priority(mut self, priority: Priority) -> Self {
        self.options.priority = priority;
        self
    }

    /// Fails with [`QueueTimeout`](super::PoolError::QueueTimeout) unless the job starts within
    /// `timeout` of its first poll, whatever it waits for. `Duration::MAX` is never.
    #[inline]
    pub fn queue_timeout(mut self, timeout: Duration) -> Self
    where
        P::Clock: Timer,
    {
        if let Some(timeouts) = self.options.timeouts.get_mut() {
            timeouts.queue = Timeout::of(timeout);
        }
        self
    }

    /// Drops the job and fails with [`Timeout`](super::PoolError::Timeout) once it has run for
    /// `timeout`. Time in the queue does not count. `Duration::MAX` is never.
    ///
    /// ```
    /// use std::{future::pending, time::Duration};
    ///
    /// use permit_pool::{Pool, PoolError, clock::AsyncIoClock};
    ///
    /// let pool = Pool::builder(8).clock(AsyncIoClock::new()).build();
    /// let job = pool.job().timeout(Duration::from_millis(1)).spawn_limited(pending::<()>());
    /// assert_eq!(smol::block_on(job), Err(PoolError::Timeout));
    /// ```
    #[inline]
    pub fn timeout(mut self, timeout: Duration) -> Job<P, X, Watched<W::Reader>>
    where
        P::Clock: Timer,
        W: Watchable,
    {
        if let Some(timeouts) = self.options.timeouts.get_mut() {
            timeouts.run = Timeout::of(timeout);
        }
        self.map_watch(W::watched)
    }

    /// A [`timeout`](Self::timeout) that may be absent, as one from a caller's settings is. The job
    /// has the same type either way, and either way an output counts as a success in
    /// [`Stats`](super::Stats), unless an [`outcome`](Self::outcome) says otherwise.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// use permit_pool::{Pool, clock::AsyncIoClock};
    ///
    /// let pool = Pool::builder(8).clock(AsyncIoClock::new()).build();
    /// for timeout in [None, Some(Duration::from_secs(5))] {
    ///     let job = pool.job().maybe_timeout(timeout).spawn_limited(async { 1 });
    ///     assert_eq!(smol::block_on(job), Ok(1));
    /// }
    /// ```
    #[inline]
    pub fn maybe_timeout(self, timeout: Option<Duration>) -> Job<P, X, Watched<W::Reader>>
    where
        P::Clock: Timer,
        W: Watchable,
    {
        self.timeout(timeout.unwrap_or(Duration::MAX))
    }

    /// Says how to read the job's output, for the error rate in [`Stats`](super::Stats) and for an
    /// adaptive limit. A job that times out is an [`Outcome::Overload`].
    ///
    /// ```
    /// use permit_pool::{Outcome, Pool};
    ///
    /// let pool = Pool::new(8);
    /// let job = pool.job().outcome(|status: &u16| match status {
    ///     429 | 503 => Outcome::Overload,
    ///     400.. => Outcome::Failure,
    ///     _ => Outcome::Success,
    /// });
    /// assert_eq!(smol::block_on(job.spawn_limited(async { 503 })), Ok(503));
    /// assert_eq!(pool.stats().overloaded, 1);
    /// ```
    #[inline]
    pub fn outcome<T, J: Fn(&T) -> Outcome>(self, read: J) -> Job<P, X, Watched<J>> {
        self.map_watch(|_| Watched(read))
    }

    /// Like [`outcome`](Self::outcome), with more to say: the true costs, what the server says
    /// remains, and its delay. It replaces an `outcome`.
    ///
    /// ```
    /// use permit_pool::{Meter, Outcome, Pool, Quota, Report, clock::ManualClock};
    ///
    /// const TOKENS: Meter = Meter::new("tokens");
    /// let quota = Quota::per_minute(90_000).burst(9_000);
    /// let pool = Pool::builder(8).clock(ManualClock::new()).meter(TOKENS, quota).build();
    ///
    /// let job = pool.job().cost(TOKENS, 1_200);
    /// let job = job.report(|used: &u32| Report::new(Outcome::Success).cost(TOKENS, *used));
    /// assert_eq!(smol::block_on(job.spawn_limited(async { 700 })), Ok(700));
    /// assert_eq!(pool.meter_available(TOKENS), Ok(8_300));
    /// ```
    ///
    /// If a report names a meter that the pool does not have, the rest of it takes effect and the
    /// job keeps its output. The mistake is logged, and counts in
    /// [`bad_reports`](super::Stats::bad_reports).
    #[inline]
    pub fn report<T, J: Fn(&T) -> Report>(self, read: J) -> Job<P, X, Watched<Reporter<J>>>
    where
        P::Clock: Timer,
    {
        self.map_watch(|_| Watched(Reporter(read)))
    }

    /// What the job, and each attempt of it, takes from `meter` as it starts. The default is 1, and
    /// with 0 it does not wait for that meter. An estimate will do, if a [`report`](Self::report)
    /// corrects it.
    ///
    /// The job gets [`TooCostly`](super::PoolError::TooCostly) if `cost` is above the meter's
    /// [`max_cost`](crate::Quota::max_cost), and
    /// [`UnknownMeter`](super::PoolError::UnknownMeter) if nothing on its way has such a meter.
    #[cfg(feature = "alloc")]
    #[inline]
    pub fn cost(mut self, meter: crate::Meter, cost: u32) -> Self
    where
        P::Clock: Timer,
    {
        self.options.set_cost(&self.handle, meter, cost);
        self
    }

    /// How many tokens the job, and each attempt of it, takes from a [rate](crate::PoolBuilder::rate) as it
    /// starts. The default is 1, and with 0 it needs none. It needs no allocator.
    ///
    /// Every rate on the job's way takes this many: the pool's, its key's, its second key's, its
    /// upstream's and its fleet's. So give them all the same unit. To count both requests and bytes, or to
    /// correct a cost afterwards, use a [`Meter`](crate::Meter).
    ///
    /// The job gets [`TooCostlyForRate`](super::PoolError::TooCostlyForRate) if `cost` is above the
    /// [`max_cost`](crate::Quota::max_cost) of one of them. If a new quota makes it so while the job is
    /// queued, that happens by its turn at the latest.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// use permit_pool::{Pool, Quota, clock::ManualClock};
    ///
    /// let airtime_ms = Quota::in_any_window(36_000, Duration::from_secs(3600), 2_000);
    /// let radio = Pool::builder(1).clock(ManualClock::new()).rate(airtime_ms).build();
    /// assert_eq!(smol::block_on(radio.job().rate_cost(1_500).spawn_limited(async { "sent" })), Ok("sent"));
    /// assert_eq!(radio.rate_available(), Some(500));
    /// ```
    #[inline]
    pub fn rate_cost(mut self, cost: u32) -> Self
    where
        P::Clock: Timer,
    {
        self.options.set_rate_cost(&self.handle, cost);
        self
    }

    #[inline]
    fn map_watch<V>(self, change: impl FnOnce(W) -> V) -> Job<P, X, V> {
        Job {
            handle: self.handle,
            options: self.options,
            signal: self.signal,
            watch: change(self.watch),
        }
    }
}

impl<P: PoolHandle, X, W> fmt::Debug for Job<P, X, W> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Job")
            .field("weight", &self.options.weight)
            .field("priority", &self.options.priority)
            .finish_non_exhaustive()
    }
}
