//! Speed beside other crates and the last release: `benches/run`, with a word for some workloads.

mod chart;
mod crowd;
mod held;
mod keys;
mod layers;
mod many_keys;
mod map;
mod meters;
mod peers;
mod pool;
mod race;
mod rate;
mod release;
mod semaphore;
mod tree;

use std::path::PathBuf;

use clap::Parser;

#[derive(Parser)]
struct Options {
    /// Runs only the workloads whose name has this in it.
    #[arg(default_value = "")]
    only: String,
    /// How many times each entrant runs. The median counts.
    #[arg(long, default_value = "15")]
    rounds: std::num::NonZeroUsize,
    /// Draws the ratios to this SVG file.
    #[arg(long)]
    chart: Option<PathBuf>,
}

fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    let mut track = race::Track::new(options.only.clone(), options.rounds.get());
    semaphore::run(&mut track);
    crowd::run(&mut track);
    pool::run(&mut track);
    meters::run(&mut track);
    keys::run(&mut track);
    map::run(&mut track);
    rate::run(&mut track);
    layers::run(&mut track);
    semaphore::run_at_scale(&mut track);
    many_keys::run(&mut track);
    anyhow::ensure!(
        track.has_run(),
        "no workload has {:?} in its name",
        options.only
    );
    options
        .chart
        .map_or(Ok(()), |path| chart::draw(&path, track.headlines()))
}
