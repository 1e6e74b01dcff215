use core::time::Duration;
use std::sync::LazyLock;

use super::{Clock, Timer};

/// Shared, so that all these clocks agree.
static COUNTER: LazyLock<Counter> = LazyLock::new(|| {
    let source = quanta::Clock::new();
    Counter {
        origin: source.raw(),
        scale: source.delta_as_nanos(0, 1 << SCALE_BITS),
        source,
    }
});

/// quanta's own conversion shifts by an amount that it has to load, which is slower.
const SCALE_BITS: u32 = 32;

struct Counter {
    source: quanta::Clock,
    /// The reading at time zero.
    origin: u64,
    /// The nanoseconds in 2^`SCALE_BITS` counts.
    scale: u64,
}

/// The processor's own counter, through quanta, which is quicker to read than the operating system's
/// clock. By itself it serves checks. [With a timer](Self::with_timer) it serves pools and waiters too.
///
/// It is calibrated once, so it drifts from the system's clock by some tens of parts in a million,
/// or some hundreds in a debug build. A rate drifts with it.
///
/// Where the processor has no steady counter, quanta reads the operating system's clock.
///
/// ```
/// use permit_pool::{Quota, RateLimiter, clock::QuantaClock};
///
/// let limiter = RateLimiter::new(Quota::per_hour(1), QuantaClock::new());
/// assert!(limiter.try_acquire(1).is_ok());
/// assert!(limiter.try_acquire(1).is_err());
/// ```
#[derive(Clone, Copy, Debug)]
pub struct QuantaClock<T = ()> {
    timer: T,
}

impl QuantaClock {
    /// Makes the clock. The first call in a process calibrates the counter, for up to 200 ms, so
    /// that no check has to. It is therefore not `const`: put a `static` limiter in a `LazyLock`.
    pub fn new() -> Self {
        LazyLock::force(&COUNTER);
        Self { timer: () }
    }

    /// Sleeps through `timer`, which is read only to start a sleep.
    ///
    /// The time is still the counter's, so it does not follow `tokio::time::pause` or a `ManualClock`.
    ///
    /// ```
    /// use permit_pool::{Pool, Quota, clock::{QuantaClock, TokioClock}};
    ///
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() {
    /// let clock = QuantaClock::new().with_timer(TokioClock::new());
    /// let pool = Pool::builder(20).clock(clock).rate(Quota::per_second(500)).build();
    /// assert_eq!(pool.map(1..=3, async |n| n * n).await, [Ok(1), Ok(4), Ok(9)]);
    /// # }
    /// ```
    pub fn with_timer<T: Timer>(self, timer: T) -> QuantaClock<T> {
        QuantaClock { timer }
    }
}

impl Default for QuantaClock {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> Clock for QuantaClock<T> {
    #[inline]
    fn now(&self) -> Duration {
        let counter = &*COUNTER;
        let counts = counter.source.raw().saturating_sub(counter.origin);
        let nanos = ((u128::from(counts) * u128::from(counter.scale)) >> SCALE_BITS) as u64;
        // The bound is 292 years. It lets the compiler cancel this division against a check's `as_nanos`.
        Duration::from_nanos(nanos.min(u64::MAX / 2))
    }
}

#[diagnostic::do_not_recommend]
impl<T: Timer> Timer for QuantaClock<T> {
    type Sleep = T::Sleep;

    // The two clocks drift apart, so no fixed offset would turn one's time into the other's.
    fn sleep_until(&self, at: Duration) -> T::Sleep {
        let left = at.saturating_sub(self.now());
        self.timer
            .sleep_until(self.timer.now().saturating_add(left))
    }

    fn tick(&self) -> Duration {
        self.timer.tick()
    }
}
