//! Pools with conditions. Their buckets gain nothing unless a model moves the clock.

use std::{future::ready, rc::Rc, task::Poll, time::Duration};

use permit_pool::{
    Adaptive, Meter, Outcome, Pool, PoolBuilder, PoolError, Priority, Quota, Report,
    clock::ManualClock,
};

use crate::support::*;

type Timed = permit_pool::SharedPool<ManualClock>;

const SECOND: Duration = Duration::from_secs(1);
const CALLS: Meter = Meter::new("calls");
const BYTES: Meter = Meter::new("bytes");

fn pool(
    limit: usize,
    conditions: impl FnOnce(PoolBuilder<ManualClock>) -> PoolBuilder<ManualClock>,
) -> (ManualClock, Rc<Timed>) {
    let clock = ManualClock::new();
    let pool = conditions(Pool::builder(limit).clock(clock.clone()));
    (clock, Rc::new(pool.build().shared()))
}

fn out_of_tokens(quota: Quota) -> (ManualClock, Rc<Timed>) {
    let (clock, pool) = pool(2, |pool| pool.rate(quota));
    drop(pool.try_reserve().unwrap());
    (clock, pool)
}

fn job(pool: &Timed, priority: Priority) -> impl Future<Output = Result<(), PoolError>> + use<> {
    pool.job().priority(priority).spawn_limited(ready(()))
}

/// Its next poll asks the conditions.
fn offered_a_slot(pool: &Timed) -> Task<impl Future<Output = Result<(), PoolError>> + use<>> {
    pool.pause();
    let head = Task::waiting(job(pool, Priority::Normal));
    pool.resume();
    head
}

#[track_caller]
fn assert_idle(pool: &Timed) {
    let stats = pool.stats();
    assert_eq!((stats.running, stats.in_use, stats.queued), (0, 0, 0));
}

#[test]
fn an_urgent_arrival_against_the_head_taking_its_token() {
    model(3, || {
        let (clock, pool) = out_of_tokens(Quota::per_second(1));
        let mut head = Task::waiting(job(&pool, Priority::Low));
        clock.advance(SECOND);
        let arrival = spawn(&pool, |pool| {
            let mut urgent = Task::new(job(pool, Priority::High));
            urgent.poll().is_pending().then_some(urgent)
        });
        let head = settle(&mut head).is_none().then_some(head);
        let mut jobs = [head, arrival.join().unwrap()];
        for left in [1, 0] {
            for _ in 0..jobs.len() {
                for job in &mut jobs {
                    job.take_if(|job| settle(job).map(Result::unwrap).is_some());
                }
            }
            assert_eq!(jobs.iter().flatten().count(), left);
            clock.advance(SECOND);
        }
        assert_idle(&pool);
    });
}

/// The head either starts or is refused, and the token is spent only if it starts.
fn refusal_against_a_token(steer: fn(&Pool<ManualClock>), refusal: PoolError) {
    let (clock, pool) = out_of_tokens(Quota::per_second(1));
    let [mut head, mut next] = [(); 2].map(|()| Task::waiting(job(&pool, Priority::Normal)));
    clock.advance(SECOND);
    let steerer = spawn(&pool, move |pool| steer(pool));
    let early = settle(&mut head);
    steerer.join().unwrap();
    let result = early.or_else(|| settle(&mut head)).unwrap();
    assert!(result.is_ok() || result == Err(refusal));
    assert_eq!(settle(&mut next), Some(Err(refusal)));
    assert_eq!(pool.rate_available(), Some(result.is_err().into()));
    assert_idle(&pool);
}

#[test]
fn clear_against_a_token() {
    model(3, || {
        refusal_against_a_token(Pool::clear, PoolError::Cleared)
    });
}

#[test]
fn shutdown_against_a_token() {
    model(3, || {
        refusal_against_a_token(Pool::shutdown, PoolError::Closed)
    });
}

#[test]
fn pause_against_a_token() {
    model(3, || {
        let (clock, pool) = out_of_tokens(Quota::per_second(1));
        let mut head = Task::waiting(job(&pool, Priority::Normal));
        clock.advance(SECOND);
        let pauser = spawn(&pool, |pool| pool.pause());
        let early = settle(&mut head);
        pauser.join().unwrap();
        if early.is_none() {
            assert_eq!((settle(&mut head), pool.rate_available()), (None, Some(1)));
            pool.resume();
        }
        assert_eq!(early.or_else(|| settle(&mut head)), Some(Ok(())));
        assert_eq!(pool.rate_available(), Some(0));
        assert_idle(&pool);
    });
}

#[test]
fn resume_against_the_head_turning_its_offer_down() {
    model(3, || {
        let (clock, pool) = pool(1, |pool| pool.rate(Quota::per_second(1).burst(2)));
        let running = pool.try_reserve().unwrap();
        let head = Task::waiting(job(&pool, Priority::Normal));
        drop(running);
        pool.pause();
        let resumer = spawn(&pool, |pool| pool.resume());
        assert_eq!((head.wait(), clock.next_deadline()), (Ok(()), None));
        resumer.join().unwrap();
        assert_idle(&pool);
    });
}

#[test]
fn a_refund_against_the_head_going_back_to_wait() {
    model(3, || {
        let (_, pool) = pool(2, |pool| pool.meter(BYTES, Quota::per_hour(1)));
        let slot = pool.try_reserve().unwrap();
        let refund = Report::new(Outcome::Success).cost(BYTES, 0);
        let mut head = offered_a_slot(&pool);
        let refunder = spawn(&pool, move |_| slot.finish(refund));
        let early = head.poll();
        refunder.join().unwrap().unwrap();
        assert!(early == Poll::Ready(Ok(())) || settle(&mut head) == Some(Ok(())));
        assert_eq!(pool.meter_available(BYTES), Ok(0));
    });
}

#[test]
fn a_new_quota_against_the_head_going_back_to_wait() {
    model(3, || {
        let (clock, pool) = out_of_tokens(Quota::per_hour(1));
        let mut head = offered_a_slot(&pool);
        let setter = spawn(&pool, |pool| pool.set_rate(Quota::per_second(1)));
        assert!(head.poll().is_pending());
        setter.join().unwrap();
        assert_eq!(settle(&mut head), None);
        assert_eq!(clock.next_deadline(), Some(SECOND));
    });
}

#[test]
fn a_reported_delay_against_the_next_job() {
    model(3, || {
        let (clock, pool) = pool(1, |pool| pool);
        let slot = pool.try_reserve().unwrap();
        let delay = Report::new(Outcome::Overload).retry_after(SECOND);
        let reporter = spawn(&pool, move |_| slot.finish(delay));
        let mut next = Task::waiting(job(&pool, Priority::Normal));
        reporter.join().unwrap().unwrap();
        assert_eq!(settle(&mut next), None);
        clock.advance(SECOND);
        assert_eq!(settle(&mut next), Some(Ok(())));
    });
}

fn two_meters() -> Rc<Timed> {
    let meters = |pool: PoolBuilder<_>| {
        pool.meter(CALLS, Quota::per_hour(2).burst(2))
            .meter(BYTES, Quota::per_hour(1))
    };
    pool(2, meters).1
}

#[test]
fn two_jobs_race_for_two_meters_where_only_one_fits() {
    model(3, || {
        let pool = two_meters();
        let other = spawn(&pool, |pool| pool.try_reserve().is_ok());
        let has_started = pool.try_reserve().is_ok();
        assert_ne!(other.join().unwrap(), has_started);
        let left = [CALLS, BYTES].map(|meter| pool.meter_available(meter));
        assert_eq!(left, [Ok(1), Ok(0)]);
        assert_idle(&pool);
    });
}

/// One job takes from the first meter, fails at the second, and gives back what the other needs.
#[test]
fn a_charge_that_is_undone_against_a_job_that_it_turned_away() {
    model(3, || {
        let pool = two_meters();
        drop(pool.try_reserve().unwrap());
        let other = spawn(&pool, |pool| assert!(pool.try_reserve().is_err()));
        assert!(block_on(pool.job().cost(BYTES, 0).reserve()).is_ok());
        other.join().unwrap();
        assert_eq!(pool.meter_available(CALLS), Ok(0));
    });
}

fn adaptive(limit: usize) -> Rc<Timed> {
    pool(limit, |pool| pool.adaptive(Adaptive::aimd(1..=4))).1
}

/// It may start only when nothing runs, however `resize` races the pass that looks at it.
fn resize_against_a_heavy_waiter(resize: fn(&Timed)) {
    let pool = adaptive(2);
    let running = pool.try_reserve().unwrap();
    let heavy = Task::waiting(pool.job().weight(3).reserve());
    let setter = spawn(&pool, resize);
    pool.resume();
    setter.join().unwrap();
    assert!(!heavy.is_woken(), "it was granted beside a running job");
    drop(running);
    assert!(heavy.wait().is_ok());
}

#[test]
fn a_shrink_against_a_waiter_heavier_than_an_adaptive_limit() {
    model(3, || {
        resize_against_a_heavy_waiter(|pool| pool.set_limit(1))
    });
}

#[test]
fn a_shrink_and_a_growth_against_a_waiter_heavier_than_an_adaptive_limit() {
    model(4, || {
        resize_against_a_heavy_waiter(|pool| {
            pool.set_limit(1);
            pool.set_limit(2);
        });
    });
}

#[test]
fn a_growth_and_a_shrink_against_a_newcomer_heavier_than_an_adaptive_limit() {
    model(4, || {
        let pool = adaptive(1);
        let _running = pool.try_reserve().unwrap();
        let newcomer = spawn(&pool, |pool| pool.job().weight(3).try_reserve().is_ok());
        pool.set_limit(2);
        pool.set_limit(1);
        let has_started = newcomer.join().unwrap();
        assert!(!has_started, "it started beside a running job");
    });
}

/// Whoever is left waiting behind an offer, beside an idle slot, has set a backstop.
#[test]
fn the_first_offer_against_a_newcomer_and_a_drop() {
    model(2, || {
        let (clock, pool) = pool(2, |pool| pool);
        let running = pool.job().weight(2).try_reserve().unwrap();
        let kept = Task::waiting(job(&pool, Priority::Normal));
        let ahead = [(); 3].map(|()| Task::waiting(job(&pool, Priority::Normal)));
        let arrival = spawn(&pool, |pool| {
            let newcomer = Task::waiting(job(pool, Priority::Normal));
            drop(ahead);
            newcomer
        });
        pool.pause_for(SECOND);
        drop(running);
        let mut newcomer = arrival.join().unwrap();
        assert!(settle(&mut newcomer).is_none());
        assert!(clock.next_deadline().is_some());
        drop((newcomer, kept));
        assert_idle(&pool);
    });
}
