//! Looking keys up without writing to any cache line that other threads write.
//!
//! A shard that has gone long without a new key *lends* its entries: they move into an `Arc`, and
//! each stripe of threads that asks gets a clone, a *lease*, to read under a lock of its own.
//! Whoever wants to change the shard first *recalls* every lease. So a shard that seldom changes
//! is not contended. In one that often does, a lookup takes its stripe's lock and then the shard's.
//!
//! A stripe's lock is seldom contended, so it has no queue, and is given up by a store where a mutex
//! needs a read-modify-write. A shard's mutex is taken before any stripe's lock, and no thread holds
//! two stripes' at once.

use core::{array, borrow::Borrow, mem, ops::Deref};
use std::boxed::Box;

use super::shard::{Entries, Shard};
use crate::sync::{Arc, KEY_SHARDS, STRIPES, TryLock};

/// A shard lends after this many lookups with no other call between. That pays for a recall from every stripe.
const HITS_BEFORE_LENDING: u16 = if cfg!(loom) { 4 } else { 256 };

/// A lease is renewed after this many lookups, which then count towards the shard's next sweep.
const USES_PER_LEASE: usize = 64;

/// A bit for each stripe that holds a lease on a shard.
pub(super) type Holders = u16;
const _: () = assert!(STRIPES <= Holders::BITS as usize);

/// Whether a table's shards lend their entries. That needs keys and values that are `Sync`.
pub(crate) trait Lending<K, V> {
    fn new() -> Self;

    /// Gives the shard with this index its entries back, if it has lent them.
    fn recall(&self, index: usize, shard: &mut Shard<K, V>);
}

pub(crate) struct NoLeases;

impl<K, V> Lending<K, V> for NoLeases {
    fn new() -> Self {
        Self
    }

    #[inline]
    fn recall(&self, _: usize, _: &mut Shard<K, V>) {}
}

/// **Invariant:** while a shard's mutex is free, or was just taken, the only clones of its `Arc`
/// are in the leases of its `holders`.
pub(crate) struct Leases<K, V>(Box<[StripeLeases<K, V>; STRIPES]>);

/// By shard.
#[repr(align(128))]
struct StripeLeases<K, V>(TryLock<[Lease<K, V>; KEY_SHARDS]>);

struct Lease<K, V> {
    entries: Option<Arc<Entries<K, V>>>,
    /// Those that the shard has not been told of. They outlast a recall.
    uses: usize,
}

impl<K, V> Lending<K, V> for Leases<K, V> {
    fn new() -> Self {
        let lease = |_| Lease {
            entries: None,
            uses: 0,
        };
        let stripe = |_| StripeLeases(TryLock::new(array::from_fn(lease)));
        Self(Box::new(array::from_fn(stripe)))
    }

    fn recall(&self, index: usize, shard: &mut Shard<K, V>) {
        shard.hits = 0;
        self.recall_briefly(index, shard);
    }
}

impl<K, V> Leases<K, V> {
    #[inline(always)]
    fn with_lease<R>(
        &self,
        stripe: usize,
        index: usize,
        change: impl FnOnce(&mut Lease<K, V>) -> R,
    ) -> R {
        self.0[stripe].0.wait_with(
            #[inline(always)]
            |all| change(&mut all[index]),
        )
    }

    /// A recall after which the shard may lend again at once, as after a routine sweep.
    #[inline]
    pub(super) fn recall_briefly(&self, index: usize, shard: &mut Shard<K, V>) {
        while shard.holders != 0 {
            let stripe = shard.holders.trailing_zeros() as usize;
            shard.holders &= shard.holders - 1;
            let lease = self.with_lease(stripe, index, |lease| lease.entries.take());
            if let Some(entries) = lease.and_then(Arc::into_inner) {
                shard.entries = entries;
            }
        }
    }
}

impl<K, V: Clone + Deref> Leases<K, V> {
    /// `None` only means that the caller must ask the shard.
    #[inline(always)]
    pub(super) fn find<Q>(&self, stripe: usize, index: usize, hash: u64, key: &Q) -> Option<V>
    where
        K: Borrow<Q>,
        Q: Eq + ?Sized,
    {
        self.with_lease(
            stripe % STRIPES,
            index,
            #[inline(always)]
            |lease| {
                if lease.uses >= USES_PER_LEASE {
                    return None;
                }
                let entries = lease.entries.as_ref()?;
                lease.uses += 1;
                entries.get(hash, key).cloned()
            },
        )
    }

    /// Gives the stripe a fresh lease, unless the shard is not ready to lend or is due a sweep.
    pub(super) fn renew(&self, stripe: usize, index: usize, shard: &mut Shard<K, V>) -> bool {
        let stripe = stripe % STRIPES;
        if shard.hits < HITS_BEFORE_LENDING {
            return false;
        }
        let uses = self.with_lease(stripe, index, |own| mem::take(&mut own.uses));
        if !shard.count_uses(uses) {
            return false;
        }
        if shard.holders & 1 << stripe == 0 {
            let entries = match shard.holders {
                0 => Some(Arc::new(mem::replace(&mut shard.entries, Entries::new()))),
                others => {
                    let other = others.trailing_zeros() as usize;
                    self.with_lease(other, index, |lease| lease.entries.clone())
                }
            };
            self.with_lease(stripe, index, |own| own.entries = entries);
            shard.holders |= 1 << stripe;
        }
        true
    }
}
