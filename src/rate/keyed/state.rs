//! What is stored for one key. A check's cost is mostly the cache miss on this, so it is kept small.

use core::time::Duration;
use std::boxed::Box;

use super::waiting::KeyLine;
use crate::{
    rate::{Gcra, Ticks},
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
    /// A key has a quota of its own exactly if it is pinned.
    own_gcra: Option<Gcra>,
    line: Option<Arc<KeyLine>>,
    /// The most tokens that it has owed. See [`Gcra::convert_owing`].
    max_debt: u32,
}

impl KeyState {
    /// A key's bucket at its first use.
    pub(super) fn new(gcra: Gcra, now: Duration) -> Self {
        Self {
            full_at: gcra.first_full_at(now),
            rare: None,
        }
    }

    /// `in_force` is what `own` stands for now.
    pub(super) fn with_own_gcra(own: Gcra, in_force: Gcra, now: Duration) -> Self {
        let mut state = Self::new(in_force, now);
        state.rare.get_or_insert_default().own_gcra = Some(own);
        state
    }

    /// If so, it has neither a quota of its own nor a line.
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

    /// Gives the key a quota of its own, or with `None` the common one again. `in_force` says what
    /// either stands for.
    pub(super) fn set_quota(
        &mut self,
        own: Option<Gcra>,
        in_force: impl Fn(Option<Gcra>) -> Gcra,
        now: Duration,
    ) {
        let (full_at, rare) = (self.full_at, self.rare.get_or_insert_default());
        let old_own = core::mem::replace(&mut rare.own_gcra, own);
        let (old, new) = (in_force(old_own), in_force(own));
        // An idle bucket is the same as none, so the result must not depend on the last sweep.
        self.full_at = if old_own.is_none() && old.idle_at(full_at) <= old.ticks(now) {
            Self::new(new, now).full_at
        } else {
            old.carry_spent(full_at, now, new, rare.max_debt)
        };
    }

    /// For a key on the common quota: drops what it no longer needs, and says whether that is all.
    /// It is idle if it has no waiter and was full by `idle_by`.
    pub(super) fn tidy(&mut self, idle_by: Ticks) -> bool {
        let is_full = self.full_at <= idle_by;
        self.rare.take_if(|rare| {
            let is_over = |line: &mut Arc<KeyLine>| {
                Arc::strong_count(line) == 1 && (is_full || !line.line.is_behind())
            };
            rare.line.take_if(is_over);
            rare.line.is_none() && (is_full || rare.max_debt == 0)
        });
        is_full && self.is_plain()
    }
}
