use test_servers::wait_until;

use super::*;
use crate::support::{
    journal::{Event, Journal},
    worker::{Setup, Work, Worker},
};

fn setup(server: &Server) -> Setup {
    Setup {
        per_key: Some(2),
        ..Setup::new(server.url(), 100)
    }
}

#[test]
fn three_processes_run_two_jobs_of_a_key_and_all_wait_for_ones_429() {
    const DELAY: Duration = millis(2500);
    let (server, journal) = (Server::start(), Journal::new());
    let workers = [0; 3].map(|_| Worker::join(&journal, &setup(&server)));
    for worker in &workers {
        worker.run(Work::endless(4, 10));
    }
    for worker in &workers {
        worker.wait_for_starts(10);
    }

    workers[0].meet_a_429(DELAY);
    let told = workers[0].wait_for(&Event::Overloaded);
    for worker in &workers {
        let has_gone_on = || worker.starts().last() > Some(&(told + DELAY));
        wait_until("it goes on", has_gone_on);
        let pause = told + millis(1000)..told + DELAY;
        assert!(!worker.starts().iter().any(|at| pause.contains(at)));
    }
    assert_eq!((journal.peak(), journal.errors()), (2, vec![]));
}

#[test]
fn a_killed_members_slots_of_a_key_come_back() {
    let (server, journal) = (Server::start(), Journal::new());
    let setup = Setup {
        lease: millis(2000),
        ..setup(&server)
    };
    let [a, b] = [0; 2].map(|_| Worker::join(&journal, &setup));
    a.run(Work::once(2, 600_000));
    a.wait_for_starts(2);
    b.run(Work::once(2, 600_000));
    std::thread::sleep(millis(300));
    drop(a);
    b.wait_for_starts(2);
    assert_eq!(journal.peak(), 2);
}
