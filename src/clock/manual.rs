use core::{
    fmt,
    pin::Pin,
    task::{Context, Poll, Waker},
    time::Duration,
};
use std::{collections::BTreeMap, sync::Mutex};

use super::{Clock, Timer};
use crate::sync::{Arc, for_each_despite_panic};

/// A clock for tests, which starts at zero and moves only when told to. Clones share one time.
///
/// ```
/// use std::time::Duration;
///
/// use permit_pool::{Quota, RateLimiter, clock::ManualClock};
///
/// let clock = ManualClock::new();
/// let limiter = RateLimiter::new(Quota::per_minute(1).starting_empty(), clock.clone());
/// assert!(limiter.try_acquire(1).is_err());
/// clock.advance(Duration::from_secs(60));
/// assert!(limiter.try_acquire(1).is_ok());
/// ```
#[derive(Clone, Default)]
pub struct ManualClock(Arc<Mutex<Timeline>>);

/// A deadline, and a serial number that tells equal deadlines apart.
type SleepId = (Duration, u64);

#[derive(Default)]
struct Timeline {
    now: Duration,
    tickets: u64,
    sleepers: BTreeMap<SleepId, Waker>,
}

impl ManualClock {
    /// Makes a clock that reads zero.
    pub fn new() -> Self {
        Self::default()
    }

    /// Moves the time on, and wakes the sleeps that are then due, earliest first.
    pub fn advance(&self, by: Duration) {
        let mut timeline = lock(&self.0);
        timeline.now = timeline.now.saturating_add(by);
        let first_not_due = (timeline.now, u64::MAX);
        let later = timeline.sleepers.split_off(&first_not_due);
        let due = core::mem::replace(&mut timeline.sleepers, later);
        drop(timeline);
        for_each_despite_panic(due.into_values(), Waker::wake);
    }

    /// The earliest time that a polled sleep is waiting for. A simulation can jump straight there.
    pub fn next_deadline(&self) -> Option<Duration> {
        lock(&self.0).sleepers.keys().next().map(|&(at, _)| at)
    }
}

impl Clock for ManualClock {
    fn now(&self) -> Duration {
        lock(&self.0).now
    }
}

impl Timer for ManualClock {
    type Sleep = ManualSleep;

    fn sleep_until(&self, at: Duration) -> ManualSleep {
        let mut timeline = lock(&self.0);
        timeline.tickets += 1;
        ManualSleep {
            clock: self.clone(),
            ticket: (at, timeline.tickets),
        }
    }
}

impl fmt::Debug for ManualClock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ManualClock").field(&self.now()).finish()
    }
}

/// The sleep of a [`ManualClock`]. Dropping it cancels the wake-up.
#[derive(Debug)]
#[must_use = "nothing is waited for until this is awaited"]
pub struct ManualSleep {
    clock: ManualClock,
    ticket: SleepId,
}

// Wakers are cloned and dropped outside the lock, because they may use the clock.
impl Future for ManualSleep {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let waker = cx.waker().clone();
        let mut timeline = lock(&self.clock.0);
        if timeline.now >= self.ticket.0 {
            return Poll::Ready(());
        }
        let _replaced = timeline.sleepers.insert(self.ticket, waker);
        drop(timeline);
        Poll::Pending
    }
}

impl Drop for ManualSleep {
    fn drop(&mut self) {
        let _waker = lock(&self.clock.0).sleepers.remove(&self.ticket);
    }
}

/// Ignores poison: the state is whole wherever a waker can panic.
fn lock<T>(mutex: &Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex
        .lock()
        .unwrap_or_else(std::sync::PoisonError::into_inner)
}
