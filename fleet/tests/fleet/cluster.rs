use permit_pool::Quota;
use permit_pool_fleet::{CheckError, Client, Fleet, FleetError, FleetRateLimiter, LinkState};
use redis::cluster::ClusterClient;
use test_servers::{Server, cluster};

use crate::support::{join, millis, pool, soon, until};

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

#[tokio::test]
async fn a_plain_url_of_a_node_and_a_wrong_password_are_errors_that_say_so() {
    let nodes = cluster();
    let errors = async |client: Client| {
        let builder = Fleet::builder("a", client.clone()).fallback(1, None);
        let limiter = FleetRateLimiter::new("a", client, Quota::per_hour(1)).await;
        [
            builder.join(&pool()).await.unwrap_err(),
            limiter.unwrap_err(),
        ]
        .map(|it| it.to_string())
    };
    for node in &nodes {
        for error in errors(node.url().into()).await {
            assert!(
                error.contains("one node of a cluster, which needs `Client::cluster`"),
                "{error}"
            );
        }
    }
    nodes[0].run::<()>(&["CONFIG", "SET", "requirepass", "right"]);
    let url = nodes[0].url().replace("//", "//:wrong@");
    for client in [
        Client::cluster([&url]),
        ClusterClient::new([url]).unwrap().into(),
    ] {
        let refused = "the server refused a command: the user or the password is wrong";
        assert_eq!(errors(client).await, [refused; 2]);
    }
}

/// Key by key, as `--cluster reshard` does it.
#[tokio::test]
async fn while_its_slot_migrates_a_fleet_has_an_outage_and_loses_nothing() {
    let nodes = cluster();
    let builder = Fleet::builder("a", Client::cluster([nodes[0].url()]));
    let (pool, fleet) = join(builder.rate(Quota::per_hour(1).burst(10))).await;
    soon(pool.spawn_limited(async {})).await.unwrap();

    let slot: usize = nodes[0].run(&["CLUSTER", "KEYSLOT", "fleet:a"]);
    let [from, to] = [0, 1].map(|next| &nodes[(slot * 3 / 16384 + next) % 3]);
    let [from_id, to_id] = [from, to].map(|node| node.run::<String>(&["CLUSTER", "MYID"]));
    let slot = &slot.to_string();
    to.run::<()>(&["CLUSTER", "SETSLOT", slot, "IMPORTING", &from_id]);
    from.run::<()>(&["CLUSTER", "SETSLOT", slot, "MIGRATING", &to_id]);
    let job = tokio::spawn(pool.spawn_limited(async {}));
    let is_down = || {
        matches!(
            fleet.status().link,
            LinkState::Down(FleetError::Unavailable { .. })
        )
    };
    until("it is an outage", is_down).await;
    assert!(!job.is_finished());

    for key in from.run::<Vec<String>>(&["CLUSTER", "GETKEYSINSLOT", slot, "10"]) {
        from.run::<()>(&[
            "MIGRATE",
            "127.0.0.1",
            &to.port().to_string(),
            &key,
            "0",
            "5000",
        ]);
    }
    for node in [to, from] {
        node.run::<()>(&["CLUSTER", "SETSLOT", slot, "NODE", &to_id]);
    }
    soon(job).await.unwrap().unwrap();
    assert_eq!(fleet.available(None), Some(8));
}
