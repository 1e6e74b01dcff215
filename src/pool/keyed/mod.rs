mod handle;

use core::{
    array,
    borrow::Borrow,
    fmt,
    hash::{BuildHasher, Hash},
    time::Duration,
};
use std::{borrow::ToOwned, hash::RandomState};

use super::{
    Drain, Job, Pool, PoolError, SharedPool, Stats,
    admit::keys::{Key, KeyRef, KeyStats, Keys, PerKey},
    stripes,
};
use crate::{
    bounds::InvalidSetting,
    clock::Timer,
    keys::{DEFAULT_MAX_KEYS, HandleTable},
    sync::{Arc, STRIPES},
};
pub use handle::KeyedHandle;

/// A pool whose jobs also have a limit for each host, tenant or other key, from [`Pool::keyed`].
///
/// A job that waits for its key holds nothing of the pool's, and keys with jobs waiting take turns,
/// so no slow host or loud tenant holds up the rest. Its clones are the same pool, and its futures
/// are `'static`, except those of [`job_by_ref`](Self::job_by_ref). A job without a key is an
/// ordinary job of the pool.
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
/// A key is stored from its first job on, and leaves by itself soon after it has no job, a full
/// bucket and no delay. At most [a million](Self::set_max_keys) are kept. Keyed jobs take short locks.
/// Several threads may read a key at once, so the pool is `Send` and `Sync` only if `K` is both.
pub struct KeyedPool<K, C: Timer, S = RandomState>(Arc<Handle<K, C, S>>);

/// Every job writes its handle's count, so each stripe of threads gives its jobs a handle of its own.
/// Aligned, to keep that count away from the fields.
#[repr(align(128))]
struct Handle<K, C: Timer, S> {
    pool: SharedPool<C>,
    shared: Arc<Shared<K, S>>,
    stripe: usize,
    /// By stripe. Those handles have none of their own, so there is no cycle.
    for_jobs: Option<[KeyedPool<K, C, S>; STRIPES]>,
}

struct Shared<K, S> {
    keys: Keys,
    table: HandleTable<K, Key, S>,
}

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
    /// `Pool::keyed` is faster on several threads, because it can split the pool's counts among them.
    #[must_use = "this returns the keyed pool"]
    pub fn keyed<K: Hash + Eq>(&self, per_key: PerKey) -> KeyedPool<K, C> {
        KeyedPool::with_hasher(self.clone(), per_key, RandomState::new())
    }
}

impl<K, C: Timer, S> KeyedPool<K, C, S> {
    /// Like [`Pool::keyed`], with another hasher.
    pub fn with_hasher(pool: impl Into<SharedPool<C>>, per_key: PerKey, hasher: S) -> Self {
        let mut pool = pool.into();
        pool.try_stripe();
        let shared = Arc::new(Shared {
            keys: Keys::new(per_key),
            table: HandleTable::new(DEFAULT_MAX_KEYS, hasher),
        });
        let handle = |stripe, for_jobs| {
            Self(Arc::new(Handle {
                pool: pool.clone(),
                shared: shared.clone(),
                stripe,
                for_jobs,
            }))
        };
        handle(0, Some(array::from_fn(|stripe| handle(stripe, None))))
    }

    #[inline]
    fn parts(&self) -> (&Pool<C>, &Keys, &HandleTable<K, Key, S>) {
        (&self.0.pool, &self.0.shared.keys, &self.0.shared.table)
    }

    /// The pool itself. Its steering and its figures cover keyed jobs too.
    #[inline]
    pub fn pool(&self) -> &SharedPool<C> {
        &self.0.pool
    }

    /// Starts on a job. Give it a [`key`](Job::key), and any other options.
    #[inline]
    pub fn job(&self) -> Job<Self> {
        Job::new(self.for_job().clone())
    }

    /// Like [`job`](Self::job), but the job borrows this handle, as a [`Pool`]'s jobs do. That saves
    /// about a sixth of a start's time, for a job that need not be `'static`.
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
        Job::new(self.for_job())
    }

    /// The handle for a job that the calling thread makes.
    #[inline]
    fn for_job(&self) -> &Self {
        match &self.0.for_jobs {
            Some(for_jobs) => &for_jobs[stripes::current()],
            None => self,
        }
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
        self.0.shared.table.len()
    }

    /// Caps the keys that are kept, apart from those with [their own settings](Self::set_key). At
    /// the cap, a job with a new key gets [`PoolError::TooManyKeys`]: no live key is ever dropped.
    ///
    /// # Errors
    ///
    /// If `max` is 0.
    pub fn set_max_keys(&self, max: usize) -> Result<(), InvalidSetting> {
        self.0.shared.table.set_max_keys(max)
    }
}

impl<K: Hash + Eq, C: Timer, S: BuildHasher> KeyedPool<K, C, S> {
    /// Gives `key` settings of its own, for its waiting jobs too, until they are
    /// [removed](Self::reset_key). Such a key never leaves, and is outside the cap. It keeps its
    /// running jobs, and any tokens that it has used stay used.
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
        let (pool, keys, table) = self.parts();
        let (new, now) = (keys.new_key(pool), pool.now());
        // One lock covers both, so a key is pinned just when it has settings of its own.
        let mut entry = table.lock(&key);
        let stored = entry.pin(&key).cloned();
        let stored = stored.unwrap_or_else(|| entry.insert_pinned(key, new).clone());
        let change = keys.set_own(stored, Some(per_key), now);
        drop(entry);
        keys.announce(pool, change);
    }

    /// Puts `key` back on the settings that every key has.
    pub fn reset_key<Q>(&self, key: &Q)
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        let (pool, keys, table) = self.parts();
        let now = pool.now();
        let mut entry = table.lock(key);
        if let Some(stored) = entry.unpin(key).cloned() {
            let change = keys.set_own(stored, None, now);
            drop(entry);
            keys.announce(pool, change);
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
        self.0.shared.keys.pause_for(self.pool(), &key, delay);
        key.get().map(drop)
    }

    /// A snapshot of one key. A key that is not stored shows as idle, and is not stored by this.
    pub fn key_stats<Q>(&self, key: &Q) -> KeyStats
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        let (pool, keys, table) = self.parts();
        keys.stats(table.get(key).as_ref(), pool.now())
    }

    #[inline]
    fn find<Q>(&self, key: &Q) -> KeyRef
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned: Into<K>> + ?Sized,
    {
        let (pool, keys, table) = self.parts();
        KeyRef(table.get_or_insert(
            stripes::current(),
            key,
            || keys.new_key(pool),
            keys.may_leave(pool, table),
        ))
    }

    #[inline]
    pub(crate) fn find_owned(&self, key: K) -> KeyRef {
        let (pool, keys, table) = self.parts();
        KeyRef(table.get_or_insert_owned(
            stripes::current(),
            key,
            || keys.new_key(pool),
            keys.may_leave(pool, table),
        ))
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
            .field("pool", &*self.0.pool)
            .field("per_key", &self.0.shared.keys)
            .finish_non_exhaustive()
    }
}
