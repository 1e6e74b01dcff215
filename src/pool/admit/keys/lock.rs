//! A key's state under its mutex, and a word that lets the simplest jobs do without that.
//!
//! While all there is to know of a key is how many jobs of weight one it runs, that count is in the
//! word, and a start or an end is one compare-and-swap. Locking moves the count into the state, and
//! unlocking moves it back if it can. So a job need not remember which way it started.
//!
//! Such a key has no state at all until it is first locked, which keeps a table of them in the cache.

use core::{
    ops::{Deref, DerefMut},
    ptr,
};

use super::key::KeyState;
use crate::sync::{AtomicU32, Mutex, MutexGuard, OnceBox, Ordering, TaggedArc};

/// The count is in the state.
const IN_STATE: u32 = u32::MAX;

/// The table holds one clone, and whoever uses the key another. The tag is the word: the count of
/// running jobs, or `IN_STATE`. So a job whose future finishes can end and let go in one write.
#[derive(Clone)]
pub(crate) struct Key(TaggedArc<KeyData>);

pub(crate) struct KeyData {
    /// The time of the last sweep before its last job, in seconds. Relaxed: it guards no data.
    pub(super) used_at: AtomicU32,
    state: OnceBox<Mutex<KeyState>>,
}

pub(super) struct StateGuard<'a> {
    key: &'a Key,
    state: MutexGuard<'a, KeyState>,
}

#[inline]
fn one_fewer(running: u32) -> Option<u32> {
    (running != IN_STATE).then(|| running - 1)
}

impl Key {
    pub(super) fn new(state: KeyState) -> Self {
        let count = state.as_count();
        let data = KeyData {
            used_at: AtomicU32::new(0),
            state: OnceBox::new(),
        };
        if count.is_none() {
            data.state.set(Mutex::new(state));
        }
        Self(TaggedArc::new(data, count.unwrap_or(IN_STATE)))
    }

    /// Whether nobody else holds the key. If so, this follows its last job, which may have set a delay.
    #[inline]
    pub(super) fn is_unique(&mut self) -> bool {
        self.0.is_unique()
    }

    /// Tells the key from every other that is held.
    #[inline]
    pub(crate) fn address(&self) -> usize {
        ptr::from_ref::<KeyData>(self).addr()
    }

    /// If not, all there is to the key is its count.
    #[inline]
    pub(super) fn has_state(&self) -> bool {
        self.state.get().is_some()
    }

    #[cold]
    fn make_state(&self) -> &Mutex<KeyState> {
        self.state.set(Mutex::new(KeyState::PLAIN));
        self.state.get().expect("this call or another has set it")
    }

    /// Starts a job of weight one. If this fails, only the state can say whether it may.
    #[inline]
    pub(super) fn try_take(&self, default_limit: usize) -> bool {
        let limit = default_limit.min(IN_STATE as usize - 1) as u32;
        let one_more = |running| (running < limit).then(|| running + 1);
        // Acquire: sees what the key's earlier jobs did.
        self.0.update_tag(Ordering::Acquire, one_more).is_some()
    }

    /// Ends a job of weight one, unless that must be done in the state.
    #[inline]
    pub(super) fn try_release(&self) -> bool {
        // Release: publishes what the job did to the key's next.
        self.0.update_tag(Ordering::Release, one_fewer).is_some()
    }

    /// `try_release`, in one write with the drop of this clone.
    #[inline]
    pub(super) fn try_release_and_drop(self) -> Result<(), Self> {
        self.0.update_tag_and_drop(one_fewer).map_err(Self)
    }

    #[inline]
    pub(super) fn lock(&self) -> StateGuard<'_> {
        let mut state = self.state.get().unwrap_or_else(|| self.make_state()).lock();
        // Only a holder of the mutex writes `IN_STATE`, or overwrites it.
        let take_count = |running| (running != IN_STATE).then_some(IN_STATE);
        // Acquire: as in `try_take`.
        if let Some(running) = self.0.update_tag(Ordering::Acquire, take_count) {
            state.set_count(running);
        }
        StateGuard { key: self, state }
    }
}

impl Deref for Key {
    type Target = KeyData;

    #[inline]
    fn deref(&self) -> &KeyData {
        &self.0
    }
}

impl Drop for StateGuard<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(count) = self.state.as_count() {
            // Release: as in `try_release`, for every job that has ended under the mutex.
            self.key.0.update_tag(Ordering::Release, |_| Some(count));
        }
    }
}

impl Deref for StateGuard<'_> {
    type Target = KeyState;

    #[inline]
    fn deref(&self) -> &KeyState {
        &self.state
    }
}

impl DerefMut for StateGuard<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut KeyState {
        &mut self.state
    }
}
