//! A job's weight, priority, timeouts, costs and keys, as its guard stores them.

use core::{fmt, time::Duration};

use crate::{
    policy::RATE,
    pool::{
        PoolHandle,
        admit::{keys::JobKeys, meters::Costs},
        clocked::IfTimed,
        handle::IfKeyed,
    },
    queue::Priority,
};

/// A job's options that are plain values.
pub struct JobOptions<P: PoolHandle> {
    pub(super) timeouts: IfTimed<P::Clock, Timeouts>,
    pub(crate) costs: IfTimed<P::Clock, Costs>,
    pub(in crate::pool) keys: IfKeyed<P, JobKeys>,
    /// Never 0.
    pub(crate) weight: u32,
    pub(crate) priority: Priority,
}

/// Packed, or a small chip would pad each job's options to a multiple of 8 bytes.
#[derive(Clone, Copy)]
#[repr(Rust, packed(4))]
pub(super) struct Timeouts {
    pub(super) queue: Timeout,
    pub(super) run: Timeout,
}

/// In nanoseconds, which halves its size. More than 584 years is never.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Timeout(u64);

impl Timeout {
    const NEVER: Self = Self(u64::MAX);

    #[inline]
    pub(super) fn of(timeout: Duration) -> Self {
        u64::try_from(timeout.as_nanos()).map_or(Self::NEVER, Self)
    }

    #[cfg_attr(not(target_os = "none"), inline)]
    fn get(self) -> Duration {
        match self {
            Self::NEVER => Duration::MAX,
            Self(nanos) => Duration::from_nanos(nanos),
        }
    }
}

impl<P: PoolHandle> JobOptions<P> {
    #[inline]
    pub(crate) fn new() -> Self {
        let never = || Timeouts {
            queue: Timeout::NEVER,
            run: Timeout::NEVER,
        };
        Self {
            weight: 1,
            priority: Priority::Normal,
            timeouts: IfTimed::<P::Clock, _>::new(never),
            costs: IfTimed::<P::Clock, _>::new(|| Costs::DEFAULT),
            keys: IfKeyed::<P, _>::new(JobKeys::default),
        }
    }

    /// A move, one field at a time. A plain one copies in wide pieces that span several recent
    /// stores, and each of those stalls the processor for longer than an atomic write takes.
    #[inline(always)]
    pub(crate) fn by_fields(mut self) -> Self {
        Self {
            timeouts: self.timeouts.map_ref(|own| Timeouts {
                queue: own.queue,
                run: own.run,
            }),
            costs: self.costs.map_ref(Costs::by_fields),
            keys: IfKeyed::<P, _>::new(|| {
                self.keys.get_mut().map(core::mem::take).unwrap_or_default()
            }),
            weight: self.weight,
            priority: self.priority,
        }
    }

    #[inline]
    pub(crate) fn set_weight(&mut self, weight: u32) {
        self.weight = weight.max(1);
    }

    #[cfg(feature = "alloc")]
    #[inline]
    pub(crate) fn set_cost(&mut self, handle: &P, meter: crate::Meter, cost: u32) {
        let index = handle.pool().index_of(meter);
        match (self.costs.get_mut(), self.keys.get_mut()) {
            (_, Some(keys)) if index.is_none() => keys.set_cost(meter, cost),
            (Some(costs), _) => costs.set(meter, index, cost),
            (None, _) => {}
        }
    }

    #[inline]
    pub(crate) fn set_rate_cost(&mut self, handle: &P, cost: u32) {
        if let (Some(costs), Some(conditions)) = (self.costs.get_mut(), handle.pool().conditions())
        {
            costs.set_at(RATE, cost);
            conditions.offers.note_rate_cost();
        }
    }

    #[inline]
    pub(crate) fn clear_keys(&mut self) {
        self.keys = IfKeyed::<P, _>::new(JobKeys::default);
    }

    #[inline]
    pub(crate) fn queue_timeout(&self) -> Duration {
        self.timeouts.get().map_or(Duration::MAX, |t| t.queue.get())
    }

    pub(crate) fn shorten_queue_timeout(&mut self, at_most: Duration) {
        if let Some(timeouts) = self.timeouts.get_mut() {
            timeouts.queue = Timeout::of(timeouts.queue.get().min(at_most));
        }
    }

    #[inline]
    pub(crate) fn timeout(&self) -> Duration {
        self.timeouts.get().map_or(Duration::MAX, |t| t.run.get())
    }
}

impl<P: PoolHandle> Clone for JobOptions<P> {
    #[inline]
    fn clone(&self) -> Self {
        Self {
            timeouts: self.timeouts.clone(),
            costs: self.costs.clone(),
            keys: self.keys.clone(),
            ..*self
        }
    }
}

impl<P: PoolHandle> fmt::Debug for JobOptions<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("JobOptions").finish_non_exhaustive()
    }
}
