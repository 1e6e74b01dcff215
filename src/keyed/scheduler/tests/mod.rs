//! The scheduler without an executor, against a model that says exactly who is granted after each call.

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
