//! The clock on the processor's counter.

use std::{
    cell::Cell,
    future::{Pending, pending},
    time::{Duration, Instant},
};

use permit_pool::{Pool, Quota, RateLimiter, clock::*};

use crate::support::*;

const HOUR: Duration = ms(3_600_000);

static_assertions::assert_impl_all!(QuantaClock: Copy, Default, Send, Sync, Unpin);
static_assertions::assert_impl_all!(QuantaClock<TokioClock>: Copy, permit_pool::SendClock);

#[test]
fn it_keeps_the_systems_time() {
    let clock = QuantaClock::new();
    let (outer, start, inner) = (Instant::now(), clock.now(), Instant::now());
    std::thread::sleep(ms(50));
    let (least, passed, most) = (
        inner.elapsed(),
        QuantaClock::new().now() - start,
        outer.elapsed(),
    );
    assert!(
        (least.mul_f64(0.99)..most.mul_f64(1.01)).contains(&passed),
        "{passed:?} in {least:?}"
    );
}

/// It stands at 100 hours, and notes the last sleep that was asked of it.
#[derive(Default)]
struct Elsewhere(Cell<Duration>);

impl Clock for Elsewhere {
    fn now(&self) -> Duration {
        100 * HOUR
    }
}

impl Timer for Elsewhere {
    type Sleep = Pending<()>;

    fn sleep_until(&self, at: Duration) -> Pending<()> {
        self.0.set(at);
        pending()
    }

    fn tick(&self) -> Duration {
        ms(10)
    }
}

#[test]
fn it_asks_its_timer_for_the_time_that_is_left() {
    let timer = Elsewhere::default();
    let clock = QuantaClock::new().with_timer(&timer);
    let asked_for = |at| {
        drop(clock.sleep_until(at));
        timer.0.get()
    };
    let before = clock.now();
    let asked = asked_for(before + HOUR);
    assert!((101 * HOUR - (clock.now() - before)..=101 * HOUR).contains(&asked));
    assert_eq!(asked_for(Duration::ZERO), 100 * HOUR);
    assert_eq!(asked_for(Duration::MAX), Duration::MAX);
    assert_eq!(clock.tick(), ms(10));
}

async fn waits_for_a_rate_and_a_timeout(timer: impl Timer + Copy) {
    let clock = QuantaClock::new().with_timer(timer);
    let (start, quota) = (clock.now(), Quota::per_second(100).starting_empty());
    RateLimiter::new(quota, clock).acquire(1).await.unwrap();
    assert!(clock.now() - start >= ms(10));

    let pool = Pool::builder(1).clock(clock).rate(quota).build();
    let job = pool.job().timeout(ms(10)).spawn_limited(pending::<()>());
    assert_eq!(job.await, Err(permit_pool::PoolError::Timeout));
    assert!(clock.now() - start >= ms(30));
}

#[tokio::test]
async fn it_sleeps_through_tokio() {
    waits_for_a_rate_and_a_timeout(TokioClock::new()).await;
}

#[test]
fn it_sleeps_through_async_io() {
    smol::block_on(waits_for_a_rate_and_a_timeout(AsyncIoClock::new()));
}
