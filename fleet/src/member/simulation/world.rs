use std::{
    collections::{BTreeMap, BTreeSet},
    ops::RangeInclusive,
    time::Duration,
};

use permit_pool::Quota;
use redis::{PushKind, Value};
use test_servers::Server;

use super::millis;
use crate::{
    gcra::micros,
    keys::FleetKeys,
    member::{Answer, Backlog, Job, Member, Timing},
    script,
    settings::Settings,
    wire::{Kind, Reply, Request},
};

pub(super) const TIMING: Timing = Timing {
    lease: Duration::from_secs(1),
    poll: Duration::from_millis(250),
};
pub(super) const TIMEOUT: Duration = Duration::from_millis(300);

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
    /// Its clock reads `origin + speed × true time`.
    origin: Duration,
    speed: f64,
    frozen_until: Duration,
    work: Work,
    head: Option<Job>,
    jobs: u64,
    /// The weight that runs, by the count of lapsed leases when it started.
    running: BTreeMap<u64, u64>,
    awaited: Option<u64>,
    alarm: Duration,
    tally: Tally,
}

enum Event {
    Arrive(Box<Request>),
    Reply(u64, Box<Reply>),
    Timeout(u64),
    Notice,
    Alarm,
    End { weight: u32, lapses: u64 },
}

pub(super) struct World {
    pub(super) faulty: bool,
    pub(super) server_origin: u64,
    pub(super) stale_requests: u64,
    seed: u64,
    random: fastrand::Rng,
    settings: Settings,
    keys: FleetKeys,
    connection: redis::Connection,
    subscriber: redis::Connection,
    notices: std::sync::mpsc::Receiver<redis::PushInfo>,
    script: String,
    now: Duration,
    processes: Vec<Process>,
    events: BTreeMap<(Duration, u64), (usize, Event)>,
    scheduled: u64,
    /// When each job started, and its cost.
    starts: Vec<(Duration, u32)>,
    /// When each fixed window opened, on the server's clock.
    windows: BTreeSet<u64>,
    /// The longest round trip that lengthened a token's life.
    round_trip: Duration,
}

/// A message arrives once, or on a faulty network, late, never or more than once.
pub(super) fn delays(random: &mut fastrand::Rng, faulty: bool) -> Vec<Duration> {
    let copies = match random.u8(..100) {
        0..2 if faulty => 0,
        2..10 if faulty => 3,
        _ => 1,
    };
    let delay = |_| {
        let longest = match random.u8(..100) {
            0..2 if faulty => 2_000_000,
            2..20 if faulty => 20_000,
            _ => 400,
        };
        Duration::from_micros(random.u64(100..longest))
    };
    (0..copies).map(delay).collect()
}

impl Process {
    fn clock(&self, now: Duration) -> Duration {
        self.origin + now.mul_f64(self.speed)
    }
}

impl World {
    pub(super) fn new(server: &Server, seed: u64, settings: Settings) -> Self {
        server.run::<()>(&["FLUSHALL"]);
        let client = redis::Client::open(server.url() + "?protocol=3").unwrap();
        let mut subscriber = client.get_connection().unwrap();
        let (sender, notices) = std::sync::mpsc::channel();
        subscriber.set_push_sender(sender);
        let source = script::on_injected_time(script::EXCHANGE_BODY);
        Self {
            faulty: false,
            server_origin: 1_800_000_000_000_000,
            stale_requests: 0,
            seed,
            random: fastrand::Rng::with_seed(seed),
            settings,
            keys: FleetKeys::new("simulation").unwrap(),
            script: server.run(&["SCRIPT", "LOAD", &source]),
            connection: server.connection(),
            subscriber,
            notices,
            now: Duration::ZERO,
            processes: Vec::new(),
            events: BTreeMap::new(),
            scheduled: 0,
            starts: Vec::new(),
            windows: BTreeSet::new(),
            round_trip: Duration::ZERO,
        }
    }

    pub(super) fn join(&mut self, work: Work) {
        let index = self.processes.len();
        for channel in self.keys.channels(&index.to_string()) {
            let subscribe = redis::cmd("SSUBSCRIBE").arg(channel).get_packed_command();
            self.subscriber.send_packed_command(&subscribe).unwrap();
        }
        redis::cmd("PING").exec(&mut self.subscriber).unwrap();
        self.processes.push(Process {
            member: Member::new(
                index.to_string(),
                String::new(),
                Kind::Join,
                self.settings.clone(),
                TIMING,
                None,
            ),
            origin: Duration::from_secs(self.random.u64(1..200)),
            speed: 0.99 + 0.02 * self.random.f64(),
            frozen_until: Duration::ZERO,
            work,
            head: None,
            jobs: 0,
            running: BTreeMap::new(),
            awaited: None,
            alarm: Duration::ZERO,
            tally: Tally::default(),
        });
        self.schedule(Duration::ZERO, index, Event::Alarm);
    }

    /// Returns what each member started meanwhile.
    pub(super) fn run_for(&mut self, time: Duration) -> Vec<Tally> {
        let end = self.now + time;
        while self
            .events
            .first_key_value()
            .is_some_and(|((at, _), _)| *at <= end)
        {
            let ((at, _), (index, event)) = self.events.pop_first().unwrap();
            self.now = at;
            self.step(index, event);
            self.check_limit();
        }
        self.now = end;
        self.processes
            .iter_mut()
            .map(|process| std::mem::take(&mut process.tally))
            .collect()
    }

    fn schedule(&mut self, delay: Duration, index: usize, event: Event) {
        self.scheduled += 1;
        self.events
            .insert((self.now + delay, self.scheduled), (index, event));
    }

    fn send(&mut self, index: usize, message: impl Fn() -> Event) {
        for delay in delays(&mut self.random, self.faulty) {
            let message = message();
            let way = usize::from(!matches!(message, Event::Arrive(_)));
            self.schedule(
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
        if self.faulty && process.frozen_until <= self.now && self.random.u16(..1500) == 0 {
            process.frozen_until = self.now + millis(self.random.u64(..2500));
        }
        if process.frozen_until > self.now {
            let frozen_for = process.frozen_until - self.now;
            return self.schedule(frozen_for, index, event);
        }
        let now = process.clock(self.now);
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
            Event::End { weight, lapses } => {
                process.member.end(weight);
                process.jobs -= 1;
                *process.running.get_mut(&lapses).unwrap() -= u64::from(weight);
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
            self.schedule(TIMEOUT, index, Event::Timeout(request.sequence));
            return self.send(index, || Event::Arrive(Box::new(request.clone())));
        }
        let due = process.member.due();
        assert!(due > now, "seed {}: the driver would spin", self.seed);
        if due != Duration::MAX {
            let delay = (due - now).div_f64(process.speed) + Duration::from_micros(1);
            if process.alarm <= self.now || self.now + delay < process.alarm {
                process.alarm = self.now + delay;
                self.schedule(delay, index, Event::Alarm);
            }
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
                queued: work.callers - *jobs - 1,
                pool_limit: 1000,
            };
            match member.start(now, job, backlog) {
                Answer::Now => {}
                Answer::Wait(_) => return,
                refusal => panic!("seed {}: {refusal:?}", self.seed),
            }
            (*head, *jobs) = (None, *jobs + 1);
            tally.jobs += 1;
            tally.tokens += u64::from(job.costs[0]);
            let (weight, lapses) = (job.weight, member.lapses());
            *running.entry(lapses).or_default() += u64::from(weight);
            let lasts = millis(self.random.u64(work.millis.clone()));
            self.starts.push((self.now, job.costs[0]));
            self.schedule(lasts, index, Event::End { weight, lapses });
        }
    }

    fn serve(&mut self, index: usize, request: &Request) {
        let mut command = redis::cmd("EVALSHA");
        request.write(&self.keys, command.arg(&self.script));
        command.arg(self.server_origin + micros(self.now));
        let mut commands = redis::pipe();
        commands.atomic().add_command(command);
        // Expiry runs on real time.
        for key in &self.keys.0 {
            commands.persist(key).ignore();
        }
        let (reply,): (Value,) = commands.query(&mut self.connection).unwrap();
        let reply = request.read(&self.keys, &reply).unwrap();
        if let Reply::Lease(lease, _) = &reply {
            self.windows.extend(lease.levels.iter().map(|it| it.opened));
        }
        self.stale_requests += u64::from(matches!(reply, Reply::Stale));
        self.send(index, || {
            Event::Reply(request.sequence, Box::new(reply.clone()))
        });

        // Its reply comes after any notices that the script published.
        redis::cmd("PING").exec(&mut self.subscriber).unwrap();
        while let Ok(push) = self.notices.try_recv() {
            let channel: String = redis::from_redis_value_ref(&push.data[0]).unwrap();
            for member in (0..self.processes.len()).filter(|_| push.kind == PushKind::SMessage) {
                if self.keys.channels(&member.to_string()).contains(&channel) {
                    self.send(member, || Event::Notice);
                }
            }
        }
    }

    /// The allowances that are valid sum to no more than the limit. That holds even when each is
    /// raised to what its member runs, leaving out only jobs that have outlived a lease.
    fn check_limit(&self) {
        let in_use = |process: &Process| {
            let (member, now) = (&process.member, process.clock(self.now));
            let covered = process
                .running
                .get(&member.lapses())
                .filter(|_| now < member.valid_until());
            member.allowance(now).max(covered.copied().unwrap_or(0))
        };
        let each: Vec<u64> = self.processes.iter().map(in_use).collect();
        let (seed, now, limit) = (self.seed, self.now, self.settings.limit);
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
        let allowance = |process: &Process| process.member.allowance(process.clock(self.now));
        self.processes.iter().map(allowance).collect()
    }

    /// As the latest reply gave it.
    pub(super) fn fleet_held(&self) -> u64 {
        let leases = self.processes.iter().map(|process| process.member.lease());
        leases.max_by_key(|lease| lease.time).unwrap().fleet_held
    }

    pub(super) fn lapses(&self) -> u64 {
        self.processes
            .iter()
            .map(|process| process.member.lapses())
            .sum()
    }
}
