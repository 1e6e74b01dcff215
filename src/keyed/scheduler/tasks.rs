//! The futures that wait, and what happens when one is kept and not polled.
//!
//! A *task* is a lone job with its one waiter, or a map with one for each of its keys. It is *away*
//! while its stream has yielded, or once it is overdue. Then its grants are revoked, and each of its
//! waiters is set aside as its turn comes. They return to the front when it is polled.
//!
//! A task is overdue if it has not been polled for `GRACE` after it was woken or its alarm was due.
//! Whoever notices that gives every such task `GRACE` more. So an executor that has stalled, or a
//! clock that has jumped, reorders nobody.
//!
//! Somebody live has to notice. So once any job depends on time, a map or a key's lease, each waiting
//! task sets a *backstop* alarm, which doubles so that a million of them stay cheap.
//!
//! A stream's waiters return one by one, so a yield takes amortised constant time. When it is back, the
//! grants that were made meanwhile and have not been used are decided again, and it may make up 32 of the
//! turns that others did use.

use core::{task::Waker, time::Duration};

use super::{
    PoolLimit, Scheduler, WaiterId,
    arena::{Id, IdList, Linked, Links},
    waiter::JobWaiter,
};
use crate::{
    clock::{Backstop, GRACE},
    queue::Priority,
};

pub(crate) type TaskId = Id<Task>;

pub(crate) struct Task {
    pub(super) is_map: bool,
    /// Whether it has ever yielded.
    pub(super) is_stream: bool,
    /// `None` until it first sleeps, and once it has been woken.
    waker: Option<Waker>,
    /// From `park` until it is woken or polled. Otherwise it will call again by itself.
    is_asleep: bool,
    has_yielded: bool,
    /// When it was woken or last called, or else the time of its alarm.
    pub(super) expected_at: Duration,
    backstop: Backstop,
    /// Its waiters that are granted or refused, for its next poll.
    pub(super) decided: IdList<JobWaiter>,
    pub(super) claim: Option<WaiterId>,
    /// Counts of its waiters by state: those for which `is_waiting` is true, the `Ready`, the `Aside`, and
    /// those for which `holds_up` is.
    pub(super) waiting: u32,
    pub(super) ready: u32,
    pub(super) aside: u32,
    pub(super) holding_up: u32,
    /// In the scheduler's `awaited`, while `holding_up` is not zero.
    pub(super) links: Links<Self>,
}

impl Linked for Task {
    #[inline]
    fn links(&mut self) -> &mut Links<Self> {
        &mut self.links
    }
}

impl Task {
    /// Whether it counts in `Stats::queued`.
    #[inline]
    pub(super) fn is_queued(&self) -> bool {
        self.waiting > 0 && !self.has_yielded
    }
}

/// What a task is to wait for, besides its waker.
#[derive(Clone, Copy)]
pub(crate) struct Sleep {
    /// `Duration::MAX` is never.
    pub(crate) alarm: Duration,
    /// A fleet has turned its job of this priority down, so it listens to the fleet.
    pub(crate) held_at: Option<Priority>,
}

impl Sleep {
    pub(crate) const FOR_EVER: Self = Self {
        alarm: Duration::MAX,
        held_at: None,
    };
}

impl Scheduler {
    /// The task is being polled. It must end in `close_task`.
    #[inline]
    pub(crate) fn open_task(&mut self, is_map: bool) -> TaskId {
        self.maps += u32::from(is_map);
        self.tasks.insert(Task {
            is_map,
            is_stream: false,
            waker: None,
            is_asleep: false,
            has_yielded: false,
            expected_at: self.now,
            backstop: Backstop::default(),
            decided: IdList::EMPTY,
            claim: None,
            waiting: 0,
            ready: 0,
            aside: 0,
            holding_up: 0,
            links: Links::NONE,
        })
    }

    /// For a task whose waiters have all been decided and collected, or have left.
    #[inline]
    pub(crate) fn close_task(&mut self, id: TaskId) {
        self.take_claim(id);
        self.lender.take_if(|lender| *lender == id);
        self.unhide(id);
        if let Some(leases) = &mut self.leases {
            leases.guests.remove(&id);
        }
        let task = self.tasks.remove(id);
        self.maps -= u32::from(task.is_map);
        self.wakers.discard(task.waker);
        if self.tasks.len() == 0 {
            (self.has_backstops, self.dearest, self.overdue_noticed_at) = (false, None, None);
        }
    }

    #[inline]
    pub(super) fn wake(&mut self, id: TaskId) {
        let task = &mut self.tasks[id];
        if core::mem::take(&mut task.is_asleep) {
            task.expected_at = task.expected_at.min(self.now);
            self.wakers.wake(task.waker.take());
        }
    }

    #[inline]
    pub(super) fn is_away(&self, id: TaskId) -> bool {
        let task = &self.tasks[id];
        task.has_yielded || task.expected_at < self.overdue_before
    }

    /// The task is being polled. This comes before anything else in a call, so that the call does not
    /// find its own caller overdue.
    #[inline]
    pub(super) fn note_poll(&mut self, id: TaskId) {
        self.set_yielded(id, false);
        let task = &mut self.tasks[id];
        (task.is_asleep, task.expected_at) = (false, self.now);
        if task.holding_up > 0 && self.awaited.last != Some(id) && task.is_map {
            // Or a busy map would stay first for ever, and hide those behind it from `pass_overdue`.
            self.awaited.remove(&mut self.tasks, id);
            self.awaited.insert(&mut self.tasks, id, None);
        }
    }

    #[inline]
    fn set_yielded(&mut self, id: TaskId, has_yielded: bool) {
        let task = &mut self.tasks[id];
        self.queued -= u32::from(task.is_queued());
        task.has_yielded = has_yielded;
        self.queued += u32::from(task.is_queued());
    }

    /// Returns waiters that were set aside to their lines, the earliest turn first, until one is ready.
    /// To return them all would cost a stream time for each of its keys at each item.
    #[inline]
    pub(super) fn recall(&mut self, task: TaskId, pool: &dyn PoolLimit) {
        while let Some(id) = self.first_aside(task) {
            self.line_up(id, pool);
            self.refresh(self.waiters[id].request.key, pool);
            if self.tasks[task].ready > 0 {
                return;
            }
        }
    }

    #[inline]
    pub(super) fn first_aside(&self, task: TaskId) -> Option<WaiterId> {
        if self.tasks[task].aside == 0 {
            return None;
        }
        let &(owner, .., id) = self.aside.range((task, 0, 0, WaiterId::FIRST)..).next()?;
        (owner == task).then_some(id)
    }

    /// A stream is about to yield. Its consumer may need the pool, so it holds up nobody until its next poll.
    pub(crate) fn step_aside(&mut self, task: TaskId, pool: &dyn PoolLimit) {
        self.set_yielded(task, true);
        (self.tasks[task].is_stream, self.tasks[task].is_asleep) = (true, false);
        self.take_turns_back(task, pool);
        self.lender = Some(task);
        self.loans.clear();
    }

    /// A map's poll begins. What its own jobs release from here on is granted with no wake-up.
    #[inline]
    pub(crate) fn resume(&mut self, task: TaskId, pool: &dyn PoolLimit) {
        self.note_poll(task);
        if self.lender.take_if(|lender| *lender == task).is_some() {
            self.call_in_loans(task, pool);
        }
        self.unhide(task);
        self.settle(pool);
        self.recall(task, pool);
    }

    /// Has `waker` woken at the task's next decision, or when it must set an earlier alarm. It follows
    /// a `poll` or a `has_decision` that found nothing, under the same lock.
    #[inline]
    pub(crate) fn park(&mut self, id: TaskId, waker: Waker) -> Sleep {
        self.arm_backstops();
        let mut alarm = self.timers.first_of(id).unwrap_or(Duration::MAX);
        if let Some(until) = self.guest_until(id) {
            alarm = alarm.min(until);
        }
        let task = &mut self.tasks[id];
        if self.has_backstops && task.waiting > 0 {
            if let Some(noticed_at) = self.overdue_noticed_at {
                task.backstop.restart(noticed_at.saturating_add(GRACE));
            }
            let next_due = self.timers.first().map(|(due, _)| due);
            alarm = alarm.min(task.backstop.next(self.now, next_due));
        }
        (task.is_asleep, task.expected_at) = (true, alarm);
        self.wakers.discard(task.waker.replace(waker));
        let held = self.hold.map(|hold| &self.waiters[hold.waiter]);
        let held_at = held
            .filter(|held| held.task == id)
            .map(|held| held.request.priority);
        Sleep { alarm, held_at }
    }

    /// Whether a map that is about to park should `look_at_key` for each of its heads. That takes long, so
    /// it waits for the backstop, and then for a stream that is away or a period with no start.
    pub(crate) fn may_be_held_up(&self, id: TaskId) -> bool {
        let backstop = &self.tasks[id].backstop;
        self.tasks.len() > 1
            && backstop.has_rung(self.now)
            && (self.lender.is_some() || backstop.is_doubling())
    }

    /// A map that has just started a job has not been waiting long.
    #[inline]
    pub(super) fn note_progress(&mut self, id: TaskId) {
        if self.has_backstops {
            self.tasks[id]
                .backstop
                .restart(self.now.saturating_add(GRACE));
        }
    }

    #[inline]
    pub(super) fn arm_backstops(&mut self) {
        if self.tasks.len() > 1
            && (self.maps > 0 || !self.timers.is_empty() || self.leases.is_some())
        {
            self.start_backstops();
        }
    }

    /// Wakes every task that sleeps with no backstop, the first time that they need one. They go on
    /// setting them until no task is left, so each is woken for this at most once.
    #[inline]
    pub(super) fn start_backstops(&mut self) {
        if !core::mem::replace(&mut self.has_backstops, true) {
            self.wake_waiting();
        }
    }

    pub(super) fn wake_waiting(&mut self) {
        for id in self.tasks.ids_where(|task| task.waiting > 0) {
            self.wake(id);
        }
    }

    /// For a task that others are waiting behind.
    #[inline]
    pub(super) fn notice_if_overdue(&mut self, id: TaskId) {
        if self.tasks[id].expected_at.saturating_add(GRACE) <= self.now {
            self.overdue_noticed_at.get_or_insert(self.now);
        }
    }

    /// Gives up on the tasks that were overdue when that was noticed, `GRACE` ago.
    #[inline]
    pub(super) fn pass_overdue(&mut self, pool: &dyn PoolLimit) {
        let now = self.now;
        if let Some(noticed_at) = self
            .overdue_noticed_at
            .take_if(|at| at.saturating_add(GRACE) <= now)
        {
            self.overdue_before = noticed_at;
            let mut next = self.awaited.first;
            while let Some(id) = next {
                next = self.tasks[id].links.next;
                if self.is_away(id) {
                    self.take_turns_back(id, pool);
                }
            }
        }
        self.notice_oldest_grant();
    }

    #[inline]
    pub(super) fn notice_oldest_grant(&mut self) {
        if let Some(oldest) = self.awaited.first {
            self.notice_if_overdue(oldest);
        }
    }
}
