use core::time::Duration;

use crate::{clock::saturating_nanos, sync::entropy};

const DEFAULT_CAP: Duration = Duration::from_secs(60);

/// How long to wait between attempts: doubling up to a cap, with full jitter.
///
/// Jitter draws each delay evenly from zero up to the doubled figure, so that clients that failed
/// together do not all come back together.
///
/// ```
/// use std::time::Duration;
///
/// use permit_pool::Backoff;
///
/// let ms = Duration::from_millis;
/// let backoff = Backoff::exponential(ms(50)).max(ms(300)).jitter(false);
/// assert_eq!([1, 2, 3, 4].map(|failures| backoff.delay(failures)), [50, 100, 200, 300].map(ms));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[must_use = "this only describes delays; pass it to `Retry::new`"]
pub struct Backoff {
    base: Duration,
    cap: Duration,
    jitter: bool,
    seed: Option<u64>,
}

impl Backoff {
    /// Starts at `base` and doubles. The cap is a minute, or `base` if that is longer.
    pub const fn exponential(base: Duration) -> Self {
        let cap = if base.as_secs() < DEFAULT_CAP.as_secs() {
            DEFAULT_CAP
        } else {
            base
        };
        Self {
            base,
            cap,
            jitter: true,
            seed: None,
        }
    }

    /// The longest delay. A delay that reaches `Duration::MAX` is never, and ends the retries.
    pub const fn max(mut self, cap: Duration) -> Self {
        self.cap = cap;
        self
    }

    /// Turns jitter on or off. It is on by default.
    pub const fn jitter(mut self, jitter: bool) -> Self {
        self.jitter = jitter;
        self
    }

    /// Makes the jitter repeat from run to run. It still differs between the jobs of a pool.
    ///
    /// Without `std` an unseeded jitter has only the clock to go by, so seed it with something that
    /// differs between devices, such as a serial number. Seed it on `wasm32-unknown-unknown`
    /// too, where the default seed is the same in every run.
    pub const fn seed(mut self, seed: u64) -> Self {
        self.seed = Some(seed);
        self
    }

    /// The delay that follows `failures` failed attempts, counting from 1.
    pub fn delay(&self, failures: u32) -> Duration {
        self.delay_for(failures, 0, Duration::ZERO)
    }

    pub(super) fn delay_for(&self, failures: u32, job: u64, now: Duration) -> Duration {
        // After 96 doublings even a nanosecond has saturated.
        let doublings = 1..failures.min(97);
        let longest = doublings
            .fold(self.base, |delay, _| delay.saturating_mul(2))
            .min(self.cap);
        if !self.jitter || longest == Duration::MAX {
            return longest;
        }
        let seed = self
            .seed
            .unwrap_or_else(|| entropy() ^ now.as_nanos() as u64);
        let mix = |seed, salt| fastrand::Rng::with_seed(seed).u64(..) ^ salt;
        let mut random = fastrand::Rng::with_seed(mix(mix(seed, job), failures.into()));
        Duration::from_nanos(random.u64(..=saturating_nanos(longest)))
    }
}
