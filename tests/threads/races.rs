use std::{
    cell::UnsafeCell,
    future::pending,
    sync::{Arc, Mutex},
};

use permit_pool::{KeyedRateLimiter, Pool, Quota, RateLimiter, Semaphore, clock::ManualClock};

use crate::{support::*, together};

#[test]
fn one_permit_guards_plain_memory() {
    struct Plain(UnsafeCell<usize>);
    // SAFETY: it is used only under the permit, which is what the test is about.
    unsafe impl Sync for Plain {}
    let (semaphore, count) = (Semaphore::new(1), &Plain(0.into()));
    together(4, |_| {
        for _ in 0..many(20_000) {
            let (_permit, count) = (semaphore.blocking_acquire().unwrap(), count);
            // SAFETY: the permit is held.
            unsafe { *count.0.get() += 1 };
        }
    });
    // SAFETY: the threads have ended.
    assert_eq!(unsafe { *count.0.get() }, 4 * many(20_000));
}

#[test]
fn a_waiter_is_freed_while_another_thread_grants_it() {
    for _ in 0..many(2000) {
        let semaphore = Arc::new(Semaphore::new(1));
        let permit = Mutex::new(semaphore.try_acquire().ok());
        together(2, |thread| match thread {
            0 => drop(permit.lock().unwrap().take()),
            _ => drop(Task::new(semaphore.clone().acquire_owned()).poll()),
        });
        assert_eq!(semaphore.available_permits(), 1);
    }
}

#[test]
fn an_acquire_that_races_close_never_stays_pending() {
    for _ in 0..many(2000) {
        let semaphore = Semaphore::new(0);
        together(2, |thread| match thread {
            0 => semaphore.close(),
            _ => assert!(semaphore.blocking_acquire().is_err()),
        });
    }
}

#[test]
fn racing_setters_never_exceed_the_larger_limit() {
    let pool = Pool::new(3);
    let queued: Vec<_> = (0..20)
        .map(|_| Task::waiting(pool.spawn_limited(pending::<()>())))
        .collect();
    together(4, |thread| {
        (0..many(20_000)).for_each(|_| pool.set_limit([3, 10, 6, 10][thread]))
    });
    assert_eq!(3 + queued.iter().filter(|job| job.is_woken()).count(), 10);
    drop(queued);
    let slots: Vec<_> = std::iter::from_fn(|| pool.try_reserve().ok()).collect();
    assert_eq!(slots.len(), pool.limit());
}

#[test]
fn the_queue_bound_is_exact() {
    for _ in 0..many(200) {
        let pool = Pool::builder(2).max_queued(3).build();
        let arrive = |_| {
            let mut job = Task::new(pool.spawn_limited(pending::<()>()));
            job.poll().is_pending().then_some(job)
        };
        let jobs = together(9, arrive);
        assert_eq!(jobs.iter().flatten().count(), 5);
    }
}

#[test]
fn racing_checks_and_new_quotas_hand_out_exactly_the_burst() {
    let quota = |tokens| Quota::per_second(tokens).burst(many(20_000) as u32);
    let plain = RateLimiter::new(quota(1), ManualClock::new());
    let keyed = KeyedRateLimiter::<usize, _>::new(quota(1), ManualClock::new()).overall(quota(1));
    let passed = together(4, |thread| {
        let check = |n: usize| {
            if n % 16 == thread {
                plain.set_quota(quota(1 + n as u32));
            }
            [plain.try_acquire(1), keyed.try_acquire(&(n % 100), 1)]
                .into_iter()
                .flatten()
                .count()
        };
        (0..many(20_000)).map(check).sum::<usize>()
    });
    assert_eq!(passed.iter().sum::<usize>(), 2 * many(20_000));
}
