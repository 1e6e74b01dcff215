//! A value that the type decides to store or not, so that a feature that is off takes no bytes.
//!
//! A bare associated type would do that too, but generic code could not prove it `Send`.

use core::pin::Pin;

/// [`Present`] or [`Absent`]. It cannot be named outside the crate, so there are no others.
pub trait Presence: 'static {
    type Stored<T>;
    /// The same, for plain data that generic code must be able to copy.
    type Copied<T: Copy + Send + Sync>: Copy + Send + Sync;

    /// For a `const fn`, which cannot call `store`.
    const NULL: Self::Stored<*const ()>;

    fn store_copy<T: Copy + Send + Sync>(make: impl FnOnce() -> T) -> Self::Copied<T>;
    fn get_copy<T: Copy + Send + Sync>(copied: Self::Copied<T>) -> Option<T>;
    fn store<T>(make: impl FnOnce() -> T) -> Self::Stored<T>;
    fn get<T>(stored: &Self::Stored<T>) -> Option<&T>;
    fn get_mut<T>(stored: &mut Self::Stored<T>) -> Option<&mut T>;
}

#[derive(Debug)]
pub enum Present {}

#[derive(Debug)]
pub enum Absent {}

impl Presence for Present {
    type Stored<T> = T;
    type Copied<T: Copy + Send + Sync> = T;

    const NULL: *const () = core::ptr::null();

    #[inline]
    fn store_copy<T: Copy + Send + Sync>(make: impl FnOnce() -> T) -> T {
        make()
    }

    #[inline]
    fn get_copy<T: Copy + Send + Sync>(copied: T) -> Option<T> {
        Some(copied)
    }

    #[inline]
    fn store<T>(make: impl FnOnce() -> T) -> T {
        make()
    }

    #[inline]
    fn get<T>(stored: &T) -> Option<&T> {
        Some(stored)
    }

    #[inline]
    fn get_mut<T>(stored: &mut T) -> Option<&mut T> {
        Some(stored)
    }
}

impl Presence for Absent {
    type Stored<T> = ();
    type Copied<T: Copy + Send + Sync> = ();

    const NULL: () = ();

    #[inline]
    fn store_copy<T: Copy + Send + Sync>(_: impl FnOnce() -> T) {}

    #[inline]
    fn get_copy<T: Copy + Send + Sync>((): ()) -> Option<T> {
        None
    }

    #[inline]
    fn store<T>(_: impl FnOnce() -> T) {}

    #[inline]
    fn get<T>(_: &()) -> Option<&T> {
        None
    }

    #[inline]
    fn get_mut<T>(_: &mut ()) -> Option<&mut T> {
        None
    }
}

pub(crate) struct Maybe<P: Presence, T>(P::Stored<T>);

// SAFETY: it holds a `T` or nothing.
unsafe impl<P: Presence, T: Send> Send for Maybe<P, T> {}
// SAFETY: it holds a `T` or nothing.
unsafe impl<P: Presence, T: Sync> Sync for Maybe<P, T> {}
impl<P: Presence, T: Unpin> Unpin for Maybe<P, T> {}

impl<T> Maybe<Present, T> {
    pub(crate) const fn present(value: T) -> Self {
        Self(value)
    }

    pub(crate) const fn value(&self) -> &T {
        &self.0
    }

    pub(crate) const fn value_mut(&mut self) -> &mut T {
        &mut self.0
    }
}

impl<T> Maybe<Absent, T> {
    pub(crate) const fn absent() -> Self {
        Self(())
    }
}

#[cfg(feature = "std")]
impl<P: Presence> Maybe<P, *const ()> {
    pub(crate) const NULL: Self = Self(P::NULL);
}

impl<P: Presence, T> Maybe<P, T> {
    #[inline]
    pub(crate) fn new(make: impl FnOnce() -> T) -> Self {
        Self(P::store(make))
    }

    #[inline]
    pub(crate) fn get(&self) -> Option<&T> {
        P::get(&self.0)
    }

    #[inline(always)]
    pub(crate) fn map_ref<U>(&self, map: impl FnOnce(&T) -> U) -> Maybe<P, U> {
        Maybe::new(|| map(self.get().expect("`make` runs only if present")))
    }

    #[inline]
    pub(crate) fn get_mut(&mut self) -> Option<&mut T> {
        P::get_mut(&mut self.0)
    }

    #[inline]
    pub(crate) fn get_pinned(self: Pin<&mut Self>) -> Option<Pin<&mut T>> {
        // SAFETY: neither impl of `get_mut` moves anything.
        let value = P::get_mut(&mut unsafe { self.get_unchecked_mut() }.0)?;
        // SAFETY: pinning is structural: `Maybe` has no `Drop`, and is `Unpin` only if `T` is.
        Some(unsafe { Pin::new_unchecked(value) })
    }
}

impl<P: Presence, T: Clone> Clone for Maybe<P, T> {
    #[inline]
    fn clone(&self) -> Self {
        self.map_ref(T::clone)
    }
}
