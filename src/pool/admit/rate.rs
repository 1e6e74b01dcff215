//! The condition of a pool's rate: one token for each start.

use core::time::Duration;

use super::tokens::Tokens;
use crate::{
    rate::Quota,
    sync::{Capability, const_fn},
};

pub(crate) struct Rate(Tokens);

impl Rate {
    const_fn! {
        pub(crate) const fn new(quota: Quota) -> Self {
            Self(Tokens::new(quota))
        }
    }

    const_fn! {
        pub(super) const fn unset() -> Self {
            Self(Tokens::unset())
        }
    }

    #[inline]
    pub(crate) fn get(&self) -> Option<&Tokens> {
        self.0.is_set().then_some(&self.0)
    }

    pub(crate) fn set(&self, quota: Quota, now: Duration) {
        Capability::Conditions.note_use();
        self.0.set_quota(quota, now);
    }
}
