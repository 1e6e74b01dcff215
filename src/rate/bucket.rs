//! One token bucket, changed by one compare-and-swap of 64 bits.
//!
//! The word holds the moment at which the bucket is full, as an offset, and one bit that says which
//! of two *pages* explains that offset. To change the quota, or to move the base when time outgrows
//! the offset, a writer fills in the page that is not in use and then swaps the word. So only
//! writers take the lock. A check is one when it starts an empty bucket or has to move the base.
//!
//! A stalled check may read a page that is being written again. It then finds the word changed and
//! starts over. Each page starts its offsets at a scrambled value, so the odds of meeting the very
//! same word under another page are one in 2^61.

use core::{convert::Infallible, time::Duration};

use super::{
    Quota,
    convert::Excess,
    gcra::{Gcra, Surplus, Ticks},
};
use crate::sync::{AtomicU32, AtomicU64, Ordering, TryLock, WindowsNote, const_fn};

/// The scrambled start and the bucket's capacity each fit in this many of the offset's 63 bits,
/// which leaves half of its range for time to pass.
const SPAN_BITS: u32 = 61;
const MAX_OFFSET: Ticks = (1 << 63) - 2;

/// A bucket that starts at its first use, and has had none. It is beyond `MAX_OFFSET`, on page 0.
const UNSTARTED: u64 = u64::MAX - 1;

pub(crate) struct Bucket {
    word: AtomicU64,
    pages: [SharedPage; 2],
    /// Writers exclude each other with this, and only they need what it guards.
    writer: TryLock<Excess>,
    /// The most tokens that were ever owed. It lets a change of quota tell a debt from a stale time.
    max_debt: AtomicU32,
    /// Of the first quota.
    note: WindowsNote,
}

#[derive(Clone, Copy)]
struct BucketPage {
    gcra: Gcra,
    base: Ticks,
    /// An offset counts 2^grain ticks. It is 0, and the bucket exact, unless the capacity is over
    /// 2^61 ticks. Then each take is rounded against the caller, by under 2^-28 of a token.
    /// A fixed window counts tokens in its lowest ticks, so it stays exact, and turns more pages.
    grain: u32,
}

/// Shares the grain's byte, so that a quick take rules out both with one test.
const FIXED_WINDOW: u8 = 0x80;

impl BucketPage {
    const fn new(gcra: Gcra, base: Ticks) -> Self {
        let bits = Ticks::BITS - gcra.capacity().leading_zeros();
        Self {
            gcra,
            base,
            grain: match gcra.is_fixed {
                true => 0,
                false => bits.saturating_sub(SPAN_BITS),
            },
        }
    }

    const fn bytes(&self) -> u32 {
        u32::from_le_bytes([
            self.grain as u8 | if self.gcra.is_fixed { FIXED_WINDOW } else { 0 },
            self.gcra.starts_empty as u8,
            self.gcra.is_windowed as u8,
            self.gcra.states_burst as u8,
        ])
    }

    #[inline]
    fn decode(&self, word: u64, now: Duration) -> Ticks {
        let offset = Ticks::from(word >> 1);
        match (word, self.grain) {
            (UNSTARTED, _) => self.gcra.first_full_at(now),
            (_, 0) => self.base + offset,
            (_, grain) => self.base + (offset << grain),
        }
    }

    #[inline]
    fn encode(&self, full_at: Ticks, index: u64) -> Option<u64> {
        let ticks = full_at - self.base;
        let offset = match self.grain {
            0 => ticks,
            grain => -(-ticks >> grain),
        };
        (0..=MAX_OFFSET)
            .contains(&offset)
            .then_some((offset as u64) << 1 | index)
    }
}

/// Stores are Release and loads Acquire, so whoever reads any part of a page's next contents also
/// sees that the word has left that page.
struct SharedPage {
    base: [AtomicU64; 2],
    per_token: AtomicU64,
    per_nano: AtomicU32,
    burst: AtomicU32,
    scale: AtomicU32,
    /// The grain and the quota's flags.
    bytes: AtomicU32,
}

impl SharedPage {
    const_fn! {
        const fn first(gcra: Gcra) -> Self {
            Self {
                base: [AtomicU64::new(0), AtomicU64::new(0)],
                per_token: AtomicU64::new(gcra.per_token),
                per_nano: AtomicU32::new(gcra.per_nano),
                burst: AtomicU32::new(gcra.burst),
                scale: AtomicU32::new(gcra.scale),
                bytes: AtomicU32::new(BucketPage::new(gcra, 0).bytes()),
            }
        }
    }

    #[inline]
    fn read(&self) -> BucketPage {
        let order = Ordering::Acquire;
        let (high, low) = (self.base[0].load(order), self.base[1].load(order));
        let [grain, starts_empty, is_windowed, states_burst] = self.bytes.load(order).to_le_bytes();
        BucketPage {
            gcra: Gcra {
                per_nano: self.per_nano.load(order),
                per_token: self.per_token.load(order),
                burst: self.burst.load(order),
                scale: self.scale.load(order),
                states_burst: states_burst != 0,
                starts_empty: starts_empty != 0,
                is_windowed: is_windowed != 0,
                is_fixed: grain & FIXED_WINDOW != 0,
            },
            base: Ticks::from(high as i64) << 64 | Ticks::from(low),
            grain: (grain & !FIXED_WINDOW).into(),
        }
    }

    fn write(&self, page: &BucketPage) {
        let order = Ordering::Release;
        self.base[0].store((page.base >> 64) as u64, order);
        self.base[1].store(page.base as u64, order);
        self.per_nano.store(page.gcra.per_nano, order);
        self.per_token.store(page.gcra.per_token, order);
        self.burst.store(page.gcra.burst, order);
        self.scale.store(page.gcra.scale, order);
        self.bytes.store(page.bytes(), order);
    }
}

impl Bucket {
    const_fn! {
        pub(crate) const fn new(quota: Quota) -> Self {
            let gcra = Gcra::of(quota);
            Self {
                word: AtomicU64::new(if quota.starts_at_first_use() { UNSTARTED } else { 0 }),
                pages: [SharedPage::first(gcra), SharedPage::first(gcra)],
                writer: TryLock::new(Excess::NONE),
                max_debt: AtomicU32::new(0),
                note: quota.note,
            }
        }
    }

    /// The word, and the page that went with it.
    #[inline]
    fn snapshot(&self) -> (u64, BucketPage) {
        loop {
            // Acquire: sees the page that was written before the word was turned to it.
            let word = self.word.load(Ordering::Acquire);
            let page = self.pages[word as usize & 1].read();
            if self.word.load(Ordering::Relaxed) == word {
                return (word, page);
            }
        }
    }

    pub(super) fn is_unstarted(&self) -> bool {
        self.snapshot().0 == UNSTARTED
    }

    pub(super) fn excess(&self) -> Excess {
        self.writer.wait_with(|excess| *excess)
    }

    pub(super) fn set_excess(&self, new: Excess) {
        self.writer.wait_with(|excess| *excess = new);
    }

    /// Unlike `read`, it does not start a bucket that starts empty.
    pub(crate) fn quota(&self) -> Quota {
        self.note.note_use();
        self.snapshot().1.gcra.quota()
    }

    #[inline]
    pub(crate) fn read(&self, now: Duration) -> (Gcra, Ticks) {
        let (_, page, full_at) = self.started(now);
        (page.gcra, full_at)
    }

    #[inline]
    fn started(&self, now: Duration) -> (u64, BucketPage, Ticks) {
        loop {
            match self.snapshot() {
                (UNSTARTED, _) => self.turn_page(now, None),
                (word, page) => return (word, page, page.decode(word, now)),
            }
        }
    }

    /// The commonest `update`, a take that passes with nobody waiting, in 64-bit arithmetic. The
    /// shorter the time from load to swap, the fewer swaps fail. `None` leaves it to `update`.
    ///
    /// The page may be torn, but then the word has changed, and the swap fails.
    #[inline(always)]
    pub(crate) fn take_quickly(&self, cost: u32, now: Duration) -> Option<Surplus> {
        let nanos = Ticks::from(u64::try_from(now.as_nanos()).ok()?);
        // Acquire, here and on failure: sees the page that the word was turned to.
        let mut word = self.word.load(Ordering::Acquire);
        loop {
            let BucketPage { gcra, base, grain } = self.pages[word as usize & 1].read();
            let now = u64::try_from(nanos * Ticks::from(gcra.per_nano) - base).ok()?;
            let worth = |tokens: u32| gcra.per_token.checked_mul(tokens.into());
            let full_at = now.max(word >> 1).checked_add(worth(cost)?)?;
            // `UNSTARTED` is beyond `MAX_OFFSET`, so it does not pass.
            let latest = now
                .saturating_add(worth(gcra.burst)?)
                .min(MAX_OFFSET as u64);
            if grain != 0 || gcra.is_fixed || full_at > latest {
                return None;
            }
            let next = full_at << 1 | word & 1;
            match self
                .word
                .compare_exchange(word, next, Ordering::Relaxed, Ordering::Acquire)
            {
                Ok(_) => {
                    let (ticks, per_token) = (latest - full_at, gcra.per_token);
                    return Some(Surplus { ticks, per_token });
                }
                Err(seen) => word = seen,
            }
        }
    }

    /// Replaces the moment at which the bucket is full, and returns the new one. `change` may run
    /// more than once, and under the writers' lock, so it must be plain arithmetic.
    #[inline]
    pub(crate) fn update<E>(
        &self,
        now: Duration,
        change: impl Fn(Gcra, Ticks) -> Result<Ticks, E>,
    ) -> Result<(Gcra, Ticks), E> {
        let change = |gcra: Gcra, before| {
            let after = change(gcra, before)?;
            if after > before {
                self.note_debt(gcra.debt(after, now));
            }
            Ok((gcra, after))
        };
        loop {
            let (word, page, full_at) = self.started(now);
            let (gcra, full_at) = change(page.gcra, full_at)?;
            let Some(next) = page.encode(full_at, word & 1) else {
                // No one page need hold both the old moment and the new, so this is a single step.
                return self.rewrite(now, &|gcra, full_at, _| change(gcra, full_at));
            };
            // Release: whoever sees a debt in the word sees it in `max_debt`.
            let swapped =
                self.word
                    .compare_exchange(word, next, Ordering::Release, Ordering::Relaxed);
            if swapped.is_ok() {
                return Ok((gcra, full_at));
            }
        }
    }

    #[inline]
    fn note_debt(&self, debt: u32) {
        if debt != 0 {
            self.max_debt.fetch_max(debt, Ordering::Relaxed);
        }
    }

    pub(crate) fn set_quota(&self, quota: Quota, now: Duration) {
        quota.note.note_use();
        self.turn_page(now, Some(Gcra::of(quota)));
    }

    /// Carries the bucket's tokens, or its debt, over to a page that is based at `now`, with a new
    /// quota or not.
    #[cold]
    fn turn_page(&self, now: Duration, new: Option<Gcra>) {
        self.note.note_use();
        let Ok(_) = self.rewrite::<Infallible>(now, &|old, full_at, excess| {
            let Some(new) = new else {
                return Ok((old, full_at));
            };
            let max_debt = self.max_debt.load(Ordering::Relaxed);
            Ok((new, old.convert_owing(full_at, now, new, max_debt, excess)))
        });
    }

    /// Makes a change by writing its result on the other page.
    #[cold]
    fn rewrite<E>(
        &self,
        now: Duration,
        change: &impl Fn(Gcra, Ticks, &mut Excess) -> Result<(Gcra, Ticks), E>,
    ) -> Result<(Gcra, Ticks), E> {
        self.writer.wait_with(|stored| {
            loop {
                let ((word, old), mut excess) = (self.snapshot(), *stored);
                let (gcra, full_at) = change(old.gcra, old.decode(word, now), &mut excess)?;
                if self.try_turn_page(word, now, gcra, full_at) {
                    *stored = excess;
                    return Ok((gcra, full_at));
                }
            }
        })
    }

    /// For the holder of the writers' lock. It fails if a check has changed `word`.
    fn try_turn_page(&self, word: u64, now: Duration, gcra: Gcra, full_at: Ticks) -> bool {
        let mut page = BucketPage::new(gcra, 0);
        let start = word.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - SPAN_BITS);
        // A debt, or a clock that stepped back, can be too deep for the offset. Then the base is later.
        let earliest = full_at - (1 << (SPAN_BITS + page.grain));
        page.base = gcra.ticks(now).max(earliest).min(full_at) - (Ticks::from(start) << page.grain);
        let index = !word & 1;
        let next = page
            .encode(full_at, index)
            .expect("the base was chosen to fit");
        self.pages[index as usize].write(&page);
        // Release: publishes the page.
        self.word
            .compare_exchange(word, next, Ordering::Release, Ordering::Relaxed)
            .is_ok()
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::rate::TokenRequest;

    #[test]
    fn a_quick_take_is_a_whole_take_and_knows_what_it_left() {
        let mut quick_takes = 0;
        for seed in 0..if cfg!(miri) { 2 } else { 100 } {
            let mut random = fastrand::Rng::with_seed(seed);
            let period = Duration::from_millis(random.u64(1..5000));
            let quota = Quota::new(random.u32(1..100), period).burst(random.u32(1..80));
            let (quick, whole) = (Bucket::new(quota), Bucket::new(quota));
            let mut now = Duration::ZERO;
            for _ in 0..200 {
                now += Duration::from_millis(random.u64(..200));
                let request = TokenRequest::new(random.u32(..10), now);
                let take = |gcra: Gcra, full_at| gcra.take(full_at, request);
                let taken = whole.update(now, take);
                if let Some(surplus) = quick.take_quickly(request.cost, now) {
                    let (gcra, full_at) = taken.unwrap();
                    let left = gcra.available(full_at, now, 0);
                    assert!(left == 0 || surplus.covers(left), "seed {seed}");
                    assert!(!surplus.covers(left + 1), "seed {seed}");
                    quick_takes += 1;
                } else {
                    assert_eq!(quick.update(now, take), taken, "seed {seed}");
                }
                assert_eq!(quick.read(now), whole.read(now), "seed {seed}");
            }
        }
        assert_ne!(quick_takes, 0);
        assert!(!Surplus::UNKNOWN.covers(1));
    }
}
