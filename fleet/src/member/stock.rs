//! The tokens that a member has drawn, and the totals that it reports for each bucket.

use std::{collections::VecDeque, mem, time::Duration};

use super::Costs;
use crate::{
    gcra::{Gcra, micros},
    settings::{Bucket, MAX_BUCKETS, Settings},
    wire::BucketReport,
};

/// How long a token can be used after it was drawn. It is part of the slack in `burst + rate × T`.
const LIFE: Duration = Duration::from_millis(60);

/// Recent use is counted over this window and the one before, well within a token's life.
const WINDOW: Duration = Duration::from_millis(15);

#[derive(Debug)]
pub(super) struct Stock {
    /// The first `active` are in the order of the settings. The rest belong to meters that have been
    /// removed, whose totals must go on from where they were if they come back.
    accounts: Vec<Account>,
    active: usize,
    window_started: Duration,
    /// In this window and the one before.
    used: [Use; 2],
    /// Jobs started since the last draw, and when that draw lapses.
    streak: (u64, Duration),
    /// The last draw was met in full, so drawing ahead is likely to work.
    plentiful: bool,
    running_low: bool,
}

#[derive(Clone, Copy, Debug, Default)]
struct Use {
    jobs: u64,
    tokens: [u64; MAX_BUCKETS],
}

#[derive(Debug)]
struct Account {
    name: String,
    gcra: Gcra,
    /// Oldest first, and none is empty.
    batches: VecDeque<Batch>,
    tokens: u64,
    corrected: i64,
    returned: u64,
    /// When the oldest returned token was drawn: of those not yet sent, and not yet acknowledged.
    unsent_since: Option<u64>,
    unacked_since: Option<u64>,
    /// What was said to remain and when, less what has been spent since.
    remaining: Option<(i64, Duration)>,
    remaining_sent: bool,
    /// Something has changed since the last request.
    has_news: bool,
    available: i64,
}

#[derive(Debug)]
struct Batch {
    tokens: u64,
    lapses: Duration,
    /// On the server's clock.
    drawn_at: u64,
}

impl Stock {
    pub(super) fn new(settings: &Settings) -> Self {
        Self {
            accounts: settings.buckets.iter().map(Account::new).collect(),
            active: settings.buckets.len(),
            window_started: Duration::ZERO,
            used: Default::default(),
            streak: (0, Duration::ZERO),
            plentiful: false,
            running_low: false,
        }
    }

    pub(super) fn rearrange(&mut self, settings: &Settings) {
        self.give_back_all();
        for (index, bucket) in settings.buckets.iter().enumerate() {
            let known = self
                .accounts
                .iter()
                .position(|account| account.name == bucket.name);
            let account =
                known.map_or_else(|| Account::new(bucket), |known| self.accounts.remove(known));
            self.accounts.insert(
                index,
                Account {
                    gcra: bucket.gcra,
                    ..account
                },
            );
        }
        self.active = settings.buckets.len();
        self.used = Default::default();
    }

    fn active(&self) -> &[Account] {
        &self.accounts[..self.active]
    }

    fn active_mut(&mut self) -> &mut [Account] {
        &mut self.accounts[..self.active]
    }

    pub(super) fn covers(&self, costs: &Costs) -> bool {
        let mut accounts = self.active().iter().zip(costs);
        accounts.all(|(account, &cost)| account.tokens >= u64::from(cost))
    }

    /// Takes from every bucket or from none.
    pub(super) fn take(&mut self, now: Duration, costs: &Costs) -> bool {
        if self.active == 0 {
            return true;
        }
        self.lapse(now);
        if !self.covers(costs) {
            return false;
        }
        self.streak.0 += 1;
        self.used[0].jobs += 1;
        let mut low = false;
        for (index, account) in self.accounts[..self.active].iter_mut().enumerate() {
            account.remove(costs[index].into());
            account.spent(costs[index].into());
            self.used[0].tokens[index] =
                self.used[0].tokens[index].saturating_add(costs[index].into());
            low |= account.tokens < self.used[0].tokens[index] / 2 + self.used[1].tokens[index] / 2;
        }
        self.running_low = low && self.plentiful && self.recent_jobs() >= 2;
        true
    }

    /// Gives up the tokens that are too old, and moves the window of recent use on.
    pub(super) fn lapse(&mut self, now: Duration) {
        self.active_mut()
            .iter_mut()
            .for_each(|account| account.give_back(now));
        let age = now.saturating_sub(self.window_started);
        if age >= WINDOW {
            let previous = if age < 2 * WINDOW {
                self.used[0]
            } else {
                Use::default()
            };
            (self.used, self.window_started) = ([Use::default(), previous], now);
        }
    }

    pub(super) fn next_lapse(&self) -> Duration {
        let oldest = self
            .active()
            .iter()
            .filter_map(|account| account.batches.front());
        oldest
            .map(|batch| batch.lapses)
            .min()
            .unwrap_or(Duration::MAX)
    }

    pub(super) fn give_back_all(&mut self) {
        self.active_mut()
            .iter_mut()
            .for_each(|account| account.give_back(Duration::MAX));
        self.running_low = false;
    }

    pub(super) fn recent_jobs(&self) -> u64 {
        self.used[0].jobs + self.used[1].jobs
    }

    /// How many jobs are likely to follow one that has found no tokens.
    pub(super) fn expected_jobs(&mut self, now: Duration) -> u64 {
        self.lapse(now);
        // Over a slow link, recent use has faded by the time that a draw comes.
        let streak = if now < self.streak.1 {
            self.streak.0
        } else {
            0
        };
        self.recent_jobs().max((2 * streak).saturating_sub(1))
    }

    pub(super) fn is_running_low(&self) -> bool {
        self.running_low
    }

    pub(super) fn has_news(&self) -> bool {
        self.active().iter().any(|account| account.has_news)
    }

    /// A debt comes out of the stock first, so that it holds for the very next job.
    pub(super) fn correct(&mut self, index: usize, extra: i64) {
        let account = &mut self.accounts[index];
        let owed = extra - account.remove(extra.max(0).unsigned_abs()) as i64;
        account.corrected = account.corrected.saturating_add(owed);
        account.has_news |= owed != 0;
        account.spent(extra);
    }

    /// Returns what a job that started `age` before `server_time` did not need, as if it had lapsed:
    /// the server takes back only what has not flowed in again since it was drawn.
    pub(super) fn return_unused(
        &mut self,
        index: usize,
        tokens: u64,
        age: Duration,
        server_time: u64,
    ) {
        let (account, age) = (&mut self.accounts[index], age.saturating_add(LIFE));
        // Tokens that are worth nothing by now would only age the others that are sent with them.
        if account
            .gcra
            .refilled(tokens.saturating_mul(account.gcra.per_token), age)
            > 0
        {
            account.note_return(tokens, server_time.saturating_sub(micros(age)));
        }
    }

    /// For a job that starts without its tokens, so that a refund of its estimate is no gift.
    pub(super) fn owe(&mut self, costs: &Costs) {
        (0..self.active).for_each(|index| self.correct(index, costs[index].into()));
    }

    pub(super) fn lower(&mut self, now: Duration, index: usize, remaining: u32) {
        let account = &mut self.accounts[index];
        account.remove(account.tokens.saturating_sub(remaining.into()));
        let earlier = account.remaining_at(now).unwrap_or(i64::MAX);
        account.remaining = Some((earlier.min(remaining.into()), now));
        (account.has_news, account.remaining_sent) = (true, false);
    }

    pub(super) fn report(&mut self, now: Duration, blocked_on: Option<Costs>) -> Vec<BucketReport> {
        self.running_low = false;
        let (used, jobs) = (self.used, self.recent_jobs());
        let report = |(index, account): (usize, &mut Account)| {
            let first = blocked_on.map_or(0, |costs| costs[index]);
            let recent = used[0].tokens[index].saturating_add(used[1].tokens[index]);
            (account.has_news, account.remaining_sent) = (false, true);
            account.unacked_since = earliest(account.unacked_since, account.unsent_since.take());
            BucketReport {
                name: account.name.clone(),
                first,
                each: if jobs == 0 {
                    first
                } else {
                    recent.div_ceil(jobs) as u32
                },
                corrected: account.corrected,
                returned: account.returned,
                returned_since: account.unacked_since.unwrap_or(0),
                remaining: account
                    .remaining_at(now)
                    .map(|left| left.saturating_sub_unsigned(account.tokens)),
                available: account.available,
            }
        };
        self.active_mut()
            .iter_mut()
            .enumerate()
            .map(report)
            .collect()
    }

    /// The server has the last report.
    pub(super) fn acknowledge(&mut self) {
        for account in self.active_mut() {
            account.unacked_since = None;
            account.remaining.take_if(|_| account.remaining_sent);
        }
        self.plentiful = false;
    }

    /// `drawn_by` is on the member's clock, and `drawn_at` on the server's.
    pub(super) fn add(&mut self, tokens: &[u64], drawn_by: Duration, drawn_at: u64, in_full: bool) {
        let lapses = drawn_by + LIFE;
        (self.streak, self.plentiful) = ((0, lapses), in_full);
        for (account, &tokens) in self.active_mut().iter_mut().zip(tokens) {
            // They were drawn before the server knew how few remain.
            let room = account
                .remaining
                .map(|(left, _)| left.max(0).unsigned_abs());
            let tokens = room.map_or(tokens, |room| {
                tokens.min(room.saturating_sub(account.tokens))
            });
            if tokens > 0 {
                account.tokens += tokens;
                account.batches.push_back(Batch {
                    tokens,
                    lapses,
                    drawn_at,
                });
            }
        }
    }

    pub(super) fn set_available(&mut self, available: &[i64]) {
        for (account, &available) in self.active_mut().iter_mut().zip(available) {
            account.available = available;
        }
    }

    pub(super) fn available(&self, index: usize) -> i64 {
        self.accounts[index].available
    }
}

impl Account {
    fn new(bucket: &Bucket) -> Self {
        Self {
            name: bucket.name.clone(),
            gcra: bucket.gcra,
            batches: VecDeque::new(),
            tokens: 0,
            corrected: 0,
            returned: 0,
            unsent_since: None,
            unacked_since: None,
            remaining: None,
            remaining_sent: false,
            has_news: false,
            available: bucket.gcra.burst.into(),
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

    fn spent(&mut self, tokens: i64) {
        if let Some((remaining, _)) = &mut self.remaining {
            *remaining = remaining.saturating_sub(tokens);
        }
    }

    fn remaining_at(&self, now: Duration) -> Option<i64> {
        let (remaining, at) = self.remaining?;
        let ticks = micros(now.saturating_sub(at)).saturating_mul(self.gcra.per_micro);
        Some(remaining.saturating_add_unsigned(ticks / self.gcra.per_token))
    }

    /// Returns the batches that have lapsed by `now`.
    fn give_back(&mut self, now: Duration) {
        while self
            .batches
            .front()
            .is_some_and(|oldest| oldest.lapses <= now)
        {
            let oldest = self.batches.pop_front().expect("it was just seen");
            self.tokens -= oldest.tokens;
            self.note_return(oldest.tokens, oldest.drawn_at);
        }
    }

    fn note_return(&mut self, tokens: u64, drawn_at: u64) {
        self.returned = self.returned.saturating_add(tokens);
        self.unsent_since = earliest(self.unsent_since, Some(drawn_at));
        self.has_news = true;
    }
}

fn earliest(one: Option<u64>, other: Option<u64>) -> Option<u64> {
    one.into_iter().chain(other).min()
}
