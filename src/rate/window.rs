//! A fixed window, in the one number that a `Gcra` keeps.
//!
//! A nanosecond is `limit` ticks. The number is the reset at which the bucket will be full, in ticks,
//! less one tick for each token that is left in the window before that reset. Fewer than `limit` are,
//! so one division recovers both. Earlier resets are whole periods before that one, and a debt is the
//! windows in between. As for any bucket, it is full exactly if the number is not after now.
//!
//! A window follows on from the last. Once a whole one has passed unused, none is open, and the next
//! use opens one.
//!
//! A period is under 2^64 ns and at most 2^56 tokens are spent, so nothing here leaves an `i128`.

use core::time::Duration;

use super::{
    divide::{quotient, quotient_up},
    gcra::{MAX_DEBT, Ticks},
    true_cost::{Correction, TrueCost},
};

pub(super) const MAX_SPENT: u64 = 1 << 56;

/// The window that holds one moment.
#[derive(Clone, Copy)]
pub(super) struct Window {
    limit: u64,
    /// In nanoseconds.
    period: u64,
    now: Ticks,
    /// In nanoseconds, and at most the period.
    resets_in: u64,
    /// What is above the limit is a debt. A `now` from before the window began looks like one too.
    pub(super) spent: u64,
    /// If not, this is the window that a use would open.
    is_open: bool,
}

impl Window {
    #[inline(never)]
    pub(super) fn at(limit: u32, period: u64, full_at: Ticks, now: Ticks) -> Self {
        let limit = u64::from(limit);
        let mut window = Self {
            limit,
            period,
            now,
            resets_in: period,
            spent: 0,
            is_open: false,
        };
        let until_closed = full_at - now + Ticks::from(limit) * Ticks::from(period);
        if until_closed > 0 {
            let nanos = quotient_up(until_closed as u128, limit);
            let left = nanos * u128::from(limit) - until_closed as u128;
            let in_use = quotient(nanos - 1, period);
            window.resets_in = (nanos - in_use * u128::from(period)) as u64;
            let spent = (in_use * u128::from(limit)).saturating_sub(left);
            window.spent = spent.min(MAX_SPENT.into()) as u64;
            window.is_open = true;
        }
        window
    }

    /// The number that stands for no open window, at any time.
    pub(super) fn closed(limit: u32, period: u64) -> Ticks {
        -Ticks::from(limit) * Ticks::from(period)
    }

    /// In nanoseconds, if a window is open.
    pub(super) fn resets_in(&self) -> Option<u64> {
        self.is_open.then_some(self.resets_in)
    }

    /// No reset is further off than the period.
    pub(super) fn resetting_in(self, nanos: u128) -> Self {
        Self {
            resets_in: nanos.min(self.period.into()) as u64,
            is_open: true,
            ..self
        }
    }

    /// The number that stands for this window, once `spent` tokens are gone from it.
    #[inline(never)]
    pub(super) fn with_spent(&self, spent: u64) -> Ticks {
        if spent == 0 && !self.is_open {
            return Self::closed(self.limit as u32, self.period);
        }
        let spent = spent.min(MAX_SPENT);
        let in_use = spent.div_ceil(self.limit);
        let nanos =
            Ticks::from(self.resets_in) + (Ticks::from(in_use) - 1) * Ticks::from(self.period);
        self.now + nanos * Ticks::from(self.limit) - Ticks::from(in_use * self.limit - spent)
    }

    /// The number after a take, and if the tokens are not there, the reset at which they will be, in
    /// ticks. That supposes that those who have `reserved` tokens use up each window.
    #[inline(never)]
    pub(super) fn take(&self, cost: u32, reserved: u64) -> (Ticks, Option<Ticks>) {
        let spent = self.spent + u64::from(cost);
        let resets = spent.saturating_add(reserved).saturating_sub(1) / self.limit;
        let ready_at = resets.checked_sub(1).map(|later| {
            let nanos = u128::from(later) * u128::from(self.period) + u128::from(self.resets_in);
            let ticks = nanos.saturating_mul(self.limit.into());
            self.now + ticks.min(MAX_DEBT as u128) as Ticks
        });
        (self.with_spent(spent), ready_at)
    }

    /// The first moment at which `cost` tokens are there, in ticks.
    pub(super) fn ready_at(limit: u32, period: u64, full_at: Ticks, cost: u32) -> Ticks {
        let left = (-full_at).rem_euclid(limit.into());
        match Ticks::from(cost) <= left {
            true => full_at + Self::closed(limit, period),
            false => full_at,
        }
    }

    /// Undoes a take that was made at this window's moment. What looks like a debt from there was
    /// spent in a later window, which must not gain.
    pub(super) fn refund(&self, tokens: u32) -> Ticks {
        match self.spent > self.limit {
            true => self.with_spent(self.spent),
            false => self.with_spent(self.spent.saturating_sub(tokens.into())),
        }
    }

    fn was_open(&self, ago: Duration) -> bool {
        ago.as_nanos() <= u128::from(self.period - self.resets_in)
    }

    pub(super) fn settle(&self, spent: TrueCost) -> Ticks {
        self.with_spent(self.settled(spent, self.was_open(spent.age)))
    }

    fn settled(&self, TrueCost { estimate, cost, .. }: TrueCost, may_refund: bool) -> u64 {
        match may_refund || cost > estimate {
            true => (self.spent + u64::from(cost)).saturating_sub(estimate.into()),
            false => self.spent,
        }
    }

    /// The server's resets and ours are a little apart, so a reply that comes near one may speak of
    /// the window before ours, or of the next. Either would cost a whole window if it were taken for
    /// ours. A reset is that of whichever window ends nearest to it.
    pub(super) fn correct(&self, correction: Correction) -> Ticks {
        let Correction {
            spent: true_cost,
            remaining,
            resets_in,
            in_flight,
        } = correction;
        let moved = resets_in.map_or(*self, |wait| self.resetting_in(wait.as_nanos()));
        let is_far = moved.resets_in.abs_diff(self.resets_in) > self.period / 2;
        let is_next = is_far && moved.resets_in > self.resets_in;
        let is_last = resets_in.is_none() || (is_far && !is_next);
        let began_here = self.was_open(true_cost.age);
        if self.is_open && !began_here && is_last {
            return self.settle(true_cost);
        }
        let Some(remaining) = remaining.map(u64::from) else {
            return moved.with_spent(self.settled(true_cost, began_here));
        };
        // The server counted the job in this window, and its figure bounds the refund.
        let mut spent = self.settled(true_cost, true);
        if is_next {
            let debt = spent.saturating_sub(self.limit);
            spent = debt.max((in_flight.saturating_add(true_cost.cost.into())).min(self.limit));
        }
        // A figure below ours shows spending that we did not know of, and may lack the jobs that are on
        // their way. Ours has them already.
        if remaining < self.limit.saturating_sub(spent) {
            spent = self.limit - remaining.saturating_sub(in_flight);
        }
        moved.with_spent(spent)
    }
}
