//! What a start costs a keyed pool as the number of its keys grows.

use std::{
    collections::VecDeque,
    hint::black_box,
    pin::pin,
    task::{Context, Waker},
};

use permit_pool::{PerKey, Pool, clock::TokioClock};

use crate::{
    keys::Keyed,
    peers::ready,
    pool::SLOTS,
    race::{Track, median, repeat, time},
};

const CALLS: usize = 500_000;

fn keyed(limit: usize, per_key: usize) -> Keyed {
    let pool = Pool::builder(limit)
        .clock(TokioClock::new())
        .build()
        .keyed(PerKey::new(per_key));
    pool.set_max_keys(usize::MAX).unwrap();
    pool
}

fn start(pool: &Keyed, key: usize) {
    let job = black_box(pool)
        .job()
        .key(&key)
        .spawn_limited(std::future::ready(key));
    assert_eq!(ready(pin!(job)), Ok(key));
}

/// To use only `HOT` of the keys keeps those in the cache, however many others there are.
pub fn run(track: &mut Track) {
    const HOT: usize = 1000;
    if !track.wants("many keys") {
        return;
    }
    println!("\nmany keys: ns for a start");
    println!(
        "  {:>9}{:>12}{:>12}{:>12}{:>12}",
        "keys", "idle, hot", "idle, all", "busy, hot", "in turn"
    );
    let rounds = track.rounds.min(5);
    for keys in [1000, 30_000, 1_000_000] {
        let measure = |pool: &Keyed, first: usize, among: usize| {
            let round = |_| repeat(1, CALLS, |n| start(pool, first + n * 7919 % among));
            median((0..rounds).map(round))
        };
        // A job that is only described holds its key in the table.
        let pool = keyed(SLOTS, 2);
        let stored = Vec::from_iter((0..keys).map(|key| pool.job().key(&key)));
        assert_eq!(pool.stored_keys(), keys);
        let (hot, all) = (measure(&pool, 0, HOT), measure(&pool, 0, keys));
        drop(stored);

        let (pool, cx) = (keyed(2 * keys, 1), &mut Context::from_waker(Waker::noop()));
        let mut waiter = |pool: &Keyed, key| {
            let mut waiter = Box::pin(pool.job().key(&key).reserve());
            assert!(waiter.as_mut().poll(cx).is_pending());
            waiter
        };
        let occupy = |key| {
            (
                pool.job().key(&key).try_reserve().unwrap(),
                waiter(&pool, key),
            )
        };
        let occupied = Vec::from_iter((0..keys).map(occupy));
        let busy = measure(&pool, keys, HOT);
        drop(occupied);

        // Every key waits for the pool's one slot, and asks again after its turn.
        let pool = keyed(1, 2);
        let mut slot = pool.job().try_reserve().unwrap();
        let mut line = VecDeque::from_iter((0..keys).map(|key| (key, waiter(&pool, key))));
        let in_turn = time(CALLS, || {
            for _ in 0..CALLS {
                let (key, mut next) = line.pop_front().unwrap();
                drop(slot);
                slot = ready(next.as_mut()).unwrap();
                line.push_back((key, waiter(&pool, key)));
            }
        });
        println!("  {keys:>9}{hot:>12.0}{all:>12.0}{busy:>12.0}{in_turn:>12.0}");
    }
}
