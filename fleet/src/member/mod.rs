//! One member of a fleet, as a state machine that is handed the time and does no I/O.
//!
//! The pool calls [`start`](Member::start) and [`end`](Member::end). The driver calls
//! [`poll`](Member::poll), sends what it returns, and brings back a reply or a failure.
//!
//! Three rules keep the allowances of a fleet within its limit:
//!
//! 1. A request states the allowance, and only the reply to it can raise that. The server counts the
//!    larger of what was stated and what it grants, so it does not matter whether the reply arrives.
//! 2. One request is out at a time, and the reply to an earlier one is never accepted.
//! 3. A lease is counted from before its request was sent, so it ends here before it ends there.

mod account;
mod calls;
mod fallback;
mod peak;
mod roster;
#[cfg(test)]
mod simulation;
mod stock;

use std::time::Duration;

use permit_pool::allowance::{Backlog, Reading};

use crate::{
    gcra::micros,
    settings::{MAX_BUCKETS, Settings},
    wire::{Kind, Lease, Revised},
};
pub(crate) use fallback::Fallback;
use peak::Peak;
pub(crate) use roster::{Call, Roster, settings_of};
use stock::Stock;

/// How long a job that was told to ask again has to do so, before it counts as gone.
const ASK_AGAIN_WITHIN: Duration = Duration::from_millis(50);

/// A wrong `Retry-After` should not stop a fleet for good.
const MAX_PAUSE: Duration = Duration::from_secs(24 * 60 * 60);

/// A job's cost in each bucket, in the order of the settings.
pub(crate) type Costs = [u32; MAX_BUCKETS];

#[derive(Clone, Copy, Debug)]
pub(crate) struct Job {
    pub(crate) weight: u32,
    pub(crate) costs: Costs,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Answer {
    Now,
    /// Ask again after this long, or after a reply, a failure or the end of a job.
    Wait(Duration),
    TooHeavy,
    /// In the bucket at this index.
    TooCostly(usize),
    Left,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Timing {
    pub(crate) lease: Duration,
    pub(crate) poll: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Joining(Kind),
    Joined,
    Leaving,
    Left,
}

/// The job that was last told to wait.
#[derive(Clone, Copy, Debug)]
struct Waiting {
    job: Job,
    want: u64,
    /// How many further jobs to draw tokens for.
    jobs: u64,
    /// How many of those have been submitted.
    queued: u64,
    /// A job that is cancelled says nothing, so its demand ends unless it asks again by then.
    gone_at: Duration,
}

/// What a request said.
#[derive(Clone, Copy, Debug, Default)]
struct Sent {
    at: Duration,
    kind: Kind,
    revision: u64,
    want: u64,
    weight: u64,
    blocked_on: Option<Costs>,
    jobs: u64,
    pause_until: Option<Duration>,
    lifts: u64,
}

#[derive(Debug)]
pub(crate) struct Member {
    id: String,
    label: String,
    timing: Timing,
    phase: Phase,
    current: Revised,
    declared: Settings,

    running: u64,
    allowance: u64,
    peak: Peak,
    waiting: Option<Waiting>,
    /// Of the last job that asked.
    weight: u32,
    stock: Stock,
    fallback: Option<Fallback>,

    paused_until: Duration,
    /// The end of this member's own delay, until the server is known to have it.
    unshared_pause: Option<Duration>,
    /// How often this member has lifted the fleet's delay.
    lifts: u64,

    sequence: u64,
    acked: u64,
    in_flight: Option<Sent>,
    /// The last request that was answered, and its lease.
    told: Sent,
    lease: Lease,
    valid_until: Duration,
    /// How many leases ran out before the next came.
    lease_gaps: u64,
    round_trip: Duration,
    /// The shorter of the last two round trips, so that one freeze does not count.
    distance: Duration,
    next_call: Duration,
    must_call: bool,
    hears_notices: bool,
    link_up: bool,
}

impl Member {
    /// `join` is the kind of the first request.
    pub(crate) fn new(
        id: String,
        label: String,
        join: Kind,
        settings: Settings,
        timing: Timing,
        fallback: Option<Fallback>,
    ) -> Self {
        Self {
            id,
            label,
            timing,
            phase: Phase::Joining(join),
            stock: Stock::new(&settings),
            declared: settings.clone(),
            current: Revised {
                settings,
                revision: 0,
            },
            running: 0,
            allowance: 0,
            peak: Peak::default(),
            waiting: None,
            weight: 1,
            fallback,
            paused_until: Duration::ZERO,
            unshared_pause: None,
            lifts: 0,
            sequence: 0,
            acked: 0,
            in_flight: None,
            told: Sent::default(),
            lease: Lease::default(),
            valid_until: Duration::ZERO,
            lease_gaps: 0,
            round_trip: Duration::ZERO,
            distance: Duration::ZERO,
            next_call: Duration::ZERO,
            must_call: false,
            hears_notices: true,
            link_up: true,
        }
    }

    /// Takes the job's slots and tokens, or nothing.
    pub(crate) fn start(&mut self, now: Duration, job: Job, backlog: Backlog) -> Answer {
        self.start_if(now, job, backlog, || true)
    }

    /// If there is room, the answer is `Now`, but the job takes it only if `confirm` agrees.
    fn start_if(
        &mut self,
        now: Duration,
        job: Job,
        backlog: Backlog,
        confirm: impl FnOnce() -> bool,
    ) -> Answer {
        let before = self.waiting.take();
        if let Some(refusal) = self.refusal(&job) {
            return refusal;
        }
        if now < self.paused_until {
            return Answer::Wait(self.paused_until - now);
        }
        self.weight = job.weight;
        let needed = self.running + u64::from(job.weight);
        let has_slots = needed <= self.allowance(now);
        let is_linked = self.is_linked(now);
        let is_leased = has_slots && self.stock.has(now, &job.costs);
        let mut wait = match &self.fallback {
            _ if is_leased => Duration::ZERO,
            Some(fallback) if !is_linked => fallback.wait(now, needed),
            Some(_) if !self.is_joining() => self.valid_until - now,
            _ => Duration::MAX,
        };
        if wait.is_zero() {
            self.peak.note(needed);
            if confirm() {
                self.running = needed;
                match self.fallback.as_mut().filter(|_| !is_leased) {
                    None => self.stock.take(&job.costs),
                    Some(fallback) => {
                        fallback.take(now);
                        self.stock.spend_alone(&job.costs);
                    }
                }
            }
            return Answer::Now;
        }

        let (queued, pool_limit) = (u64::from(backlog.queued), backlog.limit as u64);
        let weight = u64::from(job.weight);
        let pool_room = pool_limit.saturating_sub(needed);
        // A map stands in the queue once however many inputs it has, so its want doubles instead.
        let more = queued
            .saturating_mul(weight)
            .max(self.running)
            .min(pool_room);
        let queued = queued.min(pool_room / weight);
        let jobs = queued.max(self.stock.expected_jobs(now));
        let mut gone_at = Duration::MAX;
        if self.waits_for_refill() {
            // No poll's reply will prompt the job, so it shows by itself that it is still there.
            wait = wait.min(self.timing.poll);
            gone_at = now + 2 * self.timing.poll + ASK_AGAIN_WITHIN;
        }
        let want = if has_slots { needed } else { needed + more };
        self.peak.note(want);
        self.waiting = Some(Waiting {
            job,
            want,
            // Recent use fades while the job waits, and is no sign of less work.
            jobs: jobs.max(before.map_or(0, |before| before.jobs)),
            queued,
            gone_at,
        });
        Answer::Wait(wait)
    }

    /// Has a member without slots ask for those of a job that is about to come.
    pub(crate) fn expect(&mut self, now: Duration, weight: u64) {
        if self.waiting.is_none() && self.allowance(now) == 0 {
            let job = Job {
                weight: weight as u32,
                costs: Costs::default(),
            };
            let backlog = Backlog {
                queued: 0,
                limit: weight as usize,
            };
            self.start_if(now, job, backlog, || false);
        }
    }

    /// Why the job could never start, if that is so.
    pub(crate) fn refusal(&self, job: &Job) -> Option<Answer> {
        let settings = self.settings();
        if self.is_leaving() {
            return Some(Answer::Left);
        }
        if u64::from(job.weight) > settings.limit {
            return Some(Answer::TooHeavy);
        }
        let mut buckets = settings.buckets.iter().zip(job.costs);
        let too_costly = buckets.position(|(bucket, cost)| cost > bucket.gcra.max_cost());
        too_costly.map(Answer::TooCostly)
    }

    /// Ends a job that `start` let in.
    pub(crate) fn end(&mut self, weight: u32) {
        self.running -= u64::from(weight);
    }

    /// Gives back the tokens of a job that `start` let in, and that its pool then did not start.
    pub(crate) fn refund(&mut self, now: Duration, costs: &Costs) {
        for (index, &cost) in costs[..self.settings().buckets.len()].iter().enumerate() {
            self.correct(now, index, -i64::from(cost), Duration::ZERO);
        }
    }

    /// The job that waits, if any, has been told to ask again.
    pub(crate) fn prompted(&mut self, now: Duration) {
        if let Some(waiting) = &mut self.waiting {
            waiting.gone_at = waiting.gone_at.min(now + ASK_AGAIN_WITHIN);
        }
    }

    pub(crate) fn report(&mut self, now: Duration, meter: &str, reading: Reading) {
        if let Some(index) = self.settings().position(Some(meter)) {
            let extra = i64::from(reading.cost) - i64::from(reading.estimate);
            self.correct(now, index, extra, reading.age);
            let others = self.running.saturating_sub(1);
            self.stock
                .account_mut(index)
                .note_reading(now, reading, others);
        }
    }

    fn correct(&mut self, now: Duration, index: usize, extra: i64, age: Duration) {
        if self.is_on_fallback(now) {
            return self.stock.account_mut(index).correct_alone(extra);
        }
        // The server's clock read `lease.time` before the reply came, so by now it reads at least this.
        let since_reply = now.saturating_sub(self.told.at + self.round_trip);
        let server_time = self.lease.time.saturating_add(micros(since_reply));
        let account = self.stock.account_mut(index);
        account.correct(now, extra, age, server_time);
    }

    /// How long until the fleet's buckets could hold `costs`, going by the last reply.
    pub(crate) fn token_wait(&self, now: Duration, costs: &Costs) -> Duration {
        match self.is_on_fallback(now) {
            true => Duration::ZERO,
            false => self.stock.token_wait(now, costs),
        }
    }

    /// Whether the others leave no room for `weight` more, going by the last reply.
    pub(crate) fn is_full(&self, now: Duration, weight: u32) -> bool {
        let others = self.lease.fleet_held.saturating_sub(self.lease.held);
        let room = self.settings().limit.saturating_sub(others);
        self.is_linked(now) && self.running + u64::from(weight) > room.max(self.allowance)
    }

    /// Returns whether the fleet waits for all of `delay`.
    pub(crate) fn pause_for(&mut self, now: Duration, delay: Duration) -> bool {
        let until = now + delay.min(MAX_PAUSE);
        if until > self.paused_until.max(now) {
            self.paused_until = until;
            self.unshared_pause = Some(until);
            self.must_call = true;
        }
        delay <= MAX_PAUSE
    }

    pub(crate) fn end_delay(&mut self) {
        (self.paused_until, self.unshared_pause) = (Duration::ZERO, None);
        self.lifts += 1;
        self.must_call = true;
    }

    pub(crate) fn delay_left(&self, now: Duration) -> Duration {
        self.paused_until.saturating_sub(now)
    }

    /// Starts no more jobs, and gives the slots back as those that run end.
    pub(crate) fn leave(&mut self) {
        if !self.is_leaving() {
            self.phase = Phase::Leaving;
            self.give_up();
            self.must_call = true;
        }
    }

    fn give_up(&mut self) {
        (self.allowance, self.waiting, self.peak) = (0, None, Peak::default());
        self.stock.give_back_all();
    }

    /// Goes by `revised` from now on, unless it is older than what the member has.
    pub(crate) fn adopt(&mut self, revised: Revised) {
        if revised.revision < self.current.revision {
            return;
        }
        if revised.settings != self.current.settings {
            self.stock.rearrange(&revised.settings);
            // Its costs were in the old order. It is about to ask again.
            self.waiting = None;
            self.must_call = true;
        }
        self.current = revised;
    }

    /// For a key, whose members state their settings in every request.
    fn declare(&mut self, settings: Settings) {
        self.declared = settings;
        self.must_call = true;
    }

    pub(crate) fn round_trip(&self) -> Duration {
        self.round_trip
    }

    pub(crate) fn settings(&self) -> &Settings {
        &self.current.settings
    }

    pub(crate) fn running(&self) -> u64 {
        self.running
    }

    pub(crate) fn allowance(&self, now: Duration) -> u64 {
        if now < self.valid_until {
            self.allowance
        } else {
            0
        }
    }

    /// The fleet as the server last described it.
    pub(crate) fn lease(&self) -> &Lease {
        &self.lease
    }

    /// What the bucket at `index` held then.
    pub(crate) fn available(&self, index: usize) -> i64 {
        self.stock.account(index).available()
    }

    pub(crate) fn valid_until(&self) -> Duration {
        self.valid_until
    }

    pub(crate) fn lease_gaps(&self) -> u64 {
        self.lease_gaps
    }

    /// The `lease_gaps`, and the last lease too if it has run out.
    pub(crate) fn leases_lost(&self, now: Duration) -> u64 {
        self.lease_gaps + u64::from(self.acked > 0 && !self.has_left() && self.valid_until <= now)
    }

    pub(crate) fn timing(&self) -> Timing {
        self.timing
    }

    pub(crate) fn has_fallback(&self) -> bool {
        self.fallback.is_some()
    }

    pub(crate) fn is_on_fallback(&self, now: Duration) -> bool {
        self.has_fallback() && !self.is_linked(now) && !self.has_left()
    }

    /// To wait for the first reply is no outage.
    fn is_linked(&self, now: Duration) -> bool {
        self.link_up && (now < self.valid_until || self.is_joining())
    }

    pub(crate) fn is_joining(&self) -> bool {
        matches!(self.phase, Phase::Joining(_))
    }

    pub(crate) fn is_leaving(&self) -> bool {
        matches!(self.phase, Phase::Leaving | Phase::Left)
    }

    pub(crate) fn has_left(&self) -> bool {
        self.phase == Phase::Left
    }
}
