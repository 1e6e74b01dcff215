//! Which key is next: self-clocked fair queueing over the heads of the keys' lines.
//!
//! A head whose key has room is tagged with the virtual time plus its weight over its key's share,
//! and the least tag is next. Only that head, the *delegate*, stands in the pool's queue. Its start
//! moves the virtual time to its tag, so a key that was idle comes back with nothing saved up.
//! While any head is ready, the scheduler claims its priority, so the keys keep their turn from one
//! delegate to the next.
//!
//! One mutex guards all this, and is taken before any key's. Wakers are only moved under it.

use core::{mem, task::Waker, time::Duration};
use std::{boxed::Box, collections::BTreeMap, vec::Vec};

use super::{
    Key, Keys,
    key::{KeyState, Reserved},
    line::{Lane, LaneState, Line, Tag},
};
use crate::{
    pool::{Pool, PoolClock},
    queue::Priority,
    sync::{self, Arc, MutexGuard, Ordering::Relaxed},
};

#[derive(Default)]
pub(super) struct Scheduler {
    levels: [Level; 3],
    serial: u64,
    /// How many jobs are in lines of this generation.
    pub(super) members: usize,
    /// Rises when every line is voided at once.
    pub(super) generation: u64,
    /// Whether all the members belong to one stream, which is not being polled.
    pub(super) is_suspended: bool,
    /// The last reading of the clock, for callers that cannot take one.
    now: Duration,
}

/// One priority.
#[derive(Default)]
struct Level {
    ready: BTreeMap<Tag, Arc<Key>>,
    delegate: Option<u64>,
    virtual_time: u128,
    has_claim: bool,
}

/// The scheduler, locked. Dropping it calls the next delegates, unlocks, and then wakes.
pub(super) struct Session<'a, C: PoolClock> {
    // Fields drop in order, so the lock is gone before any foreign code runs.
    pub(super) scheduler: MutexGuard<'a, Scheduler>,
    pub(super) after: AfterUnlock<'a, C>,
    keys: &'a Keys,
}

pub(super) struct AfterUnlock<'a, C: PoolClock> {
    pool: &'a Pool<C>,
    has_dropped_a_claim: bool,
    pub(super) to_wake: Vec<Waker>,
    pub(super) to_drop: Option<Waker>,
    void_line: Option<Box<Line>>,
}

impl<'a, C: PoolClock> Session<'a, C> {
    pub(super) fn open(keys: &'a Keys, pool: &'a Pool<C>, now: Option<Duration>) -> Self {
        let mut scheduler = keys.scheduler.lock();
        scheduler.now = now.unwrap_or(scheduler.now);
        let after = AfterUnlock {
            pool,
            has_dropped_a_claim: false,
            to_wake: Vec::new(),
            to_drop: None,
            void_line: None,
        };
        Self {
            scheduler,
            after,
            keys,
        }
    }

    /// Locks a key, and takes its line away if that is void. A session does so for one key only.
    pub(super) fn lock<'k>(&mut self, key: &'k Key) -> MutexGuard<'k, KeyState> {
        let mut state = key.0.lock();
        let generation = self.scheduler.generation;
        if let Some(line) = state.line.take_if(|line| line.generation != generation) {
            self.after.void_line = Some(line);
        }
        state
    }

    pub(super) fn next_serial(&mut self) -> u64 {
        self.scheduler.serial += 1;
        self.scheduler.serial
    }

    /// Somebody else wants a place, so the stream that holds them all must give them up.
    pub(super) fn evict_suspended(&mut self) {
        if mem::take(&mut self.scheduler.is_suspended) {
            self.scheduler.generation += 1;
            self.scheduler.members = 0;
            for level in &mut self.scheduler.levels {
                level.ready.clear();
            }
        }
    }

    pub(super) fn suspend(&mut self) {
        self.scheduler.is_suspended = true;
        for level in &mut self.scheduler.levels {
            level.delegate = None;
        }
    }

    /// Whether the head of this ready lane may stand in the pool's queue. If so it is the delegate.
    pub(super) fn delegate(&mut self, priority: Priority, lane: &Lane) -> bool {
        let level = &mut self.scheduler.levels[priority as usize];
        if level.delegate.is_none() && level.ready.keys().next() == lane.tag.as_ref() {
            level.delegate = lane.head;
        }
        level.delegate == lane.head
    }

    /// The head of the lane has started. The next one needs a tag of its own.
    pub(super) fn note_start(&mut self, line: &mut Line, priority: Priority, weight: u32) {
        line.debts
            .charge(self.after.pool.rules().shares, priority, weight);
        let (lane, level) = (
            line.lane(priority),
            &mut self.scheduler.levels[priority as usize],
        );
        if let Some(tag) = lane.tag.take() {
            level.virtual_time = level.virtual_time.max(tag.0);
            level.ready.remove(&tag);
        }
        lane.state = LaneState::default();
    }

    /// Works out again which of the key's heads have room, and wakes those that must act on it.
    /// `pool_is_busy` is for a head that has just found the pool so.
    pub(super) fn refresh(&mut self, key: &Arc<Key>, state: &mut KeyState, pool_is_busy: bool) {
        let Some(line) = &state.line else { return };
        let is_busy =
            pool_is_busy || self.has_ready_heads() || self.after.pool.rules().has_waiters();
        let (default, now) = (&self.keys.default, self.scheduler.now);

        let mut states = [LaneState::default(); 3];
        let (mut reserved, mut most_urgent) = (Reserved::default(), None);
        for (priority, weight) in line.heads() {
            // By the shares a less urgent head can be first. If it must now queue for the pool,
            // the pool's own shares decide between the two.
            let passes = is_busy && most_urgent.is_some_and(|ahead| priority > ahead);
            let ahead = if passes {
                Reserved::default()
            } else {
                reserved
            };
            if let Err(denial) = state.check(default, weight, ahead, now) {
                states[priority as usize] = LaneState::Blocked {
                    due: denial.due(now),
                };
                break;
            }
            if !is_busy {
                // Nothing orders free heads, and the job behind this one may be next.
                states[priority as usize] = LaneState::Free;
                break;
            }
            states[priority as usize] = LaneState::Ready;
            reserved.weight += u64::from(weight);
            reserved.tokens += 1;
            most_urgent = most_urgent.max(Some(priority));
        }

        let share = state.settings(default).per_key.share;
        let Some(line) = &mut state.line else { return };
        for priority in Priority::URGENT_FIRST {
            self.move_lane(
                key,
                line.lane(priority),
                priority,
                states[priority as usize],
                share,
            );
        }
        state.line.take_if(|line| line.len() == 0);
    }

    fn move_lane(
        &mut self,
        key: &Arc<Key>,
        lane: &mut Lane,
        priority: Priority,
        new: LaneState,
        share: u16,
    ) {
        let first = lane
            .members
            .first_key_value()
            .map(|(&id, first)| (id, first.weight));
        let head = first.map(|(id, _)| id);
        if (lane.head, lane.state) == (head, new) {
            return;
        }
        let serial = self.next_serial();
        let level = &mut self.scheduler.levels[priority as usize];
        let was_delegate = level
            .delegate
            .take_if(|&mut id| Some(id) == lane.head)
            .is_some();
        match (new, first) {
            (LaneState::Ready, Some((_, weight))) => {
                let length = (u128::from(weight) << 32) / u128::from(share);
                let tag = *lane
                    .tag
                    .get_or_insert((level.virtual_time + length, serial));
                level.ready.insert(tag, key.clone());
            }
            _ => {
                lane.tag.and_then(|tag| level.ready.remove(&tag));
                lane.tag = lane.tag.filter(|_| head.is_some());
            }
        }
        let must_step_out = was_delegate && lane.head == head;
        if must_step_out || new != LaneState::Ready && new != LaneState::default() {
            self.after.to_wake.extend(lane.take_head_waker());
        }
        (lane.head, lane.state) = (head, new);
    }

    fn has_ready_heads(&self) -> bool {
        self.scheduler
            .levels
            .iter()
            .any(|level| !level.ready.is_empty())
    }
}

impl<C: PoolClock> Drop for Session<'_, C> {
    fn drop(&mut self) {
        let is_suspended = self.scheduler.is_suspended;
        let claims = &self.after.pool.rules().claims;
        for priority in Priority::URGENT_FIRST {
            let level = &mut self.scheduler.levels[priority as usize];
            let Some(next) = level.ready.values().next().filter(|_| !is_suspended) else {
                if mem::take(&mut level.has_claim) {
                    claims.remove(priority);
                    self.after.has_dropped_a_claim = true;
                }
                continue;
            };
            level.has_claim = level.has_claim || claims.add(priority);
            if level.delegate.is_none() {
                let mut state = next.0.lock();
                let waker = state
                    .line
                    .as_mut()
                    .and_then(|line| line.lane(priority).take_head_waker());
                self.after.to_wake.extend(waker);
            }
        }
        let has_queue = !is_suspended && self.has_ready_heads();
        if self.keys.has_queue.load(Relaxed) != has_queue {
            self.keys.has_queue.store(has_queue, Relaxed);
        }
    }
}

impl<C: PoolClock> Drop for AfterUnlock<'_, C> {
    fn drop(&mut self) {
        // If one waker panics, the others are still owed their wake-ups.
        let mut wakers = scopeguard::guard(self.to_wake.drain(..), |rest| {
            rest.for_each(|waker| sync::during_unwind(|| waker.wake()));
        });
        if self.has_dropped_a_claim {
            self.pool.queue.submit();
        }
        wakers.by_ref().for_each(Waker::wake);
    }
}
