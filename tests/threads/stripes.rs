//! A keyed pool counts jobs by thread. Its totals, `close` and `drain` must not show that.

use std::future::ready;

use permit_pool::{KeyedPool, PerKey, Pool, PoolError, clock::ManualClock};
use smol::future::block_on;

use crate::{support::*, together};

type Keyed = KeyedPool<usize, ManualClock>;

/// More than there are stripes.
const THREADS: usize = if cfg!(miri) { 3 } else { 20 };

fn pool() -> Pool<ManualClock> {
    Pool::builder(2 * THREADS).clock(ManualClock::new()).build()
}

/// One that has stripes, and one whose pool was shared too early to get any.
fn both_kinds() -> [Keyed; 2] {
    [
        pool().keyed(PerKey::new(1)),
        pool().shared().keyed(PerKey::new(1)),
    ]
}

#[test]
fn the_totals_cover_every_thread_and_every_handle() {
    for pool in both_kinds() {
        let other_keys: Keyed = pool.pool().keyed(PerKey::new(1));
        together(THREADS, |key| {
            for keys in [&pool, &other_keys] {
                block_on(keys.job().key(&key).spawn_limited(ready(()))).unwrap();
            }
            block_on(pool.pool().spawn_limited(ready(()))).unwrap();
            drop(pool.job().key(&key).spawn_limited(ready(())));
            assert!(pool.job().key(&key).weight(2).try_reserve().is_err());
        });
        let (stats, threads) = (pool.stats(), THREADS as u64);
        assert_eq!(
            (stats.completed, stats.cancelled, stats.refused),
            (3 * threads, threads, threads)
        );
        assert!(Task::new(pool.drain()).poll().is_ready());
    }
}

#[test]
fn a_drain_waits_for_the_last_job_of_any_thread() {
    for pool in both_kinds() {
        let mut slots = together(THREADS, |key| pool.job().key(&key).try_reserve().unwrap());
        let mut drain = Task::new(pool.drain());
        while let Some(slot) = slots.pop() {
            assert!(drain.poll().is_pending());
            drop(slot);
            assert_eq!(drain.is_woken(), slots.is_empty());
        }
        assert!(drain.poll().is_ready());
    }
}

#[test]
fn a_closed_pool_refuses_on_every_thread() {
    let closed_first = pool();
    closed_first.close();
    let closed_later = both_kinds().map(|pool| {
        pool.pool().close();
        pool
    });
    for pool in closed_later
        .into_iter()
        .chain([closed_first.keyed(PerKey::new(1))])
    {
        let refusals = together(THREADS, |key| pool.job().key(&key).try_reserve().err());
        assert_eq!(refusals, [Some(PoolError::Closed); THREADS]);
        assert!(Task::new(pool.drain()).poll().is_ready());
    }
}
