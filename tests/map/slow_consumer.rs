//! Time that a stream spends with its consumer counts against none of its jobs' limits.

use std::future::pending;

use futures_util::{Stream, StreamExt, future::join};
use permit_pool::{
    Backoff, KeyedPool, PerKey,
    PoolError::{QueueTimeout, Timeout},
    Retry,
};

use crate::{for_each_stream, support::*};

/// Feeds a stage that takes 2 s an item.
async fn feed<T>(sim: &Sim, stream: impl Stream<Item = T>) -> Vec<T> {
    let stage = |item| async {
        sim.work(2000).await;
        item
    };
    stream.then(stage).collect().await
}

/// Five short sleeps, of which later jobs' are longer.
async fn naps(sim: &Sim, n: u64) -> u64 {
    for _ in 0..5 {
        sim.work(10 + n).await;
    }
    n
}

#[test]
fn jobs_do_not_time_out_meanwhile() {
    let all = Vec::from_iter((0..6).map(Ok));
    for_each_stream!(
        {
            let sim = &Sim::default();
            let pool = sim.pool(2);
        },
        results = pool.job().timeout(ms(1000)).map(0..6, |n| naps(sim, n)),
        {
            let mut results = sim.run(feed(sim, results));
            results.sort_by_key(|result| result.ok());
            assert_eq!(results, all);
        }
    );
    for_each_stream!(
        {
            let sim = &Sim::default();
            let pool: KeyedPool<u64, _> = sim.pool(2).keyed(PerKey::new(1));
            let job = pool.job().timeout(ms(1000));
        },
        results = job.map(0..6, |n| naps(sim, n)).key_by(|n| n % 2),
        {
            let mut results = sim.run(feed(sim, results));
            results.sort_by_key(|result| result.ok());
            assert_eq!(results, all);
        }
    );
}

#[test]
fn a_job_that_hangs_gets_its_whole_timeout_and_no_more() {
    for_each_stream!(
        {
            let sim = &Sim::default();
            let pool = sim.pool(2);
            let work = |n| async move {
                match n {
                    0 => sim.work(300).await,
                    _ => pending().await,
                }
            };
        },
        results = pool.job().timeout(ms(1000)).map(0..2, work),
        {
            let results = results.map(|result| (result, sim.millis()));
            assert_eq!(
                sim.run(feed(sim, results)),
                [(Ok(0), 300), (Err(Timeout), 3000)]
            );
        }
    );
}

#[test]
fn a_job_that_starts_afterwards_gets_no_more_than_its_timeout() {
    for_each_stream!(
        {
            let sim = &Sim::default();
            let pool = sim.pool(1);
        },
        results = pool.job().timeout(ms(1000)).map(0..3, |_| pending::<()>()),
        {
            let times = results.map(|_| sim.millis());
            assert_eq!(sim.run(feed(sim, times)), [1000, 4000, 7000]);
        }
    );
}

#[test]
fn an_inputs_queue_timeout_stands_still() {
    // The second input waits from 0, the consumer is busy from 300 to 2300, and the pause ends at `end`.
    for (end, second) in [(3000, Ok(3000)), (3001, Err(QueueTimeout))] {
        for is_keyed in [false, true] {
            let sim = &Sim::default();
            let pool: KeyedPool<u8, _> = sim.pool(1).keyed(PerKey::new(1));
            let job = pool.job().queue_timeout(ms(1000));
            let map = job.map(0..2, |_| sim.work(300));
            let results = match is_keyed {
                true => map.key_by(|_| 1).unordered().left_stream(),
                false => map.unordered().right_stream(),
            };
            let pause = async { pool.pool().pause_for(ms(end)) };
            assert_eq!(sim.run(join(feed(sim, results), pause)).0, [Ok(0), second]);
        }
    }
}

#[test]
fn a_retrys_time_limit_stands_still_and_its_backoff_does_not() {
    let retry = Retry::new(Backoff::exponential(ms(400)).jitter(false))
        .attempts(9)
        .time_limit(ms(1000));
    for_each_stream!(
        {
            let sim = &Sim::default();
            let pool = sim.pool(2);
            let tries = &std::cell::RefCell::new(Vec::new());
            let work = |n| async move {
                if n == 0 {
                    return Ok(sim.work(100).await);
                }
                tries.borrow_mut().push(sim.millis());
                Err(())
            };
        },
        results = pool.map(0..2, work).retry(retry),
        {
            assert_eq!(sim.run(feed(sim, results)), [Ok(Ok(0)), Ok(Err(()))]);
            assert_eq!(*tries.borrow(), [0, 2100, 2900]);
        }
    );
}
