//! One key's limit, rate and delay: sequential code that is handed the time.

use core::{task::Waker, time::Duration};
use std::boxed::Box;

use super::{PerKey, line::Line};
use crate::{
    pool::admit::{Denial, tokens::Moment},
    queue::Priority,
    rate::{Gcra, Ticks, TokenRequest},
};

/// A `PerKey`, with its rate worked out.
#[derive(Clone, Copy)]
pub(super) struct Settings {
    pub(super) per_key: PerKey,
    gcra: Option<Gcra>,
}

impl Settings {
    pub(super) fn of(per_key: PerKey) -> Self {
        let gcra = per_key.rate.map(Gcra::of);
        Self { per_key, gcra }
    }

    fn first_full_at(&self, now: Duration) -> Ticks {
        let is_empty = self.per_key.rate.is_some_and(|quota| quota.starts_empty());
        let missing = |gcra: Gcra| if is_empty { gcra.capacity() } else { 0 };
        self.gcra.map_or(0, |gcra| gcra.ticks(now) + missing(gcra))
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
    /// Its jobs that are running.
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

/// What others in the key's line will take first.
#[derive(Clone, Copy, Default)]
pub(super) struct Reserved {
    pub(super) weight: u64,
    pub(super) tokens: u64,
}

/// Every method takes the settings that keys have by `default`.
pub(super) struct KeyState {
    own: Option<Box<Settings>>,
    in_use: usize,
    running: usize,
    full_at: Ticks,
    /// Whether the last take left some catching up to do.
    behind: bool,
    paused_until: Duration,
    has_default_rate: bool,
    /// Only a holder of the scheduler's lock changes this, or anything in it.
    pub(super) line: Option<Box<Line>>,
    /// The key's only waiting job, if that stands in the pool's queue with no line. The next
    /// `Session` to lock the key makes a line of it.
    pub(super) sole_waiter: Option<(Priority, Waker)>,
}

impl KeyState {
    /// A new key, where keys have no rate by default.
    pub(super) const PLAIN: Self = Self {
        own: None,
        in_use: 0,
        running: 0,
        full_at: 0,
        behind: false,
        paused_until: Duration::ZERO,
        has_default_rate: false,
        line: None,
        sole_waiter: None,
    };

    pub(super) fn new(default: &Settings, now: Duration) -> Self {
        Self {
            full_at: default.first_full_at(now),
            has_default_rate: default.gcra.is_some(),
            ..Self::PLAIN
        }
    }

    /// How many jobs are running, if the default limit and that are all there is to the key.
    #[inline]
    pub(super) fn as_count(&self) -> Option<u32> {
        let is_plain = !self.has_default_rate && self.own.is_none() && self.paused_until.is_zero();
        let is_count = is_plain && !self.has_waiters() && self.in_use == self.running;
        u32::try_from(self.running).ok().filter(|_| is_count)
    }

    #[inline]
    pub(super) fn set_count(&mut self, running: u32) {
        (self.in_use, self.running) = (running as usize, running as usize);
    }

    #[inline]
    pub(super) fn has_waiters(&self) -> bool {
        self.line.is_some() || self.sole_waiter.is_some()
    }

    pub(super) fn queued(&self) -> usize {
        let sole = usize::from(self.sole_waiter.is_some());
        self.line.as_ref().map_or(sole, |line| line.len())
    }

    #[inline]
    pub(super) fn settings<'a>(&'a self, default: &'a Settings) -> &'a Settings {
        self.own.as_deref().unwrap_or(default)
    }

    /// Whether a job could start, after the `reserved` ones.
    #[inline]
    pub(super) fn check(
        &self,
        default: &Settings,
        weight: u32,
        reserved: Reserved,
        now: Duration,
    ) -> Result<(), Denial> {
        let settings = self.settings(default);
        if now < self.paused_until {
            let retry_after = (self.paused_until != Duration::MAX).then(|| self.paused_until - now);
            return Err(Denial::Paused { retry_after });
        }
        if self.in_use as u64 + reserved.weight + u64::from(weight) > settings.per_key.limit as u64
        {
            return Err(Denial::KeyFull);
        }
        let Some(gcra) = settings.gcra else {
            return Ok(());
        };
        let request = TokenRequest {
            reserved: reserved.tokens,
            ..TokenRequest::new(1, now)
        };
        gcra.take(self.full_at, request)
            .map(drop)
            .map_err(Denial::of_tokens)
    }

    #[inline]
    pub(super) fn take(
        &mut self,
        default: &Settings,
        weight: u32,
        moment: &Moment,
    ) -> Result<(), Denial> {
        self.check(default, weight, Reserved::default(), moment.now)?;
        if let Some(gcra) = self.settings(default).gcra {
            let request = moment.request(1, gcra, self.full_at, self.behind);
            self.full_at = gcra
                .take(self.full_at, request)
                .map_err(Denial::of_tokens)?;
            self.behind = self.full_at < gcra.ticks(moment.now);
        }
        self.paused_until = Duration::ZERO;
        self.in_use += weight as usize;
        self.running += 1;
        Ok(())
    }

    /// `unused_since` is when the job took its token, if it never began.
    #[inline]
    pub(super) fn release(
        &mut self,
        default: &Settings,
        weight: u32,
        unused_since: Option<Duration>,
    ) {
        self.in_use -= weight as usize;
        self.running -= 1;
        if let Some((taken_at, gcra)) = unused_since.zip(self.settings(default).gcra) {
            self.full_at = gcra.refund(self.full_at, taken_at, 1);
        }
    }

    pub(super) fn pause_until(&mut self, deadline: Duration) {
        self.paused_until = self.paused_until.max(deadline);
    }

    /// A key that is in use keeps its tokens. An idle one is the same as none, and starts afresh.
    pub(super) fn set_own(&mut self, default: &Settings, own: Option<Settings>, now: Duration) {
        let (old, new) = (self.settings(default), own.as_ref().unwrap_or(default));
        let is_new = self.own.is_none() && self.is_full(default, now);
        self.full_at = match (old.gcra, new.gcra) {
            (Some(old), Some(new)) if !is_new => old.convert_owing(self.full_at, now, new, 0),
            _ => new.first_full_at(now),
        };
        self.own = own.map(Box::new);
    }

    fn is_full(&self, default: &Settings, now: Duration) -> bool {
        self.settings(default)
            .gcra
            .is_none_or(|gcra| self.full_at <= gcra.ticks(now))
    }

    /// Whether a key that no job holds has nothing to remember.
    pub(super) fn is_idle(&self, default: &Settings, now: Duration) -> bool {
        self.paused_until <= now && self.is_full(default, now)
    }

    pub(super) fn stats(&self, default: &Settings, now: Duration) -> KeyStats {
        let settings = self.settings(default);
        KeyStats {
            limit: settings.per_key.limit,
            running: self.running,
            in_use: self.in_use,
            queued: self.queued(),
            tokens: settings
                .gcra
                .map(|gcra| gcra.available(self.full_at, now, 0)),
            paused_for: (now < self.paused_until).then(|| self.paused_until - now),
        }
    }
}
