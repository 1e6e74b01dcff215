//! Reading, changing and saving the rate, the meters and the delay of a pool that is running.

use core::time::Duration;

use super::{Pool, admit::conditions::Conditions};
#[cfg(feature = "alloc")]
use crate::{Meter, PoolError};
use crate::{
    clock::Timer,
    rate::{Quota, SavedPool},
};

impl<C: Timer> Pool<C> {
    pub(super) fn timed_conditions(&self) -> &Conditions {
        self.rules().conditions.value()
    }

    /// Starts no job for `delay` from now. Of several calls, the latest deadline wins. It is apart
    /// from [`pause`](Self::pause) and [`resume`](Self::resume), and `Duration::MAX` lasts until
    /// [`end_delay`](Self::end_delay).
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// use permit_pool::{Pool, clock::ManualClock};
    ///
    /// let clock = ManualClock::new();
    /// let pool = Pool::builder(8).clock(clock.clone()).build();
    /// pool.pause_for(Duration::from_secs(30));
    /// assert_eq!(pool.paused_for(), Some(Duration::from_secs(30)));
    /// assert!(pool.try_reserve().is_err());
    /// clock.advance(Duration::from_secs(30));
    /// assert!(pool.try_reserve().is_ok());
    /// ```
    pub fn pause_for(&self, delay: Duration) {
        self.timed_conditions().pause_for(delay, self.now());
    }

    /// What is left of a [`pause_for`](Self::pause_for) or a reported delay, if anything. In a
    /// fleet it may be another member's.
    pub fn paused_for(&self) -> Option<Duration> {
        Some(self.timed_conditions().delay_left(self.now())).filter(|left| !left.is_zero())
    }

    /// Lifts a [`pause_for`](Self::pause_for) or a reported delay. In a fleet it does so for every
    /// member. A key's delay stays, and a meter that a report has emptied stays empty.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// use permit_pool::{Pool, clock::ManualClock};
    ///
    /// let pool = Pool::builder(8).clock(ManualClock::new()).build();
    /// pool.pause_for(Duration::MAX);
    /// pool.end_delay();
    /// assert!(pool.try_reserve().is_ok());
    /// ```
    pub fn end_delay(&self) {
        self.timed_conditions().delay.end();
        self.allowance().inspect(|fleet| fleet.end_delay());
        self.recheck();
    }

    /// How long until the pool's delay, rate and meters let a job start that costs 1 on each. It takes
    /// nothing, and looks at neither slots nor queued jobs. A fleet's delay and quotas count too, as of this
    /// member's last call. `None` is never.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// use permit_pool::{Pool, Quota, clock::ManualClock};
    ///
    /// let pool = Pool::builder(8).clock(ManualClock::new()).rate(Quota::per_minute(6)).build();
    /// drop(pool.try_reserve()?);
    /// assert_eq!(pool.ready_in(), Some(Duration::from_secs(10)));
    /// # Ok::<(), permit_pool::PoolError>(())
    /// ```
    pub fn ready_in(&self) -> Option<Duration> {
        self.timed_conditions().ready_in(self.now())
    }

    /// What the rate and the meters have spent, and what is left of a delay, for
    /// [`restore`](Self::restore) after a restart. Jobs that are running count with their estimates.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// use permit_pool::{Pool, Quota, clock::ManualClock};
    ///
    /// let new = || Pool::builder(8).clock(ManualClock::new()).rate(Quota::per_minute(1)).build();
    /// let (before, after) = (new(), new());
    /// drop(before.try_reserve()?);
    /// after.restore(before.save(), Duration::from_secs(45));
    /// assert_eq!(after.ready_in(), Some(Duration::from_secs(15)));
    /// # Ok::<(), permit_pool::PoolError>(())
    /// ```
    pub fn save(&self) -> SavedPool {
        let (Conditions { rate, meters, .. }, now) = (self.timed_conditions(), self.now());
        SavedPool::new(
            rate.get().map(|rate| rate.save(now)),
            self.paused_for().unwrap_or_default(),
            meters.by_name().map(|(name, own)| (name, own.save(now))),
        )
    }

    /// [`RateLimiter::restore`](crate::RateLimiter::restore), for the rate and for each meter that both
    /// pools have, by its name. What is left of the delay applies as a [`pause_for`](Self::pause_for).
    pub fn restore(&self, saved: SavedPool, elapsed: Duration) {
        let (conditions, now) = (self.timed_conditions(), self.now());
        let delay = saved.delay_after(elapsed);
        if !delay.is_zero() {
            conditions.pause_for(delay, now);
        }
        let meters = conditions.meters.by_name();
        let meters = meters.filter_map(|(name, own)| Some((own, saved.meter(name)?)));
        for (tokens, spent) in meters.chain(conditions.rate.get().zip(saved.rate)) {
            tokens.restore(spent, elapsed, now);
        }
        // The last start counted tokens that may be gone, and jobs offered slots together would race for the rest.
        conditions.offers.set_room(0);
    }

    /// Changes the pool's rate, or gives it one, for the jobs that are queued too. The bucket keeps
    /// its tokens, up to the new burst, or its debt, and a [fixed window](Quota::fixed_window) what it has
    /// spent. A queued job that now [costs too much](crate::Job::rate_cost) is refused.
    ///
    /// ```
    /// use permit_pool::{Pool, Quota, clock::ManualClock};
    ///
    /// let pool = Pool::builder(8).clock(ManualClock::new()).build();
    /// assert_eq!((pool.rate(), pool.rate_available()), (None, None));
    /// let quota = Quota::per_second(10).burst(3);
    /// pool.set_rate(quota);
    /// assert_eq!((pool.rate(), pool.rate_available()), (Some(quota), Some(3)));
    /// ```
    pub fn set_rate(&self, quota: Quota) {
        self.timed_conditions().rate.set(quota, self.now());
        self.recheck();
    }

    /// The quota of the pool's rate, if it has one.
    pub fn rate(&self) -> Option<Quota> {
        Some(self.timed_conditions().rate.get()?.quota())
    }

    /// The whole tokens that the pool's rate holds now, if it has one. Queued jobs get them first.
    pub fn rate_available(&self) -> Option<u32> {
        Some(self.timed_conditions().rate.get()?.available(self.now()))
    }

    /// Changes a meter's quota, for the jobs that are queued too. The meter keeps its tokens, up to
    /// the new burst, or its debt, and a fixed window what it has spent. Queued jobs that cost more
    /// than the new [`max_cost`](Quota::max_cost) get [`TooCostly`](PoolError::TooCostly).
    ///
    /// ```
    /// use permit_pool::{Meter, Pool, Quota, clock::ManualClock};
    ///
    /// const BYTES: Meter = Meter::new("bytes");
    /// let quota = |burst| Quota::per_second(1_000).burst(burst);
    /// let pool = Pool::builder(8).clock(ManualClock::new()).meter(BYTES, quota(900)).build();
    /// pool.set_meter(BYTES, quota(500))?;
    /// assert_eq!((pool.meter(BYTES)?, pool.meter_available(BYTES)?), (quota(500), 500));
    /// # Ok::<(), permit_pool::PoolError>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`UnknownMeter`](PoolError::UnknownMeter), here and below, if the builder was not given it.
    #[cfg(feature = "alloc")]
    pub fn set_meter(&self, meter: Meter, quota: Quota) -> Result<(), PoolError> {
        let (_, own) = self.timed_conditions().meters.find(meter)?;
        own.tokens.set_quota(quota, self.now());
        self.recheck();
        Ok(())
    }

    /// A meter's quota.
    #[cfg(feature = "alloc")]
    pub fn meter(&self, meter: Meter) -> Result<Quota, PoolError> {
        Ok(self.timed_conditions().meters.find(meter)?.1.tokens.quota())
    }

    /// The whole tokens that a meter holds now, which is 0 in debt. Queued jobs get them first.
    #[cfg(feature = "alloc")]
    pub fn meter_available(&self, meter: Meter) -> Result<u32, PoolError> {
        let (_, own) = self.timed_conditions().meters.find(meter)?;
        Ok(own.tokens.available(self.now()))
    }
}
