//! One test, because rustls's provider is installed once for a whole process.

use std::fs;

use permit_pool::Quota;
use permit_pool_fleet::{Admin, Client, Fleet, FleetError, FleetRateLimiter};
use redis::TlsCertificates;
use test_servers::Server;

use crate::support::{pool, soon};

#[tokio::test]
#[allow(
    deprecated,
    reason = "ring has no post-quantum algorithms, but builds in a fraction of the time"
)]
async fn rustls_needs_a_provider_and_then_carries_every_call() {
    let [ours, other] =
        [(); 2].map(|()| rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap());
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, ours.cert.pem() + &ours.signing_key.serialize_pem()).unwrap();
    let (pem, port) = (
        file.path().to_str().unwrap(),
        test_servers::free_port().unwrap().to_string(),
    );
    let options = [
        ["--tls-port", &port],
        ["--tls-cert-file", pem],
        ["--tls-key-file", pem],
        ["--tls-auth-clients", "no"],
    ];
    let _server = Server::start_with(options.as_flattened());
    let trusting = |root: &rcgen::Certificate| {
        let certificates = TlsCertificates {
            client_tls: None,
            root_cert: Some(root.pem().into()),
        };
        let client =
            redis::Client::build_with_tls(format!("rediss://127.0.0.1:{port}"), certificates);
        Client::from(client.unwrap())
    };
    let (client, quota, pool) = (trusting(&ours.cert), Quota::per_hour(1).burst(5), pool());
    let builder = |client| Fleet::builder("a", client).rate(quota);
    let limiter = || FleetRateLimiter::new("a", client.clone(), quota);

    let joined = builder(client.clone()).join(&pool).await;
    assert!(
        matches!(joined, Err(FleetError::NoCryptoProvider)),
        "{joined:?}"
    );
    assert!(matches!(limiter().await, Err(FleetError::NoCryptoProvider)));
    rustls::crypto::ring::default_provider()
        .install_default()
        .unwrap();

    let error = builder(trusting(&other.cert))
        .join(&pool)
        .await
        .unwrap_err();
    assert!(error.to_string().contains("certificate"), "{error}");
    limiter().await.unwrap();
    let (fleet, driver) = builder(client.clone()).join(&pool).await.unwrap();
    tokio::spawn(driver);
    soon(pool.spawn_limited(async {})).await.unwrap();
    soon(fleet.leave()).await;
    let read = Admin::new("a", client).unwrap().read().await.unwrap();
    assert_eq!(read.buckets[0].available, 4);
}
