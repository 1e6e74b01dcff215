//! Saving and restoring a key's limit.
//!
//! A tenant's plan comes with its next job, and until then its key has the default settings, whose
//! buckets may be too small for what it has spent. So the key keeps what was restored until its first
//! start, and takes it in again whenever its settings change.

use core::time::Duration;
use std::vec::Vec;

use super::{KeyId, PoolLimit, Scheduler};
use crate::rate::{SavedPool, Span};

pub(super) struct Restored {
    /// Only the buckets. The limit has the delay, and may lift it.
    saved: SavedPool,
    /// As of `at`.
    span: Span,
    at: Duration,
}

impl Restored {
    fn span_at(&self, now: Duration) -> Span {
        self.span.after(now.saturating_sub(self.at))
    }
}

impl Scheduler {
    fn restored(&self, id: KeyId) -> &[Restored] {
        let restored = self.restored.get(&id);
        restored
            .filter(|_| !self.keys[id].limit.has_started())
            .map_or(&[], Vec::as_slice)
    }

    /// From when on what was restored no longer matters.
    pub(super) fn restored_until(&self, id: KeyId) -> Duration {
        let ends = self
            .restored(id)
            .iter()
            .map(|own| own.at.saturating_add(own.span.matters_for));
        ends.max().unwrap_or_default()
    }

    /// The parts add up. There are none if the key has nothing to remember.
    pub(crate) fn save_key(&self, id: KeyId) -> Vec<(SavedPool, Span)> {
        let (limit, restored) = (&self.keys[id].limit, self.restored(id));
        let (now, mut spending) = (self.now, self.whole_spending(id));
        let span = Span {
            age: Duration::ZERO,
            matters_for: spending
                .iter()
                .map(|own| own.idle_in(now))
                .max()
                .unwrap_or_default(),
        };
        spending.retain(|_| restored.is_empty());
        let spent = || {
            spending
                .iter()
                .map(|own| (own.meter, own.gcra.spent(own.full_at, now)))
        };
        let saved = SavedPool::new(
            spent().find_map(|(meter, spent)| meter.is_none().then_some(spent)),
            limit.delay_left(now).unwrap_or_default(),
            spent().filter_map(|(meter, spent)| Some((meter?.name(), spent))),
        );
        let own = (saved, span);
        let parts = restored
            .iter()
            .map(|part| (part.saved, part.span_at(self.now)));
        let matters = |(saved, span): &(SavedPool, Span)| {
            !saved.delay_after(Duration::ZERO).is_zero()
                || !span.matters_for.is_zero() && !saved.is_empty()
        };
        parts.chain([own]).filter(matters).collect()
    }

    pub(crate) fn restore_key(
        &mut self,
        id: KeyId,
        saved: SavedPool,
        span: Span,
        pool: &dyn PoolLimit,
    ) {
        let (now, is_first) = (self.now, self.restored(id).is_empty());
        let limit = &mut self.keys[id].limit;
        limit.restore(&saved, span.age, is_first, now);
        limit.pause_until(now.saturating_add(saved.delay_after(span.age)));
        let saved = saved.without_delay();
        if !limit.has_started() && !saved.is_empty() {
            let restored = self
                .restored
                .entry(id)
                .or_insert_with(|| Vec::with_capacity(1));
            restored.push(Restored {
                saved,
                span,
                at: now,
            });
        }
        self.has_key_timers = true;
        self.after_steering(id, pool);
    }

    /// For a key whose buckets have just been made anew.
    pub(super) fn restore_again(&mut self, id: KeyId, now: Duration) {
        let limit = &mut self.keys[id].limit;
        let restored = self.restored.get(&id).filter(|_| !limit.has_started());
        for (at, part) in restored.into_iter().flatten().enumerate() {
            limit.restore(&part.saved, part.span_at(now).age, at == 0, now);
        }
    }
}
