use std::{
    fmt, mem,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use futures_util::{
    FutureExt,
    future::{BoxFuture, join},
};

use super::shared::Shared;
use crate::{
    FleetError,
    member::{Member, Timing},
    remote::Remote,
    runtime,
    wire::{Reply, Request},
};

const MAX_TIMEOUT: Duration = Duration::from_secs(2);

/// Sends a request from the member's `poll`, and tells the member how that went.
pub(super) async fn exchange(
    shared: &Shared,
    remote: &Remote,
    request: &Request,
    timeout: Duration,
) -> Result<(), FleetError> {
    let (reply, key) = (remote.call(request, timeout).await, remote.names.hash());
    if let Ok(Reply::Lease(lease, _)) = &reply
        && let Some(policy) = &lease.eviction_policy
    {
        log::warn!(
            "with maxmemory-policy {policy}, a full server can drop {key} and forget what was spent; use noeviction"
        );
    }
    let (is_subscribed, error) = (remote.link.is_subscribed(), reply.as_ref().err().cloned());
    let before = shared.update_and_prompt(|state, now| {
        state.member.set_hears_notices(is_subscribed);
        match reply {
            Ok(reply) => state.member.replied(now, reply),
            Err(_) => state.member.failed(now),
        }
        mem::replace(&mut state.error, error.clone())
    });
    let Some(error) = error else {
        return Ok(());
    };
    if before.is_none_or(|before| mem::discriminant(&before) != mem::discriminant(&error)) {
        log::warn!("a member of {key} has no link: {error}");
    }
    Err(error)
}

/// The future that talks to the server for a member. Spawn it.
///
/// It ends when the member has [left](super::Fleet::leave), which it also does when its pool is
/// dropped.
///
/// If it is dropped before then, as when `main` returns, it hands in the member's costs, delay, slots
/// and unused tokens. That blocks the thread for a new connection and one call, and for a second at
/// most. What follows is an outage that does not end: jobs wait, or go on under the
/// [fallback](super::FleetBuilder::fallback).
///
/// The same is handed in wherever the pool is kept, and on Unix also at `process::exit`. The drop of the
/// driver or the pool does it, or else an `atexit` handler, for which one thread sleeps from the first
/// `join` on.
///
/// A member that is killed wastes the tokens that it had drawn: those of its waiting jobs, and at most
/// what refills in 60 ms and a round trip. On a quota such as 100,000 a day that is none, so each job of
/// a map waits for a round trip.
///
/// See [`Fleet`](super::Fleet) for an example.
#[must_use = "no job starts unless the driver is spawned or polled"]
pub struct Driver {
    future: BoxFuture<'static, ()>,
    shared: Arc<Shared>,
    remote: Arc<Remote>,
}

impl Driver {
    pub(super) fn new(shared: Arc<Shared>, remote: Arc<Remote>, timing: Timing) -> Self {
        Self {
            future: drive(shared.clone(), remote.clone(), timing).boxed(),
            shared,
            remote,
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
    let own = drive_member(&shared, &remote, timing, timeout);
    match &shared.roster {
        Some(roster) => {
            let own = own.map(|()| roster.close());
            join(own, roster.drive(&shared, &remote, timeout)).await;
        }
        None => own.await,
    }
}

async fn drive_member(shared: &Shared, remote: &Remote, timing: Timing, timeout: Duration) {
    loop {
        let woken = shared.wake_driver.listen();
        let step = shared.update(|state, now| {
            if !state.has_driver {
                return Step::End;
            }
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
                let result = exchange(shared, remote, &request, timeout).await;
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
        stop(&self.shared, &self.remote, Member::hand_in);
    }
}

/// Ends the driver's work, and blocks to send the member's `last` request.
pub(super) fn stop(
    shared: &Shared,
    remote: &Remote,
    last: fn(&mut Member, Duration) -> Option<Request>,
) {
    let own = shared.update_and_prompt(|state, now| {
        let last = last(&mut state.member, now);
        state.has_driver = false;
        state.error = Some(FleetError::unavailable("the fleet's driver was dropped"));
        state.member.failed(now);
        last
    });
    let of_keys = shared.roster.as_ref().map(|roster| roster.stop(last));
    remote.hand_in(own, of_keys.unwrap_or_default());
}

impl fmt::Debug for Driver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Driver").finish_non_exhaustive()
    }
}
