//! A keyed pool's counts of arrivals and completions, split so that threads seldom share a cache line.
//!
//! A stripe only counts up. The flags, and the rarer ends, stay in the pool's own `Counters`, which
//! also has the handshakes that these counts take part in.

use std::boxed::Box;

use super::counters::Stripe;
use crate::sync::{self, AtomicBool, AtomicUsize, STRIPES, Total};

pub(super) struct Stripes(Option<Box<[Stripe; STRIPES]>>);

impl Stripes {
    pub(super) const NONE: Self = Self(None);

    /// It takes `&mut`, so no drain or `close` can be under way.
    pub(super) fn allocate(&mut self, is_closed: bool) {
        let stripe = |_| Stripe {
            arrived: AtomicUsize::new(0),
            completed: Total::new(),
            is_alerted: AtomicBool::new(is_closed),
        };
        self.0
            .get_or_insert_with(|| Box::new(core::array::from_fn(stripe)));
    }

    #[inline]
    pub(super) fn get(&self, index: usize) -> Option<&Stripe> {
        Some(&self.0.as_ref()?[index % STRIPES])
    }

    #[inline]
    pub(super) fn all(&self) -> &[Stripe] {
        self.0.as_deref().map_or(&[], |all| all)
    }
}

/// The index of the calling thread's stripe.
#[inline]
pub(super) fn current() -> usize {
    sync::thread_number() % STRIPES
}
