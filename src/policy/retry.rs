//! Whether to try again, and when: arithmetic that is handed the time.

use core::{fmt, time::Duration};

use super::Backoff;
use crate::bounds::{self, InvalidSetting};

/// What to do about an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum Verdict {
    /// Give up, and return this error.
    Stop,
    /// Try again after the backoff's next delay.
    Backoff,
    /// Try again after exactly this delay, such as a server's `Retry-After`. The backoff's cap does not
    /// apply, so set a [time limit](Retry::time_limit) if the server is not yours. `Duration::MAX` ends
    /// the job.
    ///
    /// It delays only this job. To hold back the others too, [report](crate::Report::retry_after) the
    /// delay, and then `Backoff` is enough.
    After(Duration),
}

/// When to try a failed job again, for [`Pool::retry`](crate::Pool::retry) and for maps.
///
/// Retry only work that is safe to do twice: an attempt that failed or timed out may still have
/// taken effect.
///
/// ```
/// use std::{io, time::Duration};
///
/// use permit_pool::{Backoff, Retry, Verdict};
///
/// let backoff = Backoff::exponential(Duration::from_millis(50)).max(Duration::from_secs(2));
/// let retry = Retry::new(backoff)
///     .attempts(5)
///     .time_limit(Duration::from_secs(10))
///     .when(|error: &io::Error| match error.kind() {
///         io::ErrorKind::NotFound => Verdict::Stop,
///         _ => Verdict::Backoff,
///     });
/// ```
#[derive(Clone, Copy)]
#[must_use = "this only describes retries; pass it to `retry`"]
pub struct Retry<V = AnyError> {
    backoff: Backoff,
    attempts: u32,
    time_limit: Duration,
    repeats_timeouts: bool,
    verdict: V,
}

/// The verdict of a [`Retry`] without [`when`](Retry::when): every error is worth another try.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub struct AnyError;

/// Gives the [`Verdict`] on an error: [`AnyError`], or any `Fn(&E) -> Verdict`. Sealed.
#[diagnostic::on_unimplemented(
    message = "this `Retry` cannot judge errors of type `{E}`",
    note = "the closure passed to `Retry::when` must take a `&{E}` and return a `Verdict`"
)]
pub trait RetryWhen<E>: sealed::Judge<E> {}

impl<E, V: sealed::Judge<E>> RetryWhen<E> for V {}

mod sealed {
    use super::{AnyError, Verdict};

    pub trait Judge<E> {
        #[doc(hidden)]
        fn verdict(&self, error: &E) -> Verdict;
    }

    impl<E> Judge<E> for AnyError {
        fn verdict(&self, _: &E) -> Verdict {
            Verdict::Backoff
        }
    }

    impl<E, F: Fn(&E) -> Verdict> Judge<E> for F {
        fn verdict(&self, error: &E) -> Verdict {
            self(error)
        }
    }
}

impl Retry {
    /// Three attempts, whatever the error, with `backoff` between them.
    pub const fn new(backoff: Backoff) -> Self {
        Self {
            backoff,
            attempts: 3,
            time_limit: Duration::MAX,
            repeats_timeouts: true,
            verdict: AnyError,
        }
    }

    /// Asks `verdict` about each error. An attempt that timed out has none: see
    /// [`after_timeout`](Self::after_timeout).
    pub const fn when<E, V: Fn(&E) -> Verdict>(self, verdict: V) -> Retry<V> {
        Retry {
            backoff: self.backoff,
            attempts: self.attempts,
            time_limit: self.time_limit,
            repeats_timeouts: self.repeats_timeouts,
            verdict,
        }
    }
}

impl<V> Retry<V> {
    /// The most attempts, counting the first.
    ///
    /// # Panics
    ///
    /// If `attempts` is 0.
    #[track_caller]
    pub const fn attempts(mut self, attempts: u32) -> Self {
        bounds::or_panic(check_attempts(attempts));
        self.attempts = attempts;
        self
    }

    /// Like [`attempts`](Self::attempts), but returns an error where that panics.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// use permit_pool::{Backoff, Retry};
    ///
    /// let retry = Retry::new(Backoff::exponential(Duration::from_millis(50)));
    /// assert!(retry.try_attempts(5).is_ok());
    /// assert!(retry.try_attempts(0).is_err());
    /// ```
    pub fn try_attempts(self, attempts: u32) -> Result<Self, InvalidSetting> {
        check_attempts(attempts)?;
        Ok(self.attempts(attempts))
    }

    /// Makes no further attempt later than `limit` after the job first asked for a slot. It does not
    /// cut an attempt short: timeouts do that.
    ///
    /// If an attempt fails, and the backoff or a delay of the pool, the key or the fleet would end
    /// too late, the job gives up at once with that attempt's error. If something else holds the next
    /// attempt back, the job waits until the limit, and then gets
    /// [`QueueTimeout`](crate::PoolError::QueueTimeout). The last error is not kept meanwhile, or the
    /// job would be `Send` only if its errors are.
    pub const fn time_limit(mut self, limit: Duration) -> Self {
        self.time_limit = limit;
        self
    }

    /// Whether to try again after an attempt that [timed out](crate::Job::timeout). The default is
    /// yes. Say no for a request that is paid for, since the server may still be carrying it out.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// use permit_pool::{Backoff, Retry};
    ///
    /// const PAID: Retry = Retry::new(Backoff::exponential(Duration::from_secs(1))).after_timeout(false);
    /// ```
    pub const fn after_timeout(mut self, repeats: bool) -> Self {
        self.repeats_timeouts = repeats;
        self
    }

    /// The last moment at which a further attempt may start. `Duration::MAX` is never.
    pub(crate) fn deadline(&self, history: &History) -> Duration {
        history.began.saturating_add(self.time_limit)
    }

    /// When the next attempt is due, if there is to be one. `error` is `None` after a timeout.
    pub(crate) fn next_attempt<E>(
        &self,
        history: &mut History,
        error: Option<&E>,
        now: Duration,
    ) -> Option<Duration>
    where
        V: RetryWhen<E>,
    {
        history.failures = history.failures.saturating_add(1);
        if history.failures >= self.attempts || error.is_none() && !self.repeats_timeouts {
            return None;
        }
        let delay = match error.map_or(Verdict::Backoff, |error| self.verdict.verdict(error)) {
            Verdict::Stop => return None,
            Verdict::Backoff => self.backoff.delay_for(history.failures, history.salt, now),
            Verdict::After(delay) => delay,
        };
        let due = now.saturating_add(delay);
        (due != Duration::MAX && due <= self.deadline(history)).then_some(due)
    }
}

#[inline(always)]
const fn check_attempts(attempts: u32) -> Result<(), InvalidSetting> {
    bounds::try_check(
        "a retry's attempts",
        attempts as usize,
        1,
        u32::MAX as usize,
    )
}

impl<V> fmt::Debug for Retry<V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Retry")
            .field("backoff", &self.backoff)
            .field("attempts", &self.attempts)
            .field("time_limit", &self.time_limit)
            .finish_non_exhaustive()
    }
}

#[cfg(feature = "defmt")]
impl<V> defmt::Format for Retry<V> {
    fn format(&self, f: defmt::Formatter<'_>) {
        defmt::write!(
            f,
            "Retry {{ backoff: {}, attempts: {}, time_limit: {}, .. }}",
            self.backoff,
            self.attempts,
            self.time_limit
        );
    }
}

/// One job's attempts so far.
#[derive(Clone, Copy, Debug)]
pub struct History {
    began: Duration,
    /// Differs from job to job, so that their jitter does.
    salt: u64,
    pub(crate) failures: u32,
}

impl History {
    pub(crate) fn new(began: Duration, salt: u64) -> Self {
        Self {
            began,
            salt,
            failures: 0,
        }
    }

    /// The time limit runs from `began` instead.
    #[cfg(feature = "std")]
    pub(crate) fn begin_at(&mut self, began: Duration) {
        self.began = began;
    }

    /// Keeps `time` from counting against the time limit.
    pub(crate) fn excuse(&mut self, time: Duration) {
        self.began = self.began.saturating_add(time);
    }
}
