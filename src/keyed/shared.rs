//! The scheduler behind its lock.

use core::{task::Waker, time::Duration};
use std::{sync::Weak, task::Wake};

use super::{DueWakers, PoolLimit, Scheduler};
use crate::sync::{Arc, AtomicBool, AtomicU32, Mutex, Ordering::Relaxed};

/// The atomics are copies of what is under the lock, for callers who have yet to take it. They are
/// Relaxed, because no stale reading can start a job that should wait, or strand one.
pub(crate) struct SharedScheduler {
    /// A caller who wrongly brings no time acts at the time of the last call, and so only sees fewer
    /// tokens. The alarm that is then set has passed already, and brings the next call. A start always
    /// brings the time.
    needs_time: AtomicBool,
    /// If it is stale, a newcomer only tries to start before it joins, or skips that try. Joining decides again.
    has_tasks: AtomicBool,
    locked: SchedulerLock,
}

/// Every call writes this, and few write the flags above.
#[repr(align(128))]
struct SchedulerLock {
    /// For `stats`.
    queued: AtomicU32,
    scheduler: Mutex<Scheduler>,
}

impl SharedScheduler {
    pub(crate) fn new(scheduler: Scheduler) -> Self {
        Self {
            needs_time: AtomicBool::new(false),
            has_tasks: AtomicBool::new(false),
            locked: SchedulerLock {
                queued: AtomicU32::new(0),
                scheduler: Mutex::new(scheduler),
            },
        }
    }

    #[inline]
    pub(crate) fn needs_time(&self) -> bool {
        self.needs_time.load(Relaxed)
    }

    #[inline]
    pub(crate) fn has_tasks(&self) -> bool {
        self.has_tasks.load(Relaxed)
    }

    pub(crate) fn queued(&self) -> u32 {
        self.locked.queued.load(Relaxed)
    }

    /// Makes a call, and then grants all that can be. The caller drops the wakers once it has noted
    /// what it now holds, since they may panic.
    #[inline]
    pub(crate) fn run<T>(
        &self,
        now: Option<Duration>,
        pool: &dyn PoolLimit,
        call: impl FnOnce(&mut Scheduler) -> T,
    ) -> (T, DueWakers) {
        self.with(now, |scheduler| {
            scheduler.expire(pool);
            let output = call(scheduler);
            let wakers = scheduler.finish(pool);
            self.locked.queued.store(scheduler.queued(), Relaxed);
            set_if_changed(&self.has_tasks, scheduler.has_tasks());
            set_if_changed(&self.needs_time, scheduler.needs_time());
            (output, wakers)
        })
    }

    /// For a call that makes no room, and so wakes nobody.
    #[inline]
    pub(crate) fn with<T>(
        &self,
        now: Option<Duration>,
        call: impl FnOnce(&mut Scheduler) -> T,
    ) -> T {
        let mut scheduler = self.locked.scheduler.lock_with_backoff();
        if let Some(now) = now {
            scheduler.set_time(now);
        }
        call(&mut scheduler)
    }

    /// Waking it has every waiter judged again. It is for a fleet, which cannot reach the pool.
    pub(crate) fn recheck_waker(self: &Arc<Self>) -> Waker {
        Arc::new(RecheckWaker(Arc::downgrade(self))).into()
    }
}

/// Weak, because the scheduler's leases own the fleet's member, which owns this.
struct RecheckWaker(Weak<SharedScheduler>);

impl Wake for RecheckWaker {
    fn wake(self: Arc<Self>) {
        if let Some(shared) = self.0.upgrade() {
            drop(shared.with(None, Scheduler::ask_for_recheck));
        }
    }
}

#[inline]
fn set_if_changed(flag: &AtomicBool, value: bool) {
    if flag.load(Relaxed) != value {
        flag.store(value, Relaxed);
    }
}
