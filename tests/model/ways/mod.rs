//! Keys' meters, plans, adaptive limits, second keys and upstreams, with all else that a keyed pool has.
//! No limit is passed, no job waits while it could start, and none starves.
//!
//! The steps have weights, priorities, retries, reports, maps, streams, steering, and tasks that stop being
//! polled. Each start is checked against the model's own account of every limit on the job's way. After
//! each step, a job may wait only in a line which some job's lack of room holds up. At the end every job
//! must finish beside an endless supply of light ones.

mod limit;
mod world;

use std::{
    cell::{Cell, RefCell},
    pin::Pin,
    rc::Rc,
    time::Duration,
};

use fastrand::Rng;
use futures_util::StreamExt;
use permit_pool::{
    Adaptive, Backoff, Outcome, Pool, Priority, Retry,
    clock::{Clock, ManualClock},
};

use crate::support::{Task, ms};
use limit::{Limit, METERS, Need, Settings, quota};
use world::{Job, KEYS, POOL, Reply, SECOND_KEYS, State, UPSTREAMS, Work, World};

const AT_ONCE: Retry = Retry::new(Backoff::exponential(Duration::ZERO).jitter(false));

type Boxed = Pin<Box<dyn Future<Output = ()>>>;

/// Each seed leaves some features out, so that the others get long queues.
#[derive(Debug)]
struct Draw {
    random: Rng,
    max_weight: u32,
    priorities: u32,
    has_quotas: bool,
    adapts: bool,
    freezes: bool,
}

impl Draw {
    fn one_in(&mut self, count: u32) -> bool {
        self.random.u32(..count) == 0
    }

    /// `Rng::usize` draws differently on 32-bit targets.
    fn pick<T: Clone>(&mut self, all: &[T]) -> Option<T> {
        all.get(self.random.u32(..all.len().max(1) as u32) as usize)
            .cloned()
    }

    fn time(&mut self, most: u32) -> Duration {
        ms(10) * self.random.u32(1..=most)
    }

    fn settings(&mut self, limit: usize) -> Settings {
        Settings {
            slots: self.random.u32(1..5),
            is_adaptive: self.adapts && self.one_in(3),
            share: if KEYS.contains(&limit) {
                self.random.u16(1..4)
            } else {
                1
            },
            quotas: [1, 2, 2].map(|least| {
                let is_there = self.has_quotas && self.one_in(3);
                is_there.then(|| {
                    (
                        10 * self.random.u32(1..5),
                        self.random.u32(least..least + 4),
                    )
                })
            }),
        }
    }

    fn work(&mut self) -> Work {
        let priorities = [Priority::Low, Priority::Normal, Priority::High];
        Work {
            key: self.pick(&KEYS).unwrap(),
            second: self.pick(&SECOND_KEYS).filter(|_| self.random.bool()),
            is_via: self.random.bool(),
            priority: self.pick(&priorities[..self.priorities as usize]).unwrap(),
            need: Need {
                weight: self.random.u32(1..=self.max_weight),
                costs: [1, self.random.u32(..4), self.random.u32(..3)],
            },
        }
    }

    fn reply(&mut self) -> Reply {
        let outcomes = [
            Outcome::Success,
            Outcome::Success,
            Outcome::Failure,
            Outcome::Overload,
        ];
        Reply {
            outcome: self.pick(&outcomes).unwrap(),
            delay: self.time(9) * u32::from(self.has_quotas && self.one_in(6)),
            cost: self.one_in(3).then(|| self.random.u32(..6)),
            remaining: self.one_in(6).then(|| self.random.u32(..3)),
        }
    }
}

struct Scenario {
    draw: Draw,
    clock: ManualClock,
    world: Rc<World>,
    jobs: Vec<Rc<Job>>,
    tasks: Vec<Option<Task<Boxed>>>,
    /// The tasks that are kept and not polled.
    frozen: Rc<RefCell<Vec<usize>>>,
    defaults: Settings,
    /// For each key with settings of its own, when they end.
    own_until: [Option<Duration>; 3],
    plans: [Option<Settings>; 3],
    history: Vec<String>,
}

impl Scenario {
    fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let mut draw = Draw {
            max_weight: random.u32(1..3),
            priorities: random.u32(1..4),
            has_quotas: random.u32(..4) > 0,
            adapts: random.bool(),
            freezes: random.u32(..3) == 0,
            random,
        };
        let mut all = Vec::from_iter((0..=POOL).map(|limit| draw.settings(limit)));
        (all[1], all[2], all[4]) = (all[0], all[0], all[3]);
        all[POOL].slots += 2;
        // So that no meter is unknown.
        for at in [1, 2] {
            all[POOL].quotas[at].get_or_insert((1, 1_000));
        }
        let (clock, Settings { slots, quotas, .. }) = (ManualClock::new(), all[POOL]);
        let mut pool = Pool::builder(slots as usize).clock(clock.clone());
        pool = pool.meter(METERS[0], quota(quotas[1].unwrap()));
        // The second is not the pool's if every other default has it.
        match [0, 3, 5].iter().all(|&at| all[at].quotas[2].is_some()) {
            true => all[POOL].quotas[2] = None,
            false => pool = pool.meter(METERS[1], quota(quotas[2].unwrap())),
        }
        if let Some(rate) = quotas[0] {
            pool = pool.rate(quota(rate));
        }
        if all[POOL].is_adaptive {
            pool = pool.adaptive(Adaptive::aimd(1..=slots as usize));
        }
        if draw.random.bool() {
            pool = pool.shares(3, 2, 1);
        }
        let keys = pool.build().keyed(all[0].per_key());
        let world = World {
            second_keys: keys.second_keys(all[3].per_key()),
            upstreams: keys.upstreams(UPSTREAMS.map(|at| all[at].per_key())),
            keys,
            limits: RefCell::new(all.iter().copied().map(Limit::new).collect()),
            most_slots: RefCell::default(),
            has_settled: Cell::new(true),
        };
        Self {
            history: vec![format!("{draw:?} {all:?}")],
            draw,
            clock,
            world: Rc::new(world),
            jobs: Vec::new(),
            tasks: Vec::new(),
            frozen: Rc::default(),
            defaults: all[0],
            own_until: [None; 3],
            plans: [None; 3],
        }
    }

    fn add_job(&mut self, work: Work, attempts: u32) -> Rc<Job> {
        self.history.push(format!(
            "job {} of task {}: {work:?}",
            self.jobs.len(),
            self.tasks.len()
        ));
        self.jobs.push(Rc::new(Job {
            work,
            task: self.tasks.len(),
            state: Cell::new(State::Waiting),
            attempts: Cell::new(attempts),
            reply: Cell::new(None),
            waker: Cell::new(None),
        }));
        self.jobs.last().unwrap().clone()
    }

    fn spawn(&mut self, future: impl Future<Output = ()> + 'static) {
        let mut task = Task::new(Box::pin(future) as Boxed);
        self.tasks.push(task.poll().is_pending().then_some(task));
    }

    fn submit(&mut self, work: Work, queue_timeout: Duration) {
        let (world, job) = (self.world.clone(), self.add_job(work, 2));
        let [_, first, second] = work.need.costs;
        let options = world
            .keys
            .job()
            .key(&work.key)
            .weight(work.need.weight)
            .priority(work.priority);
        let mut options = options
            .cost(METERS[0], first)
            .cost(METERS[1], second)
            .queue_timeout(queue_timeout);
        if let Some(key) = work.second {
            options = options.also(&world.second_keys, &key);
        }
        let (options, retry) = (options.report(Reply::report), AT_ONCE.attempts(2));
        self.spawn(async move {
            let result = match work.is_via {
                true => {
                    options
                        .via(&world.upstreams)
                        .retry(retry, |at| world.attempt(&job, Some(at)))
                        .await
                }
                false => options.retry(retry, || world.attempt(&job, None)).await,
            };
            world.note_result(&job, result);
        });
    }

    fn map(&mut self) {
        let jobs = Vec::from_iter((0..self.draw.random.u32(1..7)).map(|_| {
            let (second, work) = (self.draw.pick(&SECOND_KEYS), self.draw.work());
            self.add_job(
                Work {
                    second,
                    is_via: false,
                    ..work
                },
                2,
            )
        }));
        let (world, frozen, task) = (self.world.clone(), self.frozen.clone(), self.tasks.len());
        let (is_stream, freezes) = (
            self.draw.random.bool(),
            self.draw.freezes && self.draw.random.bool(),
        );
        self.history
            .push(format!("a map: stream {is_stream}, freezes {freezes}"));
        self.spawn(async move {
            let map = (world.keys.job().report(Reply::report))
                .map(jobs, |job| world.attempt(&job, None))
                .key_by(|job| job.work.key)
                .also_by(&world.second_keys, |job| job.work.second.unwrap())
                .priority_by(|job| job.work.priority)
                .weight_by(|job| job.work.need.weight)
                .cost_by(METERS[0], |job| job.work.need.costs[1])
                .cost_by(METERS[1], |job| job.work.need.costs[2])
                .label_by(Rc::clone)
                .retry(AT_ONCE.attempts(2));
            if !is_stream {
                return map
                    .for_each_mut(async |(job, result)| world.note_result(&job, result))
                    .await;
            }
            let mut results = map.unordered();
            while let Some((job, result)) = results.next().await {
                world.note_result(&job, result);
                if freezes {
                    frozen.borrow_mut().push(task);
                    world.has_settled.set(false);
                    smol::future::yield_now().await;
                }
            }
        });
    }

    fn live_jobs(&self, state: State) -> Vec<Rc<Job>> {
        let is_live =
            |job: &Job| self.tasks[job.task].is_some() && !self.frozen.borrow().contains(&job.task);
        let jobs = self
            .jobs
            .iter()
            .filter(|job| job.state.get() == state && is_live(job));
        jobs.cloned().collect()
    }

    fn finish_one(&mut self, reply: Reply) -> bool {
        let running = self.live_jobs(State::Running);
        let finish = |job: Rc<Job>| {
            self.history.push(format!(
                "{:?} of task {} ends: {reply:?}",
                job.work, job.task
            ));
            job.reply.set(Some(reply));
            job.waker.take().into_iter().for_each(|waker| waker.wake());
        };
        self.draw.pick(&running).map(finish).is_some()
    }

    fn set(&mut self, limit: usize, settings: Settings) {
        self.world.limits.borrow_mut()[limit].set(settings);
    }

    fn steer(&mut self) {
        let (world, limit) = (
            self.world.clone(),
            self.draw.random.u32(..POOL as u32) as usize,
        );
        let (mut settings, time) = (self.draw.settings(limit), self.draw.time(20));
        let (way, upstream) = (self.draw.random.u32(..7), limit.wrapping_sub(UPSTREAMS[0]));
        if way == 3 {
            // Or a meter could become unknown.
            settings.quotas[2] = settings.quotas[2].or(self.defaults.quotas[2]);
        }
        self.history.push(format!(
            "steer {limit} in way {way}: {settings:?}, {time:?}"
        ));
        let (per_key, is_key) = (settings.per_key(), KEYS.contains(&limit));
        match way {
            5 | 6 => {
                let delay = &mut world.limits.borrow_mut()[limit].delay;
                *delay = if way == 5 {
                    time.max(*delay)
                } else {
                    Duration::ZERO
                };
                match (way, is_key, upstream < 2) {
                    (5, true, _) => world.keys.pause_key_for(&limit, time).unwrap(),
                    (5, _, true) => world.upstreams.pause_for(upstream, time),
                    (5, ..) => world.second_keys.pause_key_for(&limit, time).unwrap(),
                    (_, true, _) => world.keys.end_key_delay(&limit),
                    (_, _, true) => world.upstreams.end_delay(upstream),
                    _ => world.second_keys.end_key_delay(&limit),
                }
                return;
            }
            _ if upstream < 2 => world.upstreams.set(upstream, per_key).unwrap(),
            _ if !is_key => world.second_keys.set_key(limit, per_key),
            0 => {
                world.keys.set_key(limit, per_key);
                self.own_until[limit] = Some(Duration::MAX);
            }
            1 => {
                world.keys.set_key_for(limit, per_key, time).unwrap();
                self.own_until[limit] = Some(self.clock.now() + time);
            }
            2 => {
                drop(world.keys.job().key(&limit).key_settings(per_key));
                self.plans[limit] = Some(settings);
                if self.own_until[limit].is_some() {
                    return;
                }
            }
            3 => {
                world.keys.set_default(per_key);
                self.defaults = settings;
                for key in KEYS {
                    if self.own_until[key].is_none() && self.plans[key].is_none() {
                        self.set(key, settings);
                    }
                }
                return;
            }
            _ => {
                world.keys.reset_key(&limit);
                (self.own_until[limit], self.plans[limit], settings) = (None, None, self.defaults);
            }
        }
        self.set(limit, settings);
    }

    /// Polls the tasks that are woken, in any order, until none is.
    fn catch_up(&mut self) {
        for _ in 0..10_000 {
            for limit in 0..=POOL {
                let most = &mut self.world.most_slots.borrow_mut()[limit];
                *most = self.world.slots(limit).0.max(*most);
            }
            let is_due = |&at: &usize| {
                self.tasks[at].as_ref().is_some_and(Task::is_woken)
                    && !self.frozen.borrow().contains(&at)
            };
            let woken = Vec::from_iter((0..self.tasks.len()).filter(is_due));
            let Some(at) = self.draw.pick(&woken) else {
                return self.check();
            };
            self.tasks[at].take_if(|task| task.poll().is_ready());
        }
        panic!("the tasks wake each other for ever");
    }

    fn check(&self) {
        if !self.frozen.borrow().is_empty() {
            return;
        }
        self.world.has_settled.set(true);
        *self.world.most_slots.borrow_mut() =
            std::array::from_fn(|limit| self.world.slots(limit).0);
        for limit in 0..POOL {
            self.world.limits.borrow()[limit].assert_shown_by(self.world.stats(limit));
        }
        self.assert_none_could_start();
    }

    fn assert_none_could_start(&self) {
        let waiting = Vec::from_iter(self.live_jobs(State::Waiting).iter().map(|job| job.work));
        self.world.assert_none_could_start(&waiting);
    }

    /// Every timer is served on time.
    fn pass(&mut self, time: Duration) {
        self.history.push(format!("{time:?} pass"));
        let end = self.clock.now() + time;
        while self.clock.now() < end {
            let alarms = self
                .own_until
                .into_iter()
                .flatten()
                .chain(self.clock.next_deadline());
            let step = alarms.fold(end, Duration::min) - self.clock.now();
            self.clock.advance(step);
            self.world
                .limits
                .borrow_mut()
                .iter_mut()
                .for_each(|limit| limit.pass(step));
            for key in KEYS {
                if self.own_until[key]
                    .take_if(|until| *until <= self.clock.now())
                    .is_some()
                {
                    self.set(key, self.plans[key].unwrap_or(self.defaults));
                }
            }
            self.catch_up();
        }
    }

    fn step(&mut self) {
        let open = Vec::from_iter((0..self.tasks.len()).filter(|&at| self.tasks[at].is_some()));
        let (any, work, time) = (self.draw.pick(&open), self.draw.work(), self.draw.time(8));
        match (self.draw.random.u32(..100), any) {
            (0..28, _) => self.submit(work, Duration::MAX),
            (28..32, _) => self.submit(work, time),
            (32..38, _) => self.map(),
            (38..66, _) => {
                let reply = self.draw.reply();
                self.finish_one(reply);
            }
            (66..80, _) => self.pass(time),
            (80..90, _) => self.steer(),
            (90..94, Some(task)) => {
                self.history.push(format!("task {task} is dropped"));
                self.tasks[task] = None;
            }
            (94..98, Some(task)) if self.draw.freezes => {
                self.history.push(format!("task {task} freezes"));
                self.frozen.borrow_mut().push(task);
                self.world.has_settled.set(false);
            }
            _ => self.thaw(),
        }
        self.catch_up();
    }

    fn thaw(&mut self) {
        self.history.push("all thaw".into());
        self.frozen.borrow_mut().clear();
    }

    fn drain(&mut self) {
        let success = Reply {
            outcome: Outcome::Success,
            delay: Duration::ZERO,
            cost: None,
            remaining: None,
        };
        // Futures that are kept hold up nobody beyond their own slots.
        let mut idle = Duration::ZERO;
        while !self.frozen.borrow().is_empty() && idle < ms(20_000) {
            self.pass(ms(500));
            idle += ms(500);
            while self.finish_one(success) {
                self.catch_up();
                idle = Duration::ZERO;
            }
        }
        self.assert_none_could_start();

        // Nobody starves beside an endless supply of light jobs.
        let tasks = self.tasks.len();
        for _ in 0..2_000 {
            self.thaw();
            self.catch_up();
            if self.tasks[..tasks].iter().all(Option::is_none) {
                self.tasks.clear();
                assert!((0..=POOL).all(|limit| self.world.slots(limit).1 == 0));
                return;
            }
            while self.tasks[tasks..].iter().flatten().count() < 6 {
                let (priority, need) = (
                    Priority::Low,
                    Need {
                        weight: 1,
                        costs: [1; 3],
                    },
                );
                let work = Work {
                    priority,
                    need,
                    ..self.draw.work()
                };
                self.submit(work, Duration::MAX);
            }
            self.catch_up();
            if !self.finish_one(success) {
                self.pass(ms(10));
            }
        }
        panic!("a job starves");
    }
}

#[test]
fn no_limit_is_passed_no_job_waits_while_it_could_start_and_none_starves() {
    for seed in crate::seeds(150) {
        let mut scenario = scopeguard::guard(Scenario::new(seed), |scenario| {
            if std::thread::panicking() {
                println!("seed {seed}:\n{}", scenario.history.join("\n"));
            }
        });
        // A key that left would forget its plan and its last start.
        let world = scenario.world.clone();
        let held = KEYS.map(|key| {
            SECOND_KEYS.map(|second| world.keys.job().key(&key).also(&world.second_keys, &second))
        });
        (0..50).for_each(|_| scenario.step());
        scenario.drain();
        drop(held);
    }
}
