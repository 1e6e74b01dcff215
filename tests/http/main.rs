//! The `http` feature.

#![cfg(not(loom))]

mod adaptive;
mod bodies;
mod quota_headers;
mod rate;
mod refusals;
mod report;
#[cfg(not(lean))]
mod sockets;
mod support;
