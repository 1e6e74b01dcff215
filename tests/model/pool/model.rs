//! What each action does to the jobs, the quotas and the counts. `order` says who may start.

use std::collections::{BTreeMap, BTreeSet};

use permit_pool::{Outcome, Refusals};

use super::{scenario::*, turns::Turns};
use crate::bucket::{Bucket, Rate};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum State {
    /// A map's retry that has been due since this time. It goes before the map's other inputs.
    Due(u64),
    /// An input that a map with `key_by` has yet to pull.
    InSource,
    /// A map's input, behind the one that is queued.
    Behind,
    Queued,
    Running,
    BackingOff,
}

#[derive(Clone, Debug)]
pub struct Job {
    pub id: JobId,
    pub task: TaskId,
    pub options: Options,
    pub work: Work,
    pub state: State,
    /// Of its queue timeout, its timeout or its backoff.
    pub deadline: Option<u64>,
    /// How many have started.
    pub attempts: u32,
    /// The step in which it queued.
    pub queued_in: usize,
}

impl Job {
    /// A map queues one job at a time, or with `key_by` one for each key.
    fn lane(&self) -> (TaskId, Option<Key>) {
        (self.task, self.work.key)
    }

    pub fn is_lone(&self) -> bool {
        self.options.form == Form::Lone
    }
}

#[derive(Clone, Debug)]
pub struct KeyModel {
    pub settings: KeySettings,
    last_start: Option<u64>,
    pub bucket: Option<Bucket>,
    pub delay: u64,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    pub completed: u64,
    pub cancelled: u64,
    pub succeeded: u64,
    pub failed: u64,
    pub overloaded: u64,
    pub retries: u64,
    pub refusals: Refusals,
    /// A stopped map may pull one more input to learn whether any is left, and count that one.
    pub optional_refusals: u64,
}

/// A result that the pool owes.
#[derive(Clone, Copy, Debug)]
pub struct Owed {
    pub id: JobId,
    pub task: TaskId,
    pub form: Form,
    /// `None` for an input that a stop left in the source.
    pub ending: Option<Ending>,
}

#[derive(Clone, Debug)]
pub struct Model {
    pub setup: Setup,
    pub now: u64,
    pub step: usize,
    pub limit: usize,
    pub rate: Option<Bucket>,
    pub meters: Vec<Bucket>,
    /// What is left of it.
    pub delay: u64,
    pub keys: Vec<KeyModel>,
    pub is_paused: bool,
    pub is_closed: bool,
    is_shut_down: bool,
    /// Those that have not ended.
    pub jobs: BTreeMap<JobId, Job>,
    submitted: (TaskId, JobId),
    /// What has stopped each task.
    pub stops: Vec<(TaskId, Ending)>,
    pub owed: Vec<Owed>,
    pub counts: Counts,
    pub turns: Turns,
    /// The map of each head that was refused in this step, or whose start emptied its lane. It may pull
    /// an input in that one's place.
    pub may_pull: Vec<TaskId>,
    /// Whether tokens may have held a job back since the last start.
    pub is_out_of_tokens: bool,
    /// How many ready heads a map may look for in this step: one, or then one for each idle slot.
    pub heads_wanted: usize,
    pub starts_in_step: usize,
}

fn changed(bucket: Option<Bucket>, rate: Rate) -> Bucket {
    bucket.map_or(Bucket::full(rate), |bucket| bucket.with_rate(rate))
}

impl Model {
    pub fn new(setup: Setup) -> Self {
        let key = |settings: KeySettings| KeyModel {
            settings,
            last_start: None,
            bucket: settings.rate.map(Bucket::full),
            delay: 0,
        };
        Self {
            now: 0,
            step: 0,
            limit: setup.limit,
            rate: setup.rate.map(Bucket::full),
            meters: setup.meters.iter().copied().map(Bucket::full).collect(),
            delay: 0,
            keys: (0..KEYS).filter_map(|_| setup.per_key.map(key)).collect(),
            is_paused: false,
            is_closed: false,
            is_shut_down: false,
            jobs: BTreeMap::new(),
            submitted: (0, 0),
            stops: Vec::new(),
            owed: Vec::new(),
            counts: Counts::default(),
            turns: Turns::default(),
            may_pull: Vec::new(),
            is_out_of_tokens: false,
            heads_wanted: 1,
            starts_in_step: 0,
            setup,
        }
    }

    pub fn running(&self) -> impl Iterator<Item = &Job> {
        self.jobs.values().filter(|job| job.state == State::Running)
    }

    pub fn queued(&self) -> impl Iterator<Item = &Job> {
        self.jobs.values().filter(|job| job.state == State::Queued)
    }

    /// As `stats` counts them: a map is one.
    pub fn places_taken(&self) -> usize {
        BTreeSet::from_iter(self.queued().map(|job| job.task)).len()
    }

    pub fn ids(&self, is_wanted: impl Fn(&Job) -> bool) -> Vec<JobId> {
        let jobs = self.jobs.values().filter(|job| is_wanted(job));
        jobs.map(|job| job.id).collect()
    }

    fn job(&mut self, id: JobId) -> &mut Job {
        self.jobs.get_mut(&id).unwrap()
    }

    /// `started` and `was_shed` say what the real pool did, for where the docs allow it either.
    pub fn apply(&mut self, action: &Action, started: &[JobId], was_shed: impl Fn(JobId) -> bool) {
        match *action {
            Action::Submit(options, ref jobs) => self.submit(options, jobs, was_shed),
            Action::Finish(id, reply) => {
                self.hear(self.jobs[&id].work, reply);
                self.end_attempt(id, Some(reply));
            }
            Action::Cancel(task) | Action::Drop(task) => {
                self.stop(Ending::Cancelled, |job| job.task == task);
            }
            Action::Advance(by) => self.advance(by, started, was_shed),
            Action::SetLimit(limit) => self.limit = limit,
            Action::SetRate(rate) => self.rate = Some(changed(self.rate, rate)),
            Action::SetMeter(at, rate) => self.meters[at] = self.meters[at].with_rate(rate),
            Action::SetKey(key, own) => {
                let key = &mut self.keys[key];
                let since = key.last_start.map(|at| self.now - at);
                key.settings = own.or(self.setup.per_key).unwrap();
                key.bucket =
                    (key.settings.rate).map(|rate| Bucket::for_key(rate, key.bucket, since));
            }
            Action::PauseFor(delay) => self.hold_back(None, delay),
            Action::PauseKeyFor(key, delay) => self.hold_back(Some(key), delay),
            Action::Pause => self.is_paused = true,
            Action::Resume => self.is_paused = false,
            Action::Clear => self.stop(Ending::Cleared, |job| {
                job.state == State::Queued || !job.is_lone()
            }),
            Action::Close => {
                self.is_closed = true;
                self.stop(Ending::Closed, |job| !job.is_lone() && job.attempts == 0);
            }
            Action::Shutdown => {
                (self.is_closed, self.is_shut_down) = (true, true);
                self.stop(Ending::Closed, |_| true);
            }
        }
        self.move_up();
    }

    fn submit(&mut self, options: Options, jobs: &[Work], was_shed: impl Fn(JobId) -> bool) {
        let (task, first) = self.submitted;
        self.submitted = (task + 1, first + jobs.len());
        for (id, &work) in (first..).zip(jobs) {
            let job = Job {
                id,
                task,
                options,
                work,
                state: if options.by_key {
                    State::InSource
                } else {
                    State::Behind
                },
                deadline: None,
                attempts: 0,
                queued_in: 0,
            };
            self.jobs.insert(id, job);
        }
        match (options.form, self.is_closed) {
            (Form::Lone, false) => self.arrive(first, was_shed(first)),
            (Form::Lone, true) => self.end(first, Ending::Closed),
            (_, false) => {}
            (_, true) => {
                self.stops.push((task, Ending::Closed));
                self.leave_in_source(|job| job.task == task);
            }
        }
    }

    fn arrive(&mut self, id: JobId, was_shed: bool) {
        let job = &self.jobs[&id];
        match self.why_never(job.work) {
            Some(refusal) => self.end(id, refusal),
            None if self.is_shed(job).unwrap_or(was_shed) => self.end(id, Ending::QueueFull),
            None => self.queue(id),
        }
    }

    fn queue(&mut self, id: JobId) {
        let (step, now, job) = (self.step, self.now, self.job(id));
        job.state = State::Queued;
        job.deadline = job.options.queue_timeout.map(|wait| now + wait);
        job.queued_in = step;
    }

    pub fn pull(&mut self, id: JobId) {
        self.job(id).state = State::Behind;
        self.move_up();
    }

    /// For a job that is about to start.
    fn note_if_last_in_lane(&mut self, id: JobId) {
        let job = &self.jobs[&id];
        let mut behind = self
            .jobs
            .values()
            .filter(|other| matches!(other.state, State::Behind | State::Due(_)));
        if !behind.any(|other| other.lane() == job.lane()) {
            self.may_pull.push(job.task);
        }
    }

    fn why_never(&self, Work { weight, costs, key }: Work) -> Option<Ending> {
        let limit = self.limit;
        if weight as usize > limit {
            return Some(Ending::TooHeavy { weight, limit });
        }
        for (meter, (bucket, cost)) in self.meters.iter().zip(costs).enumerate() {
            let burst = bucket.rate.burst;
            if cost > burst {
                return Some(Ending::TooCostly { meter, cost, burst });
            }
        }
        let limit = self.keys[key?].settings.limit;
        (weight as usize > limit).then_some(Ending::TooHeavyForKey { weight, limit })
    }

    /// Refuses the queued jobs that could never start, and has the maps queue their next ones.
    fn move_up(&mut self) {
        loop {
            let refusal = |job: &Job| Some((job.id, self.why_never(job.work)?));
            let refused = self.queued().find_map(refusal);
            if let Some((id, refusal)) = refused {
                self.end(id, refusal);
                continue;
            }
            let taken = Vec::from_iter(self.queued().map(Job::lane));
            let jobs = self.jobs.values();
            let turn = |job: &Job| match job.state {
                State::Due(since) => Some((since, job.id)),
                State::Behind => Some((u64::MAX, job.id)),
                _ => None,
            };
            let next = jobs.filter(|job| !taken.contains(&job.lane()));
            match next.filter_map(turn).min() {
                Some((_, id)) => self.queue(id),
                None => return,
            }
        }
    }

    pub fn start(&mut self, id: JobId) {
        self.note_if_last_in_lane(id);
        self.is_out_of_tokens = false;
        self.starts_in_step += 1;
        let (now, job) = (self.now, self.job(id));
        job.state = State::Running;
        job.deadline = job.options.timeout.map(|run| now + run);
        job.attempts += 1;
        let (work, is_retry) = (job.work, job.attempts > 1);
        self.counts.retries += u64::from(is_retry);
        let of_key = work.key.and_then(|key| {
            self.keys[key].last_start = Some(now);
            self.keys[key].bucket.as_mut()
        });
        for bucket in self.rate.iter_mut().chain(of_key) {
            bucket.add(-1);
        }
        for (meter, cost) in self.meters.iter_mut().zip(work.costs) {
            meter.add(-i64::from(cost));
        }
        self.move_up();
    }

    fn advance(&mut self, by: u64, started: &[JobId], was_shed: impl Fn(JobId) -> bool) {
        self.now += by;
        self.delay = self.delay.saturating_sub(by);
        for key in &mut self.keys {
            key.delay = key.delay.saturating_sub(by);
            key.bucket.iter_mut().for_each(|bucket| bucket.refill(by));
        }
        let buckets = self.rate.iter_mut().chain(&mut self.meters);
        buckets.for_each(|bucket| bucket.refill(by));

        let now = self.now;
        for id in self.ids(|job| job.deadline == Some(now)) {
            let job = self.job(id);
            match job.state {
                // Its turn came on the deadline. `explain` checks that it was its turn.
                State::Queued if started.contains(&id) => {}
                State::Queued => self.end(id, Ending::QueueTimeout),
                State::Running => self.end_attempt(id, None),
                _ if job.is_lone() => self.arrive(id, was_shed(id)),
                _ => (job.state, job.deadline) = (State::Due(now), None),
            }
        }
    }

    fn hold_back(&mut self, key: Option<Key>, delay: u64) {
        let left = key.map_or(&mut self.delay, |key| &mut self.keys[key].delay);
        *left = delay.max(*left);
    }

    fn hear(&mut self, work: Work, reply: Reply) {
        if let Some(delay) = reply.retry_after {
            self.hold_back(work.key, delay);
        }
        for (index, meter) in self.meters.iter_mut().enumerate() {
            if let Some(cost) = reply.costs[index] {
                self.turns.corrected.insert(work.key);
                meter.add(i64::from(work.costs[index]) - i64::from(cost));
            }
            meter.lower_to(reply.remaining[index].unwrap_or(u32::MAX));
        }
    }

    /// Without a reply, it has timed out.
    fn end_attempt(&mut self, id: JobId, reply: Option<Reply>) {
        let outcome = reply.map_or(Outcome::Overload, |reply| reply.outcome);
        *match outcome {
            Outcome::Success => &mut self.counts.succeeded,
            Outcome::Failure => &mut self.counts.failed,
            _ => &mut self.counts.overloaded,
        } += 1;
        let job = &self.jobs[&id];
        if outcome == Outcome::Success || job.attempts == job.options.attempts || self.is_shut_down
        {
            self.end(
                id,
                reply.map_or(Ending::Timeout, |_| Ending::Replied(outcome)),
            );
        } else if self.stops.contains(&(job.task, Ending::Cleared)) {
            self.end(id, Ending::Cleared);
        } else {
            let backoff = job.options.backoff << (job.attempts - 1);
            let due = self.now + reply.and_then(|reply| reply.retry_in).unwrap_or(backoff);
            let job = self.job(id);
            (job.state, job.deadline) = (State::BackingOff, Some(due));
        }
    }

    /// Ends the jobs that it `reaches`, unless they are running.
    fn stop(&mut self, ending: Ending, reaches: impl Fn(&Job) -> bool) {
        let tasks = BTreeSet::from_iter(
            self.jobs
                .values()
                .filter(|job| reaches(job))
                .map(|job| job.task),
        );
        self.stops
            .extend(tasks.into_iter().map(|task| (task, ending)));
        self.leave_in_source(|job| {
            let is_behind = job.state == State::Behind && !job.options.by_key;
            reaches(job) && (is_behind || job.state == State::InSource)
        });
        for id in self.ids(|job| reaches(job) && job.state != State::Running) {
            self.end(id, ending);
        }
    }

    fn leave_in_source(&mut self, is_left: impl Fn(&Job) -> bool) {
        let ids = self.ids(is_left);
        let maps = BTreeSet::from_iter(ids.iter().map(|id| self.jobs[id].task));
        self.counts.optional_refusals += maps.len() as u64;
        ids.into_iter().for_each(|id| self.remove(id, None));
    }

    pub fn end(&mut self, id: JobId, ending: Ending) {
        let (job, counts) = (&self.jobs[&id], &mut self.counts);
        *match ending {
            Ending::Replied(_) => &mut counts.completed,
            // A map's input becomes a job of the pool only as it starts.
            Ending::Cancelled if !job.is_lone() && job.attempts == 0 => {
                return self.remove(id, Some(ending));
            }
            Ending::Cancelled | Ending::Timeout => &mut counts.cancelled,
            Ending::Closed => &mut counts.refusals.closed,
            Ending::QueueFull => &mut counts.refusals.queue_full,
            Ending::Cleared => &mut counts.refusals.cleared,
            Ending::QueueTimeout => &mut counts.refusals.queue_timeout,
            Ending::TooHeavy { .. } | Ending::TooHeavyForKey { .. } => {
                &mut counts.refusals.too_heavy
            }
            Ending::TooCostly { .. } => &mut counts.refusals.too_costly,
        } += 1;
        self.remove(id, Some(ending));
    }

    fn remove(&mut self, id: JobId, ending: Option<Ending>) {
        let job = self.jobs.remove(&id).unwrap();
        if job.state == State::Queued {
            self.may_pull.push(job.task);
            self.note_departure(&job);
        }
        self.owed.push(Owed {
            id,
            task: job.task,
            form: job.options.form,
            ending,
        });
    }
}
