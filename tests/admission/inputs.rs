//! No input is lost, and no stop waits for inputs that may never end.

use std::{
    cell::{Cell, RefCell},
    future::ready,
};

use futures_util::{StreamExt, future::join, stream};
use permit_pool::{KeyedPool, PerKey, Pool, PoolError::*};

use crate::support::*;

#[test]
fn each_input_is_started_handed_back_or_still_in_the_source() {
    for (has_keys, by_key, pulled) in [(false, false, 2), (true, false, 2), (true, true, 4)] {
        for (stop, error) in [
            ("close", Closed),
            ("shutdown", Closed),
            ("clear", Cleared),
            ("signal", Cancelled),
        ] {
            let (sim, mut source, mut unstarted) = (&Sim::default(), 0..5, Vec::new());
            let pool = sim.pool(1).shared();
            let keyed = has_keys.then(|| pool.keyed::<u32>(PerKey::new(1)));
            let signal = sim.work(if stop == "signal" { 5 } else { 99 });
            macro_rules! map {
                ($job:expr) => {
                    $job.cancel_on(signal)
                        .map(&mut source, |_| sim.work(10))
                        .label_by(|&n| n)
                        .on_unstarted(|n| unstarted.push(n))
                };
            }
            let steer = sim.call_at(5, || match stop {
                "close" => pool.close(),
                "shutdown" => pool.shutdown(),
                "clear" => pool.clear(),
                _ => {}
            });
            let results = match keyed.filter(|_| by_key) {
                Some(keyed) => {
                    let map = map!(keyed.job()).look_ahead(3).key_by(|&n| n / 3);
                    map.ordered().left_stream()
                }
                None => map!(pool.job()).ordered().right_stream(),
            };
            let (results, ()) = sim.run(join(results.collect::<Vec<_>>(), steer));
            let first = (
                0,
                if stop == "signal" {
                    Err(Cancelled)
                } else {
                    Ok(0)
                },
            );
            let expected = [first]
                .into_iter()
                .chain((1..pulled).map(|n| (n, Err(error))));
            assert_eq!(results, Vec::from_iter(expected), "{stop}");
            assert_eq!(
                (unstarted, source),
                (Vec::from_iter(1..pulled), pulled..5),
                "{stop}"
            );
            assert_idle(&pool);
        }
    }
}

#[test]
fn a_dropped_map_hands_back_what_it_had_looked_ahead_at() {
    let (sim, mut source, mut unstarted) = (&Sim::default(), 0..9, Vec::new());
    let pool: KeyedPool<u32, _> = sim.pool(1).keyed(PerKey::new(1));
    let map = pool
        .map(&mut source, |_| sim.work(10))
        .key_by(|_| 0)
        .look_ahead(5);
    drop(Task::waiting(map.on_unstarted(|n| unstarted.push(n))));
    assert_eq!((unstarted, source), (vec![1, 2, 3, 4, 5], 6..9));
    assert_idle(pool.pool());
}

#[test]
fn a_vec_labels_and_hands_back_refused_inputs_and_all_the_rest() {
    let (sim, mut unstarted) = (&Sim::default(), Vec::new());
    let pool = sim.pool(2);
    let map = pool
        .job()
        .timeout(ms(20))
        .map([1, 9, 2, 1, 1], |_| sim.work(50))
        .weight_by(|&weight| weight);
    let map = map
        .label_by(Clone::clone)
        .on_unstarted(|weight| unstarted.push(weight));
    let (results, ()) = sim.run(join(map.into_future(), sim.call_at(5, || pool.close())));
    assert!(matches!(
        results[..],
        [
            (1, Err(Timeout)),
            (9, Err(TooHeavy { .. })),
            (2, Err(Closed)),
            (1, Err(Closed)),
            (1, Err(Closed))
        ]
    ));
    assert_eq!(unstarted, [9, 2, 1, 1]);
}

#[test]
fn a_signal_ends_a_vec_of_inputs_that_never_end() {
    let (sim, pool) = (&Sim::default(), Pool::new(2));
    let open = stream::iter([0]).chain(stream::pending());
    assert_eq!(
        sim.run(pool.job().cancel_on(sim.work(5)).map_stream(open, ready)),
        [Ok(0), Err(Cancelled)]
    );
    let endless = pool
        .job()
        .cancel_on(sim.work(5))
        .map(0u64.., |_| sim.work(10));
    assert_eq!(sim.run(endless), [Err(Cancelled); 3]);
    pool.close();
    assert_eq!(now(pool.map(0u64.., ready)), [Err(Closed)]);
}

#[test]
fn skipping_many_inputs_yields_to_the_executor() {
    let (pool, pulled) = (Pool::new(2), Cell::new(0));
    let inputs = (0..1000).inspect(|_| pulled.set(pulled.get() + 1));
    let mut map = Task::waiting(pool.job().cancel_on(ready(())).map(inputs, ready));
    assert_eq!(pulled.get(), 129);
    assert_eq!(map.finish(), [Err(Cancelled); 1000]);
}

#[test]
fn an_ordered_body_keeps_the_jobs_running_and_may_borrow_mutably() {
    let (sim, pool, starts) = (&Sim::default(), Pool::new(2), &RefCell::new(Vec::new()));
    let job = |millis| async move {
        starts.borrow_mut().push(sim.millis());
        sim.work(millis).await;
        millis
    };
    let mut seen = Vec::new();
    let body = async |millis: Result<u64, _>| {
        seen.push((millis.unwrap(), sim.work(100).await));
        if seen.len() == 4 { Err("full") } else { Ok(()) }
    };
    let ended = sim.run(
        pool.map([30, 10, 11, 12, 13, 999], job)
            .try_for_each_ordered(body),
    );
    assert_eq!(
        (ended, starts.take()),
        (Err("full"), vec![0, 0, 10, 21, 30, 33])
    );
    assert_eq!(seen, [(30, 30), (10, 130), (11, 230), (12, 330)]);
    assert_idle(&pool);
}
