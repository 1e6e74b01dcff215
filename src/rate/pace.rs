//! A stream whose items each wait for their tokens.

use core::{
    ops::Deref,
    pin::Pin,
    task::{Context, Poll, ready},
};

use futures_core::Stream;
use pin_project_lite::pin_project;

use super::RateLimiter;
use crate::{clock::Timer, sync::PinCell};

impl<C: Timer> RateLimiter<C> {
    /// Yields each item of `stream` once its `cost` is paid. Streams that share a limiter share its
    /// quota, and wait in one line with its other callers.
    ///
    /// No item is refused. One that costs more than the quota's [`max_cost`](crate::Quota::max_cost)
    /// is paid for in parts, and one that costs nothing does not wait.
    ///
    /// ```
    /// use futures_util::{StreamExt, stream};
    /// use permit_pool::{Quota, RateLimiter, clock::TokioClock};
    ///
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)]
    /// # async fn main() {
    /// let bytes = RateLimiter::new(Quota::per_second(1_000), TokioClock::new());
    /// let chunks = stream::iter([[0_u8; 500]; 3]);
    /// let start = tokio::time::Instant::now();
    /// assert_eq!(bytes.pace(chunks, |chunk| chunk.len()).count().await, 3);
    /// assert_eq!(start.elapsed().as_millis(), 1_000);
    /// # }
    /// ```
    ///
    /// # Cancel safety
    ///
    /// The stream keeps the item that waits, so to drop a call of `next` loses nothing. To drop the
    /// stream drops that item, and the parts of its cost that were paid stay spent.
    pub fn pace<S: Stream, F: FnMut(&S::Item) -> usize>(
        &self,
        stream: S,
        cost: F,
    ) -> impl Stream<Item = S::Item> + use<'_, C, S, F> {
        Paced::new(stream, cost, move |cost| pay(self, cost))
    }

    /// Like [`pace`](Self::pace), holding the limiter, so that the stream can be `'static`, as the
    /// body of a request must be.
    ///
    /// ```
    /// use std::sync::Arc;
    ///
    /// use futures_util::{StreamExt, stream};
    /// use permit_pool::{Quota, RateLimiter, clock::TokioClock};
    ///
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)]
    /// # async fn main() {
    /// let bytes = Arc::new(RateLimiter::new(Quota::per_second(1_000), TokioClock::new()));
    /// let body = bytes.clone().pace_owned(stream::iter(["one", "two"]), |chunk| chunk.len());
    /// assert_eq!(tokio::spawn(body.collect::<String>()).await.unwrap(), "onetwo");
    /// # }
    /// ```
    #[cfg(all(feature = "alloc", target_has_atomic = "ptr"))]
    pub fn pace_owned<S: Stream, F: FnMut(&S::Item) -> usize>(
        self: crate::sync::Arc<Self>,
        stream: S,
        cost: F,
    ) -> impl Stream<Item = S::Item> + use<C, S, F> {
        Paced::new(stream, cost, move |cost| pay(self.clone(), cost))
    }
}

/// An `async fn`, since a waiter borrows the limiter that its own future holds.
async fn pay<C: Timer>(limiter: impl Deref<Target = RateLimiter<C>>, mut owed: usize) {
    while owed > 0 {
        let most = limiter.quota().max_cost();
        let part = u32::try_from(owed).map_or(most, |owed| owed.min(most));
        // It is refused only if the quota has shrunk meanwhile, and then the next part is smaller.
        if limiter.acquire(part).await.is_ok() {
            owed -= part as usize;
        }
    }
}

pin_project! {
    struct Paced<S: Stream, F, P, W> {
        #[pin]
        stream: PinCell<S>,
        cost: F,
        pay: P,
        // Both are there from when an item is pulled until it is yielded.
        item: Option<S::Item>,
        #[pin]
        payment: Option<PinCell<W>>,
    }
}

impl<S: Stream, F, P: Fn(usize) -> W, W> Paced<S, F, P, W> {
    fn new(stream: S, cost: F, pay: P) -> Self {
        Self {
            stream: PinCell::new(stream),
            cost,
            pay,
            item: None,
            payment: None,
        }
    }
}

impl<S, F, P, W> Stream for Paced<S, F, P, W>
where
    S: Stream,
    F: FnMut(&S::Item) -> usize,
    P: Fn(usize) -> W,
    W: Future<Output = ()>,
{
    type Item = S::Item;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<S::Item>> {
        let mut this = self.project();
        loop {
            if let Some(payment) = this.payment.as_mut().as_pin_mut() {
                ready!(payment.poll(cx));
                this.payment.set(None);
                return Poll::Ready(this.item.take());
            }
            let Some(item) = ready!(this.stream.as_mut().poll_next(cx)) else {
                return Poll::Ready(None);
            };
            let payment = (this.pay)((this.cost)(this.item.insert(item)));
            this.payment.set(Some(PinCell::new(payment)));
        }
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        let ((least, most), held) = (self.stream.size_hint(), self.item.is_some().into());
        let most = most.and_then(|most| most.checked_add(held));
        (least.saturating_add(held), most)
    }
}
