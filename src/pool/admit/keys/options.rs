//! The options that only a job of a `KeyedPool` has, and the request that a job's options make.

use crate::{
    keyed::{JobRequest, KeyId, KeyRef, Route, WayOptions},
    policy::Meter,
    pool::{JobOptions, PoolError, PoolHandle, Role},
    sync::Arc,
};

/// A key cannot leave its table while a job holds it.
#[derive(Clone, Default)]
pub(crate) struct JobKeys {
    /// The job's own key, from `Job::key`.
    first: Option<KeyRef>,
    /// Its second key, its upstreams, and the other options that few jobs have.
    way: Option<Arc<WayOptions>>,
    /// Of the attempt that started last.
    route: Route,
}

impl JobKeys {
    /// The next attempt is to prefer another upstream. Once all have been tried, any other will do.
    pub(crate) fn note_failure(&mut self) {
        if let Some(way) = self.way.as_mut().filter(|way| way.upstreams.is_some()) {
            let (tried, last) = (
                &mut Arc::make_mut(way).tried,
                1 << (self.route.upstream % 64),
            );
            *tried = if *tried & last == 0 {
                *tried | last
            } else {
                last
            };
        }
    }

    /// For a meter that the pool lacks. The scheduler finds out whether any key has it.
    pub(crate) fn set_cost(&mut self, meter: Meter, cost: u32) {
        let costs = &mut Arc::make_mut(self.way.get_or_insert_default()).costs;
        costs.retain(|own| own.0 != meter);
        costs.push((meter, cost));
    }
}

impl<P: PoolHandle> JobOptions<P> {
    #[inline]
    pub(crate) fn key(&self) -> Option<&KeyRef> {
        self.keys.get()?.first.as_ref()
    }

    #[inline]
    pub(crate) fn set_key(&mut self, key: Option<KeyRef>) {
        if let Some(keys) = self.keys.get_mut() {
            keys.first = key;
        }
    }

    #[inline]
    pub(crate) fn way(&self) -> Option<&Arc<WayOptions>> {
        self.keys.get()?.way.as_ref()
    }

    pub(crate) fn change_way(&mut self, change: impl FnOnce(&mut WayOptions)) {
        if let Some(keys) = self.keys.get_mut() {
            change(Arc::make_mut(keys.way.get_or_insert_default()));
        }
    }

    #[inline]
    pub(super) fn route(&self) -> Route {
        self.keys
            .get()
            .map_or_else(Route::default, |keys| keys.route)
    }

    #[inline]
    pub(super) fn set_route(&mut self, route: Route) {
        if let Some(keys) = self.keys.get_mut() {
            keys.route = route;
        }
    }

    /// The index of the upstream that the job has.
    pub(crate) fn upstream(&self) -> usize {
        self.route().upstream.into()
    }

    #[inline]
    pub(crate) fn key_id(&self) -> Result<KeyId, PoolError> {
        self.key().map_or(Ok(KeyId::UNKEYED), KeyRef::id)
    }

    /// What the scheduler is asked for. Its `way` is `None` until `Scheduler::open_way` fills that in.
    #[inline]
    pub(crate) fn request(&self, role: Role, epoch: u32) -> Result<JobRequest, PoolError> {
        let (costs, key) = (self.costs()?, self.key_id()?);
        if let Some((second, _)) = self.way().and_then(|way| way.second.as_ref()) {
            second.id()?;
        }
        Ok(JobRequest {
            key,
            way: None,
            priority: self.priority,
            weight: self.weight,
            costs,
            epoch,
            role,
        })
    }

    /// For a job that has started through the scheduler.
    #[inline]
    pub(super) fn started_request(&self) -> JobRequest {
        let request = self.request(Role::Job, 0);
        JobRequest {
            way: self.route().way,
            ..request.expect("a job that has started has its keys and known meters")
        }
    }
}
