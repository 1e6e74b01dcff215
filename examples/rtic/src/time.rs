//! RTIC's monotonic, as a clock for rate limiters and as a timer for pools.

use core::time::Duration;

use permit_pool::clock::{Clock, CounterClock, Timer};
use rtic_monotonics::{
    TimerQueueBackend,
    rtic_time::timer_queue::Delay,
    systick::{SystickBackend, prelude::*},
};

systick_monotonic!(Mono, 1_000);

/// `Mono` counts milliseconds in 32 bits, so it wraps after 49 days. This clock does not.
/// The offset is only so that this short run meets the wrap.
pub static CLOCK: CounterClock =
    CounterClock::new(|| Mono::now().ticks().wrapping_sub(250), 32, 1_000);

/// Only pools need this.
pub struct MonoTimer;

impl Clock for MonoTimer {
    fn now(&self) -> Duration {
        CLOCK.now()
    }
}

impl Timer for MonoTimer {
    type Sleep = Delay<'static, SystickBackend>;

    fn sleep_until(&self, at: Duration) -> Self::Sleep {
        // RTIC takes an instant over half a turn away to be past. A sleep may end early.
        let wait = at
            .saturating_sub(self.now())
            .min(Duration::from_secs(3_600));
        let ticks = wait.as_nanos().div_ceil(1_000_000) as u32;
        SystickBackend::timer_queue().delay_until(Mono::now().ticks().wrapping_add(ticks))
    }
}
