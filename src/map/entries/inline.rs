//! The forms that need no allocator.

#![allow(unsafe_code)]

use core::{
    pin::{Pin, pin},
    task::Waker,
};

use futures_core::{FusedStream, Stream};

use crate::map::{
    Map, MapExtras, MapRetry, Weigh,
    entries::Entries,
    forms::{
        for_each::{Ring, Undelivered},
        unordered::Unordered,
    },
    runner::{Form, Runner},
};
use crate::pool::{PoolHandle, Watch};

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
    /// A stream of results as they finish, which holds up to `N` jobs in itself and so must be
    /// pinned. Its jobs get the task's own waker, as embassy's timers need, so each poll of the
    /// stream polls them all.
    ///
    /// ```
    /// use futures_util::StreamExt;
    ///
    /// # smol::block_on(async {
    /// let pool = permit_pool::Pool::new(2);
    /// let mut sent = core::pin::pin!(pool.map([7, 8], |n| async move { n }).inline::<4>());
    /// assert_eq!(sent.next().await, Some(Ok(7)));
    /// # });
    /// ```
    ///
    /// An `N` of 0 does not compile:
    ///
    /// ```compile_fail,E0080
    /// let _ = permit_pool::Pool::new(2).map([7], |n| async move { n }).inline::<0>();
    /// ```
    #[must_use = "a stream does nothing until it is polled"]
    pub fn inline<const N: usize>(self) -> impl FusedStream<Item = V> {
        Unordered::new(Runner::new(
            self,
            InlineEntries::<_, N>::new(),
            Form::Stream,
        ))
    }

    /// Passes each result to `body`, one at a time and as they finish, with no allocator. Jobs keep
    /// running while the body awaits. At most `N` are running or waiting for the body, and they get the
    /// task's own waker, as in [`inline`](Self::inline). To know which input a result belongs to, call
    /// [`label_by`](Self::label_by) first.
    ///
    /// Without `alloc` there is no `for_each`, and to call it gives the error "`Map<..>` is not an
    /// iterator".
    ///
    /// ```
    /// # smol::block_on(async {
    /// let (pool, mut sum) = (permit_pool::Pool::new(2), 0);
    /// let squares = pool.map(1..=3, |n| async move { n * n });
    /// squares.for_each_inline::<4>(async |square| sum += square.unwrap()).await;
    /// assert_eq!(sum, 14);
    /// # });
    /// ```
    pub async fn for_each_inline<const N: usize>(mut self, body: impl AsyncFnMut(V)) {
        self.bounds.narrow_window(N);
        let runner = pin!(Runner::new(
            self,
            InlineEntries::<_, N>::new(),
            Form::ForEach
        ));
        Undelivered::new(runner, Ring::<V, N>::new())
            .for_each(body)
            .await;
    }

    /// Like [`for_each_inline`](Self::for_each_inline), but the body's first error drops the jobs and is
    /// returned.
    ///
    /// ```
    /// # smol::block_on(async {
    /// let pool = permit_pool::Pool::new(2);
    /// let numbers = pool.map(["1", "two"], |text| async move { text.parse::<u8>() });
    /// assert!(numbers.try_for_each_inline::<4, _>(async |number| number.unwrap().map(drop)).await.is_err());
    /// # });
    /// ```
    pub async fn try_for_each_inline<const N: usize, E>(
        mut self,
        body: impl AsyncFnMut(V) -> Result<(), E>,
    ) -> Result<(), E> {
        self.bounds.narrow_window(N);
        let runner = pin!(Runner::new(
            self,
            InlineEntries::<_, N>::new(),
            Form::ForEach
        ));
        Undelivered::new(runner, Ring::<V, N>::new())
            .try_for_each(body)
            .await
    }
}

/// Pinning is structural for the entries: none is moved or replaced once it is `Some`, and the
/// type has no `Drop` or `Unpin` of its own.
struct InlineEntries<E, const N: usize> {
    entries: [Option<E>; N],
    len: usize,
    /// Goes round, so that an entry that is always ready cannot starve the rest.
    next: usize,
    unvisited: usize,
    /// Where the next `rotate` starts a round.
    lead: usize,
}

impl<E, const N: usize> InlineEntries<E, N> {
    fn new() -> Self {
        const { assert!(N > 0, "an inline map's N must be at least 1, but is 0") };
        Self {
            entries: [const { None }; N],
            len: 0,
            next: N - 1,
            unvisited: 0,
            lead: 0,
        }
    }

    fn entry(self: Pin<&mut Self>, index: usize) -> Pin<&mut Option<E>> {
        // SAFETY: pinning is structural for the entries.
        unsafe { self.map_unchecked_mut(|this| &mut this.entries[index]) }
    }

    fn counters(self: Pin<&mut Self>) -> [&mut usize; 4] {
        // SAFETY: only fields that are not pinned are handed out.
        let this = unsafe { self.get_unchecked_mut() };
        [
            &mut this.len,
            &mut this.next,
            &mut this.unvisited,
            &mut this.lead,
        ]
    }
}

impl<E, const N: usize> Entries<E> for InlineEntries<E, N> {
    const TRACKS_WAKES: bool = false;
    const CAPACITY: usize = N;

    fn len(self: Pin<&mut Self>) -> usize {
        *self.counters()[0]
    }

    fn push(mut self: Pin<&mut Self>, entry: E) {
        let index = self.as_mut().len();
        self.as_mut().entry(index).set(Some(entry));
        let [len, ..] = self.counters();
        *len += 1;
    }

    fn get(self: Pin<&mut Self>, index: usize) -> (Pin<&mut E>, Option<&Waker>) {
        (
            self.entry(index)
                .as_pin_mut()
                .expect("the entry was pushed"),
            None,
        )
    }

    fn begin_poll(self: Pin<&mut Self>) {
        let [.., unvisited, _] = self.counters();
        *unvisited = N;
    }

    fn rotate(self: Pin<&mut Self>) {
        let [len, next, _, lead] = self.counters();
        let first = if *lead < *len { *lead } else { 0 };
        (*next, *lead) = ((first + N - 1) % N, first + 1);
    }

    fn next_woken(self: Pin<&mut Self>) -> Option<usize> {
        let [len, next, unvisited, _] = self.counters();
        loop {
            *unvisited = unvisited.checked_sub(1)?;
            *next = (*next + 1) % N;
            if *next < *len {
                return Some(*next);
            }
        }
    }

    fn park(self: Pin<&mut Self>, _: &Waker) {}
}
