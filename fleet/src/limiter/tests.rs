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
