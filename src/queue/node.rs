//! A waiter's record, which lives in its future.
//!
//! **The node invariant.** From [`Loose::new`] until it is settled or removed from its list, a
//! node is *queued*: it does not move and is not freed, and it is in exactly one place, which is
//! the inbox, a chain of arrivals, a list, or a `Loose`. Only whoever holds that place touches its
//! cells. The one exception is `waker`. The owner of the lists only reads it, so the node's waiter may
//! read it at any time. To write it, the waiter must own the lists.

use core::{
    marker::PhantomPinned,
    mem::{self, ManuallyDrop},
    ops::Deref,
    ptr::NonNull,
    task::Waker,
};

use super::{Priority, Request};
use crate::sync::{AtomicU8, NodeCell, NodeUnsafeCell, Ordering};

pub(super) type Link<M> = Option<NonNull<Node<M>>>;

#[repr(align(4))]
pub(super) struct Node<M> {
    pub(super) next: NodeCell<Link<M>>,
    /// Meaningful only in a list.
    pub(super) prev: NodeCell<NonNull<Node<M>>>,
    pub(super) mark: NodeCell<M>,
    pub(super) demand: NodeCell<Demand>,
    pub(super) need: u32,
    pub(super) priority: Priority,
    /// Moved out, by a read that leaves the bits in place, when the node stops being queued or is `LENT`.
    waker: NodeUnsafeCell<ManuallyDrop<Waker>>,
    decision: AtomicU8,
    /// Other threads use the node while its future is borrowed mutably. `!Unpin` is what stops
    /// the compiler from taking that borrow to be unique.
    _aliased: PhantomPinned,
}

// SAFETY: the links are only followed under the node invariant, whichever thread does so.
unsafe impl<M: Send> Send for Node<M> {}
// SAFETY: by the node invariant the cells have one user at a time, and `Waker` is `Sync`.
unsafe impl<M: Send> Sync for Node<M> {}

/// Whether a node's need shows in the balance.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Demand {
    Posted = 1,
    /// To subtract it would have taken the balance below its floor. The gate counts the node until it leaves.
    Deferred = 2,
    /// It was deferred, and the owner has posted it since.
    PostedLate = 3,
    /// It is standing by: its need is only for the rules to judge, and is never granted.
    None = 0,
}

/// The discriminants make each of these a test of one bit, where a `match` compiles to a jump table.
impl Demand {
    #[inline]
    pub(super) fn is_posted(self) -> bool {
        self as u8 & Self::Posted as u8 != 0
    }

    #[inline]
    pub(super) fn was_deferred(self) -> bool {
        self as u8 & Self::Deferred as u8 != 0
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Decision {
    Granted = 1,
    Refused = 2,
}

/// In place of a decision: the node is still queued, and its waker has been moved out and woken.
/// Relaxed: only an owner of the lists writes it, and the waiter must see it only after that wake-up.
const LENT: u8 = 3;

impl<M> Node<M> {
    #[inline]
    pub(super) fn new(request: Request<M>, demand: Demand, waker: Waker) -> Self {
        Self {
            next: NodeCell::new(None),
            prev: NodeCell::new(NonNull::dangling()),
            mark: NodeCell::new(request.mark),
            demand: NodeCell::new(demand),
            need: request.need,
            priority: request.priority,
            waker: NodeUnsafeCell::new(ManuallyDrop::new(waker)),
            decision: AtomicU8::new(0),
            _aliased: PhantomPinned,
        }
    }

    /// For whoever holds the node's place.
    #[inline]
    pub(super) fn request(&self) -> Request<M>
    where
        M: Copy,
    {
        Request {
            need: self.need,
            priority: self.priority,
            mark: self.mark.get(),
        }
    }

    /// Once this is `Some`, the node belongs to its waiter alone again.
    #[inline]
    pub(super) fn decision(&self) -> Option<Decision> {
        // Acquire: pairs with `settle`, after the owner's last use of the node.
        match self.decision.load(Ordering::Acquire) {
            0 => None,
            1 => Some(Decision::Granted),
            LENT if cfg!(feature = "std") => None,
            _ => Some(Decision::Refused),
        }
    }

    #[inline(always)]
    fn is_lent(&self) -> bool {
        cfg!(feature = "std") && self.decision.load(Ordering::Relaxed) == LENT
    }

    /// For the node's waiter. The owner may just have moved the waker out, and then this
    /// compares the bits that were left behind. That is harmless: on `true`, the waker that the owner
    /// wakes is the same as `waker`, and on `false` `replace_waker` has the task polled again.
    #[inline]
    pub(super) fn will_wake(&self, waker: &Waker) -> bool {
        // A decision may have replaced `LENT` since the waiter looked, and then nobody has a waker to wake.
        // Relaxed: a waiter that has read `LENT` cannot read the 0 from before it.
        let is_gone = cfg!(feature = "std") && self.decision.load(Ordering::Relaxed) != 0;
        // SAFETY: only the waiter writes this cell, and `will_wake` follows no pointer.
        !is_gone && self.waker.with(|own| unsafe { &*own }.will_wake(waker))
    }

    /// # Safety
    ///
    /// The node is in no list and will not be again, and this is the only call for it. Or else the
    /// caller is `lend_waker`.
    #[inline]
    pub(super) unsafe fn take_waker(&self) -> Waker {
        if self.is_lent() {
            return Waker::noop().clone();
        }
        // SAFETY: it is moved out once. It is not being written, since that takes owning a list
        // that holds the node.
        ManuallyDrop::into_inner(self.waker.with(|waker| unsafe { waker.read() }))
    }

    /// The node stays queued. The caller must wake the waker, so that the waiter brings another.
    ///
    /// # Safety
    ///
    /// The caller owns the list that the node is in.
    #[cfg(feature = "std")]
    pub(super) unsafe fn lend_waker(&self) -> Waker {
        // SAFETY: `LENT` keeps every later call from moving it out again.
        let waker = unsafe { self.take_waker() };
        self.decision.store(LENT, Ordering::Relaxed);
        waker
    }

    /// # Safety
    ///
    /// The caller is the node's waiter and owns the list that the node is in.
    pub(super) unsafe fn swap_waker(&self, waker: &mut Waker) {
        // SAFETY: the waiter and the owner are the only ones who use this cell.
        self.waker
            .with_mut(|own| mem::swap(&mut **unsafe { &mut *own }, waker));
        if self.is_lent() {
            // Those were only the bits that `lend_waker` left behind.
            mem::forget(mem::replace(waker, Waker::noop().clone()));
            self.decision.store(0, Ordering::Relaxed);
        }
    }
}

/// The sole right to a queued node that is in neither the inbox nor a list.
#[must_use = "its waiter would wait for ever"]
pub(super) struct Loose<M>(NonNull<Node<M>>);

impl<M> Loose<M> {
    /// # Safety
    ///
    /// The node is queued, or is from now on, and the caller gives up the only place it was in.
    #[inline]
    pub(super) unsafe fn new(node: NonNull<Node<M>>) -> Self {
        Self(node)
    }

    #[inline]
    pub(super) fn as_raw(&self) -> NonNull<Node<M>> {
        self.0
    }

    /// Gives up the right to the node, for the caller to put it in a place.
    #[inline]
    pub(super) fn into_raw(self) -> NonNull<Node<M>> {
        self.0
    }

    /// Hands the node back to its waiter, who may free it at once.
    #[inline]
    pub(super) fn settle(self, decision: Decision) -> Waker {
        let node = self.0.as_ptr();
        // SAFETY: the node is in no list, and the store below ends its time in the queue.
        let waker = unsafe { self.take_waker() };
        // SAFETY: the node is alive until this store lands, and nothing but the atomic is
        // borrowed across it.
        let word = unsafe { &(*node).decision };
        // Release: the waiter sees what the permits' last holders did, and frees the node only after
        // our last use of it.
        word.store(decision as u8, Ordering::Release);
        waker
    }
}

impl<M> Deref for Loose<M> {
    type Target = Node<M>;

    #[inline]
    fn deref(&self) -> &Node<M> {
        // SAFETY: a queued node is alive, and it stays queued while this `Loose` exists.
        unsafe { self.0.as_ref() }
    }
}
