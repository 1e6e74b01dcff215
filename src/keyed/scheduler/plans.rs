//! A `PerKey` with its quotas worked out, of which keys with equal settings share one.

use core::hash::{BuildHasher, Hash, Hasher};
use std::{hash::RandomState, vec::Vec};

use hashbrown::HashTable;

use super::super::PerKey;
use crate::{
    policy::{Meter, MeterName},
    rate::Gcra,
    sync::Arc,
};

pub(super) struct KeyPlan {
    pub(super) per_key: PerKey,
    /// The rate, if there is one, and then the meters.
    pub(super) quotas: Vec<PlannedQuota>,
}

#[derive(Clone, Copy)]
pub(super) struct PlannedQuota {
    /// `None` is the rate, on which every job costs 1.
    pub(super) meter: Option<(Meter, MeterName)>,
    pub(super) gcra: Gcra,
}

impl PlannedQuota {
    #[inline]
    pub(super) fn meter(&self) -> Option<Meter> {
        self.meter.map(|(meter, _)| meter)
    }
}

impl KeyPlan {
    pub(super) fn of(per_key: PerKey) -> Arc<Self> {
        let quotas = per_key.quotas().map(|(meter, quota)| PlannedQuota {
            meter: meter.map(|meter| (meter, MeterName::of(meter))),
            gcra: Gcra::of(quota),
        });
        let quotas = quotas.collect();
        Arc::new(Self { per_key, quotas })
    }

    /// The bucket's place, among a limit's.
    pub(super) fn position(&self, meter: Option<Meter>) -> Option<usize> {
        self.quotas.iter().position(|own| own.meter() == meter)
    }
}

#[derive(Default)]
pub(super) struct KeyPlans {
    all: HashTable<Arc<KeyPlan>>,
    hasher: RandomState,
    /// How many were in use when that was last looked at.
    in_use: usize,
}

impl KeyPlans {
    pub(super) fn get(&mut self, per_key: &PerKey) -> Arc<KeyPlan> {
        let hash = |per_key: &PerKey| {
            let mut state = self.hasher.build_hasher();
            (per_key.limit, per_key.max_queued, per_key.share).hash(&mut state);
            for (_, quota) in per_key.quotas() {
                (quota.tokens(), quota.period(), quota.burst_size()).hash(&mut state);
            }
            state.finish()
        };
        if self.all.len() > 2 * self.in_use + 16 {
            self.all.retain(|plan| Arc::strong_count(plan) > 1);
            self.all.shrink_to_fit(|plan| hash(&plan.per_key));
            self.in_use = self.all.len();
        }
        let is_equal = |plan: &Arc<KeyPlan>| plan.per_key == *per_key;
        let entry = self
            .all
            .entry(hash(per_key), is_equal, |plan| hash(&plan.per_key));
        entry.or_insert_with(|| KeyPlan::of(*per_key)).get().clone()
    }
}
