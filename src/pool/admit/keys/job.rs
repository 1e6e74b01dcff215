//! A job's way through the scheduler: its start or its wait.

use core::{
    ops::ControlFlow::{self, Break, Continue},
    pin::Pin,
    task::{Context, Poll, Waker, ready},
    time::Duration,
};

use super::Started;
use crate::{
    clock::Alarm,
    keyed::{JobRequest, PoolLimit, Route, Scheduler, Sleep, TaskId, WaiterId},
    pool::{
        Denial, JobGuard, PoolError, PoolHandle, Role,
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

/// `Break` is a start or a refusal. `Continue` is what to wait for, or `None` if the call had no waker to leave.
type Progress = ControlFlow<Result<Route, PoolError>, Option<Sleep>>;

impl<P: PoolHandle> JobGuard<P> {
    /// Takes charge of all that the scheduler has given to a job with this guard's options.
    #[inline]
    pub(crate) fn note_start(&mut self, started: Started, route: Route) {
        self.options.set_route(route);
        self.occupy();
        self.note_key();
        self.note_time(started.at);
        if started.took_tokens {
            self.note_tokens();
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
        let (route, started, _wakers) = self.handle.pool().schedule_start(|scheduler, pool| {
            let request = scheduler.open_way(request, self.options.way());
            (scheduler.try_start(&request, pool)).then(|| scheduler.route_of(&request))
        });
        route.map(|route| self.note_start(started, route)).is_some()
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
                    let request = scheduler.open_way(request, options.way());
                    if scheduler.start_newcomer(&request, pool)? {
                        return Ok(Break(Ok(scheduler.route_of(&request))));
                    }
                    let (task, waiter) = scheduler.join(request, pool)?;
                    *place.insert(Place { task, waiter })
                }
            };
            let Some((request, decision)) = scheduler.poll(task, pool) else {
                return Ok(Continue(
                    waker.take().map(|waker| scheduler.park(task, waker)),
                ));
            };
            *place = None;
            scheduler.close_task(task);
            Ok(Break(decision.map(|()| scheduler.route_of(&request))))
        };
        let (progress, started, _wakers) = pool.schedule_start(|scheduler, pool| {
            ask(scheduler, pool).unwrap_or_else(|error| Break(Err(error)))
        });
        if let Break(Ok(route)) = progress {
            self.note_start(started, route);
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

    /// Asks the scheduler about a job that is not in it.
    fn inquire<T>(
        &self,
        ask: impl FnOnce(&Scheduler, &JobRequest, &dyn PoolLimit) -> T,
    ) -> Result<T, PoolError> {
        let request = self.options.request(Role::Job, 0)?;
        Ok(self.handle.pool().read_scheduler(|scheduler, pool| {
            let request = scheduler.open_way(request, self.options.way());
            let answer = ask(scheduler, &request, pool);
            scheduler.close_way(&request);
            answer
        }))
    }

    /// Refuses a job that its keys or its upstreams could never start.
    #[inline]
    pub(in crate::pool) fn check_keys(&self) -> Result<(), PoolError> {
        if self.options.key().is_none() && self.options.way().is_none() {
            return Ok(());
        }
        self.inquire(Scheduler::judge_by_keys)?
    }

    /// See `Scheduler::check_newcomer`.
    pub(in crate::pool) fn check_newcomer_at_keys(&self) -> Result<u32, Denial> {
        self.inquire(Scheduler::check_newcomer)
            .map_err(Denial::Refused)?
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
                    return Poll::Ready(decision.map(drop));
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
