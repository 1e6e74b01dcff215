use core::time::Duration;

use crate::{
    bounds::{self, InvalidSetting, const_try},
    rate::Quota,
};

/// What one key of a [`KeyedPool`](crate::KeyedPool) may do: a limit, and optionally a rate, a
/// bound on its queue and a share.
///
/// ```
/// use permit_pool::{PerKey, Quota};
///
/// const POLITE: PerKey = PerKey::new(2).rate(Quota::per_second(5)).max_queued(100);
/// const GOLD: PerKey = PerKey::new(8).share(3);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[must_use = "this only describes a key; pass it to `keyed` or `set_key`"]
pub struct PerKey {
    pub(crate) limit: usize,
    pub(crate) rate: Option<Quota>,
    pub(crate) max_queued: usize,
    pub(crate) share: u16,
}

impl PerKey {
    /// Runs up to `limit` jobs of a key at once, counted by weight.
    ///
    /// # Panics
    ///
    /// If `limit` is 0 or above [`Pool::MAX_LIMIT`](crate::Pool::MAX_LIMIT).
    #[track_caller]
    pub const fn new(limit: usize) -> Self {
        bounds::or_panic(Self::try_new(limit))
    }

    /// Like [`new`](Self::new), but returns an error where that panics.
    pub const fn try_new(limit: usize) -> Result<Self, InvalidSetting> {
        const_try!(bounds::try_check(
            "a key's limit",
            limit,
            1,
            crate::Pool::MAX_LIMIT
        ));
        Ok(Self {
            limit,
            rate: None,
            max_queued: usize::MAX,
            share: 1,
        })
    }

    /// Limits how often a key's jobs start. Each job, and each attempt, takes one token.
    pub const fn rate(mut self, quota: Quota) -> Self {
        self.rate = Some(quota);
        self
    }

    /// While `max` jobs of a key are waiting, for the key or for the pool, one more that cannot
    /// start at once gets [`QueueFull`](crate::PoolError::QueueFull). Maps are never shed.
    pub const fn max_queued(mut self, max: usize) -> Self {
        self.max_queued = max;
        self
    }

    /// Keys with jobs waiting divide the pool's slots and tokens in proportion to their shares,
    /// within each priority: by weight while slots are scarce, and by cost while a meter is. The
    /// default is 1. An idle key saves nothing up.
    ///
    /// # Panics
    ///
    /// If `share` is 0.
    #[track_caller]
    pub const fn share(self, share: u16) -> Self {
        bounds::or_panic(self.try_share(share))
    }

    /// Like [`share`](Self::share), but returns an error where that panics.
    pub const fn try_share(mut self, share: u16) -> Result<Self, InvalidSetting> {
        const_try!(bounds::try_check(
            "a key's share",
            share as usize,
            1,
            u16::MAX as usize
        ));
        self.share = share;
        Ok(self)
    }
}

/// A snapshot of one key, from [`KeyedPool::key_stats`](crate::KeyedPool::key_stats). Totals are
/// kept for the pool alone, because idle keys leave.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub struct KeyStats {
    /// The most weight that the key may run at once.
    pub limit: usize,
    /// Its jobs that hold its slots, even if they have yet to notice.
    pub running: usize,
    /// Their weight.
    pub in_use: usize,
    /// Its jobs that are waiting, for the key or for the pool. A map counts as one.
    pub queued: usize,
    /// The whole tokens in its bucket, if it has a rate.
    pub tokens: Option<u32>,
    /// What is left of its delay, if it has one.
    pub paused_for: Option<Duration>,
}
