//! A member's dealings with one bucket: the tokens that it has drawn, and what it has to report.

use std::{collections::VecDeque, mem, time::Duration};

use permit_pool::allowance::Reading;

use super::stock::LIFE;
use crate::{
    gcra::{Gcra, Level, micros},
    settings::Bucket,
    wire::{BucketReport, BucketState, Owed},
};

#[derive(Debug)]
pub(super) struct Account {
    name: String,
    gcra: Gcra,
    /// Oldest first, and none is empty.
    batches: VecDeque<Batch>,
    tokens: u64,

    owed: Owed,
    /// `owed`, as of the last request and the last one that was answered.
    sent: Owed,
    booked: Owed,
    returned: u64,
    /// When the oldest returned token was drawn: of those not yet sent, and not yet acknowledged.
    unsent_since: Option<u64>,
    unacked_since: Option<u64>,
    /// What was said to remain and when, less what has been spent since.
    remaining: Option<(i64, Duration)>,
    /// When the window was said to reset.
    resets_at: Option<Duration>,
    /// The estimate of the job that was told so, and how many others ran then.
    in_flight: (u32, u64),
    /// Whether the last request had those three as they are.
    is_reading_sent: bool,
    /// Something has changed since the last request.
    has_news: bool,

    /// The bucket in the last reply, and when that came.
    level: (Level, Duration),
    available: i64,
    window: Option<Window>,
}

#[derive(Debug)]
struct Batch {
    tokens: u64,
    lapses: Duration,
    /// On the server's clock.
    drawn_at: u64,
}

/// The fixed window that was open at the last reply.
#[derive(Clone, Copy, Debug)]
struct Window {
    /// On the server's clock.
    opened: u64,
    /// When the member first heard of it. A job that started earlier was charged to an earlier one.
    heard_at: Duration,
    /// It is sure to be open until then.
    ends: Duration,
}

impl Account {
    pub(super) fn new(bucket: &Bucket) -> Self {
        Self {
            name: bucket.name.clone(),
            gcra: bucket.gcra,
            batches: VecDeque::new(),
            tokens: 0,
            owed: Owed::default(),
            sent: Owed::default(),
            booked: Owed::default(),
            returned: 0,
            unsent_since: None,
            unacked_since: None,
            remaining: None,
            resets_at: None,
            in_flight: (0, 0),
            is_reading_sent: false,
            has_news: false,
            level: Default::default(),
            available: bucket.gcra.burst.into(),
            window: None,
        }
    }

    pub(super) fn name(&self) -> &str {
        &self.name
    }

    pub(super) fn set_quota(&mut self, gcra: Gcra) {
        if gcra != self.gcra {
            (self.gcra, self.level) = (gcra, Default::default());
        }
    }

    pub(super) fn tokens(&self) -> u64 {
        self.tokens
    }

    pub(super) fn available(&self) -> i64 {
        self.available
    }

    pub(super) fn has_news(&self) -> bool {
        self.has_news
    }

    pub(super) fn has_unbooked_costs(&self) -> bool {
        self.owed != self.booked || self.remaining.is_some() || self.resets_at.is_some()
    }

    pub(super) fn next_lapse(&self) -> Option<Duration> {
        Some(self.batches.front()?.lapses)
    }

    pub(super) fn token_wait(&self, now: Duration, cost: u32) -> Duration {
        let (level, at) = self.level;
        match self.tokens >= u64::from(cost) {
            true => Duration::ZERO,
            false => (self.gcra).wait(self.gcra.refilled(level, now.saturating_sub(at)), cost),
        }
    }

    /// Takes what it can of a positive `cost` from the stock, and returns the rest.
    pub(super) fn spend(&mut self, cost: i64) -> i64 {
        if let Some((remaining, _)) = &mut self.remaining {
            *remaining = remaining.saturating_sub(cost);
        }
        cost - self.remove(cost.max(0).unsigned_abs()) as i64
    }

    /// A job that started `age` ago has cost `extra` more than its estimate. The server's clock reads
    /// at least `server_time`.
    pub(super) fn correct(&mut self, now: Duration, extra: i64, age: Duration, server_time: u64) {
        let unused = extra.min(0).unsigned_abs();
        if unused > 0 && self.gcra.window.is_some() {
            // The server takes them back only if that window is still open.
            if let Some(window) = self.window.filter(|it| it.has_start(now, age)) {
                self.note_return(unused, window.opened);
            }
        } else if unused > 0 && self.gcra.terms.is_windowed {
            // As if they had lapsed: the server takes back only what has not flowed in again since.
            // Tokens that are worth nothing by now would only age the others that go with them.
            let age = micros(age.saturating_add(LIFE));
            if unused.saturating_mul(self.gcra.per_token) > age.saturating_mul(self.gcra.per_micro)
            {
                self.note_return(unused, server_time.saturating_sub(age));
            }
        } else {
            // A debt comes out of the stock first, so that it holds for the very next job.
            let owed = self.spend(extra);
            self.owed.corrected = self.owed.corrected.saturating_add(owed);
            self.has_news |= owed != 0;
        }
    }

    /// As `correct`, under the fallback.
    pub(super) fn correct_alone(&mut self, extra: i64) {
        let owed = self.spend(extra);
        self.owed.alone = self.owed.alone.saturating_add(owed);
        self.has_news |= owed != 0;
    }

    /// Whoever enforces the quota has said what remains, or until when, while `others` more jobs run.
    pub(super) fn note_reading(&mut self, now: Duration, reading: Reading, others: u64) {
        let (remaining, mut resets_in) = (reading.remaining, None);
        if let Some(period) = self.gcra.window.map(Duration::from_micros) {
            resets_in = reading.resets_in.map(|wait| wait.min(period));
            // As in `follow_window` of tokens.lua, which cannot tell when the job started.
            let resets_at = resets_in.map(|wait| now + wait);
            let is_before = |end: Duration| resets_at.is_none_or(|at| at + period / 2 < end);
            let began_earlier = self.window.filter(|it| !it.has_start(now, reading.age));
            if began_earlier.is_some_and(|window| is_before(window.ends)) {
                return;
            }
            // Of two readings about different windows, only the later window's counts.
            match self.resets_at.zip(resets_at) {
                Some((pending, _)) if is_before(pending) => return,
                Some((pending, at)) if pending + period / 2 < at => self.remaining = None,
                _ => {}
            }
        }
        if remaining.is_none() && resets_in.is_none() {
            return;
        }
        self.in_flight = (reading.estimate, others);
        if let Some(remaining) = remaining {
            self.remove(self.tokens.saturating_sub(remaining.into()));
            let earlier = self.remaining_at(now).unwrap_or(i64::MAX);
            self.remaining = Some((earlier.min(remaining.into()), now));
        }
        self.resets_at = resets_in.map(|wait| now + wait).or(self.resets_at);
        (self.has_news, self.is_reading_sent) = (true, false);
    }

    pub(super) fn report(&mut self, now: Duration, first: u32, each: u32) -> BucketReport {
        if self.resets_at.take_if(|at| *at <= now).is_some() {
            self.remaining = None;
        }
        (self.has_news, self.is_reading_sent, self.sent) = (false, true, self.owed);
        self.unacked_since = earliest(self.unacked_since, self.unsent_since.take());
        BucketReport {
            name: self.name.clone(),
            first,
            each,
            owed: self.owed,
            booked: self.booked,
            returned: self.returned,
            returned_since: self.unacked_since.unwrap_or(0),
            remaining: (self.remaining_at(now)).map(|it| it.saturating_sub_unsigned(self.tokens)),
            resets_in: self.resets_at.map(|at| micros(at - now)),
            opened: self.window.map_or(0, |window| window.opened),
            estimate: self.in_flight.0,
            others: self.in_flight.1,
            available: self.available,
        }
    }

    pub(super) fn acknowledge(&mut self) {
        (self.unacked_since, self.booked) = (None, self.sent);
        if self.is_reading_sent {
            (self.remaining, self.resets_at) = (None, None);
        }
    }

    pub(super) fn observe(&mut self, state: BucketState, sent: Duration, now: Duration) {
        let BucketState { level, opened } = state;
        (self.level, self.available) = ((level, now), self.gcra.available(level));
        let same = self.window.filter(|known| known.opened == opened);
        if self.window.is_some() && same.is_none() {
            (self.remaining, self.resets_at) = (None, None);
        }
        // Counted from before the request, with a lease's margin for a slow clock.
        let left = Duration::from_micros(level.resets_in);
        self.window = (opened > 0).then(|| Window {
            opened,
            heard_at: same.map_or(now, |known| known.heard_at),
            ends: sent + left - left / 50,
        });
    }

    pub(super) fn add(&mut self, tokens: u64, lapses: Duration, drawn_at: u64) {
        // They were drawn before the server knew how few remain.
        let room = self.remaining.map(|(left, _)| left.max(0).unsigned_abs());
        let tokens = room.map_or(tokens, |room| tokens.min(room.saturating_sub(self.tokens)));
        if tokens > 0 {
            self.tokens += tokens;
            self.batches.push_back(Batch {
                tokens,
                lapses: self.window.map_or(lapses, |window| lapses.min(window.ends)),
                drawn_at,
            });
        }
    }

    /// Returns the batches that have lapsed by `now`.
    pub(super) fn give_back(&mut self, now: Duration) {
        while self.next_lapse().is_some_and(|lapses| lapses <= now) {
            let oldest = self.batches.pop_front().expect("it was just seen");
            self.tokens -= oldest.tokens;
            self.note_return(oldest.tokens, oldest.drawn_at);
        }
    }

    /// Takes up to `tokens`, oldest first, and returns how many it took.
    fn remove(&mut self, tokens: u64) -> u64 {
        let mut left = tokens;
        while let Some(oldest) = self.batches.front_mut() {
            if oldest.tokens > left {
                oldest.tokens -= mem::take(&mut left);
                break;
            }
            left -= oldest.tokens;
            self.batches.pop_front();
        }
        self.tokens -= tokens - left;
        tokens - left
    }

    fn remaining_at(&self, now: Duration) -> Option<i64> {
        let (remaining, at) = self.remaining?;
        let ticks = match self.gcra.window {
            Some(_) => 0,
            None => micros(now.saturating_sub(at)).saturating_mul(self.gcra.per_micro),
        };
        Some(remaining.saturating_add_unsigned(ticks / self.gcra.per_token))
    }

    fn note_return(&mut self, tokens: u64, drawn_at: u64) {
        self.returned = self.returned.saturating_add(tokens);
        self.unsent_since = earliest(self.unsent_since, Some(drawn_at));
        self.has_news = true;
    }
}

impl Window {
    /// Whether a job that started `age` ago did so in this window, or a later one.
    fn has_start(self, now: Duration, age: Duration) -> bool {
        age <= now.saturating_sub(self.heard_at)
    }
}

fn earliest(one: Option<u64>, other: Option<u64>) -> Option<u64> {
    one.into_iter().chain(other).min()
}
