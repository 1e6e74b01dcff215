//! A gateway: `cargo run --release --example gateway`.
//!
//! Five tenants on three plans send all that they can for ten seconds, through three API keys, of which
//! one fails for a while. Only a reply tells what it cost. Afterwards the mock upstreams say what they
//! saw. Add `-- --key-percent 120` or `-- --key-percent 80` to see that check fail.

mod audit;
mod gateway;
mod plans;
mod upstreams;

use std::time::Duration;

use anyhow::Result;
use clap::Parser;
use permit_pool::{PerKey, Pool, Quota, clock::TokioClock};

use crate::{
    gateway::Gateway,
    plans::{FREE, KEY_AT_ONCE, KEY_MARGIN, KEY_TOKENS, TOKENS},
    upstreams::Mocks,
};

const RUN: Duration = Duration::from_secs(10);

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
    let gateway = Gateway::new(&tenants, api_key, &mocks.urls)?;

    tokio::spawn(async move {
        tokio::time::sleep(RUN).await;
        tenants.pool().shutdown();
    });
    gateway.serve_all().await?;
    audit::audit(&mocks.visits())
}
