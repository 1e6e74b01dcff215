//! A real pool between some callers and a modelled server, on virtual time.

use std::{
    cell::{Cell, RefCell},
    time::Duration,
};

use fastrand::Rng;
use permit_pool::{
    Adaptive, Outcome, Pool, PoolError,
    clock::{Clock, ManualClock, Timer},
};

pub const MS: Duration = Duration::from_millis(1);
pub const SECOND: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub enum Demand {
    /// So many callers, each of which sends a job as soon as its last has ended.
    Callers(usize),
    /// A job at each interval, whatever became of the others.
    Every(Duration),
}

/// What the server knows as a job reaches it.
pub struct Request {
    /// Counts from 1.
    pub number: u64,
    pub at: Duration,
    /// The jobs that the server holds, this one included.
    pub load: u32,
}

/// A time whose mean and deviation are both 100 ms.
pub fn exponential(rng: &mut Rng) -> Duration {
    MS.mul_f64(-100.0 * (1.0 - rng.f64()).ln())
}

/// How long `work` takes on a server that shares `capacity` among the jobs that it holds.
pub fn shared(work: Duration, job: &Request, capacity: u32) -> Duration {
    work * job.load.max(capacity) / capacity
}

pub struct Scenario {
    pub rule: Adaptive,
    pub first_limit: usize,
    pub max_queued: usize,
    pub timeout: Duration,
    pub demand: Demand,
    pub length: Duration,
}

#[derive(Debug)]
pub struct Figures {
    /// The jobs that started later than they were sent.
    pub queued: u32,
    /// The jobs that found the pool's queue full.
    pub shed: u32,
    pub lowest_limit: usize,
    /// Over the second half of the run.
    pub mean_limit: f64,
    /// Of the jobs that ended in the second half.
    pub overloaded_share: f64,
}

impl Scenario {
    /// One in which the queue's bound and the timeout are out of reach.
    pub fn new(rule: Adaptive, first_limit: usize, demand: Demand, seconds: u32) -> Self {
        Self {
            rule,
            first_limit,
            max_queued: 100_000,
            timeout: 60 * SECOND,
            demand,
            length: seconds * SECOND,
        }
    }

    /// `server` says how long each job takes, and how it ends.
    pub fn run(&self, server: impl FnMut(Request) -> (Duration, Outcome)) -> Figures {
        let clock = ManualClock::new();
        let pool = Pool::builder(self.first_limit)
            .max_queued(self.max_queued)
            .clock(clock.clone())
            .adaptive(self.rule)
            .build();
        let server = RefCell::new(server);
        let (started, load) = (Cell::new(0), Cell::new(0));
        let (queued, shed) = (Cell::new(0), Cell::new(0));

        let call = async || {
            let sent = clock.now();
            let request = async {
                let at = clock.now();
                queued.set(queued.get() + u32::from(at > sent));
                started.set(started.get() + 1);
                load.set(load.get() + 1);
                scopeguard::defer!(load.set(load.get() - 1));
                let (number, load) = (started.get(), load.get());
                let (takes, outcome) = server.borrow_mut()(Request { number, at, load });
                clock.sleep_until(at + takes).await;
                outcome
            };
            let job = pool
                .job()
                .timeout(self.timeout)
                .outcome(|&outcome: &Outcome| outcome);
            if job.spawn_limited(request).await == Err(PoolError::QueueFull) {
                shed.set(shed.get() + 1);
            }
        };
        let caller = async || loop {
            call().await;
        };

        let executor = smol::LocalExecutor::new();
        let mut next_arrival = Duration::ZERO;
        if let Demand::Callers(callers) = self.demand {
            (0..callers).for_each(|_| executor.spawn(caller()).detach());
            next_arrival = Duration::MAX;
        }
        let half = self.length / 2;
        let (mut lowest_limit, mut limit_seconds, mut at_half) = (usize::MAX, 0.0, None);
        while clock.now() < self.length {
            while executor.try_tick() {}
            let now = clock.now();
            match self.demand {
                Demand::Every(interval) if now == next_arrival => {
                    executor.spawn(call()).detach();
                    next_arrival += interval;
                    continue;
                }
                _ => {}
            }
            let next = clock.next_deadline().unwrap_or(Duration::MAX);
            let next = next.min(next_arrival).min(self.length);
            lowest_limit = lowest_limit.min(pool.limit());
            if next > half {
                at_half.get_or_insert_with(|| pool.stats());
                limit_seconds += pool.limit() as f64 * (next - now.max(half)).as_secs_f64();
            }
            clock.advance(next - now);
        }

        let (before, after) = (at_half.unwrap(), pool.stats());
        let overloaded = (after.overloaded - before.overloaded) as f64;
        let succeeded = (after.succeeded - before.succeeded) as f64;
        Figures {
            queued: queued.get(),
            shed: shed.get(),
            lowest_limit,
            mean_limit: limit_seconds / half.as_secs_f64(),
            overloaded_share: overloaded / (overloaded + succeeded),
        }
    }
}
