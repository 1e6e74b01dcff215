//! The token bucket behind a pool's rate, and behind each of its meters.
//!
//! A timer rings late, and a bucket with a small burst would lose that time at each start. So a job that
//! was polled late dates its take back, by [`Moment::catch_up`] at most.

use core::{convert::Infallible, time::Duration};

use super::Denial;
use crate::{
    rate::{Bucket, Correction, Gcra, Quota, Spent, Surplus, Ticks, TokenRequest},
    sync::{AtomicBool, Hook, Ordering::Relaxed, Table, const_fn},
};

/// When a job asks to start, and how much of a late wake-up it may make good.
#[derive(Clone, Copy)]
pub(crate) struct Moment {
    pub(crate) now: Duration,
    /// How long after its tokens were due this job was polled.
    pub(crate) lateness: Duration,
    /// The most lateness that counts, which follows the timer's tick.
    pub(crate) catch_up: Duration,
}

impl Moment {
    /// If the last job was late and left the bucket `behind`, this one goes on with its catching
    /// up. Otherwise each tick of a timer would start only two jobs.
    #[inline]
    pub(crate) fn request(
        self,
        cost: u32,
        gcra: Gcra,
        full_at: Ticks,
        behind: bool,
    ) -> TokenRequest {
        let earliest = self.now.saturating_sub(self.catch_up);
        let backdate_to = match behind && full_at >= gcra.ticks(earliest) {
            true => earliest,
            false => self.now.saturating_sub(self.lateness).max(earliest),
        };
        TokenRequest {
            backdate_to,
            ..TokenRequest::new(cost, self.now)
        }
    }
}

pub(crate) struct Tokens {
    bucket: Bucket,
    /// Whether the last take left some catching up to do. Relaxed: the bucket has the last word.
    behind: AtomicBool,
    /// Installed once there is a quota. A take that still sees the bucket of `UNSET` fails to swap
    /// it, and looks again.
    hook: Hook<Admitting>,
}

/// Stands in until there is a quota. It is full, whatever quota its tokens are carried over to.
const UNSET: Quota = Quota::new(1, Duration::MAX).burst(u32::MAX);

/// What admission asks of a bucket. It goes through a [`Hook`], so that firmware whose pools have a clock
/// and no quota does not link the arithmetic.
struct Admitting {
    check: fn(&Tokens, u32, u64, Duration) -> Result<(), Denial>,
    take: fn(&Tokens, u32, &Moment, bool) -> bool,
    available_up_to: fn(&Tokens, u32, Duration) -> u32,
    refund: fn(&Tokens, u32, Duration),
}

impl Table for Admitting {
    const FUNCTIONS: &Self = &Self {
        check: Tokens::check_bucket,
        take: Tokens::take_fully,
        available_up_to: Tokens::count_up_to,
        refund: Tokens::refund_bucket,
    };
}

impl Tokens {
    const_fn! {
        pub(super) const fn new(quota: Quota) -> Self {
            Self {
                bucket: Bucket::new(quota),
                behind: AtomicBool::new(false),
                hook: Hook::installed(),
            }
        }
    }

    const_fn! {
        /// Nothing may be asked of it before `set_quota`.
        pub(super) const fn unset() -> Self {
            Self {
                bucket: Bucket::new(UNSET),
                behind: AtomicBool::new(false),
                hook: Hook::empty(),
            }
        }
    }

    #[inline]
    pub(super) fn is_set(&self) -> bool {
        self.hook.is_installed()
    }

    /// Whether `cost` tokens are there, after `reserved` others. It takes nothing.
    #[inline]
    pub(super) fn check(&self, cost: u32, reserved: u64, now: Duration) -> Result<(), Denial> {
        (self.hook.functions().check)(self, cost, reserved, now)
    }

    fn check_bucket(&self, cost: u32, reserved: u64, now: Duration) -> Result<(), Denial> {
        let (gcra, full_at) = self.bucket.read(now);
        let request = TokenRequest {
            reserved,
            ..TokenRequest::new(cost, now)
        };
        gcra.take(full_at, request)
            .map(drop)
            .map_err(Denial::of_tokens)
    }

    #[inline(always)]
    pub(super) fn take(&self, cost: u32, moment: &Moment) -> Option<Surplus> {
        if cost == 0 {
            return Some(Surplus::UNKNOWN);
        }
        let behind = self.behind.load(Relaxed);
        if !behind && moment.lateness.is_zero() {
            if let Some(surplus) = self.bucket.take_quickly(cost, moment.now) {
                return Some(surplus);
            }
        }
        (self.hook.functions().take)(self, cost, moment, behind).then_some(Surplus::UNKNOWN)
    }

    #[inline(never)]
    fn take_fully(&self, cost: u32, moment: &Moment, behind: bool) -> bool {
        let take =
            |gcra: Gcra, full_at| gcra.take(full_at, moment.request(cost, gcra, full_at, behind));
        let Ok((gcra, full_at)) = self.bucket.update(moment.now, take) else {
            return false;
        };
        self.behind.store(full_at < gcra.ticks(moment.now), Relaxed);
        true
    }

    pub(crate) fn available(&self, now: Duration) -> u32 {
        let (gcra, full_at) = self.bucket.read(now);
        gcra.available(full_at, now, 0)
    }

    #[inline]
    pub(super) fn available_up_to(&self, most: u32, now: Duration) -> u32 {
        (self.hook.functions().available_up_to)(self, most, now)
    }

    /// It spares the division where tokens are plentiful.
    fn count_up_to(&self, most: u32, now: Duration) -> u32 {
        let (gcra, full_at) = self.bucket.read(now);
        match gcra.take(full_at, TokenRequest::new(most, now)) {
            Ok(_) if most <= gcra.burst => most,
            _ => gcra.available(full_at, now, 0),
        }
    }

    pub(super) fn refund(&self, tokens: u32, now: Duration) {
        (self.hook.functions().refund)(self, tokens, now);
    }

    fn refund_bucket(&self, tokens: u32, now: Duration) {
        self.change(now, |gcra, full_at| gcra.refund(full_at, now, tokens));
    }

    pub(super) fn correct(&self, correction: Correction, now: Duration) {
        self.change(now, |gcra, full_at| gcra.correct(full_at, now, correction));
    }

    fn change(&self, now: Duration, change: impl Fn(Gcra, Ticks) -> Ticks) {
        let change = |gcra, full_at| Ok::<_, Infallible>(change(gcra, full_at));
        let Ok(_) = self.bucket.update(now, change);
    }

    pub(crate) fn save(&self, now: Duration) -> Spent {
        self.bucket.save(now)
    }

    pub(crate) fn restore(&self, saved: Spent, elapsed: Duration, now: Duration) {
        self.bucket.restore(saved, elapsed, now);
    }

    pub(crate) fn quota(&self) -> Quota {
        self.bucket.quota()
    }

    pub(crate) fn set_quota(&self, quota: Quota, now: Duration) {
        self.bucket.set_quota(quota, now);
        if !self.is_set() && quota.starts_empty() {
            self.change(now, |gcra, full_at| gcra.lower_to(full_at, now, 0));
        }
        self.hook.install();
    }
}
