//! Which priority is served next.
//!
//! Each priority runs up a debt for the weight that it is served, in inverse proportion to its
//! share, and the waiting one with the least debt is next. Serving it forgives everyone that much.
//! Debts stop at zero, so an idle priority saves nothing up.

use crate::queue::Priority;

#[derive(Clone, Copy)]
pub(crate) struct Shares {
    /// Debt for one unit of weight: the product of the other two shares, which avoids fractions.
    price: [u32; 3],
    debt: [u64; 3],
}

impl Shares {
    /// Nothing costs anything, so urgency always breaks the tie.
    pub(crate) const STRICT: Self = Self {
        price: [0; 3],
        debt: [0; 3],
    };

    pub(crate) const fn new(high: u16, normal: u16, low: u16) -> Self {
        let (high, normal, low) = (high as u32, normal as u32, low as u32);
        let mut shares = Self::STRICT;
        shares.price[Priority::High as usize] = normal * low;
        shares.price[Priority::Normal as usize] = high * low;
        shares.price[Priority::Low as usize] = high * normal;
        shares
    }

    #[inline]
    pub(crate) fn next(&self, has_waiter: impl Fn(Priority) -> bool) -> Option<Priority> {
        Priority::URGENT_FIRST
            .into_iter()
            .filter(|&priority| has_waiter(priority))
            .min_by_key(|&priority| self.debt[priority as usize])
    }

    #[inline]
    pub(crate) fn charge(&mut self, priority: Priority, weight: u32) {
        let forgiven = self.debt[priority as usize];
        for debt in &mut self.debt {
            *debt = debt.saturating_sub(forgiven);
        }
        self.debt[priority as usize] = u64::from(weight) * u64::from(self.price[priority as usize]);
    }
}
