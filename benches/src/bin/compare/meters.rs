//! A job through two meters, beside tokio's semaphore with two governor checks on the same clock.

use std::{future, hint::black_box, num::NonZeroU32, pin::pin};

use governor::clock::MonotonicClock;
use permit_pool::{Meter, Pool, Quota, clock::TokioClock};

use crate::{
    peers::{Tokio, ready},
    pool::{BURST, CALLS, RATE, SLOTS},
    race::{Track, repeat},
};

const METERS: [Meter; 2] = [Meter::new("requests"), Meter::new("tokens")];
const COSTS: [u32; 2] = [1, 3];

pub fn run(track: &mut Track) {
    let ours = || {
        let quota = Quota::per_second(RATE).burst(BURST);
        let pool = Pool::builder(SLOTS).clock(TokioClock::new());
        let pool = pool.meter(METERS[0], quota).meter(METERS[1], quota).build();
        repeat(1, CALLS, |n| {
            let job = black_box(&pool)
                .job()
                .cost(METERS[0], COSTS[0])
                .cost(METERS[1], COSTS[1]);
            assert_eq!(ready(pin!(job.spawn_limited(future::ready(n)))), Ok(n));
        })
    };
    let theirs = || {
        let positive = |count| NonZeroU32::new(count).unwrap();
        let quota = governor::Quota::per_second(positive(RATE)).allow_burst(positive(BURST));
        let rates =
            [(); 2].map(|()| governor::RateLimiter::direct_with_clock(quota, MonotonicClock));
        let slots = Tokio::new(SLOTS);
        repeat(1, CALLS, |n| {
            let job = async {
                let _permit = black_box(&slots).acquire().await.unwrap();
                for (rate, cost) in black_box(&rates).iter().zip(COSTS) {
                    rate.check_n(positive(cost)).unwrap().unwrap();
                }
                n
            };
            assert_eq!(ready(pin!(job)), n);
        })
    };
    track.race(
        "pool with two meters: a ready future",
        1,
        &[
            ("permit-pool", &ours),
            ("tokio's semaphore with two governor checks", &theirs),
        ],
    );
}
