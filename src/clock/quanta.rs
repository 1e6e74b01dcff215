use core::time::Duration;
use std::sync::LazyLock;

use super::{Clock, Timer};

/// Shared, so that all these clocks agree.
static COUNTER: LazyLock<Counter> = LazyLock::new(|| {
    let source = quanta::Clock::new();
    Counter {
        origin: source.raw(),
        scale: Scale::new(source.delta_as_nanos(0, 1 << 32)),
        source,
    }
});

struct Counter {
    source: quanta::Clock,
    /// The reading at time zero.
    origin: u64,
    scale: Scale,
}

/// 292 years. The clock stops there, and also gives that after 2^63 counts.
const MAX_NANOS: u64 = u64::MAX / 2;

/// The nanoseconds in one count. Unlike quanta's own conversion it needs no shift, which is slower.
struct Scale {
    whole: u64,
    /// In units of 2^-64.
    fraction: u64,
    /// The most counts that are within `MAX_NANOS`, and are not a reading from before the origin.
    max_counts: u64,
}

impl Scale {
    /// From the nanoseconds in 2^32 counts.
    fn new(nanos: u64) -> Self {
        let max_counts = (u128::from(MAX_NANOS) << 32) / u128::from(nanos.max(1));
        Self {
            whole: nanos >> 32,
            fraction: nanos << 32,
            max_counts: max_counts.min(i64::MAX as u128) as u64,
        }
    }

    #[inline]
    fn nanos_between(&self, origin: u64, reading: u64) -> u64 {
        let counts = reading.wrapping_sub(origin);
        if counts > self.max_counts {
            return Self::nearest_end(origin, reading);
        }
        counts * self.whole + ((u128::from(counts) * u128::from(self.fraction)) >> 64) as u64
    }

    #[cold]
    #[inline(never)]
    fn nearest_end(origin: u64, reading: u64) -> u64 {
        if reading < origin { 0 } else { MAX_NANOS }
    }
}

/// The processor's own counter, through quanta, which is quicker to read than the operating system's
/// clock. By itself it serves checks. [With a timer](Self::with_timer) it serves pools and waiters too.
///
/// It is calibrated once, so it drifts from the system's clock by some tens of parts in a million,
/// or some hundreds in a debug build. A rate drifts with it.
///
/// It trusts that the cores' counters agree: where they do not, a thread that changes core sees time
/// jump by the difference.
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
        let nanos = counter
            .scale
            .nanos_between(counter.origin, counter.source.raw());
        // The bound changes nothing, but lets the compiler cancel this division against a check's `as_nanos`.
        Duration::from_nanos(nanos.min(MAX_NANOS))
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

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn a_scale_is_exact_and_stops_at_both_ends() {
        let mut random = fastrand::Rng::with_seed(1);
        for hertz in [1, 32_768, 24_000_000, 1_000_000_000, 2_445_406_000u128] {
            let per_2_32 = (1_000_000_000 << 32) / hertz;
            let scale = Scale::new(per_2_32 as u64);
            let origin = 1 << 40;
            let edges = [0, 1, scale.max_counts, scale.max_counts + 1];
            let others = (2..64).map(|shift| random.u64(..) >> shift);
            for counts in others.chain(edges) {
                let exact = match counts.leading_zeros() {
                    0 => MAX_NANOS,
                    _ => ((u128::from(counts) * per_2_32) >> 32).min(MAX_NANOS.into()) as u64,
                };
                let nanos = scale.nanos_between(origin, origin + counts);
                assert_eq!(nanos, exact, "{counts} counts at {hertz} Hz");
            }
            assert_eq!(scale.nanos_between(origin, origin - 1), 0);
        }
    }
}
