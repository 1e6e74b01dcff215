use std::time::Duration;

use crate::{
    gcra::Level,
    settings::{Bucket, Settings},
    wire::{FleetRecord, MemberRecord},
};

/// A fleet at one moment, from [`Admin::read`](crate::Admin::read). [`Admin`](crate::Admin) has an example.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Snapshot {
    /// The fleet's limit, if it has one.
    pub limit: Option<usize>,
    /// Whether a live change has made the settings differ from those that the fleet was started with.
    pub is_changed: bool,
    /// What is left of the fleet's delay.
    pub paused_for: Option<Duration>,
    /// The meters by name, and then the rate.
    pub buckets: Vec<BucketSnapshot>,
    /// Up to 10,000 of those that have a lease, by label.
    pub members: Vec<MemberSnapshot>,
}

/// The rate or a meter, in a [`Snapshot`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BucketSnapshot {
    /// The meter's name, or `None` for the rate.
    pub meter: Option<String>,
    /// The tokens that come in, on average.
    pub per_second: f64,
    /// The most that it holds.
    pub burst: u32,
    /// The most that a job may cost: the burst if the quota states one, and else its period's tokens.
    pub max_cost: u32,
    /// The whole tokens that it holds. A debt is negative.
    pub available: i64,
    /// The length of its fixed window, if it has one.
    pub window: Option<Duration>,
    /// What is left of that window, if one is open.
    pub resets_in: Option<Duration>,
}

/// A member as of its last call, in a [`Snapshot`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MemberSnapshot {
    /// Random, and new at each `join`.
    pub id: String,
    /// From [the builder](crate::FleetBuilder::label). It is empty for a member of version 0.1.
    pub label: String,
    /// The slots that it holds, filled or not.
    pub held: usize,
    /// The slots that it asks for.
    pub wanted: usize,
    /// Whether it has a slot, and a job that waits for tokens.
    pub waits_for_tokens: bool,
    /// How long ago it called.
    pub last_call: Duration,
    /// What is left of its lease.
    pub lease_left: Duration,
}

impl Snapshot {
    pub(super) fn new(fleet: FleetRecord, settings: &Settings) -> Self {
        let mut members = Vec::from_iter(fleet.members.into_iter().map(member));
        members.sort_by(|one, other| (&one.label, &one.id).cmp(&(&other.label, &other.id)));
        Self {
            limit: settings.limit(),
            is_changed: fleet.is_changed,
            paused_for: unless_zero(fleet.pause),
            buckets: settings
                .buckets
                .iter()
                .zip(fleet.levels)
                .map(bucket)
                .collect(),
            members,
        }
    }
}

fn bucket((bucket, level): (&Bucket, Level)) -> BucketSnapshot {
    let gcra = bucket.gcra;
    BucketSnapshot {
        meter: bucket.meter().map(str::to_owned),
        per_second: gcra.per_micro as f64 * 1e6 / gcra.per_token as f64,
        burst: gcra.burst,
        max_cost: gcra.max_cost(),
        available: gcra.available(level),
        window: gcra.window.map(Duration::from_micros),
        resets_in: unless_zero(level.resets_in),
    }
}

fn member(record: MemberRecord) -> MemberSnapshot {
    let count = |count: u64| usize::try_from(count).unwrap_or(usize::MAX);
    MemberSnapshot {
        id: record.id,
        label: record.label,
        held: count(record.held),
        wanted: count(record.wanted),
        waits_for_tokens: record.waits_for_tokens,
        last_call: Duration::from_micros(record.last_call),
        lease_left: Duration::from_micros(record.lease_left),
    }
}

fn unless_zero(micros: u64) -> Option<Duration> {
    (micros > 0).then(|| Duration::from_micros(micros))
}
