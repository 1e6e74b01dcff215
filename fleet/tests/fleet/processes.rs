//! Members in separate processes, with what they run counted from outside.

use std::{thread::sleep, time::Duration};

use permit_pool::Quota;
use permit_pool_fleet::FleetRateLimiter;
use test_servers::{Proxy, Server, wait_until};

use crate::support::{
    LEEWAY,
    journal::{Event, Journal, now},
    millis,
    worker::{Setup, Work, Worker},
};

const SECOND: Duration = millis(1000);
const NO_ERRORS: [&str; 0] = [];

#[test]
fn a_killed_members_slots_come_back_within_a_lease_and_a_long_job_keeps_its_own() {
    let (server, journal) = (Server::start(), Journal::new());
    let setup = Setup {
        lease: 2 * SECOND,
        ..Setup::new(server.url(), 3)
    };
    let [a, b, c] = [(); 3].map(|()| Worker::join(&journal, &setup));
    a.run(Work::once(2, 60_000));
    b.run(Work::once(1, 10_000));
    a.wait_for_starts(2);
    b.wait_for_starts(1);
    c.run(Work::once(3, 60_000));
    sleep(SECOND);
    assert_eq!(c.starts().len(), 0);

    drop(a);
    let killed = now();
    assert!(c.wait_for_starts(2) <= killed + setup.lease + setup.poll + LEEWAY);
    assert!(c.wait_for_starts(3) >= b.wait_for(&Event::End { job: 0 }));
    assert_eq!(journal.peak(), 3);
}

#[test]
fn a_thawed_member_starts_nothing_and_its_late_release_frees_nothing() {
    let (server, journal) = (Server::start(), Journal::new());
    let setup = Setup {
        lease: SECOND,
        ..Setup::new(server.url(), 1)
    };
    let [a, b, c] = [(); 3].map(|()| Worker::join(&journal, &setup));
    a.run(Work::once(5, 800));
    a.wait_for_starts(1);
    a.freeze();
    a.wait_for(&Event::Stopped);
    let before = a.starts().len();
    b.run(Work::once(1, 3000));
    b.wait_for_starts(1);
    c.run(Work::once(1, 1));

    a.thaw();
    let b_ends = b.wait_for(&Event::End { job: 0 });
    assert!(a.wait_for(&Event::LeaseLost) < b_ends);
    assert!(
        a.wait_for(&Event::End {
            job: before as u64 - 1
        }) < b_ends
    );
    assert!(a.wait_for_starts(before + 1) >= b_ends);
    assert!(c.wait_for_starts(1) >= b_ends);
    assert_eq!((journal.peak(), journal.errors()), (1, vec![]));
}

/// One member holds two slots of three throughout, and two others share the third.
fn members_go_on_after(url: String, upset: impl FnOnce()) {
    let (journal, setup) = (Journal::new(), Setup::new(url, 3));
    let [holder, b, c] = [(); 3].map(|()| Worker::join(&journal, &setup));
    holder.run(Work::once(2, 60_000));
    holder.wait_for_starts(2);
    for worker in [&b, &c] {
        worker.run(Work::endless(3, 10));
        worker.wait_for_starts(1);
    }

    upset();
    sleep(SECOND + LEEWAY);
    let settled = now();
    for worker in [&b, &c] {
        worker.wait_for_starts(worker.starts().len() + 20);
    }
    assert_eq!(journal.peak_since(settled), 3);
    assert_eq!(journal.errors(), NO_ERRORS);
    assert!(
        journal
            .entries()
            .iter()
            .all(|entry| entry.event != Event::LeaseLost)
    );
}

#[test]
fn members_go_on_after_the_scripts_are_flushed() {
    let server = Server::start();
    members_go_on_after(server.url(), || server.run(&["SCRIPT", "FLUSH"]));
}

#[test]
fn members_go_on_after_a_restart_with_no_data() {
    let mut server = Server::start();
    members_go_on_after(server.url(), || server.restart());
}

#[test]
fn members_go_on_after_a_failover_to_a_replica_that_lags() {
    let mut primary = Server::start_with(&["--repl-diskless-sync-delay", "0"]);
    let replica = Server::start_with(&["--replicaof", "127.0.0.1", &primary.port().to_string()]);
    let address = Proxy::new(&primary);
    members_go_on_after(address.url(), || {
        wait_until("the replica has the fleet", || {
            replica.run::<u32>(&["DBSIZE"]) > 0
        });
        replica.run::<()>(&["REPLICAOF", "NO", "ONE"]);
        sleep(millis(300));
        address.redirect(&replica);
        primary.stop();
    });
}

#[test]
fn a_burst_is_exact_among_members_whose_clocks_differ() {
    let (server, journal) = (Server::start(), Journal::new());
    let workers = [0, 90, 180].map(|seconds| {
        let setup = Setup {
            quota: Some((1, 60 * SECOND, 6)),
            clock_ahead: seconds * SECOND,
            ..Setup::new(server.url(), 100)
        };
        Worker::join(&journal, &setup)
    });
    for worker in &workers {
        worker.run(Work {
            queue_timeout: 2 * SECOND,
            ..Work::once(10, 1)
        });
    }
    wait_until("all have tried", || {
        journal.load().len() + journal.errors().len() == 30
    });
    assert_eq!(journal.load().len(), 6);
}

#[test]
fn every_key_expires_but_none_while_it_counts() {
    let server = Server::start();
    let keys = || server.run::<Vec<String>>(&["KEYS", "*"]);
    let check_expiries = || {
        // One script, so that it sees every key at one moment.
        let script = "for _, key in ipairs(redis.call('KEYS', '*')) do
            if redis.call('PTTL', key) == -1 then return key end end";
        assert_eq!(server.run::<Option<String>>(&["EVAL", script, "0"]), None);
    };
    let setup = Setup {
        lease: SECOND,
        quota: Some((1000, SECOND, 10)),
        ..Setup::new(server.url(), 500)
    };
    for _ in 0..50 {
        let journal = Journal::new();
        let workers = [(); 10].map(|()| Worker::spawn(&journal, &setup));
        workers
            .iter()
            .for_each(|worker| worker.run(Work::once(1, 60_000)));
        wait_until("each runs its job", || journal.load().len() == 10);
        check_expiries();
    }

    let (proxy, mut random) = (Proxy::new(&server), fastrand::Rng::with_seed(5));
    smol::block_on(async {
        let quota = Quota::new(1, 3 * SECOND);
        let cut = FleetRateLimiter::new("clients", proxy.url(), quota)
            .await
            .unwrap();
        let mut passed = Vec::new();
        for key in (0..200).map(|key: u32| key.to_string()) {
            match random.u8(..10) {
                0 => proxy.cut(),
                1 => proxy.drop_next_reply(),
                _ => {}
            }
            let sent = now();
            if cut.try_acquire(&key, 1).await.is_ok() {
                passed.push((key, sent));
            }
        }
        assert!(passed.len() > 100, "{}", passed.len());
        check_expiries();
        for (key, sent) in passed {
            let expires: u64 = server.run(&[
                "PEXPIRETIME",
                &format!("permit-pool:{{rate:clients:{key}}}"),
            ]);
            assert!(millis(expires) >= sent + 3 * SECOND);
        }
    });
    wait_until("no key is left", || keys().is_empty());
}

/// How long after the holder's job ends the waiter's starts, if `sabotage` comes in between.
fn handover(poll: Duration, sabotage: &[&[&str]]) -> Duration {
    let (server, journal) = (Server::start(), Journal::new());
    let setup = Setup {
        poll,
        lease: 60 * SECOND,
        ..Setup::new(server.url(), 1)
    };
    let [holder, waiter] = [(); 2].map(|()| Worker::join(&journal, &setup));
    holder.run(Work::once(1, 1500));
    holder.wait_for_starts(1);
    waiter.run(Work::once(1, 1));
    sleep(millis(300));
    sabotage.iter().for_each(|command| server.run(command));
    waiter.wait_for_starts(1) - holder.wait_for(&Event::End { job: 0 })
}

#[test]
fn a_notice_hands_a_slot_over_without_a_poll() {
    assert!(handover(10 * SECOND, &[]) <= LEEWAY);
}

#[test]
fn a_member_without_notices_has_a_freed_slot_within_a_poll() {
    let cut: [&[&str]; 2] = [
        &["ACL", "SETUSER", "default", "-ssubscribe"],
        &["CLIENT", "KILL", "TYPE", "pubsub"],
    ];
    assert!(handover(SECOND, &cut) <= SECOND + LEEWAY);
    let silenced: &[&str] = &["ACL", "SETUSER", "default", "-spublish"];
    assert!(handover(SECOND, &[silenced]) <= SECOND + LEEWAY);
}

#[test]
fn ten_members_share_three_slots_evenly_on_either_runtime() {
    let (server, journal) = (Server::start(), Journal::new());
    let setup = |index: u32| Setup {
        on_smol: index.is_multiple_of(2),
        ..Setup::new(server.url(), 3)
    };
    let workers: Vec<_> = (0..10)
        .map(|index| Worker::join(&journal, &setup(index)))
        .collect();
    workers
        .iter()
        .for_each(|worker| worker.run(Work::endless(5, 10)));
    sleep(10 * SECOND);

    let jobs: Vec<usize> = workers.iter().map(|worker| worker.starts().len()).collect();
    let equal = jobs.iter().sum::<usize>() / 10;
    assert!(
        equal > 0 && jobs.iter().all(|jobs| jobs.abs_diff(equal) <= equal / 4),
        "{jobs:?}"
    );
    assert_eq!(journal.peak(), 3);
}

#[test]
fn a_different_limit_is_refused_and_a_live_change_reaches_every_member() {
    let (server, journal) = (Server::start(), Journal::new());
    let setup = Setup::new(server.url(), 8);
    let [a, b] = [(); 2].map(|()| Worker::join(&journal, &setup));
    Worker::spawn(&journal, &Setup::new(server.url(), 5)).wait_for(&Event::Error(
        "the fleet runs with a limit of 8, but this member asks for a limit of 5; \
         join with the same, or call `overwrite` on the builder"
            .to_owned(),
    ));

    b.run(Work::endless(20, 20));
    wait_until("a lone member has the whole limit", || journal.peak() == 8);
    a.set_limit(2);
    sleep(2 * LEEWAY);
    let lowered = now();
    // A restart with the settings in the code does not undo the change.
    let c = Worker::join(&journal, &setup);
    c.run(Work::endless(20, 20));
    c.wait_for_starts(20);
    assert_eq!(journal.peak_since(lowered), 2);
    a.set_limit(12);
    wait_until("the new limit is reached", || journal.peak() == 12);
}

/// Runs one member for each of `work`, until all have started five jobs while the others ran.
fn each_runs_in_its_turn(setup: &Setup, work: &[Work]) -> Journal {
    let journal = Journal::new();
    let workers: Vec<_> = work.iter().map(|_| Worker::join(&journal, setup)).collect();
    for (worker, &work) in workers.iter().zip(work) {
        worker.run(work);
        worker.wait_for_starts(1);
    }
    let before: Vec<usize> = workers.iter().map(|worker| worker.starts().len()).collect();
    for (worker, before) in workers.iter().zip(before) {
        worker.wait_for_starts(before + 5);
    }
    drop(workers);
    journal
}

#[test]
fn jobs_heavier_than_a_share_run_in_turns() {
    let heavy = |weight| Work {
        weight,
        ..Work::endless(2, 50)
    };
    for (work, peak) in [
        ([heavy(3), heavy(3)], 3),
        ([Work::endless(10, 50), heavy(4)], 4),
    ] {
        let server = Server::start();
        assert_eq!(
            each_runs_in_its_turn(&Setup::new(server.url(), 4), &work).peak(),
            peak
        );
    }
}

#[test]
fn a_job_that_costs_the_whole_burst_runs_beside_cheap_ones() {
    let server = Server::start();
    let setup = Setup {
        quota: Some((1000, SECOND, 200)),
        ..Setup::new(server.url(), 100)
    };
    let (cheap, costly) = (
        Work::endless(20, 1),
        Work {
            cost: 200,
            ..Work::endless(2, 1)
        },
    );
    assert_eq!(
        each_runs_in_its_turn(&setup, &[cheap, cheap, costly]).errors(),
        NO_ERRORS
    );
}
