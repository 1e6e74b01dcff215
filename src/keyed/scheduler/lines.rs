//! The keys' lines: which heads have room at their key, and so stand in the pool's line.

use core::time::Duration;

use super::{
    KeyId, PoolLimit, Request, Scheduler, WaiterId,
    limit::Ahead,
    order::{Scarce, Turn},
    waiter::{State, Waiter},
};
use crate::pool::{Denial, PoolError};

impl Scheduler {
    /// Follows every change to a key's limit or to the heads of its lines.
    #[inline]
    pub(super) fn refresh(&mut self, key: KeyId, pool: &dyn PoolLimit) {
        if self.keys[key].queued > 0 {
            self.refresh_heads(key, pool);
        }
    }

    /// The heads are taken in the order in which the key would serve their priorities. Each is ready
    /// if it fits beside those before it, so that light jobs cannot starve a heavy one.
    fn refresh_heads(&mut self, id: KeyId, pool: &dyn PoolLimit) {
        let (mut is_seen, mut ahead) = (0u8, Some(Ahead::default()));
        loop {
            let key = &self.keys[id];
            let has_head = |at: usize| u8::from(key.lines[at].first.is_some()) << at;
            let unseen = (has_head(0) | has_head(1) | has_head(2)) & !is_seen;
            if unseen == 0 {
                return;
            }
            let next = key.debts.next(|priority| unseen >> priority as u8 & 1 != 0);
            let Some(head) = next.and_then(|priority| key.lines[priority as usize].first) else {
                return;
            };
            let waiter = &self.waiters[head];
            let (
                task,
                Request {
                    priority, weight, ..
                },
            ) = (waiter.task, waiter.request);
            if self.is_away(task) {
                self.set_state(head, State::Aside);
                continue;
            }
            is_seen |= 1 << priority as u8;
            let answer = ahead.map_or(Err(Denial::KeyFull), |ahead| {
                key.limit.check(weight, ahead, self.now)
            });
            let has_reservations = key.limit.has_reservations();
            match answer {
                Ok(()) => self.make_ready(head, pool),
                Err(denial) => {
                    self.hold_back(head);
                    let due = self.due(denial, has_reservations);
                    self.set_due(head, due);
                    // A stream may be away by then, so whoever is behind it sets an alarm too.
                    if let Some(next) = self.waiters[head]
                        .links
                        .next
                        .filter(|_| self.tasks[task].is_map)
                    {
                        self.set_due(next, due);
                    }
                    self.notice_if_overdue(task);
                }
            }
            ahead = ahead.filter(|_| answer.is_ok()).map(|ahead| Ahead {
                jobs: ahead.jobs + 1,
                weight: ahead.weight + u64::from(weight),
            });
        }
    }

    #[inline]
    fn make_ready(&mut self, id: WaiterId, pool: &dyn PoolLimit) {
        let waiter = &self.waiters[id];
        if matches!(waiter.state, State::Ready) {
            return;
        }
        let (task, priority) = (waiter.task, waiter.request.priority);
        let turn = waiter.turn.unwrap_or_else(|| {
            let claimed = self.take_claim(task).map(Turn::start);
            self.turn_from(
                claimed.unwrap_or(self.order.virtual_time(priority)),
                id,
                pool,
            )
        });
        self.set_state_and_turn(id, State::Ready, Some(turn));
        self.set_due(id, None);
    }

    #[inline]
    fn turn_from(&mut self, start: u128, id: WaiterId, pool: &dyn PoolLimit) -> Turn {
        let request = &self.waiters[id].request;
        let amount = match self.order.scarce() {
            Scarce::Slots => request.weight.into(),
            Scarce::Tokens => {
                let overrun = &mut self.keys[request.key].overrun;
                let amount = refill_nanos(request, pool).saturating_add(*overrun);
                *overrun = amount.min(0);
                amount.max(0).unsigned_abs()
            }
        };
        let share = self.keys[request.key].limit.per_key().share;
        self.order.turn(request.priority, start, amount, share)
    }

    /// A job had its turn for the `estimate`, and has reported what it `spent`. Its key's next turn
    /// makes up the difference, or a low estimate would win the quota.
    pub(crate) fn note_true_cost(
        &mut self,
        estimate: &Request,
        spent: &Request,
        pool: &dyn PoolLimit,
    ) {
        if self.order.scarce() == Scarce::Tokens {
            let overrun = &mut self.keys[spent.key].overrun;
            *overrun =
                overrun.saturating_add(refill_nanos(spent, pool) - refill_nanos(estimate, pool));
        }
    }

    /// Takes a head out of the pool's line, if it is there. Its map may then have to look further.
    #[inline(always)]
    pub(super) fn hold_back(&mut self, id: WaiterId) {
        let waiter = &self.waiters[id];
        if matches!(waiter.state, State::Ready) {
            let task = waiter.task;
            self.set_state(id, State::InLine);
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
            let own = self.waiters[next].turn;
            let turn = own.unwrap_or_else(|| self.turn_from(turn.start(), next, pool));
            self.set_state_and_turn(next, State::InLine, Some(turn));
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
            let Waiter { state, turn, .. } = self.waiters[head];
            let turn = turn.map(|turn| self.turn_from(turn.start(), head, pool));
            self.set_state_and_turn(head, state, turn);
        }
    }

    /// Refuses the jobs in the key's lines that are heavier than its limit.
    pub(super) fn refuse_too_heavy(&mut self, id: KeyId, pool: &dyn PoolLimit) {
        let key = &mut self.keys[id];
        if key.heaviest as usize <= key.limit.per_key().limit {
            return;
        }
        key.heaviest = 0;
        for mut next in key.lines.each_ref().map(|line| line.first) {
            while let Some(waiter) = next {
                next = self.waiters[waiter].links.next;
                let request = self.waiters[waiter].request;
                match self.judge_at_key(&request) {
                    Ok(()) => self.keys[id].heaviest = self.keys[id].heaviest.max(request.weight),
                    Err(error) => self.refuse(waiter, error, pool),
                }
            }
        }
    }

    #[inline]
    pub(crate) fn judge_at_key(&self, request: &Request) -> Result<(), PoolError> {
        let (weight, limit) = (request.weight, self.keys[request.key].limit.per_key().limit);
        match weight as usize > limit {
            true => Err(PoolError::TooHeavyForKey { weight, limit }),
            false => Ok(()),
        }
    }

    /// Why the job could never start, if that is so.
    #[inline]
    pub(super) fn judge(&self, request: &Request, pool: &dyn PoolLimit) -> Result<(), PoolError> {
        pool.judge(request)?;
        self.judge_at_key(request)
    }

    /// For a waiter that holds nothing. A map keeps its turn for the next input. The caller refreshes the key.
    pub(super) fn refuse(&mut self, id: WaiterId, error: PoolError, pool: &dyn PoolLimit) {
        let Waiter {
            task,
            state,
            request,
            turn,
            ..
        } = self.waiters[id];
        self.pass_turn_on(id, pool);
        self.set_state(id, State::Refused(error));
        self.clear_timers(id);
        let has_waited = state.is_in_line() || turn.is_some();
        if has_waited && self.tasks[task].is_map && !self.has_claim(task) && !self.is_away(task) {
            let now = self.order.virtual_time(request.priority);
            let turn = turn.unwrap_or_else(|| self.turn_from(now, id, pool));
            let claim = self.new_waiter(task, request);
            self.set_state_and_turn(claim, State::Claim, Some(turn));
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
                self.set_state(id, State::InLine);
            }
            Err(error) => self.refuse(id, error, pool),
        }
    }

    /// A lone job needs a place in the queue. A key may hold its share of the places that are left, and
    /// only a key that holds none may take the last. So a loud key leaves room for any number of quiet ones.
    #[inline]
    pub(super) fn has_place(&self, key: KeyId, pool: &dyn PoolLimit) -> bool {
        let left = pool.places().saturating_sub(self.queued.into());
        let (per_key, queued) = (self.keys[key].limit.per_key(), self.keys[key].queued);
        (queued as usize) < per_key.max_queued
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

fn refill_nanos(request: &Request, pool: &dyn PoolLimit) -> i64 {
    let nanos = |time: Duration| i64::try_from(time.as_nanos()).unwrap_or(i64::MAX);
    pool.refill_time(request).map_or(0, nanos)
}
