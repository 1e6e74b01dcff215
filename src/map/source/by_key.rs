//! The turns of a keyed map that could not start at once, in a lane for each key.
//!
//! The first of each lane has an admitter and a waker of its own, and waits as a lone job of that
//! key would. So the pool's keys decide the order, among maps and lone jobs alike.

use core::{
    mem,
    pin::{Pin, pin},
    task::{Context, Poll, Waker},
    time::Duration,
};
use std::{
    collections::{HashMap, VecDeque},
    vec::Vec,
};

use super::{Next, Turn, admitter::Admitter};
use crate::{
    map::entries::{Entries, heap::HeapEntries},
    pool::{Admission, Applicant, JobGuard, JobOptions, PoolHandle, Suspension},
};

type Waiting<P, T, L> = (Turn<T, L>, JobOptions<P>);

struct Lane<P: PoolHandle, T, L> {
    /// The address of the key's state, which the options here keep alive.
    key: usize,
    /// Its options are its admitter's. A lane without one is free.
    head: Option<Turn<T, L>>,
    /// Retries go first, because they hold room in the window.
    retries: VecDeque<Waiting<P, T, L>>,
    inputs: VecDeque<Waiting<P, T, L>>,
    is_due: bool,
}

pub(super) struct ByKey<P: PoolHandle, T, L> {
    /// An admitter for each lane, by the same index.
    admitters: HeapEntries<Admitter<P>>,
    lanes: Vec<Lane<P, T, L>>,
    lane_of: HashMap<usize, usize>,
    free: Vec<usize>,
    /// Lanes whose heads have yet to ask, or must ask again.
    due: VecDeque<usize>,
    /// Lanes whose heads stand in the pool's queue: one, and any that must yet step out.
    queued: Vec<usize>,
    /// How many heads are in their keys' lines.
    members: usize,
    suspension: Option<Suspension>,
    /// Turns that will never start, last first.
    withdrawn: Vec<Turn<T, L>>,
    /// Here and in `withdrawn`.
    inputs: usize,
}

impl<P: PoolHandle, T, L> Unpin for ByKey<P, T, L> {}

impl<P: PoolHandle, T, L> ByKey<P, T, L> {
    pub(super) fn new() -> Self {
        Self {
            admitters: HeapEntries::new(),
            lanes: Vec::new(),
            lane_of: HashMap::new(),
            free: Vec::new(),
            due: VecDeque::new(),
            queued: Vec::new(),
            members: 0,
            suspension: None,
            withdrawn: Vec::new(),
            inputs: 0,
        }
    }

    #[inline]
    pub(super) fn inputs(&self) -> usize {
        self.inputs
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.lane_of.is_empty() && self.withdrawn.is_empty()
    }

    pub(super) fn has_lanes(&self) -> bool {
        !self.lane_of.is_empty()
    }

    pub(super) fn waits_only_for_keys(&self) -> bool {
        self.has_lanes() && self.queued.is_empty()
    }

    /// Takes in `turn`, whose options are in `guard`, and polls one head. A turn that is decided is
    /// left in the same two.
    pub(super) fn poll(
        &mut self,
        turn: &mut Option<Turn<T, L>>,
        guard: &mut JobGuard<P>,
        epoch: u32,
        absence: Duration,
    ) -> Next {
        let has_newcomer = turn.is_some();
        if has_newcomer {
            let key = match guard.options.key().expect("`key_by` gave it one").get() {
                Ok(key) => key.address(),
                Err(error) => return Next::Decided(Err(error)),
            };
            let is_next = self.due.is_empty() && !self.lane_of.contains_key(&key);
            if is_next && pin!(Admission::new()).try_enter(guard) {
                return Next::Decided(Ok(()));
            }
            self.push(key, turn.take().expect("it is the newcomer"), guard);
        }
        let Some(index) = self.next_lane() else {
            return if has_newcomer {
                Next::Progress
            } else {
                Next::Idle
            };
        };
        let Some(head) = &self.lanes[index].head else {
            return Next::Progress;
        };
        let applicant = Applicant {
            is_represented: true,
            ..Applicant::of(head.role(), Some(epoch))
        };
        let decision = self.with_admitter(index, |mut admitter, waker| {
            let decision =
                admitter
                    .as_mut()
                    .poll(applicant, absence, &mut Context::from_waker(waker));
            if decision.is_ready() {
                guard.take_slot_from(admitter.fields().guard);
            }
            decision
        });
        let Poll::Ready(decision) = decision else {
            return Next::Progress;
        };
        *turn = self.advance(index);
        self.inputs -= usize::from(turn.as_ref().is_some_and(Turn::is_input));
        Next::Decided(decision)
    }

    fn push(&mut self, key: usize, turn: Turn<T, L>, guard: &JobGuard<P>) {
        self.inputs += usize::from(turn.is_input());
        let index = match self.lane_of.get(&key) {
            Some(&index) => index,
            None => self.open_lane(key, &guard.handle),
        };
        let lane = &mut self.lanes[index];
        let waiting = if turn.is_input() {
            &mut lane.inputs
        } else {
            &mut lane.retries
        };
        waiting.push_back((turn, guard.options.clone()));
        if lane.head.is_none() {
            self.advance(index);
        }
    }

    fn open_lane(&mut self, key: usize, handle: &P) -> usize {
        let index = self.free.pop().unwrap_or_else(|| {
            Pin::new(&mut self.admitters).push(Admitter::new(handle.clone(), JobOptions::new()));
            self.lanes.push(Lane {
                key,
                head: None,
                retries: VecDeque::new(),
                inputs: VecDeque::new(),
                is_due: false,
            });
            self.lanes.len() - 1
        });
        self.lanes[index].key = key;
        self.lane_of.insert(key, index);
        index
    }

    /// Gives the lane its next head, or frees it, and returns the old one.
    fn advance(&mut self, index: usize) -> Option<Turn<T, L>> {
        let lane = &mut self.lanes[index];
        let (head, options) = lane
            .retries
            .pop_front()
            .or_else(|| lane.inputs.pop_front())
            .unzip();
        let old = mem::replace(&mut lane.head, head);
        if lane.head.is_none() {
            // A lane that was long once must not keep its memory for every key that uses it after.
            (lane.retries, lane.inputs) = Default::default();
            self.lane_of.remove(&lane.key);
            self.free.push(index);
        } else if !mem::replace(&mut lane.is_due, true) {
            // First, so that it is in the keys' order before any other head takes its turn.
            self.due.push_front(index);
        }
        let admitter = Pin::new(&mut self.admitters).get(index).0;
        admitter.fields().guard.options = options.unwrap_or_else(JobOptions::new);
        old
    }

    fn next_lane(&mut self) -> Option<usize> {
        if let Some(index) = self.due.pop_front() {
            self.lanes[index].is_due = false;
            return Some(index);
        }
        // Heads that the map's own jobs wake need not wait for its next poll.
        let mut admitters = Pin::new(&mut self.admitters);
        admitters.as_mut().begin_poll();
        admitters.next_woken()
    }

    /// Keeps `members` and `queued` right, whatever `change` does to the admitter.
    fn with_admitter<R>(
        &mut self,
        index: usize,
        change: impl FnOnce(Pin<&mut Admitter<P>>, &Waker) -> R,
    ) -> R {
        let (admitter, waker) = Pin::new(&mut self.admitters).get(index);
        self.members -= usize::from(admitter.admission.is_at_key());
        self.queued.retain(|&other| other != index);
        let mut admitter = scopeguard::guard(admitter, |admitter| {
            self.members += usize::from(admitter.admission.is_at_key());
            self.queued
                .extend(admitter.admission.is_queued().then_some(index));
        });
        change(
            admitter.as_mut(),
            waker.expect("an entry on the heap has a waker"),
        )
    }

    /// Moves the inputs, and `with_retries` those too, to `withdrawn`.
    pub(super) fn withdraw(&mut self, with_retries: bool) {
        if self.lane_of.is_empty()
            || !with_retries && (self.inputs == 0 || !self.withdrawn.is_empty())
        {
            return;
        }
        for index in 0..self.lanes.len() {
            let lane = &mut self.lanes[index];
            let retries = lane
                .retries
                .drain(..if with_retries { lane.retries.len() } else { 0 });
            self.withdrawn
                .extend(lane.inputs.drain(..).chain(retries).map(|(turn, _)| turn));
            if lane
                .head
                .as_ref()
                .is_some_and(|head| with_retries || head.is_input())
            {
                self.with_admitter(index, |admitter, _| admitter.reset());
                let head = self.advance(index);
                self.withdrawn.extend(head);
            }
        }
        self.withdrawn.sort_by_key(|turn| match turn {
            Turn::Input(input) => u64::MAX - input.position,
            Turn::Retry(_) => u64::MAX,
        });
    }

    pub(super) fn remove_retry(
        &mut self,
        entry: usize,
        options: &JobOptions<P>,
    ) -> Option<Turn<T, L>> {
        let index = *self.lane_of.get(&options.key()?.get().ok()?.address())?;
        let lane = &mut self.lanes[index];
        if lane.head.as_ref()?.is_retry_of(entry) {
            self.with_admitter(index, |admitter, _| admitter.reset());
            return self.advance(index);
        }
        let at = lane
            .retries
            .iter()
            .position(|(turn, _)| turn.is_retry_of(entry))?;
        Some(lane.retries.remove(at)?.0)
    }

    pub(super) fn pop_withdrawn(&mut self) -> Option<Turn<T, L>> {
        let turn = self.withdrawn.pop()?;
        self.inputs -= usize::from(turn.is_input());
        Some(turn)
    }

    /// If no other job waits for a key, the heads need only leave the pool's queue. Otherwise they
    /// must leave the keys' lines too, which takes time in proportion to their number.
    pub(super) fn step_aside(&mut self, handle: &P) {
        if self.members == 0 || self.suspension.is_some() {
            return;
        }
        while let Some(&index) = self.queued.last() {
            self.with_admitter(index, |admitter, _| {
                admitter.fields().admission.leave_queue()
            });
        }
        self.suspension =
            P::keys_of(handle).and_then(|keys| keys.suspend(handle.pool(), self.members));
        if self.suspension.is_none() {
            self.leave_lines();
        }
    }

    pub(super) fn resume(&mut self, handle: &P) {
        let suspended = self.suspension.take().zip(P::keys_of(handle));
        if suspended.is_some_and(|(suspension, keys)| !keys.resume(handle.pool(), suspension)) {
            self.leave_lines();
        }
    }

    fn leave_lines(&mut self) {
        for index in 0..self.lanes.len() {
            let lane = &mut self.lanes[index];
            if lane.head.is_some() && !mem::replace(&mut lane.is_due, true) {
                self.due.push_back(index);
            }
            self.with_admitter(index, |admitter, _| admitter.step_aside());
        }
    }

    pub(super) fn park(&mut self, waker: &Waker) {
        // With no lane in use nothing polls the heads, so a stale wake-up would never be taken.
        if self.has_lanes() {
            Pin::new(&mut self.admitters).park(waker);
        }
    }
}
