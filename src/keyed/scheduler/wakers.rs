//! Wakers that are moved under the scheduler's lock, to be woken or dropped after it.

use core::task::Waker;
use std::vec::Vec;

use crate::sync;

/// Dropping it wakes, in order. Most calls wake one task or none, and allocate nothing.
#[derive(Default)]
pub(crate) struct DueWakers {
    first: Option<Waker>,
    rest: Vec<Waker>,
    /// A call is for one task, so it replaces one waker at most.
    replaced: Option<Waker>,
}

impl DueWakers {
    #[inline]
    pub(super) fn wake(&mut self, waker: Option<Waker>) {
        match self.first {
            None => self.first = waker,
            Some(_) => self.rest.extend(waker),
        }
    }

    #[inline]
    pub(super) fn discard(&mut self, waker: Option<Waker>) {
        debug_assert!(self.replaced.is_none());
        self.replaced = waker;
    }

    #[inline(never)]
    fn wake_all(&mut self) {
        let all = self.first.take().into_iter().chain(self.rest.drain(..));
        match std::thread::panicking() {
            true => all.for_each(|waker| sync::during_unwind(|| waker.wake())),
            false => sync::for_each_despite_panic(all, Waker::wake),
        }
    }
}

impl Drop for DueWakers {
    #[inline]
    fn drop(&mut self) {
        if self.first.is_some() {
            self.wake_all();
        }
    }
}
