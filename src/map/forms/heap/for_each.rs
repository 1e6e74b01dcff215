//! The forms that pass each result to a body, and keep the jobs running while it awaits.

use alloc::{boxed::Box, collections::VecDeque};
use core::{
    future::poll_fn,
    pin::{Pin, pin},
    task::{Context, Poll, ready},
};

use scopeguard::ScopeGuard;

use super::{Boxed, ordered::Reorder};
use crate::map::runner::Drive;

/// A runner, and the results that the body has yet to take.
pub(super) struct Undelivered<D, V> {
    runner: Boxed<D>,
    ready: VecDeque<V>,
    /// If the body takes them in input order, those that have come too early.
    early: Option<Reorder<V>>,
    are_jobs_over: bool,
    /// Whether the body may go first, in this poll of the task. `None` until that has begun.
    may_body_lead: Option<bool>,
}

impl<D: Drive<V>, V> Undelivered<D, V> {
    pub(super) fn new(runner: D, in_order: bool) -> Self {
        Self {
            runner: Box::pin(runner),
            ready: VecDeque::new(),
            early: in_order.then(Reorder::new),
            are_jobs_over: false,
            may_body_lead: None,
        }
    }

    /// `Ready` if another job has ended, or the last one has. It may give a result that is next in
    /// order after those that are `ready`.
    #[inline(always)]
    fn poll_runner(&mut self, cx: &mut Context<'_>) -> Poll<Option<V>> {
        self.begin_poll();
        self.may_body_lead = Some(true);
        let held = self.ready.len() + self.early.as_ref().map_or(0, Reorder::held);
        let Some((position, result)) = ready!(self.runner.as_mut().poll_job(held, cx)) else {
            self.are_jobs_over = true;
            return Poll::Ready(self.runner.as_mut().take_stop());
        };
        let Some(early) = &mut self.early else {
            return Poll::Ready(Some(result));
        };
        self.ready.extend(early.insert(position, result));
        self.ready.extend(core::iter::from_fn(|| early.pop()));
        Poll::Ready(None)
    }

    /// Like `poll_runner`, while the body is busy. Returns whether there may be more to do.
    #[inline(never)]
    fn fill(&mut self, cx: &mut Context<'_>) -> bool {
        let polled = self.poll_runner(cx).map(|result| self.ready.extend(result));
        polled.is_ready()
    }

    #[inline]
    fn begin_poll(&mut self) -> bool {
        *self
            .may_body_lead
            .get_or_insert_with(|| self.runner.as_mut().begin_poll())
    }

    fn end_poll<Y>(&mut self) -> Poll<Y> {
        self.may_body_lead = None;
        Poll::Pending
    }

    #[inline]
    fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Option<V>> {
        while self.ready.is_empty() && !self.are_jobs_over {
            match self.poll_runner(cx) {
                Poll::Ready(None) => {}
                Poll::Ready(result) => return Poll::Ready(result),
                Poll::Pending => return self.end_poll(),
            }
        }
        Poll::Ready(self.ready.pop_front())
    }

    /// Polls `body`, and the jobs for as long as that is pending.
    #[inline]
    fn poll_beside<B: Future>(
        &mut self,
        body: Pin<&mut B>,
        cx: &mut Context<'_>,
    ) -> Poll<B::Output> {
        let is_runner_pending = !self.are_jobs_over && !self.begin_poll() && !self.fill(cx);
        if let Poll::Ready(output) = body.poll(cx) {
            return Poll::Ready(output);
        }
        while !is_runner_pending && !self.are_jobs_over && self.fill(cx) {}
        self.end_poll()
    }

    pub(super) async fn for_each(self, mut body: impl AsyncFnMut(V)) {
        let body = async move |result| {
            body(result).await;
            Ok::<(), core::convert::Infallible>(())
        };
        let Ok(()) = self.try_for_each(body).await;
    }

    /// For a body that may borrow from its closure.
    pub(super) async fn try_for_each<E>(
        mut self,
        mut body: impl AsyncFnMut(V) -> Result<(), E>,
    ) -> Result<(), E> {
        while let Some(result) = poll_fn(|cx| self.poll_next(cx)).await {
            let mut running = pin!(body(result));
            poll_fn(|cx| self.poll_beside(running.as_mut(), cx)).await?;
        }
        Ok(())
    }
}

/// The same for a body that does not, as a future that is `Unpin`.
pub(super) struct ForEach<D, V, BodyFut> {
    backlog: Undelivered<D, V>,
    body: Boxed<Option<BodyFut>>,
}

impl<D: Drive<V>, V, BodyFut: Future> ForEach<D, V, BodyFut> {
    pub(super) fn new(runner: D, in_order: bool) -> Self {
        Self {
            backlog: Undelivered::new(runner, in_order),
            body: Box::pin(None),
        }
    }

    pub(super) fn poll<E>(
        &mut self,
        start_body: &mut impl FnMut(V) -> BodyFut,
        judge: impl Fn(BodyFut::Output) -> Result<(), E>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), E>> {
        // An error or a panic in the body drops the jobs.
        let mut backlog =
            scopeguard::guard(&mut self.backlog, |backlog| backlog.runner.as_mut().abort());
        loop {
            if let Some(running) = self.body.as_mut().as_pin_mut() {
                let Poll::Ready(output) = backlog.poll_beside(running, cx) else {
                    break;
                };
                self.body.set(None);
                judge(output)?;
            }
            match backlog.poll_next(cx) {
                Poll::Ready(Some(result)) => self.body.set(Some(start_body(result))),
                Poll::Ready(None) => return Poll::Ready(Ok(())),
                Poll::Pending => break,
            }
        }
        ScopeGuard::into_inner(backlog);
        Poll::Pending
    }
}
