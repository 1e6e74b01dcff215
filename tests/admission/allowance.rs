//! What a pool takes from its fleet, which here is a count of tokens.

use std::{
    future::ready,
    sync::{Arc, Mutex},
    task::{Context, Poll, Waker},
    time::Duration,
};

use permit_pool::{
    KeyedPool, Meter, PerKey, Pool, PoolError, Priority, Quota,
    allowance::{self, Allowance, Answer, Backlog, JobCosts, Reading, WatchId},
    clock::ManualClock,
};

use crate::{AT_ONCE, support::*};

#[derive(Default)]
struct Ledger {
    taken: u32,
    refunded: u32,
    running: u32,
    delay: Duration,
    /// Stands for another thread, which acts while a job is taking from the fleet.
    meanwhile: Option<Box<dyn FnOnce() + Send>>,
}

#[derive(Clone, Default)]
struct Fleet(Arc<Mutex<Ledger>>);

impl Fleet {
    fn of(pool: &Pool<ManualClock>) -> Self {
        let fleet = Self::default();
        assert!(allowance::set(pool, fleet.clone()));
        fleet
    }

    fn counts(&self) -> (u32, u32, u32) {
        let ledger = self.0.lock().unwrap();
        (ledger.taken, ledger.refunded, ledger.running)
    }
}

impl Allowance for Fleet {
    fn index_of(&self, _: Meter) -> Option<usize> {
        None
    }

    fn check(&self, _: u32, _: &JobCosts) -> Result<(), PoolError> {
        Ok(())
    }

    fn take(&self, weight: u32, _: &JobCosts, _: Backlog) -> Answer {
        let mut ledger = self.0.lock().unwrap();
        ledger.taken += 1;
        ledger.running += weight;
        let meanwhile = ledger.meanwhile.take();
        drop(ledger);
        if let Some(act) = meanwhile {
            act();
        }
        Answer::Now
    }

    fn poll_change(&self, _: Priority, _: &Waker) -> Poll<()> {
        Poll::Pending
    }

    fn wake_on_leave(&self, _: Waker) {}

    fn refund(&self, _: &JobCosts) {
        self.0.lock().unwrap().refunded += 1;
    }

    fn delay_left(&self) -> Duration {
        self.0.lock().unwrap().delay
    }

    fn release(&self, weight: u32, _: Option<WatchId>) {
        self.0.lock().unwrap().running -= weight;
    }

    fn report(&self, _: Meter, _: Reading) {}

    fn pause_for(&self, _: Duration) -> bool {
        false
    }

    fn end_delay(&self) {}

    fn token_wait(&self, _: &JobCosts) -> Duration {
        Duration::ZERO
    }

    fn poll_revoked(&self, _: &mut Option<WatchId>, _: &mut Context<'_>) -> Poll<()> {
        Poll::Pending
    }
}

#[test]
fn a_keyed_map_takes_one_token_for_each_job() {
    let sim = &Sim::default();
    let pool: KeyedPool<u8, _> = sim.pool(8).keyed(PerKey::new(2));
    let fleet = Fleet::of(pool.pool());
    let results = sim.run(pool.map(0..100, |_| sim.work(10)).key_by(|_| 1));
    assert_eq!(results.iter().flatten().count(), 100);
    assert_eq!(fleet.counts(), (100, 0, 0));
}

#[test]
fn a_job_that_its_key_turns_away_takes_nothing() {
    let full = PerKey::new(1).max_queued(0);
    let spent = PerKey::new(9).max_queued(0).rate(Quota::per_hour(1));
    for per_key in [full, spent] {
        let pool: KeyedPool<u8, _> = Sim::default().pool(8).keyed(per_key);
        let fleet = Fleet::of(pool.pool());
        let job = || pool.job().key(&1);
        let _served = job().try_reserve().unwrap();
        for _ in 0..150 {
            assert_eq!(job().try_reserve().unwrap_err(), PoolError::QueueFull);
            assert_eq!(
                now(job().spawn_limited(ready(()))),
                Err(PoolError::QueueFull)
            );
        }
        assert_eq!(fleet.counts(), (1, 0, 1));
    }
}

#[test]
fn a_job_that_is_stopped_after_the_fleet_has_let_it_gives_its_token_back() {
    let acts: [fn(&Pool<ManualClock>); 2] = [|pool| pool.close(), |pool| pool.pause_for(ms(5))];
    for act in acts {
        let pool = Sim::default().pool(8).shared();
        let (fleet, other) = (Fleet::of(&pool), pool.clone());
        fleet.0.lock().unwrap().meanwhile = Some(Box::new(move || act(&other)));
        let mut map = Task::new(pool.map([()], ready));
        assert_ne!(map.poll(), Poll::Ready(vec![Ok(())]));
        assert_eq!(fleet.counts(), (1, 1, 0));
    }
}

#[test]
fn a_keyed_input_that_meets_a_close_after_the_fleet_has_let_it_gives_its_token_back() {
    let pool: KeyedPool<u8, _> = Sim::default().pool(8).keyed(PerKey::new(1));
    let (fleet, other) = (Fleet::of(pool.pool()), pool.pool().clone());
    // The closer then waits for the scheduler, which is asking the fleet.
    let close = move || {
        let closer = other.clone();
        std::thread::spawn(move || closer.close());
        while !other.is_closed() {
            std::thread::yield_now();
        }
    };
    fleet.0.lock().unwrap().meanwhile = Some(Box::new(close));
    let results = now(pool.map([()], ready).key_by(|()| 1));
    assert_eq!(results, [Err(PoolError::Closed)]);
    assert_eq!(fleet.counts(), (1, 1, 0));
}

#[test]
fn the_fleets_delay_counts_against_a_retrys_time_limit() {
    let pool = Sim::default().pool(1);
    let fleet = Fleet::of(&pool);
    let job = pool.retry(AT_ONCE.time_limit(ms(10_000)), || {
        fleet.0.lock().unwrap().delay = ms(3_600_000);
        ready(Err::<(), _>("down"))
    });
    assert_eq!(now(job), Ok(Err("down")));
    assert_eq!(fleet.counts(), (1, 0, 0));
}
