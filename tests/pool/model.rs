//! Random mixes of every feature, compared after each step with a pool that is plain sequential
//! code: who starts, who is refused and why, and the counts.

use std::{cell::Cell, cmp::Reverse, future::poll_fn, pin::Pin, rc::Rc, task::Poll};

use permit_pool::{Pool, PoolError, Priority};

use crate::support::*;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Reason {
    Pool(PoolError),
    TooHeavy(u32, usize),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum State {
    Unpolled,
    /// It came after `close`, and was counted then.
    Late,
    Queued,
    Granted,
    Running,
    Refused(Reason),
}

#[derive(Default)]
struct Switches {
    has_started: Cell<bool>,
    may_finish: Cell<bool>,
    is_cancelled: Cell<bool>,
}

type JobFuture<'a> = Pin<Box<dyn Future<Output = Result<(), PoolError>> + 'a>>;

struct Job<'a> {
    weight: u32,
    priority: Priority,
    state: State,
    switches: Rc<Switches>,
    task: Task<JobFuture<'a>>,
}

#[derive(Default)]
struct Model<'a> {
    limit: usize,
    max_queued: usize,
    /// Low, normal, high.
    shares: Option<[u64; 3]>,
    /// Start-time fair queueing: where each priority's next job starts on a common virtual clock.
    starts: [u64; 3],
    paused: bool,
    closed: bool,
    jobs: Vec<Job<'a>>,
    completed: u64,
    refused: u64,
    cancelled: u64,
}

impl Model<'_> {
    /// The number and the weight of the jobs in any of `states`.
    fn load(&self, states: &[State]) -> (usize, usize) {
        let jobs = self.jobs.iter().filter(|job| states.contains(&job.state));
        jobs.fold((0, 0), |(count, weight), job| {
            (count + 1, weight + job.weight as usize)
        })
    }

    fn fits(&self, weight: u32, beside: &[State]) -> bool {
        !self.paused && self.load(beside).1 + weight as usize <= self.limit
    }

    fn schedule(&mut self) {
        for job in self
            .jobs
            .iter_mut()
            .filter(|job| job.state == State::Queued)
        {
            if job.weight as usize > self.limit {
                job.state = State::Refused(Reason::TooHeavy(job.weight, self.limit));
            }
        }
        loop {
            let queued = self
                .jobs
                .iter()
                .enumerate()
                .filter(|(_, job)| job.state == State::Queued);
            let turn = |job: &Job| (self.starts[job.priority as usize], Reverse(job.priority));
            let Some((index, next)) = queued.min_by_key(|(_, job)| turn(job)) else {
                return;
            };
            if !self.fits(next.weight, &[State::Granted, State::Running]) {
                return;
            }
            if let Some(shares) = self.shares {
                let (level, clock) = (next.priority as usize, turn(next).0);
                self.starts = self.starts.map(|start| start.max(clock));
                self.starts[level] +=
                    u64::from(next.weight) * shares.iter().product::<u64>() / shares[level];
            }
            self.jobs[index].state = State::Granted;
        }
    }

    /// Returns the job's index, since the order of `jobs` is that of first polls.
    fn first_poll(&mut self, index: usize) -> usize {
        let mut job = self.jobs.remove(index);
        job.state = if self.fits(job.weight, &[State::Queued, State::Granted, State::Running]) {
            State::Granted
        } else if job.weight as usize > self.limit {
            State::Refused(Reason::TooHeavy(job.weight, self.limit))
        } else if self.load(&[State::Queued]).0 >= self.max_queued {
            State::Refused(Reason::Pool(PoolError::QueueFull))
        } else {
            State::Queued
        };
        self.jobs.push(job);
        self.schedule();
        self.jobs.len() - 1
    }

    fn poll(&mut self, mut index: usize) {
        let is_cancelled = self.jobs[index].switches.is_cancelled.get();
        if self.jobs[index].state == State::Unpolled && !is_cancelled {
            index = self.first_poll(index);
        }
        let job = &mut self.jobs[index];
        if job.state == State::Granted && !is_cancelled {
            job.state = State::Running;
        }
        let (expected, total) = match job.state {
            State::Late => (Some(Err(Reason::Pool(PoolError::Closed))), &mut 0),
            _ if is_cancelled => (
                Some(Err(Reason::Pool(PoolError::Cancelled))),
                &mut self.cancelled,
            ),
            State::Refused(reason) => (Some(Err(reason)), &mut self.refused),
            State::Running if job.switches.may_finish.get() => (Some(Ok(())), &mut self.completed),
            _ => (None, &mut 0),
        };
        *total += 1;
        let actual = job.task.poll().map_err(|error| match error {
            PoolError::TooHeavy { weight, limit, .. } => Reason::TooHeavy(weight, limit),
            other => Reason::Pool(other),
        });
        assert_eq!(actual, expected.map_or(Poll::Pending, Poll::Ready));
        assert_eq!(job.switches.has_started.get(), job.state == State::Running);
        if actual.is_ready() {
            self.jobs.remove(index);
        }
    }

    fn compare(&self, pool: &Pool) {
        // A job that was granted in its own first poll has woken itself, to no harm.
        for job in self.jobs.iter().filter(|job| job.state != State::Running) {
            assert_eq!(
                job.task.is_woken(),
                matches!(job.state, State::Granted | State::Refused(_))
            );
        }
        let stats = pool.stats();
        assert_eq!(
            (stats.running, stats.in_use),
            self.load(&[State::Granted, State::Running])
        );
        assert_eq!(
            (stats.limit, stats.queued),
            (self.limit, self.load(&[State::Queued]).0)
        );
        assert_eq!(
            (stats.completed, stats.refused, stats.cancelled),
            (self.completed, self.refused, self.cancelled)
        );
        let is_idle = self.jobs.iter().all(|job| job.state == State::Late);
        assert_eq!(Task::new(pool.drain()).poll().is_ready(), is_idle);
    }
}

fn new_job<'a>(pool: &'a Pool, state: State, random: &mut fastrand::Rng) -> Job<'a> {
    let weight = random.choice([1, 1, 1, 2, 3, 5]).unwrap();
    let priority = random
        .choice([Priority::Low, Priority::Normal, Priority::High])
        .unwrap();
    let switches = Rc::new(Switches::default());
    let when = |is_ready| {
        if is_ready {
            Poll::Ready(())
        } else {
            Poll::Pending
        }
    };
    let (for_signal, for_work) = (switches.clone(), switches.clone());
    let signal = poll_fn(move |_| when(for_signal.is_cancelled.get()));
    let work = poll_fn(move |_| {
        for_work.has_started.set(true);
        when(for_work.may_finish.get())
    });
    let job = pool
        .job()
        .weight(weight)
        .priority(priority)
        .cancel_on(signal);
    let future: JobFuture = if random.bool() {
        Box::pin(job.spawn_limited(work))
    } else {
        let (reserve, switches) = (job.reserve(), switches.clone());
        let cancelled =
            poll_fn(move |_| when(switches.is_cancelled.get()).map(|()| Err(PoolError::Cancelled)));
        Box::pin(async move {
            let run = reserve.await?.run(work);
            let ran = async {
                run.await;
                Ok(())
            };
            smol::future::or(cancelled, ran).await
        })
    };
    Job {
        weight,
        priority,
        state,
        switches,
        task: Task::new(future),
    }
}

fn run(seed: u64) {
    println!("seed {seed}");
    let mut random = fastrand::Rng::with_seed(seed);
    let (limit, max_queued) = (
        random.usize(1..8),
        random.choice([0, 3, usize::MAX, usize::MAX]).unwrap(),
    );
    let shares = random.bool().then(|| [(); 3].map(|()| random.u64(1..9)));
    let builder = Pool::builder(limit).max_queued(max_queued);
    let pool = match shares {
        Some([low, normal, high]) => builder
            .shares(high as u16, normal as u16, low as u16)
            .build(),
        None => builder.build(),
    };
    let mut model = Model {
        limit,
        max_queued,
        shares,
        ..Model::default()
    };
    for _ in 0..if cfg!(miri) { 30 } else { 300 } {
        let index = random.usize(..model.jobs.len().max(1));
        match (random.u32(..100), model.jobs.get(index)) {
            (0..22, _) | (_, None) => {
                model.refused += u64::from(model.closed);
                let state = if model.closed {
                    State::Late
                } else {
                    State::Unpolled
                };
                model.jobs.push(new_job(&pool, state, &mut random));
            }
            (22..62, _) => model.poll(index),
            (62..82, Some(job)) => job.switches.may_finish.set(true),
            (82..85, Some(job)) => job.switches.is_cancelled.set(true),
            (85..89, _) => {
                model.cancelled += u64::from(model.jobs.remove(index).state != State::Late)
            }
            (89..93, _) => {
                model.limit = random.usize(1..8);
                pool.set_limit(model.limit);
            }
            (93, _) => {
                pool.pause();
                model.paused = true;
            }
            (94..98, _) => {
                pool.resume();
                model.paused = false;
            }
            (98, _) => {
                pool.clear();
                let queued = model
                    .jobs
                    .iter_mut()
                    .filter(|job| job.state == State::Queued);
                queued.for_each(|job| job.state = State::Refused(Reason::Pool(PoolError::Cleared)));
            }
            _ if random.u8(..4) == 0 => {
                pool.close();
                model.closed = true;
            }
            _ => {}
        }
        model.schedule();
        model.compare(&pool);
    }
}

#[test]
fn agrees_with_a_sequential_model() {
    (0..many(1000) as u64).for_each(run);
}
