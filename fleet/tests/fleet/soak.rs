use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use test_servers::Server;

use crate::support::{
    journal::{Event, Journal, now},
    millis,
    worker::{Setup, Work, Worker},
};

const LIMIT: u32 = 12;
const RATE: u32 = 400;
const BURST: u32 = 20;
const LEASE: Duration = millis(1000);

#[test]
#[ignore = "takes five minutes, or $SOAK_SECONDS"]
fn eight_processes_keep_to_the_limits_through_kills_freezes_and_restarts() {
    let seconds = std::env::var("SOAK_SECONDS").map_or(300, |seconds| seconds.parse().unwrap());
    let (mut server, journal) = (Server::start(), Journal::new());
    let url = server.url();
    let start = |index: usize| {
        let setup = Setup {
            lease: LEASE,
            quota: Some((RATE, millis(1000), BURST)),
            on_smol: index.is_multiple_of(2),
            ..Setup::new(url.clone(), LIMIT as usize)
        };
        let worker = Worker::join(&journal, &setup);
        let (weight, cost) = [(1, 1), (1, 3), (5, 1), (1, BURST)][index / 2];
        worker.run(Work {
            weight,
            cost,
            ..Work::endless(8, 30)
        });
        worker
    };
    let mut workers: Vec<_> = (0..8).map(start).collect();

    let mut random = fastrand::Rng::with_seed(8);
    let (mut kills, mut freezes, mut restarts) = (0, 0, Vec::new());
    let began = Instant::now();
    while began.elapsed().as_secs() < seconds {
        sleep(millis(random.u64(500..3000)));
        let index = random.usize(..8);
        match random.u8(..5) {
            0 | 1 => {
                workers[index] = start(index);
                kills += 1;
            }
            2 | 3 => {
                workers[index].freeze();
                sleep(millis(random.u64(500..2500)));
                workers[index].thaw();
                freezes += 1;
            }
            _ => {
                restarts.push(now());
                server.restart();
            }
        }
    }
    for worker in &workers {
        worker.wait_for_starts(worker.starts().len() + 1);
    }
    drop(workers);

    // Each stretch between two losses of the server's data has the quota's bound to itself.
    let follows_restart = |at| {
        restarts
            .iter()
            .any(|&restart| (restart..restart + LEASE).contains(&at))
    };
    let (mut excess, mut most, mut tokens, mut last) = (0.0, 0.0, 0, Duration::ZERO);
    for entry in journal.entries() {
        if let Event::Start { cost, .. } = entry.event {
            let refill = f64::from(RATE) * entry.at.saturating_sub(last).as_secs_f64();
            excess = if follows_restart(entry.at) {
                0.0
            } else {
                f64::max(excess - refill, 0.0)
            };
            excess += f64::from(cost);
            (most, tokens, last) = (excess.max(most), tokens + cost, last.max(entry.at));
        }
    }
    let load = journal.load();
    let over: Vec<_> = load.iter().filter(|&&(_, weight)| weight > LIMIT).collect();
    println!(
        "{} jobs and {tokens} tokens, through {kills} kills, {freezes} freezes and {} restarts. \
         The peak was {} of {LIMIT}, {} starts were over it, and the largest burst was {most:.0}.",
        load.len(),
        restarts.len(),
        journal.peak(),
        over.len(),
    );
    assert!(over.iter().all(|&&(at, _)| follows_restart(at)), "{over:?}");
    assert!(most <= f64::from(BURST) + f64::from(RATE) * 0.1);
    assert_eq!(journal.errors(), [""; 0]);
}
