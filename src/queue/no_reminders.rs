//! Stands in for `reminders` without `std`, where no rules ask for one.

use core::marker::PhantomData;

use super::{Rules, list::List, lists::Progress, node::Node, wakers::Wakers};

pub(super) struct Reminders<R: Rules>(PhantomData<R::Reminders>);

impl<R: Rules> Reminders<R> {
    pub(super) const fn new() -> Self {
        Self(PhantomData)
    }

    #[inline(always)]
    pub(super) fn forget(&mut self, _: &Node<R::Mark>) {}

    #[inline(always)]
    pub(super) fn send(&mut self, _: &R, _: &[List<R::Mark>; 3], _: &mut Wakers) -> Progress {
        Progress::Done
    }
}
