//! Speed beside other crates: `cargo bench --bench compare`, with `-- WORD` for some workloads.

mod chart;
mod crowd;
mod jobs;
mod peers;
mod race;
mod rate;
mod semaphore;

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
    /// cargo passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    let mut track = race::Track::new(options.only, options.rounds.get());
    semaphore::run(&mut track);
    crowd::run(&mut track);
    jobs::run(&mut track);
    rate::run(&mut track);
    semaphore::run_at_scale(&mut track);
    options
        .chart
        .map_or(Ok(()), |path| chart::draw(&path, track.headlines()))
}
