//! Without std there is no thread to park, so whoever waits spins.

/// It has no values, so code that needs one is unreachable.
pub(crate) enum Parker {}

pub(crate) type Unparker = Parker;

impl Parker {
    /// False promises that no `Parker` exists.
    pub(crate) const CAN_PARK: bool = false;

    pub(crate) fn new() -> Option<Self> {
        None
    }

    pub(crate) fn unparker(&self) -> Option<Unparker> {
        match *self {}
    }

    pub(crate) fn park_until(self, _is_over: impl Fn() -> bool) {
        match self {}
    }

    pub(crate) fn unpark(self) {
        match self {}
    }
}
