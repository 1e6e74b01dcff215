pub mod journal;
pub mod worker;

use std::time::{Duration, Instant};

use permit_pool::{KeyedPool, Meter, PerKey, Pool, SharedPool, clock::TokioClock};
use permit_pool_fleet::{Fleet, FleetBuilder};

pub const TOKENS: Meter = Meter::new("tokens");

/// What a bound on a real wait allows for a busy machine.
pub const LEEWAY: Duration = millis(500);

pub const HOUR: Duration = millis(3_600_000);
pub const DAY: Duration = millis(86_400_000);

pub const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

pub fn pool() -> SharedPool<TokioClock> {
    Pool::builder(1000)
        .clock(TokioClock::new())
        .build()
        .shared()
}

/// A member in this process, with its driver spawned.
pub async fn join(builder: FleetBuilder) -> (SharedPool<TokioClock>, Fleet) {
    let pool = pool();
    let (fleet, driver) = builder.join(&pool).await.unwrap();
    tokio::spawn(driver);
    (pool, fleet)
}

pub type Tenants = KeyedPool<String, TokioClock>;

/// The same with keys, whose settings are the builder's.
pub async fn join_keyed(builder: FleetBuilder) -> (Tenants, Fleet) {
    let tenants = pool().keyed(PerKey::new(1000));
    let (fleet, driver) = builder.join_keyed(&tenants).await.unwrap();
    tokio::spawn(driver);
    (tenants, fleet)
}

/// Panics unless `condition` comes true within 20 s.
pub async fn until(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(20);
    while !condition() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        tokio::time::sleep(millis(2)).await;
    }
}

/// Panics unless `future` ends within 20 s.
pub async fn soon<F: IntoFuture>(future: F) -> F::Output {
    tokio::time::timeout(Duration::from_secs(20), future)
        .await
        .expect("it hangs")
}

#[test]
fn a_port_that_falls_free_is_not_given_out_again() {
    let server = test_servers::Server::start();
    // Linux draws from about 7,000 ports, so by chance some 18 of these would repeat.
    let ports = (0..500).map(|_| test_servers::Proxy::new(&server).port());
    assert_eq!(ports.collect::<std::collections::HashSet<_>>().len(), 500);
}
