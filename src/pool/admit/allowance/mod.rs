//! The condition of a *fleet*: processes that share limits through a server. A pool's *allowance* is the
//! slots and tokens that another crate leases for it there.
//!
//! What is public here is hidden, and outside the compatibility promise. It is for
//! `permit-pool-fleet`, which pins this crate's exact version.
//!
//! An allowance is eased by a driver that cannot reach the pool, and so cannot call `recheck`. The job
//! that was last turned down at each priority listens for it instead, through `poll_change`. A job
//! that waits for its key never gets so far, so the scheduler listens too, through `wake_on_leave`.

#![cfg_attr(
    not(feature = "std"),
    expect(dead_code, reason = "no pool can join a fleet")
)]

#[cfg_attr(not(feature = "std"), path = "no_cell.rs")]
pub mod cell;

use core::{
    panic::RefUnwindSafe,
    task::{Context, Poll, Waker},
    time::Duration,
};

pub use cell::WatchId;

use crate::{
    policy::{JobCosts, Meter},
    pool::PoolError,
    queue::Priority,
};

/// What a pool asks of a fleet. No method is called by the owner of the lists, so they may lock.
pub trait Allowance: Send + Sync + RefUnwindSafe {
    /// Where a job keeps its cost on a meter that only the fleet has. The pool's own come first.
    fn index_of(&self, meter: Meter) -> Option<usize>;

    /// Refuses a job that could never start.
    fn check(&self, weight: u32, costs: &JobCosts) -> Result<(), PoolError>;

    /// Takes all that the job needs, or nothing.
    fn take(&self, weight: u32, costs: &JobCosts, backlog: Backlog) -> Answer;

    /// Ready if an answer to a job of `priority` may have changed since it last was.
    fn poll_change(&self, priority: Priority, waker: &Waker) -> Poll<()>;

    /// Has `waker` woken when the member leaves, after which `check` refuses every job.
    fn wake_on_leave(&self, waker: Waker);

    /// How long until the fleet's buckets could hold `costs`, as far as this member knows.
    fn token_wait(&self, costs: &JobCosts) -> Duration;

    /// Ready if a running job must be cancelled. The job keeps `watch` until its `release`.
    fn poll_revoked(&self, watch: &mut Option<WatchId>, cx: &mut Context<'_>) -> Poll<()>;

    /// Gives back the slots of a `take`.
    fn release(&self, weight: u32, watch: Option<WatchId>);

    /// Gives back the tokens of a `take` whose job did not start after all.
    fn refund(&self, costs: &JobCosts);

    /// A job has reported on `meter`.
    fn report(&self, meter: Meter, reading: Reading);

    /// The pool has been told to wait. Returns whether the fleet waits for all of `delay`.
    fn pause_for(&self, delay: Duration) -> bool;

    /// Lifts the delay for the whole fleet.
    fn end_delay(&self);

    /// What is left of the fleet's delay, whoever reported it.
    fn delay_left(&self) -> Duration;
}

/// What a job has learned of one meter.
#[derive(Clone, Copy, Debug)]
pub struct Reading {
    /// How long ago the job started.
    pub age: Duration,
    /// What it was charged then.
    pub estimate: u32,
    /// Its true cost.
    pub cost: u32,
    /// What was left afterwards.
    pub remaining: Option<u32>,
    /// When the server's window resets.
    pub resets_in: Option<Duration>,
}

/// How much more the pool could use.
#[derive(Clone, Copy, Debug)]
pub struct Backlog {
    /// The jobs behind the one that asks.
    pub queued: u32,
    /// The pool's own limit.
    pub limit: usize,
}

/// What an allowance says to a job.
#[derive(Clone, Copy, Debug)]
pub enum Answer {
    /// It has taken what it needs.
    Now,
    /// It is to ask again after this long, or after a change.
    Wait(Duration),
    /// It could never start.
    Never(PoolError),
}
