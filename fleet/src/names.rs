//! The names of what the server stores, and of channels.
//!
//! A user's text is percent-encoded, so it holds no brace and no colon. It can neither end the hash
//! tag nor pass for another name.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, PercentEncode, percent_encode};
use sha1_smol::Sha1;

use crate::FleetError;

const MAX_NAME: usize = 256;
pub(crate) const MAX_KEY: usize = 1024;

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

fn escape(text: &[u8]) -> PercentEncode<'_> {
    percent_encode(text, ESCAPED)
}

/// `what` is as in "a fleet's name".
pub(crate) fn check_name(what: &str, name: &str) -> Result<(), FleetError> {
    match name.len() {
        0..=MAX_NAME => Ok(()),
        length => Err(FleetError::invalid(format!(
            "{what} must be at most {MAX_NAME} bytes, but is {length}"
        ))),
    }
}

/// A fleet's hash and sorted sets, in the order that `store.lua` takes them.
#[derive(Clone, Debug)]
pub(crate) struct FleetNames(pub(crate) [String; 5]);

impl FleetNames {
    pub(crate) fn new(name: &str) -> Result<Self, FleetError> {
        check_name("a fleet's name", name)?;
        let name = escape(name.as_bytes());
        Ok(Self::under(&format!("permit-pool:{{fleet:{name}}}")))
    }

    pub(crate) fn under(hash: &str) -> Self {
        let suffixes = ["", ":leases", ":slot-line", ":token-line", ":reclaimable"];
        Self(suffixes.map(|suffix| [hash, suffix].concat()))
    }

    pub(crate) fn hash(&self) -> &str {
        &self.0[0]
    }

    /// The channels of notices for all members, and for this one.
    pub(crate) fn channels(&self, member: &str) -> [String; 2] {
        let hash = self.hash();
        [
            format!("{hash}:notices"),
            format!("{hash}:notices:{member}"),
        ]
    }
}

/// The hashes of a keyed pool's keys. Each has its own hash tag, so that a cluster spreads them.
#[derive(Debug)]
pub(crate) struct KeyNames(String);

impl KeyNames {
    pub(crate) fn new(fleet: &str) -> Self {
        Self(escape(fleet.as_bytes()).to_string())
    }

    /// A long key goes by its digest, after a `#`, which no escaped text has. To reach another's key
    /// would take a second preimage, which SHA-1 still resists.
    pub(crate) fn of(&self, key: &str) -> String {
        let fleet = &self.0;
        match key.len() {
            0..=MAX_NAME => format!("permit-pool:{{key:{fleet}:{}}}", escape(key.as_bytes())),
            _ => format!("permit-pool:{{key:{fleet}:#{}}}", Sha1::from(key).digest()),
        }
    }

    /// The channels of notices about any key: for all processes, and for this one.
    pub(crate) fn channels(&self, member: &str) -> [String; 2] {
        let all = format!("permit-pool:{{fleet:{}}}:keys", self.0);
        let own = format!("{all}:{member}");
        [all, own]
    }
}

/// A limiter's buckets. Each has its own hash tag, so that a cluster spreads them.
#[derive(Debug)]
pub(crate) struct LimiterNames(String);

impl LimiterNames {
    pub(crate) fn new(name: &str) -> Result<Self, FleetError> {
        check_name("a rate limiter's name", name)?;
        Ok(Self(escape(name.as_bytes()).to_string()))
    }

    pub(crate) fn bucket(&self, key: &[u8]) -> String {
        format!("permit-pool:{{rate:{}:{}}}", self.0, escape(key))
    }
}

/// A name for a member or a limiter that no other process will choose.
pub(crate) fn unique_id() -> String {
    uuid::Uuid::new_v4().simple().to_string()
}
