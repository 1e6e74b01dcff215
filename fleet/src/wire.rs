//! What a member and `exchange.lua` say to each other, as MessagePack. Times are in microseconds.
//!
//! A request states absolute figures, so any request makes up for all that were lost before it.

use redis::{Cmd, Value};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{
    FleetError,
    gcra::{Level, Terms},
    names::FleetNames,
    script,
    settings::{MAX_BUCKETS, Settings},
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Kind {
    /// Fails if the fleet runs with other settings.
    Join,
    /// Joins, and replaces the fleet's settings.
    Overwrite,
    #[default]
    Renew,
    Leave,
    /// Only replaces the settings, unless they have changed since `revision`.
    Change,
    /// As `Change`, but from outside. This and the rest need a fleet that exists.
    Steer,
    /// Ends the fleet's delay.
    Lift,
    Read,
}

#[derive(Clone, Debug, Default, Serialize)]
pub(crate) struct Request {
    pub(crate) kind: Kind,
    /// Empty for a request that is no part of a member's sequence.
    pub(crate) id: String,
    pub(crate) label: String,
    pub(crate) sequence: u64,
    /// The last request whose reply was accepted.
    pub(crate) acked: u64,
    pub(crate) revision: u64,
    #[serde(skip)]
    pub(crate) settings: Settings,
    /// The settings that the member joined with, or those that it states for a key.
    #[serde(skip)]
    pub(crate) declared: Settings,

    pub(crate) lease: u64,
    /// A round trip, if the member is far enough away for that to matter, or 0.
    pub(crate) distance: u64,
    /// How late the member may call before others go past it for tokens.
    pub(crate) patience: u64,
    /// How often the member has lifted the fleet's delay, or 0 if the server is known to have heard.
    pub(crate) lift: u64,
    /// A delay for the whole fleet after that, or 0.
    pub(crate) pause: u64,

    // From the last lease, so that the server can tell what it has forgotten.
    pub(crate) epoch: u64,
    pub(crate) held: u64,
    pub(crate) fleet_held: u64,
    /// Whether that lease still holds.
    pub(crate) leased: bool,

    /// The member starts nothing above this until it has the reply.
    pub(crate) allowance: u64,
    pub(crate) running: u64,
    pub(crate) want: u64,
    /// The weight of its next job.
    pub(crate) weight: u64,

    /// Whether that job waits for tokens.
    pub(crate) blocked: bool,
    /// How many further jobs it would like tokens for.
    pub(crate) jobs: u64,
    /// How many of those have been submitted.
    pub(crate) queued: u64,
    pub(crate) buckets: Vec<BucketReport>,
    /// If the fleet is that of one key.
    pub(crate) key: Option<KeyRequest>,
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct KeyRequest {
    /// Of notices for all processes.
    pub(crate) channel: String,
    /// These three are about the `declared` settings: see `key.lua`.
    pub(crate) rank: u8,
    pub(crate) statement: u64,
    pub(crate) terms: Vec<Terms>,
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct BucketReport {
    pub(crate) name: String,
    /// The cost of the job that is blocked, or 0.
    pub(crate) first: u32,
    /// The cost to expect of each further job.
    pub(crate) each: u32,
    #[serde(flatten)]
    pub(crate) owed: Owed,
    /// As much of that as the server is known to have.
    pub(crate) booked: Owed,
    /// The total of tokens that were drawn and not used.
    pub(crate) returned: u64,
    /// When the oldest was drawn, of those that the server may not have booked.
    pub(crate) returned_since: u64,
    /// The most that the bucket should hold.
    pub(crate) remaining: Option<i64>,
    /// When its fixed window should end.
    pub(crate) resets_in: Option<u64>,
    /// When the fixed window opened that those two are about, or 0 for any.
    pub(crate) opened: u64,
    /// The estimate of the job that was told so, and how many others this member ran then.
    pub(crate) estimate: u32,
    pub(crate) others: u64,
    /// What it held at the last lease.
    pub(crate) available: i64,
}

/// Running totals of tokens that were spent without being drawn.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub(crate) struct Owed {
    /// True costs less estimates.
    pub(crate) corrected: i64,
    /// All that was spent under the fallback.
    pub(crate) alone: i64,
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
pub(crate) struct BucketState {
    #[serde(flatten)]
    pub(crate) level: Level,
    /// When its fixed window opened, or 0.
    pub(crate) opened: u64,
}

#[derive(Clone, Debug, Default, Deserialize)]
pub(crate) struct Lease {
    /// On the server's clock.
    pub(crate) time: u64,
    /// When the fleet's keys were made.
    pub(crate) epoch: u64,
    pub(crate) grant: u64,
    /// What the server counts for this member: the grant, or more until it confirms a smaller one.
    pub(crate) held: u64,
    /// Whether others would use what this member gives back.
    pub(crate) contended: bool,
    /// What is left of the fleet's delay.
    pub(crate) pause: u64,
    /// When a delay was last lifted, or 0.
    pub(crate) lifted: u64,
    /// What is left of this member's turn.
    pub(crate) turn: Option<u64>,
    /// In the order of the request's buckets.
    pub(crate) tokens: Option<Vec<u64>>,
    /// How many further jobs they cover.
    pub(crate) jobs: u64,
    /// When to call again, for a member that is in the line for tokens.
    pub(crate) token_wait: Option<u64>,
    /// For a member that lacks a slot, how long its job would lack tokens too.
    pub(crate) spent_for: u64,
    pub(crate) members: u64,
    pub(crate) fleet_held: u64,
    pub(crate) fleet_wanted: u64,
    /// In the order of the fleet's buckets.
    pub(crate) levels: Vec<BucketState>,
    /// In the reply to a join, if the server's policy could drop our keys.
    pub(crate) eviction_policy: Option<String>,
}

/// The whole fleet, for one who has not joined it.
#[derive(Clone, Debug, Deserialize)]
pub(crate) struct FleetRecord {
    pub(crate) levels: Vec<Level>,
    pub(crate) members: Vec<MemberRecord>,
    pub(crate) pause: u64,
    pub(crate) is_changed: bool,
}

#[derive(Clone, Debug, Deserialize)]
pub(crate) struct MemberRecord {
    pub(crate) id: String,
    pub(crate) label: String,
    pub(crate) held: u64,
    pub(crate) wanted: u64,
    pub(crate) waits_for_tokens: bool,
    pub(crate) last_call: u64,
    pub(crate) lease_left: u64,
}

/// The fleet's settings, and the time of their last deliberate change.
#[derive(Clone, Debug)]
pub(crate) struct Revised {
    pub(crate) settings: Settings,
    pub(crate) revision: u64,
}

#[derive(Clone, Debug)]
pub(crate) enum Reply {
    Lease(Lease, Revised),
    /// The server had seen this request or a later one, and did nothing.
    Stale,
    Left,
    /// The answer to a `Change`, a `Steer` or a `Lift`.
    Settings(Revised),
    Snapshot(FleetRecord, Revised),
}

impl Request {
    pub(crate) fn write(&self, names: &FleetNames, command: &mut Cmd) {
        #[derive(Serialize)]
        struct WithTerms<'a> {
            #[serde(flatten)]
            request: &'a Request,
            terms: Vec<Terms>,
        }

        let terms = self
            .settings
            .buckets
            .iter()
            .map(|it| it.gcra.terms)
            .collect();
        command.arg(names.0.len()).arg(&names.0[..]);
        command
            .arg(pack(&WithTerms {
                request: self,
                terms,
            }))
            .arg(pack(&self.settings))
            .arg(pack(&self.declared));
    }

    pub(crate) fn read(&self, names: &FleetNames, reply: &Value) -> Result<Reply, FleetError> {
        #[derive(Deserialize)]
        struct Revision {
            revision: u64,
            /// For each of the fleet's buckets, unless no member has stated them.
            terms: Vec<Terms>,
        }

        let (word, body, settings) = match script::split(reply, names.hash())? {
            (b"stale", []) => return Ok(Reply::Stale),
            (b"absent", []) => {
                let key = names.hash().to_owned();
                return Err(FleetError::NoSuchFleet { key });
            }
            (word, [Value::BulkString(body), Value::BulkString(settings)]) => {
                (word, body, settings)
            }
            _ => return Err(FleetError::unreadable(reply)),
        };
        let Revision { revision, terms } = unpack(body)?;
        let mut settings: Settings = match settings.as_slice() {
            [] => self.settings.clone(),
            theirs => unpack(theirs)?,
        };
        for (bucket, terms) in settings.buckets.iter_mut().zip(terms) {
            bucket.gcra.terms = terms;
        }
        let revised = Revised { settings, revision };
        match word {
            _ if revised.settings.buckets.len() > MAX_BUCKETS => {
                Err(FleetError::unreadable(revised))
            }
            b"lease" => Ok(Reply::Lease(unpack(body)?, revised)),
            b"left" => Ok(Reply::Left),
            b"settings" => Ok(Reply::Settings(revised)),
            b"snapshot" => Ok(Reply::Snapshot(unpack(body)?, revised)),
            b"mismatch" => Err(FleetError::SettingsDiffer {
                ours: self.settings.to_string(),
                theirs: revised.settings.to_string(),
            }),
            _ => Err(FleetError::unreadable(reply)),
        }
    }
}

fn pack(value: &impl Serialize) -> Vec<u8> {
    rmp_serde::to_vec_named(value).expect("plain data can be written to a Vec")
}

fn unpack<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, FleetError> {
    rmp_serde::from_slice(bytes).map_err(FleetError::unreadable)
}
