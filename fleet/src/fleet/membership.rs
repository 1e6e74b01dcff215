//! The member as its pool sees it.

use std::{
    panic::RefUnwindSafe,
    sync::{Arc, OnceLock},
    task::{Context, Poll, Waker},
    time::Duration,
};

use permit_pool::{
    Meter, PoolError, Priority,
    allowance::{self, Allowance, Backlog, JobCosts, RATE, Reading, WatchId},
};

use super::{lease_lost::Watches, shared::Shared};
use crate::{
    FleetError,
    member::{Answer, Job, Member},
    remote::Remote,
    runtime,
    settings::{MAX_BUCKETS, MAX_METERS, Settings},
};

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
    pub(super) shared: Arc<Shared>,
    pub(super) remote: Arc<Remote>,
    pub(super) meters: MeterTable,
    /// If jobs are cancelled when the lease is lost.
    pub(super) watches: Option<Watches>,
}

// No foreign code runs under the member's lock, so no panic of a user's can leave it half changed.
impl RefUnwindSafe for Membership {}

impl Membership {
    /// A job costs 1 of a meter that no job here has named.
    fn job(&self, settings: &Settings, weight: u32, costs: &JobCosts) -> Job {
        let mut job = Job {
            weight,
            costs: [1; MAX_BUCKETS],
        };
        for (bucket, cost) in settings.buckets.iter().zip(&mut job.costs) {
            *cost = match bucket.meter() {
                None => costs[RATE],
                Some(name) => self.meters.find(name).map_or(1, |(index, _)| costs[index]),
            };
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
                let (cost, burst) = (job.costs[index], bucket.gcra.max_cost());
                // A meter that no job here has named costs 1, which fits any burst.
                let named = bucket.meter().and_then(|name| self.meters.find(name));
                allowance::too_costly(named.map(|(_, meter)| meter), cost, burst)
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

    fn take(&self, weight: u32, costs: &JobCosts, backlog: Backlog) -> allowance::Answer {
        self.shared.update(|state, now| {
            let job = self.job(state.member.settings(), weight, costs);
            let answer = state.member.start(now, job, backlog);
            self.translate(answer, state.member.settings(), &job)
        })
    }

    fn poll_change(&self, priority: Priority, waker: &Waker) -> Poll<()> {
        self.shared.poll_prompt(priority, waker)
    }

    fn wake_on_leave(&self, waker: Waker) {
        self.shared.update(|state, _| state.on_leave.replace(waker));
    }

    fn token_wait(&self, costs: &JobCosts) -> Duration {
        self.shared.read(|state, now| {
            let job = self.job(state.member.settings(), 0, costs);
            state.member.token_wait(now, &job.costs)
        })
    }

    fn poll_revoked(&self, watch: &mut Option<WatchId>, cx: &mut Context<'_>) -> Poll<()> {
        match &self.watches {
            Some(watches) => watches.poll(&self.shared, watch, cx),
            None => Poll::Pending,
        }
    }

    fn release(&self, weight: u32, watch: Option<WatchId>) {
        if let Some((watches, id)) = self.watches.as_ref().zip(watch) {
            watches.remove(id);
        }
        let last = self.shared.update_and_prompt(|state, now| {
            let member = &mut state.member;
            member.end(weight);
            // A runtime that shuts down drops its tasks in any order, so a job can outlast the driver.
            let is_last = !state.has_driver && member.running() == 0 && now < member.valid_until();
            is_last.then(|| member.hand_in(now).map(Box::new))?
        });
        if let Some(request) = last {
            self.remote.hand_in(Some(*request), Vec::new());
        }
    }

    fn refund(&self, costs: &JobCosts) {
        self.shared.update(|state, now| {
            let job = self.job(state.member.settings(), 0, costs);
            state.member.refund(now, &job.costs);
        });
    }

    fn report(&self, meter: Meter, reading: Reading) {
        self.shared
            .update(|state, now| state.member.report(now, meter.name(), reading));
    }

    fn pause_for(&self, delay: Duration) -> bool {
        self.shared
            .update(|state, now| state.member.pause_for(now, delay))
    }

    fn end_delay(&self) {
        self.shared
            .update_and_prompt(|state, _| state.member.end_delay());
    }

    fn delay_left(&self) -> Duration {
        self.shared.read(|state, now| state.member.delay_left(now))
    }
}

/// The pool has been dropped.
impl Drop for Membership {
    fn drop(&mut self) {
        let is_on_tokio = runtime::is_tokio();
        let (last, has_driver) = self.shared.update(|state, now| {
            state.member.leave();
            // tokio either runs the driver or drops it, but smol's tasks just stop when `main` returns.
            let last = (!(state.has_driver && is_on_tokio)).then(|| state.member.hand_in(now));
            (last.flatten(), state.has_driver)
        });
        // The keys of jobs that have outlasted the driver.
        let roster = self.shared.roster.as_ref().filter(|_| !has_driver);
        let of_keys = roster.map(|roster| roster.stop(Member::hand_in));
        self.remote.hand_in(last, of_keys.unwrap_or_default());
    }
}
