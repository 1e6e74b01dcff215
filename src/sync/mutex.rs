//! A mutex that loom can see.

#[cfg(loom)]
use loom::sync as platform;
#[cfg(not(loom))]
use std::sync as platform;

pub(crate) use platform::MutexGuard;
use std::sync::TryLockError;

/// How many mutexes a table of keys has. Under loom it is one, so that a random hasher cannot make
/// two runs of a model differ.
pub(crate) const KEY_SHARDS: usize = if cfg!(loom) { 1 } else { 16 };

/// Ignores poison: what the crate keeps under a mutex is whole wherever foreign code can panic.
pub(crate) struct Mutex<T>(platform::Mutex<T>);

impl<T> Mutex<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(platform::Mutex::new(value))
    }

    #[inline]
    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        self.0
            .lock()
            .unwrap_or_else(std::sync::PoisonError::into_inner)
    }

    /// For a lock that is held briefly and taken often. A thread that finds it held stays away for
    /// longer each time, so the holder keeps the data in its cache for several calls in a row.
    #[inline]
    pub(crate) fn lock_with_backoff(&self) -> MutexGuard<'_, T> {
        const ROUNDS: u32 = if cfg!(any(loom, miri)) { 0 } else { 7 };
        for spins in (0..ROUNDS).map(|round| 16 << round) {
            match self.0.try_lock() {
                Ok(guard) => return guard,
                Err(TryLockError::Poisoned(poisoned)) => return poisoned.into_inner(),
                Err(TryLockError::WouldBlock) => (0..spins).for_each(|_| core::hint::spin_loop()),
            }
        }
        self.lock()
    }
}
