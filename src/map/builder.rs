use core::fmt;

use futures_core::Stream;

use super::{Iter, NoRetry, Unweighted};
use crate::{
    bounds,
    clock::Timer,
    policy::{Retry, RetryWhen},
    pool::{Job, NoSignal, Pool, PoolClock, PoolHandle, Unwatched},
};

/// A job for each input, from [`Pool::map`] or [`Pool::map_stream`]. Choose how to take the results:
///
/// | form | gives | order |
/// |---|---|---|
/// | `.await` | a `Vec` of every result | input |
/// | `fail_fast()` | a `Vec`, or the first error | input |
/// | `ordered()` | a stream | input |
/// | `unordered()` | a stream | as they finish |
/// | `for_each(..)`, `try_for_each(..)` | each result to a body, while jobs keep running | as they finish |
/// | [`inline::<N>()`](Self::inline) | a stream, with no allocator | as they finish |
///
/// ```
/// use permit_pool::Pool;
///
/// # smol::block_on(async {
/// let pool = Pool::new(2);
/// let squares = pool.map(1..=3, |n| async move { n * n }).await;
/// assert_eq!(squares, [Ok(1), Ok(4), Ok(9)]);
/// # });
/// ```
///
/// The jobs run inside the task that polls the map, under the pool's limit, which they share with
/// everything else that uses the pool. Inputs are pulled lazily, at most one ahead, and `f` is
/// called only once its job has a slot.
///
/// After [`close`](Pool::close) or [`clear`](Pool::clear) a map starts no more inputs, and delivers
/// the jobs that were running. If inputs are left, a stream then yields that error once and ends,
/// and a `Vec` holds it for each of them. A [`cancel_on`](Job::cancel_on) signal does the same, but
/// drops the running jobs, whose results are then `Cancelled`.
///
/// A map is `IntoFuture`: to pass it to a runtime's `spawn`, call `.into_future()`.
///
/// Dropping a map, or a panic inside it, drops its jobs and gives every slot back at once.
///
/// # Streams run only while they are polled
///
/// While the consumer of a stream awaits something else, the running jobs stand still and keep
/// their slots and locks. The slot of the item just yielded is free, but waiting for anything else
/// that those jobs hold is a deadlock. `for_each` has no such hazard.
#[must_use = "a map starts nothing by itself: `.await` it, or choose a form such as `ordered()`"]
pub struct Map<P: PoolHandle, I, F, X = NoSignal, W = Unwatched, G = Unweighted, R = NoRetry> {
    pub(super) job: Job<P, X, W>,
    pub(super) inputs: I,
    pub(super) f: F,
    pub(super) weigher: G,
    pub(super) retry: R,
    pub(super) window: Option<usize>,
}

impl<P: PoolHandle, X: Future, W> Job<P, X, W> {
    /// [`Pool::map`], with these options for each job.
    pub fn map<I, F, Fut>(self, inputs: I, f: F) -> Map<P, Iter<I::IntoIter>, F, X, W>
    where
        I: IntoIterator,
        F: FnMut(I::Item) -> Fut,
        Fut: Future,
    {
        self.map_stream(Iter(inputs.into_iter()), f)
    }

    /// [`Pool::map_stream`], with these options for each job.
    pub fn map_stream<I, F, Fut>(self, inputs: I, f: F) -> Map<P, I, F, X, W>
    where
        I: Stream,
        F: FnMut(I::Item) -> Fut,
        Fut: Future,
    {
        Map {
            job: self,
            inputs,
            f,
            weigher: Unweighted,
            retry: NoRetry,
            window: None,
        }
    }
}

impl<C: PoolClock> Pool<C> {
    /// Runs `f` on each input, as many at a time as the pool allows. See [`Map`] for the forms.
    ///
    /// ```
    /// # smol::block_on(async {
    /// let pool = permit_pool::Pool::new(2);
    /// let lengths = pool.map(["a", "bcd"], |word| async move { word.len() }).await;
    /// assert_eq!(lengths, [Ok(1), Ok(3)]);
    /// # });
    /// ```
    pub fn map<I, F, Fut>(&self, inputs: I, f: F) -> Map<&Self, Iter<I::IntoIter>, F>
    where
        I: IntoIterator,
        F: FnMut(I::Item) -> Fut,
        Fut: Future,
    {
        self.job().map(inputs, f)
    }

    /// Like [`map`](Self::map), for inputs that arrive over time. A map that is waiting for an input
    /// notices `close` and `clear` only when it is next polled.
    ///
    /// ```
    /// # smol::block_on(async {
    /// let pool = permit_pool::Pool::new(2);
    /// let (orders, inbox) = smol::channel::unbounded();
    /// orders.send(7).await.unwrap();
    /// drop(orders);
    /// assert_eq!(pool.map_stream(inbox, |n| async move { n + 1 }).await, [Ok(8)]);
    /// # });
    /// ```
    pub fn map_stream<I, F, Fut>(&self, inputs: I, f: F) -> Map<&Self, I, F>
    where
        I: Stream,
        F: FnMut(I::Item) -> Fut,
        Fut: Future,
    {
        self.job().map_stream(inputs, f)
    }
}

impl<P: PoolHandle, I: Stream, F, X, W, G, R> Map<P, I, F, X, W, G, R> {
    /// Allows at most `window` jobs that have started and whose results have not been handed over.
    ///
    /// By default the running jobs are bounded by the pool's limit alone. Beside them, 128 for each
    /// unit of the limit may be finished and held back, or be between attempts, but no fewer than
    /// 1,024 and no more than 65,536. The forms that make a `Vec` hold back any number of results.
    /// Room is allocated only as it is used.
    ///
    /// # Panics
    ///
    /// If `window` is 0.
    #[track_caller]
    pub fn window(mut self, window: usize) -> Self {
        bounds::check("a map's window", window, 1, usize::MAX);
        self.window = Some(window);
        self
    }

    /// Gives each job its own [weight](Job::weight). One that is too heavy gets `TooHeavy` as its
    /// result, and the rest go on.
    ///
    /// ```
    /// # smol::block_on(async {
    /// let kib_in_flight = permit_pool::Pool::new(100);
    /// let uploads = kib_in_flight.map([60, 500, 70], |kib| async move { kib });
    /// let sent = uploads.weight_by(|&kib| kib).await;
    /// assert!(matches!(sent[..], [Ok(60), Err(_), Ok(70)]));
    /// # });
    /// ```
    pub fn weight_by<H: FnMut(&I::Item) -> u32>(self, weigh: H) -> Map<P, I, F, X, W, H, R> {
        let Self {
            job,
            inputs,
            f,
            retry,
            window,
            ..
        } = self;
        Map {
            job,
            inputs,
            f,
            weigher: weigh,
            retry,
            window,
        }
    }

    /// Tries each failed job again, as [`Pool::retry`] does, with a clone of its input. Other inputs
    /// use the slot meanwhile. Use it only for work that is safe to do twice.
    pub fn retry<V, Fut, U, E>(self, retry: Retry<V>) -> Map<P, I, F, X, W, G, Retry<V>>
    where
        P::Clock: Timer,
        I::Item: Clone,
        F: FnMut(I::Item) -> Fut,
        Fut: Future<Output = Result<U, E>>,
        V: RetryWhen<E>,
    {
        let Self {
            job,
            inputs,
            f,
            weigher,
            window,
            ..
        } = self;
        Map {
            job,
            inputs,
            f,
            weigher,
            retry,
            window,
        }
    }
}

impl<P: PoolHandle, I, F, X, W, G, R> fmt::Debug for Map<P, I, F, X, W, G, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Map")
            .field("job", &self.job)
            .field("window", &self.window)
            .finish_non_exhaustive()
    }
}
