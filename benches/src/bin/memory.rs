//! Peak heap as the work grows: `benches/run memory`. It is a program of its own, so that
//! counting allocations slows no peer in the races.

use std::{cell::Cell, time::Duration};

use futures_util::{Stream, StreamExt};
use permit_pool::{KeyedPool, KeyedRateLimiter, Meter, PerKey, Pool, Quota, clock::ManualClock};
use smol::{
    LocalExecutor,
    future::{block_on, yield_now},
};

const QUOTA: Quota = Quota::per_second(1);
const RATED: PerKey = PerKey::new(1).rate(QUOTA);
const METERED: PerKey = PerKey::new(1)
    .meter(Meter::new("calls"), QUOTA)
    .meter(Meter::new("bytes"), QUOTA);

fn main() {
    println!(
        "{:<28}{:>12}{:>12}{:>8}",
        "peak heap, bytes", "1,000,000", "10,000,000", "ratio"
    );
    let pool = Pool::new(256);
    report("inputs, unordered", |inputs| {
        consume(pool.map(0..inputs, |_| yield_now()).unordered())
    });
    report("inputs, ordered", |inputs| {
        consume(pool.map(0..inputs, |_| yield_now()).ordered())
    });
    let old = released::Pool::new(256);
    report("unordered, the last release", |inputs| {
        consume(old.map(0..inputs, |_| yield_now()).unordered())
    });
    report("ordered, the last release", |inputs| {
        consume(old.map(0..inputs, |_| yield_now()).ordered())
    });
    report("keys, a new one each ms", |keys| {
        let clock = ManualClock::new();
        let limiter = KeyedRateLimiter::<usize, _>::new(Quota::per_second(1), clock.clone());
        for key in 0..keys {
            limiter.try_acquire(&key, 1).unwrap();
            clock.advance(Duration::from_millis(1));
        }
    });
    report("the same in a keyed pool", |keys| {
        drop(use_keys(RATED, keys, Duration::from_millis(1)))
    });

    println!("\nan idle key of a pool: {} bytes", idle_key(RATED));
    println!("with two meters for its rate: {} bytes", idle_key(METERED));
    println!("a waiting key of a map: {} bytes", waiting_key());

    macro_rules! sizes {
        ($version:ident) => {{
            let (semaphore, pool) = ($version::Semaphore::new(1), $version::Pool::new(1));
            [
                ("Semaphore", size_of_val(&semaphore)),
                ("its acquire future", size_of_val(&semaphore.acquire())),
                ("Pool", size_of_val(&pool)),
                (
                    "spawn_limited of a 1-byte job",
                    size_of_val(&pool.spawn_limited(async {})),
                ),
            ]
        }};
    }
    println!(
        "\n{:<32}{:>8}{:>20}",
        "size, bytes", "now", "the last release"
    );
    for ((name, now), (_, released)) in sizes!(permit_pool).into_iter().zip(sizes!(released)) {
        println!("{name:<32}{now:>8}{released:>20}");
    }
}

fn idle_key(per_key: PerKey) -> i64 {
    // Time stands still, so no bucket refills and no key can leave.
    let mut kept = None;
    let heap =
        allocation_counter::measure(|| kept = Some(use_keys(per_key, 1_000_000, Duration::ZERO)));
    heap.bytes_current / kept.map_or(0, |pool| pool.stored_keys()) as i64
}

/// What the map and its pool together hold for a busy key that has one input waiting.
fn waiting_key() -> i64 {
    const KEYS: usize = 100_000;
    // Slots are free, so the map looks past every busy key for an input that could start.
    let pool = Pool::builder(2 * KEYS).clock(ManualClock::new()).build();
    let pool: KeyedPool<usize, _> = pool.keyed(PerKey::new(1));
    let pulled = Cell::new(0);
    let inputs = (0..KEYS).inspect(|_| pulled.set(pulled.get() + 1));
    let map = pool.map(inputs, |_| yield_now()).key_by(|&key| key);
    let executor = LocalExecutor::new();
    let _map = executor.spawn(map.look_ahead(KEYS).unordered().count());
    let mut slots = Vec::with_capacity(KEYS);
    let heap = allocation_counter::measure(|| {
        slots.extend((0..KEYS).map(|key| pool.job().key(&key).try_reserve().unwrap()));
        while executor.try_tick() {}
    });
    assert_eq!(pulled.get(), KEYS);
    heap.bytes_current / KEYS as i64
}

/// Runs one job for each key.
fn use_keys(per_key: PerKey, keys: usize, gap: Duration) -> KeyedPool<usize, ManualClock> {
    let clock = ManualClock::new();
    let pool = Pool::builder(1).clock(clock.clone()).build().keyed(per_key);
    for key in 0..keys {
        drop(pool.job().key(&key).try_reserve().unwrap());
        clock.advance(gap);
    }
    pool
}

fn consume(outputs: impl Stream) {
    block_on(outputs.count());
}

fn report(name: &str, work: impl Fn(usize)) {
    // What the executor allocates once for the thread is not the work's.
    work(1);
    let [small, large] =
        [1_000_000, 10_000_000].map(|count| allocation_counter::measure(|| work(count)).bytes_max);
    println!(
        "{name:<28}{small:>12}{large:>12}{:>7.2}x",
        large as f64 / small as f64
    );
}
