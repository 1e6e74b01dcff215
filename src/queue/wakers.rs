//! Wakers that were collected under ownership, to be woken in order after it.

use core::{mem::MaybeUninit, task::Waker};

use crate::sync::WAKE_BATCH;

/// Not an array of `Option`s, because most passes wake one task or none and would pay for all.
pub(super) struct Wakers {
    /// **Invariant:** exactly `slots[woken..len]` are initialised.
    slots: [MaybeUninit<Waker>; WAKE_BATCH],
    woken: usize,
    len: usize,
}

impl Wakers {
    #[inline]
    pub(super) fn new() -> Self {
        Self {
            slots: [const { MaybeUninit::uninit() }; WAKE_BATCH],
            woken: 0,
            len: 0,
        }
    }

    #[inline]
    pub(super) fn is_full(&self) -> bool {
        self.len >= WAKE_BATCH
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline]
    pub(super) fn push(&mut self, waker: Waker) {
        self.slots[self.len].write(waker);
        self.len += 1;
    }

    /// If a waker panics, the later ones are still here for another call.
    #[cfg_attr(not(target_os = "none"), inline)]
    #[cfg_attr(target_os = "none", inline(never))]
    pub(super) fn wake_all(&mut self) {
        while self.woken < self.len {
            // SAFETY: initialised by the invariant, which the next line keeps.
            let waker = unsafe { self.slots[self.woken].assume_init_read() };
            self.woken += 1;
            waker.wake();
        }
        (self.woken, self.len) = (0, 0);
    }
}
