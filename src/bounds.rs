//! A number out of range, as an error and as a panic. Both work in a `const fn`, where `panic!`
//! cannot format a number.

use core::fmt;

/// The cap on the keys of a limiter or a pool, unless it is given another.
#[cfg(feature = "std")]
pub(crate) const DEFAULT_MAX_KEYS: usize = 1_000_000;

/// A setting is outside its range. The message names the setting, the range and the value.
///
/// The `try_` forms of constructors return it, for numbers that come from a file or a user.
///
/// ```
/// use permit_pool::RetryBudget;
///
/// let error = RetryBudget::try_new(0, 10).unwrap_err();
/// assert_eq!(error.to_string(), "a retry budget's percentage must be from 1 to 1000, but is 0");
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub struct InvalidSetting {
    what: &'static str,
    value: usize,
    min: usize,
    max: usize,
}

impl InvalidSetting {
    /// Panics with the message that `Display` gives.
    #[inline(always)]
    #[track_caller]
    pub(crate) const fn panic(self) -> ! {
        out_of_range(self.what, self.value, self.min, self.max)
    }
}

impl fmt::Display for InvalidSetting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} must be from {} to {}, but is {}",
            self.what, self.min, self.max, self.value
        )
    }
}

impl core::error::Error for InvalidSetting {}

/// Fails unless `min <= value <= max`. `what` names the value, as in "a pool's limit".
// Always inlined, so that `check` builds no error in memory even when optimised for size.
#[inline(always)]
pub(crate) const fn try_check(
    what: &'static str,
    value: usize,
    min: usize,
    max: usize,
) -> Result<(), InvalidSetting> {
    if value < min || value > max {
        return Err(InvalidSetting {
            what,
            value,
            min,
            max,
        });
    }
    Ok(())
}

/// Panics where [`try_check`] fails.
#[inline]
#[track_caller]
pub(crate) const fn check(what: &'static str, value: usize, min: usize, max: usize) {
    if let Err(invalid) = try_check(what, value, min, max) {
        invalid.panic();
    }
}

#[cfg(feature = "std")]
pub(crate) const fn check_max_keys(max: usize) -> Result<(), InvalidSetting> {
    try_check("a cap on keys", max, 1, usize::MAX)
}

/// `?` for a `const fn`, which cannot use the operator.
macro_rules! const_try {
    ($result:expr) => {
        match $result {
            Ok(value) => value,
            Err(invalid) => return Err(invalid),
        }
    };
}
pub(crate) use const_try;

/// The value of a `try_` form, or a panic with its error's message.
#[inline]
#[track_caller]
pub(crate) const fn or_panic<T: Copy>(result: Result<T, InvalidSetting>) -> T {
    match result {
        Ok(value) => value,
        Err(invalid) => invalid.panic(),
    }
}

/// [`or_panic`] for a value with a destructor, which a `const fn` cannot move out of a `Result`.
#[inline]
#[track_caller]
pub(crate) fn owned_or_panic<T>(result: Result<T, InvalidSetting>) -> T {
    match result {
        Ok(value) => value,
        Err(invalid) => invalid.panic(),
    }
}

#[cold]
#[track_caller]
const fn out_of_range(what: &str, value: usize, min: usize, max: usize) -> ! {
    let mut message = Message {
        bytes: [0; 160],
        len: 0,
    };
    message.text(what);
    message.text(" must be from ");
    message.number(min);
    message.text(" to ");
    message.number(max);
    message.text(", but is ");
    message.number(value);
    match core::str::from_utf8(message.bytes.split_at(message.len).0) {
        Ok(message) => panic!("{}", message),
        Err(_) => panic!("{}", what),
    }
}

struct Message {
    bytes: [u8; 160],
    len: usize,
}

impl Message {
    const fn byte(&mut self, byte: u8) {
        self.bytes[self.len] = byte;
        self.len += 1;
    }

    const fn text(&mut self, text: &str) {
        let mut rest = text.as_bytes();
        while let [first, tail @ ..] = rest {
            self.byte(*first);
            rest = tail;
        }
    }

    const fn number(&mut self, number: usize) {
        if number >= 10 {
            self.number(number / 10);
        }
        self.byte(b'0' + (number % 10) as u8);
    }
}
