//! A batch under two quotas: `cargo run --release --example batch`.
//!
//! It sends 2,000 prompts to a server on loopback that allows 500 requests and 90,000 tokens in a
//! shortened minute, and writes the answers to a file in order. Press Ctrl-C and run it again: it
//! finishes the file, and pays for no prompt twice.

mod client;
mod results;
mod server;

use std::{
    path::PathBuf,
    pin::pin,
    process::ExitCode,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use clap::Parser;
use indicatif::ProgressBar;
use permit_pool::{
    Backoff, Meter, Outcome, Pool, PoolError, Quota, Report, Retry, Verdict, clock::TokioClock,
};
use reqwest::StatusCode;
use tokio::signal::ctrl_c;

use crate::{
    client::{Answer, AskError, Client},
    results::Results,
    server::{MINUTE, Server},
};

const PROMPTS: u32 = 2_000;
const TOKENS: Meter = Meter::new("tokens");
/// What a shell reports for a program that Ctrl-C ended.
const INTERRUPTED: u8 = 130;

/// Sends 2,000 prompts to its own server, within that server's quotas.
#[derive(Parser)]
struct Args {
    /// The results. Prompts that it already answers are not sent. The server keeps its bill beside it
    #[arg(long, default_value = "target/batch.jsonl")]
    out: PathBuf,
    /// The seconds for which the server refuses everything, half way through
    #[arg(long, default_value_t = 1)]
    wait: u16,
}

#[tokio::main]
async fn main() -> Result<ExitCode> {
    let Args { out, wait } = Args::parse();
    let name = out.display();
    let mut results = Results::open(&out).with_context(|| format!("cannot use {name}"))?;
    let to_do: Vec<u32> = (0..PROMPTS).filter(|&id| !results.contains(id)).collect();
    if to_do.is_empty() {
        println!("{name} is complete. Delete it to start again.");
        return Ok(ExitCode::SUCCESS);
    }
    let resumes = to_do.len() < PROMPTS as usize;
    let wait = Duration::from_secs(wait.into());
    let server = Server::start(&results::beside(&out, ".bill"), resumes, wait).await?;
    let client = Client::new(server.address)?;
    println!(
        "{} prompts to send, with a minute of {MINUTE:?}",
        to_do.len()
    );
    let progress = ProgressBar::new(to_do.len() as u64);
    let start = Instant::now();

    // Half the server's bursts: requests can arrive in bunches, and cost more than their estimates.
    let pool = Pool::builder(20)
        .clock(TokioClock::new())
        .rate(Quota::new(500, MINUTE).burst(25))
        .meter(TOKENS, Quota::new(90_000, MINUTE).burst(4_500))
        .build();
    // Requests are paid for, so only those that the server refused are safe to send again.
    let retry = Retry::new(Backoff::exponential(Duration::from_millis(50)))
        .attempts(10)
        .after_timeout(false)
        .when(verdict);
    let answers = (pool.job().timeout(Duration::from_secs(30)).report(report))
        .map(to_do, |id| client.ask(id, prompt(id)))
        .cost_by(TOKENS, |&id| estimate(&prompt(id)))
        .label_by(|&id| id)
        .retry(retry);

    let batch = answers.try_for_each_ordered(async |(id, result)| {
        let error = match result {
            Ok(Ok(answer)) => return results.add(id, &answer.text).map(|()| progress.inc(1)),
            Err(PoolError::Closed) => return Ok(()),
            Ok(Err(error)) => anyhow::Error::from(error),
            Err(error) => error.into(),
        };
        progress.suspend(|| eprintln!("Prompt {id} failed: {error:#}"));
        Ok(())
    });
    {
        let mut batch = pin!(batch);
        tokio::select! {
            written = &mut batch => written,
            signal = ctrl_c() => {
                signal?;
                // Dropping the batch would lose the answers that are on their way, and paid for.
                pool.shutdown();
                batch.await
            }
        }
        .with_context(|| format!("cannot write to {name}"))?;
    }
    progress.finish_and_clear();

    let usage = server.usage();
    println!(
        "In {:.1?} the server sent {} 429s for a quota, and {} for its wait. Prompts paid for twice: {}",
        start.elapsed(),
        usage.over_quota,
        usage.told_to_wait,
        server.repeats()?
    );
    println!(
        "Outside the wait, {:.1}% of the tokens were used, and {:.1}% of the requests",
        usage.percent_of_tokens(),
        usage.percent_of_requests()
    );
    let done = results.close()?;
    let missing = (0..PROMPTS).filter(|id| !done.contains(id)).count();
    if missing == 0 {
        println!("All {PROMPTS} results are in {name}");
        return Ok(ExitCode::SUCCESS);
    }
    eprintln!("{name} lacks {missing} results. Run this again to finish it.");
    Ok(ExitCode::from(if pool.is_closed() {
        INTERRUPTED
    } else {
        1
    }))
}

fn report(reply: &Result<Answer, AskError>) -> Report {
    match reply {
        Ok(answer) => Report::new(Outcome::Success)
            .cost(TOKENS, answer.tokens_used)
            .remaining(TOKENS, answer.tokens_left),
        Err(AskError::Refused(_, report)) => report.cost(TOKENS, 0),
        Err(AskError::Lost(_)) => Report::new(Outcome::Failure),
    }
}

/// The report has already held the whole pool back for as long as the server asked.
fn verdict(error: &AskError) -> Verdict {
    match error {
        AskError::Refused(StatusCode::TOO_MANY_REQUESTS, _) => Verdict::Backoff,
        _ => Verdict::Stop,
    }
}

fn prompt(id: u32) -> String {
    format!("Write a short verse about the number {id}.")
}

/// Four bytes to a token, and a guess at the answer's length, which is about a quarter too low.
fn estimate(prompt: &str) -> u32 {
    prompt.len() as u32 / 4 + 140
}
