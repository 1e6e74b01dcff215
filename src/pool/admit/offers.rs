//! How the queue waits for conditions that only a job can check.
//!
//! The owner of the lists may not read a clock, and tokens must be taken at the moment of a real
//! start. So while a pool has conditions, the queue only *offers* its next job a slot. That job
//! checks the conditions in its own poll, and starts or goes back to the front. If it goes back it
//! *holds* its priority, which stops further offers, and sets the one timer that lifts the hold.
//!
//! A hold is always lifted when its job leaves the queue. To lift one needlessly only costs an offer.
//! Whoever lifts a hold, or ends an offer that another waited for, then submits, so most of this is Relaxed.

use crate::{
    queue::Priority,
    sync::{
        AtomicBool, AtomicU8, AtomicU32, AtomicUsize, Capability,
        Ordering::{self, Relaxed},
        const_fn,
    },
};

/// The most offers that are open at once, besides any that were passed. It bounds the search for a returning job's place.
pub(super) const MAX_OPEN: u32 = 32;

/// The owner has held an offer back, so whoever ends one must submit.
const WANTED: u32 = 1 << 31;

const HELD: u32 = 0b111;
const ONE_VERSION: u32 = HELD + 1;

pub(crate) struct Offers {
    /// A bit for each priority, under a version that rises whenever conditions may have eased.
    holds: AtomicU32,
    /// How many there are, and `WANTED`.
    open: AtomicU32,
    /// The weight of the open offers beyond one each.
    extra_weight: AtomicUsize,
    /// How many more jobs the conditions had room for, at the last start. With none, offers go
    /// out one at a time, which keeps the order exact when tokens are scarce.
    room: AtomicU32,
    /// Whether any job has had a cost of its own on the rate, so that `room` cannot be told. Relaxed: a
    /// stale value only lets jobs that are offered slots together start out of order.
    has_rate_costs: AtomicBool,
    /// By priority, the weight that was offered and did not start, until the owner refunds it.
    declined: [AtomicU32; 3],
    /// Only the owner of the lists touches it.
    last_turn: AtomicU8,
}

/// The version of the conditions, from before they were checked.
#[derive(Clone, Copy)]
pub(super) struct Version(u32);

impl Offers {
    const_fn! {
        pub(super) const fn new() -> Self {
            Self {
                holds: AtomicU32::new(0),
                open: AtomicU32::new(0),
                extra_weight: AtomicUsize::new(0),
                room: AtomicU32::new(0),
                has_rate_costs: AtomicBool::new(false),
                declined: [AtomicU32::new(0), AtomicU32::new(0), AtomicU32::new(0)],
                last_turn: AtomicU8::new(0),
            }
        }
    }

    /// Whether the next job of `priority` may have a slot. `passed` of the open offers do not count.
    #[inline]
    pub(super) fn allow(&self, priority: Priority, passed: u32) -> bool {
        if self.holds.load(Relaxed) & bit(priority) != 0 {
            return false;
        }
        // One read-modify-write, so an offer has either ended before it or will see `WANTED`.
        let most = self.room.load(Relaxed).max(1).saturating_add(passed);
        let want = |open| (open & !WANTED >= most).then_some(open | WANTED);
        self.open.fetch_update(Relaxed, Relaxed, want).is_err()
    }

    #[inline]
    pub(super) fn open(&self, weight: u32) {
        self.open.fetch_add(1, Relaxed);
        if weight > 1 {
            self.extra_weight.fetch_add(weight as usize - 1, Relaxed);
        }
    }

    /// Turns are compared only among offers that are open together, so they may go round.
    #[inline]
    pub(super) fn next_turn(&self) -> u8 {
        let turn = self.last_turn.load(Relaxed).wrapping_add(1);
        self.last_turn.store(turn, Relaxed);
        turn
    }

    /// Returns whether the owner has held another offer back.
    #[inline]
    pub(super) fn close(&self, weight: u32) -> bool {
        if weight > 1 {
            self.extra_weight.fetch_sub(weight as usize - 1, Relaxed);
        }
        let one_fewer = |open: u32| Some((open & !WANTED) - 1);
        let (Ok(open) | Err(open)) = self.open.fetch_update(Relaxed, Relaxed, one_fewer);
        open & WANTED != 0
    }

    pub(super) fn note_declined(&self, weight: u32, priority: Priority) {
        let more = |declined: u32| Some(declined.saturating_add(weight));
        let _ = self.declined[priority as usize].fetch_update(Relaxed, Relaxed, more);
    }

    pub(super) fn take_declined(&self, priority: Priority) -> u32 {
        let none = |declined| (declined != 0).then_some(0);
        let taken = self.declined[priority as usize].fetch_update(Relaxed, Relaxed, none);
        taken.unwrap_or(0)
    }

    /// How many are open.
    #[inline]
    pub(super) fn count(&self) -> u32 {
        self.open.load(Relaxed) & !WANTED
    }

    #[cfg(feature = "std")]
    pub(super) fn are_held(&self) -> bool {
        self.holds.load(Relaxed) & HELD != 0
    }

    /// The weight of the open offers, and their number.
    #[inline]
    pub(crate) fn load(&self) -> (usize, usize) {
        let open = self.count() as usize;
        (open.saturating_add(self.extra_weight.load(Relaxed)), open)
    }

    #[inline]
    pub(crate) fn set_room(&self, jobs: u32) {
        let jobs = jobs.min(MAX_OPEN);
        if self.room.load(Relaxed) != jobs {
            self.room.store(jobs, Relaxed);
        }
    }

    #[inline]
    pub(crate) fn note_rate_cost(&self) {
        Capability::RateCosts.note_use();
        if !self.has_rate_costs() {
            self.has_rate_costs.store(true, Relaxed);
            self.set_room(0);
        }
    }

    #[inline(always)]
    pub(super) fn has_rate_costs(&self) -> bool {
        Capability::RateCosts.is_used() && self.has_rate_costs.load(Relaxed)
    }

    #[inline]
    pub(super) fn version(&self) -> Version {
        // Acquire: the check that follows sees whatever eased the conditions before this version.
        Version(self.holds.load(Ordering::Acquire) & !HELD)
    }

    /// Stops offers to `priority`, unless the conditions have changed since they were checked.
    pub(super) fn hold(&self, priority: Priority, checked: Version) {
        let hold = |holds| (holds & !HELD == checked.0).then_some(holds | bit(priority));
        let _ = self.holds.fetch_update(Relaxed, Relaxed, hold);
    }

    pub(super) fn lift(&self, priority: Priority) {
        self.holds.fetch_and(!bit(priority), Relaxed);
    }

    /// Has every job that was told to wait ask again.
    pub(super) fn lift_all(&self) {
        self.set_room(0);
        let next = |holds: u32| Some(holds.wrapping_add(ONE_VERSION) & !HELD);
        // Release: pairs with `version`.
        let _ = self.holds.fetch_update(Ordering::Release, Relaxed, next);
    }
}

const fn bit(priority: Priority) -> u32 {
    1 << priority as u32
}
