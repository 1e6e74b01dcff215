//! One key's [`Member`], with the settings that this process states for it.

use std::{sync::Arc, time::Duration};

use permit_pool::{
    Meter, PerKey, PoolError,
    allowance::{self, Key, KeyJob},
};

use crate::{
    FleetError,
    member::{Answer, Job, Member},
    settings::{MAX_BUCKETS, Settings},
    wire::{KeyRequest, Request},
};

/// A key with no job leaves after this long. To stay would cost more polls than to come back.
const LINGER: Duration = Duration::from_millis(200);

#[derive(Debug)]
pub(super) struct Entry {
    pub(super) name: Arc<str>,
    /// The scheduler's, for prompts.
    pub(super) key_index: usize,
    pub(super) member: Member,

    per_key: PerKey,
    rank: u8,
    /// How often those two have been stated: so far, by the last request, and by the last that was answered.
    statement: u64,
    sent_statement: u64,
    heard_statement: u64,

    /// Whether a job has asked since the last prompt, and has not started.
    pub(super) is_awaited: bool,
    pub(super) used_at: Duration,
    /// Its place in the agenda.
    pub(super) listed: Option<(usize, Duration)>,
    pub(super) sent_at: Option<Duration>,
    pub(super) failed_at: Option<Duration>,
}

/// The error names the meter, or with `None` the rate, whose quota no fleet can hold.
pub(crate) fn settings_of(per_key: &PerKey) -> Result<Settings, (Option<Meter>, FleetError)> {
    let (limit, quotas) = allowance::limits_of(per_key);
    let mut settings = Settings {
        limit: (limit as u64).min(u32::MAX.into()),
        buckets: Vec::new(),
    };
    for (meter, quota) in quotas {
        let set = settings.set_quota(meter.map(|it| it.name()), quota);
        set.map_err(|error| (meter, error))?;
    }
    Ok(settings)
}

impl Entry {
    pub(super) fn new(key: Key<'_>, member: Member, now: Duration) -> Self {
        Self {
            name: key.name.clone(),
            key_index: key.index,
            member,
            per_key: *key.per_key,
            rank: key.rank,
            statement: 1,
            sent_statement: 0,
            heard_statement: 0,
            is_awaited: false,
            used_at: now,
            listed: None,
            sent_at: None,
            failed_at: None,
        }
    }

    pub(super) fn has_stated(&self, key: Key<'_>) -> bool {
        self.rank == key.rank && self.per_key == *key.per_key
    }

    pub(super) fn state(&mut self, key: Key<'_>, settings: Settings) {
        (self.per_key, self.rank) = (*key.per_key, key.rank);
        self.statement += 1;
        self.member.declare(settings);
    }

    /// Makes a member's request that of a key.
    pub(super) fn complete(&mut self, request: &mut Request, channel: &str) {
        self.sent_statement = self.statement;
        let buckets = request.declared.buckets.iter();
        request.key = Some(KeyRequest {
            channel: channel.to_owned(),
            rank: self.rank,
            statement: self.statement,
            terms: buckets.map(|bucket| bucket.gcra.terms).collect(),
        });
    }

    pub(super) fn note_lease(&mut self) {
        self.heard_statement = self.sent_statement;
    }

    pub(super) fn has_called(&self) -> bool {
        self.sent_statement > 0
    }

    /// A job costs 1 of a meter that only another member's settings have.
    pub(super) fn job(&self, job: KeyJob<'_>) -> Job {
        let mut costs = [1; MAX_BUCKETS];
        for (bucket, cost) in self.member.settings().buckets.iter().zip(&mut costs) {
            *cost = match bucket.meter().map(job.meter) {
                Some(None) => 1,
                meter => (job.cost)(meter.flatten()),
            };
        }
        let weight = job.weight;
        Job { weight, costs }
    }

    /// `None` while the server has yet to hear of settings that may let the job in.
    pub(super) fn error(&self, refusal: Answer, job: KeyJob<'_>) -> Option<PoolError> {
        let settings = self.member.settings();
        Some(match refusal {
            Answer::TooHeavy | Answer::TooCostly(_) if self.heard_statement < self.statement => {
                return None;
            }
            Answer::TooHeavy => allowance::too_heavy_for_key(job.weight, settings.limit as usize),
            Answer::TooCostly(index) => {
                let bucket = &settings.buckets[index];
                let cost = self.job(job).costs[index];
                allowance::too_costly(
                    bucket.meter().and_then(job.meter),
                    cost,
                    bucket.gcra.max_cost(),
                )
            }
            _ => PoolError::Closed,
        })
    }

    /// From when on it has no reason to stay, but for any news.
    pub(super) fn idle_at(&self) -> Duration {
        match self.is_awaited || self.member.running() > 0 || self.member.is_leaving() {
            true => Duration::MAX,
            false if self.member.link_up => self.used_at + LINGER,
            // If the server is back within the lease, it still counts the slots.
            false => self.member.valid_until().max(self.used_at + LINGER),
        }
    }

    /// Thousands of keys can be in one outage, so each tries less often than a lone member does.
    pub(super) fn retry_at(&self, now: Duration) -> Duration {
        let timing = self.member.timing();
        let wait = match self.idle_at() <= now {
            true => timing.lease / 3,
            false => timing.poll.min(timing.lease / 3),
        };
        let failed_at = self.failed_at.filter(|_| !self.member.is_leaving());
        failed_at.map_or(Duration::ZERO, |at| at + wait)
    }

    pub(super) fn due(&self, now: Duration) -> Duration {
        let due = self.member.due().max(self.retry_at(now));
        match self.sent_at.is_some() || self.member.has_unbooked_news() {
            true => due,
            false => due.min(self.idle_at()),
        }
    }
}
