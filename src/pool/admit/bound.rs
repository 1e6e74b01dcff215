//! The count of queued jobs, and `max_queued`.
//!
//! The bound is on jobs that would find no slot. While conditions hold jobs back, slots stand idle,
//! and as many queued jobs as would fit in them are outside the bound.

use super::rules::PoolRules;
use crate::{
    pool::{Pool, PoolClock},
    sync::{AtomicU32, AtomicU64, Capability, Ordering::Relaxed, Presence, const_fn},
};

/// What only a pool with a clock needs to count. Relaxed: it guards no data.
pub(crate) struct QueueCounts {
    /// The weight of the queued jobs beyond one each.
    extra_weight: AtomicU64,
    /// A paused pool has no slot for newcomers, so only those who fitted before stay outside.
    fitted_at_pause: AtomicU32,
}

impl QueueCounts {
    const_fn! {
        pub(super) const fn new() -> Self {
            Self {
                extra_weight: AtomicU64::new(0),
                fitted_at_pause: AtomicU32::new(0),
            }
        }
    }
}

impl<T: Presence> PoolRules<T> {
    #[inline]
    fn counts(&self) -> Option<&QueueCounts> {
        Some(&self.conditions.get()?.counts)
    }

    /// The jobs that are in the queue, or hold an offer.
    #[inline]
    pub(crate) fn queued(&self) -> usize {
        self.queued.load(Relaxed) as usize
    }

    #[inline]
    pub(crate) fn give_up_place(&self, weight: u32) {
        self.queued.fetch_sub(1, Relaxed);
        if let Some(counts) = self.counts().filter(|_| weight > 1) {
            counts
                .extra_weight
                .fetch_sub(u64::from(weight) - 1, Relaxed);
        }
    }

    fn queued_weight(&self, queued: u32) -> u64 {
        let extra = self
            .counts()
            .map_or(0, |counts| counts.extra_weight.load(Relaxed));
        extra.saturating_add(queued.into())
    }

    /// How many of the `queued` jobs fit in `idle` slots, if all are of their mean weight.
    fn fitting(&self, queued: u32, idle: u64) -> u32 {
        let mean_weight = self.queued_weight(queued).div_ceil(queued.max(1).into());
        (idle / mean_weight.max(1)).min(queued.into()) as u32
    }
}

impl<C: PoolClock> Pool<C> {
    /// Counts a job into the queue, unless it `is_bounded` and the queue is full.
    #[inline]
    pub(super) fn take_place(&self, weight: u32, is_bounded: bool) -> bool {
        let rules = self.rules();
        let has_room = |queued: u32| {
            !is_bounded
                || queued < rules.max_queued
                || Capability::QueueBound.is_used()
                    && rules.active_conditions().is_some()
                    && self.has_room_by_idle_slots(queued, weight)
        };
        let one_more = |queued| has_room(queued).then(|| queued + 1);
        let has_place = rules
            .queued
            .fetch_update(Relaxed, Relaxed, one_more)
            .is_ok();
        if let Some(counts) = rules.counts().filter(|_| has_place && weight > 1) {
            counts
                .extra_weight
                .fetch_add(u64::from(weight) - 1, Relaxed);
        }
        has_place
    }

    #[cold]
    fn has_room_by_idle_slots(&self, queued: u32, weight: u32) -> bool {
        let (rules, idle) = (self.rules(), self.idle_slots());
        let mut outside = rules.fitting(queued, idle);
        match rules.counts().filter(|_| self.is_paused()) {
            Some(counts) => outside = outside.min(counts.fitted_at_pause.load(Relaxed)),
            None if rules.queued_weight(queued).saturating_add(weight.into()) <= idle => {
                return true;
            }
            None => {}
        }
        queued - outside < rules.max_queued
    }

    /// How many jobs of weight one the bound lets wait.
    #[cfg(feature = "std")]
    pub(super) fn places(&self) -> u64 {
        let rules = self.rules();
        let has_idle_slots = rules.active_conditions().is_some() && !self.is_paused();
        let idle = if has_idle_slots { self.idle_slots() } else { 0 };
        u64::from(rules.max_queued) + idle
    }

    /// To be called before the pool is paused.
    pub(crate) fn note_pause(&self) {
        let rules = self.rules();
        if let Some(counts) = rules.counts().filter(|_| !self.is_paused()) {
            let fitted = rules.fitting(rules.queued.load(Relaxed), self.idle_slots());
            counts.fitted_at_pause.store(fitted, Relaxed);
        }
    }

    pub(super) fn idle_slots(&self) -> u64 {
        let limit = self.limit();
        limit.saturating_sub(self.load(limit).0) as u64
    }
}
