//! The page that a scrape gives.

#![cfg(not(loom))]

mod support;

use std::{
    collections::BTreeSet,
    future::ready,
    io::Write,
    process::{Command, Stdio},
    sync::LazyLock,
    time::Duration,
};

use futures_util::future::join_all;
use permit_pool::{clock::ManualClock, *};
use prometheus_client::{encoding::prometheus_text, registry::Registry};
use support::{Sim, Task, ms, now};

fn scrape(pools: &PoolCollector) -> String {
    let (mut registry, mut page) = (Registry::default(), String::new());
    registry.register_collector(Box::new(pools.clone()));
    prometheus_text::encode(&mut page, &registry).unwrap();
    page
}

/// The samples whose names begin with `permit_pool_` and then `start`, without the former.
fn samples<'a>(page: &'a str, start: &str) -> Vec<&'a str> {
    let all = page
        .lines()
        .filter_map(|line| line.strip_prefix("permit_pool_"));
    all.filter(|line| line.starts_with(start)).collect()
}

#[test]
fn each_figure_of_a_keyed_pool_has_its_series() {
    const TOKENS: Meter = Meter::new("tokens");
    let sim = Sim::default();
    let builder = Pool::builder(9)
        .clock(sim.clock())
        .rate(Quota::per_hour(1).burst(100));
    let keyed: KeyedPool<String, _> = builder.build().keyed(PerKey::new(9));
    let (pool, pools) = (keyed.pool(), PoolCollector::new());
    pools.insert("p", keyed.clone());
    keyed.set_max_keys(1).unwrap();

    for (outcome, times) in [(Outcome::Success, 1), (Outcome::Overload, 2)] {
        for _ in 0..times {
            now(pool.job().outcome(|_| outcome).spawn_limited(async {})).unwrap();
        }
    }
    let retry = |delay| Retry::new(Backoff::exponential(delay).jitter(false)).attempts(6);
    let fail = || ready(Err::<(), ()>(()));
    assert_eq!(sim.run(pool.retry(retry(ms(1)), fail)), Ok(Err(())));
    let _in_backoff = Task::waiting(pool.retry(retry(ms(60_000)), fail));
    let _running = [3, 4].map(|weight| {
        keyed
            .job()
            .key("secret")
            .weight(weight)
            .try_reserve()
            .unwrap()
    });

    let blocked = || pool.job().weight(9);
    let refuse = |times, job: &dyn Fn() -> bool| assert!((0..times).all(|_| job()));
    refuse(2, &|| blocked().try_reserve().is_err());
    refuse(3, &|| now(pool.job().weight(10).reserve()).is_err());
    refuse(4, &|| {
        let mut job = Task::waiting(blocked().reserve());
        pool.clear();
        job.finish().is_err()
    });
    refuse(5, &|| {
        sim.run(blocked().queue_timeout(ms(1)).reserve()).is_err()
    });
    refuse(6, &|| now(pool.job().cost(TOKENS, 1).reserve()).is_err());
    refuse(7, &|| now(keyed.job().key("other").reserve()).is_err());
    (0..8).for_each(|_| drop(Task::waiting(blocked().reserve())));
    let _queued = [(); 3].map(|()| Task::waiting(blocked().reserve()));
    pool.close();
    refuse(1, &|| now(pool.reserve()).is_err());

    assert_eq!(
        samples(&scrape(&pools), ""),
        [
            r#"limit{pool="p"} 9"#,
            r#"slots_in_use{pool="p"} 7"#,
            r#"jobs_running{pool="p"} 2"#,
            r#"jobs_queued{pool="p"} 3"#,
            r#"jobs_between_attempts{pool="p"} 1"#,
            r#"paused{pool="p"} 0"#,
            r#"closed{pool="p"} 1"#,
            r#"rate_tokens{pool="p"} 88"#,
            r#"stored_keys{pool="p"} 1"#,
            r#"jobs_completed_total{pool="p"} 4"#,
            r#"jobs_cancelled_total{pool="p"} 8"#,
            r#"retries_total{pool="p"} 5"#,
            r#"bad_reports_total{pool="p"} 0"#,
            r#"jobs_refused_total{pool="p",cause="closed"} 1"#,
            r#"jobs_refused_total{pool="p",cause="queue_full"} 2"#,
            r#"jobs_refused_total{pool="p",cause="too_heavy"} 3"#,
            r#"jobs_refused_total{pool="p",cause="cleared"} 4"#,
            r#"jobs_refused_total{pool="p",cause="queue_timeout"} 5"#,
            r#"jobs_refused_total{pool="p",cause="too_costly"} 6"#,
            r#"jobs_refused_total{pool="p",cause="too_many_keys"} 7"#,
            r#"outcomes_total{pool="p",outcome="success"} 1"#,
            r#"outcomes_total{pool="p",outcome="failure"} 7"#,
            r#"outcomes_total{pool="p",outcome="overload"} 2"#,
        ]
    );
}

#[test]
fn nineteen_timeouts_in_twenty_show_as_refused_waits() {
    let sim = Sim::default();
    let pool = Pool::builder(1)
        .clock(sim.clock())
        .latency()
        .build()
        .shared();
    let pools = PoolCollector::with_buckets([1_000, 100, 1_000].map(ms));
    pools.insert("p", pool.clone());
    let job = |_| {
        pool.job()
            .queue_timeout(ms(500))
            .spawn_limited(sim.work(2_000))
    };
    sim.run(join_all((0..20).map(job)));

    let latency = pool.latency().unwrap();
    assert_eq!(
        (latency.queued.count, latency.queued.p95),
        (1, Duration::ZERO)
    );
    assert_eq!(latency.refused.count, 19);
    assert!(latency.refused.p95.abs_diff(ms(500)) <= ms(35));

    let page = scrape(&pools);
    for (name, sum, [short, long, all]) in [
        ("queued", "0.0", [1, 1, 1]),
        ("running", "2.0", [0, 0, 1]),
        ("refused", "9.5", [0, 19, 19]),
    ] {
        let expected = [
            format!(r#"{name}_seconds_sum{{pool="p"}} {sum}"#),
            format!(r#"{name}_seconds_count{{pool="p"}} {all}"#),
            format!(r#"{name}_seconds_bucket{{pool="p",le="0.1"}} {short}"#),
            format!(r#"{name}_seconds_bucket{{pool="p",le="1"}} {long}"#),
            format!(r#"{name}_seconds_bucket{{pool="p",le="+Inf"}} {all}"#),
        ];
        let (mut found, mut expected) = (samples(&page, name), expected);
        found.sort();
        expected.sort();
        assert_eq!(found, expected);
    }
}

#[test]
fn a_wait_for_a_key_or_a_token_that_times_out_is_a_refused_wait() {
    let sim = Sim::default();
    let builder = Pool::builder(9)
        .clock(sim.clock())
        .rate(Quota::per_hour(1).burst(2));
    let keyed: KeyedPool<u8, _> = builder.latency().build().keyed(PerKey::new(1));
    let _running = keyed.job().key(&1).try_reserve().unwrap();
    let refused = sim.run(keyed.job().key(&1).queue_timeout(ms(30)).reserve());
    assert_eq!(refused.unwrap_err(), PoolError::QueueTimeout);
    let _last_token = keyed.job().try_reserve().unwrap();
    let results = sim.run(keyed.pool().job().queue_timeout(ms(400)).map([()], ready));
    assert_eq!(results, [Err(PoolError::QueueTimeout)]);
    let waits = keyed.pool().latency_histograms().unwrap().refused();
    assert_eq!((waits.count(), waits.sum()), (2, ms(430)));
}

#[test]
fn meters_and_upstreams_have_gauges_and_keys_have_none() {
    const TOKENS: Meter = Meter::new("tokens");
    let metered = |burst| PerKey::new(4).meter(TOKENS, Quota::per_hour(1).burst(burst));
    let pool = Pool::builder(9)
        .clock(ManualClock::new())
        .meter(TOKENS, Quota::per_hour(1).burst(90));
    let (tenants, pools) = (
        pool.build().keyed::<String>(metered(70)),
        PoolCollector::new(),
    );
    pools.insert("p", tenants.clone());
    let upstreams = tenants.upstreams([metered(50), PerKey::new(2).rate(Quota::per_hour(1))]);
    upstreams.pause_for(1, ms(1));
    let slot = tenants
        .job()
        .key("secret")
        .cost(TOKENS, 8)
        .via(&upstreams)
        .try_reserve()
        .unwrap();

    let page = scrape(&pools);
    assert_eq!(
        samples(&page, "meter_"),
        [r#"meter_tokens{pool="p",meter="tokens"} 82"#]
    );
    assert_eq!(
        samples(&page, "upstream_"),
        [
            r#"upstream_limit{pool="p",upstream="0"} 4"#,
            r#"upstream_limit{pool="p",upstream="1"} 2"#,
            r#"upstream_slots_in_use{pool="p",upstream="0"} 1"#,
            r#"upstream_slots_in_use{pool="p",upstream="1"} 0"#,
            r#"upstream_paused{pool="p",upstream="0"} 0"#,
            r#"upstream_paused{pool="p",upstream="1"} 1"#,
            r#"upstream_rate_tokens{pool="p",upstream="1"} 1"#,
            r#"upstream_meter_tokens{pool="p",upstream="0",meter="tokens"} 42"#,
        ]
    );
    assert!(!page.contains("secret"));
    drop((slot, upstreams));
    assert!(!scrape(&pools).contains("upstream"));
}

fn every_kind_of_pool() -> PoolCollector {
    static FIXED: Pool = Pool::new(1);
    let timed = |limit| Pool::builder(limit).clock(ManualClock::new()).latency();
    let pools = PoolCollector::new();
    pools.insert("static", &FIXED);
    pools.insert("shared", Pool::new(2).shared());
    pools.insert(
        "a \"b\"\\\n",
        timed(3).rate(Quota::per_second(1)).build().shared(),
    );
    pools.insert("keyed", timed(4).build().keyed::<u8>(PerKey::new(1)));
    pools
}

#[test]
fn several_pools_share_each_description_and_have_only_their_own_series() {
    let page = scrape(&every_kind_of_pool());
    let limits = [
        r#"limit{pool="a \"b\"\\\n"} 3"#,
        r#"limit{pool="keyed"} 4"#,
        r#"limit{pool="shared"} 2"#,
        r#"limit{pool="static"} 1"#,
    ];
    assert_eq!(samples(&page, "limit"), limits);
    let counts = ["rate_tokens", "stored_keys", "queued_seconds_count"];
    assert_eq!(counts.map(|name| samples(&page, name).len()), [1, 1, 2]);
    assert_eq!(
        BTreeSet::from_iter(page.lines()).len(),
        page.lines().count()
    );
}

#[test]
fn a_keyed_pool_counts_its_keys_whether_it_is_cloned_or_borrowed() {
    static KEYED: LazyLock<KeyedPool<u8, ManualClock>> =
        LazyLock::new(|| Sim::default().pool(4).keyed(PerKey::new(1)));
    let pools = PoolCollector::new();
    pools.insert("borrowed", &*KEYED);
    pools.insert("cloned", KEYED.clone());
    let _running = [1, 2, 3].map(|key| KEYED.job().key(&key).try_reserve().unwrap());
    assert_eq!(
        samples(&scrape(&pools), "stored_keys"),
        [
            r#"stored_keys{pool="borrowed"} 3"#,
            r#"stored_keys{pool="cloned"} 3"#
        ]
    );
}

#[test]
fn pools_are_read_at_each_scrape_and_can_be_replaced_and_removed() {
    let (sim, pools) = (Sim::default(), PoolCollector::new());
    let pool = sim.pool(1).shared();
    pools.insert("p", Pool::new(5).shared());
    pools.insert("p", pool.clone());
    let is_paused = || samples(&scrape(&pools), "paused") == [r#"paused{pool="p"} 1"#];
    pool.pause_for(ms(10));
    assert!(is_paused());
    sim.clock().advance(ms(10));
    assert!(!is_paused());
    pool.pause();
    assert!(is_paused());
    assert!(pools.remove("p"));
    assert_eq!(scrape(&pools), "");
}

#[test]
#[ignore = "needs promtool on the PATH"]
fn promtool_accepts_the_page() {
    let mut promtool = Command::new("promtool");
    let promtool = promtool.args(["check", "metrics"]).stdin(Stdio::piped());
    let mut promtool = promtool.spawn().unwrap();
    let page = scrape(&every_kind_of_pool());
    promtool
        .stdin
        .take()
        .unwrap()
        .write_all(page.as_bytes())
        .unwrap();
    assert!(promtool.wait().unwrap().success());
}
