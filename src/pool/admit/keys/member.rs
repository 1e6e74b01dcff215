//! One job's place in its key's line.

use core::{task::Waker, time::Duration};
use std::boxed::Box;

use super::{
    Key, KeyTurn, Keys,
    key::{KeyState, Reserved},
    line::{LaneState, Line, Waiting},
    scheduler::{SOLE_WAITER, Session},
};
use crate::{
    pool::{Applicant, JobGuard, PoolClock, PoolError, PoolHandle, Role},
    queue::Priority,
};

/// Dropping it leaves the line.
pub(crate) struct Member<P: PoolHandle> {
    handle: P,
    key: Key,
    place: LinePlace,
    has_started: bool,
    /// Whether it came as its key's sole waiter, and has not seen a line made of it.
    may_be_sole: bool,
}

#[derive(Clone, Copy)]
struct LinePlace {
    id: u64,
    priority: Priority,
    weight: u32,
    is_plain: bool,
}

impl LinePlace {
    /// The member's record, which is made if it is new or its line was voided.
    fn enter<'s, C: PoolClock>(
        self,
        session: &mut Session<'_, C>,
        state: &'s mut KeyState,
    ) -> &'s mut Waiting {
        let generation = session.scheduler.generation;
        let line = state
            .line
            .get_or_insert_with(|| Box::new(Line::new(generation)));
        line.lane(self.priority)
            .members
            .entry(self.id)
            .or_insert_with(|| {
                session.scheduler.members += 1;
                Waiting {
                    weight: self.weight,
                    is_plain: self.is_plain,
                    waker: None,
                }
            })
    }
}

fn keys_of<P: PoolHandle>(handle: &P) -> &Keys {
    P::keys_of(handle).expect("only a keyed pool gives a job a key")
}

impl<P: PoolHandle> Member<P> {
    /// Makes a lone job its key's sole waiter, if it can be. It must join the pool's queue next.
    #[inline]
    pub(crate) fn sole(guard: &JobGuard<P>, waker: &Waker) -> Option<Self> {
        let (keys, key) = guard.key()?;
        let (key, priority) = (key.0.as_ref().ok()?, guard.options.priority);
        if guard.options.weight != 1 || keys.have_a_queue() || !keys.have_equal_shares() {
            return None;
        }
        let pool = Some(guard.handle.pool()).filter(|pool| pool.has_a_place_left())?;
        let (waker, now) = (waker.clone(), keys.now(pool));
        let mut state = key.lock();
        let room = state.check(
            &keys.default,
            1,
            Reserved::default(),
            now.unwrap_or_default(),
        );
        let max_queued = state.settings(&keys.default).per_key.max_queued;
        if room.is_err() || max_queued == 0 || state.has_waiters() {
            return None;
        }
        state.sole_waiter = Some((priority, waker));
        Some(Self {
            handle: guard.handle.clone(),
            key: key.clone(),
            place: LinePlace {
                id: SOLE_WAITER,
                priority,
                weight: 1,
                is_plain: true,
            },
            has_started: false,
            may_be_sole: true,
        })
    }

    /// Whether it is its key's sole waiter still, and has left this waker with the key.
    #[inline]
    pub(crate) fn is_sole(&self, waker: &Waker) -> bool {
        let is_same = |(_, own): &(_, Waker)| own.will_wake(waker);
        self.may_be_sole && self.key.lock().sole_waiter.as_ref().is_some_and(is_same)
    }

    /// For a job with a key, which has passed `JobGuard::check`. It must be polled next.
    pub(crate) fn join(guard: &mut JobGuard<P>, applicant: Applicant) -> Result<Self, PoolError> {
        let (handle, options) = (guard.handle.clone(), &guard.options);
        let key = guard.key().expect("the job has a key").1.get()?.clone();
        let (keys, pool) = (keys_of(&handle), handle.pool());
        let (priority, weight) = (options.priority, options.weight);

        let mut session = Session::open(keys, pool, None);
        session.evict_suspended();
        let mut state = session.lock(&key);
        let per_key = state.settings(&keys.default).per_key;
        let queued = state.queued();
        // A key may hold its share of the places that are left, and only a key that holds none may
        // take the last. So a loud key leaves room for any number of quiet ones.
        let has_room = |left: u64| match queued as u64 {
            0 => left > 0,
            queued => left > 1 && queued < left.saturating_mul(per_key.share.into()),
        };
        if applicant.role == Role::Job
            && (queued >= per_key.max_queued || !has_room(pool.places_left()))
        {
            return Err(PoolError::QueueFull);
        }
        let id = session.next_serial();
        let place = LinePlace {
            id,
            priority,
            weight,
            is_plain: weight == 1 && applicant.role == Role::Job,
        };
        place.enter(&mut session, &mut state);
        guard.set_at_key(!applicant.is_represented);
        drop(state);
        let member = Self {
            handle: handle.clone(),
            key,
            place,
            has_started: false,
            may_be_sole: false,
        };
        // After the member exists, so that a waker that panics here cannot strand its record.
        drop(session);
        Ok(member)
    }

    /// Says what the job is to do, and has `waker` woken when that changes.
    pub(crate) fn poll(&mut self, pool_is_busy: bool, waker: &Waker) -> Result<KeyTurn, PoolError> {
        let (keys, pool) = (keys_of(&self.handle), self.handle.pool());
        let LinePlace {
            id,
            priority,
            weight,
            ..
        } = self.place;
        let (waker, now) = (waker.clone(), keys.now(pool));

        let mut session = Session::open(keys, pool, now);
        session.evict_suspended();
        let mut state = session.lock(&self.key);
        self.may_be_sole = false;
        keys.check_weight_in(&state, weight)?;
        // Out of the way, so that the refresh does not wake the task that is being polled.
        session.after.to_drop = self.place.enter(&mut session, &mut state).waker.take();
        session.refresh(&self.key, &mut state, pool_is_busy);
        self.place.enter(&mut session, &mut state).waker = Some(waker);

        let lane = state
            .line
            .as_mut()
            .expect("it is in the line")
            .lane(priority);
        Ok(match lane.state {
            _ if lane.head != Some(id) => KeyTurn::Wait { due: Duration::MAX },
            LaneState::Blocked { due } => KeyTurn::Wait { due },
            LaneState::Free => KeyTurn::Try,
            LaneState::Dispatched => KeyTurn::Queue,
            LaneState::Ready if session.delegate(priority, lane) => KeyTurn::Queue,
            LaneState::Ready => KeyTurn::Wait { due: Duration::MAX },
        })
    }

    /// Leaves the line, because the job has started.
    #[inline]
    pub(crate) fn start(mut self) {
        self.has_started = true;
    }

    #[inline(never)]
    fn leave_line(&mut self) {
        let LinePlace {
            id,
            priority,
            weight,
            ..
        } = self.place;
        let mut session = Session::open(keys_of(&self.handle), self.handle.pool(), None);
        let mut state = session.lock(&self.key);
        let Some(line) = &mut state.line else { return };
        let Some(record) = line.lane(priority).members.remove(&id) else {
            return;
        };
        session.after.to_drop = record.waker;
        session.scheduler.members -= 1;
        if self.has_started {
            session.note_start(line, priority, weight);
        }
        session.refresh(&self.key, &mut state, false);
    }
}

impl<P: PoolHandle> Drop for Member<P> {
    #[inline]
    fn drop(&mut self) {
        // A key with a line has no sole waiter, so any that it has is this job.
        let take_sole = || self.key.lock().sole_waiter.take();
        if self.may_be_sole.then(take_sole).flatten().is_none() {
            self.leave_line();
        }
    }
}
