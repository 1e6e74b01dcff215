//! The forms for threads that are not running async code.

use super::{AcquireError, OwnedSemaphorePermit, Semaphore, SemaphorePermit};
use crate::sync::{Arc, block_on};

impl Semaphore {
    /// Like [`acquire`](Self::acquire), but parks the thread. It queues in order with async tasks.
    ///
    /// Do not call it from async code: it may park the thread that would release the permit.
    /// tokio's version panics there, but this crate knows no executor and cannot tell.
    ///
    /// ```
    /// let semaphore = permit_pool::Semaphore::new(0);
    /// std::thread::scope(|scope| {
    ///     scope.spawn(|| semaphore.add_permits(1));
    ///     assert!(semaphore.blocking_acquire().is_ok());
    /// });
    /// ```
    pub fn blocking_acquire(&self) -> Result<SemaphorePermit<'_>, AcquireError> {
        self.blocking_acquire_many(1)
    }

    /// Like [`acquire_many`](Self::acquire_many), but [parks the thread](Self::blocking_acquire).
    #[track_caller]
    pub fn blocking_acquire_many(&self, n: u32) -> Result<SemaphorePermit<'_>, AcquireError> {
        block_on(self.acquire_many(n))
    }

    /// Like [`acquire_owned`](Self::acquire_owned), but [parks the thread](Self::blocking_acquire).
    pub fn blocking_acquire_owned(self: Arc<Self>) -> Result<OwnedSemaphorePermit, AcquireError> {
        self.blocking_acquire_many_owned(1)
    }

    /// Like [`acquire_many_owned`](Self::acquire_many_owned), but
    /// [parks the thread](Self::blocking_acquire).
    #[track_caller]
    pub fn blocking_acquire_many_owned(
        self: Arc<Self>,
        n: u32,
    ) -> Result<OwnedSemaphorePermit, AcquireError> {
        block_on(self.acquire_many_owned(n))
    }
}
