//! How much of a server the keys that are in use take.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures_util::future::try_join_all;
use permit_pool::{KeyedPool, PerKey, Pool, clock::TokioClock};
use permit_pool_fleet::Fleet;
use test_servers::Server;

const KEYS: u32 = 1000;

pub async fn active(server: &Server) -> Result<()> {
    let pool = Pool::builder(KEYS as usize).clock(TokioClock::new());
    let keyed: KeyedPool<u32, _> = pool.build().keyed(PerKey::new(2));
    let builder = Fleet::builder("active", server.url());
    let (fleet, driver) = builder.join_keyed(&keyed).await?;
    tokio::spawn(driver);
    let slots = (0..KEYS).map(|key| keyed.job().key(&key).reserve().into_future());
    let slots = try_join_all(slots).await?;

    let cpu = || {
        let seconds = |field| server.info::<f64>(field).context("INFO has no CPU time");
        anyhow::Ok(seconds("used_cpu_sys")? + seconds("used_cpu_user")?)
    };
    let (began, calls, used) = (Instant::now(), server.script_calls(), cpu()?);
    tokio::time::sleep(Duration::from_secs(3)).await;
    let (calls, used) = ((server.script_calls() - calls) as f64, cpu()? - used);
    let seconds = began.elapsed().as_secs_f64();
    println!("{KEYS} keys of one member, each with a job that runs on");
    println!(
        "  {:.0} calls a second, and {:.0}% of a core at the server",
        calls / seconds,
        100.0 * used / seconds
    );
    drop(slots);
    fleet.leave().await;
    Ok(())
}
