//! What a bucket has spent, in terms of no quota and no clock, so that it can move to another.

use core::{convert::Infallible, time::Duration};

use super::{
    Bucket,
    convert::Excess,
    divide::quotient,
    gcra::{Gcra, MAX_DEBT, Ticks},
    window::MAX_SPENT,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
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

    /// Adds what is still missing of a bucket that was saved `elapsed` ago to the one at `full_at`,
    /// which is `None` if it has not been made yet. Nothing tells what both have counted, so the sum is
    /// the only figure that is never too low. Of two windows that are in use, the later reset holds.
    pub(crate) fn restore(
        self,
        full_at: Option<Ticks>,
        now: Duration,
        saved: Spent,
        elapsed: Duration,
    ) -> Ticks {
        let restored = self.after(saved, self.ticks(now) - self.ticks(elapsed));
        let full_at = full_at.unwrap_or_else(|| self.lacking(0, self.ticks(now), None));
        let [old, own] = [restored, full_at].map(|full_at| {
            let missing = self.capacity() - self.level(full_at, now);
            let resets_in = self.window(full_at, now).and_then(|it| it.resets_in());
            (missing, resets_in)
        });
        let resets_in = match (old.0 > 0, own.0 > 0) {
            (true, true) => old.1.max(own.1),
            (false, true) => return full_at,
            (_, false) => old.1.or(own.1),
        };
        let missing = (old.0.saturating_add(own.0)).min(self.capacity() + MAX_DEBT);
        self.lacking(missing, self.ticks(now), resets_in)
    }

    /// The excess to keep beside the bucket that [`restore`](Self::restore) has made of its `own` spent
    /// tokens and the `saved` ones, if their window is still open. A lower limit may have no room for them all.
    pub(super) fn excess_after_restore(
        self,
        full_at: Ticks,
        now: Duration,
        own: u64,
        saved: Spent,
        elapsed: Duration,
    ) -> Option<Excess> {
        let is_open = |nanos| self.is_fixed_window() && elapsed < Duration::from_nanos(nanos);
        let spent = own.saturating_add(saved.tokens);
        (saved.resets_in.is_some_and(is_open)).then(|| self.excess(spent, full_at, now))
    }

    /// The bucket of a key that gains this quota at `now`, and last started a job at `started_at`.
    #[cfg(feature = "std")]
    pub(crate) fn after_start(self, started_at: Duration, now: Duration) -> Ticks {
        let charged = self.lacking(self.worth(1), self.ticks(started_at), None);
        match self.starts_empty {
            true => self.first_full_at(now),
            false => charged,
        }
    }
}

impl Bucket {
    pub(crate) fn save(&self, now: Duration) -> Spent {
        loop {
            let (excess, (gcra, full_at)) = (self.excess(), self.read(now));
            // Otherwise `set_quota` has moved tokens from one to the other meanwhile.
            if self.excess() == excess {
                return gcra.spent_with(full_at, now, excess);
            }
        }
    }

    pub(crate) fn restore(&self, saved: Spent, elapsed: Duration, now: Duration) {
        let is_unstarted = self.is_unstarted();
        let own = if is_unstarted {
            0
        } else {
            self.save(now).tokens
        };
        let Ok((gcra, full_at)) = self.update(now, |gcra, mut full_at| {
            // A bucket starts empty for want of a history, and here is one.
            if is_unstarted && gcra.starts_empty {
                full_at -= gcra.capacity();
            }
            Ok::<_, Infallible>(gcra.restore(Some(full_at), now, saved, elapsed))
        });
        if let Some(excess) = gcra.excess_after_restore(full_at, now, own, saved, elapsed) {
            self.set_excess(excess);
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::Quota;

    #[test]
    fn a_key_that_gains_a_rate_counts_its_last_start() {
        let (period, now) = (Duration::from_secs(10), Duration::from_millis(300));
        for quota in [Quota::new(1, period), Quota::fixed_window(1, period)] {
            let gcra = Gcra::of(quota);
            let full_at = gcra.after_start(Duration::ZERO, now);
            assert_eq!(gcra.ready_in(full_at, now, 1, 0), Some(period - now));
        }
    }
}
