//! A quota in whole numbers that Lua's doubles hold exactly.
//!
//! A bucket is counted in *ticks*, sized so that a microsecond and a token are both whole numbers of
//! them. The dearest cost and the overdraft together are at most 2^50 ticks, and the scripts cap a debt at
//! 2^52. A quota too fine for that has its tokens rounded up, which is against the caller.

use std::time::Duration;

use permit_pool::Quota;
use serde::{Deserialize, Serialize};

use crate::FleetError;

const MAX_TICKS: u128 = 1 << 50;

/// How far `tokens.lua` lets a bucket be overdrawn.
const AHEAD_MICROS: u128 = 25_000;

/// Every key must expire, and not before its bucket is full.
const MAX_FILL: Duration = Duration::from_secs(10 * 365 * 24 * 60 * 60);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Gcra {
    pub(crate) per_micro: u64,
    pub(crate) per_token: u64,
    pub(crate) burst: u32,
    /// A fixed window's length in microseconds. The whole burst then comes in at each reset, and
    /// `per_micro` is only the average rate.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) window: Option<u64>,
    #[serde(skip)]
    pub(crate) terms: Terms,
}

/// How full a bucket is at some moment.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
pub(crate) struct Level {
    /// The ticks that it lacks.
    pub(crate) deficit: u64,
    /// The microseconds that are left of its fixed window, or 0 if none is open.
    pub(crate) resets_in: u64,
}

/// How callers may use a bucket. Members need not agree on this to join, so it travels beside the
/// settings, whose bytes the server compares.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Terms {
    /// How far a cost may be above the burst. It then passes a full bucket, and leaves a debt.
    pub(crate) credit: u32,
    /// Whether the quota must hold in every window, so that refunds age.
    pub(crate) is_windowed: bool,
}

impl Gcra {
    /// `slack` is the refill time by which the bucket's user can exceed it. A quota for any window
    /// is slowed to make up for it.
    pub(crate) fn of(quota: Quota, slack: Duration) -> Result<Self, FleetError> {
        let burst = quota.burst_size();
        let (tokens, period) = match quota.is_windowed() {
            true => (quota.tokens() - burst, quota.period().saturating_add(slack)),
            false => (quota.tokens(), quota.period()),
        };
        // A token takes `nanos / scaled` microseconds. Both are under 2^94, and `burst` under 2^32.
        let (nanos, scaled) = (period.as_nanos(), u128::from(tokens) * 1000);
        let fill_micros = (nanos * u128::from(burst)).div_ceil(scaled);
        if fill_micros > MAX_FILL.as_micros() {
            return Err(FleetError::invalid(format!(
                "a shared quota must refill its burst within 10 years, but {} in {:?} with a burst of {burst} does not",
                quota.tokens(),
                quota.period(),
            )));
        }
        // No call may leave a debt that outlasts `MAX_FILL` either.
        let max_cost = u128::from(quota.max_cost()).min(MAX_FILL.as_micros() * scaled / nanos);
        let fill_micros = (nanos * max_cost).div_ceil(scaled);
        let divisor = num_integer::gcd(nanos, scaled);
        let (mut per_micro, mut per_token) = (scaled / divisor, nanos / divisor);
        if per_token * max_cost + per_micro * AHEAD_MICROS > MAX_TICKS {
            // Rounding up adds under one tick to each token.
            per_micro = (MAX_TICKS - max_cost) / (fill_micros + AHEAD_MICROS);
            per_token = (per_micro * nanos).div_ceil(scaled);
        }
        Ok(Self {
            per_micro: per_micro as u64,
            per_token: per_token as u64,
            burst,
            window: quota
                .is_fixed_window()
                .then_some(nanos.div_ceil(1000) as u64),
            terms: Terms {
                credit: max_cost as u32 - burst,
                is_windowed: quota.is_windowed(),
            },
        })
    }

    pub(crate) fn max_cost(self) -> u32 {
        self.burst.saturating_add(self.terms.credit)
    }

    /// The same ticks, with a credit for as much of `max_cost` as they can count.
    pub(crate) fn with_max_cost(mut self, max_cost: u32) -> Self {
        let room = MAX_TICKS - u128::from(self.per_micro) * AHEAD_MICROS;
        let max_cost = u128::from(max_cost).min(room / u128::from(self.per_token)) as u32;
        self.terms.credit = max_cost.saturating_sub(self.burst);
        self
    }

    /// The same bucket for a rate layer, where a burst that was not stated is the period's tokens.
    #[cfg(feature = "http")]
    pub(crate) fn unpaced(mut self) -> Self {
        (self.burst, self.terms.credit) = (self.max_cost(), 0);
        self
    }

    /// The ticks of `tokens`, which must be within `max_cost`.
    pub(crate) fn worth(self, tokens: u32) -> u64 {
        self.per_token * u64::from(tokens)
    }

    /// The whole tokens at `level`, where a debt is negative.
    pub(crate) fn available(self, level: Level) -> i64 {
        i64::from(self.burst) - level.deficit.div_ceil(self.per_token) as i64
    }

    /// The level after `elapsed`, as `bucket.lua` has it.
    pub(crate) fn refilled(self, level: Level, elapsed: Duration) -> Level {
        let (Level { deficit, resets_in }, elapsed) = (level, micros(elapsed));
        let (deficit, resets_in) = match (self.window, elapsed.checked_sub(resets_in)) {
            (None, _) => (
                deficit.saturating_sub(elapsed.saturating_mul(self.per_micro)),
                0,
            ),
            (Some(_), None) => (deficit, resets_in - elapsed),
            (Some(window), Some(late)) => {
                let (passed, capacity) = (late / window + 1, self.worth(self.burst));
                match passed > deficit.div_ceil(capacity) {
                    true => (0, 0),
                    false => (
                        deficit.saturating_sub(passed * capacity),
                        window - late % window,
                    ),
                }
            }
        };
        Level { deficit, resets_in }
    }

    /// The level after `cost` has passed, which opens a fixed window if none is open.
    pub(crate) fn charged(self, level: Level, cost: u32) -> Level {
        Level {
            deficit: level.deficit + self.worth(cost),
            resets_in: match level.resets_in {
                0 => self.window.unwrap_or(0),
                left => left,
            },
        }
    }

    /// How long until a bucket at `level` lets `cost` pass, rounded up.
    pub(crate) fn wait(self, level: Level, cost: u32) -> Duration {
        let lacks = (level.deficit).saturating_sub(self.worth(self.burst.saturating_sub(cost)));
        Duration::from_micros(match self.window.filter(|_| lacks > 0) {
            Some(window) => {
                let further = (lacks - 1) / self.worth(self.burst);
                further
                    .saturating_mul(window)
                    .saturating_add(level.resets_in)
            }
            None => lacks.div_ceil(self.per_micro),
        })
    }
}

/// Rounded down.
pub(crate) fn micros(time: Duration) -> u64 {
    u64::try_from(time.as_micros()).unwrap_or(u64::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_quota_fits_a_double_and_is_never_faster_than_asked() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut exact, mut rounded) = (0, 0);
        for _ in 0..100_000 {
            let mut any = |bits: u32| (random.u64(..) >> random.u32(64 - bits..64)).max(1);
            let (tokens, nanos, burst) = (any(32) as u32, any(64), any(32) as u32);
            let paced = Quota::new(tokens, Duration::from_nanos(nanos));
            let quota = if burst == 1 {
                paced
            } else {
                paced.burst(burst)
            };
            let Ok(gcra) = Gcra::of(quota, Duration::ZERO) else {
                let fill = u128::from(nanos) * u128::from(burst) / u128::from(tokens);
                assert!(fill >= MAX_FILL.as_nanos(), "{quota:?}");
                continue;
            };
            for gcra in [gcra, gcra.with_max_cost(u32::MAX)] {
                let dearest = u128::from(gcra.worth(gcra.max_cost()));
                let span = dearest + u128::from(gcra.per_micro) * AHEAD_MICROS;
                assert!(span <= MAX_TICKS && gcra.per_micro > 0, "{quota:?}");
            }
            let ours = u128::from(gcra.per_token) * u128::from(tokens) * 1000;
            let asked = u128::from(gcra.per_micro) * u128::from(nanos);
            assert!(ours >= asked, "{quota:?}");
            if u128::from(tokens) <= u128::from(nanos) {
                assert!(ours - asked <= asked >> 16, "{quota:?}");
            }
            *(if ours == asked {
                &mut exact
            } else {
                &mut rounded
            }) += 1;
        }
        assert!(exact > 1000 && rounded > 1000, "{exact} and {rounded}");
    }
}
