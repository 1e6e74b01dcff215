//! Timers from the runtime that redis-rs runs on.
//!
//! A lease runs out in real time whatever a pool's clock says, so nothing here uses that clock.

use std::{pin::pin, time::Duration};

use futures_util::future::{Either, select};

#[cfg(all(feature = "tokio", not(feature = "smol")))]
pub(crate) use tokio::time::sleep;

#[cfg(feature = "smol")]
pub(crate) async fn sleep(time: Duration) {
    // With both features, redis-rs chooses in the same way.
    #[cfg(feature = "tokio")]
    if tokio::runtime::Handle::try_current().is_ok() {
        return tokio::time::sleep(time).await;
    }
    async_io::Timer::after(time).await;
}

/// `None` if `time` passes first.
pub(crate) async fn timeout<F: Future>(time: Duration, future: F) -> Option<F::Output> {
    match select(pin!(future), pin!(sleep(time))).await {
        Either::Left((output, _)) => Some(output),
        Either::Right(_) => None,
    }
}
