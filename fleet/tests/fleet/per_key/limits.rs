use super::*;

#[tokio::test]
async fn a_keys_slot_passes_between_members_by_notices_while_other_keys_run() {
    let (server, nodes) = (Server::start(), test_servers::cluster());
    for client in [server.url().into(), Client::cluster([nodes[0].url()])] {
        let builder = quiet(client, PerKey::new(1));
        let ((a, _), (b, _)) = (join_keyed(builder.clone()).await, join_keyed(builder).await);
        for key in ["a", "b", "c"] {
            let slot = soon(a.job().key(key).reserve()).await.unwrap();
            let mut waiter = tokio::spawn(b.job().key(key).spawn_limited(async {}));
            assert_waits(&mut waiter).await;
            run(&b, "other").await;
            drop(slot);
            soon(waiter).await.unwrap().unwrap();
        }
    }
}

#[tokio::test]
async fn a_true_cost_and_a_refund_reach_the_keys_other_members() {
    let server = Server::start();
    let builder = builder(server.url(), metered(4, 100));
    let ((a, first), (b, _)) = (join_keyed(builder.clone()).await, join_keyed(builder).await);
    for (key, cost) in [("dear", 90), ("cheap", 10)] {
        let slot = soon(a.job().key(key).cost(TOKENS, 50).reserve()).await;
        let report = Report::new(Outcome::Success).cost(TOKENS, cost);
        slot.unwrap().finish(report).unwrap();
    }
    until("the keys have left", || first.status().keys == 0).await;
    for (key, left) in [("dear", 10), ("cheap", 90)] {
        assert_waits(spend(&b, key, left + 1)).await;
        soon(spend(&b, key, left)).await.unwrap();
    }
}

#[tokio::test]
async fn a_delay_holds_one_key_on_every_member_until_it_is_lifted() {
    let server = Server::start();
    let builder = quiet(server.url(), PerKey::new(4));
    let ((a, _), (b, _)) = (join_keyed(builder.clone()).await, join_keyed(builder).await);
    let _running = soon(b.job().key("acme").reserve()).await.unwrap();
    a.pause_key_for("acme", HOUR).unwrap();
    until("it is told", || b.key_stats("acme").paused_for.is_some()).await;
    let denial = b.job().key("acme").try_admit().unwrap_err();
    assert!(denial.retry_after().unwrap() > HOUR / 2);

    let mut waiter = tokio::spawn(b.job().key("acme").spawn_limited(async {}));
    assert_waits(&mut waiter).await;
    run(&b, "other").await;
    a.end_key_delay("acme");
    soon(waiter).await.unwrap().unwrap();
}

#[tokio::test]
async fn a_member_that_does_not_store_a_key_lifts_its_delay_too() {
    let server = Server::start();
    let builder = quiet(server.url(), PerKey::new(4));
    let (a, first) = join_keyed(builder.clone()).await;
    let ((b, _), (c, _)) = (join_keyed(builder.clone()).await, join_keyed(builder).await);
    a.pause_key_for("acme", HOUR).unwrap();
    until("the delay is in", || first.status().keys == 0).await;
    let mut waiter = tokio::spawn(b.job().key("acme").spawn_limited(async {}));
    assert_waits(&mut waiter).await;
    c.set_max_keys(1).unwrap();
    let _at_the_cap = soon(c.job().key("other").reserve()).await.unwrap();
    c.end_key_delay("acme");
    soon(waiter).await.unwrap().unwrap();
}

#[tokio::test]
async fn a_map_obeys_each_keys_quota_and_goes_past_a_key_that_has_spent_it() {
    let server = Server::start();
    let builder = builder(server.url(), metered(4, 10));
    let ((a, _), (b, _)) = (join_keyed(builder.clone()).await, join_keyed(builder).await);
    soon(spend(&a, "spent", 9)).await.unwrap();
    let ran = std::sync::Mutex::new(Vec::new());
    let inputs = ["spent", "spent", "fresh", "fresh"];
    let map = b.map(inputs, |key| {
        ran.lock().unwrap().push(key);
        async {}
    });
    let map = map.key_by(|key| key.to_string()).into_future();
    let watch = async {
        until("three have run", || ran.lock().unwrap().len() >= 3).await;
        sleep(millis(200)).await;
    };
    tokio::select! { _ = map => panic!("all have run"), () = watch => {} }
    ran.lock().unwrap().sort_unstable();
    assert_eq!(*ran.lock().unwrap(), ["fresh", "fresh", "spent"]);
}

/// Its tokens lapse long before the pool's one slot comes round.
#[tokio::test]
async fn a_key_with_a_quota_gets_its_turn_in_a_full_pool() {
    let server = Server::start();
    let (tenants, _) = join_keyed(builder(server.url(), metered(1, 10))).await;
    tenants.pool().set_limit(1);
    let others = tenants.pool().map(0.., |_| sleep(millis(150)));
    let turns = async {
        for _ in 0..3 {
            run(&tenants, "acme").await;
        }
    };
    tokio::select! { biased; _ = others.into_future() => unreachable!(), () = turns => {} }
}

#[tokio::test]
async fn any_text_is_a_key_of_its_own_and_a_cluster_spreads_them() {
    let nodes = test_servers::cluster();
    let long = ["k".repeat(1 << 16), "k".repeat(1 << 16) + "l"];
    let texts = ["", "a", "a:a", ":", "%3A", "}{", "{x}", "a}:leases", "\0é"];
    for name in ["a", "a:a"] {
        let builder = Fleet::builder(name, Client::cluster([nodes[0].url()]));
        let (tenants, _) = join_keyed(builder.per_key(metered(1, 1))).await;
        for key in texts.into_iter().chain(long.iter().map(String::as_str)) {
            run(&tenants, key).await;
        }
    }
    let stored = nodes.each_ref().map(stored);
    assert!(stored.iter().all(|names| !names.is_empty()));
    assert!(
        stored
            .concat()
            .contains(&"permit-pool:{key:a:a%7D%3Aleases}".to_owned())
    );
    let hashes = stored.iter().flatten().filter(|name| name.ends_with('}'));
    assert_eq!(hashes.filter(|name| name.len() < 100).count(), 22);
}

#[tokio::test]
async fn an_idle_key_leaves_the_member_and_then_the_server() {
    let server = Server::start();
    let per_key = PerKey::new(1).rate(Quota::per_second(2));
    let (tenants, fleet) = join_keyed(builder(server.url(), per_key)).await;
    tenants.set_key("own".to_owned(), PerKey::new(3));
    let slot = soon(tenants.job().key("own").reserve()).await.unwrap();
    let keys = Vec::from_iter((0..50).map(|key| key.to_string()));
    join_all(keys.iter().map(|key| run(&tenants, key))).await;
    until("only the busy key is left", || fleet.status().keys == 1).await;
    assert!(stored(&server).contains(&"permit-pool:{key:a:own}".to_owned()));
    drop(slot);
    until("the server is empty", || stored(&server).is_empty()).await;
}

#[tokio::test]
async fn a_job_that_ran_at_the_join_gives_nothing_back() {
    let server = Server::start();
    let tenants: Tenants = crate::support::pool().keyed(PerKey::new(2));
    let old = tenants.job().key("acme").try_reserve().unwrap();
    let joining = Fleet::builder("a", server.url()).join_keyed(&tenants);
    tokio::spawn(joining.await.unwrap().1);
    let new = soon(tenants.job().key("acme").reserve()).await.unwrap();
    drop(old);
    let (other, _) = join_keyed(builder(server.url(), PerKey::new(2))).await;
    let both = || other.job().key("acme").weight(2).reserve();
    assert_waits(both()).await;
    drop(new);
    drop(soon(both()).await.unwrap());
}

#[tokio::test]
async fn leaving_refuses_those_who_wait_for_a_key_and_frees_the_rest() {
    let server = Server::start();
    let builder = quiet(server.url(), PerKey::new(1));
    let ((a, _), (b, fleet)) = (join_keyed(builder.clone()).await, join_keyed(builder).await);
    let _slot = soon(a.job().key("acme").reserve()).await.unwrap();
    let mut waiter = tokio::spawn(b.job().key("acme").spawn_limited(async {}));
    assert_waits(&mut waiter).await;
    run(&b, "other").await;
    soon(fleet.leave()).await;
    assert_eq!(soon(waiter).await.unwrap(), Err(PoolError::Closed));
    assert_eq!(fleet.status().keys, 0);
    assert!(stored(&server).iter().all(|name| name.contains("acme")));
}

#[tokio::test]
async fn a_job_that_waited_for_its_lease_and_is_not_polled_holds_up_nobody() {
    let server = Server::start();
    let (tenants, _) = join_keyed(builder(server.url(), PerKey::new(1))).await;
    let mut kept = std::pin::pin!(tenants.job().key("acme").reserve().into_future());
    assert!(smol::future::poll_once(&mut kept).await.is_none());
    until("it is granted", || tenants.key_stats("acme").queued == 0).await;
    run(&tenants, "acme").await;
    drop(soon(kept).await.unwrap());
}

#[tokio::test]
async fn a_job_needs_no_place_in_the_queue_while_its_cold_key_asks() {
    let server = Server::start();
    let builder = builder(server.url(), PerKey::new(3).max_queued(0));
    let ((a, _), (b, _)) = (join_keyed(builder.clone()).await, join_keyed(builder).await);
    // A stall can outlast the wait, so the best of a few counts.
    for key in ["a", "b", "c", "d", "e"] {
        let burst = [0; 4].map(|_| a.job().key(key).reserve().into_future());
        let slots = soon(join_all(burst)).await;
        assert_eq!(slots[3].as_ref().err(), Some(&PoolError::QueueFull));
        if slots[..3].iter().all(Result::is_ok) {
            let refusal = soon(b.job().key(key).reserve()).await.unwrap_err();
            return assert_eq!((refusal, b.stats().queued), (PoolError::QueueFull, 0));
        }
    }
    panic!("keys with room have refused jobs");
}

/// An `HttpLayer` answers this with 429, and a full pool with 503.
#[tokio::test]
async fn a_key_that_other_members_have_filled_is_said_to_be_full() {
    let server = Server::start();
    let builder = builder(server.url(), PerKey::new(1));
    let ((a, _), (b, _)) = (join_keyed(builder.clone()).await, join_keyed(builder).await);
    let _slot = soon(a.job().key("acme").reserve()).await.unwrap();
    let denial = || b.job().key("acme").try_admit().unwrap_err();
    until("it has heard", || denial() == Denial::KeyFull).await;
}

#[test]
fn keys_come_back_from_jobs_that_end_after_their_driver() {
    let server = Server::start();
    let builder = quiet(server.url(), PerKey::new(1));
    let runtime = || tokio::runtime::Runtime::new().unwrap();
    let (tenants, slot) = runtime().block_on(async {
        let (tenants, _) = join_keyed(builder.clone()).await;
        let slot = soon(tenants.job().key("acme").reserve()).await.unwrap();
        (tenants, slot)
    });
    drop((slot, tenants));
    runtime().block_on(async { run(&join_keyed(builder).await.0, "acme").await });
}
