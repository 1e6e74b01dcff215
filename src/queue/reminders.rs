//! Waking listed waiters with no decision, so that each is polled once more. They keep their places.
//!
//! The owner may not clone a waker. So it moves each one out, and the waiter brings another in its poll.

use core::ptr;

use super::{Rules, list::List, lists::Progress, node::Node, wakers::Wakers};
use crate::sync::Maybe;

/// **The bookmark invariant.** It is null or a listed node, because `forget` sees each node that leaves.
pub(super) struct Reminders<R: Rules> {
    /// Where the last round ran out of room for wakers.
    bookmark: Maybe<R::Reminders, *const ()>,
}

impl<R: Rules> Reminders<R> {
    pub(super) const fn new() -> Self {
        let bookmark = Maybe::NULL;
        Self { bookmark }
    }

    #[inline]
    pub(super) fn forget(&mut self, node: &Node<R::Mark>) {
        if let Some(bookmark) = self
            .bookmark
            .get_mut()
            .filter(|at| ptr::addr_eq(**at, node))
        {
            *bookmark = ptr::null();
        }
    }

    #[cold]
    pub(super) fn send(
        &mut self,
        rules: &R,
        by_priority: &[List<R::Mark>; 3],
        wakers: &mut Wakers,
    ) -> Progress {
        let bookmark = self.bookmark.get().and_then(|at| {
            // SAFETY: by the bookmark invariant it is null, or alive in one of these lists.
            unsafe { at.cast::<Node<R::Mark>>().as_ref() }
        });
        let rest = bookmark.into_iter().flat_map(|node| {
            let (list, later) = by_priority[node.priority as usize..].split_at(1);
            // SAFETY: a listed node is in the list of its priority.
            unsafe { list[0].iter_from(Some(node)) }.chain(later.iter().flat_map(List::iter))
        });
        // All of them once more, since a waiter may have joined ahead of the bookmark.
        for node in rest.chain(by_priority.iter().flat_map(List::iter)) {
            let Some(mark) = R::reminded(node.mark.get()) else {
                continue;
            };
            if wakers.is_full() {
                self.bookmark = Maybe::new(|| ptr::from_ref(node).cast());
                return Progress::Unfinished;
            }
            node.mark.set(mark);
            // SAFETY: the caller owns the lists, or it could not lend them.
            wakers.push(unsafe { node.lend_waker() });
        }
        self.bookmark = Maybe::NULL;
        rules.reminders_sent();
        Progress::Done
    }
}
