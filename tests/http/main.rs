//! The `http` feature.

#![cfg(not(loom))]

mod adaptive;
mod bodies;
mod rate;
mod refusals;
mod report;
#[cfg(not(lean))]
mod sockets;
mod support;
