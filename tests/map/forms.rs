use std::{
    cell::{Cell, RefCell},
    future::ready,
};

use futures_util::{StreamExt, stream};
use permit_pool::{Backoff, Pool, PoolError, Retry, Semaphore, clock::TokioClock};

use crate::{for_each_stream, support::*};

#[test]
fn results_come_in_input_order_or_as_they_finish() {
    let lengths = [1000, 500, 800, 200];
    let sim = Sim::default();
    assert_eq!(
        sim.run(Pool::new(2).map(lengths, |n| sim.work(n))),
        [0, 0, 500, 1000].map(Ok)
    );
    assert_eq!(sim.millis(), 1300);

    let (pool, sim) = (Pool::new(2), &sim);
    let map = || {
        pool.map_stream(stream::iter(lengths), |n| async move {
            sim.work(n).await;
            n
        })
    };
    let finished = [500, 1000, 200, 800].map(Ok);
    assert_eq!(
        sim.run(map().ordered().collect::<Vec<_>>()),
        lengths.map(Ok)
    );
    assert_eq!(sim.run(map().unordered().collect::<Vec<_>>()), finished);
    assert_eq!(sim.run(map().inline::<2>().collect::<Vec<_>>()), finished);
    assert_eq!(
        sim.run(map().inline::<1>().collect::<Vec<_>>()),
        lengths.map(Ok)
    );
    let mut seen = Vec::new();
    sim.run(map().for_each(|result| {
        seen.push(result);
        ready(())
    }));
    assert_eq!(seen, finished);
    assert_eq!(pool.stats().completed, 20);
}

#[test]
fn no_inputs_are_ready_at_once_even_in_a_full_pool() {
    let pool = Pool::new(1);
    let _busy = pool.try_reserve().unwrap();
    let map = || pool.map([(); 0], |()| ready(Ok::<u8, ()>(0)));
    assert_eq!(now(map()), []);
    assert_eq!(now(map().fail_fast()), Ok(Ok(vec![])));
    now(map().for_each(|_| async { unreachable!() }));
    for_each_stream!({}, results = map(), {
        assert!(!results.is_terminated());
        assert_eq!(now(results.next()), None);
        assert!(results.is_terminated());
        assert_eq!(now(results.next()), None);
    });
}

#[test]
fn inputs_are_pulled_one_ahead_and_f_is_called_only_with_a_slot() {
    for_each_stream!(
        {
            let (sim, pool, pulled, called) =
                (Sim::default(), Pool::new(3), Cell::new(0), Cell::new(0));
            let inputs = (0..).inspect(|_| pulled.set(pulled.get() + 1));
            let job = |_| {
                called.set(called.get() + 1);
                sim.work(10)
            };
        },
        results = pool.map(inputs, job),
        {
            assert_eq!(pulled.get(), 0);
            let _waiting = Task::waiting(results.next());
            assert_eq!((pulled.get(), called.get(), pool.stats().queued), (4, 3, 1));
        }
    );
}

#[test]
fn the_consumer_of_a_stream_may_use_the_pool() {
    for_each_stream!(
        {
            let (sim, pool) = (Sim::default(), Pool::new(1));
        },
        results = pool.map(0..5, |_| sim.work(10)),
        {
            for round in 0..5 {
                assert_eq!(sim.run(results.next()), Some(Ok(round * 15)));
                assert_eq!(
                    sim.run(pool.spawn_limited(sim.work(5))),
                    Ok(round * 15 + 10)
                );
            }
        }
    );
    let (sim, pool) = (Sim::default(), Pool::new(1));
    sim.run(
        pool.map(0..5, |_| sim.work(10))
            .try_for_each(|_| pool.spawn_limited(ready(()))),
    )
    .unwrap();
}

#[test]
fn jobs_keep_running_while_a_body_waits_for_what_they_hold() {
    let (sim, pool, lock) = (&Sim::default(), Pool::new(4), &Semaphore::new(1));
    let locked = || async {
        let _permit = lock.acquire().await;
        sim.work(10).await;
    };
    sim.run(pool.map(0..4, |_| locked()).for_each(|_| locked()));
    assert_eq!(sim.millis(), 80);
}

#[test]
fn a_slow_body_holds_the_jobs_back_at_the_window() {
    let (sim, pool, starts) = (&Sim::default(), Pool::new(8), &RefCell::new(Vec::new()));
    let job = |_| {
        starts.borrow_mut().push(sim.millis());
        ready(())
    };
    sim.run(
        pool.map(0..6, job)
            .window(3)
            .for_each(|_| async { _ = sim.work(100).await }),
    );
    assert_eq!(*starts.borrow(), [0, 0, 0, 0, 100, 200]);
}

#[test]
fn the_size_hint_brackets_what_is_left() {
    for close_after in 0..8 {
        for_each_stream!(
            {
                let (sim, pool) = (Sim::default(), Pool::new(3));
            },
            results = pool.map([30, 10, 20, 5, 5, 5], |n| sim.work(n)),
            {
                let mut hints = vec![results.size_hint()];
                assert_eq!(hints[0], (1, Some(6)));
                while sim.run(results.next()).is_some() {
                    hints.push(results.size_hint());
                    if hints.len() == close_after {
                        pool.close();
                    }
                }
                for (left, (least, most)) in hints.into_iter().rev().enumerate() {
                    assert!(
                        (least..=most.unwrap()).contains(&left),
                        "{least} {left} {most:?}"
                    );
                }
            }
        );
    }
}

#[test]
fn each_input_can_have_its_own_weight() {
    let (sim, pool) = (Sim::default(), Pool::new(10));
    let results = sim.run(
        pool.map([6, 4, 11, 5, 0], |_| sim.work(10))
            .weight_by(|&weight| weight),
    );
    assert!(matches!(
        results[..],
        [
            Ok(0),
            Ok(0),
            Err(PoolError::TooHeavy {
                weight: 11,
                limit: 10,
                ..
            }),
            Ok(10),
            Ok(10)
        ]
    ));
    assert_eq!(
        sim.run(pool.job().weight(5).map(0..3, |_| sim.work(10))),
        [20, 20, 30].map(Ok)
    );
    assert_eq!(pool.stats().refused, 1);
}

#[test]
fn a_window_of_zero_is_refused_by_name() {
    let message = panic_message(|| drop(Pool::new(1).map([()], ready).window(0)));
    assert!(message.starts_with("a map's window must be from 1 to") && message.ends_with("is 0"));
}

#[tokio::test]
async fn every_form_is_send_with_borrowed_inputs_and_closures() {
    async fn measure(word: &str, extra: &usize) -> Result<usize, ()> {
        Ok(word.len() + extra)
    }
    let pool = Pool::builder(2).clock(TokioClock::new()).build().shared();
    let task = tokio::spawn(async move {
        let (words, extra) = (["a".to_owned(), String::new(), "bc".to_owned()], 10);
        let inputs = || words.iter().filter(|word| !word.is_empty());
        let (all, total) = ([Ok(Ok(11)), Ok(Ok(12))], &std::sync::Mutex::new(0));
        let retry =
            Retry::new(Backoff::exponential(ms(1))).when(|(): &()| permit_pool::Verdict::Stop);
        let borrowed: &Pool<_> = &pool;

        assert_eq!(pool.map(inputs(), |word| measure(word, &extra)).await, all);
        assert_eq!(
            borrowed
                .map(inputs(), |word| measure(word, &extra))
                .retry(retry)
                .await,
            all
        );
        assert_eq!(
            pool.map_stream(stream::iter(inputs()), |word| measure(word, &extra))
                .await,
            all
        );
        let weighed = pool
            .map(inputs(), |word| measure(word, &extra))
            .weight_by(|word| word.len() as u32);
        assert_eq!(weighed.fail_fast().await, Ok(Ok(vec![11, 12])));
        let mut ordered = borrowed
            .map(inputs(), |word| measure(word, &extra))
            .ordered();
        assert_eq!(ordered.next().await, Some(all[0]));
        let mut unordered = pool
            .map(inputs(), |word| async { measure(word, &extra).await })
            .unordered();
        assert_eq!(unordered.next().await, Some(all[0]));
        let mut inline = std::pin::pin!(
            pool.map(inputs(), |word| measure(word, &extra))
                .inline::<2>()
        );
        assert_eq!(inline.next().await, Some(all[0]));
        let add = |length: Result<Result<usize, ()>, _>| async move {
            *total.lock().unwrap() += length.unwrap().unwrap()
        };
        pool.map(inputs(), |word| measure(word, &extra))
            .for_each(add)
            .await;
        let timed = pool
            .job()
            .timeout(ms(1000))
            .map(inputs(), |word| measure(word, &extra));
        timed
            .try_for_each(|result| async move { result.map(drop) })
            .await
            .unwrap();
        *total.lock().unwrap()
    });
    assert_eq!(task.await.unwrap(), 23);
}
