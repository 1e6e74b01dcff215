//! What is stored for one key. A check's cost is mostly the cache miss on this, so it is kept small.

use std::boxed::Box;

use crate::{
    rate::{
        Line,
        gcra::{Gcra, Ticks},
    },
    sync::Arc,
};

/// Packed, or the alignment of `Ticks` would pad an entry with a one-word key from 32 bytes to 48.
#[repr(Rust, packed(8))]
pub(super) struct KeyState {
    pub(super) full_at: Ticks,
    extras: Option<Box<Extras>>,
}

/// What few keys have.
#[derive(Default)]
struct Extras {
    /// A key with a quota of its own is never removed, and does not count towards the cap.
    own_gcra: Option<Gcra>,
    line: Option<Arc<Line>>,
}

impl KeyState {
    pub(super) fn new(full_at: Ticks) -> Self {
        let extras = None;
        Self { full_at, extras }
    }

    /// If so, it has neither a quota of its own nor a line. The reverse holds after `tidy`.
    #[inline]
    pub(super) fn is_plain(&self) -> bool {
        self.extras.is_none()
    }

    #[inline]
    pub(super) fn own_gcra(&self) -> Option<Gcra> {
        self.extras.as_ref()?.own_gcra
    }

    pub(super) fn replace_own_gcra(&mut self, gcra: Gcra) -> Option<Gcra> {
        self.extras.get_or_insert_default().own_gcra.replace(gcra)
    }

    pub(super) fn take_own_gcra(&mut self) -> Option<Gcra> {
        self.extras.as_mut()?.own_gcra.take()
    }

    #[inline]
    pub(super) fn line(&self) -> Option<&Arc<Line>> {
        self.extras.as_ref()?.line.as_ref()
    }

    /// The key's line, which is made if there is none.
    pub(super) fn open_line(&mut self) -> Arc<Line> {
        let line = &mut self.extras.get_or_insert_default().line;
        line.get_or_insert_with(|| Arc::new(Line::new())).clone()
    }

    /// Drops a line that no waiter holds, and the extras if that leaves none.
    pub(super) fn tidy(&mut self) {
        self.extras.take_if(|extras| {
            extras.line.take_if(|line| Arc::strong_count(line) == 1);
            extras.own_gcra.is_none() && extras.line.is_none()
        });
    }
}
