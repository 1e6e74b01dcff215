//! What the HTTP layers allowed and refused, as Prometheus metrics.

use alloc::{collections::BTreeMap, string::String, sync::Arc, vec::Vec};
use core::{array, fmt};

use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, NoLabelSet},
    metrics::MetricType,
};

use super::{options::LayerCounts, reason::REASONS};
use crate::sync::{Mutex, Ordering::Relaxed, Total};

/// A collector for prometheus-client, which counts the requests of each layer that is given it with
/// `metrics`. Use one for all of a registry's layers. Clones are the same collector.
///
/// The label `layer` is the name that you gave, and `reason` is a
/// [rejection's](super::Rejection::reason). Nothing from a request is ever a label. Each name begins
/// with `permit_pool_requests_`:
///
/// | counter | requests that |
/// |---|---|
/// | `allowed_total`, `skipped_total` | were within the limit; passed untouched |
/// | `refused_total` | the layer answered itself, by `reason`. One that timed out was allowed first |
/// | `would_refuse_total` | passed only because of a dry run, by `reason` |
///
/// ```
/// use permit_pool::{Pool, tower::{HttpLayer, LayerCollector}};
/// use prometheus_client::{encoding::prometheus_text, registry::Registry};
///
/// let layers = LayerCollector::new();
/// let layer = HttpLayer::new(Pool::new(8).shared()).metrics(&layers, "api");
/// let mut registry = Registry::default();
/// registry.register_collector(Box::new(layers));
///
/// let mut page = String::new();
/// prometheus_text::encode(&mut page, &registry)?;
/// assert!(page.contains("permit_pool_requests_refused_total{layer=\"api\",reason=\"pool_full\"} 0\n"));
/// # Ok::<(), std::fmt::Error>(())
/// ```
#[derive(Clone)]
pub struct LayerCollector(Arc<Mutex<BTreeMap<String, Arc<LayerCounts>>>>);

impl LayerCollector {
    /// Makes a collector with no layers.
    pub fn new() -> Self {
        Self(Arc::new(Mutex::new(BTreeMap::new())))
    }

    /// Layers of one name count together.
    pub(super) fn counts(&self, name: String) -> Arc<LayerCounts> {
        let new = || {
            Arc::new(LayerCounts {
                allowed: Total::new(),
                skipped: Total::new(),
                refused: array::from_fn(|_| Total::new()),
                would_refuse: array::from_fn(|_| Total::new()),
            })
        };
        self.0.lock().entry(name).or_insert_with(new).clone()
    }
}

impl Default for LayerCollector {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for LayerCollector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = Vec::from_iter(self.0.lock().keys().cloned());
        f.debug_tuple("LayerCollector").field(&names).finish()
    }
}

/// A name, its help, and its one total or its total for each reason.
type LayerMetric = (&'static str, &'static str, fn(&LayerCounts) -> &[Total]);

#[rustfmt::skip]
const METRICS: [LayerMetric; 4] = [
    ("permit_pool_requests_allowed", "Requests that were within the limit.", |it| array::from_ref(&it.allowed)),
    ("permit_pool_requests_skipped", "Requests that passed untouched.", |it| array::from_ref(&it.skipped)),
    ("permit_pool_requests_refused", "Requests that the layer answered itself.", |it| &it.refused),
    ("permit_pool_requests_would_refuse", "Requests that passed only because of a dry run.", |it| &it.would_refuse),
];

impl Collector for LayerCollector {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let layers = self.0.lock().clone();
        for (name, help, totals) in METRICS.into_iter().filter(|_| !layers.is_empty()) {
            let mut metric = encoder.encode_descriptor(name, help, None, MetricType::Counter)?;
            for (layer, counts) in &layers {
                let totals = totals(counts);
                for (total, (reason, _)) in totals.iter().zip(REASONS) {
                    let labels = [("layer", layer.as_str()), ("reason", reason)];
                    let labels = &labels[..if totals.len() > 1 { 2 } else { 1 }];
                    let mut series = metric.encode_family(&labels)?;
                    series.encode_counter::<NoLabelSet, _, u64>(&total.get(Relaxed), None)?;
                }
            }
        }
        Ok(())
    }
}
