use core::time::Duration;
use std::{sync::LazyLock, time::Instant};

use super::Clock;

/// Shared by every clock, so that clocks are `const` and take no space.
pub(super) static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);

/// The operating system's monotonic clock. It cannot wake a task, so it serves checks alone: `acquire`
/// and pools do not compile with it.
///
/// `wasm32-unknown-unknown` has no such clock, and reading it there traps.
///
/// ```
/// use permit_pool::{Quota, RateLimiter, clock::StdClock};
///
/// let limiter = RateLimiter::new(Quota::per_hour(1), StdClock::new());
/// assert!(limiter.try_acquire(1).is_ok());
/// assert!(limiter.try_acquire(1).is_err());
/// ```
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct StdClock;

impl StdClock {
    /// Makes the clock.
    pub const fn new() -> Self {
        Self
    }
}

impl Clock for StdClock {
    #[inline]
    fn now(&self) -> Duration {
        ORIGIN.elapsed()
    }
}
