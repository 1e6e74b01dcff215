//! Wakes the waiting requests when a layer parks its first job, so that they set their alarms.
//!
//! Until then they set none: a timer would make a paused clock jump, in a test that streams no body.
//!
//! An `Event` would wake under its lock, and does not survive a waker that panics.

use alloc::{sync::Arc, vec::Vec};
use core::task::Waker;

use slab::Slab;

use crate::sync::{Mutex, for_each_despite_panic};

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
        for_each_despite_panic(wakers, Waker::wake);
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // Dropped after the lock, as it is foreign code.
        let _waker = self.0.0.lock().remove(self.1);
    }
}
