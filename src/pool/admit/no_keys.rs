//! Stands in for `keys/` without `std`. No job has a key there, so none of these types has a value.

use core::{convert::Infallible, marker::PhantomData, task::Waker, time::Duration};

use super::{Applicant, Denial, tokens::Moment};
use crate::pool::{JobGuard, Pool, PoolClock, PoolError, PoolHandle};

#[expect(dead_code, reason = "only keys take turns")]
pub(crate) enum KeyTurn {
    Wait { due: Duration },
    Try,
    Queue,
}

#[derive(Clone)]
pub(crate) enum KeyRef {}

impl KeyRef {
    pub(crate) fn by_fields(self) -> Self {
        self
    }

    pub(crate) fn try_release(&self, _: u32) -> bool {
        match *self {}
    }

    pub(crate) fn try_release_and_drop(self, _: u32) -> Result<(), Self> {
        match self {}
    }
}

#[derive(Debug)]
pub enum Keys {}

impl Keys {
    pub(crate) fn have_a_queue(&self) -> bool {
        match *self {}
    }

    pub(crate) fn use_time(&self) -> bool {
        match *self {}
    }

    pub(crate) fn check_weight(&self, _: &KeyRef, _: u32) -> Result<(), PoolError> {
        match *self {}
    }

    pub(crate) fn check_newcomer(&self, _: &KeyRef, _: u32, _: Duration) -> Result<(), Denial> {
        match *self {}
    }

    pub(crate) fn take<P>(&self, _: &P, _: &KeyRef, _: u32, _: &Moment, _: bool) -> bool {
        match *self {}
    }

    pub(crate) fn has_room<C: PoolClock>(
        &self,
        _: &Pool<C>,
        _: &KeyRef,
        _: u32,
        _: Duration,
        _: bool,
    ) -> bool {
        match *self {}
    }

    pub(crate) fn release<C: PoolClock>(
        &self,
        _: &Pool<C>,
        _: &KeyRef,
        _: u32,
        _: Option<Duration>,
    ) {
        match *self {}
    }

    pub(crate) fn delay_left(&self, _: &KeyRef, _: Duration) -> Option<Duration> {
        match *self {}
    }

    pub(crate) fn pause_for<C: PoolClock>(&self, _: &Pool<C>, _: &KeyRef, _: Duration) {
        match *self {}
    }
}

pub(crate) struct Member<P>(Infallible, PhantomData<P>);

impl<P: PoolHandle> Member<P> {
    pub(crate) fn sole(_: &JobGuard<P>, _: &Waker) -> Option<Self> {
        None
    }

    pub(crate) fn is_sole(&self, _: &Waker) -> bool {
        match self.0 {}
    }

    pub(crate) fn join(_: &mut JobGuard<P>, _: Applicant) -> Result<Self, PoolError> {
        unreachable!("no job has a key")
    }

    pub(crate) fn poll(&mut self, _: bool, _: &Waker) -> Result<KeyTurn, PoolError> {
        match self.0 {}
    }

    pub(crate) fn start(self) {
        match self.0 {}
    }
}
