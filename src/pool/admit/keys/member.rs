//! One job's place in its key's line.

use core::{task::Waker, time::Duration};
use std::boxed::Box;

use super::{
    Key, KeyTurn, Keys,
    key::KeyState,
    line::{LaneState, Line, Waiting},
    scheduler::Session,
};
use crate::{
    pool::{Applicant, JobGuard, PoolClock, PoolError, PoolHandle, Role},
    queue::Priority,
    sync::Arc,
};

/// Dropping it leaves the line.
pub(crate) struct Member<P: PoolHandle> {
    handle: P,
    key: Arc<Key>,
    place: LinePlace,
    has_started: bool,
}

#[derive(Clone, Copy)]
struct LinePlace {
    id: u64,
    priority: Priority,
    weight: u32,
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
                    waker: None,
                }
            })
    }
}

fn keys_of<P: PoolHandle>(handle: &P) -> &Keys {
    P::keys_of(handle).expect("only a keyed pool gives a job a key")
}

impl<P: PoolHandle> Member<P> {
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
        let queued = state.line.as_ref().map_or(0, |line| line.len());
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
        };
        place.enter(&mut session, &mut state);
        guard.set_at_key(!applicant.is_represented);
        drop(state);
        let member = Self {
            handle: handle.clone(),
            key,
            place,
            has_started: false,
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
        } = self.place;
        let (waker, now) = (waker.clone(), keys.now(pool));

        let mut session = Session::open(keys, pool, now);
        session.evict_suspended();
        let mut state = session.lock(&self.key);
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
            LaneState::Ready if session.delegate(priority, lane) => KeyTurn::Queue,
            LaneState::Ready => KeyTurn::Wait { due: Duration::MAX },
        })
    }

    /// Leaves the line, because the job has started.
    pub(crate) fn start(mut self) {
        self.has_started = true;
    }
}

impl<P: PoolHandle> Drop for Member<P> {
    fn drop(&mut self) {
        let LinePlace {
            id,
            priority,
            weight,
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
