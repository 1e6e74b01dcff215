//! [`KeyedPool`]: a limit, a rate and a fair turn for each key.
//!
//! The `table` turns a key's name into an id. From there on the pool's one `scheduler`, behind the lock
//! in `shared`, decides who starts. Jobs reach it through `pool/admit/keys`, and maps through
//! `map/source/lanes`.

pub(crate) mod allowance;
mod handle;
mod per_key;
mod saving;
mod scheduler;
mod second;
mod set;
mod shared;
mod table;
mod upstreams;
mod via;

use core::{
    borrow::Borrow,
    fmt,
    hash::{BuildHasher, Hash},
    time::Duration,
};
use std::{borrow::ToOwned, hash::RandomState};

pub use handle::KeyedHandle;
pub use per_key::{KeyStats, PerKey};
pub(crate) use scheduler::{
    DueWakers, JobDecision, JobRequest, KeyId, Lesson, PoolLimit, Reserved, Route, Scheduler,
    Setback, Sleep, TaskId, WaiterId, WayOptions,
};
pub use second::SecondKeys;
pub(crate) use shared::SharedScheduler;
pub(crate) use table::KeyRef;
pub use upstreams::Upstreams;
pub use via::{ReserveVia, RetryVia, RunVia, Via};

use crate::{
    bounds::{self, InvalidSetting},
    clock::Timer,
    pool::{Drain, Job, Pool, PoolError, SharedPool, Stats},
    sync::Arc,
};
use scheduler::{SetId, SetKind, SetRef};
use table::NameTable;

/// A pool whose jobs also have a limit for each host, tenant or other key, from [`Pool::keyed`].
///
/// A job that waits for its key holds nothing of the pool's, and keys with jobs waiting take turns,
/// so no slow host or loud tenant holds up the rest. Its clones are the same pool, and its futures
/// are `'static`, except those of [`job_by_ref`](Self::job_by_ref). The jobs without a key take
/// their turns as one more key, which has no limit of its own.
///
/// ```
/// use permit_pool::{KeyedPool, PerKey, Pool, Quota, clock::AsyncIoClock};
///
/// # smol::block_on(async {
/// let pool = Pool::builder(50).clock(AsyncIoClock::new()).build();
/// let hosts: KeyedPool<String, _> = pool.keyed(PerKey::new(2).rate(Quota::per_second(100)));
///
/// let page = hosts.job().key("a.example").spawn_limited(async { "index" }).await?;
/// let urls = [("a.example", "/1"), ("b.example", "/2"), ("a.example", "/3")];
/// let pages = hosts.map(urls, |(_, path)| async move { path }).key_by(|(host, _)| host.to_string());
/// assert_eq!((page, pages.await), ("index", vec![Ok("/1"), Ok("/2"), Ok("/3")]));
/// # Ok::<(), permit_pool::PoolError>(()) }).unwrap();
/// ```
///
/// A key is stored from its first job on, and leaves by itself soon after it has no job, full
/// buckets and no delay. At most [a million](Self::set_max_keys) are kept. Every job of a pool with keys takes
/// short locks, and may allocate while it waits.
///
/// # Order and room in the queue
///
/// Priorities hold within a key. Within a priority, each key's jobs start in order, even if their second
/// keys differ, and keys divide whatever is scarce by their [shares](PerKey::share). The jobs without a
/// key have a share of 1.
///
/// Under the pool's [`max_queued`](crate::PoolBuilder::max_queued), a key that has jobs waiting gets
/// another place only while it holds fewer than its share times the places that are left, and never the
/// last. So a lone key can fill half the queue, and quiet keys find room.
///
/// # The limits on a job
///
/// A job takes its key, its [second key](Job::also), one of its [upstreams](Job::via) and the pool in
/// one step, or none of them.
///
/// - Its cost, and later its true cost, is charged to each of those that has the meter. A meter is
///   unknown only if none of them has it, nor the default settings of the job's keys.
/// - Each attempt pays each rate. One that fails keeps its costs, unless its report says
///   `cost(meter, 0)` for each meter, even a daily count.
/// - A refusal costs nothing, and `try_admit` tells the longest wait.
/// - Keys divide a second key or upstreams by their shares: by cost if there is a meter, and else by
///   weight.
/// - A job that can never start gets `TooHeavyForKey` or `TooCostly`. If new settings make a waiting job
///   too costly, it learns that when it is next.
pub struct KeyedPool<K, C: Timer, S = RandomState>(Arc<NameTable<K, C, S>>);

impl<C: Timer> Pool<C> {
    /// Moves the pool to the heap, and gives each key `per_key`. The hasher is std's, which resists
    /// keys that are chosen to collide.
    #[must_use = "this returns the keyed pool"]
    pub fn keyed<K: Hash + Eq>(self, per_key: PerKey) -> KeyedPool<K, C> {
        KeyedPool::with_hasher(self, per_key, RandomState::new())
    }
}

impl<C: Timer> SharedPool<C> {
    /// [`Pool::keyed`], for a pool that is shared already. Each call makes a separate set of keys.
    ///
    /// Jobs that are running carry on. Those that are queued take their places again when they are
    /// next polled, and are woken for that in order.
    #[must_use = "this returns the keyed pool"]
    pub fn keyed<K: Hash + Eq>(&self, per_key: PerKey) -> KeyedPool<K, C> {
        KeyedPool::with_hasher(self.clone(), per_key, RandomState::new())
    }
}

impl<K, C: Timer, S> KeyedPool<K, C, S> {
    /// Like [`Pool::keyed`], with another hasher.
    pub fn with_hasher(pool: impl Into<SharedPool<C>>, per_key: PerKey, hasher: S) -> Self {
        Self::of_kind(SetKind::Keys, pool.into(), per_key, hasher)
    }

    fn of_kind(kind: SetKind, pool: SharedPool<C>, per_key: PerKey, hasher: S) -> Self {
        Self(Arc::new(NameTable::new(pool, kind, per_key, hasher)))
    }

    /// The pool itself. Its steering and its figures cover keyed jobs too.
    #[inline]
    pub fn pool(&self) -> &SharedPool<C> {
        self.0.pool()
    }

    /// Starts on a job. Give it a [`key`](Job::key), and any other options.
    #[inline]
    pub fn job(&self) -> Job<Self> {
        Job::new(self.clone())
    }

    /// Like [`job`](Self::job), but the job borrows this handle, as a [`Pool`]'s jobs do. That saves
    /// two atomic writes, for a job that need not be `'static`.
    ///
    /// ```
    /// use permit_pool::{KeyedPool, PerKey, Pool, clock::ManualClock};
    ///
    /// let pool = Pool::builder(50).clock(ManualClock::new()).build();
    /// let hosts: KeyedPool<String, _> = pool.keyed(PerKey::new(2));
    /// let page = hosts.job_by_ref().key("a.example").spawn_limited(async { "index" });
    /// assert_eq!(smol::block_on(page), Ok("index"));
    /// ```
    #[inline]
    pub fn job_by_ref(&self) -> Job<&Self> {
        Job::new(self)
    }

    /// [`Pool::stats`].
    pub fn stats(&self) -> Stats {
        self.pool().stats()
    }

    /// [`Pool::drain`], holding a clone of this handle.
    pub fn drain(&self) -> Drain<Self> {
        Drain::new(self.clone())
    }

    /// How many keys are stored, with the idle ones that have yet to leave.
    pub fn stored_keys(&self) -> usize {
        self.0.len()
    }

    /// Caps the keys that are kept, apart from those with [their own settings](Self::set_key). At
    /// the cap, a job with a new key gets [`PoolError::TooManyKeys`]: no live key is ever dropped.
    /// A map waits for room instead, while it has jobs under way or an idle key is yet to leave.
    ///
    /// # Errors
    ///
    /// If `max` is 0.
    pub fn set_max_keys(&self, max: usize) -> Result<(), InvalidSetting> {
        bounds::check_max_keys(max)?;
        self.0.set_max_keys(max);
        Ok(())
    }

    /// Changes the settings of every key that has no others, for its waiting jobs too. What a key has
    /// spent carries over. This call walks the stored keys, and the pool waits meanwhile.
    ///
    /// ```
    /// use permit_pool::{KeyedPool, PerKey, Pool, clock::ManualClock};
    ///
    /// let hosts: KeyedPool<String, _> = Pool::builder(50).clock(ManualClock::new()).build().keyed(PerKey::new(1));
    /// let _first = hosts.job().key("a.example").try_reserve()?;
    /// hosts.set_default(PerKey::new(2));
    /// let _second = hosts.job().key("a.example").try_reserve()?;
    /// # Ok::<(), permit_pool::PoolError>(())
    /// ```
    pub fn set_default(&self, per_key: PerKey) {
        let set = self.0.set.id();
        (self.pool()).schedule(true, |scheduler, pool| {
            scheduler.set_default(set, &per_key, pool)
        });
    }
}

impl<K: Hash + Eq, C: Timer, S: BuildHasher> KeyedPool<K, C, S> {
    /// Gives `key` settings of its own, for its waiting jobs too, until they are
    /// [removed](Self::reset_key). Such a key never leaves, and is outside the cap. It keeps its
    /// running jobs. What it has spent carries over, down to an empty bucket, and a rate counts at least
    /// its last start.
    ///
    /// So an upgrade takes effect at once, and a crawl delay runs from the request that found it. A debt
    /// stays. What does not fit a smaller plan is kept until it would have refilled, and counts again on
    /// a larger one. The new settings replace all of the old, so they must repeat any meter that the key
    /// is to keep.
    ///
    /// ```
    /// use permit_pool::{PerKey, Pool, clock::ManualClock};
    ///
    /// let hosts = Pool::builder(50).clock(ManualClock::new()).build().keyed(PerKey::new(4));
    /// hosts.set_key("frail.example".to_owned(), PerKey::new(1));
    /// assert_eq!(hosts.key_stats("frail.example").limit, 1);
    /// hosts.reset_key("frail.example");
    /// assert_eq!(hosts.key_stats("frail.example").limit, 4);
    /// ```
    pub fn set_key(&self, key: K, per_key: PerKey) {
        let key = self.0.insert_beyond_cap(key);
        self.pool().schedule(true, |scheduler, pool| {
            scheduler.set_key(*key, &per_key, None, pool)
        });
    }

    /// Like [`set_key`](Self::set_key), for settings that outsiders cause, such as a site's crawl delay.
    /// The key counts against the cap, and stays stored for `time_to_live`. After that it is back on its
    /// jobs' settings or the default, and may leave.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// use permit_pool::{PerKey, Pool, clock::ManualClock};
    ///
    /// let (clock, hour) = (ManualClock::new(), Duration::from_secs(3600));
    /// let hosts = Pool::builder(50).clock(clock.clone()).build().keyed(PerKey::new(4));
    /// hosts.set_key_for("frail.example", PerKey::new(1), hour)?;
    /// assert_eq!(hosts.key_stats("frail.example").limit, 1);
    /// clock.advance(hour);
    /// assert_eq!(hosts.key_stats("frail.example").limit, 4);
    /// # Ok::<(), permit_pool::PoolError>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`TooManyKeys`](PoolError::TooManyKeys), if the key is new and there is no room for it.
    pub fn set_key_for(
        &self,
        key: K,
        per_key: PerKey,
        time_to_live: Duration,
    ) -> Result<(), PoolError> {
        let key = self.find_owned(key);
        let id = key.id()?;
        self.pool().schedule(true, |scheduler, pool| {
            scheduler.set_key(id, &per_key, Some(time_to_live), pool)
        });
        Ok(())
    }

    /// Puts `key` back on the settings that every key has.
    pub fn reset_key<Q>(&self, key: &Q)
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        if let Some(key) = self.0.get(key) {
            self.pool()
                .schedule(true, |scheduler, pool| scheduler.reset_key(*key, pool));
        }
    }

    /// Starts no job of `key` for `delay`, as [`Pool::pause_for`] does for the whole pool.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// use permit_pool::{KeyedPool, PerKey, Pool, clock::ManualClock};
    ///
    /// let pool = Pool::builder(50).clock(ManualClock::new()).build();
    /// let hosts: KeyedPool<String, _> = pool.keyed(PerKey::new(4));
    /// hosts.pause_key_for("busy.example", Duration::from_secs(30))?;
    /// assert!(hosts.job().key("busy.example").try_reserve().is_err());
    /// assert!(hosts.job().key("idle.example").try_reserve().is_ok());
    /// # Ok::<(), permit_pool::PoolError>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`TooManyKeys`](PoolError::TooManyKeys), if the key is new and there is no room for it.
    pub fn pause_key_for<Q>(&self, key: &Q, delay: Duration) -> Result<(), PoolError>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned: Into<K>> + ?Sized,
    {
        let key = self.find(key);
        let id = key.id()?;
        (self.pool()).schedule(true, |scheduler, pool| {
            scheduler.pause_key_for(id, delay, pool)
        });
        Ok(())
    }

    /// Lifts a [`pause_key_for`](Self::pause_key_for) or a delay that a job of `key` has reported.
    pub fn end_key_delay<Q>(&self, key: &Q)
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned: Into<K>> + ?Sized,
    {
        // A fleet may have a delay for a key that is not stored here. Such a key is idle, and soon leaves.
        let store = || self.0.insert_beyond_cap(key.to_owned().into());
        if let Some(key) = self.0.get(key).or_else(|| self.0.has_fleet().then(store)) {
            (self.pool()).schedule(true, |scheduler, pool| scheduler.end_delay(*key, pool));
        }
    }

    /// A snapshot of one key. A key that is not stored shows as idle, and is not stored by this.
    pub fn key_stats<Q>(&self, key: &Q) -> KeyStats
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        let key = self.0.get(key);
        let (set, id) = (self.0.set.id(), key.as_deref().copied());
        (self.pool()).read_scheduler(|scheduler, _| scheduler.key_stats(set, id))
    }

    #[inline]
    fn find<Q>(&self, key: &Q) -> KeyRef
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned: Into<K>> + ?Sized,
    {
        let hash = self.0.hash(key);
        self.0
            .find(hash, key)
            .unwrap_or_else(|| self.0.insert(hash, key.to_owned().into()))
    }

    #[inline]
    pub(crate) fn find_owned(&self, key: K) -> KeyRef {
        let hash = self.0.hash(&key);
        let Some(found) = self.0.find(hash, &key) else {
            return self.0.insert(hash, key);
        };
        // Before `found` is being returned, or a panic here would leak it.
        drop(key);
        found
    }
}

impl<K, C: Timer, S> Clone for KeyedPool<K, C, S> {
    #[inline]
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<K, C: Timer, S> fmt::Debug for KeyedPool<K, C, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KeyedPool")
            .field("pool", &**self.pool())
            .field("per_key", &self.0.default())
            .finish_non_exhaustive()
    }
}
