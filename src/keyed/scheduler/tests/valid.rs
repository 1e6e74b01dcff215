//! The scheduler's invariants, which can be run.

use std::{collections::BTreeSet, vec::Vec};

use super::super::{
    Reserved, Scheduler, WaiterId,
    arena::IdList,
    waiter::{JobWaiter, WaiterState},
};

impl Scheduler {
    /// Every list, index and count agrees with the waiters.
    pub(super) fn assert_valid(&mut self) {
        let mut ids = self.waiters.ids_where(|_| true);
        ids.sort_by_key(|&id| self.waiters[id].arrival);
        let all = Vec::from_iter(ids.iter().map(|&id| (id, &self.waiters[id])));
        self.assert_keys_valid(&all);
        self.assert_tasks_valid(&all);

        let (mut reserved, mut aside) = (Reserved::default(), BTreeSet::new());
        for &(id, waiter) in &all {
            match waiter.state {
                WaiterState::Unlisted => panic!("a waiter is in no list"),
                WaiterState::Granted => reserved.add(&waiter.request),
                WaiterState::Aside => {
                    let end = waiter.turn.map_or(0, |turn| turn.end);
                    aside.insert((waiter.task, end, waiter.arrival, id));
                }
                _ => {}
            }
            assert!(waiter.due.is_none() || waiter.state.is_waiting());
        }
        assert_eq!(
            (reserved.jobs, reserved.costs),
            (self.reserved.jobs, self.reserved.costs)
        );
        assert!(aside == self.aside);
        assert_eq!(
            self.ready,
            count(&all, |waiter| waiter.state == WaiterState::Ready)
        );
        let dues = all
            .iter()
            .filter_map(|&(id, waiter)| Some((waiter.due?, id)));
        assert!(self.timers.first() == dues.min());
        self.assert_order_valid(ids);
    }

    fn assert_list(&self, list: &IdList<JobWaiter>, expected: impl Iterator<Item = WaiterId>) {
        let (mut next, mut last) = (list.first, None);
        for id in expected {
            assert!(next == Some(id));
            (next, last) = (self.waiters[id].links.next, Some(id));
        }
        assert!(next.is_none() && list.last == last);
    }

    fn assert_keys_valid(&self, all: &[(WaiterId, &JobWaiter)]) {
        for id in self.keys.ids_where(|_| true) {
            let key = &self.keys[id];
            let own = all.iter().filter(|(_, waiter)| waiter.request.key == id);
            let in_line = own.clone().filter(|(_, waiter)| waiter.state.is_in_line());
            for (priority, line) in key.lines.iter().enumerate() {
                let level = in_line
                    .clone()
                    .filter(|(_, waiter)| waiter.request.priority as usize == priority);
                self.assert_list(line, level.clone().map(|&(id, _)| id));
                assert!(
                    level
                        .skip(1)
                        .all(|(_, waiter)| waiter.state == WaiterState::InLine)
                );
            }
            assert_eq!(key.queued, count(in_line.clone(), |_| true));
            assert_eq!(
                0,
                count(in_line, |waiter| waiter.request.weight > key.heaviest)
            );
            let granted = count(own.clone(), |waiter| waiter.state == WaiterState::Granted);
            assert_eq!(key.limit.has_reservations(), granted > 0);
            let started = key.limit.stats(0, self.now).running as u32 - granted;
            assert_eq!(
                key.jobs,
                started + count(own, |waiter| waiter.state != WaiterState::Claim)
            );
        }
    }

    fn assert_tasks_valid(&self, all: &[(WaiterId, &JobWaiter)]) {
        let ids = self.tasks.ids_where(|_| true);
        for &id in &ids {
            let task = &self.tasks[id];
            let own = all.iter().filter(|(_, waiter)| waiter.task == id);
            let count = |is: fn(WaiterState) -> bool| count(own.clone(), |waiter| is(waiter.state));
            assert_eq!(task.waiting, count(WaiterState::is_waiting));
            assert_eq!(task.ready, count(|state| state == WaiterState::Ready));
            assert_eq!(
                task.holding_up,
                count(|state| matches!(state, WaiterState::Granted | WaiterState::Claim))
            );
            let claims = own
                .clone()
                .filter(|(_, waiter)| waiter.state == WaiterState::Claim);
            assert!(claims.map(|&(id, _)| id).eq(task.claim));
            let decided =
                core::iter::successors(task.decided.first, |&id| self.waiters[id].links.next);
            let is_decided =
                |state| matches!(state, WaiterState::Granted | WaiterState::Refused(_));
            assert!(
                decided
                    .clone()
                    .all(|own| self.waiters[own].task == id && is_decided(self.waiters[own].state))
            );
            assert_eq!(decided.clone().count() as u32, count(is_decided));
            self.assert_list(&task.decided, decided);
            assert_eq!(
                self.timers.first_of(id),
                own.filter_map(|(_, waiter)| waiter.due).min()
            );
        }
        let tasks = || ids.iter().map(|&id| &self.tasks[id]);
        assert_eq!(
            self.maps as usize,
            tasks().filter(|task| task.is_map).count()
        );
        assert_eq!(
            self.queued as usize,
            tasks().filter(|task| task.is_queued()).count()
        );
        let mut awaited = Vec::from_iter(self.awaited_tasks());
        awaited.sort();
        assert!(awaited == self.tasks.ids_where(|task| task.holding_up > 0));
    }

    pub(super) fn awaited_tasks(&self) -> impl Iterator<Item = super::super::TaskId> {
        core::iter::successors(self.awaited.first, |&id| self.tasks[id].links.next)
    }

    /// Empties the pool's line from its front, and fills it again.
    fn assert_order_valid(&mut self, mut ids: Vec<WaiterId>) {
        ids.retain(|&id| match self.waiters[id].state {
            WaiterState::Granted | WaiterState::Claim => self.tasks[self.waiters[id].task].is_map,
            state => state == WaiterState::Ready,
        });
        let mut left = ids.clone();
        while let Some(id) = self.order.first() {
            left.swap_remove(left.iter().position(|&other| other == id).unwrap());
            let JobWaiter {
                request,
                turn,
                arrival,
                ..
            } = self.waiters[id];
            self.order.remove(request.priority, turn.unwrap(), arrival);
        }
        assert!(left.is_empty() && self.order.is_empty());
        for id in ids {
            let JobWaiter {
                request,
                turn,
                arrival,
                ..
            } = self.waiters[id];
            self.order
                .insert(request.priority, turn.unwrap(), arrival, id);
        }
    }
}

fn count<'a>(
    waiters: impl IntoIterator<Item = &'a (WaiterId, &'a JobWaiter)>,
    is_counted: impl Fn(&JobWaiter) -> bool,
) -> u32 {
    waiters
        .into_iter()
        .filter(|(_, waiter)| is_counted(waiter))
        .count() as u32
}
