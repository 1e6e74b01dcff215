//! A bucket and its line: a rate limiter that is handed the time.

use core::{convert::Infallible, time::Duration};

use super::{
    Line, Quota, Refusal,
    bucket::Bucket,
    pace::{Ask, Pace},
};
use crate::{
    queue::{Host, Queue},
    sync::const_fn,
};

pub(crate) struct Throttle {
    bucket: Bucket,
    line: Line,
}

impl Host for Throttle {
    fn queue(&self) -> &Queue {
        self.line.queue()
    }
}

impl AsRef<Line> for Throttle {
    fn as_ref(&self) -> &Line {
        &self.line
    }
}

impl Throttle {
    const_fn! {
        pub(crate) const fn new(quota: Quota) -> Self {
            Self { bucket: Bucket::new(quota), line: Line::new() }
        }
    }

    /// For one who will not wait.
    #[inline]
    pub(super) fn check(&self, cost: u32, now: Duration) -> Result<(), Refusal> {
        if self.line.demand() == 0 && self.bucket.take_quickly(cost, now).is_some() {
            return Ok(());
        }
        self.check_fully(cost, now)
    }

    #[inline(never)]
    fn check_fully(&self, cost: u32, now: Duration) -> Result<(), Refusal> {
        let ask = self.line.newcomer(cost, now);
        self.bucket
            .update(now, |pace, full_at| pace.take(full_at, ask))
            .map(drop)
    }

    /// For one who will join the line if refused.
    #[inline]
    pub(crate) fn arrive(&self, cost: u32, now: Duration) -> Result<(), Refusal> {
        self.take(self.line.newcomer(cost, now))
    }

    /// For the head of the line.
    #[inline]
    pub(crate) fn take(&self, ask: Ask) -> Result<(), Refusal> {
        let take =
            |pace: Pace, full_at| pace.take(full_at, self.line.follow_on(ask, pace, full_at));
        let (pace, full_at) = self.bucket.update(ask.now, take)?;
        self.line.note_pass(ask.now, pace, full_at);
        Ok(())
    }

    /// What `check` would say, without taking anything.
    #[cfg(feature = "std")]
    pub(super) fn peek(&self, cost: u32, now: Duration) -> Result<(), Refusal> {
        let (pace, full_at) = self.bucket.read(now);
        pace.take(full_at, self.line.newcomer(cost, now)).map(drop)
    }

    pub(super) fn available(&self, now: Duration) -> u32 {
        let (pace, full_at) = self.bucket.read(now);
        pace.available(full_at, now, self.line.demand())
    }

    pub(super) fn refund(&self, tokens: u32, now: Duration) {
        let refund = |pace: Pace, full_at| Ok::<_, Infallible>(pace.refund(full_at, now, tokens));
        let Ok(_) = self.bucket.update(now, refund);
        self.line.wake_head();
    }

    pub(super) fn set_quota(&self, quota: Quota, now: Duration) {
        self.bucket.turn_page(now, Some(Pace::of(quota)));
        self.line.wake_head();
    }
}
