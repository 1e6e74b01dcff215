//! Rate checks beside governor's. Both read `std::time::Instant`, or both read quanta, its default.

use std::{hash::RandomState, hint::black_box, num::NonZeroU32};

use governor::{
    clock::MonotonicClock, middleware::NoOpMiddleware, state::keyed::DashMapStateStore,
};
use permit_pool::{
    KeyedRateLimiter, Quota, RateLimiter,
    clock::{QuantaClock, StdClock},
};

use crate::race::{Track, repeat};

const CHECKS: usize = 500_000;
const KEYS: usize = 10_000;

pub fn run(track: &mut Track) {
    // Neither runs out in a race, so every check passes and writes.
    let (rate, burst) = (1_000_000, 1_000_000_000);
    let ours = Quota::per_second(rate).burst(burst);
    let [rate, burst] = [rate, burst].map(|count| NonZeroU32::new(count).unwrap());
    let theirs = governor::Quota::per_second(rate).allow_burst(burst);

    for (threads, suffix) in [(1, ""), (2, ", two threads")] {
        let limiter = RateLimiter::new(ours, StdClock::new());
        let same_clock = governor::RateLimiter::direct_with_clock(theirs, MonotonicClock);
        track.race(
            &format!("rate check{suffix}"),
            1,
            &[
                ("permit-pool", &|| {
                    checks(threads, |_| black_box(&limiter).try_acquire(1).is_ok())
                }),
                ("governor", &|| {
                    checks(threads, |_| black_box(&same_clock).check().is_ok())
                }),
            ],
        );

        let limiter = RateLimiter::new(ours, QuantaClock::new());
        let default_clock = governor::RateLimiter::direct(theirs);
        track.race(
            &format!("rate check on quanta{suffix}"),
            1,
            &[
                ("permit-pool", &|| {
                    checks(threads, |_| black_box(&limiter).try_acquire(1).is_ok())
                }),
                ("governor on its default clock", &|| {
                    checks(threads, |_| black_box(&default_clock).check().is_ok())
                }),
            ],
        );

        let limiter = KeyedRateLimiter::<usize, _>::new(ours, StdClock::new());
        let keyed = governor::RateLimiter::<_, _, _, NoOpMiddleware<_>>::new(
            theirs,
            DashMapStateStore::with_hasher(RandomState::new()),
            MonotonicClock,
        );
        track.race(
            &format!("keyed rate check{suffix}"),
            1,
            &[
                ("permit-pool", &|| {
                    checks(threads, |n| limiter.try_acquire(&(n % KEYS), 1).is_ok())
                }),
                ("governor", &|| {
                    checks(threads, |n| keyed.check_key(&(n % KEYS)).is_ok())
                }),
            ],
        );

        let limiter = KeyedRateLimiter::<usize, _>::new(ours, QuantaClock::new());
        let keyed = governor::RateLimiter::dashmap(theirs);
        track.race(
            &format!("keyed rate check on quanta{suffix}"),
            1,
            &[
                ("permit-pool", &|| {
                    checks(threads, |n| limiter.try_acquire(&(n % KEYS), 1).is_ok())
                }),
                ("governor on its default clock", &|| {
                    checks(threads, |n| keyed.check_key(&(n % KEYS)).is_ok())
                }),
            ],
        );
    }
}

fn checks(threads: usize, passes: impl Fn(usize) -> bool + Sync) -> f64 {
    repeat(threads, CHECKS, |n| assert!(passes(n)))
}
