//! Exclusive access for rare and short changes, with no help from an operating system.

use super::{AtomicBool, Ordering, SpinWait, Uninterrupted, UnsafeCell, const_fn};

pub(crate) struct TryLock<T> {
    taken: AtomicBool,
    value: UnsafeCell<T>,
}

// SAFETY: `taken` lets one thread at a time reach the value, which amounts to sending it.
unsafe impl<T: Send> Sync for TryLock<T> {}

// Only the crate's own arithmetic runs under the lock.
impl<T> core::panic::RefUnwindSafe for TryLock<T> {}

impl<T> TryLock<T> {
    const_fn! {
        pub(crate) const fn new(value: T) -> Self {
            Self { taken: AtomicBool::new(false), value: UnsafeCell::new(value) }
        }
    }

    /// Runs `change` on the value, unless another caller is doing so.
    pub(crate) fn try_with<R>(&self, change: impl FnOnce(&mut T) -> R) -> Option<R> {
        struct Unlock<'a>(&'a AtomicBool);
        impl Drop for Unlock<'_> {
            fn drop(&mut self) {
                // Release: publishes the change to the next caller.
                self.0.store(false, Ordering::Release);
                SpinWait::relieve();
            }
        }

        // Acquire: sees the last caller's change.
        self.taken
            .compare_exchange(false, true, Ordering::Acquire, Ordering::Relaxed)
            .ok()?;
        let _unlock = Unlock(&self.taken);
        // SAFETY: this call set `taken`, so no other reference to the value exists.
        Some(self.value.with_mut(|value| change(unsafe { &mut *value })))
    }

    /// Runs `change` on the value, once no other caller is doing so.
    pub(crate) fn wait_with<R>(&self, mut change: impl FnMut(&mut T) -> R) -> R {
        let mut spin_wait = SpinWait::new();
        loop {
            let uninterrupted = Uninterrupted::begin();
            if let Some(output) = self.try_with(&mut change) {
                return output;
            }
            drop(uninterrupted);
            spin_wait.wait();
        }
    }
}
