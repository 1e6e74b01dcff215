//! Wakes the waiting requests that have no timer.
//!
//! An `Event` would wake under its lock, and does not survive a waker that panics.

use alloc::{sync::Arc, vec::Vec};
use core::{task::Waker, time::Duration};
use std::thread;

use slab::Slab;

use crate::sync::{Mutex, during_unwind};

pub(super) struct Bell(Mutex<State>);

struct State {
    /// One for each `Listener`, and `None` once it has been woken.
    wakers: Slab<Option<Waker>>,
    /// Whether a thread is going to ring.
    is_set: bool,
}

/// Dropping it stops listening.
pub(super) struct Listener(Arc<Bell>, usize);

impl Bell {
    pub(super) fn new() -> Arc<Self> {
        Arc::new(Self(Mutex::new(State {
            wakers: Slab::new(),
            is_set: false,
        })))
    }

    pub(super) fn listen(self: &Arc<Self>, waker: Waker) -> Listener {
        Listener(self.clone(), self.0.lock().wakers.insert(Some(waker)))
    }

    pub(super) fn ring(&self) {
        let mut state = self.0.lock();
        let wakers = Vec::from_iter(state.wakers.iter_mut().filter_map(|(_, it)| it.take()));
        drop(state);
        // If one panics, the rest are still woken.
        let mut wakers = scopeguard::guard(wakers.into_iter(), |rest| {
            rest.for_each(|waker| during_unwind(|| waker.wake()));
        });
        wakers.by_ref().for_each(Waker::wake);
    }

    /// For a pool without a clock, which has no timer to borrow. The times that are asked for only
    /// rise, so a thread that is asleep already wakes no later than a new one would.
    pub(super) fn ring_after(self: &Arc<Self>, wait: Duration) {
        let mut state = self.0.lock();
        if !state.is_set {
            let bell = self.clone();
            let ring = move || {
                thread::sleep(wait);
                bell.0.lock().is_set = false;
                bell.ring();
            };
            // Without a thread, the next request to come still sweeps.
            let thread = thread::Builder::new().name("permit-pool-stalls".into());
            state.is_set = thread.spawn(ring).is_ok();
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // Dropped after the lock, as it is foreign code.
        let _waker = self.0.0.lock().wakers.remove(self.1);
    }
}
