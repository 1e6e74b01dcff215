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
    /// Give them to every job of the key, since an idle key leaves and forgets them. The key counts
    /// against the cap, and keys with equal settings share one copy.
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
    ///
    /// With the feature `serde`, plans can be a table in a file. To reload, replace the table: each
    /// tenant changes with its next job. These have a daily cap in tokens:
    ///
    /// ```
    /// use std::{collections::HashMap, time::Duration};
    ///
    /// use permit_pool::{KeyedPool, Meter, Outcome, PerKey, Pool, Report, clock::ManualClock};
    ///
    /// const TOKENS: Meter = Meter::new("tokens");
    /// const DAILY: Meter = Meter::new("daily");
    ///
    /// let plans: HashMap<String, PerKey> = toml::from_str(r#"
    ///     free = { limit = 2, meters = { tokens = "10_000/min, burst 10_000", daily = "5_000/day, fixed window" } }
    ///     pro = { limit = 16, meters = { tokens = "90_000/min, burst 90_000", daily = "900_000/day, fixed window" } }
    /// "#).unwrap();
    /// let tenants: KeyedPool<String, _> = Pool::builder(100).clock(ManualClock::new()).build().keyed(plans["free"]);
    ///
    /// // Each meter needs the estimate and the true cost. One that is left out is charged 1.
    /// let job = |plan: &str| tenants.job().key("acme").key_settings(plans[plan]).cost(TOKENS, 1_000).cost(DAILY, 1_000);
    /// let report = Report::new(Outcome::Success).cost(TOKENS, 4_500).cost(DAILY, 4_500);
    ///
    /// // A key's day begins with its first job, unless a report moves the reset.
    /// let until_midnight = Duration::from_secs(3 * 3600);
    /// job("free").try_admit().unwrap().finish(report.resets_in(DAILY, until_midnight)).unwrap();
    ///
    /// // A job that is awaited would wait until then.
    /// assert_eq!(job("free").try_admit().unwrap_err().retry_after(), Some(until_midnight));
    /// assert!(job("pro").try_admit().is_ok());
    /// assert_eq!(tenants.key_stats("acme").meter(DAILY), Some(894_500));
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
