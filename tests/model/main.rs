//! Seeded scenarios on a manual clock, compared with plain sequential code that follows the docs.
//!
//! Pools run without keys, with keys that no job uses, and with keys. Under shares, nobody may get ahead of
//! a waiting rival by more than one turn of each, by cost where a meter binds, unless a key has reported a
//! true cost. A keyed map must pull when it has no input that could start. Otherwise it may pull only in
//! place of one that has left, or, while tokens are scarce, to have one for each idle slot.

#![cfg(not(loom))]

mod bucket;
mod keyed_map;
mod pool;
#[path = "../support/mod.rs"]
mod support;
mod ways;

use std::{env, ops::Range};

/// The first `usual` seeds, or a range such as `MODEL_SEEDS=0..10000`.
fn seeds(usual: usize) -> Range<u64> {
    let Ok(range) = env::var("MODEL_SEEDS") else {
        return 0..support::many(usual) as u64;
    };
    let parse = |(from, to): (&str, &str)| Some(from.parse().ok()?..to.parse().ok()?);
    let seeds = range.split_once("..").and_then(parse);
    seeds.unwrap_or_else(|| panic!("MODEL_SEEDS is `{range}`, and not a range such as 0..100"))
}

/// Nanoseconds within a range of milliseconds. They are so fine that no two events meet by chance.
fn nanos(random: &mut fastrand::Rng, millis: Range<u64>) -> u64 {
    random.u64(millis.start * 1_000_000..millis.end * 1_000_000)
}
