//! Where time comes from. The crate owns no timer: it borrows your runtime's.
//!
//! | clock | feature | for |
//! |---|---|---|
//! | `TokioClock` | `tokio` | tokio, paused or not |
//! | `AsyncIoClock` | `async-io` | smol, async-std, and any other executor on an operating system |
//! | `EmbassyClock` | `embassy-time` | embassy |
//! | `StdClock` | `std` | checks that never wait, such as `try_acquire` |
//! | `QuantaClock` | `quanta` | faster checks, on the processor's counter. It can sleep through any of the timers |
//! | [`CounterClock`] | | checks on a tick counter that wraps, and waits on a `DelayNs` |
//! | `ManualClock` | `std` | tests |
//!
//! For anything else, implement [`Clock`] and [`Timer`].
//!
//! As a timeout, a period, a time limit or a delay, `Duration::MAX` means never.

mod alarm;
#[cfg(feature = "async-io")]
mod async_io;
mod backstop;
mod counter;
#[cfg(feature = "embassy-time")]
mod embassy;
#[cfg(feature = "std")]
mod manual;
#[cfg(feature = "quanta")]
mod quanta;
#[cfg(feature = "std")]
mod system;
#[cfg(feature = "tokio")]
mod tokio;

use core::time::Duration;

#[cfg(feature = "async-io")]
pub use self::async_io::{AsyncIoClock, AsyncIoSleep};
#[cfg(feature = "quanta")]
pub use self::quanta::QuantaClock;
#[cfg(feature = "tokio")]
pub use self::tokio::TokioClock;
pub(crate) use alarm::Alarm;
pub(crate) use backstop::{Backstop, GRACE};
pub use counter::CounterClock;
#[cfg(feature = "embassy-time")]
pub use embassy::{EmbassyClock, EmbassySleep};
#[cfg(feature = "std")]
pub use manual::{ManualClock, ManualSleep};
#[cfg(feature = "std")]
pub use system::StdClock;

const DEFAULT_TICK: Duration = Duration::from_millis(1);

/// The tick of a timer that sleeps in the operating system. Windows wakes 64 times a second.
#[cfg(any(feature = "tokio", feature = "async-io"))]
const SYSTEM_TICK: Duration = if cfg!(windows) {
    Duration::from_micros(15_625)
} else {
    DEFAULT_TICK
};

/// Tells monotonic time.
///
/// The time must never wrap, or a rate limiter stops for good. A 32-bit count of milliseconds wraps
/// after 49 days, so widen it with a [`CounterClock`].
///
/// ```
/// use std::time::{Duration, Instant};
///
/// struct SinceStart(Instant);
///
/// impl permit_pool::clock::Clock for SinceStart {
///     fn now(&self) -> Duration {
///         self.0.elapsed()
///     }
/// }
/// ```
pub trait Clock {
    /// The time since any fixed origin. A clock that steps back causes delays, and nothing worse.
    /// But a 32-bit counter that wraps never gets back to where it was, and stops a limiter for
    /// good, so widen it first.
    fn now(&self) -> Duration;

    /// For a clock on a counter, the step in which it moves. A wait on a `DelayNs` takes it as its
    /// [`Timer::tick`]. The default is zero.
    fn counter_tick(&self) -> Duration {
        Duration::ZERO
    }

    /// For a clock on a counter, the time after which that wraps. A wait on a `DelayNs` reads the
    /// clock twice in that time, as a [`Timer`] of your own should. The default is never.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// use permit_pool::clock::{Clock, CounterClock};
    ///
    /// let clock = CounterClock::new(|| 0, 16, 1_000);
    /// assert_eq!(clock.counter_tick(), Duration::from_millis(1));
    /// assert_eq!(clock.counter_turn(), Duration::from_millis(65_536));
    /// ```
    fn counter_turn(&self) -> Duration {
        Duration::MAX
    }
}

/// A [`Clock`] that can also wake a task.
#[diagnostic::on_unimplemented(
    message = "waiting for a time needs a timer, and `{Self}` is not one",
    label = "no timer here",
    note = "use `TokioClock` (feature `tokio`), `AsyncIoClock` (`async-io`) or `EmbassyClock` (`embassy-time`), or implement `Timer`",
    note = "a pool gets its timer first, before `rate`: `Pool::builder(limit).clock(TokioClock::new())`",
    note = "`StdClock` and `CounterClock` cannot wake a task. They serve a rate limiter's `try_acquire`, and its `acquire_with_delay` (feature `embedded-hal-async`)",
    note = "`QuantaClock` borrows a timer: `QuantaClock::new().with_timer(TokioClock::new())`"
)]
pub trait Timer: Clock {
    /// The future of [`sleep_until`](Self::sleep_until). Dropping it cancels the wake-up.
    type Sleep: Future<Output = ()>;

    /// Ends once [`now`](Clock::now) has reached `at`. To end early is harmless, since the crate
    /// reads the clock again. It must not panic, however far off `at` is.
    fn sleep_until(&self, at: Duration) -> Self::Sleep;

    /// The step in which sleeps end, which is how late one can be on an idle machine. The default
    /// is 1 ms.
    ///
    /// A rate's waiters may make good two ticks of lateness, and at least 4 ms. So a coarser timer
    /// must state its tick, or rates above its own cannot be reached. `EmbassyClock` gives the
    /// firmware's tick, and on Windows `TokioClock` and `AsyncIoClock` give 15.625 ms.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// use permit_pool::clock::{ManualClock, Timer};
    ///
    /// assert_eq!(ManualClock::new().tick(), Duration::from_millis(1));
    /// ```
    fn tick(&self) -> Duration {
        DEFAULT_TICK
    }
}

impl<C: Clock + ?Sized> Clock for &C {
    #[inline]
    fn now(&self) -> Duration {
        C::now(self)
    }

    fn counter_tick(&self) -> Duration {
        C::counter_tick(self)
    }

    fn counter_turn(&self) -> Duration {
        C::counter_turn(self)
    }
}

#[diagnostic::do_not_recommend]
impl<T: Timer + ?Sized> Timer for &T {
    type Sleep = T::Sleep;

    fn sleep_until(&self, at: Duration) -> T::Sleep {
        T::sleep_until(self, at)
    }

    fn tick(&self) -> Duration {
        T::tick(self)
    }
}

/// It stops at `u64::MAX`, which is 584 years.
#[inline]
pub(crate) fn saturating_nanos(time: Duration) -> u64 {
    u64::try_from(time.as_nanos()).unwrap_or(u64::MAX)
}
