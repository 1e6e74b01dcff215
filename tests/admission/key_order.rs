//! Which job goes next, where keys meet refunds, shares and steering.

use std::future::ready;

use futures_util::future::join3;
use permit_pool::{Meter, Outcome, PerKey, PoolError, Priority::*, Quota, Report};

use crate::{MINUTE_APART, keys::Keyed, support::*};

#[test]
fn a_refund_goes_to_an_urgent_job_that_waited_for_the_same_key() {
    const TOKENS: Meter = Meter::new("tokens");
    let pool = Sim::default().builder(5);
    let pool = pool.meter(TOKENS, Quota::per_hour(1).burst(10)).build();
    let pool: Keyed = pool.keyed(PerKey::new(1));
    let job = |cost| pool.job().cost(TOKENS, cost);
    let running = job(10).key(&'A').try_reserve().unwrap();
    let mut low = Task::waiting(job(4).priority(Low).reserve());
    let mut high = Task::waiting(job(4).priority(High).key(&'A').reserve());

    let report = Report::new(Outcome::Success).cost(TOKENS, 6);
    running.finish(report).unwrap();
    assert!(low.settle().is_none());
    assert!(high.finish().is_ok());
}

#[test]
fn a_slot_that_a_key_turns_back_costs_its_priority_nothing() {
    let pool = Sim::default().builder(1).shares(1, 1, 1).build();
    let pool: Keyed = pool.keyed(PerKey::new(1));
    let running = pool.job().try_reserve().unwrap();
    let mut keyed = Task::waiting(pool.job().priority(High).key(&'A').reserve());
    let mut high = Task::waiting(pool.job().priority(High).reserve());
    let mut low = Task::waiting(pool.job().priority(Low).reserve());

    drop(running);
    pool.pause_key_for(&'A', ms(10)).unwrap();
    assert!(keyed.settle().is_none());
    assert!(low.settle().is_none());
    assert!(high.finish().is_ok());
}

#[test]
fn a_maps_retry_that_waits_for_its_key_hears_that_it_is_too_heavy() {
    let sim = &Sim::default();
    let pool: Keyed = sim.pool(4).keyed(PerKey::new(2));
    let job = || pool.job().key(&'A');
    let failing = job().weight(2).map([()], |()| ready(Err::<(), ()>(())));
    let ((results, ended), ..) = sim.run(join3(
        sim.timed(failing.retry(MINUTE_APART)),
        sim.at(10, || job().spawn_limited(sim.work(100_000))),
        sim.call_at(61_000, || pool.pool().set_limit(1)),
    ));
    assert!(matches!(results[..], [Err(PoolError::TooHeavy { .. })]));
    assert_eq!(ended, 61_000);
}
