//! The generic cell rate algorithm: a token bucket as pure functions of one number, the moment at
//! which it is full.
//!
//! Time is counted in *ticks*, sized so that a nanosecond and a token are both whole numbers of
//! them. So nothing is rounded. A `Duration` is under 2^94 ns and a nanosecond is under 2^32 ticks,
//! a token is under 2^64 ticks, and debts and reservations stop at 2^120. So no sum here can leave
//! an `i128`.
//!
//! A fixed window is one such number too, which `window.rs` explains. Every function here takes both.
//! `Gcra` has more methods in `true_cost.rs`, `convert.rs` and `spent.rs`.

use core::time::Duration;

use super::{
    Quota, Refusal,
    divide::{quotient, quotient_up},
    quota::is_forever,
    window::{MAX_SPENT, Window},
};
use crate::sync::{Capability, WindowsNote};

pub(crate) type Ticks = i128;

/// The deepest debt. It is over 2^56 tokens, and takes billions of years to pay.
pub(super) const MAX_DEBT: Ticks = 1 << 120;

/// How much of a late wake-up is made good, on a timer with this [tick](crate::clock::Timer::tick).
/// A sleep ends up to one tick late, and the rest is for the executor.
#[inline]
pub(crate) const fn catch_up(tick: Duration) -> Duration {
    const LEAST: Duration = Duration::from_millis(4);
    let two_ticks = tick.saturating_mul(2);
    match two_ticks.checked_sub(LEAST) {
        Some(_) => two_ticks,
        None => LEAST,
    }
}

/// A quota in ticks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Gcra {
    /// Zero if the bucket never refills.
    pub(crate) per_nano: u32,
    pub(crate) per_token: u64,
    pub(crate) burst: u32,
    /// What the rate's fraction was reduced by, so that the quota can be read back.
    pub(super) scale: u32,
    /// If not, a cost above `burst` passes a full bucket and leaves a debt.
    pub(super) states_burst: bool,
    pub(super) starts_empty: bool,
    /// Whether the quota must hold in every window, so that no take is backdated and refunds age.
    pub(super) is_windowed: bool,
    /// A fixed window. Its fraction is not reduced: `per_nano` is the limit, and `per_token` the period.
    pub(super) is_fixed: bool,
}

/// A request for tokens.
#[derive(Clone, Copy)]
pub(crate) struct TokenRequest {
    pub(crate) cost: u32,
    pub(crate) now: Duration,
    /// The earliest moment at which the tokens may count as taken: `now`, but for a late waiter.
    pub(crate) backdate_to: Duration,
    /// Tokens that must be left for those who came first.
    pub(crate) reserved: u64,
}

/// What a take left in its bucket, at the least.
#[derive(Clone, Copy)]
pub(crate) struct Surplus {
    pub(super) ticks: u64,
    pub(super) per_token: u64,
}

impl Surplus {
    /// From a take that did not work it out.
    pub(crate) const UNKNOWN: Self = Self {
        ticks: 0,
        per_token: 1,
    };

    #[inline]
    pub(crate) fn covers(self, tokens: u32) -> bool {
        self.ticks / u64::from(tokens) >= self.per_token
    }
}

impl TokenRequest {
    /// From one who has not waited, and has nobody ahead.
    #[inline]
    pub(crate) fn new(cost: u32, now: Duration) -> Self {
        Self {
            cost,
            now,
            backdate_to: now,
            reserved: 0,
        }
    }

    /// The same request, from one who has waited since `since` and may make good `catch_up` of that.
    pub(crate) fn since(self, since: Duration, catch_up: Duration) -> Self {
        let backdate_to = self.now.saturating_sub(catch_up).max(self.now.min(since));
        Self {
            backdate_to,
            ..self
        }
    }
}

impl Gcra {
    pub(crate) const fn of(quota: Quota) -> Self {
        let tokens = quota.refill();
        let (per_nano, per_token, scale) = if is_forever(quota.period) {
            (0, 1, tokens)
        } else if quota.is_fixed {
            (tokens, quota.period.as_nanos() as u64, 1)
        } else {
            let nanos = quota.period.as_nanos() as u64;
            let (mut divisor, mut rest) = (nanos, tokens as u64);
            while rest != 0 {
                (divisor, rest) = (rest, divisor % rest);
            }
            (tokens / divisor as u32, nanos / divisor, divisor as u32)
        };
        Self {
            per_nano,
            per_token,
            burst: quota.burst,
            scale,
            states_burst: quota.states_burst,
            starts_empty: quota.starts_empty,
            is_windowed: quota.is_windowed,
            is_fixed: quota.is_fixed,
        }
    }

    /// The quota that this was made of. One that never refills has a period of `Duration::MAX`.
    pub(crate) fn quota(self) -> Quota {
        let (refill, period) = match self.per_nano {
            0 => (self.scale, Duration::MAX),
            per_nano => (
                per_nano * self.scale,
                Duration::from_nanos(self.per_token * u64::from(self.scale)),
            ),
        };
        Quota {
            tokens: if self.is_windowed {
                refill + self.burst
            } else {
                refill
            },
            period,
            burst: self.burst,
            states_burst: self.states_burst,
            starts_empty: self.starts_empty,
            is_windowed: self.is_windowed,
            is_fixed: self.is_fixed,
            // Whoever holds this has noted it.
            note: WindowsNote::NONE,
        }
    }

    #[inline(always)]
    pub(crate) fn is_fixed_window(self) -> bool {
        Capability::Windows.is_used() && self.is_fixed
    }

    /// The window that holds `now`, if the quota has fixed ones.
    #[inline(always)]
    pub(super) fn window(self, full_at: Ticks, now: Duration) -> Option<Window> {
        self.is_fixed_window()
            .then(|| Window::at(self.burst, self.per_token, full_at, self.ticks(now)))
    }

    /// A bucket that is made at `now`.
    #[inline]
    pub(crate) fn first_full_at(self, now: Duration) -> Ticks {
        match self.starts_empty {
            true => self.ticks(now) + self.capacity(),
            false => self.lacking(0, self.ticks(now), None),
        }
    }

    /// A bucket from which `missing` is gone at the moment `at`. A fixed window rounds that up to whole
    /// tokens, and opens then, unless it `resets_in` so many nanoseconds.
    #[inline]
    pub(super) fn lacking(self, missing: Ticks, at: Ticks, resets_in: Option<u64>) -> Ticks {
        if !self.is_fixed_window() {
            return at + missing;
        }
        let closed = Window::at(self.burst, self.per_token, at - self.capacity(), at);
        let spent = quotient_up(missing as u128, self.per_token).min(MAX_SPENT.into());
        let window = resets_in.map_or(closed, |nanos| closed.resetting_in(nanos.into()));
        match (spent, resets_in) {
            // `at` may be before the clock's zero.
            (0, None) => at.min(0) - self.capacity(),
            _ => window.with_spent(spent as u64),
        }
    }

    /// The ticks until the bucket has nothing to remember: it is full, and no window is open. `None` if it is so now.
    #[cfg(feature = "std")]
    #[inline]
    pub(crate) fn until_idle(self, full_at: Ticks, now: Duration) -> Option<Ticks> {
        let open_for = if self.is_fixed_window() {
            self.capacity()
        } else {
            0
        };
        Some(full_at + open_for - self.ticks(now)).filter(|&ticks| ticks > 0)
    }

    #[cfg_attr(not(target_os = "none"), inline)]
    #[cfg_attr(target_os = "none", inline(never))]
    pub(crate) fn ticks(self, time: Duration) -> Ticks {
        time.as_nanos() as Ticks * Ticks::from(self.per_nano)
    }

    #[inline]
    pub(super) const fn worth(self, tokens: u32) -> Ticks {
        self.per_token as Ticks * tokens as Ticks
    }

    /// Like `worth`, for any number of tokens. It stops at `MAX_DEBT`.
    fn saturating_worth(self, tokens: u64) -> Ticks {
        (u128::from(self.per_token) * u128::from(tokens)).min(MAX_DEBT as u128) as Ticks
    }

    #[inline]
    pub(crate) const fn capacity(self) -> Ticks {
        self.worth(self.burst)
    }

    /// See [`Quota::max_cost`].
    #[inline]
    pub(crate) const fn max_cost(self) -> u32 {
        // A bucket that never refills holds its period's tokens already.
        match self.states_burst || self.per_nano == 0 {
            true => self.burst,
            false => self.per_nano * self.scale,
        }
    }

    /// The same quota for callers who are refused and not paced: a burst that was not stated is the
    /// period's tokens. The ticks stay as they are, so what a bucket has spent carries over.
    #[cfg_attr(not(feature = "std"), allow(dead_code))]
    #[inline]
    pub(crate) const fn unpaced(self) -> Self {
        Self {
            burst: self.max_cost(),
            states_burst: true,
            ..self
        }
    }

    /// Rounded up. `Duration::MAX` if it is longer than 584 years, or time adds no ticks.
    pub(crate) fn duration(self, ticks: Ticks) -> Duration {
        let nanos = match self.per_nano {
            0 => return Duration::MAX,
            1 => ticks as u128,
            per_nano => quotient_up(ticks as u128, per_nano.into()),
        };
        u64::try_from(nanos).map_or(Duration::MAX, Duration::from_nanos)
    }

    /// When the bucket will be full if it gives the tokens. A cost above the burst needs only a full
    /// bucket, so this does not tell whether the bucket holds that many.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    #[cfg_attr(target_os = "none", inline(never))]
    pub(crate) fn take(self, full_at: Ticks, request: TokenRequest) -> Result<Ticks, Refusal> {
        let TokenRequest { cost, reserved, .. } = request;
        let now = self.ticks(request.now);
        let (after, missing) = if self.is_fixed_window() {
            // The server counts a take when it comes, so none is backdated. A forecast may be postdated.
            let at = now.max(self.ticks(request.backdate_to));
            let (after, ready_at) =
                Window::at(self.burst, self.per_token, full_at, at).take(cost, reserved);
            (after, ready_at.map_or(0, |ticks| ticks - now))
        } else {
            let on_credit = cost.saturating_sub(self.burst);
            // A backdated take may pass those who wait, and they would then have its debt to wait out.
            let must_be_now = self.is_windowed || (on_credit != 0 && reserved != 0);
            let taken_at = match must_be_now && request.backdate_to < request.now {
                true => now,
                false => self.ticks(request.backdate_to),
            };
            let after = full_at.max(taken_at) + self.worth(cost);
            let mut missing = after - (now + self.worth(self.burst + on_credit));
            if reserved != 0 {
                missing += self.saturating_worth(reserved);
            }
            (after, missing)
        };
        if cost > self.max_cost() {
            Err(Refusal::TooCostly {
                cost,
                burst: self.max_cost(),
            })
        } else if missing <= 0 {
            Ok(after)
        } else if cost == 0 {
            Ok(full_at)
        } else {
            Err(match self.duration(missing) {
                Duration::MAX => Refusal::Exhausted,
                retry_after => Refusal::TooSoon { retry_after },
            })
        }
    }

    /// The first moment at which `cost` can pass, which may be past. It is zero if
    /// the answer does not depend on time.
    #[cfg_attr(not(feature = "std"), allow(dead_code))]
    pub(crate) fn ready_at(self, full_at: Ticks, cost: u32) -> Duration {
        const NANOS_PER_SECOND: u128 = 1_000_000_000;
        let ticks = match self.is_fixed_window() {
            true => Window::ready_at(self.burst, self.per_token, full_at, cost),
            false => full_at + self.worth(cost.min(self.burst)) - self.capacity(),
        };
        if ticks <= 0 || self.per_nano == 0 {
            return Duration::ZERO;
        }
        let nanos = (ticks as u128).div_ceil(self.per_nano.into());
        u64::try_from(nanos / NANOS_PER_SECOND).map_or(Duration::MAX, |seconds| {
            Duration::new(seconds, (nanos % NANOS_PER_SECOND) as u32)
        })
    }

    /// Undoes a take that was made at `now`. For an older one, see [`settle`](Self::settle).
    pub(crate) fn refund(self, full_at: Ticks, now: Duration, tokens: u32) -> Ticks {
        match self.window(full_at, now) {
            Some(window) => window.refund(tokens),
            None => self.give_back(full_at, now, self.worth(tokens)),
        }
    }

    pub(super) fn give_back(self, full_at: Ticks, now: Duration, ticks: Ticks) -> Ticks {
        (full_at - ticks).max(self.ticks(now).min(full_at))
    }

    /// Takes the tokens whether or not they are there. Later takes wait until the debt is paid.
    pub(crate) fn charge(self, full_at: Ticks, now: Duration, tokens: u32) -> Ticks {
        if let Some(window) = self.window(full_at, now) {
            return window.with_spent(window.spent + u64::from(tokens));
        }
        let now = self.ticks(now);
        let deepest = now + self.capacity() + MAX_DEBT;
        (full_at.max(now) + self.worth(tokens))
            .min(deepest)
            .max(full_at)
    }

    /// Leaves at most `remaining` tokens in the bucket. It never adds any, and makes no debt.
    pub(crate) fn lower_to(self, full_at: Ticks, now: Duration, remaining: u32) -> Ticks {
        let missing = self.burst.saturating_sub(remaining);
        match self.window(full_at, now) {
            Some(window) => window.with_spent(window.spent.max(missing.into())),
            None if missing == 0 => full_at,
            None => full_at.max(self.ticks(now) + self.worth(missing)),
        }
    }

    /// The tokens that are owed, rounded up. `u32::MAX` is that many or more.
    #[cfg_attr(not(target_os = "none"), inline)]
    pub(crate) fn debt(self, full_at: Ticks, now: Duration) -> u32 {
        // A fixed window, too, owes nothing if it is full within a period.
        if full_at <= self.ticks(now) + self.capacity() {
            return 0;
        }
        let owed = -self.level(full_at, now) as u128;
        u32::try_from(quotient_up(owed, self.per_token)).unwrap_or(u32::MAX)
    }

    /// What the bucket holds. It is negative in debt, or if `now` is before the last take.
    #[cfg_attr(target_os = "none", inline(never))]
    pub(super) fn level(self, full_at: Ticks, now: Duration) -> Ticks {
        self.capacity()
            - match self.window(full_at, now) {
                Some(window) => Ticks::from(window.spent) * Ticks::from(self.per_token),
                None => (full_at - self.ticks(now)).max(0),
            }
    }

    pub(crate) fn available(self, full_at: Ticks, now: Duration, reserved: u64) -> u32 {
        let tokens = quotient(self.level(full_at, now).max(0) as u128, self.per_token);
        (tokens as u64).saturating_sub(reserved) as u32
    }

    /// How long until `cost` can pass, after `reserved` others. `None` is never.
    pub(crate) fn ready_in(
        self,
        full_at: Ticks,
        now: Duration,
        cost: u32,
        reserved: u64,
    ) -> Option<Duration> {
        let request = TokenRequest {
            reserved,
            ..TokenRequest::new(cost, now)
        };
        let answer = self.take(full_at, request);
        answer.map_or_else(|refusal| refusal.retry_after(), |_| Some(Duration::ZERO))
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    const NOW: Duration = Duration::from_secs(9);
    const SMALL: Gcra = Gcra::of(Quota::per_second(1000).burst(1000));

    #[test]
    fn lowering_never_adds_tokens_or_forgives_a_debt() {
        let lowered = |taken, remaining| {
            let full_at = SMALL.lower_to(SMALL.charge(0, NOW, taken), NOW, remaining);
            (SMALL.available(full_at, NOW, 0), SMALL.debt(full_at, NOW))
        };
        assert_eq!(
            [0, 300, 900, u32::MAX].map(|left| lowered(200, left).0),
            [0, 300, 800, 800]
        );
        assert_eq!([0, u32::MAX].map(|left| lowered(1600, left)), [(0, 600); 2]);
    }

    #[test]
    fn a_debt_stops_at_its_deepest_through_charges_and_new_quotas() {
        let slow = Gcra::of(Quota::new(1, Duration::from_nanos(u64::MAX)).burst(u32::MAX));
        let fast = Gcra::of(Quota::new(u32::MAX, Duration::from_nanos(1)));
        let deepest = |gcra: Gcra| gcra.ticks(Duration::MAX) + gcra.capacity() + MAX_DEBT;
        assert_eq!(
            fast.charge(deepest(fast) - 1, Duration::MAX, u32::MAX),
            deepest(fast)
        );
        assert_eq!(
            fast.convert_owing(
                deepest(fast),
                Duration::MAX,
                slow,
                u32::MAX,
                &mut Default::default()
            ),
            deepest(slow)
        );
        assert_eq!(slow.debt(deepest(slow), Duration::ZERO), u32::MAX);
    }
}
