//! Uploads under a byte budget: `cargo run --example uploads`.
//!
//! The pool's limit is the KiB in flight, and each upload weighs its size. Urgent files overtake a
//! batch without starving it, the budget is halved while they run, and the shutdown loses no
//! upload that was accepted. The network is a sleep.

use std::time::Duration;

use anyhow::{Result, ensure};
use permit_pool::{Pool, PoolError, Priority, SharedPool};
use tokio::{task::JoinHandle, time::sleep};

const BUDGET_KIB: usize = 1024;

// One thread polls the tasks in the order of their spawning, which keeps the output easy to follow.
#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    // While both are waiting, urgent files get 4 KiB for each 1 KiB of the batch.
    let pool = Pool::builder(BUDGET_KIB).shares(4, 2, 1).build().shared();
    let mut uploads = Vec::new();

    announce(&pool, "a batch arrives");
    for n in 1..=10 {
        uploads.push(submit(&pool, format!("backup-{n}"), 256, Priority::Low));
    }
    sleep(Duration::from_millis(100)).await;
    // This fits the budget, but is still queued when the budget falls below its size.
    let video = submit(&pool, "video".into(), 800, Priority::Low);

    announce(&pool, "urgent files arrive");
    for n in 1..=12 {
        uploads.push(submit(&pool, format!("invoice-{n}"), 128, Priority::High));
    }
    sleep(Duration::from_millis(200)).await;

    // Nothing that is running stops, and nothing more starts until it fits.
    pool.set_limit(BUDGET_KIB / 2);
    announce(&pool, "the link is congested, so the budget is halved");
    sleep(Duration::from_millis(300)).await;

    pool.close();
    announce(&pool, "shutting down");
    let latecomer = submit(&pool, "latecomer".into(), 16, Priority::High);
    pool.drain().await;
    announce(&pool, "drained");

    let (sent, refused) = (pool.stats().completed, pool.stats().refused);
    println!("{sent} sent, {refused} refused");
    ensure!(
        sent == uploads.len() as u64,
        "the shutdown did not wait for every upload"
    );
    for upload in uploads {
        upload.await??;
    }
    ensure!(matches!(video.await?, Err(PoolError::TooHeavy { .. })));
    ensure!(latecomer.await? == Err(PoolError::Closed));
    Ok(())
}

fn submit(
    pool: &SharedPool,
    name: String,
    kib: u32,
    priority: Priority,
) -> JoinHandle<Result<(), PoolError>> {
    // The pool accepts the job here, so `drain` waits for it even if its task has yet to start.
    let job = pool
        .job()
        .weight(kib)
        .priority(priority)
        .spawn_limited(upload(name.clone(), kib));
    tokio::spawn(async move {
        job.await
            .inspect_err(|error| println!("  refused {name}: {error}"))
    })
}

async fn upload(name: String, kib: u32) {
    println!("  sending {name} ({kib} KiB)");
    sleep(Duration::from_millis(kib.into())).await;
}

fn announce(pool: &Pool, event: &str) {
    let stats = pool.stats();
    println!(
        "{event}: {} of {} KiB in flight, {} queued",
        stats.in_use, stats.limit, stats.queued
    );
}
