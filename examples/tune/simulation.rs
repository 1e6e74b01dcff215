//! A real pool in front of a modelled server, on virtual time. A seed fixes the whole run.

use std::{cell::RefCell, cmp::Reverse, collections::BinaryHeap, time::Duration};

use permit_pool::{
    Adaptive, Outcome, Pool,
    clock::{Clock, ManualClock, Timer},
};

/// How many requests the server works on at once, in each phase.
pub const CAPACITIES: [usize; 3] = [50, 10, 100];

/// The mean time that a request takes on an idle server. Each takes from half to 1.5 times this.
pub const UNLOADED_LATENCY: Duration = Duration::from_millis(100);

/// Long enough for a rule to settle in the first half, and to be measured in the second.
pub const PHASE_SECONDS: usize = 40;

const REFUSAL_LATENCY: Duration = Duration::from_millis(10);

/// More than any limit, so that the pool always has work waiting.
const CALLERS: usize = 320;

/// An adaptive pool is told nothing about the server: it starts low, in a wide range.
const FIRST_LIMIT: usize = 4;
const LIMITS: std::ops::RangeInclusive<usize> = 1..=300;

/// What the server does with requests beyond its capacity.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Excess {
    /// It queues half as many again, and refuses the rest.
    Refused,
    /// It queues them all.
    Queued,
}

/// How the pool sets its limit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Limit {
    Fixed(usize),
    Aimd,
    Gradient,
}

/// One run: each of [`CAPACITIES`] in turn, for `phase_seconds`.
#[derive(Clone, Copy, Debug)]
pub struct Scenario {
    pub excess: Excess,
    pub limit: Limit,
    pub phase_seconds: usize,
    pub seed: u64,
}

/// The answers that came in one second.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Second {
    /// How long each served request took, from the moment that the pool let it go.
    latencies: Vec<Duration>,
    refused: usize,
    /// The pool's limit at each answer, added up.
    limit_total: usize,
}

/// What callers saw over some seconds. It is exact, and owes nothing to the pool's own statistics.
#[derive(Clone, Copy, Debug)]
pub struct Figures {
    pub mean_limit: f64,
    pub served_per_second: f64,
    /// From 0 to 1.
    pub refused_share: f64,
    /// Of the requests that were served.
    pub p95: Duration,
}

impl Figures {
    pub fn over(seconds: &[Second]) -> Self {
        let mut latencies: Vec<_> = seconds.iter().flat_map(|s| &s.latencies).collect();
        let served = latencies.len();
        let refused: usize = seconds.iter().map(|s| s.refused).sum();
        let limit_total: usize = seconds.iter().map(|s| s.limit_total).sum();
        let answers = (served + refused) as f64;
        Self {
            mean_limit: limit_total as f64 / answers,
            served_per_second: served as f64 / seconds.len() as f64,
            refused_share: refused as f64 / answers,
            p95: **latencies.select_nth_unstable(served - served / 20 - 1).1,
        }
    }

    /// The figures for the second half of each phase of a run.
    pub fn once_settled(run: &[Second]) -> impl Iterator<Item = Self> {
        run.chunks(run.len() / CAPACITIES.len())
            .map(|phase| Self::over(&phase[phase.len() / 2..]))
    }
}

/// Requests a second with every worker always busy. No limit, fixed or not, can get more for long.
pub fn best_throughput(capacity: usize) -> f64 {
    capacity as f64 / UNLOADED_LATENCY.as_secs_f64()
}

impl Scenario {
    pub fn run(self) -> Vec<Second> {
        let clock = ManualClock::new();
        let pool = self.pool(clock.clone());
        let server = RefCell::new(Server::new(self));
        let length = self.phase_seconds * CAPACITIES.len();
        let seconds = RefCell::new(vec![Second::default(); length]);

        let request = async || {
            let sent = clock.now();
            let served_at = server.borrow_mut().accept(sent);
            let answered_at = served_at.unwrap_or(sent + REFUSAL_LATENCY);
            clock.sleep_until(answered_at).await;

            let second = &mut seconds.borrow_mut()[answered_at.as_secs() as usize];
            second.limit_total += pool.limit();
            if served_at.is_some() {
                second.latencies.push(answered_at - sent);
                Outcome::Success
            } else {
                second.refused += 1;
                Outcome::Overload
            }
        };
        let caller = async || {
            loop {
                let job = pool.job().outcome(|&outcome: &Outcome| outcome);
                job.spawn_limited(request())
                    .await
                    .expect("the pool is open and its queue has no bound");
            }
        };

        let executor = smol::LocalExecutor::new();
        let _callers: Vec<_> = (0..CALLERS).map(|_| executor.spawn(caller())).collect();
        loop {
            while executor.try_tick() {}
            let next = clock.next_deadline().expect("a request is under way");
            if next.as_secs() as usize >= length {
                return seconds.take();
            }
            clock.advance(next - clock.now());
        }
    }

    fn pool(self, clock: ManualClock) -> Pool<ManualClock> {
        let builder = |limit| Pool::builder(limit).clock(clock);
        match self.limit {
            Limit::Fixed(limit) => builder(limit),
            Limit::Aimd => builder(FIRST_LIMIT).adaptive(Adaptive::aimd(LIMITS)),
            Limit::Gradient => builder(FIRST_LIMIT).adaptive(Adaptive::gradient(LIMITS)),
        }
        .build()
    }
}

/// Workers behind one queue. It is first in, first out, so a request's end is known as it arrives.
struct Server {
    scenario: Scenario,
    rng: fastrand::Rng,
    /// The requests that are queued or being worked on.
    held: Ends,
    /// The requests that are still being worked on at `latest_start`.
    working: Ends,
    latest_start: Duration,
}

impl Server {
    fn new(scenario: Scenario) -> Self {
        Self {
            scenario,
            rng: fastrand::Rng::with_seed(scenario.seed),
            held: Ends::default(),
            working: Ends::default(),
            latest_start: Duration::ZERO,
        }
    }

    fn capacity(&self, at: Duration) -> usize {
        let phase = at.as_secs() as usize / self.scenario.phase_seconds;
        CAPACITIES[phase.min(CAPACITIES.len() - 1)]
    }

    /// Returns when the request will have been served, or `None` if it is refused.
    fn accept(&mut self, now: Duration) -> Option<Duration> {
        let is_full = self.held.count_after(now) >= self.capacity(now) * 3 / 2;
        if is_full && self.scenario.excess == Excess::Refused {
            return None;
        }
        let mut start = now.max(self.latest_start);
        while self.working.count_after(start) >= self.capacity(start) {
            start = self.working.earliest().expect("every worker is busy");
        }
        let end = start + UNLOADED_LATENCY.mul_f64(0.5 + self.rng.f64());
        self.latest_start = start;
        self.working.add(end);
        self.held.add(end);
        Some(end)
    }
}

/// The times at which some requests end.
#[derive(Default)]
struct Ends(BinaryHeap<Reverse<Duration>>);

impl Ends {
    fn add(&mut self, end: Duration) {
        self.0.push(Reverse(end));
    }

    fn earliest(&self) -> Option<Duration> {
        self.0.peek().map(|end| end.0)
    }

    /// Forgets those that have ended by `time`, and counts the rest.
    fn count_after(&mut self, time: Duration) -> usize {
        while self.earliest().is_some_and(|end| end <= time) {
            self.0.pop();
        }
        self.0.len()
    }
}
