use std::{rc::Rc, sync::Arc, task::Poll};

use loom::thread;
use permit_pool::{AcquireOwned, Priority, Semaphore, TryAcquireError};

use crate::support::*;

fn queued(semaphore: &Arc<Semaphore>, permits: u32) -> Task<AcquireOwned> {
    Task::waiting(semaphore.clone().acquire_many_owned(permits))
}

/// Each thread takes its permits, of two, and uses the data. All needs must exclude each other.
fn take_turns(needs: &[u32]) {
    let shared = Rc::new((Semaphore::new(2), Data::new()));
    let turn = |need| {
        move |(semaphore, data): &(Semaphore, Data)| {
            let _permit = block_on(semaphore.acquire_many(need)).unwrap();
            data.touch();
        }
    };
    let others: Vec<_> = needs[1..]
        .iter()
        .map(|&need| spawn(&shared, turn(need)))
        .collect();
    turn(needs[0])(&shared);
    others.into_iter().for_each(|other| other.join().unwrap());
    assert_eq!(
        (shared.0.available_permits(), shared.1.touch()),
        (2, needs.len())
    );
}

#[test]
fn two_threads_exclude_each_other() {
    model(5, || take_turns(&[2, 2]));
}

#[test]
fn three_weighted_threads_exclude_each_other() {
    model(3, || take_turns(&[2, 1, 2]));
}

#[test]
fn try_acquire_sees_what_came_before_add_permits() {
    model(3, || {
        let shared = Rc::new((Semaphore::new(0), Data::new()));
        let adder = spawn(&shared, |(semaphore, data)| {
            data.touch();
            semaphore.add_permits(1);
        });
        if shared.0.try_acquire().is_ok() {
            assert_eq!(shared.1.touch(), 1);
        }
        adder.join().unwrap();
    });
}

#[test]
fn a_poll_without_a_wake_up_against_the_grant() {
    model(3, || {
        let (semaphore, data) = (Arc::new(Semaphore::new(0)), Rc::new(Data::new()));
        let waiter = queued(&semaphore, 1);
        let adder = spawn(&data, move |data| {
            data.touch();
            semaphore.add_permits(1);
        });
        let _permit = waiter.finish().unwrap();
        assert_eq!(data.touch(), 1);
        adder.join().unwrap();
    });
}

#[test]
fn enqueue_and_free_against_release() {
    model(5, || {
        let semaphore = Arc::new(Semaphore::new(1));
        let permit = semaphore.clone().try_acquire_owned().unwrap();
        let releaser = thread::spawn(|| drop(permit));
        drop(Task::new(semaphore.acquire()).poll());
        releaser.join().unwrap();
        assert_eq!(semaphore.available_permits(), 1);
    });
}

#[test]
fn cancel_against_release_and_enqueue() {
    model(3, || {
        let semaphore = Arc::new(Semaphore::new(1));
        let permit = semaphore.clone().try_acquire_owned().unwrap();
        let waiter = queued(&semaphore, 1);
        let threads = [
            thread::spawn(|| drop(permit)),
            thread::spawn(|| drop(waiter)),
        ];
        drop(block_on(semaphore.acquire()).unwrap());
        threads
            .into_iter()
            .for_each(|thread| thread.join().unwrap());
        assert_eq!(semaphore.available_permits(), 1);
    });
}

/// Each newcomer's demand can hide the permit from the pass, and from the other newcomer.
#[test]
fn two_enqueues_against_the_only_release() {
    model(3, || {
        let semaphore = Arc::new(Semaphore::new(0));
        let arrive = |semaphore: Arc<Semaphore>| {
            let mut waiter = Task::new(semaphore.acquire_owned());
            (waiter.poll(), waiter)
        };
        let threads =
            [semaphore.clone(), semaphore.clone()].map(|it| thread::spawn(move || arrive(it)));
        semaphore.add_permits(1);
        let waiters = threads.map(|thread| thread.join().unwrap());
        let granted = waiters
            .iter()
            .filter(|(first, waiter)| first.is_ready() || waiter.is_woken());
        assert_eq!(granted.count(), 1);
    });
}

#[test]
fn cancel_against_cancel() {
    model(3, || {
        let semaphore = Arc::new(Semaphore::new(1));
        let [first, second, small] = [2, 2, 1].map(|need| queued(&semaphore, need));
        let threads = [first, second].map(|waiter| thread::spawn(|| drop(waiter)));
        drop(small.wait().unwrap());
        threads
            .into_iter()
            .for_each(|thread| thread.join().unwrap());
        assert_eq!(semaphore.available_permits(), 1);
    });
}

/// The quitter's demand hides the permit from the newcomer and its pass.
#[test]
fn a_cancel_without_a_round_against_an_enqueue() {
    model(4, || {
        let semaphore = Arc::new(Semaphore::new(1));
        let too_large = queued(&semaphore, 2);
        let canceller = thread::spawn(|| drop(too_large));
        drop(block_on(semaphore.acquire()).unwrap());
        canceller.join().unwrap();
        assert_eq!(semaphore.available_permits(), 1);
    });
}

#[test]
fn the_newest_waiter_leaves_against_the_oldest() {
    model(3, || {
        let semaphore = Arc::new(Semaphore::new(1));
        let [oldest, small, newest] = [2, 1, 2].map(|need| queued(&semaphore, need));
        let canceller = thread::spawn(|| drop(newest));
        drop(oldest);
        canceller.join().unwrap();
        drop(small.wait().unwrap());
        assert_eq!(semaphore.available_permits(), 1);
    });
}

/// A node stays parked only if no permit is free and no other is parked, so `listed` has an even
/// length. Between leaving the inbox and being withdrawn, its demand hides the permit that `race`
/// adds. `race` returns the waiter who is owed that permit.
fn take_a_parked_node_back(
    listed: &[u32],
    race: fn(&Arc<Semaphore>, &mut Vec<Task<AcquireOwned>>) -> Task<AcquireOwned>,
) {
    let semaphore = Arc::new(Semaphore::new(0));
    let mut listed = Vec::from_iter(listed.iter().map(|&need| queued(&semaphore, need)));
    let parked = queued(&semaphore, 2);
    let canceller = thread::spawn(|| drop(parked));
    let owed = race(&semaphore, &mut listed);
    canceller.join().unwrap();
    let permit = owed.wait().unwrap();
    drop((listed, permit));
    assert_eq!(semaphore.available_permits(), 1);
}

#[test]
fn taking_a_parked_node_back_against_a_pass() {
    model(4, || {
        take_a_parked_node_back(&[1, 1], |semaphore, listed| {
            semaphore.add_permits(1);
            listed.remove(0)
        })
    });
}

#[test]
fn taking_a_parked_node_back_against_another_being_parked() {
    model(4, || {
        let semaphore = Arc::new(Semaphore::new(0));
        let parked = queued(&semaphore, 2);
        let canceller = thread::spawn(|| drop(parked));
        semaphore.add_permits(1);
        drop(block_on(semaphore.acquire()).unwrap());
        canceller.join().unwrap();
        assert_eq!(semaphore.available_permits(), 1);
    });
}

#[test]
fn taking_a_parked_node_back_against_another_being_listed() {
    model(4, || {
        take_a_parked_node_back(&[], |semaphore, _| {
            let newcomer = queued(semaphore, 1);
            semaphore.add_permits(1);
            newcomer
        })
    });
}

#[test]
fn taking_a_parked_node_back_against_the_cancel_of_a_listed_one() {
    model(4, || {
        take_a_parked_node_back(&[2, 1], |semaphore, listed| {
            semaphore.add_permits(1);
            drop(listed.remove(0));
            listed.remove(0)
        })
    });
}

/// Under loom, a drop that finds the lists owned leaves its request at once.
#[test]
fn a_cancel_request_against_the_owner_giving_up() {
    model(5, || {
        let semaphore = Arc::new(Semaphore::new(0));
        let [too_large, small] = [2, 1].map(|need| queued(&semaphore, need));
        let adder = semaphore.clone();
        let adder = thread::spawn(move || adder.add_permits(1));
        drop(too_large);
        adder.join().unwrap();
        drop(small.wait().unwrap());
        assert_eq!(semaphore.available_permits(), 1);
    });
}

#[test]
fn waker_swap_against_grant() {
    model(5, || {
        let semaphore = Arc::new(Semaphore::new(0));
        let mut waiter = queued(&semaphore, 1);
        let adder = thread::spawn(move || semaphore.add_permits(1));
        waiter.change_waker();
        let early = waiter.poll();
        adder.join().unwrap();
        assert!(early.is_ready() || waiter.wait().is_ok());
    });
}

#[test]
fn reduce_and_enqueue_against_cancel() {
    model(5, || {
        let semaphore = Arc::new(Semaphore::new(1));
        let too_large = queued(&semaphore, 2);
        let canceller = thread::spawn(|| drop(too_large));
        semaphore.reduce_permits(1);
        let later = queued(&semaphore, 1);
        canceller.join().unwrap();
        assert!(!later.is_woken());
        semaphore.add_permits(1);
        assert!(later.wait().is_ok());
    });
}

#[test]
fn close_against_enqueue_and_a_later_release() {
    model(3, || {
        let shared = Rc::new((Semaphore::new(0), Data::new()));
        let closer = spawn(&shared, |(semaphore, data)| {
            data.touch();
            semaphore.close();
            semaphore.add_permits(2);
        });
        let trier = spawn(&shared, |(semaphore, _)| {
            assert!(semaphore.try_acquire().is_err())
        });
        assert!(block_on(shared.0.acquire()).is_err());
        assert_eq!(shared.1.touch(), 1);
        closer.join().unwrap();
        trier.join().unwrap();
        assert_eq!(
            (shared.0.available_permits(), shared.0.try_acquire().err()),
            (2, Some(TryAcquireError::Closed))
        );
    });
}

/// Under loom a pass holds two wakers.
#[test]
fn the_wake_batch_overflows_against_cancel_and_enqueue() {
    model(3, || {
        let semaphore = Arc::new(Semaphore::new(0));
        let [first, second, cancelled, last] = [1; 4].map(|need| queued(&semaphore, need));
        let adder = semaphore.clone();
        let threads = [
            thread::spawn(move || adder.add_permits(4)),
            thread::spawn(|| drop(cancelled)),
        ];
        let newcomer = block_on(semaphore.acquire()).unwrap();
        threads
            .into_iter()
            .for_each(|thread| thread.join().unwrap());
        drop((
            [first, second, last].map(|waiter| waiter.wait().unwrap()),
            newcomer,
        ));
        assert_eq!(semaphore.available_permits(), 4);
    });
}

#[test]
fn nobody_overtakes_a_queued_waiter_of_the_same_priority() {
    model(3, || {
        let semaphore = Arc::new(Semaphore::new(0));
        let first = queued(&semaphore, 1);
        let (adder, trier) = (semaphore.clone(), semaphore.clone());
        let threads = [
            thread::spawn(move || adder.add_permits(1)),
            thread::spawn(move || assert!(trier.try_acquire().is_err())),
        ];
        let later = Task::waiting(semaphore.acquire().priority(Priority::Normal));
        threads
            .into_iter()
            .for_each(|thread| thread.join().unwrap());
        assert!(first.is_woken() && !later.is_woken());
    });
}

/// A balance this low takes no more demand, as when heavy waiters pile up on a 32-bit target.
fn defer_demand(quitters: usize) {
    let shared = Rc::new((Semaphore::new(0), Data::new()));
    shared.0.reduce_permits(Semaphore::MAX_PERMITS);
    let adder = spawn(&shared, |(semaphore, data)| {
        semaphore.add_permits(Semaphore::MAX_PERMITS);
        data.touch();
        semaphore.add_permits(1);
    });
    let quit = |(semaphore, data): &(Semaphore, Data)| {
        if let Poll::Ready(_permit) = Task::new(semaphore.acquire()).poll() {
            data.touch();
        }
    };
    let quitters: Vec<_> = (0..quitters).map(|_| spawn(&shared, quit)).collect();
    let permit = block_on(shared.0.acquire()).unwrap();
    assert!(shared.1.touch() >= 1);
    drop(permit);
    adder.join().unwrap();
    quitters
        .into_iter()
        .for_each(|quitter| quitter.join().unwrap());
    let _permit = shared.0.try_acquire().unwrap();
    assert_eq!(shared.0.available_permits(), 0);
}

#[test]
fn deferred_demand_against_the_release_that_covers_it() {
    model(5, || defer_demand(0));
}

/// A bound of 3 takes more than eight minutes.
#[test]
fn deferred_demand_against_a_cancel_and_the_release_that_covers_it() {
    model(2, || defer_demand(1));
}
