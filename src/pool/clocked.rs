//! A pool's clock, or its lack of one. In names, *clocked* and *timed* both mean that the pool has one.

use core::time::Duration;

use super::{
    Pool, PoolHandle, admit::rules::PoolRules, counters::TimedCounters, handle::SleepOf,
    health::Health, run::retries::Retries,
};
use crate::{
    clock::{Alarm, Clock, Timer},
    metrics::LatencyHistograms,
    sync::{Absent, Maybe, Presence, Present, const_fn},
};

/// The clock of a pool that has none. Such a pool spends nothing on time, and the methods that
/// need it do not compile.
#[derive(Clone, Copy, Debug, Default)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub struct NoClock;

/// [`NoClock`] or any [`Timer`], so that a library can accept every kind of pool. Sealed.
///
/// To spawn its jobs, ask for a [`SendClock`].
///
/// ```
/// use permit_pool::{Pool, PoolClock};
///
/// fn is_idle<C: PoolClock>(pool: &Pool<C>) -> bool {
///     pool.stats().running == 0
/// }
/// assert!(is_idle(&Pool::new(8)));
/// ```
pub trait PoolClock: SealedClock {
    /// What a waiting job holds, and so must be `Send` for the job to be.
    type Sleep: Future<Output = ()>;

    #[doc(hidden)]
    fn start_sleep(&self, until: Duration) -> Self::Sleep;
}

/// A [`PoolClock`] whose pool and jobs can go to other threads. Every clock that can be one is,
/// [`NoClock`] included. Add `+ Timer` for timeouts and retries.
///
/// ```
/// use permit_pool::{Pool, SendClock, SharedPool};
///
/// fn refresh<C: SendClock>(pool: &SharedPool<C>) {
///     smol::spawn(pool.spawn_limited(async { /* ... */ })).detach();
/// }
/// refresh(&Pool::new(8).shared());
/// ```
pub trait SendClock: PoolClock<Sleep: Send> + Send + Sync + 'static {}

impl<C: PoolClock<Sleep: Send> + Send + Sync + 'static> SendClock for C {}

/// It cannot be named outside the crate, which seals [`PoolClock`].
pub trait SealedClock {
    #[doc(hidden)]
    type Presence: Presence;

    #[doc(hidden)]
    fn time(&self) -> Duration;

    #[doc(hidden)]
    fn timer_tick(&self) -> Duration;

    #[doc(hidden)]
    fn histograms_of(_pool: &Pool<Self>) -> Option<&LatencyHistograms>
    where
        Self: PoolClock + Sized,
    {
        None
    }
}

/// Takes no space in a pool without a clock, or in its jobs.
pub(crate) type IfTimed<C, T> = Maybe<PresenceOf<C>, T>;

pub(crate) type PresenceOf<C> = <C as SealedClock>::Presence;
pub(crate) type RulesOf<C> = PoolRules<PresenceOf<C>>;

/// A job's one timer.
pub(crate) type JobAlarm<P> = IfTimed<<P as PoolHandle>::Clock, Alarm<SleepOf<P>>>;

impl<T: Timer> SealedClock for T {
    type Presence = Present;

    #[inline]
    fn time(&self) -> Duration {
        self.now()
    }

    #[inline]
    fn timer_tick(&self) -> Duration {
        self.tick()
    }

    fn histograms_of(pool: &Pool<Self>) -> Option<&LatencyHistograms> {
        pool.latency_histograms()
    }
}

impl<T: Timer> PoolClock for T {
    type Sleep = T::Sleep;

    fn start_sleep(&self, until: Duration) -> T::Sleep {
        self.sleep_until(until)
    }
}

// Whatever would call these methods sits in an `IfTimed`, and is compiled away.
impl SealedClock for NoClock {
    type Presence = Absent;

    fn time(&self) -> Duration {
        Duration::ZERO
    }

    fn timer_tick(&self) -> Duration {
        Duration::ZERO
    }
}

impl PoolClock for NoClock {
    type Sleep = core::future::Pending<()>;

    fn start_sleep(&self, _: Duration) -> Self::Sleep {
        core::future::pending()
    }
}

/// Lets code that is generic over pools hand their clock to an alarm.
pub(crate) struct AsTimer<'a, C>(pub(super) &'a C);

impl<C: PoolClock> Clock for AsTimer<'_, C> {
    fn now(&self) -> Duration {
        self.0.time()
    }
}

impl<C: PoolClock> Timer for AsTimer<'_, C> {
    type Sleep = C::Sleep;

    fn sleep_until(&self, at: Duration) -> C::Sleep {
        self.0.start_sleep(at)
    }
}

/// What only a pool with a clock has, apart from its conditions, which the queue's rules hold.
pub(super) struct ClockedState<C: PoolClock> {
    pub(super) health: Health<C>,
    pub(super) retries: Retries,
    pub(super) counters: TimedCounters,
    /// In nanoseconds, to keep the pool small. `u64::MAX` is no cap.
    max_retry_after: u64,
}

const DEFAULT_MAX_RETRY_AFTER: Duration = Duration::from_secs(60 * 60);

impl<C: PoolClock> ClockedState<C> {
    const_fn! {
        pub(super) const fn new() -> Self {
            Self {
                health: Health::new(),
                retries: Retries::new(None),
                counters: TimedCounters::new(),
                max_retry_after: DEFAULT_MAX_RETRY_AFTER.as_nanos() as u64,
            }
        }
    }

    pub(super) const fn set_max_retry_after(&mut self, max: Duration) {
        self.max_retry_after = match max.as_nanos() {
            nanos if nanos < u64::MAX as u128 => nanos as u64,
            _ => u64::MAX,
        };
    }

    pub(super) fn max_retry_after(&self) -> Duration {
        match self.max_retry_after {
            u64::MAX => Duration::MAX,
            nanos => Duration::from_nanos(nanos),
        }
    }
}

#[cfg(feature = "prometheus")]
impl<C: PoolClock> Pool<C> {
    /// [`Pool::latency_histograms`], whether or not there is a clock.
    pub(crate) fn histograms(&self) -> Option<&LatencyHistograms> {
        C::histograms_of(self)
    }
}
