//! A token bucket as pure functions of one number: the moment at which it is full.
//!
//! Time is counted in *ticks*, sized so that a nanosecond and a token are both whole numbers of
//! them. So nothing is rounded. A `Duration` is under 2^94 ns and a nanosecond is under 2^32 ticks,
//! and a token is under 2^64 ticks, so no sum here can leave an `i128`.

use core::time::Duration;

use super::{Quota, Refusal};

pub(super) type Ticks = i128;

/// A quota in ticks.
#[derive(Clone, Copy)]
pub(super) struct Gcra {
    /// Zero if the bucket never refills.
    pub(super) per_nano: u32,
    pub(super) per_token: u64,
    pub(super) burst: u32,
}

/// A request for tokens.
#[derive(Clone, Copy)]
pub(crate) struct TokenRequest {
    pub(super) cost: u32,
    pub(super) now: Duration,
    /// The earliest moment at which the tokens may count as taken: `now`, but for a late waiter.
    pub(super) backdate_to: Duration,
    /// Tokens that must be left for those who came first.
    pub(super) reserved: u64,
}

impl Gcra {
    pub(super) const fn of(quota: Quota) -> Self {
        let Quota { tokens, burst, .. } = quota;
        if quota.period.as_nanos() > u64::MAX as u128 {
            return Self {
                per_nano: 0,
                per_token: 1,
                burst,
            };
        }
        let nanos = quota.period.as_nanos() as u64;
        let (mut divisor, mut rest) = (nanos, tokens as u64);
        while rest != 0 {
            (divisor, rest) = (rest, divisor % rest);
        }
        Self {
            per_nano: (tokens as u64 / divisor) as u32,
            per_token: nanos / divisor,
            burst,
        }
    }

    #[inline]
    pub(super) fn ticks(self, time: Duration) -> Ticks {
        time.as_nanos() as Ticks * Ticks::from(self.per_nano)
    }

    #[inline]
    const fn worth(self, tokens: u32) -> Ticks {
        self.per_token as Ticks * tokens as Ticks
    }

    #[inline]
    pub(super) const fn capacity(self) -> Ticks {
        self.worth(self.burst)
    }

    /// Rounded up. `Duration::MAX` if it is longer than 584 years, or time adds no ticks.
    pub(super) fn duration(self, ticks: Ticks) -> Duration {
        let nanos = match self.per_nano {
            0 => return Duration::MAX,
            1 => ticks as u128,
            per_nano => (ticks as u128).div_ceil(per_nano.into()),
        };
        u64::try_from(nanos).map_or(Duration::MAX, Duration::from_nanos)
    }

    /// When the bucket will be full if it gives the tokens.
    #[inline]
    pub(super) fn take(self, full_at: Ticks, request: TokenRequest) -> Result<Ticks, Refusal> {
        let TokenRequest { cost, reserved, .. } = request;
        let after = full_at.max(self.ticks(request.backdate_to)) + self.worth(cost);
        let mut missing = after - (self.ticks(request.now) + self.capacity());
        if reserved != 0 {
            missing += self.worth(u32::try_from(reserved).unwrap_or(u32::MAX));
        }
        if cost > self.burst {
            Err(Refusal::TooCostly {
                cost,
                burst: self.burst,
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

    pub(super) fn refund(self, full_at: Ticks, now: Duration, tokens: u32) -> Ticks {
        (full_at - self.worth(tokens)).max(self.ticks(now).min(full_at))
    }

    /// What the bucket holds. It is negative if `now` is before the last take.
    fn level(self, full_at: Ticks, now: Duration) -> Ticks {
        self.capacity() - (full_at - self.ticks(now)).max(0)
    }

    pub(super) fn available(self, full_at: Ticks, now: Duration, reserved: u64) -> u32 {
        let tokens = self.level(full_at, now) / Ticks::from(self.per_token);
        (tokens - Ticks::from(reserved)).max(0) as u32
    }

    /// The same tokens in a bucket of the `new` quota, as far as they fit.
    pub(super) fn convert(self, full_at: Ticks, now: Duration, new: Self) -> Ticks {
        let level = self.level(full_at, now);
        if level < 0 {
            // `now` is stale. The bucket was empty at a later moment, which holds at any quota.
            let late = if self.per_nano == 0 {
                Duration::ZERO
            } else {
                self.duration(-level)
            };
            return new.ticks(now.saturating_add(late)) + new.capacity();
        }
        let whole = level / Ticks::from(self.per_token);
        let part = (level % Ticks::from(self.per_token)) as u128;
        let part = part * u128::from(new.per_token) / u128::from(self.per_token);
        let level = whole * Ticks::from(new.per_token) + part as Ticks;
        new.ticks(now) + (new.capacity() - level).max(0)
    }
}
