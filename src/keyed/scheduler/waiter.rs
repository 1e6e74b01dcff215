//! A job that has not started, and the one function that moves it from list to list.

use core::time::Duration;

use super::{
    JobRequest, Scheduler, TaskId,
    arena::{Id, Linked, Links},
    order::Turn,
};
use crate::pool::PoolError;

pub(crate) type WaiterId = Id<JobWaiter>;

/// How many waiters one that returns to its line lets stay ahead of it, for having come earlier. It
/// bounds the search for its place.
const MOST_RETURNED: usize = 128;

/// | state | in its key's line | in the pool's line | holds slots and tokens |
/// |---|---|---|---|
/// | `InLine` | yes | | |
/// | `Ready` | yes, as a head | yes | |
/// | `Aside` | | | |
/// | `Granted` | | if it is a map's, as a claim | yes |
/// | `Refused` | | | |
/// | `Claim` | | yes | |
#[derive(Clone, Copy, PartialEq)]
pub(super) enum WaiterState {
    /// In no list: it is being made or removed.
    Unlisted,
    /// It is behind others, or its key or a junction has no room for it.
    InLine,
    /// It lacks only the pool's room.
    Ready,
    /// Its turn came while its task was away.
    Aside,
    Granted,
    Refused(PoolError),
    /// A map's job that has started or been refused. It keeps a turn for the input that the map has yet to ask for.
    Claim,
}

impl WaiterState {
    #[inline]
    pub(super) fn is_in_line(self) -> bool {
        matches!(self, Self::InLine | Self::Ready)
    }

    #[inline]
    pub(super) fn is_waiting(self) -> bool {
        matches!(self, Self::InLine | Self::Ready | Self::Aside)
    }

    /// Whether it is in its task's `decided`.
    #[inline]
    fn is_decided(self) -> bool {
        matches!(self, Self::Granted | Self::Refused(_))
    }

    /// Whether others may be waiting for its task's next poll.
    #[inline]
    fn holds_up(self) -> bool {
        matches!(self, Self::Granted | Self::Claim)
    }
}

pub(crate) struct JobWaiter {
    pub(super) request: JobRequest,
    pub(super) task: TaskId,
    pub(super) state: WaiterState,
    /// In its key's line, or in its task's `decided`.
    pub(super) links: Links<Self>,
    /// Rises from one waiter to the next.
    pub(super) arrival: u64,
    /// From when it is first `Ready`, so that it keeps its place if its key fills up meanwhile. It
    /// changes only in `set_state_and_turn`.
    pub(super) turn: Option<Turn>,
    /// When the tokens or the delay that hold it back are due. It changes only in `set_due`.
    pub(super) due: Option<Duration>,
    /// How long after that the scheduler was next called, in nanoseconds.
    pub(super) lateness: u32,
}

impl Linked for JobWaiter {
    #[inline]
    fn links(&mut self) -> &mut Links<Self> {
        &mut self.links
    }
}

impl Scheduler {
    /// The caller gives it a state next.
    #[inline]
    pub(super) fn new_waiter(&mut self, task: TaskId, request: JobRequest) -> WaiterId {
        let arrival = self.next_serial();
        self.waiters.insert(JobWaiter {
            request,
            task,
            state: WaiterState::Unlisted,
            links: Links::NONE,
            arrival,
            turn: None,
            due: None,
            lateness: 0,
        })
    }

    /// For one that holds nothing.
    #[inline]
    pub(super) fn remove_waiter(&mut self, id: WaiterId) {
        self.set_state(id, WaiterState::Unlisted);
        self.clear_timers(id);
        self.waiters.remove(id);
    }

    #[inline(always)]
    pub(super) fn set_state(&mut self, id: WaiterId, state: WaiterState) {
        self.set_state_and_turn(id, state, self.waiters[id].turn);
    }

    /// Brings every list and count into line with the table at [`WaiterState`].
    #[inline(always)]
    pub(super) fn set_state_and_turn(
        &mut self,
        id: WaiterId,
        new: WaiterState,
        turn: Option<Turn>,
    ) {
        let waiter = &mut self.waiters[id];
        let old = core::mem::replace(&mut waiter.state, new);
        let old_turn = core::mem::replace(&mut waiter.turn, turn);
        let way = waiter.request.way;
        let (task_id, key, priority, arrival) = (
            waiter.task,
            waiter.request.key,
            waiter.request.priority,
            waiter.arrival,
        );

        let task = &mut self.tasks[task_id];
        let is_in_order = |state: WaiterState| {
            matches!(state, WaiterState::Ready) || state.holds_up() && task.is_map
        };
        if let Some(turn) = old_turn.filter(|_| is_in_order(old)) {
            self.order.remove(priority, turn, arrival);
        }
        if let Some(turn) = turn.filter(|_| is_in_order(new)) {
            self.order.insert(priority, turn, arrival, id);
        }

        let aside = |turn: Option<Turn>| (task_id, turn.map_or(0, |turn| turn.end), arrival, id);
        if matches!(old, WaiterState::Aside) {
            self.aside.remove(&aside(old_turn));
        }
        if matches!(new, WaiterState::Aside) {
            self.aside.insert(aside(turn));
        }

        if matches!(old, WaiterState::Granted) && !self.loans.is_empty() {
            self.loans.retain(|&loan| loan != id);
        }

        let count = |count: &mut u32, is: fn(WaiterState) -> bool| {
            *count = *count + u32::from(is(new)) - u32::from(is(old));
        };
        let (was_queued, was_awaited) = (task.is_queued(), task.holding_up > 0);
        count(&mut task.waiting, WaiterState::is_waiting);
        count(&mut task.holding_up, WaiterState::holds_up);
        count(&mut task.ready, |state| matches!(state, WaiterState::Ready));
        count(&mut task.aside, |state| matches!(state, WaiterState::Aside));
        count(&mut self.ready, |state| matches!(state, WaiterState::Ready));
        self.queued = self.queued + u32::from(task.is_queued()) - u32::from(was_queued);
        let is_awaited = task.holding_up > 0;

        // These two lists share the waiter's links, so it leaves one before it joins the other.
        if old.is_decided() && !new.is_decided() {
            task.decided.remove(&mut self.waiters, id);
        }
        if old.is_in_line() && !new.is_in_line() {
            let key = &mut self.keys[key];
            key.lines[priority as usize].remove(&mut self.waiters, id);
            key.queued -= 1;
        }
        if new.is_decided() && !old.is_decided() {
            task.decided.insert(&mut self.waiters, id, None);
        }
        if new.is_in_line() && !old.is_in_line() {
            self.enter_line(id);
        }

        if let Some(way) = way.filter(|_| old.is_in_line() && !new.is_in_line()) {
            self.leave_junctions(id, way, 0);
        }

        match (was_awaited, is_awaited) {
            (false, true) => self.awaited.insert(&mut self.tasks, task_id, None),
            (true, false) => self.awaited.remove(&mut self.tasks, task_id),
            _ => {}
        }
    }

    /// A line is in the order of arrival, so a waiter that returns to it goes to the front.
    #[inline]
    fn enter_line(&mut self, id: WaiterId) {
        let JobWaiter {
            request, arrival, ..
        } = self.waiters[id];
        let key = &mut self.keys[request.key];
        let line = &mut key.lines[request.priority as usize];
        let came_earlier = |other: WaiterId| self.waiters[other].arrival < arrival;
        let next = match line.last.is_none_or(came_earlier) {
            true => None,
            false => core::iter::successors(line.first, |&other| self.waiters[other].links.next)
                .enumerate()
                .find(|&(passed, other)| passed == MOST_RETURNED || !came_earlier(other))
                .map(|(_, other)| other),
        };
        // Only a head moves on.
        let displaced = next.filter(|&next| line.first == Some(next));
        line.insert(&mut self.waiters, id, next);
        key.queued += 1;
        key.heaviest = key.heaviest.max(request.weight);
        if let Some(displaced) = displaced {
            self.fall_back(displaced, 0);
        }
    }
}
