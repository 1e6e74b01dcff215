//! Jobs with keys, beside what people write today, and as the number of keys grows.

use std::{
    collections::VecDeque,
    hint::black_box,
    pin::pin,
    sync::Arc,
    task::{Context, Waker},
};

use dashmap::DashMap;
use permit_pool::{KeyedPool, PerKey, Pool, clock::TokioClock};
use smol::future::yield_now;
use tokio::sync::Semaphore;

use crate::{
    peers::ready,
    pool::{SLOTS, saturate},
    race::{Track, median, repeat, time},
};

const KEYS: usize = 10_000;
const PER_KEY: usize = 2;
const CALLS: usize = 500_000;
const GLUED: &str = "a DashMap of tokio semaphores, and a shared one";

type Keyed = KeyedPool<usize, TokioClock>;

fn keyed(limit: usize, per_key: usize) -> Keyed {
    let pool = Pool::builder(limit)
        .clock(TokioClock::new())
        .build()
        .keyed(PerKey::new(per_key));
    pool.set_max_keys(usize::MAX).unwrap();
    pool
}

/// It never removes a key, and does not take turns between them.
struct Glued {
    keys: DashMap<usize, Arc<Semaphore>>,
    all: Semaphore,
}

impl Glued {
    fn new() -> Self {
        Self {
            keys: DashMap::new(),
            all: Semaphore::new(SLOTS),
        }
    }

    async fn run<F: Future>(&self, key: usize, job: F) -> F::Output {
        let own = self
            .keys
            .entry(key)
            .or_insert_with(|| Arc::new(Semaphore::new(PER_KEY)))
            .clone();
        let _own = own.acquire().await.unwrap();
        let _all = self.all.acquire().await.unwrap();
        job.await
    }
}

fn start(pool: &Keyed, key: usize) {
    let job = black_box(pool)
        .job()
        .key(&key)
        .spawn_limited(std::future::ready(key));
    assert_eq!(ready(pin!(job)), Ok(key));
}

/// The peer's jobs borrow it too.
fn start_by_ref(pool: &Keyed, key: usize) {
    let job = black_box(pool)
        .job_by_ref()
        .key(&key)
        .spawn_limited(std::future::ready(key));
    assert_eq!(ready(pin!(job)), Ok(key));
}

pub fn run(track: &mut Track) {
    for (threads, suffix) in [(1, ""), (2, ", two threads")] {
        let (pool, glued) = (keyed(SLOTS, PER_KEY), Glued::new());
        let theirs = |n: usize| {
            let job = black_box(&glued).run(n % KEYS, std::future::ready(n));
            assert_eq!(ready(pin!(job)), n);
        };
        track.race(
            &format!("keyed pool: a ready future{suffix}"),
            1,
            &[
                ("permit-pool", &|| {
                    repeat(threads, CALLS, |n| start(&pool, n % KEYS))
                }),
                (GLUED, &|| repeat(threads, CALLS, theirs)),
            ],
        );
        track.race(
            &format!("keyed pool: by reference{suffix}"),
            1,
            &[
                ("permit-pool", &|| {
                    repeat(threads, CALLS, |n| start_by_ref(&pool, n % KEYS))
                }),
                (GLUED, &|| repeat(threads, CALLS, theirs)),
            ],
        );

        let pool: &_ = Box::leak(Box::new(keyed(SLOTS, PER_KEY)));
        let glued: &_ = Box::leak(Box::new(Glued::new()));
        let ours = move || async move {
            let job = pool.job().key(&fastrand::usize(..KEYS));
            job.spawn_limited(yield_now()).await.unwrap();
        };
        let theirs = move || glued.run(fastrand::usize(..KEYS), yield_now());
        track.race(
            &format!("keyed pool: saturated{suffix}"),
            1,
            &[
                ("permit-pool", &|| saturate(threads, ours)),
                (GLUED, &|| saturate(threads, theirs)),
            ],
        );
    }
}

/// To use only `HOT` of the keys keeps those in the cache, however many others there are.
pub fn run_at_scale(track: &mut Track) {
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
        let pool = keyed(SLOTS, PER_KEY);
        let stored = Vec::from_iter((0..keys).map(|key| pool.job().key(&key)));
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
