//! A map's inputs and retries that wait in the scheduler of a pool with keys, in a *lane* for each key
//! and priority.
//!
//! The map is one task there. The head of each lane waits as a lone job of that key would, so the
//! scheduler decides the order among maps and lone jobs alike.
//!
//! The map pulls only while no head lacks just the pool's room, and once more for each lane that a
//! start has emptied. So it looks past busy keys and no further, and a key whose inputs come one
//! after another keeps its share. While tokens are scarce it pulls until it has a head for each free slot.

mod heads;
mod lane;

use core::{
    mem,
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};
use std::{
    collections::{BTreeMap, BTreeSet},
    vec::Vec,
};

use super::{Input, Next, Situation, SourceProgress};
use crate::{
    keyed::{PoolLimit, Scheduler, Sleep},
    map::frontier::Unstarted,
    pool::{JobAlarm, JobGuard, JobOptions, PoolError, PoolHandle},
};
use heads::Heads;
use lane::{LaneId, LaneInput};

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Polled,
    Parked,
    Yielded,
}

pub(super) struct Lanes<P: PoolHandle, T, L> {
    handle: P,
    heads: Heads<P, T, L>,
    phase: Phase,
    /// As of the last call of the scheduler.
    wants_input: bool,
    /// Whether a timeout, a time limit or the pool's latency counts from when a job becomes a head.
    is_timed: bool,
    /// How many jobs the map had when it last yielded to the executor.
    jobs_at_yield: usize,
    /// An input whose key is new to a table that is at its cap.
    keyless: Option<Input<T, L>>,
    /// The position of the last such input, and since when it has waited for room.
    keyless_since: (u64, Duration),
    /// Those that will never start, last first.
    withdrawn: Vec<Next<T, L>>,
    /// In the lanes, in `keyless` and in `withdrawn`.
    inputs: usize,
}

impl<P: PoolHandle, T, L> Unpin for Lanes<P, T, L> {}

impl<P: PoolHandle, T, L> Lanes<P, T, L> {
    /// `guard` has the map's options.
    pub(super) fn new(guard: &JobGuard<P>, situation: Situation) -> Self {
        let queue_timeout = guard.options.queue_timeout();
        Self {
            handle: guard.handle.clone(),
            heads: Heads {
                task: None,
                lanes: BTreeMap::new(),
                by_age: BTreeSet::new(),
                queue_timeout,
                situation,
            },
            phase: Phase::Polled,
            wants_input: true,
            is_timed: situation.has_retries || queue_timeout != Duration::MAX,
            jobs_at_yield: 0,
            keyless: None,
            keyless_since: (u64::MAX, Duration::ZERO),
            withdrawn: Vec::new(),
            inputs: 0,
        }
    }

    #[inline]
    pub(super) fn inputs(&self) -> usize {
        self.inputs
    }

    /// Whether it holds nothing, not even a claim.
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.heads.task.is_none() && self.keyless.is_none() && self.withdrawn.is_empty()
    }

    #[inline]
    pub(super) fn has_lanes(&self) -> bool {
        !self.heads.lanes.is_empty()
    }

    #[inline]
    pub(super) fn wants_input(&self) -> bool {
        self.wants_input
    }

    /// The caller looks for its key again, and pushes it as if it were new.
    #[inline]
    pub(super) fn take_keyless(&mut self) -> Option<Input<T, L>> {
        let input = self.keyless.take()?;
        self.inputs -= 1;
        Some(input)
    }

    /// Takes in `next`, whose options are in `guard`. One that is decided is left in the same two.
    pub(super) fn poll(
        &mut self,
        next: &mut Option<Next<T, L>>,
        guard: &mut JobGuard<P>,
        situation: Situation,
    ) -> SourceProgress {
        self.heads.situation = situation;
        let key = match self.lane_of(next, guard) {
            Ok(key) => key,
            Err(error) => return SourceProgress::Decided(Err(error)),
        };
        let (heads, has_newcomer, wanted_input) =
            (&mut self.heads, key.is_some(), self.wants_input);
        let (decided, started, _wakers) = self.handle.pool().schedule_start(|scheduler, pool| {
            // Not sooner, or a clock that panics would lose it.
            if let Some((key, next)) = key.zip(next.take()) {
                self.inputs += usize::from(next.is_input());
                let _unstarted = next.is_input().then(Unstarted::of_last_pull).flatten();
                heads.push(
                    key,
                    LaneInput {
                        next,
                        options: guard.options.clone(),
                        _unstarted,
                    },
                    scheduler,
                    pool,
                );
                heads.settle_claim(scheduler);
            }
            let mut decision = heads.poll(scheduler, pool);
            if decision.is_none() && !has_newcomer && wanted_input {
                // The map has had its chance to use its claim.
                heads.drop_claim(scheduler);
                decision = heads.poll(scheduler, pool);
            }
            let decided = decision.map(|(request, result)| {
                let key = (request.key, request.priority);
                let result = result.map(|()| scheduler.route_of(&request));
                let (head, since) = heads.advance(key, scheduler, pool);
                if heads.lanes.contains_key(&key) {
                    heads.settle_claim(scheduler);
                }
                (head, since.saturating_add(situation.absence), result)
            });
            self.wants_input = heads.wants_input(scheduler, pool);
            decided
        });
        let Some((head, since, result)) = decided else {
            let may_do_more = has_newcomer || self.wants_input && !wanted_input;
            return if may_do_more {
                SourceProgress::Some
            } else {
                SourceProgress::None
            };
        };
        self.inputs -= usize::from(head.next.is_input());
        (*next, guard.options) = (Some(head.next), head.options);
        match result {
            Ok(route) => {
                guard.note_start(started, route);
                guard.record_wait(|| Some(since));
            }
            Err(_) => self.handle.pool().record_refused_wait(Some(since)),
        }
        SourceProgress::Decided(result.map(drop))
    }

    /// The lane of `next`, if there is a `next` and it is not moved to `keyless`.
    fn lane_of(
        &mut self,
        next: &mut Option<Next<T, L>>,
        guard: &JobGuard<P>,
    ) -> Result<Option<LaneId>, PoolError> {
        let Some(role) = next.as_ref().map(Next::role) else {
            return Ok(None);
        };
        match (guard.options.request(role, 0), &*next) {
            (Ok(request), _) => Ok(Some((request.key, request.priority))),
            (Err(PoolError::TooManyKeys { .. }), Some(Next::Input(input)))
                if self.waits_for_a_key(input.position) =>
            {
                if let Some(Next::Input(input)) = next.take() {
                    (self.keyless, self.inputs) = (Some(input), self.inputs + 1);
                }
                Ok(None)
            }
            (Err(error), _) => Err(error),
        }
    }

    /// Whether room for a new key will come in time, by the map's own jobs ending or by a key going idle.
    #[cold]
    fn waits_for_a_key(&mut self, position: u64) -> bool {
        let heads = &self.heads;
        self.handle.pool().read_scheduler(|scheduler, _| {
            if self.keyless_since.0 != position {
                self.keyless_since = (position, heads.now(scheduler));
            }
            let has_work = heads.situation.jobs > 0 || !heads.lanes.is_empty();
            scheduler.now() < heads.deadline(self.keyless_since.1)
                && (has_work || scheduler.next_vacancy().is_some())
        })
    }

    /// Moves the inputs, and `with_retries` those too, to `withdrawn`.
    pub(super) fn withdraw(&mut self, with_retries: bool) {
        let has_waiting_inputs = self.inputs > 0 && self.withdrawn.is_empty();
        if !(has_waiting_inputs || with_retries && self.heads.task.is_some()) {
            return;
        }
        let (heads, withdrawn) = (&mut self.heads, &mut self.withdrawn);
        withdrawn.extend(self.keyless.take().map(Next::Input));
        let withdraw = |scheduler: &mut Scheduler, pool: &dyn PoolLimit| {
            for key in Vec::from_iter(heads.lanes.keys().copied()) {
                let lane = heads.lanes.get_mut(&key).expect("the key has a lane");
                let retries = lane
                    .retries
                    .drain(..if with_retries { lane.retries.len() } else { 0 });
                withdrawn.extend(
                    lane.inputs
                        .drain(..)
                        .chain(retries)
                        .map(|waiting| waiting.next),
                );
                if with_retries || lane.head.next.is_input() {
                    withdrawn.push(heads.remove(key, scheduler, pool));
                }
            }
            if with_retries {
                heads.drop_claim(scheduler);
            }
            withdrawn.sort_by_key(|next| match next {
                Next::Input(input) => u64::MAX - input.position,
                Next::Retry(_) => u64::MAX,
            });
            self.wants_input = true;
        };
        match with_retries {
            true => self.handle.pool().give_back_to_scheduler(withdraw),
            false => self.handle.pool().schedule(self.is_timed, withdraw),
        }
    }

    pub(super) fn pop_withdrawn(&mut self) -> Option<Next<T, L>> {
        let next = self.withdrawn.pop()?;
        self.inputs -= usize::from(next.is_input());
        Some(next)
    }

    /// Takes out the retry of the job in `entry`, which has these `options`, if it is waiting here.
    pub(super) fn remove_retry(
        &mut self,
        entry: usize,
        options: &JobOptions<P>,
    ) -> Option<Next<T, L>> {
        let (key, heads) = ((options.key_id().ok()?, options.priority), &mut self.heads);
        let lane = heads.lanes.get_mut(&key)?;
        if !lane.head.next.is_retry_of(entry) {
            let at = lane
                .retries
                .iter()
                .position(|waiting| waiting.next.is_retry_of(entry))?;
            return Some(lane.retries.remove(at)?.next);
        }
        let remove =
            |scheduler: &mut Scheduler, pool: &dyn PoolLimit| heads.remove(key, scheduler, pool);
        Some(self.handle.pool().schedule(self.is_timed, remove))
    }

    /// The stream yields. Its heads keep their turns, and hold up nobody meanwhile.
    #[inline]
    pub(super) fn step_aside(&mut self) {
        if self.heads.task.is_some()
            && mem::replace(&mut self.phase, Phase::Yielded) != Phase::Yielded
        {
            self.handle
                .pool()
                .give_back_to_scheduler(|scheduler, pool| {
                    self.heads.drop_claim(scheduler);
                    self.heads
                        .task
                        .into_iter()
                        .for_each(|task| scheduler.step_aside(task, pool));
                });
        }
    }

    /// Undoes `step_aside` and `park`, before any of the map's jobs can free a slot.
    #[inline]
    pub(super) fn resume(&mut self) {
        if mem::replace(&mut self.phase, Phase::Polled) == Phase::Polled {
            return;
        }
        let heads = &self.heads;
        self.wants_input = heads.task.is_none_or(|task| {
            self.handle.pool().schedule(false, |scheduler, pool| {
                scheduler.resume(task, pool);
                heads.wants_input(scheduler, pool)
            })
        });
    }

    /// The map yields to the executor with this many `jobs`. Unless it is taking more and more slots, its
    /// claim would only keep the rest of them idle.
    pub(super) fn end_round(&mut self, jobs: usize) {
        if jobs <= mem::replace(&mut self.jobs_at_yield, jobs) && self.heads.task.is_some() {
            self.handle
                .pool()
                .schedule(false, |scheduler, _| self.heads.drop_claim(scheduler));
        }
    }

    /// The map is about to sleep.
    pub(super) fn park(&mut self, alarm: Pin<&mut JobAlarm<P>>, cx: &mut Context<'_>) {
        let Some(alarm) = alarm.get_pinned() else {
            return;
        };
        let (pool, mut sleep) = (self.handle.pool(), Some(Sleep::FOR_EVER));
        if !self.is_empty() {
            let mut waker = Some(cx.waker().clone());
            sleep = pool.schedule(self.keyless.is_some(), |scheduler, pool| {
                let heads = &mut self.heads;
                heads.drop_claim(scheduler);
                let mut sleep = Sleep::FOR_EVER;
                if let Some(task) = heads.task {
                    // Another thread may have changed either since the map last asked.
                    if heads.has_decision(task, scheduler, pool)
                        || heads.wants_input(scheduler, pool) && !self.wants_input
                    {
                        return None;
                    }
                    sleep = scheduler.park(task, waker.take()?);
                }
                let keyless_since = self.keyless.as_ref().map(|_| self.keyless_since.1);
                let vacancy = keyless_since.and_then(|_| scheduler.next_vacancy());
                let waits = heads
                    .by_age
                    .first()
                    .map(|oldest| oldest.0)
                    .into_iter()
                    .chain(keyless_since);
                let alarms = waits.map(|since| heads.deadline(since)).chain(vacancy);
                sleep.alarm = alarms.fold(sleep.alarm, Duration::min);
                // With no job and no vacancy to come, nothing would wake it: the room has just come.
                let is_stranded = keyless_since.is_some()
                    && vacancy.is_none()
                    && heads.task.is_none()
                    && heads.situation.jobs == 0;
                (!is_stranded).then_some(sleep)
            });
            self.phase = Phase::Parked;
        }
        if sleep.is_none_or(|sleep| pool.poll_sleep(sleep, alarm, cx) == Poll::Ready(())) {
            cx.waker().wake_by_ref();
        }
    }
}

impl<P: PoolHandle, T, L> Drop for Lanes<P, T, L> {
    fn drop(&mut self) {
        self.withdraw(true);
    }
}
