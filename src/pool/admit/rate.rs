//! The condition of a pool's rate: one token for each start.

use core::time::Duration;

use super::tokens::Tokens;
use crate::{
    rate::Quota,
    sync::{AtomicBool, Ordering::Relaxed, const_fn},
};

/// Stands in until there is a rate. It is full, whatever quota its tokens are carried over to.
const UNSET: Quota = Quota::new(1, Duration::MAX).burst(u32::MAX);

pub(crate) struct Rate {
    tokens: Tokens,
    /// Relaxed: a take that still sees the stand-in's bucket fails to swap it, and looks again.
    is_set: AtomicBool,
}

impl Rate {
    const_fn! {
        pub(crate) const fn new(quota: Option<Quota>) -> Self {
            Self {
                tokens: Tokens::new(match quota {
                    Some(quota) => quota,
                    None => UNSET,
                }),
                is_set: AtomicBool::new(quota.is_some()),
            }
        }
    }

    #[inline]
    pub(crate) fn get(&self) -> Option<&Tokens> {
        self.is_set.load(Relaxed).then_some(&self.tokens)
    }

    pub(crate) fn set(&self, quota: Quota, now: Duration) {
        self.tokens.set_quota(quota, now);
        if self.get().is_none() && quota.starts_empty() {
            self.tokens.lower(0, 0, now, Duration::ZERO);
        }
        self.is_set.store(true, Relaxed);
    }
}
