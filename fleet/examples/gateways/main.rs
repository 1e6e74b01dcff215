//! permit-pool's `gateway` example as three processes on one server, of which one is killed half way.
//! Every tenant calls all three, and the mock upstreams say whether its plan held.
//!
//! `cargo run --release -p permit-pool-fleet --example gateways`. Add `-- --alone` to see that check fail.

#[path = "../../../examples/gateway/audit.rs"]
#[expect(dead_code, reason = "the upstreams' own limits are not shared")]
mod audit;
#[path = "../../../examples/gateway/gateway.rs"]
mod gateway;
#[path = "../../../examples/gateway/plans.rs"]
#[expect(dead_code, reason = "likewise")]
mod plans;
#[path = "../../../examples/gateway/upstreams.rs"]
mod upstreams;

use std::{
    env,
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use permit_pool::{PerKey, Pool, clock::TokioClock};
use permit_pool_fleet::Fleet;
use test_servers::Server;
use tokio::{io::AsyncReadExt, task::spawn_blocking, time::sleep};

use crate::{
    gateway::Gateway,
    plans::{FREE, KEY_AT_ONCE},
    upstreams::Mocks,
};

const GATEWAYS: usize = 3;
const LEASE: Duration = Duration::from_secs(2);

/// The fleet's 85 ms, and as much again for its round trip and the request's way to its upstream.
const SLACK: Duration = Duration::from_millis(170);

/// Runs three gateways on a server of its own, kills one, and audits what their upstreams saw.
#[derive(Parser)]
struct Args {
    /// How long to run
    #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u64).range(6..=3600))]
    seconds: u64,
    /// Put each gateway in a fleet of its own
    #[arg(long)]
    alone: bool,
    /// Be a gateway: the server's URL, the fleet's name, and the upstreams' URLs
    #[arg(long, hide = true, num_args = 3..)]
    gateway: Vec<String>,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let args = Args::parse();
    if let [url, name, upstreams @ ..] = &args.gateway[..] {
        return serve(url, name, upstreams).await;
    }

    let server = Server::try_start(test_servers::program()?, &[])?;
    let mocks = Mocks::start().await?;
    let start = |index| {
        let name = format!("gateway-{}", if args.alone { index } else { 0 });
        let mut command = Command::new(env::current_exe()?);
        command.args(["--gateway", &server.url(), &name]);
        let child = command.args(&mocks.urls).stdin(Stdio::piped()).spawn();
        child.context("a gateway did not start")
    };
    let mut gateways = (0..GATEWAYS).map(start).collect::<Result<Vec<_>>>()?;

    let half = Duration::from_secs(args.seconds) / 2;
    sleep(half).await;
    gateways[0].kill()?;
    let slots_are_back = Instant::now() + LEASE;
    println!("killed gateway 0; its tenants' slots come back within {LEASE:?}\n");
    sleep(half).await;

    // A gateway stops when its input closes, which `wait` sees to.
    for (index, mut gateway) in gateways.into_iter().enumerate() {
        let status = spawn_blocking(move || gateway.wait()).await??;
        ensure!(index == 0 || status.success(), "gateway {index} failed");
    }
    let visits = mocks.visits();
    audit::conclude(&audit::audit_plans(&visits, SLACK))?;
    let has_gone_on = visits.iter().any(|visit| visit.arrived > slots_are_back);
    ensure!(has_gone_on, "nobody was served after the kill");
    println!("\nNo limit of a plan was passed.");
    Ok(())
}

async fn serve(url: &str, name: &str, upstreams: &[String]) -> Result<()> {
    let pool = Pool::builder(100).clock(TokioClock::new()).build();
    let tenants = pool.keyed(FREE.per_key());
    let builder = Fleet::builder(name, url).lease(LEASE);
    let (fleet, driver) = builder.join_keyed(&tenants).await?;
    tokio::spawn(driver);

    let gateway = Gateway::new(&tenants, PerKey::new(KEY_AT_ONCE), upstreams)?;
    let stop = async {
        tokio::io::stdin().read_to_end(&mut Vec::new()).await?;
        tenants.pool().shutdown();
        fleet.leave().await;
        Ok(())
    };
    tokio::try_join!(gateway.serve_all(), stop).map(drop)
}
