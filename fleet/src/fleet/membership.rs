//! The member as its pool sees it.

use std::{
    panic::RefUnwindSafe,
    sync::{Arc, OnceLock},
    task::{Poll, Waker},
    time::Duration,
};

use permit_pool::{
    Meter, PoolError, Priority,
    allowance::{self, Allowance},
};

use super::shared::Shared;
use crate::{
    FleetError,
    member::{Answer, Backlog, Job},
    settings::{MAX_BUCKETS, MAX_METERS, Settings},
};

type JobCosts = [u32; MAX_METERS];

/// Which meter each of a job's costs is for. It only grows, since jobs keep their costs by position.
#[derive(Default)]
pub(super) struct MeterTable([OnceLock<Meter>; MAX_METERS]);

impl MeterTable {
    pub(super) fn new(meters: impl Iterator<Item = Meter>) -> Result<Self, FleetError> {
        let table = Self::default();
        for meter in meters {
            table.insert(meter).ok_or_else(|| {
                FleetError::invalid(format!(
                    "a pool and its fleet may have {MAX_METERS} meters together, but `{meter}` is one more"
                ))
            })?;
        }
        Ok(table)
    }

    fn insert(&self, meter: Meter) -> Option<usize> {
        self.0
            .iter()
            .position(|entry| *entry.get_or_init(|| meter) == meter)
    }

    fn find(&self, name: &str) -> Option<(usize, Meter)> {
        let meters = self.0.iter().map_while(|entry| entry.get().copied());
        meters.enumerate().find(|(_, meter)| meter.name() == name)
    }
}

pub(super) struct Membership {
    shared: Arc<Shared>,
    meters: MeterTable,
}

// No foreign code runs under the member's lock, so no panic of a user's can leave it half changed.
impl RefUnwindSafe for Membership {}

impl Membership {
    pub(super) fn new(shared: Arc<Shared>, meters: MeterTable) -> Self {
        Self { shared, meters }
    }

    /// A job costs 1 of the rate, and of a meter that no job here has named.
    fn job(&self, settings: &Settings, weight: u32, costs: &JobCosts) -> Job {
        let mut job = Job {
            weight,
            costs: [1; MAX_BUCKETS],
        };
        for (bucket, cost) in settings.buckets.iter().zip(&mut job.costs) {
            if let Some((index, _)) = bucket.meter().and_then(|name| self.meters.find(name)) {
                *cost = costs[index];
            }
        }
        job
    }

    fn translate(&self, answer: Answer, settings: &Settings, job: &Job) -> allowance::Answer {
        allowance::Answer::Never(match answer {
            Answer::Now => return allowance::Answer::Now,
            Answer::Wait(wait) => return allowance::Answer::Wait(wait),
            Answer::TooHeavy => allowance::too_heavy(job.weight, settings.limit as usize),
            Answer::TooCostly(index) => {
                let bucket = &settings.buckets[index];
                let named = bucket.meter().and_then(|name| self.meters.find(name));
                let (_, meter) = named.expect("a cost of 1 fits any burst");
                allowance::too_costly(meter, job.costs[index], bucket.gcra.max_cost())
            }
            Answer::Left => PoolError::Closed,
        })
    }
}

impl Allowance for Membership {
    fn index_of(&self, meter: Meter) -> Option<usize> {
        if let Some((index, _)) = self.meters.find(meter.name()) {
            return Some(index);
        }
        // The fleet may have gained it since this member joined.
        self.shared
            .read(|state, _| state.member.settings().position(Some(meter.name())))?;
        self.meters.insert(meter)
    }

    fn check(&self, weight: u32, costs: &JobCosts) -> Result<(), PoolError> {
        self.shared.read(|state, _| {
            let settings = state.member.settings();
            let job = self.job(settings, weight, costs);
            let refusal = state.member.refusal(&job);
            match refusal.map(|answer| self.translate(answer, settings, &job)) {
                Some(allowance::Answer::Never(error)) => Err(error),
                _ => Ok(()),
            }
        })
    }

    fn take(
        &self,
        weight: u32,
        costs: &JobCosts,
        backlog: allowance::Backlog,
    ) -> allowance::Answer {
        let backlog = Backlog {
            queued: backlog.queued.into(),
            pool_limit: backlog.limit as u64,
        };
        self.shared.update(|state, now| {
            let job = self.job(state.member.settings(), weight, costs);
            let answer = state.member.start(now, job, backlog);
            self.translate(answer, state.member.settings(), &job)
        })
    }

    fn poll_change(&self, priority: Priority, waker: &Waker) -> Poll<()> {
        self.shared.poll_prompt(priority, waker)
    }

    fn release(&self, weight: u32) {
        self.shared
            .update_and_prompt(|state, _| state.member.end(weight));
    }

    fn refund(&self, costs: &JobCosts) {
        self.shared.update(|state, now| {
            let job = self.job(state.member.settings(), 0, costs);
            state.member.refund(now, &job.costs);
        });
    }

    fn report(&self, meter: Meter, extra: i64, age: Duration, remaining: Option<u32>) {
        self.shared.update(|state, now| {
            state.member.correct(now, meter.name(), extra, age);
            if let Some(remaining) = remaining {
                state.member.lower(now, meter.name(), remaining);
            }
        });
    }

    fn pause_for(&self, delay: Duration) {
        self.shared
            .update(|state, now| state.member.pause_for(now, delay));
    }

    fn delay_left(&self) -> Duration {
        self.shared.read(|state, now| state.member.delay_left(now))
    }
}

/// The pool has been dropped.
impl Drop for Membership {
    fn drop(&mut self) {
        self.shared.update(|state, _| state.member.leave());
    }
}
