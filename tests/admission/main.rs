//! Where the conditions of admission meet each other, steering, maps and retries, on virtual time.

#![cfg(not(loom))]

mod allowance;
mod by_ref;
mod endings;
mod fairness;
mod inputs;
mod kept_slots;
mod key_cap;
mod key_order;
mod keyed_maps;
mod keys;
mod look_ahead;
mod polling;
mod quotas;
mod rate_costs;
mod saving;
mod sharing;
mod steering;
#[path = "../support/mod.rs"]
mod support;
mod tenants;
mod unpolled;
mod unpolled_with_keys;
mod ways;
mod windows;

use std::time::Duration;

use permit_pool::{
    Backoff, Pool, PoolBuilder, Retry,
    clock::{Clock, ManualClock, Timer},
};
use support::{Sim, ms};

const MINUTE_APART: Retry = Retry::new(Backoff::exponential(ms(60_000)).jitter(false));
const AT_ONCE: Retry = Retry::new(Backoff::exponential(Duration::ZERO).jitter(false));

impl Sim {
    fn builder(&self, limit: usize) -> PoolBuilder<ManualClock> {
        Pool::builder(limit).clock(self.clock())
    }

    /// Makes and awaits the future once the clock reads `millis`.
    async fn at<F: IntoFuture>(&self, millis: u64, make: impl FnOnce() -> F) -> F::Output {
        self.0.sleep_until(ms(millis)).await;
        make().await
    }

    async fn call_at<T>(&self, millis: u64, call: impl FnOnce() -> T) -> T {
        self.at(millis, || std::future::ready(call())).await
    }

    /// The output, and when it came.
    async fn timed<F: IntoFuture>(&self, future: F) -> (F::Output, u64) {
        (future.await, self.millis())
    }

    /// Runs a future that need not end, and drops it at `millis`, before it can act on that time.
    fn run_until(&self, millis: u64, future: impl IntoFuture) {
        assert!(self.0.now() < ms(millis));
        let ignored = async {
            future.await;
            std::future::pending().await
        };
        self.run(smol::future::or(self.0.sleep_until(ms(millis)), ignored));
    }
}
