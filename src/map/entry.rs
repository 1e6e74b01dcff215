//! The room for one job of a map, which is used again and again, and the chains that link such rooms.

use core::pin::Pin;

use pin_project_lite::pin_project;

use super::entries::Entries;
use crate::{
    policy::History,
    pool::{Attempt, JobGuard, PoolHandle},
};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stage {
    Free,
    Running,
    BackingOff,
    /// Its backoff is over, and it is waiting for the admitter.
    Due,
    /// Its job was dropped, and that has yet to be reported.
    Cancelled,
}

/// What another attempt needs.
pub(super) struct RetryState<T> {
    pub(super) input: T,
    pub(super) weight: u32,
    pub(super) history: History,
}

pin_project! {
    #[project = EntryFields]
    pub(super) struct Entry<P: PoolHandle, T, Fut> {
        #[pin]
        pub(super) attempt: Attempt<P, Fut>,
        pub(super) stage: Stage,
        // The input's place among the inputs.
        pub(super) position: u64,
        pub(super) retry_state: Option<RetryState<T>>,
        next: usize,
    }
}

impl<P: PoolHandle, T, Fut> Entry<P, T, Fut> {
    pub(super) fn new(handle: P) -> Self {
        Self {
            attempt: Attempt::new(JobGuard::new(handle), None),
            stage: Stage::Free,
            position: 0,
            retry_state: None,
            next: END,
        }
    }

    #[inline]
    pub(super) fn fields(self: Pin<&mut Self>) -> EntryFields<'_, P, T, Fut> {
        self.project()
    }
}

const END: usize = usize::MAX;

/// A list of entries, linked by index through the entries themselves. An entry is in one at most.
pub(super) struct Chain {
    first: usize,
    /// Meaningful only if the chain is not empty, and is only ever pushed at the back.
    last: usize,
}

impl Chain {
    pub(super) const EMPTY: Self = Self {
        first: END,
        last: END,
    };

    #[inline]
    pub(super) fn push_front<P: PoolHandle, T, Fut>(
        &mut self,
        entry: EntryFields<'_, P, T, Fut>,
        index: usize,
    ) {
        *entry.next = core::mem::replace(&mut self.first, index);
    }

    pub(super) fn push_back<P: PoolHandle, T, Fut>(
        &mut self,
        mut entries: Pin<&mut impl Entries<Entry<P, T, Fut>>>,
        index: usize,
    ) {
        *entries.as_mut().get(index).0.project().next = END;
        match self.first {
            END => self.first = index,
            _ => *entries.get(self.last).0.project().next = index,
        }
        self.last = index;
    }

    #[inline]
    pub(super) fn pop_front<P: PoolHandle, T, Fut>(
        &mut self,
        entries: Pin<&mut impl Entries<Entry<P, T, Fut>>>,
    ) -> Option<usize> {
        let index = Some(self.first).filter(|&first| first != END)?;
        self.first = entries.get(index).0.next;
        Some(index)
    }
}
