//! What allocates, counted on the test's own thread.

#![cfg(not(loom))]

mod support;

use std::{
    future::pending,
    pin::{Pin, pin},
    task::Waker,
};

use allocation_counter::measure;
use futures_util::{FutureExt, StreamExt};
use permit_pool::{KeyedRateLimiter, Pool, Priority, Quota, Semaphore, clock::ManualClock};
use smol::future::yield_now;
use support::*;

fn spin<F: IntoFuture>(future: F) -> F::Output {
    let mut future = pin!(future.into_future());
    loop {
        if let Some(output) = future.as_mut().now_or_never() {
            return output;
        }
    }
}

/// Quadratic work on a million waiters would take hours, and recursion would overflow the stack.
#[test]
fn a_million_waiters_queue_and_leave_in_any_way_without_allocating() {
    for count in [many(100_000), many(1_000_000)] {
        for way in [
            "drain",
            "close",
            "oldest first",
            "newest first",
            "at random",
        ] {
            let semaphore = Semaphore::new(0);
            let mut waiters: Vec<_> = (0..count)
                .map(|_| Box::pin(Some(semaphore.acquire())))
                .collect();
            let poll = |waiter: &mut Pin<Box<Option<_>>>| {
                poll_with(waiter.as_mut().as_pin_mut().unwrap(), Waker::noop())
            };
            let usage = measure(|| {
                assert!(waiters.iter_mut().all(|waiter| poll(waiter).is_pending()));
                match way {
                    "drain" => semaphore.add_permits(count),
                    "close" => semaphore.close(),
                    "newest first" => waiters.reverse(),
                    "at random" => fastrand::Rng::with_seed(7).shuffle(&mut waiters),
                    _ => {}
                }
                if let "drain" | "close" = way {
                    assert!(waiters.iter_mut().all(|waiter| poll(waiter).is_ready()));
                }
                waiters.iter_mut().for_each(|waiter| waiter.set(None));
            });
            assert_eq!(usage.count_total, 0, "{way}");
            assert_eq!(
                semaphore.available_permits(),
                if way == "drain" { count } else { 0 }
            );
        }
    }
}

#[test]
fn a_pool_and_all_its_steering_allocate_nothing() {
    let usage = measure(|| {
        let pool = Pool::builder(2).max_queued(2).shares(4, 2, 1).build();
        let slot = pool.job().weight(2).try_reserve().unwrap();
        let mut first = pin!(
            pool.job()
                .priority(Priority::High)
                .cancel_on(pending::<()>())
                .spawn_limited(async { 1 })
        );
        let mut second = pin!(pool.spawn_limited(async { 2 }));
        assert_eq!(
            (
                first.as_mut().now_or_never(),
                second.as_mut().now_or_never()
            ),
            (None, None)
        );
        pool.pause();
        pool.set_limit(1);
        drop(slot);
        pool.resume();
        pool.clear();
        assert!(spin(first).is_ok() && spin(second).is_err());
        assert_eq!(
            spin(pool.map(0..100, |_| yield_now()).inline::<4>().count()),
            100
        );
        pool.close();
        assert_eq!(pool.stats().completed, 102);
    });
    assert_eq!(usage.count_total, 0);
}

#[test]
#[cfg_attr(miri, ignore = "too slow")]
fn a_stream_of_more_inputs_allocates_no_more() {
    let pool = Pool::new(64);
    let job = |_| yield_now();
    let forms: [&dyn Fn(usize); 3] = [
        &|inputs| assert_eq!(spin(pool.map(0..inputs, job).unordered().count()), inputs),
        &|inputs| assert_eq!(spin(pool.map(0..inputs, job).ordered().count()), inputs),
        &|inputs| spin(pool.map(0..inputs, job).for_each(|_| async {})),
    ];
    for form in forms {
        let (few, more) = (
            measure(|| form(5_000)),
            measure(|| form(many(100_000).max(6_000))),
        );
        assert_eq!(
            (more.count_total, more.bytes_max, more.bytes_current),
            (few.count_total, few.bytes_max, 0)
        );
    }
}

#[test]
fn a_huge_limit_and_window_cost_nothing() {
    let three_jobs = |limit| {
        let pool = Pool::new(limit);
        measure(|| drop(spin(pool.map(0..3, |_| yield_now()).window(limit)))).bytes_max
    };
    assert_eq!(three_jobs(Pool::MAX_LIMIT), three_jobs(4));
}

#[test]
fn waiting_for_tokens_and_passing_those_who_are_kept_allocate_nothing() {
    /// `ManualClock` allocates for its sleeps.
    struct Dial(std::cell::Cell<std::time::Duration>);
    impl permit_pool::clock::Clock for Dial {
        fn now(&self) -> std::time::Duration {
            self.0.get()
        }
    }
    impl permit_pool::clock::Timer for Dial {
        type Sleep = std::future::Pending<()>;
        fn sleep_until(&self, _: std::time::Duration) -> Self::Sleep {
            std::future::pending()
        }
    }
    let clock = Dial(Default::default());
    let limiter = permit_pool::RateLimiter::new(Quota::per_second(1).starting_empty(), &clock);
    let mut kept = [(); 50].map(|()| Box::pin(limiter.acquire(1)));
    let mut poll_all = || {
        for waiter in &mut kept {
            assert!(poll_with(waiter.as_mut(), std::task::Waker::noop()).is_pending());
        }
    };
    let memory = measure(|| {
        poll_all();
        while limiter.try_acquire(1).is_err() {
            clock.0.set(clock.0.get() + ms(100));
            assert!(clock.0.get() <= ms(1200));
        }
        poll_all();
    });
    assert_eq!(memory.count_total, 0);
}

#[test]
fn keys_that_pass_through_leave_memory_flat() {
    let peak_for = |keys: usize| {
        let clock = ManualClock::new();
        let limiter = KeyedRateLimiter::<usize, _>::new(Quota::per_second(1), clock.clone());
        let pass = |key| {
            limiter.try_acquire(&key, 1).unwrap();
            clock.advance(ms(1));
        };
        measure(|| (0..keys).for_each(pass)).bytes_max
    };
    // The hasher is random, so a shard may come to be one size larger.
    assert!(peak_for(many(300_000)) <= 2 * peak_for(many(10_000)));
}

#[test]
#[cfg_attr(miri, ignore = "too slow")]
fn a_crowd_of_keys_that_has_left_gives_its_memory_back() {
    let clock = ManualClock::new();
    let limiter = KeyedRateLimiter::new(Quota::per_second(1), clock.clone());
    let limiter: KeyedRateLimiter<usize, _> = limiter.max_keys(10_000);
    let memory = measure(|| {
        (0..10_000).for_each(|key| limiter.try_acquire(&key, 1).unwrap());
        clock.advance(ms(1000));
        limiter.try_acquire(&10_000, 1).unwrap();
    });
    assert_eq!(limiter.stored_keys(), 1);
    assert!(
        memory.bytes_current as u64 * 16 < memory.bytes_max,
        "{memory:?}"
    );
}

#[test]
#[cfg_attr(miri, ignore = "too slow")]
fn a_pools_crowd_of_keys_and_waiters_gives_its_memory_back_though_the_last_key_stays() {
    const CROWD: usize = 50_000;
    let clock = ManualClock::new();
    let per_key = permit_pool::PerKey::new(1);
    let pool = Pool::builder(1).clock(clock.clone()).build();
    let pool: permit_pool::KeyedPool<usize, _> = pool.keyed(per_key);
    let memory = measure(|| {
        pool.pool().pause();
        let wait = |key| Task::waiting(pool.job().key(&key).reserve());
        let crowd = Vec::from_iter((0..CROWD).map(wait));
        pool.set_key(CROWD, per_key);
        drop(crowd);
        clock.advance(ms(2000));
        (0..CROWD).for_each(|_| drop(pool.job().key(&CROWD)));
        clock.advance(ms(2000));
        (0..CROWD).for_each(|_| drop(pool.job().key(&CROWD)));
    });
    assert_eq!(pool.stored_keys(), 1);
    assert!(
        memory.bytes_current as u64 * 32 < memory.bytes_max,
        "{memory:?}"
    );
}
