//! The real script on a real server, with the time injected.

use test_servers::Server;

use super::*;

/// Where a double has no room left for a fraction of a microsecond finer than a quarter.
const START: u64 = 1_800_000_000_000_001;

struct Checks {
    connection: redis::Connection,
    source: String,
    count: u64,
    _server: Server,
}

impl Checks {
    fn new() -> Self {
        let server = Server::start();
        Self {
            connection: server.connection(),
            source: script::on_injected_time(script::CHECK_BODY),
            count: 0,
            _server: server,
        }
    }

    /// The wait in microseconds, or 0 if the check passed.
    fn wait(&mut self, key: &str, quota: Quota, cost: u32, now: u64) -> u64 {
        let gcra = Gcra::of(quota, Duration::ZERO).unwrap();
        self.count += 1;
        let mut command = redis::cmd("EVAL");
        let keys = [key, &format!("receipt:{}", self.count)];
        write_check(command.arg(&self.source), keys, gcra, cost, Duration::ZERO);
        command.arg(now);
        // Expiry runs on real time.
        let mut both = redis::pipe();
        both.atomic().add_command(command).persist(key).ignore();
        let (reply,): (Value,) = both.query(&mut self.connection).unwrap();
        match read_check(&reply, key).unwrap() {
            (true, _) => 0,
            (false, level) => gcra.wait(level, cost).as_micros() as u64,
        }
    }
}

#[test]
fn a_wait_is_exact_to_the_microsecond_at_a_large_time() {
    let (mut checks, quota) = (Checks::new(), Quota::new(3, Duration::from_secs(10)));
    assert_eq!(checks.wait("a", quota, 1, START), 0);
    assert_eq!(checks.wait("a", quota, 1, START), 3_333_334);
    assert_eq!(checks.wait("a", quota, 1, START + 3_333_333), 1);
    assert_eq!(checks.wait("a", quota, 1, START + 3_333_334), 0);
}

#[test]
fn a_clock_that_steps_back_delays_nobody_for_longer_than_was_said() {
    let (mut checks, quota) = (Checks::new(), Quota::per_second(1));
    let earlier = START - 3_600_000_000;
    assert_eq!(checks.wait("a", quota, 1, START), 0);
    assert_eq!(checks.wait("a", quota, 1, earlier), 1_000_000);
    assert_eq!(checks.wait("a", quota, 1, earlier + 1_000_000), 0);
}

#[test]
fn another_quota_goes_on_from_the_tokens_that_were_spent() {
    let mut checks = Checks::new();
    assert_eq!(
        checks.wait("a", Quota::per_second(1).burst(10), 8, START),
        0
    );
    assert_eq!(
        checks.wait("a", Quota::per_minute(1).burst(9), 2, START),
        60_000_000
    );
    assert_eq!(checks.wait("a", Quota::per_minute(1).burst(9), 1, START), 0);
}

/// Each check is made one microsecond before it may pass, and then on time.
#[test]
fn doubles_never_round_in_the_callers_favour() {
    let mut checks = Checks::new();
    let mut random = fastrand::Rng::with_seed(6);
    let mut refusals = 0;
    for key in 0..200 {
        let mut any = |bits: u32| (random.u64(..) >> random.u32(64 - bits..64)).max(1);
        let (tokens, nanos, burst) = (any(32) as u32, any(50), any(32) as u32);
        let quota = Quota::new(tokens, Duration::from_nanos(nanos)).burst(burst);
        if Gcra::of(quota, Duration::ZERO).is_err() {
            continue;
        }
        let (key, mut now, mut passed) = (key.to_string(), START, 0);
        for _ in 0..5 {
            let cost = random.u32(1..=burst);
            let wait = checks.wait(&key, quota, cost, now);
            if wait > 0 {
                assert_eq!(
                    checks.wait(&key, quota, cost, now + wait - 1),
                    1,
                    "{quota:?}"
                );
                now += wait;
                assert_eq!(checks.wait(&key, quota, cost, now), 0, "{quota:?}");
                refusals += 1;
            }
            passed += u128::from(cost);
            let refilled = u128::from(now - START) * 1000 * u128::from(tokens) / u128::from(nanos);
            assert!(passed <= u128::from(burst) + refilled, "{quota:?}");
        }
    }
    assert!(refusals > 300, "{refusals}");
}

#[test]
fn a_fixed_window_follows_on_until_a_whole_one_goes_unused() {
    let (mut checks, quota) = (
        Checks::new(),
        Quota::fixed_window(3, Duration::from_secs(10)),
    );
    let mut wait = |cost, seconds: u64| checks.wait("a", quota, cost, START + seconds * 1_000_000);
    assert_eq!(
        [wait(2, 0), wait(2, 4), wait(1, 9), wait(1, 9)],
        [0, 6_000_000, 0, 1_000_000]
    );
    assert_eq!([wait(3, 17), wait(1, 17), wait(3, 20)], [0, 3_000_000, 0]);
    assert_eq!([wait(3, 43), wait(1, 43)], [0, 10_000_000]);
}

/// And so does the copy of its sums that refuses without a round trip.
#[test]
fn a_fixed_window_decides_as_permit_pools_own_does() {
    let (mut checks, quota) = (
        Checks::new(),
        Quota::fixed_window(7, Duration::from_millis(100)),
    );
    let clock = permit_pool::clock::ManualClock::new();
    let own = permit_pool::RateLimiter::new(quota, clock.clone());
    let gcra = Gcra::of(quota, Duration::ZERO).unwrap();
    let (mut random, mut now, mut level) = (fastrand::Rng::with_seed(2), START, Level::default());
    for _ in 0..1000 {
        let (step, cost) = ([0, 10, 30, 100, 170][random.usize(..5)], random.u32(1..=7));
        now += step * 1000;
        clock.advance(Duration::from_millis(step));
        level = gcra.refilled(level, Duration::from_millis(step));
        let wait = own.ready_in(cost).unwrap();
        assert_eq!(checks.wait("a", quota, cost, now), wait.as_micros() as u64);
        assert_eq!(gcra.wait(level, cost), wait);
        if own.try_acquire(cost).is_ok() {
            level = gcra.charged(level, cost);
        }
    }
}

#[test]
fn what_was_spent_carries_over_to_a_fixed_window_and_back() {
    let mut checks = Checks::new();
    let (bucket, window) = (
        Quota::per_second(1).burst(10),
        Quota::fixed_window(10, Duration::from_secs(60)),
    );
    assert_eq!(checks.wait("a", bucket, 8, START), 0);
    assert_eq!(checks.wait("a", window, 3, START), 60_000_000);
    assert_eq!(checks.wait("a", window, 2, START), 0);
    assert_eq!(checks.wait("a", bucket, 1, START), 1_000_000);
}
