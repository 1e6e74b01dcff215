use std::fmt::Debug;

use permit_pool::*;
use serde::de::DeserializeOwned;

use crate::read;

/// Checks the message alone, without the line of the file that toml quotes.
#[track_caller]
fn assert_errors<T: DeserializeOwned + Debug>(start: &str, cases: &[(&str, &str)]) {
    for (rest, expected) in cases {
        let error = toml::from_str::<T>(&format!("{start}\n{rest}")).unwrap_err();
        assert!(
            error.message().starts_with(expected),
            "{rest}: {}",
            error.message()
        );
    }
}

#[test]
#[rustfmt::skip]
fn a_bad_pool_names_the_field() {
    assert_errors::<PoolConfig>("", &[
        ("", "missing field `limit`"),
        ("limit = 0", "`limit`: a pool's limit must be from 1 to"),
        ("limit = -1", "`limit`: it must not be negative, but is -1"),
    ]);
    assert_errors::<PoolConfig>("limit = 20", &[
        ("max_queue = 5", "unknown field `max_queue`"),
        ("rate = '0/s'", r#"`rate`: "0/s" is not a quota: a quota's rate must be from 1"#),
        ("shares = { high = 8, normal = 0, low = 1 }", "`shares`: the normal priority's share must be from 1"),
        ("shares = { high = 8, normal = 4, lo = 1 }", "unknown field `lo`"),
        ("adaptive = { rule = 'aimd', floor = 2, ceiling = 19 }", "`limit`: an adaptive pool's first limit must be from 2 to 19, but is 20"),
        ("adaptive = { rule = 'aimd', floor = 21, ceiling = 30 }", "`limit`: an adaptive pool's first limit must be from 21 to 30, but is 20"),
        ("adaptive = { rule = 'gradient', floor = 0, ceiling = 30 }", "`adaptive`: an adaptive limit's floor must be from 1"),
        ("adaptive = { rule = 'vegas', floor = 1, ceiling = 30 }", r#"`adaptive`: `rule`: it must be "aimd" or "gradient", but is "vegas""#),
        ("adaptive = { rule = 'aimd', floor = 1, max = 30 }", "unknown field `max`"),
        ("retry_budget = { percent = 0, reserve = 1 }", "`retry_budget`: a retry budget's percentage must be from 1"),
        ("retry_budget = { percent = 1, reserve = 1, ttl = 1 }", "unknown field `ttl`"),
        ("max_retry_after = '0s'", "`max_retry_after`: a duration must be above zero"),
        ("meters = { a = '1/s', b = '1/s', c = '1/s', d = '1/s', e = '1/s' }", "`meters`: a pool's number of meters must be from 0 to 4, but is 5"),
        ("per_key.limit = 1", "`per_key` is for a pool with keys"),
        ("max_keys = 1", "`max_keys` is for a pool with keys"),
        ("keys.a.limit = 1", "`keys` is for a pool with keys"),
    ]);
}

#[test]
#[rustfmt::skip]
fn a_bad_key_names_the_key_and_the_field() {
    assert_errors::<KeyedPoolConfig>("limit = 20", &[
        ("", "missing field `per_key`"),
        ("per_key.rate = '1/s'", "`per_key`: missing field `limit`"),
        ("per_key.limit = 0", "`per_key`: `limit`: a key's limit must be from 1"),
        ("per_key = { limit = 1, meters.a = 'often' }", "`per_key`: `meters.a`: "),
        ("per_key = { limit = 1, meters = { a = '1/s', b = '1/s', c = '1/s', d = '1/s', e = '1/s' } }", "`per_key`: `meters.e`: a key's number of meters must be from 0 to 4"),
        ("per_key = { limit = 9, adaptive = { rule = 'aimd', floor = 1, ceiling = 8 } }", "`per_key`: `limit`: an adaptive key's first limit must be from 1 to 8"),
        ("per_key = { limit = 1, burst = 2 }", "unknown field `burst`"),
        ("per_key.limit = 1\nmax_keys = 0", "`max_keys`: a cap on keys must be from 1"),
        ("per_key.limit = 1\nkeys.a = { limit = 1, share = 0 }", r#"`keys."a"`: `share`: a key's share must be from 1"#),
    ]);
}

#[test]
#[rustfmt::skip]
fn a_bad_retry_names_the_field() {
    assert_errors::<Retry>("", &[
        ("attempts = 3", "missing field `backoff`"),
        ("backoff = 100", r#"`backoff`: it is not a duration such as "250ms": time unit needed"#),
        ("backoff = '100'", "`backoff`: it is not a duration"),
        ("backoff = '-1s'", "`backoff`: it is not a duration"),
        ("backoff = '1,5s'", "`backoff`: it is not a duration"),
        ("backoff = ''", "`backoff`: a duration must be above zero"),
        ("backoff = '5M'", r#"`backoff`: "M" could be a minute or a month"#),
        ("backoff = '18446744073709551615s 999999999ns 1ns'", "`backoff`: it is not a duration such as \"250ms\": it is too long"),
        ("backoff = '1s'\nattempts = 0", "`attempts`: a retry's attempts must be from 1"),
        ("backoff = '1s'\ntime_limit = '0'", "`time_limit`: a duration must be above zero"),
        ("backoff = '1s'\nmax_backoff = '5ms'", "`max_backoff` must be at least `backoff`, which is 1s, but is 5ms"),
        ("backoff = '1s'\ntries = 2", "unknown field `tries`"),
    ]);
    assert!(toml::from_str::<Retry>("backoff = '1s'\nmax_backoff = '1s'").is_ok());
}

#[test]
fn a_later_format_is_refused_by_its_number() {
    let later = [(
        "format = 2",
        "`format` is 2, but this release of permit-pool reads only format 1",
    )];
    assert_errors::<PoolConfig>("limit = 1", &later);
    assert_errors::<KeyedPoolConfig>("limit = 1\nper_key.limit = 1", &later);
    assert_errors::<PerKey>("limit = 1", &later);
    assert_errors::<Retry>("backoff = '1s'", &later);
}

#[test]
#[cfg(not(lean))]
fn a_name_that_json_gives_twice_is_refused() {
    let file = r#"{"limit": 1, "meters": {"tokens": "1/s", "tokens": "2/s"}}"#;
    let error = serde_json::from_str::<PoolConfig>(file)
        .unwrap_err()
        .to_string();
    assert!(error.starts_with(r#""tokens" is given twice"#), "{error}");
}

#[test]
fn what_needs_a_clock_is_named() {
    let config: PoolConfig = read(
        "limit = 2\nrate = '1/s'\nmeters.a = '1/s'\nlatency = true\nmax_retry_after = '1s'
        adaptive = { rule = 'aimd', floor = 1, ceiling = 2 }\nretry_budget = { percent = 1, reserve = 0 }",
    );
    assert_eq!(
        config.build_without_clock().unwrap_err().to_string(),
        "`rate`, `meters`, `adaptive`, `retry_budget`, `max_retry_after`, `latency` cannot be set on a pool without a clock"
    );
}

#[test]
fn any_duration_is_read_or_refused_by_name() {
    let parts = [
        "18446744073709551615",
        "999999999",
        "1000000000",
        "0",
        "1",
        ".",
        "5",
        " ",
        "_",
        "s",
        "ns",
        "ms",
        "µs",
        "M",
        "years",
        "é",
        "-",
        "forever",
    ];
    let (mut rng, mut accepted) = (fastrand::Rng::with_seed(1), 0);
    for _ in 0..crate::support::many(20_000) {
        let text = String::from_iter((0..rng.usize(..7)).map(|_| rng.choice(parts).unwrap()));
        match toml::from_str::<Retry>(&format!("backoff = '{text}'")) {
            Ok(_) => accepted += 1,
            Err(error) => assert!(error.message().starts_with("`backoff`: "), "{text}"),
        }
    }
    assert!(accepted > 0);
}
