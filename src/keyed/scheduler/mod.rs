//! Who starts next in a pool with keys. It is sequential: it is handed the time, runs no foreign
//! code, and leaves the wakers that are due in [`DueWakers`].
//!
//! ```text
//! job -> its key's line -> [its second key's] -> [its upstreams'] -> the pool's line -> grant -> start
//!        first in,                     each fair between keys                          reserves  commits
//!        first out
//! ```
//!
//! A job waits holding nothing. The head of a key's line is *ready* while all before the pool have room
//! for it, and then stands in the pool's line too. Whoever makes room, by a release, a timer or a live change, *grants* it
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
//! | `way`, `junctions` | second keys and upstreams, and which heads get past them |
//! | `order`, `pool_limit` | which of those is next, and whether the pool has room for it |
//! | `grants` | grant, commit and revoke |
//! | `timers` | when to look again |
//! | `tasks` | waking, and futures that are not polled |
//! | `feedback`, `adapted` | what a report or an outcome teaches each limit |
//! | `steering`, `plans`, `remainders`, `saving` | keys' settings, and what they have spent |
//! | `keys` | when an idle key leaves |
//! | `leases` | keys whose limits a fleet holds too |

mod adapted;
mod arena;
mod feedback;
mod grants;
mod junctions;
mod keys;
mod leases;
mod limit;
mod lines;
mod nanos;
mod order;
mod plans;
mod pool_limit;
mod remainders;
mod saving;
mod steering;
mod tasks;
#[cfg(all(test, not(loom)))]
mod tests;
mod timers;
mod waiter;
mod wakers;
mod way;

use core::time::Duration;
use std::{
    boxed::Box,
    collections::{BTreeMap, BTreeSet},
    vec::Vec,
};

pub(crate) use feedback::Lesson;
pub(crate) use keys::{KeyId, SetId, SetKind, SetRef};
pub(crate) use pool_limit::{JobRequest, PoolLimit, Reserved, Setback};
pub(crate) use tasks::{Sleep, TaskId};
pub(crate) use waiter::WaiterId;
pub(crate) use wakers::DueWakers;
pub(crate) use way::{WayId, WayOptions};

use crate::{
    policy::Shares,
    pool::{Denial, PoolError},
    sync::Arc,
};
use arena::{Arena, IdList};
use grants::Hold;
use junctions::Junction;
use keys::{KeyRecord, KeySet};
use leases::Leases;
use order::Order;
use plans::{KeyPlan, KeyPlans};
use remainders::Spending;
use saving::Restored;
use tasks::Task;
use timers::Timers;
use waiter::{JobWaiter, WaiterState};
use way::{Usage, Way};

/// A caller goes through `set_time`, then any of the other methods, and then `finish`.
pub(crate) struct Scheduler {
    /// The latest time that it has been handed.
    now: Duration,
    /// How much of a late wake-up a rate makes good.
    catch_up: Duration,
    serial: u64,
    wakers: DueWakers,

    keys: Arena<KeyRecord>,
    sets: Arena<KeySet>,
    closed_sets: Vec<SetId>,
    plans: KeyPlans,
    /// When each key's settings from `set_key_for` end, in two orders.
    expiries: BTreeSet<(Duration, KeyId)>,
    expiry_of: BTreeMap<KeyId, Duration>,
    /// The settings that jobs last brought to a key that has its own, for when those expire.
    overridden: BTreeMap<KeyId, Arc<KeyPlan>>,
    restored: BTreeMap<KeyId, Vec<Restored>>,
    remainders: BTreeMap<KeyId, Vec<Spending>>,
    leases: Option<Box<Leases>>,
    /// Whether any key has ever had a quota, a delay or an expiry, and an adaptive limit.
    has_key_timers: bool,
    has_adaptive_keys: bool,
    /// The first keys that have a job, and have had no recent overload.
    calm_keys: u32,

    ways: Arena<Way>,
    /// Each is kept from its first waiter until no job has it on its way.
    junctions: BTreeMap<KeyId, Box<Junction>>,
    /// The keys and junctions to look at again, by how far along a way they are.
    stale: BTreeSet<(usize, KeyId)>,
    /// The junctions whose order lacks a task, because that was away.
    hidden: BTreeSet<(TaskId, KeyId)>,
    /// The heads that stand at a junction, and have others behind them in their key's line.
    followed: BTreeSet<(TaskId, WaiterId)>,

    waiters: Arena<JobWaiter>,
    /// Covers every waiter, so that a live change which refuses nobody need not look at any.
    dearest: Option<JobRequest>,
    /// The pool's line, and how many waiters in it are `Ready`.
    order: Order,
    ready: u32,
    reserved: Reserved,
    hold: Option<Hold>,
    /// From `ask_for_recheck` until the next call that has the pool.
    needs_recheck: bool,
    /// Whether tokens or a fleet have turned the first in the pool's line down, since the last grant.
    is_out_of_tokens: bool,
    timers: Timers,

    tasks: Arena<Task>,
    /// How many of the tasks are maps, and how many are `is_queued`.
    maps: u32,
    queued: u32,
    /// The tasks that have a grant or a claim, the oldest first.
    awaited: IdList<Task>,
    /// The waiters that are `Aside`, by task, by the end of their turn and by arrival.
    aside: BTreeSet<(TaskId, u128, u64, WaiterId)>,
    /// The stream that yielded last, until its next poll. Others get the slots that it leaves meanwhile.
    lender: Option<TaskId>,
    /// The first few of those grants. Any that are unused when it is back are decided again.
    loans: Vec<WaiterId>,
    has_backstops: bool,
    overdue_noticed_at: Option<Duration>,
    /// A task that was expected before this is away.
    overdue_before: Duration,
}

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
    pub(crate) fn new(shares: Shares, catch_up: Duration) -> Self {
        let mut keys = Arena::new();
        keys.insert(KeyRecord::unkeyed());
        Self {
            now: Duration::ZERO,
            catch_up,
            serial: 0,
            wakers: DueWakers::default(),
            keys,
            sets: Arena::new(),
            closed_sets: Vec::new(),
            plans: KeyPlans::default(),
            expiries: BTreeSet::new(),
            expiry_of: BTreeMap::new(),
            overridden: BTreeMap::new(),
            restored: BTreeMap::new(),
            remainders: BTreeMap::new(),
            leases: None,
            has_key_timers: false,
            has_adaptive_keys: false,
            calm_keys: 0,
            ways: Arena::new(),
            junctions: BTreeMap::new(),
            stale: BTreeSet::new(),
            hidden: BTreeSet::new(),
            followed: BTreeSet::new(),
            waiters: Arena::new(),
            dearest: None,
            order: Order::new(shares),
            ready: 0,
            reserved: Reserved::default(),
            hold: None,
            needs_recheck: false,
            is_out_of_tokens: false,
            timers: Timers::default(),
            tasks: Arena::new(),
            maps: 0,
            queued: 0,
            awaited: IdList::EMPTY,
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
    #[inline(always)]
    fn advance(&mut self, pool: &dyn PoolLimit) {
        self.settle(pool);
        if self.has_tasks() {
            self.serve_tasks(pool);
        }
    }

    fn serve_tasks(&mut self, pool: &dyn PoolLimit) {
        if self.needs_recheck {
            self.recheck(pool);
        }
        self.serve_timers(pool);
        self.pass_overdue(pool);
        self.dispatch(pool);
    }

    /// Ends a call, and returns whom to wake.
    #[inline]
    pub(crate) fn finish(&mut self, pool: &dyn PoolLimit) -> DueWakers {
        self.advance(pool);
        self.arm_backstops();
        if let Some(leases) = &self.leases {
            self.wakers.wake(leases.allowance.take_waker());
        }
        core::mem::take(&mut self.wakers)
    }

    /// Starts a job that cannot wait, if that overtakes no job that waits for the pool or its key. It
    /// passes the claims of its own priority, since its caller may be the body of that very map.
    #[inline]
    pub(crate) fn try_start(&mut self, request: &JobRequest, pool: &dyn PoolLimit) -> bool {
        self.make_way(request, pool);
        let is_next =
            self.order.is_empty() || self.ready == 0 && !self.order.outranks(request.priority);
        // Its callers must bring the time from now on, in case the claim's map is never polled.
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

    /// For a caller that lacks the pool: wakes the waiters, the first of which then does the `recheck`.
    pub(crate) fn ask_for_recheck(&mut self) -> DueWakers {
        self.needs_recheck = true;
        self.wake_waiting();
        core::mem::take(&mut self.wakers)
    }

    /// Follows any steering of the pool, and any news from its fleet.
    pub(crate) fn recheck(&mut self, pool: &dyn PoolLimit) {
        (self.hold, self.needs_recheck) = (None, false);
        if self
            .dearest
            .is_none_or(|dearest| pool.judge(&dearest).is_ok())
        {
            return;
        }
        self.dearest = None;
        let mut ids = self
            .waiters
            .ids_where(|waiter| waiter.state.is_waiting() || waiter.state == WaiterState::Granted);
        ids.sort_unstable_by_key(|&id| self.waiters[id].arrival);
        ids.retain(|&id| {
            let JobWaiter { request, state, .. } = self.waiters[id];
            let Err(error) = pool.judge(&request) else {
                self.note_request(&request);
                return false;
            };
            if state == WaiterState::Granted {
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
    fn note_request(&mut self, request: &JobRequest) {
        self.dearest = Some(
            self.dearest
                .map_or(*request, |dearest| dearest.covering(request)),
        );
    }
}
