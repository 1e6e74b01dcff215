//! What is stored for one key. A check's cost is mostly the cache miss on this, so it is kept small.

use core::{iter, mem, time::Duration};
use std::{boxed::Box, vec::Vec};

use super::waiting::KeyLine;
use crate::{
    rate::{Gcra, Spent, Ticks, convert::Excess},
    sync::Arc,
};

/// Packed, or the alignment of `Ticks` would pad an entry with a one-word key from 32 bytes to 48.
#[repr(Rust, packed(8))]
pub(super) struct KeyState {
    pub(super) full_at: Ticks,
    rare: Option<Box<RareState>>,
}

/// What few keys have.
#[derive(Default)]
struct RareState {
    /// A key has a first quota of its own exactly if it is pinned.
    own_gcra: Option<Gcra>,
    line: Option<Arc<KeyLine>>,
    /// The most tokens that it has owed. See [`Gcra::convert_owing`].
    max_debt: u32,
    excess: Excess,
    /// Its buckets of the limiter's further quotas, in their order. They have no lines or others.
    others: Vec<KeyState>,
}

impl KeyState {
    /// A key's bucket at its first use.
    pub(super) fn new(gcra: Gcra, now: Duration) -> Self {
        Self {
            full_at: gcra.first_full_at(now),
            rare: None,
        }
    }

    pub(super) fn add_bucket(&mut self, gcra: Gcra, now: Duration) {
        let others = &mut self.rare.get_or_insert_default().others;
        others.reserve_exact(1);
        others.push(Self::new(gcra, now));
    }

    /// Its bucket of each quota. It is the first itself.
    #[inline]
    pub(super) fn buckets(&self) -> impl Iterator<Item = &Self> {
        iter::once(self).chain(self.others())
    }

    #[inline]
    pub(super) fn others(&self) -> &[Self] {
        self.rare.as_ref().map_or(&[], |rare| &rare.others)
    }

    /// Gives `change` each of [`buckets`](Self::buckets), with its index.
    #[inline]
    pub(super) fn change_buckets(&mut self, mut change: impl FnMut(usize, &mut Self)) {
        change(0, self);
        if let Some(rare) = &mut self.rare {
            (1..)
                .zip(&mut rare.others)
                .for_each(|(index, other)| change(index, other));
        }
    }

    /// If so, it has one bucket, and neither a quota of its own nor a line.
    #[inline]
    pub(super) fn is_plain(&self) -> bool {
        self.rare.is_none()
    }

    #[inline]
    pub(super) fn own_gcra(&self) -> Option<Gcra> {
        self.rare.as_ref()?.own_gcra
    }

    #[inline]
    pub(super) fn line(&self) -> Option<&Arc<KeyLine>> {
        self.rare.as_ref()?.line.as_ref()
    }

    /// The key's line, which is made if there is none.
    pub(super) fn open_line(&mut self) -> Arc<KeyLine> {
        let line = &mut self.rare.get_or_insert_default().line;
        line.get_or_insert_with(|| Arc::new(KeyLine::new())).clone()
    }

    /// Stores the result of a take or a charge, either of which may leave a debt.
    pub(super) fn spend(&mut self, gcra: Gcra, now: Duration, full_at: Ticks) {
        self.full_at = full_at;
        let debt = gcra.debt(self.full_at, now);
        if debt != 0 {
            let max_debt = &mut self.rare.get_or_insert_default().max_debt;
            *max_debt = debt.max(*max_debt);
        }
    }

    pub(super) fn set_own_gcra(&mut self, own: Option<Gcra>) {
        if own.is_some() || self.rare.is_some() {
            self.rare.get_or_insert_default().own_gcra = own;
        }
    }

    /// Moves what this bucket has spent from one quota to another.
    pub(super) fn carry(&mut self, old: Gcra, new: Gcra, now: Duration) {
        let max_debt = self.rare.as_ref().map_or(0, |rare| rare.max_debt);
        let is_idle = old.until_idle(self.full_at, now).is_none();
        let mut excess = self.take_excess();
        // An idle bucket is the same as none, so the result must not depend on the last sweep.
        if self.own_gcra().is_none() && is_idle {
            return self.reset(new, now);
        }
        let window = old.carry_window(self.full_at, now, new, max_debt, &mut excess);
        self.full_at = window.unwrap_or_else(|| old.carry_spent(self.full_at, now, new, max_debt));
        self.set_excess(excess);
    }

    pub(super) fn save(&self, gcra: Gcra, now: Duration) -> Spent {
        let excess = self.rare.as_ref().map_or(Excess::NONE, |rare| rare.excess);
        gcra.spent_with(self.full_at, now, excess)
    }

    pub(super) fn set_excess(&mut self, excess: Excess) {
        if excess.tokens != 0 || self.rare.is_some() {
            self.rare.get_or_insert_default().excess = excess;
        }
    }

    /// Forgets what this bucket has spent.
    pub(super) fn reset(&mut self, gcra: Gcra, now: Duration) {
        self.full_at = gcra.first_full_at(now);
        self.take_excess();
    }

    fn take_excess(&mut self) -> Excess {
        self.rare
            .as_mut()
            .map_or(Excess::NONE, |rare| mem::take(&mut rare.excess))
    }

    /// For a key on the common quotas: drops what it no longer needs, and says whether that is all.
    /// It is idle if it has no waiter and `is_full`.
    pub(super) fn tidy(&mut self, is_full: bool) -> bool {
        self.rare.take_if(|rare| {
            let is_over = |line: &mut Arc<KeyLine>| {
                Arc::strong_count(line) == 1 && (is_full || !line.line.is_behind())
            };
            rare.line.take_if(is_over);
            rare.line.is_none()
                && rare.others.is_empty()
                && (is_full || rare.max_debt == 0 && rare.excess.tokens == 0)
        });
        is_full && self.line().is_none()
    }
}
