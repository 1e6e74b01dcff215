//! When to look again.
//!
//! The scheduler has no timer of its own. A head that waits for tokens or a delay has a *due* time,
//! and its task sets an alarm for that. Whoever calls next, for any reason, serves all that are due.

use core::time::Duration;
use std::collections::BTreeSet;

use super::{KeyId, PoolLimit, Scheduler, TaskId, WaiterId};
use crate::{clock::GRACE, pool::Denial};

/// Every waiter's `due`, in two orders.
#[derive(Default)]
pub(super) struct Timers {
    by_time: BTreeSet<(Duration, WaiterId)>,
    by_task: BTreeSet<(TaskId, Duration, WaiterId)>,
}

impl Timers {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.by_time.is_empty()
    }

    #[inline]
    pub(super) fn first(&self) -> Option<(Duration, WaiterId)> {
        self.by_time.first().copied()
    }

    #[inline]
    pub(super) fn first_of(&self, task: TaskId) -> Option<Duration> {
        if self.is_empty() {
            return None;
        }
        let &(owner, due, _) = self
            .by_task
            .range((task, Duration::ZERO, WaiterId::FIRST)..)
            .next()?;
        (owner == task).then_some(due)
    }
}

impl Scheduler {
    /// When a head that is denied is to be looked at again. `None` if only a release or steering can help.
    ///
    /// Tokens that are reserved come back if their job is never polled, so it looks for that too.
    #[inline]
    pub(super) fn due(&self, denial: Denial, has_reservations: bool) -> Option<Duration> {
        match denial {
            Denial::OutOfTokens { .. } if has_reservations => {
                Some(denial.due(self.now).min(self.now.saturating_add(GRACE)))
            }
            Denial::OutOfTokens { .. } | Denial::Paused { .. } => Some(denial.due(self.now)),
            Denial::Full | Denial::KeyFull | Denial::Refused(_) => None,
        }
    }

    /// `due`, for a denial by this key. Its settings may expire first.
    #[inline]
    pub(super) fn due_by(
        &self,
        key: KeyId,
        denial: Denial,
        has_reservations: bool,
    ) -> Option<Duration> {
        let due = self.due(denial, has_reservations);
        due.into_iter()
            .chain(self.expiry_of.get(&key).copied())
            .min()
    }

    /// The same for a junction.
    pub(super) fn due_at(&self, junction: KeyId, denial: Denial) -> Option<Duration> {
        let mut members = self.members(&junction).iter();
        self.due_by(
            junction,
            denial,
            members.any(|&id| self.keys[id].limit.has_reservations()),
        )
    }

    /// Wakes the waiter's task if it has to set an earlier alarm.
    #[inline]
    pub(super) fn set_due(&mut self, id: WaiterId, due: Option<Duration>) {
        if self.waiters[id].due != due {
            self.change_due(id, due);
        }
    }

    fn change_due(&mut self, id: WaiterId, due: Option<Duration>) {
        let waiter = &mut self.waiters[id];
        let task = waiter.task;
        if let Some(old) = core::mem::replace(&mut waiter.due, due) {
            if let Some(lateness) = self.now.checked_sub(old) {
                waiter.lateness = u32::try_from(lateness.as_nanos()).unwrap_or(u32::MAX);
            }
            self.timers.by_time.remove(&(old, id));
            self.timers.by_task.remove(&(task, old, id));
        }
        if let Some(due) = due {
            waiter.lateness = 0;
            self.timers.by_time.insert((due, id));
            self.timers.by_task.insert((task, due, id));
            if due < self.tasks[task].expected_at {
                self.wake(task);
            }
        }
    }

    /// For a waiter that is to wait no more.
    #[inline]
    pub(super) fn clear_timers(&mut self, id: WaiterId) {
        self.set_due(id, None);
        self.hold.take_if(|hold| hold.waiter == id);
    }

    /// Puts every head that is due in the pool's line, before any of them is granted.
    #[inline]
    pub(super) fn serve_timers(&mut self, pool: &dyn PoolLimit) {
        if self.timers.is_empty() {
            return;
        }
        let now = self.now;
        let is_due = |&(due, _): &(Duration, _)| due <= now && due != Duration::MAX;
        while let Some((_, id)) = self.timers.first().filter(is_due) {
            self.change_due(id, None);
            self.refresh(self.waiters[id].request.key, pool);
        }
    }
}
