//! A moment in half the bytes of a `Duration`, for what a million idle keys each store.

use core::time::Duration;

/// The last value, 584 years on, stands for all that are later.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Nanos(u64);

impl Nanos {
    pub(super) const ZERO: Self = Self(0);
    pub(super) const NEVER: Self = Self(u64::MAX);

    #[inline]
    pub(super) fn of(time: Duration) -> Self {
        let whole = time.as_secs().saturating_mul(1_000_000_000);
        Self(whole.saturating_add(time.subsec_nanos().into()))
    }

    #[inline]
    pub(super) fn get(self) -> Duration {
        match self {
            Self::NEVER => Duration::MAX,
            Self(nanos) => Duration::from_nanos(nanos),
        }
    }
}
