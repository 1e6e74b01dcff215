//! A count of events that takes no lock and does not wrap, even where words are 32 bits.

use super::{AtomicU32, AtomicU64, Ordering, const_fn};

#[cfg(target_has_atomic = "64")]
pub(crate) type Total = OneWord;
#[cfg(not(target_has_atomic = "64"))]
pub(crate) type Total = TwoWords;

pub(crate) struct OneWord(AtomicU64);

impl OneWord {
    const_fn! {
        pub(crate) const fn new() -> Self {
            Self(AtomicU64::new(0))
        }
    }

    #[inline]
    pub(crate) fn increment(&self, order: Ordering) {
        self.0.fetch_add(1, order);
    }

    #[inline]
    pub(crate) fn get(&self, order: Ordering) -> u64 {
        self.0.load(order)
    }
}

/// The low 32 bits of the count, and a rough copy of the rest.
pub(crate) struct TwoWords {
    low: AtomicU32,
    /// The count in units of `LAP`. It may be a lap behind or ahead of a reading of `low`; the
    /// bits that the two share tell which.
    laps: AtomicU32,
}

impl TwoWords {
    const LAP: u32 = 1 << 29;

    const_fn! {
        pub(crate) const fn new() -> Self {
            Self { low: AtomicU32::new(0), laps: AtomicU32::new(0) }
        }
    }

    #[inline]
    pub(crate) fn increment(&self, order: Ordering) {
        if self.low.fetch_add(1, order) % Self::LAP == Self::LAP - 1 {
            // Relaxed: `get` tolerates any skew of up to three laps.
            self.laps.fetch_add(1, Ordering::Relaxed);
        }
    }

    pub(crate) fn get(&self, order: Ordering) -> u64 {
        let low = self.low.load(order);
        let rough = u64::from(self.laps.load(Ordering::Relaxed)) * u64::from(Self::LAP);
        // The count is the number nearest to `rough` that ends in `low`.
        rough.saturating_add_signed(i64::from(low.wrapping_sub(rough as u32) as i32))
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::{Ordering::Relaxed, *};

    fn at(count: u64, laps_off_by: i32) -> TwoWords {
        let laps = (count / u64::from(TwoWords::LAP)) as u32;
        TwoWords {
            low: AtomicU32::new(count as u32),
            laps: AtomicU32::new(laps.saturating_add_signed(laps_off_by)),
        }
    }

    #[test]
    fn two_words_count_through_every_carry() {
        for boundary in (1..=40).map(|laps| laps * u64::from(TwoWords::LAP)) {
            let total = at(boundary - 2, 0);
            for expected in boundary - 1..boundary + 2 {
                total.increment(Relaxed);
                assert_eq!(total.get(Relaxed), expected);
            }
            assert_eq!(total.laps.load(Relaxed), at(boundary, 0).laps.load(Relaxed));
        }
    }

    #[test]
    fn a_carry_that_is_late_or_early_does_not_show() {
        for count in [0, 1 << 29, (1 << 32) - 1, 1 << 32, (1 << 50) + 7] {
            assert_eq!(at(count, -1).get(Relaxed), count);
            assert_eq!(at(count, 1).get(Relaxed), count);
        }
    }
}
