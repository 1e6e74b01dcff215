use core::{str::FromStr, time::Duration};
use std::{
    collections::{BTreeMap, BTreeSet},
    format,
    string::String,
    sync::{Mutex, PoisonError},
    vec::Vec,
};

use serde::{Deserialize, Deserializer, de::Error};

use super::{
    error::{Cause, ConfigError},
    scalar::optional,
    tables::{BudgetTable, PoolTable, SharesTable},
    values::{at, duration, flag, number, or_none},
};
use crate::{
    Adaptive, Meter, Pool, PoolBuilder, PoolClock, Quota, RetryBudget, bounds, clock::Timer,
    policy::MAX_METERS,
};

/// A pool's settings, from a file in any self-describing format.
///
/// Reading checks everything: a number out of range, an unknown field or a limit outside the adaptive
/// range is an error that names it. So is zero, except in `max_queued`, where it means that nothing
/// waits, and in `reserve` and `seed`. Under `#[serde(flatten)]` a misspelt field is not caught, as
/// serde does not pass it on.
///
/// ```
/// use permit_pool::{PoolConfig, Quota, clock::AsyncIoClock};
///
/// let config: PoolConfig = toml::from_str(r#"
///     limit = 20
///     max_queued = 100
///     rate = "500 per minute"
/// "#)?;
/// let pool = config.build(AsyncIoClock::new());
/// assert_eq!((pool.limit(), pool.rate()), (20, Some(Quota::per_minute(500))));
/// # Ok::<(), toml::de::Error>(())
/// ```
///
/// # Fields
///
/// Each means what the [builder's](crate::PoolBuilder) method does.
///
/// | field | example | if absent | on a live pool |
/// |---|---|---|---|
/// | `limit` | `20` | required | changes |
/// | `rate` | `"500/min, burst 20"`, or [any quota](crate::Quota#impl-FromStr-for-Quota) | none | can be added or changed, and not removed |
/// | `meters` | `{ tokens = "90_000/min, burst 9_000", requests = "5000/hour, fixed window" }`, up to four | none | quotas change, and the names do not |
/// | `max_queued` | `100` | no bound | fixed |
/// | `shares` | `{ high = 8, normal = 4, low = 1 }` | strict priorities | fixed |
/// | `adaptive` | `{ rule = "aimd", floor = 2, ceiling = 200 }`, or `"gradient"` | a fixed limit | fixed |
/// | `retry_budget` | `{ percent = 10, reserve = 20 }` | none | fixed |
/// | `max_retry_after` | `"10min"` | an hour | fixed |
/// | `latency` | `true` | `false` | fixed |
///
/// A meter in the file is the [`Meter`] of the same name. To find a misspelt one at the start, and not
/// as a job's `UnknownMeter`, call [`Pool::meter`], or for a key's meter
/// [`KeyStats::meter`](crate::KeyStats::meter). Each distinct name that a pool is built with, or that a
/// key's settings have, stays allocated for good.
///
/// # Values
///
/// These rules hold for keys and retries too. Any value may be text, in either case and with white space
/// round it. A `null` is the same as leaving the field out.
///
/// | kind | is read from | is an error |
/// |---|---|---|
/// | a number | `50`, `50.0`, `"50"`, `"10_000"` | `1.5`, `"n/a"`, `""`; `"1,000"` and `"1.000"`, which depend on the country |
/// | a switch | `true` and `false`, `"yes"` and `"no"`, `"on"` and `"off"`, `1` and `0` | anything else |
/// | `rate`, `max_queued` | also `"none"` | |
///
/// A duration is text with a unit, as humantime reads it but in any case, or `"forever"`. A bare `M` is
/// refused, since it could be a minute or a month.
///
/// # Later releases
///
/// This is format 1, and every later release reads it. A later release may add fields, which an earlier
/// one refuses by name, as unknown. A meaning changes only to a safer one, and then the changelog says
/// how to get the old. A pool, a `PerKey` and a retry may each say `format = 1`, which is also what its
/// absence means. Any other format is refused.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PoolConfig {
    limit: usize,
    max_queued: Option<usize>,
    shares: Option<[u16; 3]>,
    rate: Option<Quota>,
    meters: BTreeMap<String, Quota>,
    adaptive: Option<Adaptive>,
    retry_budget: Option<RetryBudget>,
    max_retry_after: Duration,
    latency: bool,
}

/// Part of the format, so it stays even if the builder's default moves.
const DEFAULT_MAX_RETRY_AFTER: Duration = Duration::from_secs(60 * 60);

impl<'de> Deserialize<'de> for PoolConfig {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let table = PoolTable::<String>::deserialize(deserializer)?;
        let of_keys = names([
            ("per_key", table.per_key.is_some()),
            ("max_keys", table.max_keys.is_some()),
            ("keys", table.keys.is_some()),
        ]);
        match of_keys.first() {
            Some(field) => Err(format!(
                "`{field}` is for a pool with keys, and this has none"
            )),
            None => Self::check(table),
        }
        .map_err(Error::custom)
    }
}

impl PoolConfig {
    pub(super) fn check<K>(table: PoolTable<K>) -> Result<Self, String> {
        let limit = table.limit.read("limit", number)?;
        drop(at("limit", Pool::try_builder(limit))?);
        let adaptive = table.adaptive.map(|table| table.check(None));
        let adaptive = at("adaptive", adaptive.transpose())?;
        if let Some(rule) = adaptive {
            at("limit", rule.check_start(limit))?;
        }
        let mut meters = BTreeMap::new();
        for (name, quota) in table.meters.into_iter().flat_map(|named| named.0) {
            let quota = quota.read(&format!("meters.{name}"), Quota::from_str)?;
            meters.insert(name, quota);
        }
        let count = bounds::try_check("a pool's number of meters", meters.len(), 0, MAX_METERS);
        at("meters", count)?;
        let budget = table.retry_budget.map(BudgetTable::check);
        Ok(Self {
            limit,
            max_queued: optional(&table.max_queued, "max_queued", or_none(number))?.flatten(),
            shares: at("shares", table.shares.map(SharesTable::check).transpose())?,
            rate: optional(&table.rate, "rate", or_none(Quota::from_str))?.flatten(),
            meters,
            adaptive,
            retry_budget: at("retry_budget", budget.transpose())?,
            max_retry_after: optional(&table.max_retry_after, "max_retry_after", duration)?
                .unwrap_or(DEFAULT_MAX_RETRY_AFTER),
            latency: optional(&table.latency, "latency", flag)?.unwrap_or(false),
        })
    }

    /// Makes the pool. A meter in the file is the [`Meter`] of the same name.
    ///
    /// ```
    /// use permit_pool::{Meter, PoolConfig, clock::ManualClock};
    ///
    /// let config: PoolConfig = toml::from_str("limit = 8\nmeters.tokens = '900/min, burst 90'")?;
    /// let pool = config.build(ManualClock::new());
    /// assert_eq!(pool.meter_available(Meter::new("tokens")), Ok(90));
    /// # Ok::<(), toml::de::Error>(())
    /// ```
    pub fn build<C: Timer>(&self, clock: C) -> Pool<C> {
        let mut builder = self.builder().clock(clock);
        if let Some(quota) = self.rate {
            builder = builder.rate(quota);
        }
        for (name, &quota) in &self.meters {
            builder = builder.meter(meter_named(name), quota);
        }
        if let Some(adaptive) = self.adaptive {
            builder = builder.adaptive(adaptive);
        }
        if let Some(budget) = self.retry_budget {
            builder = builder.retry_budget(budget);
        }
        if self.latency {
            builder = builder.latency();
        }
        builder.max_retry_after(self.max_retry_after).build()
    }

    /// Makes a pool that has no clock.
    ///
    /// ```
    /// let config: permit_pool::PoolConfig = toml::from_str("limit = 8\nmax_queued = 100")?;
    /// assert_eq!(config.build_without_clock()?.limit(), 8);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If anything is set besides `limit`, `max_queued` and `shares`.
    pub fn build_without_clock(&self) -> Result<Pool, ConfigError> {
        self.check_needs_no_clock()?;
        Ok(self.builder().build())
    }

    fn builder(&self) -> PoolBuilder {
        let builder = Pool::builder(self.limit).max_queued(self.max_queued.unwrap_or(usize::MAX));
        match self.shares {
            Some([high, normal, low]) => builder.shares(high, normal, low),
            None => builder,
        }
    }

    fn check_needs_no_clock(&self) -> Result<(), ConfigError> {
        let fields = names([
            ("rate", self.rate.is_some()),
            ("meters", !self.meters.is_empty()),
            ("adaptive", self.adaptive.is_some()),
            ("retry_budget", self.retry_budget.is_some()),
            (
                "max_retry_after",
                self.max_retry_after != DEFAULT_MAX_RETRY_AFTER,
            ),
            ("latency", self.latency),
        ]);
        ConfigError::check(Cause::NoClock, fields)
    }

    /// Changes `pool`, which was built from these settings, to `next`, and then holds `next` itself.
    ///
    /// The limit, the rate and each meter's quota can change, as with [`Pool::set_limit`],
    /// [`Pool::set_rate`] and [`Pool::set_meter`]. An adaptive pool keeps the limit that it has found,
    /// unless `limit` itself was edited.
    ///
    /// Queued jobs are under the new settings too. Buckets keep their tokens, debts and resets, so
    /// nobody gets a fresh burst. A [fixed window](crate::Quota::fixed_window) keeps what it has spent.
    /// What the file sets replaces what the program has set since.
    ///
    /// The changes are made one after another, and a job that starts meanwhile can see some of them. A
    /// limit falls before the others, and rises after them.
    ///
    /// ```
    /// use permit_pool::{PoolConfig, clock::ManualClock};
    ///
    /// let mut config: PoolConfig = toml::from_str("limit = 8")?;
    /// let pool = config.build(ManualClock::new());
    /// config.reload(&pool, toml::from_str("limit = 16")?)?;
    ///
    /// let error = config.reload(&pool, toml::from_str("limit = 32\nlatency = true")?).unwrap_err();
    /// assert!(error.fields().eq(["latency"]));
    /// assert_eq!(pool.limit(), 16);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If `next` removes the rate, adds or removes a meter, or differs in `max_queued`, `shares`,
    /// `adaptive`, `retry_budget`, `max_retry_after` or `latency`; or if it needs a clock that the
    /// pool lacks. The error names the fields, and neither the pool nor these settings have changed.
    pub fn reload<C: PoolClock>(&mut self, pool: &Pool<C>, next: Self) -> Result<(), ConfigError> {
        if pool.conditions().is_none() {
            next.check_needs_no_clock()?;
        }
        ConfigError::check(Cause::Fixed, self.fixed_changes(pool, &next))?;
        self.change(pool, next, || {});
        Ok(())
    }

    /// The fields in which `pool` cannot follow `next`.
    pub(super) fn fixed_changes<C: PoolClock>(&self, pool: &Pool<C>, next: &Self) -> Vec<String> {
        let conditions = pool.conditions();
        let mut fields = names([
            ("max_queued", self.max_queued != next.max_queued),
            ("shares", self.shares != next.shares),
            ("rate", self.rate.is_some() && next.rate.is_none()),
            ("adaptive", self.adaptive != next.adaptive),
            ("retry_budget", self.retry_budget != next.retry_budget),
            (
                "max_retry_after",
                self.max_retry_after != next.max_retry_after,
            ),
            ("latency", self.latency != next.latency),
        ]);
        for name in BTreeSet::from_iter(self.meters.keys().chain(next.meters.keys())) {
            let stays = self.meters.contains_key(name)
                && next.meters.contains_key(name)
                && conditions.is_some_and(|all| all.meters.find(meter_named(name)).is_ok());
            if !stays {
                fields.push(format!("meters.{name}"));
            }
        }
        fields
    }

    /// A limit falls first and rises last, so that new slots never go out under the old quotas.
    pub(super) fn change<C: PoolClock>(
        &mut self,
        pool: &Pool<C>,
        next: Self,
        change_keys: impl FnOnce(),
    ) {
        let sets_limit = next.adaptive.is_none() || next.limit != self.limit;
        if sets_limit && next.limit < pool.limit() {
            pool.set_limit(next.limit);
        }
        if let Some(all) = pool.conditions() {
            let now = pool.now();
            let rate = all.rate.get().map(|tokens| tokens.quota());
            if let Some(quota) = next.rate.filter(|&quota| rate != Some(quota)) {
                all.rate.set(quota, now);
            }
            for (name, &quota) in &next.meters {
                match all.meters.find(meter_named(name)) {
                    Ok((_, own)) if own.tokens.quota() != quota => own.tokens.set_quota(quota, now),
                    _ => {}
                }
            }
            pool.recheck();
        }
        change_keys();
        if sets_limit {
            pool.set_limit(next.limit);
        }
        *self = next;
    }
}

/// The names that are paired with `true`.
fn names<const N: usize>(fields: [(&str, bool); N]) -> Vec<String> {
    let chosen = fields.into_iter().filter(|&(_, is_chosen)| is_chosen);
    chosen.map(|(name, _)| name.into()).collect()
}

/// A meter's name is `'static`, so each distinct name is leaked, once. They come from the program's own files.
pub(super) fn meter_named(name: &str) -> Meter {
    static NAMES: Mutex<BTreeSet<&'static str>> = Mutex::new(BTreeSet::new());
    let mut names = NAMES.lock().unwrap_or_else(PoisonError::into_inner);
    let name = names
        .get(name)
        .copied()
        .unwrap_or_else(|| String::from(name).leak());
    names.insert(name);
    Meter::new(name)
}
