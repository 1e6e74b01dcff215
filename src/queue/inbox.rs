//! One word that says whether the lists are owned, and what has been left for the owner.
//!
//! | value | meaning |
//! |---|---|
//! | `FREE` | nobody owns the lists, and every queued node is in one |
//! | `OWNED` | somebody does, and nothing has been submitted since they last looked |
//! | `DIRTY` | somebody does, and must go round again |
//! | a node | the same, and this is the newest of a stack of nodes to be listed |
//!
//! Every change is a read-modify-write of this word, so submitting and giving up are totally
//! ordered: either the owner sees the submission, or the submitter becomes the owner.

use core::ptr::{self, NonNull};

use super::node::{Link, Loose, Node};
use crate::sync::{AtomicPtr, Ordering, Patience, const_fn};

pub(super) struct Inbox<M>(AtomicPtr<Node<M>>);

impl<M> Inbox<M> {
    const FREE: *mut Node<M> = ptr::null_mut();
    // Nodes are aligned to a pointer, so no node has an odd address.
    const OWNED: *mut Node<M> = ptr::without_provenance_mut(1);
    const DIRTY: *mut Node<M> = ptr::without_provenance_mut(3);

    const_fn! {
        pub(super) const fn new() -> Self {
            Self(AtomicPtr::new(Self::FREE))
        }
    }

    fn top_node(word: *mut Node<M>) -> Link<M> {
        NonNull::new(word).filter(|_| word.addr() & 1 == 0)
    }

    /// Makes the caller the owner, or returns the word as it was found.
    #[inline]
    fn take_if_free(&self) -> Result<*mut Node<M>, *mut Node<M>> {
        // Acquire: sees the books as the last owner left them.
        self.0.compare_exchange(
            Self::FREE,
            Self::OWNED,
            Ordering::Acquire,
            Ordering::Relaxed,
        )
    }

    /// Whether the caller has become the owner.
    #[inline]
    pub(super) fn try_own(&self) -> bool {
        self.take_if_free().is_ok()
    }

    /// Makes the caller the owner, with its node still to be listed, or else leaves the node and
    /// the need for another round to the present owner.
    #[inline]
    pub(super) fn own_or_submit(&self, node: Option<Loose<M>>) -> Option<Arrivals<M>> {
        let pointer = node.as_ref().map(Loose::as_raw);
        // A swap compares addresses. If a node was freed and another pushed in its place, it can
        // succeed and store the old node's pointer. So `give_up` goes by address alone.
        let _ = pointer.map(|node| node.as_ptr().expose_provenance());
        loop {
            let Err(seen) = self.take_if_free() else {
                return Some(Arrivals::only(node));
            };
            if let Some(node) = &node {
                node.next.set(Self::top_node(seen));
            }
            let word = pointer
                .or(Self::top_node(seen))
                .map_or(Self::DIRTY, NonNull::as_ptr);
            // Release: the owner's next round sees the node, and what made us submit. That is why
            // the word is written even when it does not change.
            let submitted =
                self.0
                    .compare_exchange(seen, word, Ordering::Release, Ordering::Relaxed);
            if submitted.is_ok() {
                return None;
            }
        }
    }

    /// Gives the lists up, unless something was submitted. Then the caller owns them still, and
    /// gets the nodes that came.
    ///
    /// # Safety
    ///
    /// The caller is the owner.
    #[inline]
    pub(super) unsafe fn give_up(&self) -> Result<(), Arrivals<M>> {
        // Release: publishes the books to the next owner.
        let given_up = self.0.compare_exchange(
            Self::OWNED,
            Self::FREE,
            Ordering::Release,
            Ordering::Relaxed,
        );
        if given_up.is_ok() {
            Patience::relieve();
            return Ok(());
        }
        // Acquire: pairs with every submission since the last look.
        let mut stack = Self::top_node(self.0.swap(Self::OWNED, Ordering::Acquire));
        let mut arrivals = Arrivals::only(None);
        while let Some(newest) = stack {
            let newest = ptr::with_exposed_provenance_mut(newest.as_ptr().addr());
            // SAFETY: the address is not null, and is that of a node that was exposed when pushed.
            // The inbox was the place of the whole stack, and the swap took it out.
            let newest = unsafe { Loose::new(NonNull::new_unchecked(newest)) };
            stack = newest.next.get();
            arrivals.push_front(newest);
        }
        Err(arrivals)
    }
}

/// Loose nodes, chained through `next`, oldest first.
pub(super) struct Arrivals<M>(Link<M>);

impl<M> Arrivals<M> {
    #[inline]
    pub(super) fn only(node: Option<Loose<M>>) -> Self {
        let mut arrivals = Self(None);
        if let Some(node) = node {
            arrivals.push_front(node);
        }
        arrivals
    }

    #[inline]
    fn push_front(&mut self, node: Loose<M>) {
        node.next.set(self.0);
        self.0 = Some(node.into_raw());
    }
}

impl<M> Iterator for Arrivals<M> {
    type Item = Loose<M>;

    #[inline]
    fn next(&mut self) -> Option<Loose<M>> {
        // SAFETY: `push_front` made this chain the node's place, and the next line unchains it.
        let oldest = unsafe { Loose::new(self.0?) };
        self.0 = oldest.next.get();
        Some(oldest)
    }
}
