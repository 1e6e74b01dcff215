//! Each rule alone, with no pool: a round of jobs starts together and ends together.

use std::vec::Vec;

use super::{window::LatencyWindow, *};

const MS: Duration = Duration::from_millis(1);

struct Bench {
    rule: Adaptive,
    state: Controller,
    limit: usize,
    now: Duration,
}

impl Bench {
    fn new(rule: Adaptive, limit: usize) -> Self {
        Self {
            rule,
            state: Controller::new(),
            limit,
            now: Duration::ZERO,
        }
    }

    fn end(&mut self, job: Sample) {
        self.limit = self.rule.next_limit(&mut self.state, self.limit, &job);
    }

    /// Runs `jobs` at once, and returns the limit afterwards.
    fn round(&mut self, jobs: usize, outcome: Outcome, latency: Duration) -> usize {
        let started = self.now + MS;
        self.now = started + latency;
        for _ in 0..jobs {
            self.end(Sample {
                outcome,
                started,
                ended: self.now,
                weight: 1,
                in_use: jobs,
            });
        }
        self.limit
    }

    fn full_round(&mut self, outcome: Outcome) -> usize {
        self.round(self.limit, outcome, MS)
    }

    /// The limits over `rounds` against a server that shares `capacity` among its requests.
    fn serve(&mut self, rounds: usize, capacity: u32, unloaded: Duration) -> Vec<usize> {
        let latency = |load: usize| unloaded * capacity.max(load as u32) / capacity;
        (0..rounds)
            .map(|_| self.round(self.limit, Outcome::Success, latency(self.limit)))
            .collect()
    }
}

/// The limits never exceed 1.4 times `capacity`, and nine in ten keep the server busy.
#[track_caller]
fn assert_settled(limits: &[usize], capacity: usize) {
    let busy = limits.iter().filter(|&&limit| limit >= capacity).count();
    assert!(
        limits.iter().all(|&limit| limit * 10 <= capacity * 14),
        "{limits:?}"
    );
    assert!(busy * 10 >= limits.len() * 9, "{limits:?}");
}

fn success(latency: Duration, in_use: usize) -> Sample {
    Sample {
        outcome: Outcome::Success,
        started: Duration::ZERO,
        ended: latency,
        weight: 1,
        in_use,
    }
}

fn both_rules(limits: RangeInclusive<usize>) -> [Adaptive; 2] {
    [Adaptive::aimd(limits.clone()), Adaptive::gradient(limits)]
}

#[test]
fn aimd_adds_one_for_each_round_of_successes() {
    let mut bench = Bench::new(Adaptive::aimd(1..=100), 10);
    assert_eq!(
        [(); 3].map(|()| bench.full_round(Outcome::Success)),
        [11, 12, 13]
    );
}

#[test]
fn aimd_measures_a_round_by_weight() {
    let mut bench = Bench::new(Adaptive::aimd(1..=100), 10);
    let heavy = Sample {
        weight: 5,
        ..success(MS, 10)
    };
    bench.end(heavy);
    assert_eq!(bench.limit, 10);
    bench.end(heavy);
    assert_eq!(bench.limit, 11);
}

#[test]
fn aimd_waits_before_it_returns_to_a_refused_limit() {
    let mut bench = Bench::new(Adaptive::aimd(1..=100), 11);
    assert_eq!(bench.full_round(Outcome::Overload), 9);
    let limits: Vec<_> = (0..17)
        .map(|_| bench.full_round(Outcome::Success))
        .collect();
    assert_eq!(limits[..15], [10; 15]);
    assert_eq!(limits[15..], [11, 12]);
}

#[test]
fn successes_from_before_a_cut_do_not_undo_it() {
    let mut bench = Bench::new(Adaptive::aimd(1..=100), 50);
    bench.end(Sample {
        outcome: Outcome::Overload,
        ..success(MS, 50)
    });
    (0..49).for_each(|_| bench.end(success(2 * MS, 50)));
    assert_eq!(bench.limit, 45);
}

#[test]
fn a_round_of_overloads_cuts_once() {
    for rule in both_rules(1..=100) {
        let mut bench = Bench::new(rule, 100);
        assert_eq!(
            [(); 3].map(|()| bench.full_round(Outcome::Overload)),
            [90, 81, 72]
        );
    }
}

#[test]
fn failures_move_nothing() {
    for rule in both_rules(1..=100) {
        let mut bench = Bench::new(rule, 10);
        assert!((0..100).all(|_| bench.full_round(Outcome::Failure) == 10));
    }
}

#[test]
fn the_limit_grows_only_while_half_of_it_is_in_use() {
    for rule in both_rules(1..=100) {
        let mut bench = Bench::new(rule, 21);
        assert!((0..500).all(|_| bench.round(10, Outcome::Success, MS) == 21));
        assert!((0..20).any(|_| bench.round(bench.limit.min(11), Outcome::Success, MS) > 21));
    }
}

#[test]
fn one_busy_moment_does_not_raise_the_limit() {
    for rule in both_rules(1..=100) {
        let mut bench = Bench::new(rule, 20);
        for job in 0..100 {
            bench.end(success(MS, if job % 10 == 0 { 20 } else { 1 }));
            assert_eq!(bench.limit, 20);
        }
    }
}

#[test]
fn the_limit_stays_between_floor_and_ceiling() {
    for rule in both_rules(4..=12) {
        let mut bench = Bench::new(rule, 8);
        assert_eq!(
            (0..50).map(|_| bench.full_round(Outcome::Overload)).min(),
            Some(4)
        );
        assert_eq!(
            (0..500).map(|_| bench.full_round(Outcome::Success)).max(),
            Some(12)
        );
    }
}

#[test]
fn extreme_samples_neither_panic_nor_leave_the_range() {
    let times = [Duration::ZERO, Duration::from_nanos(1), MS, Duration::MAX];
    let sizes = [0, 1, 7, MAX_PERMITS];
    for seed in 0..if cfg!(miri) { 1 } else { 40 } {
        let mut rng = fastrand::Rng::with_seed(seed);
        for rule in both_rules(1..=MAX_PERMITS) {
            let mut bench = Bench::new(rule, sizes[rng.usize(1..4)]);
            for _ in 0..2_000 {
                bench.end(Sample {
                    outcome: if rng.u8(..) == 0 {
                        Outcome::Overload
                    } else {
                        Outcome::Success
                    },
                    started: times[rng.usize(..4)],
                    ended: times[rng.usize(..4)],
                    weight: sizes[rng.usize(..4)],
                    in_use: sizes[rng.usize(..4)],
                });
                assert!((1..=MAX_PERMITS).contains(&bench.limit));
            }
        }
    }
}

#[test]
fn the_gradient_finds_the_capacity_from_below_and_from_far_above() {
    for start in [1, 50, 1_000] {
        let mut bench = Bench::new(Adaptive::gradient(1..=1_000), start);
        bench.serve(250, 50, 20 * MS);
        assert_settled(&bench.serve(200, 50, 20 * MS), 50);
    }
}

#[test]
#[cfg_attr(miri, ignore)]
fn the_gradient_does_not_creep_up_under_endless_load() {
    let mut bench = Bench::new(Adaptive::gradient(1..=1_000), 20);
    bench.serve(100, 20, 20 * MS);
    assert_settled(&bench.serve(20_000, 20, 20 * MS), 20);
}

#[test]
fn the_gradient_tells_less_capacity_from_slower_work() {
    let mut bench = Bench::new(Adaptive::gradient(1..=1_000), 50);
    bench.serve(100, 50, 20 * MS);
    for (capacity, unloaded) in [(50, 100), (10, 100), (10, 5), (80, 5), (80, 7)] {
        bench.serve(100, capacity, unloaded * MS);
        assert_settled(
            &bench.serve(400, capacity, unloaded * MS),
            capacity as usize,
        );
    }
}

#[test]
fn slower_work_under_light_load_gives_the_limit_back() {
    let mut bench = Bench::new(Adaptive::gradient(1..=100), 100);
    for latency in [10 * MS, 50 * MS] {
        for _ in 0..100 {
            bench.round(bench.limit.min(8), Outcome::Success, latency);
        }
        assert_eq!(bench.limit, 100);
    }
}

#[test]
fn after_an_overload_the_gradient_climbs_one_at_a_time() {
    let mut bench = Bench::new(Adaptive::gradient(1..=1_000), 100);
    bench.serve(10, 1_000, MS);
    let cut = bench.full_round(Outcome::Overload);
    for (round, limit) in bench.serve(30, 1_000, MS).into_iter().enumerate() {
        assert!(
            limit <= cut + round + 1,
            "{limit} in round {round} after a cut to {cut}"
        );
    }
    assert!(bench.limit > cut + 20);
}

#[test]
fn only_an_overload_that_cuts_sets_the_safe_limit() {
    let (mut state, job) = (Controller::new(), success(MS, 100));
    assert_eq!((state.cut(100, &job), state.safe_limit), (90, Some(90)));
    assert_eq!((state.cut(45, &job), state.safe_limit), (45, Some(90)));
}

#[test]
fn the_gradient_rises_with_the_safe_limit_only_if_nothing_else_holds_it() {
    let whole_round = Sample {
        weight: 20,
        ..success(MS, 20)
    };
    for (limit, is_probing, next) in [(20, false, 21), (10, false, 10), (20, true, 20)] {
        let mut state = Controller::new();
        if is_probing {
            // The first reading starts a probe.
            (0..24).for_each(|_| _ = state.follow_latency(20, &success(MS, 20)));
        }
        state.safe_limit = Some(20);
        assert_eq!(state.follow_latency(limit, &whole_round), next);
    }
}

#[test]
fn a_window_measures_a_whole_round() {
    let mut window = LatencyWindow::new();
    let jobs = (1..).find(|_| window.add(&success(MS, 100)).is_some());
    assert_eq!(jobs, Some(100));
}

#[test]
fn a_window_measures_for_longer_when_times_vary() {
    let jobs_to_fill = |times: [u32; 2]| {
        let mut window = LatencyWindow::new();
        (1..).find(|job| window.add(&success(times[job % 2] * MS, 20)).is_some())
    };
    assert_eq!(jobs_to_fill([10, 10]), Some(24));
    // A deviation of half the mean needs 100 jobs for an error of a twentieth.
    assert_eq!(jobs_to_fill([15, 5]), Some(100));
}

#[test]
fn after_a_rise_a_window_lets_a_round_of_the_new_load_go_by() {
    let mut window = LatencyWindow::new();
    (0..32).find_map(|_| window.add(&success(10 * MS, 32)));
    // The load doubles, and latency follows only as the server's queue fills.
    let times = [10; 32].into_iter().chain([15; 32]).chain([20; 64]);
    let mut readings = times.filter_map(|ms| window.add(&success(ms * MS, 64)));
    assert_eq!(readings.next().unwrap().latency, 20_000_000);
}

#[test]
fn a_window_that_runs_out_of_rounds_says_how_rough_it_is() {
    let doubt_at = |load| {
        let mut window = LatencyWindow::new();
        let times = [19, 1].into_iter().cycle();
        let mut readings = times.filter_map(|ms| window.add(&success(ms * MS, load)));
        readings.next().unwrap().doubt
    };
    assert_eq!(doubt_at(100), 0);
    // 72 of the 324 jobs that it needs: an error of 10.6%, where the aim is 5%.
    assert_eq!(doubt_at(9), 1_100_000);
}

#[test]
#[cfg_attr(miri, ignore)]
fn noise_does_not_hold_the_gradient_down_on_an_idle_server() {
    for seed in 0..30 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut bench = Bench::new(Adaptive::gradient(1..=1_000), 4);
        let got_away = (0..400).any(|_| {
            let load = bench.limit;
            for _ in 0..load {
                // Exponential: the deviation is as large as the mean.
                bench.end(success(MS.mul_f64(-(1.0 - rng.f64()).ln()), load));
            }
            bench.limit >= 40
        });
        assert!(got_away, "seed {seed} was at {}", bench.limit);
    }
}

#[test]
#[should_panic(expected = "floor must be from 1 to")]
fn a_floor_of_zero_is_refused() {
    let _ = Adaptive::aimd(0..=10);
}

#[test]
#[should_panic(expected = "ceiling must be from 10 to")]
fn a_ceiling_under_the_floor_is_refused() {
    let _ = Adaptive::gradient(RangeInclusive::new(10, 9));
}
