//! A gateway: `cargo run --release --example gateway`.
//!
//! Five tenants on three plans send all that they can for ten seconds, through three API keys, of which
//! one fails for a while. Only a reply tells what it cost. Afterwards the mock upstreams say what they
//! saw. Add `-- --key-percent 120` or `-- --key-percent 80` to see that check fail.

mod audit;
mod plans;
mod upstreams;

use std::time::Duration;

use anyhow::{Result, anyhow};
use clap::Parser;
use futures_util::future::try_join_all;
use permit_pool::{
    Backoff, KeyedPool, Outcome, PerKey, Pool, PoolError, Quota, Report, Retry, Upstreams,
    clock::TokioClock,
};

use crate::{
    plans::{DAILY, FREE, KEY_AT_ONCE, KEY_MARGIN, KEY_TOKENS, MAX_TOKENS, Plan, TENANTS, TOKENS},
    upstreams::Mocks,
};

const RUN: Duration = Duration::from_secs(10);
const RETRY: Retry = Retry::new(Backoff::exponential(Duration::from_millis(20)));

/// Serves five tenants from its own upstreams on loopback, and audits what those saw.
#[derive(Parser)]
struct Args {
    /// How much of each API key's tokens a second the gateway takes to be its own
    #[arg(long, default_value_t = 100)]
    key_percent: u8,
}

#[tokio::main]
async fn main() -> Result<()> {
    let per_second = KEY_TOKENS.per_second * u32::from(Args::parse().key_percent) / 100;
    let tokens = Quota::try_new(per_second, Duration::from_secs(1))?;
    let api_key =
        PerKey::new(KEY_AT_ONCE).meter(TOKENS, tokens.burst(KEY_TOKENS.burst - KEY_MARGIN));

    let mocks = Mocks::start().await?;
    let tenants = Pool::builder(100)
        .clock(TokioClock::new())
        .build()
        .keyed(FREE.per_key());
    let gateway = &Gateway {
        api_keys: tenants.upstreams([api_key; upstreams::COUNT]),
        tenants: tenants.clone(),
        urls: mocks.urls.clone(),
        // The upstreams are on loopback, where a proxy from the environment could not reach them.
        client: reqwest::Client::builder().no_proxy().build()?,
    };

    tokio::spawn(async move {
        tokio::time::sleep(RUN).await;
        tenants.pool().shutdown();
    });
    // Each tenant has twice as many callers as its plan lets run.
    let callers = (TENANTS.into_iter())
        .flat_map(|(tenant, plan)| (0..2 * plan.at_once).map(move |_| call(gateway, tenant, plan)));
    try_join_all(callers).await?;
    audit::audit(&mocks.visits())
}

/// Sends one request after another until the gateway shuts down. None may fail, even in the outage.
async fn call(gateway: &Gateway, tenant: &str, plan: &Plan) -> Result<()> {
    loop {
        match gateway.complete(tenant, plan).await {
            Ok(Ok(_)) => {}
            Ok(Err(failure)) => return Err(failure.error),
            Err(PoolError::Closed) => return Ok(()),
            Err(error) => return Err(error.into()),
        }
    }
}

struct Gateway {
    tenants: KeyedPool<String, TokioClock>,
    api_keys: Upstreams<TokioClock>,
    urls: Vec<String>,
    client: reqwest::Client,
}

/// The tokens that were used.
type Reply = Result<u32, Failure>;

struct Failure {
    error: anyhow::Error,
    report: Report,
}

impl Gateway {
    /// Waits for the tenant's plan and any one API key together, and fails over to another key.
    async fn complete(&self, tenant: &str, plan: &Plan) -> Result<Reply, PoolError> {
        let job = self.tenants.job().key(tenant).key_settings(plan.per_key());
        let job = job
            .cost(TOKENS, MAX_TOKENS)
            .report(|reply: &Reply| match reply {
                Ok(used) => Report::new(Outcome::Success).cost(TOKENS, *used),
                Err(failure) => failure.report,
            });
        job.via(&self.api_keys)
            .retry(RETRY, |key| self.send(key, tenant))
            .await
    }

    async fn send(&self, key: usize, tenant: &str) -> Reply {
        let response = self
            .client
            .post(format!("{}{tenant}", self.urls[key]))
            .send()
            .await?;
        let status = response.status();
        if !status.is_success() {
            // A refusal is free, and its delay holds back this API key alone.
            let report = Report::from_http(status, response.headers());
            return Err(Failure {
                error: anyhow!("API key {key} answered {status}"),
                report: report.cost(TOKENS, 0).cost(DAILY, 0),
            });
        }
        Ok(response.text().await?.parse()?)
    }
}

/// With no reply to say otherwise, the estimate stands.
impl<E: Into<anyhow::Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self {
            error: error.into(),
            report: Report::new(Outcome::Failure),
        }
    }
}
