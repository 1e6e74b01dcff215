//! The forms that allocate. Each boxes its runner, so none needs pinning.

mod collect;
mod for_each;
mod ordered;

use alloc::{boxed::Box, vec::Vec};
use core::{
    cell::Cell,
    convert::{Infallible, identity},
    fmt,
    future::poll_fn,
    pin::Pin,
    task::{Context, Poll},
};

use futures_core::{FusedStream, Stream};

use crate::map::entries::heap::HeapEntries;
use crate::map::{
    IsResult, Iter, Map, MapExtras, MapRetry, Weigh,
    entries::entry::Entry,
    forms::unordered::Unordered,
    runner::{Form, Runner},
};
use crate::pool::{PoolClock, PoolError, PoolHandle, SharedPool, Watch};
use collect::Collecting;
use for_each::{ForEach, undelivered};
use ordered::Ordered;

type HeapRunner<P, I, F, X, W, G, R, D, T, L, Fut> = Runner<(
    P,
    I,
    F,
    X,
    W,
    G,
    R,
    D,
    T,
    L,
    HeapEntries<Entry<P, T, L, Fut>>,
)>;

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

impl<P, I, F, X, W, G, R, D, T, L, Fut, O, V> Map<P, I, F, X, W, G, R, D>
where
    P: PoolHandle,
    I: Stream<Item = T>,
    F: FnMut(T) -> Fut,
    Fut: Future<Output = O>,
    X: Future,
    W: Watch<O>,
    G: Weigh<T>,
    R: MapRetry<T, O>,
    D: MapExtras<P, T, O, Label = L, Item = V>,
{
    fn runner(self, form: Form) -> HeapRunner<P, I, F, X, W, G, R, D, T, L, Fut> {
        Runner::new(self, HeapEntries::new(), form)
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
    pub fn ordered(self) -> impl FusedStream<Item = V> + Unpin {
        Ordered::new(Box::pin(self.runner(Form::Stream)))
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
    pub fn unordered(self) -> impl FusedStream<Item = V> + Unpin {
        Box::pin(Unordered::new(self.runner(Form::Stream)))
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
        B: FnMut(V) -> BodyFut,
        BodyFut: Future<Output = ()>,
    {
        let mut state = ForEach::new(self.runner(Form::ForEach), false);
        poll_fn(move |cx| state.poll(&mut body, Ok::<(), Infallible>, cx).map(drop))
    }

    /// Like [`for_each`](Self::for_each), but the body's first error drops the jobs and is returned.
    pub fn try_for_each<B, BodyFut, E>(self, mut body: B) -> impl Future<Output = Result<(), E>>
    where
        B: FnMut(V) -> BodyFut,
        BodyFut: Future<Output = Result<(), E>>,
    {
        let mut state = ForEach::new(self.runner(Form::ForEach), false);
        poll_fn(move |cx| state.poll(&mut body, identity, cx))
    }

    /// Like [`for_each`](Self::for_each), for an `async` closure, which may borrow mutably.
    ///
    /// The compiler cannot yet prove a task `Send` if such a closure borrows, or is passed references.
    /// In a spawned task, `move` what it needs into it, or use
    /// [`try_fold_ordered`](Self::try_fold_ordered).
    ///
    /// ```
    /// # smol::block_on(async {
    /// let (pool, mut sum) = (permit_pool::Pool::new(8), 0);
    /// pool.map(1..=3, |n| async move { n * n }).for_each_mut(async |square| sum += square.unwrap()).await;
    /// assert_eq!(sum, 14);
    /// # });
    /// ```
    pub fn for_each_mut(self, body: impl AsyncFnMut(V)) -> impl Future<Output = ()> {
        undelivered(self.runner(Form::ForEach), false).for_each(body)
    }

    /// Like [`try_for_each`](Self::try_for_each), for an `async` closure, which may borrow mutably.
    pub fn try_for_each_mut<E>(
        self,
        body: impl AsyncFnMut(V) -> Result<(), E>,
    ) -> impl Future<Output = Result<(), E>> {
        undelivered(self.runner(Form::ForEach), false).try_for_each(body)
    }

    /// Like [`for_each_mut`](Self::for_each_mut), in input order. Jobs keep running while the body
    /// awaits and while a slow job holds results back, until the [window](Self::window) is full.
    pub fn for_each_ordered(self, body: impl AsyncFnMut(V)) -> impl Future<Output = ()> {
        undelivered(self.runner(Form::ForEach), true).for_each(body)
    }

    /// Like [`for_each_ordered`](Self::for_each_ordered), but the body's first error drops the jobs
    /// and is returned.
    ///
    /// ```
    /// use smol::io::AsyncWriteExt;
    ///
    /// # smol::block_on(async {
    /// let (pool, mut file) = (permit_pool::Pool::new(8), Vec::new());
    /// let lines = pool.map(1..=3, |n| async move { format!("line {n}\n") });
    /// lines.try_for_each_ordered(async |line| file.write_all(line.unwrap().as_bytes()).await).await?;
    /// assert_eq!(file, b"line 1\nline 2\nline 3\n");
    /// # Ok::<(), std::io::Error>(()) }).unwrap();
    /// ```
    pub fn try_for_each_ordered<E>(
        self,
        body: impl AsyncFnMut(V) -> Result<(), E>,
    ) -> impl Future<Output = Result<(), E>> {
        undelivered(self.runner(Form::ForEach), true).try_for_each(body)
    }

    /// Like [`try_for_each_ordered`](Self::try_for_each_ordered), but each call of `body` is given
    /// `state` and gives it back. That may be a mutable borrow, in a spawned task too.
    ///
    /// ```
    /// use smol::io::AsyncWriteExt;
    ///
    /// let task = smol::spawn(async {
    ///     let (pool, mut file) = (permit_pool::Pool::new(8), Vec::new());
    ///     let words = pool.map(["a", "b"], |word| async move { word });
    ///     words.try_fold_ordered(&mut file, |file, word| async move {
    ///         file.write_all(word.unwrap().as_bytes()).await.map(|()| file)
    ///     }).await?;
    ///     std::io::Result::Ok(file)
    /// });
    /// assert_eq!(smol::block_on(task).unwrap(), b"ab");
    /// ```
    pub fn try_fold_ordered<S, B, BodyFut, E>(
        self,
        state: S,
        mut body: B,
    ) -> impl Future<Output = Result<S, E>>
    where
        B: FnMut(S, V) -> BodyFut,
        BodyFut: Future<Output = Result<S, E>>,
    {
        let (mut results, state) = (
            ForEach::new(self.runner(Form::ForEach), true),
            Cell::new(Some(state)),
        );
        poll_fn(move |cx| {
            let take = || state.take().expect("a fold was polled after it had ended");
            let give_back = |output: Result<S, E>| output.map(|next| state.set(Some(next)));
            results
                .poll(&mut |result| body(take(), result), give_back, cx)
                .map_ok(|()| take())
        })
    }
}

impl<P, I, F, X, W, G, R, D, T, Fut, O> Map<P, I, F, X, W, G, R, D>
where
    P: PoolHandle,
    I: Stream<Item = T>,
    F: FnMut(T) -> Fut,
    Fut: Future<Output = O>,
    X: Future,
    W: Watch<O>,
    G: Weigh<T>,
    R: MapRetry<T, O>,
    D: MapExtras<P, T, O, Label = (), Item = Result<O, PoolError>>,
{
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
        collect::fail_fast(Box::pin(self.runner(Form::Vec)), O::into)
    }
}

/// Every result, in input order.
impl<P, I, F, X, W, G, R, D, T, L, Fut, O, V> IntoFuture for Map<P, I, F, X, W, G, R, D>
where
    P: PoolHandle,
    I: Stream<Item = T>,
    F: FnMut(T) -> Fut,
    Fut: Future<Output = O>,
    X: Future,
    W: Watch<O>,
    G: Weigh<T>,
    R: MapRetry<T, O>,
    D: MapExtras<P, T, O, Label = L, Item = V>,
{
    type Output = Vec<V>;
    type IntoFuture = Collect<P, I, F, X, W, G, R, D, T, L, Fut, V>;

    fn into_future(self) -> Self::IntoFuture {
        Collect(Collecting::new(Box::pin(self.runner(Form::Vec))))
    }
}

/// The future of an awaited [`Map`]. It cannot be named but as `IntoFuture::IntoFuture`.
#[must_use = "a map starts nothing by itself: `.await` this, or pass it to your runtime's `spawn`"]
#[expect(
    clippy::type_complexity,
    reason = "each parameter must stay a parameter"
)]
pub struct Collect<P: PoolHandle, I, F, X, W, G, R, D, T, L, Fut, V>(
    Collecting<HeapRunner<P, I, F, X, W, G, R, D, T, L, Fut>, V>,
);

impl<P, I, F, X, W, G, R, D, T, L, Fut, O, V> Future
    for Collect<P, I, F, X, W, G, R, D, T, L, Fut, V>
where
    P: PoolHandle,
    I: Stream<Item = T>,
    F: FnMut(T) -> Fut,
    Fut: Future<Output = O>,
    X: Future,
    W: Watch<O>,
    G: Weigh<T>,
    R: MapRetry<T, O>,
    D: MapExtras<P, T, O, Label = L, Item = V>,
{
    type Output = Vec<V>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.get_mut().0.poll(cx)
    }
}

impl<P: PoolHandle, I, F, X, W, G, R, D, T, L, Fut, V> fmt::Debug
    for Collect<P, I, F, X, W, G, R, D, T, L, Fut, V>
{
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Collect").finish_non_exhaustive()
    }
}

type Boxed<D> = Pin<Box<D>>;
