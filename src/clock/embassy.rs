use core::{
    fmt,
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use embassy_time::{Instant, TICK_HZ};

use super::{Clock, Timer};

const NANOS_PER_SECOND: u64 = 1_000_000_000;

/// embassy's clock and timer. The firmware picks the driver and the tick rate.
///
/// ```no_run
/// use permit_pool::{Pool, Quota, clock::EmbassyClock};
///
/// static RADIO: Pool<EmbassyClock> =
///     Pool::builder(2).clock(EmbassyClock::new()).rate(Quota::per_second(5)).build();
/// ```
#[derive(Clone, Copy, Debug, Default)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub struct EmbassyClock;

impl EmbassyClock {
    /// Makes the clock.
    pub const fn new() -> Self {
        Self
    }
}

// embassy's own conversions can overflow, and round a sleep down.
impl Clock for EmbassyClock {
    #[inline(never)]
    fn now(&self) -> Duration {
        let ticks = Instant::now().as_ticks();
        let nanos = ticks % TICK_HZ * NANOS_PER_SECOND / TICK_HZ;
        Duration::new(ticks / TICK_HZ, nanos as u32)
    }
}

impl Timer for EmbassyClock {
    type Sleep = EmbassySleep;

    fn sleep_until(&self, at: Duration) -> EmbassySleep {
        let part = (u64::from(at.subsec_nanos()) * TICK_HZ).div_ceil(NANOS_PER_SECOND);
        let ticks = at.as_secs().saturating_mul(TICK_HZ).saturating_add(part);
        EmbassySleep(embassy_time::Timer::at(Instant::from_ticks(ticks)))
    }

    fn tick(&self) -> Duration {
        Duration::from_nanos(NANOS_PER_SECOND.div_ceil(TICK_HZ))
    }
}

/// The sleep of an [`EmbassyClock`]. Dropping it can leave one spurious wake-up behind.
#[must_use = "nothing is waited for until this is awaited"]
pub struct EmbassySleep(embassy_time::Timer);

impl Future for EmbassySleep {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        Pin::new(&mut self.0).poll(cx)
    }
}

impl fmt::Debug for EmbassySleep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EmbassySleep").finish_non_exhaustive()
    }
}
