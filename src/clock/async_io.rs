use core::{
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use super::{Clock, StdClock, Timer, system::ORIGIN};

/// The timer of async-io, which smol and async-std share. It works under any other executor too.
///
/// ```
/// use permit_pool::{Quota, RateLimiter, clock::AsyncIoClock};
///
/// let limiter = RateLimiter::new(Quota::per_second(1000), AsyncIoClock::new());
/// assert!(smol::block_on(limiter.acquire(1)).is_ok());
/// ```
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct AsyncIoClock;

impl AsyncIoClock {
    /// Makes the clock.
    pub const fn new() -> Self {
        Self
    }
}

impl Clock for AsyncIoClock {
    #[inline]
    fn now(&self) -> Duration {
        StdClock.now()
    }
}

impl Timer for AsyncIoClock {
    type Sleep = AsyncIoSleep;

    fn sleep_until(&self, at: Duration) -> AsyncIoSleep {
        let at = ORIGIN.checked_add(at);
        AsyncIoSleep(at.map_or_else(async_io::Timer::never, async_io::Timer::at))
    }

    fn tick(&self) -> Duration {
        super::SYSTEM_TICK
    }
}

/// The sleep of an [`AsyncIoClock`]. Dropping it cancels the wake-up.
#[derive(Debug)]
#[must_use = "nothing is waited for until this is awaited"]
pub struct AsyncIoSleep(async_io::Timer);

impl Future for AsyncIoSleep {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        Pin::new(&mut self.0).poll(cx).map(drop)
    }
}
