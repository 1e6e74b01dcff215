use std::{
    pin::pin,
    sync::{Arc, OnceLock},
    task::{Wake, Waker},
};

use permit_pool::{clock::ManualClock, *};

use crate::{
    read,
    support::{Sim, Task, ms, now, poll_with},
};

const TOKENS: Meter = Meter::new("tokens");

#[test]
fn queued_jobs_follow_a_new_rate() {
    let sim = Sim::default();
    let mut config: PoolConfig = read("limit = 5\nrate = '1/h, starting empty'");
    let pool = config.build(sim.clock());
    let jobs = (0..3).map(|_| pool.spawn_limited(async { sim.millis() }));
    let mut jobs = Task::waiting(futures_util::future::join_all(jobs));
    config
        .reload(&pool, read("limit = 5\nrate = '10/s'"))
        .unwrap();
    assert!(jobs.is_woken());
    assert_eq!(sim.run(&mut jobs.future), [100, 200, 300].map(Ok));
}

#[test]
fn a_fixed_window_keeps_what_it_spent_and_its_reset() {
    let file = |tokens| format!("limit = 1\nmeters.tokens = '{tokens}/min, fixed window'");
    let (mut config, clock): (PoolConfig, _) = (read(&file(9)), ManualClock::new());
    let pool = config.build(clock.clone());
    drop(pool.job().cost(TOKENS, 9).try_reserve().unwrap());
    clock.advance(ms(45_000));
    config.reload(&pool, read(&file(20))).unwrap();
    drop(pool.job().cost(TOKENS, 11).try_reserve().unwrap());
    assert_eq!(pool.ready_in(), Some(ms(15_000)));
    clock.advance(ms(15_000));
    assert_eq!(pool.meter_available(TOKENS), Ok(20));
}

#[test]
fn a_queued_job_is_judged_by_a_new_meter() {
    let mut config: PoolConfig = read("limit = 1\nmeters.tokens = '9/s, burst 9'");
    let pool = config.build(ManualClock::new());
    let _running = pool.try_reserve().unwrap();
    let mut dear = Task::waiting(pool.job().cost(TOKENS, 5).reserve());
    let next = "limit = 2\nrate = '7/s'\nmeters.tokens = '4/s, burst 4'";
    config.reload(&pool, read(next)).unwrap();
    assert!(matches!(
        dear.finish(),
        Err(PoolError::TooCostly { burst: 4, .. })
    ));
    assert_eq!((pool.limit(), pool.rate()), (2, Some(Quota::per_second(7))));
    assert_eq!(config, read(next));
}

/// A waker that notes the setting under which a job on another thread would have started.
struct Witness<T> {
    pool: SharedPool<ManualClock>,
    read: fn(&SharedPool<ManualClock>) -> T,
    seen: OnceLock<T>,
}

impl<T> Witness<T> {
    fn new(pool: &SharedPool<ManualClock>, read: fn(&SharedPool<ManualClock>) -> T) -> Arc<Self> {
        let (pool, seen) = (pool.clone(), OnceLock::new());
        Arc::new(Self { pool, read, seen })
    }
}

impl<T> Wake for Witness<T> {
    fn wake(self: Arc<Self>) {
        self.seen.get_or_init(|| (self.read)(&self.pool));
    }
}

#[test]
fn a_limit_falls_before_the_new_quotas_let_a_job_start() {
    let mut config: PoolConfig = read("limit = 5\nrate = '1/h, starting empty'");
    let pool = config.build(ManualClock::new()).shared();
    let witness = Witness::new(&pool, |pool| pool.limit());
    let mut queued = pin!(pool.reserve());
    // The first poll turns an offer down, and that wakes its waker.
    for waker in [Waker::noop().clone(), witness.clone().into()] {
        assert!(poll_with(queued.as_mut(), &waker).is_pending());
    }
    assert_eq!(witness.seen.get(), None);
    let next = read("limit = 2\nrate = '9/s'");
    config.reload(&pool, next).unwrap();
    assert_eq!(witness.seen.get(), Some(&2));
}

#[test]
fn a_limit_rises_only_under_the_new_quotas() {
    let mut config: PoolConfig = read("limit = 1\nmeters.tokens = '9/s, burst 9'");
    let pool = config.build(ManualClock::new()).shared();
    let witness = Witness::new(&pool, |pool| pool.meter(TOKENS).unwrap());
    let _running = pool.try_reserve().unwrap();
    let mut queued = pin!(pool.reserve());
    assert!(poll_with(queued.as_mut(), &witness.clone().into()).is_pending());
    config
        .reload(&pool, read("limit = 2\nmeters.tokens = '4/s, burst 4'"))
        .unwrap();
    assert_eq!(witness.seen.get(), Some(&Quota::per_second(4).burst(4)));
}

#[test]
fn one_fixed_field_stops_the_whole_reload() {
    let first: PoolConfig = read("limit = 5\nrate = '1/s'\nmeters.tokens = '1/s'");
    let live = "limit = 9\nrate = '2/s'\nmeters.tokens = '2/s'\n";
    let with = |line| format!("{live}{line}");
    for (next, field) in [
        (with("max_queued = 1"), "max_queued"),
        (with("shares = { high = 3, normal = 2, low = 1 }"), "shares"),
        (
            with("adaptive = { rule = 'aimd', floor = 1, ceiling = 9 }"),
            "adaptive",
        ),
        (
            with("retry_budget = { percent = 1, reserve = 1 }"),
            "retry_budget",
        ),
        (with("max_retry_after = '1s'"), "max_retry_after"),
        (with("latency = true"), "latency"),
        (with("meters.bytes = '1/s'"), "meters.bytes"),
        (live.replace("meters.tokens", "#"), "meters.tokens"),
        (live.replace("rate", "#"), "rate"),
    ] {
        let (mut config, pool) = (first.clone(), first.build(ManualClock::new()));
        let error = config.reload(&pool, read(&next)).unwrap_err();
        assert_eq!(Vec::from_iter(error.fields()), [field]);
        let old = Quota::per_second(1);
        assert_eq!(
            (pool.limit(), pool.rate(), pool.meter(TOKENS)),
            (5, Some(old), Ok(old))
        );
        assert_eq!(config, first);
    }
}

#[test]
fn a_meter_that_the_pool_lacks_stops_the_reload() {
    let mut config: PoolConfig = read("limit = 5\nmeters.tokens = '1/s'");
    let other = Sim::default().pool(5);
    let error = config.reload(&other, read("limit = 6\nmeters.tokens = '2/s'"));
    assert!(error.unwrap_err().fields().eq(["meters.tokens"]));
    assert_eq!(other.limit(), 5);
}

#[test]
fn a_pool_without_a_clock_takes_a_limit_and_no_rate() {
    let mut config: PoolConfig = read("limit = 5\nmax_queued = 0");
    let pool = config.build_without_clock().unwrap();
    let error = config.reload(&pool, read("limit = 1\nmax_queued = 0\nrate = '1/s'"));
    assert!(error.unwrap_err().fields().eq(["rate"]));
    assert_eq!(pool.limit(), 5);
    config
        .reload(&pool, read("limit = 1\nmax_queued = 0"))
        .unwrap();
    let _running = pool.try_reserve().unwrap();
    assert_eq!(now(pool.reserve()).unwrap_err(), PoolError::QueueFull);
}

#[test]
fn an_adaptive_pool_keeps_its_limit_until_the_file_gives_another() {
    let file = |limit| {
        read(&format!(
            "limit = {limit}\nadaptive = {{ rule = 'aimd', floor = 1, ceiling = 50 }}"
        ))
    };
    let mut config: PoolConfig = file(20);
    let pool = config.build(ManualClock::new());
    now(pool
        .job()
        .outcome(|_| Outcome::Overload)
        .spawn_limited(async {}))
    .unwrap();
    config.reload(&pool, file(20)).unwrap();
    assert_eq!(pool.limit(), 18);
    config.reload(&pool, file(30)).unwrap();
    assert_eq!(pool.limit(), 30);
}

#[test]
fn reloading_the_same_file_neither_gives_nor_takes_tokens() {
    let file = "limit = 5\nrate = '1/s, burst 3'\nmeters.tokens = '1/s, burst 4'
        per_key.limit = 1\nkeys.a = { limit = 5, rate = '1/s, burst 5' }";
    let (mut config, clock) = (read::<KeyedPoolConfig>(file), ManualClock::new());
    let keyed = config.build(clock.clone());
    let _running = [(); 3].map(|()| keyed.job().key("a").try_reserve().unwrap());
    for _ in 0..4 {
        clock.advance(ms(250));
        config.reload(&keyed, read(file)).unwrap();
    }
    let pool = keyed.pool();
    assert_eq!(
        (pool.rate_available(), pool.meter_available(TOKENS)),
        (Some(1), Ok(2))
    );
    assert_eq!(keyed.key_stats("a").tokens, Some(3));
}

#[test]
fn keys_come_change_and_go() {
    let file = |rest| read(&format!("per_key.limit = 1\n{rest}"));
    let mut config: KeyedPoolConfig =
        file("limit = 9\nkeys = { gone.limit = 2, changed.limit = 3 }");
    let pool = config.build(ManualClock::new());
    pool.set_key("in code".into(), PerKey::new(7));
    let limits = || ["gone", "changed", "new", "in code"].map(|key| pool.key_stats(key).limit);
    let _running = pool.job().key("new").try_reserve().unwrap();
    let mut waiting = Task::waiting(pool.job().key("new").reserve());

    let error = config.reload(&pool, read("limit = 8\nlatency = true\nper_key.limit = 2"));
    assert_eq!(
        error.unwrap_err().to_string(),
        "`latency` cannot change in this way without a new pool, so nothing was changed"
    );
    assert_eq!((limits(), pool.pool().limit()), ([2, 3, 1, 7], 9));

    let next = "limit = 8\nmax_keys = 1\nkeys = { new.limit = 5, changed.limit = 4 }";
    config.reload(&pool, file(next)).unwrap();
    assert_eq!((limits(), pool.pool().limit()), ([1, 4, 5, 7], 8));
    assert!(waiting.finish().is_ok());
    let _only = pool.job().key("x").try_reserve().unwrap();
    let over = pool.job().key("y").try_reserve().unwrap_err();
    assert!(matches!(over, PoolError::TooManyKeys { max_keys: 1, .. }));
    assert_eq!(config, file(next));
    assert_ne!(config, file("limit = 8\nmax_keys = 1"));
}

#[test]
fn a_new_per_key_reaches_waiting_jobs_and_what_keys_take_from_it() {
    let file = |limit| {
        read(&format!(
            "limit = 9\nper_key.limit = {limit}\nkeys.gold.share = 2"
        ))
    };
    let mut config: KeyedPoolConfig = file(1);
    let pool = config.build(ManualClock::new());
    let _running = pool.job().key("a").try_reserve().unwrap();
    let mut waiting = Task::waiting(pool.job().key("a").reserve());
    config.reload(&pool, file(3)).unwrap();
    assert!(waiting.finish().is_ok());
    assert_eq!(
        ["a", "gold", "new"].map(|key| pool.key_stats(key).limit),
        [3; 3]
    );
    assert_eq!(config, file(3));
}
