//! A panic at each call into foreign code in turn, on every way into a pool.
//!
//! A future that has panicked is kept, as an executor may keep it. Even so every other job must be
//! woken, and no slot, place, key, token or count may be lost.

#![cfg(not(any(loom, miri)))]

mod executor;
#[path = "../support/foreign.rs"]
mod foreign;
mod http;
mod jobs;
mod maps;
mod story;
#[path = "../support/mod.rs"]
mod support;
mod world;
