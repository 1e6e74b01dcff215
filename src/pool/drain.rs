//! Waiting for a pool to be idle.
//!
//! A drain announces itself and then reads the counters; a job ends in the counters and then looks for
//! drains. That is a store-load handshake, so both sides are SeqCst and at least one sees the other.
//! The event, which locks and allocates, is touched only when the pool falls idle after a drain
//! has announced itself.

use core::{
    fmt,
    pin::Pin,
    task::{Context, Poll, ready},
};

use event_listener::{Event, EventListener};

use super::{Pool, PoolClock, PoolHandle, counters::Counters};
use crate::sync::{self, const_fn};

pub(super) struct Drains {
    idle: Event,
}

impl Drains {
    const_fn! {
        pub(super) const fn new() -> Self {
            Self { idle: Event::new() }
        }
    }

    #[cold]
    fn wake_if_idle(&self, counters: &Counters) {
        if counters.is_idle() {
            counters.forget_drains();
            self.idle.notify(usize::MAX);
        }
    }
}

impl<C: PoolClock> Pool<C> {
    /// For a job that has just been counted out.
    #[inline]
    pub(super) fn wake_drains(&self) {
        sync::between_seq_cst_accesses();
        if self.counters.may_have_drains() {
            self.drains.wake_if_idle(&self.counters);
        }
    }

    /// Waits until no accepted job is left: unpolled, queued, running, between retries or holding
    /// a [`Slot`](super::Slot). [`close`](Self::close) the pool first, or new jobs can keep it
    /// waiting. It does not wait for a map's unstarted inputs: await the map for those.
    ///
    /// Jobs are not polled by the pool, so they must be running elsewhere. A drain allocates and
    /// takes a lock, as does the job whose end wakes it. It is woken under that lock, so its waker
    /// must not panic, or poll or drop the drain there and then. Dropping it changes nothing.
    ///
    /// ```
    /// # smol::block_on(async {
    /// let pool = permit_pool::Pool::new(2).shared();
    /// for _ in 0..5 {
    ///     smol::spawn(pool.spawn_limited(async {})).detach();
    /// }
    /// pool.close();
    /// pool.drain().await;
    /// assert_eq!(pool.stats().completed, 5);
    /// # });
    /// ```
    ///
    /// A job that is neither polled nor dropped keeps it waiting, even after `close` and `clear`. A job
    /// that awaits its own pool's drain waits for itself.
    ///
    /// ```
    /// use futures_util::FutureExt;
    ///
    /// let pool = permit_pool::Pool::new(8);
    /// let forgotten = pool.spawn_limited(async {});
    /// pool.close();
    /// assert_eq!(pool.drain().now_or_never(), None);
    /// drop(forgotten);
    /// assert_eq!(pool.drain().now_or_never(), Some(()));
    /// ```
    ///
    /// A map accepts its inputs one at a time, so the pool can be idle while some are left:
    ///
    /// ```
    /// use futures_util::{FutureExt, StreamExt};
    ///
    /// let pool = permit_pool::Pool::new(1);
    /// let mut results = pool.map(0..3, std::future::ready).unordered();
    /// assert_eq!(results.next().now_or_never(), Some(Some(Ok(0))));
    /// assert_eq!(pool.drain().now_or_never(), Some(())); // two inputs are left
    /// assert_eq!(results.count().now_or_never(), Some(2));
    /// ```
    pub fn drain(&self) -> Drain<&Self> {
        Drain::new(self)
    }
}

/// The future of [`Pool::drain`].
#[must_use = "nothing is waited for until this is awaited"]
pub struct Drain<P: PoolHandle> {
    pool: P,
    listener: Option<EventListener>,
}

impl<P: PoolHandle> Drain<P> {
    pub(crate) fn new(pool: P) -> Self {
        Self {
            pool,
            listener: None,
        }
    }
}

impl<P: PoolHandle> Future for Drain<P> {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let this = self.get_mut();
        let pool = this.pool.pool();
        let (counters, drains) = (&pool.counters, &pool.drains);
        while !counters.is_idle() {
            if let Some(listener) = &mut this.listener {
                ready!(Pin::new(listener).poll(cx));
                this.listener = None;
            } else {
                this.listener = Some(drains.idle.listen());
                counters.announce_drain();
                sync::between_seq_cst_accesses();
            }
        }
        this.listener = None;
        Poll::Ready(())
    }
}

impl<P: PoolHandle> fmt::Debug for Drain<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Drain").finish_non_exhaustive()
    }
}
