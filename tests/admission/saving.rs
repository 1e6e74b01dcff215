//! What keys and upstreams have spent, across a restart.

use std::time::Duration;

use permit_pool::{KeyedPool, Meter, PerKey, Quota, SavedKeys, clock::ManualClock};

use crate::support::*;

type Tenants = KeyedPool<String, ManualClock>;

const TOKENS: Meter = Meter::new("tokens");
const HOUR: Duration = Duration::from_secs(3600);
const FREE: PerKey = PerKey::new(2).rate(Quota::per_hour(2).burst(2));
const PRO: PerKey = PerKey::new(2).meter(TOKENS, Quota::fixed_window(5_000, HOUR));

fn start() -> (Sim, Tenants) {
    let sim = Sim::default();
    let tenants = sim
        .builder(9)
        .rate(Quota::per_hour(1).burst(99))
        .build()
        .keyed(FREE);
    (sim, tenants)
}

fn spend(tenants: &Tenants) {
    let pro = tenants
        .job()
        .key("pro")
        .key_settings(PRO)
        .cost(TOKENS, 4_000);
    drop((
        pro.try_reserve().unwrap(),
        tenants.job().key("free").try_reserve().unwrap(),
    ));
    tenants.pause_key_for("paused", HOUR).unwrap();
    drop(tenants.job().key("idle"));
}

/// For a pool that has been restored a quarter of an hour after `spend`.
fn assert_remembers(tenants: &Tenants) {
    assert_eq!(tenants.pool().rate_available(), Some(97));
    assert_eq!(tenants.key_stats("paused").paused_for, Some(HOUR * 3 / 4));
    let wait = |job: permit_pool::Job<_>| {
        job.try_admit()
            .err()
            .and_then(|denial| denial.retry_after())
    };
    let free = || wait(tenants.job().key("free"));
    assert_eq!([free(), free()], [None, Some(HOUR / 4)]);
    let pro = |cost| {
        wait(
            tenants
                .job()
                .key("pro")
                .key_settings(PRO)
                .cost(TOKENS, cost),
        )
    };
    assert_eq!([pro(1_001), pro(1_000)], [Some(HOUR * 3 / 4), None]);
}

#[test]
fn a_key_remembers_what_it_spent_on_a_plan_that_has_yet_to_come_again() {
    let ((_, first), (sim, second), (_, third)) = (start(), start(), start());
    spend(&first);
    assert_eq!(first.save().keys().len(), 3);
    second.restore(first.save(), HOUR / 12);
    sim.0.advance(HOUR / 12);
    drop(second.job().key("sweeps"));
    third.restore(second.save(), HOUR / 12);
    sim.0.advance(HOUR / 12);
    assert_remembers(&second);
    assert_remembers(&third);

    sim.0.advance(2 * HOUR);
    drop(second.job().key("last"));
    assert_eq!(second.stored_keys(), 1);
}

#[test]
fn the_stored_format_of_a_keyed_pool_opens() {
    let saved: SavedKeys<String> =
        toml::from_str(include_str!("fixtures/saved-keys-1.toml")).unwrap();
    let (_, tenants) = start();
    tenants.restore(saved, HOUR / 4);
    assert_remembers(&tenants);
}

#[test]
fn second_keys_and_upstreams_are_saved_without_the_pool() {
    let [before, after] = [(); 2].map(|()| {
        let (_, tenants) = start();
        (
            tenants.second_keys::<u8>(FREE),
            tenants.upstreams([FREE; 2]),
            tenants,
        )
    });
    before.1.pause_for(0, HOUR);
    drop(
        before
            .2
            .job()
            .also(&before.0, &7)
            .via(&before.1)
            .try_reserve()
            .unwrap(),
    );
    after.0.restore(before.0.save(), HOUR / 4);
    after.1.restore(before.1.save(), HOUR / 4);
    let tokens =
        [after.0.key_stats(&7), after.1.stats(0), after.1.stats(1)].map(|stats| stats.tokens);
    assert_eq!(
        (tokens, after.2.pool().rate_available()),
        ([1, 2, 1].map(Some), Some(99))
    );
    assert_eq!(after.1.stats(0).paused_for, Some(HOUR * 3 / 4));
}

#[test]
fn a_delay_is_saved_once_however_many_restarts_it_lasts_and_not_once_it_is_lifted() {
    let restart = |old: Tenants, elapsed| {
        let (_, new) = start();
        new.restore(old.save(), elapsed);
        new
    };
    let (_, mut tenants) = start();
    drop(tenants.job().key("banned").try_reserve());
    tenants.pause_key_for("banned", Duration::MAX).unwrap();
    for _ in 0..9 {
        tenants = restart(tenants, ms(1));
    }
    // What it has spent, and its delay.
    assert_eq!(tenants.save().keys().len(), 2);
    tenants.end_key_delay("banned");
    let tenants = restart(tenants, ms(1));
    let stats = tenants.key_stats("banned");
    assert_eq!((stats.paused_for, stats.tokens), (None, Some(1)));
    assert_eq!(restart(tenants, HOUR).save().keys().len(), 0);
}
