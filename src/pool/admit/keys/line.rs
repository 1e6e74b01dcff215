//! The jobs that wait for one key: first in, first out within each priority.

use core::{task::Waker, time::Duration};
use std::collections::BTreeMap;

use crate::{policy::Debts, queue::Priority};

/// When a key's next job would finish on the scheduler's virtual clock, and a serial number that
/// breaks ties.
pub(super) type Tag = (u128, u64);

pub(super) struct Line {
    /// The scheduler's, when the line was made. A line from an older one is void.
    pub(super) generation: u64,
    /// Which priority gets the key's room, by the pool's shares.
    pub(super) debts: Debts,
    lanes: [Lane; 3],
}

/// One priority of a line. Only its head is ever asked to act.
#[derive(Default)]
pub(super) struct Lane {
    /// By serial number.
    pub(super) members: BTreeMap<u64, Waiting>,
    pub(super) state: LaneState,
    /// The head that `state` was worked out for.
    pub(super) head: Option<u64>,
    /// It is kept from when the head first has room until it starts, so that a head whose key
    /// fills up meanwhile does not lose its turn.
    pub(super) tag: Option<Tag>,
    /// The part of `tag` that is the head's weight over its key's share. Either may change.
    length: u64,
    /// Whether the head that has just started was passed by a later one, as dispatched heads can be:
    /// they queue as they are polled. The next head then makes the turn up.
    pub(super) was_passed: bool,
}

pub(super) struct Waiting {
    pub(super) weight: u32,
    /// Whether it is a lone job of weight one.
    pub(super) is_plain: bool,
    /// `None` once it has been woken.
    pub(super) waker: Option<Waker>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum LaneState {
    /// The key has no room for the head before `due`, or with `Duration::MAX` until something changes.
    Blocked { due: Duration },
    /// The key has room, and nobody is waiting for the pool, so there is no order to keep.
    Free,
    /// The key has room, and the head is in the scheduler's order under its lane's tag.
    Ready,
    /// The head has been taken out of that order, to stand in the pool's queue beside others.
    Dispatched,
}

impl Default for LaneState {
    fn default() -> Self {
        Self::Blocked { due: Duration::MAX }
    }
}

impl Line {
    pub(super) fn new(generation: u64) -> Self {
        Self {
            generation,
            debts: Debts::NONE,
            lanes: Default::default(),
        }
    }

    pub(super) fn lane(&mut self, priority: Priority) -> &mut Lane {
        &mut self.lanes[priority as usize]
    }

    pub(super) fn len(&self) -> usize {
        self.lanes.iter().map(|lane| lane.members.len()).sum()
    }

    /// Each priority that has a head, with that head's weight, in the order of the key's turns.
    pub(super) fn heads(&self) -> impl Iterator<Item = (Priority, u32)> {
        let mut weights = self
            .lanes
            .each_ref()
            .map(|lane| Some(lane.members.first_key_value()?.1.weight));
        core::iter::from_fn(move || {
            let next = self
                .debts
                .next(|priority| weights[priority as usize].is_some())?;
            Some((next, weights[next as usize].take()?))
        })
    }

    pub(super) fn take_wakers(&mut self) -> impl Iterator<Item = Waker> {
        let members = self
            .lanes
            .iter_mut()
            .flat_map(|lane| lane.members.values_mut());
        members.filter_map(|member| member.waker.take())
    }
}

/// How much virtual time a job takes.
pub(super) fn length(weight: u32, share: u16) -> u64 {
    (u64::from(weight) << 32) / u64::from(share)
}

impl Lane {
    /// Tags the head from `start` on, or from where the lane's present tag began.
    pub(super) fn tag_head(&mut self, start: Tag, length: u64) -> Tag {
        let kept = |(end, serial)| (end - u128::from(self.length), serial);
        let (start, serial) = self.tag.map_or(start, kept);
        self.length = length;
        *self.tag.insert((start + u128::from(length), serial))
    }

    /// Whether the head stands in the scheduler's order under another `length` than this.
    pub(super) fn has_stale_tag(&self, length: u64) -> bool {
        self.state == LaneState::Ready && self.length != length
    }

    pub(super) fn take_head_waker(&mut self) -> Option<Waker> {
        self.members.first_entry()?.into_mut().waker.take()
    }
}
