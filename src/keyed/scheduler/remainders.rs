//! What a key had spent, and its new settings have no room for.
//!
//! A smaller plan carries spending over only down to an empty bucket, and one without the meter not at
//! all. The rest refills under its old quota, and counts again if the key gets room for it. Otherwise a
//! downgrade and an upgrade would forgive a day's spending.

use core::time::Duration;
use std::vec::Vec;

use super::{KeyId, Scheduler};
use crate::{
    policy::Meter,
    rate::{Gcra, Ticks},
};

/// A remainder that would refill within this is not worth keeping.
const TRIFLE: Duration = Duration::from_secs(1);

/// A bucket apart from its limit.
#[derive(Clone, Copy)]
pub(super) struct Spending {
    /// `None` is the rate.
    pub(super) meter: Option<Meter>,
    pub(super) gcra: Gcra,
    pub(super) full_at: Ticks,
}

impl Spending {
    /// In whole tokens, rounded up.
    fn tokens(&self, now: Duration) -> u32 {
        let lack = self.gcra.burst - self.gcra.available(self.full_at, now, 0);
        lack.saturating_add(self.gcra.debt(self.full_at, now))
    }

    pub(super) fn idle_in(&self, now: Duration) -> Duration {
        let ticks = self.gcra.until_idle(self.full_at, now);
        ticks.map_or(Duration::ZERO, |ticks| self.gcra.duration(ticks))
    }

    fn less(self, tokens: u32, now: Duration) -> Self {
        let full_at = self.gcra.refund(self.full_at, now, tokens);
        Self { full_at, ..self }
    }

    /// Takes as much of `remainder` as it has room for, and returns the rest.
    fn take_from(&mut self, remainder: Self, now: Duration) -> Self {
        let before = self.tokens(now);
        self.full_at = match before {
            // This keeps a window's reset.
            0 => (remainder.gcra).carry_spent(remainder.full_at, now, self.gcra, u32::MAX),
            _ => {
                let room = self.gcra.available(self.full_at, now, 0);
                (self.gcra).charge(self.full_at, now, remainder.tokens(now).min(room))
            }
        };
        remainder.less(self.tokens(now) - before, now)
    }
}

impl Scheduler {
    /// For a key whose buckets were `old` until its settings changed at `now`.
    pub(super) fn carry_remainders(&mut self, id: KeyId, mut old: Vec<Spending>, now: Duration) {
        let limit = &mut self.keys[id].limit;
        let mut new = limit.spending();
        for old in &mut old {
            let carried = new.iter().find(|new| new.meter == old.meter);
            *old = old.less(carried.map_or(0, |new| new.tokens(now)), now);
        }
        let mut remainders = self.remainders.remove(&id).unwrap_or_default();
        for remainder in &mut remainders {
            if let Some(new) = new.iter_mut().find(|new| new.meter == remainder.meter) {
                *remainder = new.take_from(*remainder, now);
            }
        }
        limit.set_spending(&new);
        // Before its first start, a bucket lacks only what it started without or what was restored.
        remainders.extend(old.into_iter().filter(|_| limit.has_started()));
        remainders.retain(|own| own.tokens(now) > 0 && own.idle_in(now) > TRIFLE);
        if !remainders.is_empty() {
            self.remainders.insert(id, remainders);
        }
    }

    /// From when on the key's remainders no longer matter.
    pub(super) fn remainders_until(&self, id: KeyId) -> Duration {
        let remainders = self.remainders.get(&id).into_iter().flatten();
        let ends = remainders.map(|own| self.now.saturating_add(own.idle_in(self.now)));
        ends.filter(|&end| end > self.now).max().unwrap_or_default()
    }

    /// Each bucket as if the key still had the quota of its oldest remainder.
    pub(super) fn whole_spending(&self, id: KeyId) -> Vec<Spending> {
        let mut whole = self.keys[id].limit.spending();
        for &remainder in self.remainders.get(&id).into_iter().flatten().rev() {
            let Some(own) = whole.iter_mut().find(|own| own.meter == remainder.meter) else {
                whole.push(remainder);
                continue;
            };
            let full_at =
                (remainder.gcra).charge(remainder.full_at, self.now, own.tokens(self.now));
            if remainder.tokens(self.now) > 0 {
                *own = Spending {
                    full_at,
                    ..remainder
                };
            }
        }
        whole
    }
}
