//! Changing a key's settings and its delay, reading them, and following the pool's own steering.

use core::time::Duration;
use std::vec::Vec;

use super::{
    super::{KeyStats, PerKey},
    DueWakers, JobRequest, KeyId, PoolLimit, Scheduler, SetId,
    keys::{PlanSource, SetKind},
    limit::Limit,
    plans::KeyPlan,
    waiter::{JobWaiter, WaiterState},
    way::Usage,
};
use crate::sync::Arc;

impl Scheduler {
    pub(super) fn plan(&mut self, per_key: &PerKey) -> Arc<KeyPlan> {
        self.has_key_timers |= per_key.quotas().next().is_some();
        self.has_adaptive_keys |= per_key.adaptive.is_some();
        self.plans.get(per_key)
    }

    pub(crate) fn default_of(&self, set: SetId) -> PerKey {
        self.sets[set].default.per_key
    }

    pub(crate) fn set_default(&mut self, set: SetId, per_key: &PerKey, pool: &dyn PoolLimit) {
        let plan = self.plan(per_key);
        if Arc::ptr_eq(
            &plan,
            &core::mem::replace(&mut self.sets[set].default, plan.clone()),
        ) {
            return;
        }
        for id in self
            .keys
            .ids_where(|key| key.is_in(set) && key.source == PlanSource::Default)
        {
            self.apply(id, plan.clone(), PlanSource::Default, self.now, pool);
        }
    }

    /// Gives the key settings of its own, for good or for `time_to_live`.
    pub(crate) fn set_key(
        &mut self,
        id: KeyId,
        own: &PerKey,
        time_to_live: Option<Duration>,
        pool: &dyn PoolLimit,
    ) {
        let (plan, source) = (
            self.plan(own),
            time_to_live.map_or(PlanSource::Pinned, |_| PlanSource::Timed),
        );
        let key = &self.keys[id];
        if key.source == PlanSource::Job {
            self.overridden.insert(id, key.limit.plan.clone());
        }
        self.apply(id, plan, source, self.now, pool);
        if let Some(at) = time_to_live.map(|time| self.now.saturating_add(time)) {
            self.has_key_timers = true;
            self.expiries.insert((at, id));
            self.expiry_of.insert(id, at);
            // Again, so that a head which these settings hold back sets its alarm for their end.
            self.touch(id);
            // If that is now, the head would be due again each time that its timer was served.
            self.expire(pool);
        }
    }

    /// Takes the settings that a job has brought, unless the key has been given its own.
    pub(crate) fn offer_settings(&mut self, id: KeyId, per_key: &PerKey, pool: &dyn PoolLimit) {
        let key = &mut self.keys[id];
        match key.source {
            PlanSource::Timed | PlanSource::Pinned => {
                let plan = self.plan(per_key);
                self.overridden.insert(id, plan);
            }
            _ if key.limit.per_key() == per_key => key.source = PlanSource::Job,
            _ => {
                let plan = self.plan(per_key);
                self.apply(id, plan, PlanSource::Job, self.now, pool);
            }
        }
    }

    pub(crate) fn reset_key(&mut self, id: KeyId, pool: &dyn PoolLimit) {
        self.overridden.remove(&id);
        self.reset_key_at(id, self.now, pool);
    }

    fn reset_key_at(&mut self, id: KeyId, at: Duration, pool: &dyn PoolLimit) {
        self.cancel_expiry(id);
        if let Some(plan) = self.overridden.remove(&id) {
            // Not by way of the default, whose buckets may be too small to remember what was spent.
            self.apply(id, plan, PlanSource::Job, at, pool);
        } else if let Some(plan) = self.set_of(id).map(|set| set.default.clone()) {
            self.apply(id, plan, PlanSource::Default, at, pool);
        }
    }

    /// Begins every call that looks at a key's limit.
    #[inline(always)]
    pub(crate) fn expire(&mut self, pool: &dyn PoolLimit) {
        if !self.expiries.is_empty() {
            self.expire_due(pool);
        }
        self.expire_earmarks();
    }

    fn expire_due(&mut self, pool: &dyn PoolLimit) {
        while let Some(&(at, id)) = self.expiries.first().filter(|first| first.0 <= self.now) {
            self.reset_key_at(id, at, pool);
        }
    }

    pub(super) fn cancel_expiry(&mut self, id: KeyId) {
        if let Some(at) = self.expiry_of.remove(&id) {
            self.expiries.remove(&(at, id));
        }
    }

    /// `at` is when the change takes effect. The key has not been used since.
    fn apply(
        &mut self,
        id: KeyId,
        plan: Arc<KeyPlan>,
        source: PlanSource,
        at: Duration,
        pool: &dyn PoolLimit,
    ) {
        self.cancel_expiry(id);
        let was_pinned = self.set_source(id, source) == PlanSource::Pinned;
        let limit = &mut self.keys[id].limit;
        if !Arc::ptr_eq(&limit.plan, &plan) {
            let has_new_share = limit.per_key().share != plan.per_key.share;
            let old = limit.spending();
            limit.set(plan, !was_pinned, at);
            self.carry_remainders(id, old, at);
            self.restore_again(id, at);
            self.reserve_tokens_again(id, pool);
            if has_new_share {
                self.apply_share(id, pool);
            }
            self.refuse_too_heavy(id, pool);
        }
        self.after_steering(id, pool);
    }

    fn reserve_tokens_again(&mut self, id: KeyId, pool: &dyn PoolLimit) {
        if !self.keys[id].limit.has_reservations() {
            return;
        }
        let tasks = core::iter::successors(self.awaited.first, |&task| self.tasks[task].links.next);
        let decided = tasks.flat_map(|task| {
            core::iter::successors(self.tasks[task].decided.first, |&id| {
                self.waiters[id].links.next
            })
        });
        let grants = decided
            .map(|waiter| &self.waiters[waiter])
            .filter(|waiter| {
                waiter.state == WaiterState::Granted
                    && self.limits_of(&waiter.request).any(|held| held == id)
            });
        for request in Vec::from_iter(grants.map(|waiter| waiter.request)) {
            let job = Usage::of(&request, &self.ways, pool);
            self.keys[id].limit.reserve_tokens(&job);
        }
    }

    pub(super) fn after_steering(&mut self, id: KeyId, pool: &dyn PoolLimit) {
        self.list_sooner(id);
        self.touch(id);
        self.settle(pool);
    }

    /// For a caller that lacks the pool: wakes the waiters, the first of which then does the `recheck`.
    pub(crate) fn ask_for_recheck(&mut self) -> DueWakers {
        self.needs_recheck = true;
        self.wake_waiting();
        core::mem::take(&mut self.wakers)
    }

    /// Follows any steering of the pool, and any news from its fleet.
    pub(crate) fn recheck(&mut self, pool: &dyn PoolLimit) {
        (self.hold, self.needs_recheck) = (None, false);
        if self
            .dearest
            .is_none_or(|dearest| pool.judge(&dearest).is_ok())
        {
            return;
        }
        self.dearest = None;
        let mut ids = self
            .waiters
            .ids_where(|waiter| waiter.state.is_waiting() || waiter.state == WaiterState::Granted);
        ids.sort_unstable_by_key(|&id| self.waiters[id].arrival);
        ids.retain(|&id| {
            let JobWaiter { request, state, .. } = self.waiters[id];
            let Err(error) = pool.judge(&request) else {
                self.note_request(&request);
                return false;
            };
            if state == WaiterState::Granted {
                self.take_grant_back(id, false, pool);
            }
            self.refuse(id, error, pool);
            true
        });
        for id in ids {
            self.refresh(self.waiters[id].request.key, pool);
        }
    }

    #[inline]
    pub(super) fn note_request(&mut self, request: &JobRequest) {
        self.dearest = Some(
            self.dearest
                .map_or(*request, |dearest| dearest.covering(request)),
        );
    }

    /// The caller refreshes the key.
    pub(super) fn delay_key(&mut self, id: KeyId, delay: Duration) {
        self.has_key_timers = true;
        self.keys[id]
            .limit
            .pause_until(self.now.saturating_add(delay));
        if let Some((fleet, key)) = self.fleet_of(id) {
            fleet.set_delay(key, Some(delay));
        }
    }

    pub(crate) fn pause_key_for(&mut self, id: KeyId, delay: Duration, pool: &dyn PoolLimit) {
        self.delay_key(id, delay);
        self.touch(id);
        self.settle(pool);
    }

    pub(crate) fn end_delay(&mut self, id: KeyId, pool: &dyn PoolLimit) {
        self.keys[id].limit.end_delay();
        if let Some((fleet, key)) = self.fleet_of(id) {
            fleet.set_delay(key, None);
        }
        self.after_steering(id, pool);
    }

    /// `None` stands for a key of the set that is not stored.
    pub(crate) fn key_stats(&self, set: SetId, id: Option<KeyId>) -> KeyStats {
        let Some(id) = id else {
            return Limit::new(self.sets[set].default.clone(), self.now).stats(0, self.now);
        };
        let queued = match self.sets[set].kind {
            SetKind::Keys => self.keys[id].queued,
            _ => self.waiting_for(self.members(&id)[0]),
        };
        let mut stats = self.keys[id].limit.stats(queued, self.now);
        stats.paused_for = stats.paused_for.max(self.fleet_delay(id));
        stats
    }

    /// Every upstream that a handle or a job still holds, through all the sets in turn.
    #[cfg(feature = "prometheus")]
    pub(crate) fn upstream_stats(&self) -> Vec<KeyStats> {
        let sets = self.sets.ids_where(|set| set.is_held()).into_iter();
        let each = sets.flat_map(|set| self.upstreams_of(set).iter().map(move |&id| (set, id)));
        each.map(|(set, id)| self.key_stats(set, Some(id)))
            .collect()
    }

    /// How many jobs with this junction on their way hold nothing yet.
    pub(super) fn waiting_for(&self, junction: KeyId) -> u32 {
        let members = self.members(&junction).iter();
        self.keys[junction].jobs - members.map(|&id| self.keys[id].limit.running).sum::<u32>()
    }
}
