//! How a drop that finds the lists owned has the owner unlink its node.
//!
//! **The request invariant.** A request lives on the stack of a thread that does nothing but wait
//! for it. From its submission until it is answered, it and its node are alive, and it is in exactly
//! one place: the inbox, or a [`CancelRequests`]. Only whoever holds that place touches its cells.

use core::ptr::NonNull;

use super::node::{Link, Node};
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
    /// Has `submit` put a request for `node` in the inbox, and parks until it is answered. By then
    /// the node has a decision, or has been unlinked without one. Returns what `submit` did.
    pub(super) fn submit_and_wait(node: &Node<M>, submit: impl FnOnce(&Self) -> bool) -> bool {
        let parker = Parker::new();
        let request = Self {
            node: NonNull::from(node),
            below: NodeCell::new(None),
            next: NodeCell::new(None),
            unparker: NodeCell::new(parker.unparker()),
            is_answered: AtomicBool::new(false),
        };
        let is_submitted = submit(&request);
        if is_submitted {
            // Acquire: pairs with `answer`.
            parker.park_until(|| request.is_answered.load(Ordering::Acquire));
        }
        is_submitted
    }
}

/// Requests that the owner has taken out of the inbox, in any order.
#[must_use = "their threads would wait for ever"]
pub(super) struct CancelRequests<M>(Option<NonNull<CancelRequest<M>>>);

impl<M> CancelRequests<M> {
    pub(super) const NONE: Self = Self(None);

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
        // Saying that there is none where nobody parks leaves all of this file out of firmware.
        let request = self.0.filter(|_| Parker::CAN_PARK)?;
        // SAFETY: by the request invariant it is alive, and this chain is its place.
        self.0 = unsafe { request.as_ref() }.next.get();
        Some(request)
    }

    /// Hands `unlink` each node that is still queued, and moves the requests to `served`.
    #[inline]
    pub(super) fn serve(mut self, served: &mut Self, mut unlink: impl FnMut(&Node<M>)) {
        while let Some(request) = self.pop() {
            // SAFETY: by the request invariant, the request and its node are alive.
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
            // SAFETY: the request is alive until this store lands, and nothing but the atomic is
            // borrowed across it.
            let is_answered = unsafe { &(*request.as_ptr()).is_answered };
            // Release: orders our use of the request and of its node before their end.
            is_answered.store(true, Ordering::Release);
            if let Some(unparker) = unparker {
                unparker.unpark();
            }
        }
    }
}
