//! From the front of the pool's line to a start: grant, and then commit or revoke.

use core::time::Duration;

use super::{
    JobRequest, KeyId, PoolLimit, Scheduler, Setback, TaskId, WaiterId,
    order::{Scarce, Turn},
    waiter::WaiterState,
    way::Usage,
};
use crate::pool::{Denial, Moment};

/// Others may start out of turn while a stream is with its consumer. It makes up this many such turns.
const STREAM_CREDIT: u32 = 32;

/// A waiter that a fleet has turned down. It is not granted again until then, or until the fleet
/// says that something has changed.
#[derive(Clone, Copy)]
pub(super) struct Hold {
    pub(super) waiter: WaiterId,
    until: Duration,
}

impl Scheduler {
    /// Grants for as long as the pool has room for the next in its line. Every call ends in this.
    #[inline]
    pub(super) fn dispatch(&mut self, pool: &dyn PoolLimit) {
        while let Some(id) = self.next_in_turn(pool) {
            // A claim stops the line until its map has been polled.
            if !matches!(self.waiters[id].state, WaiterState::Ready) {
                return;
            }
            if let Err(denial) = self.reserve_pool(id, pool) {
                return self.wait_for_pool(id, denial, pool);
            }
            self.grant(id, pool);
        }
    }

    /// The first in the pool's line, once those whose tasks are away have been set aside.
    #[inline]
    pub(super) fn next_in_turn(&mut self, pool: &dyn PoolLimit) -> Option<WaiterId> {
        while !self.order.is_empty() {
            let id = self.order.first()?;
            let (task, key) = (self.waiters[id].task, self.waiters[id].request.key);
            if !self.is_away(task) {
                return Some(id);
            }
            match self.waiters[id].state {
                WaiterState::Ready => self.refresh(key, pool),
                _ => self.take_turns_back(task, pool),
            }
        }
        None
    }

    #[inline(always)]
    fn reserve_pool(&self, id: WaiterId, pool: &dyn PoolLimit) -> Result<(), Denial> {
        if let Some(hold) = self
            .hold
            .filter(|hold| hold.waiter == id && self.now < hold.until)
        {
            let retry_after = (hold.until != Duration::MAX).then(|| hold.until - self.now);
            return Err(Denial::Paused { retry_after });
        }
        if pool.free_slots() == 0 {
            return Err(Denial::Full);
        }
        let request = &self.waiters[id].request;
        pool.check(request, &self.reserved, self.now)?;
        self.check_earmarks(request, pool)?;
        pool.reserve(request.weight)
            .then_some(())
            .ok_or(Denial::Full)
    }

    #[inline(always)]
    fn wait_for_pool(&mut self, id: WaiterId, denial: Denial, pool: &dyn PoolLimit) {
        self.is_out_of_tokens = self.hold.is_some()
            || matches!(
                denial,
                Denial::OutOfTokens {
                    retry_after: Some(_)
                }
            );
        match (denial, self.order.scarce()) {
            (Denial::OutOfTokens { .. }, Scarce::Slots)
                if pool.refill_time(&self.waiters[id].request).is_some() =>
            {
                self.order.set_scarce(Scarce::Tokens);
            }
            (Denial::Full, Scarce::Tokens)
                if self.reserved.jobs == 0 && pool.are_meters_full(self.now) =>
            {
                self.order.set_scarce(Scarce::Slots);
            }
            _ => {}
        }
        self.set_due(id, self.due(denial, self.reserved.jobs > 0));
        self.notice_if_overdue(self.waiters[id].task);
    }

    /// For a ready waiter that has the pool's slots.
    #[inline]
    fn grant(&mut self, id: WaiterId, pool: &dyn PoolLimit) {
        let waiter = &self.waiters[id];
        let (task, request) = (waiter.task, waiter.request);
        let credit = if self.tasks[task].is_stream {
            STREAM_CREDIT
        } else {
            0
        };
        let next_turn = waiter.turn.map(|turn| {
            self.order
                .serve(request.priority, turn, request.weight, credit)
        });
        self.is_out_of_tokens = false;
        self.change_orders(&request, |order, turn| {
            order.serve(request.priority, turn, request.weight, 0);
        });
        self.reserve(&request, pool);
        if let Some(debts) = self.keys[request.key].debts_mut(self.order.shares) {
            debts.charge(self.order.shares, request.priority, request.weight);
        }
        self.set_state_and_turn(id, WaiterState::Granted, next_turn);
        self.set_due(id, None);
        if self.lender.is_some() && self.loans.len() < STREAM_CREDIT as usize {
            self.loans.push(id);
        }
        self.wake(task);
        self.refresh(request.key, pool);
    }

    #[inline]
    fn reserve(&mut self, request: &JobRequest, pool: &dyn PoolLimit) {
        if let Some(way) = request.way {
            self.choose_upstream(request, way, pool);
        }
        self.change_limits(request, pool, |limit, job| limit.reserve(job));
        self.reserved.add(request);
    }

    /// Gives back all that a job has reserved.
    fn cancel(&mut self, request: &JobRequest, pool: &dyn PoolLimit) {
        self.change_limits(request, pool, |limit, job| limit.cancel(job));
        self.reserved.remove(request);
        pool.release(request.weight);
    }

    /// Takes the tokens of a job that has reserved, as of now, from every limit on its way or from
    /// none. All but the pool `can_commit`.
    #[inline]
    fn commit(
        &mut self,
        request: &JobRequest,
        lateness: Duration,
        pool: &dyn PoolLimit,
    ) -> Result<(), Setback> {
        let moment = Moment {
            now: self.now,
            lateness,
            catch_up: self.catch_up,
        };
        self.hold = None;
        let backlog = self.backlog(request.key);
        let commit = || pool.commit(request, &moment, backlog);
        match self.leases {
            None => commit()?,
            Some(_) => self.commit_with_lease(request, pool, &commit)?,
        }
        self.change_limits(request, pool, |limit, job| limit.commit(job, &moment));
        self.reserved.remove(request);
        Ok(())
    }

    /// Reserves and commits in one, for a newcomer that overtakes nobody.
    #[inline]
    pub(super) fn start_at_once(&mut self, request: &JobRequest, pool: &dyn PoolLimit) -> bool {
        let (key, job) = (
            &self.keys[request.key],
            Usage::of(request, &self.ways, pool),
        );
        let is_clear = |id| {
            self.junctions
                .get(&id)
                .is_none_or(|junction| junction.order.is_empty())
                && self.check_at(id, &job, 0).is_ok()
        };
        let has_room = key.queued == 0
            && key.limit.check(&job, 0, self.now).is_ok()
            && self.junctions_of(request).all(is_clear)
            // With nothing reserved, `commit` finds out all that this would.
            && (self.reserved.jobs == 0 || pool.check(request, &self.reserved, self.now).is_ok())
            && self.check_earmarks(request, pool).is_ok()
            && pool.reserve(request.weight);
        if !has_room {
            return false;
        }
        self.reserve(request, pool);
        let has_started = self.commit(request, Duration::ZERO, pool).is_ok();
        match has_started {
            true => {
                // Nobody is waiting, so what the key's estimates have missed was at nobody's expense.
                self.keys[request.key].overrun = 0;
                self.enter_key(request.key);
            }
            false => self.cancel(request, pool),
        }
        has_started
    }

    /// Starts a granted waiter, for its task's poll. If that fails it is back in line, or refused.
    #[inline]
    pub(super) fn start_granted(&mut self, id: WaiterId, pool: &dyn PoolLimit) -> bool {
        let waiter = &self.waiters[id];
        let (task, request) = (waiter.task, waiter.request);
        let lateness = Duration::from_nanos(waiter.lateness.into());
        let started = self.judge(&request, pool).map_err(Setback::Refused);
        // The room that was checked may have gone since: to a delay, a new quota or a true cost.
        let job = Usage::of(&request, &self.ways, pool);
        let can_commit = |id: KeyId| self.keys[id].limit.can_commit(&job, self.now);
        let started = match started {
            Ok(()) if !self.limits_of(&request).all(can_commit) => Err(Setback::Changed),
            _ => started.and_then(|()| self.commit(&request, lateness, pool)),
        };
        match started {
            Ok(()) if self.tasks[task].is_map => {
                self.take_claim(task);
                self.set_state(id, WaiterState::Claim);
                self.clear_timers(id);
                self.tasks[task].claim = Some(id);
            }
            Ok(()) => self.remove_waiter(id),
            Err(Setback::Refused(error)) => {
                self.take_grant_back(id, false, pool);
                self.refuse(id, error, pool);
            }
            Err(Setback::Changed) => self.revoke(id, pool),
            Err(Setback::Held { until }) => {
                self.revoke(id, pool);
                self.hold = Some(Hold { waiter: id, until });
            }
        }
        self.refresh(request.key, pool);
        started.is_ok()
    }

    /// Leaves a granted waiter `Unlisted`, with the turn that it had. It `waits_on` if the caller will put it back
    /// in line. The caller refreshes its key.
    pub(super) fn take_grant_back(&mut self, id: WaiterId, waits_on: bool, pool: &dyn PoolLimit) {
        let (request, turn) = (self.waiters[id].request, self.waiters[id].turn);
        self.cancel(&request, pool);
        self.set_state_and_turn(id, WaiterState::Unlisted, turn.map(Turn::unserved));
        let JobRequest {
            key,
            priority,
            weight,
            ..
        } = request;
        self.order.refund(priority, weight, waits_on);
        let key = &mut self.keys[key];
        let is_waiting = waits_on || key.lines[priority as usize].first.is_some();
        if let Some(debts) = key.debts_mut(self.order.shares) {
            debts.refund(self.order.shares, priority, weight, is_waiting);
        }
        self.change_orders(&request, |order, _| {
            order.refund(priority, weight, waits_on)
        });
    }

    /// Puts a granted waiter back at the front of both lines. The caller refreshes its key.
    fn revoke(&mut self, id: WaiterId, pool: &dyn PoolLimit) {
        self.take_grant_back(id, true, pool);
        self.line_up(id, pool);
    }

    /// A stream is back. The grants that were made in its absence and have not been used are decided
    /// again, with it in line. Otherwise it would lose a slot at each yield, whatever its share.
    pub(super) fn call_in_loans(&mut self, stream: TaskId, pool: &dyn PoolLimit) {
        while let Some(id) = self.loans.pop() {
            if self.tasks[stream].waiting > 0 {
                self.revoke(id, pool);
                self.refresh(self.waiters[id].request.key, pool);
            }
        }
    }

    /// Revokes the grants of a task that is away, and ends its claim.
    pub(super) fn take_turns_back(&mut self, task: TaskId, pool: &dyn PoolLimit) {
        self.take_claim(task);
        let mut next = self.tasks[task].decided.first;
        while let Some(id) = next {
            next = self.waiters[id].links.next;
            if matches!(self.waiters[id].state, WaiterState::Granted) {
                self.revoke(id, pool);
                self.refresh(self.waiters[id].request.key, pool);
            }
        }
    }

    /// Ends a map's claim, and returns the turn that it kept.
    #[inline]
    pub(super) fn take_claim(&mut self, task: TaskId) -> Option<Turn> {
        let id = self.tasks[task].claim.take()?;
        let turn = self.waiters[id].turn;
        self.remove_waiter(id);
        turn
    }
}
