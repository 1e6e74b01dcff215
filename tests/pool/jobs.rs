use std::{
    cell::Cell,
    error::Error,
    fmt::Debug,
    future::{Pending, Ready, pending, ready},
    rc::Rc,
};

use futures_util::{
    StreamExt,
    future::{FusedFuture, join_all},
    stream::FuturesUnordered,
};
use permit_pool::{clock::TokioClock, job::*, *};
use static_assertions::{assert_impl_all, assert_not_impl_any};

use crate::support::*;

assert_impl_all!(Pool: Send, Sync, Debug);
assert_impl_all!(SharedPool<TokioClock>: Send, Sync, Debug, Clone);
assert_impl_all!(Slot<&'static Pool>: Send, Sync, Debug);
assert_impl_all!(Slot<SharedPool<TokioClock>>: Send, Sync, Debug);
assert_impl_all!(Limited<SharedPool<TokioClock>, Ready<()>>: Send, Sync, Debug, FusedFuture);
assert_impl_all!(Reserve<SharedPool>: Send, Sync, Debug, FusedFuture);
assert_impl_all!(Drain<SharedPool>: Send, Sync, Debug);
assert_impl_all!(PoolError: Send, Sync, Error, Copy, Eq);
assert_not_impl_any!(Limited<SharedPool, Pending<Rc<()>>, Ready<Rc<()>>>: Send);
assert_not_impl_any!(Limited<SharedPool, Ready<Rc<()>>>: Send, Sync);

#[test]
fn each_caller_gets_its_own_result_and_the_limit_is_reached_but_not_passed() {
    let (sim, pool, gauge) = (&Sim::default(), Pool::new(3), &Gauge::default());
    let job = |n: u64| async move {
        let _inside = gauge.enter(1);
        sim.work(10 - n).await;
        n * n
    };
    let squares = sim.run(join_all((0..8).map(|n| pool.spawn_limited(job(n)))));
    assert_eq!(squares, [0, 1, 4, 9, 16, 25, 36, 49].map(Ok));
    assert_eq!(gauge.peak(), 3);
}

#[test]
fn a_failure_a_panic_and_a_drop_each_give_the_slot_back() {
    let pool = Pool::new(1);
    let slot = pool.try_reserve().unwrap();
    let mut fails = Task::waiting(pool.spawn_limited(ready(Err::<(), _>("no"))));
    let mut panics = Task::waiting(pool.spawn_limited(async { panic!("in the job") }));
    let mut dropped = Task::waiting(pool.spawn_limited(pending::<()>()));
    let mut fourth = Task::waiting(pool.spawn_limited(ready(4)));
    drop(slot);
    // The first two futures are kept, as an executor may keep them.
    assert_eq!(fails.finish(), Ok(Err("no")));
    assert_eq!(panic_message(|| panics.finish()), "in the job");
    assert_eq!(dropped.settle(), None);
    assert!(!fourth.is_woken() && !dropped.future.is_terminated() && fails.future.is_terminated());
    drop(dropped);
    assert_eq!(fourth.finish(), Ok(4));
    let stats = pool.stats();
    assert_eq!((stats.completed, stats.cancelled, stats.refused), (3, 2, 0));
    assert_idle(&pool);
}

#[test]
#[cfg_attr(miri, ignore = "too slow")]
fn reserving_holds_producers_back() {
    let (sim, pool, gauge) = (&Sim::default(), Pool::new(8), &Gauge::default());
    let (spawn, spawned) = smol::channel::unbounded();
    let producers = [spawn.clone(), spawn].map(|spawn| {
        let pool = &pool;
        async move {
            for _ in 0..5000 {
                let (slot, inside) = (pool.reserve().await.unwrap(), gauge.enter(1));
                let job = slot.run(async move {
                    sim.work(1).await;
                    drop(inside);
                });
                spawn.try_send(job).unwrap();
            }
        }
    });
    let executor = spawned.buffer_unordered(usize::MAX).count();
    let (_, results) = sim.run(futures_util::future::join(join_all(producers), executor));
    assert_eq!((results, sim.millis(), gauge.peak()), (10_000, 1250, 8));
}

#[test]
fn a_job_is_dropped_before_its_slot_is_free() {
    let (pool, running_at_drop) = (Pool::new(1), Cell::new(None));
    let note = scopeguard::guard((), |()| running_at_drop.set(Some(pool.stats().running)));
    drop(Task::waiting(pool.spawn_limited(async move {
        pending::<()>().await;
        drop(note);
    })));
    assert_eq!(running_at_drop.get(), Some(1));
}

#[test]
fn try_reserve_neither_waits_nor_overtakes() {
    let pool = Pool::new(2);
    let slot = pool.try_reserve().unwrap();
    let heavy = Task::waiting(pool.job().weight(2).reserve());
    assert_eq!(
        pool.job()
            .priority(Priority::High)
            .try_reserve()
            .unwrap_err(),
        PoolError::QueueFull
    );
    assert!(matches!(
        pool.job().weight(3).try_reserve(),
        Err(PoolError::TooHeavy { .. })
    ));
    drop(heavy);
    assert_eq!(now(pool.try_reserve().unwrap().run(ready(5))), 5);
    pool.close();
    assert_eq!(pool.try_reserve().unwrap_err(), PoolError::Closed);
    assert_eq!(now(slot.run(ready(6))), 6);
    assert_eq!(pool.stats().refused, 3);
}

#[test]
fn a_shared_pool_lives_as_long_as_its_jobs() {
    let pool = Pool::new(1).shared();
    let jobs: FuturesUnordered<_> = (0..3).map(|n| pool.spawn_limited(ready(n))).collect();
    drop(pool);
    assert_eq!(now(jobs.collect::<Vec<_>>()), [Ok(0), Ok(1), Ok(2)]);
}

#[test]
fn the_future_is_stored_once_and_a_pool_without_a_clock_stores_no_time() {
    type Plain<F> = Limited<&'static Pool, F>;
    assert_eq!(
        size_of::<Plain<Ready<[u64; 1001]>>>() - size_of::<Plain<Ready<[u64; 1]>>>(),
        8000
    );
    assert!(
        size_of::<Plain<Ready<()>>>() <= 104,
        "{}",
        size_of::<Plain<Ready<()>>>()
    );
    assert!(size_of::<Pool>() <= 240, "{}", size_of::<Pool>());
}

#[test]
fn bad_settings_are_refused_by_name() {
    let zero = format!(
        "a pool's limit must be from 1 to {}, but is 0",
        Pool::MAX_LIMIT
    );
    assert_eq!(panic_message(|| Pool::new(0)), zero);
    let pool = Pool::new(2);
    assert_eq!(panic_message(|| pool.set_limit(0)), zero);
    assert!(panic_message(|| pool.set_limit(usize::MAX)).ends_with(&usize::MAX.to_string()));
    assert_eq!(pool.limit(), 2);
    let message = panic_message(|| Pool::builder(1).shares(1, 0, 1));
    assert_eq!(
        message,
        "the normal priority's share must be from 1 to 65535, but is 0"
    );
}

#[test]
fn debug_shows_the_state() {
    let pool = Pool::new(1).shared();
    let slot = pool.try_reserve().unwrap();
    let job = Task::waiting(pool.spawn_limited(ready(())));
    let shown =
        "SharedPool(Pool { limit: 1, running: 1, queued: 1, paused: false, closed: false, .. })";
    assert_eq!(format!("{pool:?}"), shown);
    assert_eq!(
        format!("{slot:?} {:?}", job.future),
        "Slot { weight: 1 } Limited { weight: 1, stage: Entering, .. }"
    );
}

#[test]
fn each_future_is_terminated_once_it_has_ended() {
    #[track_caller]
    fn check(future: impl FusedFuture) {
        let mut task = Task::new(future);
        assert!(!task.future.is_terminated());
        assert!(task.poll().is_ready() && task.future.is_terminated());
    }
    let pool = Sim::default().pool(1);
    check(pool.reserve());
    check(pool.try_reserve().unwrap().run(ready(())));
    let retry = Retry::new(Backoff::exponential(ms(1)));
    check(pool.retry(retry, || ready(Ok::<(), ()>(()))));
}

#[test]
fn a_job_that_is_polled_after_its_end_says_so() {
    let pool = Pool::new(1);
    let mut job = Task::new(pool.spawn_limited(ready(())));
    assert!(job.poll().is_ready());
    assert_eq!(
        panic_message(|| job.poll()),
        "a job was polled after it had ended"
    );
}
