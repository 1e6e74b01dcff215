//! The forms that hold an `Arc`, and so can move into a spawned task.

use core::{
    fmt,
    pin::Pin,
    task::{Context, Poll},
};

use futures_core::FusedFuture;
use pin_project_lite::pin_project;

use super::{AcquireError, Semaphore, TryAcquireError, acquire::Acquiring, permit::Permits};
use crate::{queue::Priority, sync::Arc};

impl Semaphore {
    /// Like [`acquire`](Self::acquire), but the future and the permit are `'static`.
    ///
    /// ```
    /// use std::sync::Arc;
    ///
    /// # smol::block_on(async {
    /// let semaphore = Arc::new(permit_pool::Semaphore::new(1));
    /// let permit = semaphore.clone().acquire_owned().await?;
    /// smol::spawn(async move { drop(permit) }).await;
    /// assert_eq!(semaphore.available_permits(), 1);
    /// # Ok::<(), permit_pool::AcquireError>(()) }).unwrap();
    /// ```
    #[inline]
    pub fn acquire_owned(self: Arc<Self>) -> AcquireOwned {
        self.acquire_many_owned(1)
    }

    /// Like [`acquire_many`](Self::acquire_many), but the future and the permit are `'static`.
    #[inline]
    #[track_caller]
    pub fn acquire_many_owned(self: Arc<Self>, n: u32) -> AcquireOwned {
        let inner = Acquiring::new(self, n);
        AcquireOwned { inner }
    }

    /// Like [`try_acquire`](Self::try_acquire), but the permit is `'static`.
    #[inline]
    pub fn try_acquire_owned(self: Arc<Self>) -> Result<OwnedSemaphorePermit, TryAcquireError> {
        self.try_acquire_many_owned(1)
    }

    /// Like [`try_acquire_many`](Self::try_acquire_many), but the permit is `'static`.
    #[inline]
    #[track_caller]
    pub fn try_acquire_many_owned(
        self: Arc<Self>,
        n: u32,
    ) -> Result<OwnedSemaphorePermit, TryAcquireError> {
        Self::try_hold(self, n).map(OwnedSemaphorePermit)
    }
}

pin_project! {
    /// The future of [`Semaphore::acquire_owned`] and [`Semaphore::acquire_many_owned`].
    ///
    /// It queues, and is dropped, just like an [`Acquire`](super::Acquire).
    #[must_use = "no permit is taken, and nothing is limited, until this is awaited"]
    pub struct AcquireOwned {
        #[pin]
        inner: Acquiring<Arc<Semaphore>>,
    }
}

impl AcquireOwned {
    /// Queues ahead of all waiters of a lower priority.
    #[inline]
    pub fn priority(mut self, priority: Priority) -> Self {
        self.inner.request.priority = priority;
        self
    }
}

impl Future for AcquireOwned {
    type Output = Result<OwnedSemaphorePermit, AcquireError>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.project().inner.poll(cx).map_ok(OwnedSemaphorePermit)
    }
}

impl FusedFuture for AcquireOwned {
    fn is_terminated(&self) -> bool {
        !self.inner.waiter.has_host()
    }
}

impl fmt::Debug for AcquireOwned {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.describe("AcquireOwned", f)
    }
}

/// Permits that keep their [`Semaphore`] alive. Dropping it releases them, which never waits.
#[must_use = "the permits are released as soon as this is dropped"]
#[clippy::has_significant_drop]
pub struct OwnedSemaphorePermit(Permits<Arc<Semaphore>>);

impl OwnedSemaphorePermit {
    /// Drops the permits without releasing them, so the semaphore has that many fewer.
    pub fn forget(mut self) {
        self.0.permits = 0;
    }

    /// Moves the permits of `other` into `self`.
    ///
    /// # Panics
    ///
    /// As [`SemaphorePermit::merge`](super::SemaphorePermit::merge) does.
    #[track_caller]
    pub fn merge(&mut self, other: Self) {
        self.0.merge(other.0);
    }

    /// Moves `n` permits into a new value, or returns `None` if fewer are held.
    pub fn split(&mut self, n: usize) -> Option<Self> {
        self.0.split(n).map(Self)
    }

    /// The semaphore that the permits go back to.
    pub fn semaphore(&self) -> &Arc<Semaphore> {
        &self.0.semaphore
    }

    /// How many permits this holds.
    pub fn num_permits(&self) -> usize {
        self.0.permits
    }
}

impl fmt::Debug for OwnedSemaphorePermit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.describe("OwnedSemaphorePermit", f)
    }
}
