//! Steering reaches a job whatever it waits for.

use std::future::{pending, ready};

use futures_util::{
    StreamExt,
    future::{join, join_all, join3, join5},
    stream,
};
use permit_pool::{Denial, Pool, PoolError::*, Quota};

use crate::{MINUTE_APART, support::*};

#[test]
fn pause_and_clear_reach_jobs_that_wait_for_tokens() {
    let sim = &Sim::default();
    let pool = sim.builder(20).rate(Quota::per_second(10)).build();
    let jobs = join_all((0..40).map(|_| sim.timed(pool.spawn_limited(sim.work(10)))));
    let steer = async {
        sim.call_at(250, || pool.pause()).await;
        let stats = sim.call_at(5000, || pool.stats()).await;
        assert_eq!((stats.completed, stats.running, stats.queued), (3, 0, 37));
        pool.resume();
        sim.call_at(5250, || pool.clear()).await;
    };
    let (ends, ()) = sim.run(join(jobs, steer));
    let starts = [0, 100, 200, 5000, 5100, 5200];
    assert_eq!(ends[..6], starts.map(|start| (Ok(start), start + 10)));
    assert_eq!(ends[6..], [(Err(Cleared), 5250); 34]);
    assert_eq!(
        (pool.stats().refusals.cleared, sim.0.next_deadline()),
        (34, None)
    );
}

#[test]
fn steering_reaches_a_job_that_has_an_offer_and_has_not_been_polled() {
    type Stop = fn(&Pool<permit_pool::clock::ManualClock>);
    for (stop, error) in [(Pool::clear as Stop, Cleared), (Pool::shutdown, Closed)] {
        let pool = Sim::default()
            .builder(1)
            .rate(Quota::per_second(1).burst(2))
            .build();
        let running = pool.try_reserve().unwrap();
        let mut offered = Task::waiting(pool.job().spawn_limited(ready(())));
        drop(running);
        assert_eq!(
            (
                offered.is_woken(),
                pool.stats().running,
                pool.stats().queued
            ),
            (true, 0, 1)
        );
        stop(&pool);
        assert_eq!(
            (offered.finish(), pool.rate_available()),
            (Err(error), Some(1))
        );
        assert_idle(&pool);
    }
}

#[test]
fn the_next_job_takes_over_from_a_head_that_is_dropped() {
    for has_offer in [false, true] {
        let sim = Sim::default();
        let pool = sim
            .builder(9)
            .rate(Quota::per_second(10).starting_empty())
            .build();
        let [mut head, mut next] = [(); 2].map(|()| Task::waiting(pool.reserve()));
        assert!(head.settle().is_none() && !next.is_woken());
        if has_offer {
            pool.set_rate(Quota::per_second(10));
        }
        drop(head);
        assert!(next.settle().is_none());
        sim.0.advance(ms(100));
        assert!(next.finish().is_ok());
    }
}

#[test]
fn close_ends_a_map_that_waits_for_a_token() {
    let sim = &Sim::default();
    let pool = sim.builder(20).rate(Quota::per_hour(1)).build();
    let (ended, ()) = sim.run(join(
        sim.timed(pool.map(0..3, ready)),
        sim.call_at(1, || pool.close()),
    ));
    assert_eq!(ended, (vec![Ok(0), Err(Closed), Err(Closed)], 1));
}

#[test]
fn the_queue_bound_is_on_jobs_that_would_find_no_slot() {
    let accepted = |limit, max_queued, weights: &[u32], pause_after| {
        let pool = Sim::default()
            .builder(limit)
            .max_queued(max_queued)
            .rate(Quota::per_second(1))
            .build();
        let mut kept = Vec::new();
        let answers = weights.iter().enumerate().map(|(index, &weight)| {
            if index == pause_after {
                pool.pause();
            }
            let mut job = Task::new(pool.job().weight(weight).spawn_limited(pending::<()>()));
            let is_accepted = job.poll().is_pending();
            kept.push(job);
            if is_accepted { 'y' } else { 'n' }
        });
        String::from_iter(answers)
    };
    assert_eq!(accepted(5, 2, &[1; 10], 99), "yyyyyyynnn");
    assert_eq!(accepted(5, 0, &[1, 1, 1, 3, 2, 1], 99), "yyynyn");
    assert_eq!(accepted(6, 1, &[2; 5], 99), "yyyyn");
    assert_eq!(accepted(5, 2, &[1; 4], 0), "yynn");
    assert_eq!(accepted(5, 2, &[1; 6], 3), "yyyyyn");
}

#[test]
fn clear_ends_a_maps_backoffs_and_not_a_lone_jobs() {
    let sim = &Sim::default();
    let (pool, retry) = (sim.pool(2), MINUTE_APART.attempts(2));
    let fail = || ready(Err::<(), _>(sim.millis()));
    let map = sim.timed(pool.map(0..2, |_| fail()).retry(retry));
    let (map, lone, ()) = sim.run(join3(
        map,
        pool.retry(retry, fail),
        sim.call_at(1000, || pool.clear()),
    ));
    assert_eq!(
        (map, lone),
        ((vec![Err(Cleared); 2], 1000), Ok(Err(60_000)))
    );
    assert_eq!(pool.stats().between_attempts, 0);
}

#[test]
fn shutdown_ends_every_wait_and_lets_running_attempts_finish() {
    let sim = &Sim::default();
    let pool = sim.pool(1);
    let fail_after = |millis| {
        pool.retry(MINUTE_APART, move || async move {
            Err::<(), _>(sim.work(millis).await)
        })
    };
    let queued = join_all((0..3).map(|_| sim.timed(pool.spawn_limited(ready(())))));
    let steer = async {
        pool.pause();
        sim.call_at(1000, || pool.shutdown()).await;
        sim.timed(pool.drain()).await.1
    };
    let unpolled = pool.spawn_limited(ready(()));
    let ends = sim.run(join5(
        sim.timed(fail_after(0)),
        sim.timed(fail_after(3000)),
        queued,
        steer,
        sim.at(2000, || unpolled),
    ));
    assert_eq!(
        ends,
        (
            (Err(Closed), 1000),
            (Ok(Err(0)), 3000),
            vec![(Err(Closed), 1000); 3],
            3000,
            Err(Closed)
        )
    );
    assert_eq!((pool.stats().refusals.closed, pool.stats().retries), (5, 0));
}

#[test]
fn shutdown_ends_a_map_in_backoff_and_one_that_waits_for_inputs() {
    let sim = &Sim::default();
    let (pool, plain) = (sim.pool(2), Pool::new(2));
    let failing = pool.map([0, 3000], |millis| async move {
        Err::<(), _>(sim.work(millis).await)
    });
    let failing = failing
        .retry(MINUTE_APART)
        .unordered()
        .map(|end| (end, sim.millis()));
    let mut idle =
        Task::waiting(plain.map_stream(stream::iter([7]).chain(stream::pending()), ready));
    let (ends, ()) = sim.run(join(
        failing.collect::<Vec<_>>(),
        sim.call_at(1000, || pool.shutdown()),
    ));
    assert_eq!(ends, [(Err(Closed), 1000), (Ok(Err(0)), 3000)]);

    // A close waits for the rest of the inputs, to give each its error.
    plain.close();
    assert!(idle.is_woken() && idle.settle().is_none());
    plain.shutdown();
    assert_eq!(idle.finish(), [Ok(7), Err(Closed)]);
}

#[test]
fn a_denial_says_why_and_when_to_come_back() {
    let sim = Sim::default();
    let pool = sim.builder(2).rate(Quota::per_second(10).burst(2)).build();
    let denial = || pool.try_admit().unwrap_err();
    let running = [(); 2].map(|()| pool.try_admit().unwrap());
    assert_eq!(denial(), Denial::Full);
    drop(running);
    assert_eq!(
        denial().to_string(),
        "a rate or a meter is out of tokens; retry in 100ms"
    );
    let queued = [(); 2].map(|()| Task::waiting(pool.reserve()));
    assert_eq!(denial().retry_after(), Some(ms(300)));
    drop(queued);
    pool.pause_for(ms(700));
    assert!(matches!(denial(), Denial::Paused { retry_after: Some(wait), .. } if wait == ms(700)));
    pool.pause();
    assert!(matches!(
        denial(),
        Denial::Paused {
            retry_after: None,
            ..
        }
    ));
    assert!(matches!(
        pool.job().weight(3).try_admit(),
        Err(Denial::Refused(TooHeavy { .. }))
    ));
    pool.close();
    assert_eq!(denial(), Denial::Refused(Closed));
    let refusals = pool.stats().refusals;
    assert_eq!(
        (refusals.queue_full, refusals.too_heavy, refusals.closed),
        (5, 1, 1)
    );
}

#[test]
fn a_waiting_job_holds_one_timer_whatever_it_waits_for() {
    use std::cell::Cell;

    use permit_pool::clock::{Clock, ManualClock, Timer};

    struct Counting<'a>(ManualClock, &'a Cell<u32>);
    impl Clock for Counting<'_> {
        fn now(&self) -> std::time::Duration {
            self.0.now()
        }
    }
    impl<'a> Timer for Counting<'a> {
        type Sleep = std::pin::Pin<Box<dyn Future<Output = ()> + 'a>>;

        fn sleep_until(&self, at: std::time::Duration) -> Self::Sleep {
            self.1.set(self.1.get() + 1);
            let (live, sleep) = (
                scopeguard::guard(self.1, |live| live.set(live.get() - 1)),
                self.0.sleep_until(at),
            );
            Box::pin(async move { drop((sleep.await, live)) })
        }
    }

    let live = Cell::new(0);
    let pool = Pool::builder(9)
        .clock(Counting(ManualClock::new(), &live))
        .rate(Quota::per_second(1).starting_empty())
        .build();
    let _head = Task::waiting(
        pool.job()
            .queue_timeout(ms(5000))
            .timeout(ms(1))
            .spawn_limited(ready(())),
    );
    let _rest = [(); 5].map(|()| Task::waiting(pool.reserve()));
    assert_eq!(live.get(), 6);
}
