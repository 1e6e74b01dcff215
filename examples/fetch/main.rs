//! Real HTTP requests, a few at a time, under the runtime of your choice.
//!
//! ```sh
//! cargo run --example fetch -- --runtime smol --requests 10000 --limit 20 --map
//! ```
//!
//! The server is part of the example, on loopback. It counts the requests in flight for itself, so
//! the peak that is printed does not depend on the pool's word.

mod client;
mod runtime;
mod server;

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::{Parser, value_parser};
use futures_util::future::join_all;
use indicatif::ProgressBar;
use permit_pool::{Pool, PoolError};

use crate::{
    client::{Client, Reply},
    runtime::Runtime,
    server::Server,
};

/// Fetches pages from a server of its own, with a limit on the requests in flight.
#[derive(Parser)]
struct Args {
    /// The runtime whose tasks and sockets make the requests
    #[arg(long, value_enum, default_value_t = Runtime::Tokio)]
    runtime: Runtime,
    /// How many pages to fetch
    #[arg(long, default_value_t = 10_000, value_parser = value_parser!(u32).range(1..))]
    requests: u32,
    /// The most requests in flight at once
    #[arg(long, default_value_t = 20, value_parser = value_parser!(u16).range(1..))]
    limit: u16,
    /// Use one `pool.map`, instead of a task for each request
    #[arg(long)]
    map: bool,
}

/// The outer error is the pool's, and the inner one the request's.
type Fetched = Result<Result<Reply>, PoolError>;

async fn fetch_all(args: &Args, client: &Client, bar: &ProgressBar) -> Vec<Fetched> {
    let pool = Pool::new(args.limit.into()).shared();
    let pages = 0..args.requests;
    let fetch = |page| {
        let (client, bar) = (client.clone(), bar.clone());
        async move {
            let reply = client.get(page).await;
            bar.inc(1);
            reply
        }
    };

    if args.map {
        // The requests all run inside this task, and the results come in the order of `pages`.
        pool.map(pages, fetch).await
    } else {
        // Every task is spawned at once, and waits in the pool for its turn.
        let jobs = pages.map(|page| pool.spawn_limited(fetch(page)));
        join_all(jobs.map(|job| args.runtime.spawn(job))).await
    }
}

fn main() -> Result<()> {
    let args = Args::parse();
    let server = Server::start()?;
    let client = Client::new(args.runtime, server.address);

    let bar = ProgressBar::new(args.requests.into());
    let start = Instant::now();
    let results = args.runtime.block_on(fetch_all(&args, &client, &bar))?;
    let time = start.elapsed();
    bar.finish_and_clear();

    let (mut successes, mut failures, mut misdelivered) = (0, 0, 0);
    for (page, result) in (0..).zip(results) {
        let reply = result?.with_context(|| format!("no reply for page {page}"))?;
        if reply.status.is_success() {
            successes += 1;
        } else {
            failures += 1;
        }
        if reply.page != page {
            misdelivered += 1;
        }
    }

    let (peak, limit) = (server.peak(), usize::from(args.limit));
    println!("peak in flight  {peak}, as the server counted it (limit {limit})");
    println!("successes       {successes}");
    println!(
        "failures        {failures} (the server fails 1 page in {})",
        server::FAIL_EVERY
    );
    println!("time            {time:.2?}");

    ensure!(
        peak <= limit,
        "{peak} requests were in flight, over the limit of {limit}"
    );
    ensure!(
        misdelivered == 0,
        "{misdelivered} results reached the wrong caller"
    );
    Ok(())
}
