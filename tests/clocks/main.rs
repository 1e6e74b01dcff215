//! The clocks that belong to no runtime, and waiting on a lent delay.

#![cfg(not(loom))]

mod counter;
mod delay;
#[path = "../support/foreign.rs"]
mod foreign;
#[cfg(not(miri))]
mod quanta;
#[path = "../support/mod.rs"]
mod support;
