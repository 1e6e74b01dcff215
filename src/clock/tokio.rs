use core::time::Duration;

use tokio::time::{Instant, Sleep};

use super::{Clock, Timer, system::ORIGIN};

const YEAR: Duration = Duration::from_secs(365 * 24 * 60 * 60);

/// The reading at `ORIGIN`. It is not zero because a paused runtime can lag behind that instant.
const AT_ORIGIN: Duration = YEAR;

/// The longest sleep. tokio panics on instants near the end of their range.
const FAR: Duration = YEAR.saturating_mul(30);

/// tokio's clock and timer, so it follows `tokio::time::pause` in tests.
///
/// Waiting needs a runtime with time enabled, and ends on a whole millisecond.
///
/// ```
/// use permit_pool::{Pool, Quota, clock::TokioClock};
///
/// static API: Pool<TokioClock> =
///     Pool::builder(20).clock(TokioClock::new()).rate(Quota::per_second(50)).build();
/// ```
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct TokioClock;

impl TokioClock {
    /// Makes the clock. That needs no runtime.
    pub const fn new() -> Self {
        Self
    }
}

fn reading(instant: Instant) -> Duration {
    let (origin, instant) = (*ORIGIN, instant.into_std());
    match instant.checked_duration_since(origin) {
        Some(later) => AT_ORIGIN.saturating_add(later),
        None => AT_ORIGIN.saturating_sub(origin - instant),
    }
}

impl Clock for TokioClock {
    #[inline]
    fn now(&self) -> Duration {
        reading(Instant::now())
    }
}

impl Timer for TokioClock {
    type Sleep = Sleep;

    fn sleep_until(&self, at: Duration) -> Sleep {
        let now = Instant::now();
        tokio::time::sleep_until(now + at.saturating_sub(reading(now)).min(FAR))
    }

    fn tick(&self) -> Duration {
        super::SYSTEM_TICK
    }
}
