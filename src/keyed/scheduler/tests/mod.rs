//! The scheduler without an executor, against a model that says exactly who is granted after each call.
//!
//! The model has no list, index or timer. A seed has 50 steps: arrivals, releases, drops, timeouts, time,
//! steering of the pool and its keys, and maps with their claims and yields. Woken tasks are polled late
//! and in any order, and some never. After each call:
//!
//! - every job is in the model's state, and the same slots and tokens are taken, so a job takes all or none;
//! - every list, index and count agrees with the waiters;
//! - whoever has a decision has been woken, and whoever waits for time has an alarm that is early enough.
//!
//! Then the pool drains, and whoever is left may lack only slots that were granted to tasks which are never
//! polled. The model is told which keys have a timer due, and which tasks are overdue. The test checks that
//! those had their 100 ms.
//!
//! `work` counts the records that the scheduler visits. A stream's item costs the same, within a tenth, with
//! 100 keys or 10,000, and beside a waiting job. Steering that refuses nobody costs the same with 100
//! waiters or 10,000.

mod model;
mod pair;
mod pool;
mod scenario;
mod valid;
mod work;

use core::ops::Range;
use std::thread;

pub(super) use work::count_visits;

/// A few hundred, or a range such as `MODEL_SEEDS=0..400000`.
fn seeds() -> Range<u64> {
    let Ok(range) = std::env::var("MODEL_SEEDS") else {
        return 0..if cfg!(miri) { 2 } else { 300 };
    };
    let parse = |(from, to): (&str, &str)| Some(from.parse().ok()?..to.parse().ok()?);
    let seeds = range.split_once("..").and_then(parse);
    seeds.unwrap_or_else(|| panic!("MODEL_SEEDS is `{range}`, and not a range such as 0..100"))
}

#[test]
fn the_scheduler_agrees_with_a_model_that_scans_every_line() {
    let threads = thread::available_parallelism().map_or(1, usize::from);
    thread::scope(|scope| {
        for first in 0..threads {
            scope.spawn(move || seeds().skip(first).step_by(threads).for_each(scenario::run));
        }
    });
}
