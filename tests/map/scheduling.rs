//! When each job starts.

use std::{
    cell::{Cell, RefCell},
    future::{pending, ready},
};

use futures_util::{
    StreamExt,
    future::{join, join_all, join3},
    stream,
};
use permit_pool::{Backoff, Pool, PoolError, Priority, Quota, Retry};

use crate::support::*;

/// The earliest starts that keep the inputs' order, the limit and the window.
fn ideal_starts(jobs: &[(u64, u32)], limit: u32, window: usize, in_order: bool) -> Vec<u64> {
    let mut starts: Vec<u64> = Vec::new();
    for &(_, weight) in jobs {
        let ends: Vec<_> = starts
            .iter()
            .zip(jobs)
            .map(|(start, job)| start + job.0)
            .collect();
        let fits = |&time: &u64| {
            let running = || (0..ends.len()).filter(|&job| ends[job] > time);
            let unyielded = if in_order {
                running().next().map_or(0, |first| ends.len() - first)
            } else {
                running().count()
            };
            unyielded < window && running().map(|job| jobs[job].1).sum::<u32>() + weight <= limit
        };
        let earliest = starts.last().copied().unwrap_or(0);
        starts.push(
            ends.iter()
                .map(|&end| end.max(earliest))
                .chain([earliest])
                .filter(fits)
                .min()
                .unwrap(),
        );
    }
    starts
}

#[test]
fn each_job_starts_when_an_ideal_scheduler_would_start_it() {
    for seed in 0..many(600) as u64 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (limit, window, heaviest) = (random.u32(1..8), random.usize(1..14), random.u32(1..8));
        let job = |_| {
            (
                random.u64(..6) * if random.u8(..8) == 0 { 20 } else { 1 },
                random.u32(1..=heaviest.min(limit)),
            )
        };
        let jobs: Vec<_> = (0..40).map(job).collect();
        for form in ["vec", "ordered", "unordered", "for_each", "inline"] {
            let (sim, pool, starts) = (
                Sim::default(),
                Pool::new(limit as usize),
                RefCell::new(Vec::new()),
            );
            let start = |&(length, _): &(u64, u32)| {
                starts.borrow_mut().push(sim.millis());
                sim.work(length)
            };
            let map = pool.map(&jobs, start).weight_by(|job| job.1).window(window);
            match form {
                "vec" => drop(sim.run(map)),
                "ordered" => _ = sim.run(map.ordered().count()),
                "unordered" => _ = sim.run(map.unordered().count()),
                "for_each" => sim.run(map.for_each(|_| async {})),
                _ => _ = sim.run(map.inline::<5>().count()),
            }
            let window = if form == "inline" {
                window.min(5)
            } else {
                window
            };
            let ideal = ideal_starts(&jobs, limit, window, matches!(form, "vec" | "ordered"));
            assert_eq!(starts.into_inner(), ideal, "seed {seed}, {form}");
            assert_idle(&pool);
        }
    }
}

#[test]
#[cfg_attr(miri, ignore = "too slow")]
fn the_default_window_is_bounded_for_a_stream_and_not_for_a_vec() {
    let first_hangs = |n| async move {
        if n == 0 {
            pending().await
        }
    };
    for (limit, held) in [(2, 1024), (100, 12_800), (Pool::MAX_LIMIT, 65_536)] {
        let pool = Pool::new(limit);
        assert!(
            Task::waiting(pool.map(0.., first_hangs).ordered().next())
                .settle()
                .is_none()
        );
        assert_eq!(pool.stats().completed, held);
    }
    let pool = Pool::new(2);
    assert!(
        Task::waiting(pool.map(0..5000, first_hangs))
            .settle()
            .is_none()
    );
    assert_eq!(pool.stats().completed, 4999);
}

#[test]
fn maps_and_loose_jobs_share_the_limit_and_take_turns() {
    let (sim, pool, gauge) = (&Sim::default(), Pool::new(4), &Gauge::default());
    let job = |_| async {
        let _inside = gauge.enter(1);
        sim.work(10).await
    };
    let loose = join_all((0..3).map(|n| pool.spawn_limited(job(n))));
    let (first, second, loose) = sim.run(join3(
        pool.map(0..100, job).into_future(),
        pool.map(0..100, job).unordered().collect::<Vec<_>>(),
        loose,
    ));
    assert_eq!((gauge.peak(), sim.millis()), (4, 510));
    assert!(loose.iter().all(|start| start.unwrap() <= 20));
    for starts in [first, second] {
        let starts: Vec<_> = starts.into_iter().map(Result::unwrap).collect();
        assert!(
            starts[0] <= 10 && starts.windows(2).all(|pair| pair[1] <= pair[0] + 30),
            "{starts:?}"
        );
    }
}

#[test]
fn a_map_follows_a_resize_and_a_pause_and_never_sees_a_full_queue() {
    let (sim, pool) = (Sim::default(), Pool::builder(1).max_queued(0).build());
    let steer = async {
        sim.work(5).await;
        pool.pause();
        pool.set_limit(3);
        sim.work(2).await;
        pool.resume();
        sim.work(1).await;
        pool.set_limit(1);
    };
    let (starts, ()) = sim.run(join(pool.map(0..5, |_| sim.work(10)).into_future(), steer));
    assert_eq!(starts, [0, 7, 7, 17, 27].map(Ok));
}

#[test]
fn an_urgent_map_goes_first() {
    let (sim, pool) = (Sim::default(), Pool::new(1));
    let loose = join_all([(); 3].map(|()| pool.spawn_limited(sim.work(10))));
    let urgent = pool
        .job()
        .priority(Priority::High)
        .map(0..2, |_| sim.work(10));
    assert_eq!(
        sim.run(join(loose, urgent.into_future())).1,
        [Ok(10), Ok(20)]
    );
}

#[test]
fn inputs_that_arrive_late_start_at_once_and_no_slot_is_held_for_them() {
    let (sim, pool) = (Sim::default(), Pool::new(2));
    let arrivals = stream::iter([5, 100]).then(|gap| sim.work(gap));
    let watch = async {
        sim.work(50).await;
        pool.stats().running
    };
    let map = pool.map_stream(arrivals, |_| sim.work(10));
    assert_eq!(
        sim.run(join(map.into_future(), watch)),
        (vec![Ok(5), Ok(105)], 0)
    );
}

#[test]
fn a_rate_and_timeouts_apply_to_each_job() {
    let sim = Sim::default();
    let pool = Pool::builder(9)
        .clock(sim.clock())
        .rate(Quota::per_second(10).burst(2))
        .build();
    let results = sim.run(
        pool.job()
            .timeout(ms(50))
            .map([10, 60, 10, 10], |n| sim.work(n))
            .ordered()
            .collect::<Vec<_>>(),
    );
    assert_eq!(results, [Ok(0), Err(PoolError::Timeout), Ok(100), Ok(200)]);

    let sim = Sim::default();
    let pool = sim.pool(1);
    let results = sim.run(
        pool.job()
            .queue_timeout(ms(100))
            .map([150, 1, 1], |n| sim.work(n)),
    );
    assert_eq!(results, [Ok(0), Err(PoolError::QueueTimeout), Ok(150)]);
    assert_idle(&pool);
}

#[test]
fn other_inputs_use_the_slot_while_a_job_backs_off() {
    let sim = &Sim::default();
    let pool = sim.pool(1);
    let retry = Retry::new(Backoff::exponential(ms(25)).jitter(false));
    let job = |fails_before| async move {
        Some(sim.work(10).await)
            .filter(|&at| at >= fails_before)
            .ok_or(sim.millis())
    };
    let results = sim.run(pool.map([1, 0, 0, 0, 0, 0, 999], job).retry(retry));
    assert_eq!(
        results,
        [Ok(50), Ok(10), Ok(20), Ok(30), Ok(40), Ok(60), Err(175)].map(Ok)
    );
    assert_eq!(pool.stats().completed, 7);
}

#[test]
fn jobs_between_attempts_count_against_the_window() {
    let (sim, started) = (Sim::default(), Cell::new(0));
    let pool = sim.pool(2);
    let retry = Retry::new(Backoff::exponential(ms(25)).jitter(false));
    let fail = |_| {
        started.set(started.get() + 1);
        ready(Err::<(), ()>(()))
    };
    let map = || pool.map(0.., fail).retry(retry);
    assert!(
        Task::waiting(map().window(7).unordered().next())
            .settle()
            .is_none()
    );
    assert_eq!(started.take(), 7);
    assert!(Task::waiting(map().unordered().next()).settle().is_none());
    assert_eq!(started.take(), 1024);
    assert_idle(&pool);
}

#[test]
#[cfg_attr(miri, ignore = "too slow")]
fn a_job_that_is_tried_again_gives_its_room_in_the_window_back() {
    let sim = Sim::default();
    let pool = sim.pool(2);
    let retry = Retry::new(Backoff::exponential(ms(25)).jitter(false)).attempts(2);
    let map = pool.map(0..2048, |n| ready(Err::<(), _>(n))).retry(retry);
    assert_eq!((sim.run(map).len(), sim.millis()), (2048, 50));
}
