//! The calls that a job or a map makes, from its arrival to its release.
//!
//! A lone job tries `start_newcomer`, or `try_start` if it cannot wait. Failing that it calls `join`, and then `poll`
//! until it is decided, or `leave`. A map calls `enqueue` for the first input of each key. Each start ends in `release`.

use core::time::Duration;

use super::{
    JobRequest, PoolLimit, Scheduler, TaskId, WaiterId, WayId,
    tasks::Task,
    waiter::{JobWaiter, WaiterState},
    way::Usage,
};
use crate::pool::{Denial, PoolError};

/// What a task's poll finds for one of its jobs. On `Ok` the job has started, and owes a `release`.
pub(crate) type JobDecision = (JobRequest, Result<(), PoolError>);

/// What a job that has started must remember.
#[derive(Clone, Copy, Default)]
pub(crate) struct Route {
    pub(crate) way: Option<WayId>,
    /// Its index, if the job has upstreams.
    pub(crate) upstream: u16,
    /// Whether the job's end is to come to `learn` even with no report.
    pub(crate) teaches: bool,
}

impl Scheduler {
    /// Starts a job that cannot wait, if that overtakes no job that waits for the pool or its key. It
    /// passes the claims of its own priority, since its caller may be the body of that very map.
    #[inline]
    pub(crate) fn try_start(&mut self, request: &JobRequest, pool: &dyn PoolLimit) -> bool {
        self.make_way(request, pool);
        let is_next =
            self.order.is_empty() || self.ready == 0 && !self.order.outranks(request.priority);
        // A claim may have refused it. Backstops make `needs_time` true, so that later calls can find that map overdue.
        if !is_next && self.maps > 0 {
            self.start_backstops();
        }
        let has_started =
            is_next && self.check_meters(request).is_ok() && self.start_at_once(request, pool);
        if !has_started {
            self.close_way(request);
        }
        has_started
    }

    /// Serves those who came before a newcomer, and sets aside those who are away.
    #[inline]
    fn make_way(&mut self, request: &JobRequest, pool: &dyn PoolLimit) {
        self.touch_junctions(request);
        self.refresh(request.key, pool);
        self.advance(pool);
    }

    /// Starts a job that can wait, if nobody is in the pool's line and there is room.
    #[inline]
    pub(crate) fn start_newcomer(
        &mut self,
        request: &JobRequest,
        pool: &dyn PoolLimit,
    ) -> Result<bool, PoolError> {
        let verdict = pool
            .judge(request)
            .and_then(|()| self.judge_by_keys(request, pool));
        verdict.inspect_err(|_| self.close_way(request))?;
        self.make_way(request, pool);
        Ok(self.order.is_empty() && self.start_at_once(request, pool))
    }

    /// Has a lone job wait, as a task of its own, if the queue has a place for it.
    #[inline]
    pub(crate) fn join(
        &mut self,
        request: JobRequest,
        pool: &dyn PoolLimit,
    ) -> Result<(TaskId, WaiterId), PoolError> {
        if !self.has_place(&request, pool) {
            if let Some(guest) = self.join_as_guest(request, pool) {
                return Ok(guest);
            }
            self.close_way(&request);
            return Err(PoolError::QueueFull);
        }
        let task = self.open_task(false);
        Ok((task, self.enqueue(task, request, pool)))
    }

    /// Adds a waiter to a task that is being polled. It must end in a `poll`'s decision or in `leave`.
    #[inline]
    pub(crate) fn enqueue(
        &mut self,
        task: TaskId,
        request: JobRequest,
        pool: &dyn PoolLimit,
    ) -> WaiterId {
        self.note_poll(task);
        self.enter_key(request.key);
        let id = self.new_waiter(task, request);
        match self.check_meters(&request) {
            Ok(()) => self.line_up(id, pool),
            Err(error) => self.refuse(id, error, pool),
        }
        self.refresh(request.key, pool);
        id
    }

    /// The task's next decision, if it has one.
    #[inline]
    pub(crate) fn poll(&mut self, task: TaskId, pool: &dyn PoolLimit) -> Option<JobDecision> {
        loop {
            let id = self.next_decided(task, pool)?;
            let JobWaiter { state, request, .. } = self.waiters[id];
            if let WaiterState::Refused(error) = state {
                self.leave(id, pool);
                return Some((request, Err(error)));
            }
            if self.start_granted(id, pool) {
                self.note_progress(task);
                return Some((request, Ok(())));
            }
        }
    }

    /// For a job that has just started.
    #[inline]
    pub(crate) fn route_of(&self, request: &JobRequest) -> Route {
        let upstream = request.way.and_then(|way| self.ways[way].upstream);
        Route {
            way: request.way,
            upstream: upstream.map_or(0, |(_, index)| index),
            teaches: self.has_adaptive_keys || upstream.is_some(),
        }
    }

    /// Why its keys and upstreams would not start a newcomer. If they would, how many jobs the pool
    /// would serve first.
    pub(crate) fn check_newcomer(
        &self,
        request: &JobRequest,
        pool: &dyn PoolLimit,
    ) -> Result<u32, Denial> {
        let (job, key) = (
            Usage::of(request, &self.ways, pool),
            &self.keys[request.key],
        );
        let at_junctions = self.junctions_of(request).map(|id| {
            self.check_at(
                id,
                &job,
                self.junctions.get(&id).map_or(0, |junction| junction.len()),
            )
        });
        let at_key = key.limit.check(&job, key.queued, self.now);
        let at_key = Denial::longer(self.foresee_lease(request, pool), at_key);
        at_junctions.fold(at_key, Denial::longer)?;
        Ok(self
            .backlog(request.key)
            .saturating_add(self.reserved.jobs as u32))
    }

    /// Whether `poll` has a grant or a refusal to see to.
    pub(crate) fn has_decision(&mut self, task: TaskId, pool: &dyn PoolLimit) -> bool {
        self.next_decided(task, pool).is_some()
    }

    #[inline]
    fn next_decided(&mut self, task: TaskId, pool: &dyn PoolLimit) -> Option<WaiterId> {
        self.resume(task, pool);
        if self.tasks[task].decided.first.is_none() {
            self.advance(pool);
            // That may have granted to a task that was overdue already.
            self.notice_oldest_grant();
        }
        self.tasks[task].decided.first
    }

    /// Comes before each later `poll` of a lone job, because a head before it may have gone away.
    #[inline]
    pub(crate) fn look_at_key(&mut self, task: TaskId, id: WaiterId, pool: &dyn PoolLimit) {
        if matches!(self.waiters[id].state, WaiterState::InLine) {
            self.note_poll(task);
            self.refresh(self.waiters[id].request.key, pool);
        }
        self.expire_guest(task, id, pool);
    }

    /// Refuses a map's waiter, just after a `poll` that found nothing.
    pub(crate) fn time_out(&mut self, id: WaiterId, pool: &dyn PoolLimit) {
        self.refuse(id, PoolError::QueueTimeout, pool);
        self.refresh(self.waiters[id].request.key, pool);
    }

    /// Whether the map has an input for which its key has room, as far as is known.
    #[inline]
    pub(crate) fn has_ready(&self, id: TaskId) -> bool {
        let task = &self.tasks[id];
        let granted = task.holding_up - u32::from(task.claim.is_some());
        task.ready + task.aside + granted > 0
    }

    /// Whether the map should look for the input of another key. While tokens are scarce its keys are
    /// seldom busy, so it shows one for each free slot, or the first would get all the tokens.
    #[inline]
    pub(crate) fn lacks_heads(&self, id: TaskId, pool: &dyn PoolLimit) -> bool {
        let Task { ready, aside, .. } = self.tasks[id];
        !self.has_ready(id)
            || self.is_out_of_tokens && ((ready + aside) as usize) < pool.free_slots()
    }

    #[inline]
    pub(crate) fn has_claim(&self, task: TaskId) -> bool {
        self.tasks[task].claim.is_some()
    }

    /// The map has no input to use its claim for.
    #[inline]
    pub(crate) fn drop_claim(&mut self, task: TaskId) {
        self.take_claim(task);
    }

    /// Removes a waiter that has not started. A grant is given back whole.
    pub(crate) fn leave(&mut self, id: WaiterId, pool: &dyn PoolLimit) {
        let request = self.waiters[id].request;
        if matches!(self.waiters[id].state, WaiterState::Granted) {
            self.take_grant_back(id, false, pool);
        }
        self.pass_turn_on(id, pool);
        self.remove_waiter(id);
        self.close_way(&request);
        self.leave_key(request.key);
        self.refresh(request.key, pool);
    }

    /// A job has ended, and has given the pool's slots back. `unused_since` is when it committed, if
    /// it never began.
    #[inline]
    pub(crate) fn release(
        &mut self,
        request: &JobRequest,
        unused_since: Option<Duration>,
        pool: &dyn PoolLimit,
    ) {
        self.change_limits(request, pool, |limit, job| {
            limit.release(job.weight());
            if let Some(taken_at) = unused_since {
                limit.refund(job, taken_at);
            }
        });
        if self.leases.is_some() {
            self.release_lease(request, unused_since.is_some(), pool);
        }
        self.close_way(request);
        self.leave_key(request.key);
        self.refresh(request.key, pool);
    }
}
