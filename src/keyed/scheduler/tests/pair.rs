//! The scheduler and the model side by side. Each call goes to both, and they must agree.

use core::{cell::Cell, task::Waker, time::Duration};
use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::Wake,
    vec::Vec,
};

use super::{
    super::{self as real, JobRequest, KeyId, PoolLimit, Scheduler, SetId, WaiterId},
    model::{JobId, KeySettings, Lack, Model, TaskId, WaiterState},
    pool::{FakePool, change},
};
use crate::{
    clock::GRACE,
    keyed::PerKey,
    policy::Shares,
    pool::{Pool, PoolError},
};

struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

pub(super) struct Task {
    pub(super) id: TaskId,
    real: real::TaskId,
    pub(super) waiters: Vec<(JobId, WaiterId)>,
    woken: Arc<Woken>,
    /// When an executor is to poll it: at its alarm, or since it was woken or last called.
    pub(super) due: Duration,
    /// Whether it is a map that went to sleep with an input ready, and so without pulling more.
    counts_on_ready: bool,
}

pub(super) struct Pair {
    real: Scheduler,
    pool: Cell<FakePool>,
    set: SetId,
    /// The first is `UNKEYED`.
    pub(super) keys: Vec<KeyId>,
    pub(super) model: Model,
    /// Those that are open.
    pub(super) tasks: Vec<Task>,
    pub(super) now: Duration,
    /// When each call ended.
    calls: Vec<Duration>,
}

fn per_key(KeySettings { limit, share, rate }: KeySettings) -> PerKey {
    let per_key = PerKey::new(limit as usize).share(share);
    rate.map_or(per_key, |rate| per_key.rate(rate.quota()))
}

impl Pair {
    pub(super) fn new(pool: FakePool, shares: Shares, keys: &[KeySettings]) -> Self {
        let (mut real, cell) = (Scheduler::new(shares, Duration::ZERO), Cell::new(pool));
        let (set, mut ids) = (
            real.open_set(&PerKey::new(1), real::SetKind::Keys, usize::MAX)
                .id(),
            Vec::from([KeyId::UNKEYED]),
        );
        for &settings in keys {
            let id = real.add_key(set, 0);
            real.set_key(id, &per_key(settings), None, &cell);
            ids.push(id);
        }
        let unkeyed = KeySettings {
            limit: Pool::MAX_LIMIT as u32,
            share: 1,
            rate: None,
        };
        Self {
            real,
            pool: cell,
            set,
            keys: ids,
            model: Model::new(pool, shares, &[&[unkeyed], keys].concat()),
            tasks: Vec::new(),
            now: Duration::ZERO,
            calls: Vec::new(),
        }
    }

    pub(super) fn task(&mut self, id: TaskId) -> &mut Task {
        self.tasks.iter_mut().find(|task| task.id == id).unwrap()
    }

    /// The real id of a task that is being polled.
    fn polled(&mut self, id: TaskId) -> real::TaskId {
        let (now, task) = (self.now, self.task(id));
        (task.due, task.counts_on_ready) = (now, false);
        task.real
    }

    /// Calls the scheduler, and tells the model what was left to it.
    fn call<T>(&mut self, call: impl FnOnce(&mut Scheduler, &dyn PoolLimit) -> T) -> T {
        let waiters = &self.real.waiters;
        let mut due = waiters.ids_where(|waiter| waiter.due.is_some_and(|due| due <= self.now));
        due.sort_by_key(|&id| waiters[id].due);
        self.model.discretion.due_keys = due
            .iter()
            .map(|&id| waiters[id].request.key.index())
            .collect();
        let awaited = Vec::from_iter(self.real.awaited_tasks());

        let output = call(&mut self.real, &self.pool);

        let is_new = |task: &&Task| self.real.is_away(task.real) && !self.model.is_away(task.id);
        let mut overdue = Vec::from_iter(self.tasks.iter().filter(is_new));
        for task in &overdue {
            let noticed = self.calls.iter().find(|&&at| at > task.due);
            assert!(
                noticed.is_some_and(|&at| at + GRACE <= self.now),
                "task {} is passed too soon",
                task.id
            );
        }
        overdue.sort_by_key(|task| awaited.iter().position(|&id| id == task.real));
        self.model.discretion.overdue = overdue.iter().map(|task| task.id).collect();
        output
    }

    pub(super) fn pass(&mut self, time: Duration) {
        self.now += time;
        self.real.set_time(self.now);
        change(&self.pool, |pool| pool.pass(time));
        self.model.pass(time);
    }

    /// Ends what would be one turn of the scheduler's lock.
    pub(super) fn finish(&mut self) {
        drop(self.call(|real, pool| real.finish(pool)));
        self.model.advance();
        self.calls.push(self.now);
        for task in &mut self.tasks {
            if task.woken.0.swap(false, Relaxed) {
                task.due = task.due.min(self.now);
            }
        }
        self.real.assert_valid();
        self.compare();
        self.assert_no_wake_up_is_lost();
    }

    fn compare(&self) {
        let (real, model) = (&self.real, &self.model);
        for task in &self.tasks {
            for &(job, waiter) in &task.waiters {
                let state = match real.waiters[waiter].state {
                    real::waiter::WaiterState::InLine => WaiterState::InLine,
                    real::waiter::WaiterState::Ready => WaiterState::Ready,
                    real::waiter::WaiterState::Aside => WaiterState::Aside,
                    real::waiter::WaiterState::Granted => WaiterState::Granted,
                    real::waiter::WaiterState::Refused(error) => WaiterState::Refused(error),
                    real::waiter::WaiterState::Claim | real::waiter::WaiterState::Unlisted => {
                        WaiterState::Gone
                    }
                };
                assert_eq!(
                    state, model.jobs[job].state,
                    "job {job} of task {}",
                    task.id
                );
            }
            assert_eq!(
                (
                    real.has_claim(task.real),
                    real.has_ready(task.real),
                    real.is_away(task.real)
                ),
                (
                    model.has(task.id, WaiterState::Claim),
                    model.has_ready(task.id),
                    model.is_away(task.id)
                ),
                "task {}",
                task.id
            );
        }
        // So each job holds all its slots or none, and has taken all its tokens or none.
        assert_eq!(self.pool.get(), model.pool);
        for (&id, key) in self.keys.iter().zip(&model.keys) {
            let holders = model
                .running
                .iter()
                .chain(model.granted())
                .filter(|job| job.key == id);
            let reserved = model.granted().filter(|job| job.key == id).count() as u32;
            let tokens = key
                .settings
                .rate
                .map(|rate| rate.tokens().saturating_sub(reserved));
            let stats = real.key_stats(self.set, Some(id));
            assert_eq!(
                (stats.in_use as u32, stats.tokens),
                (holders.map(|job| job.weight).sum(), tokens)
            );
        }
    }

    fn assert_no_wake_up_is_lost(&self) {
        for task in self.tasks.iter().filter(|task| task.due > self.now) {
            let has_work = self.model.first_decided(task.id).is_some()
                || self.model.has(task.id, WaiterState::Claim)
                || self.model.has(task.id, WaiterState::Aside)
                    && !self.model.has(task.id, WaiterState::Ready)
                || task.counts_on_ready && !self.model.has_ready(task.id);
            assert!(!has_work, "task {} is not woken", task.id);
        }
        for (job, lack) in self.model.blockers() {
            let task = self
                .tasks
                .iter()
                .find(|task| task.id == self.model.jobs[job].task)
                .unwrap();
            if let Some(Lack::Time(wait)) = lack {
                assert!(
                    task.due <= self.now + wait,
                    "job {job} has no alarm within {wait:?}"
                );
            }
        }
    }

    pub(super) fn start_newcomer(&mut self, request: &JobRequest) -> Result<bool, PoolError> {
        let started = self.call(|real, pool| real.start_newcomer(request, pool));
        assert_eq!(started, self.model.start_newcomer(request, false));
        started
    }

    pub(super) fn try_start(&mut self, request: &JobRequest) {
        if self.real.judge(request, &self.pool).is_ok() {
            let started = self.call(|real, pool| real.try_start(request, pool));
            assert_eq!(Ok(started), self.model.start_newcomer(request, true));
        }
    }

    pub(super) fn open_task(&mut self, is_map: bool) -> TaskId {
        let id = self.model.open_task(is_map);
        self.tasks.push(Task {
            id,
            real: self.real.open_task(is_map),
            waiters: Vec::new(),
            woken: Arc::new(Woken(AtomicBool::new(false))),
            due: self.now,
            counts_on_ready: false,
        });
        id
    }

    /// Its waiters leave first.
    pub(super) fn close_task(&mut self, id: TaskId) {
        for (job, waiter) in core::mem::take(&mut self.task(id).waiters) {
            self.real.leave(waiter, &self.pool);
            self.model.leave(job);
        }
        let task = self.task(id).real;
        self.real.close_task(task);
        self.model.drop_claim(id);
        self.tasks.retain(|task| task.id != id);
    }

    pub(super) fn enqueue(&mut self, id: TaskId, request: JobRequest) {
        let task = self.polled(id);
        let waiter = self.real.enqueue(task, request, &self.pool);
        let job = self.model.enqueue(id, request);
        self.task(id).waiters.push((job, waiter));
    }

    pub(super) fn poll(&mut self, id: TaskId) -> Option<real::JobDecision> {
        let (task, is_map) = (self.polled(id), self.model.tasks[id].is_map);
        let lone = self.task(id).waiters.first().copied().filter(|_| !is_map);
        let decision = self.call(|real, pool| match lone {
            Some((_, waiter)) => {
                real.look_at_key(task, waiter, pool);
                real.poll(task, pool)
            }
            None => real.poll(task, pool),
        });
        let expected = self.model.poll(id);
        assert_eq!(
            decision.map(|(request, result)| (request.key.index(), result)),
            expected.map(|(job, result)| (self.model.jobs[job].request.key.index(), result))
        );
        self.task(id)
            .waiters
            .retain(|&(job, _)| expected.is_none_or(|(decided, _)| job != decided));
        decision
    }

    pub(super) fn park(&mut self, id: TaskId) {
        let (real, waker) = (self.task(id).real, Waker::from(self.task(id).woken.clone()));
        let alarm = self.real.park(real, waker).alarm;
        let counts_on_ready = self.model.tasks[id].is_map && self.model.has_ready(id);
        let task = self.task(id);
        (task.due, task.counts_on_ready) = (alarm, counts_on_ready);
    }

    pub(super) fn resume(&mut self, id: TaskId) {
        let task = self.polled(id);
        self.real.resume(task, &self.pool);
        self.model.resume(id);
    }

    pub(super) fn drop_claim(&mut self, id: TaskId) {
        let task = self.task(id).real;
        self.real.drop_claim(task);
        self.model.drop_claim(id);
    }

    pub(super) fn step_aside(&mut self, id: TaskId) {
        let task = self.polled(id);
        self.real.step_aside(task, &self.pool);
        self.model.step_aside(id);
    }

    pub(super) fn time_out(&mut self, (job, waiter): (JobId, WaiterId)) {
        self.real.time_out(waiter, &self.pool);
        self.model.time_out(job);
    }

    /// `at` is the job's place in the model's `running`.
    pub(super) fn release(&mut self, at: usize) {
        let request @ JobRequest { weight, .. } = self.model.running[at];
        self.pool.release(weight);
        self.model.pool.in_use -= weight;
        self.real.release(&request, None, &self.pool);
        self.model.release(at);
    }

    pub(super) fn steer(&mut self, steer: impl Fn(&mut FakePool)) {
        change(&self.pool, &steer);
        steer(&mut self.model.pool);
        self.real.recheck(&self.pool);
        self.model.recheck();
    }

    pub(super) fn set_key(&mut self, key: usize, settings: KeySettings) {
        self.real
            .set_key(self.keys[key], &per_key(settings), None, &self.pool);
        self.model.set_key(key, settings);
    }

    pub(super) fn pause_key_for(&mut self, key: usize, delay: Duration) {
        self.real.pause_key_for(self.keys[key], delay, &self.pool);
        self.model.pause_key_for(key, delay);
    }
}
