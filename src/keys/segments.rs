//! A hash table in which no step takes longer as it grows: linear hashing over small tables.
//!
//! One table would move all its keys whenever it grew or shrank. Here a growth splits one *segment*
//! in two, and a shrinking joins two, so a step moves a few thousand keys at most.
//!
//! A hasher may panic, and hashbrown loses entries if that happens while it rehashes in place. So a
//! segment is never left to rehash itself, and whatever moves entries hashes them all first.

use core::{borrow::Borrow, mem};
use std::vec::Vec;

use hashbrown::HashTable;

/// Above this many keys for each segment, one is split. Below a quarter of it, two are joined.
const KEYS_PER_SEGMENT: usize = 1024;

/// A sweep may look at this many more keys for each that it removes, whose insertion paid for that.
const LOOKS_PER_REMOVAL: usize = 2;

type Segment<K, V> = HashTable<(K, V)>;

pub(super) struct Segments<K, V> {
    segments: Vec<Segment<K, V>>,
    /// One less than the number of segments, rounded up to a power of two.
    mask: usize,
    len: usize,
    /// The segment and the bucket at which the next sweep starts. Entries that have moved meanwhile
    /// may be met twice, or only on the next round.
    cursor: (usize, usize),
}

/// How many more keys a sweep may look at.
pub(super) struct Budget {
    looks: usize,
    /// The same, however many keys it removes.
    limit: usize,
}

impl Budget {
    pub(super) fn new(looks: usize, limit: usize) -> Self {
        Self { looks, limit }
    }

    pub(super) fn is_spent(&self) -> bool {
        self.looks == 0 || self.limit == 0
    }
}

impl<K, V> Segments<K, V> {
    pub(super) fn new() -> Self {
        Self {
            segments: Vec::new(),
            mask: 0,
            len: 0,
            cursor: (0, 0),
        }
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// The bits that choose a segment. Mixed, since a segment uses the hash's own low and high bits.
    #[inline]
    fn address(hash: u64) -> usize {
        (hash.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as usize
    }

    #[inline]
    fn index(&self, hash: u64) -> usize {
        // Most shards have one segment, and a branch keeps the mixing out of their way.
        if self.mask == 0 {
            return 0;
        }
        let index = Self::address(hash) & self.mask;
        if index < self.segments.len() {
            index
        } else {
            index & self.mask >> 1
        }
    }

    #[inline(always)]
    pub(super) fn find<Q: Eq + ?Sized>(&mut self, hash: u64, key: &Q) -> Option<&mut V>
    where
        K: Borrow<Q>,
    {
        let index = self.index(hash);
        let entry = self
            .segments
            .get_mut(index)?
            .find_mut(hash, |(own, _)| own.borrow() == key);
        entry.map(|(_, value)| value)
    }

    pub(super) fn remove<Q: Eq + ?Sized>(&mut self, hash: u64, key: &Q) -> Option<(K, V)>
    where
        K: Borrow<Q>,
    {
        let index = self.index(hash);
        let entry = self
            .segments
            .get_mut(index)?
            .find_entry(hash, |(own, _)| own.borrow() == key);
        let (entry, _) = entry.ok()?.remove();
        self.len -= 1;
        Some(entry)
    }

    /// Makes the space for one `insert` with this hash.
    pub(super) fn reserve(&mut self, hash: u64, hasher: &impl Fn(&K) -> u64) {
        if self.segments.is_empty() {
            self.segments.reserve_exact(1);
            self.segments.push(HashTable::new());
        } else if self.len >= self.segments.len() * KEYS_PER_SEGMENT {
            self.split(hasher);
        }
        let index = self.index(hash);
        let segment = &mut self.segments[index];
        if segment.len() == segment.capacity() {
            rebuild(segment, segment.len() + segment.len() / 2 + 1, hasher);
        }
    }

    /// Runs no foreign code. It must follow `reserve`.
    pub(super) fn insert(&mut self, hash: u64, key: K, value: V) -> &mut V {
        let index = self.index(hash);
        self.len += 1;
        &mut put(&mut self.segments[index], hash, (key, value)).1
    }

    fn split(&mut self, hasher: &impl Fn(&K) -> u64) {
        let new = self.segments.len();
        let mask = (new + 1).next_power_of_two() - 1;
        let old = &mut self.segments[new & mask >> 1];
        let (leave, stay): (Vec<_>, Vec<_>) = hashes(old, hasher)
            .into_iter()
            .partition(|&(_, hash)| Self::address(hash) & mask == new);
        let [left, stayed] = [leave, stay].map(|entries| {
            let mut segment = HashTable::with_capacity(entries.len());
            move_entries(old, entries, &mut segment);
            segment
        });
        *old = stayed;
        self.segments.push(left);
        self.mask = mask;
    }

    fn join(&mut self, hasher: &impl Fn(&K) -> u64) {
        let index = (self.segments.len() - 1) & self.mask >> 1;
        let (last, others) = self.segments.split_last_mut().expect("there are two");
        let first = &mut others[index];
        let entries = [hashes(first, hasher), hashes(last, hasher)];
        let mut joined = HashTable::with_capacity(first.len() + last.len());
        for (segment, entries) in [&mut *first, last].into_iter().zip(entries) {
            move_entries(segment, entries, &mut joined);
        }
        *first = joined;
        self.segments.pop();
        self.mask = self.segments.len().next_power_of_two() - 1;
        if self.segments.capacity() / 4 > self.segments.len() {
            self.segments.shrink_to(self.segments.len() * 2);
        }
    }

    /// Gives back what a removal with this hash has left over.
    pub(super) fn shrink_around(&mut self, hash: u64, hasher: &impl Fn(&K) -> u64) {
        self.shrink(self.index(hash), 1, hasher);
    }

    /// Gives back what removals from `count` segments, from `first` on, have left over.
    fn shrink(&mut self, first: usize, count: usize, hasher: &impl Fn(&K) -> u64) {
        let segments = self.segments.len();
        for index in (first..).take(count.min(segments)) {
            let segment = &mut self.segments[index % segments];
            if segment.num_buckets() > 8 * segment.len().max(2) {
                rebuild(segment, 2 * segment.len(), hasher);
            }
        }
        for _ in 0..count {
            if self.segments.len() > 1 && self.len < self.segments.len() * (KEYS_PER_SEGMENT / 4) {
                self.join(hasher);
            }
        }
    }

    /// Goes on from the last sweep, round all the keys at most, and removes those that `may_leave`.
    /// `on_removal` runs before a key is dropped. Returns how many keys it looked at.
    pub(super) fn sweep(
        &mut self,
        budget: &mut Budget,
        hasher: &impl Fn(&K) -> u64,
        may_leave: &mut impl FnMut(&mut V) -> bool,
        mut on_removal: impl FnMut(),
    ) -> usize {
        if self.cursor.0 >= self.segments.len() {
            self.cursor = (0, 0);
        }
        let (first, keys) = (self.cursor.0, self.len);
        let (mut looked, mut segments_met) = (0, 1);
        while looked < keys && !budget.is_spent() {
            let (index, bucket) = self.cursor;
            let segment = &mut self.segments[index];
            if bucket >= segment.num_buckets() {
                self.cursor = ((index + 1) % self.segments.len(), 0);
                segments_met += 1;
                continue;
            }
            self.cursor.1 += 1;
            let Ok(mut entry) = segment.get_bucket_entry(bucket) else {
                continue;
            };
            looked += 1;
            *budget = Budget::new(budget.looks - 1, budget.limit - 1);
            if may_leave(&mut entry.get_mut().1) {
                let (entry, _) = entry.remove();
                self.len -= 1;
                budget.looks += LOOKS_PER_REMOVAL;
                on_removal();
                drop(entry);
            }
        }
        self.shrink(first, segments_met, hasher);
        looked
    }
}

/// The bucket and the hash of each entry.
fn hashes<K, V>(segment: &Segment<K, V>, hasher: &impl Fn(&K) -> u64) -> Vec<(usize, u64)> {
    let key = |bucket| &segment.get_bucket(bucket).expect("it is occupied").0;
    segment
        .iter_buckets()
        .map(|bucket| (bucket, hasher(key(bucket))))
        .collect()
}

fn move_entries<K, V>(
    from: &mut Segment<K, V>,
    entries: Vec<(usize, u64)>,
    to: &mut Segment<K, V>,
) {
    for (bucket, hash) in entries {
        let entry = from.get_bucket_entry(bucket).ok().expect("it is occupied");
        put(to, hash, entry.remove().0);
    }
}

fn rebuild<K, V>(segment: &mut Segment<K, V>, capacity: usize, hasher: &impl Fn(&K) -> u64) {
    let entries = hashes(segment, hasher);
    let mut old = mem::replace(segment, HashTable::with_capacity(capacity));
    move_entries(&mut old, entries, segment);
}

fn put<K, V>(segment: &mut Segment<K, V>, hash: u64, entry: (K, V)) -> &mut (K, V) {
    segment
        .insert_unique(hash, entry, |_| unreachable!("there is space"))
        .into_mut()
}
