use core::{cell::Cell, panic::AssertUnwindSafe};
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

/// Each key's value is the key, in an `Rc` that a test can hold.
type Numbers<'a> = KeyTable<u32, Rc<u32>, &'a Hashes>;

const LOOKS_AT_CAP: usize = 64;

impl Numbers<'_> {
    fn get(&self, key: u32) -> Option<Rc<u32>> {
        self.lock(&key).find(&key).cloned()
    }

    /// Uses the table as a limiter does: at the cap it sweeps, and tries once more.
    fn get_or_insert(
        &self,
        key: u32,
        may_leave: impl Fn(&mut Rc<u32>) -> bool + Copy,
    ) -> Result<Rc<u32>, AtCap> {
        let attempt = || {
            let mut guard = self.lock(&key);
            guard.count_use(may_leave);
            if let Some(value) = guard.find(&key) {
                return Ok(value.clone());
            }
            let value = guard.insert(|| key, || Some(Rc::new(key)))?;
            Ok(value.unwrap().clone())
        };
        attempt().or_else(|_: AtCap| {
            self.make_room(LOOKS_AT_CAP, may_leave);
            attempt()
        })
    }
}

fn is_unheld(value: &mut Rc<u32>) -> bool {
    Rc::strong_count(value) == 1
}

#[test]
fn a_held_key_stays_and_an_idle_one_makes_room() {
    let hashes = Hashes::default();
    let table = Numbers::new(2, &hashes);
    let get = |key| table.get_or_insert(key, is_unheld);
    let (first, second) = (get(1).unwrap(), get(2).unwrap());
    assert_eq!(get(3), Err(AtCap { max_keys: 2 }));
    assert!(Rc::ptr_eq(&get(1).unwrap(), &first));
    drop(second);
    let third = get(3).unwrap();
    assert_eq!(
        [1, 2, 3].map(|key| table.get(key)),
        [Some(first), None, Some(third)]
    );
}

#[test]
fn a_pinned_key_never_leaves_and_is_outside_the_cap() {
    let hashes = Hashes::default();
    let table = Numbers::new(1, &hashes);
    let get = |key| table.get_or_insert(key, is_unheld);
    (100..400).for_each(|key| table.lock(&key).insert_pinned(key, Rc::new(key)));
    get(1).unwrap();
    assert_eq!(table.lock(&1).pin(&1), Some(&mut Rc::new(1)));
    assert_eq!(table.lock(&2).pin(&2), None);
    (2..50).for_each(|key| drop(get(key).unwrap()));
    assert_eq!((table.len(), table.get(1)), (302, Some(Rc::new(1))));

    let held = table.lock(&1).unpin(&1).cloned();
    assert_eq!(table.lock(&1).unpin(&1), None);
    assert_eq!(get(50), Err(AtCap { max_keys: 1 }));
    drop(held);
    assert_eq!((get(50), table.get(1)), (Ok(Rc::new(50)), None));
}

#[test]
#[cfg_attr(miri, ignore = "too slow")]
fn a_call_looks_at_few_keys_and_moves_one_shard_at_most_as_a_crowd_comes_and_goes() {
    const CROWD: u32 = 100_000;
    let (hashes, looks, all_hashes) = (Hashes::default(), Cell::new(0), Cell::new(0));
    let table = Numbers::new(usize::MAX, &hashes);
    let get = |key, is_idle: bool| {
        let may_leave = |_: &mut Rc<u32>| {
            looks.set(looks.get() + 1);
            is_idle
        };
        table.get_or_insert(key, may_leave).unwrap();
        let work = (hashes.count.take(), looks.take());
        assert!(
            work.0 <= CROWD as usize / KEY_SHARDS && work.1 <= 1024,
            "{work:?}"
        );
        all_hashes.set(all_hashes.get() + work.0);
    };
    (0..CROWD).for_each(|key| get(key, false));
    assert_eq!(table.len(), CROWD as usize);
    (CROWD..CROWD + CROWD / 10).for_each(|key| get(key, true));
    assert!(table.len() <= 8 * KEY_SHARDS, "{}", table.len());
    assert!(all_hashes.get() <= 3 * CROWD as usize, "{all_hashes:?}");
}

#[test]
fn a_refusal_looks_at_few_keys_and_enough_refusals_look_at_all() {
    // Shards that are smaller than a sweep, about as large, and larger.
    let sizes = [200, 1000, 20_000];
    for &keys in &sizes[..if cfg!(miri) { 1 } else { 3 }] {
        refuse_until_the_one_idle_key_is_found(keys);
    }
}

fn refuse_until_the_one_idle_key_is_found(keys: u32) {
    let (hashes, looks) = (Hashes::default(), Cell::new(0));
    let table = Numbers::new(keys as usize, &hashes);
    (0..keys).for_each(|key| _ = table.get_or_insert(key, |_| false));
    let may_leave = |key: &mut Rc<u32>| {
        looks.set(looks.get() + 1);
        **key == 77
    };
    let is_refused = |_: &u32| table.get_or_insert(keys, may_leave).is_err();
    let refusals = (0..keys / 32).take_while(is_refused).count();
    assert_eq!(
        (table.get(77), table.get(keys)),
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
    let table = Numbers::new(usize::MAX, &hashes);
    let (mut held, mut panics) = (BTreeMap::new(), 0);
    for step in 0..120_000 {
        let (key, is_growing) = (random.u32(..8000), step / 20_000 % 2 == 0);
        // Only a call that moves entries hashes more than once.
        let fuse = random.usize(2..500);
        hashes.panic_at.set(Some(hashes.count.get() + fuse));
        let call = AssertUnwindSafe(|| match random.u8(..10) {
            0 if is_growing => _ = table.lock(&key).pin(&key),
            0..3 => _ = table.lock(&key).unpin(&key),
            _ => {
                let value = table.get_or_insert(key, is_unheld).unwrap();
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
    assert!(held.keys().all(|&key| table.get(key).is_some()));
    (0..8000).for_each(|key| _ = table.lock(&key).unpin(&key));
    table.make_room(8000, is_unheld);
    assert_eq!([table.len(), table.counted.load(Relaxed)], [held.len(); 2]);
}
