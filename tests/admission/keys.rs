//! Lone jobs with keys.

use std::{
    cell::RefCell,
    future::{pending, ready},
};

use futures_util::future::{join, join_all, join3, join4};
use permit_pool::{
    Denial, KeyedPool, Outcome, PerKey, Pool,
    PoolError::{self, *},
    Priority::*,
    Quota, Report,
    clock::ManualClock,
};

use crate::{AT_ONCE, support::*};

pub type Keyed = KeyedPool<char, ManualClock>;

/// When each job starts, for jobs of `millis` with these keys.
fn starts(sim: &Sim, pool: &Keyed, keys: &str, millis: u64) -> impl Future<Output = Vec<u64>> {
    let jobs = Vec::from_iter(
        keys.chars()
            .map(|key| pool.job().key(&key).spawn_limited(sim.work(millis))),
    );
    async {
        join_all(jobs)
            .await
            .into_iter()
            .map(Result::unwrap)
            .collect()
    }
}

#[test]
fn a_busy_key_holds_up_no_other() {
    let sim = &Sim::default();
    let pool = sim.pool(6).keyed(PerKey::new(2));
    let keys = "A".repeat(20) + "BBCC";
    let figures = sim.call_at(50, || (pool.stats(), pool.key_stats(&'A')));
    let (starts, (all, a)) = sim.run(join(starts(sim, &pool, &keys, 100), figures));
    assert!(
        starts
            .into_iter()
            .eq((0..20).map(|n| n / 2 * 100).chain([0; 4]))
    );
    assert_eq!(
        (all.running, all.queued, a.running, a.queued),
        (6, 18, 2, 18)
    );
    assert_idle(pool.pool());
}

#[test]
fn waiters_that_leave_hold_up_nobody_and_then_the_keys_leave() {
    let sim = &Sim::default();
    let pool: KeyedPool<u32, _> = sim.pool(1000).keyed(PerKey::new(1));
    let job = |key| pool.job().key(&key);
    let on_key = |key| {
        let timed_out = job(key).queue_timeout(ms(30)).spawn_limited(ready(()));
        let dropped = smol::future::or(
            job(key).spawn_limited(ready(1)),
            sim.at(60, || ready(Ok(0))),
        );
        let dropped = async { Box::pin(dropped).await };
        join4(
            job(key).spawn_limited(sim.work(100)),
            timed_out,
            dropped,
            job(key).spawn_limited(sim.work(1)),
        )
    };
    assert_eq!(
        sim.run(join_all((0..1000).map(on_key))),
        [(Ok(0), Err(QueueTimeout), Ok(0), Ok(100)); 1000]
    );
    assert_eq!(pool.stored_keys(), 1000);
    pool.set_max_keys(1).unwrap();
    (0..100).for_each(|_| drop(job(5000).try_reserve()));
    assert_eq!(pool.stored_keys(), 1);
    assert_idle(pool.pool());
}

#[test]
fn a_key_keeps_its_own_settings_through_an_idle_hour() {
    let sim = &Sim::default();
    let pool = sim.pool(9).keyed(PerKey::new(4));
    pool.set_key('f', PerKey::new(1));
    for base in [0, 3_600_000] {
        let [frail, x, y] = ["f", "X", "Y"].map(|key| key.repeat(8));
        let all = || {
            join3(
                starts(sim, &pool, &frail, 100),
                starts(sim, &pool, &x, 100),
                starts(sim, &pool, &y, 100),
            )
        };
        let (frail, x, y) = sim.run(sim.at(base, all));
        assert_eq!(
            [frail[7], x[7], y[7]].map(|start| start + 100 - base),
            [800, 200, 200]
        );
        ('\u{100}'..'\u{2000}').for_each(|key| drop(pool.job().key(&key).try_reserve()));
    }
}

#[test]
fn a_keys_rate_holds_at_real_starts() {
    let sim = &Sim::default();
    let pool = sim.pool(3).keyed(PerKey::new(3).rate(Quota::per_second(5)));
    let others = join_all((0..3).map(|_| pool.job().spawn_limited(sim.work(1000))));
    assert_eq!(
        sim.run(join(others, starts(sim, &pool, "AAA", 10))).1,
        [1000, 1200, 1400]
    );
}

#[test]
fn a_quiet_key_takes_turns_with_a_loud_one() {
    let sim = &Sim::default();
    let pool = sim.pool(4).keyed(PerKey::new(4));
    let (loud, quiet) = ("A".repeat(1000), "B".repeat(10));
    let (loud, quiet) = sim.run(join(
        starts(sim, &pool, &loud, 10),
        sim.at(95, || starts(sim, &pool, &quiet, 10)),
    ));
    assert_eq!(quiet, [100, 100, 110, 110, 120, 120, 130, 130, 140, 140]);
    assert_eq!(loud[999], 2520);
}

/// How many of the first jobs to start are of each key, for 300 of each with these weights.
fn first_served(pool: Keyed, sim: &Sim, weights: [u32; 2], first: usize) -> [usize; 2] {
    let order = &RefCell::new(Vec::new());
    let job = |key: char, weight| {
        pool.job()
            .key(&key)
            .weight(weight)
            .spawn_limited(async move {
                order.borrow_mut().push(key);
                sim.work(10).await
            })
    };
    pool.pool().pause();
    let jobs = (0..300)
        .map(|_| job('A', weights[0]))
        .chain((0..300).map(|_| job('B', weights[1])));
    sim.run(join(
        join_all(jobs),
        sim.call_at(1, || pool.pool().resume()),
    ));
    ['A', 'B'].map(|key| {
        order.borrow()[..first]
            .iter()
            .filter(|&&other| other == key)
            .count()
    })
}

#[test]
fn shares_divide_the_slots_and_the_tokens_by_weight() {
    for (rate, weights, expected) in [
        (false, [1, 1], [150, 50]),
        (true, [1, 1], [150, 50]),
        (false, [3, 1], [100, 100]),
    ] {
        let sim = &Sim::default();
        let pool = sim.pool(if rate { 100 } else { 4 }).keyed(PerKey::new(4));
        pool.set_key('A', PerKey::new(4).share(3));
        if rate {
            pool.pool().set_rate(Quota::per_second(10));
        }
        assert_eq!(first_served(pool, sim, weights, 200), expected);
    }
}

#[test]
fn urgent_jobs_of_one_key_get_every_slot_first() {
    for low_key in [None, Some('A'), Some('B')] {
        let sim = &Sim::default();
        let pool: Keyed = sim
            .builder(10)
            .rate(Quota::per_second(1000).burst(1000))
            .build()
            .keyed(PerKey::new(10));
        pool.pool().pause();
        let jobs = |priority, key: Option<char>| {
            let job = key
                .map_or(pool.job(), |key| pool.job().key(&key))
                .priority(priority);
            join_all((0..100).map(move |_| job.clone().spawn_limited(sim.work(10))))
        };
        let (low, high, ()) = sim.run(join3(
            jobs(Low, low_key),
            jobs(High, Some('A')),
            sim.call_at(10, || pool.pool().resume()),
        ));
        assert!(
            high.into_iter()
                .chain(low)
                .eq((0..200).map(|n| Ok(10 + n / 10 * 10))),
            "{low_key:?}"
        );
    }
}

#[test]
fn the_pools_shares_hold_within_a_key() {
    let (sim, order) = (&Sim::default(), &RefCell::new(String::new()));
    let pool: Keyed = sim.builder(9).shares(3, 2, 1).build().keyed(PerKey::new(1));
    let job = |name| {
        let job = pool
            .job()
            .key(&'A')
            .priority(if name == 'H' { High } else { Low });
        job.spawn_limited(async move {
            order.borrow_mut().push(name);
            sim.work(10).await
        })
    };
    sim.run(join_all("-LLHHHHHH".chars().map(job)));
    assert_eq!(order.take(), "-HLHHHLHH");
}

#[test]
fn a_reported_delay_holds_back_its_key_alone_even_if_that_is_idle() {
    let sim = &Sim::default();
    let pool = sim.pool(9).keyed(PerKey::new(2));
    let busy = pool
        .job()
        .key(&'A')
        .report(|()| Report::new(Outcome::Overload).retry_after(ms(5000)));
    now(busy.spawn_limited(ready(()))).unwrap();
    ('\u{100}'..'\u{2000}').for_each(|key| drop(pool.job().key(&key).try_reserve()));
    assert_eq!(
        pool.job().key(&'A').try_admit().unwrap_err().retry_after(),
        Some(ms(5000))
    );
    assert_eq!(
        sim.run(sim.at(1000, || starts(sim, &pool, "AAB", 10))),
        [5000, 5000, 1000]
    );
}

#[test]
fn a_head_that_its_key_holds_back_steps_out_of_the_pools_queue() {
    let sim = &Sim::default();
    let pool = sim.pool(1).keyed(PerKey::new(1));
    let delay = sim.call_at(50, || pool.pause_key_for(&'A', ms(500)).unwrap());
    assert_eq!(
        sim.run(join(starts(sim, &pool, "XAB", 100), delay)).0,
        [0, 550, 100]
    );
}

#[test]
fn a_loud_key_cannot_take_the_whole_queue() {
    let pool: Keyed = Sim::default()
        .builder(1)
        .max_queued(10)
        .build()
        .keyed(PerKey::new(1).max_queued(7));
    pool.set_key('G', PerKey::new(1).share(9));
    let _running = pool.job().try_reserve().unwrap();
    let fill = |key| {
        let jobs = (0..50).map(|_| Task::new(pool.job().key(&key).spawn_limited(pending::<()>())));
        Vec::from_iter(jobs.filter_map(|mut job| job.poll().is_pending().then_some(job)))
    };
    let waiting = ['A', 'B', 'C', 'D', 'E'].map(fill);
    assert_eq!(
        (waiting.each_ref().map(Vec::len), pool.stats().queued),
        ([5, 3, 1, 1, 0], 10)
    );
    drop(waiting);
    assert_eq!(['G', 'A'].map(fill).each_ref().map(Vec::len), [9, 1]);

    let pool: Keyed = Sim::default().pool(9).keyed(PerKey::new(1).max_queued(2));
    let _accepted =
        [(); 3].map(|()| Task::waiting(pool.job().key(&'A').spawn_limited(pending::<()>())));
    assert_eq!(now(pool.job().key(&'A').reserve()).unwrap_err(), QueueFull);
    assert_eq!(
        pool.job().key(&'A').try_admit().unwrap_err(),
        Denial::KeyFull
    );
}

#[test]
fn steering_reaches_jobs_that_wait_for_their_keys() {
    type Steer = fn(&Keyed);
    type Expected = fn(PoolError) -> bool;
    let cases: [(Steer, Expected); 4] = [
        (|pool| pool.pool().clear(), |error| error == Cleared),
        (|pool| pool.pool().shutdown(), |error| error == Closed),
        (
            |pool| pool.pool().set_limit(1),
            |error| matches!(error, TooHeavy { limit: 1, .. }),
        ),
        (
            |pool| pool.set_key('A', PerKey::new(1)),
            |error| {
                matches!(
                    error,
                    TooHeavyForKey {
                        weight: 2,
                        limit: 1,
                        ..
                    }
                )
            },
        ),
    ];
    for (steer, is_expected) in cases {
        let pool = Sim::default().pool(9).keyed(PerKey::new(2));
        let job = || pool.job().key(&'A').weight(2);
        let running = job().try_reserve().unwrap();
        let mut waiting = [(); 3].map(|()| Task::waiting(job().reserve()));
        let mut drain = Task::waiting(pool.drain());
        steer(&pool);
        assert!(
            waiting
                .iter_mut()
                .rev()
                .all(|job| is_expected(job.finish().unwrap_err()))
        );
        drop(running);
        drain.finish();
        assert_idle(pool.pool());
    }
}

#[test]
fn a_higher_limit_for_a_key_starts_its_waiting_jobs_and_retries_take_its_tokens() {
    let sim = &Sim::default();
    let pool = sim.pool(9).keyed(PerKey::new(1));
    let raise = sim.call_at(30, || {
        pool.set_key('A', PerKey::new(3).rate(Quota::per_second(10).burst(2)))
    });
    assert_eq!(
        sim.run(join(starts(sim, &pool, "AAAA", 100), raise)).0,
        [0, 30, 100, 200]
    );
    let last = pool
        .job()
        .key(&'A')
        .retry(AT_ONCE, || ready(Err::<(), _>(sim.millis())));
    assert_eq!(sim.run(last), Ok(Err(500)));
}

#[test]
fn a_new_key_at_the_cap_is_refused_by_name() {
    let pool: Keyed = Pool::builder(9)
        .clock(ManualClock::new())
        .build()
        .keyed(PerKey::new(1));
    pool.set_max_keys(2).unwrap();
    let [first, _second] = ['A', 'B'].map(|key| pool.job().key(&key).try_reserve().unwrap());
    let refusal = now(pool.job().key(&'C').reserve()).unwrap_err();
    assert_eq!(refusal.to_string(), "the pool is at its cap of 2 keys");
    assert_eq!(pool.pause_key_for(&'C', ms(1)), Err(refusal));
    assert_eq!(
        now(pool.map(['C'], ready).key_by(|&key| key)),
        [Err(refusal)]
    );
    drop(first);
    assert!(pool.job().key(&'C').try_reserve().is_ok());
    assert_eq!(pool.stats().refusals.too_many_keys, 2);
}

#[test]
fn a_denial_counts_the_tokens_that_the_keys_waiters_will_take() {
    let per_key = PerKey::new(9).rate(Quota::per_second(10));
    let pool: Keyed = Sim::default().pool(9).keyed(per_key);
    let job = || pool.job().key(&'A');
    let _running = job().try_admit().unwrap();
    let _waiting = [(); 2].map(|()| Task::waiting(job().reserve()));
    assert_eq!(job().try_admit().unwrap_err().retry_after(), Some(ms(300)));
}

#[test]
fn idle_slots_are_places_for_keyed_jobs_only_while_they_wait_for_the_pools_tokens() {
    let accepted = |rate: Option<Quota>, is_paused| {
        let pool: Keyed = Sim::default()
            .builder(5)
            .max_queued(1)
            .build()
            .keyed(PerKey::new(1));
        let _running = ['A', 'B'].map(|key| pool.job().key(&key).try_reserve().unwrap());
        if let Some(rate) = rate {
            pool.pool().set_rate(rate.starting_empty());
        }
        if is_paused {
            pool.pool().pause();
        }
        let keys = if rate.is_some() { "CDEFGH" } else { "AB" };
        let jobs = keys
            .chars()
            .map(|key| Task::new(pool.job().key(&key).reserve()));
        Vec::from_iter(jobs.filter_map(|mut job| job.poll().is_pending().then_some(job))).len()
    };
    let rate = Some(Quota::per_second(1));
    assert_eq!(accepted(None, false), 1);
    assert_eq!(accepted(rate, false), 1 + 3);
    assert_eq!(accepted(rate, true), 1);
}
