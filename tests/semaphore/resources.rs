//! `ResourcePool`: which thing is lent, and to whom.

use std::{cell::RefCell, rc::Rc};

use futures_util::future::join_all;
use permit_pool::{Priority, ResourcePool};

use crate::support::*;

#[test]
fn twelve_tasks_share_two_channels_in_order() {
    let (sim, channels) = (Sim::default(), ResourcePool::new([Vec::new(), Vec::new()]));
    let starts = sim.run(join_all((0..12).map(async |task| {
        let mut channel = channels.acquire().await;
        channel.push(task);
        sim.work(if task == 0 { 35 } else { 10 }).await
    })));
    assert_eq!(starts, [0, 0, 10, 20, 30, 35, 40, 45, 50, 55, 60, 65]);
    let both = [(); 2].map(|()| channels.try_acquire().unwrap());
    assert_eq!(*both[0], [0, 5, 7, 9, 11]);
    assert_eq!(*both[1], [1, 2, 3, 4, 6, 8, 10]);
}

#[test]
fn the_urgent_go_first_and_one_that_is_dropped_passes_its_thing_on() {
    let pool = ResourcePool::new(['a']);
    let held = pool.try_acquire().unwrap();
    let [mut low, mut normal, high] = [Priority::Low, Priority::Normal, Priority::High]
        .map(|priority| Task::waiting(pool.acquire().priority(priority)));
    drop(held);
    assert!(high.is_woken() && !normal.is_woken() && pool.try_acquire().is_none());
    drop(high);
    let held = normal.finish();
    low.assert_waiting();
    drop(held);
    assert_eq!(*low.finish(), 'a');
    assert_eq!(pool.available(), 1);
}

#[test]
fn waiters_get_things_as_they_are_added() {
    static POOL: ResourcePool<u8, 2> = ResourcePool::empty();
    let [mut first, mut second] = [(); 2].map(|()| Task::waiting(POOL.acquire()));
    assert_eq!(POOL.add(7), Ok(()));
    let seven = first.finish();
    second.assert_waiting();
    assert_eq!([POOL.add(8), POOL.add(9)], [Ok(()), Err(9)]);
    assert_eq!((*seven, *second.finish()), (7, 8));
    assert_eq!(POOL.available(), 1);
}

#[test]
fn a_thing_comes_back_after_a_panic_and_is_dropped_once_with_the_pool() {
    let thing = Rc::new(RefCell::new(0));
    let pool = ResourcePool::new([thing.clone(), thing.clone()]);
    let message = panic_message(|| {
        let held = pool.try_acquire().unwrap();
        *held.borrow_mut() += 1;
        panic!("jammed");
    });
    assert_eq!((&*message, pool.available()), ("jammed", 2));
    assert_eq!(Rc::strong_count(&thing), 3);
    drop(pool);
    assert_eq!(Rc::into_inner(thing), Some(RefCell::new(1)));
}
