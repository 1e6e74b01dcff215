//! Which key is next: self-clocked fair queueing over the heads of the keys' lines.
//!
//! A head whose key has room is tagged with the virtual time plus its weight over its key's share,
//! and the least tag is next. Only that head, the *delegate*, stands in the pool's queue. Its start
//! moves the virtual time to its tag, so a key that was idle comes back with nothing saved up.
//! While any head is ready, the scheduler claims its priority, so the keys keep their turn from one
//! delegate to the next.
//!
//! One delegate at a time would have every job woken twice. But if all shares are equal, nothing
//! that comes later can pass a first head of weight one. So while the pool is full, such heads are
//! *dispatched* to its queue without waiting for each other. The next delegate waits for them all
//! to start, or it could take slot after slot while their tasks had yet to be polled. A map's heads
//! are not dispatched, since a stream must leave the queue at each yield. Dispatched heads queue in
//! the order of their polls, so the key of one that starts out of turn gets that turn back.
//!
//! One mutex guards all this, and is taken before any key's. Wakers are only moved under it.

use core::{mem, task::Waker, time::Duration};
use std::{boxed::Box, collections::BTreeMap, vec::Vec};

use super::{
    Key, Keys,
    key::{KeyState, Reserved},
    line::{Lane, LaneState, Line, Tag, Waiting, length},
    lock::StateGuard,
};
use crate::{
    pool::{Pool, PoolClock},
    queue::Priority,
    sync::{self, MutexGuard, Ordering::Relaxed},
};

/// Its number in a line. Serial numbers start after it.
pub(super) const SOLE_WAITER: u64 = 0;

/// A session readies one head for each priority at most, so with this many the order empties.
const DISPATCHES_PER_SESSION: usize = 2;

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
    ready: BTreeMap<Tag, Head>,
    delegate: Option<Tag>,
    dispatched: usize,
    virtual_time: u128,
    has_claim: bool,
}

struct Head {
    key: Key,
    is_plain: bool,
}

impl Level {
    fn is_waiting(&self) -> bool {
        !self.ready.is_empty() || self.dispatched > 0
    }

    /// Forgets the lane's head, and says whether that was to stand in the pool's queue.
    fn withdraw(&mut self, lane: &mut Lane) -> bool {
        match (mem::take(&mut lane.state), lane.tag) {
            (LaneState::Dispatched, _) => {
                self.dispatched -= 1;
                true
            }
            (LaneState::Ready, Some(tag)) => {
                self.ready.remove(&tag);
                self.delegate.take_if(|own| *own == tag).is_some()
            }
            _ => false,
        }
    }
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

    /// Locks a key, takes its line away if that is void, and makes a line of its sole waiter. A
    /// session does so for one key only.
    pub(super) fn lock<'k>(&mut self, key: &'k Key) -> StateGuard<'k> {
        let mut state = key.lock();
        let generation = self.scheduler.generation;
        if let Some(line) = state.line.take_if(|line| line.generation != generation) {
            self.after.void_line = Some(line);
        }
        if let Some((priority, waker)) = state.sole_waiter.take() {
            state.line = Some(self.line_of_one(priority, waker));
        }
        state
    }

    fn line_of_one(&mut self, priority: Priority, waker: Waker) -> Box<Line> {
        self.evict_suspended();
        self.scheduler.members += 1;
        let serial = self.next_serial();
        let mut line = Box::new(Line::new(self.scheduler.generation));
        let (lane, level) = (
            line.lane(priority),
            &mut self.scheduler.levels[priority as usize],
        );
        let record = Waiting {
            weight: 1,
            is_plain: true,
            waker: Some(waker),
        };
        lane.members.insert(SOLE_WAITER, record);
        let length = length(1, self.keys.default.per_key.share);
        lane.tag_head((level.virtual_time, serial), length);
        (lane.head, lane.state) = (Some(SOLE_WAITER), LaneState::Dispatched);
        level.dispatched += 1;
        line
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
        let is_next = level.dispatched == 0 && level.ready.keys().next() == lane.tag.as_ref();
        if level.delegate.is_none() && is_next {
            level.delegate = lane.tag;
        }
        level.delegate == lane.tag
    }

    /// The head of the lane has started. The next one needs a tag of its own.
    pub(super) fn note_start(&mut self, line: &mut Line, priority: Priority, weight: u32) {
        line.debts
            .charge(self.after.pool.rules().shares, priority, weight);
        let (lane, level) = (
            line.lane(priority),
            &mut self.scheduler.levels[priority as usize],
        );
        let was_dispatched = lane.state == LaneState::Dispatched;
        level.withdraw(lane);
        if let Some(tag) = lane.tag.take() {
            level.virtual_time = level.virtual_time.max(tag.0);
            lane.was_passed = was_dispatched && tag.0 < level.virtual_time;
        }
    }

    /// Works out again which of the key's heads have room, and wakes those that must act on it.
    /// `pool_is_busy` is for a head that has just found the pool so.
    pub(super) fn refresh(&mut self, key: &Key, state: &mut KeyState, pool_is_busy: bool) {
        let Some(line) = &state.line else { return };
        let (rules, levels) = (self.after.pool.rules(), &self.scheduler.levels);
        let has_claim = |priority| levels[priority as usize].has_claim;
        let is_busy = pool_is_busy
            || levels.iter().any(Level::is_waiting)
            || rules.has_waiters()
            || rules.claims.are_held_by_others(has_claim);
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
        key: &Key,
        lane: &mut Lane,
        priority: Priority,
        new: LaneState,
        share: u16,
    ) {
        let first = lane.members.first_key_value();
        let head = first.map(|(&id, _)| id);
        let first = first.map(|(_, first)| (length(first.weight, share), first.is_plain));
        let is_same = lane.head == head;
        let was_passed = mem::take(&mut lane.was_passed);
        let is_stale = first.is_some_and(|(length, _)| lane.has_stale_tag(length));
        let stays_dispatched = (lane.state, new) == (LaneState::Dispatched, LaneState::Ready);
        if is_same && !is_stale && (lane.state == new || stays_dispatched) {
            return;
        }
        let serial = self.next_serial();
        let level = &mut self.scheduler.levels[priority as usize];
        let must_step_out = level.withdraw(lane) && is_same;
        match (new, first) {
            (LaneState::Ready, Some((head_length, is_plain))) => {
                let credit = if was_passed { length(1, share) } else { 0 };
                let start = level.virtual_time.saturating_sub(credit.into());
                let tag = lane.tag_head((start, serial), head_length);
                let key = key.clone();
                level.ready.insert(tag, Head { key, is_plain });
            }
            (_, None) => lane.tag = None,
            _ => {}
        }
        if must_step_out || new != LaneState::Ready && new != LaneState::default() {
            self.after.to_wake.extend(lane.take_head_waker());
        }
        (lane.head, lane.state) = (head, new);
    }

    /// Wakes those of the ready heads that are to stand in the pool's queue next.
    fn call_heads(&mut self, priority: Priority) {
        let level = &mut self.scheduler.levels[priority as usize];
        let may_dispatch = self.keys.have_equal_shares() && self.after.pool.queue.credit() <= 0;
        for _ in 0..DISPATCHES_PER_SESSION {
            let Some(first) = level.ready.first_entry() else {
                return;
            };
            let is_dispatched = may_dispatch && first.get().is_plain;
            if !is_dispatched && (level.delegate.is_some() || level.dispatched > 0) {
                return;
            }
            let mut state = first.get().key.lock();
            let line = state.line.as_mut().expect("a ready head is in a line");
            let lane = line.lane(priority);
            if level.delegate.take_if(|own| own == first.key()).is_none() {
                self.after.to_wake.extend(lane.take_head_waker());
            }
            if !is_dispatched {
                return;
            }
            lane.state = LaneState::Dispatched;
            level.dispatched += 1;
            drop(state);
            first.remove();
        }
    }
}

impl<C: PoolClock> Drop for Session<'_, C> {
    fn drop(&mut self) {
        let (is_suspended, mut has_queue) = (self.scheduler.is_suspended, false);
        let claims = &self.after.pool.rules().claims;
        for priority in Priority::URGENT_FIRST {
            let level = &mut self.scheduler.levels[priority as usize];
            if level.is_waiting() && !is_suspended {
                level.has_claim = level.has_claim || claims.add(priority);
                self.call_heads(priority);
                has_queue |= !self.scheduler.levels[priority as usize].ready.is_empty();
            } else if mem::take(&mut level.has_claim) {
                claims.remove(priority);
                self.after.has_dropped_a_claim = true;
            }
        }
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
