//! Keys across a fleet. But for `processes`, the members share the test's process.

mod costs;
mod limits;
mod outages;
mod processes;
mod settings;

use std::time::Duration;

use futures_util::future::join_all;
use permit_pool::{Denial, Outcome, PerKey, PoolError, Quota, Report};
use permit_pool_fleet::{Client, Fleet, FleetBuilder};
use test_servers::{Proxy, Server};
use tokio::time::{sleep, timeout};

use crate::support::{HOUR, TOKENS, Tenants, join_keyed, millis, soon, until};

fn builder(client: impl Into<Client>, per_key: PerKey) -> FleetBuilder {
    Fleet::builder("a", client).per_key(per_key)
}

/// No poll or renewal comes within a test, so only a notice can tell a member anything.
fn quiet(client: impl Into<Client>, per_key: PerKey) -> FleetBuilder {
    let builder = builder(client, per_key);
    builder.lease(millis(600_000)).poll(millis(60_000))
}

/// It refills too slowly to matter within a test.
fn metered(limit: usize, burst: u32) -> PerKey {
    PerKey::new(limit).meter(TOKENS, Quota::per_hour(1).burst(burst))
}

async fn run(tenants: &Tenants, key: &str) {
    let job = tenants.job().key(key).spawn_limited(async {});
    soon(job).await.unwrap();
}

async fn spend(tenants: &Tenants, key: &str, cost: u32) -> Result<(), PoolError> {
    let job = tenants.job().key(key).cost(TOKENS, cost);
    job.spawn_limited(async {}).await
}

/// A slow machine can make this pass wrongly, but never fail.
async fn assert_waits(job: impl IntoFuture) {
    assert!(timeout(millis(300), job).await.is_err(), "it did not wait");
}

fn stored(server: &Server) -> Vec<String> {
    server.run(&["KEYS", "permit-pool:{key:*"])
}
