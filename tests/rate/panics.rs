//! A panic at each call into foreign code in turn. No token, key or wake-up is lost.

use std::{
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    task::{Context, Poll},
    time::Duration,
};

use permit_pool::{KeyedRateLimiter, Quota, RateLimiter, Refusal, clock::ManualClock};

use crate::{foreign::*, support::*};

type Acquire<'a> = Pin<Box<dyn Future<Output = Result<(), Refusal>> + 'a>>;
type Keyed = KeyedRateLimiter<ForeignKey, ForeignClock, ForeignHasher>;

static KEYS: [ForeignKey; 7] = [
    ForeignKey(0),
    ForeignKey(1),
    ForeignKey(2),
    ForeignKey(3),
    ForeignKey(4),
    ForeignKey(5),
    ForeignKey(6),
];

/// It never fills in a story, so that every token can be accounted for.
const QUOTA: Quota = Quota::per_second(1).burst(1000).starting_empty();

/// A plain limiter, or key 0 of a keyed one.
trait Limiter {
    fn acquire(&self, cost: u32) -> Acquire<'_>;
    fn try_acquire(&self, cost: u32) -> Result<(), Refusal>;
    fn refund(&self, tokens: u32);
    fn charge(&self, tokens: u32);
    fn set_quota(&self, quota: Option<Quota>);
    fn available(&self) -> u32;
}

impl Limiter for RateLimiter<ForeignClock> {
    fn acquire(&self, cost: u32) -> Acquire<'_> {
        Box::pin(self.acquire(cost))
    }
    fn try_acquire(&self, cost: u32) -> Result<(), Refusal> {
        self.try_acquire(cost)
    }
    fn refund(&self, tokens: u32) {
        self.refund(tokens);
    }
    fn charge(&self, tokens: u32) {
        self.charge(tokens);
    }
    fn set_quota(&self, quota: Option<Quota>) {
        self.set_quota(quota.unwrap_or(QUOTA));
    }
    fn available(&self) -> u32 {
        self.available()
    }
}

impl Limiter for Keyed {
    fn acquire(&self, cost: u32) -> Acquire<'_> {
        Box::pin(self.acquire(&KEYS[0], cost))
    }
    fn try_acquire(&self, cost: u32) -> Result<(), Refusal> {
        self.try_acquire(&KEYS[0], cost)
    }
    fn refund(&self, tokens: u32) {
        self.refund(&KEYS[0], tokens);
    }
    fn charge(&self, tokens: u32) {
        self.charge(&KEYS[0], tokens).unwrap();
    }
    fn set_quota(&self, quota: Option<Quota>) {
        match quota {
            Some(quota) => self.set_key_quota(ForeignKey(0), quota),
            None => self.remove_key_quota(&KEYS[0]),
        }
    }
    fn available(&self) -> u32 {
        self.available(&KEYS[0])
    }
}

/// Waiters for two tokens each. Every poll has a new waker, and a waiter that panics is dropped.
#[derive(Default)]
struct Waiters<'a> {
    waiting: Vec<(Acquire<'a>, Arc<AtomicBool>)>,
    taken: u32,
}

impl<'a> Waiters<'a> {
    fn poll(&mut self, mut future: Acquire<'a>) {
        let is_woken = Arc::default();
        let waker = foreign_waker(&is_woken);
        match attempt(|| future.as_mut().poll(&mut Context::from_waker(&waker))) {
            Some(Poll::Pending) => self.waiting.push((future, is_woken)),
            Some(Poll::Ready(answer)) => self.taken += answer.map(|()| 2).unwrap(),
            None => {}
        }
        safely(|| drop(waker));
    }

    fn poll_all(&mut self) {
        for (future, _) in std::mem::take(&mut self.waiting) {
            self.poll(future);
        }
    }

    fn settle(&mut self) {
        while let Some(index) = self
            .waiting
            .iter()
            .position(|(_, is_woken)| is_woken.load(SeqCst))
        {
            let (future, _) = self.waiting.remove(index);
            self.poll(future);
        }
    }

    fn cancel(&mut self, index: usize) {
        let waiter = self.waiting.remove(index);
        attempt(|| drop(waiter));
        self.settle();
    }

    /// Nobody who is left can pass, even if polled without cause.
    #[track_caller]
    fn assert_no_wake_up_was_lost(&mut self) {
        self.settle();
        let taken = self.taken;
        safely(|| {
            self.poll_all();
            self.settle();
        });
        assert_eq!(self.taken, taken);
    }
}

/// Uses every way in. Returns the tokens that are left at the end, 100 s after the start.
fn story(limiter: &impl Limiter, clock: &ManualClock) -> u32 {
    let mut waiters = Waiters::default();
    // A refund or a charge that panics has been made whole or not at all.
    let (mut balance, mut in_doubt) = (100, 0);
    let mut change = |tokens: i32, is_done: Option<()>| match is_done {
        Some(()) => balance += tokens,
        None => in_doubt = tokens,
    };
    (0..8).for_each(|_| waiters.poll(limiter.acquire(2)));
    waiters.poll_all();
    waiters.cancel(3);
    waiters.cancel(0);
    for _ in 0..2 {
        change(2, attempt(|| limiter.refund(2)));
        waiters.assert_no_wake_up_was_lost();
    }
    change(-1, attempt(|| limiter.charge(1)));
    let same_rate = Quota::new(2 * QUOTA.tokens(), 2 * QUOTA.period()).burst(QUOTA.burst_size());
    for quota in [Some(same_rate), Some(QUOTA), None] {
        attempt(|| limiter.set_quota(quota));
        waiters.assert_no_wake_up_was_lost();
    }
    for _ in 0..20 {
        attempt(|| clock.advance(ms(1000)));
        waiters.settle();
    }
    assert_eq!(waiters.waiting.len(), 0);
    assert!(waiters.taken >= 10, "only one who panicked may fail");
    waiters.poll(limiter.acquire(2));
    attempt(|| limiter.try_acquire(1).unwrap()).inspect(|()| change(-1, Some(())));
    attempt(|| limiter.available());

    clock.advance(ms(80_000));
    let left = safely(|| limiter.available());
    let balance = balance - waiters.taken as i32;
    assert!(
        [balance, balance + in_doubt].contains(&(left as i32)),
        "{left}, not {balance}"
    );
    safely(|| {
        let mut head = Task::waiting(limiter.acquire(left + 1));
        limiter.refund(1);
        assert_eq!(head.finish(), Ok(()));
        limiter.refund(left);
    });
    left
}

const OF_A_WAIT: [&str; 8] = [
    "Clock::now",
    "Sleep::drop",
    "Sleep::poll",
    "Timer::sleep_until",
    "Timer::tick",
    "Waker::clone",
    "Waker::drop",
    "Waker::wake",
];

#[test]
#[cfg_attr(miri, ignore = "too slow")]
fn a_limiter_survives_a_panic_in_any_foreign_call() {
    let panicked_in = panic_in_turn(|| {
        let clock = ForeignClock::default();
        story(&RateLimiter::new(QUOTA, clock.clone()), &clock.0);
    });
    assert_eq!(panicked_in, OF_A_WAIT);
}

#[test]
#[cfg_attr(miri, ignore = "too slow")]
fn a_key_survives_a_panic_in_any_foreign_call() {
    // With no overall quota, with one that binds as the key's does, and with one that alone binds.
    for (has_overall, own_head_start) in [(false, 0), (true, 0), (true, 500)] {
        let panicked_in = panic_in_turn(|| {
            let clock = ForeignClock::default();
            let mut limiter = Keyed::with_hasher(QUOTA, clock.clone(), ForeignHasher);
            if own_head_start != 0 {
                safely(|| {
                    limiter.try_acquire(&KEYS[0], 0).unwrap();
                    limiter.refund(&KEYS[0], own_head_start);
                });
            }
            if has_overall {
                limiter = limiter.overall(QUOTA);
            }
            let left = story(&limiter, &clock.0);
            safely(|| {
                assert_eq!(limiter.available_overall(), has_overall.then_some(left));
                drop(limiter);
            });
        });
        assert!(
            OF_A_WAIT.iter().all(|name| panicked_in.contains(name)),
            "{panicked_in:?}"
        );
    }
}

#[test]
#[cfg_attr(miri, ignore = "too slow")]
fn keys_come_and_go_through_a_panic_in_any_foreign_call() {
    let panicked_in = panic_in_turn(|| {
        let clock = ForeignClock::default();
        let limiter = Keyed::with_hasher(Quota::per_second(1), clock.clone(), ForeignHasher)
            .overall(Quota::new(1, Duration::MAX).burst(100))
            .max_keys(5);
        let mut taken = 0;
        for round in 0..3 {
            let mut live = Vec::new();
            for key in KEYS.iter().cycle().skip(3 * round).take(KEYS.len()) {
                let take = || match key.0 % 3 {
                    0 => limiter.try_acquire(key, 1),
                    1 => now(limiter.acquire(key, 1)),
                    _ => limiter.charge(key, 1),
                };
                live.extend(attempt(take).and_then(Result::ok).map(|()| key));
            }
            attempt(|| limiter.set_key_quota(ForeignKey(round + 5), Quota::per_second(1)));
            attempt(|| limiter.quota(&KEYS[round + 4]));
            attempt(|| limiter.remove_key_quota(&ForeignKey(round + 5)));
            safely(|| {
                limiter.remove_key_quota(&ForeignKey(round + 5));
                assert!(
                    live.iter().all(|key| limiter.available(*key) == 0),
                    "a live bucket was reset"
                );
            });
            taken += live.len() as u32;
            clock.0.advance(ms(1000));
        }
        safely(|| {
            assert_eq!(limiter.available_overall(), Some(100 - taken));
            let admitted = (10..20).filter(|&key| limiter.try_acquire(&ForeignKey(key), 1).is_ok());
            assert_eq!((admitted.count(), limiter.stored_keys()), (5, 5));
            drop(limiter);
        });
    });
    assert_eq!(
        panicked_in,
        [
            "BuildHasher::build_hasher",
            "Clock::now",
            "Key::drop",
            "Key::eq",
            "Key::hash",
            "Key::to_owned"
        ]
    );
}
