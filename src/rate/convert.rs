//! Carrying a bucket over to a new quota.

use core::time::Duration;

use super::{
    Spent,
    divide::{quotient, quotient_up},
    gcra::{Gcra, MAX_DEBT, Ticks},
};

/// What a fixed window has spent beyond a limit that was lowered since. The bucket's one number could hold it
/// only as a debt, which would spill into later windows. So it is kept here, and counts again if the limit is raised.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Excess {
    pub(super) tokens: u32,
    /// When its window resets, in `PARTS` of a period since the clock's zero. It wraps, so 2^27 periods
    /// later a change of quota could count these tokens once more.
    reset: u32,
}

const PARTS: u32 = 16;

impl Excess {
    pub(super) const NONE: Self = Self {
        tokens: 0,
        reset: 0,
    };
}

impl Gcra {
    /// The same tokens in a bucket of the `new` quota, as far as they fit, or the same debt. A fixed
    /// window keeps its reset. From one to another it is what was spent that carries over, since no
    /// refill would bring a new limit into effect before the reset.
    ///
    /// A `now` from before the last take never gains tokens, but looks like a debt, which a slower
    /// quota would take longer to pay. So `max_debt` is the deepest [`debt`](Self::debt) that the bucket
    /// has had. Whatever more it seems to owe shows that `now` is stale, and is carried over as time.
    pub(super) fn convert_owing(
        self,
        full_at: Ticks,
        now: Duration,
        new: Self,
        max_debt: u32,
        excess: &mut Excess,
    ) -> Ticks {
        if let Some(full_at) = self.carry_window(full_at, now, new, max_debt, excess) {
            return full_at;
        }
        if self.is_fixed_window() || new.is_fixed_window() {
            let now = self.not_stale(full_at, now, max_debt);
            let missing = new.capacity() - self.rescale(self.level(full_at, now), new);
            let resets_in = self.window(full_at, now).and_then(|it| it.resets_in());
            return new.lacking(missing.max(0), new.ticks(now), resets_in);
        }
        let level = self.level(full_at, now);
        if level >= 0 {
            return new.ticks(now) + (new.capacity() - self.rescale(level, new)).max(0);
        }
        let debt = match max_debt {
            u32::MAX => -level,
            _ => self.worth(max_debt).min(-level),
        };
        let stale_by = match self.per_nano {
            0 => Duration::ZERO,
            _ => self.duration(-level - debt),
        };
        new.ticks(now.saturating_add(stale_by)) + new.capacity() - self.rescale(-debt, new)
    }

    /// The rule for a key whose quota changes: what it has spent carries over,
    /// down to an empty bucket, and so do a debt and a window's reset. For `max_debt`, see
    /// [`convert_owing`](Self::convert_owing).
    #[cfg(feature = "std")]
    pub(crate) fn carry_spent(
        self,
        full_at: Ticks,
        now: Duration,
        new: Self,
        max_debt: u32,
    ) -> Ticks {
        let now = self.not_stale(full_at, now, max_debt);
        new.after(self.spent(full_at, now), new.ticks(now))
    }

    /// From one fixed window to another: what was spent carries over, and what finds no room is left in
    /// `excess`. Any other change gives `None`, and leaves no excess.
    #[inline(always)]
    pub(super) fn carry_window(
        self,
        full_at: Ticks,
        now: Duration,
        new: Self,
        max_debt: u32,
        excess: &mut Excess,
    ) -> Option<Ticks> {
        if !self.is_fixed_window() {
            return None;
        }
        let old = core::mem::take(excess);
        if !new.is_fixed_window() {
            return None;
        }
        let now = self.not_stale(full_at, now, max_debt);
        let spent = self.spent_with(full_at, now, old);
        let full_at = new.after(spent, new.ticks(now));
        *excess = new.excess(spent.tokens, full_at, now);
        Some(full_at)
    }

    /// [`spent`](Self::spent), with the `excess` if that is the open window's.
    pub(super) fn spent_with(self, full_at: Ticks, now: Duration, excess: Excess) -> Spent {
        let mut spent = self.spent(full_at, now);
        // `move_reset` may have moved it. As in `Window::correct`, only a reset that is over half a period
        // later is another window's.
        let later_by = |reset: u32| (reset.wrapping_sub(excess.reset) as i32).max(0) as u32;
        if self
            .reset_of(spent, now)
            .is_some_and(|reset| later_by(reset) <= PARTS / 2)
        {
            // The burst rises too, since what is above it is a debt.
            spent.tokens += u64::from(excess.tokens);
            spent.burst = spent.burst.saturating_add(excess.tokens);
        }
        spent
    }

    /// The part of the `spent` tokens that a window at `full_at` does not show.
    pub(super) fn excess(self, spent: u64, full_at: Ticks, now: Duration) -> Excess {
        let shown = self.spent(full_at, now);
        Excess {
            tokens: spent
                .saturating_sub(shown.tokens)
                .try_into()
                .unwrap_or(u32::MAX),
            reset: self.reset_of(shown, now).unwrap_or(0),
        }
    }

    #[inline(always)]
    fn reset_of(self, spent: Spent, now: Duration) -> Option<u32> {
        let nanos = now.as_nanos() + u128::from(spent.resets_in?);
        Some(quotient(nanos * u128::from(PARTS), self.per_token) as u32)
    }

    /// `now`, or if the bucket then seems to owe more than it ever has, the moment when it does not.
    fn not_stale(self, full_at: Ticks, now: Duration, max_debt: u32) -> Duration {
        let unexplained = -self.level(full_at, now) - self.worth(max_debt);
        if unexplained <= 0 || max_debt == u32::MAX || self.per_nano == 0 {
            return now;
        }
        now.saturating_add(match self.window(full_at, now) {
            Some(window) => Duration::from_nanos(window.resets_in().unwrap_or(0)),
            None => self.duration(unexplained),
        })
    }

    /// The same level in the ticks of `new`, rounded down.
    fn rescale(self, level: Ticks, new: Self) -> Ticks {
        let whole = match level {
            0.. => quotient(level as u128, self.per_token) as Ticks,
            _ => -(quotient_up(-level as u128, self.per_token) as Ticks),
        };
        let part = (level - whole * Ticks::from(self.per_token)) as u128;
        let part = quotient(part * u128::from(new.per_token), self.per_token);
        (whole.saturating_mul(new.per_token.into()) + part as Ticks).max(-MAX_DEBT)
    }
}
