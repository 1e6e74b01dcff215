//! An `Arc` whose count shares a word with a number of the caller's, so one write can change both.

use core::{marker::PhantomData, mem, ops::Deref, panic::RefUnwindSafe, ptr::NonNull};
use std::boxed::Box;

use super::{
    AtomicU64, NodeUnsafeCell,
    Ordering::{self, Relaxed},
};

/// The count is the upper half of the word, and the tag the lower.
const ONE_CLONE: u64 = 1 << 32;

/// Invariant: the pointer came from a `Box`, and the count is the number of clones that have not been
/// dropped. Whoever takes it to zero frees the box, and nobody else does.
pub(crate) struct TaggedArc<T>(NonNull<Shared<T>>, PhantomData<Shared<T>>);

struct Shared<T> {
    word: AtomicU64,
    value: T,
    /// Lets loom check that each use of the value comes before the box is freed.
    uses: NodeUnsafeCell<()>,
}

// SAFETY: as for `Arc`, clones on several threads share the value, and any of them may drop it.
unsafe impl<T: Send + Sync> Send for TaggedArc<T> {}
// SAFETY: a reference gives a clone, so this needs what `Send` does.
unsafe impl<T: Send + Sync> Sync for TaggedArc<T> {}

// `uses` holds no data for a panic to break.
impl<T: RefUnwindSafe> RefUnwindSafe for Shared<T> {}

#[inline]
fn with_tag(word: u64, tag: u32) -> u64 {
    word & !u64::from(u32::MAX) | u64::from(tag)
}

impl<T> TaggedArc<T> {
    pub(crate) fn new(value: T, tag: u32) -> Self {
        let shared = Box::new(Shared {
            word: AtomicU64::new(with_tag(ONE_CLONE, tag)),
            value,
            uses: NodeUnsafeCell::new(()),
        });
        Self(NonNull::from(Box::leak(shared)), PhantomData)
    }

    /// Borrows the word alone, because the box may be freed before a write that counts out has returned.
    /// Only a reference to nothing but an `UnsafeCell` may dangle in that way.
    #[inline]
    fn word(&self) -> &AtomicU64 {
        // SAFETY: this clone is in the count, or took it to zero and has yet to free the box.
        unsafe { &(*self.0.as_ptr()).word }
    }

    /// If so, the caller sees all that the other clones did before they were dropped.
    #[inline]
    pub(crate) fn is_unique(&mut self) -> bool {
        // Acquire: pairs with each drop.
        self.word().load(Ordering::Acquire) / ONE_CLONE == 1
    }

    /// Returns the old tag, or `None` if `change` does, and then orders nothing. `change` may run again.
    #[inline]
    pub(crate) fn update_tag(
        &self,
        order: Ordering,
        change: impl Fn(u32) -> Option<u32>,
    ) -> Option<u32> {
        let change = |word| Some(with_tag(word, change(word as u32)?));
        let old = self.word().fetch_update(order, Relaxed, change).ok()?;
        Some(old as u32)
    }

    /// A releasing `update_tag` and a drop, in one write. It does neither if `change` returns
    /// `None`, or if this is the last clone.
    #[inline]
    pub(crate) fn update_tag_and_drop(
        self,
        change: impl Fn(u32) -> Option<u32>,
    ) -> Result<(), Self> {
        let change = |word: u64| {
            let tag = change(word as u32).filter(|_| word / ONE_CLONE > 1)?;
            Some(with_tag(word - ONE_CLONE, tag))
        };
        // Release: as in `drop`.
        match self.word().fetch_update(Ordering::Release, Relaxed, change) {
            Ok(_) => {
                mem::forget(self);
                Ok(())
            }
            Err(_) => Err(self),
        }
    }

    /// # Safety
    ///
    /// The caller has taken the count to zero.
    #[cold]
    unsafe fn free(&mut self) {
        // Acquire: pairs with every other drop. Each later write was a read-modify-write, so it
        // carries their releases on.
        self.word().load(Ordering::Acquire);
        // SAFETY: by the invariant it came from a box, which is now this caller's alone.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

impl<T> Deref for TaggedArc<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: this clone is in the count, so by the invariant the box has not been freed.
        let shared = unsafe { self.0.as_ref() };
        shared.uses.with(|_| &shared.value)
    }
}

impl<T> Clone for TaggedArc<T> {
    #[inline]
    fn clone(&self) -> Self {
        // Unlike `fetch_add` this cannot wrap, and it begins with a load, whose cache miss starts early.
        let one_more = |word: u64| word.checked_add(ONE_CLONE);
        // Relaxed: the caller can see the value already.
        let counted = self.word().fetch_update(Relaxed, Relaxed, one_more);
        counted.expect("fewer than 2^32 clones are held at once");
        Self(self.0, PhantomData)
    }
}

impl<T> Drop for TaggedArc<T> {
    #[inline]
    fn drop(&mut self) {
        // Release: orders this clone's uses before the box is freed.
        if self.word().fetch_sub(ONE_CLONE, Ordering::Release) / ONE_CLONE == 1 {
            // SAFETY: that took the count to zero.
            unsafe { self.free() }
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::{panic::catch_unwind, rc::Rc};

    use super::*;

    fn tag<T>(arc: &TaggedArc<T>) -> Option<u32> {
        arc.update_tag(Relaxed, Some)
    }

    #[test]
    fn the_last_clone_drops_the_value_whatever_the_tag() {
        for first_tag in [0, 1, u32::MAX] {
            let value = Rc::new(());
            let mut first = TaggedArc::new(value.clone(), first_tag);
            let mut last = first.clone();
            assert!(!first.is_unique());
            drop(first);
            assert!(last.is_unique());
            assert_eq!((tag(&last), Rc::strong_count(&last)), (Some(first_tag), 2));
            drop(last);
            assert_eq!(Rc::strong_count(&value), 1);
        }
    }

    #[test]
    fn a_tag_changes_with_a_drop_or_neither_happens() {
        let mut arc = TaggedArc::new((), 0);
        let kept = arc.clone().update_tag_and_drop(|_| None).unwrap_err();
        assert!(!arc.is_unique());
        assert!(kept.update_tag_and_drop(|_| Some(u32::MAX)).is_ok());
        assert!(arc.is_unique());
        let last = arc.update_tag_and_drop(|_| Some(7)).unwrap_err();
        assert_eq!(tag(&last), Some(u32::MAX));
    }

    #[test]
    fn a_clone_too_many_panics_and_leaves_the_word_alone() {
        let arc = TaggedArc::new((), 0);
        arc.word().store(u64::MAX, Relaxed);
        assert!(catch_unwind(|| arc.clone()).is_err());
        assert_eq!(arc.word().swap(ONE_CLONE, Relaxed), u64::MAX);
    }
}
