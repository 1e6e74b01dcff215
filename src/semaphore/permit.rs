//! Held permits. `Held` is the one implementation behind the borrowed and the owned form.

use core::{fmt, mem, ops::Deref, ptr};

use super::Semaphore;
use crate::bounds;

pub(super) struct Permits<H: Deref<Target = Semaphore>> {
    pub(super) semaphore: H,
    pub(super) permits: usize,
}

impl<H: Deref<Target = Semaphore> + Clone> Permits<H> {
    #[track_caller]
    pub(super) fn merge(&mut self, mut other: Self) {
        assert!(
            ptr::eq(&*self.semaphore, &*other.semaphore),
            "cannot merge permits of two different semaphores"
        );
        let merged = self.permits + other.permits;
        bounds::check(
            "the number of merged permits",
            merged,
            0,
            Semaphore::MAX_PERMITS,
        );
        self.permits += mem::take(&mut other.permits);
    }

    pub(super) fn split(&mut self, permits: usize) -> Option<Self> {
        self.permits = self.permits.checked_sub(permits)?;
        let semaphore = self.semaphore.clone();
        Some(Self { semaphore, permits })
    }

    pub(super) fn describe(&self, name: &str, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct(name)
            .field("semaphore", &*self.semaphore)
            .field("permits", &self.permits)
            .finish()
    }
}

impl<H: Deref<Target = Semaphore>> Drop for Permits<H> {
    #[inline]
    fn drop(&mut self) {
        if self.permits != 0 {
            self.semaphore.queue.release(self.permits);
        }
    }
}

/// Permits from a borrowed [`Semaphore`]. Dropping it releases them, which never waits.
///
/// ```
/// let semaphore = permit_pool::Semaphore::new(3);
/// let mut two = semaphore.try_acquire_many(2)?;
/// let one = two.split(1).unwrap();
/// drop(two);
/// assert_eq!((one.num_permits(), semaphore.available_permits()), (1, 2));
/// # Ok::<(), permit_pool::TryAcquireError>(())
/// ```
#[must_use = "the permits are released as soon as this is dropped"]
#[clippy::has_significant_drop]
pub struct SemaphorePermit<'a>(pub(super) Permits<&'a Semaphore>);

impl SemaphorePermit<'_> {
    /// Drops the permits without releasing them, so the semaphore has that many fewer.
    pub fn forget(mut self) {
        self.0.permits = 0;
    }

    /// Moves the permits of `other` into `self`.
    ///
    /// # Panics
    ///
    /// If they are of different semaphores, or are more than [`Semaphore::MAX_PERMITS`] together.
    /// `other` is then released.
    #[track_caller]
    pub fn merge(&mut self, other: Self) {
        self.0.merge(other.0);
    }

    /// Moves `n` permits into a new value, or returns `None` if fewer are held.
    pub fn split(&mut self, n: usize) -> Option<Self> {
        self.0.split(n).map(Self)
    }

    /// The semaphore that the permits go back to.
    pub fn semaphore(&self) -> &Semaphore {
        self.0.semaphore
    }

    /// How many permits this holds.
    pub fn num_permits(&self) -> usize {
        self.0.permits
    }
}

impl fmt::Debug for SemaphorePermit<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.describe("SemaphorePermit", f)
    }
}
