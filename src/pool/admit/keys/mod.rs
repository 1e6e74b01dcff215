//! The seam between a pool and its scheduler, which it has from its first `keyed` on.
//!
//! The scheduler (`keyed/scheduler`) decides who starts, but the pool's slots stay in the queue's balance,
//! and its quotas in the conditions.
//!
//! | file | has |
//! |---|---|
//! | `options` | a job's keys, and the request that the scheduler is given |
//! | `job` | a lone job's start or wait |
//! | `limit` | how the scheduler takes the pool's slots and tokens |
//! | `ending` | handing the scheduler a job's report, and its keys' slots |
//!
//! A pool that is in use can be given keys. Its waiters are then refused as `Status::Moved`, and come to
//! the scheduler. Its running jobs know nothing of that, so whoever gives slots back looks for a
//! scheduler afterwards, and `start_scheduler` looks for slots after it has made one.

mod ending;
mod job;
mod limit;
mod options;

use core::{
    pin::Pin,
    task::{Context, Poll},
};
use std::sync::OnceLock;

pub(crate) use job::Place;
pub(crate) use limit::Started;
pub(crate) use options::JobKeys;

use crate::{
    clock::Alarm,
    keyed::{DueWakers, PoolLimit, Scheduler, SharedScheduler, Sleep},
    pool::{Pool, PoolClock},
    sync::{Arc, Ordering, fence},
};
use limit::WholePool;

pub(crate) type SchedulerCell = OnceLock<Arc<SharedScheduler>>;

impl<C: PoolClock> Pool<C> {
    pub(crate) fn start_scheduler(&self) {
        let conditions = self
            .conditions()
            .expect("only a pool with a clock is given keys");
        // Not in the closure, since it asks the timer and the cell is a lock.
        let catch_up = self.catch_up();
        let scheduler = || Scheduler::new(self.rules().shares, catch_up);
        conditions
            .scheduler
            .get_or_init(|| Arc::new(SharedScheduler::new(scheduler())));
        self.have_scheduler_hear_of_leave();
        self.rules().note_keys();
        // This write to the balance pairs with the fence in `has_scheduler_now`. A release comes
        // either before it, and `reschedule` finds those slots, or after, and sees the scheduler.
        self.queue.release(0);
        scopeguard::defer!(self.reschedule());
        self.queue.submit();
    }

    /// A pool can be given keys and a fleet in either order, so each of the two calls this.
    pub(crate) fn have_scheduler_hear_of_leave(&self) {
        let scheduler = self.conditions().and_then(|all| all.scheduler.get());
        if let Some((fleet, scheduler)) = self.allowance().zip(scheduler) {
            fleet.wake_on_leave(scheduler.recheck_waker());
        }
    }

    /// For a pool that `has_keys`.
    #[inline]
    pub(crate) fn scheduler(&self) -> &SharedScheduler {
        let scheduler = self
            .conditions()
            .and_then(|conditions| conditions.scheduler.get());
        scheduler.expect("the pool has keys")
    }

    /// `has_keys`, for a caller that has just written the balance, or submitted.
    #[inline(always)]
    fn has_scheduler_now(&self) -> bool {
        self.conditions().is_some() && {
            // Acquire: see `start_scheduler`.
            fence(Ordering::Acquire);
            self.rules().has_keys()
        }
    }

    #[inline]
    pub(super) fn has_waiters_in_scheduler(&self) -> bool {
        self.rules().has_keys() && self.scheduler().has_tasks()
    }

    pub(crate) fn queued_in_scheduler(&self) -> usize {
        match self.rules().has_keys() {
            true => self.scheduler().queued() as usize,
            false => 0,
        }
    }

    #[inline]
    fn scheduler_needs_time(&self) -> bool {
        self.scheduler().needs_time() || self.rules().active_conditions().is_some()
    }

    /// Makes a call that may start a job. It always brings the time, since a key may gain a rate that counts
    /// its last start. The caller notes the start in the job's guard, and only then drops the wakers.
    #[inline]
    pub(crate) fn schedule_start<T>(
        &self,
        call: impl FnOnce(&mut Scheduler, &dyn PoolLimit) -> T,
    ) -> (T, Started, DueWakers) {
        let limit = WholePool::of(self);
        let (output, wakers) = (self.scheduler()).run(Some(self.now()), &limit, |scheduler| {
            call(scheduler, &limit)
        });
        (output, limit.started(), wakers)
    }

    /// Makes any other call. It is handed the time if it `needs_time`, or the pool does.
    #[inline]
    pub(crate) fn schedule<T>(
        &self,
        needs_time: bool,
        call: impl FnOnce(&mut Scheduler, &dyn PoolLimit) -> T,
    ) -> T {
        let now = (needs_time || self.scheduler_needs_time()).then(|| self.now());
        let limit = WholePool::of(self);
        (self.scheduler())
            .run(now, &limit, |scheduler| call(scheduler, &limit))
            .0
    }

    /// Makes a call that gives something back, even if the clock panics. Only waiters need the time.
    #[inline]
    pub(crate) fn give_back_to_scheduler(&self, call: impl FnOnce(&mut Scheduler, &dyn PoolLimit)) {
        let mut now = scopeguard::guard(None, |now| {
            let limit = WholePool::of(self);
            self.scheduler()
                .run(now, &limit, |scheduler| call(scheduler, &limit));
        });
        if self.scheduler().has_tasks() && self.scheduler_needs_time() && !std::thread::panicking()
        {
            *now = Some(self.now());
        }
    }

    /// Makes a call that grants nothing. Any wake-up that it causes waits for the next call that does.
    pub(crate) fn read_scheduler<T>(
        &self,
        read: impl FnOnce(&mut Scheduler, &dyn PoolLimit) -> T,
    ) -> T {
        let limit = WholePool::of(self);
        self.scheduler().with(Some(self.now()), |scheduler| {
            scheduler.expire(&limit);
            read(scheduler, &limit)
        })
    }

    /// Has the scheduler, if there is one, judge its waiters again. It is called after any steering.
    #[inline]
    pub(crate) fn reschedule(&self) {
        if self.has_scheduler_now() {
            self.give_back_to_scheduler(|scheduler, pool| scheduler.recheck(pool));
        }
    }

    /// Has the scheduler, if there is one, grant slots that were released without a call to it.
    #[inline(always)]
    pub(crate) fn slots_came_back(&self) {
        if self.has_scheduler_now() {
            self.dispatch();
        }
    }

    /// An empty call, since every call ends by granting all that it can.
    #[cold]
    fn dispatch(&self) {
        self.give_back_to_scheduler(|_, _| {});
    }

    /// Ready when a task that the scheduler has parked is to ask again, though it has not been woken.
    #[inline]
    pub(crate) fn poll_sleep(
        &self,
        sleep: Sleep,
        mut alarm: Pin<&mut Alarm<C::Sleep>>,
        cx: &mut Context<'_>,
    ) -> Poll<()> {
        if let Some((fleet, priority)) = self.allowance().zip(sleep.held_at) {
            if fleet.poll_change(priority, cx.waker()).is_ready() {
                self.reschedule();
                return Poll::Ready(());
            }
        }
        alarm.as_mut().move_to(sleep.alarm);
        alarm.poll(&self.timer(), cx)
    }
}
