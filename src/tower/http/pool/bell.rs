//! Wakes the waiting requests that have yet to set a timer.
//!
//! An `Event` would wake under its lock, and does not survive a waker that panics.

use alloc::{sync::Arc, vec::Vec};
use core::task::Waker;

use slab::Slab;

use crate::sync::{Mutex, during_unwind};

/// It has a place for each `Listener`, which is `None` once that has been woken.
pub(super) struct Bell(Mutex<Slab<Option<Waker>>>);

/// Dropping it stops listening.
pub(super) struct Listener(Arc<Bell>, usize);

impl Bell {
    pub(super) fn new() -> Arc<Self> {
        Arc::new(Self(Mutex::new(Slab::new())))
    }

    pub(super) fn listen(self: &Arc<Self>, waker: Waker) -> Listener {
        Listener(self.clone(), self.0.lock().insert(Some(waker)))
    }

    pub(super) fn ring(&self) {
        let mut state = self.0.lock();
        let wakers = Vec::from_iter(state.iter_mut().filter_map(|(_, it)| it.take()));
        drop(state);
        // If one panics, the rest are still woken.
        let mut wakers = scopeguard::guard(wakers.into_iter(), |rest| {
            rest.for_each(|waker| during_unwind(|| waker.wake()));
        });
        wakers.by_ref().for_each(Waker::wake);
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // Dropped after the lock, as it is foreign code.
        let _waker = self.0.0.lock().remove(self.1);
    }
}
