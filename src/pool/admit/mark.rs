//! A [`Mark`]: what a waiter carries through the pool's queue. The rules judge the waiter by it, and
//! write their decision into it.

use crate::{
    policy::MAX_METERS,
    sync::{Capability, Presence},
};

/// Who is waiting, which decides what the queue's bound, `clear` and `close` do to them.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    /// An accepted job. The bound applies to it, and it outlasts `close`.
    Job,
    /// A map, for its next input. One place serves all its inputs, so it is never shed.
    MapInput,
    /// A map, for another attempt of a job that has been accepted.
    MapRetry,
    /// A job between attempts. It is not queued, so only `shutdown` ends it.
    Backoff,
}

/// `Waiting`, or why the queue has refused the waiter.
#[derive(Clone, Copy)]
pub(crate) enum Status {
    /// `epoch` is the one in which the wait began.
    Waiting {
        epoch: u32,
        role: Role,
    },
    /// The pool has been given keys, and the job is to wait in their scheduler instead.
    Moved,
    Cleared,
    Closed,
    TooHeavy {
        limit: u32,
    },
    TooCostly {
        meter: u8,
        burst: u32,
    },
}

/// Where a waiter stands. `turn` numbers the offers, so that jobs that were offered slots together
/// come back in order.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Position {
    Back,
    /// `Back`, for a waiter that sets no backstop alarm, as its pool has never needed them: see `watchdog`.
    #[cfg(feature = "std")]
    NoBackstop,
    /// It holds a slot on offer, and still counts as queued.
    Offered {
        turn: u8,
    },
    /// It has turned an offer down, and goes back to the front.
    Front {
        turn: u8,
    },
    /// It waits for something else, and is listed only so that steering reaches it.
    Standby,
}

impl Position {
    /// Its turn, if it holds a slot on offer.
    #[inline(always)]
    pub(super) fn offered(self) -> Option<u8> {
        match self {
            Self::Offered { turn } if Capability::Conditions.is_used() => Some(turn),
            _ => None,
        }
    }

    /// Its turn, if it has been offered a slot and is back in the queue.
    #[inline(always)]
    pub(super) fn returned(self) -> Option<u8> {
        match self {
            Self::Front { turn } if Capability::Conditions.is_used() => Some(turn),
            _ => None,
        }
    }
}

pub(crate) struct Mark<T: Presence> {
    pub(super) status: Status,
    pub(super) position: Position,
    /// On the meters. A cost that the rate cannot hold is found when the job is offered a slot.
    pub(super) costs: T::Copied<[u32; MAX_METERS]>,
}

impl<T: Presence> Mark<T> {
    pub(super) fn clear_costs(&mut self) {
        self.costs = T::store_copy(|| [0; MAX_METERS]);
    }
}

impl<T: Presence> Clone for Mark<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T: Presence> Copy for Mark<T> {}
