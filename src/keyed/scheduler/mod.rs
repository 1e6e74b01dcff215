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
//! | `calls` | what a job calls, from its arrival to its release. Read it first |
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
mod calls;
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

pub(crate) use calls::{JobDecision, Route};
pub(crate) use feedback::Lesson;
pub(crate) use keys::{KeyId, SetId, SetKind, SetRef};
pub(crate) use pool_limit::{JobRequest, PoolLimit, Reserved, Setback};
pub(crate) use tasks::{Sleep, TaskId};
pub(crate) use waiter::WaiterId;
pub(crate) use wakers::DueWakers;
pub(crate) use way::{WayId, WayOptions};

use crate::{policy::Shares, sync::Arc};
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
use waiter::JobWaiter;
use way::Way;

/// A caller goes through `set_time`, then any of the other methods, and then `finish`.
///
/// `Default` only serves `new`, which adds the record of `KeyId::UNKEYED`.
#[derive(Default)]
pub(crate) struct Scheduler {
    /// The latest time that it has been handed.
    now: Duration,
    /// How much of a late wake-up a rate makes good.
    catch_up: Duration,
    /// Counts up, to order arrivals and idle keys.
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
    /// Whether any key has ever had a quota, a delay or an expiry.
    has_key_timers: bool,
    /// Whether any key has ever had an adaptive limit.
    has_adaptive_keys: bool,
    /// How many keys, not counting second keys and upstreams, have a job and are not `is_troubled`.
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
    /// The greatest weight and costs of any waiter. If the pool's new settings pass this, `recheck` looks at none.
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
    /// Whether each waiting task must set a backstop alarm. See `tasks`.
    has_backstops: bool,
    /// When a task was found overdue. `GRACE` later, this becomes `overdue_before`.
    overdue_noticed_at: Option<Duration>,
    /// A task that was expected before this is away.
    overdue_before: Duration,
}

impl Scheduler {
    pub(crate) fn new(shares: Shares, catch_up: Duration) -> Self {
        let mut scheduler = Self {
            catch_up,
            ..Self::default()
        };
        scheduler.order.shares = shares;
        scheduler.keys.insert(KeyRecord::unkeyed());
        scheduler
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
}
