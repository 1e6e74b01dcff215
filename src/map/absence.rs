//! The time that a stream spends with its consumer, from yielding an item to the next poll.
//!
//! Its jobs cannot run then, so that time counts against none of their limits. The stream keeps a
//! total, and whoever has a deadline catches up with it when next polled. A yield thus takes
//! constant time, however many jobs there are.

use core::{mem, time::Duration};

use crate::pool::{IfTimed, Pool, PoolClock};

pub(super) struct Absence<C: PoolClock>(IfTimed<C, Option<Stopwatch>>);

#[derive(Default)]
struct Stopwatch {
    total: Duration,
    since: Option<Duration>,
}

impl<C: PoolClock> Absence<C> {
    /// Unless it `is_measured`, it never reads the clock.
    pub(super) fn new(is_measured: bool) -> Self {
        Self(IfTimed::<C, _>::new(|| {
            is_measured.then(Stopwatch::default)
        }))
    }

    #[inline]
    pub(super) fn is_measured(&self) -> bool {
        self.0.get().is_some_and(Option::is_some)
    }

    /// An absence that has begun goes on.
    #[inline]
    pub(super) fn begin(&mut self, pool: &Pool<C>) {
        if let Some(Some(watch)) = self.0.get_mut() {
            watch.since.get_or_insert_with(|| pool.now());
        }
    }

    #[inline]
    pub(super) fn end(&mut self, pool: &Pool<C>) {
        if let Some(Some(watch)) = self.0.get_mut() {
            if let Some(since) = watch.since.take() {
                watch.total = watch.total.saturating_add(pool.now().saturating_sub(since));
            }
        }
    }

    /// Of all the absences that have ended.
    #[inline]
    pub(super) fn total(&self) -> Duration {
        let watch = self.0.get().and_then(Option::as_ref);
        watch.map_or(Duration::ZERO, |watch| watch.total)
    }
}

/// How much of the total a deadline already allows for.
pub(super) struct Excused<C: PoolClock>(IfTimed<C, Duration>);

impl<C: PoolClock> Excused<C> {
    pub(super) fn new() -> Self {
        Self(IfTimed::<C, _>::new(|| Duration::ZERO))
    }

    /// By how much `total` has grown since the last call, if at all.
    #[inline]
    pub(super) fn catch_up(&mut self, total: Duration) -> Option<Duration> {
        let own = self.0.get_mut().filter(|own| **own < total)?;
        Some(total - mem::replace(own, total))
    }
}
