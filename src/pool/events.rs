//! What a pool tells `tracing`. No event is sent while the waiter list is owned.

use core::time::Duration;

use super::PoolError;

#[cold]
pub(super) fn refused(error: PoolError) {
    tracing::debug!(target: "permit_pool", reason = %error, "job refused");
}

#[cold]
pub(super) fn bad_report(error: PoolError) {
    tracing::warn!(target: "permit_pool", reason = %error, "part of a report was ignored");
}

pub(super) fn retrying(failures: u32, delay: Duration) {
    tracing::debug!(target: "permit_pool", failures, ?delay, "job will be retried");
}

pub(super) fn limit_changed(old: usize, new: usize, by: &'static str) {
    tracing::debug!(target: "permit_pool", old, new, by, "limit changed");
}
