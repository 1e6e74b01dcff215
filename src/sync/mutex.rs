//! A mutex that loom can see.

#[cfg(loom)]
use loom::sync as platform;
#[cfg(not(loom))]
use std::sync as platform;

pub(crate) use platform::MutexGuard;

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
}
