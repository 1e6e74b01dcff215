use super::*;

#[tokio::test]
async fn one_round_trip_brings_a_slot_and_tokens_together_even_on_a_slow_link() {
    let server = Server::start();
    let proxy = Proxy::new(&server);
    proxy.delay_replies(millis(150));
    let (pool, _) = join(metered(proxy.url()).limit(4).rate(Quota::per_hour(1))).await;
    let before = server.script_calls();
    let calls = pool
        .job()
        .cost(TOKENS, 600)
        .spawn_limited(async { server.script_calls() - before });
    assert_eq!(soon(calls).await, Ok(1));
}

#[tokio::test]
async fn true_costs_and_what_remains_reach_every_member() {
    let server = Server::start();
    let builder = metered(server.url()).lease(millis(1000));
    let ((pool, _), (other, watcher)) = (join(builder.clone()).await, join(builder).await);
    let success = || Report::new(Outcome::Success);
    for (estimate, report, left) in [
        (600, success().cost(TOKENS, 200), 800),
        (100, success().cost(TOKENS, 300), 500),
        (100, success().remaining(TOKENS, 1_000_000), 400),
        (100, success().remaining(TOKENS, 50), 50),
        (10, success().cost(TOKENS, 1050), -1000),
    ] {
        soon(pool.job().cost(TOKENS, estimate).reserve())
            .await
            .unwrap()
            .finish(report)
            .unwrap();
        until(&format!("{left} are left"), || {
            watcher.available(TOKENS) == Some(left)
        })
        .await;
    }
    let job = other
        .job()
        .queue_timeout(millis(300))
        .spawn_limited(async {});
    assert_eq!(job.await, Err(PoolError::QueueTimeout));
}

#[tokio::test]
async fn a_delay_holds_back_a_member_that_has_an_allowance() {
    let server = Server::start();
    let builder = quiet(server.url()).limit(10);
    let ((pool, _), (other, fleet)) = (join(builder.clone()).await, join(builder).await);
    let (slot, _other) = (
        soon(pool.reserve()).await.unwrap(),
        soon(other.reserve()).await.unwrap(),
    );
    assert_eq!(fleet.status().allowance, 2);
    let reported = Instant::now();
    slot.finish(Report::new(Outcome::Overload).retry_after(millis(1000)))
        .unwrap();
    until("the other has heard", || fleet.status().allowance == 0).await;
    pool.pause_for(millis(1500));
    soon(other.spawn_limited(async {})).await.unwrap();
    assert!(reported.elapsed() >= millis(1500));
}

#[tokio::test]
async fn tokens_whose_reply_is_lost_are_counted_once() {
    let server = Server::start();
    let proxy = Proxy::new(&server);
    let (pool, fleet) =
        join(metered(proxy.url()).meter(TOKENS, Quota::per_second(1).burst(1000))).await;
    proxy.drop_next_reply();
    soon(pool.job().cost(TOKENS, 400).spawn_limited(async {}))
        .await
        .unwrap();
    assert!(
        (599..610).contains(&fleet.available(TOKENS).unwrap()),
        "{:?}",
        fleet.available(TOKENS)
    );
}

#[tokio::test]
async fn the_pools_own_limit_and_rate_still_hold() {
    let (server, gauge) = (Server::start(), Gauge::default());
    let pool = Pool::builder(3)
        .clock(TokioClock::new())
        .rate(Quota::per_hour(1).burst(20))
        .build();
    let (fleet, driver) = metered(server.url()).limit(10).join(&pool).await.unwrap();
    tokio::spawn(driver);
    let job = |_| {
        pool.job()
            .queue_timeout(millis(1500))
            .spawn_limited(gauge.run())
    };
    let results = join_all((0..25).map(job)).await;
    assert_eq!(
        (results.iter().flatten().count(), gauge.take_peak()),
        (20, 3)
    );
    assert!(
        fleet.available(TOKENS) >= Some(979),
        "{:?}",
        fleet.available(TOKENS)
    );
}

#[tokio::test]
async fn costs_go_to_the_right_meters_whether_the_pool_has_them_or_not() {
    let (server, quota) = (Server::start(), Quota::per_hour(1).burst(100));
    let [own, both, later] = ["own", "both", "later"].map(Meter::new);
    let pool = Pool::builder(5)
        .clock(TokioClock::new())
        .meter(own, quota)
        .meter(both, quota)
        .build();
    let (fleet, driver) = metered(server.url())
        .meter(both, quota)
        .join(&pool)
        .await
        .unwrap();
    tokio::spawn(driver);
    let job = || {
        pool.job()
            .cost(own, 10)
            .cost(both, 20)
            .cost(TOKENS, 30)
            .cost(later, 40)
    };
    assert!(matches!(
        job().reserve().await,
        Err(PoolError::UnknownMeter { .. })
    ));

    fleet.set_meter(later, quota).await.unwrap();
    soon(job().spawn_limited(async {})).await.unwrap();
    assert_eq!(
        [own, both].map(|meter| pool.meter_available(meter)),
        [Ok(90), Ok(80)]
    );
    let shared = [own, both, TOKENS, later].map(|meter| fleet.available(meter));
    assert_eq!(shared, [None, Some(80), Some(970), Some(60)]);
}
