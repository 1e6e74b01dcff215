//! 500 members with work on one name. They share this process, and each has its own connection.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use permit_pool::{Pool, Quota, clock::TokioClock};
use permit_pool_fleet::{Fleet, FleetBuilder};
use test_servers::Server;
use tokio::{task::JoinSet, time::sleep};

use crate::median;

const MEMBERS: usize = 500;
const JOB: Duration = Duration::from_millis(50);

pub async fn run(server: &Server) -> Result<()> {
    println!(
        "{MEMBERS} members with endless jobs of {JOB:?}; a newcomer's wait is the median of five"
    );
    let builder = |name| Fleet::builder(name, server.url());
    let rate = Quota::per_second(1000);
    for (name, builder, part) in [
        ("a limit of 2,004", builder("even").limit(2004), 4),
        ("a limit of 64", builder("turns").limit(64), 1),
        ("1,000 a second", builder("rate").rate(rate), 1),
    ] {
        measure(server, name, builder, part).await?;
    }
    Ok(())
}

async fn measure(server: &Server, name: &str, builder: FleetBuilder, part: usize) -> Result<()> {
    let (mut tasks, jobs) = (JoinSet::new(), Arc::new(AtomicU64::new(0)));
    for _ in 0..MEMBERS {
        let pool = Pool::builder(16).clock(TokioClock::new()).build();
        tasks.spawn(builder.clone().join(&pool).await?.1);
        let jobs = jobs.clone();
        tasks.spawn(async move {
            let count = |_| std::future::ready(_ = jobs.fetch_add(1, Relaxed));
            pool.map(0u64.., |_| sleep(JOB)).for_each(count).await;
        });
    }
    sleep(Duration::from_secs(2)).await;

    let sample = || {
        let cpu = |field| server.info::<f64>(field).context("INFO has no CPU time");
        let cpu = cpu("used_cpu_user")? + cpu("used_cpu_sys")?;
        anyhow::Ok([cpu, server.script_calls() as f64, jobs.load(Relaxed) as f64])
    };
    let (before, began) = (sample()?, Instant::now());
    sleep(Duration::from_secs(4)).await;
    let (after, seconds) = (sample()?, began.elapsed().as_secs_f64());
    let [cpu, calls, jobs] = [0, 1, 2].map(|index| (after[index] - before[index]) / seconds);

    let mut waits = Vec::new();
    for _ in 0..5 {
        let (pool, began) = (
            Pool::builder(16).clock(TokioClock::new()).build(),
            Instant::now(),
        );
        let (fleet, driver) = builder.clone().join(&pool).await?;
        tasks.spawn(driver);
        let slots = futures_util::future::try_join_all((0..part).map(|_| pool.reserve())).await?;
        waits.push(began.elapsed());
        drop(slots);
        fleet.leave().await;
        sleep(Duration::from_millis(300)).await;
    }
    println!(
        "  {name:18}{jobs:>7.0} jobs and {calls:>5.0} calls a second, {:>3.0}% of a core; a newcomer has {part} in {:.0?}",
        100.0 * cpu,
        median(waits),
    );
    tasks.shutdown().await;
    Ok(())
}
