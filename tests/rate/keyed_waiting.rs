//! Keys that wait must not affect each other, beyond sharing the overall quota.

use std::time::Duration;

use permit_pool::{KeyedRateLimiter, Quota, Refusal, clock::ManualClock};

use crate::support::*;

type Clients = KeyedRateLimiter<u32, ManualClock>;

/// Polls the waiters as an executor would, at each millisecond, and drops those that pass.
fn run_for<F: Future>(millis: u64, sim: &Sim, waiters: &mut Vec<Task<F>>) {
    for _ in 0..millis {
        sim.0.advance(ms(1));
        while waiters.iter().any(Task::is_woken) {
            waiters.retain_mut(|waiter| waiter.settle().is_none());
        }
    }
}

#[test]
fn a_key_that_loses_its_tokens_steps_out_of_the_overall_line() {
    let changes: [fn(&Clients); 2] = [
        |clients| clients.set_key_quota(1, Quota::new(1, Duration::MAX).starting_empty()),
        |clients| clients.charge(&1, 1).unwrap(),
    ];
    for (change, passes_at) in changes.into_iter().zip([10, 20]) {
        let sim = Sim::default();
        let clients =
            Clients::new(Quota::per_second(10), sim.clock()).overall(Quota::per_second(100));
        clients.try_acquire(&0, 1).unwrap();
        let mut first = Task::waiting(clients.acquire(&1, 1));
        change(&clients);
        assert_eq!(first.settle(), None);
        sim.run(clients.acquire(&2, 1)).unwrap();
        assert_eq!(sim.millis(), passes_at);
        clients.refund(&1, 1);
        assert_eq!(first.finish(), Ok(()));
    }
}

/// What `key` is told at 300 ms, with five waiters on key 0. It must pass then, and no sooner.
fn told(own: Quota, overall: Quota, key: u32, prepare: fn(&Clients)) -> u64 {
    let sim = Sim::default();
    let clients = Clients::new(own, sim.clock()).overall(overall);
    prepare(&clients);
    let mut waiters = Vec::from([(); 5].map(|()| Task::waiting(clients.acquire(&0, 1))));
    run_for(300, &sim, &mut waiters);
    let wait = clients.try_acquire(&key, 1).unwrap_err().retry_after();
    let millis = wait.unwrap().as_millis() as u64;
    run_for(millis - 1, &sim, &mut waiters);
    assert!(clients.try_acquire(&key, 1).is_err());
    run_for(1, &sim, &mut waiters);
    assert_eq!(clients.try_acquire(&key, 1), Ok(()));
    millis
}

#[test]
#[cfg_attr(miri, ignore = "too slow")]
fn a_time_to_retry_at_allows_for_the_waiters_behind_a_keys_head() {
    let (own, overall) = (Quota::per_second(100).burst(100), Quota::per_second(1));
    let empty = |clients: &Clients| clients.try_acquire(&9, 1).unwrap();
    assert_eq!([0, 1].map(|key| told(own, overall, key, empty)), [5700; 2]);
}

#[test]
#[cfg_attr(miri, ignore = "too slow")]
fn a_time_to_retry_at_holds_when_one_bucket_starts_late_and_the_other_is_slow() {
    let (slow, fast) = (Quota::per_second(1), Quota::per_second(10));
    assert_eq!(
        told(slow, fast, 0, |clients| clients.charge(&9, 30).unwrap()),
        7700
    );
    let own_debt = |clients: &Clients| {
        clients.charge(&0, 30).unwrap();
        clients.refund(&9, 30);
    };
    assert_eq!(told(fast, slow, 0, own_debt), 7700);
}

#[test]
fn waiters_keep_overall_tokens_from_their_own_key_and_only_heads_from_others() {
    let sim = Sim::default();
    let clients = Clients::new(Quota::per_second(100).burst(100), sim.clock())
        .overall(Quota::per_second(1).burst(10).starting_empty());
    let _waiters = [(); 5].map(|()| Task::waiting(clients.acquire(&0, 1)));
    sim.0.advance(ms(5000));
    assert_eq!([0, 1].map(|key| clients.available(&key)), [0, 4]);
    assert_eq!(
        [0, 1].map(|key| clients.try_acquire(&key, 1).is_ok()),
        [false, true]
    );
}

/// A sweep removes each idle key that it looks at, so the idle keys that leave count its work.
#[test]
#[cfg_attr(miri, ignore = "too slow")]
fn refusals_at_a_cap_full_of_waiters_look_at_few_keys() {
    const KEYS: u32 = 200_000;
    let clock = ManualClock::new();
    let clients = Clients::new(Quota::per_second(1000), clock.clone()).max_keys(KEYS as usize);
    let keys = Vec::from_iter(0..KEYS);
    let wait = |key| {
        clients.try_acquire(key, 1).unwrap();
        Task::waiting(clients.acquire(key, 1))
    };
    let mut waiters = Vec::from_iter(keys.iter().map(wait));
    // One key in a thousand has no waiter.
    waiters = waiters
        .into_iter()
        .enumerate()
        .filter(|(n, _)| n % 1000 != 0)
        .map(|(_, waiter)| waiter)
        .collect();
    let mut refused = 0;
    for key in KEYS..KEYS + 100 {
        clock.advance(ms(10));
        match clients.try_acquire(&key, 1) {
            Err(Refusal::TooManyKeys { .. }) => refused += 1,
            // It stays, so that the next new key meets the cap too.
            _ => clients.charge(&key, u32::MAX).unwrap(),
        }
    }
    // A hundred sweeps of 256 keys meet 26 of the idle ones on average. One whole sweep meets all 200.
    let left = KEYS as usize + (100 - refused) - clients.stored_keys();
    assert!((1..80).contains(&left), "{left}");
    drop(waiters);
}

#[test]
fn a_newcomer_leaves_the_overall_tokens_that_a_waiter_needs() {
    let sim = Sim::default();
    let overall = Quota::per_second(10).burst(3).starting_empty();
    let clients = Clients::new(Quota::per_second(10).burst(3), sim.clock()).overall(overall);
    let mut costly = Task::waiting(clients.acquire(&1, 3));
    sim.0.advance(ms(200));
    let mut cheap = Task::waiting(clients.acquire(&2, 1));
    sim.0.advance(ms(100));
    assert_eq!((costly.finish(), cheap.settle()), (Ok(()), None));
    sim.0.advance(ms(100));
    assert_eq!(cheap.finish(), Ok(()));
}
