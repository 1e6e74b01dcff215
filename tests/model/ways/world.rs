//! A real pool with keys, second keys and upstreams, and beside it what each limit allows.

use std::{
    cell::{Cell, RefCell},
    future::poll_fn,
    rc::Rc,
    task::{Poll, Waker},
    time::Duration,
};

use permit_pool::{
    KeyStats, KeyedPool, Outcome, PoolError, Priority, Report, SecondKeys, Upstreams,
    clock::ManualClock,
};

use super::limit::{Limit, METERS, Need};

/// Indexes of `World::limits`, in the order of a job's way.
pub const KEYS: [usize; 3] = [0, 1, 2];
pub const SECOND_KEYS: [usize; 2] = [3, 4];
pub const UPSTREAMS: [usize; 2] = [5, 6];
pub const POOL: usize = 7;

#[derive(Clone, Copy, Debug)]
pub struct Work {
    pub key: usize,
    pub second: Option<usize>,
    pub is_via: bool,
    pub priority: Priority,
    pub need: Need,
}

impl Work {
    /// At each stage, the limits of which it needs one.
    pub fn way(&self) -> [&[usize]; 4] {
        let upstreams: &[_] = if self.is_via { &UPSTREAMS } else { &[] };
        [
            std::slice::from_ref(&self.key),
            self.second.as_slice(),
            upstreams,
            &[POOL],
        ]
    }
}

/// How an attempt ends.
#[derive(Clone, Copy, Debug)]
pub struct Reply {
    pub outcome: Outcome,
    pub delay: Duration,
    /// Of the first meter.
    pub cost: Option<u32>,
    pub remaining: Option<u32>,
}

impl Reply {
    pub fn report(result: &Result<Self, Self>) -> Report {
        let (Ok(reply) | Err(reply)) = *result;
        let report = Report::new(reply.outcome).retry_after(reply.delay);
        let report = reply
            .cost
            .map_or(report, |cost| report.cost(METERS[0], cost));
        reply
            .remaining
            .map_or(report, |left| report.remaining(METERS[0], left))
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum State {
    Waiting,
    Running,
    Over,
}

pub struct Job {
    pub work: Work,
    pub task: usize,
    pub state: Cell<State>,
    pub attempts: Cell<u32>,
    pub reply: Cell<Option<Reply>>,
    pub waker: Cell<Option<Waker>>,
}

pub struct World {
    pub keys: KeyedPool<usize, ManualClock>,
    pub second_keys: SecondKeys<usize, ManualClock>,
    pub upstreams: Upstreams<ManualClock>,
    pub limits: RefCell<Vec<Limit>>,
    /// The most slots that each limit has had since every grant was last used.
    pub most_slots: RefCell<[u32; POOL + 1]>,
    /// The same for a job that was refused since.
    pub has_settled: Cell<bool>,
}

impl World {
    pub fn stats(&self, limit: usize) -> KeyStats {
        match UPSTREAMS.iter().position(|&own| own == limit) {
            Some(index) => self.upstreams.stats(index),
            None if KEYS.contains(&limit) => self.keys.key_stats(&limit),
            None => self.second_keys.key_stats(&limit),
        }
    }

    /// The limit's slots, and how many are in use or granted.
    pub fn slots(&self, limit: usize) -> (u32, u32) {
        let (slots, in_use) = match limit {
            POOL => (self.keys.stats().limit, self.keys.stats().in_use),
            _ => (self.stats(limit).limit, self.stats(limit).in_use),
        };
        (slots as u32, in_use as u32)
    }

    /// The attempt starts with this call.
    pub fn attempt(
        self: &Rc<Self>,
        job: &Rc<Job>,
        upstream: Option<usize>,
    ) -> impl Future<Output = Result<Reply, Reply>> + use<> {
        let Work {
            key, second, need, ..
        } = job.work;
        let upstream = upstream.map(|index| UPSTREAMS[index]);
        let held = Vec::from_iter(
            [upstream, Some(key), second, Some(POOL)]
                .into_iter()
                .flatten(),
        );
        assert_eq!(job.state.replace(State::Running), State::Waiting);
        for &at in &held {
            let slots = self.most_slots.borrow()[at].max(self.slots(at).0);
            self.limits.borrow_mut()[at].start(&need, slots);
        }
        let slots = scopeguard::guard((self.clone(), held), move |(world, held)| {
            (held.iter()).for_each(|&at| world.limits.borrow_mut()[at].in_use -= need.weight);
        });
        let job = job.clone();
        poll_fn(move |cx| {
            job.waker.set(Some(cx.waker().clone()));
            let Some(reply) = job.reply.take() else {
                return Poll::Pending;
            };
            slots.0.hear(&slots.1, &need, reply);
            let is_retried = reply.outcome != Outcome::Success && job.attempts.replace(1) > 1;
            job.state.set(if is_retried {
                State::Waiting
            } else {
                State::Over
            });
            Poll::Ready(if is_retried { Err(reply) } else { Ok(reply) })
        })
    }

    fn hear(&self, held: &[usize], need: &Need, mut reply: Reply) {
        let limits = &mut *self.limits.borrow_mut();
        limits[held[0]].delay = reply.delay.max(limits[held[0]].delay);
        let first = held[0];
        if reply.outcome == Outcome::Success {
            limits[first].failures = 0;
        } else if UPSTREAMS.contains(&first) && limits[first].delay.is_zero() {
            limits[first].failures += 1;
            let is_any_sound = UPSTREAMS.iter().any(|&at| limits[at].failures < 3);
            if let Some(more) = limits[first]
                .failures
                .checked_sub(3)
                .filter(|_| is_any_sound)
            {
                limits[first].delay = Duration::from_millis((100 << more).min(30_000));
            }
        }
        for &at in held {
            let estimate = i64::from(need.costs[1]);
            limits[at].charge(1, reply.cost.map_or(0, |cost| i64::from(cost) - estimate));
            reply
                .remaining
                .take_if(|left| limits[at].lower_to(1, *left));
        }
    }

    pub fn note_result<T>(&self, job: &Job, result: Result<T, PoolError>) {
        job.state.set(State::Over);
        let (limits, need) = (self.limits.borrow(), &job.work.need);
        let is_shut = |stage: &[usize]| {
            !stage.is_empty() && !stage.iter().any(|&at| limits[at].could_ever_pass(need))
        };
        match result {
            Ok(_) | Err(PoolError::QueueTimeout) => {}
            Err(
                PoolError::TooHeavy { .. }
                | PoolError::TooHeavyForKey { .. }
                | PoolError::TooCostly { .. },
            ) => {
                assert!(
                    !self.has_settled.get() || job.work.way().into_iter().any(is_shut),
                    "{:?} was refused",
                    job.work
                );
            }
            Err(error) => panic!("{error}"),
        }
    }

    /// A job may wait only in a line that is held up: by a job that has got that far and lacks room there,
    /// or is in a later line that is held up.
    pub fn assert_none_could_start(&self, waiting: &[Work]) {
        let limits = self.limits.borrow();
        let has_room = |work: &Work, stage: usize, is_sure| {
            let own = work.way()[stage];
            own.is_empty()
                || own
                    .iter()
                    .any(|&at| limits[at].has_room(&work.need, self.slots(at), is_sure))
        };
        let mut is_held_up = [false; POOL + 1];
        let waits_from = |is_held_up: &[bool], work: &Work, stage: usize| {
            work.way()[stage..]
                .iter()
                .filter_map(|own| own.first())
                .any(|&at| is_held_up[at])
        };
        for stage in (0..4).rev() {
            for work in waiting {
                let could_be_there = (0..stage).all(|earlier| has_room(work, earlier, false));
                if let Some(&at) = work.way()[stage].first().filter(|_| could_be_there) {
                    is_held_up[at] |=
                        !has_room(work, stage, true) || waits_from(&is_held_up, work, stage + 1);
                }
            }
        }
        for work in waiting {
            assert!(
                waits_from(&is_held_up, work, 0),
                "{work:?} could start in {limits:#?}"
            );
        }
    }
}
