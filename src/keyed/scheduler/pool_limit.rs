//! What the scheduler asks of its pool, which keeps its own slots, quotas and steering.

use core::time::Duration;

use super::{KeyId, WayId};
use crate::{
    policy::{JobCosts, MAX_METERS, Meter},
    pool::{Denial, Moment, PoolError, Role},
    queue::Priority,
};

/// What a job needs in order to start.
#[derive(Clone, Copy)]
pub(crate) struct JobRequest {
    pub(crate) key: KeyId,
    /// `Scheduler::open_way` fills it in.
    pub(crate) way: Option<WayId>,
    pub(crate) priority: Priority,
    pub(crate) weight: u32,
    pub(crate) costs: JobCosts,
    /// These two decide whether `clear` and `close` refuse it.
    pub(crate) epoch: u32,
    pub(crate) role: Role,
}

impl JobRequest {
    /// A request that `PoolLimit::judge` refuses whenever it would refuse either of these. `self` is
    /// the older.
    #[inline]
    pub(super) fn covering(self, other: &Self) -> Self {
        Self {
            weight: self.weight.max(other.weight),
            costs: core::array::from_fn(|at| self.costs[at].max(other.costs[at])),
            role: if other.role == Role::MapInput {
                other.role
            } else {
                self.role
            },
            ..self
        }
    }
}

/// The pool's tokens that are set aside for jobs which have been granted and have not started.
#[derive(Clone, Copy, Default)]
pub(crate) struct Reserved {
    pub(crate) jobs: u64,
    pub(crate) costs: [u64; MAX_METERS + 1],
}

impl Reserved {
    #[inline]
    pub(super) fn add(&mut self, request: &JobRequest) {
        self.jobs += 1;
        self.costs = core::array::from_fn(|at| self.costs[at] + u64::from(request.costs[at]));
    }

    #[inline]
    pub(super) fn remove(&mut self, request: &JobRequest) {
        self.jobs -= 1;
        self.costs = core::array::from_fn(|at| self.costs[at] - u64::from(request.costs[at]));
    }
}

/// Why a job that has reserved cannot commit.
#[derive(Clone, Copy)]
pub(crate) enum Setback {
    /// `check` would now deny it.
    Changed,
    /// The pool's fleet has no room for it. Only `commit` asks the fleet.
    Held {
        until: Duration,
    },
    Refused(PoolError),
}

/// The pool with its meters and its fleet, in the four steps of a key's `Limit`: check, reserve, commit and
/// release. The methods run under the scheduler's lock, so none may call the clock or a job's waker.
pub(crate) trait PoolLimit {
    /// Refuses a job that could never start, or that `clear`, `close` or `shutdown` has ended.
    fn judge(&self, request: &JobRequest) -> Result<(), PoolError>;

    fn free_slots(&self) -> usize;

    /// `Denial::Full` stands for all that time alone will not mend, such as a `pause`.
    fn check(&self, request: &JobRequest, reserved: &Reserved, now: Duration)
    -> Result<(), Denial>;

    /// Takes the slots, if they are free.
    fn reserve(&self, weight: u32) -> bool;

    /// Takes every token and the fleet's allowance, or nothing. `backlog` is how many more jobs
    /// could use a slot.
    fn commit(&self, request: &JobRequest, moment: &Moment, backlog: u32) -> Result<(), Setback>;

    /// Undoes `reserve`. A job that has started gives its slots back itself.
    fn release(&self, weight: u32);

    /// How many jobs may wait.
    fn places(&self) -> u64;

    /// How long the slowest of the pool's buckets takes to regain what the job costs. `None` if the
    /// pool has no meter, and its jobs no costs of their own on its rate.
    fn refill_time(&self, request: &JobRequest) -> Option<Duration>;

    /// Whether any job has had a cost of its own on a rate.
    fn has_rate_costs(&self) -> bool;

    /// A rate on which jobs have costs of their own counts as a meter.
    fn are_meters_full(&self, now: Duration) -> bool;

    /// The meter's place among a request's costs, if the pool or its fleet has it.
    fn index_of(&self, meter: Meter) -> Option<usize>;

    fn is_adaptive(&self) -> bool;
}
