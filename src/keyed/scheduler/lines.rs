//! The keys' lines: which heads have room at their key, and so move on towards the pool's line.

use core::time::Duration;

use super::{
    JobRequest, KeyId, PoolLimit, Scheduler, WaiterId,
    order::{Scarce, Turn},
    waiter::{JobWaiter, WaiterState},
    way::Usage,
};
use crate::pool::{Denial, PoolError};

impl Scheduler {
    /// Follows every change to a key's limit or to the heads of its lines.
    #[inline(always)]
    pub(super) fn refresh(&mut self, key: KeyId, pool: &dyn PoolLimit) {
        if self.keys[key].queued > 0 {
            self.refresh_heads(key, pool);
        }
        self.settle(pool);
    }

    /// The heads are taken in the order in which the key would serve their priorities. Each moves on
    /// if it fits beside those before it, so that light jobs cannot starve a heavy one.
    pub(super) fn refresh_heads(&mut self, id: KeyId, pool: &dyn PoolLimit) {
        let has_reservations = self.keys[id].limit.has_reservations();
        // A bit for each priority. The heads that are `ahead` hold their room until the rest have been seen.
        let (mut is_seen, mut ahead, mut is_blocked) = (0u8, 0u8, false);
        loop {
            let key = &self.keys[id];
            let has_head = |at: usize| u8::from(key.lines[at].first.is_some()) << at;
            let unseen = (has_head(0) | has_head(1) | has_head(2)) & !is_seen;
            let next = key
                .debts()
                .next(|priority| unseen >> priority as u8 & 1 != 0);
            let Some(head) = next.and_then(|priority| key.lines[priority as usize].first) else {
                break;
            };
            let JobWaiter { task, request, .. } = self.waiters[head];
            if self.is_away(task) {
                self.set_state(head, WaiterState::Aside);
                continue;
            }
            let (job, own) = (
                Usage::of(&request, &self.ways, pool),
                1 << request.priority as u8,
            );
            let answer = match is_blocked {
                true => Err(Denial::KeyFull),
                false => (key.limit.check(&job, 0, self.now))
                    .and_then(|()| self.check_lease(&request, pool)),
            };
            match answer.map_err(|denial| (denial, key.limit.judge(&job))) {
                Ok(()) => {
                    if unseen != own {
                        self.keys[id].limit.reserve(&job);
                        ahead |= own;
                    }
                    self.move_on(head, pool);
                }
                Err((_, Err(error)) | (Denial::Refused(error), _)) => {
                    self.refuse(head, error, pool);
                    continue;
                }
                Err((denial, Ok(()))) => {
                    is_blocked = true;
                    self.wait_for_key(head, self.due_by(id, denial, has_reservations));
                }
            }
            is_seen |= own;
            if unseen == own {
                break;
            }
        }
        for at in (0..3).filter(|at| ahead >> at & 1 != 0) {
            let head = self.keys[id].lines[at].first.expect("it has moved on");
            let job = Usage::of(&self.waiters[head].request, &self.ways, pool);
            self.keys[id].limit.cancel(&job);
        }
    }

    #[inline]
    fn wait_for_key(&mut self, head: WaiterId, due: Option<Duration>) {
        self.fall_back(head, 0);
        self.set_due(head, due);
        let (task, next) = (self.waiters[head].task, self.waiters[head].links.next);
        // A stream may be away by then, so whoever is behind it sets an alarm too.
        if let Some(next) = next.filter(|_| self.tasks[task].is_map) {
            self.set_due(next, due);
        }
        self.notice_if_overdue(task);
    }

    #[inline]
    fn move_on(&mut self, id: WaiterId, pool: &dyn PoolLimit) {
        let waiter = &self.waiters[id];
        let has_junction = |&way: &_| self.ways[way].stops.iter().any(Option::is_some);
        if let Some(way) = waiter.request.way.filter(has_junction) {
            // A junction notices only its first. This head may wait further back, and hold up its key's line.
            self.notice_if_overdue(waiter.task);
            self.approach(id, way, pool);
        } else if !matches!(waiter.state, WaiterState::Ready) {
            let turn = self.turn_of(id, pool);
            self.set_state_and_turn(id, WaiterState::Ready, Some(turn));
            self.set_due(id, None);
        }
    }

    /// The waiter's turn in the pool's line: the one that it has, or its map's claim, or a new one.
    #[inline]
    pub(super) fn turn_of(&mut self, id: WaiterId, pool: &dyn PoolLimit) -> Turn {
        let waiter = &self.waiters[id];
        let (task, priority) = (waiter.task, waiter.request.priority);
        waiter.turn.unwrap_or_else(|| {
            // Each priority has a virtual time of its own.
            let claim = self.tasks[task]
                .claim
                .map(|claim| self.waiters[claim].request.priority);
            let claimed = self.take_claim(task).filter(|_| claim == Some(priority));
            let start = claimed.map_or(self.order.virtual_time(priority), Turn::start);
            self.turn_from(start, id, pool)
        })
    }

    #[inline]
    fn turn_from(&mut self, start: u128, id: WaiterId, pool: &dyn PoolLimit) -> Turn {
        let request = &self.waiters[id].request;
        let amount = match self.order.scarce() {
            Scarce::Slots => request.weight.into(),
            Scarce::Tokens => {
                self.keys[request.key].with_overrun(pool.refill_time(request).map_or(0, nanos))
            }
        };
        let share = self.keys[request.key].limit.per_key().share;
        self.order.turn(request.priority, start, amount, share)
    }

    /// Takes a head out of its junctions' lines from `stop` on, and out of the pool's. Its map may then
    /// have to look further.
    #[inline(always)]
    pub(super) fn fall_back(&mut self, id: WaiterId, stop: usize) {
        if let Some(way) = self.waiters[id].request.way {
            self.leave_junctions(id, way, stop);
        }
        let waiter = &self.waiters[id];
        if matches!(waiter.state, WaiterState::Ready) {
            let task = waiter.task;
            self.set_state(id, WaiterState::InLine);
            if self.tasks[task].is_map && self.tasks[task].ready == 0 {
                self.wake(task);
            }
        }
    }

    /// A head that leaves without a start hands its turn to the next in its line. Otherwise a key whose
    /// jobs time out faster than its turn comes round would never be served.
    pub(super) fn pass_turn_on(&mut self, id: WaiterId, pool: &dyn PoolLimit) {
        let waiter = &self.waiters[id];
        let next = waiter.links.next.filter(|_| waiter.state.is_in_line());
        if let Some((turn, next)) = waiter.turn.zip(next) {
            self.pass_junction_turns_on(id, next, pool);
            let own = self.waiters[next].turn;
            let turn = own.unwrap_or_else(|| self.turn_from(turn.start(), next, pool));
            self.set_state_and_turn(next, WaiterState::InLine, Some(turn));
        }
    }

    /// Gives the key's heads turns of the length that its new share calls for.
    pub(super) fn apply_share(&mut self, key: KeyId, pool: &dyn PoolLimit) {
        for head in self.keys[key]
            .lines
            .each_ref()
            .map(|line| line.first)
            .into_iter()
            .flatten()
        {
            let JobWaiter { state, turn, .. } = self.waiters[head];
            let turn = turn.map(|turn| self.turn_from(turn.start(), head, pool));
            self.set_state_and_turn(head, state, turn);
        }
    }

    /// Refuses the jobs in the key's lines that are heavier than its limit. One that has become too
    /// costly is refused when it is a head, so that steering need not look at them all.
    pub(super) fn refuse_too_heavy(&mut self, id: KeyId, pool: &dyn PoolLimit) {
        let key = &mut self.keys[id];
        if key.heaviest as usize <= key.limit.per_key().max_weight() {
            return;
        }
        key.heaviest = 0;
        for mut next in key.lines.each_ref().map(|line| line.first) {
            while let Some(waiter) = next {
                next = self.waiters[waiter].links.next;
                let request = self.waiters[waiter].request;
                match self.keys[id]
                    .limit
                    .judge(&Usage::of(&request, &self.ways, pool))
                {
                    Ok(()) => self.keys[id].heaviest = self.keys[id].heaviest.max(request.weight),
                    Err(error) => self.refuse(waiter, error, pool),
                }
            }
        }
    }

    /// `judge` without the pool, for a job that has just asked.
    #[inline]
    pub(crate) fn judge_by_keys(
        &self,
        request: &JobRequest,
        pool: &dyn PoolLimit,
    ) -> Result<(), PoolError> {
        self.check_meters(request)?;
        self.judge_by_limits(request, pool)
    }

    /// Why the job could never start, if that is so.
    #[inline]
    pub(super) fn judge(
        &self,
        request: &JobRequest,
        pool: &dyn PoolLimit,
    ) -> Result<(), PoolError> {
        pool.judge(request)?;
        self.judge_by_limits(request, pool)
    }

    #[inline]
    fn judge_by_limits(&self, request: &JobRequest, pool: &dyn PoolLimit) -> Result<(), PoolError> {
        let job = Usage::of(request, &self.ways, pool);
        self.keys[request.key].limit.judge(&job)?;
        self.junctions_of(request)
            .try_for_each(|id| self.judge_at(id, &job))
    }

    /// For a waiter that holds nothing. A map keeps its turn for the next input. The caller refreshes the key.
    pub(super) fn refuse(&mut self, id: WaiterId, error: PoolError, pool: &dyn PoolLimit) {
        let JobWaiter {
            task,
            state,
            request,
            turn,
            ..
        } = self.waiters[id];
        self.pass_turn_on(id, pool);
        self.set_state(id, WaiterState::Refused(error));
        self.clear_timers(id);
        let has_waited = state.is_in_line() || turn.is_some();
        if has_waited && self.tasks[task].is_map && !self.has_claim(task) && !self.is_away(task) {
            let now = self.order.virtual_time(request.priority);
            let turn = turn.unwrap_or_else(|| self.turn_from(now, id, pool));
            let claim = self.new_waiter(
                task,
                JobRequest {
                    way: None,
                    ..request
                },
            );
            self.set_state_and_turn(claim, WaiterState::Claim, Some(turn));
            self.tasks[task].claim = Some(claim);
        }
        self.wake(task);
    }

    /// Puts a waiter that holds nothing in its key's line, or back there, unless it could never start.
    /// The caller refreshes its key.
    #[inline]
    pub(super) fn line_up(&mut self, id: WaiterId, pool: &dyn PoolLimit) {
        let request = self.waiters[id].request;
        match self.judge(&request, pool) {
            Ok(()) => {
                self.note_request(&request);
                self.set_state(id, WaiterState::InLine);
            }
            Err(error) => self.refuse(id, error, pool),
        }
    }

    /// A lone job needs a place in the queue. A key may hold its share of the places that are left, and
    /// only a key that holds none may take the last. So a loud key leaves room for any number of quiet ones.
    #[inline]
    pub(super) fn has_place(&self, request: &JobRequest, pool: &dyn PoolLimit) -> bool {
        let key = request.key;
        let second = request
            .way
            .and_then(|way| Some(self.ways[way].stops[0]?.junction));
        // `open_way` has counted this job at its second key already, hence `<=`.
        let has_place =
            |id| self.waiting_for(id) as usize <= self.keys[id].limit.per_key().max_queued;
        let left = pool.places().saturating_sub(self.queued.into());
        let (per_key, queued) = (self.keys[key].limit.per_key(), self.keys[key].queued);
        (queued as usize) < per_key.max_queued
            && second.is_none_or(has_place)
            && match queued == 0 || key == KeyId::UNKEYED {
                true => left > 0,
                false => left > 1 && u64::from(queued) < left.saturating_mul(per_key.share.into()),
            }
    }

    /// About how many jobs wait for the pool alone, as a job of `key` finds them: the ready heads, and
    /// those behind its own for whom it has slots.
    #[inline]
    pub(super) fn backlog(&self, key: KeyId) -> u32 {
        let key = &self.keys[key];
        let with_room = (key.queued as usize).min(key.limit.free_slots()) as u32;
        self.ready.saturating_add(with_room.saturating_sub(1))
    }
}

pub(super) fn nanos(time: Duration) -> i64 {
    i64::try_from(time.as_nanos()).unwrap_or(i64::MAX)
}
