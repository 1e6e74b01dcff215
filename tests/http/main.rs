//! The `http` feature.

#![cfg(not(loom))]

mod report;
