use core::{fmt, time::Duration};

use super::Clock;
use crate::{
    bounds::{self, InvalidSetting, const_try},
    sync::{AtomicU64, Ordering, const_fn},
};

const NANOS_PER_SECOND: u64 = 1_000_000_000;

/// A clock on a tick counter that wraps, which it widens to 64 bits.
///
/// **Less than one turn of the counter may pass between two readings.** A turn is 49 days for 32 bits
/// at 1 kHz, and 2 seconds for 16 bits at 32,768 Hz. Each check reads the clock, and
/// `acquire_with_delay` wakes to read it. A turn that passes unseen is lost: the clock falls behind
/// by that much, so an idle limiter's bucket refills less than it should.
///
/// **The counter must only go up**, and have all of its `bits`. A step back cannot be told from a
/// wrap, and moves the clock on by almost a turn.
///
/// Threads may share it, and with the `critical-section` feature so may interrupts.
///
/// If a limiter can stand idle for a turn, have a task call [`now`](Clock::now) twice in each.
///
/// ```
/// use std::{cell::Cell, time::Duration};
///
/// use permit_pool::clock::{Clock, CounterClock};
///
/// let register = Cell::new(65_000_u16);
/// let clock = CounterClock::new(|| register.get().into(), 16, 1_000);
/// assert_eq!(clock.now(), Duration::from_secs(65));
/// register.set(register.get().wrapping_add(1_000));
/// assert_eq!(clock.now(), Duration::from_secs(66));
/// ```
pub struct CounterClock<F = fn() -> u32> {
    read: F,
    mask: u32,
    hertz: u32,
    /// The latest reading, widened. Its low bits are the counter's.
    ticks: AtomicU64,
}

impl<F: Fn() -> u32> CounterClock<F> {
    const_fn! {
        /// `read` gives a counter that goes up `hertz` times a second. Only its lowest `bits` are
        /// used, so for one that counts down from all ones, return `!value`.
        ///
        /// # Panics
        ///
        /// If `bits` is not from 1 to 32, or `hertz` is 0.
        #[track_caller]
        pub const fn new(read: F, bits: u32, hertz: u32) -> Self {
            Self::with_mask(read, bounds::or_panic(mask(bits, hertz)), hertz)
        }
    }

    /// Like [`new`](Self::new), with an error in place of the panic.
    ///
    /// ```
    /// assert!(permit_pool::clock::CounterClock::try_new(|| 0, 33, 1_000).is_err());
    /// ```
    pub fn try_new(read: F, bits: u32, hertz: u32) -> Result<Self, InvalidSetting> {
        Ok(Self::with_mask(read, mask(bits, hertz)?, hertz))
    }

    const_fn! {
        const fn with_mask(read: F, mask: u32, hertz: u32) -> Self {
            Self { read, mask, hertz, ticks: AtomicU64::new(0) }
        }
    }
}

/// The counter's largest value, if the settings are valid.
const fn mask(bits: u32, hertz: u32) -> Result<u32, InvalidSetting> {
    const_try!(bounds::try_check("a counter's bits", bits as usize, 1, 32));
    const_try!(bounds::try_check(
        "a counter's hertz",
        hertz as usize,
        1,
        u32::MAX as usize
    ));
    Ok(u32::MAX >> (32 - bits))
}

impl<F: Fn() -> u32> Clock for CounterClock<F> {
    fn now(&self) -> Duration {
        // Acquire: the counter is read after the reading that gave `latest`. An earlier value would
        // look like almost a whole turn.
        let latest = self.ticks.load(Ordering::Acquire);
        let passed = (self.read)().wrapping_sub(latest as u32) & self.mask;
        let ticks = latest.saturating_add(passed.into());
        // Release: pairs with the load. The maximum, since whoever pre-empted this call is further on.
        self.duration(ticks.max(self.ticks.fetch_max(ticks, Ordering::Release)))
    }

    fn counter_tick(&self) -> Duration {
        self.duration(1)
    }

    fn counter_turn(&self) -> Duration {
        self.duration(u64::from(self.mask) + 1)
    }
}

impl<F> CounterClock<F> {
    fn duration(&self, ticks: u64) -> Duration {
        let hertz = u64::from(self.hertz);
        let nanos = ticks % hertz * NANOS_PER_SECOND / hertz;
        Duration::new(ticks / hertz, nanos as u32)
    }
}

impl<F> fmt::Debug for CounterClock<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CounterClock")
            .field("bits", &self.mask.count_ones())
            .field("hertz", &self.hertz)
            .finish_non_exhaustive()
    }
}
