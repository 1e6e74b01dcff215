use core::time::Duration;

use crate::{
    bounds::{self, InvalidSetting, const_try},
    policy::{Adaptive, MAX_METERS, Meter},
    rate::Quota,
};

/// What one key of a [`KeyedPool`](crate::KeyedPool) may do: a limit, and optionally a rate, meters,
/// an adaptive rule, a bound on its queue and a share. A second key and an upstream have one too.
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
    rate: Option<Quota>,
    meters: [Option<(Meter, Quota)>; MAX_METERS],
    pub(crate) adaptive: Option<Adaptive>,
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
            meters: [None; MAX_METERS],
            adaptive: None,
            max_queued: usize::MAX,
            share: 1,
        })
    }

    /// Limits how often a key's jobs start. Each job, and each attempt, takes one token, or its
    /// [`rate_cost`](crate::Job::rate_cost).
    ///
    /// Requests may bunch on their way, so in a span `T` a host can count `burst + rate × T`, and as
    /// many more as the key's limit.
    pub const fn rate(mut self, quota: Quota) -> Self {
        self.rate = Some(quota);
        self
    }

    /// Gives each key a quota of its own on `meter`, or replaces it. A job's [cost](crate::Job::cost) is
    /// charged to every limit on its way that has the meter, all or none.
    ///
    /// ```
    /// use permit_pool::{KeyedPool, Meter, PerKey, Pool, Quota, clock::ManualClock};
    ///
    /// const TOKENS: Meter = Meter::new("tokens");
    /// let free = PerKey::new(2).meter(TOKENS, Quota::per_minute(9_000).burst(9_000));
    /// let tenants: KeyedPool<String, _> = Pool::builder(50).clock(ManualClock::new()).build().keyed(free);
    /// let _slot = tenants.job().key("acme").cost(TOKENS, 1_200).try_reserve()?;
    /// assert_eq!(tenants.key_stats("acme").meter(TOKENS), Some(7_800));
    /// # Ok::<(), permit_pool::PoolError>(())
    /// ```
    ///
    /// # Panics
    ///
    /// If this is a fifth meter.
    #[track_caller]
    pub const fn meter(self, meter: Meter, quota: Quota) -> Self {
        bounds::or_panic(self.try_meter(meter, quota))
    }

    /// Like [`meter`](Self::meter), but returns an error where that panics.
    pub const fn try_meter(mut self, meter: Meter, quota: Quota) -> Result<Self, InvalidSetting> {
        let mut at = 0;
        while at < MAX_METERS && matches!(self.meters[at], Some((own, _)) if !own.is(meter)) {
            at += 1;
        }
        const_try!(bounds::try_check(
            "a key's number of meters",
            at + 1,
            0,
            MAX_METERS
        ));
        self.meters[at] = Some((meter, quota));
        Ok(self)
    }

    /// Has each key find its own limit from its jobs' outcomes, starting at the one that it was given. A
    /// key that has been idle for a minute may start again.
    ///
    /// An outcome goes to the first of these that has a rule: the job's upstream, its key or its second
    /// key.
    ///
    /// If the pool has a rule too, it hears of every outcome but an overload that is one key's own. That
    /// is so if the key has had an overload within its last 16 successes, and another key with jobs has
    /// not. The key is then slowed instead: by its own rule, or else by AIMD up to its limit. When all
    /// keys are overloaded, the pool's limit falls. The same holds among upstreams.
    ///
    /// ```
    /// use permit_pool::{Adaptive, KeyedPool, Outcome, PerKey, Pool, clock::ManualClock};
    ///
    /// let per_host = PerKey::new(8).adaptive(Adaptive::aimd(1..=8));
    /// let hosts: KeyedPool<String, _> = Pool::builder(50).clock(ManualClock::new()).build().keyed(per_host);
    /// hosts.job().key("frail.example").try_reserve()?.finish(Outcome::Overload.into())?;
    /// assert_eq!(["frail.example", "a.example"].map(|host| hosts.key_stats(host).limit), [7, 8]);
    /// # Ok::<(), permit_pool::PoolError>(())
    /// ```
    ///
    /// # Panics
    ///
    /// If the limit is outside the rule's range.
    #[track_caller]
    pub const fn adaptive(self, rule: Adaptive) -> Self {
        bounds::or_panic(self.try_adaptive(rule))
    }

    /// Like [`adaptive`](Self::adaptive), but returns an error where that panics.
    pub const fn try_adaptive(mut self, rule: Adaptive) -> Result<Self, InvalidSetting> {
        let what = "an adaptive key's first limit";
        const_try!(bounds::try_check(
            what,
            self.limit,
            rule.floor(),
            rule.ceiling()
        ));
        self.adaptive = Some(rule);
        Ok(self)
    }

    /// While `max` jobs of a key are waiting, for the key or for the pool, one more that cannot
    /// start at once gets [`QueueFull`](crate::PoolError::QueueFull). Maps are never shed.
    pub const fn max_queued(mut self, max: usize) -> Self {
        self.max_queued = max;
        self
    }

    /// Keys with jobs waiting divide the pool's slots and tokens in proportion to their shares,
    /// within each priority: by weight while slots are scarce, and by true cost while a meter is. The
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

    /// The rate, which has no meter, and then the meters.
    pub(crate) fn quotas(&self) -> impl Iterator<Item = (Option<Meter>, Quota)> {
        let meters = self.meters.iter().flatten();
        let rate = self.rate.map(|quota| (None, quota));
        rate.into_iter()
            .chain(meters.map(|&(meter, quota)| (Some(meter), quota)))
    }

    /// An adaptive limit may yet rise to its ceiling.
    #[inline]
    pub(crate) fn max_weight(&self) -> usize {
        self.adaptive.as_ref().map_or(self.limit, Adaptive::ceiling)
    }
}

/// A snapshot of one key, from [`KeyedPool::key_stats`](crate::KeyedPool::key_stats). Totals are
/// kept for the pool alone, because idle keys leave.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub struct KeyStats {
    /// The most weight that the key may run at once, as far as it has adapted.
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
    pub(crate) meters: [Option<(Meter, u32)>; MAX_METERS],
}

impl KeyStats {
    /// The whole tokens that the key has on `meter`, if it has that [meter](PerKey::meter). It is 0 in debt.
    pub fn meter(&self, meter: Meter) -> Option<u32> {
        Some(self.meters().find(|own| own.0 == meter)?.1)
    }

    /// The same for each of its meters.
    pub fn meters(&self) -> impl Iterator<Item = (Meter, u32)> + use<> {
        self.meters.into_iter().flatten()
    }
}
