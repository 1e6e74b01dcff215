//! The `http` feature.

#![cfg(not(loom))]

mod bodies;
mod rate;
mod refusals;
mod report;
#[cfg(not(lean))]
mod sockets;
mod support;
