//! Every value of a stored file, by what it makes a pool do.

use std::{
    cell::RefCell,
    future::{pending, ready},
    time::Duration,
};

use permit_pool::{clock::ManualClock, *};

use crate::{
    read,
    support::{Sim, Task, ms, now},
};

const FILE: &str = include_str!("fixtures/format-1.toml");
const TOKENS: Meter = Meter::new("tokens");

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    pool: KeyedPoolConfig,
    gradient: PoolConfig,
    retry: Retry,
}

fn keyed() -> KeyedPool<String, ManualClock> {
    read::<File>(FILE).pool.build(ManualClock::new())
}

#[test]
fn the_limit_and_the_quotas() {
    let pool = keyed().pool().clone();
    assert_eq!(pool.limit(), 20);
    assert_eq!(pool.rate(), Some(Quota::per_minute(60_000).burst(500)));
    assert_eq!(
        pool.meter(TOKENS),
        Ok(Quota::per_minute(90_000).burst(9_000))
    );
    let window = Quota::in_any_window(5_000, Duration::from_secs(90), 1_000);
    assert_eq!(pool.meter(Meter::new("bytes")), Ok(window));
    assert!(pool.latency().is_some());
}

#[test]
fn the_queue_bound() {
    let pool = keyed().pool().clone();
    let _full = pool.job().weight(20).try_reserve().unwrap();
    let _queued = [(); 7].map(|()| Task::waiting(pool.reserve()));
    assert_eq!(now(pool.reserve()).unwrap_err(), PoolError::QueueFull);
}

#[test]
fn the_shares() {
    let sim = Sim::default();
    let file: File = read(&FILE.replace("max_queued = 7", ""));
    let pool = file.pool.build(sim.clock()).pool().clone();
    let starts = RefCell::new(Vec::new());
    let priorities = [Priority::High, Priority::Normal, Priority::Low];
    let jobs = priorities.repeat(30).into_iter().map(|priority| {
        let (sim, starts) = (&sim, &starts);
        pool.job()
            .weight(20)
            .priority(priority)
            .spawn_limited(async move {
                starts.borrow_mut().push(priority);
                sim.work(1).await
            })
    });
    sim.run(futures_util::future::join_all(jobs));
    // The first found the pool idle.
    let count = |of| {
        starts.borrow()[1..27]
            .iter()
            .filter(|&&own| own == of)
            .count()
    };
    assert_eq!(priorities.map(count), [16, 8, 2]);
}

#[test]
fn the_adaptive_limits() {
    let (sim, file) = (Sim::default(), read::<File>(FILE));
    let pool = file.pool.build(sim.clock()).pool().clone();
    let overload = || {
        sim.clock().advance(ms(1));
        let job = pool.job().outcome(|_| Outcome::Overload);
        sim.run(job.spawn_limited(sim.work(1))).unwrap();
        pool.limit()
    };
    assert_eq!([(); 3].map(|()| overload()), [18, 17, 17]);
    let heavy = now(pool.job().weight(31).reserve()).unwrap_err();
    assert!(matches!(heavy, PoolError::TooHeavy { limit: 30, .. }));

    // The rules differ in how a limit grows when all goes well.
    let growth = |pool: Pool<ManualClock>| {
        sim.run(pool.map(0..2_000, |_| sim.work(10)));
        pool.limit()
    };
    let by_hand = |rule| Pool::builder(10).clock(sim.clock()).adaptive(rule).build();
    let gradient = growth(file.gradient.build(sim.clock()));
    assert_eq!(gradient, growth(by_hand(Adaptive::gradient(1..=400))));
    let aimd: PoolConfig =
        read("limit = 10\nadaptive = { rule = 'aimd', floor = 1, ceiling = 400 }");
    let aimd = growth(aimd.build(sim.clock()));
    assert_eq!(aimd, growth(by_hand(Adaptive::aimd(1..=400))));
    assert_ne!(aimd, gradient);
}

#[test]
fn the_retry_budget() {
    let (sim, file) = (Sim::default(), read::<File>(FILE));
    let pool = file.pool.build(sim.clock()).pool().clone();
    let retries = [(); 8].map(|()| {
        let job = pool.retry(file.retry, || ready(Err::<(), ()>(())));
        assert_eq!(sim.run(job), Ok(Err(())));
        pool.stats().retries
    });
    assert_eq!(retries, [3, 3, 3, 4, 4, 4, 4, 5]);
}

#[test]
fn the_longest_delay() {
    let pool = keyed().pool().clone();
    let for_ever = |_: &()| Report::new(Outcome::Overload).retry_after(Duration::MAX);
    now(pool.job().report(for_ever).spawn_limited(async {})).unwrap();
    assert_eq!(pool.paused_for(), Some(Duration::from_secs(600)));
}

#[test]
fn the_keys() {
    let pool = keyed();
    let of = |key| (pool.key_stats(key).limit, pool.key_stats(key).tokens);
    let expected = [(2, Some(4)), (1, Some(0)), (16, Some(4))];
    assert_eq!(["any", "frail.example", "gold"].map(of), expected);

    let _running = ["a", "a", "b"].map(|key| pool.job().key(key).try_reserve().unwrap());
    let _queued = Task::waiting(pool.job().key("a").reserve());
    let refusal = |key| now(pool.job().key(key).reserve()).unwrap_err();
    assert_eq!(refusal("a"), PoolError::QueueFull);
    assert!(matches!(
        refusal("c"),
        PoolError::TooManyKeys { max_keys: 2, .. }
    ));

    let table = &read::<toml::Table>(FILE)["pool"];
    let alone = |value: &toml::Value| value.clone().try_into::<PerKey>().unwrap();
    let rate = Quota::per_second(5).burst(4);
    assert_eq!(
        alone(&table["per_key"]),
        PerKey::new(2).rate(rate).max_queued(1).share(2)
    );
    let frail = PerKey::new(1).rate(Quota::per_second(1).starting_empty());
    assert_eq!(alone(&table["keys"]["frail.example"]), frail);
    assert_eq!(
        alone(&table["keys"]["gold"]),
        PerKey::new(16).max_queued(50).share(6)
    );
}

#[test]
fn the_retry() {
    let (sim, retry) = (Sim::default(), read::<File>(FILE).retry);
    let backoff = Backoff::exponential(ms(100))
        .max(ms(1_500))
        .jitter(false)
        .seed(7);
    let by_hand = Retry::new(backoff).attempts(8).time_limit(ms(90_000));
    assert_eq!(format!("{retry:?}"), format!("{by_hand:?}"));

    let (pool, mut starts) = (sim.pool(1), Vec::new());
    let failing = pool.retry(retry, || {
        starts.push(sim.millis());
        ready(Err::<(), ()>(()))
    });
    assert_eq!(sim.run(failing), Ok(Err(())));
    assert_eq!(starts, [0, 100, 300, 700, 1_500, 3_000, 4_500, 6_000]);

    let stuck = pool
        .job()
        .timeout(ms(5))
        .retry(retry, pending::<Result<(), ()>>);
    assert_eq!(
        (sim.run(stuck), sim.millis()),
        (Err(PoolError::Timeout), 6_005)
    );
}

#[test]
fn what_is_absent_has_its_default() {
    let pool = read::<PoolConfig>("limit = 3").build(ManualClock::new());
    assert_eq!((pool.rate(), pool.latency()), (None, None));
    let for_ever = |_: &()| Report::new(Outcome::Overload).retry_after(Duration::MAX);
    now(pool.job().report(for_ever).spawn_limited(async {})).unwrap();
    assert_eq!(
        (pool.limit(), pool.paused_for()),
        (3, Some(Duration::from_secs(3_600)))
    );

    assert_eq!(read::<PerKey>("limit = 3"), PerKey::new(3).share(1));
    let backoff = Backoff::exponential(ms(5)).max(ms(60_000)).jitter(true);
    let (retry, by_hand) = (
        read::<Retry>("backoff = '5ms'"),
        Retry::new(backoff).attempts(3),
    );
    assert_eq!(format!("{retry:?}"), format!("{by_hand:?}"));

    let least = "limit = 3\nper_key.limit = 1";
    let spelt_out = format!("{least}\nmax_keys = 1_000_000\nlatency = false\nformat = 1");
    assert_eq!(read::<KeyedPoolConfig>(least), read(&spelt_out));
}

#[test]
fn a_file_as_editors_save_it_gives_the_same_settings() {
    let clean: File = read(FILE);
    for text in [
        FILE.replace('\n', "\r\n"),
        format!("\u{feff}{FILE}"),
        FILE.replace(" = ", "\t=\t").replace('\n', "  \n"),
        FILE.trim_end().replace('"', "'"),
        FILE.replace("10min", " 10 Minutes ")
            .replace("1s 500ms", "1_500MS"),
        FILE.replace("1min 30s", "1.5 min")
            .replace("per minute", "/ MIN"),
    ] {
        let file: File = read(&text);
        assert_eq!(file.pool, clean.pool);
        assert_eq!(format!("{:?}", file.retry), format!("{:?}", clean.retry));
    }
}
