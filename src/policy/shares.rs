//! Which priority is served next.
//!
//! Each priority runs up a debt for the weight that it is served, in inverse proportion to its
//! share, and the waiting one with the least debt is next. Serving it forgives everyone that much.
//! Debts stop at zero, so an idle priority saves nothing up.

use crate::{
    bounds::{self, InvalidSetting, const_try},
    queue::Priority,
    sync::Capability,
};

/// By priority, least urgent first.
#[derive(Clone, Copy)]
pub(crate) struct Shares([u16; 3]);

impl Shares {
    /// Nothing costs anything, so urgency always breaks the tie.
    pub(crate) const STRICT: Self = Self([0; 3]);

    pub(crate) const fn new(high: u16, normal: u16, low: u16) -> Result<Self, InvalidSetting> {
        const MAX: usize = u16::MAX as usize;
        const_try!(bounds::try_check(
            "the high priority's share",
            high as usize,
            1,
            MAX
        ));
        const_try!(bounds::try_check(
            "the normal priority's share",
            normal as usize,
            1,
            MAX
        ));
        const_try!(bounds::try_check(
            "the low priority's share",
            low as usize,
            1,
            MAX
        ));
        Ok(Self([low, normal, high]))
    }

    #[inline(always)]
    pub(crate) fn are_strict(self) -> bool {
        !Capability::Shares.is_used() || self.0[0] == 0
    }

    /// The debt for `weight`: its product with the other two shares, which avoids fractions.
    #[inline]
    fn price(self, priority: Priority, weight: u32) -> u64 {
        let other = |step: usize| u64::from(self.0[(priority as usize + step) % 3]);
        u64::from(weight) * other(1) * other(2)
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Debts([u64; 3]);

impl Debts {
    pub(crate) const NONE: Self = Self([0; 3]);

    /// The most urgent of those who owe least. `min_by_key` compiles to a call, and a loop in memory.
    #[inline(always)]
    pub(crate) fn next(&self, is_waiting: impl Fn(Priority) -> bool) -> Option<Priority> {
        let debt = |priority: Priority| self.0[priority as usize];
        let mut next = None;
        for priority in Priority::URGENT_FIRST {
            let owes_less = |next| Capability::Shares.is_used() && debt(priority) < debt(next);
            if is_waiting(priority) && next.is_none_or(owes_less) {
                next = Some(priority);
            }
        }
        next
    }

    #[inline]
    pub(crate) fn charge(&mut self, shares: Shares, priority: Priority, weight: u32) {
        if shares.are_strict() {
            return;
        }
        let forgiven = self.0[priority as usize];
        self.0 = self.0.map(|debt| debt.saturating_sub(forgiven));
        self.0[priority as usize] = shares.price(priority, weight);
    }

    /// Undoes the `charge` for a job that did not start after all.
    pub(crate) fn refund(
        &mut self,
        shares: Shares,
        priority: Priority,
        weight: u32,
        is_waiting: bool,
    ) {
        let (debt, price) = (self.0[priority as usize], shares.price(priority, weight));
        // Others' turns may have paid it off meanwhile. A debt cannot go below zero, so theirs rise,
        // unless this priority has no more use for its turn.
        if is_waiting {
            let credit = price.saturating_sub(debt);
            self.0 = self.0.map(|other| other.saturating_add(credit));
        }
        self.0[priority as usize] = debt.saturating_sub(price);
    }
}
