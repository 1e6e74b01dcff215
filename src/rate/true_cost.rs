//! Correcting a bucket once a take's true cost, or the server's own count, is known.

use core::time::Duration;

use super::gcra::{Gcra, Ticks};

/// What a take turned out to cost.
#[derive(Clone, Copy)]
pub(crate) struct TrueCost {
    /// The tokens that were taken.
    pub(crate) estimate: u32,
    pub(crate) cost: u32,
    /// How long ago they were taken. `Duration::MAX` if that is not known.
    pub(crate) age: Duration,
}

impl TrueCost {
    pub(crate) fn unused(estimate: u32, age: Duration) -> Self {
        Self {
            estimate,
            cost: 0,
            age,
        }
    }
}

/// What a reply says of one bucket.
#[derive(Clone, Copy)]
pub(crate) struct Correction {
    pub(crate) spent: TrueCost,
    pub(crate) remaining: Option<u32>,
    pub(crate) resets_in: Option<Duration>,
    /// The tokens of other jobs that are running, which `remaining` may not count yet.
    pub(crate) in_flight: u64,
}

impl Correction {
    /// From a limiter's caller, who has settled the cost, and does not say when it was taken.
    pub(super) fn of_reset(wait: Duration, remaining: Option<u32>) -> Self {
        Self {
            spent: TrueCost::unused(0, Duration::ZERO),
            remaining,
            resets_in: Some(wait),
            in_flight: 0,
        }
    }
}

impl Gcra {
    /// Replaces an estimate by the true cost. What is missing is charged in full.
    ///
    /// A window's quota gets back no more of the estimate than has yet to flow in again. Had only the
    /// true cost been taken, the rest might have overflowed, and returning it would add to a burst.
    /// A fixed window gets back only what was taken in it.
    pub(crate) fn settle(self, full_at: Ticks, now: Duration, spent: TrueCost) -> Ticks {
        if let Some(window) = self.window(full_at, now) {
            return window.settle(spent);
        }
        let TrueCost {
            estimate,
            cost,
            age,
        } = spent;
        if cost > estimate {
            return self.charge(full_at, now, cost - estimate);
        }
        let mut unused = self.worth(estimate - cost);
        if self.is_windowed {
            unused = unused.min(self.worth(estimate) - self.ticks(age)).max(0);
        }
        self.give_back(full_at, now, unused)
    }

    /// Settles a true cost, and then goes by what the server says. Only a fixed window has a reset.
    pub(crate) fn correct(self, full_at: Ticks, now: Duration, correction: Correction) -> Ticks {
        if let Some(window) = self.window(full_at, now) {
            return window.correct(correction);
        }
        let settled = self.settle(full_at, now, correction.spent);
        let lowered = |left| self.lower_to(settled, now, left);
        correction.remaining.map_or(settled, lowered)
    }
}
