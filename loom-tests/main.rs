//! loom models of the real code: `RUSTFLAGS="--cfg loom" cargo test --release`.
//!
//! Each is named for one race. A lost wake-up shows as a deadlock, and a missing ordering as a race
//! on a loom cell: the models' own, or those that hold the list's links.

#![cfg(loom)]

mod admission;
mod allowance;
mod clock;
mod drain;
mod first_keys;
mod keys;
mod map;
mod pool;
mod rate;
mod resources;
mod semaphore;
mod support;
