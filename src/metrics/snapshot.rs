//! A histogram's buckets and sum, for export.

use core::{fmt, time::Duration};

use super::histogram::{BucketCounts, Percentiles, end_of, figure_of};

/// A copy of one of the [`LatencyHistograms`](crate::LatencyHistograms), with all that it has ever
/// recorded. Counts and sum only grow from one copy to the next, as Prometheus expects.
///
/// The counts in a copy always agree with each other. A duration that is recorded while the copy is
/// made may be in the counts and not yet in the sum, or the other way round.
///
/// ```
/// use std::time::Duration;
///
/// use permit_pool::{LatencyHistograms, Pool, clock::ManualClock};
///
/// static HISTOGRAMS: LatencyHistograms = LatencyHistograms::new();
/// let clock = ManualClock::new();
/// let pool = Pool::builder(8).clock(clock.clone()).latency_in(&HISTOGRAMS).build();
/// for ms in [3, 40, 700] {
///     smol::block_on(pool.spawn_limited(async { clock.advance(Duration::from_millis(ms)) }))?;
/// }
///
/// // What Prometheus calls `_bucket`, `_count` and `_sum`.
/// let running = HISTOGRAMS.running();
/// let bounds = [10, 100, 1_000].map(Duration::from_millis);
/// assert_eq!(bounds.map(|bound| running.count_at_most(bound)), [1, 2, 3]);
/// assert_eq!((running.count(), running.sum()), (3, Duration::from_millis(743)));
///
/// // Or at full resolution.
/// assert_eq!(running.buckets().filter(|&(_, count)| count > 0).count(), 3);
/// assert_eq!(running.percentiles(), pool.latency().unwrap().running);
/// # Ok::<(), permit_pool::PoolError>(())
/// ```
#[derive(Clone, PartialEq, Eq)]
pub struct HistogramSnapshot {
    pub(super) counts: BucketCounts,
    pub(super) sum: Duration,
}

impl HistogramSnapshot {
    /// How many durations were recorded.
    pub fn count(&self) -> u64 {
        self.count_at_most(Duration::MAX)
    }

    /// Their exact sum. One that is over 584 years counts as that long.
    pub fn sum(&self) -> Duration {
        self.sum
    }

    /// How many were no longer than `bound`: a cumulative bucket, at a bound of your choice.
    ///
    /// A duration within 7% of `bound` may be counted on the wrong side of it, and one over three
    /// days as if it were three days. At the bounds of [`buckets`](Self::buckets) the count is exact.
    pub fn count_at_most(&self, bound: Duration) -> u64 {
        self.counts
            .iter()
            .enumerate()
            .take_while(|&(bucket, _)| figure_of(bucket) <= bound)
            .fold(0, |total, (_, count)| total.saturating_add(count))
    }

    /// Each bucket's longest duration and its own count, shortest first, with the empty ones too.
    /// The last reaches to `Duration::MAX`.
    ///
    /// Every histogram has the same bounds, but another version of this crate may have others. There
    /// are hundreds, so for Prometheus choose a few with [`count_at_most`](Self::count_at_most).
    pub fn buckets(&self) -> impl Iterator<Item = (Duration, u64)> {
        let counts = self.counts.iter().enumerate();
        counts.map(|(bucket, count)| (end_of(bucket), count))
    }

    /// The median, the longest, and some figures between.
    pub fn percentiles(&self) -> Percentiles {
        self.counts.percentiles()
    }
}

impl fmt::Debug for HistogramSnapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HistogramSnapshot")
            .field("sum", &self.sum)
            .field("percentiles", &self.percentiles())
            .finish()
    }
}

#[cfg(test)]
#[cfg(not(loom))]
mod tests {
    use std::vec::Vec;

    use super::*;
    use crate::{LatencyCheckpoint, LatencyHistograms};

    /// Durations of every magnitude up to 39 hours, and a copy of their histogram.
    fn recorded() -> (Vec<Duration>, HistogramSnapshot) {
        let mut rng = fastrand::Rng::with_seed(1);
        let durations: Vec<_> = (0..if cfg!(miri) { 20 } else { 2_000 })
            .map(|_| Duration::from_nanos(rng.u64(..) >> rng.u32(17..64)))
            .collect();
        let histograms = LatencyHistograms::new();
        durations
            .iter()
            .for_each(|&duration| histograms.running.record(duration));
        (durations, histograms.running())
    }

    fn at_most(durations: &[Duration], bound: Duration) -> u64 {
        durations
            .iter()
            .filter(|&&duration| duration <= bound)
            .count() as u64
    }

    #[test]
    fn the_buckets_and_the_sum_are_exact() {
        let (durations, snapshot) = recorded();
        let mut cumulative = 0;
        for (bound, count) in snapshot.buckets() {
            cumulative += count;
            assert_eq!(cumulative, at_most(&durations, bound), "{bound:?}");
            assert_eq!(cumulative, snapshot.count_at_most(bound), "{bound:?}");
        }
        assert_eq!(snapshot.count(), durations.len() as u64);
        assert_eq!(snapshot.sum(), durations.iter().sum());
    }

    #[test]
    fn any_bound_misplaces_only_durations_within_seven_percent_of_it() {
        let (durations, snapshot) = recorded();
        for &bound in &durations {
            let surely = at_most(&durations, bound * 100 / 107);
            let possibly = at_most(&durations, bound * 100 / 93);
            assert!(
                (surely..=possibly).contains(&snapshot.count_at_most(bound)),
                "{bound:?}"
            );
        }
    }

    #[test]
    fn an_endless_duration_is_in_the_last_bucket_and_the_sum() {
        let histograms = LatencyHistograms::new();
        histograms.queued.record(Duration::MAX);
        let snapshot = histograms.queued();
        assert_eq!(snapshot.buckets().last(), Some((Duration::MAX, 1)));
        assert_eq!(snapshot.sum(), Duration::from_nanos(u64::MAX));
    }

    #[test]
    fn refused_waits_have_figures_of_their_own() {
        let (histograms, mut checkpoint) = (LatencyHistograms::new(), LatencyCheckpoint::new());
        for total in 1..=2 {
            histograms.refused.record(Duration::from_nanos(5));
            let recent = histograms.since(&mut checkpoint);
            assert_eq!(
                (recent.refused.count, recent.refused.p95.as_nanos()),
                (1, 5)
            );
            assert_eq!((recent.queued.count, recent.running.count), (0, 0));
            assert_eq!(histograms.total().refused.count, total);
            assert_eq!(histograms.refused().sum(), Duration::from_nanos(5 * total));
        }
    }
}
