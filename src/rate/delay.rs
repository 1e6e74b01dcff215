//! Waiting for tokens on a delay that the caller lends.
//!
//! A `DelayNs` cannot be a limiter's [`Timer`]: it needs `&mut self`, and its future has no name.

use core::{cell::RefCell, future::poll_fn, pin::pin, time::Duration};

use embedded_hal_async::delay::DelayNs;

use super::{RateLimiter, Refusal, TokenWaiter, line::leave_or_refund};
use crate::clock::{Clock, Timer};

/// A longer wait is made of several delays, since drivers convert them to ticks in 32 bits.
const LONGEST_DELAY: Duration = Duration::from_secs(60);

impl<C: Clock> RateLimiter<C> {
    /// Like [`acquire`](Self::acquire), for a clock that is no [`Timer`]: it sleeps on `delay`. Each
    /// task lends its own, and all wait in the one line, at the normal priority. It allocates nothing, and
    /// is not `Send`.
    ///
    /// The clock decides when the tokens are there, so a delay that ends early does no harm. Up to
    /// 4 ms of lateness is made good, or two [ticks](Clock::counter_tick) of a coarse counter. If delays
    /// can be later than that, give the quota a burst of one more than the tokens that come in that
    /// time, rounded up, or its rate is not reached.
    ///
    /// ```
    /// use embedded_hal_async::delay::DelayNs;
    /// use permit_pool::{Quota, RateLimiter, Refusal, clock::{Clock, StdClock}};
    ///
    /// async fn send(limiter: &RateLimiter<impl Clock>, delay: &mut impl DelayNs) -> Result<(), Refusal> {
    ///     for _packet in 0..3 {
    ///         limiter.acquire_with_delay(1, delay).await?;
    ///     }
    ///     Ok(())
    /// }
    /// # struct Delay;
    /// # impl DelayNs for Delay {
    /// #     async fn delay_ns(&mut self, ns: u32) {
    /// #         smol::Timer::after(std::time::Duration::from_nanos(ns.into())).await;
    /// #     }
    /// # }
    /// # smol::block_on(send(&RateLimiter::new(Quota::per_second(500), StdClock::new()), &mut Delay)).unwrap();
    /// ```
    ///
    /// # Cancel safety
    ///
    /// Dropping the future loses its place in the line, and uses up no tokens.
    pub async fn acquire_with_delay(
        &self,
        cost: u32,
        delay: &mut impl DelayNs,
    ) -> Result<(), Refusal> {
        let Self { throttle, clock } = self;
        let now = clock.now();
        match throttle.arrive(cost, now) {
            Err(refusal) if refusal.into_wait().is_ok() => {}
            decided => return decided,
        }
        let delay = RefCell::new(delay);
        let timer = LentTimer {
            clock,
            sleep: |wait| sleep(&delay, wait),
        };
        let mut waiter = pin!(Some(TokenWaiter::new(throttle.line(), cost, now)));
        let result = poll_fn(|cx| {
            let waiter = waiter.as_mut().as_pin_mut();
            let waiter = waiter.expect("it is cleared only below");
            waiter.poll(&timer, cx, |request| throttle.take(request))
        })
        .await;
        let taken = result.map_or(0, |()| cost);
        leave_or_refund(
            || waiter.set(None),
            || self.refund_after(taken, Duration::ZERO),
        );
        result
    }
}

#[expect(
    clippy::await_holding_refcell_ref,
    reason = "a waiter has one sleep at a time"
)]
async fn sleep(delay: &RefCell<&mut impl DelayNs>, wait: Duration) {
    let mut delay = delay.borrow_mut();
    let wait = wait.min(LONGEST_DELAY);
    match wait.as_secs() as u32 {
        0 => delay.delay_us(wait.subsec_nanos().div_ceil(1000)).await,
        // Rounded down. What is left is a short wait.
        seconds => delay.delay_ms(seconds * 1000 + wait.subsec_millis()).await,
    }
}

/// A clock, and a function that sleeps for so long.
struct LentTimer<'a, C, F> {
    clock: &'a C,
    sleep: F,
}

impl<C: Clock, F> Clock for LentTimer<'_, C, F> {
    fn now(&self) -> Duration {
        self.clock.now()
    }
}

impl<C: Clock, F: Fn(Duration) -> S, S: Future<Output = ()>> Timer for LentTimer<'_, C, F> {
    type Sleep = S;

    fn sleep_until(&self, at: Duration) -> S {
        // To sleep through a whole turn would lose it, and so would each sleep after that.
        let longest = self.clock.counter_turn() / 2;
        (self.sleep)(at.saturating_sub(self.now()).min(longest))
    }

    fn tick(&self) -> Duration {
        self.clock.counter_tick()
    }
}
