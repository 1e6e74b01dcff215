//! One implementation serves borrowed and shared pools, by being generic over the handle.

use super::{Pool, PoolClock, clocked::RulesOf};
use crate::{
    queue::{Host, Queue},
    sync::{Absent, Maybe, Presence},
};

/// How a job holds on to its pool: `&Pool<C>`, `SharedPool<C>`, or a `KeyedPool<K, C>` or a
/// reference to one. Sealed.
pub trait PoolHandle: Sealed + Clone + Unpin {
    /// The pool's clock.
    type Clock: PoolClock;

    /// The pool itself, which is always the same one.
    // The `Host` impl of `ToQueue` is sound only if it is.
    fn pool(&self) -> &Pool<Self::Clock>;
}

pub trait Sealed {
    #[doc(hidden)]
    type Keyed: Presence;

    #[doc(hidden)]
    fn stored_keys_of(_handle: &Self) -> Option<usize> {
        None
    }
}

impl<C: PoolClock> Sealed for &Pool<C> {
    type Keyed = Absent;
}

impl<C: PoolClock> PoolHandle for &Pool<C> {
    type Clock = C;

    #[inline]
    fn pool(&self) -> &Pool<C> {
        self
    }
}

pub(crate) type SleepOf<P> = <<P as PoolHandle>::Clock as PoolClock>::Sleep;

/// Takes no space in a job whose handle has no keys.
pub(crate) type IfKeyed<P, T> = Maybe<<P as Sealed>::Keyed, T>;

/// Leads a waiter to the pool's queue.
pub(super) struct ToQueue<P: PoolHandle>(pub(super) P);

// SAFETY: `PoolHandle` is sealed, and each of its impls returns the one pool that the handle borrows
// or keeps alive.
#[allow(unsafe_code)]
unsafe impl<P: PoolHandle> Host<RulesOf<P::Clock>> for ToQueue<P> {
    #[inline]
    fn queue(&self) -> &Queue<RulesOf<P::Clock>> {
        &self.0.pool().queue
    }
}

/// A waiter that was in the queue when its pool was given keys may have given slots back as it left.
impl<P: PoolHandle> Drop for ToQueue<P> {
    #[inline]
    fn drop(&mut self) {
        self.0.pool().slots_came_back();
    }
}
