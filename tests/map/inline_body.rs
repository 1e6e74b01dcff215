//! `for_each_inline`, whose jobs go on while its body awaits.

use std::cell::{Cell, RefCell};

use permit_pool::PoolError;

use crate::support::*;

#[test]
fn jobs_go_on_during_a_body_of_200_ms_until_n_results_wait() {
    let sim = Sim::default();
    let (pool, ends, mut bodies) = (sim.pool(2), RefCell::new(Vec::new()), Vec::new());
    let job = async |n| {
        sim.work(10).await;
        sim.work(10 + n).await;
        ends.borrow_mut().push(sim.millis());
        n
    };
    let map = pool.map(0..7, job);
    sim.run(map.for_each_inline::<4>(async |n| bodies.push((n.unwrap(), sim.work(200).await))));
    assert_eq!(ends.take(), [20, 21, 42, 44, 66, 245, 446]);
    assert_eq!(bodies, Vec::from_iter((0..7).map(|n| (n, 20 + 200 * n))));
    assert_idle(&pool);
}

#[test]
fn the_body_may_use_the_same_pool() {
    let sim = Sim::default();
    let (pool, mut starts) = (sim.pool(1), Vec::new());
    let map = pool.map(0..3, |_| sim.work(10));
    sim.run(map.for_each_inline::<2>(async |started| {
        starts.push((
            started.unwrap(),
            pool.spawn_limited(sim.work(1)).await.unwrap(),
        ));
    }));
    assert_eq!(starts, [(0, 20), (10, 31), (21, 32)]);
}

#[test]
fn no_result_is_lost_when_refusals_or_a_signal_come_during_the_body() {
    let sim = Sim::default();
    let (pool, mut results) = (sim.pool(2), Vec::new());
    let job = pool.job().cancel_on(sim.work(250));
    let map = job.map([1, 9, 9, 9, 2, 1, 1], |_| sim.work(10));
    let map = map.weight_by(|&weight| weight);
    sim.run(map.for_each_inline::<2>(async |result| {
        results.push(result.map_err(|error| matches!(error, PoolError::Cancelled)));
        sim.work(100).await;
    }));
    let (heavy, cancelled) = (Err(false), Err(true));
    assert_eq!(results, [heavy, heavy, Ok(0), heavy, Ok(200), cancelled]);
    assert_idle(&pool);
}

#[test]
fn the_first_error_drops_the_jobs_and_a_smaller_window_holds() {
    let sim = Sim::default();
    let (pool, started) = (sim.pool(8), Cell::new(0));
    let map = pool.map(1.., |n| {
        started.set(n);
        sim.work(10 * n)
    });
    let failing = map.window(2).try_for_each_inline::<8, _>(async |_| {
        sim.work(5).await;
        Err("full")
    });
    let result = sim.run(failing);
    assert_eq!((result, started.get(), sim.millis()), (Err("full"), 3, 15));
    assert_idle(&pool);
}
