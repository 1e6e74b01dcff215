//! Members as Prometheus metrics, read at scrape time.

use std::{collections::BTreeMap, fmt, sync::Arc};

use parking_lot::Mutex;
use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, NoLabelSet},
    metrics::MetricType::{Counter, Gauge},
};

use super::{Fleet, LinkState, Status};

/// A collector for prometheus-client, which reads its members at each scrape, with no round trip.
///
/// Put all of a registry's members in one collector, since a page may describe each metric only once.
/// The label `fleet` tells them apart. Clones are the same collector. The fleet's figures are those of
/// the member's last call.
///
/// | after `permit_pool_fleet_` | meaning |
/// |---|---|
/// | `link_up` | 1 while the last call was answered and the lease holds |
/// | `leases_lost_total` | leases that ran out |
/// | `on_fallback` | 1 while the member goes by its fallback |
/// | `allowance`, `running` | the slots that the member may fill, and fills |
/// | `limit`, `members`, `held`, `wanted` | the whole fleet's. With `wanted` above `limit`, slots are being rationed |
/// | `tokens` | by `bucket`, which is `rate` or `meter:NAME`. A debt is negative |
/// | `delay_seconds` | what is left of the fleet's delay. The pool's own `permit_pool_paused` is then 1 |
///
/// ```
/// use permit_pool_fleet::{Fleet, FleetCollector};
/// use prometheus_client::{encoding::text, registry::Registry};
///
/// # use permit_pool::{Pool, clock::TokioClock};
/// # let server = test_servers::Server::start();
/// # let (url, pool) = (server.url(), Pool::builder(20).clock(TokioClock::new()).build());
/// # tokio::runtime::Runtime::new().unwrap().block_on(async {
/// let (fleet, driver) = Fleet::builder("search-api", url).limit(100).join(&pool).await?;
/// let fleets = FleetCollector::new();
/// fleets.insert("search-api", fleet);
/// let mut registry = Registry::default();
/// registry.register_collector(Box::new(fleets.clone()));
///
/// let mut page = String::new();
/// text::encode(&mut page, &registry)?;
/// assert!(page.contains("permit_pool_fleet_link_up{fleet=\"search-api\"} 1"));
/// assert!(fleets.remove("search-api"));
/// # anyhow::Ok(()) }).unwrap();
/// ```
#[derive(Clone, Debug, Default)]
pub struct FleetCollector(Arc<Mutex<BTreeMap<String, Fleet>>>);

impl FleetCollector {
    /// Makes a collector with no members.
    pub fn new() -> Self {
        Self::default()
    }

    /// Reports a member under `name`, in place of any that had that name.
    pub fn insert(&self, name: impl Into<String>, fleet: Fleet) {
        let name = name.into();
        self.0.lock().insert(name, fleet);
    }

    /// Stops reporting the member of that name, and says whether there was one.
    pub fn remove(&self, name: &str) -> bool {
        self.0.lock().remove(name).is_some()
    }
}

/// A name, its help, and how to read it.
type Metric = (&'static str, &'static str, fn(&Status) -> Option<f64>);

#[rustfmt::skip]
const GAUGES: [Metric; 9] = [
    ("permit_pool_fleet_link_up", "1 while the last call was answered and the lease holds.", |it| Some(matches!(it.link, LinkState::Up { .. }).into())),
    ("permit_pool_fleet_on_fallback", "1 while this member goes by its fallback.", |it| Some(it.is_on_fallback.into())),
    ("permit_pool_fleet_allowance", "The slots that this member may fill.", |it| Some(it.allowance as f64)),
    ("permit_pool_fleet_running", "The slots that this member's jobs fill.", |it| Some(it.running as f64)),
    ("permit_pool_fleet_limit", "The fleet's limit.", |it| Some(it.limit? as f64)),
    ("permit_pool_fleet_members", "The members that have a lease.", |it| Some(it.members as f64)),
    ("permit_pool_fleet_held", "The slots that all members hold.", |it| Some(it.held as f64)),
    ("permit_pool_fleet_wanted", "The slots that all members ask for.", |it| Some(it.wanted as f64)),
    ("permit_pool_fleet_delay_seconds", "What is left of the fleet's delay.", |it| Some(it.paused_for.unwrap_or_default().as_secs_f64())),
];

impl Collector for FleetCollector {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let fleets = self.0.lock().clone();
        let statuses = Vec::from_iter(fleets.iter().map(|(name, it)| (name.as_str(), it.status())));
        for (metric, help, read) in GAUGES {
            let mut metric = encoder.encode_descriptor(metric, help, None, Gauge)?;
            for (name, value) in statuses
                .iter()
                .filter_map(|(name, it)| Some((*name, read(it)?)))
            {
                metric
                    .encode_family(&[("fleet", name)])?
                    .encode_gauge(&value)?;
            }
        }

        let (metric, help) = ("permit_pool_fleet_leases_lost", "Leases that ran out.");
        let mut metric = encoder.encode_descriptor(metric, help, None, Counter)?;
        for (name, status) in &statuses {
            let labels = [("fleet", *name)];
            let mut series = metric.encode_family(&labels)?;
            series.encode_counter::<NoLabelSet, _, u64>(&status.leases_lost, None)?;
        }

        let help = "The tokens in a bucket at this member's last call. A debt is negative.";
        let mut metric =
            encoder.encode_descriptor("permit_pool_fleet_tokens", help, None, Gauge)?;
        for (name, fleet) in &fleets {
            let buckets = fleet.shared.read(|state, _| {
                let buckets = state.member.settings().buckets.iter().enumerate();
                let read = |index| state.member.available(index);
                Vec::from_iter(buckets.map(|(index, it)| (it.name.clone(), read(index))))
            });
            for (bucket, tokens) in buckets {
                let labels = [("fleet", name.as_str()), ("bucket", &bucket)];
                metric.encode_family(&labels)?.encode_gauge(&tokens)?;
            }
        }
        Ok(())
    }
}
