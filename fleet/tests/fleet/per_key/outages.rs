use super::*;

#[tokio::test]
async fn a_key_that_waits_for_a_silent_server_holds_up_no_other() {
    let server = Server::start();
    let proxy = Proxy::new(&server);
    let (tenants, _) = join_keyed(quiet(proxy.url(), PerKey::new(2))).await;
    tenants.pool().set_limit(2);
    let both = [0; 2].map(|_| tenants.job().key("warm").reserve().into_future());
    let mut slots = soon(join_all(both)).await;
    proxy.drop_everything(true);
    slots.pop();
    let mut cold = tokio::spawn(tenants.job().key("cold").spawn_limited(async {}));
    until("it waits", || tenants.key_stats("cold").queued == 1).await;
    run(&tenants, "warm").await;
    assert_waits(&mut cold).await;
}

#[tokio::test]
async fn keys_wait_out_an_outage() {
    let mut server = Server::start();
    let (tenants, _) = join_keyed(builder(server.url(), metered(1, 10))).await;
    server.stop();
    let mut waiter = tokio::spawn(tenants.job().key("acme").spawn_limited(async {}));
    assert_waits(&mut waiter).await;
    server.restart();
    soon(waiter).await.unwrap().unwrap();
}

#[tokio::test]
async fn keys_use_the_fallback_only_in_an_outage_and_pay_for_it_afterwards() {
    let mut server = Server::start();
    let builder = builder(server.url(), metered(1, 10)).fallback(5, None);
    let ((a, first), (b, _)) = (join_keyed(builder.clone()).await, join_keyed(builder).await);
    soon(spend(&a, "spent", 10)).await.unwrap();
    assert_waits(spend(&b, "spent", 1)).await;

    server.stop();
    let slot = soon(a.job().key("acme").cost(TOKENS, 7).reserve()).await;
    assert_waits(spend(&a, "acme", 1)).await;
    drop(slot.unwrap());
    server.restart();
    until("the costs are in", || first.status().keys == 0).await;
    let (c, _) = join_keyed(super::builder(server.url(), metered(1, 10))).await;
    assert_waits(spend(&c, "acme", 4)).await;
    soon(spend(&c, "acme", 3)).await.unwrap();
}

#[tokio::test]
async fn keys_whose_jobs_gave_up_leave_in_an_outage_too() {
    let mut server = Server::start();
    let (tenants, fleet) = join_keyed(builder(server.url(), PerKey::new(1))).await;
    server.stop();
    for key in 0..300 {
        let job = tenants.job().key(&key.to_string());
        assert!(job.try_reserve().is_err());
    }
    assert_eq!(fleet.status().keys, 300);
    until("they have left", || fleet.status().keys == 0).await;
}

#[tokio::test]
async fn a_dropped_driver_hands_in_its_keys_costs_and_slots() {
    let server = Server::start();
    let builder = quiet(server.url(), metered(1, 100));
    let tenants: Tenants = crate::support::pool().keyed(PerKey::new(1));
    let (_, mut driver) = builder.clone().join_keyed(&tenants).await.unwrap();
    let slot = tokio::select! {
        slot = soon(tenants.job().key("acme").reserve()) => slot.unwrap(),
        () = &mut driver => panic!("the driver has ended"),
    };
    let report = Report::new(Outcome::Success).cost(TOKENS, 60);
    slot.finish(report).unwrap();
    drop(driver);
    let (other, _) = join_keyed(builder).await;
    assert_waits(spend(&other, "acme", 41)).await;
    soon(spend(&other, "acme", 40)).await.unwrap();
}

/// The server keeps a key's slots for those who held them before it lost its data.
#[tokio::test]
async fn a_key_that_fell_idle_in_an_outage_gives_its_slots_back_afterwards() {
    let server = Server::start();
    let proxy = Proxy::new(&server);
    let builder = |url| builder(url, PerKey::new(1)).lease(millis(600_000));
    let (a, first) = join_keyed(builder(proxy.url())).await;
    let slot = soon(a.job().key("acme").reserve()).await.unwrap();
    proxy.drop_everything(true);
    sleep(millis(2600)).await;
    drop(slot);
    sleep(millis(2600)).await;
    proxy.drop_everything(false);
    until("it has left", || first.status().keys == 0).await;
    run(&join_keyed(builder(server.url())).await.0, "acme").await;
}

/// Or the next member to return would have the server keep the slot for one that has given it back.
#[tokio::test]
async fn a_slot_that_is_given_back_after_a_loss_of_data_is_free_at_once() {
    let server = Server::start();
    let proxy = Proxy::new(&server);
    let builder = |url| builder(url, PerKey::new(1)).lease(millis(600_000));
    let (a, first) = join_keyed(builder(server.url())).await;
    let (b, _) = join_keyed(builder(proxy.url())).await;
    let slot = soon(a.job().key("acme").reserve()).await.unwrap();
    let mut waiter = tokio::spawn(b.job().key("acme").spawn_limited(async {}));
    assert_waits(&mut waiter).await;
    proxy.drop_everything(true);
    server.run::<()>(&["FLUSHALL"]);
    drop(slot);
    until("it has left", || first.status().keys == 0).await;
    proxy.drop_everything(false);
    soon(waiter).await.unwrap().unwrap();
}

#[tokio::test]
async fn a_slot_is_kept_after_a_loss_of_data_though_the_member_that_told_of_it_leaves() {
    let server = Server::start();
    let (a, _) = join_keyed(quiet(server.url(), PerKey::new(1))).await;
    let (b, second) =
        join_keyed(builder(server.url(), PerKey::new(1)).lease(millis(600_000))).await;
    let _running = soon(a.job().key("acme").reserve()).await.unwrap();
    assert_waits(b.job().key("acme").reserve()).await;
    server.run::<()>(&["FLUSHALL"]);
    until("it has left", || second.status().keys == 0).await;
    assert_waits(b.job().key("acme").reserve()).await;
}

#[tokio::test]
async fn an_idle_key_whose_leave_is_lost_gives_its_slots_back_afterwards() {
    let server = Server::start();
    let proxy = Proxy::new(&server);
    let builder = |url| quiet(url, PerKey::new(1)).poll(millis(4000));
    let (a, first) = join_keyed(builder(proxy.url())).await;
    let slot = soon(a.job().key("acme").reserve()).await.unwrap();
    proxy.drop_everything(true);
    drop(slot);
    sleep(millis(2600)).await;
    proxy.drop_everything(false);
    until("it has left", || first.status().keys == 0).await;
    run(&join_keyed(builder(server.url())).await.0, "acme").await;
}
