//! Which heads are ready, and which of those is next.

use core::time::Duration;
use std::vec::Vec;

use super::{
    super::super::{JobRequest, Reserved},
    Job, JobId, Model, TaskId, WaiterState,
};
use crate::{pool::Denial, queue::Priority};

/// How many turns a stream may make up.
const CREDIT: u128 = 32;

#[derive(Clone, Copy)]
pub(super) struct Turn {
    start: u128,
    end: u128,
}

#[derive(Default)]
pub(super) struct Level {
    pub(super) virtual_time: u128,
    latest_end: u128,
}

/// What a job that is next is waiting for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in super::super) enum Lack {
    Slots,
    /// The tokens or the end of a delay, which are this far off.
    Time(Duration),
    /// Tokens that are reserved for jobs which have yet to start.
    Reserved,
}

impl Model {
    pub(super) fn in_line(&self, key: usize) -> impl Iterator<Item = JobId> {
        self.ids(move |job| {
            job.request.key.index() == key
                && matches!(job.state, WaiterState::InLine | WaiterState::Ready)
        })
    }

    /// In the order in which the key serves their priorities.
    pub(super) fn heads(&self, key: usize) -> impl Iterator<Item = JobId> + use<> {
        let (mut heads, debts) = ([None; 3], self.keys[key].debts);
        for id in self.in_line(key) {
            heads[self.jobs[id].request.priority as usize].get_or_insert(id);
        }
        core::iter::from_fn(move || {
            let priority = debts.next(|priority| heads[priority as usize].is_some())?;
            heads[priority as usize].take()
        })
    }

    pub(in super::super) fn granted(&self) -> impl Iterator<Item = &JobRequest> + Clone {
        let granted = self
            .jobs
            .iter()
            .filter(|job| job.state == WaiterState::Granted);
        granted.map(|job| &job.request)
    }

    pub(super) fn lack_at_key(&self, request: &JobRequest, ahead: &[JobRequest]) -> Option<Lack> {
        let key = &self.keys[request.key.index()];
        let is_own = |other: &&JobRequest| other.key == request.key;
        let unstarted = self.granted().filter(is_own).chain(ahead).chain([request]);
        let all = self.running.iter().filter(is_own).chain(unstarted.clone());
        if !key.delay.is_zero() {
            let tokens = key
                .settings
                .rate
                .map(|rate| rate.wait_for(unstarted.count() as u64));
            return Some(Lack::Time(key.delay.max(tokens.unwrap_or_default())));
        }
        if all.map(|job| job.weight).sum::<u32>() > key.settings.limit {
            return Some(Lack::Slots);
        }
        let (rate, tokens) = (key.settings.rate?, unstarted.count() as u32);
        match rate.wait_for(tokens.into()) {
            Duration::ZERO => None,
            _ if tokens > rate.burst => Some(Lack::Reserved),
            wait => Some(Lack::Time(wait)),
        }
    }

    fn check_pool(&self, request: &JobRequest) -> Result<(), Denial> {
        let mut reserved = Reserved {
            jobs: self.granted().count() as u64,
            ..Reserved::default()
        };
        reserved.costs[0] = self.granted().map(|job| u64::from(job.costs[0])).sum();
        self.pool.check(request, &reserved)
    }

    pub(super) fn lack_in_pool(&self, request: &JobRequest) -> Option<Lack> {
        let wait = self.check_pool(request).err()?.retry_after();
        Some(wait.map_or(Lack::Slots, Lack::Time))
    }

    /// The first head of the key that does not fit beside those before it.
    fn first_held(&self, key: usize) -> Option<(JobId, Lack)> {
        let mut ahead = Vec::new();
        self.heads(key).find_map(|id| {
            let lack = self.lack_at_key(&self.jobs[id].request, &ahead);
            ahead.push(self.jobs[id].request);
            Some((id, lack?))
        })
    }

    /// The jobs behind which all others wait. `None` stands for a map's next poll.
    pub(in super::super) fn blockers(&self) -> impl Iterator<Item = (JobId, Option<Lack>)> {
        let of_pool = self.first().map(|id| {
            let Job { state, request, .. } = &self.jobs[id];
            (
                id,
                self.lack_in_pool(request)
                    .filter(|_| *state == WaiterState::Ready),
            )
        });
        let of_keys = (0..self.keys.len()).filter_map(|key| self.first_held(key));
        of_keys.map(|(id, lack)| (id, Some(lack))).chain(of_pool)
    }

    /// Something has happened at the key. That is when its heads that are away are set aside.
    pub(super) fn visit(&mut self, key: usize) {
        while let Some(id) = self.heads(key).find(|&id| self.is_away(self.jobs[id].task)) {
            self.jobs[id].state = WaiterState::Aside;
        }
        self.find_ready(key);
    }

    fn find_ready(&mut self, key: usize) {
        let held = self.first_held(key).map(|(id, _)| id);
        for job in &mut self.jobs {
            if job.state == WaiterState::Ready && job.request.key.index() == key {
                job.state = WaiterState::InLine;
            }
        }
        for id in self.heads(key).take_while(|&id| Some(id) != held) {
            let Job {
                task,
                request,
                turn,
                ..
            } = self.jobs[id];
            self.jobs[id].state = WaiterState::Ready;
            if turn.is_none() {
                let now = self.levels[request.priority as usize].virtual_time;
                let start = self.take_claim(task).map_or(now, |claimed| claimed.start);
                self.begin_turn(id, start);
            }
        }
    }

    pub(super) fn begin_turn(&mut self, id: JobId, start: u128) {
        let request = &self.jobs[id].request;
        let amount = match self.are_tokens_scarce {
            true => self.pool.refill_time(request).unwrap().as_nanos().max(1),
            false => request.weight.into(),
        };
        let share = self.keys[request.key.index()].settings.share;
        self.set_turn(id, start, (amount << 16) / u128::from(share));
    }

    fn set_turn(&mut self, id: JobId, start: u128, length: u128) {
        let (job, end) = (&mut self.jobs[id], start + length);
        job.turn = Some(Turn { start, end });
        let level = &mut self.levels[job.request.priority as usize];
        level.latest_end = level.latest_end.max(end);
    }

    pub(super) fn measure_turns_again(&mut self, key: usize) {
        for id in self.heads(key) {
            if let Some(turn) = self.jobs[id].turn {
                self.begin_turn(id, turn.start);
            }
        }
    }

    pub(in super::super) fn drop_claim(&mut self, task: TaskId) {
        self.take_claim(task);
    }

    pub(super) fn take_claim(&mut self, task: TaskId) -> Option<Turn> {
        let id = self
            .ids(|job| job.task == task && job.state == WaiterState::Claim)
            .next()?;
        self.jobs[id].state = WaiterState::Gone;
        self.jobs[id].turn
    }

    pub(super) fn first_aside(&self, task: TaskId) -> Option<JobId> {
        let aside = self.ids(|job| job.task == task && job.state == WaiterState::Aside);
        aside.min_by_key(|&id| self.jobs[id].turn.map(|turn| turn.end))
    }

    fn in_pools_line(&self, priority: Priority) -> impl Iterator<Item = JobId> {
        self.ids(move |job| {
            let is_claim = matches!(job.state, WaiterState::Granted | WaiterState::Claim)
                && self.tasks[job.task].is_map;
            job.request.priority == priority && (job.state == WaiterState::Ready || is_claim)
        })
    }

    fn has_turns(&self, priority: Priority) -> bool {
        self.in_pools_line(priority).next().is_some()
    }

    fn first(&self) -> Option<JobId> {
        let priority = self.debts.next(|priority| self.has_turns(priority))?;
        self.in_pools_line(priority)
            .min_by_key(|&id| self.jobs[id].turn.unwrap().end)
    }

    pub(super) fn is_next(&self, priority: Priority, passes_claims: bool) -> bool {
        let is_any_ready = self.jobs.iter().any(|job| job.state == WaiterState::Ready);
        let next = self
            .debts
            .next(|other| other == priority || self.has_turns(other));
        self.first().is_none() || passes_claims && !is_any_ready && next == Some(priority)
    }

    /// Scans every line, and sees to whoever is first. Returns whether that changed anything.
    pub(super) fn grant_next(&mut self) -> bool {
        (0..self.keys.len()).for_each(|key| self.find_ready(key));
        let Some(id) = self.first() else {
            return false;
        };
        let Job {
            task,
            request,
            state,
            ..
        } = self.jobs[id];
        match (state, self.is_away(task)) {
            (WaiterState::Ready, true) => self.visit(request.key.index()),
            (_, true) => self.take_turns_back(task),
            (WaiterState::Ready, false) => match self.check_pool(&request) {
                Ok(()) => self.grant(id),
                Err(denial) => {
                    self.note_what_is_scarce(denial);
                    return false;
                }
            },
            (_, false) => return false,
        }
        true
    }

    fn note_what_is_scarce(&mut self, denial: Denial) {
        let changes = match self.are_tokens_scarce {
            false => matches!(denial, Denial::OutOfTokens { .. }) && self.pool.meter.is_some(),
            true => {
                denial == Denial::Full
                    && self.granted().next().is_none()
                    && self.pool.is_meter_full()
            }
        };
        if changes {
            self.are_tokens_scarce ^= true;
            for level in &mut self.levels {
                level.virtual_time = level.latest_end;
            }
        }
    }

    /// The job is left with the turn after its own, which is what a map claims.
    fn grant(&mut self, id: JobId) {
        let Job {
            task,
            request,
            turn,
            ..
        } = self.jobs[id];
        let (
            JobRequest {
                key,
                priority,
                weight,
                ..
            },
            Turn { start, end },
        ) = (request, turn.unwrap());
        self.pool.in_use += weight;
        self.debts.charge(self.shares, priority, weight);
        self.keys[key.index()]
            .debts
            .charge(self.shares, priority, weight);
        let now = &mut self.levels[priority as usize].virtual_time;
        *now = end.max(*now);
        let credit = CREDIT * (end - start) * u128::from(self.tasks[task].is_stream);
        let next = end.max(now.saturating_sub(credit));
        self.set_turn(id, next, end - start);
        self.decide(id, WaiterState::Granted);
        self.visit(key.index());
    }

    pub(super) fn take_grant_back(&mut self, id: JobId, waits_on: bool) {
        let Job { request, turn, .. } = self.jobs[id];
        let (
            JobRequest {
                key,
                priority,
                weight,
                ..
            },
            Turn { start, end },
        ) = (request, turn.unwrap());
        self.pool.in_use -= weight;
        self.jobs[id].state = WaiterState::Gone;
        self.set_turn(id, start - (end - start), end - start);
        let (in_pool, at_key) = (
            waits_on || self.has_turns(priority),
            waits_on
                || self
                    .heads(key.index())
                    .any(|head| self.jobs[head].request.priority == priority),
        );
        self.debts.refund(self.shares, priority, weight, in_pool);
        self.keys[key.index()]
            .debts
            .refund(self.shares, priority, weight, at_key);
    }

    /// The job will not start. It gives back its grant, or hands its turn to the next in its line.
    pub(super) fn withdraw(&mut self, id: JobId) {
        let Job {
            state,
            request,
            turn,
            ..
        } = self.jobs[id];
        let is_behind =
            |&other: &JobId| other > id && self.jobs[other].request.priority == request.priority;
        let next = self.in_line(request.key.index()).find(is_behind);
        match (state, turn.zip(next)) {
            (WaiterState::Granted, _) => self.take_grant_back(id, false),
            (WaiterState::InLine | WaiterState::Ready, Some((turn, next)))
                if self.jobs[next].turn.is_none() =>
            {
                self.begin_turn(next, turn.start);
            }
            _ => {}
        }
        self.jobs[id].state = WaiterState::Gone;
    }
}
