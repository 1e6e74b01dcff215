use std::{
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use futures_util::{FutureExt, future::BoxFuture};
use redis::Cmd;

use super::shared::Shared;
use crate::{
    FleetError,
    keys::FleetKeys,
    link::Link,
    member::Timing,
    runtime,
    script::EXCHANGE,
    wire::{Reply, Request},
};

const MAX_TIMEOUT: Duration = Duration::from_secs(2);

/// The fleet's end of the link.
pub(super) struct Remote {
    pub(super) link: Link,
    pub(super) keys: FleetKeys,
}

impl Remote {
    pub(super) async fn call(
        &self,
        request: &Request,
        timeout: Duration,
    ) -> Result<Reply, FleetError> {
        let arguments = |command: &mut Cmd| request.write(&self.keys, command);
        request.read(
            &self.keys,
            &self.link.call(&EXCHANGE, arguments, timeout).await?,
        )
    }

    /// Sends a request from the member's `poll`, and tells the member how that went.
    pub(super) async fn exchange(
        &self,
        shared: &Shared,
        request: &Request,
        timeout: Duration,
    ) -> Result<(), FleetError> {
        let reply = self.call(request, timeout).await;
        let is_subscribed = self.link.is_subscribed();
        shared.update_and_prompt(|state, now| {
            state.error = reply.as_ref().err().cloned();
            state.member.set_hears_notices(is_subscribed);
            reply
                .map(|reply| state.member.replied(now, reply))
                .inspect_err(|_| state.member.failed(now))
        })
    }
}

/// The future that talks to the server for a member. Spawn it.
///
/// It ends when the member has [left](super::Fleet::leave), which it also does when its pool is
/// dropped. To drop the driver before then is an outage that does not end: the lease runs out, and
/// jobs wait or go on under the [fallback](super::FleetBuilder::fallback).
///
/// See [`Fleet`](super::Fleet) for an example.
#[must_use = "no job starts unless the driver is spawned or polled"]
pub struct Driver {
    future: BoxFuture<'static, ()>,
    shared: Arc<Shared>,
}

impl Driver {
    pub(super) fn new(shared: Arc<Shared>, remote: Arc<Remote>, timing: Timing) -> Self {
        Self {
            future: drive(shared.clone(), remote, timing).boxed(),
            shared,
        }
    }
}

enum Step {
    Send(Box<Request>),
    Sleep(Duration),
    End,
}

async fn drive(shared: Arc<Shared>, remote: Arc<Remote>, timing: Timing) {
    // A renewal is sent by a third of the lease, so one can be lost and the next still be in time.
    let timeout = (timing.lease / 3).min(MAX_TIMEOUT);
    loop {
        let woken = shared.wake_driver.listen();
        let step = shared.update(|state, now| {
            if let Some(request) = state.member.poll(now) {
                state.alarm = Duration::ZERO;
                return Step::Send(Box::new(request));
            }
            if state.member.has_left() {
                return Step::End;
            }
            // An alarm is never put off, or each job could bring it forward again and wake us.
            let due = state.member.due();
            state.alarm = if state.alarm <= now {
                due
            } else {
                state.alarm.min(due)
            };
            Step::Sleep(state.alarm.saturating_sub(now))
        });
        match step {
            Step::Send(request) => {
                let result = remote.exchange(&shared, &request, timeout).await;
                // The link's backoff covers outages, but not a server that answers with an error.
                if result.is_err_and(|error| !error.is_outage()) {
                    runtime::sleep(timing.poll.min(timeout)).await;
                }
            }
            Step::Sleep(wait) => drop(runtime::timeout(wait, woken).await),
            Step::End => return,
        }
    }
}

impl Future for Driver {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        self.future.as_mut().poll(cx)
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.shared.update_and_prompt(|state, now| {
            state.has_driver = false;
            state.error = Some(FleetError::unavailable("the fleet's driver was dropped"));
            state.member.failed(now);
        });
    }
}

impl fmt::Debug for Driver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Driver").finish_non_exhaustive()
    }
}
