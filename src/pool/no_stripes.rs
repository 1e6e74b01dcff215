//! Stands in for `stripes.rs` where there are no keyed pools.

use super::counters::Stripe;

pub(super) struct Stripes;

impl Stripes {
    pub(super) const NONE: Self = Self;

    #[inline]
    pub(super) fn all(&self) -> &[Stripe] {
        &[]
    }
}
