//! The one division of a 128-bit number.
//!
//! For a 32-bit chip the compiler writes each such `/` out in full, at about 600 bytes apiece.

/// Rounded down. `divisor` is not zero.
#[cfg_attr(not(target_os = "none"), inline)]
#[cfg_attr(target_os = "none", inline(never))]
pub(super) fn quotient(dividend: u128, divisor: u64) -> u128 {
    if cfg!(target_os = "none") {
        compact_quotient(dividend, divisor)
    } else {
        dividend / u128::from(divisor)
    }
}

/// Rounded up, for a `dividend` under 2^127.
#[inline]
pub(super) fn quotient_up(dividend: u128, divisor: u64) -> u128 {
    quotient(dividend + u128::from(divisor - 1), divisor)
}

/// Long division. Few quotas need more than its first step.
fn compact_quotient(dividend: u128, divisor: u64) -> u128 {
    let (high, mut low) = ((dividend >> 64) as u64, dividend as u64);
    if high == 0 {
        return (low / divisor).into();
    }
    // The bits of `low` move into `rest`, and those of the quotient take their place.
    let mut rest = high % divisor;
    for _ in 0..u64::BITS {
        let carries = rest >> 63 != 0;
        (rest, low) = (rest << 1 | low >> 63, low << 1);
        if carries || rest >= divisor {
            (rest, low) = (rest.wrapping_sub(divisor), low | 1);
        }
    }
    u128::from(high / divisor) << 64 | u128::from(low)
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn long_division_agrees_with_the_operator_at_every_width() {
        let mut random = fastrand::Rng::with_seed(1);
        for (dividend_shift, divisor_shift) in (0..128).flat_map(|a| (0..64).map(move |b| (a, b))) {
            for dividend in [u128::MAX, 1 << 127, random.u128(..)] {
                for divisor in [u64::MAX, 1 << 63, random.u64(1 << 63..)] {
                    let (a, b) = (dividend >> dividend_shift, divisor >> divisor_shift);
                    assert_eq!(compact_quotient(a, b), a / u128::from(b), "{a} / {b}");
                }
            }
        }
    }
}
