//! The adaptive rules through a real pool, against the simulated servers of the `tune` example.
#![cfg(not(any(loom, miri)))]

#[path = "../examples/tune/simulation.rs"]
mod simulation;

use simulation::{
    CAPACITIES, Excess, Figures, Limit, PHASE_SECONDS, Scenario, UNLOADED_LATENCY, best_throughput,
};

const SEEDS: [u64; 4] = [1, 48, 53, 55];

/// A fixed limit has nothing to learn, so a few seconds show what it does.
fn briefly(excess: Excess, limit: Limit) -> Scenario {
    Scenario {
        excess,
        limit,
        phase_seconds: 4,
        seed: 1,
    }
}

fn settled(scenario: Scenario) -> Vec<(usize, Figures)> {
    let run = scenario.run();
    let figures = Figures::once_settled(&run);
    CAPACITIES.into_iter().zip(figures).collect()
}

/// The promises that a phase broke.
fn misses(capacity: usize, figures: Figures) -> Vec<&'static str> {
    let enough = 0.9 * best_throughput(capacity);
    [
        ("throughput", figures.served_per_second >= enough),
        ("refusals", figures.refused_share < 0.02),
        ("latency", figures.p95 <= 2 * UNLOADED_LATENCY),
    ]
    .into_iter()
    .filter_map(|(promise, is_kept)| (!is_kept).then_some(promise))
    .collect()
}

fn assert_keeps_up(excess: Excess, limit: Limit) {
    for seed in SEEDS {
        let scenario = Scenario {
            excess,
            limit,
            phase_seconds: PHASE_SECONDS,
            seed,
        };
        for (capacity, figures) in settled(scenario) {
            let mut misses = misses(capacity, figures);
            // AIMD does not look at latency, and fills the server's queue.
            misses.retain(|&promise| (limit, promise) != (Limit::Aimd, "latency"));
            assert!(
                misses.is_empty(),
                "{misses:?} at capacity {capacity}: {figures:?} in {scenario:?}"
            );
        }
    }
}

#[test]
fn aimd_keeps_up_with_a_server_that_refuses() {
    assert_keeps_up(Excess::Refused, Limit::Aimd);
}

#[test]
fn the_gradient_keeps_up_with_a_server_that_refuses() {
    assert_keeps_up(Excess::Refused, Limit::Gradient);
}

#[test]
fn the_gradient_keeps_up_with_a_server_that_only_slows() {
    assert_keeps_up(Excess::Queued, Limit::Gradient);
}

/// So the rules above are measured against the best fixed limit, and not against something less.
#[test]
fn the_best_fixed_limit_of_each_phase_gets_the_best_throughput() {
    for excess in [Excess::Refused, Excess::Queued] {
        let runs = [10, 50, 100, 120].map(|limit| settled(briefly(excess, Limit::Fixed(limit))));
        for (phase, capacity) in CAPACITIES.into_iter().enumerate() {
            let throughputs = runs.iter().map(|run| run[phase].1.served_per_second);
            let share = throughputs.fold(0.0, f64::max) / best_throughput(capacity);
            assert!((0.97..1.03).contains(&share), "{share} at {capacity}");
        }
    }
}

#[test]
fn each_fixed_limit_fails_in_some_phase() {
    let cases: [(_, _, [&[&str]; 3]); 6] = [
        (Excess::Refused, 10, [&["throughput"], &[], &["throughput"]]),
        (Excess::Refused, 50, [&[], &["refusals"], &["throughput"]]),
        (Excess::Refused, 200, [&["refusals"]; 3]),
        (Excess::Queued, 10, [&["throughput"], &[], &["throughput"]]),
        (Excess::Queued, 50, [&[], &["latency"], &["throughput"]]),
        (Excess::Queued, 200, [&["latency"]; 3]),
    ];
    for (excess, limit, expected) in cases {
        let phases = settled(briefly(excess, Limit::Fixed(limit)));
        for ((capacity, figures), expected) in phases.into_iter().zip(expected) {
            let mut misses = misses(capacity, figures);
            // A full queue puts this server's p95 too near the line to tell.
            misses.retain(|&promise| (excess, promise) != (Excess::Refused, "latency"));
            assert_eq!(misses, expected, "{excess:?} at {capacity}: {figures:?}");
            assert_eq!(figures.mean_limit, limit as f64);
        }
    }
}

#[test]
fn a_seed_fixes_the_run() {
    let scenario = briefly(Excess::Refused, Limit::Gradient);
    let run = |seed| Scenario { seed, ..scenario }.run();
    let first = run(1);
    assert!(first == run(1));
    assert!(first != run(2));
}
