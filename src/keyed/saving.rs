//! Saving and restoring what keys, second keys and upstreams have spent.

use core::{
    hash::{BuildHasher, Hash},
    iter,
    ops::Deref,
    time::Duration,
};
use std::vec::Vec;

use super::{KeyId, KeyedPool, SecondKeys, Upstreams};
use crate::{
    clock::Timer,
    pool::Pool,
    rate::{SavedKeys, SavedPool},
};

impl<K: Hash + Eq, C: Timer, S: BuildHasher> KeyedPool<K, C, S> {
    /// [`Pool::save`], and the same for each key. It walks the stored keys, and the pool waits meanwhile.
    /// Second keys and upstreams have a `save` of their own.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// use permit_pool::{KeyedPool, PerKey, Pool, Quota, clock::ManualClock};
    ///
    /// let per_key = PerKey::new(2).rate(Quota::per_minute(1));
    /// let new = || -> KeyedPool<String, _> { Pool::builder(8).clock(ManualClock::new()).build().keyed(per_key) };
    /// let (before, after) = (new(), new());
    /// drop(before.job().key("acme").try_reserve()?);
    /// after.restore(before.save(), Duration::from_secs(45));
    /// let denial = after.job().key("acme").try_admit().unwrap_err();
    /// assert_eq!(denial.retry_after(), Some(Duration::from_secs(15)));
    /// # Ok::<(), permit_pool::PoolError>(())
    /// ```
    pub fn save(&self) -> SavedKeys<K>
    where
        K: Clone,
    {
        self.save_beside(self.pool().save())
    }

    /// [`Pool::restore`], and the same for each key. Keys' settings are not saved, and may come later,
    /// as with a job's [`key_settings`](crate::Job::key_settings). A restored key keeps its record until
    /// its first start, so a plan that comes with that job finds all that it had spent. Until then,
    /// `key_stats` shows it under the default settings.
    ///
    /// No key is left out at the [cap](Self::set_max_keys): new ones then wait for room.
    pub fn restore(&self, saved: SavedKeys<K>, elapsed: Duration) {
        self.pool().restore(saved.overall, elapsed);
        self.restore_keys(saved, elapsed);
    }

    fn save_beside(&self, overall: SavedPool) -> SavedKeys<K>
    where
        K: Clone,
    {
        save(self.pool(), overall, &self.0.all())
    }

    fn restore_keys(&self, saved: SavedKeys<K>, elapsed: Duration) {
        for (name, saved, span) in saved.into_parts(elapsed) {
            let id = self.0.insert_beyond_cap(name);
            (self.pool()).schedule(true, |scheduler, pool| {
                scheduler.restore_key(*id, saved, span, pool)
            });
        }
    }
}

impl<K: Hash + Eq, C: Timer> SecondKeys<K, C> {
    /// [`KeyedPool::save`], without the pool's own quotas.
    pub fn save(&self) -> SavedKeys<K>
    where
        K: Clone,
    {
        self.0.save_beside(SavedPool::empty())
    }

    /// [`KeyedPool::restore`], without the pool's own quotas.
    pub fn restore(&self, saved: SavedKeys<K>, elapsed: Duration) {
        self.0.restore_keys(saved, elapsed);
    }
}

impl<C: Timer> Upstreams<C> {
    /// What each has spent and what is left of its delay, by index.
    pub fn save(&self) -> SavedKeys<usize> {
        let each = Vec::from_iter(self.ids().iter().enumerate());
        save(&self.open_set().pool, SavedPool::empty(), &each)
    }

    /// [`Pool::restore`] for each index that there still is. So keep the upstreams in the same order.
    pub fn restore(&self, saved: SavedKeys<usize>, elapsed: Duration) {
        for (index, saved, span) in saved
            .into_parts(elapsed)
            .filter(|part| part.0 < self.count())
        {
            self.steer(index, |scheduler, id, pool| {
                scheduler.restore_key(id, saved, span, pool)
            });
        }
    }
}

/// The names are cloned after the scheduler's lock, since that is foreign code.
fn save<K: Clone, C: Timer>(
    pool: &Pool<C>,
    overall: SavedPool,
    keys: &[(K, impl Deref<Target = KeyId>)],
) -> SavedKeys<K> {
    let parts = pool.read_scheduler(|scheduler, _| {
        let each = keys
            .iter()
            .map(|(name, id)| (name, scheduler.save_key(**id)));
        Vec::from_iter(each.flat_map(|(name, parts)| iter::repeat(name).zip(parts)))
    });
    let parts = parts
        .into_iter()
        .map(|(name, (saved, span))| ((name.clone(), saved), span));
    let (keys, spans) = parts.unzip();
    SavedKeys {
        overall,
        keys,
        spans,
    }
}
