mod leases;

use core::{
    cell::Cell,
    hash::{BuildHasher, Hasher},
    panic::AssertUnwindSafe,
};
use std::{collections::BTreeMap, hash::DefaultHasher, panic, rc::Rc};

use super::*;

/// The same in every run. It counts its uses, and can panic at one.
#[derive(Default)]
struct Hashes {
    count: Cell<usize>,
    panic_at: Cell<Option<usize>>,
}

impl BuildHasher for &Hashes {
    type Hasher = DefaultHasher;

    fn build_hasher(&self) -> DefaultHasher {
        self.count.set(self.count.get() + 1);
        if self.panic_at.get() == Some(self.count.get()) {
            panic::resume_unwind(Box::new(()));
        }
        DefaultHasher::new()
    }
}

/// Sends every key to one shard, so that few keys fill many segments.
struct OneShard<'a>(&'a Hashes);
struct OneShardHasher(DefaultHasher);

impl BuildHasher for OneShard<'_> {
    type Hasher = OneShardHasher;

    fn build_hasher(&self) -> OneShardHasher {
        OneShardHasher(self.0.build_hasher())
    }
}

impl Hasher for OneShardHasher {
    fn write(&mut self, bytes: &[u8]) {
        self.0.write(bytes);
    }

    fn finish(&self) -> u64 {
        self.0.finish() & !(15 << 21)
    }
}

fn is_unheld(value: &mut Rc<u32>) -> bool {
    Rc::strong_count(value) == 1
}

#[test]
fn a_held_key_stays_and_an_idle_one_makes_room() {
    let hashes = Hashes::default();
    let table = HandleTable::<u32, _, _>::new(2, &hashes);
    let get = |key| table.get_or_insert(0, &key, || Rc::new(key), is_unheld);
    let (first, second) = (get(1).unwrap(), get(2).unwrap());
    assert_eq!(get(3), Err(AtCap { max_keys: 2 }));
    assert!(Rc::ptr_eq(&get(1).unwrap(), &first));
    drop(second);
    let third = table.get_or_insert_owned(0, 3, || Rc::new(3), is_unheld);
    assert_eq!(
        [1, 2, 3].map(|key| table.get(&key)),
        [Some(first), None, Some(third.unwrap())]
    );
}

#[test]
fn a_pinned_key_never_leaves_and_is_outside_the_cap() {
    let hashes = Hashes::default();
    let table = HandleTable::<u32, _, _>::new(1, &hashes);
    let get = |key| table.get_or_insert(0, &key, || Rc::new(key), is_unheld);
    (100..400).for_each(|key| _ = table.lock(&key).insert_pinned(key, Rc::new(key)));
    get(1).unwrap();
    assert_eq!(table.lock(&1).pin(&1), Some(&mut Rc::new(1)));
    assert_eq!(table.lock(&2).pin(&2), None);
    (2..50).for_each(|key| drop(get(key).unwrap()));
    assert_eq!((table.len(), table.get(&1)), (302, Some(Rc::new(1))));

    let held = table.lock(&1).unpin(&1).cloned();
    assert_eq!(table.lock(&1).unpin(&1), None);
    assert_eq!(get(50), Err(AtCap { max_keys: 1 }));
    drop(held);
    assert_eq!((get(50), table.get(&1)), (Ok(Rc::new(50)), None));
}

#[test]
#[cfg_attr(miri, ignore = "too slow")]
fn no_call_moves_or_looks_at_many_keys_as_a_crowd_comes_and_goes() {
    const CROWD: u32 = 100_000;
    let (hashes, looks) = (Hashes::default(), Cell::new(0));
    let table = HandleTable::<u32, _, _>::new(usize::MAX, OneShard(&hashes));
    let get = |key, is_idle: bool| {
        let may_leave = |_: &mut Rc<()>| {
            looks.set(looks.get() + 1);
            is_idle
        };
        table
            .get_or_insert(0, &key, Rc::default, may_leave)
            .unwrap();
        let work = (hashes.count.take(), looks.take());
        assert!(work.0 <= 12_000 && work.1 <= 1024, "{work:?}");
    };
    (0..CROWD).for_each(|key| get(key, false));
    assert_eq!(table.len(), CROWD as usize);
    (CROWD..CROWD + CROWD / 10).for_each(|key| get(key, true));
    assert!(table.len() <= 64, "{}", table.len());
}

#[test]
fn a_refusal_looks_at_few_keys_and_enough_refusals_look_at_all() {
    // A sweep that ends within a shard leaves the rest of it for a whole round. The bound on refusals
    // allows for that only if a shard has about a sweep's worth of keys, or more.
    let keys = if cfg!(miri) { 1000 } else { 20_000 };
    let (hashes, looks) = (Hashes::default(), Cell::new(0));
    let table = HandleTable::<usize, _, _>::new(keys, &hashes);
    (0..keys).for_each(|key| _ = table.get_or_insert(0, &key, || Rc::new(key), |_| false));
    let is_refused = || {
        let may_leave = |key: &mut Rc<usize>| {
            looks.set(looks.get() + 1);
            **key == 77
        };
        table
            .get_or_insert(0, &keys, || Rc::new(keys), may_leave)
            .is_err()
    };
    let refusals = (0..keys / 32).take_while(|_| is_refused()).count();
    assert_eq!(
        (table.get(&77), table.get(&keys)),
        (None, Some(Rc::new(keys)))
    );
    assert!(
        looks.get() <= 70 * (refusals + 2),
        "{looks:?} in {refusals}"
    );
}

#[test]
#[cfg_attr(miri, ignore = "too slow")]
fn no_key_is_lost_to_growth_shrinking_or_a_hasher_that_panics() {
    let (mut random, hashes) = (fastrand::Rng::with_seed(7), Hashes::default());
    let table = HandleTable::<u32, _, _>::new(usize::MAX, OneShard(&hashes));
    let (mut held, mut panics) = (BTreeMap::new(), 0);
    for step in 0..120_000 {
        let (key, is_growing) = (random.u32(..8000), step / 20_000 % 2 == 0);
        // Only a call that moves entries hashes more than once.
        let fuse = random.usize(2..4000);
        hashes.panic_at.set(Some(hashes.count.get() + fuse));
        let call = AssertUnwindSafe(|| match random.u8(..10) {
            0 if is_growing => _ = table.lock(&key).pin(&key),
            0..3 => _ = table.lock(&key).unpin(&key),
            _ => {
                let value = table
                    .get_or_insert(0, &key, || Rc::new(key), is_unheld)
                    .unwrap();
                let before = if is_growing {
                    held.insert(key, value.clone())
                } else {
                    held.remove(&key)
                };
                assert!(before.is_none_or(|before| Rc::ptr_eq(&before, &value)));
            }
        });
        if let Err(payload) = panic::catch_unwind(call) {
            assert!(payload.is::<()>(), "step {step}");
            panics += 1;
        }
    }
    hashes.panic_at.set(None);
    assert!(panics >= 5, "{panics}");
    assert!(held.keys().all(|key| table.get(key).is_some()));
    (0..8000).for_each(|key| _ = table.lock(&key).unpin(&key));
    table.make_room(8000, is_unheld);
    assert_eq!([table.len(), table.counted.load(Relaxed)], [held.len(); 2]);
}
