//! The scheduler's rules, with no list, index, count or timer: every question is a scan of all jobs.
//! This file has the calls, and `turns` has who is next.

mod turns;

use core::time::Duration;
use std::vec::Vec;

use super::{
    super::JobRequest,
    pool::{Bucket, FakePool},
};
use crate::{
    policy::{Debts, Shares},
    pool::PoolError,
};
pub(super) use turns::Lack;
use turns::{Level, Turn};

/// Indexes, in the order of arrival.
pub(super) type JobId = usize;
pub(super) type TaskId = usize;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum WaiterState {
    InLine,
    Ready,
    Aside,
    Granted,
    Refused(PoolError),
    Claim,
    Gone,
}

#[derive(Clone, Copy)]
pub(super) struct Job {
    pub(super) request: JobRequest,
    pub(super) task: TaskId,
    pub(super) state: WaiterState,
    turn: Option<Turn>,
    /// Rises with each grant and refusal.
    decision: usize,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Task {
    pub(super) is_map: bool,
    is_stream: bool,
    pub(super) has_yielded: bool,
    pub(super) is_overdue: bool,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct KeySettings {
    pub(super) limit: u32,
    pub(super) share: u16,
    pub(super) rate: Option<Bucket>,
}

pub(super) struct Key {
    pub(super) settings: KeySettings,
    /// What is left of it.
    pub(super) delay: Duration,
    since_start: Option<Duration>,
    debts: Debts,
}

/// What the design leaves to the scheduler, and so the model is told for each call.
#[derive(Default)]
pub(super) struct Discretion {
    /// The keys at which it has a timer due. Those are where it finds heads that are away.
    pub(super) due_keys: Vec<usize>,
    /// The tasks that it has given up on. `Pair` checks that they have had their time.
    pub(super) overdue: Vec<TaskId>,
}

pub(super) struct Model {
    pub(super) pool: FakePool,
    pub(super) keys: Vec<Key>,
    pub(super) jobs: Vec<Job>,
    pub(super) tasks: Vec<Task>,
    pub(super) running: Vec<JobRequest>,
    pub(super) discretion: Discretion,
    shares: Shares,
    debts: Debts,
    levels: [Level; 3],
    are_tokens_scarce: bool,
    decisions: usize,
    /// The stream that yielded last, until it is back, and the decisions before that.
    lender: Option<(TaskId, usize)>,
}

impl Model {
    pub(super) fn new(pool: FakePool, shares: Shares, keys: &[KeySettings]) -> Self {
        let key = |&settings| Key {
            settings,
            delay: Duration::ZERO,
            since_start: None,
            debts: Debts::NONE,
        };
        Self {
            pool,
            keys: keys.iter().map(key).collect(),
            jobs: Vec::new(),
            tasks: Vec::new(),
            running: Vec::new(),
            discretion: Discretion::default(),
            shares,
            debts: Debts::NONE,
            levels: Default::default(),
            are_tokens_scarce: false,
            decisions: 0,
            lender: None,
        }
    }

    pub(super) fn ids<'a>(
        &'a self,
        is_wanted: impl Fn(&Job) -> bool + 'a,
    ) -> impl Iterator<Item = JobId> + 'a {
        (0..self.jobs.len()).filter(move |&id| {
            self.jobs[id].state != WaiterState::Gone && is_wanted(&self.jobs[id])
        })
    }

    pub(super) fn has(&self, task: TaskId, state: WaiterState) -> bool {
        self.jobs
            .iter()
            .any(|job| job.task == task && job.state == state)
    }

    pub(super) fn has_ready(&self, task: TaskId) -> bool {
        [WaiterState::Ready, WaiterState::Granted, WaiterState::Aside]
            .into_iter()
            .any(|state| self.has(task, state))
    }

    pub(super) fn is_away(&self, task: TaskId) -> bool {
        self.tasks[task].has_yielded || self.tasks[task].is_overdue
    }

    pub(super) fn pass(&mut self, time: Duration) {
        self.pool.pass(time);
        for key in &mut self.keys {
            key.delay = key.delay.saturating_sub(time);
            key.since_start = key.since_start.map(|since| since + time);
            key.settings
                .rate
                .iter_mut()
                .for_each(|rate| rate.refill(time));
        }
    }

    /// Makes every grant that can be made.
    pub(super) fn advance(&mut self) {
        for key in core::mem::take(&mut self.discretion.due_keys) {
            self.visit(key);
        }
        let overdue = core::mem::take(&mut self.discretion.overdue);
        overdue
            .iter()
            .for_each(|&task| self.tasks[task].is_overdue = true);
        overdue.iter().for_each(|&task| self.take_turns_back(task));
        while self.grant_next() {}
    }

    fn judge(&self, request: &JobRequest) -> Result<(), PoolError> {
        self.pool.judge(request)?;
        let (weight, limit) = (
            request.weight,
            self.keys[request.key.index()].settings.limit,
        );
        match weight > limit {
            true => Err(PoolError::TooHeavyForKey {
                weight,
                limit: limit as usize,
            }),
            false => Ok(()),
        }
    }

    /// Takes every token of a job that has its slots, or none.
    fn start(&mut self, request: &JobRequest) -> bool {
        let key = &mut self.keys[request.key.index()];
        let has_token = key.settings.rate.is_none_or(|rate| rate.tokens() > 0);
        let has_started = key.delay.is_zero() && has_token && self.pool.take(request);
        if has_started {
            key.settings.rate.iter_mut().for_each(|rate| rate.take(1));
            key.since_start = Some(Duration::ZERO);
            self.running.push(*request);
        }
        has_started
    }

    /// One that `cannot_wait` passes the claims of its own priority.
    pub(super) fn start_newcomer(
        &mut self,
        request: &JobRequest,
        cannot_wait: bool,
    ) -> Result<bool, PoolError> {
        self.judge(request)?;
        let key = request.key.index();
        self.visit(key);
        self.advance();
        let has_started = self.is_next(request.priority, cannot_wait)
            && self.heads(key).next().is_none()
            && self.lack_at_key(request, &[]).is_none()
            && self.lack_in_pool(request).is_none()
            && self.start(request);
        self.pool.in_use += if has_started { request.weight } else { 0 };
        Ok(has_started)
    }

    pub(super) fn open_task(&mut self, is_map: bool) -> TaskId {
        self.tasks.push(Task {
            is_map,
            ..Task::default()
        });
        self.tasks.len() - 1
    }

    fn add(
        &mut self,
        task: TaskId,
        request: JobRequest,
        state: WaiterState,
        turn: Option<Turn>,
    ) -> JobId {
        self.jobs.push(Job {
            request,
            task,
            state,
            turn,
            decision: 0,
        });
        self.jobs.len() - 1
    }

    fn note_poll(&mut self, task: TaskId) {
        (self.tasks[task].has_yielded, self.tasks[task].is_overdue) = (false, false);
    }

    pub(super) fn enqueue(&mut self, task: TaskId, request: JobRequest) -> JobId {
        self.note_poll(task);
        let id = self.add(task, request, WaiterState::Gone, None);
        self.line_up(id);
        id
    }

    fn line_up(&mut self, id: JobId) {
        let request = self.jobs[id].request;
        match self.judge(&request) {
            Ok(()) => self.jobs[id].state = WaiterState::InLine,
            Err(error) => self.refuse(id, error),
        }
        self.visit(request.key.index());
    }

    fn decide(&mut self, id: JobId, state: WaiterState) {
        self.decisions += 1;
        (self.jobs[id].state, self.jobs[id].decision) = (state, self.decisions);
    }

    fn refuse(&mut self, id: JobId, error: PoolError) {
        let Job {
            task,
            request,
            state,
            turn,
            ..
        } = self.jobs[id];
        self.withdraw(id);
        self.decide(id, WaiterState::Refused(error));
        let may_claim =
            self.tasks[task].is_map && !self.is_away(task) && !self.has(task, WaiterState::Claim);
        if may_claim && (state == WaiterState::InLine || turn.is_some()) {
            let claim = self.add(task, request, WaiterState::Claim, self.jobs[id].turn);
            if turn.is_none() {
                self.begin_turn(claim, self.levels[request.priority as usize].virtual_time);
            }
        }
    }

    pub(super) fn time_out(&mut self, id: JobId) {
        self.refuse(id, PoolError::QueueTimeout);
        self.visit(self.jobs[id].request.key.index());
    }

    pub(super) fn leave(&mut self, id: JobId) {
        self.withdraw(id);
        self.visit(self.jobs[id].request.key.index());
    }

    pub(super) fn resume(&mut self, task: TaskId) {
        self.note_poll(task);
        let has_waiters = [WaiterState::InLine, WaiterState::Ready, WaiterState::Aside]
            .map(|state| self.has(task, state));
        let yielded = self.lender.take_if(|lender| lender.0 == task);
        if let Some((_, before)) = yielded.filter(|_| has_waiters.contains(&true)) {
            let is_loan = |job: &Job| job.state == WaiterState::Granted && job.decision > before;
            let mut loans = Vec::from_iter(self.ids(is_loan));
            loans.sort_by_key(|&id| self.jobs[id].decision);
            loans.into_iter().rev().for_each(|id| self.revoke(id));
        }
        while let Some(id) = self.first_aside(task) {
            self.line_up(id);
            if self.has(task, WaiterState::Ready) {
                return;
            }
        }
    }

    pub(super) fn first_decided(&self, task: TaskId) -> Option<JobId> {
        let is_decided = |job: &Job| {
            job.task == task && matches!(job.state, WaiterState::Granted | WaiterState::Refused(_))
        };
        self.ids(is_decided)
            .min_by_key(|&id| self.jobs[id].decision)
    }

    pub(super) fn poll(&mut self, task: TaskId) -> Option<(JobId, Result<(), PoolError>)> {
        let in_line = self
            .ids(|job| job.task == task && job.state == WaiterState::InLine)
            .next();
        if let Some(id) = in_line.filter(|_| !self.tasks[task].is_map) {
            self.note_poll(task);
            self.visit(self.jobs[id].request.key.index());
        }
        loop {
            self.resume(task);
            if self.first_decided(task).is_none() {
                self.advance();
            }
            let id = self.first_decided(task)?;
            let Job { state, request, .. } = self.jobs[id];
            if let WaiterState::Refused(error) = state {
                self.leave(id);
                return Some((id, Err(error)));
            }
            if let Err(error) = self.judge(&request) {
                self.refuse(id, error);
                self.visit(request.key.index());
            } else if self.start(&request) {
                self.take_claim(task);
                self.jobs[id].state = if self.tasks[task].is_map {
                    WaiterState::Claim
                } else {
                    WaiterState::Gone
                };
                self.visit(request.key.index());
                return Some((id, Ok(())));
            } else {
                self.revoke(id);
            }
        }
    }

    fn revoke(&mut self, id: JobId) {
        self.take_grant_back(id, true);
        self.line_up(id);
    }

    fn take_turns_back(&mut self, task: TaskId) {
        self.take_claim(task);
        let mut granted =
            Vec::from_iter(self.ids(|job| job.task == task && job.state == WaiterState::Granted));
        granted.sort_by_key(|&id| self.jobs[id].decision);
        granted.into_iter().for_each(|id| self.revoke(id));
    }

    pub(super) fn step_aside(&mut self, task: TaskId) {
        (self.tasks[task].has_yielded, self.tasks[task].is_stream) = (true, true);
        self.take_turns_back(task);
        self.lender = Some((task, self.decisions));
    }

    /// `at` is the job's place in `running`.
    pub(super) fn release(&mut self, at: usize) {
        let request = self.running.swap_remove(at);
        self.visit(request.key.index());
    }

    pub(super) fn recheck(&mut self) {
        let mut keys = Vec::new();
        for id in 0..self.jobs.len() {
            let Job { state, request, .. } = self.jobs[id];
            let waits = matches!(
                state,
                WaiterState::InLine
                    | WaiterState::Ready
                    | WaiterState::Aside
                    | WaiterState::Granted
            );
            if let Some(error) = self.pool.judge(&request).err().filter(|_| waits) {
                self.refuse(id, error);
                keys.push(request.key.index());
            }
        }
        keys.into_iter().for_each(|key| self.visit(key));
    }

    pub(super) fn set_key(&mut self, key: usize, new: KeySettings) {
        let old = self.keys[key].settings;
        let rate = new
            .rate
            .map(|rate| rate.for_key(old.rate, self.keys[key].since_start));
        self.keys[key].settings = KeySettings { rate, ..new };
        if old.share != new.share {
            self.measure_turns_again(key);
        }
        for id in Vec::from_iter(self.in_line(key)) {
            if let Err(error) = self.judge(&self.jobs[id].request) {
                self.refuse(id, error);
            }
        }
        self.visit(key);
    }

    pub(super) fn pause_key_for(&mut self, key: usize, delay: Duration) {
        self.keys[key].delay = delay.max(self.keys[key].delay);
        self.visit(key);
    }
}
