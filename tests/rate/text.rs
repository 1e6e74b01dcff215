//! Quotas as text.

use std::time::Duration;

use permit_pool::Quota;

use crate::support::*;

fn cause(text: &str) -> String {
    let error = text.parse::<Quota>().unwrap_err().to_string();
    error.split_once(" is not a quota: ").unwrap().1.into()
}

#[test]
fn every_spelling_gives_the_same_quota() {
    let window = Quota::in_any_window(36_000, ms(3_600_000), 2_800).starting_empty();
    let cases: [(Quota, &[&str]); 7] = [
        (
            Quota::per_second(50),
            &[
                "50/s",
                "50 / sec",
                "\u{feff} 50\u{a0}Per\tSecond\r\n",
                "50/1s",
                "50/1000ms",
            ],
        ),
        (
            Quota::per_minute(90_000),
            &[
                "90000/min",
                "90_000/MIN",
                "90,000 per minute",
                "90\u{202f}000/m",
            ],
        ),
        (
            Quota::new(5, ms(90_000)),
            &[
                "5/90s",
                "5/1m30s",
                "5 every 1 min 30 s",
                "5/1.5min",
                "5/90_000ms",
            ],
        ),
        (
            Quota::per_minute(500).burst(20),
            &[
                "500/min, burst 20",
                "500/min burst=20",
                "500/min (Burst: 20)",
            ],
        ),
        (
            window,
            &[
                "36000/h, burst 2800, in any window, starting empty",
                "36,000/hour;starting_empty;in any window;burst 2,800",
            ],
        ),
        (
            Quota::new(3, ms(172_800_000)),
            &["3/2days", "3 per 48 hours"],
        ),
        (
            Quota::new(7, Duration::MAX),
            &["7/forever", "7/18446744073709551615s 999999999ns"],
        ),
    ];
    for (quota, texts) in cases {
        assert_eq!(quota.to_string(), texts[0]);
        for text in texts {
            assert_eq!(text.parse(), Ok(quota), "{text:?}");
        }
    }
}

#[test]
fn quotas_as_servers_and_their_manuals_write_them() {
    for (text, quota) in [
        ("12r/s", Quota::per_second(12)),
        ("40r/m burst=5", Quota::per_minute(40).burst(5)),
        ("80 requests per minute", Quota::per_minute(80)),
        ("80 req/s", Quota::per_second(80)),
        ("80 rpm", Quota::per_minute(80)),
        ("80QPS, burst 3", Quota::per_second(80).burst(3)),
        ("90,000 TPM", Quota::per_minute(90_000)),
        ("0.5/s", Quota::new(1, ms(2000))),
        (".125 rps", Quota::new(1, ms(8000))),
        ("2.5/s", Quota::new(2, ms(800))),
        ("50.0/s", Quota::per_second(50)),
        ("0.3/s", Quota::new(1, Duration::from_nanos(3_333_333_334))),
        (
            "10_000_000_000/day",
            Quota::new(1_000_000_000, ms(8_640_000)),
        ),
    ] {
        assert_eq!(text.parse(), Ok(quota), "{text:?}");
    }
}

#[test]
fn the_text_says_whether_a_burst_was_stated() {
    let quota = Quota::per_second(50);
    for (quota, text) in [(quota, "50/s"), (quota.burst(1), "50/s, burst 1")] {
        assert_eq!((quota.to_string(), text.parse()), (text.into(), Ok(quota)));
    }
}

#[test]
fn an_error_names_its_cause() {
    for (text, expected) in [
        ("", "it has no period"),
        ("50/", "the period is missing"),
        ("50/ burst 3", "the period is missing"),
        (
            "0/s",
            "a quota's rate must be from 1 to 4294967295, but is 0",
        ),
        ("0.0/s", "a quota's rate must be from 1"),
        ("1.2.3/s", r#"but is "1.2.3""#),
        ("10.000/day", "could be a fraction or thousands"),
        ("2.5/forever", "a whole number"),
        ("2.5/s in any window", "a whole number"),
        ("12/minute;90/hour", "it is two quotas"),
        ("12 per minute, burst 3, 90 rph", "it is two quotas"),
        ("1,5/s", r#"but is "1,5""#),
        ("-5/s", r#"but is "-5""#),
        ("4294967296/forever", r#"but is "4294967296""#),
        ("4294967296/ns", "too high"),
        ("5k/s", r#"but is "5k""#),
        ("5 million requests/s", r#"but is "5 million""#),
        ("5/0s", "a quota's period in nanoseconds must be from 1"),
        ("5/90", r#"the period "90" cannot be read"#),
        ("5/fortnight", r#"unknown time unit "fortnight""#),
        ("5/s, brust 3", r#"the period "s brust 3" cannot be read"#),
        ("5/M", "could be a minute, a month or a million"),
        ("5/18446744073709551615s1000ms", "it is too long"),
        ("5/s burst 0", "a quota's burst must be from 1"),
        (
            "5/s burst",
            r#"the burst must be a whole number from 1 to 4294967295, but is """#,
        ),
        ("5/s burst 2 burst 3", "it has two bursts"),
        ("5/s starting full", r#""starting full" is none of"#),
        (
            "5/s burst 5 in any window",
            "to leave a rate, must be from 1 to 4, but is 5",
        ),
    ] {
        assert!(cause(text).contains(expected), "{text:?}: {}", cause(text));
    }
    assert!(
        "9".repeat(10_000)
            .parse::<Quota>()
            .unwrap_err()
            .to_string()
            .len()
            < 200
    );
}

#[test]
fn any_text_parses_or_gives_an_error() {
    let pieces = Vec::from_iter(
        "0|1|7|000|4294967295|18446744073709551615|1000ms|/|/| per | | |,|_|.|-|s|s|min|M|µs|years|forever|rpm|r| burst \
         | in any window| starting empty|in|é|\u{feff}|\0".split('|'),
    );
    let (mut random, mut parsed) = (fastrand::Rng::with_seed(1), 0);
    for _ in 0..many(30_000) {
        let mut text = String::from(random.choice(["", "9/", "9/s", "9/2"]).unwrap());
        for _ in 0..random.usize(..7) {
            match random.u8(..20) {
                0 => text.push(random.char(..)),
                _ => text += random.choice(&pieces).unwrap(),
            }
        }
        match text.parse::<Quota>() {
            Ok(quota) => {
                assert_eq!(quota.to_string().parse(), Ok(quota), "{text:?}");
                parsed += 1;
            }
            Err(error) => assert!(error.to_string().contains(" is not a quota: "), "{text:?}"),
        }
    }
    assert!(parsed >= many(30_000) / 50, "{parsed}");
}

#[test]
fn every_quota_prints_as_a_text_that_parses_as_it() {
    let mut random = fastrand::Rng::with_seed(2);
    for _ in 0..many(10_000) {
        let quota = crate::extremes::random_quota(&mut random);
        assert_eq!(quota.to_string().parse(), Ok(quota), "{quota}");
    }
}

#[test]
#[cfg(not(lean))]
fn serde_uses_the_text() {
    let quota = Quota::per_minute(500).burst(20);
    assert_eq!(
        serde_json::to_string(&quota).unwrap(),
        r#""500/min, burst 20""#
    );
    let read = |json| serde_json::from_str::<Quota>(json).map_err(|error| error.to_string());
    assert_eq!(read(r#""500 per minute burst 20""#), Ok(quota));
    assert!(
        read("500")
            .unwrap_err()
            .contains(r#"expected a quota, such as "50/s""#)
    );
    assert!(read(r#""0/s""#).unwrap_err().contains("must be from 1"));
}
