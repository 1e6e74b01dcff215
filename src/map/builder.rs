use core::fmt;

use futures_core::Stream;

use super::{Extras, Iter, NoRetry, RateCost, Unweighted};
use crate::{
    bounds::{self, InvalidSetting},
    clock::Timer,
    policy::{Retry, RetryWhen},
    pool::{Job, NoSignal, Pool, PoolClock, PoolHandle, Unwatched, Watch},
    queue::Priority,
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
/// | `for_each_mut(..)`, `try_for_each_mut(..)` | the same, to an `async` closure that may borrow mutably | as they finish |
/// | `for_each_ordered(..)`, `try_for_each_ordered(..)`, `try_fold_ordered(..)` | the same | input |
/// | [`inline::<N>()`](Self::inline) | a stream, with no allocator | as they finish |
/// | [`for_each_inline::<N>(..)`](Self::for_each_inline), `try_for_each_inline` | each result to a body, with no allocator | as they finish |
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
/// After [`close`](Pool::close), [`shutdown`](Pool::shutdown) or [`clear`](Pool::clear) a map starts no more inputs, and delivers
/// the jobs that were running. If inputs are left, a stream then yields that error once and ends,
/// and a `Vec` holds it for each of them. A [`cancel_on`](Job::cancel_on) signal does the same, but
/// drops the running jobs, whose results are then `Cancelled`. A `Vec` has just one error for all
/// the rest if their `size_hint` was endless at the start, or, after a signal or a shutdown, once
/// they are not ready. [`label_by`](Self::label_by) and [`on_unstarted`](Self::on_unstarted) tell
/// which inputs are which.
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
///
/// ```
/// use futures_util::StreamExt;
/// use tokio::{sync::Mutex, time::{Duration, sleep, timeout}};
///
/// #[tokio::main(flavor = "current_thread", start_paused = true)]
/// async fn main() {
///     let (pool, saved) = (permit_pool::Pool::new(2), Mutex::new(0));
///     let query = |_| async {
///         let _connection = saved.lock().await;
///         sleep(Duration::from_millis(10)).await;
///     };
///
///     let mut rows = pool.map(0..2, query).unordered();
///     rows.next().await;
///     assert!(timeout(Duration::from_secs(60), saved.lock()).await.is_err()); // the second job has it
///     drop(rows);
///
///     pool.map(0..2, query).for_each(|_| async { *saved.lock().await += 1 }).await;
///     assert_eq!(*saved.lock().await, 2);
/// }
/// ```
///
/// The time from an item to the next poll counts against no job's timeouts or time limit, so a slow
/// consumer fails no job. Backoffs and delays do go on. So do the timeouts once the stream has returned
/// `Pending`, since it cannot tell waiting from being set aside, as by `ready_chunks` or a slow branch
/// of a `select!`. In a pool without a clock, a map that is kept and not polled holds up less urgent
/// jobs.
///
/// # A stream lets less urgent jobs in
///
/// Before it yields, a stream frees that job's slot and leaves the queue, because its consumer may need
/// the pool. Whoever is queued gets the slot, even at a lower priority. `for_each` and an awaited map
/// keep their turn.
///
/// ```
/// use futures_util::{StreamExt, future::join};
/// use permit_pool::{Pool, Priority::{High, Low}};
/// use std::cell::RefCell;
///
/// #[tokio::main(flavor = "current_thread")]
/// async fn main() {
///     let (pool, log) = (Pool::new(1), &RefCell::new(String::new()));
///     let work = |name| async move {
///         log.borrow_mut().push(name);
///         tokio::task::yield_now().await;
///     };
///     let urgent = pool.job().priority(High).map(['H', 'H'], work).unordered();
///     join(urgent.count(), pool.job().priority(Low).spawn_limited(work('L'))).await.1.unwrap();
///     assert_eq!(log.take(), "HLH");
/// }
/// ```
#[must_use = "a map starts nothing by itself: `.await` it, or choose a form such as `ordered()`"]
pub struct Map<
    P: PoolHandle,
    I,
    F,
    X = NoSignal,
    W = Unwatched,
    G = Unweighted,
    R = NoRetry,
    E = Extras,
> {
    pub(super) job: Job<P, X, W>,
    pub(super) inputs: I,
    pub(super) f: F,
    pub(super) weigher: G,
    pub(super) retry: R,
    pub(super) extras: E,
    pub(super) bounds: Bounds,
}

/// `None` is the default.
#[derive(Clone, Copy, Default)]
pub(super) struct Bounds {
    pub(super) window: Option<usize>,
    pub(super) look_ahead: Option<usize>,
}

/// `W: Watch<Self::Output>`, so that a wrong `report` is an error where the map is made. Put that way round,
/// rustc would infer the output from the closure, and then blame the job.
pub trait WatchedBy<W> {}

impl<Fut: Future, W: Watch<Fut::Output>> WatchedBy<W> for Fut {}

impl Bounds {
    pub(super) fn narrow_window(&mut self, most: usize) {
        self.window = Some(self.window.map_or(most, |window| window.min(most)));
    }
}

impl<P: PoolHandle, X: Future, W> Job<P, X, W> {
    /// [`Pool::map`], with these options for each job.
    pub fn map<I, F, Fut>(self, inputs: I, f: F) -> Map<P, Iter<I::IntoIter>, F, X, W>
    where
        I: IntoIterator,
        F: FnMut(I::Item) -> Fut,
        Fut: Future + WatchedBy<W>,
    {
        self.map_stream(Iter(inputs.into_iter()), f)
    }

    /// [`Pool::map_stream`], with these options for each job.
    pub fn map_stream<I, F, Fut>(self, inputs: I, f: F) -> Map<P, I, F, X, W>
    where
        I: Stream,
        F: FnMut(I::Item) -> Fut,
        Fut: Future + WatchedBy<W>,
    {
        Map {
            job: self,
            inputs,
            f,
            weigher: Unweighted,
            retry: NoRetry,
            extras: Extras::NONE,
            bounds: Bounds::default(),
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

    /// Like [`map`](Self::map), for inputs that arrive over time.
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

impl<P: PoolHandle, I: Stream, F, X, W, G, R, D> Map<P, I, F, X, W, G, R, D> {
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
    pub fn window(self, window: usize) -> Self {
        bounds::owned_or_panic(self.try_window(window))
    }

    /// Like [`window`](Self::window), but returns an error where that panics.
    pub fn try_window(mut self, window: usize) -> Result<Self, InvalidSetting> {
        bounds::try_check("a map's window", window, 1, usize::MAX)?;
        self.bounds.window = Some(window);
        Ok(self)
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
    pub fn weight_by<H: FnMut(&I::Item) -> u32>(self, weigh: H) -> Map<P, I, F, X, W, H, R, D> {
        self.rebuild(|_, retry, extras| (weigh, retry, extras))
    }

    /// Tries each failed job again, as [`Pool::retry`] does, with a clone of its input. Other inputs
    /// use the slot meanwhile. Use it only for work that is safe to do twice.
    pub fn retry<V, Fut, U, E>(self, retry: Retry<V>) -> Map<P, I, F, X, W, G, Retry<V>, D>
    where
        P::Clock: Timer,
        I::Item: Clone,
        F: FnMut(I::Item) -> Fut,
        Fut: Future<Output = Result<U, E>>,
        V: RetryWhen<E>,
    {
        self.rebuild(|weigher, _, extras| (weigher, retry, extras))
    }

    pub(super) fn with_extras<E>(self, change: impl FnOnce(D) -> E) -> Map<P, I, F, X, W, G, R, E> {
        self.rebuild(|weigher, retry, extras| (weigher, retry, change(extras)))
    }

    fn rebuild<H, V, E>(
        self,
        change: impl FnOnce(G, R, D) -> (H, V, E),
    ) -> Map<P, I, F, X, W, H, V, E> {
        let (weigher, retry, extras) = change(self.weigher, self.retry, self.extras);
        Map {
            job: self.job,
            inputs: self.inputs,
            f: self.f,
            weigher,
            retry,
            extras,
            bounds: self.bounds,
        }
    }
}

#[expect(clippy::type_complexity, reason = "each closure shows in the type")]
impl<P: PoolHandle, I: Stream, F, X, W, G, R, C, K, L, U>
    Map<P, I, F, X, W, G, R, Extras<C, K, L, U>>
{
    /// Gives each job its own [cost](Job::cost) on `meter`. Call it once for each meter. A job that
    /// costs too much gets `TooCostly` as its result, and the rest go on.
    ///
    /// ```
    /// use permit_pool::{Meter, Pool, Quota, clock::ManualClock};
    ///
    /// const BYTES: Meter = Meter::new("bytes");
    /// let pool = Pool::builder(8).clock(ManualClock::new()).meter(BYTES, Quota::per_second(9).burst(9)).build();
    /// let sent = pool.map(["abc", "de"], |text| async move { text }).cost_by(BYTES, |text| text.len() as u32);
    /// assert_eq!(smol::block_on(sent.into_future()), [Ok("abc"), Ok("de")]);
    /// assert_eq!(pool.meter_available(BYTES), Ok(4));
    /// ```
    #[cfg(feature = "alloc")]
    pub fn cost_by<H>(
        self,
        meter: crate::Meter,
        cost: H,
    ) -> Map<P, I, F, X, W, G, R, Extras<(C, crate::Meter, H), K, L, U>>
    where
        P::Clock: Timer,
        H: FnMut(&I::Item) -> u32,
    {
        self.with_extras(|extras| extras.and_set(meter, cost))
    }

    /// Gives each job its own [cost on a rate](Job::rate_cost). A job that costs too much gets
    /// `TooCostlyForRate` as its result, and the rest go on.
    ///
    /// ```
    /// use permit_pool::{Pool, Quota, clock::ManualClock};
    ///
    /// let pool = Pool::builder(8).clock(ManualClock::new()).rate(Quota::per_second(9).burst(9)).build();
    /// let sent = pool.map(["abc", "de"], |text| async move { text }).rate_cost_by(|text| text.len() as u32);
    /// assert_eq!(smol::block_on(sent.into_future()), [Ok("abc"), Ok("de")]);
    /// assert_eq!(pool.rate_available(), Some(4));
    /// ```
    pub fn rate_cost_by<H>(
        self,
        cost: H,
    ) -> Map<P, I, F, X, W, G, R, Extras<(C, RateCost, H), K, L, U>>
    where
        P::Clock: Timer,
        H: FnMut(&I::Item) -> u32,
    {
        self.with_extras(|extras| extras.and_set(RateCost, cost))
    }

    /// Gives each job its own [priority](Job::priority), against the pool's other jobs. A map pulls its
    /// inputs in order, so one passes another only if they both wait for a key, under `key_by`.
    ///
    /// ```
    /// use permit_pool::{Pool, Priority};
    ///
    /// let pool = Pool::new(2);
    /// let pages = pool.map([0, 3], |depth| async move { depth });
    /// let pages = pages.priority_by(|&depth| if depth < 2 { Priority::High } else { Priority::Low });
    /// assert_eq!(smol::block_on(pages.into_future()), [Ok(0), Ok(3)]);
    /// ```
    pub fn priority_by<H>(
        self,
        priority: H,
    ) -> Map<P, I, F, X, W, G, R, Extras<(C, (), H), K, L, U>>
    where
        H: FnMut(&I::Item) -> Priority,
    {
        self.with_extras(|extras| extras.and_set((), priority))
    }

    /// Says which input each result belongs to, errors too: every form but `fail_fast` then gives
    /// `(label, result)`. The label is made as the input is pulled, and `Clone::clone` will do.
    ///
    /// Every input that is pulled gets one such pair, even if it never starts. There is no error for
    /// inputs that were never pulled: they are still in the source.
    ///
    /// ```
    /// use futures_util::StreamExt;
    ///
    /// # smol::block_on(async {
    /// let pool = permit_pool::Pool::new(100);
    /// let uploads = pool.map([("a.txt", 60), ("b.iso", 500)], |_| async {}).weight_by(|file| file.1);
    /// let mut uploads = uploads.label_by(|file| file.0).unordered();
    /// assert_eq!(uploads.next().await, Some(("a.txt", Ok(()))));
    /// assert!(matches!(uploads.next().await, Some(("b.iso", Err(_)))));
    /// # });
    /// ```
    pub fn label_by<Label, H>(self, label: H) -> Map<P, I, F, X, W, G, R, Extras<C, K, (H,), U>>
    where
        H: FnMut(&I::Item) -> Label,
    {
        self.with_extras(
            |Extras {
                 costs,
                 key,
                 unstarted,
                 ..
             }| Extras {
                costs,
                key,
                label: (label,),
                unstarted,
            },
        )
    }

    /// Hands back each input that was pulled and never started: because it was refused, or because
    /// the map was stopped, cancelled or dropped. Its result is still the error.
    ///
    /// So each input either reaches the map's closure, comes here, or is still in the source.
    ///
    /// To keep the inputs that were never pulled, lend the map `&mut source`. A map that is awaited for
    /// a `Vec`, though, pulls the rest after a stop, to give each its error.
    ///
    /// ```
    /// use futures_util::{FutureExt, StreamExt};
    ///
    /// let (pool, mut source, mut unstarted) = (permit_pool::Pool::new(1), 0..5, Vec::new());
    /// let map = pool.map(&mut source, |_| std::future::pending::<()>());
    /// let mut results = map.on_unstarted(|n| unstarted.push(n)).unordered();
    /// assert_eq!(results.next().now_or_never(), None);
    /// drop(results);
    /// assert_eq!((unstarted, source), (vec![1], 2..5));
    /// ```
    pub fn on_unstarted<H>(self, hand_back: H) -> Map<P, I, F, X, W, G, R, Extras<C, K, L, (H,)>>
    where
        H: FnMut(I::Item),
    {
        self.with_extras(
            |Extras {
                 costs, key, label, ..
             }| Extras {
                costs,
                key,
                label,
                unstarted: (hand_back,),
            },
        )
    }
}

impl<P: PoolHandle, I, F, X, W, G, R, E> fmt::Debug for Map<P, I, F, X, W, G, R, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Map")
            .field("job", &self.job)
            .field("window", &self.bounds.window)
            .finish_non_exhaustive()
    }
}
