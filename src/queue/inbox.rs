//! One word that says whether the lists are owned, and what has been left for the owner.
//!
//! | value | meaning |
//! |---|---|
//! | `FREE` | nobody owns the lists, and every queued node is in one |
//! | a node | the same, but for this *parked* node, which the next owner will list |
//! | `OWNED` | somebody does, and nothing has been submitted since they last looked |
//! | `DIRTY` | the lists are owned, and the owner must go round again |
//! | a node, tagged `NODE` | the same, and this is the newest of a stack of submissions |
//! | a [`CancelRequest`], tagged `CANCEL` | the same |
//!
//! Every change is a read-modify-write of this word, so submitting and giving up are totally
//! ordered: either the owner sees the submission, or the submitter becomes the owner.

use core::ptr::{self, NonNull};

use super::{
    cancel_request::{CancelRequest, CancelRequests},
    node::{Link, Loose, Node},
};
use crate::sync::{self, AtomicPtr, Ordering, Parker, SpinWait, const_fn};

/// Nodes and requests are aligned to at least four, which leaves two bits. Either means "owned".
const TAG: usize = 3;
const NODE: usize = 1;
const CANCEL: usize = 3;

type Word<M> = *mut Node<M>;

pub(super) struct Inbox<M>(AtomicPtr<Node<M>>);

impl<M> Inbox<M> {
    const FREE: Word<M> = ptr::null_mut();
    const OWNED: Word<M> = ptr::without_provenance_mut(1);
    const DIRTY: Word<M> = ptr::without_provenance_mut(3);

    const_fn! {
        pub(super) const fn new() -> Self {
            Self(AtomicPtr::new(Self::FREE))
        }
    }

    #[inline]
    fn is_owned(word: Word<M>) -> bool {
        word.addr() & TAG != 0
    }

    /// The newest submission, with its tag, in a word that `is_owned`.
    #[inline]
    fn top(word: Word<M>) -> Link<M> {
        NonNull::new(word).filter(|_| word.addr() > TAG)
    }

    /// Whether there is no owner, and no node is parked.
    #[inline]
    pub(super) fn is_free(&self) -> bool {
        // SeqCst: the handshake of `Queue::take_back`. It also acquires from `give_up`, so the
        // caller's next load of `posted` is the last owner's.
        self.0.load(Ordering::SeqCst) == Self::FREE
    }

    /// Makes the caller the owner and returns the parked node, or returns the word as it was found.
    #[inline]
    pub(super) fn try_own(&self) -> Result<Option<Loose<M>>, Word<M>> {
        let mut seen = sync::hint(|| self.0.load(Ordering::Relaxed)).unwrap_or(Self::FREE);
        while !Self::is_owned(seen) {
            // SeqCst: the handshake of `Queue::take_back`. It also sees the lists as the last owner
            // left them, and the parked node.
            match self.exchange(seen, Self::OWNED, Ordering::SeqCst) {
                // SAFETY: the exchange took the parked node, if there was one, out of the inbox.
                Ok(()) => return Ok(unsafe { Self::claim_node(seen) }),
                Err(now) => seen = now,
            }
        }
        Err(seen)
    }

    /// Leaves the node for the next owner, if there is no owner now and no other node is parked.
    #[inline]
    pub(super) fn try_park(&self, node: Loose<M>) -> Result<(), Loose<M>> {
        // SeqCst: the handshake of `Queue::take_back`. It also publishes the node to `try_own`, and
        // acquires from `give_up`, so the caller's next load of `posted` is the last owner's.
        let parked = self.exchange(Self::FREE, Self::expose(node.as_raw(), 0), Ordering::SeqCst);
        parked.map_err(|_| node)
    }

    /// Takes the node out of the inbox, if it is still parked there. Nobody else has then used it.
    #[inline]
    pub(super) fn try_unpark(&self, node: &Node<M>) -> bool {
        let word = ptr::without_provenance_mut(ptr::from_ref(node).addr());
        sync::hint(|| self.0.load(Ordering::Relaxed)).is_none_or(|guess| guess == word)
            && self.exchange(word, Self::FREE, Ordering::Relaxed).is_ok()
    }

    /// Makes the caller the owner, with its node still to be listed, or else leaves the node and
    /// the need for another round to the present owner.
    #[inline]
    pub(super) fn own_or_submit(&self, node: Option<Loose<M>>) -> Option<Arrivals<M>> {
        loop {
            let seen = match self.try_own() {
                Ok(parked) => return Some(Arrivals::NONE.after(node).after(parked)),
                Err(seen) => seen,
            };
            let top = Self::top(seen);
            let word = match &node {
                Some(node) => {
                    node.next.set(top);
                    Self::expose(node.as_raw(), NODE)
                }
                None => top.map_or(Self::DIRTY, NonNull::as_ptr),
            };
            // Release: the owner's next round sees the node, and what made us submit. That is why
            // the word is written even when it does not change.
            if self.exchange(seen, word, Ordering::Release).is_ok() {
                return None;
            }
        }
    }

    /// Leaves the request to the present owner. Returns false if there is none.
    ///
    /// # Safety
    ///
    /// The request's node was admitted to this queue. On `true`, the caller upholds the request
    /// invariant.
    pub(super) unsafe fn try_submit_cancel(&self, request: &CancelRequest<M>) -> bool {
        let word = Self::expose(NonNull::from(request), CANCEL);
        let mut seen = Self::OWNED;
        while Self::is_owned(seen) {
            request.below.set(Self::top(seen));
            // Release: publishes the request.
            match self.exchange(seen, word, Ordering::Release) {
                Ok(()) => return true,
                Err(now) => seen = now,
            }
        }
        false
    }

    /// Gives the lists up, unless something was submitted. Then the caller owns them still, and
    /// gets what came.
    ///
    /// # Safety
    ///
    /// The caller is the owner.
    #[inline]
    pub(super) unsafe fn give_up(&self) -> Result<(), Arrivals<M>> {
        // Release: publishes the lists to the next owner.
        let given_up = self.exchange(Self::OWNED, Self::FREE, Ordering::Release);
        if given_up.is_ok() {
            SpinWait::relieve();
            return Ok(());
        }
        // SAFETY: the caller is the owner still.
        Err(unsafe { self.take_submissions() })
    }

    /// # Safety
    ///
    /// The caller is the owner.
    #[cold]
    unsafe fn take_submissions(&self) -> Arrivals<M> {
        // Acquire: pairs with every submission since the last look.
        let mut stack = Self::top(self.0.swap(Self::OWNED, Ordering::Acquire));
        let mut arrivals = Arrivals::NONE;
        while let Some(newest) = stack.map(NonNull::as_ptr) {
            // The constant only saves flash: without a `Parker`, nobody can have made a request.
            if Parker::CAN_PARK && newest.addr() & TAG == CANCEL {
                // SAFETY: the inbox was the place of the whole stack, and the swap took it out.
                stack = unsafe { Self::claim_request(newest, &mut arrivals.cancels) };
            } else {
                // SAFETY: as above.
                let node = unsafe { Self::claim_node(newest) };
                stack = node.as_ref().and_then(|node| node.next.get());
                arrivals = arrivals.after(node);
            }
        }
        arrivals
    }

    #[inline(always)]
    fn exchange(&self, old: Word<M>, new: Word<M>, success: Ordering) -> Result<(), Word<M>> {
        let exchanged = self
            .0
            .compare_exchange(old, new, success, Ordering::Relaxed);
        exchanged.map(drop)
    }

    /// A compare-and-swap compares only addresses. Between a thread's load and its exchange, the node
    /// that it saw may be freed, and a new one queued at the same address. The exchange then succeeds,
    /// and the thread holds a pointer whose provenance is the freed node's. So the inbox stores bare
    /// addresses, and whoever takes one out makes a new pointer from the exposed provenance.
    #[inline]
    fn expose<T>(pointer: NonNull<T>, tag: usize) -> Word<M> {
        ptr::without_provenance_mut(pointer.as_ptr().expose_provenance() | tag)
    }

    #[inline]
    fn exposed<T>(word: Word<M>) -> Option<NonNull<T>> {
        NonNull::new(ptr::with_exposed_provenance_mut(word.addr() & !TAG))
    }

    /// # Safety
    ///
    /// `word` names nothing, or a node that the caller has just taken out of the inbox.
    #[inline]
    unsafe fn claim_node(word: Word<M>) -> Option<Loose<M>> {
        // SAFETY: the node was exposed on its way in, and the caller holds its only place.
        Self::exposed(word).map(|node| unsafe { Loose::new(node) })
    }

    /// Moves a request to `cancels`, and returns what was under it.
    ///
    /// # Safety
    ///
    /// `word` names a request that the caller has just taken out of the inbox.
    #[inline]
    unsafe fn claim_request(word: Word<M>, cancels: &mut CancelRequests<M>) -> Link<M> {
        let request = Self::exposed(word)?;
        // SAFETY: the request was exposed on its way in, and the caller holds its only place.
        unsafe { cancels.push(request) };
        // SAFETY: by the request invariant it is alive, and `cancels` is now its place.
        unsafe { request.as_ref() }.below.get()
    }
}

/// What the owner has taken out of the inbox.
pub(super) struct Arrivals<M> {
    /// Loose nodes, chained through `next`, oldest first.
    nodes: Link<M>,
    pub(super) cancels: CancelRequests<M>,
}

impl<M> Arrivals<M> {
    pub(super) const NONE: Self = Self {
        nodes: None,
        cancels: CancelRequests::NONE,
    };

    /// The same, with `older` in front.
    #[inline]
    fn after(mut self, older: Option<Loose<M>>) -> Self {
        if let Some(older) = older {
            older.next.set(self.nodes);
            self.nodes = Some(older.into_raw());
        }
        self
    }

    #[inline]
    pub(super) fn next_node(&mut self) -> Option<Loose<M>> {
        // SAFETY: `after` made this chain the node's place, and the next line unchains it.
        let oldest = unsafe { Loose::new(self.nodes?) };
        self.nodes = oldest.next.get();
        Some(oldest)
    }
}
