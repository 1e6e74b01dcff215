//! An `acquire` that is kept and not polled, and executors that stall.

use std::{pin::Pin, time::Duration};

use futures_util::future::join_all;
use permit_pool::{KeyedRateLimiter, Quota, RateLimiter, Refusal, clock::ManualClock};

use crate::support::*;

type Acquire<'a> = Pin<Box<dyn Future<Output = Result<(), Refusal>> + 'a>>;
type Clients = KeyedRateLimiter<u32, ManualClock>;

/// Each way in which callers can share one bucket. A caller is known by a number.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Sharing {
    Plain,
    OneKey,
    OneKeyAndOverall,
    OverallByOneKey,
    OverallByManyKeys,
}

struct Shared {
    sharing: Sharing,
    sim: Sim,
    plain: RateLimiter<ManualClock>,
    keyed: Clients,
}

const KEYS: [u32; 2000] = {
    let (mut keys, mut key) = ([0; 2000], 0);
    while key < keys.len() {
        keys[key] = key as u32;
        key += 1;
    }
    keys
};
const LAST: usize = KEYS.len() - 1;

impl Shared {
    fn key(&self, caller: usize) -> &'static u32 {
        let keys = &KEYS;
        &keys[caller * usize::from(self.sharing == Sharing::OverallByManyKeys)]
    }

    fn acquire(&self, caller: usize) -> Acquire<'_> {
        match self.sharing {
            Sharing::Plain => Box::pin(self.plain.acquire(1)),
            _ => Box::pin(self.keyed.acquire(self.key(caller), 1)),
        }
    }

    fn try_acquire(&self) -> bool {
        match self.sharing {
            Sharing::Plain => self.plain.try_acquire(1).is_ok(),
            _ => self.keyed.try_acquire(self.key(LAST), 1).is_ok(),
        }
    }

    fn available(&self) -> u32 {
        match self.sharing {
            Sharing::Plain => self.plain.available(),
            _ => self.keyed.available(self.key(LAST)),
        }
    }

    fn refund(&self) {
        match self.sharing {
            Sharing::Plain => self.plain.refund(1),
            _ => self.keyed.refund(self.key(LAST), 1),
        }
    }

    fn waiters(&self, count: usize) -> Vec<Task<Acquire<'_>>> {
        Vec::from_iter((0..count).map(|caller| Task::waiting(self.acquire(caller))))
    }

    async fn passed_at(&self, caller: usize) -> u64 {
        self.acquire(caller).await.unwrap();
        self.sim.millis()
    }

    /// When `is_done`, which is asked every 100 ms.
    fn first_time(&self, is_done: impl Fn() -> bool) -> u64 {
        while !is_done() {
            assert!(self.sim.millis() < 1_000_000, "it is held up for good");
            self.sim.0.advance(ms(100));
        }
        self.sim.millis()
    }
}

/// Runs `story` on a bucket that has just been emptied, for each way of sharing it.
fn each<T>(quota: Quota, story: impl Fn(&Shared) -> T) -> [T; 5] {
    use Sharing::*;
    let ample = Quota::per_second(1000).burst(1000);
    [
        Plain,
        OneKey,
        OneKeyAndOverall,
        OverallByOneKey,
        OverallByManyKeys,
    ]
    .map(|sharing| {
        let sim = Sim::default();
        let keyed = match sharing {
            Plain | OneKey => Clients::new(quota, sim.clock()),
            OneKeyAndOverall => Clients::new(quota, sim.clock()).overall(ample),
            _ => Clients::new(ample, sim.clock()).overall(quota),
        };
        let shared = Shared {
            sharing,
            plain: RateLimiter::new(quota, sim.clock()),
            keyed,
            sim,
        };
        assert!(shared.try_acquire());
        story(&shared)
    })
}

const ONE_A_SECOND: Quota = Quota::per_second(1);

/// The first kept one is due at 1,000, is overdue at 1,100, and is passed at 1,200. The waiter who
/// passes then is late, so the next makes good 4 ms.
#[test]
fn a_waiter_passes_any_number_that_are_kept() {
    for kept in [1, many(1000)] {
        let passed = each(ONE_A_SECOND, |shared| {
            let _kept = shared.waiters(kept);
            shared
                .sim
                .run(join_all([LAST; 2].map(|caller| shared.passed_at(caller))))
        });
        assert_eq!(passed, [[1200, 2196]; 5]);
    }
}

/// In the fourth case it waits 100 ms in its key's line, and again in the overall one.
#[test]
fn a_newcomer_passes_any_number_that_are_kept() {
    for kept in [1, many(1000)] {
        let passed = each(ONE_A_SECOND, |shared| {
            let _kept = shared.waiters(kept);
            shared.sim.0.advance(ms(5000));
            shared.sim.run(shared.passed_at(LAST))
        });
        assert_eq!(passed, [5100, 5100, 5100, 5200, 5100]);
    }
}

#[test]
fn those_who_do_not_wait_get_by_too() {
    let calls: [fn(&Shared) -> bool; 2] = [Shared::try_acquire, |shared| shared.available() == 1];
    for (kept, call) in [1, many(1000)]
        .into_iter()
        .flat_map(|kept| calls.map(|call| (kept, call)))
    {
        let passed = each(ONE_A_SECOND, |shared| {
            let _kept = shared.waiters(kept);
            shared.first_time(|| call(shared))
        });
        assert_eq!(passed, [1200; 5]);
    }
}

/// It has no alarm, and is overdue only because a refund woke it.
#[test]
fn one_that_is_kept_on_a_quota_that_never_refills_is_passed_after_a_refund() {
    let passed = each(Quota::new(1, Duration::MAX), |shared| {
        let _kept = shared.waiters(1);
        shared.refund();
        shared.first_time(|| shared.try_acquire())
    });
    assert_eq!(passed, [200; 5]);
}

#[test]
fn those_who_were_passed_are_first_again_in_their_old_order() {
    each(ONE_A_SECOND, |shared| {
        let mut waiters = shared.waiters(3);
        let start = shared.sim.run(shared.passed_at(LAST));
        waiters.push(Task::waiting(shared.acquire(LAST)));
        [1, 2, 0]
            .into_iter()
            .for_each(|n| waiters[n].assert_waiting());
        let mut passed = Vec::new();
        for _ in 0..40 {
            shared.sim.0.advance(ms(100));
            for (n, waiter) in waiters.iter_mut().enumerate().rev() {
                if passed.iter().all(|&(done, _)| done != n) && waiter.settle().is_some() {
                    passed.push((n, shared.sim.millis() - start));
                }
            }
        }
        let expected = [(0, 1000), (1, 2000), (2, 3000), (3, 4000)];
        assert_eq!(passed, expected, "{:?}", shared.sharing);
    });
}

#[test]
fn dropping_one_that_was_passed_disturbs_nobody() {
    each(ONE_A_SECOND, |shared| {
        let kept = shared.waiters(2);
        shared.sim.run(shared.passed_at(LAST));
        let mut next = Task::waiting(shared.acquire(LAST));
        for Task { future, wakes } in kept {
            drop(future);
            assert_eq!(wakes.clones(), 0);
        }
        shared.sim.0.advance(ms(1000));
        assert!(!shared.try_acquire());
        assert_eq!(next.finish(), Ok(()));
        shared.sim.0.advance(ms(1000));
        assert!(shared.try_acquire());
    });
}

/// Their next backstops are over 100 s away, so only a wake-up shows that they are kept.
#[test]
#[cfg_attr(miri, ignore = "too slow")]
fn a_crowd_that_is_kept_after_a_long_wait_is_passed_at_once() {
    let waited = each(ONE_A_SECOND, |shared| {
        let mut crowd = shared.waiters(1000);
        for _ in 0..1040 {
            shared.sim.0.advance(ms(100));
            crowd.retain_mut(|waiter| waiter.settle().is_none());
        }
        assert_eq!(crowd.len(), 1000 - 104);
        shared.first_time(|| shared.try_acquire()) - 105_000
    });
    // A key's head in the overall line is woken by each check, so there they show up before one is due.
    assert_eq!(waited, [600, 600, 600, 200, 600]);
}

/// The overall line wakes it for its turn there, which its key's line does not hear of.
#[test]
fn a_keys_head_that_is_kept_deep_in_the_overall_line_holds_up_nobody_of_its_key() {
    let sim = &Sim::default();
    let clients = Clients::new(Quota::per_second(1000).burst(1000), sim.clock())
        .overall(Quota::new(1, Duration::MAX).starting_empty());
    let other = Task::waiting(clients.acquire(&0, 1));
    let mut kept = Task::waiting(clients.acquire(&1, 1));
    for _ in 0..1040 {
        sim.0.advance(ms(100));
        assert_eq!(kept.settle(), None);
    }
    drop(other);
    clients.refund(&0, 1);
    sim.run(clients.acquire(&1, 1)).unwrap();
    assert!(sim.millis() <= 104_500, "{}", sim.millis());
}

#[test]
fn a_stall_or_a_jump_of_the_clock_reorders_nobody() {
    each(ONE_A_SECOND, |shared| {
        let mut waiters = shared.waiters(6);
        while !waiters.is_empty() {
            shared.sim.0.advance(ms(3_600_000));
            // All the others run before the first, and take 99 ms over it.
            for pause in [0, 99] {
                shared.sim.0.advance(ms(pause));
                assert!(!shared.try_acquire());
                waiters[1..].iter_mut().rev().for_each(Task::assert_waiting);
            }
            assert_eq!(waiters.remove(0).finish(), Ok(()));
            waiters.iter_mut().for_each(Task::assert_waiting);
        }
    });
}

#[test]
#[cfg_attr(miri, ignore = "too slow")]
fn the_rate_holds_and_all_who_are_polled_pass_as_others_are_kept_and_dropped() {
    for seed in 0..40 {
        each(Quota::per_second(10), |shared| {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut live, mut kept, mut last_pass) = (Vec::new(), Vec::new(), 0);
            let mut note_pass = || {
                let now = shared.sim.millis();
                // A late waiter may make good 4 ms.
                assert!(now - last_pass >= 96, "seed {seed}, {:?}", shared.sharing);
                last_pass = now;
            };
            for step in 0..1500 {
                let index = |list: &Vec<_>, random: &mut fastrand::Rng| random.usize(..list.len());
                match if step < 400 { random.u8(..10) } else { u8::MAX } {
                    0 | 1 => {
                        let mut task = Task::new(shared.acquire(random.usize(..4)));
                        match task.poll().is_ready() {
                            true => note_pass(),
                            false => live.push(task),
                        }
                    }
                    2 | 3 if !live.is_empty() => kept.push(live.remove(index(&live, &mut random))),
                    4 if !kept.is_empty() => live.push(kept.remove(index(&kept, &mut random))),
                    5 if !kept.is_empty() => drop(kept.remove(index(&kept, &mut random))),
                    6 if shared.try_acquire() => note_pass(),
                    _ => shared.sim.0.advance(ms(random.u64(..150))),
                }
                while live.iter().any(Task::is_woken) {
                    live.retain_mut(|task| task.settle().map(|_| note_pass()).is_none());
                }
            }
            assert_eq!(live.len(), 0, "seed {seed}, {:?}", shared.sharing);
            shared.first_time(|| shared.try_acquire());
        });
    }
}
