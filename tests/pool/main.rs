//! The pool, polled by hand or on virtual time.

#![cfg(not(loom))]

mod jobs;
mod model;
mod retry;
mod steering;
#[path = "../support/mod.rs"]
mod support;
mod time;
mod time_limit;
