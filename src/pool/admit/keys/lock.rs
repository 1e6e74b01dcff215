//! A key's state under its mutex, and a word that lets the simplest jobs do without that.
//!
//! While all there is to know of a key is how many jobs of weight one it runs, that count is in the
//! word, and a start or an end is one compare-and-swap. Locking moves the count into the state, and
//! unlocking moves it back if it can. So a job need not remember which way it started.
//!
//! Such a key has no state at all until it is first locked, which keeps a table of them in the cache.

use core::ops::{Deref, DerefMut};

use super::key::KeyState;
use crate::sync::{
    AtomicU32, Mutex, MutexGuard, OnceBox,
    Ordering::{self, Relaxed},
};

/// The count is in the state.
const IN_STATE: u32 = u32::MAX;

/// The table holds one `Arc` of this, and each job of the key another.
pub(crate) struct Key {
    running: AtomicU32,
    /// The time of the last sweep before its last job, in seconds. Relaxed: it guards no data.
    pub(super) used_at: AtomicU32,
    state: OnceBox<Mutex<KeyState>>,
}

pub(super) struct StateGuard<'a> {
    running: &'a AtomicU32,
    state: MutexGuard<'a, KeyState>,
}

impl Key {
    pub(super) fn new(state: KeyState) -> Self {
        let count = state.as_count();
        let key = Self {
            running: AtomicU32::new(count.unwrap_or(IN_STATE)),
            used_at: AtomicU32::new(0),
            state: OnceBox::new(),
        };
        if count.is_none() {
            key.state.set(Mutex::new(state));
        }
        key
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
        self.running
            .fetch_update(Ordering::Acquire, Relaxed, one_more)
            .is_ok()
    }

    /// Ends a job of weight one, unless that must be done in the state.
    #[inline]
    pub(super) fn try_release(&self) -> bool {
        let one_fewer = |running| (running != IN_STATE).then(|| running - 1);
        // Release: publishes what the job did to the key's next.
        self.running
            .fetch_update(Ordering::Release, Relaxed, one_fewer)
            .is_ok()
    }

    #[inline]
    pub(super) fn lock(&self) -> StateGuard<'_> {
        let mut state = self.state.get().unwrap_or_else(|| self.make_state()).lock();
        // Only a holder of the mutex writes `IN_STATE`, or overwrites it.
        if self.running.load(Relaxed) != IN_STATE {
            // Acquire: as in `try_take`.
            state.set_count(self.running.swap(IN_STATE, Ordering::Acquire));
        }
        let running = &self.running;
        StateGuard { running, state }
    }
}

impl Drop for StateGuard<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(count) = self.state.as_count() {
            // Release: as in `try_release`, for every job that has ended under the mutex.
            self.running.store(count, Ordering::Release);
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
