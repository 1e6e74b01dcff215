//! One future's wait in a line.

use core::{
    panic::{RefUnwindSafe, UnwindSafe},
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use pin_project_lite::pin_project;

use super::{
    Line,
    roll::{PASSES_OVERDUE, Roll, RollNode},
};
use crate::{
    clock::{Alarm, Backstop, GRACE, Timer},
    queue::Priority,
    rate::{Refusal, TokenRequest, catch_up},
    sync::{Ordering::Relaxed, during_unwind},
};

/// How often one poll looks at the bucket. If the clock says each time that the wait is already
/// over, others are taking the tokens or the clock is faulty, and the waiter yields.
const TRIES_PER_POLL: usize = 4;

pin_project! {
    /// A node that only ever meets the roll of `line`, and leaves it when dropped.
    pub(super) struct LineNode<'a> {
        line: &'a Line,
        #[pin]
        node: RollNode,
    }

    impl PinnedDrop for LineNode<'_> {
        fn drop(this: Pin<&mut Self>) {
            let mut waker = None;
            this.with_roll(|roll, node| waker = roll.leave(node));
        }
    }
}

// The node is changed only under the line's lock, where nothing panics.
impl UnwindSafe for LineNode<'_> {}
impl RefUnwindSafe for LineNode<'_> {}

impl<'a> LineNode<'a> {
    pub(super) fn new(line: &'a Line) -> Self {
        let node = RollNode::new();
        Self { line, node }
    }

    pub(super) fn with_roll<T>(
        self: Pin<&mut Self>,
        change: impl FnOnce(&mut Roll, Pin<&mut RollNode>) -> T,
    ) -> T {
        let this = self.project();
        this.line.with_roll(|roll| change(roll, this.node))
    }
}

pin_project! {
    /// It stands in its line from its first poll until it is dropped.
    pub(crate) struct TokenWaiter<'a, S> {
        #[pin]
        node: LineNode<'a>,
        // For the head, when its tokens are there. For the others, their backstop.
        #[pin]
        alarm: Alarm<S>,
        backstop: Backstop,
        cost: u32,
        priority: Priority,
        since: Duration,
        // Whether the bucket refused it when it last asked.
        is_refused: bool,
    }

    impl<S> PinnedDrop for TokenWaiter<'_, S> {
        fn drop(this: Pin<&mut Self>) {
            let this = this.project();
            if *this.is_refused {
                // A `select!` in a loop drops its waiter and makes a new one, perhaps when it is late.
                this.node.project().line.is_behind.store(true, Relaxed);
            }
        }
    }
}

impl<'a, S: Future<Output = ()>> TokenWaiter<'a, S> {
    pub(crate) fn new(line: &'a Line, cost: u32, since: Duration) -> Self {
        Self {
            node: LineNode::new(line),
            alarm: Alarm::unset(),
            backstop: Backstop::default(),
            cost,
            priority: Priority::Normal,
            since,
            is_refused: false,
        }
    }

    pub(crate) fn priority(mut self, priority: Priority) -> Self {
        self.priority = priority;
        self
    }

    /// Waits to be the head, and then until `take` passes or is refused for good.
    pub(crate) fn poll(
        self: Pin<&mut Self>,
        timer: &impl Timer<Sleep = S>,
        cx: &mut Context<'_>,
        mut take: impl FnMut(TokenRequest) -> Result<(), Refusal>,
    ) -> Poll<Result<(), Refusal>> {
        let mut this = self.project();
        let (line, cost) = (*this.node.as_mut().project().line, *this.cost);
        let catch_up = catch_up(timer.tick());
        let micros = u32::try_from(catch_up.as_micros()).unwrap_or(u32::MAX);
        line.catch_up.store(micros, Relaxed);
        for _ in 0..TRIES_PER_POLL {
            let (now, mut waker) = (timer.now(), Some(cx.waker().clone()));
            // Before looking at the bucket: a refund that the look misses then finds this waker.
            let line_node = this.node.as_mut();
            let is_head = line_node
                .with_roll(|roll, node| roll.attend(node, cost, *this.priority, now, &mut waker));
            drop(waker);
            let mut tokens_at = None;
            if is_head {
                let result = take(TokenRequest::new(cost, now).since(*this.since, catch_up));
                *this.is_refused = result.is_err();
                let Err(refusal) = result else {
                    return Poll::Ready(Ok(()));
                };
                tokens_at = Some(now.saturating_add(refusal.into_wait()?));
            }
            let alarm = if PASSES_OVERDUE {
                line.watch(now);
                this.node.as_mut().with_roll(|roll, node| {
                    let at = tokens_at.unwrap_or_else(|| next_look(this.backstop, roll, now));
                    roll.sleep(&node, at, false).then_some(at)
                })
            } else {
                Some(tokens_at.unwrap_or(Duration::MAX))
            };
            if let Some(at) = alarm {
                this.alarm.as_mut().move_to(at);
                ready!(this.alarm.as_mut().poll(timer, cx));
            }
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    /// For a key's head whose `poll` was ready, and that goes to sleep as `overall`, in the overall line.
    #[cfg(feature = "std")]
    pub(crate) fn sleep_as(self: Pin<&mut Self>, overall: Pin<&mut Self>, cx: &mut Context<'_>) {
        let (mut this, until) = (self.project(), overall.project().alarm.time());
        let until = until.unwrap_or(Duration::MAX);
        this.alarm.set(Alarm::unset());
        let line_node = this.node;
        if !line_node.with_roll(|roll, node| roll.sleep(&node, until, true)) {
            cx.waker().wake_by_ref();
        }
    }
}

/// When a waiter that is not the head next watches the line.
fn next_look(backstop: &mut Backstop, roll: &Roll, now: Duration) -> Duration {
    if let Some(noticed_at) = roll.noticed_at() {
        backstop.restart(noticed_at.saturating_add(GRACE));
    }
    backstop.next(now, roll.head_expected_at())
}

/// Runs `leave`, which takes a waiter out of its lines and so runs wakers and a timer's code. If that
/// panics, the caller never learns that it has its tokens, so `refund` runs.
pub(crate) fn leave_or_refund(leave: impl FnOnce(), refund: impl FnOnce()) {
    let on_panic = scopeguard::guard(refund, during_unwind);
    leave();
    drop(scopeguard::ScopeGuard::into_inner(on_panic));
}
