//! The forms that allocate. Each boxes its runner, so none needs pinning.

mod collect;
mod for_each;
mod ordered;

use alloc::{boxed::Box, vec::Vec};
use core::{
    convert::{Infallible, identity},
    fmt,
    future::poll_fn,
    pin::Pin,
    task::{Context, Poll},
};

use futures_core::{FusedStream, Stream};

use crate::map::entries::heap::HeapEntries;
use crate::map::{
    Iter, Map, MapRetry, Weigh, entries::entry::Entry, forms::unordered::Unordered, runner::Runner,
};
use crate::pool::{PoolClock, PoolError, PoolHandle, SharedPool, Watch};
use collect::Collecting;
use for_each::ForEach;
use ordered::Ordered;

type HeapRunner<P, I, F, X, W, G, R, T, Fut> =
    Runner<P, I, F, X, W, G, R, T, HeapEntries<Entry<P, T, Fut>>>;

impl<C: PoolClock> SharedPool<C> {
    /// [`Pool::map`](crate::Pool::map), holding a clone of this handle.
    pub fn map<I, F, Fut>(&self, inputs: I, f: F) -> Map<Self, Iter<I::IntoIter>, F>
    where
        I: IntoIterator,
        F: FnMut(I::Item) -> Fut,
        Fut: Future,
    {
        self.job().map(inputs, f)
    }

    /// [`Pool::map_stream`](crate::Pool::map_stream), holding a clone of this handle.
    pub fn map_stream<I, F, Fut>(&self, inputs: I, f: F) -> Map<Self, I, F>
    where
        I: Stream,
        F: FnMut(I::Item) -> Fut,
        Fut: Future,
    {
        self.job().map_stream(inputs, f)
    }
}

impl<P, I, F, X, W, G, R, T, Fut, O> Map<P, I, F, X, W, G, R>
where
    P: PoolHandle,
    I: Stream<Item = T>,
    F: FnMut(T) -> Fut,
    Fut: Future<Output = O>,
    X: Future,
    W: Watch<O>,
    G: Weigh<T>,
    R: MapRetry<T, O>,
{
    fn runner(self) -> HeapRunner<P, I, F, X, W, G, R, T, Fut> {
        Runner::new(self, HeapEntries::new())
    }

    /// All the values in input order, or else the first error to happen, which drops the other jobs.
    /// The outer error is the pool's and the inner one a job's, so `??` unwraps both.
    ///
    /// ```
    /// # smol::block_on(async {
    /// let pool = permit_pool::Pool::new(2);
    /// let parse = |text: &'static str| async move { text.parse::<u8>() };
    /// assert_eq!(pool.map(["1", "2"], parse).fail_fast().await??, [1, 2]);
    /// assert!(pool.map(["1", "two", "3"], parse).fail_fast().await?.is_err());
    /// # Ok::<(), Box<dyn std::error::Error>>(()) }).unwrap();
    /// ```
    pub fn fail_fast<U, E>(self) -> impl Future<Output = Result<Result<Vec<U>, E>, PoolError>>
    where
        O: IsResult<Value = U, Error = E>,
    {
        collect::fail_fast(Box::pin(self.runner()), O::into_result)
    }

    /// A stream of results in input order. A slow job holds back later results, but idles no slot
    /// while the [window](Self::window) has room.
    ///
    /// ```
    /// use futures_util::StreamExt;
    ///
    /// # smol::block_on(async {
    /// let pool = permit_pool::Pool::new(8);
    /// let mut doubles = pool.map(0.., |n| async move { 2 * n }).window(64).ordered();
    /// assert_eq!(doubles.next().await, Some(Ok(0)));
    /// assert_eq!(doubles.next().await, Some(Ok(2)));
    /// # });
    /// ```
    #[must_use = "a stream does nothing until it is polled"]
    pub fn ordered(self) -> impl FusedStream<Item = Result<O, PoolError>> + Unpin {
        Ordered::new(Box::pin(self.runner()))
    }

    /// A stream of results as they finish.
    ///
    /// ```
    /// use futures_util::StreamExt;
    /// use tokio::time::{Duration, sleep};
    ///
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)]
    /// # async fn main() {
    /// let pool = permit_pool::Pool::new(2);
    /// let naps = pool.map([30, 10], |ms| async move {
    ///     sleep(Duration::from_millis(ms)).await;
    ///     ms
    /// });
    /// assert_eq!(naps.unordered().collect::<Vec<_>>().await, [Ok(10), Ok(30)]);
    /// # }
    /// ```
    #[must_use = "a stream does nothing until it is polled"]
    pub fn unordered(self) -> impl FusedStream<Item = Result<O, PoolError>> + Unpin {
        Box::pin(Unordered::new(self.runner()))
    }

    /// Passes each result to `body`, one at a time and as they finish. Jobs keep running while the
    /// body awaits, until the [window](Self::window) is full.
    ///
    /// ```
    /// # smol::block_on(async {
    /// let pool = permit_pool::Pool::new(8);
    /// let squares = pool.map(1..=3, |n| async move { n * n });
    /// squares.for_each(|square| async move { println!("{square:?}") }).await;
    /// # });
    /// ```
    pub fn for_each<B, BodyFut>(self, mut body: B) -> impl Future<Output = ()>
    where
        B: FnMut(Result<O, PoolError>) -> BodyFut,
        BodyFut: Future<Output = ()>,
    {
        let mut state = ForEach::new(Box::pin(self.runner()));
        poll_fn(move |cx| state.poll(&mut body, Ok::<(), Infallible>, cx).map(drop))
    }

    /// Like [`for_each`](Self::for_each), but the body's first error drops the jobs and is returned.
    pub fn try_for_each<B, BodyFut, E>(self, mut body: B) -> impl Future<Output = Result<(), E>>
    where
        B: FnMut(Result<O, PoolError>) -> BodyFut,
        BodyFut: Future<Output = Result<(), E>>,
    {
        let mut state = ForEach::new(Box::pin(self.runner()));
        poll_fn(move |cx| state.poll(&mut body, identity, cx))
    }
}

/// Every result, in input order.
impl<P, I, F, X, W, G, R, T, Fut, O> IntoFuture for Map<P, I, F, X, W, G, R>
where
    P: PoolHandle,
    I: Stream<Item = T>,
    F: FnMut(T) -> Fut,
    Fut: Future<Output = O>,
    X: Future,
    W: Watch<O>,
    G: Weigh<T>,
    R: MapRetry<T, O>,
{
    type Output = Vec<Result<O, PoolError>>;
    type IntoFuture = Collect<P, I, F, X, W, G, R, T, Fut, O>;

    fn into_future(self) -> Self::IntoFuture {
        Collect(Collecting::new(Box::pin(self.runner())))
    }
}

/// The future of an awaited [`Map`]. It cannot be named but as `IntoFuture::IntoFuture`.
#[must_use = "a map starts nothing by itself: `.await` this, or pass it to your runtime's `spawn`"]
#[expect(
    clippy::type_complexity,
    reason = "each parameter must stay a parameter"
)]
pub struct Collect<P: PoolHandle, I, F, X, W, G, R, T, Fut, O>(
    Collecting<HeapRunner<P, I, F, X, W, G, R, T, Fut>, O>,
);

impl<P, I, F, X, W, G, R, T, Fut, O> Future for Collect<P, I, F, X, W, G, R, T, Fut, O>
where
    P: PoolHandle,
    I: Stream<Item = T>,
    F: FnMut(T) -> Fut,
    Fut: Future<Output = O>,
    X: Future,
    W: Watch<O>,
    G: Weigh<T>,
    R: MapRetry<T, O>,
{
    type Output = Vec<Result<O, PoolError>>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.get_mut().0.poll(cx)
    }
}

impl<P: PoolHandle, I, F, X, W, G, R, T, Fut, O> fmt::Debug
    for Collect<P, I, F, X, W, G, R, T, Fut, O>
{
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Collect").finish_non_exhaustive()
    }
}

/// `Result`, and nothing else.
#[diagnostic::on_unimplemented(
    message = "`fail_fast` needs jobs that return a `Result`, and these return `{Self}`"
)]
pub trait IsResult {
    type Value;
    type Error;

    #[doc(hidden)]
    fn into_result(self) -> Result<Self::Value, Self::Error>;
}

impl<U, E> IsResult for Result<U, E> {
    type Value = U;
    type Error = E;

    fn into_result(self) -> Self {
        self
    }
}

type Boxed<D> = Pin<Box<D>>;
