//! `cargo bench -p permit-pool-fleet [-- PART...]`, with a server of its own on loopback.

mod crowd;
mod keys;
mod limiter;
mod processes;

use std::time::{Duration, Instant};

use anyhow::Result;
use clap::{Parser, ValueEnum};
use permit_pool::{Pool, clock::TokioClock};
use permit_pool_fleet::Fleet;
use test_servers::Server;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    Jobs,
    FirstJob,
    Quota,
    Limiter,
    Crowd,
    Keys,
}

#[derive(Parser)]
struct Arguments {
    /// By default, all
    parts: Vec<Part>,
    /// Passed by cargo
    #[arg(long, hide = true)]
    bench: bool,
    #[arg(long, hide = true, requires = "url")]
    worker: Option<processes::Contender>,
    #[arg(long, hide = true)]
    url: Option<String>,
    #[arg(long, hide = true, default_value_t = 0)]
    keys: u32,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let Arguments {
        parts,
        worker,
        url,
        keys,
        ..
    } = Arguments::parse();
    if let (Some(contender), Some(url)) = (worker, url) {
        return processes::work(contender, keys, &url).await;
    }
    for part in Part::value_variants()
        .iter()
        .filter(|part| parts.is_empty() || parts.contains(part))
    {
        let server = Server::try_start(test_servers::program()?, &[])?;
        match part {
            Part::Jobs => processes::jobs(&server)?,
            Part::FirstJob => first_job(&server).await?,
            Part::Quota => processes::quota(&server)?,
            Part::Limiter => limiter::run(&server).await?,
            Part::Crowd => crowd::run(&server).await?,
            Part::Keys => {
                keys::active(&server).await?;
                processes::keys(&server)?;
            }
        }
        println!();
    }
    Ok(())
}

fn median<T: PartialOrd + Copy>(mut samples: Vec<T>) -> T {
    samples.sort_by(|a, b| a.partial_cmp(b).expect("no sample is NaN"));
    samples[samples.len() / 2]
}

async fn first_job(server: &Server) -> Result<()> {
    let (mut waits, mut calls) = (Vec::new(), 0);
    for _ in 0..101 {
        let pool = Pool::builder(16).clock(TokioClock::new()).build();
        let (fleet, driver) = Fleet::builder("first", server.url())
            .limit(64)
            .join(&pool)
            .await?;
        tokio::spawn(driver);
        tokio::time::sleep(Duration::from_millis(2)).await;
        let (before, began) = (server.script_calls(), Instant::now());
        pool.spawn_limited(async { waits.push(began.elapsed()) })
            .await?;
        calls = calls.max(server.script_calls() - before);
        fleet.leave().await;
    }
    println!("the first job of an idle member, 101 times");
    println!(
        "  at most {calls} round trip, and a median of {:.0?}",
        median(waits)
    );
    Ok(())
}
