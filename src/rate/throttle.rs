//! A bucket and its line: a rate limiter that is handed the time.

use core::{convert::Infallible, time::Duration};

use super::{
    Line, Quota, Refusal, Spent,
    bucket::Bucket,
    gcra::{Gcra, TokenRequest},
    true_cost::{Correction, TrueCost},
};
use crate::sync::const_fn;

pub(crate) struct Throttle {
    bucket: Bucket,
    line: Line,
}

impl Throttle {
    const_fn! {
        pub(crate) const fn new(quota: Quota) -> Self {
            Self { bucket: Bucket::new(quota), line: Line::new() }
        }
    }

    #[inline]
    pub(super) fn line(&self) -> &Line {
        &self.line
    }

    #[cfg(feature = "std")]
    pub(super) fn read(&self, now: Duration) -> (Gcra, super::Ticks) {
        self.bucket.read(now)
    }

    pub(super) fn quota(&self) -> Quota {
        self.bucket.quota()
    }

    /// For one who will not wait. If others do, it watches their line first, and so may run wakers.
    #[inline]
    pub(super) fn watch_and_check(&self, cost: u32, now: Duration) -> Result<(), Refusal> {
        if self.line.demand() == 0 && self.bucket.take_quickly(cost, now).is_some() {
            return Ok(());
        }
        self.watch_and_check_fully(cost, now)
    }

    #[inline(never)]
    fn watch_and_check_fully(&self, cost: u32, now: Duration) -> Result<(), Refusal> {
        self.line.watch(now);
        self.check_fully(cost, now, self.line.demand())
    }

    /// For one who will not wait, and holds a key's lock. It leaves `reserved` tokens besides those
    /// that the line needs.
    #[cfg(feature = "std")]
    #[inline]
    pub(super) fn check(&self, cost: u32, now: Duration, reserved: u64) -> Result<(), Refusal> {
        let reserved = self.line.demand() + reserved;
        if reserved == 0 && self.bucket.take_quickly(cost, now).is_some() {
            return Ok(());
        }
        self.check_fully(cost, now, reserved)
    }

    #[inline]
    fn check_fully(&self, cost: u32, now: Duration, reserved: u64) -> Result<(), Refusal> {
        let request = TokenRequest {
            reserved,
            ..TokenRequest::new(cost, now)
        };
        self.bucket
            .update(now, |gcra, full_at| gcra.take(full_at, request))
            .map(drop)
    }

    /// For one who will join the line if refused.
    #[inline]
    pub(crate) fn arrive(&self, cost: u32, now: Duration) -> Result<(), Refusal> {
        let request = self.line.newcomer(cost, now);
        let is_alone = request.reserved == 0 && !self.line.is_behind();
        if is_alone && self.bucket.take_quickly(cost, now).is_some() {
            return Ok(());
        }
        self.take(request)
    }

    /// For the head of the line.
    #[inline]
    pub(crate) fn take(&self, request: TokenRequest) -> Result<(), Refusal> {
        let take =
            |gcra: Gcra, full_at| gcra.take(full_at, self.line.follow_on(request, gcra, full_at));
        let (gcra, full_at) = self.bucket.update(request.now, take)?;
        self.line.note_pass(request.now, gcra, full_at);
        Ok(())
    }

    pub(super) fn available(&self, now: Duration, reserved: u64) -> u32 {
        let (gcra, full_at) = self.bucket.read(now);
        gcra.available(full_at, now, self.line.demand() + reserved)
    }

    pub(super) fn ready_in(&self, cost: u32, now: Duration) -> Option<Duration> {
        let (gcra, full_at) = self.bucket.read(now);
        gcra.ready_in(full_at, now, cost, self.line.demand())
    }

    pub(super) fn correct(&self, correction: Correction, now: Duration) {
        let correct =
            |gcra: Gcra, full_at| Ok::<_, Infallible>(gcra.correct(full_at, now, correction));
        let Ok(_) = self.bucket.update(now, correct);
        self.line.wake_head();
    }

    /// The caller then wakes the head, which may panic.
    pub(super) fn refund(&self, unused: TrueCost, now: Duration) {
        let refund = |gcra: Gcra, full_at| Ok::<_, Infallible>(gcra.settle(full_at, now, unused));
        let Ok(_) = self.bucket.update(now, refund);
    }

    /// The head need not be woken: it finds the debt when its timer ends.
    pub(super) fn charge(&self, tokens: u32, now: Duration) {
        let charge = |gcra: Gcra, full_at| Ok::<_, Infallible>(gcra.charge(full_at, now, tokens));
        let Ok(_) = self.bucket.update(now, charge);
    }

    /// Goes over to the [unpaced](Gcra::unpaced) quota. The head finds the tokens when its timer ends.
    #[cfg(all(feature = "std", feature = "http"))]
    pub(super) fn stop_pacing(&self, now: Duration) {
        let quota = self.quota();
        let gained = quota.max_cost() - quota.burst_size();
        if gained != 0 {
            self.bucket.set_quota(quota.burst(quota.max_cost()), now);
            if !quota.starts_empty() {
                self.refund(TrueCost::unused(gained, Duration::ZERO), now);
            }
        }
    }

    pub(super) fn save(&self, now: Duration) -> Spent {
        self.bucket.save(now)
    }

    /// The head need not be woken: it finds what is gone when its timer ends.
    pub(super) fn restore(&self, saved: Spent, elapsed: Duration, now: Duration) {
        self.bucket.restore(saved, elapsed, now);
    }

    pub(super) fn set_quota(&self, quota: Quota, now: Duration) {
        self.bucket.set_quota(quota, now);
        self.line.wake_head();
    }
}
