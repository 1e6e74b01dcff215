//! Blocks a thread inside a destructor, where it may not unwind or disturb its caller.
//!
//! It uses the thread's own parking, because waking must never wait, and a condition variable's
//! mutex could be held by a frozen thread.

use std::thread::Thread;

use super::{
    SpinWait,
    platform::{current_thread, park},
};

pub(crate) type Unparker = Thread;

/// `None` on a thread that is so near its end that std has no handle for it.
pub(crate) struct Parker(Option<Thread>);

impl Parker {
    pub(crate) const CAN_PARK: bool = true;

    /// `None` only without std.
    pub(crate) fn new() -> Option<Self> {
        Some(Self(std::panic::catch_unwind(current_thread).ok()))
    }

    /// Whoever ends the wait must use this afterwards, if there is one.
    pub(crate) fn unparker(&self) -> Option<Unparker> {
        self.0.clone()
    }

    pub(crate) fn park_until(self, is_over: impl Fn() -> bool) {
        let (mut spin_wait, mut has_parked) = (SpinWait::new(), false);
        while !is_over() {
            if self.0.is_some() {
                park();
                has_parked = true;
            } else {
                spin_wait.wait();
            }
        }
        // The token that `park` took may have been meant for a `block_on` further up the stack. If
        // it was not, that sees a spurious wake-up, which `park` allows.
        if let Some(thread) = self.0.filter(|_| has_parked) {
            thread.unpark();
        }
    }
}
