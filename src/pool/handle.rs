//! One implementation serves borrowed and shared pools, by being generic over the handle.

use super::{Pool, PoolClock, admit::rules::PoolRules};
use crate::queue::{Host, Queue};

/// How a job holds on to its pool: `&Pool<C>` or `SharedPool<C>`. Sealed.
pub trait PoolHandle: Sealed + Clone + Unpin {
    /// The pool's clock.
    type Clock: PoolClock;

    /// The pool itself.
    fn pool(&self) -> &Pool<Self::Clock>;
}

pub trait Sealed {}

impl<C: PoolClock> Sealed for &Pool<C> {}

impl<C: PoolClock> PoolHandle for &Pool<C> {
    type Clock = C;

    #[inline]
    fn pool(&self) -> &Pool<C> {
        self
    }
}

pub(crate) type SleepOf<P> = <<P as PoolHandle>::Clock as PoolClock>::Sleep;

/// Leads a waiter to the pool's slots.
pub(super) struct ToSlots<P>(pub(super) P);

impl<P: PoolHandle> Host<PoolRules> for ToSlots<P> {
    #[inline]
    fn queue(&self) -> &Queue<PoolRules> {
        &self.0.pool().queue
    }
}
