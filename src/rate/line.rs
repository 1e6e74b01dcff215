//! Those who wait for a bucket's tokens.
//!
//! The line is a queue with one permit. Whoever holds it is the head, and alone has a timer. Tokens
//! are taken only at the moment of passing, so a waiter that is dropped has used up nothing.

use core::{
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use pin_project_lite::pin_project;

use super::{
    Refusal,
    gcra::{Gcra, Ticks, TokenRequest, catch_up},
};
use crate::{
    clock::{Alarm, Timer},
    queue::{Host, Priority, Queue, Request, Waiter},
    sync::{AtomicBool, AtomicU64, AtomicWaker, Ordering::Relaxed, const_fn},
};

/// Its atomics are Relaxed. They only decide who is told to wait, and the bucket has the last word.
pub(crate) struct Line {
    turn: Queue,
    head: AtomicWaker,
    /// The sum of the waiters' costs. Overflowing it would take 2^32 waiters.
    demand: AtomicU64,
    /// Whether the last to pass was late, and left some catching up to do.
    behind: AtomicBool,
}

impl Host for Line {
    fn queue(&self) -> &Queue {
        &self.turn
    }
}

impl Line {
    const_fn! {
        pub(super) const fn new() -> Self {
            Self {
                turn: Queue::new(1),
                head: AtomicWaker::new(),
                demand: AtomicU64::new(0),
                behind: AtomicBool::new(false),
            }
        }
    }

    #[inline]
    pub(super) fn demand(&self) -> u64 {
        self.demand.load(Relaxed)
    }

    /// What somebody who is not in the line may ask.
    #[inline]
    pub(super) fn newcomer(&self, cost: u32, now: Duration) -> TokenRequest {
        TokenRequest {
            reserved: self.demand(),
            ..TokenRequest::new(cost, now)
        }
    }

    /// Lets a newcomer go on with the catching up of the waiter just before it. A task that asks in
    /// a loop is never queued twice over, and would otherwise get two tokens for each timer tick.
    #[inline]
    pub(super) fn follow_on(
        &self,
        mut request: TokenRequest,
        gcra: Gcra,
        full_at: Ticks,
    ) -> TokenRequest {
        let earliest = request.now.saturating_sub(catch_up(Duration::ZERO));
        if request.reserved == 0 && self.behind.load(Relaxed) && full_at >= gcra.ticks(earliest) {
            request.backdate_to = earliest;
        }
        request
    }

    #[inline]
    pub(super) fn note_pass(&self, now: Duration, gcra: Gcra, full_at: Ticks) {
        let behind = full_at < gcra.ticks(now);
        if self.behind.load(Relaxed) != behind {
            self.behind.store(behind, Relaxed);
        }
    }

    /// Has the head look at the bucket again.
    pub(super) fn wake_head(&self) {
        self.head.wake();
    }
}

pin_project! {
    /// A place in a line, from its making until it is dropped.
    pub(crate) struct Place<H, S>
    where
        H: Host,
        H: AsRef<Line>,
    {
        #[pin]
        waiter: Waiter<H>,
        #[pin]
        alarm: Alarm<S>,
        cost: u32,
        since: Duration,
        is_head: bool,
    }

    impl<H, S> PinnedDrop for Place<H, S>
    where
        H: Host,
        H: AsRef<Line>,
    {
        fn drop(this: Pin<&mut Self>) {
            let line = this.waiter.host().as_ref();
            line.demand.fetch_sub(this.cost.into(), Relaxed);
            if this.is_head {
                // Taken before the next head can register, and dropped after, since it may panic.
                let _waker = line.head.take();
                line.turn.release(1);
            }
        }
    }
}

impl<H: Host + AsRef<Line>, S: Future<Output = ()>> Place<H, S> {
    pub(crate) fn new(host: H, cost: u32, since: Duration) -> Self {
        host.as_ref().demand.fetch_add(cost.into(), Relaxed);
        Self {
            waiter: Waiter::new(host),
            alarm: Alarm::unset(),
            cost,
            since,
            is_head: false,
        }
    }

    /// Waits to be the head, and then until `take` passes or is refused for good.
    pub(crate) fn poll(
        self: Pin<&mut Self>,
        timer: &impl Timer<Sleep = S>,
        cx: &mut Context<'_>,
        mut take: impl FnMut(TokenRequest) -> Result<(), Refusal>,
    ) -> Poll<Result<(), Refusal>> {
        let mut this = self.project();
        if !*this.is_head {
            let request = Request {
                need: 1,
                priority: Priority::Normal,
                mark: (),
            };
            // A line is never closed.
            *this.is_head = ready!(this.waiter.as_mut().poll_acquire(request, cx)).is_ok();
        }
        // Before looking at the bucket, so that a refund or a new quota cannot slip between.
        this.waiter.host().as_ref().head.register(cx.waker());
        loop {
            let now = timer.now();
            let Err(refusal) =
                take(TokenRequest::new(*this.cost, now).since(*this.since, catch_up(timer.tick())))
            else {
                return Poll::Ready(Ok(()));
            };
            this.alarm
                .as_mut()
                .move_to(now.saturating_add(refusal.into_wait()?));
            ready!(this.alarm.as_mut().poll(timer, cx));
        }
    }
}
