//! Errors, panics, drops, signals, `close` and `clear`.

use std::future::ready;

use futures_util::{StreamExt, future::join, stream};
use permit_pool::{
    Backoff, Pool,
    PoolError::{self, *},
    Retry,
};

use crate::{for_each_stream, support::*};

type Stop = fn(&Pool);

const STOPS: [(Stop, PoolError); 2] = [(Pool::close, Closed), (Pool::clear, Cleared)];

#[test]
fn the_first_error_drops_the_rest_before_control_returns() {
    let (sim, pool, gauge) = (&Sim::default(), Pool::new(3), &Gauge::default());
    let job = |n: u64| async move {
        let _inside = gauge.enter(1);
        sim.work(if n == 1 { 5 } else { 100 }).await;
        if n == 1 { Err(n) } else { Ok(n) }
    };
    // The futures are kept, so that their drops cannot be what frees the slots.
    let mut fail_fast = Box::pin(pool.map(0.., job).fail_fast());
    assert_eq!(sim.run(&mut fail_fast), Ok(Err(1)));
    assert_idle(&pool);
    let mut try_each = Box::pin(
        pool.map(0.., job)
            .try_for_each(|result| ready(result.unwrap().map(drop))),
    );
    assert_eq!(sim.run(&mut try_each), Err(1));
    assert_idle(&pool);
    assert_eq!(
        (sim.millis(), gauge.inside(), pool.stats().cancelled),
        (10, 0, 4)
    );
    assert!(matches!(
        now(pool.job().weight(4).map(0.., job).fail_fast()),
        Err(TooHeavy { .. })
    ));
}

#[test]
fn a_panic_anywhere_gives_every_slot_back_at_once() {
    for place in ["inputs", "weight", "f", "job", "body"] {
        let (sim, pool) = (&Sim::default(), Pool::new(3));
        let check = move |here, n: u64| assert!((here, n) != (place, 4), "planted");
        let job = |n| {
            check("f", n);
            async move {
                sim.work(10 + n).await;
                check("job", n);
                n
            }
        };
        let map = pool
            .map((0..).inspect(|&n| check("inputs", n)), job)
            .weight_by(|&n| {
                check("weight", n);
                1
            });
        let mut kept = Box::pin(map.for_each(|n| {
            check("body", n.unwrap());
            ready(())
        }));
        assert_eq!(panic_message(|| sim.run(&mut kept)), "planted");
        assert_idle(&pool);
    }
    for_each_stream!(
        {
            let (sim, pool) = (&Sim::default(), Pool::new(3));
        },
        results = pool.map(0.., |n| async move { assert!(sim.work(9 - n).await > 0) }),
        {
            panic_message(|| sim.run(results.next()));
            assert_idle(&pool);
            assert_eq!(now(results.next()), None);
        }
    );
}

#[test]
fn dropping_a_map_gives_every_slot_and_its_place_back() {
    for_each_stream!(
        {
            let (sim, pool) = (Sim::default(), Pool::new(3));
        },
        results = pool.map(0.., |_| sim.work(10)),
        {
            drop(Task::waiting(results.next()));
            drop(results);
            assert_idle(&pool);
            assert_eq!((pool.stats().cancelled, sim.0.next_deadline()), (3, None));
        }
    );
}

#[test]
fn close_and_clear_deliver_what_was_running_and_then_the_error() {
    for (stop, error) in STOPS {
        let (sim, pool) = (Sim::default(), Pool::new(2));
        let stop_soon = async {
            sim.work(5).await;
            stop(&pool);
        };
        let (results, _) = sim.run(join(
            pool.map(0..5, |_| sim.work(10)).into_future(),
            stop_soon,
        ));
        assert_eq!(results, [Ok(0), Ok(0), Err(error), Err(error), Err(error)]);

        for_each_stream!(
            {
                let (sim, pool) = (Sim::default(), Pool::new(2));
            },
            results = pool.map(10.., |n| sim.work(n)),
            {
                // Between two items, when the map has no place in the queue.
                assert_eq!(sim.run(results.next()), Some(Ok(0)));
                stop(&pool);
                assert_eq!(sim.run(results.collect::<Vec<_>>()), [Ok(0), Err(error)]);
                assert_idle(&pool);
            }
        );
    }
}

#[test]
fn a_vec_has_one_error_for_all_the_rest_of_endless_inputs() {
    // After a skip, the `size_hint` starts a little short of `usize::MAX`.
    for skipped in [0, 5] {
        let pool = Pool::new(1);
        let inputs = (0..).skip(skipped).inspect(|&n| assert!(n < 100));
        let results = now(pool.map(inputs, |n: usize| {
            pool.close();
            ready(n)
        }));
        assert_eq!(results, [Ok(skipped), Err(Closed)]);
    }
}

#[test]
fn a_stop_is_no_error_if_every_input_had_started_and_ends_a_wait_for_inputs() {
    for (stop, error) in STOPS {
        let (sim, pool) = (Sim::default(), Pool::new(2));
        let mut all_started = Task::waiting(
            pool.map(0..2, |_| async { Ok::<_, ()>(sim.work(10).await) })
                .fail_fast(),
        );
        let mut seen = Vec::new();
        let mut no_inputs = Task::waiting(
            pool.map_stream(stream::pending(), ready::<()>)
                .for_each(|r| {
                    seen.push(r);
                    ready(())
                }),
        );
        stop(&pool);
        sim.0.advance(ms(10));
        assert_eq!(all_started.finish(), Ok(Ok(vec![0, 0])));
        assert!(no_inputs.poll().is_ready());
        drop(no_inputs);
        assert_eq!(seen, [Err(error)]);
    }
}

#[test]
fn a_map_made_after_a_stop_fails_only_if_the_pool_is_closed() {
    let pool = Pool::new(1);
    pool.clear();
    assert_eq!(now(pool.map(0..2, ready)), [Ok(0), Ok(1)]);
    pool.close();
    assert_eq!(now(pool.map(0..2, ready)), [Err(Closed); 2]);
    assert_eq!(
        now(pool.map(0..2, |n| ready(Ok::<_, ()>(n))).fail_fast()),
        Err(Closed)
    );
}

#[test]
fn a_signal_cancels_each_job_in_its_place() {
    for (inputs, cancelled) in [(3, 2), (6, 5)] {
        let (sim, pool) = (Sim::default(), Pool::new(2));
        let results = sim.run(
            pool.job()
                .cancel_on(sim.work(15))
                .map(0..inputs, |n| sim.work(10 + n * 10)),
        );
        assert_eq!(
            (results[0], &results[1..]),
            (Ok(0), &vec![Err(Cancelled); cancelled][..])
        );
        assert_eq!((sim.millis(), pool.stats().cancelled), (15, 2));
        assert_idle(&pool);
    }
    let pool = Pool::new(2);
    assert_eq!(
        now(pool.job().cancel_on(ready(())).map(0..2, ready)),
        [Err(Cancelled); 2]
    );
    assert_eq!(
        now(pool
            .job()
            .cancel_on(ready(()))
            .map(0.., ready)
            .unordered()
            .collect::<Vec<_>>()),
        [Err(Cancelled)]
    );
}

#[test]
fn a_signal_is_no_error_if_there_was_nothing_to_cancel() {
    let pool = Pool::new(2);
    let map = pool.job().cancel_on(ready(())).map(0..0, ready);
    assert_eq!(now(map.unordered().next()), None);
}

#[test]
fn retries_outlast_close_but_not_clear() {
    for (closes, expected, end) in [(true, Ok(Ok(100)), 100), (false, Err(Cleared), 0)] {
        let sim = Sim::default();
        let pool = sim.pool(1);
        let retry = Retry::new(Backoff::exponential(ms(100)).jitter(false));
        let map = pool
            .map([()], |()| {
                ready(Some(sim.millis()).filter(|&at| at > 0).ok_or(()))
            })
            .retry(retry);
        let stop = async {
            if closes {
                pool.close()
            } else {
                pool.clear()
            };
            pool.drain().await;
            sim.millis()
        };
        assert_eq!(
            sim.run(join(map.into_future(), stop)),
            (vec![expected], end)
        );
    }
}
