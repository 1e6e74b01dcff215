//! What a pool is built with, and what can be done to it.

use permit_pool::{Outcome, Priority};

use crate::bucket::Rate;

/// Jobs and tasks are each numbered in the order of their submission. Times are in nanoseconds.
pub type JobId = usize;
pub type TaskId = usize;
pub type Key = usize;

pub const KEYS: usize = 3;
pub const METERS: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Keys {
    /// The pool admits through its queue.
    None,
    /// It admits through its scheduler, and no job has a key.
    Unused,
    Used,
}

#[derive(Clone, Debug)]
pub struct Setup {
    pub limit: usize,
    pub max_queued: Option<usize>,
    /// Low, normal, high.
    pub shares: Option<[u16; 3]>,
    pub rate: Option<Rate>,
    pub meters: Vec<Rate>,
    pub per_key: Option<KeySettings>,
    /// No job is heavier.
    pub max_weight: u32,
}

#[derive(Clone, Copy, Debug)]
pub struct KeySettings {
    pub limit: usize,
    pub rate: Option<Rate>,
    pub max_queued: usize,
    pub share: u16,
}

#[derive(Clone, Copy, Debug)]
pub struct Work {
    pub weight: u32,
    pub costs: [u32; METERS],
    pub key: Option<Key>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Form {
    Lone,
    Awaited,
    ForEach,
}

/// What all the jobs of a task have in common.
#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub form: Form,
    /// Whether it is a map with `key_by`. Otherwise its jobs have the same key, or none.
    pub by_key: bool,
    pub priority: Priority,
    pub queue_timeout: Option<u64>,
    pub timeout: Option<u64>,
    /// With 1, it has no `Retry`.
    pub attempts: u32,
    pub backoff: u64,
}

/// The output of an attempt, which is an `Err` unless it is a success.
#[derive(Clone, Copy, Debug)]
pub struct Reply {
    pub outcome: Outcome,
    /// For `Verdict::After`.
    pub retry_in: Option<u64>,
    pub retry_after: Option<u64>,
    pub costs: [Option<u32>; METERS],
    pub remaining: [Option<u32>; METERS],
}

#[derive(Clone, Debug)]
pub enum Action {
    Submit(Options, Vec<Work>),
    Finish(JobId, Reply),
    Cancel(TaskId),
    Drop(TaskId),
    Advance(u64),
    SetLimit(usize),
    SetRate(Rate),
    SetMeter(usize, Rate),
    /// `None` resets it.
    SetKey(Key, Option<KeySettings>),
    PauseFor(u64),
    PauseKeyFor(Key, u64),
    Pause,
    Resume,
    Clear,
    Close,
    Shutdown,
}

/// What the real pool did in one step.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Events {
    pub started: Vec<JobId>,
    /// The inputs that maps took from their sources.
    pub pulled: Vec<JobId>,
    /// The running jobs of a task that was cancelled or dropped. Each frees its room in turn.
    pub aborted: Vec<JobId>,
}

/// A job's result. It repeats `PoolError`, some of whose variants only the crate can make.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    Replied(Outcome),
    Closed,
    QueueFull,
    Cleared,
    Cancelled,
    QueueTimeout,
    Timeout,
    TooHeavy { weight: u32, limit: usize },
    TooHeavyForKey { weight: u32, limit: usize },
    TooCostly { meter: usize, cost: u32, burst: u32 },
}
