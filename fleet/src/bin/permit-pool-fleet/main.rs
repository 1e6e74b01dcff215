//! Shows and steers a fleet from a terminal, through `Admin`.

mod print;

use std::io;

use clap::{Parser, Subcommand};
use permit_pool::{Meter, Quota};
use permit_pool_fleet::{Admin, Client};

/// Shows a fleet's settings, buckets and members, after making a change if one is given.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    /// The fleet's name
    name: String,
    #[command(subcommand)]
    change: Option<Change>,
    /// The server, such as redis://127.0.0.1:6379. Keep a password in the variable, where `ps` does not show it
    #[arg(long, env = "FLEET_URL", hide_env_values = true)]
    url: String,
    /// The URL is that of a node of a cluster
    #[arg(long, global = true)]
    cluster: bool,
    /// Print JSON, with times in seconds
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Change {
    /// Changes the limit
    SetLimit { limit: usize },
    /// Changes or adds the rate, such as "500/min, burst 10"
    SetRate { quota: Quota },
    /// Changes or adds a meter
    SetMeter { meter: String, quota: Quota },
    /// Lifts a pause or a reported delay
    EndDelay,
}

fn main() -> anyhow::Result<()> {
    let arguments = Arguments::parse();
    let client = match arguments.cluster {
        true => Client::cluster([arguments.url]),
        false => arguments.url.into(),
    };
    let admin = Admin::new(&arguments.name, client)?;
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let fleet = runtime.enable_all().build()?.block_on(async {
        match arguments.change {
            Some(Change::SetLimit { limit }) => admin.set_limit(limit).await?,
            Some(Change::SetRate { quota }) => admin.set_rate(quota).await?,
            Some(Change::SetMeter { meter, quota }) => {
                admin.set_meter(Meter::new(meter.leak()), quota).await?
            }
            Some(Change::EndDelay) => admin.end_delay().await?,
            None => {}
        }
        admin.read().await
    })?;
    let print = if arguments.json {
        print::json
    } else {
        print::tables
    };
    match print(&fleet, &mut io::stdout().lock()) {
        // The reader has had enough, as `head` does.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        printed => Ok(printed?),
    }
}
