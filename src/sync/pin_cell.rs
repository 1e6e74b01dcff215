//! The home of a user's future, stream or sleep inside one of our pinned structs.
//!
//! An `async` block may keep a `&mut` to its own local across an await. To make a `&` to anything that
//! holds the block counts as a read of that local, and the block's next write through its borrow is then
//! undefined behaviour. `is_terminated`, `size_hint`, `Debug` and `Deref` of a `Pin` all make one. But a
//! `&` claims nothing about the bytes in an `UnsafeCell`.

use core::{
    cell::UnsafeCell,
    panic::RefUnwindSafe,
    pin::Pin,
    task::{Context, Poll},
};

use futures_core::Stream;

/// A pinned value that a shared reference to its holder does not touch.
pub(crate) struct PinCell<T>(UnsafeCell<T>);

// SAFETY: a `&PinCell<T>` gives at most a `&T`.
unsafe impl<T: Sync> Sync for PinCell<T> {}
impl<T: RefUnwindSafe> RefUnwindSafe for PinCell<T> {}

impl<T> PinCell<T> {
    #[inline(always)]
    pub(crate) fn new(value: T) -> Self {
        Self(UnsafeCell::new(value))
    }

    #[inline(always)]
    pub(crate) fn pinned(self: Pin<&mut Self>) -> Pin<&mut T> {
        // SAFETY: pinning is structural: `PinCell` has no `Drop`, and is `Unpin` only if `T` is.
        unsafe { self.map_unchecked_mut(|this| this.0.get_mut()) }
    }
}

impl<F: Future> Future for PinCell<F> {
    type Output = F::Output;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        self.pinned().poll(cx)
    }
}

impl<S: Stream> Stream for PinCell<S> {
    type Item = S::Item;

    #[inline(always)]
    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<S::Item>> {
        self.pinned().poll_next(cx)
    }

    /// This does make a `&` to the stream. Once that has been polled, ask only if the user has.
    fn size_hint(&self) -> (usize, Option<usize>) {
        // SAFETY: the value is changed only through `&mut self`.
        unsafe { &*self.0.get() }.size_hint()
    }
}
