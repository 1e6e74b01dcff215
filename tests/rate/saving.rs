//! Budgets across a restart.

use std::time::Duration;

use permit_pool::{
    KeyedRateLimiter, Meter, Pool, Quota, RateLimiter, SavedKeys, SavedLimiter, SavedPool,
    SavedStateError,
    clock::{Clock, ManualClock},
};

use crate::support::*;

const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_secs(60);
const BUCKET: Quota = Quota::per_second(1).burst(10);
const WINDOW: Quota = Quota::fixed_window(100, MINUTE);
const REQUESTS: Meter = Meter::new("requests");
const TOKENS: Meter = Meter::new("tokens");

fn limiter(quota: Quota) -> RateLimiter<ManualClock> {
    RateLimiter::new(quota, ManualClock::new())
}

fn saved(quota: Quota, spent: u32) -> SavedLimiter {
    let limiter = limiter(quota);
    limiter.charge(spent);
    limiter.save()
}

fn pool(clock: &ManualClock, meters: &[Meter]) -> Pool<ManualClock> {
    let builder = Pool::builder(20).clock(clock.clone()).rate(BUCKET);
    let meters = meters.iter();
    (meters.fold(builder, |builder, &meter| builder.meter(meter, WINDOW))).build()
}

fn fixture(name: &str) -> toml::Value {
    let text = include_str!("fixtures/saved-1.toml");
    text.parse::<toml::Table>().unwrap()[name].clone()
}

#[test]
fn a_radio_that_resets_after_each_sleep_sends_as_if_it_had_not() {
    const AIRTIME: Quota = Quota::in_any_window(36_000, Duration::from_secs(3600), 2_800);
    let send = |limiter: &RateLimiter<ManualClock>, clock: &ManualClock| {
        let answer = limiter.try_acquire(1);
        if answer.is_ok() {
            clock.advance(ms(1500));
            limiter.charge(1499);
        }
        answer
    };
    let clock = ManualClock::new();
    let steady = RateLimiter::new(AIRTIME, clock.clone());
    let (mut register, mut airtime) = ([0; SavedLimiter::LEN], 0);
    while clock.now() < 60 * MINUTE {
        let since_boot = ManualClock::new();
        let fresh = RateLimiter::new(AIRTIME, since_boot.clone());
        if let Ok(saved) = SavedLimiter::from_bytes(&register) {
            fresh.restore(saved, 10 * SECOND);
        }
        let answer = send(&fresh, &since_boot);
        assert_eq!(answer, send(&steady, &clock));
        airtime += answer.map_or(0, |()| 1500);
        register = fresh.save().to_bytes();
        clock.advance(10 * SECOND);
    }
    assert_eq!(airtime, 36_000);
}

#[test]
fn a_limiter_in_use_keeps_what_it_has_spent_too() {
    let bucket = limiter(BUCKET);
    bucket.try_acquire(6).unwrap();
    bucket.restore(saved(BUCKET, 0), MINUTE);
    assert_eq!(bucket.available(), 4);
    bucket.restore(saved(BUCKET, 9), 2 * SECOND);
    assert_eq!(bucket.ready_in(1), Some(4 * SECOND));

    let window = limiter(WINDOW);
    window.try_acquire(60).unwrap();
    window.restore(saved(WINDOW, 90), MINUTE + SECOND);
    window.restore(saved(WINDOW, 30), MINUTE - SECOND);
    assert_eq!(
        (window.available(), window.ready_in(11)),
        (10, Some(MINUTE))
    );
}

#[test]
fn a_saved_state_stands_in_for_starting_empty() {
    for (quota, left) in [(BUCKET, 7), (WINDOW, 97)] {
        let fresh = limiter(quota.starting_empty());
        fresh.restore(saved(quota, 3), Duration::ZERO);
        assert_eq!(fresh.available(), left);
    }
    let clock = ManualClock::new();
    let new = || KeyedRateLimiter::<u8, _>::new(BUCKET.starting_empty(), clock.clone());
    let (before, after) = (new(), new());
    before.try_acquire(&0, 1).unwrap_err();
    clock.advance(10 * SECOND);
    after.restore(before.save(), Duration::ZERO);
    assert_eq!([0, 1].map(|key| after.available(&key)), [10, 0]);
}

#[test]
fn what_was_spent_carries_over_to_another_quota() {
    let restored = |quota, saved, elapsed| {
        let limiter = limiter(quota);
        limiter.restore(saved, elapsed);
        (limiter.available(), limiter.ready_in(1).unwrap())
    };
    assert_eq!(restored(WINDOW, saved(BUCKET, 7), SECOND).0, 93);
    assert_eq!(restored(BUCKET, saved(WINDOW, 4), SECOND).0, 7);
    assert_eq!(restored(BUCKET, saved(WINDOW, 80), ms(0)), (0, SECOND));
    assert_eq!(restored(BUCKET, saved(WINDOW, 102), ms(0)), (0, 3 * SECOND));
    let never = Quota::new(9, Duration::MAX);
    assert_eq!(restored(never, saved(never, 4), Duration::MAX).0, 5);
    for quota in [BUCKET, WINDOW, Quota::fixed_window(u32::MAX, ms(1))] {
        let full = restored(quota, saved(quota, u32::MAX), Duration::MAX);
        assert_eq!(full, (quota.burst_size(), ms(0)));
    }
}

#[test]
fn a_pool_keeps_its_rate_its_delay_and_its_meters_by_name() {
    let before = pool(&ManualClock::new(), &[REQUESTS, TOKENS]);
    for _ in 0..8 {
        drop(before.job().cost(TOKENS, 10).try_reserve().unwrap());
    }
    before.pause_for(5 * SECOND);
    let saved = SavedPool::from_bytes(&before.save().to_bytes()).unwrap();

    let (clock, other) = (ManualClock::new(), Meter::new("other"));
    let after = pool(&clock, &[TOKENS, other, REQUESTS]);
    after.restore(saved, 2 * SECOND);
    let left = || [REQUESTS, TOKENS, other].map(|meter| after.meter_available(meter).unwrap());
    assert_eq!(after.paused_for(), Some(3 * SECOND));
    assert_eq!((after.rate_available(), left()), (Some(4), [92, 20, 100]));
    clock.advance(58 * SECOND);
    assert_eq!(left(), [100; 3]);

    before.pause_for(Duration::MAX);
    let plain = Pool::builder(1).clock(clock).build();
    plain.restore(before.save(), MINUTE);
    assert_eq!((plain.rate(), plain.ready_in()), (None, None));
}

#[test]
fn keys_come_back_with_their_tiers_and_beyond_a_lower_cap() {
    let (clock, gold) = (ManualClock::new(), Quota::per_second(1).burst(50));
    let new = |max_keys| {
        let keyed = KeyedRateLimiter::<u8, _>::new(BUCKET, clock.clone());
        let keyed = keyed.overall(WINDOW).max_keys(max_keys);
        keyed.set_key_quota(0, gold);
        keyed
    };
    let before = new(10);
    for (key, spent) in [(0, 40), (1, 15), (2, 8), (3, 2), (4, 1)] {
        before.charge(&key, spent).unwrap();
    }
    clock.advance(SECOND);
    let saved = before.save();
    assert_eq!(saved.keys().len(), 4);

    let after = new(1);
    after.try_acquire(&2, 1).unwrap();
    after.restore(saved, SECOND);
    assert_eq!(
        [0, 1, 2, 3].map(|key| after.available(&key)),
        [12, 0, 3, 10]
    );
    assert_eq!(after.ready_in(&1, 1), Some(4 * SECOND));
    assert_eq!(
        (after.available_overall(), after.stored_keys()),
        (Some(33), 3)
    );
    assert!(after.try_acquire(&9, 1).is_err());
    clock.advance(MINUTE);
    after.try_acquire(&9, 1).unwrap();
}

#[test]
fn format_1_still_opens_and_is_what_is_written() {
    let saved: SavedLimiter = fixture("limiter").try_into().unwrap();
    let (plain, clock) = (limiter(BUCKET), ManualClock::new());
    plain.restore(saved, Duration::ZERO);
    assert_eq!(plain.ready_in(1), Some(ms(3500)));
    assert_eq!(toml::Value::try_from(plain.save()), Ok(fixture("limiter")));

    let bytes: Vec<u8> = fixture("pool").try_into().unwrap();
    let pool = pool(&clock, &[REQUESTS]);
    pool.restore(SavedPool::from_bytes(&bytes).unwrap(), Duration::ZERO);
    assert_eq!(pool.meter_available(REQUESTS), Ok(70));
    assert_eq!(pool.paused_for(), Some(5 * SECOND));
    assert_eq!(pool.save().to_bytes(), *bytes);

    let saved: SavedKeys<String> = fixture("keyed").try_into().unwrap();
    let keyed = KeyedRateLimiter::new(WINDOW, clock).overall(BUCKET.burst(100));
    keyed.restore(saved.clone(), Duration::ZERO);
    assert_eq!(keyed.ready_in("a", 71), Some(40 * SECOND));
    assert_eq!(keyed.available_overall(), Some(87));
    assert_eq!(toml::Value::try_from(saved), Ok(fixture("keyed")));
}

#[test]
fn damaged_and_newer_bytes_are_errors() {
    let damaged = Some(SavedStateError::Damaged);
    let bytes = saved(BUCKET, 3).to_bytes();
    for bit in 0..8 * bytes.len() {
        let mut flipped = bytes;
        flipped[bit / 8] ^= 1 << (bit % 8);
        assert_eq!(SavedLimiter::from_bytes(&flipped).err(), damaged);
    }
    let of_pool = pool(&ManualClock::new(), &[TOKENS]).save().to_bytes();
    assert_eq!(SavedLimiter::from_bytes(&of_pool).err(), damaged);
    for length in 0..of_pool.len() {
        for bytes in [of_pool, [0; SavedPool::LEN], [0xff; SavedPool::LEN]] {
            assert_eq!(SavedPool::from_bytes(&bytes[..length]).err(), damaged);
        }
    }

    let mut newer = Vec::from(*b"\x02a later format");
    let checksum = crc::Crc::<u16>::new(&crc::CRC_16_IBM_3740).checksum(&newer);
    newer.extend(checksum.to_le_bytes());
    let error = toml::Value::try_from(newer)
        .unwrap()
        .try_into::<SavedPool>();
    let error = error.unwrap_err().to_string();
    assert!(
        error.contains("has format 2, and this release reads up to 1"),
        "{error}"
    );
}

#[test]
fn no_figures_with_a_right_checksum_overflow() {
    let longest = Duration::from_nanos(u64::MAX);
    let quotas = [
        Quota::new(1, longest).burst(u32::MAX),
        Quota::new(u32::MAX, Duration::from_nanos(1)),
        Quota::fixed_window(1, longest),
        Quota::fixed_window(u32::MAX, longest),
    ];
    for (quota, kind) in quotas.into_iter().flat_map(|it| [(it, 1), (it, 2)]) {
        let mut bytes = [0xff; SavedLimiter::LEN];
        (bytes[0], bytes[1]) = (1, kind);
        let checksum = crc::Crc::<u16>::new(&crc::CRC_16_IBM_3740).checksum(&bytes[..22]);
        bytes[22..].copy_from_slice(&checksum.to_le_bytes());
        let (saved, limiter) = (SavedLimiter::from_bytes(&bytes).unwrap(), limiter(quota));
        for elapsed in [ms(0), Duration::MAX, ms(0), ms(0)] {
            limiter.restore(saved, elapsed);
            assert_eq!(limiter.available(), 0);
        }
    }
}
