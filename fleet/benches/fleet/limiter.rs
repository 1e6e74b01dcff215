//! `FleetRateLimiter` against the server's own benchmark, on the same script. Every key is new.

use std::{
    process::Command,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use futures_util::future::try_join_all;
use permit_pool::Quota;
use permit_pool_fleet::FleetRateLimiter;
use test_servers::Server;

use crate::median;

const SCRIPT: &str = concat!(
    include_str!("../../src/lua/clock.lua"),
    include_str!("../../src/lua/common.lua"),
    include_str!("../../src/lua/check.lua"),
);
const CHECKS: u32 = 64 * 2000;

pub async fn run(server: &Server) -> Result<()> {
    let limiter =
        FleetRateLimiter::new("bench", server.url(), Quota::per_second(1).burst(20)).await?;
    let limiter = limiter.timeout(Duration::from_millis(250));
    let mut speeds = [Vec::new(), Vec::new(), Vec::new()];
    for _ in 0..3 {
        speeds[0].push(ours(server, &limiter).await?);
        speeds[1].push(theirs(server, "1", "64")?);
        speeds[2].push(theirs(server, "64", "1")?);
    }
    let [ours, pipelined, parallel] = speeds.map(median);
    println!("64 checks in flight; medians of three");
    println!("  the server's benchmark, one pipeline    {pipelined:>8.0} a second");
    println!("  the server's benchmark, 64 connections  {parallel:>8.0}");
    let part = 100.0 * ours / pipelined.max(parallel);
    println!("  FleetRateLimiter                        {ours:>8.0}, {part:.0}% of the faster");
    Ok(())
}

async fn ours(server: &Server, limiter: &FleetRateLimiter) -> Result<f64> {
    server.run::<()>(&["FLUSHALL"]);
    let began = Instant::now();
    let caller = |first| {
        let limiter = limiter.clone();
        let task = tokio::spawn(async move {
            for key in (first..CHECKS).step_by(64) {
                limiter.try_acquire(format!("{key:012}"), 1).await?;
            }
            anyhow::Ok(())
        });
        async { task.await? }
    };
    try_join_all((0..64).map(caller)).await?;
    Ok(f64::from(CHECKS) / began.elapsed().as_secs_f64())
}

fn theirs(server: &Server, connections: &str, depth: &str) -> Result<f64> {
    server.run::<()>(&["FLUSHALL"]);
    let hash: String = server.run(&["SCRIPT", "LOAD", SCRIPT]);
    let program = test_servers::program()?;
    let name = program
        .file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .replace("server", "benchmark");
    let bucket = "permit-pool:{rate:bench:__rand_int__}";
    let receipt = format!("{bucket}:{}:1", "0".repeat(32));
    let output = Command::new(program.with_file_name(&name))
        .args([
            "-h",
            "127.0.0.1",
            "-p",
            &server.port().to_string(),
            "--csv",
            "-r",
            "1000000000",
        ])
        .args(["-c", connections, "-P", depth, "-n", &CHECKS.to_string()])
        .args([
            "EVALSHA", &hash, "2", bucket, &receipt, "1", "1000000", "20", "1", "501",
        ])
        .output()
        .with_context(|| format!("{name} is not beside the server"))?;
    let table = String::from_utf8(output.stdout)?;
    let speed = table.lines().last().and_then(|row| row.split('"').nth(3));
    Ok(speed.with_context(|| format!("{name} failed"))?.parse()?)
}
