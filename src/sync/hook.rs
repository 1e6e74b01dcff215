//! Functions that firmware links only if it has a way to turn them on.
//!
//! A linker keeps whatever a branch could reach. So on bare metal the code of an optional feature is
//! reached through a pointer, and only the calls that turn the feature on name its target. Elsewhere
//! the hook is a flag, and the calls are direct and can be inlined.
//!
//! Relaxed: the table is a constant, and a hook publishes nothing else.

pub(crate) use form::Hook;

/// A struct of function pointers, which has one value.
pub(crate) trait Table: Sync + 'static {
    const FUNCTIONS: &'static Self;
}

#[cfg(target_os = "none")]
mod form {
    use core::ptr;

    use super::Table;
    use crate::sync::{AtomicPtr, Ordering::Relaxed};

    pub(crate) struct Hook<T>(AtomicPtr<T>);

    impl<T: Table> Hook<T> {
        pub(crate) const fn empty() -> Self {
            Self(AtomicPtr::new(ptr::null_mut()))
        }

        pub(crate) const fn installed() -> Self {
            Self(AtomicPtr::new(ptr::from_ref(T::FUNCTIONS).cast_mut()))
        }

        pub(crate) fn install(&self) {
            self.0
                .store(ptr::from_ref(T::FUNCTIONS).cast_mut(), Relaxed);
        }

        pub(crate) fn is_installed(&self) -> bool {
            !self.0.load(Relaxed).is_null()
        }

        /// For a caller that has seen it installed.
        pub(crate) fn functions(&self) -> &'static T {
            // SAFETY: the pointer is null or `T::FUNCTIONS`, and nothing writes through it.
            unsafe { self.0.load(Relaxed).as_ref() }.expect("the hook is installed")
        }
    }
}

#[cfg(not(target_os = "none"))]
mod form {
    use core::marker::PhantomData;

    use super::Table;
    use crate::sync::{AtomicBool, Ordering::Relaxed, const_fn};

    pub(crate) struct Hook<T>(AtomicBool, PhantomData<T>);

    impl<T: Table> Hook<T> {
        const_fn! {
            pub(crate) const fn empty() -> Self {
                Self(AtomicBool::new(false), PhantomData)
            }
        }

        const_fn! {
            pub(crate) const fn installed() -> Self {
                Self(AtomicBool::new(true), PhantomData)
            }
        }

        pub(crate) fn install(&self) {
            self.0.store(true, Relaxed);
        }

        #[inline]
        pub(crate) fn is_installed(&self) -> bool {
            self.0.load(Relaxed)
        }

        #[inline(always)]
        pub(crate) fn functions(&self) -> &'static T {
            T::FUNCTIONS
        }
    }
}
