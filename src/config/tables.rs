//! The tables of a file, as they are written. Their fields' names are the format.

use core::{fmt, hash::Hash, str::FromStr};
use std::{
    collections::BTreeMap,
    format,
    string::{String, ToString},
};

use serde::{Deserialize, Deserializer, de::Error};

use super::{
    pool::meter_named,
    scalar::{Scalar, optional},
    values::{Format, Named, at, duration, flag, number, or_none},
};
use crate::{Adaptive, Backoff, PerKey, Quota, Retry, RetryBudget, policy::Shares};

/// One table serves pools with keys and without, because serde cannot refuse unknown fields in a
/// table that it flattens into another.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table of a pool's settings")]
#[serde(bound = "K: Deserialize<'de> + Hash + Eq + fmt::Debug")]
pub(super) struct PoolTable<K> {
    #[serde(default, rename = "format")]
    _format: Format,
    pub(super) limit: Scalar,
    pub(super) max_queued: Option<Scalar>,
    pub(super) shares: Option<SharesTable>,
    pub(super) rate: Option<Scalar>,
    pub(super) meters: Option<Named<String, Scalar>>,
    pub(super) adaptive: Option<AdaptiveTable>,
    pub(super) retry_budget: Option<BudgetTable>,
    pub(super) max_retry_after: Option<Scalar>,
    pub(super) latency: Option<Scalar>,
    pub(super) per_key: Option<KeyEntry>,
    pub(super) max_keys: Option<Scalar>,
    pub(super) keys: Option<Named<K, KeyEntry>>,
}

#[derive(Deserialize)]
#[serde(
    deny_unknown_fields,
    expecting = "a table with `high`, `normal` and `low`"
)]
pub(super) struct SharesTable {
    high: Scalar,
    normal: Scalar,
    low: Scalar,
}

impl SharesTable {
    pub(super) fn check(self) -> Result<[u16; 3], String> {
        let high = self.high.read("high", number)?;
        let normal = self.normal.read("normal", number)?;
        let low = self.low.read("low", number)?;
        Shares::new(high, normal, low).map_err(|error| error.to_string())?;
        Ok([high, normal, low])
    }
}

#[derive(Clone, Deserialize)]
#[serde(
    deny_unknown_fields,
    expecting = "a table with `rule`, `floor` and `ceiling`"
)]
pub(super) struct AdaptiveTable {
    #[serde(deserialize_with = "rule_name")]
    rule: Scalar,
    floor: Scalar,
    ceiling: Scalar,
}

const RULES: &str = r#"it must be "aimd" or "gradient""#;

fn rule_name<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Scalar, D::Error> {
    Scalar::of_variant(deserializer, "Rule", &["aimd", "gradient"])
        .map_err(|error| Error::custom(format!("`adaptive`: `rule`: {RULES}: {error}")))
}

impl AdaptiveTable {
    /// `own_ceiling` replaces the table's, and lowers the floor if it is below that.
    pub(super) fn check(&self, own_ceiling: Option<usize>) -> Result<Adaptive, String> {
        let is_aimd = |text: &str| match text.to_ascii_lowercase().as_str() {
            "aimd" => Ok(true),
            "gradient" => Ok(false),
            _ => Err(format!("{RULES}, but is {text:?}")),
        };
        let is_aimd = self.rule.read("rule", is_aimd)?;
        let floor: usize = self.floor.read("floor", number)?;
        let ceiling = self.ceiling.read("ceiling", number)?;
        let limits = own_ceiling.map_or(floor..=ceiling, |own| floor.min(own)..=own);
        let rule = match is_aimd {
            true => Adaptive::try_aimd(limits),
            false => Adaptive::try_gradient(limits),
        };
        rule.map_err(|error| error.to_string())
    }
}

#[derive(Deserialize)]
#[serde(
    deny_unknown_fields,
    expecting = "a table with `percent` and `reserve`"
)]
pub(super) struct BudgetTable {
    percent: Scalar,
    reserve: Scalar,
}

impl BudgetTable {
    pub(super) fn check(self) -> Result<RetryBudget, String> {
        let percent = self.percent.read("percent", number)?;
        let reserve = self.reserve.read("reserve", number)?;
        RetryBudget::try_new(percent, reserve).map_err(|error| error.to_string())
    }
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table of a key's settings")]
pub(super) struct KeyEntry {
    #[serde(default, rename = "format")]
    _format: Format,
    limit: Option<Scalar>,
    rate: Option<Scalar>,
    meters: Option<Named<String, Scalar>>,
    adaptive: Option<AdaptiveTable>,
    max_queued: Option<Scalar>,
    share: Option<Scalar>,
    /// An inherited rule must not undo the limit that the key was given.
    #[serde(skip)]
    limit_is_ceiling: bool,
}

impl KeyEntry {
    /// Takes from `defaults` what this table does not state.
    pub(super) fn or(self, defaults: Self) -> Self {
        let meters = defaults.meters.into_iter().chain(self.meters);
        Self {
            meters: Some(Named(meters.flat_map(|named| named.0).collect())),
            limit_is_ceiling: self.adaptive.is_none() && self.limit.is_some(),
            adaptive: self.adaptive.or(defaults.adaptive),
            _format: Format,
            limit: self.limit.or(defaults.limit),
            rate: self.rate.or(defaults.rate),
            max_queued: self.max_queued.or(defaults.max_queued),
            share: self.share.or(defaults.share),
        }
    }

    pub(super) fn check(&self) -> Result<PerKey, String> {
        let limit = optional(&self.limit, "limit", number)?.ok_or("missing field `limit`")?;
        let mut key = at("limit", PerKey::try_new(limit))?;
        if let Some(quota) = optional(&self.rate, "rate", or_none(Quota::from_str))?.flatten() {
            key = key.rate(quota);
        }
        let meters = self.meters.iter().flat_map(|named| &named.0);
        for (name, quota) in BTreeMap::from_iter(meters) {
            let field = format!("meters.{name}");
            if let Some(quota) = quota.read(&field, or_none(Quota::from_str))? {
                key = at(&field, key.try_meter(meter_named(name), quota))?;
            }
        }
        if let Some(table) = &self.adaptive {
            let rule = at(
                "adaptive",
                table.check(self.limit_is_ceiling.then_some(limit)),
            )?;
            key = at("limit", key.try_adaptive(rule))?;
        }
        if let Some(max) = optional(&self.max_queued, "max_queued", or_none(number))?.flatten() {
            key = key.max_queued(max);
        }
        if let Some(share) = optional(&self.share, "share", number)? {
            key = at("share", key.try_share(share))?;
        }
        Ok(key)
    }
}

/// From a table with `limit`, and any of `rate`, `meters`, `adaptive`, `max_queued` and `share`.
///
/// ```
/// use permit_pool::{PerKey, Quota};
///
/// let polite: PerKey = toml::from_str("limit = 2\nrate = '5/s'")?;
/// assert_eq!(polite, PerKey::new(2).rate(Quota::per_second(5)));
/// # Ok::<(), toml::de::Error>(())
/// ```
impl<'de> Deserialize<'de> for PerKey {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let table = KeyEntry::deserialize(deserializer)?;
        table.check().map_err(Error::custom)
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table of a retry's settings")]
struct RetryTable {
    #[serde(default, rename = "format")]
    _format: Format,
    backoff: Scalar,
    max_backoff: Option<Scalar>,
    jitter: Option<Scalar>,
    seed: Option<Scalar>,
    attempts: Option<Scalar>,
    time_limit: Option<Scalar>,
    after_timeout: Option<Scalar>,
}

impl RetryTable {
    fn backoff(&self) -> Result<Backoff, String> {
        let base = self.backoff.read("backoff", duration)?;
        let mut backoff = Backoff::exponential(base);
        if let Some(cap) = optional(&self.max_backoff, "max_backoff", duration)? {
            if cap < base {
                return Err(format!(
                    "`max_backoff` must be at least `backoff`, which is {base:?}, but is {cap:?}"
                ));
            }
            backoff = backoff.max(cap);
        }
        if let Some(jitter) = optional(&self.jitter, "jitter", flag)? {
            backoff = backoff.jitter(jitter);
        }
        let seed = optional(&self.seed, "seed", number)?;
        Ok(seed.map_or(backoff, |seed| backoff.seed(seed)))
    }

    fn check(self) -> Result<Retry, String> {
        let mut retry = Retry::new(self.backoff()?);
        if let Some(attempts) = optional(&self.attempts, "attempts", number)? {
            retry = at("attempts", retry.try_attempts(attempts))?;
        }
        if let Some(limit) = optional(&self.time_limit, "time_limit", duration)? {
            retry = retry.time_limit(limit);
        }
        if let Some(repeats) = optional(&self.after_timeout, "after_timeout", flag)? {
            retry = retry.after_timeout(repeats);
        }
        Ok(retry)
    }
}

/// From a table of these fields, whose values are written as in a
/// [`PoolConfig`](crate::PoolConfig#values). Follow it with [`when`](Retry::when) to choose the errors.
///
/// | field | example | if absent |
/// |---|---|---|
/// | `backoff` | `"100ms"`, the first delay, which doubles | required |
/// | `max_backoff` | `"5s"`, at least `backoff` | a minute, or `backoff` if that is longer |
/// | `jitter` | `false` | `true` |
/// | `seed` | `7` | different in each run |
/// | `attempts` | `5` | 3 |
/// | `time_limit` | `"1min 30s"` | none |
/// | `after_timeout` | `false` | `true` |
///
/// A retry belongs to a job and not to a pool, so a new one takes effect for the jobs that you pass it
/// to.
///
/// ```
/// use permit_pool::{Retry, Verdict};
///
/// let retry: Retry = toml::from_str("backoff = '50ms'\nattempts = 5")?;
/// let retry = retry.when(|status: &u16| if *status < 500 { Verdict::Stop } else { Verdict::Backoff });
/// # Ok::<(), toml::de::Error>(())
/// ```
impl<'de> Deserialize<'de> for Retry {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let table = RetryTable::deserialize(deserializer)?;
        table.check().map_err(Error::custom)
    }
}
