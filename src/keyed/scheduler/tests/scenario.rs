//! Draws a pool and its steps, and plays the futures and an executor that is slow and unfair.
//! Each seed leaves some features out, so that the others get long queues.

use core::time::Duration;
use std::{collections::BTreeMap, println, vec::Vec};

use fastrand::Rng;

use super::{
    super::JobRequest,
    model::{KeySettings, Lack, TaskId},
    pair::Pair,
    pool::{Bucket, FakePool},
};
use crate::{
    clock::GRACE,
    policy::{JobCosts, RATE, Shares},
    pool::Role,
    queue::Priority,
};

const STEPS: usize = 50;
const KEYS: u32 = 3;

#[derive(Clone, Copy, Debug)]
struct Work {
    key: usize,
    priority: Priority,
    weight: u32,
    cost: u32,
}

#[derive(Clone, Debug)]
enum Step {
    Submit(Work),
    TryStart(Work),
    /// A stream yields after each decision.
    Map {
        inputs: Vec<Work>,
        is_stream: bool,
    },
    /// For a map this is one turn of the lock, so other steps come between those of one poll.
    Poll(TaskId),
    /// Polls all that are woken, until none is.
    CatchUp,
    NeverPoll(TaskId),
    TimeOut(TaskId),
    Drop(TaskId),
    Release(usize),
    Pass(Duration),
    SetLimit(u32),
    SetRate(Bucket),
    /// A true cost.
    Charge(u32),
    PauseFor(Duration),
    SetPaused(bool),
    Clear,
    SetKey(usize, KeySettings),
    PauseKeyFor(usize, Duration),
}

struct Map {
    inputs: Vec<Work>,
    is_stream: bool,
    is_being_polled: bool,
}

/// The dice, and the features of this seed.
#[derive(Debug)]
struct Draw {
    random: Rng,
    max_weight: u32,
    priorities: u32,
    has_timers: bool,
    has_maps: bool,
    is_steered: bool,
    has_dead_tasks: bool,
}

impl Draw {
    fn one_in(&mut self, count: u32) -> bool {
        self.random.u32(..count) == 0
    }

    /// `Rng::usize` draws differently on 32-bit targets.
    fn index(&mut self, len: usize) -> Option<usize> {
        (len > 0).then(|| self.random.u32(..len as u32) as usize)
    }

    /// It is coarse, so that events often fall together.
    fn time(&mut self, most: u32) -> Duration {
        Duration::from_millis(10) * self.random.u32(1..=most)
    }

    fn rate(&mut self) -> Bucket {
        Bucket::full(self.time(8), self.random.u32(1..4))
    }

    fn key(&mut self) -> KeySettings {
        KeySettings {
            limit: self.random.u32(1..5),
            share: self.random.u16(1..4),
            rate: (self.has_timers && self.one_in(3)).then(|| self.rate()),
        }
    }

    fn work(&mut self) -> Work {
        let priorities = [Priority::Normal, Priority::Low, Priority::High];
        Work {
            key: self.random.u32(..=KEYS) as usize,
            priority: priorities[self.random.u32(..self.priorities) as usize],
            weight: self.random.u32(1..=self.max_weight),
            cost: self.random.u32(..5),
        }
    }

    fn step(&mut self, pair: &Pair) -> Option<Step> {
        let any = self.index(pair.tasks.len()).map(|at| pair.tasks[at].id);
        Some(match self.random.u32(..100) {
            0..20 => Step::Submit(self.work()),
            20..22 => Step::TryStart(self.work()),
            22..28 if self.has_maps => {
                let (priority, count) = (self.work().priority, self.random.u32(1..7));
                let inputs = (0..count)
                    .map(|_| Work {
                        priority,
                        ..self.work()
                    })
                    .collect();
                Step::Map {
                    inputs,
                    is_stream: self.random.bool(),
                }
            }
            28..48 => {
                let woken = Vec::from_iter(pair.tasks.iter().filter(|task| task.due <= pair.now));
                Step::Poll(woken[self.index(woken.len())?].id)
            }
            48..50 => Step::Poll(any?),
            50..55 => Step::CatchUp,
            55..57 if self.has_dead_tasks => Step::NeverPoll(any?),
            57..59 => Step::TimeOut(any.filter(|&task| pair.model.tasks[task].is_map)?),
            59..62 => Step::Drop(any?),
            62..78 => Step::Release(self.index(pair.model.running.len())?),
            78..86 => Step::Pass(self.time(4)),
            86..90 => Step::Pass(self.time(25)),
            90..94 if pair.model.pool.is_paused => Step::SetPaused(false),
            90.. if self.is_steered => self.steering()?,
            _ => return None,
        })
    }

    fn steering(&mut self) -> Option<Step> {
        let key = self.random.u32(1..=KEYS) as usize;
        Some(match self.random.u32(..20) {
            0..4 => Step::SetLimit(self.random.u32(1..6)),
            4..9 => Step::SetKey(key, self.key()),
            9..11 => Step::SetPaused(true),
            11 => Step::Clear,
            _ if !self.has_timers => return None,
            12 => Step::SetRate(self.rate()),
            13..15 => Step::Charge(self.random.u32(1..9)),
            15..17 => Step::PauseFor(self.time(30)),
            _ => Step::PauseKeyFor(key, self.time(30)),
        })
    }
}

struct Scenario {
    draw: Draw,
    pair: Pair,
    maps: BTreeMap<TaskId, Map>,
    dead: Vec<TaskId>,
    history: Vec<Step>,
}

pub(super) fn run(seed: u64) {
    let mut random = Rng::with_seed(seed);
    let mut draw = Draw {
        max_weight: random.u32(1..4),
        priorities: random.u32(1..4),
        has_timers: random.u32(..4) > 0,
        has_maps: random.u32(..3) > 0,
        is_steered: random.u32(..3) > 0,
        has_dead_tasks: random.bool(),
        random,
    };
    let pool = FakePool {
        limit: draw.random.u32(draw.max_weight..6),
        rate: (draw.has_timers && draw.one_in(3)).then(|| draw.rate()),
        meter: (draw.has_timers && draw.one_in(3)).then(|| Bucket::full(draw.time(2), 6)),
        ..FakePool::default()
    };
    let shares = draw
        .one_in(2)
        .then(|| [(); 3].map(|()| draw.random.u16(1..5)));
    let keys = [(); KEYS as usize].map(|()| draw.key());
    let by_priority = shares.map(|[high, normal, low]| Shares::new(high, normal, low).unwrap());
    let scenario = Scenario {
        draw,
        pair: Pair::new(pool, by_priority.unwrap_or(Shares::STRICT), &keys),
        maps: BTreeMap::new(),
        dead: Vec::new(),
        history: Vec::new(),
    };
    let mut scenario = scopeguard::guard(scenario, |scenario| {
        if std::thread::panicking() {
            println!("seed {seed}: {pool:?}, shares {shares:?}, keys from 1 on {keys:?}");
            scenario
                .history
                .iter()
                .for_each(|step| println!("{step:?}"));
        }
    });
    for _ in 0..STEPS {
        let Scenario { draw, pair, .. } = &mut *scenario;
        let step = core::iter::repeat_with(|| draw.step(pair)).flatten().next();
        scenario.play(step.unwrap());
    }
    scenario.drain();
}

impl Scenario {
    fn request(&self, work: Work, role: Role) -> JobRequest {
        let mut costs = JobCosts::default();
        (costs[0], costs[RATE]) = (work.cost, 1);
        JobRequest {
            key: self.pair.keys[work.key],
            way: None,
            priority: work.priority,
            weight: work.weight,
            costs,
            epoch: self.pair.model.pool.epoch,
            role,
        }
    }

    fn play(&mut self, step: Step) {
        self.history.push(step.clone());
        let pair = &mut self.pair;
        match step {
            // These are no call of the scheduler.
            Step::Pass(time) => return pair.pass(time),
            Step::NeverPoll(task) => return self.dead.push(task),
            Step::Poll(task) | Step::TimeOut(task) if self.dead.contains(&task) => return,
            Step::CatchUp => return self.catch_up(),

            Step::Submit(work) => {
                let request = self.request(work, Role::Job);
                if self.pair.start_newcomer(&request) == Ok(false) {
                    let task = self.pair.open_task(false);
                    self.pair.enqueue(task, request);
                    self.poll_lone(task);
                }
            }
            Step::TryStart(work) => self.pair.try_start(&self.request(work, Role::Job)),
            Step::Map { inputs, is_stream } => {
                let task = pair.open_task(true);
                self.maps.insert(
                    task,
                    Map {
                        inputs,
                        is_stream,
                        is_being_polled: true,
                    },
                );
                self.poll_map(task);
            }
            Step::Poll(task) if pair.model.tasks[task].is_map => self.poll_map(task),
            Step::Poll(task) => self.poll_lone(task),
            Step::TimeOut(task) => {
                self.maps.get_mut(&task).unwrap().is_being_polled = true;
                let oldest = pair.task(task).waiters.first().copied();
                if let (None, Some(oldest)) = (pair.poll(task), oldest) {
                    pair.time_out(oldest);
                }
            }
            Step::Drop(task) => pair.close_task(task),
            Step::Release(at) => pair.release(at),
            Step::SetLimit(limit) => pair.steer(|pool| pool.limit = limit),
            Step::SetRate(rate) => pair.steer(|pool| pool.rate = Some(rate.after(pool.rate))),
            Step::Charge(cost) => {
                pair.steer(|pool| pool.meter.iter_mut().for_each(|meter| meter.take(cost)))
            }
            Step::PauseFor(delay) => pair.steer(|pool| pool.delay = pool.delay.max(delay)),
            Step::SetPaused(is_paused) => pair.steer(|pool| pool.is_paused = is_paused),
            Step::Clear => pair.steer(|pool| pool.epoch += 1),
            Step::SetKey(key, settings) => pair.set_key(key, settings),
            Step::PauseKeyFor(key, delay) => pair.pause_key_for(key, delay),
        }
        self.pair.finish();
    }

    fn poll_lone(&mut self, task: TaskId) {
        match self.pair.poll(task) {
            Some(_) => self.pair.close_task(task),
            None => self.pair.park(task),
        }
    }

    /// Asks for the map's next input whose key it is not waiting for.
    fn pull(&mut self, task: TaskId) -> bool {
        let waiters = self.pair.task(task).waiters.clone();
        let has_lane = |key| {
            waiters
                .iter()
                .any(|&(job, _)| self.pair.model.jobs[job].request.key.index() == key)
        };
        let inputs = &mut self.maps.get_mut(&task).unwrap().inputs;
        let Some(at) = inputs.iter().position(|work| !has_lane(work.key)) else {
            return false;
        };
        let work = inputs.remove(at);
        self.pair.enqueue(task, self.request(work, Role::MapInput));
        if self.pair.model.has_ready(task) {
            self.pair.drop_claim(task);
        }
        true
    }

    fn poll_map(&mut self, task: TaskId) {
        let map = self.maps.get_mut(&task).unwrap();
        let is_stream = map.is_stream;
        if !core::mem::replace(&mut map.is_being_polled, true) {
            return self.pair.resume(task);
        }
        let has_pulled = self.pull(task);
        let mut decision = self.pair.poll(task);
        if decision.is_none() && !has_pulled {
            self.pair.drop_claim(task);
            decision = self.pair.poll(task);
        }
        match (decision, has_pulled) {
            (Some(_), _) if is_stream => self.pair.step_aside(task),
            (Some(_), _) | (None, true) => return,
            (None, false) if self.pair.task(task).waiters.is_empty() => self.pair.close_task(task),
            (None, false) => self.pair.park(task),
        }
        self.maps.get_mut(&task).unwrap().is_being_polled = false;
    }

    fn live(&self) -> impl Iterator<Item = &super::pair::Task> {
        self.pair
            .tasks
            .iter()
            .filter(|task| !self.dead.contains(&task.id))
    }

    fn catch_up(&mut self) {
        for _ in 0..1000 {
            let woken = Vec::from_iter(
                self.live()
                    .filter(|task| task.due <= self.pair.now)
                    .map(|task| task.id),
            );
            match self.draw.index(woken.len()) {
                Some(at) => self.play(Step::Poll(woken[at])),
                None => return,
            }
        }
        panic!("the tasks wake each other for ever");
    }

    /// Jobs end at once, and the executor is prompt. Whoever is then left waiting lacks nothing but the
    /// slots of tasks that are never polled.
    fn drain(&mut self) {
        self.play(Step::SetPaused(false));
        let mut last_start = self.pair.now;
        loop {
            self.catch_up();
            if !self.pair.model.running.is_empty() {
                last_start = self.pair.now;
                self.play(Step::Release(0));
                continue;
            }
            let Some(alarm) = self.live().map(|task| task.due).min() else {
                return;
            };
            // A backstop doubles, so it can be as far off as its task has waited. After it each of the
            // dead may have to be noticed and passed in turn, behind the longest wait for tokens.
            let patience = last_start + GRACE * 10 * (self.dead.len() as u32 + 1);
            if alarm > last_start + patience {
                break;
            }
            self.play(Step::Pass(alarm - self.pair.now));
        }
        let (model, waits) = (
            &self.pair.model,
            Vec::from_iter(self.live().map(|task| task.id)),
        );
        assert!(
            model.granted().next().is_some(),
            "tasks {waits:?} wait in an empty pool"
        );
        for (job, lack) in model.blockers() {
            assert_eq!(
                lack,
                Some(Lack::Slots),
                "tasks {waits:?} wait, and job {job}"
            );
        }
    }
}
