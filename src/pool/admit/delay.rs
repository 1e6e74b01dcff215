//! The condition of `pause_for`: nothing starts before a given moment.

use core::time::Duration;

use super::Denial;
use crate::sync::{AtomicU64, Capability, Ordering::Relaxed, const_fn};

/// The clock's reading in nanoseconds, or 0 for no delay. Relaxed: a delay that a job reports is
/// published by the release of its slot.
pub(crate) struct Delay(AtomicU64);

const FOR_EVER: u64 = u64::MAX;

impl Delay {
    const_fn! {
        pub(super) const fn new() -> Self {
            Self(AtomicU64::new(0))
        }
    }

    #[inline(always)]
    pub(super) fn is_set(&self) -> bool {
        Capability::Delays.is_used() && self.0.load(Relaxed) != 0
    }

    /// The latest deadline wins.
    pub(crate) fn extend_to(&self, deadline: Duration) {
        Capability::Conditions.note_use();
        Capability::Delays.note_use();
        let nanos = u64::try_from(deadline.as_nanos()).unwrap_or(FOR_EVER);
        self.0.fetch_max(nanos, Relaxed);
    }

    /// The caller then has the jobs that wait look again, which publishes this.
    pub(crate) fn end(&self) {
        self.0.store(0, Relaxed);
    }

    #[inline(always)]
    pub(crate) fn check(&self, now: Duration) -> Result<(), Denial> {
        match Capability::Delays.is_used() {
            true => self.check_deadline(now),
            false => Ok(()),
        }
    }

    #[cfg_attr(not(target_os = "none"), inline)]
    #[cfg_attr(target_os = "none", inline(never))]
    fn check_deadline(&self, now: Duration) -> Result<(), Denial> {
        let retry_after = match self.0.load(Relaxed) {
            0 => return Ok(()),
            FOR_EVER => None,
            nanos if now < Duration::from_nanos(nanos) => Some(Duration::from_nanos(nanos) - now),
            nanos => {
                // So that jobs stop reading the clock. It fails if a later deadline has just come.
                let _ = self.0.compare_exchange(nanos, 0, Relaxed, Relaxed);
                return Ok(());
            }
        };
        Err(Denial::Paused { retry_after })
    }
}
