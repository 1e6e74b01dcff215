//! Adaptive limits beside fixed ones, against a server whose capacity changes:
//! `cargo run --release --example tune`. It prints the figures and draws them.

mod chart;
mod simulation;

use std::path::PathBuf;

use clap::Parser;
use simulation::{
    CAPACITIES, Excess, Figures, Limit, PHASE_SECONDS, Scenario, Second, best_throughput,
};

/// Compares adaptive and fixed limits on a simulated server.
#[derive(Parser)]
struct Args {
    /// Where to write the picture
    #[arg(long, default_value = "target/tuning.svg")]
    out: PathBuf,
    /// Fixes how long each request takes
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

/// Several limits against one server.
struct Comparison {
    title: &'static str,
    runs: Vec<(Limit, Vec<Second>)>,
}

impl Comparison {
    fn run(title: &'static str, excess: Excess, rules: &[Limit], seed: u64) -> Self {
        let fixed = [10, 50, 200].map(Limit::Fixed);
        let runs = fixed.iter().chain(rules).map(|&limit| {
            let scenario = Scenario {
                excess,
                limit,
                phase_seconds: PHASE_SECONDS,
                seed,
            };
            (limit, scenario.run())
        });
        Self {
            title,
            runs: runs.collect(),
        }
    }

    fn print_table(&self) {
        let headings = CAPACITIES.map(|capacity| format!("capacity {capacity}"));
        println!("{}:\n\n| limit | {} |", self.title, headings.join(" | "));
        println!("|---{}|", "|---".repeat(headings.len()));
        for (limit, run) in &self.runs {
            print!("| {} |", name(*limit));
            for (figures, capacity) in Figures::once_settled(run).zip(CAPACITIES) {
                print!(
                    " {:.0}%, {:.1}%, {} ms |",
                    100.0 * figures.served_per_second / best_throughput(capacity),
                    100.0 * figures.refused_share,
                    figures.p95.as_millis(),
                );
            }
            println!();
        }
        println!();
    }
}

fn name(limit: Limit) -> String {
    match limit {
        Limit::Fixed(limit) => format!("fixed {limit}"),
        Limit::Aimd => "AIMD".into(),
        Limit::Gradient => "gradient".into(),
    }
}

fn main() -> anyhow::Result<()> {
    let Args { out, seed } = Args::parse();
    let rules = [Limit::Aimd, Limit::Gradient];
    let comparisons = [
        Comparison::run("A server that refuses", Excess::Refused, &rules, seed),
        // AIMD needs refusals: here it would only climb to its ceiling.
        Comparison::run(
            "A server that only slows",
            Excess::Queued,
            &rules[1..],
            seed,
        ),
    ];
    println!("Each cell: throughput as a share of the best, requests refused, p95 latency.\n");
    comparisons.iter().for_each(Comparison::print_table);
    if let Some(folder) = out.parent() {
        std::fs::create_dir_all(folder)?;
    }
    chart::draw(&out, &comparisons)?;
    println!("Drew {}", out.display());
    Ok(())
}
