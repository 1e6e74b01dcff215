//! The members of one fleet against the real script.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::RangeInclusive,
    time::Duration,
};

use permit_pool::{Quota, allowance::Backlog};
use redis::PushKind;
use test_servers::Server;

use super::{
    TIMEOUT, TIMING, millis,
    network::{Exchange, SERVER_ORIGIN, delays},
    timeline::{Host, Timeline},
};
use crate::{
    gcra::micros,
    member::{Answer, Job, Member},
    names::FleetNames,
    settings::Settings,
    wire::{Kind, Reply, Request},
};

/// `callers` loops, each of which submits a job when its last has ended.
#[derive(Clone)]
pub(super) struct Work {
    pub(super) weights: RangeInclusive<u32>,
    pub(super) costs: RangeInclusive<u32>,
    pub(super) millis: RangeInclusive<u64>,
    pub(super) callers: u64,
    /// Added to each message, on its way to the server and on its way back.
    pub(super) latency: [Duration; 2],
}

impl Work {
    pub(super) fn of(callers: u64) -> Self {
        Self {
            weights: 1..=1,
            costs: 1..=1,
            millis: 5..=15,
            callers,
            latency: [Duration::ZERO; 2],
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Tally {
    pub(super) jobs: u64,
    pub(super) tokens: u64,
    pub(super) calls: u64,
}

struct Process {
    member: Member,
    host: Host,
    work: Work,
    head: Option<Job>,
    jobs: u64,
    /// The weight that runs, by the count of gaps between leases when it started.
    running: BTreeMap<u64, u64>,
    awaited: Option<u64>,
    tally: Tally,
}

enum Event {
    Arrive(Box<Request>),
    Reply(u64, Box<Reply>),
    Timeout(u64),
    Notice,
    Alarm,
    End { weight: u32, gaps: u64 },
}

pub(super) struct World {
    pub(super) is_faulty: bool,
    pub(super) server_origin: u64,
    pub(super) exchange: Exchange,
    seed: u64,
    random: fastrand::Rng,
    settings: Settings,
    names: FleetNames,
    processes: Vec<Process>,
    timeline: Timeline<Event>,
    /// When each job started, and its cost.
    starts: Vec<(Duration, u32)>,
    /// When each fixed window opened, on the server's clock.
    windows: BTreeSet<u64>,
    /// The longest round trip that lengthened a token's life.
    round_trip: Duration,
}

impl World {
    pub(super) fn new(server: &Server, seed: u64, settings: Settings) -> Self {
        Self {
            is_faulty: false,
            server_origin: SERVER_ORIGIN,
            seed,
            random: fastrand::Rng::with_seed(seed),
            settings,
            names: FleetNames::new("simulation").unwrap(),
            exchange: Exchange::new(server),
            processes: Vec::new(),
            timeline: Timeline::new(),
            starts: Vec::new(),
            windows: BTreeSet::new(),
            round_trip: Duration::ZERO,
        }
    }

    pub(super) fn join(&mut self, work: Work) {
        let index = self.processes.len();
        for channel in self.names.channels(&index.to_string()) {
            let subscribe = redis::cmd("SSUBSCRIBE").arg(channel).get_packed_command();
            self.exchange
                .subscriber
                .send_packed_command(&subscribe)
                .unwrap();
        }
        self.exchange.take_pushes();
        let origin = Duration::from_secs(self.random.u64(1..200));
        self.processes.push(Process {
            member: Member::new(
                index.to_string(),
                String::new(),
                Kind::Join,
                self.settings.clone(),
                TIMING,
                None,
            ),
            host: Host::new(origin, &mut self.random),
            work,
            head: None,
            jobs: 0,
            running: BTreeMap::new(),
            awaited: None,
            tally: Tally::default(),
        });
        self.timeline.schedule(Duration::ZERO, index, Event::Alarm);
    }

    /// Returns what each member started meanwhile.
    pub(super) fn run_for(&mut self, time: Duration) -> Vec<Tally> {
        let end = self.timeline.now + time;
        while let Some((index, event)) = self.timeline.next_until(end) {
            self.step(index, event);
            self.check_limit();
        }
        self.processes
            .iter_mut()
            .map(|process| std::mem::take(&mut process.tally))
            .collect()
    }

    fn send(&mut self, index: usize, message: impl Fn() -> Event) {
        for delay in delays(&mut self.random, self.is_faulty) {
            let message = message();
            let way = usize::from(!matches!(message, Event::Arrive(_)));
            self.timeline.schedule(
                delay + self.processes[index].work.latency[way],
                index,
                message,
            );
        }
    }

    fn step(&mut self, index: usize, event: Event) {
        if let Event::Arrive(request) = event {
            return self.serve(index, &request);
        }
        let process = &mut self.processes[index];
        let odds = self.is_faulty.then_some(1500);
        if let Some(frozen_for) = process
            .host
            .frozen_for(self.timeline.now, odds, &mut self.random)
        {
            return self.timeline.schedule(frozen_for, index, event);
        }
        let now = process.host.clock(self.timeline.now);
        match event {
            Event::Reply(sequence, reply) if process.awaited == Some(sequence) => {
                process.awaited = None;
                let before = process.member.round_trip;
                process.member.replied(now, *reply);
                self.round_trip = self.round_trip.max(before.min(process.member.round_trip));
            }
            Event::Timeout(sequence) if process.awaited == Some(sequence) => {
                process.awaited = None;
                process.member.failed(now);
            }
            Event::Notice => process.member.notice(),
            Event::End { weight, gaps } => {
                process.member.end(weight);
                process.jobs -= 1;
                *process.running.get_mut(&gaps).unwrap() -= u64::from(weight);
            }
            Event::Alarm => {}
            _ => return,
        }
        process.member.prompted(now);
        self.start_jobs(index, now);

        let process = &mut self.processes[index];
        if let Some(request) = process.member.poll(now) {
            process.awaited = Some(request.sequence);
            process.tally.calls += 1;
            self.timeline
                .schedule(TIMEOUT, index, Event::Timeout(request.sequence));
            return self.send(index, || Event::Arrive(Box::new(request.clone())));
        }
        let due = process.member.due();
        if let Some(delay) = process.host.set_alarm(self.timeline.now, due, self.seed) {
            self.timeline.schedule(delay, index, Event::Alarm);
        }
    }

    fn start_jobs(&mut self, index: usize, now: Duration) {
        loop {
            let Process {
                member,
                work,
                head,
                jobs,
                running,
                tally,
                ..
            } = &mut self.processes[index];
            if *jobs >= work.callers {
                return;
            }
            let job = *head.get_or_insert_with(|| Job {
                weight: self.random.u32(work.weights.clone()),
                costs: [self.random.u32(work.costs.clone()), 0, 0, 0, 0],
            });
            let backlog = Backlog {
                queued: (work.callers - *jobs - 1) as u32,
                limit: 1000,
            };
            match member.start(now, job, backlog) {
                Answer::Now => {}
                Answer::Wait(_) => return,
                refusal => panic!("seed {}: {refusal:?}", self.seed),
            }
            (*head, *jobs) = (None, *jobs + 1);
            tally.jobs += 1;
            tally.tokens += u64::from(job.costs[0]);
            let (weight, gaps) = (job.weight, member.lease_gaps());
            *running.entry(gaps).or_default() += u64::from(weight);
            let lasts = millis(self.random.u64(work.millis.clone()));
            self.starts.push((self.timeline.now, job.costs[0]));
            self.timeline
                .schedule(lasts, index, Event::End { weight, gaps });
        }
    }

    fn serve(&mut self, index: usize, request: &Request) {
        let time = self.server_origin + micros(self.timeline.now);
        let reply = self.exchange.call(&self.names, request, time);
        if let Reply::Lease(lease, _) = &reply {
            self.windows.extend(lease.levels.iter().map(|it| it.opened));
        }
        self.send(index, || {
            Event::Reply(request.sequence, Box::new(reply.clone()))
        });

        for push in self.exchange.take_pushes() {
            let channel: String = redis::from_redis_value_ref(&push.data[0]).unwrap();
            for member in (0..self.processes.len()).filter(|_| push.kind == PushKind::SMessage) {
                if self.names.channels(&member.to_string()).contains(&channel) {
                    self.send(member, || Event::Notice);
                }
            }
        }
    }

    /// The allowances that are valid sum to no more than the limit. That holds even when each is
    /// raised to what its member runs, leaving out only jobs that have outlived a lease.
    fn check_limit(&self) {
        let in_use = |process: &Process| {
            let (member, now) = (&process.member, process.host.clock(self.timeline.now));
            let covered = process
                .running
                .get(&member.lease_gaps())
                .filter(|_| now < member.valid_until());
            member.allowance(now).max(covered.copied().unwrap_or(0))
        };
        let each: Vec<u64> = self.processes.iter().map(in_use).collect();
        let (seed, now, limit) = (self.seed, self.timeline.now, self.settings.limit);
        assert!(
            each.iter().sum::<u64>() <= limit,
            "seed {seed} at {now:?}: {each:?} of {limit}"
        );
    }

    /// Every span has at most `burst + rate × (T + 85 ms + a round trip)`, on clocks up to 1% slow.
    pub(super) fn check_quota(&self, quota: Quota) {
        let rate = f64::from(quota.tokens()) / quota.period().as_secs_f64();
        let slack = millis(25) + (millis(60) + self.round_trip).div_f64(0.99);
        let most = f64::from(quota.burst_size()) + rate * slack.as_secs_f64();
        let (mut excess, mut last) = (0.0, Duration::ZERO);
        for &(at, cost) in &self.starts {
            excess = f64::max(excess - rate * (at - last).as_secs_f64(), 0.0) + f64::from(cost);
            last = at;
            assert!(
                excess <= most,
                "seed {} at {at:?}: {excess} of {most}",
                self.seed
            );
        }
    }

    /// The tokens that jobs started with in each of the server's fixed windows, or else between two.
    pub(super) fn spent_by_window(&self, period: Duration) -> BTreeMap<Option<u64>, u32> {
        let mut spent = BTreeMap::new();
        for &(at, cost) in &self.starts {
            let at = self.server_origin + micros(at);
            let opened = self.windows.range(..=at).next_back().copied();
            *spent
                .entry(opened.filter(|it| at < it + micros(period)))
                .or_default() += cost;
        }
        spent
    }

    pub(super) fn stop_work(&mut self) {
        self.processes
            .iter_mut()
            .for_each(|process| process.work.callers = 0);
    }

    pub(super) fn allowances(&self) -> Vec<u64> {
        let allowance = |process: &Process| {
            process
                .member
                .allowance(process.host.clock(self.timeline.now))
        };
        self.processes.iter().map(allowance).collect()
    }

    /// As the latest reply gave it.
    pub(super) fn fleet_held(&self) -> u64 {
        let leases = self.processes.iter().map(|process| process.member.lease());
        leases.max_by_key(|lease| lease.time).unwrap().fleet_held
    }

    pub(super) fn lease_gaps(&self) -> u64 {
        self.processes
            .iter()
            .map(|process| process.member.lease_gaps())
            .sum()
    }
}
