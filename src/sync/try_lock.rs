//! Exclusive access for short changes, with no help from an operating system.

use super::{AtomicBool, Ordering, SpinWait, UnsafeCell, const_fn, uninterrupted};

pub(crate) struct TryLock<T> {
    taken: AtomicBool,
    value: UnsafeCell<T>,
}

// SAFETY: `taken` lets one thread at a time reach the value, which amounts to sending it.
unsafe impl<T: Send> Sync for TryLock<T> {}

// What the crate keeps under the lock is whole wherever foreign code can panic.
impl<T> core::panic::RefUnwindSafe for TryLock<T> {}

impl<T> TryLock<T> {
    const_fn! {
        pub(crate) const fn new(value: T) -> Self {
            Self { taken: AtomicBool::new(false), value: UnsafeCell::new(value) }
        }
    }

    #[inline]
    fn try_lock(&self) -> Option<Locked<'_, T>> {
        // Acquire: sees the last caller's change.
        self.taken
            .compare_exchange(false, true, Ordering::Acquire, Ordering::Relaxed)
            .ok()?;
        Some(Locked(self))
    }

    /// Runs `change` on the value, unless another caller is doing so.
    pub(crate) fn try_with<R>(&self, change: impl FnOnce(&mut T) -> R) -> Option<R> {
        Some(self.try_lock()?.run(change))
    }

    /// Runs `change` on the value, once no other caller is doing so. Interrupts are kept away while
    /// the lock is held, since one that waited for it would wait for ever, but not between tries.
    #[inline(always)]
    pub(crate) fn wait_with<R>(&self, mut change: impl FnOnce(&mut T) -> R) -> R {
        let mut spin_wait = SpinWait::new();
        loop {
            let attempt = uninterrupted(|| match self.try_lock() {
                Some(locked) => Ok(locked.run(change)),
                None => Err(change),
            });
            match attempt {
                Ok(output) => return output,
                Err(unused) => change = unused,
            }
            spin_wait.wait();
        }
    }
}

struct Locked<'a, T>(&'a TryLock<T>);

impl<T> Locked<'_, T> {
    #[inline(always)]
    fn run<R>(self, change: impl FnOnce(&mut T) -> R) -> R {
        // SAFETY: `try_lock` set `taken` to make this, so no other reference to the value exists.
        self.0
            .value
            .with_mut(|value| change(unsafe { &mut *value }))
    }
}

impl<T> Drop for Locked<'_, T> {
    fn drop(&mut self) {
        // Release: publishes the change to the next caller.
        self.0.taken.store(false, Ordering::Release);
        SpinWait::relieve();
    }
}
