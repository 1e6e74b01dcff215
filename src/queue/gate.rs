//! The reasons for which free permits may not simply be taken.
//!
//! `read` is Relaxed, and always follows an Acquire of the balance or the inbox. So if a thread calls
//! `close` or `pause` and then releases a permit, whoever takes that permit sees the flag. `close` and
//! `resume` are followed by a submit, whose write of the inbox shows the flag to the next round.

use crate::sync::{AtomicUsize, Ordering, const_fn};

const CLOSED: usize = 1;
const PAUSED: usize = 2;
/// The other bits count the waiters who were deferred. The balance does not show their demand, so
/// it would let newcomers overtake them. Nodes are larger than four bytes, so the count fits.
const ONE_DEFERRED: usize = 4;

pub(super) struct Gate(AtomicUsize);

#[derive(Clone, Copy)]
pub(super) struct Reading(usize);

impl Reading {
    #[inline]
    pub(super) fn is_open(self) -> bool {
        self.0 == 0
    }

    #[inline]
    pub(super) fn is_closed(self) -> bool {
        self.0 & CLOSED != 0
    }

    #[inline]
    pub(super) fn is_paused(self) -> bool {
        self.0 & PAUSED != 0
    }

    #[inline]
    pub(super) fn deferred(self) -> usize {
        self.0 / ONE_DEFERRED
    }
}

impl Gate {
    const_fn! {
        pub(super) const fn new() -> Self {
            Self(AtomicUsize::new(0))
        }
    }

    #[inline]
    pub(super) fn read(&self) -> Reading {
        Reading(self.0.load(Ordering::Relaxed))
    }

    pub(super) fn close(&self) {
        // Release: whoever is told "closed" sees what led up to it.
        self.0.fetch_or(CLOSED, Ordering::Release);
    }

    /// The reading on which a caller is told "closed".
    #[inline]
    pub(super) fn is_closed(&self) -> bool {
        // Acquire: pairs with `close`.
        Reading(self.0.load(Ordering::Acquire)).is_closed()
    }

    pub(super) fn pause(&self) {
        self.0.fetch_or(PAUSED, Ordering::Relaxed);
    }

    pub(super) fn resume(&self) {
        self.0.fetch_and(!PAUSED, Ordering::Relaxed);
    }

    pub(super) fn add_deferred(&self) {
        self.0.fetch_add(ONE_DEFERRED, Ordering::Relaxed);
    }

    pub(super) fn remove_deferred(&self) {
        self.0.fetch_sub(ONE_DEFERRED, Ordering::Relaxed);
    }
}
