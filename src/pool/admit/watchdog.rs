//! How a pool without keys gets past a job that is kept and not polled.
//!
//! Such a job can stop the queue in three ways: with a hold that it does not lift or an offer that it
//! does not answer (see `offers`), or with its map's claim. Others *look* at the queue: each newcomer, and
//! each waiter when its *backstop* rings, which is an alarm that it sets for just that. One look notices
//! that slots stand idle. If nothing has moved [`GRACE`] later, the next look *passes* whoever is in the
//! way: it lifts the holds, stops counting the open offers, and ends the claims. If a hold's job is being
//! polled after all, that costs it only one more offer.
//!
//! Waiters set no backstop until the owner of the lists first has to leave a slot idle beside one of them.
//! It then has the queue remind those who came before.
//!
//! Relaxed: these values guard no data, and a stale one only has a job passed one look sooner or later.
//! Whoever passes anybody then submits.
//!
//! Each round of passing offers twice as many slots as the last. Waiters look at least as often as 400 ms,
//! 10 ms for each waiter, or about a thirtieth of their wait, whichever is longest.

use core::time::Duration;

use super::{mark::Position, offers::Offers};
use crate::{
    clock::GRACE,
    pool::{Pool, PoolClock},
    queue::Priority,
    sync::{AtomicBool, AtomicU8, AtomicU32, AtomicU64, Ordering::Relaxed, const_fn},
};

pub(crate) struct Watchdog {
    /// When the grace ends, in nanoseconds, or 0 if the queue has moved since the last look.
    grace_ends: AtomicU64,
    /// How many of the open offers have been passed, and so hold nobody back.
    passed: AtomicU32,
    /// `NOT_NEEDED`, `OWED` or `SENT`. Only the owner of the lists writes it. It never goes back to
    /// `NOT_NEEDED`, so that the waiters are not walked again and again.
    reminders: AtomicU8,
    /// Whether the owner of the lists last chose a priority that has a claim and no waiter.
    is_stopped_by_claim: AtomicBool,
}

const NOT_NEEDED: u8 = 0;
const OWED: u8 = 1;
const SENT: u8 = 2;

/// What came of a look.
#[derive(Clone, Copy, PartialEq)]
enum Look {
    Nothing,
    Noticed,
    Passed,
}

impl Watchdog {
    const_fn! {
        pub(super) const fn new() -> Self {
            Self {
                grace_ends: AtomicU64::new(0),
                passed: AtomicU32::new(0),
                reminders: AtomicU8::new(NOT_NEEDED),
                is_stopped_by_claim: AtomicBool::new(false),
            }
        }
    }

    #[inline]
    pub(super) fn passed(&self) -> u32 {
        self.passed.load(Relaxed)
    }

    #[inline]
    pub(super) fn note_movement(&self) {
        if self.grace_ends.load(Relaxed) != 0 {
            self.grace_ends.store(0, Relaxed);
        }
    }

    #[inline]
    fn has_backstops(&self) -> bool {
        self.reminders.load(Relaxed) != NOT_NEEDED
    }

    /// A waiter may have read `has_backstops` just before the reminders went out.
    #[inline]
    pub(super) fn note_arrival(&self, position: Position) {
        if position == Position::NoBackstop && self.reminders.load(Relaxed) == SENT {
            self.reminders.store(OWED, Relaxed);
        }
    }

    #[inline]
    pub(super) fn owes_reminders(&self) -> bool {
        self.reminders.load(Relaxed) == OWED
    }

    pub(super) fn reminders_sent(&self) {
        self.reminders.store(SENT, Relaxed);
    }

    /// A slot is free, and it is the turn of `next`. Unless that `is_served`, the slot stands idle.
    #[inline]
    pub(super) fn note_choice(
        &self,
        next: Priority,
        is_served: bool,
        has_waiter: impl Fn(Priority) -> bool,
    ) {
        if !is_served
            && !self.has_backstops()
            && Priority::URGENT_FIRST.into_iter().any(&has_waiter)
        {
            self.reminders.store(OWED, Relaxed);
        }
        let has_waiter = has_waiter(next);
        if self.is_stopped_by_claim.load(Relaxed) == has_waiter {
            self.is_stopped_by_claim.store(!has_waiter, Relaxed);
        }
    }

    /// It is not known whether the offer that ended had been passed. If it had, one offer too many
    /// may be open until they have all ended, which they do as soon as a job has to wait.
    #[inline]
    pub(super) fn note_answer(&self, offers: &Offers) {
        self.note_movement();
        if self.passed() != 0 {
            self.passed.fetch_min(offers.count(), Relaxed);
        }
    }

    fn begin_grace(&self, now: Duration) {
        let ends = u64::try_from(now.saturating_add(GRACE).as_nanos()).unwrap_or(u64::MAX);
        self.grace_ends.store(ends, Relaxed);
    }
}

impl<C: PoolClock> Pool<C> {
    /// `has_returned` is whether the waiter has turned an offer down. No reminder goes to one that has.
    #[inline]
    pub(super) fn needs_backstop(&self, has_returned: bool) -> bool {
        has_returned || (self.conditions()).is_some_and(|all| all.watchdog.has_backstops())
    }

    /// For a job that is about to join the queue.
    #[inline]
    pub(super) fn back_of_queue(&self) -> Position {
        match self.conditions().is_none() || self.needs_backstop(false) {
            true => Position::Back,
            false => Position::NoBackstop,
        }
    }

    /// For a newcomer that has been turned away, and will not wait.
    #[cold]
    pub(crate) fn look_in_passing(&self, priority: Priority) {
        let rules = self.rules();
        let may_be_stopped =
            rules.has_waiters() || rules.claims.may_outrank(priority, &rules.shares);
        if may_be_stopped && self.idle_slots() > 0 && !rules.has_keys() {
            self.look(self.now());
        }
    }

    fn look(&self, now: Duration) -> Look {
        let Some(conditions) = self.conditions() else {
            return Look::Nothing;
        };
        let (watchdog, offers, claims) = (
            &conditions.watchdog,
            &conditions.offers,
            &self.rules().claims,
        );
        let unanswered = offers.count().saturating_sub(watchdog.passed());
        // With nobody queued, a claim can still be in the way of those who only try.
        let is_claim_in_way = claims.any()
            && !self.is_paused()
            && (watchdog.is_stopped_by_claim.load(Relaxed) || !self.rules().has_waiters());
        if self.idle_slots() == 0 || !(unanswered > 0 || offers.are_held() || is_claim_in_way) {
            watchdog.note_movement();
            return Look::Nothing;
        }
        match watchdog.grace_ends.load(Relaxed) {
            0 => {
                watchdog.begin_grace(now);
                return Look::Noticed;
            }
            ends if now < Duration::from_nanos(ends) => return Look::Nothing,
            _ => {}
        }
        if unanswered > 0 {
            watchdog.passed.store(offers.count(), Relaxed);
            // One task may have left many jobs behind, so each round passes twice as many.
            offers.set_room(unanswered.saturating_mul(2));
        }
        if is_claim_in_way {
            claims.end_all();
        }
        for priority in Priority::URGENT_FIRST {
            offers.lift(priority);
        }
        self.queue.submit();
        watchdog.begin_grace(now);
        Look::Passed
    }
}

/// When a waiter looks again.
///
/// Its waits double, so that a million waiters stay cheap. In a shorter queue they stop at what costs
/// the pool a hundred looks a second, or at about a thirtieth of the time that has passed.
#[derive(Clone, Copy)]
#[repr(Rust, packed)]
pub(super) struct Lookout {
    looks: u16,
    /// Whether its alarm is for the end of a grace that it began.
    is_following_up: bool,
}

const WAIT_PER_WAITER: Duration = Duration::from_millis(10);
const LOOKS_PER_SLOW_DOUBLING: u16 = 64;

impl Lookout {
    pub(super) const NEW: Self = Self {
        looks: 0,
        is_following_up: false,
    };

    pub(super) fn has_looked(self) -> bool {
        self.looks > 0 || self.is_following_up
    }

    /// Looks at the queue, and returns the time for the next look.
    pub(super) fn look<C: PoolClock>(&mut self, pool: &Pool<C>, now: Duration) -> Duration {
        self.is_following_up = match pool.look(now) {
            Look::Passed => true,
            // Not twice running, or a long pause would be looked at ten times a second.
            Look::Noticed => !self.is_following_up,
            Look::Nothing => false,
        };
        if self.is_following_up {
            return now.saturating_add(GRACE);
        }
        let doubled = |times: u16| GRACE.saturating_mul(2u32.saturating_pow(times.into()));
        let longest = doubled(2 + self.looks / LOOKS_PER_SLOW_DOUBLING)
            .max(WAIT_PER_WAITER * pool.rules().waiters());
        let wait = doubled(self.looks).min(longest);
        self.looks = self.looks.saturating_add(1);
        now.saturating_add(wait)
    }
}
