//! [`Semaphore`]: a thin public face on the queue.

mod acquire;
#[cfg(feature = "std")]
mod blocking;
mod error;
#[cfg(all(feature = "alloc", target_has_atomic = "ptr"))]
mod owned;
mod permit;
mod resources;

use core::{fmt, ops::Deref};

pub use acquire::Acquire;
pub use error::{AcquireError, TryAcquireError};
#[cfg(all(feature = "alloc", target_has_atomic = "ptr"))]
pub use owned::{AcquireOwned, OwnedSemaphorePermit};
pub use permit::SemaphorePermit;
pub use resources::{AcquireResource, ResourceGuard, ResourcePool};

use crate::{
    bounds::{self, InvalidSetting, const_try},
    queue::{self, Host, Queue},
    sync::const_fn,
};
use permit::Permits;

/// A fair, lock-free counting semaphore for any executor, with the methods of tokio's.
///
/// ```
/// use permit_pool::Semaphore;
///
/// static CHANNELS: Semaphore = Semaphore::new(2);
///
/// # smol::block_on(async {
/// let permit = CHANNELS.acquire().await?;
/// assert_eq!(CHANNELS.available_permits(), 1);
/// drop(permit);
/// assert_eq!(CHANNELS.available_permits(), 2);
/// # Ok::<(), permit_pool::AcquireError>(()) }).unwrap();
/// ```
///
/// # Fairness
///
/// Waiters of one [priority](Acquire::priority) pass in the order of their first polls. Nobody
/// takes a permit that a queued waiter needs, so a large request holds up smaller ones behind it.
/// Waiting allocates nothing.
///
/// # What "lock-free" covers
///
/// Acquiring, polling, releasing, adding, reducing and closing all return even if another thread
/// is frozen in the middle of a call. The limits to that:
///
/// - Dropping a future that is still queued may wait for another thread that is working on the
///   waiter list, because the future holds its own entry in that list. It spins briefly, and then
///   with `std` parks until that thread has taken the entry out.
/// - A thread that is frozen inside a call can delay the tasks that are queued.
/// - One call may do work, and wake tasks, on behalf of others.
/// - On bare metal, executors that pre-empt each other need the `critical-section` feature.
///
/// # Differences from tokio's
///
/// It takes no part in tokio's cooperative budget, so a loop that always finds a permit free never
/// yields. The blocking methods do not panic inside a runtime.
///
/// Releasing takes no mutex. Dropping a queued future can wait, as above, where tokio's takes its mutex.
/// tokio-console does not see this semaphore, and the texts of errors, panics and `Debug` differ. The
/// types are not tokio's, so code that demands those, such as tokio-util's `PollSemaphore`, does not
/// take them.
///
/// It adds a `const` [`new`](Self::new), futures with names, [priorities](Acquire::priority), which are
/// always strict, and [`reduce_permits`](Self::reduce_permits), which can remove permits that are in
/// use.
pub struct Semaphore {
    queue: Queue,
}

// SAFETY: the queue is a field.
#[allow(unsafe_code)]
unsafe impl Host for Semaphore {
    #[inline]
    fn queue(&self) -> &Queue {
        &self.queue
    }
}

impl Semaphore {
    /// The most permits that can be free, or asked for, at once: `usize::MAX >> 3`.
    pub const MAX_PERMITS: usize = queue::MAX_PERMITS;

    const_fn! {
        /// Makes a semaphore with `permits` free permits.
        ///
        /// # Panics
        ///
        /// If `permits` exceeds [`MAX_PERMITS`](Self::MAX_PERMITS).
        #[track_caller]
        pub const fn new(permits: usize) -> Self {
            Self::check_count(permits);
            Self { queue: Queue::new(permits) }
        }
    }

    const_fn! {
        /// The same as [`new`](Self::new), under the name that tokio has for it.
        #[track_caller]
        pub const fn const_new(permits: usize) -> Self {
            Self::new(permits)
        }
    }

    const_fn! {
        /// Like [`new`](Self::new), but returns an error where that panics.
        ///
        /// ```
        /// assert!(permit_pool::Semaphore::try_new(usize::MAX).is_err());
        /// assert!(permit_pool::Semaphore::try_new(0).is_ok());
        /// ```
        pub const fn try_new(permits: usize) -> Result<Self, InvalidSetting> {
            const_try!(Self::try_check_count(permits));
            Ok(Self::new(permits))
        }
    }

    #[inline]
    #[track_caller]
    const fn check_count(permits: usize) {
        if let Err(invalid) = Self::try_check_count(permits) {
            invalid.panic();
        }
    }

    #[inline(always)]
    const fn try_check_count(permits: usize) -> Result<(), InvalidSetting> {
        bounds::try_check("a number of permits", permits, 0, Self::MAX_PERMITS)
    }

    /// How many permits are free and not needed by a queued waiter.
    #[inline]
    pub fn available_permits(&self) -> usize {
        self.queue.balance().max(0) as usize
    }

    /// Adds `n` permits, and wakes the waiters whom they cover.
    ///
    /// # Panics
    ///
    /// If more than [`MAX_PERMITS`](Self::MAX_PERMITS) would be free. Nothing is added then. Permits
    /// that are held count once they are released, and a release that passes the maximum panics too.
    #[track_caller]
    pub fn add_permits(&self, n: usize) {
        Self::check_count(n);
        if let Err(free) = self.queue.add(n) {
            let max = Self::MAX_PERMITS;
            panic!("adding {n} permits with {free} free exceeds MAX_PERMITS ({max})");
        }
    }

    /// Like [`add_permits`](Self::add_permits), but returns an error where that panics.
    ///
    /// ```
    /// use permit_pool::Semaphore;
    ///
    /// let semaphore = Semaphore::new(1);
    /// assert!(semaphore.try_add_permits(Semaphore::MAX_PERMITS).is_err());
    /// assert_eq!((semaphore.try_add_permits(2), semaphore.available_permits()), (Ok(()), 3));
    /// ```
    pub fn try_add_permits(&self, n: usize) -> Result<(), InvalidSetting> {
        Self::try_check_count(n)?;
        // The queue refuses only when `n` is above the room, so the check fails too.
        self.queue.add(n).or_else(|free| {
            let room = Self::MAX_PERMITS.saturating_sub(free.unsigned_abs());
            bounds::try_check("the number of permits to add", n, 0, room)
        })
    }

    /// Removes up to `n` [available](Self::available_permits) permits, and returns how many.
    pub fn forget_permits(&self, n: usize) -> usize {
        self.queue.forget(n)
    }

    /// Removes exactly `n` permits. Those that are not free are owed, and releases pay that debt
    /// before they admit anyone.
    ///
    /// ```
    /// let semaphore = permit_pool::Semaphore::new(3);
    /// let all = semaphore.try_acquire_many(3)?;
    /// semaphore.reduce_permits(2);
    /// drop(all);
    /// assert_eq!(semaphore.available_permits(), 1);
    /// # Ok::<(), permit_pool::TryAcquireError>(())
    /// ```
    ///
    /// # Panics
    ///
    /// If `n` exceeds [`MAX_PERMITS`](Self::MAX_PERMITS), or the debt and the waiters' demand
    /// would together exceed three times that. Nothing is removed then.
    #[track_caller]
    pub fn reduce_permits(&self, n: usize) {
        Self::check_count(n);
        if let Err(balance) = self.queue.reduce(n) {
            let (owed, max) = (balance.unsigned_abs(), Self::MAX_PERMITS);
            panic!("removing {n} permits with {owed} owed exceeds 3 times MAX_PERMITS ({max})");
        }
    }

    /// Like [`reduce_permits`](Self::reduce_permits), but returns an error where that panics.
    ///
    /// ```
    /// let semaphore = permit_pool::Semaphore::new(3);
    /// assert!(semaphore.try_reduce_permits(usize::MAX).is_err());
    /// assert_eq!((semaphore.try_reduce_permits(2), semaphore.available_permits()), (Ok(()), 1));
    /// ```
    pub fn try_reduce_permits(&self, n: usize) -> Result<(), InvalidSetting> {
        Self::try_check_count(n)?;
        // As in `try_add_permits`.
        self.queue.reduce(n).or_else(|balance| {
            let room = (3 * Self::MAX_PERMITS).saturating_sub(balance.unsigned_abs());
            bounds::try_check("the number of permits to remove", n, 0, room)
        })
    }

    /// Waits for a permit. It fails only if the semaphore is [closed](Self::close).
    ///
    /// # Cancel safety
    ///
    /// Dropping the future loses its place in the queue, and nothing else.
    #[inline]
    pub fn acquire(&self) -> Acquire<'_> {
        self.acquire_many(1)
    }

    /// Waits for `n` permits, and takes them together. Zero permits are granted at once.
    ///
    /// # Panics
    ///
    /// If `n` exceeds [`MAX_PERMITS`](Self::MAX_PERMITS), which it cannot on a 64-bit target.
    #[inline]
    #[track_caller]
    pub fn acquire_many(&self, n: u32) -> Acquire<'_> {
        Acquire::new(self, n)
    }

    /// Takes a permit if one is [available](Self::available_permits). It overtakes no waiter.
    ///
    /// ```
    /// use permit_pool::{Semaphore, TryAcquireError};
    ///
    /// let semaphore = Semaphore::new(1);
    /// let _held = semaphore.try_acquire()?;
    /// assert_eq!(semaphore.try_acquire().unwrap_err(), TryAcquireError::NoPermits);
    /// # Ok::<(), TryAcquireError>(())
    /// ```
    #[inline]
    pub fn try_acquire(&self) -> Result<SemaphorePermit<'_>, TryAcquireError> {
        self.try_acquire_many(1)
    }

    /// Takes `n` permits if that many are [available](Self::available_permits), and else none.
    ///
    /// # Panics
    ///
    /// As [`acquire_many`](Self::acquire_many) does.
    #[inline]
    #[track_caller]
    pub fn try_acquire_many(&self, n: u32) -> Result<SemaphorePermit<'_>, TryAcquireError> {
        Self::try_hold(self, n).map(SemaphorePermit)
    }

    #[inline]
    #[track_caller]
    fn try_hold<H: Deref<Target = Self>>(
        semaphore: H,
        n: u32,
    ) -> Result<Permits<H>, TryAcquireError> {
        let permits = n as usize;
        Self::check_count(permits);
        if semaphore.queue.try_take(n) {
            Ok(Permits { semaphore, permits })
        } else if semaphore.is_closed() {
            Err(TryAcquireError::Closed)
        } else if n == 0 {
            Ok(Permits { semaphore, permits })
        } else {
            Err(TryAcquireError::NoPermits)
        }
    }

    /// Makes every waiting and future acquire fail, for good. Held permits stay valid.
    ///
    /// ```
    /// let semaphore = permit_pool::Semaphore::new(1);
    /// semaphore.close();
    /// assert!(smol::block_on(semaphore.acquire()).is_err());
    /// ```
    pub fn close(&self) {
        self.queue.close();
    }

    /// Whether [`close`](Self::close) has been called.
    #[inline]
    pub fn is_closed(&self) -> bool {
        self.queue.is_closed()
    }
}

impl fmt::Debug for Semaphore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Semaphore")
            .field("available_permits", &self.available_permits())
            .field("closed", &self.is_closed())
            .finish()
    }
}
