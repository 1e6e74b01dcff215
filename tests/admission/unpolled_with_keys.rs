//! Futures of a pool with keys that are kept and not polled, and executors that stall.

use std::future::{pending, ready};

use futures_util::{
    StreamExt,
    future::{join, join_all},
    stream,
};
use permit_pool::{PerKey, Priority, Quota};

use crate::{keys::Keyed, support::*};

fn ten_a_second(sim: &Sim) -> Keyed {
    let pool = sim.builder(100).rate(Quota::per_second(10)).build();
    pool.keyed(PerKey::new(100))
}

#[test]
fn a_newcomer_passes_any_number_of_jobs_that_a_sleeping_task_has_kept() {
    for kept in [2, 100] {
        let sim = &Sim::default();
        let pool = ten_a_second(sim);
        let job = |_| pool.job().key(&'A').spawn_limited(sim.work(0));
        // The first is slow to finish, so that all the others have been polled once.
        let first = pool.job().key(&'A').spawn_limited(sim.work(1));
        let jobs = stream::iter([first].into_iter().chain((1..kept).map(job)));
        let mut jobs = jobs.buffer_unordered(kept);
        assert_eq!(sim.run(jobs.next()), Some(Ok(0)));

        let newcomer = sim.at(1000, || pool.job().key(&'B').spawn_limited(sim.work(0)));
        assert_eq!(sim.run(newcomer), Ok(1100), "{kept}");
        assert_eq!(sim.run(jobs.next()), Some(Ok(1200)));
    }
}

#[test]
fn a_waiter_passes_a_kept_job_with_no_newcomer_and_that_one_is_then_first_again() {
    let sim = &Sim::default();
    let pool = ten_a_second(sim);
    let job = || pool.job().key(&'A').spawn_limited(sim.work(0));
    assert_eq!(now(job()), Ok(0));
    let mut kept = Task::waiting(job());
    assert_eq!(sim.run(job()), Ok(200));

    let mut later = Task::waiting(job());
    kept.assert_waiting();
    sim.0.advance(ms(100));
    assert!(later.settle().is_none());
    assert_eq!(kept.finish(), Ok(300));
}

#[test]
fn a_job_that_is_kept_through_a_long_delay_is_passed_soon_after_it() {
    let sim = &Sim::default();
    let pool: Keyed = sim
        .builder(9)
        .rate(Quota::per_second(1))
        .build()
        .keyed(PerKey::new(9));
    pool.pool().pause_for(ms(3_600_000));
    let job = || pool.job().key(&'A').spawn_limited(sim.work(0));
    let (mut kept, mut live) = (Box::pin(job()), Box::pin(job()));
    sim.run_until(3_599_000, join(&mut kept, &mut live));
    assert_eq!(sim.run(live), Ok(3_600_200));
}

#[test]
fn a_job_that_queued_during_a_delay_and_is_never_polled_stops_nobody() {
    let sim = &Sim::default();
    let pool: Keyed = sim.pool(9).keyed(PerKey::new(9));
    pool.pool().pause_for(ms(10));
    let job = || pool.job().spawn_limited(sim.work(0));
    let _kept = Task::waiting(job());
    assert_eq!(sim.run(job()), Ok(100));
    assert_eq!(now(job()), Ok(100));
}

#[test]
fn a_key_whose_job_is_not_polled_costs_only_that_jobs_slot() {
    let sim = &Sim::default();
    let pool: Keyed = sim.pool(2).keyed(PerKey::new(2));
    pool.set_key('S', PerKey::new(2).share(3));
    let running = pool.job().weight(2).try_reserve().unwrap();
    let _kept = Task::waiting(pool.job().key(&'S').reserve());
    let others = join_all(
        "ABS"
            .chars()
            .map(|key| pool.job().key(&key).spawn_limited(sim.work(10))),
    );
    let (starts, ()) = sim.run(join(others, sim.call_at(5, || drop(running))));
    assert_eq!(starts, [15, 25, 5].map(Ok));
}

#[test]
fn a_map_that_is_kept_loses_its_grant_and_its_claim() {
    let sim = &Sim::default();
    let pool: Keyed = sim.pool(4).keyed(PerKey::new(4));
    pool.pool().pause();
    let urgent = pool.job().priority(Priority::High);
    let mut map = Task::waiting(urgent.map(0..9, |_| pending::<()>()).key_by(|_| 'A'));
    let low = pool
        .job()
        .priority(Priority::Low)
        .weight(4)
        .spawn_limited(sim.work(0));
    let (start, ()) = sim.run(join(low, sim.call_at(10, || pool.pool().resume())));
    assert_eq!(start, Ok(200));

    assert!(map.settle().is_none());
    assert_eq!(pool.stats().running, 4);
}

#[test]
fn callers_who_never_wait_pass_a_kept_job_too() {
    let sim = &Sim::default();
    let pool = ten_a_second(sim);
    drop(pool.job().try_reserve().unwrap());
    let _kept = Task::waiting(pool.job().reserve());
    while pool.job().key(&'A').try_reserve().is_err() {
        assert!(sim.millis() < 1000, "it was never passed");
        sim.0.advance(ms(10));
    }
    assert_eq!(sim.millis(), 300);
}

#[test]
fn a_stalled_executor_neither_reorders_nor_bunches_starts() {
    let sim = &Sim::default();
    let per_key = PerKey::new(9).rate(Quota::per_second(1).burst(2));
    let pool: Keyed = sim.pool(9).keyed(per_key);
    pool.pool().pause();
    let job = || pool.job().key(&'A').spawn_limited(async { sim.millis() });
    let mut jobs = [(); 4].map(|()| Task::waiting(job()));
    pool.pool().resume();

    sim.0.advance(ms(60_000));
    let starts = Vec::from_iter(jobs.iter_mut().rev().map(Task::settle));
    assert_eq!(starts, [None, None, Some(Ok(60_000)), Some(Ok(60_000))]);
    let [.., third, fourth] = jobs;
    assert_eq!(
        sim.run(join(fourth.future, third.future)),
        (Ok(62_000), Ok(61_000))
    );
}

#[test]
fn a_grant_that_is_dropped_gives_everything_back() {
    let sim = &Sim::default();
    let quota = Quota::per_hour(1);
    let pool: Keyed = sim
        .builder(1)
        .rate(quota)
        .build()
        .keyed(PerKey::new(1).rate(quota));
    pool.pool().pause();
    let job = || pool.job().key(&'A').spawn_limited(ready(()));
    let [granted, mut next] = [(); 2].map(|()| Task::waiting(job()));
    pool.pool().resume();
    assert!(granted.is_woken());
    drop(granted);
    assert_eq!(next.finish(), Ok(()));
    assert_idle(pool.pool());
}

#[test]
fn a_delay_that_comes_between_a_grant_and_its_poll_holds() {
    let sim = &Sim::default();
    let pool: Keyed = sim.pool(9).keyed(PerKey::new(9));
    pool.pool().pause();
    let job = || pool.job().key(&'A').spawn_limited(async { sim.millis() });
    let [first, second] = [(); 2].map(|()| Task::waiting(job()));
    pool.pool().resume();
    pool.pause_key_for(&'A', ms(50)).unwrap();
    assert_eq!(sim.run(join(first.future, second.future)), (Ok(50), Ok(50)));
}

#[test]
fn a_map_that_a_try_has_found_waiting_alone_still_passes_a_kept_job() {
    let sim = &Sim::default();
    let pool = sim.builder(1).rate(Quota::per_second(1)).build();
    let pool: Keyed = pool.keyed(PerKey::new(1));
    let running = pool.job().try_reserve().unwrap();
    let mut map = Task::waiting(pool.job().map(['A'], ready).key_by(|&key| key));
    assert!(pool.job().try_reserve().is_err());
    let _kept = Task::waiting(pool.job().priority(Priority::High).reserve());
    drop(running);
    let results = (0..20).find_map(|_| {
        sim.0.advance(ms(100));
        map.settle()
    });
    assert_eq!(results, Some(vec![Ok('A')]));
}
