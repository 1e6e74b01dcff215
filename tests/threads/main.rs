//! Real threads that start at a barrier. CI also runs these under the sanitizers.

#![cfg(not(loom))]

mod admission;
mod mix;
mod races;
mod soak;
mod soak_with_keys;
#[path = "../support/mod.rs"]
mod support;

use std::{sync::Barrier, thread};

/// Runs `work(0)` to `work(threads - 1)` at once.
fn together<T: Send>(threads: usize, work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let (barrier, work) = (&Barrier::new(threads), &work);
    thread::scope(|scope| {
        let spawn = |n| {
            scope.spawn(move || {
                barrier.wait();
                work(n)
            })
        };
        let threads: Vec<_> = (0..threads).map(spawn).collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .collect()
    })
}
