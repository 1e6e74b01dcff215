//! A member in a process of its own: this test program, run again.

use std::{
    env,
    io::{self, Write},
    path::PathBuf,
    process::{Child, Command, Stdio},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use futures_util::{FutureExt, StreamExt, stream::FuturesUnordered};
use permit_pool::{
    Outcome, PerKey, Pool, Quota, Report,
    clock::{AsyncIoClock, AsyncIoSleep, Clock, Timer},
};
use permit_pool_fleet::{Client, Fleet};
use redis::sentinel::{SentinelClient, SentinelServerType};
use rustix::process::{Pid, Signal, kill_process};
use serde::{Deserialize, Serialize};
use smol::io::AsyncBufReadExt;
use test_servers::wait_until;

use super::{
    TOKENS,
    journal::{self, Entry, Event, Journal},
    millis,
};

const KEY: &str = "acme";

#[derive(Clone, Serialize, Deserialize)]
pub struct Setup {
    pub url: String,
    pub via: Via,
    pub limit: usize,
    /// The limit of the one key that all its jobs then have.
    pub per_key: Option<usize>,
    /// The meter's tokens, period and burst.
    pub quota: Option<(u32, Duration, u32)>,
    pub lease: Duration,
    pub poll: Duration,
    pub clock_ahead: Duration,
    pub on_smol: bool,
}

/// What the URL names.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Via {
    Server,
    Cluster,
    /// It calls the primary `main`.
    Sentinel,
}

impl Setup {
    pub fn client(&self) -> Client {
        match self.via {
            Via::Server => (&self.url).into(),
            Via::Cluster => Client::cluster([&self.url]),
            Via::Sentinel => {
                let client = SentinelClient::build(
                    vec![&*self.url],
                    "main",
                    None,
                    SentinelServerType::Master,
                );
                client.unwrap().into()
            }
        }
    }

    pub fn new(url: String, limit: usize) -> Self {
        Self {
            url,
            via: Via::Server,
            limit,
            per_key: None,
            quota: None,
            lease: millis(10_000),
            poll: millis(250),
            clock_ahead: Duration::ZERO,
            on_smol: false,
        }
    }
}

/// `callers` loops, each of which submits a job when its last has ended.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Work {
    pub callers: u32,
    pub rounds: u32,
    pub lasts: Duration,
    pub weight: u32,
    pub cost: u32,
    pub queue_timeout: Duration,
}

impl Work {
    pub fn once(callers: u32, lasts_millis: u64) -> Self {
        Self {
            callers,
            rounds: 1,
            lasts: millis(lasts_millis),
            weight: 1,
            cost: 1,
            queue_timeout: Duration::MAX,
        }
    }

    pub fn endless(callers: u32, lasts_millis: u64) -> Self {
        Self {
            rounds: u32::MAX,
            ..Self::once(callers, lasts_millis)
        }
    }
}

#[derive(Serialize, Deserialize)]
enum Order {
    Run(Work),
    SetLimit(usize),
    MeetA429(Duration),
    Freeze,
}

pub struct Worker<'a> {
    child: Child,
    journal: &'a Journal,
}

impl<'a> Worker<'a> {
    pub fn spawn(journal: &'a Journal, setup: &Setup) -> Self {
        let child = Command::new(env::current_exe().unwrap())
            .args([
                "--exact",
                "support::worker::process",
                "--ignored",
                "--nocapture",
            ])
            .env(
                "FLEET_WORKER",
                serde_json::to_string(&(journal.path(), setup)).unwrap(),
            )
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .spawn()
            .unwrap();
        Self { child, journal }
    }

    pub fn join(journal: &'a Journal, setup: &Setup) -> Self {
        let worker = Self::spawn(journal, setup);
        wait_until("it has tried to join", || worker.entries().next().is_some());
        assert_eq!(worker.entries().next().unwrap().event, Event::Joined);
        worker
    }

    fn order(&self, order: &Order) {
        let line = serde_json::to_string(order).unwrap() + "\n";
        self.child
            .stdin
            .as_ref()
            .unwrap()
            .write_all(line.as_bytes())
            .unwrap();
    }

    pub fn run(&self, work: Work) {
        self.order(&Order::Run(work));
    }

    pub fn set_limit(&self, limit: usize) {
        self.order(&Order::SetLimit(limit));
    }

    pub fn meet_a_429(&self, retry_after: Duration) {
        self.order(&Order::MeetA429(retry_after));
    }

    /// The worker stops itself, so that it is never between starting a job and recording that.
    pub fn freeze(&self) {
        self.order(&Order::Freeze);
    }

    pub fn thaw(&self) {
        kill_process(Pid::from_child(&self.child), Signal::CONT).unwrap();
    }

    pub fn entries(&self) -> impl Iterator<Item = Entry> {
        self.journal
            .entries()
            .into_iter()
            .filter(|entry| entry.member == self.child.id())
    }

    /// When each of its jobs started.
    pub fn starts(&self) -> Vec<Duration> {
        let starts = self
            .entries()
            .filter(|entry| matches!(entry.event, Event::Start { .. }));
        starts.map(|entry| entry.at).collect()
    }

    #[track_caller]
    pub fn wait_for_starts(&self, count: usize) -> Duration {
        wait_until("the jobs have started", || self.starts().len() >= count);
        self.starts()[count - 1]
    }

    #[track_caller]
    pub fn wait_for(&self, event: &Event) -> Duration {
        let find = || self.entries().find(|entry| entry.event == *event);
        wait_until(&format!("{event:?}"), || find().is_some());
        find().unwrap().at
    }
}

/// Kills it.
impl Drop for Worker<'_> {
    fn drop(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
        journal::append(self.journal.path(), self.child.id(), Event::Stopped);
    }
}

struct Ahead(Duration);

impl Clock for Ahead {
    fn now(&self) -> Duration {
        AsyncIoClock::new().now() + self.0
    }
}

impl Timer for Ahead {
    type Sleep = AsyncIoSleep;

    fn sleep_until(&self, at: Duration) -> AsyncIoSleep {
        AsyncIoClock::new().sleep_until(at.saturating_sub(self.0))
    }
}

#[test]
#[ignore = "the main function of the processes that other tests start"]
fn process() {
    let Ok(arguments) = env::var("FLEET_WORKER") else {
        return;
    };
    let (path, setup): (PathBuf, Setup) = serde_json::from_str(&arguments).unwrap();
    let record = |event| journal::append(&path, std::process::id(), event);
    if setup.on_smol {
        smol::block_on(serve(&setup, &record));
    } else {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build();
        runtime.unwrap().block_on(serve(&setup, &record));
    }
}

async fn serve(setup: &Setup, record: &impl Fn(Event)) {
    let pool = &Pool::builder(1000)
        .clock(Ahead(setup.clock_ahead))
        .build()
        .shared();
    let keyed = &(setup.per_key).map(|limit| pool.keyed::<String>(PerKey::new(limit)));
    let mut builder = Fleet::builder("workers", setup.client()).limit(setup.limit);
    if let Some((tokens, period, burst)) = setup.quota {
        builder = builder.meter(TOKENS, Quota::new(tokens, period).burst(burst));
    }
    let builder = builder.lease(setup.lease).poll(setup.poll);
    let joined = match keyed {
        Some(keyed) => builder.join_keyed(keyed).await,
        None => builder.join(pool).await,
    };
    let (fleet, driver) = match joined {
        Ok(joined) => joined,
        Err(error) => return record(Event::Error(error.to_string())),
    };
    record(Event::Joined);

    let jobs = &AtomicU64::new(0);
    let caller = |work: Work| async move {
        let Work { weight, cost, .. } = work;
        for _ in 0..work.rounds {
            let mut options = pool.job().weight(weight).queue_timeout(work.queue_timeout);
            if setup.quota.is_some() {
                options = options.cost(TOKENS, cost);
            }
            let body = async {
                let job = jobs.fetch_add(1, Relaxed);
                record(Event::Start { job, weight, cost });
                smol::Timer::after(work.lasts).await;
                record(Event::End { job });
            };
            let result = match keyed {
                Some(keyed) => keyed.job().key(KEY).spawn_limited(body).await,
                None => options.spawn_limited(body).await,
            };
            if let Err(error) = result {
                return record(Event::Error(error.to_string()));
            }
        }
    };
    let mut tasks = FuturesUnordered::new();
    tasks.push(driver.boxed_local());
    tasks.push(
        fleet
            .lease_lost()
            .map(|()| record(Event::LeaseLost))
            .boxed_local(),
    );

    // It ends with its input, and so never outlives the test.
    let mut orders = smol::io::BufReader::new(smol::Unblock::new(io::stdin())).lines();
    while let Some(line) =
        smol::future::or(orders.next(), tasks.by_ref().count().map(|_| None)).await
    {
        match serde_json::from_str(&line.unwrap()).unwrap() {
            Order::Run(work) => tasks.extend((0..work.callers).map(|_| caller(work).boxed_local())),
            Order::SetLimit(limit) => fleet.set_limit(limit).await.unwrap(),
            Order::MeetA429(delay) => {
                let job = keyed.as_ref().unwrap().job().key(KEY);
                let job =
                    job.report(move |(): &()| Report::new(Outcome::Overload).retry_after(delay));
                let job = job.spawn_limited(async { record(Event::Overloaded) });
                tasks.push(async { job.await.unwrap() }.boxed_local());
            }
            Order::Freeze => {
                record(Event::Stopped);
                // To this thread, which must not run on while another takes the signal.
                signal_hook::low_level::raise(signal_hook::consts::SIGSTOP).unwrap();
            }
        }
    }
}
