//! The condition of a pool's meters: each job's own cost on each of them.

use super::{mark::Status, tokens::Tokens};
use crate::{
    policy::{JobCosts, MAX_METERS, Meter, MeterName},
    pool::PoolError,
    sync::{AtomicU32, Ordering::Relaxed},
};

/// What a job costs.
#[derive(Clone, Copy)]
pub(crate) struct Costs {
    known: JobCosts,
    /// A meter that the job named, and the pool does not have.
    unknown: Option<UnknownName>,
}

#[cfg(feature = "alloc")]
type UnknownName = MeterName;

/// Without an allocator a job can name no meter, and needs no room for one.
#[cfg(not(feature = "alloc"))]
#[derive(Clone, Copy)]
enum UnknownName {}

impl Costs {
    pub(crate) const DEFAULT: Self = Self {
        known: [1; MAX_METERS + 1],
        unknown: None,
    };

    /// See `JobOptions::by_fields`.
    #[inline(always)]
    pub(crate) fn by_fields(&self) -> Self {
        Self {
            known: core::array::from_fn(|at| self.known[at]),
            unknown: self.unknown,
        }
    }

    #[cfg(feature = "alloc")]
    #[inline]
    pub(crate) fn set(&mut self, meter: Meter, index: Option<usize>, cost: u32) {
        match index {
            Some(index) => self.set_at(index, cost),
            None => _ = self.unknown.get_or_insert_with(|| MeterName::of(meter)),
        }
    }

    /// Every cost is written, so that a copy of them all does not span several stores.
    #[inline]
    pub(crate) fn set_at(&mut self, index: usize, cost: u32) {
        self.known = core::array::from_fn(|at| if at == index { cost } else { self.known[at] });
    }

    #[inline]
    pub(super) fn known(&self) -> Result<&JobCosts, PoolError> {
        let unknown = self.unknown;
        match unknown {
            None => Ok(&self.known),
            #[cfg(feature = "alloc")]
            Some(meter) => Err(PoolError::UnknownMeter { meter }),
        }
    }
}

/// A meter that the pool does not have. To make an error of it takes a lock.
pub(crate) struct Unknown(Meter);

impl From<Unknown> for PoolError {
    fn from(Unknown(meter): Unknown) -> Self {
        let meter = MeterName::of(meter);
        Self::UnknownMeter { meter }
    }
}

pub(crate) struct Metered {
    meter: Meter,
    pub(super) name: MeterName,
    pub(crate) tokens: Tokens,
    /// The `max_cost` that the waiters were last judged by. Only the owner of the lists touches it.
    judged_burst: AtomicU32,
}

#[cfg(feature = "alloc")]
pub(crate) struct Meters(alloc::vec::Vec<Metered>);
#[cfg(not(feature = "alloc"))]
pub(crate) struct Meters([Metered; 0]);

#[cfg(not(feature = "alloc"))]
impl Meters {
    pub(super) const fn new() -> Self {
        Self([])
    }
}

#[cfg(feature = "alloc")]
impl Meters {
    pub(super) const fn new() -> Self {
        Self(alloc::vec::Vec::new())
    }

    /// A meter that is there already gets the new quota.
    pub(crate) fn add(
        &mut self,
        meter: Meter,
        quota: crate::Quota,
    ) -> Result<(), crate::InvalidSetting> {
        self.0.retain(|own| own.meter != meter);
        crate::bounds::try_check("a pool's number of meters", self.0.len() + 1, 0, MAX_METERS)?;
        self.0.reserve_exact(1);
        self.0.push(Metered {
            meter,
            name: MeterName::of(meter),
            tokens: Tokens::new(quota),
            judged_burst: AtomicU32::new(quota.max_cost()),
        });
        Ok(())
    }
}

impl Meters {
    #[inline]
    pub(super) fn all(&self) -> &[Metered] {
        &self.0
    }

    pub(crate) fn by_name(&self) -> impl Iterator<Item = (&'static str, &Tokens)> {
        self.0.iter().map(|own| (own.meter.name(), &own.tokens))
    }

    /// The meter, and its index among a job's costs.
    #[inline]
    pub(crate) fn find(&self, meter: Meter) -> Result<(usize, &Metered), Unknown> {
        let mut meters = self.0.iter().enumerate();
        let found = meters.find(|(_, own)| own.meter == meter);
        found.ok_or(Unknown(meter))
    }

    /// Refuses a cost that is above its meter's `max_cost`.
    #[inline]
    pub(super) fn check_costs(&self, costs: &[u32]) -> Result<(), Status> {
        for ((meter, own), &cost) in (0..).zip(&self.0).zip(costs) {
            let burst = own.tokens.quota().max_cost();
            if cost > burst {
                return Err(Status::TooCostly { meter, burst });
            }
        }
        Ok(())
    }

    /// Whether any burst has changed since the owner of the lists last asked.
    #[inline]
    pub(super) fn take_new_bursts(&self) -> bool {
        !self.0.is_empty() && self.note_bursts()
    }

    #[inline(never)]
    fn note_bursts(&self) -> bool {
        self.0.iter().fold(false, |any, own| {
            let burst = own.tokens.quota().max_cost();
            let is_new = own.judged_burst.load(Relaxed) != burst;
            if is_new {
                own.judged_burst.store(burst, Relaxed);
            }
            any | is_new
        })
    }
}
