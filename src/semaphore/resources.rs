//! [`ResourcePool`]: a semaphore with a thing behind each permit.
//!
//! A cell is free before its permit is released, and is taken only by one who holds a permit. So at every
//! instant there is a free cell for each holder who is still looking. Memory safety rests on the cells alone.

use core::{
    fmt,
    ops::{Deref, DerefMut},
    pin::Pin,
    task::{Context, Poll, ready},
};

use futures_core::FusedFuture;
use pin_project_lite::pin_project;

use super::{Acquire, Semaphore, SemaphorePermit};
use crate::{
    queue::Priority,
    sync::{Loan, LoanCell, const_fn},
};

/// Lends each of up to `N` things, such as DMA channels or buffers, to one task at a time.
///
/// It is a [`Semaphore`] whose permit is the thing, with the same order, priorities and use from
/// interrupts. It allocates nothing. A thing is lent where it lies, and comes back as its last borrower
/// left it, even after a panic. To find a free one takes time in proportion to `N`.
///
/// In firmware, the first value of a `static` is stored in flash too, so lend large buffers as
/// `&'static mut [u8]`. Tasks that take from several pools must do so in the same order, or they can
/// deadlock.
///
/// ```
/// use permit_pool::ResourcePool;
///
/// static BUFFERS: ResourcePool<[u8; 64], 2> = ResourcePool::new([[0; 64]; 2]);
///
/// # smol::block_on(async {
/// let mut buffer = BUFFERS.acquire().await;
/// buffer[..5].copy_from_slice(b"hello");
/// assert_eq!(BUFFERS.available(), 1);
/// drop(buffer);
/// assert_eq!(BUFFERS.available(), 2);
/// # });
/// ```
pub struct ResourcePool<T, const N: usize> {
    /// It is never closed.
    semaphore: Semaphore,
    cells: [LoanCell<T>; N],
}

impl<T, const N: usize> ResourcePool<T, N> {
    const CAPACITY: usize = {
        assert!(N > 0, "a resource pool's N must be at least 1, but is 0");
        N
    };

    const_fn! {
        /// Makes a pool of `things`. An `N` of 0 does not compile:
        ///
        /// ```compile_fail,E0080
        /// let _ = permit_pool::ResourcePool::<u8, 0>::new([]);
        /// ```
        pub const fn new(things: [T; N]) -> Self {
            Self { semaphore: Semaphore::new(Self::CAPACITY), cells: LoanCell::each_of(things) }
        }
    }

    const_fn! {
        /// Makes a pool with room for `N` things that exist only at run time, as peripherals do. Tasks
        /// wait until one is [added](Self::add).
        pub const fn empty() -> Self {
            let _ = Self::CAPACITY;
            Self { semaphore: Semaphore::new(0), cells: LoanCell::all_empty() }
        }
    }

    /// Adds a thing for good, and wakes the next waiter. Gives it back if the pool has `N` already.
    ///
    /// ```
    /// use permit_pool::ResourcePool;
    ///
    /// static PORTS: ResourcePool<String, 1> = ResourcePool::empty();
    ///
    /// assert_eq!(PORTS.add("uart0".to_owned()), Ok(()));
    /// assert_eq!(PORTS.add("uart1".to_owned()), Err("uart1".to_owned()));
    /// ```
    pub fn add(&self, mut thing: T) -> Result<(), T> {
        for cell in &self.cells {
            let Err(refused) = cell.fill(thing) else {
                self.semaphore.queue.release(1);
                return Ok(());
            };
            thing = refused;
        }
        Err(thing)
    }

    /// Waits for a thing.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future loses its place in the queue, and nothing else.
    #[inline]
    pub fn acquire(&self) -> AcquireResource<'_, T> {
        AcquireResource {
            permit: self.semaphore.acquire(),
            cells: &self.cells,
        }
    }

    /// Takes a thing if one is [available](Self::available). It overtakes no waiter.
    ///
    /// ```
    /// let channels = permit_pool::ResourcePool::new([7]);
    /// let channel = channels.try_acquire().unwrap();
    /// assert_eq!(*channel, 7);
    /// assert!(channels.try_acquire().is_none());
    /// ```
    #[inline]
    pub fn try_acquire(&self) -> Option<ResourceGuard<'_, T>> {
        let permit = self.semaphore.try_acquire().ok()?;
        Some(ResourceGuard::find(&self.cells, permit))
    }

    /// How many things are free and not needed by a queued waiter.
    #[inline]
    pub fn available(&self) -> usize {
        self.semaphore.available_permits()
    }
}

impl<T, const N: usize> fmt::Debug for ResourcePool<T, N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResourcePool")
            .field("available", &self.available())
            .finish_non_exhaustive()
    }
}

pin_project! {
    /// The future of [`ResourcePool::acquire`]. It queues, and is dropped, as an [`Acquire`] is.
    #[must_use = "nothing is lent until this is awaited"]
    pub struct AcquireResource<'a, T> {
        #[pin]
        permit: Acquire<'a>,
        cells: &'a [LoanCell<T>],
    }
}

impl<T> AcquireResource<'_, T> {
    /// Queues ahead of all waiters of a lower priority.
    ///
    /// ```
    /// use permit_pool::{Priority, ResourcePool};
    ///
    /// let channels = ResourcePool::new([7]);
    /// assert_eq!(*smol::block_on(channels.acquire().priority(Priority::High)), 7);
    /// ```
    #[inline]
    pub fn priority(mut self, priority: Priority) -> Self {
        self.permit = self.permit.priority(priority);
        self
    }
}

impl<'a, T> Future for AcquireResource<'a, T> {
    type Output = ResourceGuard<'a, T>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let Ok(permit) = ready!(this.permit.poll(cx)) else {
            unreachable!("the semaphore is never closed");
        };
        Poll::Ready(ResourceGuard::find(this.cells, permit))
    }
}

impl<T> FusedFuture for AcquireResource<'_, T> {
    fn is_terminated(&self) -> bool {
        self.permit.is_terminated()
    }
}

impl<T> fmt::Debug for AcquireResource<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("AcquireResource")
            .field(&self.permit)
            .finish()
    }
}

/// A thing on loan from a [`ResourcePool`]. Dropping it gives the thing back, which never waits.
///
/// Like a `MutexGuard`, it is `Sync` only if the thing is:
///
/// ```compile_fail,E0277
/// fn share(_: impl Sync) {}
/// share(permit_pool::ResourcePool::new([std::cell::Cell::new(0)]).try_acquire());
/// ```
#[must_use = "the thing is given back as soon as this is dropped"]
#[clippy::has_significant_drop]
pub struct ResourceGuard<'a, T> {
    // Fields drop in order, so the cell is free before anybody can have the permit.
    thing: Loan<'a, T>,
    _permit: SemaphorePermit<'a>,
}

impl<'a, T> ResourceGuard<'a, T> {
    /// A pass finds nothing only if, during it, another thread took a cell ahead and one behind came
    /// free. So this is lock-free, and an interrupt on a single core needs one pass.
    fn find(cells: &'a [LoanCell<T>], _permit: SemaphorePermit<'a>) -> Self {
        loop {
            if let Some(thing) = cells.iter().find_map(LoanCell::lend) {
                return Self { thing, _permit };
            }
        }
    }
}

impl<T> Deref for ResourceGuard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.thing
    }
}

impl<T> DerefMut for ResourceGuard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.thing
    }
}

impl<T: fmt::Debug> fmt::Debug for ResourceGuard<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&**self, f)
    }
}
