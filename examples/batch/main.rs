//! A batch under two quotas: `cargo run --release --example batch`.
//!
//! It sends 2,000 prompts to a server on loopback that allows 300 requests in each fixed window of a
//! shortened minute, and 90,000 tokens a minute. It writes the answers to a file in order. Press Ctrl-C
//! and run it again: it goes on with what is left of the quotas, and pays for no prompt twice.

mod budget;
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
    Backoff, Outcome, Pool, PoolError, Quota, Report, Retry, Verdict, clock::TokioClock,
};
use reqwest::StatusCode;
use tokio::signal::ctrl_c;

use crate::{
    client::{Answer, AskError, Client, REQUESTS, TOKENS},
    results::Results,
    server::{MINUTE, Server},
};

const PROMPTS: u32 = 2_000;
/// What a shell reports for a program that Ctrl-C ended.
const INTERRUPTED: u8 = 130;

/// Sends 2,000 prompts to its own server, within that server's quotas.
#[derive(Parser)]
struct Args {
    /// The results. Prompts that it already answers are not sent. The budget and the server's bill go beside it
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

    // Half the server's burst of tokens: requests can arrive in bunches, and cost more than their estimates.
    let pool = Pool::builder(20)
        .clock(TokioClock::new())
        .meter(REQUESTS, Quota::fixed_window(300, MINUTE))
        .meter(TOKENS, Quota::new(90_000, MINUTE).burst(4_500))
        .build();
    let budget = results::beside(&out, ".budget");
    budget::restore(&pool, &budget).with_context(|| format!("cannot use {}", budget.display()))?;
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
    budget::save(&pool, &budget).with_context(|| format!("cannot write {}", budget.display()))?;

    let usage = server.usage();
    println!(
        "In {:.1?} the server sent {} answers, {} 429s for a quota, and {} for its wait",
        start.elapsed(),
        usage.answered,
        usage.over_quota,
        usage.told_to_wait,
    );
    if let Some(percent) = usage.percent_of_requests {
        println!("In whole windows outside the wait, {percent:.1}% of the requests were used");
    }
    println!("Prompts paid for twice: {}", usage.repeats);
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
        Ok(answer) => answer.report,
        Err(AskError::Refused(_, report)) => **report,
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
