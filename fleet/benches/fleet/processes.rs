//! Four processes with 16 callers each, on jobs that yield once.

use std::{
    cell::Cell,
    env, fs,
    io::{self, BufRead, BufReader, Write},
    path::Path,
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use futures_util::future::try_join_all;
use permit_pool::{PerKey, Pool, Quota, clock::TokioClock};
use permit_pool_fleet::Fleet;
use redis::Script;
use test_servers::Server;
use tokio::task::{LocalSet, spawn_local, yield_now};

use crate::median;

// `peers.mjs` has these too.
const LIMIT: usize = 64;
const PER_KEY: usize = 16;
const CALLERS: usize = 16;
const LENGTH: Duration = Duration::from_secs(3);

const NODE_PACKAGES: [&str; 4] = [
    "bottleneck@2.19.5",
    "rate-limiter-flexible@7",
    "redis-semaphore@5",
    "ioredis@5",
];

/// The usual semaphore: a sorted set of holders, which expire.
const ACQUIRE: &str = "
    local now = redis.call('TIME')[1]
    redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', now - 10)
    if redis.call('ZCARD', KEYS[1]) >= tonumber(ARGV[2]) then return 0 end
    return redis.call('ZADD', KEYS[1], now, ARGV[1])";
const RELEASE: &str = "return redis.call('ZREM', KEYS[1], ARGV[1])";

#[derive(Clone, Copy, ValueEnum)]
pub enum Contender {
    Fleet,
    /// Four times the callers, so that every member wants more than its share.
    Oversubscribed,
    Quota,
    Baseline,
}

/// Says that it is ready, waits for a line, works for `LENGTH`, and prints how many jobs ended.
/// Unless there are no `keys`, each job draws one at random, and the limit is that key's.
pub async fn work(contender: Contender, keys: u32, url: &str) -> Result<()> {
    let pool = &*Box::leak(Box::new(
        Pool::builder(LIMIT)
            .clock(TokioClock::new())
            .build()
            .shared(),
    ));
    let keyed = &*Box::leak(Box::new(
        (keys > 0).then(|| pool.keyed::<u32>(PerKey::new(PER_KEY))),
    ));
    let scripts = &*Box::leak(Box::new([ACQUIRE, RELEASE].map(Script::new)));
    let jobs = &*Box::leak(Box::new(Cell::new(0u64)));
    let connection = redis::Client::open(url)?
        .get_multiplexed_async_connection()
        .await?;
    let builder = Fleet::builder("bench", url).limit(LIMIT);
    let (builder, callers) = match contender {
        Contender::Fleet => (Some(builder), CALLERS),
        Contender::Oversubscribed => (Some(builder), 4 * CALLERS),
        Contender::Quota => (Some(builder.rate(Quota::per_second(1000))), CALLERS),
        Contender::Baseline => (None, CALLERS),
    };
    if let Some(builder) = builder {
        let (_, driver) = match keyed {
            Some(keyed) => Fleet::builder("bench", url).join_keyed(keyed).await?,
            None => builder.join(pool).await?,
        };
        tokio::spawn(driver);
    }
    println!("ready");
    io::stdin().read_line(&mut String::new())?;

    let caller = |index| {
        let (mut connection, id) = (
            connection.clone(),
            format!("{}:{index}", std::process::id()),
        );
        spawn_local(async move {
            loop {
                if let Contender::Baseline = contender {
                    let [acquire, release] = scripts;
                    let (key, limit) = match keys {
                        0 => (0, LIMIT),
                        _ => (fastrand::u32(..keys), PER_KEY),
                    };
                    while !acquire
                        .key(key)
                        .arg(&id)
                        .arg(limit)
                        .invoke_async(&mut connection)
                        .await?
                    {}
                    yield_now().await;
                    release
                        .key(key)
                        .arg(&id)
                        .invoke_async::<()>(&mut connection)
                        .await?;
                } else if let Some(keyed) = keyed {
                    let job = keyed.job_by_ref().key(&fastrand::u32(..keys));
                    job.spawn_limited(yield_now()).await?;
                } else {
                    pool.spawn_limited(yield_now()).await?;
                }
                jobs.set(jobs.get() + 1);
            }
            #[expect(unreachable_code, reason = "it gives the block its type")]
            anyhow::Ok(())
        })
    };
    let racing = async {
        let callers = (0..callers).map(caller).map(|task| async { task.await? });
        tokio::time::timeout(LENGTH, try_join_all(callers))
            .await
            .unwrap_or(Ok(Vec::new()))
    };
    LocalSet::new().run_until(racing).await?;
    println!("{}", jobs.get());
    Ok(())
}

struct Race {
    jobs: Vec<u64>,
    /// With those that scripts call.
    commands: u64,
    elapsed: Duration,
}

impl Race {
    fn total(&self) -> f64 {
        self.jobs.iter().sum::<u64>() as f64
    }
}

fn race(server: &Server, command: &mut Command) -> Result<Race> {
    server.run::<()>(&["FLUSHALL"]);
    let mut workers = Vec::new();
    for _ in 0..4 {
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let mut lines = BufReader::new(child.stdout.take().expect("it is piped")).lines();
        lines.next().context("a worker failed")??;
        workers.push((child, lines));
    }
    let commands = || {
        server
            .info::<u64>("total_commands_processed")
            .context("INFO has no count")
    };
    let (before, began) = (commands()?, Instant::now());
    for (child, _) in &workers {
        child
            .stdin
            .as_ref()
            .expect("it is piped")
            .write_all(b"\n")?;
    }
    let mut jobs = Vec::new();
    for (_, lines) in &mut workers {
        jobs.push(lines.next().context("a worker failed")??.parse()?);
    }
    let elapsed = began.elapsed();
    for (mut child, _) in workers {
        ensure!(child.wait()?.success(), "a worker failed");
    }
    Ok(Race {
        jobs,
        commands: commands()? - before,
        elapsed,
    })
}

fn ours(server: &Server, contender: &str) -> Result<Command> {
    let mut command = Command::new(env::current_exe()?);
    command.args(["--worker", contender, "--url", &server.url()]);
    Ok(command)
}

fn peers(server: &Server, names: [&'static str; 2]) -> Result<Vec<(&'static str, Command)>> {
    let (Ok(node), Ok(npm)) = (which::which("node"), which::which("npm")) else {
        println!("  without node and npm, {names:?} are left out");
        return Ok(Vec::new());
    };
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("node-peers");
    fs::create_dir_all(&folder)?;
    fs::write(folder.join("peers.mjs"), include_str!("peers.mjs"))?;
    let mut install = Command::new(npm);
    install.args([
        "install",
        "--silent",
        "--no-audit",
        "--ignore-scripts",
        "--prefix",
    ]);
    ensure!(
        install.arg(&folder).args(NODE_PACKAGES).status()?.success(),
        "npm failed"
    );
    let peer = |name: &'static str| {
        let mut command = Command::new(&node);
        command
            .arg(folder.join("peers.mjs"))
            .args([name, &server.port().to_string()]);
        (name, command)
    };
    Ok(names.map(peer).into())
}

pub fn jobs(server: &Server) -> Result<()> {
    println!(
        "four processes share a limit of {LIMIT}, with {CALLERS} callers each; medians of three"
    );
    let mut contenders = vec![
        ("two scripts a job", ours(server, "baseline")?),
        ("Fleet", ours(server, "fleet")?),
        ("Fleet, 64 callers each", ours(server, "oversubscribed")?),
    ];
    contenders.extend(peers(server, ["redis-semaphore", "bottleneck"])?);
    compare(server, contenders, 3)
}

pub fn keys(server: &Server) -> Result<()> {
    for keys in ["20", "100000"] {
        println!("four processes share {keys} keys with a limit of {PER_KEY} each; one run");
        let mut contenders = vec![
            ("two scripts a job", ours(server, "baseline")?),
            ("Fleet", ours(server, "fleet")?),
        ];
        contenders.extend(peers(server, ["rate-limiter-flexible", "bottleneck"])?);
        for (_, command) in &mut contenders {
            command.args(["--keys", keys]);
        }
        compare(server, contenders, 1)?;
    }
    Ok(())
}

/// The first is the baseline.
fn compare(server: &Server, mut contenders: Vec<(&str, Command)>, rounds: u32) -> Result<()> {
    let mut races: Vec<Vec<Race>> = contenders.iter().map(|_| Vec::new()).collect();
    for _ in 0..rounds {
        for ((_, command), races) in contenders.iter_mut().zip(&mut races) {
            races.push(race(server, command)?);
        }
    }
    let speed = |races: &[Race]| {
        median(
            races
                .iter()
                .map(|race| race.total() / race.elapsed.as_secs_f64())
                .collect(),
        )
    };
    for ((name, _), own) in contenders.iter().zip(&races) {
        let commands = median(
            own.iter()
                .map(|race| 100.0 * race.commands as f64 / race.total())
                .collect(),
        );
        let (speed, ratio) = (speed(own), speed(own) / speed(&races[0]));
        println!(
            "  {name:24}{speed:>10.0} jobs a second {ratio:>7.2}×  {commands:>9.3} commands for 100 jobs"
        );
    }
    Ok(())
}

pub fn quota(server: &Server) -> Result<()> {
    let race = race(server, &mut ours(server, "quota")?)?;
    let off = |&jobs: &u64| (4.0 * jobs as f64 / race.total() - 1.0).abs();
    let worst = race.jobs.iter().map(off).fold(0.0, f64::max);
    println!("four processes share 1,000 a second with a burst of 1, for {LENGTH:?}");
    println!(
        "  {:.1}% used; {:?} jobs, each within {:.1}% of an equal part",
        race.total() / race.elapsed.as_secs_f64() / 10.0,
        race.jobs,
        100.0 * worst,
    );
    Ok(())
}
