use core::{error::Error, fmt};
use std::{string::String, vec::Vec};

/// Settings that are valid cannot be given to this pool. Nothing was changed.
///
/// ```
/// use permit_pool::PoolConfig;
///
/// let config: PoolConfig = toml::from_str("limit = 8\nrate = '50/s'")?;
/// let error = config.build_without_clock().unwrap_err();
/// assert_eq!(error.to_string(), "`rate` cannot be set on a pool without a clock");
/// # Ok::<(), toml::de::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConfigError {
    fields: Vec<String>,
    cause: Cause,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Cause {
    NoClock,
    Fixed,
}

impl ConfigError {
    /// Fails if there are any `fields`.
    pub(super) fn check(cause: Cause, fields: Vec<String>) -> Result<(), Self> {
        match fields.is_empty() {
            true => Ok(()),
            false => Err(Self { fields, cause }),
        }
    }

    /// Every field that is at fault, as the file spells it, such as `shares` or `meters.tokens`.
    ///
    /// ```
    /// let config: permit_pool::PoolConfig = toml::from_str("limit = 8\nlatency = true")?;
    /// assert!(config.build_without_clock().unwrap_err().fields().eq(["latency"]));
    /// # Ok::<(), toml::de::Error>(())
    /// ```
    pub fn fields(&self) -> impl Iterator<Item = &str> {
        self.fields.iter().map(String::as_str)
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cause = match self.cause {
            Cause::NoClock => "cannot be set on a pool without a clock",
            Cause::Fixed => "cannot change in this way without a new pool, so nothing was changed",
        };
        write!(f, "`{}` {cause}", self.fields.join("`, `"))
    }
}

impl Error for ConfigError {}
