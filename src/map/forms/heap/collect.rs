//! The forms that make a `Vec`.

use alloc::vec::Vec;
use core::{
    future::poll_fn,
    mem,
    task::{Context, Poll, ready},
};

use super::{Boxed, ordered::Reorder};
use crate::{map::runner::Drive, pool::PoolError};

/// The most bytes that are reserved for results before they come, since a map may stop early.
const MAX_RESERVED: usize = 16 << 20;

/// A `Vec` that is filled in any order.
struct Gather<V> {
    in_order: Vec<V>,
    ahead: Reorder<V>,
    has_window: bool,
}

impl<V> Gather<V> {
    fn new<O>(runner: &impl Drive<O>) -> Self {
        let expected = runner
            .fewest_inputs()
            .min(MAX_RESERVED / size_of::<V>().max(1));
        Self {
            has_window: runner.has_window(),
            in_order: Vec::with_capacity(expected),
            ahead: Reorder::new(),
        }
    }

    /// The `Vec` holds them all in the end, so results count only against a window that was asked for.
    #[inline]
    fn held(&self) -> usize {
        if self.has_window {
            self.ahead.held()
        } else {
            0
        }
    }

    #[inline]
    fn insert(&mut self, position: u64, value: V) {
        let mut next = self.ahead.insert(position, value);
        while let Some(value) = next {
            self.in_order.push(value);
            next = self.ahead.pop();
        }
    }
}

/// Gathers every result.
pub(super) struct Collecting<D, V> {
    runner: Boxed<D>,
    results: Gather<V>,
    are_jobs_over: bool,
}

impl<D, V> Unpin for Collecting<D, V> {}

impl<D: Drive<V>, V> Collecting<D, V> {
    pub(super) fn new(runner: Boxed<D>) -> Self {
        let results = Gather::new(&*runner);
        Self {
            runner,
            results,
            are_jobs_over: false,
        }
    }

    pub(super) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Vec<V>> {
        let Self {
            runner,
            results,
            are_jobs_over,
        } = self;
        if !*are_jobs_over {
            runner.as_mut().begin_poll();
            while let Some((position, result)) =
                ready!(runner.as_mut().poll_job(results.held(), cx))
            {
                results.insert(position, result);
            }
            *are_jobs_over = true;
        }
        while let Some(result) = ready!(runner.as_mut().poll_unstarted(cx)) {
            results.in_order.push(result);
        }
        Poll::Ready(mem::take(&mut results.in_order))
    }
}

pub(super) fn fail_fast<D: Drive<Result<O, PoolError>>, O, U, E>(
    mut runner: Boxed<D>,
    split: fn(O) -> Result<U, E>,
) -> impl Future<Output = Result<Result<Vec<U>, E>, PoolError>> {
    let mut values = Gather::new(&*runner);
    poll_fn(move |cx| {
        runner.as_mut().begin_poll();
        let outcome = loop {
            let held = values.held();
            let Some((position, result)) = ready!(runner.as_mut().poll_job(held, cx)) else {
                let stop = runner.as_mut().take_stop().and_then(Result::err);
                break stop.map_or_else(|| Ok(Ok(mem::take(&mut values.in_order))), Err);
            };
            match result.map(split) {
                Ok(Ok(value)) => values.insert(position, value),
                Ok(Err(error)) => break Ok(Err(error)),
                Err(error) => break Err(error),
            }
        };
        runner.as_mut().abort();
        Poll::Ready(outcome)
    })
}
