//! A cell that lends its value in place, to one borrower at a time, and never waits.
//!
//! **The loan invariant.** Only a [`Loan`] touches the value. One is made only by the exchange that
//! takes `state` to `LENT`, and only its drop takes `state` back.

use core::{
    marker::PhantomData,
    ops::{Deref, DerefMut},
};

use super::{AtomicU8, Ordering, UnsafeCell, const_fn};

const EMPTY: u8 = 0;
const FREE: u8 = 1;
const LENT: u8 = 2;

pub(crate) struct LoanCell<T> {
    state: AtomicU8,
    /// `None` until it is filled.
    value: UnsafeCell<Option<T>>,
}

// SAFETY: by the loan invariant one thread at a time reaches the value, which amounts to sending it.
unsafe impl<T: Send> Sync for LoanCell<T> {}

impl<T> LoanCell<T> {
    const_fn! {
        pub(crate) const fn new(value: Option<T>) -> Self {
            let state = AtomicU8::new(if value.is_some() { FREE } else { EMPTY });
            Self { state, value: UnsafeCell::new(value) }
        }
    }

    /// `None` if it is empty, or lent.
    #[inline]
    pub(crate) fn lend(&self) -> Option<Loan<'_, T>> {
        self.lend_if(FREE)
    }

    /// Gives `value` back, unless the cell was empty.
    pub(crate) fn fill(&self, value: T) -> Result<(), T> {
        let Some(mut loan) = self.lend_if(EMPTY) else {
            return Err(value);
        };
        *loan.contents() = Some(value);
        Ok(())
    }

    #[inline]
    fn lend_if(&self, state: u8) -> Option<Loan<'_, T>> {
        // Acquire: sees what the last borrower did to the value.
        self.state
            .compare_exchange(state, LENT, Ordering::Acquire, Ordering::Relaxed)
            .ok()?;
        Some(Loan(self, PhantomData))
    }
}

#[cfg(not(loom))]
impl<T> LoanCell<T> {
    pub(crate) const fn all_empty<const N: usize>() -> [Self; N] {
        [const { Self::new(None) }; N]
    }

    /// `values.map(..)`, which is not `const`.
    pub(crate) const fn each_of<const N: usize>(values: [T; N]) -> [Self; N] {
        // Not `forget` at the end: to move a `Box` or a `&mut` asserts that it is unique, which would
        // invalidate the copy in its cell.
        let values = core::mem::ManuallyDrop::new(values);
        let first = (&raw const values).cast::<T>();
        let mut cells = Self::all_empty();
        let mut at = 0;
        while at < N {
            // SAFETY: `ManuallyDrop` has the array's layout. Each value is read once, and not used again.
            let cell = Self::new(Some(unsafe { first.add(at).read() }));
            core::mem::forget(core::mem::replace(&mut cells[at], cell));
            at += 1;
        }
        cells
    }
}

#[cfg(loom)]
impl<T> LoanCell<T> {
    pub(crate) fn all_empty<const N: usize>() -> [Self; N] {
        core::array::from_fn(|_| Self::new(None))
    }

    pub(crate) fn each_of<const N: usize>(values: [T; N]) -> [Self; N] {
        values.map(|value| Self::new(Some(value)))
    }
}

/// The marker keeps it from being `Sync` unless `T` is.
pub(crate) struct Loan<'a, T>(&'a LoanCell<T>, PhantomData<&'a mut T>);

impl<T> Loan<'_, T> {
    #[inline]
    fn contents(&mut self) -> &mut Option<T> {
        // SAFETY: by the loan invariant, only a borrow of `self` reaches the value.
        self.0.value.with_mut(|value| unsafe { &mut *value })
    }
}

impl<T> Deref for Loan<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: by the loan invariant, only a borrow of `self` reaches the value.
        let contents = self.0.value.with(|value| unsafe { &*value });
        contents.as_ref().expect("a cell that was free is full")
    }
}

impl<T> DerefMut for Loan<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        self.contents()
            .as_mut()
            .expect("a cell that was free is full")
    }
}

impl<T> Drop for Loan<'_, T> {
    #[inline]
    fn drop(&mut self) {
        // Release: publishes the value to the next borrower.
        self.0.state.store(FREE, Ordering::Release);
    }
}
