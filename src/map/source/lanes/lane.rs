//! What a map holds for one key and priority.

use core::time::Duration;
use std::collections::VecDeque;

use crate::{
    keyed::{KeyId, WaiterId},
    map::{frontier::Unstarted, source::Next},
    pool::{JobOptions, PoolHandle},
    queue::Priority,
};

pub(super) type LaneId = (KeyId, Priority);

pub(super) struct LaneInput<P: PoolHandle, T, L> {
    pub(super) next: Next<T, L>,
    pub(super) options: JobOptions<P>,
    /// Keeps an input of a `Frontier` under that frontier's bound.
    pub(super) _unstarted: Option<Unstarted>,
}

pub(super) struct Lane<P: PoolHandle, T, L> {
    /// It is the one that the scheduler knows of, as `waiter`.
    pub(super) head: LaneInput<P, T, L>,
    pub(super) waiter: WaiterId,
    /// When it became the head, less the stream's absence until then.
    pub(super) since: Duration,
    /// Retries go first, because they hold room in the window.
    pub(super) retries: VecDeque<LaneInput<P, T, L>>,
    pub(super) inputs: VecDeque<LaneInput<P, T, L>>,
}

impl<P: PoolHandle, T, L> Lane<P, T, L> {
    pub(super) fn push(&mut self, waiting: LaneInput<P, T, L>) {
        match waiting.next.is_input() {
            true => self.inputs.push_back(waiting),
            false => self.retries.push_back(waiting),
        }
    }

    pub(super) fn pop(&mut self) -> Option<LaneInput<P, T, L>> {
        self.retries.pop_front().or_else(|| self.inputs.pop_front())
    }
}
