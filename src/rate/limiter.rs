use core::{
    fmt,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use futures_core::FusedFuture;
use pin_project_lite::pin_project;

use super::{
    Correction, Quota, Refusal, SavedLimiter, Throttle, TokenWaiter, TrueCost,
    line::leave_or_refund,
};
use crate::{
    clock::{Clock, Timer},
    queue::Priority,
    sync::const_fn,
};

/// A token bucket, for any executor or none. It allocates nothing.
///
/// A check is one compare-and-swap, and its arithmetic is exact. Waiters of one
/// [priority](AcquireTokens::priority) pass first in, first out.
/// To limit a pool's jobs, give the pool a [rate](crate::PoolBuilder::rate).
///
/// A panic in a clock, a timer or a waker loses no token or wake-up, and leaves nothing locked. An
/// `acquire` that panics has taken nothing.
///
/// ```
/// use permit_pool::{Quota, RateLimiter, clock::AsyncIoClock};
///
/// static LIMITER: RateLimiter<AsyncIoClock> =
///     RateLimiter::new(Quota::per_second(50).burst(10), AsyncIoClock::new());
///
/// # smol::block_on(async {
/// LIMITER.acquire(10).await?;
/// if let Err(refusal) = LIMITER.try_acquire(3) {
///     println!("come back in {:?}", refusal.retry_after());
/// }
/// # Ok::<(), permit_pool::Refusal>(()) }).unwrap();
/// ```
pub struct RateLimiter<C> {
    pub(super) throttle: Throttle,
    pub(super) clock: C,
}

impl<C: Clock> RateLimiter<C> {
    const_fn! {
        /// Makes a limiter. It starts full, unless the quota says otherwise.
        pub const fn new(quota: Quota, clock: C) -> Self {
            Self { throttle: Throttle::new(quota), clock }
        }
    }

    /// Takes `cost` tokens if they are there and no waiter needs them, and else none.
    #[inline]
    pub fn try_acquire(&self, cost: u32) -> Result<(), Refusal> {
        self.throttle.watch_and_check(cost, self.clock.now())
    }

    /// Waits for `cost` tokens. It fails only if `cost` is above the quota's
    /// [`max_cost`](Quota::max_cost).
    ///
    /// Waiters pass by priority, and then in the order of their first polls, so a large cost holds up
    /// smaller ones. A newcomer passes at once only if it leaves enough for those ahead of it.
    ///
    /// ```
    /// use permit_pool::{Quota, RateLimiter, clock::TokioClock};
    ///
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)]
    /// # async fn main() -> Result<(), permit_pool::Refusal> {
    /// let limiter = RateLimiter::new(Quota::per_second(50), TokioClock::new());
    /// let start = tokio::time::Instant::now();
    /// for _ in 0..3 {
    ///     limiter.acquire(1).await?;
    /// }
    /// assert_eq!(start.elapsed().as_millis(), 40);
    /// # Ok(()) }
    /// ```
    ///
    /// # Cancel safety
    ///
    /// Dropping the future loses its place in the line, and uses up no tokens. One that is kept and not
    /// polled is passed about 200 ms after it was due, and is first again when it is polled. On bare
    /// metal it holds up the line. Until it is passed, a refusal's `retry_after` counts its cost.
    #[inline]
    pub fn acquire(&self, cost: u32) -> AcquireTokens<'_, C>
    where
        C: Timer,
    {
        AcquireTokens {
            limiter: Some(self),
            cost,
            priority: Priority::Normal,
            waiter: None,
        }
    }

    /// The whole tokens in the bucket that no waiter needs.
    pub fn available(&self) -> u32 {
        let now = self.clock.now();
        self.throttle.line().watch(now);
        self.throttle.available(now, 0)
    }

    /// How long until [`try_acquire`](Self::try_acquire) would pass, if nobody else takes any tokens.
    /// It takes none. `None` is never.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// use permit_pool::{Quota, RateLimiter, clock::ManualClock};
    ///
    /// let limiter = RateLimiter::new(Quota::per_second(1).burst(10), ManualClock::new());
    /// limiter.try_acquire(8)?;
    /// assert_eq!(limiter.ready_in(2), Some(Duration::ZERO));
    /// assert_eq!(limiter.ready_in(5), Some(Duration::from_secs(3)));
    /// assert_eq!(limiter.ready_in(11), None);
    /// # Ok::<(), permit_pool::Refusal>(())
    /// ```
    pub fn ready_in(&self, cost: u32) -> Option<Duration> {
        let now = self.clock.now();
        self.throttle.line().watch(now);
        self.throttle.ready_in(cost, now)
    }

    /// Has a [fixed window](Quota::fixed_window) reset in `wait`, or in a period if that is sooner.
    /// Other quotas have no reset.
    ///
    /// Any quota is lowered to `remaining`, if the server says that too. Pass it if you have it: with a
    /// reset that is over half a period later than ours, it shows that the server's next window has
    /// begun, and then ours does.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// use permit_pool::{Quota, RateLimiter, clock::ManualClock};
    ///
    /// let minute = Duration::from_secs(60);
    /// let limiter = RateLimiter::new(Quota::fixed_window(5_000, 60 * minute), ManualClock::new());
    /// limiter.move_reset(minute, Some(10));
    /// assert_eq!((limiter.available(), limiter.ready_in(11)), (10, Some(minute)));
    /// ```
    pub fn move_reset(&self, wait: Duration, remaining: Option<u32>) {
        let correction = Correction::of_reset(wait, remaining);
        self.throttle.correct(correction, self.clock.now());
    }

    /// Gives back tokens that were not needed. The bucket never fills above its burst.
    ///
    /// A [sliding](Quota::in_any_window) or [fixed](Quota::fixed_window) window gets nothing back, since
    /// tokens of unknown age could overfill it. Use [`refund_after`](Self::refund_after) for that.
    ///
    /// ```
    /// use permit_pool::{Quota, RateLimiter, clock::ManualClock};
    ///
    /// let limiter = RateLimiter::new(Quota::per_second(1).burst(10), ManualClock::new());
    /// limiter.try_acquire(8)?;
    /// limiter.refund(3);
    /// assert_eq!(limiter.available(), 5);
    /// # Ok::<(), permit_pool::Refusal>(())
    /// ```
    pub fn refund(&self, tokens: u32) {
        self.refund_after(tokens, Duration::MAX);
    }

    /// Like [`refund`](Self::refund), for tokens that were taken `elapsed` ago. A
    /// [sliding window](Quota::in_any_window) gets them back, less what has flowed in since, and a
    /// [fixed one](Quota::fixed_window) if it has not reset since.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// use permit_pool::{Quota, RateLimiter, clock::ManualClock};
    ///
    /// let quota = Quota::in_any_window(200, Duration::from_secs(1), 100);
    /// let limiter = RateLimiter::new(quota, ManualClock::new());
    /// limiter.try_acquire(100)?;
    /// limiter.refund_after(70, Duration::from_millis(200));
    /// assert_eq!(limiter.available(), 50);
    /// # Ok::<(), permit_pool::Refusal>(())
    /// ```
    pub fn refund_after(&self, tokens: u32, elapsed: Duration) {
        let unused = TrueCost::unused(tokens, elapsed);
        self.throttle.refund(unused, self.clock.now());
        self.throttle.line().wake_head();
    }

    /// Takes `tokens` now, whether or not they are there, for a cost that is known only afterwards.
    /// What is missing becomes a debt, and nobody passes until it is paid. It may exceed the burst.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// use permit_pool::{Quota, RateLimiter, clock::ManualClock};
    ///
    /// let limiter = RateLimiter::new(Quota::per_second(1).burst(10), ManualClock::new());
    /// limiter.charge(14);
    /// assert_eq!(limiter.try_acquire(1).unwrap_err().retry_after(), Some(Duration::from_secs(5)));
    /// ```
    pub fn charge(&self, tokens: u32) {
        self.throttle.charge(tokens, self.clock.now());
    }

    /// What has been spent, with any debt, fraction of a token and window's reset, for
    /// [`restore`](Self::restore) after a restart. Keep the time beside it, on a clock that goes on.
    ///
    /// It needs no allocator, and firmware that never saves does not link it.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// use permit_pool::{Quota, RateLimiter, SavedLimiter, clock::ManualClock};
    ///
    /// let boot = || RateLimiter::new(Quota::per_second(1).burst(10), ManualClock::new());
    /// let limiter = boot();
    /// limiter.charge(14);
    /// let register = limiter.save().to_bytes();
    ///
    /// let limiter = boot();
    /// limiter.restore(SavedLimiter::from_bytes(&register)?, Duration::from_secs(6));
    /// assert_eq!(limiter.available(), 2);
    /// # Ok::<(), permit_pool::SavedStateError>(())
    /// ```
    pub fn save(&self) -> SavedLimiter {
        SavedLimiter(self.throttle.save(self.clock.now()))
    }

    /// Takes what a limiter that was [saved](Self::save) `elapsed` ago would still be missing. If the
    /// time is not known, zero is safe.
    ///
    /// It adds to what this limiter has spent, so no token is handed out twice, and a state that is
    /// restored twice counts twice. A limiter that [starts empty](Quota::starting_empty) and has not
    /// been used takes the saved state instead. What was spent under another quota carries over, down
    /// to an empty bucket or the same debt, and `elapsed` refills by this one.
    pub fn restore(&self, saved: SavedLimiter, elapsed: Duration) {
        self.throttle.restore(saved.0, elapsed, self.clock.now());
    }

    /// The quota that is in force. One that never refills has a period of `Duration::MAX`.
    ///
    /// ```
    /// use permit_pool::{Quota, RateLimiter, clock::ManualClock};
    ///
    /// let limiter = RateLimiter::new(Quota::per_minute(90), ManualClock::new());
    /// limiter.set_quota(limiter.quota().burst(5));
    /// assert_eq!(limiter.quota(), Quota::per_minute(90).burst(5));
    /// ```
    pub fn quota(&self) -> Quota {
        self.throttle.quota()
    }

    /// Changes the quota, for those who are waiting too. The bucket keeps its tokens, up to the new
    /// burst, or its debt. Racing calls take turns. A check waits for them only in the rare case that
    /// it has to move the bucket's time base, as the first use may.
    ///
    /// A [fixed window's](Quota::fixed_window) new limit holds at once, less what the window has spent.
    ///
    /// A fixed window keeps its reset. A waiter whose cost is above the new
    /// [`max_cost`](Quota::max_cost) fails in its turn.
    ///
    /// ```
    /// use permit_pool::{Quota, RateLimiter, clock::ManualClock};
    ///
    /// let limiter = RateLimiter::new(Quota::per_second(50).burst(10), ManualClock::new());
    /// limiter.set_quota(Quota::per_second(5).burst(4));
    /// assert_eq!(limiter.available(), 4);
    /// ```
    pub fn set_quota(&self, quota: Quota) {
        self.throttle.set_quota(quota, self.clock.now());
    }
}

impl<C> fmt::Debug for RateLimiter<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RateLimiter").finish_non_exhaustive()
    }
}

pin_project! {
    /// The future of [`RateLimiter::acquire`]. It joins the line when first polled, and dropping it
    /// leaves the line with nothing used up.
    #[must_use = "no token is taken, and nothing is limited, until this is awaited"]
    pub struct AcquireTokens<'a, C: Timer> {
        limiter: Option<&'a RateLimiter<C>>,
        cost: u32,
        priority: Priority,
        #[pin]
        waiter: Option<TokenWaiter<'a, C::Sleep>>,
    }
}

impl<C: Timer> AcquireTokens<'_, C> {
    /// Goes ahead of all waiters of a lower priority, and takes the tokens that they were waiting for.
    /// Priorities are strict, so urgent callers who use the whole rate starve the rest.
    ///
    /// ```
    /// use futures_util::FutureExt;
    /// use permit_pool::{Priority, Quota, RateLimiter, clock::ManualClock};
    ///
    /// let airtime = RateLimiter::new(Quota::per_second(10).burst(1_500), ManualClock::new());
    /// airtime.try_acquire(1_400)?;
    /// let mut telemetry = Box::pin(airtime.acquire(1_500));
    /// assert_eq!(telemetry.as_mut().now_or_never(), None);
    /// assert_eq!(airtime.acquire(50).priority(Priority::High).now_or_never(), Some(Ok(())));
    /// # Ok::<(), permit_pool::Refusal>(())
    /// ```
    #[inline]
    pub fn priority(mut self, priority: Priority) -> Self {
        self.priority = priority;
        self
    }
}

impl<C: Timer> Future for AcquireTokens<'_, C> {
    type Output = Result<(), Refusal>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        let limiter = this.limiter.expect("polled after it had finished");
        let RateLimiter { throttle, clock } = limiter;
        let result = loop {
            if let Some(waiter) = this.waiter.as_mut().as_pin_mut() {
                break ready!(waiter.poll(clock, cx, |request| throttle.take(request)));
            }
            let now = clock.now();
            match throttle.arrive(*this.cost, now) {
                Err(refusal) if refusal.into_wait().is_ok() => {
                    let waiter = TokenWaiter::new(throttle.line(), *this.cost, now);
                    this.waiter.set(Some(waiter.priority(*this.priority)));
                }
                decided => break decided,
            }
        };
        *this.limiter = None;
        let taken = result.map_or(0, |()| *this.cost);
        leave_or_refund(
            || this.waiter.set(None),
            || limiter.refund_after(taken, Duration::ZERO),
        );
        Poll::Ready(result)
    }
}

impl<C: Timer> FusedFuture for AcquireTokens<'_, C> {
    fn is_terminated(&self) -> bool {
        self.limiter.is_none()
    }
}

impl<C: Timer> fmt::Debug for AcquireTokens<'_, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AcquireTokens")
            .field("cost", &self.cost)
            .field("priority", &self.priority)
            .field("waiting", &self.waiter.is_some())
            .finish()
    }
}
