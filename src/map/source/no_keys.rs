//! Stands in for `by_key.rs` without `std`. No map has keys there, so this type has no value.

use core::{convert::Infallible, marker::PhantomData, task::Waker, time::Duration};

use super::{Next, Turn};
use crate::pool::{JobGuard, JobOptions, PoolHandle};

pub(super) struct ByKey<P, T, L>(Infallible, PhantomData<(P, T, L)>);

impl<P: PoolHandle, T, L> ByKey<P, T, L> {
    pub(super) fn new() -> Self {
        unreachable!("no map has keys")
    }

    pub(super) fn inputs(&self) -> usize {
        match self.0 {}
    }

    pub(super) fn is_empty(&self) -> bool {
        match self.0 {}
    }

    pub(super) fn has_lanes(&self) -> bool {
        match self.0 {}
    }

    pub(super) fn waits_only_for_keys(&self) -> bool {
        match self.0 {}
    }

    pub(super) fn poll(
        &mut self,
        _: &mut Option<Turn<T, L>>,
        _: &mut JobGuard<P>,
        _: u32,
        _: Duration,
    ) -> Next {
        match self.0 {}
    }

    pub(super) fn withdraw(&mut self, _: bool) {
        match self.0 {}
    }

    pub(super) fn remove_retry(&mut self, _: usize, _: &JobOptions<P>) -> Option<Turn<T, L>> {
        match self.0 {}
    }

    pub(super) fn pop_withdrawn(&mut self) -> Option<Turn<T, L>> {
        match self.0 {}
    }

    pub(super) fn step_aside(&mut self, _: &P) {
        match self.0 {}
    }

    pub(super) fn resume(&mut self, _: &P) {
        match self.0 {}
    }

    pub(super) fn park(&mut self, _: &Waker) {
        match self.0 {}
    }
}
