//! What an entry of `keys` takes from `per_key`.

use permit_pool::{clock::ManualClock, *};

use crate::{
    read,
    support::{Task, ms},
};

#[test]
fn a_key_whose_limit_is_lowered_keeps_the_rate() {
    let file = "limit = 9\nper_key = { limit = 2, rate = '5/s' }";
    let lowered = format!("{file}\nkeys.frail = {{ limit = 1 }}");
    for is_reloaded in [false, true] {
        let mut config: KeyedPoolConfig = read(if is_reloaded { file } else { &lowered });
        let clock = ManualClock::new();
        let hosts = config.build(clock.clone());
        if is_reloaded {
            config.reload(&hosts, read(&lowered)).unwrap();
        }
        let starts = [0, 199, 1].map(|wait| {
            clock.advance(ms(wait));
            hosts.job().key("frail").try_reserve().is_ok()
        });
        assert_eq!(starts, [true, false, true]);
        assert_eq!(hosts.key_stats("frail").limit, 1);
    }
}

#[test]
#[rustfmt::skip]
fn each_field_that_an_entry_leaves_out_comes_from_per_key() {
    let file = |entry| read::<KeyedPoolConfig>(&format!(
        "limit = 9\nper_key = {{ limit = 2, rate = '5/s', max_queued = 3, share = 4 }}\nkeys.a = {{ {entry} }}"
    ));
    for (short, whole) in [
        ("", "limit = 2, rate = '5/s', max_queued = 3, share = 4"),
        ("limit = 1", "limit = 1, rate = '5/s', max_queued = 3, share = 4"),
        ("rate = '1/s'", "limit = 2, rate = '1/s', max_queued = 3, share = 4"),
        ("max_queued = 0", "limit = 2, rate = '5/s', max_queued = 0, share = 4"),
        ("share = 1", "limit = 2, rate = '5/s', max_queued = 3, share = 1"),
    ] {
        assert_eq!(file(short), file(whole));
        assert_eq!(file(short) == file(""), short.is_empty());
    }
}

#[test]
fn none_lifts_the_rate_and_the_bound_on_the_queue() {
    let file = "limit = 9\nper_key = { limit = 1, rate = '5/s', max_queued = 0 }
        keys.free = { rate = 'none', max_queued = ' None ' }";
    let hosts = read::<KeyedPoolConfig>(file).build(ManualClock::new());
    let running = hosts.job().key("free").try_reserve().unwrap();
    let mut queued = Task::waiting(hosts.job().key("free").reserve());
    drop(running);
    assert!(queued.finish().is_ok());

    let nothing = "limit = 2\nrate = 'none'\nmax_queued = 'none'";
    assert_eq!(read::<PerKey>(nothing), PerKey::new(2));
    assert_eq!(read::<PoolConfig>(nothing), read("limit = 2"));
}

#[test]
fn an_entry_takes_each_meter_apart_and_the_rule_up_to_its_own_limit() {
    let file = |entry| {
        let meters = "meters = { tokens = '90/min', daily = '5/day' }";
        let adaptive = "adaptive = { rule = 'aimd', floor = 2, ceiling = 9 }";
        read::<KeyedPoolConfig>(&format!(
            "limit = 9\nkeys.a = {{ {entry} }}\n[per_key]\nlimit = 4\n{meters}\n{adaptive}"
        ))
    };
    let whole = "limit = 1, meters = { tokens = '9/min', daily = '5/day' }, adaptive = { rule = 'aimd', floor = 1, ceiling = 1 }";
    assert_eq!(file("limit = 1, meters.tokens = '9/min'"), file(whole));
    let pool = file("meters.daily = 'none'").build(ManualClock::new());
    let meters = |key| Vec::from_iter(pool.key_stats(key).meters().map(|(meter, _)| meter.name()));
    assert_eq!(
        [meters("a"), meters("b")],
        [vec!["tokens"], vec!["daily", "tokens"]]
    );

    let in_code = PerKey::new(4)
        .meter(Meter::new("tokens"), Quota::per_minute(9))
        .adaptive(Adaptive::gradient(1..=8));
    assert_eq!(
        read::<PerKey>(
            "limit = 4\nmeters.tokens = '9/min'\nadaptive = { rule = 'gradient', floor = 1, ceiling = 8 }"
        ),
        in_code
    );
}
