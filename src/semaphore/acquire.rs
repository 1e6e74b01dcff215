//! The wait for permits. `Acquiring` is the one implementation behind both futures.

use core::{
    fmt,
    ops::Deref,
    pin::Pin,
    task::{Context, Poll, ready},
};

use futures_core::FusedFuture;
use pin_project_lite::pin_project;

use super::{AcquireError, Semaphore, SemaphorePermit, permit::Permits};
use crate::queue::{Host, Priority, Request, Waiter};

pin_project! {
    pub(super) struct Acquiring<H: Host> {
        #[pin]
        pub(super) waiter: Waiter<H>,
        pub(super) request: Request,
    }
}

impl<H: Host + Deref<Target = Semaphore>> Acquiring<H> {
    #[inline]
    #[track_caller]
    pub(super) fn new(semaphore: H, need: u32) -> Self {
        // Not `check_count`, whose const formatting stays in firmware that discards panic messages.
        let most = Semaphore::MAX_PERMITS;
        assert!(
            need as usize <= most,
            "a number of permits must be from 0 to {most}, but is {need}"
        );
        Self {
            waiter: Waiter::new(semaphore),
            request: Request {
                need,
                priority: Priority::Normal,
                mark: (),
            },
        }
    }

    #[cfg_attr(not(target_os = "none"), inline(always))]
    #[cfg_attr(target_os = "none", inline(never))]
    pub(super) fn poll(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Permits<H>, AcquireError>> {
        let this = self.project();
        let permits = this.request.need as usize;
        let outcome = ready!(this.waiter.poll_to_end(*this.request, cx));
        Poll::Ready(match outcome {
            Ok(semaphore) => Ok(Permits { semaphore, permits }),
            Err(()) => Err(AcquireError(())),
        })
    }

    pub(super) fn describe(&self, name: &str, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct(name)
            .field("permits", &self.request.need)
            .field("priority", &self.request.priority)
            .field("waiting", &self.waiter.is_waiting())
            .finish()
    }
}

pin_project! {
    /// The future of [`Semaphore::acquire`] and [`Semaphore::acquire_many`].
    ///
    /// It takes its place in the queue when first polled. Dropping it gives the place up, along
    /// with any permits that were set aside for it. That drop is the one semaphore operation that
    /// can wait for another thread: see [`Semaphore`].
    ///
    /// One that is kept and not polled is still granted its permits in its turn, and keeps them:
    ///
    /// ```
    /// #[tokio::main(flavor = "current_thread")]
    /// async fn main() {
    ///     let semaphore = permit_pool::Semaphore::new(0);
    ///     let mut waiting = Box::pin(semaphore.acquire());
    ///     assert!(futures_util::poll!(&mut waiting).is_pending());
    ///
    ///     semaphore.add_permits(1);
    ///     assert_eq!(semaphore.available_permits(), 0); // `waiting` has it
    ///     drop(waiting);
    ///     assert_eq!(semaphore.available_permits(), 1);
    /// }
    /// ```
    #[must_use = "no permit is taken, and nothing is limited, until this is awaited"]
    pub struct Acquire<'a> {
        #[pin]
        inner: Acquiring<&'a Semaphore>,
    }
}

impl<'a> Acquire<'a> {
    #[inline]
    #[track_caller]
    pub(super) fn new(semaphore: &'a Semaphore, need: u32) -> Self {
        let inner = Acquiring::new(semaphore, need);
        Self { inner }
    }

    /// Queues ahead of all waiters of a lower priority.
    ///
    /// ```
    /// use permit_pool::{Priority, Semaphore};
    ///
    /// # smol::block_on(async {
    /// let semaphore = Semaphore::new(4);
    /// let permit = semaphore.acquire_many(2).priority(Priority::High).await?;
    /// # Ok::<(), permit_pool::AcquireError>(()) }).unwrap();
    /// ```
    #[inline]
    pub fn priority(mut self, priority: Priority) -> Self {
        self.inner.request.priority = priority;
        self
    }
}

impl<'a> Future for Acquire<'a> {
    type Output = Result<SemaphorePermit<'a>, AcquireError>;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.project().inner.poll(cx).map_ok(SemaphorePermit)
    }
}

impl FusedFuture for Acquire<'_> {
    fn is_terminated(&self) -> bool {
        !self.inner.waiter.has_host()
    }
}

impl fmt::Debug for Acquire<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.describe("Acquire", f)
    }
}
