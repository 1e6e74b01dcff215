//! The stream of results in the order in which their jobs end.

use core::{
    marker::PhantomData,
    pin::Pin,
    task::{Context, Poll, ready},
};

use futures_core::{FusedStream, Stream};
use pin_project_lite::pin_project;

use crate::map::runner::Drive;

pin_project! {
    /// Yields each job's result as it ends.
    pub(in crate::map) struct Unordered<D, V> {
        #[pin]
        runner: D,
        has_ended: bool,
        output: PhantomData<fn() -> V>,
    }
}

impl<D: Drive<V>, V> Unordered<D, V> {
    pub(in crate::map) fn new(runner: D) -> Self {
        Self {
            runner,
            has_ended: false,
            output: PhantomData,
        }
    }
}

impl<D: Drive<V>, V> Stream for Unordered<D, V> {
    type Item = V;

    #[inline]
    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let mut this = self.project();
        this.runner.as_mut().begin_poll();
        if let Some((_, result)) = ready!(this.runner.as_mut().poll_job(0, cx)) {
            // To keep the result until a later poll would make the stream `Send` only if its items are.
            this.runner.step_aside();
            return Poll::Ready(Some(result));
        }
        let stop = this.runner.take_stop();
        *this.has_ended = stop.is_none();
        Poll::Ready(stop)
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.runner.size_hint()
    }
}

impl<D: Drive<V>, V> FusedStream for Unordered<D, V> {
    fn is_terminated(&self) -> bool {
        self.has_ended
    }
}
