//! A polite crawler: `cargo run --release --example crawl`.
//!
//! A limit on concurrency is not a limit on rate. This fetches the same pages twice from a server
//! on loopback that has a quota, 20 at a time. The first pool earns a heap of 429s, and the second,
//! which also has a rate, stays within the quota. Retries bring every page home both times.
//!
//! **Retries are for idempotent work**, such as these GETs. An attempt that failed or timed out may
//! still have taken effect, so a retried payment can be paid twice.

mod client;
mod server;

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use permit_pool::{Backoff, Pool, Quota, Retry, Verdict, clock::TokioClock};

use crate::{
    client::{Client, FetchError},
    server::Server,
};

const PAGES: u32 = 500;
const AT_ONCE: usize = 20;
/// A little under the server's quota, because requests that start evenly can arrive in bunches.
const POLITE: Quota = Quota::per_second(180).burst(10);

#[tokio::main]
async fn main() -> Result<()> {
    println!(
        "{PAGES} pages, {AT_ONCE} at a time, from a server that allows {} requests a second",
        server::PER_SECOND
    );
    let builder = || Pool::builder(AT_ONCE).clock(TokioClock::new());
    crawl("without a rate", &builder().build()).await?;
    crawl("with a rate", &builder().rate(POLITE).build()).await?;
    println!("These GETs are safe to repeat. Retry only idempotent work.");
    Ok(())
}

async fn crawl(label: &str, pool: &Pool<TokioClock>) -> Result<()> {
    let server = Server::start().await?;
    let client = Client::new()?;
    let urls: Vec<String> = (0..PAGES).map(|page| server.url(page)).collect();

    // Each attempt waits for a slot and for the rate again, and holds no slot while it sleeps.
    let backoff = Backoff::exponential(Duration::from_millis(50)).max(Duration::from_secs(1));
    let retry = Retry::new(backoff)
        .attempts(20)
        .budget(Duration::from_secs(30))
        .when(verdict);

    let start = Instant::now();
    let results = pool
        .job()
        .timeout(Duration::from_secs(5))
        .map(&urls, |url| client.get(url))
        .retry(retry)
        .await;
    let time = start.elapsed();

    ensure!(
        results.len() == urls.len(),
        "only {} results came back",
        results.len()
    );
    for ((page, url), result) in (0..).zip(&urls).zip(results) {
        let missing = || format!("{url} is missing");
        let text = result.with_context(missing)?.with_context(missing)?;
        ensure!(text == server::text_of(page), "{url} came back as {text:?}");
    }
    println!(
        "{label:>14}: all arrived in order in {time:.1?}; the server sent {} 429s and {} 503s",
        server.throttled(),
        server.unavailable()
    );
    Ok(())
}

fn verdict(error: &FetchError) -> Verdict {
    match error {
        FetchError::Status {
            retry_after: Some(delay),
            ..
        } => Verdict::After(*delay),
        FetchError::Status { status, .. } if status.is_server_error() || *status == 429 => {
            Verdict::Backoff
        }
        FetchError::Status { .. } => Verdict::Stop,
        FetchError::Network(_) => Verdict::Backoff,
    }
}
