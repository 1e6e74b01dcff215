//! The lines between the keys' and the pool's. A *junction* is a second key, or a set of upstreams.
//!
//! A head for which its key has room stands at the first junction on its way. The junction orders its
//! heads as the pool does. Only its first moves on, and only while the junction has room for it. One that
//! moves on still stands at each junction behind it, and falls back if it is overtaken there or the room goes.
//!
//! A change only marks a junction as *stale*, and `settle` then looks at each, nearest the keys first.
//!
//! A job takes its turn in every line at once, so a wait in one costs it no place in the next. A junction
//! shows one head of each task, so that a stream leaves it in one step.

use std::{boxed::Box, collections::BTreeMap, vec::Vec};

use super::{
    JobRequest, KeyId, PoolLimit, Scheduler, TaskId, WaiterId,
    keys::SetKind,
    lines::nanos,
    order::{Order, Scarce, Turn},
    waiter::{JobWaiter, WaiterState},
    way::{Stop, Usage, WayId},
};
use crate::queue::Priority;

pub(super) struct Junction {
    /// Everyone who stands here, by task, priority, the end of the turn and arrival.
    heads: BTreeMap<(TaskId, Priority, u128, u64), (WaiterId, Turn)>,
    /// Only each task's first is in `order`. So a stream with many keys here yields in one step.
    shown: BTreeMap<(TaskId, Priority), (WaiterId, Turn, u64)>,
    pub(super) order: Order,
    /// The first, if it has moved on.
    passed: Option<WaiterId>,
}

impl Junction {
    fn show(&mut self, task: TaskId, priority: Priority, is_shown: bool) {
        if let Some((_, turn, arrival)) = self.shown.remove(&(task, priority)) {
            self.order.remove(priority, turn, arrival);
        }
        let mut own = self
            .heads
            .range((task, priority, 0, 0)..=(task, priority, u128::MAX, u64::MAX));
        if let Some((&(.., arrival), &(id, turn))) = own.next().filter(|_| is_shown) {
            self.order.insert(priority, turn, arrival, id);
            self.shown.insert((task, priority), (id, turn, arrival));
        }
    }

    fn show_task(&mut self, task: TaskId, is_shown: bool) {
        for priority in Priority::URGENT_FIRST {
            self.show(task, priority, is_shown);
        }
    }

    pub(super) fn len(&self) -> u32 {
        self.heads.len() as u32
    }
}

impl Scheduler {
    /// Has `settle` look at the key's line, or at its junction. The `depth` is 0 for a key, 1 for a second key and
    /// 2 for upstreams, so that a head which moves on is seen at its next stop in the same `settle`.
    pub(super) fn touch(&mut self, id: KeyId) {
        let (depth, id) = match self.set_of(id).map(|set| &set.kind) {
            Some(SetKind::Keys) | None => (0, id),
            Some(SetKind::SecondKeys) => (1, id),
            Some(SetKind::Upstreams { members, .. }) => (2, members[0]),
        };
        if self.keys[id].queued > 0 || self.junctions.contains_key(&id) {
            self.stale.insert((depth, id));
        }
    }

    #[inline(always)]
    pub(super) fn touch_junctions(&mut self, request: &JobRequest) {
        for junction in self.junctions_of(request) {
            self.touch(junction);
        }
    }

    #[inline(always)]
    pub(super) fn settle(&mut self, pool: &dyn PoolLimit) {
        if !self.stale.is_empty() {
            self.settle_stale(pool);
        }
    }

    #[inline(never)]
    fn settle_stale(&mut self, pool: &dyn PoolLimit) {
        while let Some((depth, id)) = self.stale.pop_first() {
            match depth {
                0 => self.refresh_heads(id, pool),
                _ => self.refresh_junction(id, depth - 1, pool),
            }
        }
    }

    /// `at` is the junction's place among the stops of a way.
    fn refresh_junction(&mut self, id: KeyId, at: usize, pool: &dyn PoolLimit) {
        let first = self.first_present(id);
        let answer = first.map(|first| {
            let job = Usage::of(&self.waiters[first].request, &self.ways, pool);
            let answer = self.check_at(id, &job, 0);
            (
                first,
                answer.map_err(|denial| (denial, self.judge_at(id, &job))),
            )
        });
        let passes = answer.and_then(|(first, answer)| answer.ok().map(|()| first));
        let Some(junction) = self.junctions.get_mut(&id) else {
            return;
        };
        let passed = core::mem::replace(&mut junction.passed, passes);
        if let Some(passed) = passed.filter(|&passed| Some(passed) != passes) {
            self.fall_back(passed, at + 1);
        }
        match answer {
            Some((first, Ok(()))) if passed != passes => self.move_to(first, at + 1),
            Some((first, Err((_, Err(error))))) => {
                self.refuse(first, error, pool);
                self.touch(self.waiters[first].request.key);
            }
            Some((first, Err((denial, Ok(()))))) => {
                let due = self.due_at(id, denial);
                let task = self.waiters[first].task;
                self.set_due(first, due);
                // A stream may be away by then, so another task sets an alarm too.
                let mut others = self.junctions[&id].shown.iter();
                let other = others.find(|(own, _)| own.0 != task).map(|(_, own)| own.0);
                if let Some(other) = other.filter(|_| self.tasks[task].is_map) {
                    self.set_due(other, due);
                }
                self.notice_if_overdue(task);
            }
            _ => {}
        }
    }

    /// The junction's first, once the tasks that are away have been hidden.
    fn first_present(&mut self, id: KeyId) -> Option<WaiterId> {
        loop {
            let first = self.junctions.get(&id)?.order.first()?;
            let task = self.waiters[first].task;
            if !self.is_away(task) {
                return Some(first);
            }
            self.junctions.get_mut(&id)?.show_task(task, false);
            self.hidden.insert((task, id));
            // Its heads will not get as far as the pool's line, where their keys would set them aside.
            let followed = self.followed.range((task, WaiterId::FIRST)..);
            for (_, head) in Vec::from_iter(followed.take_while(|own| own.0 == task).copied()) {
                self.followed.remove(&(task, head));
                self.touch(self.waiters[head].request.key);
            }
        }
    }

    /// Undoes the hiding of a task that was away. The caller settles.
    #[inline(always)]
    pub(super) fn unhide(&mut self, task: TaskId) {
        if !self.hidden.is_empty() {
            self.show_again(task);
        }
    }

    fn show_again(&mut self, task: TaskId) {
        loop {
            let first = self.hidden.range((task, KeyId::FIRST)..).next();
            let Some(&(_, id)) = first.filter(|first| first.0 == task) else {
                return;
            };
            self.hidden.remove(&(task, id));
            if let Some(junction) = self.junctions.get_mut(&id) {
                junction.show_task(task, true);
                self.touch(id);
            }
        }
    }

    /// For a head that has a junction on its way, and for which its key has room.
    pub(super) fn approach(&mut self, id: WaiterId, way: WayId, pool: &dyn PoolLimit) {
        let waiter = &self.waiters[id];
        let (task, request) = (waiter.task, waiter.request);
        if waiter.links.next.is_some() {
            self.followed.insert((task, id));
        }
        if self.ways[way]
            .stops
            .iter()
            .flatten()
            .any(|stop| stop.is_there)
        {
            return self.touch_junctions(&request);
        }
        for at in 0..2 {
            self.take_turn_at(id, way, at, None, pool);
        }
        let turn = self.turn_of(id, pool);
        self.set_state_and_turn(id, WaiterState::InLine, Some(turn));
        self.move_to(id, 0);
    }

    /// Gives the waiter a turn at a stop, unless it has one. It begins at `start`, or else now.
    ///
    /// Its length is the job's cost if the junction has a meter or the pool's tokens are scarce, and else its weight.
    fn take_turn_at(
        &mut self,
        id: WaiterId,
        way: WayId,
        at: usize,
        start: Option<u128>,
        pool: &dyn PoolLimit,
    ) {
        let Some(stop) = self.ways[way].stops[at].filter(|stop| stop.turn.is_none()) else {
            return;
        };
        let request = self.waiters[id].request;
        let own = self.refill_time_at(stop.junction, &Usage::of(&request, &self.ways, pool));
        let of_pool = pool
            .refill_time(&request)
            .filter(|_| self.order.scarce() == Scarce::Tokens);
        let (scarce, amount) = match own.max(of_pool) {
            Some(time) => (
                Scarce::Tokens,
                self.keys[request.key].with_overrun(nanos(time)),
            ),
            None => (Scarce::Slots, request.weight.into()),
        };
        let junction = self.junctions.entry(stop.junction).or_insert_with(|| {
            Box::new(Junction {
                heads: BTreeMap::new(),
                shown: BTreeMap::new(),
                order: Order::new(self.order.shares),
                passed: None,
            })
        });
        junction.order.set_scarce(scarce);
        let start = start.unwrap_or(junction.order.virtual_time(request.priority));
        let share = self.keys[request.key].limit.per_key().share;
        let turn = Some(junction.order.turn(request.priority, start, amount, share));
        self.ways[way].stops[at] = Some(Stop { turn, ..stop });
    }

    /// By the first of the junction's limits that has a refill time.
    pub(super) fn refill_time_at(
        &self,
        junction: KeyId,
        job: &Usage<'_>,
    ) -> Option<core::time::Duration> {
        let mut members = self.members(&junction).iter();
        members.find_map(|&id| self.keys[id].limit.refill_time(job))
    }

    /// As `pass_turn_on` does in the pool's line.
    pub(super) fn pass_junction_turns_on(
        &mut self,
        id: WaiterId,
        next: WaiterId,
        pool: &dyn PoolLimit,
    ) {
        let way_of = |id: WaiterId| self.waiters[id].request.way;
        let Some((from, to)) = way_of(id).zip(way_of(next)) else {
            return;
        };
        for at in 0..2 {
            let stops = self.ways[from].stops[at].zip(self.ways[to].stops[at]);
            let same = stops.filter(|(from, to)| from.junction == to.junction);
            if let Some(turn) = same.and_then(|(from, _)| from.turn) {
                self.take_turn_at(next, to, at, Some(turn.start()), pool);
            }
        }
    }

    /// Has the waiter stand at its first stop from `from` on, or else in the pool's line.
    fn move_to(&mut self, id: WaiterId, from: usize) {
        self.set_due(id, None);
        let way = self.waiters[id].request.way.expect("it has a junction");
        match (from..2).find(|&at| self.ways[way].stops[at].is_some()) {
            Some(at) => self.set_standing(id, way, at, true),
            None => self.set_state(id, WaiterState::Ready),
        }
    }

    /// Takes the waiter out of the lines of its stops from `from` on.
    pub(super) fn leave_junctions(&mut self, id: WaiterId, way: WayId, from: usize) {
        (from..2).for_each(|at| self.set_standing(id, way, at, false));
        if from == 0 {
            self.followed.remove(&(self.waiters[id].task, id));
        }
    }

    fn set_standing(&mut self, id: WaiterId, way: WayId, at: usize, is_there: bool) {
        let stop = self.ways[way].stops[at].as_mut();
        let Some(stop) = stop.filter(|stop| stop.is_there != is_there) else {
            return;
        };
        stop.is_there = is_there;
        let (key, turn) = (stop.junction, stop.turn.expect("it has approached"));
        let JobWaiter {
            task,
            arrival,
            request,
            ..
        } = self.waiters[id];
        let junction = self.junctions.get_mut(&key).expect("it has a turn there");
        let place = (task, request.priority, turn.end, arrival);
        match is_there {
            true => junction.heads.insert(place, (id, turn)),
            false => junction.heads.remove(&place),
        };
        junction.passed.take_if(|passed| *passed == id);
        junction.show(task, request.priority, !self.hidden.contains(&(task, key)));
        self.touch(key);
    }

    /// Calls `change` with the order of each junction on the job's way, and the job's turn there.
    #[inline(always)]
    pub(super) fn change_orders(
        &mut self,
        request: &JobRequest,
        change: impl Fn(&mut Order, Turn),
    ) {
        let Some(way) = request.way else { return };
        for stop in self.ways[way].stops.iter().flatten() {
            let junction = self.junctions.get_mut(&stop.junction);
            if let Some((junction, turn)) = junction.zip(stop.turn) {
                change(&mut junction.order, turn);
            }
        }
    }
}
