//! What an attempt's end feeds back.

use std::{cell::Cell, future::ready};

use futures_util::future::{join, join_all};
use permit_pool::{Adaptive, Outcome, PoolError, RetryBudget, tower::PoolLayer};
use tower::{Layer, ServiceExt, service_fn};

use crate::{AT_ONCE, MINUTE_APART, support::*};

#[test]
fn an_err_is_a_failure_wherever_the_pool_knows_that_it_holds_a_result() {
    for way in ["retry", "retry with a timeout", "map", "tower"] {
        let sim = &Sim::default();
        let pool = sim
            .builder(10)
            .adaptive(Adaptive::aimd(2..=200))
            .build()
            .shared();
        let fail = || async { Err::<(), _>(sim.work(10).await.to_string()) };
        let service = PoolLayer::new(pool.clone()).layer(service_fn(|()| fail()));
        match way {
            "retry" => drop(sim.run(join_all((0..300).map(|_| pool.retry(AT_ONCE, fail))))),
            "map" => drop(sim.run(pool.map(0..300, |_| fail()).retry(AT_ONCE))),
            "tower" => drop(sim.run(join_all((0..900).map(|_| service.clone().oneshot(()))))),
            _ => drop(sim.run(join_all(
                (0..300).map(|_| pool.job().timeout(ms(99)).retry(AT_ONCE, fail)),
            ))),
        }
        let stats = pool.stats();
        assert_eq!(
            (stats.limit, stats.failed, stats.error_rate),
            (10, 900, 1.0),
            "{way}"
        );
    }
}

#[test]
fn an_ok_is_a_success_and_the_users_own_outcome_wins() {
    let sim = &Sim::default();
    let pool = sim.pool(1);
    sim.run(pool.retry(AT_ONCE, || ready(Ok::<(), ()>(()))))
        .unwrap()
        .unwrap();
    let job = pool.job().outcome(|_| Outcome::Overload);
    sim.run(job.retry(AT_ONCE, || ready(Err::<(), ()>(()))))
        .unwrap()
        .unwrap_err();
    let stats = pool.stats();
    assert_eq!((stats.succeeded, stats.failed, stats.overloaded), (1, 0, 3));
}

#[test]
fn a_retry_can_decline_to_repeat_a_timeout() {
    let sim = &Sim::default();
    let (pool, retry) = (sim.pool(1), AT_ONCE.after_timeout(false));
    let (job, slow) = (pool.job().timeout(ms(50)), || async {
        Ok::<_, ()>(sim.work(60).await)
    });
    assert_eq!(
        sim.run(sim.timed(job.clone().retry(retry, slow))),
        (Err(PoolError::Timeout), 50)
    );
    assert_eq!(
        sim.run(sim.timed(job.map([()], |()| slow()).retry(retry))),
        (vec![Err(PoolError::Timeout)], 100)
    );
    assert_eq!(
        sim.run(pool.retry(retry, || ready(Err::<(), ()>(())))),
        Ok(Err(()))
    );
    assert_eq!(pool.stats().retries, 2);
}

#[test]
fn stats_show_jobs_between_attempts_and_the_retries_made() {
    let sim = &Sim::default();
    let (pool, retry) = (sim.pool(10), MINUTE_APART.attempts(2));
    let fail = || ready(Err::<(), ()>(()));
    let jobs = || {
        join(
            join_all((0..600).map(|_| pool.retry(retry, fail))),
            pool.map(0..400, |_| fail()).retry(retry).into_future(),
        )
    };
    let (_, during) = sim.run(join(jobs(), sim.call_at(1000, || pool.stats())));
    assert_eq!(
        (during.between_attempts, during.queued, during.retries),
        (1000, 0, 0)
    );
    assert_eq!(
        (pool.stats().between_attempts, pool.stats().retries),
        (0, 1000)
    );
    sim.run_until(61_000, jobs());
    assert_eq!(
        (pool.stats().between_attempts, pool.stats().cancelled),
        (0, 1000)
    );
}

#[test]
fn a_retry_budget_keeps_an_outage_from_multiplying_the_load() {
    for (earlier_successes, most) in [(0, 1110), (many(1_000_000), 1119)] {
        let (sim, attempts) = (&Sim::default(), &Cell::new(0));
        let pool = sim
            .builder(20)
            .retry_budget(RetryBudget::new(10, 10))
            .build();
        let retry = AT_ONCE.attempts(5);
        sim.run(
            pool.map(0..earlier_successes, |_| ready(Ok::<(), ()>(())))
                .retry(retry)
                .for_each(|_| ready(())),
        );
        let fail = |n| async move {
            attempts.set(attempts.get() + 1);
            sim.work(10).await;
            Err::<(), _>(n)
        };
        let results = sim.run(pool.map(0..1000, fail).retry(retry));
        assert!(results.into_iter().eq((0..1000).map(|n| Ok(Err(n)))));
        assert_eq!(attempts.get(), most);
    }
}
