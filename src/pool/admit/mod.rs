//! The one way into a pool: a slot, and then a token if the pool has a rate.
//!
//! In that order, the rate holds for the moments at which jobs really start. Tokens taken first
//! would pile up behind a full pool, and their jobs would all start together.

pub(super) mod rules;

use core::{
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use pin_project_lite::pin_project;

use super::{
    Pool, PoolClock, PoolError, PoolHandle,
    admit::rules::{PoolRules, WaiterStatus},
    clocked::IfTimed,
    handle::{SleepOf, ToSlots},
    job::JobOptions,
    run::guard::JobGuard,
};
use crate::{
    clock::Alarm,
    queue::{Host, Queue, Request, Waiter},
    rate::{Line, Place, Throttle},
};

/// Who is asking, which decides what the queue's bound and `close` do to them.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Applicant {
    /// An accepted job: subject to the bound, and it outlasts `close`.
    Job,
    /// A map, for its next input. One place serves all its inputs, so it is never shed.
    MapInput,
    /// A map, for another attempt of a job that has been accepted.
    MapRetry,
}

pin_project! {
    /// Holds nothing, not even a handle, until it has to wait. It can be used again and again.
    pub(crate) struct Admission<P: PoolHandle> {
        #[pin]
        waiter: Option<Waiter<ToSlots<P>, PoolRules>>,
        #[pin]
        timed: IfTimed<P::Clock, WaitTimers<P>>,
    }
}

pin_project! {
    struct WaitTimers<P: PoolHandle> {
        // When the applicant was first turned down, if the pool wants to know.
        since: Option<Duration>,
        #[pin]
        deadline: Alarm<SleepOf<P>>,
        #[pin]
        token: Option<Place<ToRate<P>, SleepOf<P>>>,
    }
}

impl<P: PoolHandle> WaitTimers<P> {
    #[inline]
    fn new() -> Self {
        Self {
            since: None,
            deadline: Alarm::unset(),
            token: None,
        }
    }
}

impl<P: PoolHandle> Admission<P> {
    #[inline]
    pub(crate) fn new() -> Self {
        Self {
            waiter: None,
            timed: IfTimed::<P::Clock, _>::new(WaitTimers::new),
        }
    }

    /// Whether a place in the queue for slots, or for tokens, is held.
    #[inline]
    pub(crate) fn is_waiting(&self) -> bool {
        self.waiter.is_some() || self.timed.get().is_some_and(|timed| timed.token.is_some())
    }

    /// Admits the applicant only if that takes no waiting. For one who is not `is_waiting`.
    #[inline]
    pub(crate) fn try_enter(self: Pin<&mut Self>, guard: &mut JobGuard<P>, weight: u32) -> bool {
        if !take_slot(guard, weight) {
            return false;
        }
        if !take_token(guard.handle.pool()) {
            guard.vacate(None);
            return false;
        }
        self.admitted(guard);
        true
    }

    /// On `Ready(Ok)`, `guard` holds a slot and the job may start.
    #[inline]
    pub(crate) fn poll(
        mut self: Pin<&mut Self>,
        guard: &mut JobGuard<P>,
        options: &JobOptions<P::Clock>,
        applicant: Applicant,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), PoolError>> {
        if !self.is_waiting() && take_slot(guard, options.weight) && take_token(guard.handle.pool())
        {
            self.admitted(guard);
            return Poll::Ready(Ok(()));
        }
        self.as_mut().poll_waiting(guard, options, applicant, cx)
    }

    #[inline(never)]
    fn poll_waiting(
        mut self: Pin<&mut Self>,
        guard: &mut JobGuard<P>,
        options: &JobOptions<P::Clock>,
        applicant: Applicant,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), PoolError>> {
        self.as_mut().start_clocks(guard.handle.pool(), options);
        let entry = match self.as_mut().poll_slot(guard, options, applicant, cx) {
            Poll::Ready(Ok(())) => self.as_mut().poll_token(&guard.handle, cx).map(Ok),
            other => other,
        };
        let error = match entry {
            Poll::Ready(Ok(())) => {
                self.admitted(guard);
                return Poll::Ready(Ok(()));
            }
            Poll::Ready(Err(error)) => error,
            Poll::Pending => {
                ready!(self.as_mut().poll_deadline(guard.handle.pool(), cx));
                PoolError::QueueTimeout
            }
        };
        self.reset();
        guard.vacate(None);
        Poll::Ready(Err(error))
    }

    fn start_clocks(self: Pin<&mut Self>, pool: &Pool<P::Clock>, options: &JobOptions<P::Clock>) {
        let Some(timed) = self.project().timed.get_pinned() else {
            return;
        };
        let mut timed = timed.project();
        if timed.since.is_none() && pool.measures_time() {
            *timed.since = Some(pool.now());
        }
        if !timed.deadline.is_set() {
            timed
                .deadline
                .set(Alarm::after(options.queue_timeout(), &pool.timer()));
        }
    }

    fn poll_slot(
        self: Pin<&mut Self>,
        guard: &mut JobGuard<P>,
        options: &JobOptions<P::Clock>,
        applicant: Applicant,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), PoolError>> {
        if guard.has_slot() {
            return Poll::Ready(Ok(()));
        }
        let mut waiter = self.project().waiter;
        let weight = options.weight;
        let decision = if let Some(waiter) = waiter.as_mut().as_pin_mut() {
            ready!(waiter.poll_decision(cx))
        } else {
            let pool = guard.handle.pool();
            pool.check_weight(weight)?;
            // Before taking a place, because a clone may panic.
            let waker = cx.waker().clone();
            let rules = pool.queue.rules();
            if !rules.take_place(applicant == Applicant::Job) {
                return Poll::Ready(Err(PoolError::QueueFull));
            }
            let request = Request {
                need: weight,
                priority: options.priority,
                mark: WaiterStatus::Queued {
                    epoch: rules.epoch(),
                    accepted: applicant != Applicant::MapInput,
                },
            };
            waiter.set(Some(Waiter::new(ToSlots(guard.handle.clone()))));
            let joining = waiter.as_mut().as_pin_mut().expect("it was just set");
            ready!(joining.join(request, waker))
        };
        waiter.set(None);
        decision.map_err(|status| status.into_error(weight))?;
        guard.occupy(weight);
        Poll::Ready(Ok(()))
    }

    fn poll_token(self: Pin<&mut Self>, handle: &P, cx: &mut Context<'_>) -> Poll<()> {
        let pool = handle.pool();
        let (Some(timed), Some(rate)) = (self.project().timed.get_pinned(), pool.rate()) else {
            return Poll::Ready(());
        };
        let mut token = timed.project().token;
        if token.is_none() {
            let now = pool.now();
            if rate.arrive(1, now).is_ok() {
                return Poll::Ready(());
            }
            token.set(Some(Place::new(ToRate(handle.clone()), 1, now)));
        }
        let token = token.as_pin_mut().expect("it was just set");
        // A burst is never below one, so one token is never refused for good.
        token
            .poll(&pool.timer(), cx, |ask| rate.take(ask))
            .map(drop)
    }

    fn poll_deadline(
        self: Pin<&mut Self>,
        pool: &Pool<P::Clock>,
        cx: &mut Context<'_>,
    ) -> Poll<()> {
        match self.project().timed.get_pinned() {
            Some(timed) => timed.project().deadline.poll(&pool.timer(), cx),
            None => Poll::Pending,
        }
    }

    #[inline]
    fn admitted(self: Pin<&mut Self>, guard: &mut JobGuard<P>) {
        let Some(mut timed) = self.project().timed.get_pinned() else {
            return;
        };
        let since = timed.since;
        timed.set(WaitTimers::new());
        let pool = guard.handle.pool();
        if let Some(clocked) = pool.clocked.get().filter(|_| pool.measures_time()) {
            let now = pool.now();
            clocked
                .health
                .started(now.saturating_sub(since.unwrap_or(now)));
            guard.set_started(now);
        }
    }

    /// Leaves the queues, but keeps the deadline for when the same applicant asks again. The
    /// caller vacates its guard, which may hold a slot that was waiting for a token.
    #[inline]
    pub(crate) fn step_aside(self: Pin<&mut Self>) {
        let mut this = self.project();
        this.waiter.set(None);
        if let Some(timed) = this.timed.get_pinned() {
            timed.project().token.set(None);
        }
    }

    /// Leaves the queues, and forgets the applicant.
    #[inline]
    pub(crate) fn reset(mut self: Pin<&mut Self>) {
        self.set(Self::new());
    }
}

#[inline]
fn take_slot<P: PoolHandle>(guard: &mut JobGuard<P>, weight: u32) -> bool {
    let queue = &guard.handle.pool().queue;
    let taken = weight as usize <= Pool::MAX_LIMIT && queue.try_take(weight);
    if taken {
        queue.rules().occupy(weight);
        guard.occupy(weight);
    }
    taken
}

#[inline]
fn take_token<C: PoolClock>(pool: &Pool<C>) -> bool {
    pool.rate()
        .is_none_or(|rate| rate.arrive(1, pool.now()).is_ok())
}

/// Leads a waiter to the pool's rate. It is made only for a pool that has one.
struct ToRate<P>(P);

impl<P: PoolHandle> AsRef<Line> for ToRate<P> {
    fn as_ref(&self) -> &Line {
        self.0
            .pool()
            .rate()
            .map(Throttle::as_ref)
            .expect("the pool has a rate")
    }
}

impl<P: PoolHandle> Host for ToRate<P> {
    fn queue(&self) -> &Queue {
        self.as_ref().queue()
    }
}
