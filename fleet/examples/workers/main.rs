//! Four processes share one limit and one rate, and one of them is killed half way. The API that
//! they call counts what it sees.
//!
//! `cargo run --release -p permit-pool-fleet --example workers`

mod api;
mod worker;

use std::{
    env,
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use indicatif::{ProgressBar, ProgressStyle};
use permit_pool::{Pool, clock::TokioClock};
use test_servers::Server;

const WORKERS: usize = 4;
const LIMIT: usize = 12;
const RATE: u32 = 200;
const BURST: u32 = 10;

/// The fleet's 85 ms, and as much again for its round trip and the request's way to the API.
const SLACK: Duration = Duration::from_millis(170);

#[derive(Parser)]
#[command(about = "Four processes share one limit and one rate, and one is killed half way")]
struct Arguments {
    /// A Valkey or Redis server to use, such as redis://127.0.0.1:6379 [default: start one]
    #[arg(long)]
    url: Option<String>,
    /// How long to run
    #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u64).range(1..=3600))]
    seconds: u64,
    /// Be a worker: the fleet's name, and the address to call
    #[arg(long, hide = true, num_args = 2, requires = "url")]
    worker: Vec<String>,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let arguments = Arguments::parse();
    if let (Some(url), [name, address]) = (&arguments.url, arguments.worker.as_slice()) {
        return worker::run(url, name, address).await;
    }

    let (url, _server) = match arguments.url {
        Some(url) => (url, None),
        None => {
            let server = Server::try_start(test_servers::program()?, &[])?;
            (server.url(), Some(server))
        }
    };
    // We join too, with no work, to watch the fleet's totals.
    let name = format!("workers-example-{}", fastrand::u64(..));
    let idle = Pool::builder(1).clock(TokioClock::new()).build();
    let (fleet, driver) = worker::fleet(&url, &name).join(&idle).await?;
    tokio::spawn(driver);

    let api = api::Api::start().await?;
    let start = |index| {
        let mut command = Command::new(env::current_exe()?);
        command.args(["--url", &url, "--worker", &name, &api.address(index)]);
        command
            .stdin(Stdio::piped())
            .spawn()
            .context("a worker did not start")
    };
    let mut workers = (0..WORKERS).map(start).collect::<Result<Vec<Child>>>()?;
    println!(
        "{WORKERS} workers share a limit of {LIMIT}, and {RATE} requests a second with a burst of {BURST}"
    );

    let length = Duration::from_secs(arguments.seconds);
    let style = ProgressStyle::with_template("{bar:30} {msg}")?;
    let progress = ProgressBar::new(length.as_millis() as u64).with_style(style);
    let (began, mut killed) = (Instant::now(), false);
    while began.elapsed() < length {
        tokio::time::sleep(Duration::from_millis(100)).await;
        if !killed && began.elapsed() >= length / 2 {
            workers[0].kill()?;
            killed = true;
            progress.suspend(|| {
                println!("killed worker 0; its slots come back when its lease runs out")
            });
        }
        let (requests, held) = (api.counts().total(), fleet.status().held);
        progress.set_position(began.elapsed().as_millis() as u64);
        progress.set_message(format!("{requests} requests, {held} of {LIMIT} slots held"));
    }
    progress.finish_and_clear();
    let (counts, elapsed) = (api.counts(), began.elapsed());

    // A worker stops when its input closes. The API has to go on answering meanwhile.
    workers
        .iter_mut()
        .for_each(|worker| drop(worker.stdin.take()));
    for (index, mut worker) in workers.into_iter().enumerate() {
        let status = tokio::task::spawn_blocking(move || worker.wait()).await??;
        ensure!(index == 0 || status.success(), "worker {index} failed");
    }
    fleet.leave().await;
    report(&counts, elapsed)
}

fn report(counts: &api::Counts, elapsed: Duration) -> Result<()> {
    let total = counts.total();
    ensure!(total > 0, "no request was made");
    let allowed = f64::from(BURST) + f64::from(RATE) * SLACK.as_secs_f64();
    println!("\nas the API counted them:");
    println!("  peak      {} at once, of {LIMIT}", counts.peak);
    println!(
        "  rate      {:.1} a second, of {RATE}",
        total as f64 / elapsed.as_secs_f64()
    );
    println!(
        "  burst     {:.0} ahead of the rate at most, of {allowed:.0} with the slack",
        counts.largest_burst
    );
    for (index, &requests) in counts.requests.iter().enumerate() {
        let part = 100.0 * requests as f64 / total as f64;
        println!("  worker {index}  {requests} requests, {part:.0}%");
    }
    ensure!(counts.peak <= LIMIT, "the limit was passed");
    ensure!(counts.largest_burst <= allowed, "the rate was passed");
    Ok(())
}
