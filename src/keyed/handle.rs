//! How a job holds on to a keyed pool, and gets its key from it.

use core::{
    borrow::Borrow,
    hash::{BuildHasher, Hash},
};
use std::borrow::ToOwned;

use super::{KeyRef, KeyedPool, PerKey};
use crate::{
    clock::Timer,
    pool::{Job, JobOptions, Pool, PoolHandle, Sealed},
    sync::{Arc, Present},
};

/// A [`PoolHandle`] whose jobs can have keys: `KeyedPool<K, C>` or a reference to one. Sealed.
///
/// ```
/// use permit_pool::{Job, KeyedPool, PerKey, Pool, clock::ManualClock, job::KeyedHandle};
///
/// // `X` and `W` let the job have a cancel signal or a timeout already.
/// fn for_host<P: KeyedHandle<Key = String>, X, W>(job: Job<P, X, W>, host: &str) -> Job<P, X, W> {
///     job.key(&host.to_lowercase())
/// }
///
/// let pool = Pool::builder(50).clock(ManualClock::new()).build();
/// let hosts: KeyedPool<String, _> = pool.keyed(PerKey::new(1));
/// let _slot = for_host(hosts.job(), "a.example").try_reserve()?;
/// assert!(for_host(hosts.job_by_ref(), "A.example").try_reserve().is_err());
/// # Ok::<(), permit_pool::PoolError>(())
/// ```
pub trait KeyedHandle: PoolHandle<Clock: Timer> {
    /// The pool's `K`.
    type Key: Hash + Eq;
    /// The pool's `S`.
    type Hasher: BuildHasher;

    /// The keyed pool itself.
    fn keyed_pool(&self) -> &KeyedPool<Self::Key, Self::Clock, Self::Hasher>;
}

impl<P: KeyedHandle, X, W> Job<P, X, W> {
    /// Makes this a job of `key`. It starts only when both its key and the pool have room.
    ///
    /// Besides a pool's errors it can get [`TooManyKeys`](crate::PoolError::TooManyKeys) and
    /// [`TooHeavyForKey`](crate::PoolError::TooHeavyForKey).
    #[inline]
    pub fn key<Q>(mut self, key: &Q) -> Self
    where
        P::Key: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned: Into<P::Key>> + ?Sized,
    {
        let key = self.handle.keyed_pool().find(key);
        self.options.take_key(key, &self.handle);
        self
    }

    /// Gives the job's key these settings, such as those of the plan that came with a request. They
    /// replace the default from this call on, for as long as the key is stored, and keep it no longer.
    /// Settings from [`set_key`](KeyedPool::set_key) and [`set_key_for`](KeyedPool::set_key_for) win.
    ///
    /// ```
    /// use permit_pool::{KeyedPool, PerKey, Pool, clock::ManualClock};
    ///
    /// let (free, pro) = (PerKey::new(1), PerKey::new(8));
    /// let tenants: KeyedPool<String, _> = Pool::builder(50).clock(ManualClock::new()).build().keyed(free);
    /// let _slot = tenants.job().key("acme").key_settings(pro).try_reserve()?;
    /// assert_eq!(tenants.key_stats("acme").limit, 8);
    /// # Ok::<(), permit_pool::PoolError>(())
    /// ```
    pub fn key_settings(mut self, per_key: PerKey) -> Self {
        match self.options.key() {
            Some(_) => self.options.offer_settings(&per_key, &self.handle),
            None => (self.options).change_way(|way| way.plan = Some(Arc::new(per_key))),
        }
        self
    }
}

impl<P: KeyedHandle> JobOptions<P> {
    #[inline]
    pub(crate) fn take_key(&mut self, key: KeyRef, handle: &P) {
        self.set_key(Some(key));
        if let Some(plan) = self.way().and_then(|way| way.plan.as_ref()) {
            self.offer_settings(plan, handle);
        }
    }

    pub(crate) fn offer_settings(&self, per_key: &PerKey, handle: &P) {
        if let Some(Ok(key)) = self.key().map(KeyRef::id) {
            (handle.pool()).schedule(true, |scheduler, pool| {
                scheduler.offer_settings(key, per_key, pool)
            });
        }
    }
}

impl<K, C: Timer, S> Sealed for KeyedPool<K, C, S> {
    type Keyed = Present;

    fn stored_keys_of(handle: &Self) -> Option<usize> {
        Some(handle.stored_keys())
    }
}

impl<K, C: Timer, S> PoolHandle for KeyedPool<K, C, S> {
    type Clock = C;

    #[inline]
    fn pool(&self) -> &Pool<C> {
        self.0.pool()
    }
}

impl<K, C: Timer, S> Sealed for &KeyedPool<K, C, S> {
    type Keyed = Present;

    fn stored_keys_of(handle: &Self) -> Option<usize> {
        KeyedPool::stored_keys_of(handle)
    }
}

impl<K, C: Timer, S> PoolHandle for &KeyedPool<K, C, S> {
    type Clock = C;

    #[inline]
    fn pool(&self) -> &Pool<C> {
        self.0.pool()
    }
}

impl<K: Hash + Eq, C: Timer, S: BuildHasher> KeyedHandle for KeyedPool<K, C, S> {
    type Key = K;
    type Hasher = S;

    #[inline]
    fn keyed_pool(&self) -> &KeyedPool<K, C, S> {
        self
    }
}

impl<K: Hash + Eq, C: Timer, S: BuildHasher> KeyedHandle for &KeyedPool<K, C, S> {
    type Key = K;
    type Hasher = S;

    #[inline]
    fn keyed_pool(&self) -> &KeyedPool<K, C, S> {
        self
    }
}
