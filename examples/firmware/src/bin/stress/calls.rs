//! Knows which of permit-pool's calls the processor is in, and counts the pre-emptions of each.

use core::sync::atomic::compiler_fence;

use portable_atomic::{
    AtomicU32, AtomicUsize,
    Ordering::{Relaxed, SeqCst},
};

#[derive(Clone, Copy, Debug)]
pub enum Call {
    Acquire,
    /// The drop of a future that has returned `Pending`.
    Cancel,
    Release,
}

impl Call {
    pub const ALL: [Self; 3] = [Self::Acquire, Self::Cancel, Self::Release];

    /// Runs `call`, which is to contain nothing but permit-pool's code.
    pub fn during<T>(self, call: impl FnOnce() -> T) -> T {
        marked(self as usize, call)
    }
}

const OUTSIDE: usize = usize::MAX;

/// An index into `Call::ALL`, or `OUTSIDE`.
static CURRENT: AtomicUsize = AtomicUsize::new(OUTSIDE);
static PREEMPTIONS: [AtomicU32; 3] = [const { AtomicU32::new(0) }; 3];

fn marked<T>(mark: usize, work: impl FnOnce() -> T) -> T {
    // Interrupts put back what they found, so this needs no swap.
    let before = CURRENT.load(Relaxed);
    CURRENT.store(mark, Relaxed);
    compiler_fence(SeqCst);
    let output = work();
    compiler_fence(SeqCst);
    CURRENT.store(before, Relaxed);
    output
}

/// Runs a handler, whose time does not belong to the call that it interrupted.
pub fn suspended(handler: impl FnOnce()) {
    marked(OUTSIDE, handler);
}

/// Counts a pre-emption of the current call, if there is one, and returns that call.
pub fn count_preemption() -> Option<Call> {
    let call = *Call::ALL.get(CURRENT.load(Relaxed))?;
    PREEMPTIONS[call as usize].fetch_add(1, Relaxed);
    Some(call)
}

pub fn take_preemptions(call: Call) -> u32 {
    PREEMPTIONS[call as usize].swap(0, Relaxed)
}
