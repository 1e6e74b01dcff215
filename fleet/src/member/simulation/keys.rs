//! Rosters against the real script, with keys that come and go all the time.

use std::{collections::BTreeMap, mem, sync::Arc, time::Duration};

use permit_pool::{
    PerKey, Quota,
    allowance::{Backlog, Key, KeyAnswer, KeyJob},
};
use redis::Value;
use test_servers::Server;

use super::{
    SECOND, TIMEOUT, TIMING, millis,
    network::{Exchange, SERVER_ORIGIN, delays},
    timeline::{Host, Timeline},
};
use crate::{
    gcra::micros,
    member::{Call, Member, Roster},
    names::KeyNames,
    wire::Reply,
};

const KEYS: usize = 4;

struct Tenant {
    name: Arc<str>,
    per_key: PerKey,
    limit: u64,
    rate: Quota,
    /// The tokens that were used beyond the rate, and when.
    excess: (f64, Duration),
    started: u64,
}

struct Process {
    roster: Roster,
    host: Host,
    /// By key: the jobs that wait, and those that run, by the count of gaps between leases at their start.
    waiting: [u32; KEYS],
    running: [BTreeMap<u64, u64>; KEYS],
    /// The entry of each call that is out, by the call's number.
    awaited: BTreeMap<u64, usize>,
}

#[derive(Clone)]
enum Event {
    Submit,
    Arrive(u64, Box<Call>),
    /// `None` is a timeout.
    Answer(u64, Option<Box<Reply>>),
    Notice(String),
    Alarm,
    End {
        key: usize,
        gaps: u64,
    },
}

struct World {
    seed: u64,
    random: fastrand::Rng,
    is_faulty: bool,
    has_work: bool,
    tenants: Vec<Tenant>,
    processes: Vec<Process>,
    timeline: Timeline<Event>,
    /// The longest round trip that lengthened a token's life.
    round_trip: Duration,
    exchange: Exchange,
    gaps: u64,
}

impl World {
    fn new(server: &Server, seed: u64) -> Self {
        let (mut random, names) = (fastrand::Rng::with_seed(seed), KeyNames::new("a"));
        let mut exchange = Exchange::new(server);
        exchange.subscriber.psubscribe_resp3("*").unwrap();
        let tenants = Vec::from_iter((0..KEYS).map(|key| {
            let (limit, rate) = (random.u64(1..5), random.u32(10..60));
            let rate = Quota::per_second(rate).burst(random.u32(1..8));
            Tenant {
                name: names.of(&key.to_string()).into(),
                per_key: PerKey::new(limit as usize).rate(rate),
                limit,
                rate,
                excess: (0.0, Duration::ZERO),
                started: 0,
            }
        }));
        let processes = Vec::from_iter((0..3).map(|id| Process {
            roster: Roster::new(id.to_string(), "keys".to_owned(), TIMING, false),
            host: Host::new(Duration::ZERO, &mut random),
            waiting: [0; KEYS],
            running: Default::default(),
            awaited: BTreeMap::new(),
        }));
        let mut world = Self {
            seed,
            random,
            is_faulty: true,
            has_work: true,
            exchange,
            tenants,
            processes,
            timeline: Timeline::new(),
            round_trip: Duration::ZERO,
            gaps: 0,
        };
        (0..3).for_each(|index| {
            world
                .timeline
                .schedule(Duration::ZERO, index, Event::Submit)
        });
        world
    }

    fn run_for(&mut self, time: Duration) {
        let end = self.timeline.now + time;
        while let Some((index, event)) = self.timeline.next_until(end) {
            self.step(index, event);
            self.check_limits();
        }
    }

    fn send(&mut self, index: usize, message: &Event) {
        for delay in delays(&mut self.random, self.is_faulty) {
            self.timeline.schedule(delay, index, message.clone());
        }
    }

    fn step(&mut self, index: usize, event: Event) {
        if let Event::Arrive(number, call) = event {
            return self.serve(index, number, &call);
        }
        let process = &mut self.processes[index];
        let odds = self.is_faulty.then_some(600);
        if let Some(frozen_for) = process
            .host
            .frozen_for(self.timeline.now, odds, &mut self.random)
        {
            return self.timeline.schedule(frozen_for, index, event);
        }
        let now = process.host.clock(self.timeline.now);
        // As a scheduler does, it asks again only for these keys and those that are prompted.
        let mut asking = Vec::new();
        match event {
            Event::Submit if self.has_work => {
                let key = self.random.usize(..KEYS);
                process.waiting[key] += self.random.u32(1..12);
                asking.push(key);
                let pause = millis(self.random.u64(..300));
                self.timeline.schedule(pause, index, Event::Submit);
            }
            Event::Answer(number, reply) => {
                if let Some(entry) = process.awaited.remove(&number) {
                    process.roster.answered(now, entry, reply.map(|it| *it));
                }
            }
            Event::Notice(name) => process.roster.change(now, &name, Member::notice),
            Event::End { key, gaps } => {
                process.roster.end(now, &self.tenants[key].name, 1, None);
                *process.running[key].get_mut(&gaps).unwrap() -= 1;
                asking.push(key);
            }
            _ => {}
        }
        asking.extend(self.processes[index].roster.take_prompts());
        for key in asking {
            self.start_jobs(index, key, now);
        }
        while let Some(call) = self.processes[index].roster.poll(now) {
            let number = self.timeline.scheduled;
            self.processes[index].awaited.insert(number, call.index);
            self.timeline
                .schedule(TIMEOUT, index, Event::Answer(number, None));
            self.send(index, &Event::Arrive(number, Box::new(call)));
        }
        let process = &mut self.processes[index];
        let due = process.roster.due();
        if let Some(delay) = process.host.set_alarm(self.timeline.now, due, self.seed) {
            self.timeline.schedule(delay, index, Event::Alarm);
        }
    }

    fn start_jobs(&mut self, index: usize, key: usize, now: Duration) {
        while self.processes[index].waiting[key] > 0 {
            let (process, tenant) = (&mut self.processes[index], &mut self.tenants[key]);
            let named = Key {
                index: key,
                name: &tenant.name,
                per_key: &tenant.per_key,
                rank: 0,
            };
            let job = KeyJob {
                weight: 1,
                cost: &|_| 1,
                meter: &|_| None,
                backlog: Backlog {
                    queued: process.waiting[key] - 1,
                    limit: tenant.limit as usize,
                },
            };
            let answer = process.roster.start_if(now, named, job, || true);
            let member = process.roster.member(&tenant.name).unwrap();
            self.round_trip = self.round_trip.max(member.distance);
            match answer {
                KeyAnswer::Now => {}
                KeyAnswer::Never(error) => panic!("seed {}: {error}", self.seed),
                _ => return,
            }
            let gaps = member.lease_gaps();
            self.gaps += gaps;
            process.waiting[key] -= 1;
            *process.running[key].entry(gaps).or_default() += 1;
            self.check_quota(key);
            let lasts = millis(self.random.u64(1..60));
            self.timeline
                .schedule(lasts, index, Event::End { key, gaps });
        }
    }

    fn serve(&mut self, index: usize, number: u64, Call { names, request, .. }: &Call) {
        let time = SERVER_ORIGIN + micros(self.timeline.now);
        let reply = self.exchange.call(names, request, time);
        self.send(index, &Event::Answer(number, Some(Box::new(reply))));

        for push in self.exchange.take_pushes() {
            let words = redis::from_redis_value(Value::Array(push.data));
            if let Ok::<(String, String, String), _>((_, channel, name)) = words {
                for index in (0..3).filter(|it| format!("keys:{it}").starts_with(&channel)) {
                    self.send(index, &Event::Notice(name.clone()));
                }
            }
        }
    }

    /// As for a whole fleet: the valid allowances, each raised to what runs under its lease.
    fn check_limits(&self) {
        for (key, tenant) in self.tenants.iter().enumerate() {
            let in_use = |process: &Process| {
                let member = process.roster.member(&tenant.name)?;
                let now = process.host.clock(self.timeline.now);
                let running = process.running[key].get(&member.lease_gaps());
                let covered = running.filter(|_| now < member.valid_until());
                Some(member.allowance(now).max(covered.copied().unwrap_or(0)))
            };
            let each = Vec::from_iter(self.processes.iter().filter_map(in_use));
            let (seed, now, limit) = (self.seed, self.timeline.now, tenant.limit);
            assert!(
                each.iter().sum::<u64>() <= limit,
                "seed {seed} at {now:?}: key {key} has {each:?} of {limit}"
            );
        }
    }

    /// For a job that has just started.
    fn check_quota(&mut self, key: usize) {
        let tenant = &mut self.tenants[key];
        let (rate, (excess, at)) = (f64::from(tenant.rate.tokens()), tenant.excess);
        let slack = millis(25) + (millis(60) + self.round_trip).div_f64(0.99);
        let most = f64::from(tenant.rate.burst_size()) + rate * slack.as_secs_f64();
        let excess = f64::max(excess - rate * (self.timeline.now - at).as_secs_f64(), 0.0) + 1.0;
        (tenant.excess, tenant.started) = ((excess, self.timeline.now), tenant.started + 1);
        let (seed, now) = (self.seed, self.timeline.now);
        assert!(
            excess <= most,
            "seed {seed} at {now:?}: key {key} has used {excess} of {most}"
        );
    }
}

#[test]
fn each_keys_limit_and_quota_hold_on_a_faulty_network_and_every_key_leaves() {
    let server = Server::start();
    let seeds = std::env::var("FLEET_SEEDS").map_or(6, |seeds| seeds.parse().unwrap());
    let (mut gaps, mut stale) = (0, 0);
    for seed in 0..seeds {
        let mut world = World::new(&server, seed);
        world.run_for(10 * SECOND);
        (world.is_faulty, world.has_work) = (false, false);
        world.run_for(60 * SECOND);
        for process in &mut world.processes {
            let left = (mem::take(&mut process.waiting), process.roster.len());
            assert_eq!(left, ([0; KEYS], 0), "seed {seed}");
        }
        assert!(world.tenants.iter().all(|tenant| tenant.started > 0));
        (gaps, stale) = (gaps + world.gaps, stale + world.exchange.stale_requests);
    }
    assert!(
        gaps >= seeds && stale >= seeds,
        "{gaps} gaps and {stale} stale requests"
    );
}
