//! The pool's line: which of the keys' heads is next.
//!
//! The pool's shares choose a priority. Within that, it is self-clocked fair queueing: a head's *turn*
//! begins at the level's virtual time and lasts for what it takes over its key's share. The turn that
//! ends first is served, and moves the virtual time to its end. So an idle key saves nothing up.

use core::cmp::Reverse;
use std::collections::BTreeMap;

use super::WaiterId;
use crate::{
    policy::{Debts, Shares},
    queue::Priority,
};

/// A span of virtual time. A length is under 2^64, so no number of turns can overflow an end.
#[derive(Clone, Copy)]
pub(super) struct Turn {
    pub(super) end: u128,
    length: u64,
}

impl Turn {
    #[inline]
    pub(super) fn start(self) -> u128 {
        self.end - u128::from(self.length)
    }

    /// Undoes `Order::serve`, as far as the job's place goes: no waiting turn ends before this one.
    pub(super) fn unserved(self) -> Self {
        Self {
            end: self.start(),
            ..self
        }
    }
}

/// What the keys compete for, which decides how long a job's turn is.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Scarce {
    /// Its weight.
    Slots,
    /// The nanoseconds in which its cost is regained. This lasts from when a bucket holds a job back
    /// until the meters overflow, so that it does not change with each job.
    Tokens,
}

#[derive(Default)]
struct Level {
    /// By the end of the turn, and then by arrival. The next to be served is last: a node is searched
    /// from its front, and that is where a new turn mostly belongs.
    turns: BTreeMap<Reverse<(u128, u64)>, WaiterId>,
    virtual_time: u128,
    /// No turn ends after this, even one whose job its key is holding back.
    latest_end: u128,
}

impl Level {
    #[inline]
    fn turn(&mut self, start: u128, length: u64) -> Turn {
        let end = start + u128::from(length);
        self.latest_end = self.latest_end.max(end);
        Turn { end, length }
    }
}

pub(super) struct Order {
    levels: [Level; 3],
    len: usize,
    pub(super) shares: Shares,
    debts: Debts,
    scarce: Scarce,
}

impl Default for Order {
    fn default() -> Self {
        Self::new(Shares::STRICT)
    }
}

impl Order {
    pub(super) fn new(shares: Shares) -> Self {
        Self {
            levels: Default::default(),
            len: 0,
            shares,
            debts: Debts::NONE,
            scarce: Scarce::Slots,
        }
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline]
    fn has_turns(&self, priority: Priority) -> bool {
        !self.levels[priority as usize].turns.is_empty()
    }

    #[inline]
    pub(super) fn first(&self) -> Option<WaiterId> {
        let priority = self.debts.next(|priority| self.has_turns(priority))?;
        Some(*self.levels[priority as usize].turns.last_key_value()?.1)
    }

    /// Whether another priority would be served before a newcomer of this one.
    pub(super) fn outranks(&self, priority: Priority) -> bool {
        self.debts
            .next(|other| other == priority || self.has_turns(other))
            != Some(priority)
    }

    #[inline]
    pub(super) fn virtual_time(&self, priority: Priority) -> u128 {
        self.levels[priority as usize].virtual_time
    }

    /// For a job that takes `amount` of whatever is scarce.
    #[inline]
    pub(super) fn turn(
        &mut self,
        priority: Priority,
        start: u128,
        amount: u64,
        share: u16,
    ) -> Turn {
        let length = amount.max(1).saturating_mul(1 << 16) / u64::from(share);
        self.levels[priority as usize].turn(start, length)
    }

    #[inline]
    pub(super) fn insert(&mut self, priority: Priority, turn: Turn, arrival: u64, id: WaiterId) {
        self.levels[priority as usize]
            .turns
            .insert(Reverse((turn.end, arrival)), id);
        self.len += 1;
    }

    #[inline]
    pub(super) fn remove(&mut self, priority: Priority, turn: Turn, arrival: u64) {
        let (turns, key) = (
            &mut self.levels[priority as usize].turns,
            Reverse((turn.end, arrival)),
        );
        match turns.last_entry() {
            Some(next) if *next.key() == key => _ = next.remove(),
            _ => _ = turns.remove(&key),
        }
        self.len -= 1;
    }

    /// Charges for a grant, and returns the turn that a like job of the same key would have next.
    /// That may begin up to `credit` turns in the past, if others have been served out of turn.
    #[inline]
    pub(super) fn serve(
        &mut self,
        priority: Priority,
        turn: Turn,
        weight: u32,
        credit: u32,
    ) -> Turn {
        self.debts.charge(self.shares, priority, weight);
        let level = &mut self.levels[priority as usize];
        level.virtual_time = level.virtual_time.max(turn.end);
        let length = u128::from(turn.length);
        let earliest = level
            .virtual_time
            .saturating_sub(length * u128::from(credit));
        level.turn(earliest.max(turn.end), turn.length)
    }

    /// A grant that is given back costs its priority nothing.
    pub(super) fn refund(&mut self, priority: Priority, weight: u32, waits_on: bool) {
        let is_waiting = waits_on || self.has_turns(priority);
        self.debts.refund(self.shares, priority, weight, is_waiting);
    }

    #[inline]
    pub(super) fn scarce(&self) -> Scarce {
        self.scarce
    }

    /// Turns in the two units cannot be compared, so those that have begun are all served first.
    pub(super) fn set_scarce(&mut self, scarce: Scarce) {
        if core::mem::replace(&mut self.scarce, scarce) != scarce {
            for level in &mut self.levels {
                level.virtual_time = level.latest_end;
            }
        }
    }
}
