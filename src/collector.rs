//! Pools as Prometheus metrics, read at scrape time.

use core::{fmt, time::Duration};
use std::{
    boxed::Box,
    collections::BTreeMap,
    string::{String, ToString},
    vec::Vec,
};

use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, MetricEncoder, NoLabelSet},
    metrics::MetricType,
    registry::Unit,
};

use crate::{
    HistogramSnapshot, KeyStats, Meter, Refusals, Stats,
    pool::PoolHandle,
    sync::{Arc, Mutex},
};

const DEFAULT_BUCKETS_MS: [u64; 16] = [
    1, 2, 5, 10, 25, 50, 100, 250, 500, 1_000, 2_500, 5_000, 10_000, 30_000, 60_000, 300_000,
];

/// A collector for prometheus-client, which reads its pools at each scrape. Their jobs pay nothing.
///
/// Put all of a registry's pools in one collector, since a page may describe each metric only once. The
/// label `pool` tells them apart, and keys are never labels. Clones are the same collector, so keep one
/// to add or remove pools after it is registered.
///
/// ```
/// use permit_pool::{Pool, PoolCollector};
/// use prometheus_client::{encoding::prometheus_text, registry::Registry};
///
/// static UPLOADS: Pool = Pool::new(4);
///
/// let pools = PoolCollector::new();
/// pools.insert("uploads", &UPLOADS);
/// let mut registry = Registry::default();
/// registry.register_collector(Box::new(pools));
///
/// let _slot = UPLOADS.try_reserve()?;
/// let mut page = String::new();
/// prometheus_text::encode(&mut page, &registry)?;
/// assert!(page.contains("permit_pool_jobs_running{pool=\"uploads\"} 1\n"));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # Metrics
///
/// Each name begins with `permit_pool_`:
///
/// | name | type | meaning |
/// |---|---|---|
/// | `limit`, `slots_in_use` | gauge | the most weight that may run, and the weight that is running |
/// | `jobs_running`, `jobs_queued`, `jobs_between_attempts` | gauge | jobs in each state |
/// | `paused`, `closed` | gauge | 1 or 0. A `pause_for` or a server's delay counts as a pause |
/// | `rate_tokens` | gauge | the tokens that the rate holds, for a pool with a rate |
/// | `meter_tokens` | gauge | the tokens that each of the pool's own meters holds, by `meter` |
/// | `upstream_limit`, `upstream_slots_in_use`, `upstream_paused`, `upstream_rate_tokens`, `upstream_meter_tokens` | gauge | the same for each upstream. The label `upstream` is its index, which runs on through a pool's later sets |
/// | `stored_keys` | gauge | the keys in the table, for a `KeyedPool` |
/// | `jobs_completed_total`, `jobs_cancelled_total` | counter | as in `Stats` |
/// | `jobs_refused_total` | counter | by `cause`, which is the name of a field of `Refusals` |
/// | `outcomes_total` | counter | attempts by `outcome`: `success`, `failure` or `overload` |
/// | `retries_total` | counter | attempts other than a job's first |
/// | `bad_reports_total` | counter | reports that named a meter which the pool lacks |
/// | `queued_seconds`, `running_seconds`, `refused_seconds` | histogram | the latency figures, for a pool that keeps them |
///
/// The histograms' sums and counts are exact, and [their buckets](Self::with_buckets) nearly so.
///
/// `promtool check metrics` reads Prometheus's own text format, which `prometheus_text::encode` writes.
/// It does not read OpenMetrics, which `text::encode` writes.
#[derive(Clone)]
pub struct PoolCollector(Arc<Registered>);

struct Registered {
    /// Rising, with no two equal in seconds.
    bounds: Vec<Duration>,
    pools: Mutex<BTreeMap<String, Arc<Reader>>>,
}

type Reader = Box<dyn Fn() -> Snapshot + Send + Sync>;

impl PoolCollector {
    /// Makes a collector with no pools, whose histograms have buckets from 1 ms to 5 minutes.
    pub fn new() -> Self {
        Self::with_buckets(DEFAULT_BUCKETS_MS.map(Duration::from_millis))
    }

    /// Like [`new`](Self::new), with these upper bounds, in any order, and `+Inf`. A time within 7%
    /// of a bound may fall on either side of it.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// let slow = permit_pool::PoolCollector::with_buckets([1, 60, 3_600].map(Duration::from_secs));
    /// ```
    pub fn with_buckets(bounds: impl IntoIterator<Item = Duration>) -> Self {
        let mut bounds = Vec::from_iter(bounds);
        bounds.sort();
        bounds.dedup_by_key(|bound| bound.as_secs_f64());
        let pools = Mutex::new(BTreeMap::new());
        Self(Arc::new(Registered { bounds, pools }))
    }

    /// Reports a `&'static Pool`, a `SharedPool` or a `KeyedPool` under `name`, in place of any pool
    /// that had that name. The collector keeps the pool alive until it is [removed](Self::remove).
    ///
    /// ```
    /// use permit_pool::{Pool, PoolCollector};
    ///
    /// let pool = Pool::new(8).shared();
    /// PoolCollector::new().insert("downloads", pool.clone());
    /// ```
    pub fn insert<P>(&self, name: impl Into<String>, pool: P)
    where
        P: PoolHandle + Send + Sync + 'static,
    {
        let (name, reader): (_, Reader) = (name.into(), Box::new(move || Snapshot::of(&pool)));
        // Dropped after the lock, because a pool's keys and clock are foreign code.
        let _replaced = self.0.pools.lock().insert(name, Arc::new(reader));
    }

    /// Stops reporting the pool of that name, and says whether there was one.
    ///
    /// ```
    /// let pools = permit_pool::PoolCollector::new();
    /// pools.insert("import", permit_pool::Pool::new(8).shared());
    /// assert!(pools.remove("import"));
    /// assert!(!pools.remove("import"));
    /// ```
    pub fn remove(&self, name: &str) -> bool {
        let removed = self.0.pools.lock().remove(name);
        removed.is_some()
    }
}

impl Default for PoolCollector {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for PoolCollector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = Vec::from_iter(self.0.pools.lock().keys().cloned());
        f.debug_struct("PoolCollector")
            .field("pools", &names)
            .finish_non_exhaustive()
    }
}

/// One pool at one scrape.
struct Snapshot {
    stats: Stats,
    is_paused: bool,
    is_closed: bool,
    rate_tokens: Option<u32>,
    meters: Vec<(Meter, u32)>,
    stored_keys: Option<usize>,
    upstreams: Vec<KeyStats>,
    /// In the order of `HISTOGRAMS`.
    histograms: Option<[HistogramSnapshot; 3]>,
}

impl Snapshot {
    fn of<P: PoolHandle>(handle: &P) -> Self {
        let pool = handle.pool();
        let (conditions, now) = (pool.conditions(), pool.now());
        let is_delayed = conditions.is_some_and(|all| !all.delay_left(now).is_zero());
        Self {
            stats: pool.stats(),
            is_paused: pool.is_paused() || is_delayed,
            is_closed: pool.is_closed(),
            rate_tokens: conditions.and_then(|all| Some(all.rate.get()?.available(now))),
            meters: conditions.map_or_else(Vec::new, |all| {
                all.meters
                    .by_name()
                    .map(|(name, own)| (Meter::new(name), own.available(now)))
                    .collect()
            }),
            stored_keys: P::stored_keys_of(handle),
            upstreams: match pool.rules().has_keys() {
                true => pool.read_scheduler(|scheduler, _| scheduler.upstream_stats()),
                false => Vec::new(),
            },
            histograms: pool
                .histograms()
                .map(|all| [all.queued(), all.running(), all.refused()]),
        }
    }
}

/// A name, its help, and how to read it.
type Metric<T, Of = Snapshot> = (&'static str, &'static str, fn(&Of) -> T);

#[rustfmt::skip]
const GAUGES: [Metric<Option<usize>>; 9] = [
    ("permit_pool_limit", "The most weight that may run at once.", |pool| Some(pool.stats.limit)),
    ("permit_pool_slots_in_use", "The weight of the running jobs.", |pool| Some(pool.stats.in_use)),
    ("permit_pool_jobs_running", "Jobs that hold a slot.", |pool| Some(pool.stats.running)),
    ("permit_pool_jobs_queued", "Jobs waiting to start.", |pool| Some(pool.stats.queued)),
    ("permit_pool_jobs_between_attempts", "Jobs waiting out a backoff.", |pool| Some(pool.stats.between_attempts)),
    ("permit_pool_paused", "1 while a pause or a delay holds all jobs back.", |pool| Some(pool.is_paused.into())),
    ("permit_pool_closed", "1 once the pool refuses new jobs.", |pool| Some(pool.is_closed.into())),
    ("permit_pool_rate_tokens", "Whole tokens that the rate holds.", |pool| Some(pool.rate_tokens? as usize)),
    ("permit_pool_stored_keys", "Keys in the table, idle ones included.", |pool| pool.stored_keys),
];

#[rustfmt::skip]
const UPSTREAM_GAUGES: [Metric<Option<usize>, KeyStats>; 4] = [
    ("permit_pool_upstream_limit", "The most weight that an upstream may run at once.", |upstream| Some(upstream.limit)),
    ("permit_pool_upstream_slots_in_use", "The weight of an upstream's running jobs.", |upstream| Some(upstream.in_use)),
    ("permit_pool_upstream_paused", "1 while a delay holds an upstream back.", |upstream| Some(upstream.paused_for.is_some().into())),
    ("permit_pool_upstream_rate_tokens", "Whole tokens that an upstream's rate holds.", |upstream| Some(upstream.tokens? as usize)),
];

/// A gauge's labels after `pool`, and its value.
type Series = (Vec<(&'static str, String)>, usize);

fn by_meter(meters: impl Iterator<Item = (Meter, u32)>) -> impl Iterator<Item = Series> {
    meters.map(|(meter, tokens)| ([("meter", meter.to_string())].into(), tokens as usize))
}

fn by_upstream<I: IntoIterator<Item = Series>>(
    pool: &Snapshot,
    read: impl Fn(&KeyStats) -> I,
) -> Vec<Series> {
    let each = pool
        .upstreams
        .iter()
        .enumerate()
        .flat_map(|(index, upstream)| {
            read(upstream).into_iter().map(move |(mut labels, value)| {
                labels.insert(0, ("upstream", index.to_string()));
                (labels, value)
            })
        });
    each.collect()
}

#[rustfmt::skip]
const COUNTERS: [Metric<u64>; 4] = [
    ("permit_pool_jobs_completed", "Jobs that ran to their end.", |pool| pool.stats.completed),
    ("permit_pool_jobs_cancelled", "Jobs that were dropped or cancelled, panicked or ran too long.", |pool| pool.stats.cancelled),
    ("permit_pool_retries", "Attempts other than a job's first.", |pool| pool.stats.retries),
    ("permit_pool_bad_reports", "Reports that named a meter which the pool does not have.", |pool| pool.stats.bad_reports),
];

#[rustfmt::skip]
const HISTOGRAMS: [(&str, &str); 3] = [
    ("permit_pool_queued", "How long attempts waited before they started."),
    ("permit_pool_running", "How long attempts held their slots."),
    ("permit_pool_refused", "How long jobs waited before they were refused."),
];

fn by_cause(pool: &Snapshot) -> [(&'static str, u64); 7] {
    // Without `..`, so that a new cause does not compile until it is exported.
    let Refusals {
        closed,
        queue_full,
        too_heavy,
        cleared,
        queue_timeout,
        too_costly,
        too_many_keys,
    } = pool.stats.refusals;
    [
        ("closed", closed),
        ("queue_full", queue_full),
        ("too_heavy", too_heavy),
        ("cleared", cleared),
        ("queue_timeout", queue_timeout),
        ("too_costly", too_costly),
        ("too_many_keys", too_many_keys),
    ]
}

fn by_outcome(pool: &Snapshot) -> [(&'static str, u64); 3] {
    [
        ("success", pool.stats.succeeded),
        ("failure", pool.stats.failed),
        ("overload", pool.stats.overloaded),
    ]
}

impl Collector for PoolCollector {
    fn encode(&self, encoder: DescriptorEncoder<'_>) -> fmt::Result {
        // A copy, so that no clock is read under the lock.
        let pools = self.0.pools.lock().clone();
        let pools = pools
            .into_iter()
            .map(|(name, read)| (name, read()))
            .collect();
        let mut scrape = Scrape { encoder, pools };

        let bare = |value: Option<usize>| value.map(|value| (Vec::new(), value));
        for (name, help, read) in GAUGES {
            scrape.gauges((name, help), |pool| Vec::from_iter(bare(read(pool))))?;
        }
        let tokens = (
            "permit_pool_meter_tokens",
            "Whole tokens that a meter holds.",
        );
        scrape.gauges(tokens, |pool| {
            by_meter(pool.meters.iter().copied()).collect()
        })?;
        for (name, help, read) in UPSTREAM_GAUGES {
            scrape.gauges((name, help), |pool| {
                by_upstream(pool, |upstream| bare(read(upstream)))
            })?;
        }
        let tokens = (
            "permit_pool_upstream_meter_tokens",
            "Whole tokens that an upstream's meter holds.",
        );
        scrape.gauges(tokens, |pool| {
            by_upstream(pool, |upstream| by_meter(upstream.meters()))
        })?;
        for (name, help, read) in COUNTERS {
            let read = |pool: &Snapshot| Some(read(pool));
            scrape.family(
                (name, help),
                MetricType::Counter,
                read,
                |metric, pool, total| encode_total(metric, &[pool], total),
            )?;
        }
        let refused = ("permit_pool_jobs_refused", "Jobs that were turned away.");
        scrape.counters_by("cause", refused, by_cause)?;
        let outcomes = ("permit_pool_outcomes", "Attempts that had an outcome.");
        scrape.counters_by("outcome", outcomes, by_outcome)?;
        for (index, about) in HISTOGRAMS.into_iter().enumerate() {
            let read = |pool: &Snapshot| Some(pool.histograms.as_ref()?[index].clone());
            scrape.family(about, MetricType::Histogram, read, |metric, pool, times| {
                encode_histogram(&mut metric.encode_family(&[pool])?, &times, &self.0.bounds)
            })?;
        }
        Ok(())
    }
}

type LabelPair<'a> = (&'static str, &'a str);

struct Scrape<'a> {
    encoder: DescriptorEncoder<'a>,
    pools: Vec<(String, Snapshot)>,
}

impl Scrape<'_> {
    /// Describes a metric once, and then encodes each pool that has it. One that none has is left out.
    fn family<T>(
        &mut self,
        (name, help): (&str, &str),
        kind: MetricType,
        read: impl Fn(&Snapshot) -> Option<T>,
        encode: impl Fn(&mut MetricEncoder<'_>, LabelPair<'_>, T) -> fmt::Result,
    ) -> fmt::Result {
        let pools = self.pools.iter();
        let mut values = pools
            .filter_map(|(name, pool)| Some((name, read(pool)?)))
            .peekable();
        if values.peek().is_none() {
            return Ok(());
        }
        let unit = (kind == MetricType::Histogram).then_some(&Unit::Seconds);
        let mut metric = self.encoder.encode_descriptor(name, help, unit, kind)?;
        values.try_for_each(|(pool, value)| encode(&mut metric, ("pool", pool), value))
    }

    fn gauges(
        &mut self,
        about: (&str, &str),
        read: impl Fn(&Snapshot) -> Vec<Series>,
    ) -> fmt::Result {
        let read = |pool: &Snapshot| Some(read(pool)).filter(|series| !series.is_empty());
        self.family(about, MetricType::Gauge, read, |metric, pool, series| {
            series.iter().try_for_each(|(labels, value)| {
                let labels = labels.iter().map(|(name, value)| (*name, value.as_str()));
                let labels = Vec::from_iter([pool].into_iter().chain(labels));
                (metric.encode_family(&labels)?)
                    .encode_gauge(&i64::try_from(*value).unwrap_or(i64::MAX))
            })
        })
    }

    fn counters_by<const N: usize>(
        &mut self,
        label: &'static str,
        about: (&str, &str),
        read: fn(&Snapshot) -> [(&'static str, u64); N],
    ) -> fmt::Result {
        let read = |pool: &Snapshot| Some(read(pool));
        self.family(about, MetricType::Counter, read, |metric, pool, totals| {
            let encode = |(value, total)| encode_total(metric, &[pool, (label, value)], total);
            totals.into_iter().try_for_each(encode)
        })
    }
}

fn encode_total(
    metric: &mut MetricEncoder<'_>,
    labels: &[LabelPair<'_>],
    total: u64,
) -> fmt::Result {
    let mut series = metric.encode_family(&labels)?;
    series.encode_counter::<NoLabelSet, _, u64>(&total, None)
}

fn encode_histogram(
    series: &mut MetricEncoder<'_>,
    times: &HistogramSnapshot,
    bounds: &[Duration],
) -> fmt::Result {
    let cumulative = bounds
        .iter()
        .map(|&bound| (bound.as_secs_f64(), times.count_at_most(bound)))
        .chain([(f64::INFINITY, times.count())]);
    // The encoder wants each bucket's own count.
    let mut below = 0;
    let own = |(bound, count)| (bound, count - core::mem::replace(&mut below, count));
    let buckets: Vec<(f64, u64)> = cumulative.map(own).collect();
    series.encode_histogram::<NoLabelSet>(times.sum().as_secs_f64(), times.count(), &buckets, None)
}
