//! The options of a map that show in its type.

use core::{
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use futures_core::Stream;

use crate::{
    policy::{History, Outcome, Retry, RetryWhen},
    pool::{Pool, PoolClock, PoolError},
};

/// The inputs of [`Pool::map`]: an iterator, as a stream that is always ready.
#[derive(Clone, Debug)]
pub struct Iter<I>(pub(super) I);

impl<I> Unpin for Iter<I> {}

impl<I: Iterator> Stream for Iter<I> {
    type Item = I::Item;

    #[inline]
    fn poll_next(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Option<I::Item>> {
        Poll::Ready(self.0.next())
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.0.size_hint()
    }
}

/// Marks a map without [`weight_by`](super::Map::weight_by).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Unweighted;

/// Marks a map without [`retry`](super::Map::retry).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct NoRetry;

/// [`Unweighted`], or any `FnMut(&T) -> u32`. Sealed.
pub trait Weigh<T>: Scales<T> {}

impl<T, G: Scales<T>> Weigh<T> for G {}

// cargo-semver-checks holds this name to be part of `Weigh`.
pub trait Scales<T> {
    #[doc(hidden)]
    fn weigh(&mut self, input: &T) -> Option<u32>;
}

impl<T> Scales<T> for Unweighted {
    #[inline]
    fn weigh(&mut self, _: &T) -> Option<u32> {
        None
    }
}

impl<T, G: FnMut(&T) -> u32> Scales<T> for G {
    #[inline]
    fn weigh(&mut self, input: &T) -> Option<u32> {
        Some(self(input))
    }
}

/// [`NoRetry`], or a [`Retry`] that suits inputs of type `T` and outputs of type `O`. Sealed.
pub trait MapRetry<T, O>: Repeat<T, O> {}

impl<T, O, R: Repeat<T, O>> MapRetry<T, O> for R {}

pub trait Repeat<T, O> {
    #[doc(hidden)]
    const RETRIES: bool;

    /// A copy of the input for a later attempt.
    #[doc(hidden)]
    fn copy_input(input: &T) -> Option<T>;

    #[doc(hidden)]
    #[inline]
    fn outcome(_output: &O) -> Option<Outcome> {
        None
    }

    #[doc(hidden)]
    fn next_attempt<C: PoolClock>(
        &self,
        pool: &Pool<C>,
        history: &mut History,
        result: &Result<O, PoolError>,
        delay_left: impl FnOnce(Duration) -> Duration,
    ) -> Option<Duration>;

    /// The last moment at which a further attempt may start.
    #[doc(hidden)]
    fn deadline(&self, _history: &History) -> Duration {
        Duration::MAX
    }
}

impl<T, O> Repeat<T, O> for NoRetry {
    const RETRIES: bool = false;

    #[inline]
    fn copy_input(_: &T) -> Option<T> {
        None
    }

    #[inline]
    fn next_attempt<C: PoolClock>(
        &self,
        _: &Pool<C>,
        _: &mut History,
        _: &Result<O, PoolError>,
        _: impl FnOnce(Duration) -> Duration,
    ) -> Option<Duration> {
        None
    }
}

impl<T: Clone, U, E, V: RetryWhen<E>> Repeat<T, Result<U, E>> for Retry<V> {
    const RETRIES: bool = true;

    fn copy_input(input: &T) -> Option<T> {
        Some(input.clone())
    }

    fn outcome(output: &Result<U, E>) -> Option<Outcome> {
        Some(Outcome::of(output))
    }

    fn next_attempt<C: PoolClock>(
        &self,
        pool: &Pool<C>,
        history: &mut History,
        result: &Result<Result<U, E>, PoolError>,
        delay_left: impl FnOnce(Duration) -> Duration,
    ) -> Option<Duration> {
        pool.next_attempt(self, history, result, delay_left)
    }

    fn deadline(&self, history: &History) -> Duration {
        Retry::deadline(self, history)
    }
}
