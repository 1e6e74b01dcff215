//! Retries whose last attempt keeps its slot.

use std::{future::ready, time::Duration};

use permit_pool::{KeyedPool, Meter, Outcome, PerKey, PoolError, Quota, Report};

use crate::{AT_ONCE, support::*};

const TOKENS: Meter = Meter::new("tokens");
const HUNDRED: Quota = Quota::fixed_window(100, Duration::from_secs(3600));

#[test]
fn the_last_failure_keeps_its_slot_and_its_delay_counts_at_once() {
    let sim = Sim::default();
    let pool = sim.pool(2);
    let report = |_: &Result<(), u8>| Report::new(Outcome::Overload).retry_after(ms(1000));
    let job = pool.job().report(report).retry(AT_ONCE, || ready(Err(7)));
    let (output, slot) = sim.run(job.keep_slot()).unwrap();
    assert_eq!(
        (output, sim.millis(), pool.paused_for()),
        (Err(7), 2000, Some(ms(1000)))
    );
    let stats = pool.stats();
    assert_eq!(
        (stats.running, stats.overloaded, stats.completed),
        (1, 2, 0)
    );

    sim.0.advance(ms(400));
    drop(slot);
    let stats = pool.stats();
    assert_eq!(
        (stats.overloaded, stats.retries, stats.completed),
        (3, 2, 1)
    );
    assert_eq!(pool.paused_for(), Some(ms(600)));
    assert_idle(&pool);
}

#[test]
fn a_refund_starts_a_waiter_while_the_slot_is_kept_and_counts_once() {
    let sim = Sim::default();
    let pool = sim.builder(9).meter(TOKENS, HUNDRED).build();
    let keys: KeyedPool<u8, _> = pool.keyed(PerKey::new(2).meter(TOKENS, HUNDRED));
    let job = || keys.job().key(&1).cost(TOKENS, 80);
    let (reply, replied) = smol::channel::bounded(1);
    let first = job()
        .report(|_: &Result<(), _>| Report::new(Outcome::Success).cost(TOKENS, 10))
        .retry(AT_ONCE, || replied.recv());
    let mut first = Task::waiting(first.keep_slot());
    let mut second = Task::waiting(job().reserve());

    reply.try_send(()).unwrap();
    let (_, kept) = first.finish().unwrap();
    drop(first);
    assert!(second.is_woken());
    let second = second.finish().unwrap();
    assert_eq!(keys.key_stats(&1).running, 2);
    drop((kept, second));
    assert_eq!(keys.key_stats(&1).meter(TOKENS), Some(10));
    assert_eq!(keys.pool().meter_available(TOKENS).ok(), Some(10));
    assert_idle(keys.pool());
}

#[test]
fn a_last_attempt_that_times_out_keeps_nothing() {
    let sim = Sim::default();
    let pool = sim.pool(1);
    let job = pool
        .job()
        .timeout(ms(10))
        .retry(AT_ONCE, std::future::pending::<Result<(), ()>>);
    assert_eq!(sim.run(job.keep_slot()).unwrap_err(), PoolError::Timeout);
    assert_eq!(pool.stats().overloaded, 3);
    assert_idle(&pool);
}
