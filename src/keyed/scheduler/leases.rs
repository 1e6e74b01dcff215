//! Keys whose limits a fleet holds too. A key's own `Limit` still counts, and its lease is asked besides.
//!
//! A fleet's tokens lapse, so a lease is first asked when a job commits, and not while the job waits for
//! the pool. If the answer is no, the key is *held*: its head keeps its turn, leaves the pool's line, and
//! is checked against the lease until it starts.
//!
//! While the server is being asked, the job's pool slots stay *earmarked*, for `GRACE` at most. Otherwise
//! one free slot would pass down the whole line, and every key would draw tokens that it cannot use.
//!
//! A job that lacks only its lease would have started in a lone pool. So if the queue has no place for it,
//! it waits as a *guest*, for `GRACE` at most. Otherwise `max_queued(0)` would refuse every cold key.

use core::time::Duration;
use std::{
    boxed::Box,
    collections::{BTreeMap, BTreeSet},
    string::String,
    vec::Vec,
};

use super::{
    super::allowance::{Key, KeyAllowance, KeyAnswer, KeyJob},
    JobRequest, KeyId, PoolLimit, Scheduler, Setback, TaskId, WaiterId,
    keys::PlanSource,
    waiter::WaiterState,
    way::Usage,
};
use crate::{
    clock::GRACE,
    policy::Meter,
    pool::{Denial, PoolError, allowance::Backlog},
    sync::Arc,
};

pub(super) struct Leases {
    pub(super) allowance: Box<dyn KeyAllowance>,
    keys: BTreeMap<KeyId, Lease>,
    /// When each earmark ends, and the weight of them all.
    earmarks: BTreeSet<(Duration, KeyId)>,
    earmarked: usize,
    /// When each guest is refused.
    pub(super) guests: BTreeMap<TaskId, Duration>,
}

struct Lease {
    name: Arc<str>,
    /// The weight that was running at the join, and so has nothing to give back.
    unleased: usize,
    is_held: bool,
    /// Its end and its weight.
    earmark: Option<(Duration, u32)>,
}

impl Leases {
    fn end_earmark(&mut self, id: KeyId) {
        let lease = self.keys.get_mut(&id);
        if let Some((until, weight)) = lease.and_then(|lease| lease.earmark.take()) {
            self.earmarks.remove(&(until, id));
            self.earmarked -= weight as usize;
        }
    }
}

impl Scheduler {
    /// `stored` has the text of each key that the table has already.
    pub(crate) fn start_leases(
        &mut self,
        allowance: Box<dyn KeyAllowance>,
        stored: Vec<(KeyId, String)>,
    ) {
        assert!(self.leases.is_none(), "a pool joins one fleet");
        self.has_key_timers = true;
        self.leases = Some(Box::new(Leases {
            allowance,
            keys: BTreeMap::new(),
            earmarks: BTreeSet::new(),
            earmarked: 0,
            guests: BTreeMap::new(),
        }));
        for (id, text) in stored {
            self.add_lease(id, &text);
        }
        for id in self
            .waiters
            .ids_where(|it| it.state == WaiterState::Granted)
        {
            let JobRequest { key, weight, .. } = self.waiters[id].request;
            if let Some(lease) = self.lease_mut(key) {
                lease.unleased -= weight as usize;
            }
        }
    }

    pub(crate) fn add_lease(&mut self, id: KeyId, text: &str) {
        if let Some(leases) = &mut self.leases {
            let lease = Lease {
                name: leases.allowance.name(text),
                unleased: self.keys[id].limit.in_use,
                is_held: false,
                earmark: None,
            };
            leases.keys.insert(id, lease);
        }
    }

    pub(super) fn remove_lease(&mut self, id: KeyId) {
        if let Some(leases) = &mut self.leases {
            leases.end_earmark(id);
            leases.keys.remove(&id);
        }
    }

    fn lease_mut(&mut self, id: KeyId) -> Option<&mut Lease> {
        self.leases.as_mut()?.keys.get_mut(&id)
    }

    /// The key's fleet, if it has one, and the key as that knows it.
    #[inline]
    pub(super) fn fleet_of(&self, id: KeyId) -> Option<(&dyn KeyAllowance, Key<'_>)> {
        let leases = self.leases.as_ref()?;
        let key = Key {
            index: id.index(),
            name: &leases.keys.get(&id)?.name,
            per_key: self.keys[id].limit.per_key(),
            rank: match self.keys[id].source {
                PlanSource::Default => 0,
                PlanSource::Job => 1,
                PlanSource::Timed | PlanSource::Pinned => 2,
            },
        };
        Some((&*leases.allowance, key))
    }

    fn with_key_job<T>(
        &self,
        request: &JobRequest,
        pool: &dyn PoolLimit,
        call: impl FnOnce(&dyn KeyAllowance, Key<'_>, KeyJob<'_>) -> T,
    ) -> Option<T> {
        let (fleet, named) = self.fleet_of(request.key)?;
        let (key, demand) = (
            &self.keys[request.key],
            Usage::of(request, &self.ways, pool),
        );
        let meter = |name: &str| -> Option<Meter> {
            let default = self.set_of(request.key).map(|set| &set.default);
            let plans = [&key.limit.plan].into_iter().chain(default);
            (plans.flat_map(|plan| &plan.quotas))
                .find_map(|quota| quota.meter().filter(|meter| meter.name() == name))
        };
        let job = KeyJob {
            weight: request.weight,
            cost: &|meter| demand.cost(meter),
            meter: &meter,
            backlog: Backlog {
                queued: key.queued.saturating_sub(1),
                limit: key.limit.slots(),
            },
        };
        Some(call(fleet, named, job))
    }

    /// For a head that its key's own limit has room for.
    #[inline]
    pub(super) fn check_lease(
        &self,
        request: &JobRequest,
        pool: &dyn PoolLimit,
    ) -> Result<(), Denial> {
        let lease = (self.leases.as_ref()).and_then(|leases| leases.keys.get(&request.key));
        if !lease.is_some_and(|lease| lease.is_held) {
            return Ok(());
        }
        match self.with_key_job(request, pool, |fleet, key, job| {
            fleet.take(key, job, &mut || false)
        }) {
            None | Some(KeyAnswer::Now) => Ok(()),
            Some(KeyAnswer::Never(error)) => Err(Denial::Refused(error)),
            Some(KeyAnswer::Asking(wait) | KeyAnswer::Wait(wait)) => Err(match wait {
                Duration::MAX => Denial::KeyFull,
                wait => Denial::Paused {
                    retry_after: Some(wait),
                },
            }),
        }
    }

    /// Takes from the key's lease and does `commit`, or neither.
    #[inline(never)]
    pub(super) fn commit_with_lease(
        &mut self,
        request: &JobRequest,
        pool: &dyn PoolLimit,
        commit: &dyn Fn() -> Result<(), Setback>,
    ) -> Result<(), Setback> {
        let (id, mut result) = (request.key, Err(Setback::Changed));
        let answer = self.with_key_job(request, pool, |fleet, key, job| {
            fleet.take(key, job, &mut || {
                result = commit();
                result.is_ok()
            })
        });
        let Some((answer, leases)) = answer.zip(self.leases.as_mut()) else {
            return commit();
        };
        leases.end_earmark(id);
        let lease = leases.keys.get_mut(&id).expect("it has just answered");
        lease.is_held = result.is_err() && (lease.is_held || !matches!(answer, KeyAnswer::Now));
        if let KeyAnswer::Asking(_) = answer {
            let until = self.now.saturating_add(GRACE);
            lease.earmark = Some((until, request.weight));
            leases.earmarks.insert((until, id));
            leases.earmarked += request.weight as usize;
        }
        result
    }

    /// Denies a job that needs slots which are earmarked for another key, in the pool or in its fleet.
    #[inline]
    pub(super) fn check_earmarks(
        &self,
        request: &JobRequest,
        pool: &dyn PoolLimit,
    ) -> Result<(), Denial> {
        let Some(leases) = &self.leases else {
            return Ok(());
        };
        let needed = leases.earmarked + request.weight as usize;
        let is_fleet_full =
            || (leases.allowance).is_fleet_full(needed.try_into().unwrap_or(u32::MAX));
        match leases.earmarks.first() {
            Some(&(until, _)) if pool.free_slots() < needed || is_fleet_full() => {
                let retry_after = Some(until.saturating_sub(self.now));
                Err(Denial::Paused { retry_after })
            }
            _ => Ok(()),
        }
    }

    #[inline]
    pub(super) fn expire_earmarks(&mut self) {
        if let Some(leases) = &mut self.leases {
            while let Some(&(_, id)) = leases.earmarks.first().filter(|it| it.0 <= self.now) {
                leases.end_earmark(id);
            }
        }
    }

    /// `join`, for a job that has no place in the queue.
    #[cold]
    pub(super) fn join_as_guest(
        &mut self,
        request: JobRequest,
        pool: &dyn PoolLimit,
    ) -> Option<(TaskId, WaiterId)> {
        let (leases, key) = (self.leases.as_ref()?, &self.keys[request.key]);
        let job = Usage::of(&request, &self.ways, pool);
        let lacks_only_lease = leases.keys.get(&request.key)?.is_held
            && leases.guests.len() < pool.free_slots()
            && key.limit.check(&job, key.queued, self.now).is_ok()
            // Slots may be idle on another member, which gives them back when it is asked.
            && matches!(self.foresee_lease(&request, pool), Ok(()) | Err(Denial::KeyFull));
        let task = lacks_only_lease.then(|| self.open_task(false))?;
        let until = self.now.saturating_add(GRACE);
        self.leases.as_mut()?.guests.insert(task, until);
        Some((task, self.enqueue(task, request, pool)))
    }

    /// When the task is refused, if it is a guest.
    #[inline]
    pub(super) fn guest_until(&self, task: TaskId) -> Option<Duration> {
        self.leases.as_ref()?.guests.get(&task).copied()
    }

    #[inline]
    pub(super) fn expire_guest(&mut self, task: TaskId, id: WaiterId, pool: &dyn PoolLimit) {
        let is_over = self.guest_until(task).is_some_and(|at| at <= self.now);
        // A last look, since its task may have been away.
        if is_over && !self.has_decision(task, pool) {
            self.refuse(id, PoolError::QueueFull, pool);
            self.refresh(self.waiters[id].request.key, pool);
        }
    }

    /// The fleet has news for these keys. One that has left since is passed over.
    pub(crate) fn prompt(&mut self, indexes: &[usize], pool: &dyn PoolLimit) {
        for id in indexes.iter().map(|&index| KeyId::at(index)) {
            if let Some(leases) = self.leases.as_mut().filter(|it| it.keys.contains_key(&id)) {
                leases.end_earmark(id);
                self.refresh(id, pool);
            }
        }
    }

    #[inline(never)]
    pub(super) fn release_lease(
        &mut self,
        request: &JobRequest,
        is_unused: bool,
        pool: &dyn PoolLimit,
    ) {
        let Some(lease) = self.lease_mut(request.key) else {
            return;
        };
        // Jobs are not told apart, so the first to end count as the old ones. That errs towards holding.
        let old = lease.unleased.min(request.weight as usize);
        lease.unleased -= old;
        self.with_key_job(request, pool, |fleet, key, job| {
            let unused = (is_unused && old == 0).then_some(job);
            fleet.release(key.name, job.weight - old as u32, unused);
        });
    }

    /// What is left of a delay that the key has from its fleet.
    pub(super) fn fleet_delay(&self, id: KeyId) -> Option<Duration> {
        let (fleet, key) = self.fleet_of(id)?;
        Some(fleet.delay_left(key.name)).filter(|left| !left.is_zero())
    }

    /// Why the key's fleet would turn a newcomer away, as far as is known without a call.
    pub(super) fn foresee_lease(
        &self,
        request: &JobRequest,
        pool: &dyn PoolLimit,
    ) -> Result<(), Denial> {
        if let retry_after @ Some(_) = self.fleet_delay(request.key) {
            return Err(Denial::Paused { retry_after });
        }
        let foresee = |fleet: &dyn KeyAllowance, key: Key<'_>, job: KeyJob<'_>| match fleet
            .token_wait(key.name, job)
        {
            Duration::ZERO if fleet.is_full(key.name, job.weight) => Err(Denial::KeyFull),
            Duration::ZERO => Ok(()),
            wait => Err(Denial::OutOfTokens {
                retry_after: Some(wait),
            }),
        };
        self.with_key_job(request, pool, foresee).unwrap_or(Ok(()))
    }
}
