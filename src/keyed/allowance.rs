//! The seam through which a fleet holds each key's limits across its members. It is hidden, as the
//! pool's own `allowance` is.

use core::{
    fmt::Display,
    panic::{RefUnwindSafe, UnwindSafe},
    task::Waker,
    time::Duration,
};
use std::{boxed::Box, string::ToString};

use super::{KeyedPool, PerKey};
use crate::{
    clock::Timer,
    policy::Meter,
    pool::{
        PoolError,
        allowance::{Backlog, Reading},
    },
    rate::Quota,
    sync::Arc,
};

/// What a scheduler asks of a fleet for its keys. Every call is under the scheduler's lock, so none
/// may wake a task or call the pool.
pub trait KeyAllowance: Send + Sync + UnwindSafe + RefUnwindSafe {
    /// What the fleet calls the key with this text.
    fn name(&self, text: &str) -> Arc<str>;

    /// If the key has room for the job, calls `confirm`, and takes the room if that agrees.
    fn take(&self, key: Key<'_>, job: KeyJob<'_>, confirm: &mut dyn FnMut() -> bool) -> KeyAnswer;

    /// Gives back the slots of a `take`, and the tokens of a job that never began.
    fn release(&self, name: &str, weight: u32, unused: Option<KeyJob<'_>>);

    /// A job that still runs has reported on `meter`.
    fn report(&self, name: &str, meter: Meter, reading: Reading);

    /// Holds the key back on every member, or with `None` lifts its delay.
    fn set_delay(&self, key: Key<'_>, delay: Option<Duration>);

    /// What is left of the key's delay, as far as this member knows.
    fn delay_left(&self, name: &str) -> Duration;

    /// How long until the key's buckets could hold the job's costs, likewise.
    fn token_wait(&self, name: &str, job: KeyJob<'_>) -> Duration;

    /// Whether other members hold the slots that a job of this weight lacks, likewise.
    fn is_full(&self, name: &str, weight: u32) -> bool;

    /// The same for the limit of the whole fleet.
    fn is_fleet_full(&self, weight: u32) -> bool;

    /// The driver's, if the calls so far have given it work. It is woken after the lock.
    fn take_waker(&self) -> Option<Waker>;
}

/// A key, and the settings that it has in this pool.
#[derive(Clone, Copy, Debug)]
pub struct Key<'a> {
    /// For a prompt.
    pub index: usize,
    /// From [`KeyAllowance::name`].
    pub name: &'a Arc<str>,
    /// Its settings.
    pub per_key: &'a PerKey,
    /// 0 if those are the default, 1 if a job brought them, and 2 if they are the key's own.
    pub rank: u8,
}

/// What a job asks of its key's lease.
#[derive(Clone, Copy)]
#[expect(missing_debug_implementations, reason = "it holds closures")]
pub struct KeyJob<'a> {
    /// Its slots.
    pub weight: u32,
    /// Its cost on a meter, or with `None` on the rate.
    pub cost: &'a dyn Fn(Option<Meter>) -> u32,
    /// The meter of this name, if the key's settings or the default have it.
    pub meter: &'a dyn Fn(&str) -> Option<Meter>,
    /// The key's other jobs, and the most that could run.
    pub backlog: Backlog,
}

/// What a key's lease says to a job.
#[derive(Clone, Copy, Debug)]
pub enum KeyAnswer {
    /// There is room.
    Now,
    /// The server is being asked, and a prompt follows its reply. Otherwise this is as `Wait`.
    Asking(Duration),
    /// It is to ask again after this long, or after a prompt.
    Wait(Duration),
    /// It could never start.
    Never(PoolError),
}

/// Has the jobs of the keys with these indexes ask again. It takes the scheduler's lock, and wakes.
pub type Prompt = Box<dyn Fn(&[usize]) + Send + Sync>;

/// Puts all later starts of the keys under `allowance`. A pool can be given one, once.
pub fn set_for_keys<K, C, S>(
    keys: &KeyedPool<K, C, S>,
    allowance: impl KeyAllowance + 'static,
) -> Prompt
where
    K: Display + Send + 'static,
    C: Timer + Send + Sync + 'static,
    S: Send + Sync + 'static,
{
    keys.0.lease_keys(K::to_string, Box::new(allowance));
    // Weak, since a member leaves its fleet when its pool is dropped.
    let table = Arc::downgrade(&keys.0);
    Box::new(move |indexes| {
        if let Some(table) = table.upgrade() {
            (table.pool()).schedule(true, |scheduler, pool| scheduler.prompt(indexes, pool));
        }
    })
}

/// The settings of a key that has no others.
pub fn default_of<K, C: Timer, S>(keys: &KeyedPool<K, C, S>) -> PerKey {
    keys.0.default()
}

/// The most weight that a key may ever run, and its quotas. The one without a meter is its rate.
pub fn limits_of(per_key: &PerKey) -> (usize, impl Iterator<Item = (Option<Meter>, Quota)>) {
    (per_key.max_weight(), per_key.quotas())
}

/// `PoolError::TooHeavyForKey`, which another crate cannot build.
pub fn too_heavy_for_key(weight: u32, limit: usize) -> PoolError {
    PoolError::TooHeavyForKey { weight, limit }
}
