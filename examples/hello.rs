//! Ten jobs, three at a time: `cargo run --example hello`.

use std::time::Duration;

use permit_pool::{Pool, PoolError};

#[tokio::main]
async fn main() -> Result<(), PoolError> {
    let pool = Pool::new(3);
    let square = |n: u64| async move {
        tokio::time::sleep(Duration::from_millis(100)).await;
        n * n
    };
    println!("one job: {}", pool.spawn_limited(square(12)).await?);
    println!("ten jobs, in order: {:?}", pool.map(1..=10, square).await);
    Ok(())
}
