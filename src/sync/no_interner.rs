//! Stands in for `interner.rs` where there is no allocator. No public call can reach it there.

pub(crate) struct Interner<T>(core::marker::PhantomData<T>);

impl<T> Interner<T> {
    pub(crate) const fn new() -> Self {
        Self(core::marker::PhantomData)
    }

    pub(crate) fn index_of(&self, _: T) -> u32 {
        unreachable!()
    }

    pub(crate) fn get(&self, _: u32) -> T {
        unreachable!()
    }
}
