//! An exact sum of durations that takes no lock, even where words are 32 bits.
//!
//! One word of nanoseconds will not do: 64 bits last three weeks with 10,000 jobs running. So a
//! duration is split into limbs that are much smaller than a word, and each limb is summed by itself,
//! in two words. Nothing carries between limbs, so a reader never sees the sum fall.

use core::time::Duration;

use crate::sync::{AtomicUsize, Ordering::Relaxed, const_fn};

/// On a 64-bit target the first limb holds 52 days, so a duration costs one atomic write.
const LIMB_BITS: u32 = usize::BITS - 12;
const LIMBS: usize = u64::BITS.div_ceil(LIMB_BITS) as usize;

const NANOS_PER_SECOND: u128 = 1_000_000_000;

pub(super) struct Sum([LimbSum; LIMBS]);

impl Sum {
    #[cfg(not(loom))]
    pub(super) const fn new() -> Self {
        Self([const { LimbSum::new() }; LIMBS])
    }

    #[cfg(loom)]
    pub(super) fn new() -> Self {
        Self(core::array::from_fn(|_| LimbSum::new()))
    }

    pub(super) fn add(&self, mut nanos: u64) {
        for sum in &self.0 {
            let limb = (nanos % (1 << LIMB_BITS)) as usize;
            if limb > 0 {
                sum.add(limb);
            }
            nanos >>= LIMB_BITS;
        }
    }

    /// Stops at `Duration::MAX`.
    pub(super) fn get(&self) -> Duration {
        let nanos = self.0.iter().rev().fold(0, |above: u128, sum| {
            above
                .saturating_mul(1 << LIMB_BITS)
                .saturating_add(sum.get())
        });
        u64::try_from(nanos / NANOS_PER_SECOND).map_or(Duration::MAX, |seconds| {
            Duration::new(seconds, (nanos % NANOS_PER_SECOND) as u32)
        })
    }
}

/// The low word of a sum, and a rough copy of the rest. Neither publishes anything.
struct LimbSum {
    low: AtomicUsize,
    /// The sum in units of `LAP`. It may be up to three laps off a reading of `low`; the bits that
    /// the two share tell how far.
    laps: AtomicUsize,
}

impl LimbSum {
    const LAP: usize = 1 << (usize::BITS - 3);

    const_fn! {
        const fn new() -> Self {
            Self { low: AtomicUsize::new(0), laps: AtomicUsize::new(0) }
        }
    }

    fn add(&self, limb: usize) {
        if self.low.fetch_add(limb, Relaxed) % Self::LAP + limb >= Self::LAP {
            self.laps.fetch_add(1, Relaxed);
        }
    }

    fn get(&self) -> u128 {
        let low = self.low.load(Relaxed);
        let rough = self.laps.load(Relaxed) as u128 * Self::LAP as u128;
        // The sum is the number nearest to `rough` that ends in `low`.
        rough.saturating_add_signed(low.wrapping_sub(rough as usize) as isize as i128)
    }
}

#[cfg(test)]
#[cfg(not(loom))]
mod tests {
    use super::*;

    #[test]
    fn the_sum_is_exact_far_beyond_one_word() {
        let mut rng = fastrand::Rng::with_seed(1);
        let (sum, mut exact) = (Sum::new(), Duration::ZERO);
        for _ in 0..if cfg!(miri) { 200 } else { 50_000 } {
            let nanos = rng.u64(..) >> rng.u32(..16);
            sum.add(nanos);
            exact += Duration::from_nanos(nanos);
            assert_eq!(sum.get(), exact);
        }
    }

    #[test]
    fn a_carry_that_is_late_or_early_does_not_show() {
        for laps in 5..=11 {
            let sum = LimbSum {
                low: AtomicUsize::new(7),
                laps: AtomicUsize::new(laps),
            };
            assert_eq!(sum.get(), (1 << usize::BITS) + 7);
        }
    }

    #[test]
    fn a_sum_too_long_for_a_duration_stops_at_the_longest() {
        let sum = Sum::new();
        sum.0[LIMBS - 1].laps.store(usize::MAX, Relaxed);
        assert_eq!(sum.get(), Duration::MAX);
    }
}
