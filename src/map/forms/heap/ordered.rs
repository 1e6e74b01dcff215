//! The stream of results in the order of their inputs.

use alloc::collections::VecDeque;
use core::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use futures_core::{FusedStream, Stream};

use super::Boxed;
use crate::map::runner::Drive;

/// Puts values back in the order of their positions.
pub(super) struct Reorder<V> {
    /// From `next` on. A gap is a job that has yet to end.
    values: VecDeque<Option<V>>,
    next: u64,
    held: usize,
}

impl<V> Reorder<V> {
    pub(super) fn new() -> Self {
        Self {
            values: VecDeque::new(),
            next: 0,
            held: 0,
        }
    }

    #[inline]
    pub(super) fn held(&self) -> usize {
        self.held
    }

    /// Hands `value` straight back if it is the next one.
    #[inline]
    pub(super) fn insert(&mut self, position: u64, value: V) -> Option<V> {
        let index = (position - self.next) as usize;
        if index == 0 {
            self.values.pop_front();
            self.next += 1;
            return Some(value);
        }
        if index >= self.values.len() {
            self.values.resize_with(index + 1, || None);
        }
        self.values[index] = Some(value);
        self.held += 1;
        None
    }

    #[inline]
    pub(super) fn pop(&mut self) -> Option<V> {
        let value = self.values.front_mut()?.take()?;
        self.values.pop_front();
        self.next += 1;
        self.held -= 1;
        Some(value)
    }

    /// Undoes the release of the last value.
    #[cold]
    fn put_back(&mut self, value: V) {
        self.values.push_front(Some(value));
        self.next -= 1;
        self.held += 1;
    }
}

/// Yields results in input order.
pub(super) struct Ordered<D, V> {
    runner: Boxed<D>,
    results: Reorder<V>,
    has_ended: bool,
}

impl<D, V> Unpin for Ordered<D, V> {}

impl<D: Drive<V>, V> Ordered<D, V> {
    pub(super) fn new(runner: Boxed<D>) -> Self {
        Self {
            runner,
            results: Reorder::new(),
            has_ended: false,
        }
    }
}

/// Yields `result` once the map has left the pool's lines.
#[inline(always)]
fn deliver<V>(
    result: V,
    runner: &mut Boxed<impl Drive<V>>,
    results: &mut Reorder<V>,
    cx: &Context<'_>,
) -> Poll<Option<V>> {
    if runner.as_mut().poll_step_aside(cx).is_ready() {
        return Poll::Ready(Some(result));
    }
    results.put_back(result);
    Poll::Pending
}

impl<D: Drive<V>, V> Stream for Ordered<D, V> {
    type Item = V;

    #[inline]
    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Self {
            runner,
            results,
            has_ended,
        } = self.get_mut();
        // No job starts first, so the slot that was free at the last yield is free at this one.
        if let Some(result) = results.pop() {
            return deliver(result, runner, results, cx);
        }
        runner.as_mut().begin_poll();
        while let Some((position, result)) = ready!(runner.as_mut().poll_job(results.held(), cx)) {
            if let Some(result) = results.insert(position, result) {
                return deliver(result, runner, results, cx);
            }
        }
        let stop = runner.as_mut().take_stop();
        *has_ended = stop.is_none();
        Poll::Ready(stop)
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        let ((least, most), held) = (self.runner.size_hint(), self.results.held());
        (least + held, most.and_then(|most| most.checked_add(held)))
    }
}

impl<D: Drive<V>, V> FusedStream for Ordered<D, V> {
    fn is_terminated(&self) -> bool {
        self.has_ended
    }
}
