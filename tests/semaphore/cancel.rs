use std::{mem, sync::Arc};

use permit_pool::Semaphore;

use crate::support::*;

#[test]
fn dropping_a_large_waiter_lets_those_behind_it_pass() {
    let semaphore = Semaphore::new(5);
    let _held = semaphore.try_acquire_many(3).unwrap();
    let large = Task::waiting(semaphore.acquire_many(4));
    let mut small = [(); 2].map(|()| Task::waiting(semaphore.acquire()));
    drop(large);
    let _permits = small.each_mut().map(|task| task.finish().unwrap());
    assert_eq!(semaphore.available_permits(), 0);
}

#[test]
fn a_drop_in_any_state_leaves_no_permit_place_or_waker_behind() {
    // What happens after the first poll, and how many permits exist in the end.
    type Then = fn(&Semaphore);
    let states: [(&str, Option<Then>, usize); 7] = [
        ("unpolled", None, 0),
        ("queued", Some(|_| ()), 0),
        ("partly covered", Some(|s| s.add_permits(2)), 2),
        ("granted", Some(|s| s.add_permits(3)), 3),
        ("closed", Some(|s| s.close()), 0),
        (
            "partly covered, then closed",
            Some(|s| {
                s.add_permits(2);
                s.close();
            }),
            2,
        ),
        (
            "granted, then closed",
            Some(|s| {
                s.add_permits(4);
                s.close();
            }),
            4,
        ),
    ];
    for (state, then, permits) in states {
        let semaphore = Arc::new(Semaphore::new(0));
        let mut task = Task::new(semaphore.clone().acquire_many_owned(3));
        if let Some(then) = then {
            task.assert_waiting();
            then(&semaphore);
        }
        drop(task.future);
        assert_eq!(task.wakes.clones(), 0, "{state}");
        assert_eq!(semaphore.available_permits(), permits, "{state}");
        assert_eq!(Arc::strong_count(&semaphore), 1, "{state}");
    }
}

#[test]
fn a_grant_that_is_dropped_goes_to_the_next_waiter() {
    let semaphore = Semaphore::new(0);
    let [first, mut second] = [(); 2].map(|()| Task::waiting(semaphore.acquire()));
    semaphore.add_permits(1);
    drop(first);
    assert!(second.finish().is_ok());
}

#[test]
fn close_gives_refused_demand_back_at_once() {
    let semaphore = Semaphore::new(2);
    let mut waiter = Task::waiting(semaphore.acquire_many(3));
    semaphore.close();
    assert_eq!(semaphore.available_permits(), 2);
    assert!(waiter.finish().is_err());
}

#[test]
fn the_last_owner_of_a_semaphore_may_be_a_waiter() {
    let waiter = Task::waiting(Arc::new(Semaphore::new(0)).acquire_owned());
    drop(waiter.future);
    assert_eq!(waiter.wakes.clones(), 0);
}

#[test]
fn a_forgotten_waiter_leaks_its_permit_and_nothing_else() {
    let semaphore = Semaphore::new(0);
    let mut forgotten = mem::ManuallyDrop::new(Task::waiting(semaphore.acquire()));
    let mut next = Task::waiting(semaphore.acquire());
    semaphore.add_permits(2);
    drop(next.finish().unwrap());
    assert_eq!(semaphore.available_permits(), 1);
    // Keeps the leak checkers quiet.
    assert!(forgotten.finish().is_ok());
    drop(mem::ManuallyDrop::into_inner(forgotten));
}
