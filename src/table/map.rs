//! A hashbrown table that can be swept a little at a time, and loses nothing if the hasher panics.
//!
//! hashbrown drops entries if a hasher panics while it rehashes in place. So the table is never left
//! to rehash itself: `rebuild` hashes every key before it moves any.

use core::{borrow::Borrow, mem};
use std::vec::Vec;

use hashbrown::HashTable;

/// A sweep may look at this many more keys for each that it removes, whose insertion paid for that.
const LOOKS_PER_REMOVAL: usize = 2;

/// A table with more buckets than this for each key is shrunk.
const MOST_BUCKETS_PER_KEY: usize = 8;

pub(super) struct KeyMap<K, V> {
    table: HashTable<(K, V)>,
    /// How many buckets all sweeps have visited. It wraps. After a `rebuild`, an entry may be met
    /// twice in a round, or only in the next.
    visited: usize,
}

/// How many more keys a sweep may look at.
pub(super) struct SweepBudget {
    /// Each removal adds to this.
    looks: usize,
    /// Nothing adds to this.
    limit: usize,
}

impl SweepBudget {
    pub(super) fn new(looks: usize, limit: usize) -> Self {
        Self { looks, limit }
    }

    pub(super) fn is_spent(&self) -> bool {
        self.looks == 0 || self.limit == 0
    }
}

impl<K, V> KeyMap<K, V> {
    pub(super) fn new() -> Self {
        Self {
            table: HashTable::new(),
            visited: 0,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.table.len()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &(K, V)> {
        self.table.iter()
    }

    pub(super) fn values_mut(&mut self) -> impl Iterator<Item = &mut V> {
        self.table.iter_mut().map(|(_, value)| value)
    }

    #[inline(always)]
    pub(super) fn find<Q: Eq + ?Sized>(&mut self, hash: u64, key: &Q) -> Option<&mut V>
    where
        K: Borrow<Q>,
    {
        let entry = self.table.find_mut(hash, |(own, _)| own.borrow() == key);
        entry.map(|(_, value)| value)
    }

    pub(super) fn remove<Q: Eq + ?Sized>(&mut self, hash: u64, key: &Q) -> Option<(K, V)>
    where
        K: Borrow<Q>,
    {
        let entry = self.table.find_entry(hash, |(own, _)| own.borrow() == key);
        Some(entry.ok()?.remove().0)
    }

    /// Makes the space for one `insert`.
    pub(super) fn reserve(&mut self, hasher: &impl Fn(&K) -> u64) {
        if self.len() == self.table.capacity() {
            self.rebuild(self.len() + self.len() / 2 + 1, hasher);
        }
    }

    /// Runs no foreign code. It must follow `reserve`.
    pub(super) fn insert(&mut self, hash: u64, key: K, value: V) -> &mut V {
        let rehash = |_: &_| unreachable!("there is space");
        let entry = self.table.insert_unique(hash, (key, value), rehash);
        &mut entry.into_mut().1
    }

    pub(super) fn shrink_if_sparse(&mut self, hasher: &impl Fn(&K) -> u64) {
        if self.table.num_buckets() > MOST_BUCKETS_PER_KEY * self.len().max(2) {
            self.rebuild(2 * self.len(), hasher);
        }
    }

    fn rebuild(&mut self, capacity: usize, hasher: &impl Fn(&K) -> u64) {
        let key = |bucket| &self.table.get_bucket(bucket).expect("it is occupied").0;
        let buckets = self.table.iter_buckets();
        let hashes = Vec::from_iter(buckets.map(|bucket| (bucket, hasher(key(bucket)))));
        let mut old = mem::replace(&mut self.table, HashTable::with_capacity(capacity));
        for (bucket, hash) in hashes {
            let entry = old.get_bucket_entry(bucket).ok().expect("it is occupied");
            let ((key, value), _) = entry.remove();
            self.insert(hash, key, value);
        }
    }

    /// Goes on from the last sweep, round all the keys at most, and removes those that `may_leave`.
    /// `on_removal` runs before a key is dropped. Returns how many keys it looked at.
    pub(super) fn sweep(
        &mut self,
        budget: &mut SweepBudget,
        hasher: &impl Fn(&K) -> u64,
        may_leave: &mut impl FnMut(&mut V) -> bool,
        mut on_removal: impl FnMut(),
    ) -> usize {
        let (keys, mut looked) = (self.len(), 0);
        while looked < keys && !budget.is_spent() {
            let bucket = self.next_bucket();
            let Ok(mut entry) = self.table.get_bucket_entry(bucket) else {
                continue;
            };
            looked += 1;
            *budget = SweepBudget::new(budget.looks - 1, budget.limit - 1);
            if may_leave(&mut entry.get_mut().1) {
                let (entry, _) = entry.remove();
                budget.looks += LOOKS_PER_REMOVAL;
                on_removal();
                drop(entry);
            }
        }
        self.shrink_if_sparse(hasher);
        looked
    }

    /// Visits runs of buckets in a scattered order. Going straight through would empty one end of the
    /// table while new keys overfilled the other, where probes would then be long. The number of
    /// buckets is a power of two and the stride is odd, so a round visits each once.
    fn next_bucket(&mut self) -> usize {
        const RUN: usize = 16;
        const STRIDE: usize = 0x9e37_79b9;
        let within_run = self.visited % RUN;
        let bucket = (self.visited - within_run).wrapping_mul(STRIDE) + within_run;
        self.visited = self.visited.wrapping_add(1);
        bucket & (self.table.num_buckets() - 1)
    }
}
