//! Those who wait for a bucket's tokens.
//!
//! They stand by priority, and then first in, first out, in a [`Roll`] under one lock. Only the first, the *head*, asks the
//! bucket. Tokens are taken at the moment of passing, so a waiter that is dropped has used up nothing.
//! What a check needs to know of the roll is copied to atomics, so that it need not lock.

mod roll;
mod waiter;

use core::{panic::UnwindSafe, pin::pin, task::Waker, time::Duration};

use super::gcra::{Gcra, Ticks, TokenRequest};
use crate::sync::{
    AtomicBool, AtomicU32, AtomicU64,
    Ordering::{self, Relaxed},
    TryLock, const_fn,
};
use crate::{clock::saturating_nanos, queue::Priority};
use roll::{PASSES_OVERDUE, Roll};
use waiter::LineNode;
pub(super) use waiter::{TokenWaiter, leave_or_refund};

pub(crate) struct Line {
    /// No foreign code runs under this lock: wakers are cloned before it, and woken or dropped after.
    roll: TryLock<Roll>,
    /// A copy of the roll's. Checks load it Relaxed: a stale value only lets one go before a waiter
    /// that is just arriving, or wait for one that is just leaving. The bucket keeps the rate.
    demand: AtomicU64,
    /// A copy of `Roll::watch_at`, in nanoseconds. Relaxed, and it may saturate: `Roll::watch` decides again under the lock.
    watch_at: AtomicU64,
    /// A copy of `Roll::cost_in_overall_line`. Relaxed, as for `demand`.
    #[cfg(feature = "std")]
    cost_in_overall_line: AtomicU32,
    /// Whether the last head may have left some catching up to do: it passed late, or gave up. Relaxed:
    /// a stale value only decides whether one take is backdated, by `catch_up` at most.
    is_behind: AtomicBool,
    /// The [`catch_up`](super::catch_up) of the waiters' timer, in microseconds. Relaxed: until a caller
    /// sees it, that caller catches up on nothing.
    catch_up: AtomicU32,
}

// Nothing panics while the roll is being changed.
impl UnwindSafe for Line {}

impl Line {
    const_fn! {
        pub(super) const fn new() -> Self {
            Self {
                roll: TryLock::new(Roll::new()),
                demand: AtomicU64::new(0),
                watch_at: AtomicU64::new(u64::MAX),
                #[cfg(feature = "std")]
                cost_in_overall_line: AtomicU32::new(0),
                is_behind: AtomicBool::new(false),
                catch_up: AtomicU32::new(0),
            }
        }
    }

    #[inline]
    pub(super) fn demand(&self) -> u64 {
        self.demand.load(Relaxed)
    }

    /// What somebody who is not in the line may ask.
    #[inline]
    pub(super) fn newcomer(&self, cost: u32, now: Duration) -> TokenRequest {
        TokenRequest {
            reserved: self.demand(),
            ..TokenRequest::new(cost, now)
        }
    }

    /// Backdates `request` by up to `catch_up`, if others wait or the last head was late.
    ///
    /// A late head leaves `full_at` in the past, and the time from there to `now` is tokens for those who
    /// follow. A take that is dated `now` would move `full_at` past them all. A task that asks in a loop
    /// would do that after each wake-up, and get little more than the burst for each timer tick.
    #[inline]
    pub(super) fn follow_on(
        &self,
        mut request: TokenRequest,
        gcra: Gcra,
        full_at: Ticks,
    ) -> TokenRequest {
        let has_waiters = request.reserved != 0;
        if has_waiters || self.is_behind() {
            let catch_up = Duration::from_micros(self.catch_up.load(Relaxed).into());
            let earliest = request.now.saturating_sub(catch_up);
            if has_waiters || full_at >= gcra.ticks(earliest) {
                request.backdate_to = request.backdate_to.min(earliest);
            }
        }
        request
    }

    #[inline]
    pub(super) fn is_behind(&self) -> bool {
        self.is_behind.load(Relaxed)
    }

    #[inline]
    pub(super) fn note_pass(&self, now: Duration, gcra: Gcra, full_at: Ticks) {
        let behind = full_at < gcra.ticks(now);
        if self.is_behind() != behind {
            self.is_behind.store(behind, Relaxed);
        }
    }

    /// What the waiters will need of the overall quota, and have not yet asked its line for.
    #[cfg(feature = "std")]
    #[inline]
    pub(super) fn demand_outside_overall_line(&self) -> u64 {
        let inside = self.cost_in_overall_line.load(Relaxed);
        self.demand().saturating_sub(inside.into())
    }

    /// Has the head look at the bucket again, after a change to it. It locks only if somebody waits.
    pub(super) fn wake_head(&self) {
        // Release: a waiter whose write of `demand` in `with_roll` comes after this one sees the change
        // to the bucket. One whose write came before shows in the result, and is woken.
        if self.demand.fetch_add(0, Ordering::Release) != 0 {
            self.with_roll(Roll::wake_head);
        }
    }

    /// Whether `watch` has something to do.
    #[inline]
    pub(super) fn needs_watch(&self, now: Duration) -> bool {
        PASSES_OVERDUE && self.demand() != 0 && self.watch_at.load(Relaxed) <= saturating_nanos(now)
    }

    /// Looks whether the head is kept and not polled, and in time passes it. It may run wakers.
    #[inline]
    pub(super) fn watch(&self, now: Duration) {
        if self.needs_watch(now) {
            self.watch_under_lock(now);
        }
    }

    #[cold]
    fn watch_under_lock(&self, now: Duration) {
        if !self.with_roll(|roll| roll.watch(now)) {
            return;
        }
        // The roll call unlocks to wake each waiter, so it keeps its position by a bookmark.
        let end = self.with_roll(|roll| roll.next_ticket());
        for priority in Priority::URGENT_FIRST {
            let mut bookmark = pin!(LineNode::new(self));
            while bookmark
                .as_mut()
                .with_roll(|roll, node| roll.call_next(node, priority, end))
            {}
        }
    }

    /// Runs `change` under the lock, and then wakes whom it has chosen.
    fn with_roll<T>(&self, change: impl FnOnce(&mut Roll) -> T) -> T {
        let (output, woken) = self.roll.wait_with(|roll| {
            let old_demand = roll.demand;
            let output = change(roll);
            // Acquire: see `wake_head`. The difference wraps so that it can be negative.
            let difference = roll.demand.wrapping_sub(old_demand);
            self.demand.fetch_add(difference, Ordering::Acquire);
            if PASSES_OVERDUE {
                let watch_at = roll.watch_at().map_or(u64::MAX, saturating_nanos);
                self.watch_at.store(watch_at, Relaxed);
            }
            #[cfg(feature = "std")]
            self.cost_in_overall_line
                .store(roll.cost_in_overall_line(), Relaxed);
            (output, roll.woken.take())
        });
        woken.into_iter().for_each(Waker::wake);
        output
    }
}
