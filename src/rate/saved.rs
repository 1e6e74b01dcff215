//! Budgets that outlast their program, and their bytes.
//!
//! This is stored data: `tests/rate/fixtures` has each format, which must go on opening. Every format
//! starts with its version, and ends with a CRC-16/IBM-3740 of the rest. Numbers are little-endian.
//! Zeros at the end of what lies between may be left out. In version 1 that is:
//!
//! | bytes | what |
//! |---|---|
//! | 21 | the rate's bucket. A limiter has only this |
//! | 8 | the delay that is left in nanoseconds, where all ones is for ever |
//! | 4 × (4 + 21) | for each meter, the CRC-32/ISO-HDLC of its name, and its bucket |
//!
//! A bucket is its kind in a byte, its burst in 4, the whole tokens spent in 8, and 8 that depend on the
//! kind: 0 is no bucket, 1 has the fraction of a token, and 2 the nanoseconds until a window resets.

use core::{error::Error, fmt, time::Duration};

use crc::{CRC_16_IBM_3740, CRC_32_ISO_HDLC, Crc, NoTable};

use super::spent::Spent;
use crate::clock::saturating_nanos;

const VERSION: u8 = 1;
/// The version and the checksum.
const FRAME: usize = 3;
const BUCKET: usize = 21;
/// The most that a pool has, whatever features the program that reads it was built with.
const METERS: usize = 4;

const CHECKSUM: Crc<u16, NoTable> = Crc::<u16, NoTable>::new(&CRC_16_IBM_3740);
const NAME_HASH: Crc<u32, NoTable> = Crc::<u32, NoTable>::new(&CRC_32_ISO_HDLC);

/// What a [`RateLimiter`](super::RateLimiter) had spent when it was [saved](super::RateLimiter::save).
/// It holds neither the quota nor the time. With the `serde` feature it serialises as its bytes.
///
/// ```
/// use permit_pool::{Quota, RateLimiter, SavedLimiter, clock::ManualClock};
///
/// let saved = RateLimiter::new(Quota::per_hour(60), ManualClock::new()).save();
/// let register: [u8; 24] = saved.to_bytes();
/// assert_eq!(SavedLimiter::from_bytes(&register), Ok(saved));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub struct SavedLimiter(pub(super) Spent);

impl SavedLimiter {
    /// How many bytes it takes: 24.
    pub const LEN: usize = FRAME + BUCKET;

    /// With a format version and a checksum. They are the same on every target.
    pub fn to_bytes(&self) -> [u8; Self::LEN] {
        let mut bytes = [0; Self::LEN];
        bytes[1..][..BUCKET].copy_from_slice(&write_bucket(Some(self.0)));
        seal(&mut bytes);
        bytes
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote, in this release or an earlier one.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, SavedStateError> {
        let spent = read_bucket(&open::<BUCKET>(bytes)?)?;
        spent.map(Self).ok_or(SavedStateError::Damaged)
    }
}

/// What a [`Pool`](crate::Pool) had spent of its rate and meters when it was
/// [saved](crate::Pool::save), and what was left of its delay. It holds neither the quotas nor the
/// time. With the `serde` feature it serialises as bytes.
///
/// ```
/// use permit_pool::{Pool, Quota, SavedPool, clock::ManualClock};
///
/// let saved = Pool::builder(8).clock(ManualClock::new()).rate(Quota::per_hour(60)).build().save();
/// assert_eq!(SavedPool::from_bytes(&saved.to_bytes()), Ok(saved));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub struct SavedPool {
    pub(crate) rate: Option<Spent>,
    /// In nanoseconds. `u64::MAX` is for ever.
    delay: u64,
    /// By the hashes of their names, so that this needs no allocator.
    meters: [Option<(u32, Spent)>; METERS],
}

impl SavedPool {
    /// How many bytes it takes: 132.
    pub const LEN: usize = FRAME + BUCKET + 8 + METERS * (4 + BUCKET);

    /// Of a pool, or of one key.
    pub(crate) fn new<'a>(
        rate: Option<Spent>,
        delay: Duration,
        meters: impl IntoIterator<Item = (&'a str, Spent)>,
    ) -> Self {
        let mut meters = meters.into_iter().fuse();
        let hashed = |(name, spent): (&str, _)| (NAME_HASH.checksum(name.as_bytes()), spent);
        Self {
            rate,
            delay: saturating_nanos(delay),
            meters: core::array::from_fn(|_| meters.next().map(hashed)),
        }
    }

    #[cfg(feature = "std")]
    pub(crate) fn empty() -> Self {
        Self::new(None, Duration::ZERO, [])
    }

    #[cfg(feature = "std")]
    pub(crate) fn is_empty(&self) -> bool {
        *self == Self::empty()
    }

    #[cfg(feature = "std")]
    pub(crate) fn without_delay(self) -> Self {
        Self { delay: 0, ..self }
    }

    pub(crate) fn meter(&self, name: &str) -> Option<Spent> {
        let hash = NAME_HASH.checksum(name.as_bytes());
        let mut meters = self.meters.iter().flatten();
        meters.find(|(own, _)| *own == hash).map(|meter| meter.1)
    }

    /// What is left of the delay, `elapsed` after the saving.
    pub(crate) fn delay_after(&self, elapsed: Duration) -> Duration {
        match self.delay {
            u64::MAX => Duration::MAX,
            nanos => Duration::from_nanos(nanos).saturating_sub(elapsed),
        }
    }

    /// With a format version and a checksum. They are the same on every target.
    pub fn to_bytes(&self) -> [u8; Self::LEN] {
        let mut bytes = [0; Self::LEN];
        let (rate, rest) = bytes[1..].split_at_mut(BUCKET);
        let (delay, meters) = rest.split_at_mut(8);
        rate.copy_from_slice(&write_bucket(self.rate));
        delay.copy_from_slice(&self.delay.to_le_bytes());
        for (room, meter) in meters.chunks_exact_mut(4 + BUCKET).zip(self.meters) {
            let (hash, spent) = meter.unzip();
            room[..4].copy_from_slice(&hash.unwrap_or(0).to_le_bytes());
            room[4..].copy_from_slice(&write_bucket(spent));
        }
        seal(&mut bytes);
        bytes
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote, in this release or an earlier one.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, SavedStateError> {
        let body = open::<{ Self::LEN - FRAME }>(bytes)?;
        let mut meters = [None; METERS];
        let rooms = body[BUCKET + 8..].chunks_exact(4 + BUCKET);
        for (meter, room) in meters.iter_mut().zip(rooms) {
            let hash = u32::from_le_bytes(field(room, 0));
            *meter = read_bucket(&field(room, 4))?.map(|spent| (hash, spent));
        }
        Ok(Self {
            rate: read_bucket(&field(&body, 0))?,
            delay: u64::from_le_bytes(field(&body, BUCKET)),
            meters,
        })
    }
}

/// What each key of a keyed limiter or pool had spent, and all of them together. Keys with nothing to
/// remember are left out, and so are the keys' settings. Store it with the `serde` feature.
///
/// ```
/// use permit_pool::{KeyedRateLimiter, Quota, SavedKeys, clock::ManualClock};
///
/// let clients = KeyedRateLimiter::<String, _>::new(Quota::per_hour(60), ManualClock::new());
/// clients.try_acquire("a", 1)?;
/// let text = serde_json::to_string(&clients.save())?;
/// let saved: SavedKeys<String> = serde_json::from_str(&text)?;
/// assert!(saved.keys().eq(["a"]));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[cfg(feature = "std")]
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct SavedKeys<K> {
    /// The pool, or the overall quota as its rate. It comes first, so that its version is read first.
    pub(crate) overall: SavedPool,
    pub(crate) keys: std::vec::Vec<(K, SavedPool)>,
    /// One for each of `keys`, or from a rate limiter none.
    pub(crate) spans: std::vec::Vec<Span>,
}

/// How old a key's saved state is, and how much longer it would have mattered under its own quotas.
#[cfg(feature = "std")]
#[derive(Clone, Copy, Debug, Default)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(from = "[u32; 2]", into = "[u32; 2]"))]
pub(crate) struct Span {
    pub(crate) age: Duration,
    pub(crate) matters_for: Duration,
}

#[cfg(feature = "std")]
impl Span {
    pub(crate) fn after(self, time: Duration) -> Self {
        Self {
            age: self.age.saturating_add(time),
            matters_for: self.matters_for.saturating_sub(time),
        }
    }
}

#[cfg(feature = "std")]
impl<K> SavedKeys<K> {
    /// The keys that it holds, in no order.
    pub fn keys(&self) -> impl ExactSizeIterator<Item = &K> {
        self.keys.iter().map(|(key, _)| key)
    }

    /// Each key's state, with its span as of `elapsed` after the saving.
    pub(crate) fn into_parts(
        self,
        elapsed: Duration,
    ) -> impl Iterator<Item = (K, SavedPool, Span)> {
        let spans = self
            .spans
            .into_iter()
            .chain(core::iter::repeat(Span::default()));
        let parts = self.keys.into_iter().zip(spans);
        parts.map(move |((key, saved), span)| (key, saved, span.after(elapsed)))
    }
}

/// Bytes are not a saved state that this release can read.
///
/// ```
/// use permit_pool::{SavedLimiter, SavedStateError};
///
/// // A backup register that has never been written.
/// assert_eq!(SavedLimiter::from_bytes(&[0; 24]), Err(SavedStateError::Damaged));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum SavedStateError {
    /// They were changed or cut short, or never were a state of this type.
    Damaged,
    /// A later release wrote them.
    #[non_exhaustive]
    Newer {
        /// The version of their format.
        version: u8,
    },
}

impl fmt::Display for SavedStateError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Damaged => f.write_str("the saved state is damaged, or is something else"),
            Self::Newer { version } => write!(
                f,
                "the saved state has format {version}, and this release reads up to {VERSION}"
            ),
        }
    }
}

impl Error for SavedStateError {}

/// Writes the first byte and the last two.
fn seal(bytes: &mut [u8]) {
    bytes[0] = VERSION;
    let (rest, checksum) = bytes.split_at_mut(bytes.len() - 2);
    checksum.copy_from_slice(&CHECKSUM.checksum(rest).to_le_bytes());
}

/// What is between the version and the checksum, filled up with zeros.
fn open<const N: usize>(bytes: &[u8]) -> Result<[u8; N], SavedStateError> {
    let whole = bytes.split_last_chunk();
    let whole = whole.filter(|(rest, sum)| CHECKSUM.checksum(rest) == u16::from_le_bytes(**sum));
    match whole {
        Some((&[version, ..], _)) if version > VERSION => Err(SavedStateError::Newer { version }),
        Some(([VERSION, body @ ..], _)) if body.len() <= N => {
            let mut filled = [0; N];
            filled[..body.len()].copy_from_slice(body);
            Ok(filled)
        }
        _ => Err(SavedStateError::Damaged),
    }
}

fn field<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    core::array::from_fn(|index| bytes[at + index])
}

fn write_bucket(spent: Option<Spent>) -> [u8; BUCKET] {
    let mut bytes = [0; BUCKET];
    if let Some(spent) = spent {
        bytes[0] = 1 + u8::from(spent.resets_in.is_some());
        bytes[1..5].copy_from_slice(&spent.burst.to_le_bytes());
        bytes[5..13].copy_from_slice(&spent.tokens.to_le_bytes());
        bytes[13..].copy_from_slice(&spent.resets_in.unwrap_or(spent.fraction).to_le_bytes());
    }
    bytes
}

fn read_bucket(bytes: &[u8; BUCKET]) -> Result<Option<Spent>, SavedStateError> {
    let last = u64::from_le_bytes(field(bytes, 13));
    let (fraction, resets_in) = match bytes[0] {
        0 => return Ok(None),
        1 => (last, None),
        2 => (0, Some(last)),
        _ => return Err(SavedStateError::Damaged),
    };
    Ok(Some(Spent {
        burst: u32::from_le_bytes(field(bytes, 1)),
        tokens: u64::from_le_bytes(field(bytes, 5)),
        fraction,
        resets_in,
    }))
}

#[cfg(feature = "serde")]
mod with_serde {
    use std::vec::Vec;

    use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};

    use super::{Duration, SavedLimiter, SavedPool, Span, seal};

    /// In whole seconds, which every format can hold, rounded so that nothing is forgotten early.
    impl From<Span> for [u32; 2] {
        fn from(Span { age, matters_for }: Span) -> Self {
            let matters_for = matters_for.saturating_add(Duration::new(0, 999_999_999));
            [age, matters_for].map(|time| u32::try_from(time.as_secs()).unwrap_or(u32::MAX))
        }
    }

    impl From<[u32; 2]> for Span {
        fn from(seconds: [u32; 2]) -> Self {
            let [age, matters_for] = seconds.map(|seconds| Duration::from_secs(seconds.into()));
            Self { age, matters_for }
        }
    }

    impl Serialize for SavedLimiter {
        fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
            self.to_bytes().as_slice().serialize(serializer)
        }
    }

    impl<'de> Deserialize<'de> for SavedLimiter {
        fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
            Self::from_bytes(&Vec::deserialize(deserializer)?).map_err(D::Error::custom)
        }
    }

    /// It leaves out the zeros at the end, which are most of a key's bytes.
    impl Serialize for SavedPool {
        fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
            let mut bytes = self.to_bytes();
            let last = bytes[..Self::LEN - 2].iter().rposition(|&byte| byte != 0);
            let bytes = &mut bytes[..=last.unwrap_or(0) + 2];
            seal(bytes);
            bytes.serialize(serializer)
        }
    }

    impl<'de> Deserialize<'de> for SavedPool {
        fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
            Self::from_bytes(&Vec::deserialize(deserializer)?).map_err(D::Error::custom)
        }
    }
}
