//! What a user of the queue may decide for itself: who is next, and who is turned away.

use super::{Priority, Request};
use crate::sync::{Absent, Presence};

/// The owner of the lists calls these, so none may wait, panic or run foreign code. Threads that do not
/// own the lists call only `refuses_all_demand`, `total_below` and `forgoing`.
pub(crate) trait Rules {
    /// What each waiter carries for the rules to judge it by, and carries away with its decision.
    type Mark: Copy + Send;
    /// The rules' own memory, which only the owner touches.
    type State: Send;
    /// Whether there is a list for waiters who ask for nothing, and wait only to be refused.
    type Standby: Presence;
    /// Whether `owes_reminders` can be true.
    type Reminders: Presence;

    /// Whether these rules judge and count nobody. Then a new waiter's node may stay in the inbox
    /// until the next pass, and a waiter may leave without any of these methods being called.
    const IS_PLAIN: bool = false;

    /// Whether these rules refuse every waiter that asks for permits, so that a release need not submit.
    #[inline]
    fn refuses_all_demand(&self) -> bool {
        false
    }

    /// Called after the owner has read the balance, and before it calls `judge` or `choose`. Returns
    /// whether every listed waiter must be judged again.
    fn refresh(&self, _state: &mut Self::State, _has_waiter: impl Fn(Priority) -> bool) -> bool {
        false
    }

    /// Returns the waiter's own mark, or a refusal to replace it with.
    fn judge(&self, _state: &mut Self::State, request: Request<Self::Mark>) -> Self::Mark {
        request.mark
    }

    fn is_refusal(_mark: Self::Mark) -> bool {
        false
    }

    /// Whether a waiter has been at the front of its list before, and goes back there.
    fn is_returning(_mark: Self::Mark) -> bool {
        false
    }

    /// Whether a listed waiter stays ahead of one that is returning.
    fn precedes(_listed: Self::Mark, _returning: Self::Mark) -> bool {
        false
    }

    /// Picks the priority to serve next, among those with a waiter. `None` serves nobody, and then
    /// whoever changes that answer must submit.
    #[inline]
    fn choose(
        &self,
        _state: &Self::State,
        has_waiter: impl Fn(Priority) -> bool,
    ) -> Option<Priority> {
        Priority::URGENT_FIRST.into_iter().find(|&p| has_waiter(p))
    }

    /// The permits that exist, if `need` is more. Such a waiter is granted, into debt, once all of
    /// them are free.
    #[inline]
    fn total_below(&self, _need: u32) -> Option<Capacity> {
        None
    }

    /// A waiter is about to get its permits. Returns the mark that it carries away.
    fn granting(&self, _state: &mut Self::State, request: Request<Self::Mark>) -> Self::Mark {
        request.mark
    }

    /// A waiter was granted, and is about to release its permits unused. A pass follows.
    fn forgoing(&self, _request: Request<Self::Mark>) {}

    /// Whether some listed waiter may have to be `reminded`. It stays so until `reminders_sent`.
    #[inline]
    fn owes_reminders(&self) -> bool {
        false
    }

    /// If this waiter is to be woken with no decision, the mark that it goes on with.
    #[cfg(feature = "std")]
    fn reminded(_mark: Self::Mark) -> Option<Self::Mark> {
        None
    }

    #[cfg(feature = "std")]
    fn reminders_sent(&self) {}

    /// A waiter is leaving its list, with or without permits.
    fn leaving(&self, _request: Request<Self::Mark>) {}
}

/// How many permits exist. `growths` counts the times that some were added, so if two readings are
/// equal, none was added between them.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Capacity {
    pub(crate) permits: u32,
    pub(crate) growths: u32,
}

/// Strict priorities, and no refusals until the queue is closed.
pub(crate) struct Fifo;

impl Rules for Fifo {
    type Mark = ();
    type State = ();
    type Standby = Absent;
    type Reminders = Absent;

    const IS_PLAIN: bool = true;
}
