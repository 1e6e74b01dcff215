//! Without std there is no thread to park, so whoever waits spins.

pub(crate) enum Unparker {}

impl Unparker {
    pub(crate) fn unpark(&self) {
        match *self {}
    }
}

pub(crate) struct Parker;

impl Parker {
    pub(crate) const CAN_PARK: bool = false;

    pub(crate) fn new() -> Self {
        Self
    }

    pub(crate) fn unparker(&self) -> Option<Unparker> {
        None
    }

    pub(crate) fn park_until(self, is_over: impl Fn() -> bool) {
        while !is_over() {
            core::hint::spin_loop();
        }
    }
}
