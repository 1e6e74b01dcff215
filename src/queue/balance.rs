//! The signed count of permits, and the floors that keep it from wrapping.
//!
//! A word holds four times `MAX_PERMITS` either way. Below zero that is spent as follows:
//!
//! | down to | may be reached by |
//! |---|---|
//! | 1 × | demand that waiters post for themselves. What does not fit is *deferred* |
//! | 3 × | `reduce`, and the owner posting deferred demand |
//! | 4 × | posts of up to `LIGHT`, for the instant before they are checked and taken back |

use crate::sync::{AtomicIsize, Ordering, const_fn};

/// The same as tokio's.
pub(crate) const MAX_PERMITS: usize = usize::MAX >> 3;

const MAX: isize = MAX_PERMITS as isize;
const POSTING_FLOOR: isize = -MAX;
const FLOOR: isize = -3 * MAX;

/// The most that is subtracted without looking first: a million threads could all do so at once, and
/// stay within the last row above. On 64-bit targets that is every `u32`.
const LIGHT: usize = MAX_PERMITS >> 20;

pub(super) struct Balance(AtomicIsize);

/// What became of an attempt to post demand: the balance just after it, or `DECLINED`.
#[derive(Clone, Copy)]
pub(super) struct Post(isize);

impl Post {
    /// The demand did not fit, and the balance is unchanged.
    const DECLINED: Self = Self(isize::MIN);

    #[inline]
    pub(super) fn is_covered(self) -> bool {
        self.0 >= 0
    }

    /// Whether the demand is in the balance, even if it may not stay there.
    #[inline]
    pub(super) fn was_made(self) -> bool {
        self.0 != Self::DECLINED.0
    }

    /// Whether the demand may stay in the balance while its waiter queues. If not, it is deferred.
    #[inline]
    pub(super) fn may_stand(self) -> bool {
        self.0 >= POSTING_FLOOR
    }
}

/// The balance before an addition.
#[must_use]
pub(super) struct Before(isize);

impl Before {
    /// Whether somebody may be waiting for what was added.
    #[inline]
    pub(super) fn was_owed(self) -> bool {
        self.0 < 0
    }
}

impl Balance {
    const_fn! {
        pub(super) const fn new(permits: usize) -> Self {
            Self(AtomicIsize::new(permits as isize))
        }
    }

    /// For reports. Nothing may be granted on the strength of it.
    #[inline]
    pub(super) fn peek(&self) -> isize {
        self.0.load(Ordering::Relaxed)
    }

    /// For the owner, who grants permits on the strength of it, and for deciding not to submit.
    #[inline]
    pub(super) fn read(&self) -> isize {
        // SeqCst: the handshake of `Queue::take_back`. It also acquires from `give_back`: the owner may
        // grant a permit whose last holder has not yet touched the inbox.
        self.0.load(Ordering::SeqCst)
    }

    #[inline]
    pub(super) fn post(&self, need: usize) -> Post {
        if need > LIGHT {
            let posted = self.subtract_down_to(POSTING_FLOOR, need);
            return posted.map_or(Post::DECLINED, |before| Post(before - need as isize));
        }
        // Acquire: if this takes permits, it sees what their last holders did.
        Post(self.0.fetch_sub(need as isize, Ordering::Acquire) - need as isize)
    }

    #[inline]
    pub(super) fn post_if_it_fits(&self, need: usize) -> bool {
        self.subtract_down_to(POSTING_FLOOR, need).is_ok()
    }

    #[inline]
    pub(super) fn try_take(&self, need: usize) -> bool {
        self.subtract_down_to(0, need).is_ok()
    }

    pub(super) fn try_reduce(&self, permits: usize) -> Result<(), isize> {
        self.subtract_down_to(FLOOR, permits).map(drop)
    }

    #[inline]
    fn subtract_down_to(&self, floor: isize, amount: usize) -> Result<isize, isize> {
        let amount = amount as isize;
        // Acquire: if this takes permits, it sees what their last holders did.
        self.0
            .fetch_update(Ordering::Acquire, Ordering::Relaxed, |balance| {
                (balance >= floor + amount).then(|| balance - amount)
            })
    }

    pub(super) fn take_up_to(&self, most: usize) -> usize {
        loop {
            let free = most.min(self.peek().max(0) as usize);
            if free == 0 || self.try_take(free) {
                return free;
            }
        }
    }

    /// Panics if that would leave more than `MAX_PERMITS` free.
    #[inline]
    pub(super) fn give_back(&self, permits: usize) -> Before {
        // Release: publishes what the holder did to whoever gets these permits.
        let before = self.0.fetch_add(permits as isize, Ordering::Release);
        if before > MAX - permits as isize {
            self.undo_overflow(before, permits);
        }
        Before(before)
    }

    #[cold]
    fn undo_overflow(&self, before: isize, permits: usize) -> ! {
        self.0.fetch_sub(permits as isize, Ordering::Relaxed);
        panic!("releasing {permits} permits with {before} free exceeds MAX_PERMITS ({MAX_PERMITS})")
    }

    pub(super) fn try_add(&self, permits: usize) -> Result<Before, isize> {
        let permits = permits as isize;
        // Release: a new permit often announces new data, such as an item in a channel.
        self.0
            .fetch_update(Ordering::Release, Ordering::Relaxed, |balance| {
                (balance <= MAX - permits).then(|| balance + permits)
            })
            .map(Before)
    }

    /// Takes back the demand of a waiter who leaves a list empty-handed.
    #[inline]
    pub(super) fn withdraw(&self, need: usize) {
        // Relaxed: the waiter held no permit, so it has nothing to publish. This is a read-modify-write,
        // so an Acquire that reads its result still synchronises with every earlier `give_back`.
        self.0.fetch_add(need as isize, Ordering::Relaxed);
    }

    /// `withdraw` and `read` in one, for a cancel that hopes to do without a round.
    #[inline]
    pub(super) fn withdraw_and_read(&self, need: usize) -> isize {
        // SeqCst: the handshake of `Queue::take_back`.
        self.0.fetch_add(need as isize, Ordering::SeqCst) + need as isize
    }
}
