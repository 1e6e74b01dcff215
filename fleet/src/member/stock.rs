//! A member's accounts, one for each bucket, and how fast it has lately used them.

use std::time::Duration;

use super::{Costs, account::Account};
use crate::{
    settings::{MAX_BUCKETS, Settings},
    wire::{BucketReport, BucketState},
};

/// How long a token can be used after it was drawn. It is part of the slack in `burst + rate × T`.
pub(super) const LIFE: Duration = Duration::from_millis(60);

/// Recent use is counted over this interval and the one before, well within a token's life.
const INTERVAL: Duration = Duration::from_millis(15);

#[derive(Debug)]
pub(super) struct Stock {
    /// The first `active` are in the order of the settings. The rest belong to meters that have been
    /// removed, whose totals must go on from where they were if they come back.
    accounts: Vec<Account>,
    active: usize,
    interval_started: Duration,
    /// In this interval and the one before.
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

impl Stock {
    pub(super) fn new(settings: &Settings) -> Self {
        Self {
            accounts: settings.buckets.iter().map(Account::new).collect(),
            active: settings.buckets.len(),
            interval_started: Duration::ZERO,
            used: Default::default(),
            streak: (0, Duration::ZERO),
            plentiful: false,
            running_low: false,
        }
    }

    pub(super) fn rearrange(&mut self, settings: &Settings) {
        self.give_back_all();
        for (index, bucket) in settings.buckets.iter().enumerate() {
            let known = self.accounts.iter().position(|it| it.name() == bucket.name);
            let mut account =
                known.map_or_else(|| Account::new(bucket), |known| self.accounts.remove(known));
            account.set_quota(bucket.gcra);
            self.accounts.insert(index, account);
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
        accounts.all(|(account, &cost)| account.tokens() >= u64::from(cost))
    }

    /// Whether it covers `costs` with tokens that have not lapsed.
    pub(super) fn has(&mut self, now: Duration, costs: &Costs) -> bool {
        if self.active > 0 {
            self.lapse(now);
        }
        self.covers(costs)
    }

    /// For costs that it `has`.
    pub(super) fn take(&mut self, costs: &Costs) {
        if self.active == 0 {
            return;
        }
        self.streak.0 += 1;
        self.used[0].jobs += 1;
        let mut low = false;
        for (index, account) in self.accounts[..self.active].iter_mut().enumerate() {
            account.spend(costs[index].into());
            self.used[0].tokens[index] =
                self.used[0].tokens[index].saturating_add(costs[index].into());
            low |=
                account.tokens() < self.used[0].tokens[index] / 2 + self.used[1].tokens[index] / 2;
        }
        self.running_low = low && self.plentiful && self.recent_jobs() >= 2;
    }

    /// Gives up the tokens that are too old, and moves the interval of recent use on.
    pub(super) fn lapse(&mut self, now: Duration) {
        self.active_mut()
            .iter_mut()
            .for_each(|account| account.give_back(now));
        let age = now.saturating_sub(self.interval_started);
        if age >= INTERVAL {
            let previous = if age < 2 * INTERVAL {
                self.used[0]
            } else {
                Use::default()
            };
            (self.used, self.interval_started) = ([Use::default(), previous], now);
        }
    }

    pub(super) fn next_lapse(&self) -> Duration {
        let lapses = self.active().iter().filter_map(Account::next_lapse);
        lapses.min().unwrap_or(Duration::MAX)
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
        self.active().iter().any(Account::has_news)
    }

    pub(super) fn has_unbooked_costs(&self) -> bool {
        self.active().iter().any(Account::has_unbooked_costs)
    }

    pub(super) fn account(&self, index: usize) -> &Account {
        &self.accounts[index]
    }

    pub(super) fn account_mut(&mut self, index: usize) -> &mut Account {
        &mut self.accounts[index]
    }

    /// For a job that starts under the fallback, without its tokens.
    pub(super) fn spend_alone(&mut self, costs: &Costs) {
        for (account, &cost) in self.active_mut().iter_mut().zip(costs) {
            account.correct_alone(cost.into());
        }
    }

    /// How long until the fleet's buckets could hold what the stock lacks of `costs`.
    pub(super) fn token_wait(&self, now: Duration, costs: &Costs) -> Duration {
        let waits = self.active().iter().zip(costs);
        let waits = waits.map(|(account, &cost)| account.token_wait(now, cost));
        waits.max().unwrap_or_default()
    }

    pub(super) fn report(&mut self, now: Duration, blocked_on: Option<Costs>) -> Vec<BucketReport> {
        self.running_low = false;
        let (used, jobs) = (self.used, self.recent_jobs());
        let report = |(index, account): (usize, &mut Account)| {
            let first = blocked_on.map_or(0, |costs| costs[index]);
            let recent = used[0].tokens[index].saturating_add(used[1].tokens[index]);
            let each = match jobs {
                0 => first,
                _ => recent.div_ceil(jobs) as u32,
            };
            account.report(now, first, each)
        };
        let accounts = self.active_mut().iter_mut().enumerate();
        accounts.map(report).collect()
    }

    /// The server has the last report.
    pub(super) fn acknowledge(&mut self) {
        self.active_mut().iter_mut().for_each(Account::acknowledge);
        self.plentiful = false;
    }

    /// The buckets as they were at some moment between `sent` and `now`.
    pub(super) fn observe(&mut self, states: &[BucketState], sent: Duration, now: Duration) {
        for (account, &state) in self.active_mut().iter_mut().zip(states) {
            account.observe(state, sent, now);
        }
    }

    /// Follows `observe`. `drawn_by` is on the member's clock, and `drawn_at` on the server's.
    pub(super) fn add(&mut self, tokens: &[u64], drawn_by: Duration, drawn_at: u64, in_full: bool) {
        let lapses = drawn_by + LIFE;
        (self.streak, self.plentiful) = ((0, lapses), in_full);
        for (account, &tokens) in self.active_mut().iter_mut().zip(tokens) {
            account.add(tokens, lapses, drawn_at);
        }
    }
}
