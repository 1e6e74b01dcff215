//! The part of a map's lanes that changes under the scheduler's lock. It moves inputs, and never drops
//! or calls one.

use core::{mem, time::Duration};
use std::{
    boxed::Box,
    collections::{BTreeMap, BTreeSet, VecDeque},
};

use super::{
    Input, Next, Situation,
    lane::{Lane, LaneId, LaneInput},
};
use crate::{
    keyed::{JobDecision, PoolLimit, Scheduler, TaskId, WaiterId},
    pool::PoolHandle,
};

pub(super) struct Heads<P: PoolHandle, T, L> {
    /// While the map has a lane or a claim.
    pub(super) task: Option<TaskId>,
    pub(super) lanes: BTreeMap<LaneId, Box<Lane<P, T, L>>>,
    /// Each lane's `since`, if the map has a queue timeout.
    pub(super) by_age: BTreeSet<(Duration, LaneId)>,
    pub(super) queue_timeout: Duration,
    pub(super) situation: Situation,
}

impl<P: PoolHandle, T, L> Heads<P, T, L> {
    /// The time on a clock that stands still while the stream is with its consumer.
    pub(super) fn now(&self, scheduler: &Scheduler) -> Duration {
        scheduler.now().saturating_sub(self.situation.absence)
    }

    /// When a wait that began at `since` times out, on the pool's clock.
    pub(super) fn deadline(&self, since: Duration) -> Duration {
        since
            .saturating_add(self.situation.absence)
            .saturating_add(self.queue_timeout)
    }

    /// Has a lane's new head wait in the scheduler. Its timeout and its time limit run from here.
    fn enqueue(
        &mut self,
        head: &mut LaneInput<P, T, L>,
        scheduler: &mut Scheduler,
        pool: &dyn PoolLimit,
    ) -> (WaiterId, Duration) {
        let request = head.options.request(head.next.role(), self.situation.epoch);
        let (request, since) = (
            request.expect("it has a key and known meters"),
            self.now(scheduler),
        );
        if let Next::Input(Input {
            history: Some(history),
            ..
        }) = &mut head.next
        {
            history.begin_at(since);
        }
        if self.queue_timeout != Duration::MAX {
            self.by_age.insert((since, (request.key, request.priority)));
        }
        let task = *self.task.get_or_insert_with(|| scheduler.open_task(true));
        let request = scheduler.open_way(request, head.options.way());
        (scheduler.enqueue(task, request, pool), since)
    }

    pub(super) fn push(
        &mut self,
        id: LaneId,
        mut head: LaneInput<P, T, L>,
        scheduler: &mut Scheduler,
        pool: &dyn PoolLimit,
    ) {
        if let Some(lane) = self.lanes.get_mut(&id) {
            return lane.push(head);
        }
        let (waiter, since) = self.enqueue(&mut head, scheduler, pool);
        let (retries, inputs) = (VecDeque::new(), VecDeque::new());
        self.lanes.insert(
            id,
            Box::new(Lane {
                head,
                waiter,
                since,
                retries,
                inputs,
            }),
        );
    }

    /// Takes out a head that the scheduler has done with, with its `since`, and has the next one wait.
    pub(super) fn advance(
        &mut self,
        id: LaneId,
        scheduler: &mut Scheduler,
        pool: &dyn PoolLimit,
    ) -> (LaneInput<P, T, L>, Duration) {
        let mut lane = self.lanes.remove(&id).expect("the key has a lane");
        let since = lane.since;
        self.by_age.remove(&(since, id));
        let Some(mut head) = lane.pop() else {
            return (lane.head, since);
        };
        (lane.waiter, lane.since) = self.enqueue(&mut head, scheduler, pool);
        let old = mem::replace(&mut lane.head, head);
        self.lanes.insert(id, lane);
        (old, since)
    }

    /// Takes out a head that is still waiting. It leaves last, so that the next one can have its turn.
    pub(super) fn remove(
        &mut self,
        id: LaneId,
        scheduler: &mut Scheduler,
        pool: &dyn PoolLimit,
    ) -> Next<T, L> {
        let waiter = self.lanes[&id].waiter;
        let (head, _) = self.advance(id, scheduler, pool);
        scheduler.leave(waiter, pool);
        head.next
    }

    /// The next decision. A job whose turn comes on its deadline starts.
    pub(super) fn poll(
        &mut self,
        scheduler: &mut Scheduler,
        pool: &dyn PoolLimit,
    ) -> Option<JobDecision> {
        let task = self.task?;
        scheduler.poll(task, pool).or_else(|| {
            let &(_, id) = self
                .by_age
                .first()
                .filter(|oldest| self.deadline(oldest.0) <= scheduler.now())?;
            scheduler.time_out(self.lanes[&id].waiter, pool);
            scheduler.poll(task, pool)
        })
    }

    /// For a map that is about to sleep. A head that lacks room, and whose task has since gone away, is set
    /// aside only when somebody looks at its key or junction.
    pub(super) fn has_decision(
        &self,
        task: TaskId,
        scheduler: &mut Scheduler,
        pool: &dyn PoolLimit,
    ) -> bool {
        if scheduler.may_be_held_up(task) && !scheduler.has_decision(task, pool) {
            for lane in self.lanes.values() {
                scheduler.look_at_key(task, lane.waiter, pool);
            }
        }
        scheduler.has_decision(task, pool)
    }

    /// The map has offered another input. Its claim has served if any head can use the turn.
    pub(super) fn settle_claim(&self, scheduler: &mut Scheduler) {
        if let Some(task) = self.task.filter(|&task| scheduler.has_ready(task)) {
            scheduler.drop_claim(task);
        }
    }

    /// A map with no lane left closes its task too.
    pub(super) fn drop_claim(&mut self, scheduler: &mut Scheduler) {
        if let Some(task) = self.task.take_if(|_| self.lanes.is_empty()) {
            scheduler.close_task(task);
        } else if let Some(task) = self.task {
            scheduler.drop_claim(task);
        }
    }

    pub(super) fn wants_input(&self, scheduler: &Scheduler, pool: &dyn PoolLimit) -> bool {
        self.task
            .is_none_or(|task| scheduler.lacks_heads(task, pool) || scheduler.has_claim(task))
    }
}
