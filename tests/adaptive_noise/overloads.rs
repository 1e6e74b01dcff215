//! Timeouts and refusals that come whatever the load.

use fastrand::Rng;
use permit_pool::{
    Adaptive,
    Outcome::{Overload, Success},
};

use crate::rig::{Demand, MS, SECOND, Scenario, exponential, shared};

const RULES: [Adaptive; 2] = [Adaptive::aimd(2..=200), Adaptive::gradient(2..=200)];

fn busy(rule: Adaptive, seconds: u32) -> Scenario {
    Scenario::new(rule, 100, Demand::Callers(250), seconds)
}

#[test]
fn a_timeout_in_every_hundred_jobs_does_not_collapse_aimd() {
    let scenario = Scenario {
        timeout: 150 * MS,
        ..busy(Adaptive::aimd(2..=200), 120)
    };
    let figures = scenario.run(|job| match job.number % 100 {
        0 => (60 * SECOND, Success),
        _ => (100 * MS, Success),
    });
    assert_eq!(
        (figures.lowest_limit, figures.mean_limit.round()),
        (46, 200.0)
    );
}

#[test]
fn random_refusals_do_not_collapse_either_rule() {
    for rule in RULES {
        for (seed, share) in [(1, 0.01), (2, 0.02), (3, 0.03)] {
            let mut rng = Rng::with_seed(seed);
            let outcome = |is_refused| if is_refused { Overload } else { Success };
            let figures = busy(rule, 30).run(|_| (100 * MS, outcome(rng.f64() < share)));
            assert!(figures.mean_limit > 100.0, "{rule:?}, {share}: {figures:?}");
        }
    }
}

#[test]
fn noise_does_not_hold_a_limit_at_a_floor_above_half_of_it() {
    let figures = busy(Adaptive::aimd(60..=100), 20).run(|job| match job.number % 100 {
        0 => (100 * MS, Overload),
        _ => (100 * MS, Success),
    });
    assert_eq!(
        (figures.lowest_limit, figures.mean_limit.round()),
        (60, 100.0)
    );
}

#[test]
fn noise_sheds_nothing_from_a_load_under_half_of_the_limit() {
    for rule in RULES {
        let figures =
            Scenario::new(rule, 100, Demand::Every(3 * MS), 20).run(|job| match job.number % 100 {
                0 => (100 * MS, Overload),
                _ => (100 * MS, Success),
            });
        assert_eq!((figures.queued, figures.shed), (0, 0), "{rule:?}");
    }
}

#[test]
fn a_noisy_server_that_loses_capacity_is_still_followed() {
    for rule in RULES {
        let mut rng = Rng::with_seed(1);
        let figures = busy(rule, 40).run(|job| {
            let capacity = if job.at < 10 * SECOND { 1_000 } else { 30 };
            if job.load > capacity || rng.f64() < 0.01 {
                (10 * MS, Overload)
            } else {
                (MS.mul_f64(50.0 + 100.0 * rng.f64()), Success)
            }
        });
        assert!((18.0..30.0).contains(&figures.mean_limit), "{figures:?}");
        assert!(figures.overloaded_share < 0.03, "{rule:?}: {figures:?}");
    }
}

/// These timeouts are rare too, but a lower limit makes them rarer.
#[test]
fn rare_timeouts_that_load_does_cause_are_not_taken_for_noise() {
    let scenario = Scenario {
        timeout: SECOND,
        ..busy(Adaptive::aimd(2..=200), 60)
    };
    for seed in 0..3 {
        let mut rng = Rng::with_seed(seed);
        let figures = scenario.run(|job| (shared(exponential(&mut rng), &job, 30), Success));
        assert!(figures.overloaded_share < 0.01, "seed {seed}: {figures:?}");
    }
}

#[test]
fn frequent_overloads_take_the_limit_to_its_floor() {
    for rule in RULES {
        let figures = busy(rule, 30).run(|job| match job.number % 5 {
            0 => (100 * MS, Overload),
            _ => (100 * MS, Success),
        });
        assert!(figures.mean_limit < 3.0, "{rule:?}: {figures:?}");
    }
}
