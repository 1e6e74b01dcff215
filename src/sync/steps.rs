//! The atomics of unit tests: a hook runs before each operation, so that a test can stop a thread
//! at any step of a call.

use core::cell::Cell;
use std::boxed::Box;

use super::{platform::bare, wrapped::atomic};

std::thread_local! {
    static HOOK: Cell<Option<Box<dyn FnMut()>>> = const { Cell::new(None) };
    static PARK_HOOK: Cell<Option<Box<dyn FnOnce()>>> = const { Cell::new(None) };
    static REFUSED_SLEEPS: Cell<Option<usize>> = const { Cell::new(None) };
}

/// Runs `call`, and `hook` before each atomic operation that this thread makes inside it.
pub(crate) fn before_each<T>(hook: impl FnMut() + 'static, call: impl FnOnce() -> T) -> T {
    HOOK.set(Some(Box::new(hook)));
    let output = call();
    HOOK.set(None);
    output
}

/// Runs `call`, and `hook` before the first time that a drop inside it parks.
pub(crate) fn before_parking(hook: impl FnOnce() + 'static, call: impl FnOnce()) {
    PARK_HOOK.set(Some(Box::new(hook)));
    call();
    PARK_HOOK.set(None);
}

pub(super) fn park() {
    if let Ok(Some(hook)) = PARK_HOOK.try_with(Cell::take) {
        hook();
    }
    std::thread::park();
}

/// Runs `call` as on a thread that has no handle to park with, in a sandbox that forbids sleeping.
/// Returns how often it tried to sleep.
pub(crate) fn refusing_sleep(call: impl FnOnce()) -> usize {
    REFUSED_SLEEPS.set(Some(0));
    call();
    REFUSED_SLEEPS.take().expect("it was set above")
}

/// `thread::current`, which panics once std has cleaned up after the thread.
pub(super) fn current_thread() -> std::thread::Thread {
    assert!(REFUSED_SLEEPS.get().is_none(), "the thread has no handle");
    std::thread::current()
}

/// `thread::sleep`, which panics when the system refuses.
pub(super) fn sleep(duration: core::time::Duration) {
    if let Some(refused) = REFUSED_SLEEPS.get() {
        REFUSED_SLEEPS.set(Some(refused + 1));
        panic!("the sleep was refused");
    }
    std::thread::sleep(duration);
}

fn step() {
    if let Ok(Some(mut hook)) = HOOK.try_with(Cell::take) {
        hook();
        HOOK.set(Some(hook));
    }
}

atomic!(AtomicBool(bare::AtomicBool) of bool, holding step());
atomic!(AtomicPtr<T>(bare::AtomicPtr<T>) of *mut T, holding step());
atomic!(integer AtomicIsize(bare::AtomicIsize) of isize, holding step());
atomic!(integer AtomicU8(bare::AtomicU8) of u8, holding step());
atomic!(integer AtomicU32(bare::AtomicU32) of u32, holding step());
atomic!(integer AtomicU64(bare::AtomicU64) of u64, holding step());
atomic!(integer AtomicUsize(bare::AtomicUsize) of usize, holding step());
