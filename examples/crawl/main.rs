//! A polite crawler: `cargo run --release --example crawl`.
//!
//! From one page it finds 20 hosts on loopback that link to each other. One is slow, one answers 429
//! with `Retry-After` for a while, and one is down, and none of them holds up the rest. Afterwards
//! the hosts say what they counted. Add `-- --at-once 8 --per-second 100` to see that check fail.
//!
//! **Retries are for idempotent work**, such as these GETs. An attempt that failed or timed out may
//! still have taken effect, so a retried payment can be paid twice.

mod audit;
mod client;
mod server;

use std::{
    cell::RefCell,
    collections::HashSet,
    time::{Duration, Instant},
};

use anyhow::Result;
use clap::Parser;
use permit_pool::{
    Backoff, Frontier, Outcome, PerKey, Pool, Quota, Report, Retry, Verdict, clock::TokioClock,
};
use reqwest::{StatusCode, Url};

use crate::client::{Client, FetchError};

/// Crawls its own hosts on loopback, each of which allows 2 requests at once and 5 a second.
#[derive(Parser)]
struct Args {
    /// The most requests to one host at once
    #[arg(long, default_value_t = audit::AT_ONCE)]
    at_once: usize,
    /// The most requests to one host in a second
    #[arg(long, default_value_t = audit::PER_SECOND)]
    per_second: u32,
}

#[tokio::main]
async fn main() -> Result<()> {
    let args = Args::parse();
    let rate = Quota::try_new(args.per_second, Duration::from_secs(1))?;
    let per_host = PerKey::try_new(args.at_once)?.rate(rate);

    let web = server::start()?;
    let start = Instant::now();
    let fetched = crawl(web[0].url(0).parse()?, per_host).await?;
    println!("{} pages in {:.1?}", fetched.len(), start.elapsed());
    audit::audit(&web, &fetched, start)
}

/// Returns every page that it could fetch.
async fn crawl(seed: Url, per_host: PerKey) -> Result<HashSet<String>> {
    let client = &Client::new()?;
    let seen = &RefCell::new(HashSet::from([seed.clone()]));
    let mut fetched = HashSet::new();

    let pool = Pool::builder(50).clock(TokioClock::new()).build();
    let hosts = pool.keyed(per_host);
    // Each attempt waits for its host again, and holds no slot in between.
    let retry = Retry::new(Backoff::exponential(Duration::from_millis(200)))
        .attempts(4)
        .when(verdict);

    (hosts.job().timeout(Duration::from_secs(30)).report(report))
        .map_stream(Frontier::new([seed]), |(url, feed)| async move {
            for link in client.links(url).await? {
                if seen.borrow_mut().insert(link.clone()) {
                    feed.push(link).expect("this frontier has no bound");
                }
            }
            Ok(())
        })
        .key_by(|(url, _)| url.origin())
        .label_by(|(url, _)| url.to_string())
        .retry(retry)
        .for_each_mut(async |(url, result)| match result {
            Ok(Ok(())) => drop(fetched.insert(url)),
            Ok(Err(error)) => println!("Gave up on {url}: {error}"),
            Err(error) => println!("Gave up on {url}: {error}"),
        })
        .await;
    Ok(fetched)
}

/// A `Retry-After` holds back every request to that host, and to no other.
fn report(result: &Result<(), FetchError>) -> Report {
    match result {
        Ok(()) => Report::new(Outcome::Success),
        Err(FetchError::Status(_, report)) => *report,
        Err(FetchError::Network(_)) => Report::new(Outcome::Failure),
    }
}

fn verdict(error: &FetchError) -> Verdict {
    match error {
        FetchError::Status(StatusCode::TOO_MANY_REQUESTS, _) => Verdict::Backoff,
        FetchError::Status(status, _) if status.is_client_error() => Verdict::Stop,
        _ => Verdict::Backoff,
    }
}
