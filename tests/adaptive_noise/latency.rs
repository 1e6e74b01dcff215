//! Job times that vary whatever the load, under the gradient.

use std::time::Duration;

use fastrand::Rng;
use permit_pool::{Adaptive, Outcome::Success};

use crate::rig::{Demand, MS, SECOND, Scenario, exponential, shared};

const GRADIENT: Adaptive = Adaptive::gradient(1..=200);

/// 10 ms, or 2 s for one job in a hundred.
fn with_stragglers(rng: &mut Rng) -> Duration {
    if rng.f64() < 0.01 {
        2 * SECOND
    } else {
        10 * MS
    }
}

/// With jobs of 100 ms, this uses two thirds of the first limit.
fn steady_arrivals(seconds: u32) -> Scenario {
    Scenario {
        max_queued: 10,
        ..Scenario::new(GRADIENT, 50, Demand::Every(3 * MS), seconds)
    }
}

#[test]
fn stragglers_make_no_job_queue() {
    let scenario = Scenario::new(Adaptive::gradient(1..=400), 100, Demand::Every(2 * MS), 20);
    for seed in 0..10 {
        let mut rng = Rng::with_seed(seed);
        let figures = scenario.run(|_| (with_stragglers(&mut rng), Success));
        assert_eq!(
            (figures.queued, figures.lowest_limit),
            (0, 100),
            "seed {seed}"
        );
    }
}

#[test]
fn stragglers_do_not_collapse_a_limit_that_is_full() {
    let scenario = Scenario::new(Adaptive::gradient(1..=40), 40, Demand::Callers(50), 30);
    for seed in 0..3 {
        let mut rng = Rng::with_seed(seed);
        let figures = scenario.run(|_| (with_stragglers(&mut rng), Success));
        // A probe halves the limit, and two in a row can happen.
        assert!(figures.lowest_limit >= 10, "seed {seed}: {figures:?}");
        assert!(figures.mean_limit > 25.0, "seed {seed}: {figures:?}");
    }
}

#[test]
fn a_steady_load_under_the_limit_loses_no_job_to_a_probe() {
    let figures = steady_arrivals(60).run(|_| (100 * MS, Success));
    assert_eq!(
        (figures.shed, figures.queued, figures.lowest_limit),
        (0, 0, 50)
    );
}

#[test]
fn varied_times_lose_no_job_to_a_probe() {
    let kinds: [fn(&mut Rng) -> Duration; 3] = [
        |rng| MS.mul_f64(50.0 + 100.0 * rng.f64()),
        |rng| if rng.bool() { 190 * MS } else { 10 * MS },
        exponential,
    ];
    for (kind, time) in kinds.into_iter().enumerate() {
        for seed in 0..3 {
            let mut rng = Rng::with_seed(seed);
            let figures = steady_arrivals(15).run(|_| (time(&mut rng), Success));
            assert_eq!(
                (figures.shed, figures.lowest_limit),
                (0, 50),
                "kind {kind}, seed {seed}"
            );
        }
    }
}

#[test]
fn a_server_that_stalls_for_a_moment_keeps_its_limit() {
    let figures = Scenario::new(GRADIENT, 200, Demand::Every(3 * MS), 20).run(|job| {
        // In every other second, nothing ends for the first 250 ms.
        let due = job.at + 100 * MS;
        let resumes = Duration::from_secs(due.as_secs() / 2 * 2) + 250 * MS;
        let is_stalled = due > SECOND && due < resumes;
        (
            if is_stalled {
                resumes - job.at
            } else {
                100 * MS
            },
            Success,
        )
    });
    assert_eq!((figures.queued, figures.lowest_limit), (0, 200));
}

#[test]
fn a_server_that_loses_capacity_is_followed_whether_or_not_the_limit_was_full() {
    for demand in [
        Demand::Callers(40),
        Demand::Callers(250),
        Demand::Every(3 * MS),
    ] {
        let scenario = Scenario {
            max_queued: 250,
            ..Scenario::new(GRADIENT, 100, demand, 60)
        };
        let mut rng = Rng::with_seed(1);
        let figures = scenario.run(|job| {
            let capacity = if job.at < 5 * SECOND { 100 } else { 10 };
            (
                shared(MS.mul_f64(50.0 + 100.0 * rng.f64()), &job, capacity),
                Success,
            )
        });
        assert!((10.0..15.0).contains(&figures.mean_limit), "{figures:?}");
    }
}

#[test]
fn stragglers_do_not_hide_a_full_server() {
    for seed in 0..3 {
        let mut rng = Rng::with_seed(seed);
        let figures = Scenario::new(GRADIENT, 100, Demand::Callers(250), 30).run(|job| {
            (
                shared(10 * MS, &job, 20).max(with_stragglers(&mut rng)),
                Success,
            )
        });
        assert!(
            (20.0..30.0).contains(&figures.mean_limit),
            "seed {seed}: {figures:?}"
        );
    }
}

#[test]
fn a_very_quick_first_job_makes_no_stragglers_of_the_rest() {
    let figures = steady_arrivals(10).run(|job| match job.number {
        1 => (Duration::from_nanos(100), Success),
        _ => (100 * MS, Success),
    });
    assert_eq!((figures.shed, figures.lowest_limit), (0, 50));
}
