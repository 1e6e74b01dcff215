//! One future's place in a queue: the safe face of the node invariant.

use core::{
    panic::{RefUnwindSafe, UnwindSafe},
    pin::Pin,
    ptr::NonNull,
    task::{Context, Poll, Waker},
};

use scopeguard::ScopeGuard;

use super::{
    Fifo, Priority, Queue, Rules,
    balance::Post,
    node::{Decision, Demand, Loose, Node},
    owner::Owner,
    pass::Pass,
};
use crate::sync::{Present, SpinWait};

/// A handle that leads to a queue, such as a reference or an `Arc`.
///
/// # Safety
///
/// While a handle is neither moved nor changed, `queue` returns the same queue each time. A
/// [`Waiter`] does not remember where it queued, so otherwise it would unlink its node from lists
/// that it does not own, and leave a dangling pointer in the real ones.
pub(crate) unsafe trait Host<R: Rules = Fifo> {
    fn queue(&self) -> &Queue<R>;
}

// SAFETY: it always points to the same host, which cannot move while it is borrowed.
unsafe impl<R: Rules, H: Host<R>> Host<R> for &H {
    #[inline]
    fn queue(&self) -> &Queue<R> {
        H::queue(self)
    }
}

// SAFETY: it always points to the same host, which cannot move while it is shared.
#[cfg(all(feature = "alloc", target_has_atomic = "ptr"))]
unsafe impl<R: Rules, H: Host<R>> Host<R> for crate::sync::Arc<H> {
    #[inline]
    fn queue(&self) -> &Queue<R> {
        H::queue(self)
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Request<M = ()> {
    /// At most `MAX_PERMITS`.
    pub(crate) need: u32,
    pub(crate) priority: Priority,
    pub(crate) mark: M,
}

/// Waits for permits, and can be used again afterwards. `Ready(Ok)` passes the permits to the
/// caller, who must release them. Until then, dropping the waiter leaves nothing behind.
///
/// It upholds the node invariant thus: the node is queued only through a `Pin`, and is cleared or
/// dropped only after a decision or a cancellation. The host keeps the queue alive until then.
pub(crate) struct Waiter<H: Host<R>, R: Rules = Fifo> {
    host: Option<H>,
    /// Built only when it is needed, which keeps it out of the fast path.
    node: Option<Node<R::Mark>>,
}

// A panic in a waker leaves the waiter idle or queued, and both are whole states.
impl<H: Host<R> + UnwindSafe, R: Rules> UnwindSafe for Waiter<H, R> {}
impl<H: Host<R> + RefUnwindSafe, R: Rules> RefUnwindSafe for Waiter<H, R> {}

/// Granted or refused, with the mark that the waiter ended with.
type WaitResult<R> = Result<<R as Rules>::Mark, <R as Rules>::Mark>;

const FINISHED: &str = "a permit-pool future was polled after it had finished";

impl<H: Host<R>, R: Rules> Waiter<H, R> {
    #[inline]
    pub(crate) fn new(host: H) -> Self {
        Self {
            host: Some(host),
            node: None,
        }
    }

    /// Panics once `poll_to_end` has been ready.
    #[inline]
    pub(crate) fn host(&self) -> &H {
        self.host.as_ref().expect(FINISHED)
    }

    #[inline]
    pub(crate) fn has_host(&self) -> bool {
        self.host.is_some()
    }

    /// Whether the waiter has joined the queue and has not yet been told the outcome.
    #[inline]
    pub(crate) fn is_waiting(&self) -> bool {
        self.node.is_some()
    }

    /// Takes the permits or queues for them. Later calls poll that wait and ignore `request`. The host
    /// comes back with the outcome.
    #[inline(always)]
    pub(crate) fn poll_to_end(
        self: Pin<&mut Self>,
        request: Request<R::Mark>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<H, R::Mark>> {
        self.poll_acquire_then(request, cx, |this, outcome| {
            // SAFETY: only the node is pinned, and after an outcome there is none.
            let host = unsafe { this.get_unchecked_mut() }.host.take();
            outcome.map(|_| host.expect(FINISHED))
        })
    }

    /// `then` is inlined into each path, so the fast one does not test its own outcome again.
    #[inline(always)]
    fn poll_acquire_then<T>(
        mut self: Pin<&mut Self>,
        request: Request<R::Mark>,
        cx: &mut Context<'_>,
        then: impl FnOnce(Pin<&mut Self>, WaitResult<R>) -> T,
    ) -> Poll<T> {
        let outcome = if self.is_waiting() {
            self.as_mut().poll_decision(cx)
        } else {
            let queue = self.host().queue();
            let post = queue.balance.post(request.need as usize);
            if post.is_covered() && queue.gate.read().is_open() {
                return Poll::Ready(then(self, Ok(request.mark)));
            }
            self.as_mut().start_waiting(request, post, cx)
        };
        outcome.map(|outcome| then(self, outcome))
    }

    #[inline(never)]
    fn start_waiting(
        mut self: Pin<&mut Self>,
        request: Request<R::Mark>,
        post: Post,
        cx: &mut Context<'_>,
    ) -> Poll<WaitResult<R>> {
        let queue = self.host().queue();
        if !post.may_stand() || request.need == 0 || queue.is_closed() {
            return self.start_without_demand(request, post, cx);
        }
        // The demand is in the balance, and cloning a waker may panic. No list counts it in `posted`
        // yet, so `release` undoes it.
        let on_panic = scopeguard::guard((), move |()| queue.release(request.need as usize));
        let waker = cx.waker().clone();
        ScopeGuard::into_inner(on_panic);
        self.as_mut().enqueue(request, Demand::Posted, waker);
        self.take_decision()
    }

    /// The queue is closed, or nothing is needed, or the demand did not fit.
    #[cold]
    fn start_without_demand(
        mut self: Pin<&mut Self>,
        request: Request<R::Mark>,
        post: Post,
        cx: &mut Context<'_>,
    ) -> Poll<WaitResult<R>> {
        if post.was_made() {
            self.host().queue().release(request.need as usize);
        }
        if self.host().queue().is_closed() {
            Poll::Ready(Err(request.mark))
        } else if request.need == 0 {
            Poll::Ready(Ok(request.mark))
        } else {
            self.as_mut()
                .enqueue(request, Demand::Deferred, cx.waker().clone());
            self.take_decision()
        }
    }

    /// Queues even if permits are free, unlike `poll_to_end`. So `Rules::leaving` is sure to be called
    /// for this waiter, and the caller may count it as queued beforehand. Then call `take_decision`.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub(crate) fn join(self: Pin<&mut Self>, request: Request<R::Mark>, waker: Waker) {
        let balance = &self.host().queue().balance;
        let demand = match balance.post_if_it_fits(request.need as usize) {
            true => Demand::Posted,
            false => Demand::Deferred,
        };
        self.enqueue(request, demand, waker);
    }

    /// Like `join`, but asks for no permits, and waits only to be refused.
    pub(crate) fn stand_by(self: Pin<&mut Self>, request: Request<R::Mark>, waker: Waker)
    where
        R: Rules<Standby = Present>,
    {
        self.enqueue(request, Demand::None, waker);
    }

    #[cfg_attr(not(target_os = "none"), inline)]
    fn enqueue(self: Pin<&mut Self>, request: Request<R::Mark>, demand: Demand, waker: Waker) {
        assert!(!self.is_waiting());
        // SAFETY: no node is queued, so none is moved or overwritten.
        let this = unsafe { self.get_unchecked_mut() };
        let queue = this.host.as_ref().expect(FINISHED).queue();
        let node = &*this.node.insert(Node::new(request, demand, waker));
        if demand == Demand::Deferred {
            queue.gate.add_deferred();
        }
        // SAFETY: the node is new and pinned, and `cancel` runs before it is dropped.
        queue.admit(unsafe { Loose::new(NonNull::from(node)) });
    }

    /// Polls a waiter that has just queued, and so has the task's waker already.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    #[cfg_attr(target_os = "none", inline(never))]
    pub(crate) fn take_decision(self: Pin<&mut Self>) -> Poll<WaitResult<R>> {
        match self.node.as_ref().expect(FINISHED).decision() {
            None => Poll::Pending,
            Some(decision) => Poll::Ready(self.conclude(decision)),
        }
    }

    /// Polls a waiter that `is_waiting`.
    #[inline(always)]
    pub(crate) fn poll_decision(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<WaitResult<R>> {
        if let Poll::Ready(outcome) = self.as_mut().take_decision() {
            return Poll::Ready(outcome);
        }
        let node = self.node.as_ref().expect(FINISHED);
        if !node.will_wake(cx.waker()) {
            Self::replace_waker(self.host().queue(), node, cx.waker());
        }
        Poll::Pending
    }

    #[cold]
    fn replace_waker(queue: &Queue<R>, node: &Node<R::Mark>, new: &Waker) {
        let mut waker = new.clone();
        let mut replaced = false;
        if let Some(owner) = Owner::try_new(queue) {
            replaced = node.decision().is_none();
            if replaced {
                // SAFETY: this is the node's waiter and the owner, and with no decision the node
                // is in a list.
                unsafe { node.swap_waker(&mut waker) };
            }
            Pass::take_over(owner, None);
        }
        if !replaced {
            // A poll never waits for the owner. It asks to be polled again.
            waker.wake();
        }
    }

    #[inline]
    fn conclude(self: Pin<&mut Self>, decision: Decision) -> WaitResult<R> {
        // SAFETY: a node with a decision is the waiter's alone, so it may move.
        let this = unsafe { self.get_unchecked_mut() };
        let node = this.node.as_ref().expect(FINISHED);
        let request = node.request();
        this.node = None;
        let queue = this.host().queue();
        // Like tokio's, a closed semaphore hands nothing out, even if it was granted in time.
        match (decision, queue.is_closed()) {
            (Decision::Granted, false) => return Ok(request.mark),
            (Decision::Granted, true) => queue.forgo(request),
            (Decision::Refused, _) => {}
        }
        Err(request.mark)
    }

    /// Leaves the queue. Permits that were granted and not collected are released.
    #[cfg_attr(not(target_os = "none"), inline)]
    #[cfg_attr(target_os = "none", inline(never))]
    pub(crate) fn cancel(self: Pin<&mut Self>) {
        // SAFETY: the queue clears the node only when it is no longer queued.
        let Self { host, node } = unsafe { self.get_unchecked_mut() };
        if let (Some(_), Some(host)) = (&node, host) {
            // SAFETY: `enqueue` admitted the node to the host's queue.
            unsafe { host.queue().cancel(node) };
        }
    }

    /// `cancel` for a poll, which must not wait: it tries once for the lists, and says whether the
    /// waiter has left. If not, nothing has changed, and the caller asks to be polled again.
    #[inline]
    pub(crate) fn try_cancel(self: Pin<&mut Self>) -> bool {
        // SAFETY: the queue clears the node only when it is no longer queued.
        let Self { host, node } = unsafe { self.get_unchecked_mut() };
        let Some(host) = host else { return true };
        // SAFETY: `enqueue` admitted the node to the host's queue.
        let has_left = unsafe { host.queue().try_cancel(node) };
        if !has_left {
            // This is one spin. Under loom it blocks until the owner has given the lists up, or else
            // a model would explore a caller that polls again for ever.
            SpinWait::new().wait();
        }
        has_left
    }
}

impl<H: Host<R>, R: Rules> Drop for Waiter<H, R> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: nothing moves the waiter once its drop has begun.
        unsafe { Pin::new_unchecked(self) }.cancel();
    }
}
