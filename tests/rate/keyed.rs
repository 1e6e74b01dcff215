use futures_util::future::{join, join_all};
use permit_pool::{
    KeyedRateLimiter, Quota, Refusal,
    clock::{ManualClock, TokioClock},
};

use crate::{passes, support::*};

type Clients = KeyedRateLimiter<String, ManualClock>;

#[test]
#[cfg_attr(miri, ignore = "too slow")]
fn idle_keys_leave_and_a_live_bucket_is_never_reset() {
    for (max_keys, most_stored) in [(1_000_000, 3999), (500, 500)] {
        let clock = ManualClock::new();
        let clients = Clients::new(Quota::per_second(1), clock.clone()).max_keys(max_keys);
        let (mut regular, mut strangers) = (0, 0);
        for n in 0..100_000 {
            regular += u32::from(clients.try_acquire("regular", 1).is_ok());
            strangers += u32::from(clients.try_acquire(&n.to_string(), 1).is_ok());
            assert!(clients.stored_keys() <= most_stored);
            clock.advance(ms(1));
        }
        assert_eq!(regular, 100);
        assert!(
            if max_keys == 500 {
                (45_000..50_000).contains(&strangers)
            } else {
                strangers == 100_000
            },
            "{strangers}"
        );
    }
}

#[test]
fn a_new_key_at_the_cap_is_told_why_and_when() {
    let clock = ManualClock::new();
    let clients = Clients::new(Quota::per_second(1), clock.clone()).max_keys(many(1000));
    assert!(clients.try_acquire("never stored", 2).is_err());
    (0..many(1000)).for_each(|n| clients.try_acquire(&n.to_string(), 1).unwrap());
    let refusal = now(clients.acquire("new", 1)).unwrap_err();
    assert!(matches!(refusal, Refusal::TooManyKeys { .. }));
    assert_eq!(
        refusal.to_string(),
        format!("the rate limiter is at its cap of {} keys", many(1000))
    );
    assert_eq!(refusal.retry_after(), Some(ms(1000)));
    clients.set_key_quota("gold".into(), Quota::per_second(1));
    assert_eq!(clients.try_acquire("gold", 1), Ok(()));
    clock.advance(ms(1000));
    assert_eq!(
        (clients.try_acquire("new", 1), clients.stored_keys()),
        (Ok(()), 2)
    );
    assert!(panic_message(|| clients.max_keys(0)).starts_with("a cap on keys must be from 1"));
}

#[test]
fn a_tier_outlasts_idleness_until_it_is_removed() {
    let clock = ManualClock::new();
    let clients = Clients::new(Quota::per_second(1).burst(2), clock.clone()).max_keys(1);
    let tries = |key| passes(|| clients.try_acquire(key, 1));
    clients.set_key_quota("gold".into(), Quota::per_second(1).burst(10));
    for other in ["first", "second"] {
        assert_eq!((tries(other), tries("gold")), (2, 10));
        clock.advance(ms(3_600_000));
    }
    assert_eq!(tries("second"), 2);
    clients.set_key_quota("second".into(), Quota::per_second(1).burst(10));
    clients.remove_key_quota("gold");
    assert_eq!((tries("gold"), tries("second"), tries("third")), (2, 8, 0));
    clock.advance(ms(2000));
    clients.set_key_quota("gold".into(), Quota::per_second(1).burst(7));
    assert_eq!((tries("gold"), tries("third")), (7, 2));
}

#[test]
fn the_overall_quota_is_charged_with_the_keys_or_not_at_all() {
    let clients = Clients::new(Quota::per_second(1).burst(3), ManualClock::new())
        .overall(Quota::per_minute(1).burst(10));
    assert_eq!(
        (0..20)
            .filter(|_| clients.try_acquire("a", 1).is_ok())
            .count(),
        3
    );
    assert_eq!(clients.available_overall(), Some(7));
    assert_eq!(
        clients.overall_quota(),
        Some(Quota::per_minute(1).burst(10))
    );
    assert_eq!(
        clients.try_acquire("a", 1).unwrap_err().retry_after(),
        Some(ms(1000))
    );
    assert_eq!(
        ["b", "c", "d"].map(|key| clients.try_acquire(key, 3).is_ok()),
        [true, true, false]
    );
    assert_eq!(
        clients.try_acquire("a", 2).unwrap_err().retry_after(),
        Some(ms(60_000))
    );
    assert_eq!(clients.available("d"), 1);
    clients.refund("a", 100);
    assert_eq!(["a", "b", "d"].map(|key| clients.available(key)), [3, 0, 3]);
    assert_eq!(clients.available_overall(), Some(10));
}

#[test]
fn a_key_that_starts_empty_is_kept_until_it_could_use_its_tokens() {
    let clock = ManualClock::new();
    let clients = Clients::new(Quota::per_second(1).starting_empty(), clock.clone()).max_keys(1);
    assert!(clients.try_acquire("a", 1).is_err());
    clock.advance(ms(1500));
    let refusal = clients.try_acquire("b", 1).unwrap_err();
    assert!(matches!(refusal, Refusal::TooManyKeys { .. }));
    assert_eq!(refusal.retry_after(), Some(ms(2000)));
    assert_eq!(clients.try_acquire("a", 1), Ok(()));
}

async fn passed_at(sim: &Sim, clients: &Clients, key: &str) -> u64 {
    clients.acquire(key, 1).await.unwrap();
    sim.millis()
}

#[test]
fn each_key_waits_in_its_own_line_and_then_for_the_overall_quota() {
    let keys = ["a", "a", "a", "b", "b", "c"];
    let sim = Sim::default();
    let clients = Clients::new(Quota::per_second(1), sim.clock());
    assert_eq!(
        sim.run(join_all(keys.map(|key| passed_at(&sim, &clients, key)))),
        [0, 1000, 2000, 0, 1000, 0]
    );
    let sim = Sim::default();
    let clients = Clients::new(Quota::per_second(1), sim.clock()).overall(Quota::per_second(10));
    assert_eq!(
        sim.run(join_all(keys.map(|key| passed_at(&sim, &clients, key)))),
        [0, 1000, 2000, 100, 1100, 200]
    );
}

#[test]
fn a_waiter_keeps_its_key_and_its_tokens_and_a_cancelled_one_uses_none() {
    let sim = Sim::default();
    let clients = Clients::new(Quota::per_second(1).burst(2), sim.clock()).max_keys(1);
    clients.try_acquire("a", 2).unwrap();
    let waiter = Task::waiting(clients.acquire("a", 2));
    sim.0.advance(ms(60_000));
    assert!(clients.try_acquire("a", 1).is_err() && clients.try_acquire("b", 1).is_err());
    drop(waiter);
    assert_eq!(clients.try_acquire("a", 2), Ok(()));

    let upgrade = async { clients.set_key_quota("a".into(), Quota::per_second(10)) };
    assert_eq!(
        sim.run(join(passed_at(&sim, &clients, "a"), upgrade)).0,
        60_100
    );
    assert_eq!(
        sim.run(join(passed_at(&sim, &clients, "a"), async {
            clients.refund("a", 1)
        }))
        .0,
        60_100
    );
}

#[tokio::test(start_paused = true)]
async fn waiting_is_send() {
    let task = tokio::spawn(async {
        let hosts = KeyedRateLimiter::<String, _>::new(Quota::per_second(1), TokioClock::new());
        let host = String::from("a");
        hosts
            .acquire(host.as_str(), 1)
            .await
            .and(hosts.acquire(&host, 1).await)
    });
    assert_eq!(task.await.unwrap(), Ok(()));
}

#[test]
fn shared_strings_can_be_keys() {
    let limiter = KeyedRateLimiter::<std::sync::Arc<str>, _>::new(
        Quota::per_hour(1),
        permit_pool::clock::ManualClock::new(),
    );
    let passes = ["a", "b", "a"].map(|key| limiter.try_acquire(key, 1).is_ok());
    assert_eq!(passes, [true, true, false]);
}

#[test]
fn a_key_that_once_had_a_waiter_or_a_tier_leaves_like_any_other() {
    let clock = ManualClock::new();
    let clients = Clients::new(Quota::per_second(1), clock.clone()).max_keys(2);
    clients.try_acquire("waited", 1).unwrap();
    drop(Task::waiting(clients.acquire("waited", 1)));
    clients.set_key_quota("demoted".into(), Quota::per_second(5));
    clients.remove_key_quota("demoted");
    assert_eq!(clients.stored_keys(), 2);
    clock.advance(ms(1000));
    let newcomers = ["a", "b"].map(|key| clients.try_acquire(key, 1));
    assert_eq!((newcomers, clients.stored_keys()), ([Ok(()), Ok(())], 2));
}

#[test]
fn a_key_that_takes_nothing_is_not_stored() {
    let clients = Clients::new(Quota::per_second(1), ManualClock::new());
    clients.try_acquire("free", 0).unwrap();
    clients.try_acquire("too costly", 2).unwrap_err();
    assert_eq!(clients.stored_keys(), 0);
}

#[test]
fn a_cost_above_both_bursts_is_told_the_keys() {
    let clients = Clients::new(Quota::per_second(1).burst(2), ManualClock::new())
        .overall(Quota::per_second(1).burst(5));
    assert_eq!(
        clients.try_acquire("a", 6).unwrap_err().to_string(),
        "a cost of 6 exceeds the quota's burst of 2"
    );
}

#[test]
fn at_the_cap_each_refusal_pays_for_looking_at_sixteen_keys() {
    let clients = Clients::new(Quota::per_second(1), ManualClock::new()).max_keys(5 * 16);
    (0..5 * 16).for_each(|n| clients.try_acquire(&n.to_string(), 1).unwrap());
    clients.try_acquire("new", 1).unwrap_err();
    clients.refund("0", 1);
    let admitted = [(); 5].map(|()| clients.try_acquire("new", 1).is_ok());
    assert_eq!(admitted, [false, false, false, false, true]);
}
