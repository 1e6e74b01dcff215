//! The `http` feature.

#![cfg(not(loom))]

mod adaptive;
mod address;
mod bodies;
mod headers;
mod options;
mod quota_headers;
mod rate;
mod refusals;
mod report;
#[cfg(not(lean))]
mod sockets;
mod stalls;
mod support;
#[path = "../support/mod.rs"]
mod tasks;
