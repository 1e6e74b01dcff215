//! Stands in for `events.rs` without the `tracing` feature, and compiles to nothing.

use core::time::Duration;

use super::PoolError;

#[inline(always)]
pub(super) fn refused(_: PoolError) {}

#[inline(always)]
pub(super) fn bad_report(_: PoolError) {}

#[inline(always)]
pub(super) fn retrying(_: u32, _: Duration) {}

#[inline(always)]
pub(super) fn limit_changed(_: usize, _: usize, _: &'static str) {}
