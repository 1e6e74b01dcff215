use super::*;

#[tokio::test]
async fn a_job_that_gives_up_leaves_no_demand_behind() {
    let server = Server::start();
    let builder = Fleet::builder("a", server.url()).limit(1);
    let ((holder, watcher), (pool, _)) = (join(builder.clone()).await, join(builder).await);
    let _slot = soon(holder.reserve()).await.unwrap();
    let job = pool
        .job()
        .queue_timeout(millis(1000))
        .spawn_limited(async {});
    let (result, ()) = tokio::join!(
        job,
        until("the demand shows", || watcher.status().wanted == 2)
    );
    assert_eq!(result, Err(PoolError::QueueTimeout));
    until("the demand has gone", || watcher.status().wanted == 1).await;
}

#[tokio::test]
async fn leaving_gives_slots_back_as_their_jobs_end() {
    let server = Server::start();
    let (builder, pool) = (quiet(server.url()).limit(2), pool());
    let (fleet, driver) = builder.clone().join(&pool).await.unwrap();
    let driver = tokio::spawn(driver);
    let (other, other_fleet) = join(builder).await;
    let (first, second) = (
        soon(pool.reserve()).await.unwrap(),
        soon(pool.reserve()).await.unwrap(),
    );
    let queued = tokio::spawn(pool.spawn_limited(async {}));
    until("it is queued", || pool.stats().queued == 1).await;

    let handle = fleet.clone();
    let leaving = tokio::spawn(async move { handle.leave().await });
    assert_eq!(soon(queued).await.unwrap(), Err(PoolError::Closed));
    drop(first);
    soon(other.spawn_limited(async {})).await.unwrap();
    assert!(!leaving.is_finished());
    drop(second);
    soon(join_all([leaving, driver])).await;
    assert!(matches!(fleet.status().link, LinkState::Left));

    soon(other_fleet.leave()).await;
    assert_eq!(server.run::<u32>(&["DBSIZE"]), 0);
}

#[tokio::test]
async fn a_member_leaves_when_its_pool_is_dropped() {
    let (server, pool) = (Server::start(), pool());
    let (_, driver) = quiet(server.url()).limit(2).join(&pool).await.unwrap();
    let driver = tokio::spawn(driver);
    soon(pool.spawn_limited(async {})).await.unwrap();
    drop(pool);
    soon(driver).await.unwrap();
    assert_eq!(server.run::<u32>(&["DBSIZE"]), 0);
}

#[tokio::test]
async fn a_job_from_before_the_join_frees_no_slot_of_the_fleet() {
    let (server, pool) = (Server::start(), pool());
    let early = pool.try_reserve().unwrap();
    let (fleet, driver) = quiet(server.url()).limit(1).join(&pool).await.unwrap();
    tokio::spawn(driver);
    let _late = soon(pool.reserve()).await.unwrap();
    drop(early);
    assert_eq!(fleet.status().running, 1);
    assert_eq!(pool.try_reserve().unwrap_err(), PoolError::QueueFull);
}

#[tokio::test]
async fn a_dropped_driver_is_an_outage() {
    let (server, pool) = (Server::start(), pool());
    let (fleet, driver) = Fleet::builder("a", server.url())
        .lease(millis(1000))
        .join(&pool)
        .await
        .unwrap();
    let driver = tokio::spawn(driver);
    soon(pool.spawn_limited(async {})).await.unwrap();
    driver.abort();
    let dropped = Instant::now();
    soon(fleet.lease_lost()).await;
    assert!(dropped.elapsed() <= millis(1000) + LEEWAY);
    let LinkState::Down(error) = fleet.status().link else {
        panic!("the link is not down");
    };
    assert_eq!(
        error.to_string(),
        "the server is unavailable: the fleet's driver was dropped"
    );
    let job = pool
        .job()
        .queue_timeout(millis(200))
        .spawn_limited(async {});
    assert_eq!(job.await, Err(PoolError::QueueTimeout));
    soon(fleet.leave()).await;
}

#[tokio::test]
async fn in_an_outage_jobs_wait_or_go_on_under_the_fallback() {
    let (mut server, gauge) = (Server::start(), Gauge::default());
    let builder = Fleet::builder("a", server.url()).limit(10);
    let (waits, _) = join(builder.clone()).await;
    let (limited, fleet) = join(builder.clone().fallback(2, None)).await;
    let (paced, _) = join(builder.fallback(10, Quota::per_second(20))).await;
    server.stop();

    let waiting = tokio::spawn(waits.spawn_limited(async {}));
    soon(limited.map(0..10, |_| gauge.run())).await;
    assert_eq!(gauge.take_peak(), 2);
    let began = Instant::now();
    soon(paced.map(0..11, |_| async {})).await;
    assert!(began.elapsed() >= millis(500) && !waiting.is_finished());

    server.restart();
    soon(waiting).await.unwrap().unwrap();
    until("the link is up", || {
        matches!(fleet.status().link, LinkState::Up { .. })
    })
    .await;
    soon(limited.map(0..100, |_| gauge.run())).await;
    assert_eq!(gauge.take_peak(), 10);
}

#[tokio::test]
async fn live_changes_made_at_once_are_all_kept_even_through_a_loss_of_data() {
    let mut server = Server::start();
    let builder = Fleet::builder("a", server.url())
        .limit(10)
        .rate(Quota::per_hour(1));
    let ((pool, a), (_b_pool, b)) = (join(builder.clone()).await, join(builder.clone()).await);
    soon(pool.spawn_limited(async {})).await.unwrap();
    let waiting = tokio::spawn(pool.spawn_limited(async {}));
    let (limit, rate) = tokio::join!(a.set_limit(7), b.set_rate(Quota::per_second(100).burst(9)));
    limit.and(rate).unwrap();
    soon(waiting).await.unwrap().unwrap();

    server.restart();
    let (_newcomer_pool, newcomer) = join(builder).await;
    let agrees =
        |fleet: &Fleet| fleet.status().limit == Some(7) && fleet.available(None) == Some(9);
    until("all agree", || [&a, &b, &newcomer].into_iter().all(agrees)).await;
}

#[tokio::test]
async fn overwriting_gives_every_member_the_new_settings() {
    let server = Server::start();
    let (pool, old) = join(quiet(server.url()).limit(10)).await;
    let new = quiet(server.url())
        .limit(3)
        .meter(TOKENS, Quota::new(1, Duration::from_secs(3600)).burst(5));
    let _new = join(new.overwrite()).await;
    until("the old member has heard", || old.status().limit == Some(3)).await;
    soon(pool.job().cost(TOKENS, 5).spawn_limited(async {}))
        .await
        .unwrap();
    assert_eq!(old.available(TOKENS), Some(0));
    quiet(server.url())
        .limit(10)
        .join(&self::pool())
        .await
        .unwrap_err();
}

#[tokio::test]
async fn leaving_refuses_jobs_that_wait_for_the_pools_own_quota() {
    let server = Server::start();
    let builder = Pool::builder(8).clock(TokioClock::new());
    let pool = builder.rate(Quota::per_hour(1)).build().shared();
    drop(pool.try_reserve().unwrap());
    let queued = [(); 3].map(|()| tokio::spawn(pool.spawn_limited(async {})));
    until("they are queued", || pool.stats().queued == 3).await;
    let (fleet, driver) = quiet(server.url()).join(&pool).await.unwrap();
    tokio::spawn(driver);

    soon(fleet.leave()).await;
    for job in queued {
        assert_eq!(soon(job).await.unwrap(), Err(PoolError::Closed));
    }
}

#[tokio::test]
async fn leaving_refuses_a_job_or_a_map_that_waits_for_its_keys_own_quota() {
    #[derive(Clone, Copy, PartialEq)]
    enum Keys {
        Joined,
        BeforeJoin,
        AfterJoin,
    }
    let daily = PerKey::new(1).rate(Quota::per_hour(1));
    let cases = [Keys::Joined, Keys::BeforeJoin, Keys::AfterJoin];
    for (keys, is_map) in cases.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let (server, pool) = (Server::start(), pool());
        let keyed = || -> KeyedPool<u8, _> { pool.clone().keyed(daily) };
        let early = (keys != Keys::AfterJoin).then(keyed);
        let joined = match early.as_ref().filter(|_| keys == Keys::Joined) {
            Some(hosts) => quiet(server.url()).join_keyed(hosts).await,
            None => quiet(server.url()).join(&pool).await,
        };
        let (fleet, driver) = joined.unwrap();
        tokio::spawn(driver);
        let hosts = early.unwrap_or_else(keyed);
        drop(soon(hosts.job().key(&1).reserve()).await.unwrap());

        // A task of its own, so that only the pool can wake it.
        let queued = tokio::spawn(async move {
            match is_map {
                true => hosts.map([()], async |()| {}).key_by(|()| 1).await[0],
                false => hosts.job().key(&1).spawn_limited(async {}).await,
            }
        });
        until("it is queued", || pool.stats().queued == 1).await;
        soon(fleet.leave()).await;
        assert_eq!(soon(queued).await.unwrap(), Err(PoolError::Closed));
    }
}
