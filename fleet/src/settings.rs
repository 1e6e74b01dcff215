//! What a fleet's members must agree on. The server stores it as sent, and compares the bytes.

use std::{fmt, time::Duration};

use permit_pool::Quota;
use serde::{Deserialize, Serialize};

use crate::{FleetError, error::check_range, gcra::Gcra, names::check_name};

pub(crate) const MAX_METERS: usize = 4;

/// The meters and the rate.
pub(crate) const MAX_BUCKETS: usize = MAX_METERS + 1;

/// Stands for no limit. The sum of many such still fits a double.
const UNLIMITED: u64 = 1 << 40;

/// The overdraft, a token's life, and a round trip of 40 ms.
const SLACK: Duration = Duration::from_millis(125);

const RATE: &str = "rate";
const METER: &str = "meter:";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Settings {
    pub(crate) limit: u64,
    /// Sorted by name, so that the order of a builder's calls does not matter.
    pub(crate) buckets: Vec<Bucket>,
}

/// The rate is in lowest terms, so 60 a minute and 1 a second are the same setting.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Bucket {
    pub(crate) name: String,
    #[serde(flatten)]
    pub(crate) gcra: Gcra,
    starts_empty: bool,
}

impl Bucket {
    /// The meter's name, or `None` for the rate.
    pub(crate) fn meter(&self) -> Option<&str> {
        self.name.strip_prefix(METER)
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            limit: UNLIMITED,
            buckets: Vec::new(),
        }
    }
}

impl Settings {
    pub(crate) fn limit(&self) -> Option<usize> {
        (self.limit != UNLIMITED).then_some(self.limit as usize)
    }

    pub(crate) fn set_limit(&mut self, limit: usize) -> Result<(), FleetError> {
        self.limit = check_range("a fleet's limit", limit as u64, 1, u32::MAX.into())?;
        Ok(())
    }

    /// Sets a meter's quota, or with `None` the rate.
    pub(crate) fn set_quota(
        &mut self,
        meter: Option<&str>,
        quota: Quota,
    ) -> Result<(), FleetError> {
        check_name("a meter's name", meter.unwrap_or_default())?;
        let mut gcra = Gcra::of(quota, SLACK)?;
        if meter.is_none() {
            // Members must send the same bytes, and those of version 0.1 size a rate's ticks for its burst.
            let paced = Gcra::of(quota.burst(quota.burst_size()), SLACK)?;
            gcra = paced.with_max_cost(gcra.max_cost());
        }
        let bucket = Bucket {
            name: meter.map_or(RATE.to_owned(), |meter| [METER, meter].concat()),
            gcra,
            starts_empty: quota.starts_empty(),
        };
        match self
            .buckets
            .binary_search_by(|other| other.name.cmp(&bucket.name))
        {
            Ok(index) => self.buckets[index] = bucket,
            Err(index) => {
                let meters = self
                    .buckets
                    .iter()
                    .chain([&bucket])
                    .filter_map(Bucket::meter);
                check_range(
                    "the number of a fleet's meters",
                    meters.count(),
                    0,
                    MAX_METERS,
                )?;
                self.buckets.insert(index, bucket);
            }
        }
        Ok(())
    }

    pub(crate) fn position(&self, meter: Option<&str>) -> Option<usize> {
        self.buckets
            .iter()
            .position(|bucket| bucket.meter() == meter)
    }
}

impl fmt::Display for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.limit() {
            Some(limit) => write!(f, "a limit of {limit}")?,
            None => f.write_str("no limit")?,
        }
        for bucket in &self.buckets {
            match bucket.meter() {
                Some(meter) => write!(f, " and the meter {meter:?} at")?,
                None => f.write_str(" and a rate of")?,
            }
            let Gcra {
                per_micro,
                per_token,
                burst,
                window,
                ..
            } = bucket.gcra;
            let period = Duration::from_micros(per_token);
            match window.map(Duration::from_micros) {
                Some(window) => write!(f, " {burst} in a fixed window of {window:?}")?,
                None => write!(f, " {per_micro} in {period:?} with a burst of {burst}")?,
            }
            if bucket.starts_empty {
                f.write_str(", starting empty")?;
            }
        }
        Ok(())
    }
}
