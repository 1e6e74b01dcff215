//! A second limit on a job, such as that of its host's address.

use core::{borrow::Borrow, fmt, hash::Hash, time::Duration};
use std::{borrow::ToOwned, hash::RandomState};

use super::{KeyRef, KeyStats, KeyedHandle, KeyedPool, PerKey, SetKind};
use crate::{
    bounds::InvalidSetting,
    clock::Timer,
    pool::{Job, JobOptions, PoolError, PoolHandle},
};

/// Keys that a job can have beside its first, from [`KeyedPool::second_keys`]. It takes both or
/// neither, and holds nothing while it waits for either.
///
/// First keys take turns at a second key by their own shares, so a second key's `share` has no use. Its
/// clones are the same keys, and its methods are those of a [`KeyedPool`].
///
/// ```
/// use std::net::IpAddr;
///
/// use permit_pool::{KeyedPool, PerKey, Pool, clock::ManualClock};
///
/// let hosts: KeyedPool<String, _> = Pool::builder(50).clock(ManualClock::new()).build().keyed(PerKey::new(2));
/// let addresses = hosts.second_keys::<IpAddr>(PerKey::new(1));
/// let shared = IpAddr::from([192, 0, 2, 1]);
///
/// let _slot = hosts.job().key("a.example").also(&addresses, &shared).try_reserve()?;
/// assert!(hosts.job().key("b.example").also(&addresses, &shared).try_reserve().is_err());
/// assert_eq!((addresses.key_stats(&shared).in_use, hosts.key_stats("b.example").in_use), (1, 0));
/// # Ok::<(), permit_pool::PoolError>(())
/// ```
pub struct SecondKeys<K, C: Timer>(pub(super) KeyedPool<K, C>);

impl<K, C: Timer, S> KeyedPool<K, C, S> {
    /// Makes a set of keys for [`Job::also`] and [`Map::also_by`](crate::Map::also_by), each with `per_key`.
    #[must_use = "this returns the keys"]
    pub fn second_keys<Second>(&self, per_key: PerKey) -> SecondKeys<Second, C> {
        let (pool, hasher) = (self.pool().clone(), RandomState::new());
        SecondKeys(KeyedPool::of_kind(
            SetKind::SecondKeys,
            pool,
            per_key,
            hasher,
        ))
    }
}

impl<P: KeyedHandle, X, W> Job<P, X, W> {
    /// Has the job wait for `key` of the [`SecondKeys`] too. A job has one second key, so a further call
    /// replaces it.
    ///
    /// # Panics
    ///
    /// If `keys` were made by another pool.
    #[track_caller]
    pub fn also<K, Q>(mut self, keys: &SecondKeys<K, P::Clock>, key: &Q) -> Self
    where
        K: Hash + Eq + Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned: Into<K>> + ?Sized,
    {
        keys.give(|keys| keys.find(key), &self.handle, &mut self.options);
        self
    }
}

impl<K: Hash + Eq, C: Timer> SecondKeys<K, C> {
    #[track_caller]
    pub(crate) fn give<P: PoolHandle<Clock = C>>(
        &self,
        find: impl FnOnce(&KeyedPool<K, C>) -> KeyRef,
        handle: &P,
        options: &mut JobOptions<P>,
    ) {
        let set = self.0.0.set.lend_to(handle.pool());
        options.change_way(|way| {
            // First, so that a map's last one can leave if the table is at its cap.
            way.second = None;
            way.second = Some((find(&self.0), set));
        });
    }

    /// [`KeyedPool::stored_keys`].
    pub fn stored_keys(&self) -> usize {
        self.0.stored_keys()
    }

    /// [`KeyedPool::set_max_keys`].
    pub fn set_max_keys(&self, max: usize) -> Result<(), InvalidSetting> {
        self.0.set_max_keys(max)
    }

    /// [`KeyedPool::set_default`].
    pub fn set_default(&self, per_key: PerKey) {
        self.0.set_default(per_key);
    }

    /// [`KeyedPool::set_key`].
    pub fn set_key(&self, key: K, per_key: PerKey) {
        self.0.set_key(key, per_key);
    }

    /// [`KeyedPool::set_key_for`].
    pub fn set_key_for(
        &self,
        key: K,
        per_key: PerKey,
        time_to_live: Duration,
    ) -> Result<(), PoolError> {
        self.0.set_key_for(key, per_key, time_to_live)
    }

    /// [`KeyedPool::reset_key`].
    pub fn reset_key<Q: Hash + Eq + ?Sized>(&self, key: &Q)
    where
        K: Borrow<Q>,
    {
        self.0.reset_key(key);
    }

    /// [`KeyedPool::pause_key_for`].
    pub fn pause_key_for<Q>(&self, key: &Q, delay: Duration) -> Result<(), PoolError>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned: Into<K>> + ?Sized,
    {
        self.0.pause_key_for(key, delay)
    }

    /// [`KeyedPool::end_key_delay`].
    pub fn end_key_delay<Q>(&self, key: &Q)
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned: Into<K>> + ?Sized,
    {
        self.0.end_key_delay(key);
    }

    /// [`KeyedPool::key_stats`].
    pub fn key_stats<Q: Hash + Eq + ?Sized>(&self, key: &Q) -> KeyStats
    where
        K: Borrow<Q>,
    {
        self.0.key_stats(key)
    }
}

impl<K, C: Timer> Clone for SecondKeys<K, C> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<K, C: Timer> fmt::Debug for SecondKeys<K, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SecondKeys")
            .field("per_key", &self.0.0.default())
            .finish_non_exhaustive()
    }
}
