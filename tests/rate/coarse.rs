//! Every way of waiting reaches the quota on a timer that is coarser than the rate.

use std::{cell::Cell, pin::pin, time::Duration};

use futures_util::{
    StreamExt,
    future::{join_all, select},
    stream,
};
use permit_pool::{
    KeyedRateLimiter, Quota, RateLimiter,
    clock::{Clock, ManualClock, ManualSleep, Timer, TokioClock},
};

use crate::support::*;

const TICK: Duration = ms(16);

/// The tests move it only by whole ticks.
struct Coarse(ManualClock);

impl Clock for Coarse {
    fn now(&self) -> Duration {
        self.0.now()
    }
}

impl Timer for Coarse {
    type Sleep = ManualSleep;

    fn sleep_until(&self, at: Duration) -> ManualSleep {
        self.0.sleep_until(at)
    }

    fn tick(&self) -> Duration {
        TICK
    }
}

#[derive(Clone, Copy, Debug)]
enum Limit {
    Plain,
    Key,
    KeyUnderLooserOverall,
    KeyUnderEqualOverall,
    OverallOverLooserKey,
    OverallOverNewKeys,
}

const LIMITS: [Limit; 6] = [
    Limit::Plain,
    Limit::Key,
    Limit::KeyUnderLooserOverall,
    Limit::KeyUnderEqualOverall,
    Limit::OverallOverLooserKey,
    Limit::OverallOverNewKeys,
];

/// A way to wait for one token, of which `rate` come in a second.
fn waiting_for<C: Timer>(limit: Limit, rate: u32, burst: u32, clock: &C) -> impl AsyncFn() {
    let [quota, looser] = [rate, 3 * rate].map(|rate| Quota::per_second(rate).burst(burst));
    let keyed = |own| KeyedRateLimiter::<u32, _>::new(own, clock);
    let keyed = match limit {
        Limit::Plain | Limit::Key => keyed(quota),
        Limit::KeyUnderLooserOverall => keyed(quota).overall(looser),
        Limit::KeyUnderEqualOverall => keyed(quota).overall(quota),
        Limit::OverallOverLooserKey => keyed(looser).overall(quota),
        Limit::OverallOverNewKeys => keyed(Quota::per_second(1)).overall(quota),
    };
    let (plain, keys) = (RateLimiter::new(quota, clock), Cell::new(0));
    async move || {
        match limit {
            Limit::Plain => plain.acquire(1).await,
            Limit::OverallOverNewKeys => keyed.acquire(&keys.replace(keys.get() + 1), 1).await,
            _ => keyed.acquire(&0, 1).await,
        }
        .unwrap();
    }
}

/// How many pass in `ticks`, and how many more after a long stall.
fn passes(
    limit: Limit,
    rate: u32,
    burst: u32,
    callers: usize,
    is_impatient: bool,
    ticks: u32,
) -> (u32, u32) {
    let (clock, passed) = (Coarse(ManualClock::new()), Cell::new(0));
    let acquire = waiting_for(limit, rate, burst, &clock);
    let caller = async |_| loop {
        if is_impatient {
            // The sleep is polled first, so the waiter is dropped just as it is due.
            let count = async {
                acquire().await;
                passed.set(passed.get() + 1);
            };
            select(clock.sleep_until(clock.now() + TICK), pin!(count)).await;
        } else {
            acquire().await;
            passed.set(passed.get() + 1);
        }
    };
    let mut task = Task::waiting(join_all((0..callers).map(caller)));
    for tick in 1..=ticks {
        task.settle();
        clock.0.advance(TICK);
        task.settle();
        assert!(passed.get() <= burst + rate * tick * 16 / 1000, "{limit:?}");
    }
    let steady = passed.take();
    clock.0.advance(1000 * TICK);
    task.settle();
    (steady, passed.get())
}

#[test]
#[cfg_attr(miri, ignore = "too slow")]
fn eight_callers_get_two_hundred_a_second_from_a_timer_that_ticks_each_16_ms() {
    for limit in LIMITS {
        assert_eq!(passes(limit, 200, 1, 8, false, 625).0, 2001, "{limit:?}");
    }
}

#[test]
#[cfg_attr(miri, ignore = "too slow")]
fn any_callers_reach_the_rate_with_any_burst_and_a_stall_earns_two_ticks() {
    let mut short = Vec::new();
    for limit in LIMITS {
        for (burst, callers) in [(1, 1), (1, 8), (1, 100), (10, 1), (10, 8), (10, 100)] {
            for is_impatient in [false, true] {
                let (steady, after_stall) = passes(limit, 2000, burst, callers, is_impatient, 50);
                if steady < 1600 * 95 / 100 || after_stall > burst + 64 {
                    short.push((limit, burst, callers, is_impatient, steady, after_stall));
                }
            }
        }
    }
    assert!(short.is_empty(), "{short:?}");
}

#[tokio::test(start_paused = true)]
#[cfg_attr(miri, ignore = "too slow")]
async fn ten_thousand_jobs_start_in_a_second_on_tokio() {
    for limit in LIMITS {
        let clock = TokioClock::new();
        let (acquire, start) = (&waiting_for(limit, 10_000, 1, &clock), clock.now());
        let job = async |n: u64| {
            acquire().await;
            tokio::time::sleep(ms(5 + n % 11)).await;
        };
        stream::iter(0..10_000)
            .map(job)
            .buffer_unordered(200)
            .count()
            .await;
        let took = clock.now() - start;
        assert!((ms(1000)..ms(1100)).contains(&took), "{limit:?}: {took:?}");
    }
}
