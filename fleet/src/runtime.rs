//! Timers and tasks from the runtime that redis-rs runs on.
//!
//! A lease runs out in real time whatever a pool's clock says, so nothing here uses that clock.

use std::{pin::pin, sync::mpsc, thread, time::Duration};

use futures_util::future::{Either, select};

/// With both features, redis-rs chooses in the same way.
pub(crate) fn is_tokio() -> bool {
    #[cfg(feature = "tokio")]
    return tokio::runtime::Handle::try_current().is_ok();
    #[cfg(not(feature = "tokio"))]
    false
}

#[cfg(not(feature = "smol"))]
pub(crate) use tokio::{spawn, time::sleep};

#[cfg(feature = "smol")]
pub(crate) async fn sleep(time: Duration) {
    #[cfg(feature = "tokio")]
    if is_tokio() {
        return tokio::time::sleep(time).await;
    }
    smol::Timer::after(time).await;
}

#[cfg(feature = "smol")]
pub(crate) fn spawn(task: impl Future<Output = ()> + Send + 'static) {
    #[cfg(feature = "tokio")]
    if is_tokio() {
        return drop(tokio::spawn(task));
    }
    smol::spawn(task).detach();
}

#[cfg(feature = "tokio")]
fn block_on<F: Future>(future: F) -> Option<F::Output> {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    Some(builder.enable_all().build().ok()?.block_on(future))
}

#[cfg(not(feature = "tokio"))]
fn block_on<F: Future>(future: F) -> Option<F::Output> {
    Some(smol::block_on(future))
}

/// Blocks for up to `time` while `future` runs on a thread and a runtime of its own. So it works in
/// a `Drop`, even of a runtime that is shutting down.
pub(crate) fn wait_apart<T: Send + 'static>(
    time: Duration,
    future: impl Future<Output = T> + Send + 'static,
) -> Option<T> {
    let (sender, output) = mpsc::channel();
    let run = move || block_on(async { drop(sender.send(future.await)) });
    thread::Builder::new().spawn(run).ok()?;
    output.recv_timeout(time).ok()
}

/// `None` if `time` passes first.
pub(crate) async fn timeout<F: Future>(time: Duration, future: F) -> Option<F::Output> {
    match select(pin!(future), pin!(sleep(time))).await {
        Either::Left((output, _)) => Some(output),
        Either::Right(_) => None,
    }
}
