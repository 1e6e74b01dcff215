//! For code that is generic over [`PoolHandle`].
//!
//! The trait has a module to itself, so that no `use permit_pool::*` or `use permit_pool::job::*`
//! brings its methods into scope beside those of your own traits.

use futures_core::Stream;

use crate::{
    Denial, Job, Map, PoolError, Retry, Slot,
    clock::Timer,
    job::{Iter, Limited, PoolHandle, Reserve, RetryWhen, Retrying},
};

/// The ways into a pool, on every [`PoolHandle`]: `&Pool`, `SharedPool`, `KeyedPool` and `&KeyedPool`. Each
/// future holds a clone of the handle, so it is `'static` if the handle is. Sealed.
///
/// ```
/// use permit_pool::{Pool, SendClock, ext::PoolHandleExt, job::PoolHandle};
///
/// fn refresh(pool: &(impl PoolHandle<Clock: SendClock> + Send + 'static)) -> smol::Task<bool> {
///     let job = pool.spawn_limited(async { /* ... */ });
///     smol::spawn(async { job.await.is_ok() })
/// }
///
/// static FIXED: Pool = Pool::new(8);
/// assert!(smol::block_on(refresh(&&FIXED)));
/// assert!(smol::block_on(refresh(&Pool::new(8).shared())));
/// ```
pub trait PoolHandleExt: PoolHandle {
    /// As [`Pool::job`](crate::Pool::job).
    #[inline]
    fn job(&self) -> Job<Self> {
        Job::new(self.clone())
    }

    /// As [`Pool::spawn_limited`](crate::Pool::spawn_limited).
    #[inline]
    fn spawn_limited<F: Future>(&self, future: F) -> Limited<Self, F> {
        self.job().spawn_limited(future)
    }

    /// As [`Pool::reserve`](crate::Pool::reserve).
    #[inline]
    fn reserve(&self) -> Reserve<Self> {
        self.job().reserve()
    }

    /// As [`Pool::try_reserve`](crate::Pool::try_reserve).
    #[inline]
    fn try_reserve(&self) -> Result<Slot<Self>, PoolError> {
        self.job().try_reserve()
    }

    /// As [`Pool::try_admit`](crate::Pool::try_admit).
    #[inline]
    fn try_admit(&self) -> Result<Slot<Self>, Denial> {
        self.job().try_admit()
    }

    /// As [`Pool::retry`](crate::Pool::retry).
    fn retry<V, M, F, T, E>(&self, retry: Retry<V>, make: M) -> Retrying<Self, M, F, V>
    where
        Self::Clock: Timer,
        M: FnMut() -> F,
        F: Future<Output = Result<T, E>>,
        V: RetryWhen<E>,
    {
        self.job().retry(retry, make)
    }

    /// As [`Pool::map`](crate::Pool::map).
    fn map<I, F, Fut>(&self, inputs: I, f: F) -> Map<Self, Iter<I::IntoIter>, F>
    where
        I: IntoIterator,
        F: FnMut(I::Item) -> Fut,
        Fut: Future,
    {
        self.job().map(inputs, f)
    }

    /// As [`Pool::map_stream`](crate::Pool::map_stream).
    fn map_stream<I, F, Fut>(&self, inputs: I, f: F) -> Map<Self, I, F>
    where
        I: Stream,
        F: FnMut(I::Item) -> Fut,
        Fut: Future,
    {
        self.job().map_stream(inputs, f)
    }
}

impl<P: PoolHandle> PoolHandleExt for P {}
