//! Many members against the real script on a real server, on injected time.
//!
//! A seed fixes the settings, the jobs, each member's clock, and a network that delays, drops and
//! repeats messages. `FLEET_SEEDS=500` runs more of them.

mod keys;
mod network;
mod timeline;
mod world;

use std::time::Duration;

use permit_pool::Quota;
use test_servers::Server;

use crate::{member::Timing, settings::Settings};
use world::{Work, World};

const SECOND: Duration = Duration::from_secs(1);
const TIMING: Timing = Timing {
    lease: Duration::from_secs(1),
    poll: Duration::from_millis(250),
};
const TIMEOUT: Duration = Duration::from_millis(300);

fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

fn settings(limit: usize, meter: Option<Quota>) -> Settings {
    let mut settings = Settings::default();
    settings.set_limit(limit).unwrap();
    if let Some(quota) = meter {
        settings.set_quota(Some("tokens"), quota).unwrap();
    }
    settings
}

/// `World` checks the limit after every step.
#[test]
fn the_limit_and_the_quota_hold_on_a_faulty_network_and_all_recover() {
    let server = Server::start();
    let seeds = std::env::var("FLEET_SEEDS").map_or(16, |seeds| seeds.parse().unwrap());
    let (mut gaps, mut stale) = (0, 0);
    for seed in 0..seeds {
        let mut random = fastrand::Rng::with_seed(seed);
        let limit = [1, 3, 4, 10, 64][random.usize(..5)];
        let burst = random.u32(1..50);
        let quota = Quota::per_second(random.u32(100..1000)).burst(burst);
        let quota = (seed % 2 == 1).then_some(quota);
        let mut world = World::new(&server, seed, settings(limit, quota));
        for _ in 0..random.usize(2..10) {
            world.join(Work {
                weights: 1..=[1, 1, limit as u32][random.usize(..3)],
                costs: 1..=[1, burst][random.usize(..2)],
                millis: 1..=[5, 50, 200, 800][random.usize(..4)],
                ..Work::of(random.u64(1..40))
            });
        }
        world.is_faulty = true;
        world.run_for(12 * SECOND);
        world.is_faulty = false;
        world.run_for(3 * SECOND);
        let started = world.run_for(10 * SECOND);
        assert!(
            started.iter().all(|tally| tally.jobs > 0),
            "seed {seed}: {started:?}"
        );
        if let Some(quota) = quota {
            world.check_quota(quota);
        }

        world.stop_work();
        world.run_for(2 * SECOND);
        assert_eq!(world.fleet_held(), 0, "seed {seed}");
        gaps += world.lease_gaps();
        stale += world.exchange.stale_requests;
    }
    assert!(
        gaps >= seeds && stale >= seeds,
        "{gaps} gaps and {stale} stale requests"
    );
}

#[test]
fn slots_are_shared_max_min() {
    let server = Server::start();
    let mut world = World::new(&server, 0, settings(20, None));
    world.join(Work::of(100));
    world.run_for(SECOND);
    assert_eq!(world.allowances(), [20]);
    for callers in [2, 100, 100] {
        world.join(Work::of(callers));
    }
    world.run_for(2 * SECOND);
    assert_eq!(world.allowances(), [6, 2, 6, 6]);
}

#[test]
fn what_long_jobs_leave_is_shared_evenly() {
    let server = Server::start();
    let mut world = World::new(&server, 0, settings(100, None));
    world.join(Work {
        millis: 5000..=5000,
        ..Work::of(80)
    });
    for _ in 0..2 {
        world.run_for(SECOND);
        world.join(Work::of(100));
    }
    world.run_for(2 * SECOND);
    assert_eq!(world.allowances(), [0, 10, 10]);
    world.run_for(2 * SECOND);
    assert!(
        world.allowances()[1..]
            .iter()
            .all(|slots| (33..=34).contains(slots))
    );
    assert_eq!(world.fleet_held(), 100);
}

#[test]
fn a_quota_is_used_up_and_shared_by_tokens_whatever_the_jobs_cost() {
    let server = Server::start();
    for (burst, costs) in [(1, [1, 1, 1, 1]), (200, [1, 7, 30, 200])] {
        let quota = Quota::per_second(1000).burst(burst);
        let mut world = World::new(&server, 0, settings(1000, Some(quota)));
        for cost in costs {
            world.join(Work {
                costs: cost..=cost,
                ..Work::of(50)
            });
        }
        world.run_for(SECOND);
        let started = world.run_for(10 * SECOND);
        let is_fair = started
            .iter()
            .all(|tally| tally.tokens.abs_diff(2500) <= 250);
        let used: u64 = started.iter().map(|tally| tally.tokens).sum();
        assert!(is_fair && used >= 9700, "{started:?}");
        world.check_quota(quota);
    }
}

#[test]
fn a_server_that_loses_its_data_keeps_back_what_the_others_hold() {
    let server = Server::start();
    let mut world = World::new(&server, 0, settings(12, None));
    for _ in 0..3 {
        world.join(Work::of(100));
    }
    world.run_for(2 * SECOND);
    server.run::<()>(&["FLUSHALL"]);
    world.run_for(millis(500));
    assert_eq!(world.allowances(), [4, 4, 4]);
    assert_eq!(world.fleet_held(), 12);
}

#[test]
fn leases_and_tokens_go_on_when_the_servers_clock_steps_back() {
    let server = Server::start();
    let quota = Quota::per_second(100);
    let mut world = World::new(&server, 0, settings(4, Some(quota)));
    world.join(Work::of(10));
    world.run_for(SECOND);
    world.server_origin -= 3_600_000_000;
    assert!(world.run_for(SECOND)[0].jobs >= 95);
    world.check_quota(quota);
}

#[test]
fn a_quota_is_shared_evenly_whatever_the_latency() {
    let server = Server::start();
    let (near, far) = ([0, 0], [25, 25]);
    let fleets: [&[[u64; 2]]; 5] = [
        &[near, far],
        &[near, [0, 50]],
        &[near, [100, 100]],
        &[near, near, far, [60, 60]],
        &[far, far, far],
    ];
    let mut unfair = Vec::new();
    for (rate, burst) in [(100, 1), (100, 20), (5, 1)] {
        for latencies in fleets {
            let quota = Quota::per_second(rate).burst(burst);
            let mut world = World::new(&server, 0, settings(1000, Some(quota)));
            for latency in latencies {
                let latency = latency.map(millis);
                world.join(Work {
                    latency,
                    ..Work::of(50)
                });
            }
            world.run_for(SECOND);
            let started = Vec::from_iter(world.run_for(10 * SECOND).iter().map(|it| it.jobs));
            let used: u64 = started.iter().sum();
            let equal = used / started.len() as u64;
            if used < 9 * u64::from(rate) || started.iter().any(|it| it.abs_diff(equal) > equal / 5)
            {
                unfair.push((rate, burst, latencies, started));
            }
            world.check_quota(quota);
        }
    }
    assert!(unfair.is_empty(), "{unfair:?}");
}

#[test]
fn members_that_wait_on_a_spent_quota_only_renew_their_leases() {
    let server = Server::start();
    for limit in [1000, 3] {
        let daily = Quota::new(20, 86_400 * SECOND).burst(20);
        let mut world = World::new(&server, 0, settings(limit, Some(daily)));
        (0..10).for_each(|_| world.join(Work::of(5)));
        let started = world.run_for(3 * SECOND);
        assert_eq!(started.iter().map(|it| it.jobs).sum::<u64>(), 20);
        // Three calls a lease, on clocks that are up to 1% fast.
        let waited = world.run_for(10 * SECOND);
        assert!(waited.iter().all(|it| it.calls <= 31), "{waited:?}");
    }
}

#[test]
fn no_token_is_used_outside_its_fixed_window_on_a_faulty_network() {
    let server = Server::start();
    for seed in 0..4 {
        let (limit, period) = ([40, 2000][seed as usize % 2], millis(200));
        let quota = Quota::fixed_window(limit, period);
        let mut world = World::new(&server, seed, settings(1000, Some(quota)));
        for latency in [0, 0, 5, 20] {
            world.join(Work {
                costs: 1..=3,
                latency: [millis(latency); 2],
                ..Work::of(4)
            });
        }
        world.is_faulty = seed >= 2;
        world.run_for(6 * SECOND);
        let spent = world.spent_by_window(period);
        assert!(spent.len() > 20 && !spent.contains_key(&None), "{spent:?}");
        assert!(spent.values().all(|&it| it <= limit), "{spent:?}");
    }
}

#[test]
fn a_fixed_window_is_used_up_and_shared_evenly() {
    let server = Server::start();
    let mut world = World::new(
        &server,
        0,
        settings(1000, Some(Quota::fixed_window(90, SECOND))),
    );
    for latency in [0, 0, 25] {
        world.join(Work {
            latency: [millis(latency); 2],
            ..Work::of(50)
        });
    }
    world.run_for(millis(1500));
    let started = world.run_for(10 * SECOND);
    assert_eq!(started.iter().map(|it| it.jobs).sum::<u64>(), 900);
    assert!(
        started.iter().all(|it| it.jobs.abs_diff(300) <= 60),
        "{started:?}"
    );
}

#[test]
fn a_quota_for_any_window_is_used_up_and_shared_as_evenly_as_its_burst_allows() {
    let server = Server::start();
    for (burst, least) in [(1, 180), (10, 450)] {
        // 100 a second, once it has been slowed.
        let quota = Quota::in_any_window(113 + burst, SECOND, burst);
        let mut world = World::new(&server, 0, settings(1000, Some(quota)));
        for latency in [0, 25] {
            world.join(Work {
                latency: [millis(latency); 2],
                ..Work::of(50)
            });
        }
        world.run_for(SECOND);
        let started = world.run_for(10 * SECOND);
        let (near, far) = (started[0].jobs, started[1].jobs);
        assert!(near + far >= 950 && near.min(far) >= least, "{started:?}");
    }
}
