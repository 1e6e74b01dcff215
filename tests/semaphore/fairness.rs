use permit_pool::{Priority::*, Semaphore, TryAcquireError};

use crate::support::*;

#[test]
fn releases_wake_exactly_the_waiters_that_they_cover() {
    let semaphore = Semaphore::new(3);
    let held = [(); 3].map(|()| semaphore.try_acquire().unwrap());
    let waiters = [(); 5].map(|()| Task::waiting(semaphore.acquire()));
    drop(held);
    assert_eq!(
        waiters.each_ref().map(Task::is_woken),
        [true, true, true, false, false]
    );
}

#[test]
fn a_reduction_is_paid_before_anyone_passes() {
    let semaphore = Semaphore::new(8);
    let mut held = semaphore.try_acquire_many(8).unwrap();
    let mut waiter = Task::waiting(semaphore.acquire());
    semaphore.reduce_permits(5);
    for _ in 0..5 {
        drop(held.split(1));
        assert!(!waiter.is_woken());
    }
    drop(held.split(1));
    assert!(waiter.finish().is_ok());
}

#[test]
fn a_small_request_waits_behind_a_large_one() {
    let semaphore = Semaphore::new(1000);
    let _first = now(semaphore.acquire_many(600)).unwrap();
    let second = now(semaphore.acquire_many(300)).unwrap();
    let mut large = Task::waiting(semaphore.acquire_many(200));
    let mut small = Task::waiting(semaphore.acquire_many(50));
    assert_eq!(
        semaphore.try_acquire().unwrap_err(),
        TryAcquireError::NoPermits
    );
    assert_eq!(semaphore.forget_permits(1), 0);
    std::thread::scope(|scope| _ = scope.spawn(|| drop(second)));
    let _both = (large.finish().unwrap(), small.finish().unwrap());
    assert_eq!(semaphore.available_permits(), 150);
}

#[test]
fn priorities_are_strict_and_each_is_in_order() {
    let semaphore = Semaphore::new(1);
    let mut held = semaphore.try_acquire().unwrap();
    let mut waiters =
        [Low, High, Normal, High].map(|p| Task::waiting(semaphore.acquire().priority(p)));
    for next in [1, 3, 2, 0] {
        drop(held);
        held = waiters[next].finish().unwrap();
    }
}

#[test]
fn an_urgent_request_uses_permits_that_a_lesser_one_is_gathering() {
    let semaphore = Semaphore::new(2);
    let mut low = Task::waiting(semaphore.acquire_many(3).priority(Low));
    let urgent = now(semaphore.acquire().priority(High)).unwrap();
    semaphore.add_permits(1);
    low.assert_waiting();
    drop(urgent);
    assert!(low.finish().is_ok());
}

#[test]
fn a_place_is_taken_at_the_first_poll() {
    let semaphore = Semaphore::new(1);
    let (_earlier, later) = (semaphore.acquire(), semaphore.acquire());
    assert!(now(later).is_ok());
}

#[test]
fn zero_permits_are_granted_past_a_queue() {
    let semaphore = Semaphore::new(0);
    let _waiter = Task::waiting(semaphore.acquire());
    assert_eq!(now(semaphore.acquire_many(0)).unwrap().num_permits(), 0);
    assert_eq!(semaphore.try_acquire_many(0).unwrap().num_permits(), 0);
}

/// On a 32-bit target their demand is several times a word.
#[test]
fn heavy_waiters_pass_in_order_whatever_their_demand_sums_to() {
    let heavy = u32::try_from(Semaphore::MAX_PERMITS).unwrap_or(u32::MAX);
    let semaphore = Semaphore::new(heavy as usize);
    let mut held = semaphore.try_acquire_many(heavy).unwrap();
    let needs = (0..60).map(|n| if n % 3 == 0 { 1 } else { heavy });
    let mut waiters: Vec<_> = needs
        .map(|need| Task::waiting(semaphore.acquire_many(need)))
        .collect();
    waiters.drain(30..33);
    while !waiters.is_empty() {
        drop(held);
        held = waiters.remove(0).finish().unwrap();
        assert!(waiters.iter().all(|waiter| !waiter.is_woken()));
        assert!(waiters.is_empty() || semaphore.try_acquire().is_err());
    }
    drop(held);
    assert_eq!(semaphore.available_permits(), heavy as usize);
}
