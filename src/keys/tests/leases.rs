//! A table whose one shard has lent its entries must behave as if it had not.

use super::*;

type Table<'a, K = u32> = HandleTable<K, Rc<u32>, OneShard<'a>>;

const STRIPES_USED: [usize; 3] = [0, 3, 15];

fn get(table: &Table<'_>, stripe: usize, key: u32) -> Result<Rc<u32>, AtCap> {
    table.get_or_insert(stripe, &key, || Rc::new(key), is_unheld)
}

fn holders<K>(table: &Table<'_, K>) -> u16 {
    table.shards[0].0.lock().holders
}

/// Looks up on each stripe until all of them hold a lease, and returns how many rounds that took.
fn lend<K>(table: &Table<'_, K>, look_up: impl Fn(usize)) -> usize {
    let is_lent = |_: &usize| {
        STRIPES_USED.into_iter().for_each(&look_up);
        holders(table) == 1 | 1 << 3 | 1 << 15
    };
    (1..1000).find(is_lent).expect("the shard never lent")
}

/// The table, and its one key, which is 1.
fn lent(max_keys: usize, hashes: &Hashes) -> (Table<'_>, Rc<u32>) {
    let table = Table::new(max_keys, OneShard(hashes));
    let held = get(&table, 0, 1).unwrap();
    lend(&table, |stripe| {
        assert!(Rc::ptr_eq(&get(&table, stripe, 1).unwrap(), &held));
    });
    (table, held)
}

#[test]
fn a_shard_lends_only_once_it_has_gone_long_without_a_new_key() {
    let hashes = Hashes::default();
    let table = Table::new(usize::MAX, OneShard(&hashes));
    for key in 0..4 {
        let _held = get(&table, 0, key).unwrap();
        let rounds = lend(&table, |stripe| drop(get(&table, stripe, key)));
        assert_eq!(rounds, 259_usize.div_ceil(3), "key {key}");
    }
}

#[test]
fn a_key_that_one_stripe_adds_is_the_same_key_on_every_other() {
    let hashes = Hashes::default();
    let (table, _held) = lent(2, &hashes);
    let new = get(&table, 3, 2).unwrap();
    assert_eq!(holders(&table), 0);
    lend(&table, |stripe| {
        assert!(Rc::ptr_eq(&get(&table, stripe, 2).unwrap(), &new));
    });
    assert_eq!(get(&table, 15, 3), Err(AtCap { max_keys: 2 }));
}

#[test]
fn every_other_call_sees_the_lent_entries() {
    let calls: [fn(&Table<'_>) -> bool; 4] = [
        |table| table.len() == 1,
        |table| table.get(&1).is_some(),
        |table| table.lock(&1).pin(&1).is_some(),
        |table| table.make_room(1, |_| true).removed == 1,
    ];
    for (index, call) in calls.into_iter().enumerate() {
        let hashes = Hashes::default();
        let (table, _held) = lent(1, &hashes);
        assert!(call(&table), "call {index}");
        assert_eq!(holders(&table), 0);
    }
}

#[test]
fn a_key_that_has_left_is_found_under_no_lease() {
    let hashes = Hashes::default();
    let (table, held) = lent(1, &hashes);
    let old = Rc::downgrade(&held);
    drop(held);
    let _other = get(&table, 0, 2).unwrap();
    assert_eq!(old.strong_count(), 0);
    for stripe in STRIPES_USED {
        assert_eq!(get(&table, stripe, 1), Err(AtCap { max_keys: 1 }));
    }
}

#[test]
fn lookups_under_a_lease_pay_for_sweeps() {
    let hashes = Hashes::default();
    let (table, _held) = lent(2, &hashes);
    let idle = get(&table, 0, 2).unwrap();
    lend(&table, |stripe| drop(get(&table, stripe, 1)));
    let idle = Rc::downgrade(&{ idle });
    (0..400).for_each(|_| drop(get(&table, 3, 1)));
    assert_eq!((idle.strong_count(), holders(&table)), (0, 1 << 3));
}

#[test]
fn a_comparison_that_panics_under_a_lease_loses_nothing() {
    /// Comparing it panics if the flag is set.
    #[derive(Clone, Eq)]
    struct Fragile(bool);

    impl Hash for Fragile {
        fn hash<H: Hasher>(&self, _: &mut H) {}
    }

    impl PartialEq for Fragile {
        fn eq(&self, other: &Self) -> bool {
            if self.0 || other.0 {
                panic::resume_unwind(Box::new(()));
            }
            true
        }
    }

    let hashes = Hashes::default();
    let table = Table::<Fragile>::new(1, OneShard(&hashes));
    let get = |stripe, key| table.get_or_insert(stripe, &key, || Rc::new(0), is_unheld);
    let held = get(0, Fragile(false)).unwrap();
    lend(&table, |stripe| drop(get(stripe, Fragile(false))));
    // Enough to outlast a lease, so some panic under the shard's lock.
    for _ in 0..200 {
        assert!(panic::catch_unwind(AssertUnwindSafe(|| get(3, Fragile(true)))).is_err());
    }
    for stripe in STRIPES_USED {
        assert!(Rc::ptr_eq(&get(stripe, Fragile(false)).unwrap(), &held));
    }
    assert_eq!((table.len(), Rc::strong_count(&held)), (1, 2));
}
