//! Keeps interrupts away from code that another execution context could end up waiting for.
//!
//! On one core, an interrupt that waits for the code it pre-empted waits for ever. An operating
//! system runs the pre-empted thread again, so there the guard does nothing.

pub(crate) use guard::Uninterrupted;

/// Runs `work` in a critical section.
#[inline(always)]
pub(crate) fn uninterrupted<T>(work: impl FnOnce() -> T) -> T {
    // SAFETY: the guard is a local that `work` cannot reach, so the section nests as this call does.
    let _section = unsafe { Uninterrupted::begin() };
    work()
}

#[cfg(all(feature = "critical-section", target_os = "none"))]
mod guard {
    use core::marker::PhantomData;

    /// A critical section that can be passed from function to function. Prefer `uninterrupted`.
    pub(crate) struct Uninterrupted {
        restore: critical_section::RestoreState,
        _same_context: PhantomData<*const ()>,
    }

    impl Uninterrupted {
        /// # Safety
        ///
        /// Critical sections must nest. So the caller does not leak the guard, and drops it after
        /// every section that began later has ended, and before any that began earlier ends.
        #[inline]
        pub(crate) unsafe fn begin() -> Self {
            Self {
                // SAFETY: `drop` pairs this with one release, and the caller sees that pairs nest.
                restore: unsafe { critical_section::acquire() },
                _same_context: PhantomData,
            }
        }
    }

    impl Drop for Uninterrupted {
        #[inline]
        fn drop(&mut self) {
            // SAFETY: `restore` comes from the matching `acquire`, and the guard is not `Send`.
            unsafe { critical_section::release(self.restore) }
        }
    }
}

#[cfg(not(all(feature = "critical-section", target_os = "none")))]
mod guard {
    pub(crate) struct Uninterrupted;

    impl Uninterrupted {
        /// # Safety
        ///
        /// As for the real one above, which the same callers get on bare metal.
        #[inline(always)]
        pub(crate) unsafe fn begin() -> Self {
            Self
        }
    }
}
