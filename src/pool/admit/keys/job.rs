//! A job's way through the scheduler: its start or its wait, and its end.

use core::{
    ops::ControlFlow::{self, Break, Continue},
    pin::Pin,
    task::{Context, Poll, Waker, ready},
    time::Duration,
};

use super::{KeyRef, Started, WholePool};
use crate::{
    clock::Alarm,
    keyed::{KeyId, PoolLimit, Request, Scheduler, Sleep, TaskId, WaiterId},
    policy::Report,
    pool::{
        Denial, JobGuard, JobOptions, PoolError, PoolHandle, Role,
        admit::{Admission, Stance, conditions::Held, wait::ALARMS_PER_POLL},
        handle::SleepOf,
    },
};

/// A lone job in the scheduler.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    task: TaskId,
    waiter: WaiterId,
}

/// A decision, or what to wait for. That is `None` if the call had no waker to leave.
type Progress = ControlFlow<Result<(), PoolError>, Option<Sleep>>;

impl<P: PoolHandle> JobOptions<P> {
    #[inline]
    pub(crate) fn key_id(&self) -> Result<KeyId, PoolError> {
        self.key().map_or(Ok(KeyId::UNKEYED), KeyRef::id)
    }

    #[inline]
    pub(crate) fn request(&self, role: Role, epoch: u32) -> Result<Request, PoolError> {
        let (costs, key) = (self.costs()?, self.key_id()?);
        Ok(Request {
            key,
            priority: self.priority,
            weight: self.weight,
            costs,
            epoch,
            role,
        })
    }
}

impl<P: PoolHandle> JobGuard<P> {
    /// Takes charge of all that the scheduler has given to a job with this guard's options.
    #[inline]
    pub(crate) fn note_start(&mut self, started: Started) {
        self.occupy();
        self.note_key();
        self.note_time(started.at);
        if started.took_tokens {
            self.note_charge();
        }
        if started.took_allowance {
            self.note_held(Held::ALLOWANCE);
        }
    }

    #[inline(never)]
    pub(in crate::pool) fn try_start_in_scheduler(&mut self) -> bool {
        let Ok(request) = self.options.request(Role::Job, 0) else {
            return false;
        };
        let try_start =
            |scheduler: &mut Scheduler, pool: &dyn PoolLimit| scheduler.try_start(&request, pool);
        let pool = self.handle.pool();
        let brings_time = pool.scheduler_needs_time();
        let (has_started, started, wakers) = pool.schedule_start(brings_time, try_start);
        if has_started {
            self.note_start(started);
            return true;
        }
        drop(wakers);
        // A rate that came in this instant was judged at the time of an earlier call. A job that
        // waits would find its alarm past and ask again, but this one cannot wait.
        !brings_time && pool.scheduler_needs_time() && self.try_start_in_scheduler()
    }

    /// Joins the scheduler or polls it. With a `waker`, a job that must wait is parked.
    #[inline]
    fn ask_scheduler(&mut self, epoch: u32, waker: &mut Option<Waker>) -> Progress {
        let (pool, options) = (self.handle.pool(), &self.options);
        let place = self.place.get_mut().expect("a pool with keys has a clock");
        let mut ask = |scheduler: &mut Scheduler, pool: &dyn PoolLimit| {
            let Place { task, .. } = match *place {
                Some(place) => {
                    scheduler.look_at_key(place.task, place.waiter, pool);
                    place
                }
                None => {
                    let request = options.request(Role::Job, epoch)?;
                    if scheduler.start_newcomer(&request, pool)? {
                        return Ok(Break(Ok(())));
                    }
                    let (task, waiter) = scheduler.join(request, pool)?;
                    *place.insert(Place { task, waiter })
                }
            };
            let Some((_, decision)) = scheduler.poll(task, pool) else {
                return Ok(Continue(
                    waker.take().map(|waker| scheduler.park(task, waker)),
                ));
            };
            *place = None;
            scheduler.close_task(task);
            Ok(Break(decision))
        };
        let (progress, started, _wakers) = pool.schedule_start(false, |scheduler, pool| {
            ask(scheduler, pool).unwrap_or_else(|error| Break(Err(error)))
        });
        if let Break(Ok(())) = progress {
            self.note_start(started);
        }
        progress
    }

    #[inline]
    pub(in crate::pool) fn is_in_scheduler(&self) -> bool {
        self.place.get().is_some_and(Option::is_some)
    }

    #[inline]
    pub(in crate::pool) fn leave_scheduler(&mut self) {
        if let Some(place) = self.place.get_mut().and_then(Option::take) {
            self.give_up(place);
        }
    }

    #[inline(never)]
    fn give_up(&self, place: Place) {
        self.handle
            .pool()
            .give_back_to_scheduler(|scheduler, pool| {
                scheduler.leave(place.waiter, pool);
                scheduler.close_task(place.task);
            });
    }

    /// For a job that started through the scheduler. `unused_since` is when, if it never began.
    #[inline(never)]
    pub(in crate::pool) fn release_key(&self, unused_since: Option<Duration>) {
        let key = self
            .options
            .key_id()
            .expect("a job that has started has its key");
        self.handle
            .pool()
            .give_back_to_scheduler(|scheduler, pool| {
                scheduler.release(key, self.options.weight, unused_since, pool);
            });
    }

    /// For a job that started through the scheduler.
    pub(in crate::pool) fn tell_key_of(&self, report: &Report) {
        let pool = self.handle.pool();
        let (Some(conditions), Ok(estimate)) =
            (pool.conditions(), self.options.request(Role::Job, 0))
        else {
            return;
        };
        let mut spent = estimate;
        for reading in report.readings() {
            if let (Ok(index), Some(cost)) = (conditions.index_of(reading.meter), reading.cost) {
                spent.costs[index] = cost;
            }
        }
        if spent.costs != estimate.costs {
            // It grants nothing: a refund may be for a more urgent job that waits for this one's key.
            let limit = WholePool::of(pool);
            pool.scheduler().with(None, |scheduler| {
                scheduler.note_true_cost(&estimate, &spent, &limit)
            });
        }
    }

    /// Hands `delay` back if the job has no key.
    pub(in crate::pool) fn pause_key_for(&self, delay: Duration) -> Option<Duration> {
        let Some(Ok(key)) = self.options.key().map(KeyRef::id) else {
            return Some(delay);
        };
        self.handle.pool().pause_key_for(key, delay);
        None
    }

    pub(in crate::pool) fn key_delay_left(&self) -> Option<Duration> {
        let key = self.options.key()?.id().ok()?;
        self.handle
            .pool()
            .read_scheduler(|scheduler| scheduler.delay_left(key))
    }

    /// Refuses a job that its key could never start.
    #[inline]
    pub(in crate::pool) fn check_key(&self) -> Result<(), PoolError> {
        if self.options.key().is_none() {
            return Ok(());
        }
        let request = self.options.request(Role::Job, 0)?;
        self.handle
            .pool()
            .scheduler()
            .with(None, |scheduler| scheduler.judge_at_key(&request))
    }

    /// Why its key would not start the job now. If it would, how many jobs the pool would serve first.
    pub(in crate::pool) fn check_newcomer_at_key(&self) -> Result<u32, Denial> {
        let key = self.options.key_id().map_err(Denial::Refused)?;
        self.handle
            .pool()
            .read_scheduler(|scheduler| scheduler.check_newcomer(key, self.options.weight))
    }

    /// Refuses a job that the pool's fleet could never start, before it waits for anything else.
    pub(crate) fn check_fleet(&self) -> Result<(), PoolError> {
        match self.handle.pool().allowance() {
            Some(fleet) => fleet.check(self.options.weight, &self.options.costs()?),
            None => Ok(()),
        }
    }
}

impl<P: PoolHandle> Admission<P> {
    /// For a lone job with an open ticket. After an error the caller must `reset`.
    pub(in crate::pool::admit) fn poll_scheduler(
        mut self: Pin<&mut Self>,
        guard: &mut JobGuard<P>,
        mut alarm: Pin<&mut Alarm<SleepOf<P>>>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), PoolError>> {
        // A job that is polled again has mostly been granted, and needs no waker.
        let mut waker = None;
        if self.stance != Stance::Scheduled {
            self.as_mut().leave_queue();
            guard.check_fleet()?;
            *self.as_mut().project().stance = Stance::Scheduled;
            waker = Some(cx.waker().clone());
        }
        let ticket = self.as_mut().ticket_mut();
        let (epoch, deadline) = (
            ticket.epoch.unwrap_or_default(),
            ticket.deadline(guard.options.queue_timeout()),
        );
        for _ in 0..=ALARMS_PER_POLL {
            let sleep = match guard.ask_scheduler(epoch, &mut waker) {
                Break(decision) => {
                    *self.project().stance = Stance::Applying;
                    return Poll::Ready(decision);
                }
                Continue(sleep) => sleep,
            };
            if let Some(mut sleep) = sleep {
                let pool = guard.handle.pool();
                // After the scheduler, so that a job whose turn comes on the deadline starts.
                if deadline != Duration::MAX && pool.now() >= deadline {
                    return Poll::Ready(Err(PoolError::QueueTimeout));
                }
                sleep.alarm = sleep.alarm.min(deadline);
                ready!(pool.poll_sleep(sleep, alarm.as_mut(), cx));
            }
            waker = Some(cx.waker().clone());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }
}
