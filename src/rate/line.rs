//! Those who wait for a bucket's tokens.
//!
//! The line is a queue with one permit. Whoever holds it is the head, and alone has a timer. Tokens
//! are taken only at the moment of passing, so a waiter that is dropped has used up nothing.

use core::{
    mem,
    pin::Pin,
    task::{Context, Poll, Waker, ready},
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
    sync::{
        AtomicBool, AtomicU32, AtomicU64,
        Ordering::{self, Relaxed},
        SpinWait, TryLock, const_fn, during_unwind, uninterrupted,
    },
};

/// How often one poll looks at the bucket. If the clock says each time that the wait is already
/// over, others are taking the tokens or the clock is faulty, and the head yields.
const TRIES_PER_POLL: usize = 4;

/// Its figures are Relaxed. They only decide who is told to wait, and the bucket has the last word.
pub(crate) struct Line {
    turn: Queue,
    /// Not an `AtomicWaker`, which clones and drops wakers while it is locked, so that a panic leaves
    /// it locked for good. A waker is only moved under this lock, and nobody waits for it.
    head: TryLock<Option<Waker>>,
    /// Its value means nothing. See `meet`.
    rendezvous: AtomicBool,
    /// The sum of the waiters' costs. Overflowing it would take 2^32 waiters.
    demand: AtomicU64,
    /// Whether the last head may have left some catching up to do: it passed late, or gave up.
    behind: AtomicBool,
    /// The [`catch_up`] of the heads' timer, in microseconds.
    catch_up: AtomicU32,
}

// SAFETY: the queue is a field.
#[allow(unsafe_code)]
unsafe impl Host for Line {
    fn queue(&self) -> &Queue {
        &self.turn
    }
}

impl Line {
    const_fn! {
        pub(super) const fn new() -> Self {
            Self {
                turn: Queue::new(1),
                head: TryLock::new(None),
                rendezvous: AtomicBool::new(false),
                demand: AtomicU64::new(0),
                behind: AtomicBool::new(false),
                catch_up: AtomicU32::new(0),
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

    /// Lets a request share in the catching up of those who wait, or of the one just before it.
    ///
    /// A take that is dated `now` wipes out what there is to catch up on. A task that asks in a loop
    /// would do that after each wake-up, and get little more than the burst for each timer tick.
    #[inline]
    pub(super) fn follow_on(
        &self,
        mut request: TokenRequest,
        gcra: Gcra,
        full_at: Ticks,
    ) -> TokenRequest {
        let has_waiters = request.reserved != 0;
        if has_waiters || self.is_behind() {
            let catch_up = Duration::from_micros(self.catch_up.load(Relaxed).into());
            let earliest = request.now.saturating_sub(catch_up);
            if has_waiters || full_at >= gcra.ticks(earliest) {
                request.backdate_to = request.backdate_to.min(earliest);
            }
        }
        request
    }

    #[inline]
    pub(super) fn is_behind(&self) -> bool {
        self.behind.load(Relaxed)
    }

    #[inline]
    pub(super) fn note_pass(&self, now: Duration, gcra: Gcra, full_at: Ticks) {
        let behind = full_at < gcra.ticks(now);
        if self.is_behind() != behind {
            self.behind.store(behind, Relaxed);
        }
    }

    /// Has the head look at the bucket again.
    pub(super) fn wake_head(&self) {
        self.meet();
        // If it is locked, the holder is about to wake the head, or is the head and has yet to `meet`.
        if let Some(waker) = self.take_waker() {
            waker.wake();
        }
    }

    /// A change that is followed by `wake_head` is either seen after this call, or wakes `waker`.
    fn register(&self, waker: &Waker) {
        let is_same =
            |head: &mut Option<Waker>| head.as_ref().is_some_and(|old| old.will_wake(waker));
        let mut spare = None;
        if self.with_head(is_same) != Some(true) {
            spare = Some(waker.clone());
            if self.with_head(|head| mem::swap(head, &mut spare)).is_none() {
                // Another thread is part way through `wake_head`. Pause once, and ask for another poll.
                SpinWait::new().wait();
                waker.wake_by_ref();
            }
        }
        self.meet();
        drop(spare);
    }

    /// AcqRel: if `wake_head` comes here first, the head sees the change to the bucket. If `register`
    /// does, `wake_head` sees the waker stored and the lock given up.
    fn meet(&self) {
        self.rendezvous.swap(true, Ordering::AcqRel);
    }

    fn take_waker(&self) -> Option<Waker> {
        self.with_head(Option::take).flatten()
    }

    fn with_head<R>(&self, change: impl FnOnce(&mut Option<Waker>) -> R) -> Option<R> {
        // A task in an interrupt that found the lock taken would be polled again for ever.
        uninterrupted(|| self.head.try_with(change))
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
        // Whether it was last told to wait for tokens.
        is_refused: bool,
    }

    impl<H, S> PinnedDrop for Place<H, S>
    where
        H: Host,
        H: AsRef<Line>,
    {
        fn drop(this: Pin<&mut Self>) {
            let line = this.waiter.host().as_ref();
            line.demand.fetch_sub(this.cost.into(), Relaxed);
            if this.is_refused {
                // A `select!` in a loop drops its waiter and makes a new one, perhaps when it is late.
                line.behind.store(true, Relaxed);
            }
            if this.is_head {
                // Taken before the next head can register, and dropped after, since it may panic.
                let _waker = line.take_waker();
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
            is_refused: false,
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
        let (line, catch_up) = (this.waiter.host().as_ref(), catch_up(timer.tick()));
        let micros = u32::try_from(catch_up.as_micros()).unwrap_or(u32::MAX);
        line.catch_up.store(micros, Relaxed);
        // Before looking at the bucket, so that a refund or a new quota cannot slip between.
        line.register(cx.waker());
        for _ in 0..TRIES_PER_POLL {
            let now = timer.now();
            let result = take(TokenRequest::new(*this.cost, now).since(*this.since, catch_up));
            *this.is_refused = result.is_err();
            let Err(refusal) = result else {
                return Poll::Ready(Ok(()));
            };
            this.alarm
                .as_mut()
                .move_to(now.saturating_add(refusal.into_wait()?));
            ready!(this.alarm.as_mut().poll(timer, cx));
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }
}

/// Runs `leave`, which gives up a waiter's places and so runs wakers and a timer's code. If that
/// panics, the caller never learns that it has passed, so `refund` runs.
pub(super) fn leave_or_refund(leave: impl FnOnce(), refund: impl FnOnce()) {
    let on_panic = scopeguard::guard(refund, during_unwind);
    leave();
    drop(scopeguard::ScopeGuard::into_inner(on_panic));
}
