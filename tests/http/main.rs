//! The `http` feature.

#![cfg(not(loom))]

mod rate;
mod report;
mod support;
