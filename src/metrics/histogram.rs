//! A histogram of durations that has a fixed size and takes no lock.

use core::time::Duration;

use super::{HistogramSnapshot, sum::Sum};
use crate::{
    clock::saturating_nanos,
    sync::{Ordering, Total},
};

/// Enough to reach from zero to more than three days.
const BUCKETS: usize = 240;

/// How far the figure for a bucket may be from any duration in it.
const ERROR_PERCENT: u64 = 7;

/// The longest duration in each bucket, in nanoseconds. Each bucket is as wide as the error allows,
/// which makes five to a doubling, where splitting by leading bits would need eight.
static BUCKET_ENDS: [u64; BUCKETS] = {
    let mut ends = [0; BUCKETS];
    let mut bucket = 1;
    while bucket < BUCKETS {
        ends[bucket] = figure_for(ends[bucket - 1] + 1) * 100 / (100 - ERROR_PERCENT);
        bucket += 1;
    }
    ends
};

/// The figure for the bucket that begins at `shortest`.
const fn figure_for(shortest: u64) -> u64 {
    shortest * (100 + ERROR_PERCENT) / 100
}

pub(super) fn figure_of(bucket: usize) -> Duration {
    let shortest = bucket
        .checked_sub(1)
        .map_or(0, |below| BUCKET_ENDS[below] + 1);
    Duration::from_nanos(figure_for(shortest))
}

/// The longest duration that falls in `bucket`.
pub(super) fn end_of(bucket: usize) -> Duration {
    BUCKET_ENDS[..BUCKETS - 1]
        .get(bucket)
        .map_or(Duration::MAX, |&end| Duration::from_nanos(end))
}

/// The last bucket also takes whatever is too long for it.
fn bucket_of(duration: Duration) -> usize {
    let nanos = saturating_nanos(duration);
    BUCKET_ENDS[..BUCKETS - 1].partition_point(|&end| end < nanos)
}

/// Counts durations. The counts only grow, so any number of readers can each take differences.
pub(crate) struct Histogram {
    buckets: [Total; BUCKETS],
    sum: Sum,
}

impl Histogram {
    #[cfg(not(loom))]
    pub(crate) const fn new() -> Self {
        Self {
            buckets: [const { Total::new() }; BUCKETS],
            sum: Sum::new(),
        }
    }

    #[cfg(loom)]
    pub(crate) fn new() -> Self {
        Self {
            buckets: core::array::from_fn(|_| Total::new()),
            sum: Sum::new(),
        }
    }

    pub(crate) fn record(&self, duration: Duration) {
        // Relaxed, here and in `counts`: each count stands alone and publishes nothing.
        self.buckets[bucket_of(duration)].increment(Ordering::Relaxed);
        self.sum.add(saturating_nanos(duration));
    }

    pub(super) fn snapshot(&self) -> HistogramSnapshot {
        HistogramSnapshot {
            counts: self.counts(),
            sum: self.sum.get(),
        }
    }

    /// The figures for all that was ever recorded.
    pub(crate) fn percentiles(&self) -> Percentiles {
        self.counts().percentiles()
    }

    /// The figures for what `seen` does not hold yet, which it does afterwards. Each bucket is read
    /// once, so a duration that is recorded meanwhile falls into this interval or the next.
    pub(crate) fn percentiles_since(&self, seen: &mut BucketCounts) -> Percentiles {
        let mut counts = self.counts();
        for (count, seen) in counts.0.iter_mut().zip(&mut seen.0) {
            let before = core::mem::replace(seen, *count);
            *count = count.saturating_sub(before);
        }
        counts.percentiles()
    }

    fn counts(&self) -> BucketCounts {
        BucketCounts(core::array::from_fn(|bucket| {
            self.buckets[bucket].get(Ordering::Relaxed)
        }))
    }
}

/// A copy of a histogram's counts.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct BucketCounts([u64; BUCKETS]);

impl BucketCounts {
    pub(crate) const ZERO: Self = Self([0; BUCKETS]);

    pub(super) fn iter(&self) -> impl Iterator<Item = u64> {
        self.0.iter().copied()
    }

    pub(super) fn percentiles(&self) -> Percentiles {
        let count = self
            .0
            .iter()
            .fold(0, |sum: u64, &count| sum.saturating_add(count));
        Percentiles {
            count,
            p50: self.at_rank(count - count / 2),
            p95: self.at_rank(count - count / 20),
            p99: self.at_rank(count - count / 100),
            max: self.at_rank(count),
        }
    }

    /// The figure for the duration that comes `rank`th, counting from 1 for the shortest.
    fn at_rank(&self, rank: u64) -> Duration {
        let mut passed = 0_u64;
        let bucket = self.0.iter().take_while(|&&count| {
            passed = passed.saturating_add(count);
            passed < rank
        });
        figure_of(bucket.count())
    }
}

/// How long a set of jobs took: one part of a [`Latency`](crate::Latency).
///
/// Each figure is within 7% of the exact percentile (by nearest rank), for durations from zero to
/// three days. Longer ones are reported as at least three days. With no jobs, all are zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub struct Percentiles {
    /// How many jobs were measured.
    pub count: u64,
    /// The median.
    pub p50: Duration,
    /// 95% of the jobs took no longer than this.
    pub p95: Duration,
    /// 99% of the jobs took no longer than this.
    pub p99: Duration,
    /// The longest.
    pub max: Duration,
}

#[cfg(test)]
#[cfg(not(loom))]
mod tests {
    use std::vec::Vec;

    use super::*;

    const THREE_DAYS: Duration = Duration::from_secs(3 * 24 * 60 * 60);

    #[track_caller]
    fn assert_close(figure: Duration, exact: Duration) {
        assert!(
            figure.abs_diff(exact) * 100 <= exact * 7,
            "{figure:?} stands for {exact:?}"
        );
    }

    #[track_caller]
    fn assert_describes(figures: Percentiles, durations: &[Duration]) {
        let mut sorted = durations.to_vec();
        sorted.sort();
        let exact = |percent: usize| sorted[(sorted.len() * percent).div_ceil(100) - 1];
        assert_eq!(figures.count, sorted.len() as u64);
        assert_close(figures.p50, exact(50));
        assert_close(figures.p95, exact(95));
        assert_close(figures.p99, exact(99));
        assert_close(figures.max, exact(100));
    }

    #[test]
    fn both_edges_of_every_bucket_are_within_seven_percent() {
        for nanos in BUCKET_ENDS[..BUCKETS - 1]
            .iter()
            .flat_map(|&end| [end, end + 1])
        {
            let exact = Duration::from_nanos(nanos);
            assert_close(figure_of(bucket_of(exact)), exact);
        }
        assert_close(figure_of(bucket_of(THREE_DAYS)), THREE_DAYS);
    }

    #[test]
    fn percentiles_match_exact_ones_in_total_and_for_each_interval() {
        for seed in 0..if cfg!(miri) { 2 } else { 300 } {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (histogram, mut seen, mut all) = (Histogram::new(), BucketCounts::ZERO, Vec::new());
            for _ in 0..3 {
                // From one cluster to a spread over every magnitude.
                let most_bits = rng.u32(0..=47);
                let bits = rng.u32(0..=most_bits)..=most_bits;
                let interval: Vec<_> = (0..rng.usize(1..400))
                    .map(|_| {
                        let longest = 1 << rng.u32(bits.clone());
                        Duration::from_nanos(rng.u64(0..=longest))
                    })
                    .collect();
                interval
                    .iter()
                    .for_each(|&duration| histogram.record(duration));
                all.extend(&interval);
                assert_describes(histogram.percentiles_since(&mut seen), &interval);
                assert_describes(histogram.percentiles(), &all);
            }
        }
    }

    #[test]
    fn an_empty_interval_is_all_zeros() {
        let (histogram, mut seen) = (Histogram::new(), BucketCounts::ZERO);
        assert_eq!(histogram.percentiles(), Percentiles::default());
        histogram.record(Duration::from_secs(1));
        histogram.percentiles_since(&mut seen);
        assert_eq!(
            histogram.percentiles_since(&mut seen),
            Percentiles::default()
        );
    }

    #[test]
    fn an_endless_duration_lands_in_the_last_bucket() {
        let histogram = Histogram::new();
        histogram.record(Duration::MAX);
        assert!(histogram.percentiles().max >= THREE_DAYS);
    }

    #[test]
    fn counts_beyond_32_bits_keep_their_weight() {
        let mut counts = BucketCounts::ZERO;
        counts.0[10] = 96 << 32;
        counts.0[12] = 4 << 32;
        let figures = counts.percentiles();
        assert_eq!(figures.count, 100 << 32);
        assert_eq!((figures.p95.as_nanos(), figures.p99.as_nanos()), (10, 12));
    }
}
