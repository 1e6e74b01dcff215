//! Atomics, cells and waiting, from core, portable-atomic or loom. The choice between those is made
//! here, so the code that uses them is the same code that loom checks.
//!
//! `maybe`, `hook` and `capability` are three ways to make a feature cost nothing where it is not used.

#![allow(unsafe_code)]
// Which of these a build uses depends on its target and features.
#![allow(dead_code, unused_imports, unused_macros)]

mod capability;
mod hook;
#[cfg_attr(not(feature = "alloc"), path = "no_interner.rs")]
mod interner;
mod interrupts;
mod loan;
mod maybe;
#[cfg(feature = "std")]
mod mutex;
#[cfg(not(loom))]
#[cfg_attr(not(feature = "std"), path = "no_parker.rs")]
mod parker;
mod pin_cell;
#[cfg_attr(loom, path = "model.rs")]
#[cfg_attr(not(loom), path = "native.rs")]
mod platform;
mod total;
mod try_lock;
#[cfg(not(target_has_atomic = "64"))]
#[cfg_attr(
    not(all(feature = "critical-section", target_os = "none")),
    path = "portable_wide.rs"
)]
mod wide;
mod wrapped;

#[cfg(all(test, not(loom)))]
pub(crate) mod steps;

#[cfg(all(feature = "alloc", target_has_atomic = "ptr"))]
pub(crate) use alloc::sync::Arc;
pub(crate) use core::sync::atomic::Ordering;

pub(crate) use capability::{Capabilities, Capability, WindowsNote};
pub(crate) use hook::{Hook, Table};
pub(crate) use interner::Interner;
pub(crate) use interrupts::{Uninterrupted, uninterrupted};
pub(crate) use loan::{Loan, LoanCell};
pub(crate) use maybe::{Absent, Maybe, Presence, Present};
#[cfg(feature = "std")]
pub(crate) use mutex::{KEY_SHARDS, Mutex, MutexGuard};
pub(crate) use pin_cell::PinCell;
pub(crate) use platform::*;
pub(crate) use total::Total;
pub(crate) use try_lock::TryLock;

/// Defines a function that is `const` except under loom, whose atomics are made at run time.
macro_rules! const_fn {
    ($(#[$attr:meta])* $vis:vis const fn $($rest:tt)*) => {
        #[cfg(not(loom))]
        $(#[$attr])* $vis const fn $($rest)*
        #[cfg(loom)]
        $(#[$attr])* $vis fn $($rest)*
    };
}
pub(crate) use const_fn;

/// Runs `f` while a panic is already unwinding. A second panic is discarded.
#[cfg(feature = "std")]
pub(crate) fn during_unwind(f: impl FnOnce()) {
    drop(std::panic::catch_unwind(core::panic::AssertUnwindSafe(f)));
}

/// Runs `f` while a panic is already unwinding. Only std can catch a second one, so it aborts.
#[cfg(not(feature = "std"))]
pub(crate) fn during_unwind(f: impl FnOnce()) {
    f();
}

/// Calls `f` on each item. If a call panics, as a waker may, the rest are still made.
#[cfg(feature = "std")]
pub(crate) fn for_each_despite_panic<T>(items: impl IntoIterator<Item = T>, f: impl Fn(T)) {
    let mut items = scopeguard::guard(items.into_iter(), |rest| {
        rest.for_each(|item| during_unwind(|| f(item)));
    });
    items.by_ref().for_each(&f);
}

/// Differs from call to call and from process to process.
#[cfg(feature = "std")]
pub(crate) fn entropy() -> u64 {
    fastrand::u64(..)
}

/// Only std has a source of that.
#[cfg(not(feature = "std"))]
pub(crate) fn entropy() -> u64 {
    0
}

/// The waker of a thread in `block_on`.
#[cfg(feature = "std")]
struct ThreadWaker(thread::Thread);

#[cfg(feature = "std")]
impl std::task::Wake for ThreadWaker {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// Polls `future` on this thread, parking in between.
#[cfg(feature = "std")]
pub(crate) fn block_on<F: Future>(future: F) -> F::Output {
    use core::task::{Context, Poll};

    let mut future = core::pin::pin!(future);
    let waker = thread_waker(|| Arc::new(ThreadWaker(thread::current())).into());
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => thread::park(),
        }
    }
}
