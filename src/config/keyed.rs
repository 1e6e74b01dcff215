use core::{
    fmt,
    hash::{BuildHasher, Hash},
};
use std::{collections::HashMap, format, string::String};

use serde::{Deserialize, Deserializer, de::Error};

use super::{
    PoolConfig,
    error::{Cause, ConfigError},
    scalar::optional,
    tables::PoolTable,
    values::{at, number},
};
use crate::{
    KeyedPool, PerKey,
    bounds::{self, DEFAULT_MAX_KEYS},
    clock::Timer,
};

/// The settings of a [`KeyedPool`]: the fields of a [`PoolConfig`], and these.
///
/// | field | example | if absent | on a live pool |
/// |---|---|---|---|
/// | `per_key` | `{ limit = 2, rate = "5/s", max_queued = 100, share = 1 }` | required | changes |
/// | `keys` | `{ gold = { limit = 8, share = 3 } }` | none | changes. A key that is removed goes back to `per_key` |
/// | `max_keys` | `10_000` | a million | changes |
///
/// `per_key` is a [`PerKey`], which can also be read alone, and needs only `limit`. It can have `meters`
/// and `adaptive` too, written as a pool's are.
///
/// An entry in `keys` has the same fields, and takes from `per_key` those that it does not state: `gold`
/// above has 5 a second and a queue of 100. To lift those, write `rate = "none"` and
/// `max_queued = "none"`. It takes each meter apart, and `meters.tokens = "none"` lifts one. If it
/// states a `limit` and takes the adaptive rule, that limit is its ceiling.
///
/// ```
/// use permit_pool::{KeyedPoolConfig, clock::AsyncIoClock};
///
/// let config: KeyedPoolConfig = toml::from_str(r#"
///     limit = 50
///     per_key = { limit = 2, rate = "5/s" }
///     keys."frail.example" = { limit = 1, rate = "1/s" }
/// "#)?;
/// let hosts = config.build(AsyncIoClock::new());
/// assert_eq!(hosts.key_stats("frail.example").limit, 1);
/// # Ok::<(), toml::de::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct KeyedPoolConfig<K = String> {
    pool: PoolConfig,
    per_key: PerKey,
    max_keys: usize,
    keys: HashMap<K, PerKey>,
}

impl<K: Hash + Eq> PartialEq for KeyedPoolConfig<K> {
    fn eq(&self, other: &Self) -> bool {
        (&self.pool, self.per_key, self.max_keys, &self.keys)
            == (&other.pool, other.per_key, other.max_keys, &other.keys)
    }
}

impl<K: Hash + Eq> Eq for KeyedPoolConfig<K> {}

impl<'de, K: Deserialize<'de> + Hash + Eq + fmt::Debug> Deserialize<'de> for KeyedPoolConfig<K> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::check(PoolTable::deserialize(deserializer)?).map_err(Error::custom)
    }
}

impl<K: Hash + Eq + fmt::Debug> KeyedPoolConfig<K> {
    fn check(mut table: PoolTable<K>) -> Result<Self, String> {
        let defaults = table.per_key.take().ok_or("missing field `per_key`")?;
        // First, so that its errors are not blamed on a key that inherits them.
        let per_key = at("per_key", defaults.check())?;
        let max_keys = optional(&table.max_keys, "max_keys", number)?.unwrap_or(DEFAULT_MAX_KEYS);
        at("max_keys", bounds::check_max_keys(max_keys))?;
        let mut keys = HashMap::new();
        for (key, own) in table.keys.take().into_iter().flat_map(|named| named.0) {
            let own = at(&format!("keys.{key:?}"), own.or(defaults.clone()).check())?;
            keys.insert(key, own);
        }
        Ok(Self {
            pool: PoolConfig::check(table)?,
            per_key,
            max_keys,
            keys,
        })
    }
}

impl<K: Hash + Eq + Clone> KeyedPoolConfig<K> {
    /// Makes the pool.
    ///
    /// ```
    /// use std::net::IpAddr;
    ///
    /// use permit_pool::{KeyedPoolConfig, clock::ManualClock};
    ///
    /// let text = "limit = 50\nper_key.limit = 2\nkeys.'::1'.limit = 9";
    /// let clients = toml::from_str::<KeyedPoolConfig<IpAddr>>(text)?.build(ManualClock::new());
    /// assert_eq!(clients.key_stats(&"::1".parse::<IpAddr>()?).limit, 9);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn build<C: Timer>(&self, clock: C) -> KeyedPool<K, C> {
        let pool = self.pool.build(clock).keyed(self.per_key);
        set_keys(&pool, self.max_keys, &self.keys);
        pool
    }

    /// Like [`PoolConfig::reload`]. `per_key`, `max_keys` and `keys` can change too, and a key that has left the
    /// file goes back to `per_key`. Keys that only the program has set are left alone.
    ///
    /// ```
    /// use permit_pool::{KeyedPoolConfig, clock::ManualClock};
    ///
    /// let mut config: KeyedPoolConfig = toml::from_str("limit = 9\nper_key.limit = 2\nkeys.a.limit = 5")?;
    /// let pool = config.build(ManualClock::new());
    /// config.reload(&pool, toml::from_str("limit = 9\nper_key.limit = 2\nkeys.b.limit = 5")?)?;
    /// assert_eq!(["a", "b"].map(|key| pool.key_stats(key).limit), [2, 5]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`PoolConfig::reload`].
    pub fn reload<C: Timer, S: BuildHasher>(
        &mut self,
        pool: &KeyedPool<K, C, S>,
        next: Self,
    ) -> Result<(), ConfigError> {
        let fixed = self.pool.fixed_changes(pool.pool(), &next.pool);
        ConfigError::check(Cause::Fixed, fixed)?;

        self.pool.change(pool.pool(), next.pool, || {
            if next.per_key != self.per_key {
                pool.set_default(next.per_key);
            }
            let gone = self.keys.keys().filter(|key| !next.keys.contains_key(key));
            gone.for_each(|key| pool.reset_key(key));
            set_keys(pool, next.max_keys, &next.keys);
        });
        (self.per_key, self.max_keys, self.keys) = (next.per_key, next.max_keys, next.keys);
        Ok(())
    }
}

fn set_keys<K: Hash + Eq + Clone, C: Timer, S: BuildHasher>(
    pool: &KeyedPool<K, C, S>,
    max_keys: usize,
    keys: &HashMap<K, PerKey>,
) {
    bounds::or_panic(pool.set_max_keys(max_keys));
    for (key, &own) in keys {
        pool.set_key(key.clone(), own);
    }
}
