//! A ring of nodes. One pointer reaches both ends, and no node points back at the list, so a
//! queue that holds a forgotten waiter may still be moved.

use core::ptr::NonNull;

use super::node::{Link, Loose, Node};

/// **The list invariant.** Every node reachable from `front` is queued, has this list as its
/// place, and has `next` and `prev` set to its neighbours in the ring.
pub(super) struct List<M> {
    front: Link<M>,
}

impl<M> List<M> {
    pub(super) const fn new() -> Self {
        Self { front: None }
    }

    #[inline]
    pub(super) fn front(&self) -> Option<&Node<M>> {
        // SAFETY: by the list invariant it is alive until removed, which needs `&mut self`.
        self.front.map(|front| unsafe { front.as_ref() })
    }

    #[cfg(feature = "std")]
    pub(super) fn iter(&self) -> impl Iterator<Item = &Node<M>> {
        // SAFETY: the front is in this list.
        unsafe { self.iter_from(self.front()) }
    }

    /// # Safety
    ///
    /// `first` is in this list.
    #[cfg(feature = "std")]
    pub(super) unsafe fn iter_from<'a>(
        &'a self,
        first: Option<&'a Node<M>>,
    ) -> impl Iterator<Item = &'a Node<M>> {
        core::iter::successors(first, |node| {
            let next = node.next.get().filter(|&next| Some(next) != self.front)?;
            // SAFETY: by the list invariant it is alive until removed, which needs `&mut self`.
            Some(unsafe { next.as_ref() })
        })
    }

    #[inline]
    pub(super) fn push_back(&mut self, node: Loose<M>) -> NonNull<Node<M>> {
        let back = self.front().map(|front| front.prev.get());
        let node = node.into_raw();
        let front = *self.front.get_or_insert(node);
        // SAFETY: each is `node`, which was ours to place, or is in this list.
        unsafe {
            join(back.unwrap_or(node), node);
            join(node, front);
        }
        node
    }

    pub(super) fn push_front(&mut self, node: Loose<M>) {
        self.front = Some(self.push_back(node));
    }

    /// Puts `node` ahead of the first node that fails `test`.
    #[cold]
    pub(super) fn insert_after_leading(&mut self, node: Loose<M>, test: impl Fn(&Node<M>) -> bool) {
        // Turn the ring until that place is at its back, and afterwards turn it to where it was.
        let (first, mut leader) = (self.front, None);
        while let Some(ahead) = self.front().filter(|&front| test(front)) {
            (self.front, leader) = (ahead.next.get(), first);
            if self.front == first {
                break;
            }
        }
        let node = self.push_back(node);
        self.front = leader.or(Some(node));
    }

    #[inline]
    pub(super) fn pop_front(&mut self) -> Option<Loose<M>> {
        // SAFETY: the front is in this list.
        self.front.map(|front| unsafe { self.remove(front) })
    }

    #[inline]
    pub(super) fn pop_front_if(&mut self, test: impl Fn(&Node<M>) -> bool) -> Option<Loose<M>> {
        self.front().filter(|&front| test(front))?;
        self.pop_front()
    }

    /// # Safety
    ///
    /// `node` is in this list.
    #[inline]
    pub(super) unsafe fn remove(&mut self, node: NonNull<Node<M>>) -> Loose<M> {
        // SAFETY: this list was its place, and the rest of this function unlinks it.
        let loose = unsafe { Loose::new(node) };
        match loose.next.get() {
            Some(next) if next != node => {
                // SAFETY: by the list invariant its neighbours are in this list.
                unsafe { join(loose.prev.get(), next) };
                if self.front == Some(node) {
                    self.front = Some(next);
                }
            }
            _ => self.front = None,
        }
        loose
    }
}

/// # Safety
///
/// Both nodes are queued, and the caller holds their place.
#[inline]
unsafe fn join<M>(first: NonNull<Node<M>>, second: NonNull<Node<M>>) {
    // SAFETY: queued nodes are alive.
    unsafe { first.as_ref() }.next.set(Some(second));
    // SAFETY: as above.
    unsafe { second.as_ref() }.prev.set(first);
}

#[cfg(all(test, not(loom)))]
mod tests {
    use core::task::Waker;
    use std::{collections::VecDeque, vec::Vec};

    use super::*;
    use crate::queue::{Priority, Request, node::Demand};

    /// The needs from front to back, checking on the way that each `prev` undoes a `next`.
    fn walk(list: &List<()>, nodes: &[Node<()>]) -> VecDeque<u32> {
        let find = |link| nodes.iter().find(|&node| Some(NonNull::from(node)) == link);
        let mut needs = VecDeque::new();
        let mut at = find(list.front);
        while let Some(node) = at {
            needs.push_back(node.need);
            let next = find(node.next.get()).unwrap();
            assert_eq!(next.prev.get(), NonNull::from(node));
            at = (node.next.get() != list.front).then_some(next);
        }
        needs
    }

    #[test]
    fn behaves_like_a_deque() {
        let node = |need| {
            let request = Request {
                need,
                priority: Priority::Normal,
                mark: (),
            };
            Node::new(request, Demand::Posted, Waker::noop().clone())
        };
        let nodes: Vec<_> = (0..6).map(node).collect();
        let (mut list, mut deque) = (List::new(), VecDeque::new());
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..if cfg!(miri) { 200 } else { 5000 } {
            let node = random.choice(&nodes).unwrap();
            match (deque.contains(&node.need), random.bool()) {
                (true, true) => assert_eq!(list.pop_front().map(|n| n.need), deque.pop_front()),
                (true, false) => {
                    // SAFETY: the list holds what the deque holds.
                    assert_eq!(unsafe { list.remove(node.into()) }.need, node.need);
                    deque.retain(|&need| need != node.need);
                }
                (false, _) => {
                    // SAFETY: the node is in no list, and outlives this one.
                    let loose = unsafe { Loose::new(node.into()) };
                    let place = match random.u8(..3) {
                        0 => {
                            list.push_front(loose);
                            0
                        }
                        1 => {
                            list.push_back(loose);
                            deque.len()
                        }
                        _ => {
                            list.insert_after_leading(loose, |other| other.need < node.need);
                            deque.iter().take_while(|&&need| need < node.need).count()
                        }
                    };
                    deque.insert(place, node.need);
                }
            }
            assert_eq!(walk(&list, &nodes), deque);
        }
    }
}
