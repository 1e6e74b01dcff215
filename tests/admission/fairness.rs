//! Priorities and shares hold for tokens as for slots, and for maps as for lone jobs.

use std::{
    cell::{Cell, RefCell},
    future::ready,
};

use futures_util::{
    StreamExt,
    future::{join, join_all, join3},
};
use permit_pool::{
    Adaptive, Meter, Pool, PoolError,
    Priority::{self, *},
    Quota,
};

use crate::{AT_ONCE, support::*};

#[test]
fn an_urgent_job_gets_the_next_token() {
    for limit in [1, 20, 100] {
        let sim = &Sim::default();
        let pool = sim.builder(limit).rate(Quota::per_second(10)).build();
        let job = |priority| pool.job().priority(priority).spawn_limited(sim.work(10));
        let (low, high) = sim.run(join(
            join_all((0..50).map(|_| job(Low))),
            sim.at(50, || job(High)),
        ));
        assert_eq!(high, Ok(100));
        assert!(
            low.into_iter()
                .eq([0].into_iter().chain(2..=50).map(|n| Ok(n * 100)))
        );
    }
}

#[test]
fn shares_divide_the_tokens() {
    let (sim, starts) = (&Sim::default(), &RefCell::new([0u32; 3]));
    let pool = sim
        .builder(1000)
        .rate(Quota::per_second(130))
        .shares(8, 4, 1)
        .build();
    let job = |priority: Priority| {
        pool.job()
            .priority(priority)
            .spawn_limited(async move { starts.borrow_mut()[priority as usize] += 1 })
    };
    sim.run_until(
        10_000,
        join_all((0..1000).flat_map(|_| [Low, Normal, High].map(job))),
    );
    assert_eq!(starts.take(), [101, 400, 799]);
}

#[test]
fn shares_divide_the_slots_between_endless_maps() {
    let (sim, pool) = (&Sim::default(), Pool::builder(20).shares(8, 4, 1).build());
    let (starts, random) = (
        &[Cell::new(0), Cell::new(0)],
        &RefCell::new(fastrand::Rng::with_seed(1)),
    );
    let map = |index: usize, priority| {
        let job = move |_| {
            starts[index].set(starts[index].get() + u32::from(sim.millis() >= 100));
            sim.work(random.borrow_mut().u64(5..=15))
        };
        pool.job()
            .priority(priority)
            .map(0u64.., job)
            .for_each(|_| ready(()))
    };
    sim.run_until(5000, join(map(0, High), map(1, Low)));
    let (high, low) = (starts[0].get(), starts[1].get());
    assert!(
        high + low > 9500 && high.abs_diff(8 * low) <= 8,
        "{high} to {low}"
    );
}

#[test]
fn an_urgent_map_gets_every_slot_that_comes_free_together() {
    for rate in [None, Some(Quota::per_second(1000).burst(1000))] {
        let sim = &Sim::default();
        let pool = sim.pool(4);
        rate.into_iter().for_each(|quota| pool.set_rate(quota));
        let low = join_all((0..8).map(|_| pool.job().priority(Low).spawn_limited(sim.work(10))));
        let high = sim.at(5, || pool.job().priority(High).map(0..8, |_| sim.work(10)));
        let (low, high) = sim.run(join(low, high));
        assert_eq!(high, [10, 10, 10, 10, 20, 20, 20, 20].map(Ok));
        assert_eq!(low, [0, 0, 0, 0, 30, 30, 30, 30].map(Ok));
    }
}

#[test]
fn a_rate_that_never_binds_leaves_priorities_strict() {
    let sim = &Sim::default();
    let pool = sim
        .builder(10)
        .rate(Quota::per_second(1000).burst(1000))
        .build();
    pool.pause();
    let jobs = |priority| {
        join_all((0..100).map(|_| pool.job().priority(priority).spawn_limited(sim.work(10))))
    };
    let (low, high, ()) = sim.run(join3(
        jobs(Low),
        jobs(High),
        sim.call_at(10, || pool.resume()),
    ));
    assert!(
        high.into_iter()
            .chain(low)
            .eq((0..200).map(|n| Ok(10 + n / 10 * 10)))
    );
}

#[test]
fn an_endless_map_lets_its_equals_in() {
    let (sim, pool) = (&Sim::default(), Pool::new(2));
    let map = pool.map(0u64.., |_| sim.work(10)).for_each(|_| ready(()));
    let lone = sim.at(5, || pool.spawn_limited(sim.work(10)));
    let first = sim.run(futures_util::future::select(Box::pin(lone), map));
    assert!(matches!(
        first,
        futures_util::future::Either::Left((Ok(10), _))
    ));
}

#[test]
fn an_urgent_map_that_finds_slots_free_keeps_nobody_from_the_rest() {
    let pool = Pool::new(4);
    pool.pause();
    let mut map = Task::waiting(
        pool.job()
            .priority(High)
            .map(0u64.., ready)
            .for_each(|_| ready(())),
    );
    let mut low = Task::waiting(pool.job().priority(Low).spawn_limited(ready(())));
    pool.resume();
    (0..3).for_each(|_| map.assert_waiting());
    assert_eq!(low.finish(), Ok(()));
}

#[test]
fn a_map_whose_jobs_are_always_busy_still_queues_for_more_slots() {
    let (pool, started) = (Pool::new(301), &Cell::new(0));
    let slot = pool.try_reserve().unwrap();
    let busy = |_| async {
        started.set(started.get() + 1);
        loop {
            smol::future::yield_now().await;
        }
    };
    let mut map = Task::waiting(pool.map(0.., busy).unordered().count());
    (0..20).for_each(|_| map.assert_waiting());
    let mut later = Task::waiting(pool.reserve());
    drop(slot);
    (0..3).for_each(|_| map.assert_waiting());
    later.assert_waiting();
    assert_eq!(started.get(), 301);
}

#[test]
fn jobs_that_were_offered_slots_together_keep_their_order() {
    let sim = &Sim::default();
    let pool = sim.builder(5).rate(Quota::per_second(10).burst(10)).build();
    pool.pause();
    let mut jobs = [(); 5].map(|()| Task::waiting(pool.reserve()));
    pool.resume();
    let _first = jobs[0].finish();
    assert!(jobs[1..].iter().all(Task::is_woken));
    assert_eq!((pool.stats().running, pool.stats().queued), (1, 4));
    pool.pause();
    [3, 1, 4, 2]
        .into_iter()
        .for_each(|n| jobs[n].assert_waiting());
    pool.set_limit(2);
    pool.resume();
    for job in &mut jobs[1..] {
        assert!(job.finish().is_ok());
    }
}

#[test]
fn a_delay_leaves_the_turns_of_the_shares_as_they_were() {
    let order = |delay| {
        let (sim, starts) = (&Sim::default(), &RefCell::new(Vec::new()));
        let plenty = Quota::per_second(1000).burst(1000);
        let pool = sim.builder(8).rate(plenty).shares(3, 2, 1).build();
        let job = |priority| {
            let job = pool.job().priority(priority);
            job.spawn_limited(async move { starts.borrow_mut().push(priority) })
        };
        // A queued job that finds tokens to spare lets the next offers go out together.
        pool.pause();
        let mut first = Task::waiting(job(High));
        pool.resume();
        first.finish().unwrap();

        pool.pause();
        pool.pause_for(ms(delay));
        let jobs = (0..6).flat_map(|_| [Low, Normal, High].map(job));
        let resume = sim.call_at(10, || pool.resume());
        let one_by_one = sim.call_at(15, || pool.set_limit(1));
        if delay == 0 {
            pool.set_limit(1);
        }
        sim.run(join3(join_all(jobs), resume, one_by_one));
        starts.take()
    };
    assert_eq!(order(20), order(0));
}

#[test]
fn jobs_that_wait_for_tokens_do_not_raise_an_adaptive_limit() {
    let sim = &Sim::default();
    let pool = sim
        .builder(20)
        .rate(Quota::per_second(100))
        .adaptive(Adaptive::aimd(1..=500))
        .build();
    let caller = |_| async {
        loop {
            pool.spawn_limited(sim.work(50)).await.unwrap();
        }
    };
    sim.run_until(120_000, join_all((0..600).map(caller)));
    assert_eq!((pool.limit(), pool.stats().completed), (20, 11_995));
}

#[test]
fn a_job_within_an_adaptive_ceiling_is_never_too_heavy() {
    let sim = &Sim::default();
    let pool = sim
        .builder(64)
        .adaptive(Adaptive::gradient(1..=256))
        .build();
    for minute in 1..=200 {
        let start = sim.run(sim.at(minute * 60_000, || {
            pool.job().weight(40).spawn_limited(sim.work(100))
        }));
        assert_eq!(start, Ok(minute * 60_000));
    }
    let refused = now(pool.job().weight(257).reserve()).unwrap_err();
    assert!(matches!(
        refused,
        PoolError::TooHeavy {
            weight: 257,
            limit: 256,
            ..
        }
    ));
}

#[test]
fn a_job_that_is_heavier_than_an_adaptive_limit_runs_alone() {
    let sim = &Sim::default();
    let pool = sim.builder(4).adaptive(Adaptive::aimd(1..=50)).build();
    let job = |(weight, millis)| pool.job().weight(weight).spawn_limited(sim.work(millis));
    let starts = join_all([(1, 10), (1, 30), (40, 100), (1, 10)].map(job));
    let (starts, stats) = sim.run(join(starts, sim.call_at(50, || pool.stats())));
    assert_eq!(starts, [0, 0, 30, 130].map(Ok));
    assert_eq!((stats.running, stats.in_use, stats.queued), (1, 40, 1));
    drop(pool.job().weight(40).try_reserve().unwrap());
    assert_idle(&pool);
}

#[test]
fn a_map_does_not_pass_a_waiter_by_while_slots_are_spare() {
    let (sim, starts) = (&Sim::default(), &RefCell::new(String::new()));
    let pool = sim.builder(6).shares(3, 1, 1).build();
    let job = |name| async move {
        starts.borrow_mut().push(name);
        sim.work(10).await
    };
    pool.pause();
    let low = |name| pool.job().priority(Low).spawn_limited(job(name));
    let high = pool.job().priority(High).map(['H'; 8], job);
    let resume = sim.at(5, || async { pool.resume() });
    let all = join3(join_all(['L'; 2].map(low)), high.into_future(), resume);
    sim.run_until(6, all);
    let count = |name| starts.borrow().matches(name).count();
    assert_eq!(['H', 'L'].map(count), [4, 2]);
}

#[test]
fn a_maps_retry_keeps_its_rank_when_close_refuses_the_input_ahead_of_it() {
    const TOKENS: Meter = Meter::new("tokens");
    let (sim, starts) = (&Sim::default(), &RefCell::new(Vec::new()));
    let quota = Quota::per_minute(1).burst(3);
    let pool = sim.builder(5).meter(TOKENS, quota).build();
    let attempt = |cost: u32| async move {
        starts.borrow_mut().push(cost);
        sim.work(1).await;
        Err::<(), _>("again")
    };
    // The second input lacks tokens, and the first one's retry stands behind it.
    let high = pool.job().priority(High).map([1, 3], attempt);
    let high = high.cost_by(TOKENS, |&cost| cost);
    let high = high.retry(AT_ONCE.attempts(2));
    let low = pool.job().priority(Low).cost(TOKENS, 2);
    let low = sim.at(5, || low.spawn_limited(attempt(2)));
    let close = sim.at(10, || async { pool.close() });
    sim.run_until(20, join3(high.into_future(), low, close));
    assert_eq!(starts.take(), [1, 1]);
}
