//! Draws a pool, and then its actions one by one. Each seed leaves some features out, so that the
//! others get long runs with long queues.

use std::array;

use fastrand::Rng;
use permit_pool::{Outcome, Priority};

use super::{
    draw::Draw,
    model::{Job, Model, State},
    scenario::*,
};
use crate::{bucket::Rate, nanos};

pub struct Generator {
    random: Rng,
    pub setup: Setup,
    /// How many tasks in ten have a key, are maps, have timeouts and have retries.
    keyed: u8,
    maps: u8,
    timeouts: u8,
    retries: u8,
    has_priorities: bool,
    has_delays: bool,
    has_true_costs: bool,
    is_steered: bool,
}

fn rate(random: &mut Rng) -> Rate {
    Rate {
        period: nanos(random, 10..60),
        burst: random.u32(1..4),
    }
}

fn meter(random: &mut Rng) -> Rate {
    Rate {
        period: nanos(random, 2..15),
        burst: random.u32(4..12),
    }
}

fn key_settings(random: &mut Rng) -> KeySettings {
    KeySettings {
        limit: random.count(1..5),
        rate: (random.u8(..3) == 0).then(|| rate(random)),
        max_queued: random.pick([0, 2, 99, 99, 99, 99]).unwrap(),
        share: random.pick([1, 1, 2, 3]).unwrap(),
    }
}

impl Generator {
    pub fn new(seed: u64, keys: Keys) -> Self {
        let mut random = Rng::with_seed(seed);
        let meters = random.pick([0, 0, 1, METERS]).unwrap();
        let setup = Setup {
            limit: random.count(1..7),
            max_queued: (random.u8(..3) == 0).then(|| random.count(0..7)),
            shares: (random.u8(..3) == 0).then(|| array::from_fn(|_| random.u16(1..9))),
            rate: random.bool().then(|| rate(&mut random)),
            meters: (0..meters).map(|_| meter(&mut random)).collect(),
            per_key: (keys != Keys::None).then(|| key_settings(&mut random)),
            max_weight: random.pick([1, 3]).unwrap(),
        };
        Self {
            setup,
            keyed: u8::from(keys == Keys::Used) * random.pick([6, 10]).unwrap(),
            maps: random.pick([0, 2, 5]).unwrap(),
            timeouts: random.pick([0, 3]).unwrap(),
            retries: random.pick([0, 5]).unwrap(),
            has_priorities: random.u8(..4) > 0,
            has_delays: random.bool(),
            is_steered: random.u8(..4) > 0,
            has_true_costs: keys != Keys::Used || Rng::with_seed(!seed).bool(),
            random,
        }
    }

    fn chance(&mut self, in_ten: u8) -> bool {
        self.random.u8(..10) < in_ten
    }

    fn maybe_nanos(&mut self, in_ten: u8) -> Option<u64> {
        self.chance(in_ten).then(|| nanos(&mut self.random, 5..150))
    }

    /// `alarm` is how long it is until the first of the real pool's timers.
    pub fn next(&mut self, model: &Model, alarm: Option<u64>) -> Action {
        loop {
            let action = match self.random.u8(..100) {
                0..25 => (model.jobs.len() < 30).then(|| self.submit()),
                25..55 => {
                    let running = Vec::from_iter(model.running().map(|job| job.id));
                    let id = self.random.pick(running);
                    id.map(|id| Action::Finish(id, self.reply()))
                }
                55..82 => Some(self.advance(model, alarm)),
                82..86 => {
                    let end = self.random.pick([Action::Cancel, Action::Drop]).unwrap();
                    let job = self.random.pick(model.jobs.values());
                    job.map(|job| end(job.task))
                }
                86..92 if model.is_paused => Some(Action::Resume),
                _ if self.is_steered => self.steer(),
                _ => None,
            };
            if let Some(action) = action {
                return action;
            }
        }
    }

    /// Time stops at each moment at which the model or the pool expects anything. The docs give no
    /// order to deadlines that fall together, so all but one of those are first put out of the way.
    /// Nor do they say whether a map's retry that falls due as a token comes is in time for it, or
    /// goes before an input that is pulled in the same poll.
    fn advance(&mut self, model: &Model, alarm: Option<u64>) -> Action {
        let stops = model.waits().chain(alarm);
        let by = stops.fold(nanos(&mut self.random, 1..80), u64::min);
        let jobs = model.jobs.values();
        let mut due = jobs.filter(|job| job.deadline == Some(model.now + by));
        let is_retry = |job: &&Job| job.state == State::BackingOff && !job.is_lone();
        let meets_a_token = model.waits_for_quotas().any(|wait| wait == by);
        let meets_a_pull = |job: &Job| model.maps_short_of_heads().contains(&job.task);
        let first = due
            .next()
            .filter(|job| is_retry(job) && (meets_a_token || meets_a_pull(job)));
        match due.next().or(first) {
            Some(job) if job.state == State::Running => Action::Finish(job.id, self.reply()),
            Some(job) => Action::Drop(job.task),
            None => Action::Advance(by),
        }
    }

    fn submit(&mut self) -> Action {
        let (form, jobs) = match (self.chance(self.maps), self.random.bool()) {
            (false, _) => (Form::Lone, 1),
            (true, true) => (Form::Awaited, self.random.count(1..12)),
            (true, false) => (Form::ForEach, self.random.count(1..12)),
        };
        let key = self.chance(self.keyed).then(|| self.random.count(0..KEYS));
        let priorities = [Priority::Normal, Priority::Low, Priority::High];
        let options = Options {
            form,
            by_key: form != Form::Lone && key.is_some() && self.chance(7),
            priority: priorities[self.random.count(0..3) * usize::from(self.has_priorities)],
            queue_timeout: self.maybe_nanos(self.timeouts),
            timeout: self.maybe_nanos(self.timeouts),
            attempts: if self.chance(self.retries) { 3 } else { 1 },
            backoff: nanos(&mut self.random, 5..50),
        };
        let work = |_| Work {
            weight: match self.random.bool() {
                true => self.random.u32(1..=self.setup.max_weight),
                false => 1,
            },
            costs: array::from_fn(|_| self.random.u32(..7)),
            key: match options.by_key {
                true => Some(self.random.count(0..KEYS)),
                false => key,
            },
        };
        Action::Submit(options, (0..jobs).map(work).collect())
    }

    fn reply(&mut self) -> Reply {
        let has_true_costs = self.has_true_costs;
        let mut figure = |meter, in_ten| {
            (meter < self.setup.meters.len() && self.chance(in_ten)).then(|| self.random.u32(..12))
        };
        let outcomes = [Outcome::Success, Outcome::Failure, Outcome::Overload];
        Reply {
            costs: array::from_fn(|meter| figure(meter, 4).filter(|_| has_true_costs)),
            remaining: array::from_fn(|meter| figure(meter, 1)),
            outcome: self.random.pick(outcomes).unwrap(),
            retry_in: self.maybe_nanos(3),
            retry_after: self.maybe_nanos(self.has_delays.into()),
        }
    }

    fn steer(&mut self) -> Option<Action> {
        let (random, setup) = (&mut self.random, &self.setup);
        let (key, has_keys) = (random.count(0..KEYS), setup.per_key.is_some());
        Some(match random.u8(..100) {
            0..22 => Action::SetLimit(random.count(1..7)),
            22..30 if setup.rate.is_some() || random.u8(..8) == 0 => Action::SetRate(rate(random)),
            30..42 => Action::SetMeter(random.pick(0..setup.meters.len())?, meter(random)),
            42..57 if has_keys => Action::SetKey(key, Some(key_settings(random))),
            57..61 if has_keys => Action::SetKey(key, None),
            61..72 if has_keys => Action::PauseKeyFor(key, nanos(random, 5..150)),
            72..80 if self.has_delays => Action::PauseFor(nanos(random, 5..150)),
            80..91 => Action::Pause,
            91..97 => Action::Clear,
            97..99 => Action::Close,
            99 => Action::Shutdown,
            _ => return None,
        })
    }
}
