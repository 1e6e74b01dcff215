use permit_pool::Quota;
use permit_pool_fleet::{CheckError, Fleet, FleetError, FleetRateLimiter, LinkState};
use redis::cluster::ClusterClient;
use test_servers::{Server, cluster};

use crate::support::{join, millis, pool, soon};

/// The last few would clash with others, if text were put into keys as it is.
const NAMES: [&str; 9] = [
    "a",
    "{x}",
    "}{",
    "",
    "a:a",
    ":",
    "%3A",
    "a}:leases",
    "') return 1 --\0é",
];

fn client(node: &Server, protocol: u8) -> ClusterClient {
    ClusterClient::new([format!("{}?protocol={protocol}", node.url())]).unwrap()
}

#[tokio::test]
async fn any_name_and_key_works_on_a_cluster_and_none_clashes() {
    let nodes = cluster();
    let quota = Quota::per_hour(1);
    for name in NAMES {
        let limiter = FleetRateLimiter::new(name, client(&nodes[0], 2), quota).await;
        let limiter = limiter.unwrap().timeout(millis(5000));
        for key in NAMES {
            limiter.try_acquire(key, 1).await.unwrap();
            assert!(matches!(
                limiter.try_acquire(key, 1).await,
                Err(CheckError::TooSoon { .. })
            ));
        }
        limiter.try_acquire("{".repeat(1024), 1).await.unwrap();
        let error = limiter
            .try_acquire("k".repeat(1 << 20), 1)
            .await
            .unwrap_err();
        assert_eq!(
            error.to_string(),
            "a key must be at most 1024 bytes, but is 1048576"
        );
    }
    assert!(nodes.iter().all(|node| node.run::<u32>(&["DBSIZE"]) > 0));

    let mut slots = Vec::new();
    for name in NAMES {
        let (pool, fleet) = join(
            Fleet::builder(name, client(&nodes[0], 3))
                .limit(1)
                .rate(quota),
        )
        .await;
        slots.push(soon(pool.reserve()).await.unwrap());
        assert_eq!((fleet.status().members, fleet.status().held), (1, 1));
    }

    let long = "n".repeat(1 << 20);
    let error = Fleet::builder(&long, client(&nodes[0], 3))
        .join(&pool())
        .await
        .unwrap_err();
    assert_eq!(
        error.to_string(),
        "a fleet's name must be at most 256 bytes, but is 1048576"
    );
    let error = FleetRateLimiter::new(&long, client(&nodes[0], 3), quota)
        .await
        .unwrap_err();
    assert!(matches!(error, FleetError::InvalidSetting { .. }));
}

#[tokio::test]
async fn a_cluster_hands_slots_over_by_notice_or_by_poll() {
    let nodes = cluster();
    // With notices, no poll or renewal comes in time to help.
    for (protocol, poll) in [(3, millis(60_000)), (2, millis(250))] {
        let builder = Fleet::builder(&protocol.to_string(), client(&nodes[1], protocol));
        let builder = builder.limit(1).poll(poll).lease(millis(600_000));
        let ((a, fleet), (b, _)) = (join(builder.clone()).await, join(builder).await);
        assert!(
            matches!(fleet.status().link, LinkState::Up { notices, .. } if notices == (protocol == 3))
        );
        let slot = soon(a.reserve()).await.unwrap();
        let waiter = tokio::spawn(b.spawn_limited(async {}));
        tokio::time::sleep(millis(300)).await;
        assert!(!waiter.is_finished());
        drop(slot);
        soon(waiter).await.unwrap().unwrap();
    }
}

#[tokio::test]
async fn a_shard_that_is_down_fails_only_its_own_keys() {
    let mut nodes = cluster();
    let limiter = FleetRateLimiter::new("clients", client(&nodes[0], 3), Quota::per_hour(1)).await;
    let limiter = limiter.unwrap().timeout(millis(500));
    nodes[2].stop();
    let mut failures = 0;
    for key in (0..12).map(|key: u32| key.to_string()) {
        let slot: u32 = nodes[0].run(&["CLUSTER", "KEYSLOT", &format!("rate:clients:{key}")]);
        let result = limiter.try_acquire(&key, 1).await;
        assert_eq!(result.is_err(), slot >= 2 * 16384 / 3, "{result:?}");
        failures += u32::from(result.is_err());
    }
    assert!((1..12).contains(&failures));
}
