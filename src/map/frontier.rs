//! Work that finds more work.

use core::{
    cell::Cell,
    error::Error,
    fmt,
    pin::Pin,
    task::{Context, Poll, Waker},
};
use std::collections::VecDeque;

use futures_core::{FusedStream, Stream};

use crate::sync::{Arc, AtomicUsize, Mutex, Ordering::Relaxed};

/// Inputs for a [map](crate::Pool::map_stream) whose jobs add inputs, as a crawler's do. It is a
/// stream of each input with a [`Feed`], first in, first out.
///
/// It ends when it is empty and no `Feed` is left, that is, when no job could add more. So a result
/// or a label must not keep its job's `Feed`. It does not look for repeats: push each input once.
///
/// ```
/// use permit_pool::{Frontier, Pool};
///
/// # smol::block_on(async {
/// let pool = Pool::new(4);
/// let visited = pool.map_stream(Frontier::new([1]), |(n, feed)| async move {
///     for child in [2 * n, 2 * n + 1].into_iter().filter(|&child| child < 8) {
///         feed.push(child).expect("there is no bound");
///     }
///     n
/// });
/// assert_eq!(visited.await, [1, 2, 3, 4, 5, 6, 7].map(Ok));
/// # });
/// ```
///
/// To keep what is left when a map is stopped, lend it `&mut frontier`, and afterwards call
/// [`into_inputs`](Self::into_inputs).
///
/// With `retry`, each attempt gets a clone of the input and the feed, and what a failed attempt pushed
/// stays pushed.
#[must_use = "a frontier does nothing until a map takes inputs from it"]
pub struct Frontier<T>(Arc<Mutex<FrontierState<T>>>);

/// Adds inputs to the [`Frontier`] that it came from, which does not end until this and its clones
/// are dropped.
pub struct Feed<T>(Arc<Mutex<FrontierState<T>>>);

struct FrontierState<T> {
    inputs: VecDeque<T>,
    max_queued: usize,
    /// With a bound: the inputs that maps have pulled, and that wait for their keys.
    unstarted: Option<Arc<AtomicUsize>>,
    feeds: usize,
    /// Whether the `Frontier` is gone.
    is_closed: bool,
    /// Cloned, woken and dropped outside the lock.
    waker: Option<Waker>,
}

/// Counts an input against its frontier's bound while it waits in a map. Relaxed: it guards no data.
///
/// A map sees only a `Stream`, which may be a frontier behind a reference or an adapter. So a bounded
/// frontier leaves its count with the thread as it gives an input, and the map picks that up.
pub(super) struct Unstarted(Arc<AtomicUsize>);

std::thread_local! {
    static LAST_PULL: Cell<Option<Arc<AtomicUsize>>> = const { Cell::new(None) };
}

/// A thread that is ending counts nothing.
fn replace_last_pull(count: Option<Arc<AtomicUsize>>) -> Option<Arc<AtomicUsize>> {
    LAST_PULL.try_with(|last| last.replace(count)).ok()?
}

impl Unstarted {
    pub(super) fn forget_last_pull() {
        replace_last_pull(None);
    }

    /// If a bounded frontier has given an input since `forget_last_pull`.
    pub(super) fn of_last_pull() -> Option<Self> {
        let count = replace_last_pull(None)?;
        count.fetch_add(1, Relaxed);
        Some(Self(count))
    }
}

impl Drop for Unstarted {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

impl<T> Frontier<T> {
    /// Makes a frontier that starts with `seeds`, and has no bound.
    pub fn new(seeds: impl IntoIterator<Item = T>) -> Self {
        Self(Arc::new(Mutex::new(FrontierState {
            inputs: seeds.into_iter().collect(),
            max_queued: usize::MAX,
            unstarted: None,
            feeds: 0,
            is_closed: false,
            waker: None,
        })))
    }

    /// Refuses a push while `max` inputs are waiting, here or in the look-ahead of a map on a pool
    /// with keys. Seeds are never refused.
    ///
    /// All keys share the bound, and seeds count against it, so a slow host can fill it. Store the
    /// inputs that are refused, and crawl them later.
    ///
    /// ```
    /// let frontier = permit_pool::Frontier::new(["a"]).max_queued(1);
    /// assert_eq!(frontier.feed().push("b").unwrap_err().into_input(), "b");
    /// assert_eq!(frontier.into_inputs(), ["a"]);
    /// ```
    pub fn max_queued(self, max: usize) -> Self {
        let mut state = self.0.lock();
        state.max_queued = max;
        state
            .unstarted
            .get_or_insert_with(|| Arc::new(AtomicUsize::new(0)));
        drop(state);
        self
    }

    /// A feed for adding inputs from outside the jobs.
    pub fn feed(&self) -> Feed<T> {
        Feed::new(&self.0)
    }

    /// How many inputs are waiting here.
    pub fn len(&self) -> usize {
        self.0.lock().inputs.len()
    }

    /// Whether no input is waiting here. A `Feed` may yet add one.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The inputs that no map has pulled, in order. Later pushes fail.
    ///
    /// To resume after a stop, save each label whose result is `Cancelled` or `Closed`, and then these.
    /// `shutdown` lets running jobs finish. `cancel_on` drops them, so they are among those to do again.
    ///
    /// ```
    /// use permit_pool::{Frontier, KeyedPool, PerKey, Pool, clock::TokioClock};
    /// use tokio::time::{Duration, sleep};
    ///
    /// #[tokio::main(flavor = "current_thread", start_paused = true)]
    /// async fn main() {
    ///     let hosts: KeyedPool<u32, _> = Pool::builder(4).clock(TokioClock::new()).build().keyed(PerKey::new(2));
    ///     let (mut frontier, mut left) = (Frontier::new(0..100), Vec::new());
    ///     hosts
    ///         .job()
    ///         .cancel_on(sleep(Duration::from_secs(3)))
    ///         .map_stream(&mut frontier, |_| sleep(Duration::from_secs(2)))
    ///         .key_by(|(page, _)| page / 10)
    ///         .label_by(|(page, _)| *page)
    ///         .for_each_mut(async |(page, result)| left.extend(result.is_err().then_some(page)))
    ///         .await;
    ///     left.extend(frontier.into_inputs());
    ///     left.sort();
    ///     assert!(left.into_iter().eq((2..10).chain(12..100))); // four were done
    /// }
    /// ```
    pub fn into_inputs(self) -> std::vec::Vec<T> {
        self.close().0.into()
    }

    fn close(&self) -> (VecDeque<T>, Option<Waker>) {
        let mut state = self.0.lock();
        state.is_closed = true;
        (core::mem::take(&mut state.inputs), state.waker.take())
    }
}

impl<T> Stream for Frontier<T> {
    type Item = (T, Feed<T>);

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let mut waker = None;
        loop {
            let mut state = self.0.lock();
            if let Some(input) = state.inputs.pop_front() {
                state.feeds += 1;
                replace_last_pull(state.unstarted.clone());
                return Poll::Ready(Some((input, Feed(self.0.clone()))));
            }
            if state.feeds == 0 {
                return Poll::Ready(None);
            }
            if waker.is_some() {
                core::mem::swap(&mut state.waker, &mut waker);
                return Poll::Pending;
            }
            drop(state);
            waker = Some(cx.waker().clone());
        }
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.len(), self.is_terminated().then_some(0))
    }
}

impl<T> FusedStream for Frontier<T> {
    fn is_terminated(&self) -> bool {
        let state = self.0.lock();
        state.inputs.is_empty() && state.feeds == 0
    }
}

impl<T> Drop for Frontier<T> {
    fn drop(&mut self) {
        drop(self.close());
    }
}

impl<T> Feed<T> {
    fn new(state: &Arc<Mutex<FrontierState<T>>>) -> Self {
        state.lock().feeds += 1;
        Self(state.clone())
    }

    /// Adds an input at the back of the frontier. It never waits.
    ///
    /// # Errors
    ///
    /// If the frontier is at its [bound](Frontier::max_queued), or has been dropped. The error
    /// holds the input.
    pub fn push(&self, input: T) -> Result<(), PushError<T>> {
        let mut state = self.0.lock();
        let unstarted = state
            .unstarted
            .as_ref()
            .map_or(0, |count| count.load(Relaxed));
        if state.is_closed || state.inputs.len() + unstarted >= state.max_queued {
            let max_queued = (!state.is_closed).then_some(state.max_queued);
            return Err(PushError { input, max_queued });
        }
        state.inputs.push_back(input);
        let waker = state.waker.take();
        drop(state);
        waker.into_iter().for_each(Waker::wake);
        Ok(())
    }
}

impl<T> Clone for Feed<T> {
    fn clone(&self) -> Self {
        Self::new(&self.0)
    }
}

impl<T> Drop for Feed<T> {
    fn drop(&mut self) {
        let mut state = self.0.lock();
        state.feeds -= 1;
        let was_last = state.feeds == 0;
        let waker = state.waker.take_if(|_| was_last);
        drop(state);
        waker.into_iter().for_each(Waker::wake);
    }
}

/// The input that a [`Feed`] could not add.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct PushError<T> {
    input: T,
    /// `None` if the frontier is gone.
    max_queued: Option<usize>,
}

impl<T> PushError<T> {
    /// The input that was refused.
    pub fn into_input(self) -> T {
        self.input
    }

    /// Whether the frontier was at its bound. If not, it has been dropped.
    pub fn is_full(&self) -> bool {
        self.max_queued.is_some()
    }
}

impl<T> fmt::Display for PushError<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.max_queued {
            Some(max) => write!(f, "the frontier is at its bound of {max} inputs"),
            None => f.write_str("the frontier has been dropped"),
        }
    }
}

impl<T> Error for PushError<T> {}

impl<T> fmt::Debug for PushError<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PushError")
            .field("max_queued", &self.max_queued)
            .finish_non_exhaustive()
    }
}

impl<T> fmt::Debug for Frontier<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Frontier")
            .field("len", &self.len())
            .finish_non_exhaustive()
    }
}

impl<T> fmt::Debug for Feed<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Feed").finish_non_exhaustive()
    }
}
