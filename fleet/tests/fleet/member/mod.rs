//! What a member does for its pool. These members share the test's process.

mod admission;
mod lifetime;
mod outages;
mod quotas;
mod visitors;
mod windows;

use std::{
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use permit_pool::{
    Backoff, KeyedPool, Meter, Outcome, PerKey, Pool, PoolError, Priority, Quota, Report, Retry,
    clock::TokioClock,
};
use permit_pool_fleet::{Admin, Fleet, FleetBuilder, LinkState};
use test_servers::{Proxy, Server};
use tokio::time::sleep;

use crate::support::{HOUR, LEEWAY, TOKENS, join, millis, pool, soon, until};

/// No poll or renewal comes within a test.
fn quiet(url: String) -> FleetBuilder {
    Fleet::builder("a", url)
        .lease(millis(600_000))
        .poll(millis(60_000))
}

/// It refills too slowly to matter within a test.
fn metered(url: String) -> FleetBuilder {
    Fleet::builder("a", url).meter(TOKENS, Quota::per_hour(1).burst(1000))
}

#[derive(Default)]
struct Gauge {
    running: AtomicU32,
    peak: AtomicU32,
}

impl Gauge {
    async fn run(&self) {
        self.peak
            .fetch_max(self.running.fetch_add(1, Relaxed) + 1, Relaxed);
        sleep(millis(20)).await;
        self.running.fetch_sub(1, Relaxed);
    }

    fn take_peak(&self) -> u32 {
        self.peak.swap(0, Relaxed)
    }
}
