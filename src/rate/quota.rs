use core::time::Duration;

use crate::{
    bounds::{self, InvalidSetting, const_try, or_panic},
    sync::WindowsNote,
};

/// How fast tokens come, and how many can be saved up.
///
/// With no [`burst`](Self::burst) stated, tokens are paced: `per_second(50)` is one each 20 ms. A dearer
/// call, of up to the period's tokens, passes when one of cost 1 would, and the next waits until it is
/// paid for: at `per_minute(90_000)`, the call after one of 1,500 waits a second. A `RateLayer` refuses
/// where others wait, so there the burst is the period's tokens.
///
/// In any span `T`, at most `burst + rate × T` tokens pass, where the dearest call's cost stands for a
/// burst that is not stated. Tokens that you refund or charge do not count. The one exception: waiters
/// whom a timer wakes late may catch up on 4 ms' worth, or two [ticks'](crate::clock::Timer::tick) if
/// that is more. So may an `acquire` that comes beside them or follows straight on, and a longer stall
/// earns no more. Otherwise rates above the timer's could not be reached. For "at most so many in any
/// hour", use [`in_any_window`](Self::in_any_window). For a count that resets each hour, use
/// [`fixed_window`](Self::fixed_window).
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
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[must_use = "this only describes a rate; give it to a limiter or a pool"]
pub struct Quota {
    pub(super) tokens: u32,
    pub(super) period: Duration,
    pub(super) burst: u32,
    pub(super) states_burst: bool,
    pub(super) starts_empty: bool,
    /// Whether the burst is part of `tokens`, and not on top of them.
    pub(super) is_windowed: bool,
    /// Whether all of `tokens` come at once, at the end of each period.
    pub(super) is_fixed: bool,
    pub(super) note: WindowsNote,
}

impl Quota {
    /// `tokens` in each `period`, evenly spread. With a period above 584 years, such as
    /// `Duration::MAX`, the bucket never refills, and holds all of `tokens` unless a burst is stated.
    ///
    /// # Panics
    ///
    /// If `tokens` or `period` is zero.
    #[track_caller]
    pub const fn new(tokens: u32, period: Duration) -> Self {
        assert!(
            !period.is_zero(),
            "a quota's period must be at least 1 ns, but is 0"
        );
        or_panic(Self::try_new(tokens, period))
    }

    /// Like [`new`](Self::new), with an error in place of the panic. It also stands for the `per_`
    /// constructors.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// let error = permit_pool::Quota::try_new(0, Duration::from_secs(1)).unwrap_err();
    /// assert_eq!(error.to_string(), "a quota's rate must be from 1 to 4294967295, but is 0");
    /// ```
    pub const fn try_new(tokens: u32, period: Duration) -> Result<Self, InvalidSetting> {
        const_try!(check("a quota's rate", tokens, 1, u32::MAX));
        if period.is_zero() {
            const_try!(bounds::try_check(
                "a quota's period in nanoseconds",
                0,
                1,
                usize::MAX
            ));
        }
        Ok(Self {
            tokens,
            period,
            burst: if is_forever(period) { tokens } else { 1 },
            states_burst: false,
            starts_empty: false,
            is_windowed: false,
            is_fixed: false,
            note: WindowsNote::NONE,
        })
    }

    /// `limit` tokens in each window of `period`, as GitHub and daily caps count. All can be had at
    /// once, and none come back until the window resets.
    ///
    /// The first use opens a window, and each follows on from the last. When a whole one has passed
    /// unused, the next use opens a new one. [`Report::resets_in`](crate::Report) and
    /// [`RateLimiter::move_reset`](crate::RateLimiter::move_reset) move the reset to the server's. A debt
    /// carries over, and a refund counts only in the window that was charged. A period above 584 years
    /// gives a bucket that never refills.
    ///
    /// With [`starting_empty`](Self::starting_empty), the first window has no tokens. Behind waiters, a
    /// refusal's `retry_after` supposes that they use up each window, so it is too short if their costs
    /// leave gaps.
    ///
    /// Twice the limit can pass around a reset. To spread the calls too, put the window in a pool's
    /// meter, and give the pool a rate.
    ///
    /// A new limit holds at once, less what the open window has spent. One that is below that leaves the
    /// window empty, with no new debt. If the limit is raised again in that window, all that it has spent
    /// counts, even across a `save` and a `restore`. Until then a refund goes to the lowered limit, where it can
    /// be spent again, and no refund reaches what was spent above that.
    ///
    /// Firmware that uses no fixed window does not link their code.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// use permit_pool::{Quota, RateLimiter, clock::ManualClock};
    ///
    /// let (clock, minute) = (ManualClock::new(), Duration::from_secs(60));
    /// let limiter = RateLimiter::new(Quota::fixed_window(5_000, 60 * minute), clock.clone());
    /// limiter.try_acquire(5_000)?;
    /// clock.advance(59 * minute);
    /// assert_eq!((limiter.available(), limiter.ready_in(1)), (0, Some(minute)));
    /// clock.advance(minute);
    /// assert_eq!(limiter.available(), 5_000);
    /// # Ok::<(), permit_pool::Refusal>(())
    /// ```
    ///
    /// # Panics
    ///
    /// If `limit` or `period` is zero.
    #[track_caller]
    pub const fn fixed_window(limit: u32, period: Duration) -> Self {
        or_panic(Self::try_fixed_window(limit, period))
    }

    /// Like [`fixed_window`](Self::fixed_window), with an error in place of the panic.
    ///
    /// ```
    /// assert!(permit_pool::Quota::try_fixed_window(60, std::time::Duration::ZERO).is_err());
    /// ```
    pub const fn try_fixed_window(limit: u32, period: Duration) -> Result<Self, InvalidSetting> {
        Ok(Self {
            burst: limit,
            states_burst: true,
            is_fixed: !is_forever(period),
            note: WindowsNote::USED,
            ..const_try!(Self::try_new(limit, period))
        })
    }

    /// At most `limit` tokens in any span of `period`, of which `burst` can be had at once. This is
    /// for a duty cycle, or a server whose windows slide or are not known: `per_hour(n).burst(n)` lets nearly `2n`
    /// through in an hour.
    ///
    /// The bucket refills by `limit - burst` in each period, so a smaller burst leaves a higher rate.
    /// Late waiters do not catch up, so give it a burst of at least a few timer ticks' worth. A refund
    /// returns only what the bucket has not regained since the tokens were taken. That keeps true costs
    /// within the limit too, while no estimate is too low, but a slow job's high estimate is mostly
    /// lost.
    ///
    /// Used greedily, `in_any_window(36_000, HOUR, 2_800)` passes from 33,200 to 36,000 in every hour.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// use permit_pool::Quota;
    ///
    /// // 36 s of airtime an hour, in milliseconds, and no frame longer than 2.8 s.
    /// const AIRTIME: Quota = Quota::in_any_window(36_000, Duration::from_secs(3600), 2_800);
    /// ```
    ///
    /// # Panics
    ///
    /// If `period` or `burst` is zero, or `burst` is not below `limit`, which would leave no rate.
    #[track_caller]
    pub const fn in_any_window(limit: u32, period: Duration, burst: u32) -> Self {
        or_panic(Self::try_in_any_window(limit, period, burst))
    }

    /// Like [`in_any_window`](Self::in_any_window), with an error in place of the panic.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// assert!(permit_pool::Quota::try_in_any_window(60, Duration::from_secs(60), 60).is_err());
    /// ```
    pub const fn try_in_any_window(
        limit: u32,
        period: Duration,
        burst: u32,
    ) -> Result<Self, InvalidSetting> {
        const_try!(check(
            "a window's limit, to hold a burst and leave a rate,",
            limit,
            2,
            u32::MAX
        ));
        let mut quota = const_try!(Self::try_new(limit, period));
        quota.is_windowed = true;
        quota.try_burst(burst)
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
    /// If `burst` is 0, leaves a [window's](Self::in_any_window) quota no rate, or is not a
    /// [fixed window's](Self::fixed_window) limit.
    #[track_caller]
    pub const fn burst(self, burst: u32) -> Self {
        or_panic(self.try_burst(burst))
    }

    /// Like [`burst`](Self::burst), with an error in place of the panic.
    ///
    /// ```
    /// assert!(permit_pool::Quota::per_second(5).try_burst(0).is_err());
    /// ```
    pub const fn try_burst(mut self, burst: u32) -> Result<Self, InvalidSetting> {
        const_try!(match self.is_windowed {
            true => check(
                "a window's burst, to leave a rate,",
                burst,
                1,
                self.tokens - 1
            ),
            false if self.is_fixed => check(
                "a fixed window's burst, which is its limit,",
                burst,
                self.tokens,
                self.tokens
            ),
            false => check("a quota's burst", burst, 1, u32::MAX),
        });
        self.burst = burst;
        self.states_burst = true;
        Ok(self)
    }

    /// Starts the bucket empty and not full. It fills from its first use on, because a `const`
    /// constructor cannot read a clock.
    pub const fn starting_empty(mut self) -> Self {
        self.starts_empty = true;
        self
    }

    /// The tokens of each period, or a [window's](Self::in_any_window) limit.
    ///
    /// ```
    /// assert_eq!(permit_pool::Quota::per_minute(90).tokens(), 90);
    /// ```
    pub const fn tokens(&self) -> u32 {
        self.tokens
    }

    /// The time in which those tokens come.
    ///
    /// ```
    /// assert_eq!(permit_pool::Quota::per_minute(90).period().as_secs(), 60);
    /// ```
    pub const fn period(&self) -> Duration {
        self.period
    }

    /// How many tokens the bucket holds.
    ///
    /// ```
    /// assert_eq!(permit_pool::Quota::per_minute(90).burst(5).burst_size(), 5);
    /// ```
    pub const fn burst_size(&self) -> u32 {
        self.burst
    }

    /// The most that one call can cost: the burst if one was stated, and else the period's tokens.
    ///
    /// ```
    /// let quota = permit_pool::Quota::per_minute(90);
    /// assert_eq!((quota.max_cost(), quota.burst(5).max_cost()), (90, 5));
    /// ```
    pub const fn max_cost(&self) -> u32 {
        match self.states_burst {
            true => self.burst,
            false => self.tokens,
        }
    }

    /// Whether the bucket [starts empty](Self::starting_empty).
    ///
    /// ```
    /// assert!(permit_pool::Quota::per_minute(90).starting_empty().starts_empty());
    /// ```
    pub const fn starts_empty(&self) -> bool {
        self.starts_empty
    }

    /// Whether it was made by [`in_any_window`](Self::in_any_window).
    ///
    /// ```
    /// assert!(!permit_pool::Quota::per_minute(90).is_windowed());
    /// ```
    pub const fn is_windowed(&self) -> bool {
        self.is_windowed
    }

    /// Whether it counts in [fixed windows](Self::fixed_window).
    ///
    /// ```
    /// let quota = permit_pool::Quota::fixed_window(90, std::time::Duration::from_secs(60));
    /// assert!(quota.is_fixed_window() && !quota.is_windowed());
    /// ```
    pub const fn is_fixed_window(&self) -> bool {
        self.is_fixed
    }

    /// Whether a bucket has to be told the time before its first use.
    pub(super) const fn starts_at_first_use(&self) -> bool {
        self.starts_empty | self.is_fixed
    }

    /// How long the bucket takes to regain `tokens`. If it never does, a token counts as a millisecond.
    #[cfg(feature = "std")]
    pub(crate) fn refill_time(&self, tokens: u32) -> Duration {
        match is_forever(self.period) {
            true => Duration::from_millis(tokens.into()),
            false => self.period.saturating_mul(tokens) / self.tokens,
        }
    }

    /// The tokens that the bucket gains in each period.
    pub(crate) const fn refill(&self) -> u32 {
        if self.is_windowed {
            self.tokens - self.burst
        } else {
            self.tokens
        }
    }
}

/// Whether a bucket with this period never refills.
pub(super) const fn is_forever(period: Duration) -> bool {
    period.as_nanos() > u64::MAX as u128
}

#[inline(always)]
const fn check(what: &'static str, value: u32, min: u32, max: u32) -> Result<(), InvalidSetting> {
    bounds::try_check(what, value as usize, min as usize, max as usize)
}
