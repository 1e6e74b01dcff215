//! Meters, and their names in errors.

use core::{fmt, num::NonZeroU32};

use crate::sync::Interner;

/// Each meter that has been given a `MeterName`. Names are static, so they are few.
static NAMED: Interner<Meter> = Interner::new();

/// Meters live on the heap. Without one, a job has no room for costs either.
pub(crate) const MAX_METERS: usize = if cfg!(feature = "alloc") { 4 } else { 0 };

/// What a job costs on each of its pool's meters, in their order, and last on a rate.
pub type JobCosts = [u32; MAX_METERS + 1];

/// The index of the cost on a rate.
pub const RATE: usize = MAX_METERS;

/// Names a quota that jobs draw on by different amounts, such as tokens or bytes. Meters with the
/// same name are the same meter. `PoolBuilder::meter` gives one to a pool.
///
/// ```
/// const TOKENS: permit_pool::Meter = permit_pool::Meter::new("tokens");
/// assert_eq!(TOKENS.name(), "tokens");
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub struct Meter(&'static str);

impl Meter {
    /// Names a meter. Errors show the name.
    pub const fn new(name: &'static str) -> Self {
        Self(name)
    }

    /// The name that it was made with.
    pub const fn name(&self) -> &'static str {
        self.0
    }

    /// `==`, for a `const fn`.
    #[cfg(feature = "std")]
    pub(crate) const fn is(self, other: Self) -> bool {
        let (mut own, mut other) = (self.0.as_bytes(), other.0.as_bytes());
        while let ([first, rest @ ..], [other_first, other_rest @ ..]) = (own, other) {
            if *first != *other_first {
                return false;
            }
            (own, other) = (rest, other_rest);
        }
        own.is_empty() && other.is_empty()
    }
}

impl fmt::Display for Meter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.0)
    }
}

/// The meter that a [`PoolError`](crate::PoolError) is about. It prints as that meter does, and
/// compares equal to it.
///
/// ```
/// use permit_pool::{Meter, Pool, PoolError, clock::ManualClock};
///
/// const TOKENS: Meter = Meter::new("tokens");
/// let pool = Pool::builder(1).clock(ManualClock::new()).build();
/// assert!(matches!(pool.meter(TOKENS), Err(PoolError::UnknownMeter { meter, .. }) if meter == TOKENS));
/// ```
// One more than an index into `NAMED`. The name itself would double the size of every job's result.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct MeterName(NonZeroU32);

impl MeterName {
    /// The meter itself.
    pub fn meter(self) -> Meter {
        NAMED.get(self.0.get() - 1)
    }

    /// It takes a lock, so jobs call it only for a meter that their pool does not have.
    #[cold]
    pub(crate) fn of(meter: Meter) -> Self {
        Self(NonZeroU32::MIN.saturating_add(NAMED.index_of(meter)))
    }
}

impl PartialEq<Meter> for MeterName {
    fn eq(&self, meter: &Meter) -> bool {
        self.meter() == *meter
    }
}

impl PartialEq<MeterName> for Meter {
    fn eq(&self, name: &MeterName) -> bool {
        name == self
    }
}

impl fmt::Display for MeterName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.meter(), f)
    }
}

impl fmt::Debug for MeterName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.meter(), f)
    }
}

#[cfg(feature = "defmt")]
impl defmt::Format for MeterName {
    fn format(&self, f: defmt::Formatter<'_>) {
        self.meter().format(f);
    }
}
