//! How a drop that finds the lists owned has the owner take its node out, and parks meanwhile.
//!
//! **The request invariant.** From its submission until it is answered, a request and its node are
//! alive and do not move, and it is in exactly one place: the inbox, or a [`CancelRequests`]. Only
//! whoever holds that place touches its cells.
//!
//! To make a request takes a [`Parker`], and that type has no values unless `Parker::CAN_PARK`. So
//! where the constant is false there are no requests, and the code that tests it drops out of firmware.
//!
//! A drop that has parked sets its thread's token again, in case that was meant for an outer `block_on`.
//! A thread so near its end that std has no handle for it sleeps instead, from 50 µs to 1 ms at a time,
//! or yields where sleeping is forbidden.

use core::ptr::NonNull;

use super::{
    inbox::Inbox,
    node::{Link, Node},
};
use crate::sync::{AtomicBool, NodeCell, Ordering, Parker, Unparker};

#[repr(align(4))]
pub(super) struct CancelRequest<M> {
    node: NonNull<Node<M>>,
    /// What is under it in the inbox's stack.
    pub(super) below: NodeCell<Link<M>>,
    next: NodeCell<Option<NonNull<Self>>>,
    unparker: NodeCell<Option<Unparker>>,
    is_answered: AtomicBool,
}

impl<M> CancelRequest<M> {
    /// Leaves a request for `node` in the inbox, and parks until it is answered. By then the node has
    /// a decision, or has been unlinked without one. Returns false at once if the lists have no owner.
    ///
    /// # Safety
    ///
    /// `node` was admitted to the queue of `inbox`, and has not been cancelled.
    pub(super) unsafe fn submit_and_wait(parker: Parker, node: &Node<M>, inbox: &Inbox<M>) -> bool {
        let request = Self {
            node: NonNull::from(node),
            below: NodeCell::new(None),
            next: NodeCell::new(None),
            unparker: NodeCell::new(parker.unparker()),
            is_answered: AtomicBool::new(false),
        };
        // SAFETY: the request and the node are borrowed until `park_until` has seen the answer.
        let is_submitted = unsafe { inbox.try_submit_cancel(&request) };
        if is_submitted {
            parker.park_until(|| request.is_answered());
        }
        is_submitted
    }

    fn is_answered(&self) -> bool {
        // Acquire: pairs with `answer`.
        self.is_answered.load(Ordering::Acquire)
    }

    /// # Safety
    ///
    /// The request was submitted, and the caller gives up the only place it was in.
    #[inline]
    unsafe fn answer(request: NonNull<Self>) {
        // SAFETY: the request is alive until this store lands, and nothing but the atomic is
        // borrowed across it.
        let is_answered = unsafe { &(*request.as_ptr()).is_answered };
        // Release: orders our use of the request and of its node before their end.
        is_answered.store(true, Ordering::Release);
    }
}

/// Requests that the owner has taken out of the inbox.
#[must_use = "their threads would wait for ever"]
pub(super) struct CancelRequests<M>(Option<NonNull<CancelRequest<M>>>);

impl<M> CancelRequests<M> {
    pub(super) const NONE: Self = Self(None);

    /// Puts the request in front.
    ///
    /// # Safety
    ///
    /// The request was submitted, and the caller gives up the only place it was in.
    #[inline]
    pub(super) unsafe fn push(&mut self, request: NonNull<CancelRequest<M>>) {
        // SAFETY: by the request invariant it is alive, and the caller holds its place.
        unsafe { request.as_ref() }.next.set(self.0);
        self.0 = Some(request);
    }

    #[inline]
    fn pop(&mut self) -> Option<NonNull<CancelRequest<M>>> {
        let request = self.0.filter(|_| Parker::CAN_PARK)?;
        // SAFETY: by the request invariant it is alive, and this chain is its place.
        self.0 = unsafe { request.as_ref() }.next.get();
        Some(request)
    }

    /// Has `unlink` take out each request's node, unless that has a decision. The requests go to
    /// `served`, to be answered later.
    #[inline]
    pub(super) fn serve(mut self, served: &mut Self, mut unlink: impl FnMut(&Node<M>)) {
        while let Some(request) = self.pop() {
            // SAFETY: by the request invariant it is alive, and so is its node.
            let node = unsafe { request.as_ref().node.as_ref() };
            if node.decision().is_none() {
                unlink(node);
            }
            // SAFETY: `pop` took it out of its place.
            unsafe { served.push(request) };
        }
    }

    /// Lets the requests' threads go on.
    #[inline]
    pub(super) fn answer(mut self) {
        while let Some(request) = self.pop() {
            // SAFETY: by the request invariant it is alive, and `pop` has handed us its place.
            let unparker = unsafe { request.as_ref() }.unparker.take();
            // SAFETY: as above.
            unsafe { CancelRequest::answer(request) };
            if let Some(unparker) = unparker {
                unparker.unpark();
            }
        }
    }
}
