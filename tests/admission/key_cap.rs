//! Which keys may leave to make room at the cap.

use std::{
    future::ready,
    hash::{Hash, Hasher},
};

use permit_pool::{PerKey, Pool, PoolError, Quota, clock::ManualClock};

use crate::{keys::Keyed, support::*};

fn room_for_one_key(sim: &Sim, per_key: PerKey) -> Keyed {
    let pool = sim.pool(9).keyed(per_key);
    pool.set_max_keys(1).unwrap();
    pool
}

/// The first millisecond at which a new key is let in.
fn newcomer_enters_at(sim: &Sim, pool: &Keyed) -> u64 {
    while let Err(refusal) = pool.job().key(&'B').try_reserve() {
        assert!(matches!(refusal, PoolError::TooManyKeys { .. }));
        assert!(sim.millis() < 1000, "the old key never left");
        sim.0.advance(ms(1));
    }
    sim.millis()
}

#[test]
fn a_key_stays_until_its_bucket_is_full_and_its_delay_is_over() {
    for (delay, leaves_at) in [(0, 100), (40, 100), (250, 250)] {
        let sim = &Sim::default();
        let pool = room_for_one_key(sim, PerKey::new(1).rate(Quota::per_second(10)));
        drop(pool.job().key(&'A').try_reserve().unwrap());
        pool.pause_key_for(&'A', ms(delay)).unwrap();
        assert_eq!(newcomer_enters_at(sim, &pool), leaves_at);
    }
}

#[test]
fn a_key_with_no_rate_stays_for_its_delay() {
    let sim = &Sim::default();
    let pool = room_for_one_key(sim, PerKey::new(1));
    pool.pause_key_for(&'A', ms(30)).unwrap();
    assert_eq!(newcomer_enters_at(sim, &pool), 30);
}

#[test]
fn a_finished_job_keeps_no_key_in_the_table() {
    let pool = room_for_one_key(&Sim::default(), PerKey::new(1));
    let mut finished = Task::new(pool.job().key(&'A').spawn_limited(ready(())));
    assert!(finished.poll().is_ready());
    assert_eq!(
        now(pool.map("BCD".chars(), ready).key_by(|&key| key)),
        ['B', 'C', 'D'].map(Ok)
    );
}

#[test]
fn a_keys_eq_does_not_run_under_the_lock_that_every_job_needs() {
    /// All have one hash, and comparing two runs a job.
    #[derive(Clone)]
    struct Key<'a>(u8, &'a Pool<ManualClock>);

    impl Hash for Key<'_> {
        fn hash<H: Hasher>(&self, _: &mut H) {}
    }

    impl PartialEq for Key<'_> {
        fn eq(&self, other: &Self) -> bool {
            drop(self.1.try_reserve().unwrap());
            self.0 == other.0
        }
    }

    impl Eq for Key<'_> {}

    let pool = Sim::default().pool(9).shared();
    let keyed = pool.keyed::<Key<'_>>(PerKey::new(1));
    let slots = [0, 1, 0].map(|key| keyed.job().key(&Key(key, &pool)).try_reserve());
    assert_eq!(slots.each_ref().map(Result::is_ok), [true, true, false]);
}
