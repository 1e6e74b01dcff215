//! The real thing. `model.rs` has the same names for loom.

#[cfg(not(feature = "portable-atomic"))]
pub(super) use core::sync::atomic as bare;
#[cfg(feature = "portable-atomic")]
pub(super) use portable_atomic as bare;

#[cfg(test)]
pub(crate) use super::steps::{
    AtomicBool, AtomicIsize, AtomicPtr, AtomicU8, AtomicU32, AtomicU64, AtomicUsize,
};
#[cfg(all(not(test), not(target_has_atomic = "64")))]
pub(crate) use super::wide::AtomicU64;
#[cfg(all(not(test), target_has_atomic = "64"))]
pub(crate) use bare::AtomicU64;
#[cfg(not(test))]
pub(crate) use bare::{AtomicBool, AtomicIsize, AtomicPtr, AtomicU8, AtomicU32, AtomicUsize};

pub(crate) use atomic_waker::AtomicWaker;
#[cfg(feature = "std")]
pub(super) use std::thread;

pub(crate) use super::parker::{Parker, Unparker};
#[cfg(test)]
pub(super) use super::steps::{current_thread, park, sleep};
#[cfg(all(feature = "std", not(test)))]
pub(super) use thread::{current as current_thread, park, sleep};

#[cfg(not(any(target_has_atomic = "ptr", feature = "portable-atomic")))]
compile_error!(
    "this target has no compare-and-swap: enable permit-pool's `portable-atomic` feature"
);

/// How many wakers the owner of a queue's lists collects before it must give them up and wake.
pub(crate) const WAKE_BATCH: usize = 16;

/// How many entries of a map share one word of wake-up bits.
pub(crate) const PAGE_ENTRIES: usize = usize::BITS as usize;

/// Stands between a SeqCst write and a SeqCst read, which need nothing more except under loom.
#[inline(always)]
pub(crate) fn between_seq_cst_accesses() {}

/// Reads a first guess for a compare-and-swap loop, which must be right without it.
#[inline(always)]
pub(crate) fn hint<T>(read: impl FnOnce() -> T) -> Option<T> {
    Some(read())
}

/// `core::cell::UnsafeCell` with loom's interface.
pub(crate) struct UnsafeCell<T>(core::cell::UnsafeCell<T>);

impl<T> UnsafeCell<T> {
    pub(crate) const fn new(value: T) -> Self {
        Self(core::cell::UnsafeCell::new(value))
    }

    #[inline(always)]
    pub(crate) fn with<R>(&self, read: impl FnOnce(*const T) -> R) -> R {
        read(self.0.get())
    }

    #[inline(always)]
    pub(crate) fn with_mut<R>(&self, write: impl FnOnce(*mut T) -> R) -> R {
        write(self.0.get())
    }
}

/// A cell whose memory the crate frees or reuses by its own rules. Under loom, dropping one counts as a write.
pub(crate) type NodeUnsafeCell<T> = UnsafeCell<T>;
pub(crate) type NodeCell<T> = core::cell::Cell<T>;

/// Runs `work`, and aborts if it panics: nothing unwinds out of an `extern "C"` function.
#[inline(always)]
pub(crate) extern "C" fn abort_on_panic<T>(work: impl FnOnce() -> T) -> T {
    work()
}

/// Paces a thread that waits for another. A queued drop uses only the spins, and then parks if it can.
pub(crate) struct SpinWait {
    tries: u32,
    may_sleep: bool,
}

impl SpinWait {
    const SPINS: u32 = 128;

    pub(crate) fn new() -> Self {
        Self {
            tries: 0,
            may_sleep: true,
        }
    }

    /// Whether the next `wait` only spins.
    pub(crate) fn is_spinning(&self) -> bool {
        self.tries < Self::SPINS
    }

    /// The first `SPINS` calls spin, which is enough if the other thread is running. If it is not,
    /// later calls sleep: to yield would only hand the core to more threads that end up waiting here.
    /// In a sandbox that forbids sleeping, `sleep` panics. The caller may not unwind, so it yields then.
    #[cfg(feature = "std")]
    pub(crate) fn wait(&mut self) {
        match self.tries.checked_sub(Self::SPINS) {
            None => core::hint::spin_loop(),
            Some(_) if !self.may_sleep => thread::yield_now(),
            Some(sleeps) => {
                let micros = (50 << sleeps.min(5)).min(1000);
                let duration = core::time::Duration::from_micros(micros);
                self.may_sleep = std::panic::catch_unwind(|| sleep(duration)).is_ok();
            }
        }
        self.tries = self.tries.saturating_add(1);
    }

    #[cfg(not(feature = "std"))]
    pub(crate) fn wait(&mut self) {
        core::hint::spin_loop();
    }

    /// Called when a lock or a queue's lists are given up. Under loom, it unparks those in `wait`.
    #[inline(always)]
    pub(crate) fn relieve() {}
}

/// This thread's waker, made once so that blocking allocates only the first time.
#[cfg(feature = "std")]
pub(super) fn thread_waker(make: fn() -> core::task::Waker) -> core::task::Waker {
    std::thread_local! {
        static WAKER: core::cell::OnceCell<core::task::Waker> = const { core::cell::OnceCell::new() };
    }
    // The thread-local is gone if a destructor blocks while the thread exits.
    WAKER
        .try_with(|waker| waker.get_or_init(make).clone())
        .unwrap_or_else(|_| make())
}

pub(crate) use core::sync::atomic::fence;
