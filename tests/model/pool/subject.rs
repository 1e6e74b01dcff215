//! The real pool, with a task for each submission, and what can be seen of it from outside.

use std::{cell::RefCell, collections::BTreeMap, future::ready, mem, rc::Rc, time::Duration};

use futures_util::{FutureExt, future::LocalBoxFuture};
use permit_pool::{
    Backoff, KeyedPool, Meter, Outcome, PerKey, Pool, PoolError, Report, Retry, SharedPool,
    Verdict,
    clock::{Clock, ManualClock},
};
use tokio::sync::oneshot;

use super::draw::Draw;
use super::scenario::*;
use crate::support::Task;

pub const METER_NAMES: [Meter; METERS] = [Meter::new("first"), Meter::new("second")];

type Output = Result<Reply, Reply>;

#[derive(Default)]
pub struct Seen {
    /// In this step.
    pub events: Events,
    pub running: BTreeMap<JobId, Option<oneshot::Sender<Reply>>>,
    /// Until the model has accounted for them.
    pub results: BTreeMap<JobId, Ending>,
}

pub struct Subject {
    clock: ManualClock,
    pub pool: SharedPool<ManualClock>,
    keyed: Option<KeyedPool<Key, ManualClock>>,
    meters: usize,
    pub seen: Rc<RefCell<Seen>>,
    pub tasks: BTreeMap<TaskId, Task<LocalBoxFuture<'static, ()>>>,
    signals: Vec<Option<oneshot::Sender<()>>>,
    jobs: usize,
    /// Picks which of the woken tasks is polled next.
    random: fastrand::Rng,
}

fn per_key(settings: KeySettings) -> PerKey {
    let per_key = PerKey::new(settings.limit).max_queued(settings.max_queued);
    let per_key = per_key.share(settings.share);
    let rate = settings.rate;
    rate.map_or(per_key, |rate| per_key.rate(rate.quota()))
}

async fn attempt(seen: Rc<RefCell<Seen>>, id: JobId) -> Output {
    let (send, reply) = oneshot::channel();
    seen.borrow_mut().events.started.push(id);
    seen.borrow_mut().running.insert(id, Some(send));
    scopeguard::defer!(drop(seen.borrow_mut().running.remove(&id)));
    let reply = reply.await.unwrap();
    match reply.outcome {
        Outcome::Success => Ok(reply),
        _ => Err(reply),
    }
}

fn report((Ok(reply) | Err(reply)): &Output) -> Report {
    let mut report = Report::new(reply.outcome);
    for (index, meter) in METER_NAMES.into_iter().enumerate() {
        report = reply.costs[index].map_or(report, |cost| report.cost(meter, cost));
        report = reply.remaining[index].map_or(report, |left| report.remaining(meter, left));
    }
    let delay = reply.retry_after.map(Duration::from_nanos);
    delay.map_or(report, |delay| report.retry_after(delay))
}

fn verdict(reply: &Reply) -> Verdict {
    let delay = reply.retry_in.map(Duration::from_nanos);
    delay.map_or(Verdict::Backoff, Verdict::After)
}

fn ending(result: Result<Output, PoolError>) -> Ending {
    match result {
        Ok(Ok(reply) | Err(reply)) => Ending::Replied(reply.outcome),
        Err(PoolError::Closed) => Ending::Closed,
        Err(PoolError::QueueFull) => Ending::QueueFull,
        Err(PoolError::Cleared) => Ending::Cleared,
        Err(PoolError::Cancelled) => Ending::Cancelled,
        Err(PoolError::QueueTimeout) => Ending::QueueTimeout,
        Err(PoolError::Timeout) => Ending::Timeout,
        Err(PoolError::TooHeavy { weight, limit, .. }) => Ending::TooHeavy { weight, limit },
        Err(PoolError::TooHeavyForKey { weight, limit, .. }) => {
            Ending::TooHeavyForKey { weight, limit }
        }
        Err(PoolError::TooCostly {
            meter, cost, burst, ..
        }) => {
            let meter = METER_NAMES.iter().position(|&name| name == meter).unwrap();
            Ending::TooCostly { meter, cost, burst }
        }
        Err(other) => panic!("no scenario leads to {other:?}"),
    }
}

impl Subject {
    pub fn new(setup: &Setup, seed: u64) -> Self {
        let clock = ManualClock::new();
        let mut builder = Pool::builder(setup.limit).clock(clock.clone());
        if let Some(max) = setup.max_queued {
            builder = builder.max_queued(max);
        }
        if let Some([low, normal, high]) = setup.shares {
            builder = builder.shares(high, normal, low);
        }
        if let Some(rate) = setup.rate {
            builder = builder.rate(rate.quota());
        }
        for (meter, rate) in METER_NAMES.into_iter().zip(&setup.meters) {
            builder = builder.meter(meter, rate.quota());
        }
        let pool = builder.build().shared();
        Self {
            clock,
            keyed: setup.per_key.map(|settings| pool.keyed(per_key(settings))),
            pool,
            meters: setup.meters.len(),
            seen: Rc::default(),
            tasks: BTreeMap::new(),
            signals: Vec::new(),
            jobs: 0,
            random: fastrand::Rng::with_seed(seed),
        }
    }

    pub fn keyed(&self) -> &KeyedPool<Key, ManualClock> {
        self.keyed.as_ref().expect("the pool has keys")
    }

    pub fn next_alarm(&self) -> Option<u64> {
        Some((self.clock.next_deadline()? - self.clock.now()).as_nanos() as u64)
    }

    /// Acts, and polls the tasks that are woken until none is.
    pub fn step(&mut self, action: &Action) -> Events {
        self.act(action);
        for _ in 0..10_000 {
            let woken = self.tasks.iter().filter(|(_, task)| task.is_woken());
            let Some(id) = self.random.pick(Vec::from_iter(woken.map(|(&id, _)| id))) else {
                return mem::take(&mut self.seen.borrow_mut().events);
            };
            if self.tasks.get_mut(&id).unwrap().poll().is_ready() {
                self.tasks.remove(&id);
            }
        }
        panic!("the tasks wake each other for ever");
    }

    fn act(&mut self, action: &Action) {
        let pool = &self.pool;
        match *action {
            Action::Submit(options, ref jobs) => {
                let id = self.signals.len();
                let mut task = Task::new(self.submit(options, jobs));
                if task.poll().is_pending() {
                    self.tasks.insert(id, task);
                }
            }
            Action::Finish(id, reply) => {
                let send = self.seen.borrow_mut().running.get_mut(&id).unwrap().take();
                send.unwrap().send(reply).unwrap();
            }
            Action::Cancel(task) => self.signals[task] = None,
            Action::Drop(task) => drop(self.tasks.remove(&task)),
            Action::Advance(by) => self.clock.advance(Duration::from_nanos(by)),
            Action::SetLimit(limit) => pool.set_limit(limit),
            Action::SetRate(rate) => pool.set_rate(rate.quota()),
            Action::SetMeter(at, rate) => pool.set_meter(METER_NAMES[at], rate.quota()).unwrap(),
            Action::SetKey(key, Some(settings)) => self.keyed().set_key(key, per_key(settings)),
            Action::SetKey(key, None) => self.keyed().reset_key(&key),
            Action::PauseFor(delay) => pool.pause_for(Duration::from_nanos(delay)),
            Action::PauseKeyFor(key, delay) => {
                let delay = Duration::from_nanos(delay);
                self.keyed().pause_key_for(&key, delay).unwrap();
            }
            Action::Pause => pool.pause(),
            Action::Resume => pool.resume(),
            Action::Clear => pool.clear(),
            Action::Close => pool.close(),
            Action::Shutdown => pool.shutdown(),
        }
    }

    fn submit(&mut self, options: Options, jobs: &[Work]) -> LocalBoxFuture<'static, ()> {
        let inputs = Vec::from_iter((self.jobs..).zip(jobs.iter().copied()));
        let (first_id, first) = inputs[0];
        self.jobs += jobs.len();
        let (cancel, signal) = oneshot::channel();
        self.signals.push(Some(cancel));

        let seen = self.seen.clone();
        let note_pull = move |&(id, _): &(JobId, Work)| seen.borrow_mut().events.pulled.push(id);
        let inputs = inputs.into_iter().inspect(note_pull);
        let seen = self.seen.clone();
        let run = move |(id, _): (JobId, Work)| attempt(seen.clone(), id);
        let seen = self.seen.clone();
        let deliver = move |(id, result)| {
            let earlier = seen.borrow_mut().results.insert(id, ending(result));
            assert_eq!(earlier, None, "job {id} has two results");
        };
        let backoff = Backoff::exponential(Duration::from_nanos(options.backoff)).jitter(false);
        let retry = Retry::new(backoff).attempts(options.attempts).when(verdict);
        let or_never = |nanos: Option<u64>| nanos.map_or(Duration::MAX, Duration::from_nanos);
        // A map's type has a closure for each meter, so one that the pool lacks repeats the first.
        let meter = |index: usize| index.min(self.meters.saturating_sub(1));
        let cost = |index| move |(_, work): &(JobId, Work)| work.costs[index];

        // These are macros because each option changes the type of the job or the map.
        macro_rules! with_options {
            ($job:expr) => {
                $job.priority(options.priority)
                    .queue_timeout(or_never(options.queue_timeout))
                    .timeout(or_never(options.timeout))
                    .report(report)
                    .cancel_on(signal)
            };
        }
        macro_rules! lone {
            ($job:expr) => {{
                let mut job = with_options!($job).weight(first.weight);
                for index in 0..self.meters {
                    job = job.cost(METER_NAMES[index], first.costs[index]);
                }
                let run = move || run((first_id, first));
                let deliver = move |result| deliver((first_id, result));
                match options.attempts {
                    1 => job.spawn_limited(run()).map(deliver).boxed_local(),
                    _ => job.retry(retry, run).map(deliver).boxed_local(),
                }
            }};
        }
        macro_rules! in_its_form {
            ($map:expr) => {
                match options.form {
                    Form::ForEach => $map
                        .for_each(move |item| ready(deliver(item)))
                        .boxed_local(),
                    _ => $map
                        .into_future()
                        .map(move |items| items.into_iter().for_each(deliver))
                        .boxed_local(),
                }
            };
        }
        macro_rules! with_retries {
            ($map:expr) => {
                match options.attempts {
                    1 => in_its_form!($map),
                    _ => in_its_form!($map.retry(retry)),
                }
            };
        }
        macro_rules! map {
            ($job:expr $(, $key_by:expr)?) => {{
                let map = with_options!($job).map(inputs, run)$(.key_by($key_by))?;
                let map = map.weight_by(|(_, work)| work.weight).label_by(|&(id, _)| id);
                match self.meters {
                    0 => with_retries!(map),
                    _ => with_retries!(map
                        .cost_by(METER_NAMES[0], cost(0))
                        .cost_by(METER_NAMES[meter(1)], cost(meter(1)))),
                }
            }};
        }
        let pool = &self.pool;
        match (options.form, first.key) {
            (Form::Lone, None) => lone!(pool.job()),
            (Form::Lone, Some(key)) => lone!(self.keyed().job().key(&key)),
            (_, None) => map!(pool.job()),
            _ if options.by_key => map!(self.keyed().job(), |(_, work)| work.key.unwrap()),
            (_, Some(key)) => map!(self.keyed().job().key(&key)),
        }
    }
}
