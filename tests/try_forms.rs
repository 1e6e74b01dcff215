//! Every constructor and setter that panics on a number, beside the form that returns an error.

#![cfg(not(loom))]

mod support;

use std::{future::ready, time::Duration};

use permit_pool::{clock::ManualClock, *};
use support::{ms, panic_message};

const MAX: usize = Semaphore::MAX_PERMITS;

/// The `try_` form accepts `good`, and refuses `bad` in the words of the other form's panic.
macro_rules! pairs {
    ($([$n:ident: $good:expr, $bad:expr] $panics:expr => $tries:expr;)*) => {$(
        let (what, $n) = (stringify!($tries), $good);
        assert!($tries.is_ok(), "{what}");
        let $n = $bad;
        let error: InvalidSetting = $tries.err().expect(what);
        assert_eq!(error.to_string(), panic_message(|| $panics), "{what}");
    )*};
}

#[test]
fn each_panic_has_an_error_in_the_same_words() {
    let timed = || Pool::builder(5).clock(ManualClock::new());
    let quota = Quota::per_second(1);
    let meter = |n: usize| Meter::new(["a", "b", "c", "d", "e"][n]);
    let four_meters = || (0..4).fold(timed(), |builder, n| builder.meter(meter(n), quota));
    let limiter = || KeyedRateLimiter::<u8, _>::new(quota, ManualClock::new());
    let keyed: KeyedPool<u8, _> = timed().build().keyed(PerKey::new(1));
    let map = || keyed.map([1], ready).key_by(|&key| key);
    let retry = Retry::new(Backoff::exponential(ms(1)));
    let (semaphore, pool) = (Semaphore::new(0), Pool::new(1));

    pairs! {
        [n: MAX, MAX + 1] Semaphore::new(n) => Semaphore::try_new(n);
        [n: 0, usize::MAX] Semaphore::const_new(n) => Semaphore::try_new(n);
        [n: MAX, MAX + 1] semaphore.add_permits(n) => semaphore.try_add_permits(n);
        [n: MAX, MAX + 1] semaphore.reduce_permits(n) => semaphore.try_reduce_permits(n);

        [n: 1, 0] Pool::new(n) => Pool::try_new(n);
        [n: MAX, MAX + 1] Pool::builder(n) => Pool::try_builder(n);
        [n: 1, 0] pool.set_limit(n) => pool.try_set_limit(n);
        [n: 1, 0] timed().shares(1, n, 1) => timed().try_shares(1, n, 1);
        [n: 3, 4] four_meters().meter(meter(n), quota) => four_meters().try_meter(meter(n), quota);
        [n: 5, 4] timed().adaptive(Adaptive::aimd(1..=n)) => timed().try_adaptive(Adaptive::aimd(1..=n));

        [n: 1, 0] Quota::new(n, ms(1)) => Quota::try_new(n, ms(1));
        [n: 1, 0] Quota::per_second(n) => Quota::try_new(n, ms(1_000));
        [n: 1, 0] Quota::per_minute(n) => Quota::try_new(n, ms(60_000));
        [n: 1, 0] Quota::per_hour(n) => Quota::try_new(n, ms(3_600_000));
        [n: 8, 9] Quota::in_any_window(9, ms(1), n) => Quota::try_in_any_window(9, ms(1), n);
        [n: 1, 0] quota.burst(n) => quota.try_burst(n);
        [n: 1, 0] limiter().max_keys(n) => limiter().try_max_keys(n);

        [n: 1, 0] Adaptive::aimd(n..=9) => Adaptive::try_aimd(n..=9);
        [n: 2, 1] Adaptive::gradient(2..=n) => Adaptive::try_gradient(2..=n);
        [n: 1, 0] retry.attempts(n) => retry.try_attempts(n);
        [n: 1, 0] RetryBudget::new(n, 0) => RetryBudget::try_new(n, 0);
        [n: 1, 0] PerKey::new(n) => PerKey::try_new(n);
        [n: 1, 0] PerKey::new(1).share(n) => PerKey::new(1).try_share(n);
        [n: 1, 0] map().window(n) => map().try_window(n);
        [n: 1, 0] map().look_ahead(n) => map().try_look_ahead(n);
    }
}

#[test]
fn a_period_of_zero_is_an_error() {
    let error = Quota::try_new(1, Duration::ZERO).unwrap_err().to_string();
    assert!(error.starts_with("a quota's period"), "{error}");
}

#[test]
fn permits_that_do_not_fit_name_the_room_and_change_nothing() {
    let full = Semaphore::new(MAX - 2);
    let error = full.try_add_permits(3).unwrap_err().to_string();
    assert_eq!(
        error,
        "the number of permits to add must be from 0 to 2, but is 3"
    );
    assert_eq!(
        (full.try_add_permits(2), full.available_permits()),
        (Ok(()), MAX)
    );

    let owing = Semaphore::new(2);
    (0..3).for_each(|_| owing.reduce_permits(MAX));
    let error = owing.try_reduce_permits(3).unwrap_err().to_string();
    assert_eq!(
        error,
        "the number of permits to remove must be from 0 to 2, but is 3"
    );
    assert_eq!(owing.try_reduce_permits(2), Ok(()));
    (0..4).for_each(|_| owing.try_add_permits(MAX).unwrap());
    assert_eq!(owing.available_permits(), MAX);
}

#[test]
fn a_builder_that_is_refused_or_never_built_drops_its_clock_and_meters() {
    let meters = || {
        let builder = Pool::builder(5).clock(ManualClock::new());
        ["a", "b", "c", "d"]
            .into_iter()
            .fold(builder, |builder, name| {
                builder.meter(Meter::new(name), Quota::per_second(1))
            })
    };
    // The meters' names are stored for good at their first use.
    drop(meters().build());
    let measured = allocation_counter::measure(|| {
        let _ = meters();
        assert!(
            meters()
                .try_meter(Meter::new("e"), Quota::per_second(1))
                .is_err()
        );
        assert!(meters().try_shares(1, 0, 1).is_err());
        assert!(meters().try_adaptive(Adaptive::aimd(1..=4)).is_err());
        drop(meters().build());
    });
    assert_eq!(measured.bytes_current, 0);
}
