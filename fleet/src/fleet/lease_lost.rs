//! Waiting for a lease to run out: the user's future, and one for each job that the fleet may cancel.
//!
//! Each has a timer of its own, because the driver may be stuck in a call or gone just then.

use std::{
    sync::Arc,
    task::{Context, Poll},
};

use futures_util::{FutureExt, future::BoxFuture};
use parking_lot::Mutex;
use permit_pool::allowance::WatchId;
use slab::Slab;

use super::shared::Shared;
use crate::runtime;

pub(super) fn lease_lost(shared: Arc<Shared>) -> impl Future<Output = ()> + Send {
    // A count shows a loss that the driver has mended before this was polled again. With a fallback
    // a job may run without a lease, so only the loss of a later one counts.
    let lost = shared.read(|state, now| match &state.member {
        member if member.has_fallback() => member.leases_lost(now),
        member => member.lease_gaps(),
    });
    async move {
        while let Some(wait) = shared.read(|state, now| {
            let member = &state.member;
            let left = member.valid_until().checked_sub(now);
            // A lease that comes meanwhile has more than half its time left.
            let wait = left.unwrap_or(member.timing().lease / 2);
            (member.leases_lost(now) == lost && !member.has_left()).then_some(wait)
        }) {
            runtime::sleep(wait).await;
        }
    }
}

/// A `lease_lost` for each running job. An entry is `None` while its job polls it, which it does
/// outside the lock, as a waker is foreign code.
#[derive(Default)]
pub(super) struct Watches(Mutex<Slab<Option<BoxFuture<'static, ()>>>>);

impl Watches {
    pub(super) fn poll(
        &self,
        shared: &Arc<Shared>,
        watch: &mut Option<WatchId>,
        cx: &mut Context<'_>,
    ) -> Poll<()> {
        let id = *watch.get_or_insert_with(|| {
            let index = self.0.lock().insert(None);
            let id = u32::try_from(index + 1).ok().and_then(WatchId::new);
            id.expect("no machine has the memory for 2^32 running jobs")
        });
        let future = self.0.lock()[index_of(id)].take();
        let mut future = future.unwrap_or_else(|| lease_lost(shared.clone()).boxed());
        let poll = future.poll_unpin(cx);
        self.0.lock()[index_of(id)] = Some(future);
        poll
    }

    pub(super) fn remove(&self, id: WatchId) {
        let _dropped_after_the_lock = self.0.lock().remove(index_of(id));
    }
}

fn index_of(id: WatchId) -> usize {
    id.get() as usize - 1
}
