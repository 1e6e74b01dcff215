use core::{fmt, ops::Deref};

use super::{
    Denial, Drain, Job, Limited, NoClock, Pool, PoolClock, PoolError, PoolHandle, Reserve,
    Retrying, Slot, handle::Sealed,
};
use crate::{
    clock::Timer,
    policy::{Retry, RetryWhen},
    sync::{Absent, Arc},
};

/// A [`Pool`] behind an `Arc`, from [`Pool::shared`]. Its clones are the same pool, and its futures
/// are `'static`, so they can be spawned. The pool lives until its last clone and job are dropped.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let pool = permit_pool::Pool::new(8).shared();
/// let task = tokio::spawn(pool.spawn_limited(async { 6 * 7 }));
/// assert_eq!(task.await??, 42);
/// # Ok(()) }
/// ```
pub struct SharedPool<C: PoolClock = NoClock>(Arc<Aligned<C>>);

/// So that what a job writes in the pool is on one cache line, which the `Arc`'s count is not.
#[repr(align(64))]
struct Aligned<C: PoolClock>(Pool<C>);

impl<C: PoolClock> Pool<C> {
    /// Moves the pool to the heap, so that its jobs can be spawned as tasks. An `Arc<Pool>` does not
    /// do that: its jobs still borrow it.
    ///
    /// A function that spawns should take a `&SharedPool`. That coerces to `&Pool`, whose jobs borrow
    /// again.
    ///
    /// ```compile_fail,E0597
    /// let pool = permit_pool::Pool::new(8);
    /// tokio::spawn(pool.spawn_limited(async {})); // error[E0597]: `pool` does not live long enough
    /// ```
    ///
    /// ```
    /// use permit_pool::Pool;
    ///
    /// static POOL: Pool = Pool::new(8);
    ///
    /// #[tokio::main(flavor = "current_thread")]
    /// async fn main() {
    ///     let pool = Pool::new(8).shared();
    ///     assert_eq!(tokio::spawn(pool.spawn_limited(async { 1 })).await.unwrap(), Ok(1));
    ///     assert_eq!(tokio::spawn(POOL.spawn_limited(async { 2 })).await.unwrap(), Ok(2));
    /// }
    /// ```
    #[must_use = "this returns the shared pool"]
    pub fn shared(self) -> SharedPool<C> {
        SharedPool(Arc::new(Aligned(self)))
    }
}

impl<C: PoolClock> SharedPool<C> {
    /// [`Pool::job`], holding a clone of this handle.
    #[inline]
    pub fn job(&self) -> Job<Self> {
        Job::new(self.clone())
    }

    /// [`Pool::spawn_limited`], holding a clone of this handle.
    #[inline]
    pub fn spawn_limited<F: Future>(&self, future: F) -> Limited<Self, F> {
        self.job().spawn_limited(future)
    }

    /// [`Pool::reserve`], holding a clone of this handle.
    #[inline]
    pub fn reserve(&self) -> Reserve<Self> {
        self.job().reserve()
    }

    /// [`Pool::try_reserve`], holding a clone of this handle.
    #[inline]
    pub fn try_reserve(&self) -> Result<Slot<Self>, PoolError> {
        self.job().try_reserve()
    }

    /// [`Pool::try_admit`], holding a clone of this handle.
    #[inline]
    pub fn try_admit(&self) -> Result<Slot<Self>, Denial> {
        self.job().try_admit()
    }

    /// [`Pool::retry`], holding a clone of this handle.
    pub fn retry<V, M, F, T, E>(&self, retry: Retry<V>, make: M) -> Retrying<Self, M, F, V>
    where
        C: Timer,
        M: FnMut() -> F,
        F: Future<Output = Result<T, E>>,
        V: RetryWhen<E>,
    {
        self.job().retry(retry, make)
    }

    /// [`Pool::drain`], holding a clone of this handle.
    pub fn drain(&self) -> Drain<Self> {
        Drain::new(self.clone())
    }
}

impl<C: PoolClock> Sealed for SharedPool<C> {
    type Keyed = Absent;
}

impl<C: PoolClock> PoolHandle for SharedPool<C> {
    type Clock = C;

    #[inline]
    fn pool(&self) -> &Pool<C> {
        self
    }
}

impl<C: PoolClock> Deref for SharedPool<C> {
    type Target = Pool<C>;

    #[inline]
    fn deref(&self) -> &Pool<C> {
        &self.0.0
    }
}

impl<C: PoolClock> Clone for SharedPool<C> {
    #[inline]
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<C: PoolClock> From<Pool<C>> for SharedPool<C> {
    fn from(pool: Pool<C>) -> Self {
        pool.shared()
    }
}

impl<C: PoolClock> fmt::Debug for SharedPool<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SharedPool").field(&self.0.0).finish()
    }
}
