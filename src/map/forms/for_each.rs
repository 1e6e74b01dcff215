//! The forms that pass each result to a body, and keep the jobs running while it awaits.

use core::{
    future::poll_fn,
    ops::DerefMut,
    pin::{Pin, pin},
    task::{Context, Poll, ready},
};

use crate::map::runner::Drive;

/// The results that the body has yet to take.
pub(in crate::map) trait Results {
    type Item;

    /// Hands back a result that can follow those that were pushed. Any other it keeps until its turn.
    #[inline]
    fn sort(&mut self, _position: u64, result: Self::Item) -> Option<Self::Item> {
        Some(result)
    }

    fn push(&mut self, result: Self::Item);

    fn pop(&mut self) -> Option<Self::Item>;

    fn has_next(&self) -> bool;

    /// How many take up room in the window.
    fn held(&self) -> usize;

    fn is_full(&self) -> bool;
}

/// Up to `N` results, oldest first.
pub(in crate::map) struct Ring<V, const N: usize> {
    results: [Option<V>; N],
    oldest: usize,
    len: usize,
}

impl<V, const N: usize> Ring<V, N> {
    pub(in crate::map) fn new() -> Self {
        Self {
            results: [const { None }; N],
            oldest: 0,
            len: 0,
        }
    }
}

impl<V, const N: usize> Results for Ring<V, N> {
    type Item = V;

    fn push(&mut self, result: V) {
        self.results[(self.oldest + self.len) % N] = Some(result);
        self.len += 1;
    }

    fn pop(&mut self) -> Option<V> {
        let result = self.results[self.oldest].take()?;
        (self.oldest, self.len) = ((self.oldest + 1) % N, self.len - 1);
        Some(result)
    }

    fn has_next(&self) -> bool {
        self.len != 0
    }

    fn held(&self) -> usize {
        self.len
    }

    fn is_full(&self) -> bool {
        self.len == N
    }
}

/// A runner, behind the pointer `R`, and the results that the body has yet to take.
pub(in crate::map) struct Undelivered<R, Q> {
    pub(super) runner: Pin<R>,
    results: Q,
    are_jobs_over: bool,
    /// Whether the body may go first, in this poll of the task. `None` until that has begun.
    may_body_lead: Option<bool>,
}

impl<R: DerefMut<Target = D>, D: Drive<V>, Q: Results<Item = V>, V> Undelivered<R, Q> {
    pub(in crate::map) fn new(runner: Pin<R>, results: Q) -> Self {
        Self {
            runner,
            results,
            are_jobs_over: false,
            may_body_lead: None,
        }
    }

    /// `Ready` if another job has ended, or the last one has. It may give a result that is next in
    /// order after those that were pushed.
    #[inline(always)]
    fn poll_runner(&mut self, cx: &mut Context<'_>) -> Poll<Option<V>> {
        self.begin_poll();
        self.may_body_lead = Some(true);
        let held = self.results.held();
        let Some((position, result)) = ready!(self.runner.as_mut().poll_job(held, cx)) else {
            self.are_jobs_over = true;
            return Poll::Ready(self.runner.as_mut().take_stop());
        };
        Poll::Ready(self.results.sort(position, result))
    }

    /// Like `poll_runner`, while the body is busy. Returns whether there may be more to do.
    #[inline(never)]
    fn fill(&mut self, cx: &mut Context<'_>) -> bool {
        if self.results.is_full() {
            // A slot that it was granted now would lie idle until the body is done.
            self.runner.as_mut().step_aside();
            return false;
        }
        let polled = self.poll_runner(cx);
        let polled = polled.map(|next| next.map(|result| self.results.push(result)));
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
    pub(super) fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Option<V>> {
        while !self.results.has_next() && !self.are_jobs_over {
            match self.poll_runner(cx) {
                Poll::Ready(None) => {}
                Poll::Ready(result) => return Poll::Ready(result),
                Poll::Pending => return self.end_poll(),
            }
        }
        Poll::Ready(self.results.pop())
    }

    /// Polls `body`, and the jobs for as long as that is pending.
    #[inline]
    pub(super) fn poll_beside<B: Future>(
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

    pub(in crate::map) async fn for_each(self, mut body: impl AsyncFnMut(V)) {
        let body = async move |result| {
            body(result).await;
            Ok::<(), core::convert::Infallible>(())
        };
        let Ok(()) = self.try_for_each(body).await;
    }

    /// For a body that may borrow from its closure.
    pub(in crate::map) async fn try_for_each<E>(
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
