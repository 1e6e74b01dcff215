//! A pool's clock, or its lack of one.

use core::time::Duration;

use super::health::{Health, HistogramStorage};
use crate::{
    clock::{Clock, Timer},
    policy::Adaptive,
    rate::{Quota, Throttle},
    sync::{Absent, AtomicUsize, Maybe, Ordering, Presence, Present, const_fn},
};

/// The clock of a pool that has none. Such a pool spends nothing on time, and the methods that
/// need it do not compile.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct NoClock;

/// [`NoClock`] or any [`Timer`], so that a library can accept every kind of pool. Sealed.
///
/// ```
/// use permit_pool::{PoolClock, SharedPool};
///
/// fn refresh<C>(pool: &SharedPool<C>)
/// where
///     C: PoolClock<Sleep: Send> + Send + Sync + 'static,
/// {
///     smol::spawn(pool.spawn_limited(async { /* ... */ })).detach();
/// }
/// ```
pub trait PoolClock: SealedClock {
    /// What a waiting job holds, and so must be `Send` for the job to be.
    type Sleep: Future<Output = ()>;

    #[doc(hidden)]
    fn start_sleep(&self, until: Duration) -> Self::Sleep;
}

/// It cannot be named outside the crate, which seals [`PoolClock`].
pub trait SealedClock {
    #[doc(hidden)]
    type Presence: Presence;

    #[doc(hidden)]
    fn time(&self) -> Duration;
}

/// Takes no space in a pool without a clock, or in its jobs.
pub(crate) type IfTimed<C, T> = Maybe<<C as SealedClock>::Presence, T>;

impl<T: Timer> SealedClock for T {
    type Presence = Present;

    #[inline]
    fn time(&self) -> Duration {
        self.now()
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
}

impl PoolClock for NoClock {
    type Sleep = core::future::Pending<()>;

    fn start_sleep(&self, _: Duration) -> Self::Sleep {
        core::future::pending()
    }
}

/// Lets code that is generic over pools hand their clock to the rate limiter.
pub(super) struct AsTimer<'a, C>(pub(super) &'a C);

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

/// What only the builder of a pool with a clock can be told.
#[derive(Clone, Copy)]
pub(super) struct ClockedOptions {
    pub(super) rate: Option<Quota>,
    pub(super) latency: Option<HistogramStorage>,
    pub(super) adaptive: Option<Adaptive>,
}

impl ClockedOptions {
    pub(super) const NONE: Self = Self {
        rate: None,
        latency: None,
        adaptive: None,
    };
}

/// What only a pool with a clock has.
pub(super) struct ClockedState {
    pub(super) rate: Option<Throttle>,
    pub(super) health: Health,
    /// How many jobs have been given a salt for their jitter. Relaxed: any order will do.
    salts: AtomicUsize,
}

impl ClockedState {
    const_fn! {
        #[cfg_attr(loom, expect(clippy::manual_map, reason = "elsewhere this is a `const fn`"))]
        pub(super) const fn new(options: ClockedOptions) -> Self {
            Self {
                rate: match options.rate {
                    Some(quota) => Some(Throttle::new(quota)),
                    None => None,
                },
                health: Health::new(options.latency, options.adaptive),
                salts: AtomicUsize::new(0),
            }
        }
    }

    pub(super) fn next_salt(&self) -> u64 {
        self.salts.fetch_add(1, Ordering::Relaxed) as u64
    }
}
