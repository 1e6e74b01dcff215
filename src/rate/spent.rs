//! What a bucket has spent, in terms of no quota and no clock, so that it can move to another.

use core::time::Duration;

use super::{
    divide::quotient,
    gcra::{Gcra, Ticks},
    window::MAX_SPENT,
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Spent {
    /// The whole tokens that are missing. Those above `burst` are a debt.
    pub(super) tokens: u64,
    /// Of one more, in parts of 2^-64. That is finer than a tick, so the same quota gets it back exactly.
    pub(super) fraction: u64,
    pub(super) burst: u32,
    /// In nanoseconds, if a fixed window is open. It has no fraction.
    pub(super) resets_in: Option<u64>,
}

impl Gcra {
    pub(crate) fn spent(self, full_at: Ticks, now: Duration) -> Spent {
        let missing = (self.capacity() - self.level(full_at, now)) as u128;
        let tokens = quotient(missing, self.per_token);
        let part = missing - tokens * u128::from(self.per_token);
        Spent {
            tokens: tokens.min(MAX_SPENT.into()) as u64,
            fraction: quotient(part << 64, self.per_token) as u64,
            burst: self.burst,
            resets_in: self.window(full_at, now).and_then(|it| it.resets_in()),
        }
    }

    /// A bucket of this quota from which `spent` was gone at the moment `at`. It is at worst empty, or
    /// owes what the old one did.
    pub(super) fn after(self, spent: Spent, at: Ticks) -> Ticks {
        let per_token = u128::from(self.per_token);
        let part = (u128::from(spent.fraction) * per_token).div_ceil(1 << 64);
        let missing = (u128::from(spent.tokens.min(MAX_SPENT)) * per_token + part) as Ticks;
        let debt = (missing - self.worth(spent.burst)).max(0);
        self.lacking(missing.min(self.capacity() + debt), at, spent.resets_in)
    }

    /// The rule for a key whose quota changes: what it has spent carries over, down to an empty
    /// bucket, and so do a debt and a window's reset. For `max_debt`, see
    /// [`convert_owing`](Self::convert_owing).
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

    /// The bucket of a key that gains this quota at `now`, and last started a job at `started_at`.
    #[allow(dead_code)]
    pub(crate) fn after_start(self, started_at: Duration, now: Duration) -> Ticks {
        let charged = self.lacking(self.worth(1), self.ticks(started_at), None);
        match self.starts_empty {
            true => self.first_full_at(now),
            false => charged,
        }
    }
}
