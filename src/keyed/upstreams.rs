//! Several limits of which a job needs any one, such as API keys or replicas.

use core::{fmt, time::Duration};
use std::vec::Vec;

use super::{KeyId, KeyStats, KeyedPool, PerKey, PoolLimit, Scheduler, set::OpenSet};
use crate::{
    bounds::{self, InvalidSetting},
    clock::Timer,
    sync::Arc,
};

/// Limits of which a job needs any one, from [`KeyedPool::upstreams`]. They are addressed by index.
///
/// A job that goes [`via`](crate::Job::via) them gets the one with room for the most such jobs, in turn
/// among equals, and a retry prefers one that it has not tried, but does not wait for it. A report's
/// delay and `remaining` go to the upstream that the attempt had. Clones are the same upstreams.
///
/// An upstream that keeps failing rests. After three attempts in a row that fail or meet an overload, it
/// gets no job for 100 ms, and after each further one for twice as long, up to 30 s. A success ends
/// that. It rests only while another upstream is not failing.
///
/// Give an upstream a smaller burst than its server's. If no estimate is too low, it is enough to take
/// off the upstream's limit times the largest estimate.
///
/// ```
/// use std::time::Duration;
///
/// use permit_pool::{KeyedPool, PerKey, Pool, clock::ManualClock};
///
/// let tenants: KeyedPool<String, _> = Pool::builder(50).clock(ManualClock::new()).build().keyed(PerKey::new(4));
/// let replicas = ["eu.example", "us.example"];
/// let upstreams = tenants.upstreams([PerKey::new(8); 2]);
///
/// upstreams.pause_for(0, Duration::from_secs(30));
/// let call = tenants.job().key("acme").via(&upstreams).run(|index| async move { replicas[index] });
/// assert_eq!(smol::block_on(call), Ok("us.example"));
/// ```
///
/// # Panics
///
/// Each method that takes an index panics if there is no such upstream.
pub struct Upstreams<C: Timer>(Arc<Members<C>>);

struct Members<C: Timer> {
    set: OpenSet<C>,
    ids: Vec<KeyId>,
}

impl<K, C: Timer, S> KeyedPool<K, C, S> {
    /// Makes an upstream for each of these settings. Choosing one takes time in proportion to their number.
    ///
    /// # Panics
    ///
    /// If there are none or over 65,535, or one has a `share` or a `max_queued`: jobs wait for all of them
    /// together, by their keys' own.
    #[track_caller]
    #[must_use = "this returns the upstreams"]
    pub fn upstreams(&self, each: impl IntoIterator<Item = PerKey>) -> Upstreams<C> {
        bounds::owned_or_panic(self.try_upstreams(each))
    }

    /// Like [`upstreams`](Self::upstreams), but returns an error where that panics.
    pub fn try_upstreams(
        &self,
        each: impl IntoIterator<Item = PerKey>,
    ) -> Result<Upstreams<C>, InvalidSetting> {
        let each = Vec::from_iter(each);
        bounds::try_check("the number of upstreams", each.len(), 1, u16::MAX.into())?;
        each.iter().try_for_each(check_upstream)?;
        let set = OpenSet::new(self.pool().clone(), |scheduler| {
            scheduler.open_upstreams(&each)
        });
        let ids = (set.pool.scheduler())
            .with(None, |scheduler| scheduler.upstreams_of(set.id()).to_vec());
        Ok(Upstreams(Arc::new(Members { set, ids })))
    }
}

fn check_upstream(per_key: &PerKey) -> Result<(), InvalidSetting> {
    bounds::try_check("an upstream's share", per_key.share.into(), 1, 1)?;
    let bounds = usize::from(per_key.max_queued != usize::MAX);
    bounds::try_check("an upstream's number of `max_queued` bounds", bounds, 0, 0)
}

impl<C: Timer> Upstreams<C> {
    pub(super) fn open_set(&self) -> &OpenSet<C> {
        &self.0.set
    }

    pub(super) fn ids(&self) -> &[KeyId] {
        &self.0.ids
    }

    /// How many there are.
    pub fn count(&self) -> usize {
        self.0.ids.len()
    }

    /// A snapshot of one. Its `queued` is the number of jobs that wait for any of them.
    #[track_caller]
    pub fn stats(&self, index: usize) -> KeyStats {
        let (id, set) = (self.id(index), &self.0.set);
        (set.pool).read_scheduler(|scheduler, _| scheduler.key_stats(set.id(), Some(id)))
    }

    /// Changes one's settings, for the waiting jobs too. What it has spent carries over.
    ///
    /// # Errors
    ///
    /// If `per_key` has a `share` or a `max_queued`.
    #[track_caller]
    pub fn set(&self, index: usize, per_key: PerKey) -> Result<(), InvalidSetting> {
        check_upstream(&per_key)?;
        self.steer(index, |scheduler, id, pool| {
            scheduler.set_key(id, &per_key, None, pool)
        });
        Ok(())
    }

    /// Sends no job to this one for `delay`. `Duration::MAX` lasts until [`end_delay`](Self::end_delay).
    #[track_caller]
    pub fn pause_for(&self, index: usize, delay: Duration) {
        self.steer(index, |scheduler, id, pool| {
            scheduler.pause_key_for(id, delay, pool)
        });
    }

    /// Lifts a [`pause_for`](Self::pause_for) or a reported delay.
    #[track_caller]
    pub fn end_delay(&self, index: usize) {
        self.steer(index, Scheduler::end_delay);
    }

    #[track_caller]
    fn id(&self, index: usize) -> KeyId {
        bounds::or_panic(bounds::try_check(
            "an upstream's index",
            index,
            0,
            self.count() - 1,
        ));
        self.0.ids[index]
    }

    #[track_caller]
    pub(super) fn steer(
        &self,
        index: usize,
        call: impl FnOnce(&mut Scheduler, KeyId, &dyn PoolLimit),
    ) {
        let id = self.id(index);
        (self.0.set.pool).schedule(true, |scheduler, pool| call(scheduler, id, pool));
    }
}

impl<C: Timer> Clone for Upstreams<C> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<C: Timer> fmt::Debug for Upstreams<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let each = (0..self.count()).map(|index| self.stats(index));
        f.debug_list().entries(each).finish()
    }
}
