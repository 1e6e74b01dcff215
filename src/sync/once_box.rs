use alloc::boxed::Box;
use core::{marker::PhantomData, ptr};

use super::{
    AtomicPtr,
    Ordering::{self, Relaxed},
    const_fn,
};

/// A box that is set at most once, in the room of one pointer.
///
/// Invariant: the pointer is null, or came from `Box::into_raw` and stays as it is until `drop`.
pub(crate) struct OnceBox<T: Send + Sync>(AtomicPtr<T>, PhantomData<Box<T>>);

impl<T: Send + Sync> OnceBox<T> {
    const_fn! {
        pub(crate) const fn new() -> Self {
            Self(AtomicPtr::new(ptr::null_mut()), PhantomData)
        }
    }

    #[inline]
    pub(crate) fn get(&self) -> Option<&T> {
        // Acquire: pairs with `set`, so that the value is seen whole.
        let pointer = self.0.load(Ordering::Acquire);
        // SAFETY: by the invariant it is null, or valid for as long as `self` is borrowed.
        unsafe { pointer.as_ref() }
    }

    /// Says whether it was empty. If not, `value` is dropped.
    pub(crate) fn set(&self, value: T) -> bool {
        let pointer = Box::into_raw(Box::new(value));
        // Release: pairs with `get`.
        let result = self
            .0
            .compare_exchange(ptr::null_mut(), pointer, Ordering::Release, Relaxed);
        if result.is_err() {
            // SAFETY: it came from `Box::into_raw` above, and was never shared.
            drop(unsafe { Box::from_raw(pointer) });
        }
        result.is_ok()
    }
}

impl<T: Send + Sync> Drop for OnceBox<T> {
    fn drop(&mut self) {
        let pointer = self.0.load(Relaxed);
        if !pointer.is_null() {
            // SAFETY: by the invariant it came from a box, and `&mut self` shows that nobody borrows it.
            drop(unsafe { Box::from_raw(pointer) });
        }
    }
}
