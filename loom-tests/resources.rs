//! A `ResourcePool`'s things are loom cells, so two loans of one thing that are not ordered are a race.

use std::rc::Rc;

use permit_pool::ResourcePool;

use crate::support::{Task, block_on, model, spawn};

/// The second permit was never released, so only the cell orders the two uses of the first thing.
#[test]
fn a_thing_is_taken_under_another_permit_than_it_came_back_with() {
    model(3, || {
        let pool = Rc::new(ResourcePool::new([0, 0]));
        let other = spawn(&pool, |pool| *pool.try_acquire().unwrap() += 1);
        *pool.try_acquire().unwrap() += 1;
        other.join().unwrap();
        let both = [(); 2].map(|()| pool.try_acquire().unwrap());
        assert_eq!(*both[0] + *both[1], 2);
    });
}

#[test]
fn the_free_thing_moves_behind_one_who_is_looking() {
    model(3, || {
        let pool = Rc::new(ResourcePool::new([0, 0]));
        let first = pool.try_acquire().unwrap();
        let other = spawn(&pool, |pool| *block_on(pool.acquire()) += 1);
        drop(first);
        for _ in 0..2 {
            *block_on(pool.acquire()) += 1;
        }
        other.join().unwrap();
        let both = [(); 2].map(|()| pool.try_acquire().unwrap());
        assert_eq!(*both[0] + *both[1], 3);
    });
}

#[test]
fn two_things_are_added_for_one_place_and_a_waiter() {
    model(3, || {
        let pool = Rc::new(ResourcePool::<u8, 1>::empty());
        let adders = [1, 2].map(|thing| spawn(&pool, move |pool| pool.add(thing)));
        let lent = *block_on(pool.acquire());
        let refused = adders.map(|adder| adder.join().unwrap().err().unwrap_or(0));
        assert_eq!((lent + refused[0] + refused[1], pool.available()), (3, 1));
    });
}

#[test]
fn a_waiter_is_dropped_as_the_thing_comes_back() {
    model(3, || {
        let pool: &'static _ = Box::leak(Box::new(ResourcePool::new([0])));
        let mut held = pool.try_acquire().unwrap();
        let [dropped, next] = [(); 2].map(|()| Task::waiting(pool.acquire()));
        let holder = loom::thread::spawn(move || *held += 1);
        drop(dropped);
        assert_eq!(*next.wait(), 1);
        holder.join().unwrap();
    });
}
