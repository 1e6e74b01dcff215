//! Futures of a pool without keys that are kept and not polled, and executors that stall.

use std::future::{pending, ready};

use futures_util::{StreamExt, future::join, stream};
use permit_pool::{Pool, Priority, Quota, clock::ManualClock};

use crate::support::*;

fn ten_a_second(sim: &Sim) -> Pool<ManualClock> {
    sim.builder(100).rate(Quota::per_second(10)).build()
}

#[test]
fn a_newcomer_passes_the_jobs_that_a_sleeping_task_has_kept() {
    for (kept, start) in [(2, 1200), (50, 1500)] {
        let sim = &Sim::default();
        let pool = ten_a_second(sim);
        // The first is slow to finish, so that all the others have been polled once.
        let jobs = (0..kept).map(|index| pool.spawn_limited(sim.work(u64::from(index == 0))));
        let mut jobs = stream::iter(jobs).buffer_unordered(kept);
        assert_eq!(sim.run(jobs.next()), Some(Ok(0)));

        let newcomer = sim.at(1000, || pool.spawn_limited(sim.work(0)));
        assert_eq!(sim.run(newcomer), Ok(start));
        assert_eq!(sim.run(jobs.next()), Some(Ok(start + 100)));
        drop(jobs);
        assert_eq!((pool.stats().in_use, pool.stats().queued), (0, 0));
    }
}

#[test]
fn a_waiter_passes_a_kept_job_with_no_newcomer_and_that_one_is_then_first_again() {
    let sim = &Sim::default();
    let pool = ten_a_second(sim);
    let job = || pool.spawn_limited(sim.work(0));
    assert_eq!(now(job()), Ok(0));
    let mut kept = Task::waiting(job());
    assert_eq!(sim.run(job()), Ok(200));

    let mut later = Task::waiting(job());
    kept.assert_waiting();
    later.assert_waiting();
    sim.0.advance(ms(100));
    assert!(later.settle().is_none());
    assert_eq!(kept.finish(), Ok(300));
}

#[test]
fn a_job_that_queued_during_a_delay_and_is_never_polled_stops_nobody() {
    let sim = &Sim::default();
    let pool = sim.pool(9);
    pool.pause_for(ms(10));
    let job = || pool.spawn_limited(sim.work(0));
    let _kept = Task::waiting(job());
    assert_eq!(sim.run(job()), Ok(200));
    assert_eq!(now(job()), Ok(200));
}

#[test]
fn callers_who_only_try_get_past_a_kept_job() {
    let sim = &Sim::default();
    let pool = sim.pool(9);
    pool.pause_for(ms(10));
    let _kept = Task::waiting(pool.reserve());
    let tries = [(); 5].map(|()| {
        sim.0.advance(ms(100));
        pool.try_reserve().is_ok()
    });
    assert_eq!(tries, [false, false, false, true, true]);
}

#[test]
fn a_map_that_is_kept_loses_its_claim_and_takes_it_again_when_polled() {
    let sim = &Sim::default();
    let pool = sim.pool(4);
    let with = |priority| pool.job().priority(priority);
    let running = pool.job().weight(4).try_reserve().unwrap();
    let mut map = Task::waiting(with(Priority::High).map(0..9, |_| pending::<()>()));
    let low = with(Priority::Low).weight(3).reserve();
    let ((slots, start), ()) = sim.run(join(sim.timed(low), sim.call_at(10, || drop(running))));
    assert_eq!(start, 110);

    assert!(map.settle().is_none());
    let mut low = Task::waiting(with(Priority::Low).spawn_limited(ready(())));
    drop(slots);
    low.assert_waiting();
    assert!(map.settle().is_none());
    assert_eq!(pool.stats().in_use, 4);
}

#[test]
fn an_executor_that_stalls_reorders_nobody() {
    let sim = &Sim::default();
    let pool = ten_a_second(sim);
    let job = || pool.spawn_limited(sim.work(0));
    assert_eq!(now(job()), Ok(0));
    let (mut first, mut second) = (Task::waiting(job()), Task::waiting(job()));
    sim.0.advance(ms(60_000));
    assert!(second.settle().is_none());
    assert_eq!(first.finish(), Ok(60_000));
}

#[test]
fn a_kept_job_is_passed_soon_after_a_long_wait_too() {
    let sim = &Sim::default();
    let pool = ten_a_second(sim);
    pool.pause();
    let job = || pool.spawn_limited(sim.work(0));
    let _kept = Task::waiting(job());
    let (start, ()) = sim.run(join(job(), sim.call_at(3_600_000, || pool.resume())));
    assert!(
        start.is_ok_and(|start| start < 3_600_000 / 30 * 31),
        "{start:?}"
    );
}

#[test]
fn jobs_that_queued_before_the_first_delay_pass_a_kept_one_in_their_order() {
    // More than one round's wakers.
    const JOBS: u64 = 100;
    let sim = &Sim::default();
    let pool = sim.pool(2);
    let running = pool.job().weight(2).try_reserve().unwrap();
    let job = || pool.spawn_limited(sim.work(1));
    let _kept = Task::waiting(job());
    let jobs = stream::FuturesOrdered::from_iter((0..JOBS).map(|_| job()));
    let first_delay = sim.call_at(10, || {
        pool.pause_for(ms(10));
        drop(running);
    });
    let (starts, ()) = sim.run(join(jobs.collect::<Vec<_>>(), first_delay));
    assert_eq!(starts, Vec::from_iter((110..110 + JOBS).map(Ok)));
}

#[test]
fn a_job_that_queued_before_a_kept_maps_claim_passes_it() {
    let sim = &Sim::default();
    let pool = sim.pool(4);
    let with = |priority| pool.job().priority(priority);
    let running = pool.job().weight(4).try_reserve().unwrap();
    let mut low = Task::waiting(with(Priority::Low).spawn_limited(sim.work(0)));
    let _map = Task::waiting(with(Priority::High).map(0..9, |_| pending::<()>()));
    drop(running);
    assert!(low.is_woken());
    assert_eq!(sim.run(low.future.as_mut()), Ok(100));
}

#[test]
fn a_reminded_job_lets_go_of_each_waker_once_however_it_leaves() {
    let sim = &Sim::default();
    let pool = sim.pool(2);
    let running = pool.job().weight(2).try_reserve().unwrap();
    let jobs = [(); 4].map(|()| Task::waiting(pool.reserve()));
    let wakes = jobs.each_ref().map(|job| job.wakes.clone());
    let [offered, dropped, mut polled, mut refused] = jobs;
    pool.pause_for(ms(10));
    drop(running);
    assert!(dropped.is_woken() && polled.settle().is_none());
    drop((dropped, polled));
    pool.clear();
    assert_eq!(
        refused.finish().err(),
        Some(permit_pool::PoolError::Cleared)
    );
    drop((offered, refused));
    assert_eq!(wakes.each_ref().map(Wakes::clones), [0; 4]);
    assert_idle(&pool);
}

#[test]
fn waiters_set_timers_only_once_a_slot_has_stood_idle_beside_them() {
    let sim = &Sim::default();
    let pool = sim.builder(2).rate(Quota::per_second(1).burst(100)).build();
    let running = pool.job().weight(2).try_reserve().unwrap();
    let mut jobs = [(); 4].map(|()| Task::waiting(pool.reserve()));
    drop(running);
    let slots = [jobs[0].finish(), jobs[1].finish()];
    sim.0.advance(ms(60_000));
    assert!(!jobs[2].is_woken() && !jobs[3].is_woken());

    pool.pause_for(ms(10));
    drop(slots);
    let [_, _, _kept, mut last] = jobs;
    let (slot, start) = sim.run(sim.timed(last.future.as_mut()));
    assert_eq!((slot.is_ok(), start), (true, 60_100));
}
