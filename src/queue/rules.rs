//! What a user of the queue may decide for itself: who is next, and who is turned away.

use super::Priority;

/// Every method is called by the owner of the lists, so none may wait, panic or run foreign code.
pub(crate) trait Rules {
    /// What each waiter carries for the rules to judge it by, and carries away if refused.
    type Mark: Copy + Send;
    /// The rules' own memory, which only the owner touches.
    type State: Send;

    /// Whether these rules judge and count nobody. Then a waiter may be parked outside the lists,
    /// and may be granted without a whole round.
    const IS_PLAIN: bool = false;

    /// Opens a round. Returns whether every listed waiter must be judged again.
    fn refresh(&self, _state: &mut Self::State) -> bool {
        false
    }

    /// Returns the mark that a waiter has from now on.
    fn judge(_state: &mut Self::State, _need: u32, mark: Self::Mark) -> Self::Mark {
        mark
    }

    fn is_refusal(_mark: Self::Mark) -> bool {
        false
    }

    /// Picks the priority to serve next, among those with a waiter.
    #[inline]
    fn choose(_state: &Self::State, has_waiter: impl Fn(Priority) -> bool) -> Option<Priority> {
        Priority::URGENT_FIRST.into_iter().find(|&p| has_waiter(p))
    }

    /// A waiter is about to get its permits.
    fn granting(&self, _state: &mut Self::State, _priority: Priority, _need: u32) {}

    /// A waiter was cancelled after `granting`, and is about to release its permits unused. This
    /// alone is called by the waiter and not by the owner.
    fn forgoing(&self, _need: u32) {}

    /// A waiter is leaving its list, with or without permits.
    fn leaving(&self) {}
}

/// Strict priorities, and no refusals until the queue is closed.
pub(crate) struct Fifo;

impl Rules for Fifo {
    type Mark = ();
    type State = ();

    const IS_PLAIN: bool = true;
}
