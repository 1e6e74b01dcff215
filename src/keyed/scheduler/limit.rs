//! One key's slots, rate and delay.
//!
//! A job passes a limit in four steps: `check` finds room, `reserve` sets the room aside, `commit`
//! dates the token as the job starts, and `release` frees the slots as it ends.

use core::time::Duration;

use super::super::{KeyStats, PerKey};
use crate::{
    pool::{Denial, Moment},
    rate::{Gcra, Ticks, TokenRequest},
    sync::Arc,
};

/// A `PerKey`, with its rate worked out. Keys share it.
pub(crate) struct Settings {
    pub(crate) per_key: PerKey,
    rate: Option<Gcra>,
}

impl Settings {
    pub(super) fn of(per_key: PerKey) -> Arc<Self> {
        let rate = per_key.rate.map(Gcra::of);
        Arc::new(Self { per_key, rate })
    }

    fn first_full_at(&self, now: Duration) -> Ticks {
        self.rate.map_or(0, |rate| rate.first_full_at(now))
    }
}

/// Jobs that have reserved nothing yet, and go first.
#[derive(Clone, Copy, Default)]
pub(super) struct Ahead {
    pub(super) jobs: u32,
    pub(super) weight: u64,
}

/// The bucket after a start that has yet to be committed.
pub(super) struct Start {
    full_at: Ticks,
    is_behind: bool,
}

pub(super) struct Limit {
    pub(super) settings: Arc<Settings>,
    /// The weight of the jobs that have reserved or started, and their number.
    in_use: usize,
    running: u32,
    /// Those of them that have not started, for each of which a token stays in the bucket.
    reserved: u32,
    full_at: Ticks,
    /// Whether the last start left some catching up to do: see `Moment::request`.
    is_behind: bool,
    paused_until: Duration,
}

impl Limit {
    pub(super) fn new(settings: Arc<Settings>, now: Duration) -> Self {
        Self {
            in_use: 0,
            running: 0,
            reserved: 0,
            full_at: settings.first_full_at(now),
            is_behind: false,
            paused_until: Duration::ZERO,
            settings,
        }
    }

    #[inline]
    pub(super) fn per_key(&self) -> &PerKey {
        &self.settings.per_key
    }

    #[inline]
    pub(super) fn free_slots(&self) -> usize {
        self.per_key().limit.saturating_sub(self.in_use)
    }

    #[inline]
    pub(super) fn has_reservations(&self) -> bool {
        self.reserved > 0
    }

    #[inline]
    fn check_delay(&self, now: Duration) -> Result<(), Denial> {
        if now >= self.paused_until {
            return Ok(());
        }
        let retry_after = (self.paused_until != Duration::MAX).then(|| self.paused_until - now);
        Err(Denial::Paused { retry_after })
    }

    #[inline(always)]
    pub(super) fn check(&self, weight: u32, ahead: Ahead, now: Duration) -> Result<(), Denial> {
        self.check_delay(now)?;
        if ahead.weight + u64::from(weight) > self.free_slots() as u64 {
            return Err(Denial::KeyFull);
        }
        let Some(rate) = self.settings.rate else {
            return Ok(());
        };
        let request = TokenRequest {
            reserved: u64::from(self.reserved) + u64::from(ahead.jobs),
            ..TokenRequest::new(1, now)
        };
        rate.take(self.full_at, request)
            .map(drop)
            .map_err(Denial::of_tokens)
    }

    #[inline]
    pub(super) fn reserve(&mut self, weight: u32) {
        self.in_use += weight as usize;
        self.running += 1;
        self.reserved += 1;
    }

    /// Undoes `reserve`.
    pub(super) fn cancel(&mut self, weight: u32) {
        self.reserved -= 1;
        self.release(weight);
    }

    /// The first half of `commit`, which changes nothing. It fails if a delay or a new quota has come
    /// since `check`.
    #[inline]
    pub(super) fn prepare(&self, moment: &Moment) -> Option<Start> {
        self.check_delay(moment.now).ok()?;
        let Some(rate) = self.settings.rate else {
            return Some(Start {
                full_at: 0,
                is_behind: false,
            });
        };
        let request = moment.request(1, rate, self.full_at, self.is_behind);
        let full_at = rate.take(self.full_at, request).ok()?;
        let is_behind = full_at < rate.ticks(moment.now);
        Some(Start { full_at, is_behind })
    }

    #[inline]
    pub(super) fn commit(&mut self, start: Start) {
        self.reserved -= 1;
        (self.full_at, self.is_behind) = (start.full_at, start.is_behind);
    }

    #[inline]
    pub(super) fn release(&mut self, weight: u32) {
        self.in_use -= weight as usize;
        self.running -= 1;
    }

    /// Returns the token of a job that committed at `taken_at` and never began.
    pub(super) fn refund(&mut self, taken_at: Duration) {
        if let Some(rate) = self.settings.rate {
            self.full_at = rate.refund(self.full_at, taken_at, 1);
        }
    }

    pub(super) fn pause_until(&mut self, deadline: Duration) {
        self.paused_until = self.paused_until.max(deadline);
    }

    /// The bucket keeps its tokens, unless it `is_new`.
    pub(super) fn set(&mut self, settings: Arc<Settings>, is_new: bool, now: Duration) {
        self.full_at = match (self.settings.rate, settings.rate) {
            (Some(old), Some(new)) if !is_new => old.convert_owing(self.full_at, now, new, 0),
            _ => settings.first_full_at(now),
        };
        self.settings = settings;
    }

    /// When the bucket is full, if that is after `now`.
    pub(super) fn refilled_at(&self, now: Duration) -> Option<Duration> {
        let rate = self.settings.rate?;
        let missing = self.full_at - rate.ticks(now);
        (missing > 0).then(|| now.saturating_add(rate.duration(missing)))
    }

    /// From when on a limit with no job has nothing to remember.
    pub(super) fn forgettable_at(&self, now: Duration) -> Duration {
        self.paused_until
            .max(self.refilled_at(now).unwrap_or_default())
    }

    pub(super) fn stats(&self, queued: u32, now: Duration) -> KeyStats {
        let available = |rate: Gcra| rate.available(self.full_at, now, self.reserved.into());
        KeyStats {
            limit: self.per_key().limit,
            running: self.running as usize,
            in_use: self.in_use,
            queued: queued as usize,
            tokens: self.settings.rate.map(available),
            paused_for: (now < self.paused_until).then(|| self.paused_until - now),
        }
    }
}
