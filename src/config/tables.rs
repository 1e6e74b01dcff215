//! The tables of a file, as they are written. Their fields' names are the format.

use core::{fmt, hash::Hash};
use std::string::String;

use serde::{Deserialize, Deserializer, de::Error};

use super::values::{DurationText, Format, Named, at};
use crate::{Adaptive, Backoff, InvalidSetting, PerKey, Quota, Retry};

/// One table serves pools with keys and without, because serde cannot refuse unknown fields in a
/// table that it flattens into another.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table of a pool's settings")]
#[serde(bound = "K: Deserialize<'de> + Hash + Eq + fmt::Debug")]
pub(super) struct PoolTable<K> {
    #[serde(default, rename = "format")]
    _format: Format,
    pub(super) limit: usize,
    pub(super) max_queued: Option<usize>,
    pub(super) shares: Option<SharesTable>,
    pub(super) rate: Option<Quota>,
    pub(super) meters: Option<Named<String, Quota>>,
    pub(super) adaptive: Option<AdaptiveTable>,
    pub(super) retry_budget: Option<BudgetTable>,
    pub(super) max_retry_after: Option<DurationText>,
    pub(super) latency: Option<bool>,
    pub(super) per_key: Option<KeyTable>,
    pub(super) max_keys: Option<usize>,
    pub(super) keys: Option<Named<K, KeyTable>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(
    deny_unknown_fields,
    expecting = "a table with `high`, `normal` and `low`"
)]
pub(super) struct SharesTable {
    pub(super) high: u16,
    pub(super) normal: u16,
    pub(super) low: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(
    deny_unknown_fields,
    expecting = "a table with `rule`, `floor` and `ceiling`"
)]
pub(super) struct AdaptiveTable {
    rule: Rule,
    floor: usize,
    ceiling: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Rule {
    Aimd,
    Gradient,
}

impl AdaptiveTable {
    pub(super) fn rule(self) -> Result<Adaptive, InvalidSetting> {
        match self.rule {
            Rule::Aimd => Adaptive::try_aimd(self.floor..=self.ceiling),
            Rule::Gradient => Adaptive::try_gradient(self.floor..=self.ceiling),
        }
    }
}

#[derive(Deserialize)]
#[serde(
    deny_unknown_fields,
    expecting = "a table with `percent` and `reserve`"
)]
pub(super) struct BudgetTable {
    pub(super) percent: u32,
    pub(super) reserve: u32,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table of a key's settings")]
pub(super) struct KeyTable {
    #[serde(default, rename = "format")]
    _format: Format,
    limit: usize,
    rate: Option<Quota>,
    max_queued: Option<usize>,
    share: Option<u16>,
}

impl KeyTable {
    pub(super) fn check(self) -> Result<PerKey, String> {
        let mut key = at("limit", PerKey::try_new(self.limit))?;
        if let Some(quota) = self.rate {
            key = key.rate(quota);
        }
        if let Some(max) = self.max_queued {
            key = key.max_queued(max);
        }
        if let Some(share) = self.share {
            key = at("share", key.try_share(share))?;
        }
        Ok(key)
    }
}

/// From a table with `limit`, and any of `rate`, `max_queued` and `share`.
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
        let table = KeyTable::deserialize(deserializer)?;
        table.check().map_err(Error::custom)
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table of a retry's settings")]
struct RetryTable {
    #[serde(default, rename = "format")]
    _format: Format,
    backoff: DurationText,
    max_backoff: Option<DurationText>,
    jitter: Option<bool>,
    seed: Option<u64>,
    attempts: Option<u32>,
    time_limit: Option<DurationText>,
    after_timeout: Option<bool>,
}

impl RetryTable {
    fn backoff(&self) -> Result<Backoff, String> {
        let base = self.backoff.parse("backoff")?;
        let mut backoff = Backoff::exponential(base);
        if let Some(cap) = &self.max_backoff {
            let cap = cap.parse("max_backoff")?;
            if cap < base {
                return Err(std::format!(
                    "`max_backoff` must be at least `backoff`, which is {base:?}, but is {cap:?}"
                ));
            }
            backoff = backoff.max(cap);
        }
        if let Some(jitter) = self.jitter {
            backoff = backoff.jitter(jitter);
        }
        Ok(self.seed.map_or(backoff, |seed| backoff.seed(seed)))
    }

    fn check(self) -> Result<Retry, String> {
        let mut retry = Retry::new(self.backoff()?);
        if let Some(attempts) = self.attempts {
            retry = at("attempts", retry.try_attempts(attempts))?;
        }
        if let Some(limit) = self.time_limit {
            retry = retry.time_limit(limit.parse("time_limit")?);
        }
        if let Some(repeats) = self.after_timeout {
            retry = retry.after_timeout(repeats);
        }
        Ok(retry)
    }
}

/// From a table with `backoff`, and any of `max_backoff`, `jitter`, `seed`, `attempts`, `time_limit`
/// and `after_timeout`. Follow it with [`when`](Retry::when) to choose the errors.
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
