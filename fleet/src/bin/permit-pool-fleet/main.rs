//! Shows and steers a fleet from a terminal, through `Admin`.

mod print;

use std::io;

use anyhow::bail;
use clap::{Parser, Subcommand};
use permit_pool::{Meter, Quota};
use permit_pool_fleet::{Admin, Client, Snapshot};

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
    /// Let a change add a meter, or turn a fixed window into another kind of quota or back
    #[arg(long, global = true)]
    force: bool,
}

#[derive(Subcommand)]
enum Change {
    /// Changes the limit
    SetLimit { limit: usize },
    /// Changes or adds the rate, such as "500/min, burst 10"
    SetRate { quota: Quota },
    /// Changes a meter, such as tokens "90000/day, fixed window"
    SetMeter { meter: String, quota: Quota },
    /// Lifts a pause or a reported delay
    EndDelay,
}

/// Refuses the slips that the next command cannot undo. Every job pays a meter with a mistyped name,
/// and a window that loses its `fixed window` loses its tokens and its reset.
fn check(change: &Change, fleet: &Snapshot) -> anyhow::Result<()> {
    let (meter, quota) = match change {
        Change::SetRate { quota } => (None, quota),
        Change::SetMeter { meter, quota } => (Some(meter.as_str()), quota),
        Change::SetLimit { .. } | Change::EndDelay => return Ok(()),
    };
    let bucket = fleet.buckets.iter().find(|it| it.meter.as_deref() == meter);
    match (bucket, meter) {
        (None, Some(meter)) => {
            let meters = Vec::from_iter(fleet.buckets.iter().flat_map(|it| &it.meter));
            bail!("the fleet's meters are {meters:?}; to add {meter:?}, pass --force")
        }
        (Some(old), _) if old.window.is_some() != quota.is_fixed_window() => bail!(
            "of the old quota \"{}\" and the new \"{quota}\", only one is a fixed window; if you mean that, pass --force",
            print::quota(old)
        ),
        _ => Ok(()),
    }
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
        if let Some(change) = arguments.change.as_ref().filter(|_| !arguments.force) {
            check(change, &admin.read().await?)?;
        }
        match arguments.change {
            Some(Change::SetLimit { limit }) => admin.set_limit(limit).await?,
            Some(Change::SetRate { quota }) => admin.set_rate(quota).await?,
            Some(Change::SetMeter { meter, quota }) => {
                admin.set_meter(Meter::new(meter.leak()), quota).await?
            }
            Some(Change::EndDelay) => admin.end_delay().await?,
            None => {}
        }
        anyhow::Ok(admin.read().await?)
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
