use core::time::Duration;

use crate::bounds;

/// How fast tokens come, and how many can be saved up.
///
/// The burst is 1 unless you set it, so `per_second(50)` is one token each 20 ms. That suits a
/// client. **A server wants a burst**, or it refuses two requests that arrive together.
///
/// In any span `T`, at most `burst + rate × T` tokens pass. The one exception: waiters whom a coarse
/// timer wakes late may catch up on 4 ms' worth, or rates above the timer's could not be reached.
///
/// ```
/// use std::time::Duration;
///
/// use permit_pool::Quota;
///
/// const POLITE: Quota = Quota::per_second(50);
/// const PER_CLIENT: Quota = Quota::per_minute(60).burst(20);
/// const WARMING_UP: Quota = Quota::new(5, Duration::from_secs(90)).starting_empty();
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use = "this only describes a rate; give it to a limiter or a pool"]
pub struct Quota {
    pub(super) tokens: u32,
    pub(super) period: Duration,
    pub(super) burst: u32,
    pub(super) starts_empty: bool,
}

impl Quota {
    /// `tokens` in each `period`, evenly spread. With a period above 584 years, such as
    /// `Duration::MAX`, the bucket never refills.
    ///
    /// # Panics
    ///
    /// If `tokens` or `period` is zero.
    #[track_caller]
    pub const fn new(tokens: u32, period: Duration) -> Self {
        bounds::check("a quota's rate", tokens as usize, 1, u32::MAX as usize);
        assert!(
            !period.is_zero(),
            "a quota's period must be at least 1 ns, but is 0"
        );
        Self {
            tokens,
            period,
            burst: 1,
            starts_empty: false,
        }
    }

    /// `tokens` a second. Panics if that is 0.
    #[track_caller]
    pub const fn per_second(tokens: u32) -> Self {
        Self::new(tokens, Duration::from_secs(1))
    }

    /// `tokens` a minute. Panics if that is 0.
    #[track_caller]
    pub const fn per_minute(tokens: u32) -> Self {
        Self::new(tokens, Duration::from_secs(60))
    }

    /// `tokens` an hour. Panics if that is 0.
    #[track_caller]
    pub const fn per_hour(tokens: u32) -> Self {
        Self::new(tokens, Duration::from_secs(60 * 60))
    }

    /// How many tokens the bucket holds, which is also the most that one call can cost.
    ///
    /// # Panics
    ///
    /// If `burst` is 0.
    #[track_caller]
    pub const fn burst(mut self, burst: u32) -> Self {
        bounds::check("a quota's burst", burst as usize, 1, u32::MAX as usize);
        self.burst = burst;
        self
    }

    /// Starts the bucket empty and not full. It fills from its first use on, because a `const`
    /// constructor cannot read a clock.
    pub const fn starting_empty(mut self) -> Self {
        self.starts_empty = true;
        self
    }
}
