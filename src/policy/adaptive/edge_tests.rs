//! Samples at the edges: more in use than the limit, and times that a coarse clock rounds to zero.

use super::{window::LatencyWindow, *};

const MS: Duration = Duration::from_millis(1);

/// The limit after `jobs` of weight 40 have run, one at a time.
fn after_heavy_jobs(rule: Adaptive, first_limit: usize, jobs: u32, outcome: Outcome) -> usize {
    let mut state = Controller::new();
    (0..jobs).fold(first_limit, |limit, job| {
        let job = Sample {
            outcome,
            started: 2 * job * MS,
            ended: (2 * job + 1) * MS,
            weight: 40,
            in_use: 40,
        };
        rule.next_limit(&mut state, limit, &job)
    })
}

#[test]
fn jobs_heavier_than_the_limit_raise_it_until_two_fit() {
    for rule in [Adaptive::aimd(1..=80), Adaptive::gradient(1..=80)] {
        for first_limit in [1, 8, 39] {
            let limit = after_heavy_jobs(rule, first_limit, 800, Outcome::Success);
            assert_eq!(limit, 80, "{rule:?} from {first_limit}");
        }
    }
}

#[test]
fn jobs_heavier_than_the_limit_cut_it_as_others_do() {
    for rule in [Adaptive::aimd(3..=80), Adaptive::gradient(3..=80)] {
        let limits = [1, 2, 50].map(|jobs| after_heavy_jobs(rule, 20, jobs, Outcome::Overload));
        assert_eq!(limits, [18, 16, 3]);
    }
}

#[test]
fn a_coarse_clock_makes_no_stragglers_of_the_jobs_that_see_it_tick() {
    let mut window = LatencyWindow::new();
    let mut readings = (1..).filter_map(|job| {
        window.add(&Sample {
            outcome: Outcome::Success,
            started: Duration::ZERO,
            ended: u32::from(job % 20 == 0) * MS,
            weight: 1,
            in_use: 10,
        })
    });
    assert_eq!(readings.nth(10).unwrap().latency, 50_000);
}
