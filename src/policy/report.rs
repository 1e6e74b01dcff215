//! What a reply says about a pool's quotas.

use core::time::Duration;

use super::{MAX_METERS, Meter, Outcome};

/// What an attempt has learned, for [`Job::report`](crate::Job::report) and
/// [`Slot::finish`](crate::Slot::finish). All of it takes effect before the slot passes on.
///
/// Its figures may come straight from a server. None can panic or wrap. A delay is capped at the
/// pool's [`max_retry_after`](crate::PoolBuilder::max_retry_after), and what remains can at most
/// empty a meter. A true cost is charged in full. It can name up to five meters.
///
/// Its parts apply in this order: the outcome, the delay, true costs, what remains, and resets. An
/// attempt that times out or is dropped makes no report, so its estimate stands.
///
/// In a pool with keys, `remaining` and `resets_in` go to the first of these that has the meter: the
/// job's upstream, its key, its second key and the pool. A true cost goes to all that have it.
///
/// ```
/// use std::time::Duration;
///
/// use permit_pool::{Meter, Outcome, Report};
///
/// const TOKENS: Meter = Meter::new("tokens");
/// let done = Report::new(Outcome::Success).cost(TOKENS, 1_450).remaining(TOKENS, 7_000);
/// let busy = Report::new(Outcome::Overload).retry_after(Duration::from_secs(30));
/// assert_eq!((done.outcome(), done.delay()), (Outcome::Success, None));
/// assert_eq!(busy.delay(), Some(Duration::from_secs(30)));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[must_use = "a report does nothing until it is given to a pool"]
pub struct Report {
    outcome: Outcome,
    delay: Option<Duration>,
    /// One more than a pool can have, so that a report with too many names one that is unknown.
    readings: [Option<MeterReading>; MAX_METERS + 1],
    /// Keys and upstreams have meters too, so one that did not fit may have been known.
    has_overflowed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub(crate) struct MeterReading {
    pub(crate) meter: Meter,
    pub(crate) cost: Option<u32>,
    pub(crate) remaining: Option<u32>,
    pub(crate) resets_in: Option<Duration>,
}

impl Report {
    /// A report that says only how the attempt went.
    pub const fn new(outcome: Outcome) -> Self {
        Self {
            outcome,
            delay: None,
            readings: [None; MAX_METERS + 1],
            has_overflowed: false,
        }
    }

    /// What the attempt really cost. The difference from its estimate is refunded, or is charged, into
    /// debt if need be. Later jobs wait a debt out, however long that takes. An
    /// [`in_any_window`](crate::Quota::in_any_window) quota gets back only what has not refilled.
    #[cfg(feature = "alloc")]
    pub fn cost(self, meter: Meter, cost: u32) -> Self {
        self.with(meter, |reading| reading.cost = Some(cost))
    }

    /// What the server says is left. It applies after [`cost`](Self::cost), and only ever lowers the
    /// meter, unless [`resets_in`](Self::resets_in) shows that a new window has begun. If the quota is
    /// paced, with no burst stated, only 0 has an effect.
    ///
    /// A [fixed window](crate::Quota::fixed_window) that it lowers also loses this job's estimate for
    /// each other job that is running, as the server may not have counted those yet.
    #[cfg(feature = "alloc")]
    pub fn remaining(self, meter: Meter, remaining: u32) -> Self {
        self.with(meter, |reading| reading.remaining = Some(remaining))
    }

    /// When the server's window resets. A meter with a [fixed window](crate::Quota::fixed_window) then
    /// resets too, or in one period if that is sooner. Other quotas have no reset.
    ///
    /// Report [`remaining`](Self::remaining) with it. If the reset is over half a period later than the
    /// meter's, the server's next window has begun, and the meter starts one with what remains. A late
    /// reply about a window that is over changes neither.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// use permit_pool::{Meter, Outcome, Pool, Quota, Report, clock::ManualClock};
    ///
    /// const REQUESTS: Meter = Meter::new("requests");
    /// let (clock, minute) = (ManualClock::new(), Duration::from_secs(60));
    /// let hourly = Quota::fixed_window(5_000, 60 * minute);
    /// let pool = Pool::builder(8).clock(clock.clone()).meter(REQUESTS, hourly).build();
    /// let report = Report::new(Outcome::Success).remaining(REQUESTS, 12).resets_in(REQUESTS, minute);
    /// pool.try_reserve()?.finish(report)?;
    /// assert_eq!(pool.meter_available(REQUESTS)?, 12);
    /// clock.advance(minute);
    /// assert_eq!(pool.meter_available(REQUESTS)?, 5_000);
    /// # Ok::<(), permit_pool::PoolError>(())
    /// ```
    ///
    /// With 10 left and a reset in 60 s, 3,000 requests of 100 ms, 10 at a time, take 90 s on virtual
    /// time, and none is refused. But if another client spends less of the quota than your running jobs
    /// do, no reply shows it, and that many of the window's last requests can be refused. So can a run's
    /// first requests, as many as the pool's limit, if others have spent the quota since the state was
    /// saved.
    #[cfg(feature = "alloc")]
    pub fn resets_in(self, meter: Meter, wait: Duration) -> Self {
        self.with(meter, |reading| reading.resets_in = Some(wait))
    }

    /// Starts nothing for `delay`: no job of this job's upstream if it has one, else of its key, else of
    /// its second key, else of the pool. Of several delays, the latest deadline wins.
    pub const fn retry_after(mut self, delay: Duration) -> Self {
        self.delay = Some(delay);
        self
    }

    /// The outcome that it was made with.
    pub const fn outcome(&self) -> Outcome {
        self.outcome
    }

    /// What was passed to [`retry_after`](Self::retry_after).
    pub const fn delay(&self) -> Option<Duration> {
        self.delay
    }

    #[inline]
    pub(crate) fn has_figures(&self) -> bool {
        self.delay.is_some() || self.readings[0].is_some()
    }

    pub(crate) fn take_delay(&mut self) -> Option<Duration> {
        self.delay.take()
    }

    /// How many meters it holds, if it was given more.
    pub(crate) fn overflow(&self) -> Option<usize> {
        self.has_overflowed.then_some(self.readings.len())
    }

    #[cfg(feature = "std")]
    pub(crate) fn filter_readings(
        self,
        filter: impl FnMut(MeterReading) -> Option<MeterReading>,
    ) -> Self {
        let mut kept = self.readings().filter_map(filter);
        Self {
            readings: core::array::from_fn(|_| kept.next()),
            ..self
        }
    }

    pub(crate) fn readings(&self) -> impl Iterator<Item = MeterReading> {
        self.readings.iter().map_while(|&reading| reading)
    }

    #[cfg(feature = "alloc")]
    fn with(mut self, meter: Meter, change: impl FnOnce(&mut MeterReading)) -> Self {
        let fits = |room: &&mut Option<MeterReading>| room.is_none_or(|own| own.meter == meter);
        if let Some(room) = self.readings.iter_mut().find(fits) {
            change(room.get_or_insert(MeterReading {
                meter,
                cost: None,
                remaining: None,
                resets_in: None,
            }));
        } else {
            self.has_overflowed = true;
        }
        self
    }
}

impl From<Outcome> for Report {
    fn from(outcome: Outcome) -> Self {
        Self::new(outcome)
    }
}
