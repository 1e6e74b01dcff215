//! Widening a counter that wraps.

use std::{cell::Cell, time::Duration};

use permit_pool::{
    Quota, RateLimiter,
    clock::{Clock, CounterClock},
};

use crate::support::*;

static_assertions::assert_impl_all!(CounterClock: Send, Sync, Unpin);

#[test]
fn any_steps_of_less_than_a_turn_add_up_exactly() {
    let mut random = fastrand::Rng::with_seed(1);
    for bits in 1..=32 {
        for hertz in [1, 1_000, 32_768, 72_000_000, u32::MAX] {
            let (ticks, turn) = (Cell::new(0), 1_u64 << bits);
            // The higher bits are noise.
            let read = || (ticks.get() % turn + ticks.get() % 7 * turn) as u32;
            let clock = CounterClock::new(read, bits, hertz);
            for _ in 0..100 {
                let steps = [0, 1, turn - 1, random.u64(..turn)];
                ticks.set(ticks.get() + steps[random.usize(..4)]);
                let nanos = u128::from(ticks.get()) * 1_000_000_000 / u128::from(hertz);
                assert_eq!(clock.now().as_nanos(), nanos, "{bits} bits at {hertz} Hz");
            }
        }
    }
}

#[test]
fn a_turn_that_passes_unseen_is_lost() {
    let ticks = Cell::new(200);
    let clock = CounterClock::new(|| ticks.get(), 8, 1_000);
    assert_eq!(clock.now(), ms(200));
    ticks.set(200 + 256 + 3);
    assert_eq!(clock.now(), ms(203));
}

#[test]
fn a_reading_that_is_interrupted_for_turns_does_not_step_back() {
    thread_local! {
        static TICKS: Cell<u32> = const { Cell::new(0) };
        static IS_PENDING: Cell<bool> = const { Cell::new(true) };
    }
    static CLOCK: CounterClock = CounterClock::new(read, 8, 1_000);

    fn read() -> u32 {
        if IS_PENDING.replace(false) {
            for ticks in [200, 400, 600] {
                TICKS.set(ticks);
                assert_eq!(CLOCK.now(), ms(ticks.into()));
            }
        }
        TICKS.get()
    }

    assert_eq!(CLOCK.now(), ms(600));
    TICKS.set(610);
    assert_eq!(CLOCK.now(), ms(610));
}

#[test]
fn a_limiter_keeps_its_rate_across_the_wrap() {
    let ticks = Cell::new(u32::MAX - 149);
    let clock = CounterClock::new(|| ticks.get(), 32, 1_000);
    let limiter = RateLimiter::new(Quota::new(1, Duration::from_millis(100)), clock);
    let passed_at = (0..400).filter(|_| {
        let passes = limiter.try_acquire(1).is_ok();
        ticks.set(ticks.get().wrapping_add(1));
        passes
    });
    assert_eq!(Vec::from_iter(passed_at), [0, 100, 200, 300]);
}

#[test]
fn a_bad_width_or_frequency_is_named() {
    for (bits, hertz, message) in [
        (0, 1, "a counter's bits must be from 1 to 32, but is 0"),
        (33, 1, "a counter's bits must be from 1 to 32, but is 33"),
        (
            32,
            0,
            "a counter's hertz must be from 1 to 4294967295, but is 0",
        ),
    ] {
        let error = CounterClock::try_new(|| 0, bits, hertz).unwrap_err();
        assert_eq!(error.to_string(), message);
        assert_eq!(
            panic_message(|| CounterClock::new(|| 0, bits, hertz)),
            message
        );
    }
}
