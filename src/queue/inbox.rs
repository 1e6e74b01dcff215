//! One word that says whether the lists are owned, and what has been left for the owner.
//!
//! | value | meaning |
//! |---|---|
//! | `FREE` | nobody owns the lists, and every queued node is in one |
//! | a node, tagged `PARKED` | the same, but for this node, which the next owner will list |
//! | `OWNED` | somebody does, and nothing has been submitted since they last looked |
//! | `DIRTY` | somebody does, and must go round again |
//! | a node | the same, and this is the newest of a stack of nodes to be listed |
//!
//! Every change is a read-modify-write of this word, so submitting and giving up are totally
//! ordered: either the owner sees the submission, or the submitter becomes the owner.

use core::ptr::{self, NonNull};

use super::node::{Link, Loose, Node};
use crate::sync::{self, AtomicPtr, Ordering, SpinWait, const_fn};

/// Nodes are aligned to at least four, so the two low bits of the word tell its cases apart.
const TAG: usize = 3;
const PARKED: usize = 2;

pub(super) struct Inbox<M>(AtomicPtr<Node<M>>);

impl<M> Inbox<M> {
    const FREE: *mut Node<M> = ptr::null_mut();
    const OWNED: *mut Node<M> = ptr::without_provenance_mut(1);
    const DIRTY: *mut Node<M> = ptr::without_provenance_mut(3);

    const_fn! {
        pub(super) const fn new() -> Self {
            Self(AtomicPtr::new(Self::FREE))
        }
    }

    fn top_node(word: *mut Node<M>) -> Link<M> {
        NonNull::new(word).filter(|_| word.addr() & TAG == 0)
    }

    /// Makes the caller the owner and returns the parked node, or returns the word as it was found.
    #[inline]
    pub(super) fn try_own(&self) -> Result<Option<Loose<M>>, *mut Node<M>> {
        let is_parked = |word: &*mut Node<M>| word.addr() & TAG == PARKED;
        let guess = sync::hint(|| self.0.load(Ordering::Relaxed)).filter(is_parked);
        let mut expected = guess.unwrap_or(Self::FREE);
        // Acquire: sees the lists as the last owner left them, and the parked node.
        while let Err(seen) =
            self.0
                .compare_exchange(expected, Self::OWNED, Ordering::Acquire, Ordering::Relaxed)
        {
            if seen != Self::FREE && !is_parked(&seen) {
                return Err(seen);
            }
            expected = seen;
        }
        // SAFETY: the exchange took the parked node, if there was one, out of the inbox.
        Ok(unsafe { Self::claim(expected) })
    }

    /// Leaves the node for the next owner, if there is no owner now and no other node is parked.
    #[inline]
    pub(super) fn try_park(&self, node: Loose<M>) -> Result<(), Loose<M>> {
        let word = Self::expose(&node).map_addr(|address| address | PARKED);
        // Release: publishes the node. Acquire: sees all that the last pass saw and did.
        let parked = self
            .0
            .compare_exchange(Self::FREE, word, Ordering::AcqRel, Ordering::Relaxed);
        parked.map(drop).map_err(|_| node)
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
            let top = Self::top_node(seen);
            let word = match &node {
                Some(node) => {
                    node.next.set(top);
                    Self::expose(node)
                }
                None => top.map_or(Self::DIRTY, NonNull::as_ptr),
            };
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
        // Release: publishes the lists to the next owner.
        let given_up = self.0.compare_exchange(
            Self::OWNED,
            Self::FREE,
            Ordering::Release,
            Ordering::Relaxed,
        );
        if given_up.is_ok() {
            SpinWait::relieve();
            return Ok(());
        }
        // Acquire: pairs with every submission since the last look.
        let mut stack = self.0.swap(Self::OWNED, Ordering::Acquire);
        let mut arrivals = Arrivals::NONE;
        // SAFETY: the inbox was the place of the whole stack, and the swap took it out.
        while let Some(newest) = unsafe { Self::claim(stack) } {
            stack = newest.next.get().map_or(ptr::null_mut(), NonNull::as_ptr);
            arrivals = arrivals.after(Some(newest));
        }
        Err(arrivals)
    }

    /// An exchange compares addresses. If a node was freed and another came in its place, it can
    /// succeed with the old node's pointer in hand. So nodes go through the inbox by address alone.
    #[inline]
    fn expose(node: &Loose<M>) -> *mut Node<M> {
        ptr::without_provenance_mut(node.as_raw().as_ptr().expose_provenance())
    }

    /// # Safety
    ///
    /// If `word` names a node, the caller has just taken that node out of the inbox.
    #[inline]
    unsafe fn claim(word: *mut Node<M>) -> Option<Loose<M>> {
        let node = NonNull::new(ptr::with_exposed_provenance_mut(word.addr() & !TAG))?;
        // SAFETY: the node was exposed on its way in, and the caller holds its only place.
        Some(unsafe { Loose::new(node) })
    }
}

/// Loose nodes, chained through `next`, oldest first.
pub(super) struct Arrivals<M>(Link<M>);

impl<M> Arrivals<M> {
    pub(super) const NONE: Self = Self(None);

    /// The same, with `older` in front.
    #[inline]
    fn after(self, older: Option<Loose<M>>) -> Self {
        let Some(older) = older else { return self };
        older.next.set(self.0);
        Self(Some(older.into_raw()))
    }
}

impl<M> Iterator for Arrivals<M> {
    type Item = Loose<M>;

    #[inline]
    fn next(&mut self) -> Option<Loose<M>> {
        // SAFETY: `after` made this chain the node's place, and the next line unchains it.
        let oldest = unsafe { Loose::new(self.0?) };
        self.0 = oldest.next.get();
        Some(oldest)
    }
}
