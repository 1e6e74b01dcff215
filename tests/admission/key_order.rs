//! Which job goes next, where keys meet refunds, shares and steering.

use std::{
    cell::RefCell,
    collections::VecDeque,
    future::{pending, ready},
    task::Poll,
};

use futures_util::future::{join, join3};
use permit_pool::{
    Meter, Outcome, PerKey, PoolError, Priority::*, Quota, Report, Slot, job::Reserve,
};

use crate::{AT_ONCE, MINUTE_APART, keys::Keyed, support::*};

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

/// Both wait for one key and for a full pool, which then has room for both, and a turn for each.
fn low_starts_if_polled_first(per_key: PerKey, high_weight: u32) -> bool {
    let pool = Sim::default().builder(8).shares(1, 1, 1).build();
    let pool: Keyed = pool.keyed(per_key);
    let running = pool.job().weight(8).try_reserve().unwrap();
    let job = |priority| pool.job().key(&'A').priority(priority);
    let mut high = Task::waiting(job(High).weight(high_weight).reserve());
    let mut low = Task::waiting(job(Low).reserve());

    drop(running);
    let low_slot = low.settle();
    assert!(high.finish().is_ok());
    low_slot.is_some()
}

#[test]
fn a_key_keeps_just_the_room_and_the_token_that_its_urgent_head_needs() {
    let with_tokens = |burst| PerKey::new(4).rate(Quota::per_hour(1).burst(burst));
    assert!(!low_starts_if_polled_first(PerKey::new(3), 3));
    assert!(low_starts_if_polled_first(PerKey::new(3), 2));
    assert!(!low_starts_if_polled_first(with_tokens(1), 1));
    assert!(low_starts_if_polled_first(with_tokens(2), 1));
}

#[test]
fn a_retry_keeps_the_key_of_its_first_attempt() {
    for is_map in [false, true] {
        let sim = &Sim::default();
        let pool: Keyed = sim.pool(4).keyed(PerKey::new(1));
        let job = || pool.job().key(&'A');
        let attempt = || ready(Some(sim.millis()).filter(|&at| at > 0).ok_or(()));
        let retried = async {
            match is_map {
                true => job().map([()], |()| attempt()).retry(MINUTE_APART).await[0],
                false => job().retry(MINUTE_APART, attempt).await,
            }
        };
        let rival = sim.at(10, || job().spawn_limited(sim.work(100_000)));
        assert_eq!(sim.run(join(retried, rival)).0, Ok(Ok(100_010)));
    }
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

type Waiting = Task<Reserve<Keyed>>;

fn queue(pool: &Keyed, keys: &str) -> Vec<(char, Waiting)> {
    let wait = |key| (key, Task::waiting(pool.job().key(&key).reserve()));
    keys.chars().map(wait).collect()
}

/// Always polls the first task that is woken, which favours those that came early.
fn start_woken(waiting: &mut Vec<(char, Waiting)>) -> Vec<(char, Slot<Keyed>)> {
    let mut started = Vec::new();
    while let Some(at) = waiting.iter().position(|(_, task)| task.is_woken()) {
        if let Poll::Ready(slot) = waiting[at].1.poll() {
            started.push((waiting.remove(at).0, slot.unwrap()));
        }
    }
    started
}

/// The keys of the jobs, in the order in which one slot passes through them.
fn order(mut waiting: Vec<(char, Waiting)>) -> String {
    let mut keys = String::new();
    while let Some((key, _slot)) = start_woken(&mut waiting).pop() {
        keys.push(key);
    }
    keys
}

#[test]
fn a_job_that_lacks_only_a_slot_is_woken_once() {
    let pool: Keyed = Sim::default().pool(1).keyed(PerKey::new(2));
    let mut running = pool.job().try_reserve().unwrap();
    let mut waiting = VecDeque::from(queue(&pool, "ABCD"));
    assert_eq!((pool.stats().queued, pool.key_stats(&'C').queued), (4, 1));
    while let Some((_, mut next)) = waiting.pop_front() {
        assert!(!next.is_woken());
        drop(running);
        running = next.finish().unwrap();
    }
}

#[test]
fn a_second_job_of_one_key_does_not_slow_the_others() {
    let pool: Keyed = Sim::default().pool(1).keyed(PerKey::new(2));
    let running = pool.job().try_reserve().unwrap();
    let mut waiting = queue(&pool, "AABC");
    drop(running);
    let running = start_woken(&mut waiting);
    waiting.extend(queue(&pool, "D"));
    let mut unkeyed = Task::waiting(pool.job().reserve());
    drop(running);
    // All of them stand in the pool's queue, so all are ahead of the job that came after.
    assert_eq!(order(waiting), "BCAD");
    assert!(unkeyed.finish().is_ok());
}

#[test]
fn slots_that_come_free_together_are_shared_whoever_is_polled_first() {
    let pool: Keyed = Sim::default().pool(1).keyed(PerKey::new(8));
    let _running = pool.job().try_reserve().unwrap();
    let mut waiting = queue(&pool, "AAAAAABBBBBB");
    pool.pool().set_limit(7);
    let started = start_woken(&mut waiting);
    assert_eq!(String::from_iter(started.iter().map(|job| job.0)), "AAABBB");
}

#[test]
fn a_share_that_is_set_and_reset_holds_in_between() {
    let pool: Keyed = Sim::default().pool(1).keyed(PerKey::new(8));
    let one_slot_through = |keys| {
        let running = pool.job().try_reserve().unwrap();
        let waiting = queue(&pool, keys);
        drop(running);
        order(waiting)
    };
    pool.set_key('S', PerKey::new(8).share(4));
    assert_eq!(one_slot_through("ABCSSSSS"), "SSSABCSS");
    pool.reset_key(&'S');
    assert_eq!(one_slot_through("SSSABC"), "SABCSS");
}

#[test]
fn a_new_share_holds_for_a_job_that_is_waiting_already() {
    let pool: Keyed = Sim::default().pool(1).keyed(PerKey::new(8));
    pool.set_key('A', PerKey::new(8).share(4));
    let running = pool.job().try_reserve().unwrap();
    let waiting = queue(&pool, "AAAAB");
    pool.set_key('B', PerKey::new(8).share(3));
    drop(running);
    assert_eq!(order(waiting), "ABAAA");
}

#[test]
fn a_job_does_not_wait_for_the_weight_of_one_that_left_ahead_of_it() {
    let pool: Keyed = Sim::default().pool(4).keyed(PerKey::new(8));
    pool.set_key('A', PerKey::new(8).share(2));
    let running = pool.job().weight(4).try_reserve().unwrap();
    let mut waiting = queue(&pool, "AAAAA");
    let heavy = Task::waiting(pool.job().key(&'B').weight(4).reserve());
    waiting.extend(queue(&pool, "B"));
    drop(heavy);
    pool.pool().set_limit(1);
    drop(running);
    assert_eq!(order(waiting), "AABAAA");
}

#[test]
fn a_keys_only_waiter_leaves_the_pools_queue_when_its_key_is_delayed() {
    const TOKENS: Meter = Meter::new("tokens");
    let pool = Sim::default().builder(5);
    let pool = pool.meter(TOKENS, Quota::per_hour(1).burst(10)).build();
    let pool: Keyed = pool.keyed(PerKey::new(1));
    let job = |cost| pool.job().cost(TOKENS, cost);
    drop(job(5).try_reserve().unwrap());
    let mut costly = Task::waiting(job(10).key(&'A').reserve());
    let mut cheap = Task::waiting(job(1).reserve());
    // With another waker than the one that it came with.
    costly.wakes = Default::default();
    costly.assert_waiting();

    pool.pause_key_for(&'A', ms(10)).unwrap();
    assert!(costly.settle().is_none());
    assert!(cheap.finish().is_ok());
}

#[test]
fn a_keyed_maps_retry_keeps_its_rank_when_close_refuses_the_input_ahead_of_it() {
    const TOKENS: Meter = Meter::new("tokens");
    let (sim, starts) = (&Sim::default(), &RefCell::new(Vec::new()));
    let pool = sim.builder(5).meter(TOKENS, Quota::per_minute(1).burst(3));
    let pool: Keyed = pool.build().keyed(PerKey::new(4));
    let attempt = |cost: u32| async move {
        starts.borrow_mut().push(cost);
        sim.work(1).await;
        Err::<(), _>("again")
    };
    // The second input lacks tokens, and the first one's retry stands behind it.
    let high = pool.job().priority(High).map([1, 3], attempt);
    let high = high.key_by(|_| 'A').cost_by(TOKENS, |&cost| cost);
    let high = high.retry(AT_ONCE.attempts(2));
    let low = pool.job().priority(Low).cost(TOKENS, 2);
    let low = sim.at(5, || low.spawn_limited(attempt(2)));
    let close = sim.at(10, || async { pool.pool().close() });
    sim.run_until(20, join3(high.into_future(), low, close));
    assert_eq!(starts.take(), [1, 1]);
}

#[test]
fn a_key_keeps_its_prioritys_share_against_a_map_that_is_polled_first() {
    let pool = Sim::default().builder(1).shares(1, 1, 1).build();
    let pool: Keyed = pool.keyed(PerKey::new(4));
    let _running = pool.job().try_reserve().unwrap();
    let wait = |()| Task::waiting(pool.job().priority(High).key(&'A').reserve());
    let [mut first, mut second] = [(); 2].map(wait);
    let mut map = Task::waiting(pool.map(0..8, |_| pending::<()>()));

    pool.pool().set_limit(5);
    let _first = first.finish().unwrap();
    assert!(map.settle().is_none());
    assert!(second.finish().is_ok());
}

#[test]
fn a_slot_that_a_key_turns_back_late_costs_its_priority_nothing() {
    let pool = Sim::default().builder(1).shares(1, 1, 2).build();
    let pool: Keyed = pool.keyed(PerKey::new(1));
    let running = pool.job().try_reserve().unwrap();
    let mut keyed = Task::waiting(pool.job().priority(High).key(&'A').reserve());
    let wait = |priority| Task::waiting(pool.job().priority(priority).reserve());
    let (mut high, mut low) = ([High; 2].map(wait), [Low; 3].map(wait));

    // The keyed job is granted a slot, and then two low ones are.
    pool.pool().set_limit(4);
    pool.pause_key_for(&'A', ms(10)).unwrap();
    assert!(keyed.settle().is_none());
    drop(running);
    let started = |jobs: &mut [Waiting]| Vec::from_iter(jobs.iter_mut().map(Task::settle));
    let (high, low) = (started(&mut high), started(&mut low));
    assert_eq!(
        [high, low].map(|slots| slots.iter().flatten().count()),
        [2, 2]
    );
}
