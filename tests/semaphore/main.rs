//! The semaphore, polled by hand on one thread.

#![cfg(not(loom))]

mod api;
mod cancel;
mod fairness;
mod model;
mod resources;
#[path = "../support/mod.rs"]
mod support;
mod wakers;
