//! Who starts next in a pool with keys. It is sequential: it is handed the time, runs no foreign
//! code, and leaves the wakers that are due in [`Wakers`].
//!
//! ```text
//! job -> its key's line -> the pool's line -> grant -> start
//!        first in,         fair between       reserves   commits
//!        first out         keys
//! ```
//!
//! A job waits holding nothing. The head of a line is *ready* while its key has room for it, and then
//! stands in the pool's line too. Whoever makes room, by a release, a timer or steering, *grants* it
//! to the first there: that reserves the job's slots and tokens in one step, and wakes it. So the order
//! does not depend on who is polled first. The job *commits* in its own poll, and only then are its
//! tokens dated, so an executor that has stalled cannot bunch starts.
//!
//! A map asks for one input of a key at a time. So its grant also leaves a *claim* in the pool's line,
//! which keeps the next turn until the map has been polled and can ask again.
//!
//! | file | has |
//! |---|---|
//! | `waiter` | a job's states, and the lists that each puts it in |
//! | `lines`, `limit` | which heads their key has room for |
//! | `order`, `pool_limit` | which of those is next, and whether the pool has room for it |
//! | `grants` | grant, commit and revoke |
//! | `timers` | when to look again |
//! | `tasks` | waking, and futures that are not polled |
//! | `keys` | keys' settings, and when an idle one leaves |

mod arena;
mod grants;
mod keys;
mod limit;
mod lines;
mod order;
mod pool_limit;
mod tasks;
#[cfg(all(test, not(loom)))]
mod tests;
mod timers;
mod waiter;
mod wakers;

use core::time::Duration;
use std::{collections::BTreeSet, vec::Vec};

pub(crate) use keys::{KeyId, SetId};
pub(crate) use pool_limit::{PoolLimit, Request, Reserved, Setback};
pub(crate) use tasks::{Sleep, TaskId};
pub(crate) use waiter::WaiterId;
pub(crate) use wakers::Wakers;

use crate::{policy::Shares, pool::PoolError};
use arena::{Arena, List};
use grants::Hold;
use keys::{Key, KeySet};
use order::Order;
use tasks::Task;
use timers::Timers;
use waiter::{State, Waiter};

/// A caller goes through `set_time`, then any of the other methods, and then `finish`.
pub(crate) struct Scheduler {
    /// The latest time that it has been handed.
    now: Duration,
    /// How much of a late wake-up a rate makes good.
    catch_up: Duration,
    serial: u64,
    wakers: Wakers,

    keys: Arena<Key>,
    sets: Arena<KeySet>,
    /// Whether any key has ever had a rate or a delay.
    has_key_timers: bool,

    waiters: Arena<Waiter>,
    /// Covers every waiter, so that steering which refuses nobody need not look at any.
    dearest: Option<Request>,
    /// The pool's line, and how many waiters in it are `Ready`.
    order: Order,
    ready: u32,
    reserved: Reserved,
    hold: Option<Hold>,
    /// Whether tokens or a fleet have turned the first in the pool's line down, since the last grant.
    is_out_of_tokens: bool,
    timers: Timers,

    tasks: Arena<Task>,
    /// How many of the tasks are maps, and how many are `is_queued`.
    maps: u32,
    queued: u32,
    /// The tasks that have a grant or a claim, the oldest first.
    awaited: List<Task>,
    /// The waiters that are `Aside`, by task, by the end of their turn and by arrival.
    aside: BTreeSet<(TaskId, u128, u64, WaiterId)>,
    /// The stream that yielded last, until it is back, and the first few grants that have been made since.
    lender: Option<TaskId>,
    loans: Vec<WaiterId>,
    has_backstops: bool,
    overdue_noticed_at: Option<Duration>,
    /// A task that was expected before this is away.
    overdue_before: Duration,
}

/// What a task's poll finds for its job of this key. On `Ok` the job has started, and owes a `release`.
pub(crate) type Decision = (KeyId, Result<(), PoolError>);

impl Scheduler {
    pub(crate) fn new(shares: Shares, catch_up: Duration) -> Self {
        let mut keys = Arena::new();
        keys.insert(Key::unkeyed());
        Self {
            now: Duration::ZERO,
            catch_up,
            serial: 0,
            wakers: Wakers::default(),
            keys,
            sets: Arena::new(),
            has_key_timers: false,
            waiters: Arena::new(),
            dearest: None,
            order: Order::new(shares),
            ready: 0,
            reserved: Reserved::default(),
            hold: None,
            is_out_of_tokens: false,
            timers: Timers::default(),
            tasks: Arena::new(),
            maps: 0,
            queued: 0,
            awaited: List::EMPTY,
            aside: BTreeSet::new(),
            lender: None,
            loans: Vec::new(),
            has_backstops: false,
            overdue_noticed_at: None,
            overdue_before: Duration::ZERO,
        }
    }

    /// Callers read the clock before they lock, so their times can come out of order.
    #[inline]
    pub(crate) fn set_time(&mut self, now: Duration) {
        self.now = self.now.max(now);
    }

    #[inline]
    pub(crate) fn now(&self) -> Duration {
        self.now
    }

    /// If not, a caller may skip `set_time`, unless the pool's own conditions need it.
    #[inline]
    pub(crate) fn needs_time(&self) -> bool {
        self.has_key_timers || self.has_backstops || !self.timers.is_empty()
    }

    #[inline]
    pub(crate) fn has_tasks(&self) -> bool {
        self.tasks.len() > 0
    }

    /// How many lone jobs and maps are waiting.
    #[inline]
    pub(crate) fn queued(&self) -> u32 {
        self.queued
    }

    #[inline]
    fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    /// Does all that the time and the calls so far have made possible.
    #[inline]
    fn advance(&mut self, pool: &dyn PoolLimit) {
        if self.has_tasks() {
            self.serve_timers(pool);
            self.pass_overdue(pool);
            self.dispatch(pool);
        }
    }

    /// Ends a call, and returns whom to wake.
    #[inline]
    pub(crate) fn finish(&mut self, pool: &dyn PoolLimit) -> Wakers {
        self.advance(pool);
        self.arm_backstops();
        core::mem::take(&mut self.wakers)
    }

    /// Starts a job that cannot wait, if that overtakes no job that waits for the pool or its key. It
    /// passes the claims of its own priority, since its caller may be the body of that very map.
    #[inline]
    pub(crate) fn try_start(&mut self, request: &Request, pool: &dyn PoolLimit) -> bool {
        self.make_way(request.key, pool);
        let is_next =
            self.order.is_empty() || self.ready == 0 && !self.order.outranks(request.priority);
        // Its callers must bring the time from now on, in case the claim's map is never polled.
        if !is_next && self.maps > 0 {
            self.start_backstops();
        }
        is_next && self.start_at_once(request, pool)
    }

    /// Serves those who came before a newcomer of `key`, and sets aside those who are away.
    #[inline]
    fn make_way(&mut self, key: KeyId, pool: &dyn PoolLimit) {
        self.refresh(key, pool);
        self.advance(pool);
    }

    /// Starts a job that can wait, if nobody is in the pool's line and there is room.
    #[inline]
    pub(crate) fn start_newcomer(
        &mut self,
        request: &Request,
        pool: &dyn PoolLimit,
    ) -> Result<bool, PoolError> {
        self.judge(request, pool)?;
        self.make_way(request.key, pool);
        Ok(self.order.is_empty() && self.start_at_once(request, pool))
    }

    /// Has a lone job wait, as a task of its own, if the queue has a place for it.
    #[inline]
    pub(crate) fn join(
        &mut self,
        request: Request,
        pool: &dyn PoolLimit,
    ) -> Result<(TaskId, WaiterId), PoolError> {
        if !self.has_place(request.key, pool) {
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
        request: Request,
        pool: &dyn PoolLimit,
    ) -> WaiterId {
        self.note_poll(task);
        self.keys[request.key].jobs += 1;
        let id = self.new_waiter(task, request);
        self.line_up(id, pool);
        self.refresh(request.key, pool);
        id
    }

    /// The task's next decision, if it has one.
    #[inline]
    pub(crate) fn poll(&mut self, task: TaskId, pool: &dyn PoolLimit) -> Option<Decision> {
        loop {
            let id = self.next_decided(task, pool)?;
            let Waiter { state, request, .. } = self.waiters[id];
            if let State::Refused(error) = state {
                self.leave(id, pool);
                return Some((request.key, Err(error)));
            }
            if self.start_granted(id, pool) {
                self.note_progress(task);
                return Some((request.key, Ok(())));
            }
        }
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

    /// Comes before each later `poll` of a lone job, because its key's head may have gone away.
    #[inline]
    pub(crate) fn look_at_key(&mut self, task: TaskId, id: WaiterId, pool: &dyn PoolLimit) {
        if matches!(self.waiters[id].state, State::InLine) {
            self.note_poll(task);
            self.refresh(self.waiters[id].request.key, pool);
        }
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
        let key = self.waiters[id].request.key;
        if matches!(self.waiters[id].state, State::Granted) {
            self.take_grant_back(id, false, pool);
        }
        self.pass_turn_on(id, pool);
        self.remove_waiter(id);
        self.leave_key(key);
        self.refresh(key, pool);
    }

    /// A job has ended, and has given the pool's slots back. `unused_since` is when it committed, if
    /// it never began.
    #[inline]
    pub(crate) fn release(
        &mut self,
        key: KeyId,
        weight: u32,
        unused_since: Option<Duration>,
        pool: &dyn PoolLimit,
    ) {
        let limit = &mut self.keys[key].limit;
        limit.release(weight);
        if let Some(taken_at) = unused_since {
            limit.refund(taken_at);
        }
        self.leave_key(key);
        self.refresh(key, pool);
    }

    /// Follows any steering of the pool, and any news from its fleet.
    pub(crate) fn recheck(&mut self, pool: &dyn PoolLimit) {
        self.hold = None;
        if self
            .dearest
            .is_none_or(|dearest| pool.judge(&dearest).is_ok())
        {
            return;
        }
        self.dearest = None;
        let mut ids = self
            .waiters
            .ids_where(|waiter| waiter.state.is_waiting() || waiter.state == State::Granted);
        ids.sort_unstable_by_key(|&id| self.waiters[id].arrival);
        ids.retain(|&id| {
            let Waiter { request, state, .. } = self.waiters[id];
            let Err(error) = pool.judge(&request) else {
                self.note_request(&request);
                return false;
            };
            if state == State::Granted {
                self.take_grant_back(id, false, pool);
            }
            self.refuse(id, error, pool);
            true
        });
        for id in ids {
            self.refresh(self.waiters[id].request.key, pool);
        }
    }

    #[inline]
    fn note_request(&mut self, request: &Request) {
        self.dearest = Some(
            self.dearest
                .map_or(*request, |dearest| dearest.covering(request)),
        );
    }
}
