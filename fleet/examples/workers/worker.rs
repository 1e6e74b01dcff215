//! One member of the fleet. It would run 50 requests at once, as fast as it could, if it were alone.

use std::time::Duration;

use anyhow::Result;
use permit_pool::{Pool, Quota, clock::TokioClock};
use permit_pool_fleet::{Fleet, FleetBuilder};
use tokio::io::AsyncReadExt;

use crate::{BURST, LIMIT, RATE};

pub fn fleet(url: &str, name: &str) -> FleetBuilder {
    Fleet::builder(name, url)
        .limit(LIMIT)
        .rate(Quota::per_second(RATE).burst(BURST))
        .lease(Duration::from_secs(1))
}

pub async fn run(url: &str, name: &str, address: &str) -> Result<()> {
    let pool = Pool::builder(50).clock(TokioClock::new()).build();
    let (fleet, driver) = fleet(url, name).join(&pool).await?;
    tokio::spawn(driver);

    let client = reqwest::Client::builder().no_proxy().build()?;
    let requests = pool
        .map(0u64.., |_| client.get(address).send())
        .for_each(|reply| async {
            if let Ok(Err(error)) = reply {
                eprintln!("{error}");
            }
        });
    let stop = async {
        let input = tokio::io::stdin().read_to_end(&mut Vec::new()).await;
        pool.close();
        fleet.leave().await;
        input
    };
    tokio::join!(requests, stop).1?;
    Ok(())
}
