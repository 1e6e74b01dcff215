//! Keeps interrupts away from code that another execution context could end up waiting for.
//!
//! On one core, an interrupt that waits for the code it pre-empted waits for ever. An operating
//! system runs the pre-empted thread again, so there the guard does nothing.

pub(crate) use guard::Uninterrupted;

#[cfg(all(feature = "critical-section", target_os = "none"))]
mod guard {
    use core::marker::PhantomData;

    /// A critical section. Keep it in a local variable, so that sections end in reverse order.
    pub(crate) struct Uninterrupted {
        restore: critical_section::RestoreState,
        _same_context: PhantomData<*const ()>,
    }

    impl Uninterrupted {
        #[inline]
        pub(crate) fn begin() -> Self {
            Self {
                // SAFETY: `drop` pairs this with one release. No guard outlives the call that
                // made it, and guards end in reverse order, so the pairs nest.
                restore: unsafe { critical_section::acquire() },
                _same_context: PhantomData,
            }
        }
    }

    impl Drop for Uninterrupted {
        #[inline]
        fn drop(&mut self) {
            // SAFETY: `restore` comes from the matching `acquire`, in this context.
            unsafe { critical_section::release(self.restore) }
        }
    }
}

#[cfg(not(all(feature = "critical-section", target_os = "none")))]
mod guard {
    pub(crate) struct Uninterrupted;

    impl Uninterrupted {
        #[inline(always)]
        pub(crate) fn begin() -> Self {
            Self
        }
    }

    /// So that ending the guard reads the same on every target.
    impl Drop for Uninterrupted {
        #[inline(always)]
        fn drop(&mut self) {}
    }
}
