//! Leaving the queue from a poll that can neither wait nor be repeated.
//!
//! The waiter marks its node as withdrawing and leaves a request with the owner of the lists, who
//! sees that the node is refused. The node stays where it is, to be cancelled later like any other.

use core::{
    panic::{RefUnwindSafe, UnwindSafe},
    pin::Pin,
};

use super::{Queue, Rules, cancel_request::CancelRequest, node::Node};
use crate::sync::{Capability, abort_on_panic};

/// Room for one waiter's request. It is apart from the waiter, because few waiters need one.
///
/// It upholds the request invariant by aborting if it is dropped or used again too soon. Neither
/// can happen if it serves one waiter at a time, and is dropped after that waiter.
pub(crate) struct Withdrawal<R: Rules>(Option<CancelRequest<R::Mark>>);

// SAFETY: by the request invariant the cells have one user at a time, and nodes are `Sync`.
unsafe impl<R: Rules> Send for Withdrawal<R> {}
// SAFETY: a shared reference gives access to nothing.
unsafe impl<R: Rules> Sync for Withdrawal<R> {}

// No foreign code runs while it changes.
impl<R: Rules> UnwindSafe for Withdrawal<R> {}
impl<R: Rules> RefUnwindSafe for Withdrawal<R> {}

impl<R: Rules> Withdrawal<R> {
    pub(crate) const fn new() -> Self {
        Self(None)
    }

    /// Leaves the request to the present owner. If there is none, it changes nothing and returns false.
    ///
    /// # Safety
    ///
    /// The caller is the waiter of `node`, which was admitted to `queue`, is pinned, and is not
    /// withdrawing. It upholds the node invariant.
    pub(super) unsafe fn try_submit(
        self: Pin<&mut Self>,
        queue: &Queue<R>,
        node: &Node<R::Mark>,
    ) -> bool {
        self.check_is_idle();
        // SAFETY: no request is submitted, so none is moved or overwritten.
        let place = &mut unsafe { self.get_unchecked_mut() }.0;
        let request = &*place.insert(CancelRequest::new(node, None));
        Capability::Withdrawals.note_use();
        node.set_withdrawing(true);
        // SAFETY: the request is pinned and outlives its answer, and so does a withdrawing node.
        let is_submitted = unsafe { queue.inbox.try_submit_cancel(request) };
        if !is_submitted {
            node.set_withdrawing(false);
            *place = None;
        }
        is_submitted
    }

    #[inline]
    fn check_is_idle(&self) {
        let is_idle = self.0.as_ref().is_none_or(CancelRequest::is_answered);
        abort_on_panic(|| assert!(is_idle, "a withdrawal is still with the queue"));
    }
}

impl<R: Rules> Drop for Withdrawal<R> {
    #[inline]
    fn drop(&mut self) {
        self.check_is_idle();
    }
}
