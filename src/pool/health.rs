//! What a pool with a clock learns from its jobs' times: latency figures and an adaptive limit.
//!
//! Each is reached through a pointer that its builder method sets, so that firmware which does not
//! call the method does not link the code.

use core::time::Duration;

use super::{Pool, PoolClock};
use crate::{
    clock::Timer,
    metrics::{Histogram, Latency, LatencyCheckpoint, LatencyHistograms},
    policy::{Adaptive, Controller, Outcome, Sample},
    sync::{Capability, Total, TryLock, const_fn},
};

pub(super) struct Health<C: PoolClock> {
    latency: Option<(HistogramStorage, Record)>,
    /// Made at the first use, so that the builder stays `const`.
    #[cfg(feature = "std")]
    own_histograms: std::sync::OnceLock<std::boxed::Box<LatencyHistograms>>,
    adaptive: Option<(Adaptive, Adapt<C>)>,
    controller: TryLock<Controller>,
    /// Here it fills padding, and among the counters it would make a pool larger.
    pub(super) bad_reports: Total,
}

type Record = fn(&Histogram, Duration);
type Adapt<C> = fn(&Health<C>, &Pool<C>, &Adaptive, Sample);

/// Who provides the room for latency figures.
#[derive(Clone, Copy)]
pub(super) enum HistogramStorage {
    Caller(&'static LatencyHistograms),
    #[cfg(feature = "std")]
    Heap,
}

impl<C: PoolClock> Health<C> {
    const_fn! {
        pub(super) const fn new() -> Self {
            Self {
                latency: None,
                #[cfg(feature = "std")]
                own_histograms: std::sync::OnceLock::new(),
                adaptive: None,
                controller: TryLock::new(Controller::new()),
                bad_reports: Total::new(),
            }
        }
    }

    pub(super) const fn set_latency(&mut self, storage: HistogramStorage) {
        self.latency = Some((storage, Histogram::record));
    }

    pub(super) const fn set_adaptive(&mut self, rule: Adaptive) {
        self.adaptive = Some((rule, Self::adapt));
    }

    /// Whether jobs should read the clock and call the hooks below.
    #[inline(always)]
    pub(super) fn measures_time(&self) -> bool {
        Capability::Latency.is_used() && self.latency.is_some()
            || Capability::Adaptive.is_used() && self.adaptive.is_some()
    }

    #[inline]
    fn histograms(&self) -> Option<&LatencyHistograms> {
        Some(match self.latency?.0 {
            HistogramStorage::Caller(lent) => lent,
            #[cfg(feature = "std")]
            HistogramStorage::Heap => self.own_histograms.get_or_init(Default::default),
        })
    }

    #[inline]
    fn record(
        &self,
        pick: impl FnOnce(&LatencyHistograms) -> &Histogram,
        time: impl FnOnce() -> Duration,
    ) {
        let latency = self.latency.filter(|_| Capability::Latency.is_used());
        if let Some((histograms, (_, record))) = self.histograms().zip(latency) {
            record(pick(histograms), time());
        }
    }

    /// An attempt starts, `queued` after it first asked.
    #[inline]
    pub(super) fn started(&self, queued: impl FnOnce() -> Duration) {
        self.record(|all| &all.queued, queued);
    }

    /// An attempt is about to give up its slot. It has no outcome if it was dropped or cancelled.
    pub(super) fn ended(
        &self,
        pool: &Pool<C>,
        started: Duration,
        weight: u32,
        outcome: Option<Outcome>,
    ) {
        let ended = pool.now();
        self.record(|all| &all.running, || ended.saturating_sub(started));
        if let (Some((rule, adapt)), Some(outcome)) = (&self.adaptive, outcome) {
            let job = Sample {
                outcome,
                started,
                ended,
                weight: weight as usize,
                in_use: 0,
            };
            adapt(self, pool, rule, job);
        }
    }

    /// It fills in the job's `in_use`.
    fn adapt(&self, pool: &Pool<C>, rule: &Adaptive, mut job: Sample) {
        // A job that finds the controller busy does not wait. The rules work on many samples, and
        // do not miss one.
        let change = self.controller.try_with(|controller| {
            let limit = pool.limit();
            (job.in_use, _) = pool.load(limit);
            (limit, rule.next_limit(controller, limit, &job))
        });
        if let Some((old, new)) = change {
            // It fails if somebody else has just set the limit, and then theirs stands.
            pool.replace_limit(old, new, "adaptive");
        }
    }
}

impl<C: PoolClock> Pool<C> {
    #[cfg(feature = "std")]
    pub(crate) fn is_adaptive(&self) -> bool {
        (self.clocked.get()).is_some_and(|clocked| clocked.health.adaptive.is_some())
    }

    /// A wait that began at `since` has ended in a refusal.
    #[inline]
    pub(crate) fn record_refused_wait(&self, since: Option<Duration>) {
        if let Some((clocked, since)) = self.clocked.get().zip(since) {
            let waited = || self.now().saturating_sub(since);
            clocked.health.record(|all| &all.refused, waited);
        }
    }
}

impl<C: Timer> Pool<C> {
    /// How long all jobs so far waited and ran, or `None` if the builder did not ask for that.
    ///
    /// ```
    /// use permit_pool::{LatencyCheckpoint, Pool, clock::AsyncIoClock};
    ///
    /// let pool = Pool::builder(8).clock(AsyncIoClock::new()).latency().build();
    /// let mut checkpoint = LatencyCheckpoint::new();
    /// for jobs in 1..=3 {
    ///     smol::block_on(pool.spawn_limited(async {}))?;
    ///     assert_eq!(pool.latency().unwrap().running.count, jobs);
    ///     assert_eq!(pool.latency_since(&mut checkpoint).unwrap().running.count, 1);
    /// }
    /// # Ok::<(), permit_pool::PoolError>(())
    /// ```
    pub fn latency(&self) -> Option<Latency> {
        Some(self.clocked.get()?.health.histograms()?.total())
    }

    /// The histograms behind [`latency`](Self::latency), with their buckets and sums, for export.
    pub fn latency_histograms(&self) -> Option<&LatencyHistograms> {
        self.clocked.get()?.health.histograms()
    }

    /// Like [`latency`](Self::latency), for the interval since `checkpoint` was last passed in. Each
    /// reader keeps its own, so readers do not disturb each other.
    ///
    /// ```
    /// use permit_pool::{LatencyCheckpoint, Pool, clock::TokioClock};
    ///
    /// let pool = Pool::builder(50).max_queued(100).clock(TokioClock::new()).latency().build();
    ///
    /// // At each report: the figures since the last one. `pool.latency()` has them since the start.
    /// let mut checkpoint = LatencyCheckpoint::new();
    /// let recent = pool.latency_since(&mut checkpoint).unwrap();
    /// println!("queued {:?}, running {:?}", recent.queued.p95, recent.running.p95);
    /// ```
    pub fn latency_since(&self, checkpoint: &mut LatencyCheckpoint) -> Option<Latency> {
        Some(self.clocked.get()?.health.histograms()?.since(checkpoint))
    }
}
